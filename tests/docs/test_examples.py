"""The Python examples of the manual. test_commands.py runs those that need a trained model."""

import io
import re
import unittest

import numpy as np
import pytest
import tensorflow as tf

import lingo
from lingo.core import base_model_params, catalogue, classifier, layer_contract, py_utils
from lingo.core.pretrained import architecture
from tests.core.pretrained import tiny_models
from tests.docs import pages


@pytest.mark.slow
def test_builders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = pages.RunPython("builders.md", tmp_path)
    run = names["run"]
    assert run.result["eval_test"]["accuracy"] > 0.8
    assert "digits/network/stem/linear/w/var" in [weight.name for weight in run.task.Weights()]
    assert names["features"].shape == [2, 3, 10, 8]
    assert names["feature_paddings"].numpy().tolist() == [[0, 0, 0], [0, 0, 1]]
    shorter = names["frames"].Transform(lambda x: x[1:, :6])
    alone = names["encoder"].FPropDefaultTheta(shorter).vec
    np.testing.assert_allclose(names["encoded"][1:, :6], alone, atol=1e-4)


def test_an_input_with_a_file_for_each_example(tmp_path):
    names = {"__name__": __name__, "catalogue": catalogue, "np": np, "tf": tf}
    exec(pages.Block("catalogue.md", "class Signals"), names)
    signals = names["Signals"]
    for label, sign in ("down", -1), ("up", 1):
        (tmp_path / "data" / label).mkdir(parents=True)
        for length in range(1, 11):
            np.save(tmp_path / "data" / label / f"{length}.npy", np.full(length, sign))

    class Sign(classifier.ClassifierTask):
        def _CreateLayerVariables(self):
            self.CreateVariable("w", py_utils.WeightParams([2], py_utils.WeightInit.Constant(0.0)))

        def ComputePredictions(self, theta, batch):
            return tf.reduce_sum(batch.signal, axis=1, keepdims=True) * theta.w

    class Model(base_model_params.SingleTaskModelParams):
        def Train(self):
            return signals.Params()

        def Task(self):
            p = Sign.Params(name="sign")
            p.train.learning_rate = 0.1
            return p

        def ProposeParams(self, p):
            yield from signals.ProposeClasses(p)

    run = lingo.Train(Model, data_dir=tmp_path / "data", logdir=tmp_path / "run", max_steps=2)
    assert [line["label"] for line in run.Predict(tmp_path / "data")] == ["down"] * 10 + ["up"] * 10


def test_decoding(tmp_path):
    scores = pages.RunPython("decoding.md", tmp_path)["hyps"].scores.numpy()
    assert (scores[:, 0] >= scores[:, 1]).all()


def test_detection(tmp_path):
    assert pages.RunPython("detection.md", tmp_path)["metric"].value == 100


def test_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pages.RunPython("python.md", tmp_path)["run"].logdir == tmp_path / "runs/Line"


def test_scaling(tmp_path):
    names = pages.RunPython("scaling.md", tmp_path)
    assert names["metrics"]["num_samples_in_batch"][0] == names["p"].input.batch_size


@pytest.mark.slow
def test_gshard(tmp_path):
    assert pages.RunPython("gshard.md", tmp_path)["hyps"].lengths.shape == [2, 1]


def test_pipelining(tmp_path):
    net = pages.RunPython("pipelining.md", tmp_path)["net"]
    assert net.FPropDefaultTheta(tf.ones([32, 64])).shape == [32, 64]


def test_remote_input(tmp_path, capsys):
    pages.RunPython("remote-input.md", tmp_path)
    assert re.fullmatch(r"\[b'a', (np.int32\()?1\)?\]\n", capsys.readouterr().out)


def test_check(tmp_path, monkeypatch):
    monkeypatch.setenv("LINGO_UPDATE_GOLDENS", "1")
    pages.RunPython("check.md", tmp_path)["test_model"]("bench.LeNet5")
    assert (tmp_path / "params/bench.LeNet5.txt").exists()


def AssertPasses(test_case, least_count):
    suite = unittest.defaultTestLoader.loadTestsFromTestCase(test_case)
    log = io.StringIO()
    result = unittest.TextTestRunner(log).run(suite)
    assert result.testsRun - len(result.skipped) >= least_count
    assert result.wasSuccessful(), log.getvalue()


def test_from_lingvo(tmp_path, monkeypatch):
    """The page's golden value was recorded from Lingvo 0.14.2."""
    monkeypatch.delenv("LINGO_UPDATE_GOLDENS", raising=False)
    AssertPasses(pages.RunPython("from-lingvo.md", tmp_path)["GateTest"], 1)


def test_writing_a_layer(tmp_path, monkeypatch):
    monkeypatch.delenv("LINGO_UPDATE_GOLDENS", raising=False)
    names = pages.RunPython("writing-a-layer.md", tmp_path)
    names["test_shapes"]()
    names["test_contract"]()
    AssertPasses(names["RunningMeanTest"], 3)
    for name, promise in layer_contract.CLAUSES.items():
        assert f"| `{name}` | {promise} |" in pages.Text("writing-a-layer.md")


def test_pretrained(tmp_path, monkeypatch):
    monkeypatch.setattr(architecture, "_registered", dict(architecture._registered))
    pages.RunPython("pretrained.md", tmp_path)
    lm, expected = tiny_models.Load(tiny_models.Folder("arcee")), tiny_models.Expected("arcee")
    tiny_models.AssertLogitsAgree(tiny_models.Logits(lm, expected["ids"]), expected["logits"])
