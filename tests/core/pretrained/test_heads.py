"""Heads that are kept or new, tensors that may be missing, and models of another kind."""

import json

import numpy as np
import pytest

from lingo.core import layers, pretrained
from lingo.core.pretrained import architecture, tensor_files
from lingo.core.pretrained.architectures import encoders
from lingo.errors import DataError

TENSORS = {
    f"{name}.{kind}": np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for name, rows in [("toy.body", 4), ("toy.pooler", 4), ("classifier", 3)]
    for kind, shape in [("weight", [rows, 4]), ("bias", [rows])]
}


class Toy(pretrained.Architecture):
    MODEL_TYPE = "toy"
    KIND = pretrained.IMAGE_ENCODER
    CLASSES = ("ToyForClassification", "ToyModel")
    OLD_NAMES = {"body.bias": "body.beta"}

    def CountWeights(self, config):
        return 55

    def Configure(self, config, p):
        pass

    def Table(self, p):
        yield from encoders.Linear("fc[0]", "toy.body")
        yield from encoders.Linear("fc[1]", "toy.pooler", pretrained.Part.BELOW_HEAD)
        yield from encoders.Linear("fc[2]", "classifier", pretrained.Part.HEAD)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(architecture._registered, "toy", Toy())


def Loaded(folder, classes, tensors=TENSORS, **fields):
    """The weights that are read, by their keys in the network."""
    config = {"model_type": "toy", "architectures": ["ToyForClassification"]}
    config["id2label"] = {"2": "Owl", "0": "Cat", "1": "Dog"}
    (folder / "config.json").write_text(json.dumps(config | fields))
    tensor_files.Write(folder, iter(tensors.items()))
    p = layers.FeedForwardNet.Params(input_dim=4, hidden_layer_dims=[4, 4, len(classes)])
    network = p.Set(name="net").Instantiate()
    weights = pretrained.Open(str(folder), Toy.KIND).Weights(network, classes)
    names = {weight.variable.ref(): weight.name for weight in network.Weights()}
    keys = {key: names[variable.ref()] for key, variable in network.vars.FlattenItems()}
    return {key: weights[name] for key, name in keys.items() if name in weights}


def test_a_head_that_has_all_classes_gives_their_rows(tmp_path):
    weights = Loaded(tmp_path, ["owl", "cat"])
    np.testing.assert_array_equal(weights["fc[2].w"], TENSORS["classifier.weight"][[2, 0]].T)
    np.testing.assert_array_equal(weights["fc[2].b"], TENSORS["classifier.bias"][[2, 0]])
    assert pretrained.Open(str(tmp_path), Toy.KIND).class_names == ["Cat", "Dog", "Owl"]


def test_a_head_of_as_many_other_classes_is_left_out(tmp_path):
    weights = Loaded(tmp_path, ["Cat", "Dog", "Eel"])
    assert sorted(weights) == ["fc[0].b", "fc[0].w"]


def test_a_model_without_a_head_may_lack_the_layer_below_it(tmp_path):
    body = {"toy.body.weight": TENSORS["toy.body.weight"], "toy.body.beta": np.ones(4, np.float32)}
    weights = Loaded(tmp_path, ["Cat", "Dog"], body, architectures=["ToyModel"])
    assert sorted(weights) == ["fc[0].b", "fc[0].w"]
    assert weights["fc[0].b"].tolist() == [1, 1, 1, 1]


def test_a_head_that_is_kept_needs_the_layer_below_it(tmp_path):
    tensors = {name: x for name, x in TENSORS.items() if "pooler" not in name}
    with pytest.raises(DataError, match=r"toy\.pooler\.weight is missing"):
        Loaded(tmp_path, ["Cat", "Dog"], tensors)


def test_classes_with_a_gap_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"id2label .* must name each class from 0 on"):
        Loaded(tmp_path, ["Cat", "Dog"], id2label={"0": "Cat", "2": "Dog"})


def test_a_model_of_another_kind_is_sent_to_the_model_that_takes_it(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "toy"}')
    with pytest.raises(DataError, match=r"of pictures: use --model=image\.pretrained\.Classifier"):
        pretrained.Open(str(tmp_path), pretrained.TEXT_ENCODER)
