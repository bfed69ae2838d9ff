"""Tests in Lingvo's style. Lingvo 0.14.2 ran this file too, and wrote its golden values."""

import numpy as np

from lingo import compat as tf
from lingo.core import cluster_factory, layers, py_utils, summary_utils, test_utils

INPUTS = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


def Layer(name):
    p = layers.FCLayer.Params().Set(name=name, input_dim=3, output_dim=2, activation="TANH")
    return p.Instantiate()


class GoldenTest(test_utils.TestCase):
    def _Loss(self, seed):
        tf.reset_default_graph()
        with self.session() as sess:
            tf.random.set_seed(seed)
            loss = tf.nn.l2_loss(Layer("fc").FPropDefaultTheta(INPUTS))
            tf.global_variables_initializer().run()
            self.assertEqual(sess.run(py_utils.GetGlobalStep()), 0)
            return loss.eval()

    @test_utils.SkipIfEager
    def testHelperResetsTheGraph(self):
        test_utils.CompareToGoldenSingleFloat(self, 0.254571, self._Loss(1))
        test_utils.CompareToGoldenSingleFloat(self, 0.199760, self._Loss(2))

    @test_utils.SkipIfNonEager
    def testEagerly(self):
        self.assertEqual(tf.constant(2).numpy(), 2)

    def testFeedsAPlaceholder(self):
        with self.session(use_gpu=False) as sess:
            layer, inputs = Layer("fed"), tf.placeholder(tf.float32, [None, 3])

            @test_utils.DefineAndTrace(inputs)
            def Outputs(x):
                with tf.init_scope():
                    self.assertEqual(tf.executing_eagerly(), py_utils.IsEagerMode())
                return py_utils.NestedMap(y=layer.FPropDefaultTheta(x))

            self.evaluate(tf.global_variables_initializer())
            w = sess.run(layer.vars)
            self.assertAllClose(sess.run(Outputs, {inputs: INPUTS}).y, np.tanh(INPUTS @ w.w))

    def testGradient(self):
        with self.session():
            p = layers.FCLayer.Params().Set(name="fc", input_dim=3, output_dim=2, activation="TANH")
            p.params_init = py_utils.WeightInit.Gaussian(0.5, seed=3)
            layer, inputs = p.Instantiate(), tf.constant(INPUTS)
            with test_utils.TapeIfEager() as tape:
                tape.watch(inputs)
                loss = tf.nn.l2_loss(layer.FPropDefaultTheta(inputs))
            grads = tape.gradient(loss, [layer.vars.w, inputs])
            self.evaluate(tf.global_variables_initializer())
            total = self.evaluate(py_utils.SumSquared(grads))
            test_utils.CompareToGoldenSingleFloat(self, 1.553614, total)

    def testCollectionsAndScopes(self):
        with tf.variable_scope("outer"):
            Layer("listed")
        names = [variable.name for variable in tf.get_collection("FCLayer_vars")]
        self.assertEqual(names, ["outer/listed/w/var:0", "outer/listed/b/var:0"])

    def testSetEval(self):
        dropout = layers.DropoutLayer.Params().Set(name="drop", keep_prob=0.1)
        with self.session(), self.SetEval(True):
            outputs = dropout.Instantiate().FPropDefaultTheta(tf.constant(INPUTS))
            self.assertAllEqual(self.evaluate(outputs), INPUTS)
        self.assertTrue(cluster_factory.Current().require_sequential_input_order)

    @test_utils.SkipIfEager
    def testSummaries(self):
        self.assertIsNone(summary_utils.scalar("unseen", 1.0))
        with cluster_factory.ForTestingWorker(add_summary=True):
            summary_utils.scalar("one", 1.5)
            summary_utils.histogram("many", INPUTS)
        one, many = map(tf.Summary.FromString, self.evaluate(tf.get_collection("summaries")))
        self.assertEqual((one.value[0].tag, one.value[0].simple_value), ("one", 1.5))
        self.assertEqual((many.value[0].tag, many.value[0].histo.num), ("many", 6))


if __name__ == "__main__":
    test_utils.main()
