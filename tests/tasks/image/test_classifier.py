import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.core import cluster_factory, hyperparams, py_utils, test_utils
from lingo.errors import DataError
from lingo.tasks.image import input_generator


class GoldenTest(test_utils.TestCase):
    def _runOneStep(self, model):
        loss = self.evaluate(model.GetTask().loss)
        self.evaluate(model.GetTask().train_op)
        return loss

    def testMnistV2(self):
        data_path = input_generator.FakeMnistData(self.get_temp_dir(), train_size=1)
        g = tf.Graph()
        with g.as_default():
            tf.random.set_seed(1618)
            p = model_registry.GetParams("test.MnistV2", "Test")
            p.random_seed = 73234288
            p.input.ckpt = data_path
            p.task.params_init = py_utils.WeightInit.Uniform(0.1, seed=73234288)
            with cluster_factory.ForTestingWorker(mode="sync", job="trainer_client"):
                model = p.Instantiate()
                model.ConstructFPropBPropGraph()
        with self.session(graph=g):
            self.evaluate(tf.compat.v1.global_variables_initializer())
            test_utils.CompareToGoldenSingleFloat(self, 2.303070, self._runOneStep(model))
            test_utils.CompareToGoldenSingleFloat(self, 2.297364, self._runOneStep(model))


def LeNet(**settings):
    p = model_registry.GetParams("image.mnist.LeNet5", "Test").Set(random_seed=1)
    p.input.batch_size = 4
    p.task.Set(**settings)
    return p.Instantiate().GetTask()


def test_lenet5_has_lingvos_variables():
    found = {weight.name: weight.variable.shape for weight in LeNet().Weights()}
    assert found == {
        "lenet5/conv0/w/var": [5, 5, 1, 20],
        "lenet5/conv1/w/var": [5, 5, 20, 50],
        "lenet5/fc/w/var": [2450, 300],
        "lenet5/fc/b/var": [300],
        "lenet5/softmax/weight_0/var": [300, 10],
        "lenet5/softmax/bias_0/var": [10],
    }
    assert {weight.name for weight in LeNet(batch_norm=True).Weights()} - found.keys() == {
        f"lenet5/conv{block}/{name}/var"
        for block in (0, 1)
        for name in ("beta", "gamma", "moving_mean", "moving_variance")
    }


def test_lenet5_evaluates_as_numpy_does():
    task = LeNet(params_init=py_utils.WeightInit.Uniform(0.1))
    batch = task.input.GetPreprocessedInputBatch()
    w, act = task.vars.Transform(lambda var: var.numpy()), batch.data.numpy().astype(float)
    for conv in w.conv:
        padded = np.pad(act, [(0, 0), (2, 2), (2, 2), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (1, 2))
        act = np.maximum(np.einsum("bhwcij,ijco->bhwo", windows, conv.w, optimize=True), 0)
        half = act.shape[1] // 2
        act = act.reshape(4, half, 2, half, 2, -1).max((2, 4))
    logits = np.maximum(act.reshape(4, -1) @ w.fc.w + w.fc.b, 0) @ w.softmax.weight_0
    losses = np.log(np.exp(logits).sum(1)) - logits[range(4), np.int32(batch.label)]
    np.testing.assert_allclose(task.FPropDefaultTheta(batch)[0]["loss"], [losses.mean(), 4], 1e-5)
    # It was built for Test, so it has dropout only when it is asked to train.
    with cluster_factory.SetEval(False):
        assert abs(task.FPropDefaultTheta(batch)[0]["loss"][0] - losses.mean()) > 1e-3
    assert abs(task.TrainStep(batch)["loss"][0] - losses.mean()) > 1e-3


def test_accuracy_breaks_ties_as_argmax_does_and_skips_filler():
    logits = np.zeros((6, 10), np.float32)
    logits[3, 7] = logits[5, 0] = 1
    logits[4] = np.nan
    batch = py_utils.NestedMap(
        data=tf.zeros([6, 28, 28, 1]),
        label=tf.constant([0.0, 4, 5, 7, 0, 0]),
        weight=tf.constant([1.0, 1, 1, 1, 1, 0]),
    )
    task = LeNet(is_eval=True)
    metrics, _ = task.ComputeLoss(task.theta, py_utils.NestedMap(logits=tf.constant(logits)), batch)
    for name, hits in {"accuracy": 2, "error": 3, "acc5": 3, "error5": 2}.items():
        np.testing.assert_allclose(metrics[name], [hits / 5, 5], 1e-6)


def test_decoding_agrees_with_evaluation():
    task = LeNet(is_eval=True)
    batch = task.input.GetPreprocessedInputBatch()
    classes = np.argmax(task.ComputePredictions(task.theta, batch).logits, 1)
    batch.label = tf.constant((classes + np.array([0, 0, 1, 0])) % 10)
    batch.weight = tf.constant([1.0, 1, 1, 0])
    metrics = task.CreateDecoderMetrics()
    rows = task.PostProcessDecodeOut(task.Decode(batch).Transform(np.asarray), metrics)
    assert [(key, row["label"]) for key, row in rows] == [
        (batch.sample_ids[i], classes[i]) for i in range(3)
    ]
    assert metrics["accuracy"].value == pytest.approx(2 / 3)
    assert float(task.FPropDefaultTheta(batch)[0]["accuracy"][0]) == pytest.approx(2 / 3)


def test_sizes_that_do_not_fit_name_their_param():
    with pytest.raises(hyperparams.ParamsError, match=r"filter_shapes has .* takes 3 channels"):
        LeNet(filter_shapes=[(5, 5, 3, 2)], window_shapes=[(2, 2)])
    task = LeNet(**{"softmax.num_classes": 9})
    with pytest.raises(DataError, match="num_classes is 9"):
        task.CheckData(task.input)
