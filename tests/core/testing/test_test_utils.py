import io
import os
import runpy
import subprocess
import sys
import unittest
from unittest import mock

import numpy as np
import pytest

from lingo import compat as tf
from lingo.core import layers, py_utils, rnn_cell, rnn_layers, test_utils


class GraphTest(test_utils.TestCase):
    def _AssertFresh(self):
        self.assertFalse(tf.executing_eagerly())
        self.assertEqual([v.op.name for v in tf.global_variables()], ["global_step"])
        tf.Variable(1.0)

    def testOneGraphIsFresh(self):
        self._AssertFresh()

    def testAnotherGraphIsFresh(self):
        self._AssertFresh()

    def testEvaluateKeepsVariablesAndNestedMaps(self):
        layer = layers.FCLayer.Params(name="fc", input_dim=3, output_dim=2).Instantiate()
        x = tf.random_normal([4, 3])
        self.evaluate(tf.global_variables_initializer())
        x, y, w = self.evaluate([x, layer.FPropDefaultTheta(x), layer.vars])
        self.assertAllClose(np.maximum(x @ w.w + w.b, 0), y)

    def testASessionMakesItsGraphTheDefault(self):
        graph = tf.Graph()
        with self.session(use_gpu=False, graph=graph) as sess:
            self.assertIs(tf.get_default_graph(), graph)
            self.assertIs(tf.get_default_session(), sess)
            self.assertIn("CPU", tf.constant(1).device)
            self.assertEqual(self.evaluate(py_utils.GetGlobalStep()), 0)

    def testASessionRunsAFinalizedGraph(self):
        with tf.Graph().as_default() as graph:
            two = tf.constant(2)
        graph.finalize()
        with self.session(graph=graph) as sess:
            self.assertEqual(sess.run(two), 2)

    def testGradientsThroughALoopThatTheSessionHasRun(self):
        with self.session() as sess:
            cell = rnn_cell.LSTMCellSimple.Params(num_input_nodes=2, num_output_nodes=2)
            rnn = rnn_layers.FRNN.Params(name="rnn", cell=cell, dtype=tf.float64).Instantiate()
            outputs, _ = rnn.FPropDefaultTheta(np.ones([3, 1, 2]), np.zeros([3, 1, 1]))
            loss, bias = tf.reduce_sum(outputs), rnn.vars.cell.b
            sess.run(tf.global_variables_initializer())
            numeric = test_utils.ComputeNumericGradient(sess, loss, bias)
            self.assertAllClose(numeric, tf.gradients(loss, bias)[0])

    def testCollectedUpdatesMoveBatchNormsStatistics(self):
        layer = layers.BatchNormLayer.Params(name="bn", dim=2, decay=0.5).Instantiate()
        with py_utils.CollectUpdates() as updates:
            layer.FPropDefaultTheta(tf.constant([[1.0, 2.0], [3.0, 6.0]]))
        self.evaluate(tf.global_variables_initializer())
        self.evaluate(py_utils.ApplyUpdates(updates))
        self.assertAllClose(layer.vars.moving_mean, [1, 2])

    @test_utils.RunOnCpuAndGpu
    def testNumericGradientOfAVariable(self, use_gpu):
        start = np.array([[1.0, 2.0], [3.0, 4.0]])
        with self.session(use_gpu=use_gpu) as sess:
            x, gain = tf.Variable(start), tf.placeholder(tf.float64, [])
            y = gain * tf.reduce_sum(x**3)
            sess.run(x.initializer)
            sess.graph.finalize()
            found = test_utils.ComputeNumericGradient(sess, y, x, extra_feed_dict={gain: 2})
            self.assertAllClose(found, 6 * start**2)
            found = test_utils.ComputeNumericGradient(sess, y, x, step=2, extra_feed_dict={gain: 1})
            self.assertAllClose(found, [[3, 0], [27, 0]])
            self.assertAllEqual(sess.run(x), start)

    def testNumericGradientOfATensor(self):
        with self.session() as sess:
            x = tf.constant([1.0, 2.0], tf.float64)
            found = test_utils.ComputeNumericGradient(sess, tf.reduce_sum(tf.sin(x)), x)
        self.assertAllClose(found, np.cos([1, 2]))

    def testAGoldenValueIsHeldToSixDigits(self):
        test_utils.CompareToGoldenSingleFloat(self, 2.0, 2.000002)
        test_utils.CompareToGoldenSingleFloat(self, 2.0, 2.001, atol=0.01)
        with mock.patch.dict(os.environ, LINGO_UPDATE_GOLDENS=""), pytest.raises(AssertionError):
            test_utils.CompareToGoldenSingleFloat(self, 2.0, 2.00001)


