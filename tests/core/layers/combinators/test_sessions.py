"""The combinators as Lingvo's users test them: in a graph, with a session."""

import numpy as np

import lingo.compat as tf
from lingo.core import builder_layers, layers, py_utils, test_utils, tshape


def _Fc(name, input_dim=6, output_dim=4):
    return layers.FCLayer.Params().Set(name=name, input_dim=input_dim, output_dim=output_dim)


def _Relu(x, weights):
    return np.maximum(0, x @ weights.w + weights.b)


class CombinatorsTest(test_utils.TestCase):
    def _Run(self, p, *shapes):
        """The values of random inputs, the outputs and the variables."""
        graph = tf.Graph()
        with graph.as_default():
            tf.set_random_seed(1)
            layer = p.Instantiate()
            inputs = [tf.random_normal(shape=shape) for shape in shapes]
            outputs = layer.FPropDefaultTheta(*inputs)
        with self.session(graph=graph) as sess:
            sess.run(tf.global_variables_initializer())
            return sess.run([*inputs, outputs, layer.vars])

    def testEmptySequential(self):
        x, y, _ = self._Run(builder_layers.SequentialLayer.Params().Set(name="seq"), [2, 3])
        self.assertAllEqual(x, y)

    def testEmptySequentialMeta(self):
        with tf.Graph().as_default():
            p = builder_layers.SequentialLayer.Params().Set(name="seq")
            layer = p.Instantiate()
            x = py_utils.NestedMap(val=tf.random.normal(shape=[2, 3]))
            self.assertIsInstance(layer.FPropDefaultTheta(x).val, tf.Tensor)
            meta = layer.FPropMeta(p, py_utils.Transform(lambda t: tshape.Shape(t.shape), x))
            self.assertEqual(meta.out_shapes[0].val.ToTensorShape().as_list(), [2, 3])

    def testRepeatedSequential(self):
        p = builder_layers.SequentialLayer.Params().Set(
            name="seq", repeat=2, sub=[_Fc("down"), _Fc("up", 4, 6)]
        )
        x, y, w = self._Run(p, [2, 6])
        for copy in w.rep:
            x = _Relu(_Relu(x, copy.down), copy.up)
        self.assertAllClose(x, y)

    def testParallelSumInEvaluation(self):
        dropout = layers.DropoutLayer.Params().Set(name="dropout", keep_prob=0.5)
        p = builder_layers.ParallelLayer.Params().Set(
            name="sum",
            merge=lambda xs: tuple(tf.add_n(x) for x in zip(*xs, strict=True)),
            sub=[
                _Fc("a"),
                builder_layers.SequentialLayer.Params().Set(name="seq", sub=[_Fc("b"), dropout]),
            ],
        )
        p.is_eval = True
        x, y, w = self._Run(p, [2, 6])
        self.assertAllClose(_Relu(x, w.a) + _Relu(x, w.seq.b), y)

    def testParallelProduct(self):
        p = builder_layers.ParallelLayer.Params().Set(
            name="product", merge=lambda xs: (xs[0][0] @ xs[1][0],), sub=[_Fc("a"), _Fc("b")]
        )
        x, y, w = self._Run(p, [2, 4, 6])
        self.assertAllClose(_Relu(x, w.a) @ _Relu(x, w.b), y)

    def testMap(self):
        p = builder_layers.MapLayer.Params().Set(name="map", fn=tf.reduce_max, kwargs={"axis": 1})
        x0, x1, (y0, y1), _ = self._Run(p, [2, 3, 5], [4, 2])
        self.assertAllClose(x0.max(1), y0)
        self.assertAllClose(x1.max(1), y1)

    def testBias(self):
        x, y, w = self._Run(builder_layers.BiasLayer.Params().Set(name="bias", dims=5), [2, 5])
        self.assertAllEqual(w.b, np.zeros(5))
        self.assertAllClose(x, y)

    def testSoftCond(self):
        x = np.float32([[[1, 0], [-2, 0], [0, 0.5]]])
        for nonzeros_mean, mean in ((False, [-1 / 3, 0.5 / 3]), (True, [-0.5, 0.5])):
            with self.session(use_gpu=False, graph=tf.Graph()) as sess:
                tf.random.set_seed(1)
                p = builder_layers.SoftCondLayer.Params().Set(
                    name="cond", cond_dim=2, num_experts=7, nonzeros_mean=nonzeros_mean
                )
                p.body = layers.FCLayer.Params().Set(input_dim=2, output_dim=3)
                layer = p.Instantiate()
                y = layer.FPropDefaultTheta(tf.constant(x))
                tf.global_variables_initializer().run()
                y, w = sess.run([y, layer.vars])
            shares = 1 / (1 + np.exp(-np.dot(mean, w.w)))
            blend = py_utils.NestedMap(w=np.tensordot(shares, w.body.w, 1), b=shares @ w.body.b)
            self.assertAllClose(_Relu(x, blend), y)