def RunTests(cls):
    suite = unittest.defaultTestLoader.loadTestsFromTestCase(cls)
    return unittest.TextTestRunner(io.StringIO()).run(suite)


def test_a_test_case_leaves_eager_execution_as_it_was():
    tf.random.set_seed(5)
    try:
        assert RunTests(GraphTest).wasSuccessful()
        assert tf.executing_eagerly()
        assert tf.get_seed(1) == (5, 1)
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize(("gpus", "expected"), [([], [False]), (["GPU:0"], [False, True])])
def test_runs_on_the_gpu_too_if_there_is_one(gpus, expected):
    graphs = {}

    class Test(test_utils.TestCase):
        @test_utils.RunOnCpuAndGpu
        def testIt(self, use_gpu):
            graphs[use_gpu] = tf.get_default_graph()
            self.assertEqual(self.evaluate(tf.constant(1)), 1)

    with mock.patch("tensorflow.config.list_logical_devices", return_value=gpus):
        assert RunTests(Test).wasSuccessful()
    assert list(graphs) == expected
    assert len(set(graphs.values())) == len(expected)


GOLDEN_TEST = """\
from lingo import compat as tf
from lingo.core import test_utils
from lingo.core.test_utils import CompareToGoldenSingleFloat

class Test(test_utils.TestCase):
    def testIt(self):
        é = 1; test_utils.CompareToGoldenSingleFloat(self, {}, 1 / 3)  # 0.5
        CompareToGoldenSingleFloat(
            self,
            {},
            tf.constant(-12.25),
        )
        CompareToGoldenSingleFloat(self, v2=2.5e-5, v1={})
        CompareToGoldenSingleFloat(self, 2.0000001, 2.0)

if __name__ == "__main__":
    tf.test.main()
"""
STALE = GOLDEN_TEST.format("0.5", "-1", "0")
UPDATED = GOLDEN_TEST.format("0.333333", "-12.250000", "2.5e-05")


def RunFile(path, source):
    path.write_text(source, encoding="utf-8")
    return RunTests(runpy.run_path(str(path))["Test"])


@pytest.mark.slow
def test_the_flag_rewrites_goldens_under_tf_test_main(tmp_path):
    path = tmp_path / "golden_test.py"
    path.write_text(STALE, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, path, "--update_goldens"], check=True, env=environment)
    assert path.read_text(encoding="utf-8") == UPDATED


def test_the_environment_variable_rewrites_goldens(tmp_path, monkeypatch):
    path = tmp_path / "golden_test.py"
    monkeypatch.delenv("LINGO_UPDATE_GOLDENS", raising=False)
    assert "LINGO_UPDATE_GOLDENS=1" in RunFile(path, STALE).failures[0][1]
    assert path.read_text(encoding="utf-8") == STALE
    assert RunFile(path, UPDATED).wasSuccessful()
    monkeypatch.setenv("LINGO_UPDATE_GOLDENS", "1")
    assert RunFile(path, STALE).wasSuccessful()
    assert path.read_text(encoding="utf-8") == UPDATED


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (GOLDEN_TEST.format("é", 0, 0), "to 0.333333, because it is not one number"),
        (STALE.replace("1 / 3", "float('nan')"), "not finite"),
    ],
)
def test_a_golden_that_cannot_be_rewritten_fails(tmp_path, monkeypatch, source, message):
    monkeypatch.setenv("LINGO_UPDATE_GOLDENS", "1")
    assert message in RunFile(tmp_path / "golden_test.py", source).failures[0][1]
    assert (tmp_path / "golden_test.py").read_text(encoding="utf-8") == source
