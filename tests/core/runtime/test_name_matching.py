"""Warm starts of embeddings and output layers whose names have changed."""

import json
import logging

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_layer, base_model, layers, optimizer, py_utils, tokenizers
from lingo.core.layers import embedding
from lingo.core.model import named_axes
from lingo.core.params import assets
from lingo.core.runtime import checkpointer, warm_start
from lingo.errors import UserError
from lingo.tasks.asr.decoder import CtcDecoder, Speller

DIM = 5
SOFTMAX = layers.SimpleFullSoftmax.Params(input_dim=DIM)


class Task(base_model.BaseTask):
    class Params(base_model.BaseTask.Params):
        names: list[str] = []
        table: base_layer.BaseLayer.Params | None = None

    def __init__(self, params):
        super().__init__(params)
        p = self.params
        size = next(key for key in ("num_classes", "vocab_size", "output_dim") if key in p.table)
        self.CreateChild("table", p.table.Copy().Set(**{size: len(p.names)}))

    def NamedAxes(self):
        if hasattr(self.table, "NamedAxes"):
            return self.table.NamedAxes(list(self.params.names))
        return named_axes.Of(self.table, "classes", self.params.names)


class UsersLayer(base_layer.BaseLayer):
    class Params(base_layer.BaseLayer.Params):
        num_classes: int = 0

    def __init__(self, params):
        super().__init__(params)
        self.CreateVariable("body", py_utils.WeightParams([3, 4]))
        self.CreateVariable("head", py_utils.WeightParams([self.params.num_classes, DIM]))


def Model(names, table=SOFTMAX, name="task", **train):
    """A model with a name for each letter, in which no two weights are alike."""
    p = Task.Params(name=name, names=list(names), table=table)
    p.train.Set(**train)
    model = base_model.SingleTaskModel.Params(p).Instantiate()
    model.PrepareTraining()
    for weight in model.Weights():
        weight.variable.assign(tf.random.normal(weight.variable.shape))
    return model


def Saved(model, folder):
    return checkpointer.Checkpointer(folder, model).Save()


def ByName(model):
    """What the layer computes for each name: its embedding, or its output for a fixed input."""
    task = model.GetTask()
    table, names = task.table, task.params.names
    if isinstance(table, (layers.EmbeddingLayer, layers.SimpleEmbeddingLayer)):
        rows = table.EmbLookup(table.theta, tf.range(len(names)))
    elif isinstance(table, CtcDecoder):
        encoded = py_utils.NestedMap(features=tf.eye(DIM)[None], paddings=tf.zeros([1, DIM]))
        rows = tf.transpose(table.Logits(table.theta, encoded)[0][0, :, :-1])
    elif isinstance(table, Speller):
        output = table.output.FPropDefaultTheta(tf.eye(2 * DIM))
        vectors = table.embedding.EmbLookupDefaultTheta(tf.range(len(names)))
        rows = tf.concat([tf.transpose(output), vectors], 1)
    else:
        rows = tf.transpose(table.Logits(table.theta, tf.eye(DIM)))
    return dict(zip(names, rows.numpy(), strict=True))


TABLES = {
    "softmax": SOFTMAX,
    "class-major softmax": SOFTMAX.Copy().Set(use_num_classes_major_weight=True),
    "softmax in shards": SOFTMAX.Copy().Set(num_shards=2),
    "shared softmax": layers.SharedSoftmaxLayer.Params(input_dim=DIM),
    "embedding": layers.SimpleEmbeddingLayer.Params(embedding_dim=DIM),
    "embedding in shards": layers.EmbeddingLayer.Params(embedding_dim=DIM, max_num_shards=3),
    "ctc": CtcDecoder.Params(input_dim=DIM),
    "speller": Speller.Params(input_dim=DIM, rnn_dim=DIM, embedding_dim=2, atten_dim=2),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("names", ["dxab", "xdcyba"])
def test_shared_names_move_and_new_ones_start_afresh(tmp_path, monkeypatch, caplog, table, names):
    monkeypatch.setattr(embedding, "_WEIGHTS_PER_SHARD", 1)
    old = Model("abcd", TABLES[table])
    start = {"init_from_checkpoint_override": Saved(old, tmp_path), "reset_trainer": True}
    new = Model(names, TABLES[table], **start)
    expected = ByName(new) | ByName(old)
    with caplog.at_level(logging.INFO, "lingo"):
        warm_start.WarmStart(new)
    for name, found in ByName(new).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-6, err_msg=name)
    said = {"dxab": "x. Only in the checkpoint: c.", "xdcyba": "x, y. Only in the checkpoint: none"}
    assert f"newly initialised: {said[names]}" in caplog.text


@pytest.mark.parametrize("end", ["", "/ExponentialMovingAverage"])
def test_rules_match_names_under_another_layers_name(tmp_path, end):
    old = Model("abc", name="old", ema_decay=0.5)
    for weight in old.Weights():
        old.ema.average(weight.variable).assign(weight.variable)
    rules = {Saved(old, tmp_path): ([("task/(.*)", f"old/%s{end}")], [])}
    new = Model("cab", init_from_checkpoint_rules=rules)
    warm_start.WarmStart(new)
    np.testing.assert_equal(ByName(new), ByName(old))


def test_a_checkpoints_lora_is_merged_before_its_rows_move(tmp_path):
    old = Model("abc", **{"lora.rank": 2})
    new = Model("cab", init_from_checkpoint_override=Saved(old, tmp_path), reset_trainer=True)
    warm_start.WarmStart(new)
    for name, found in ByName(new).items():
        np.testing.assert_allclose(found, ByName(old)[name], atol=1e-5)


@pytest.mark.parametrize(
    ("names", "train", "phrase"),
    [
        ("abx", {}, "other classes: row 2 of task/table/weight_0/var stands for x, but for c"),
        ("cab", {"lora.rank": 2}, "LoRA adapters cannot follow"),
        (
            "cab",
            {"optimizer": optimizer.XLAShardingAdafactor.Params(min_dim_size_to_factor=2)},
            "optimiser cannot",
        ),
    ],
)
def test_a_trainer_whose_state_cannot_follow_is_refused(tmp_path, names, train, phrase):
    source = Saved(Model("abc", **train), tmp_path)
    with pytest.raises(UserError, match=rf"(?s){phrase}.*Add --reset_trainer"):
        warm_start.WarmStart(Model(names, init_from_checkpoint_override=source, **train))


def test_a_layer_of_unknown_layout_is_refused_if_only_its_shape_fits(tmp_path):
    old = Model("abc", UsersLayer.Params())
    start = {"init_from_checkpoint_override": Saved(old, tmp_path), "reset_trainer": True}
    with pytest.raises(UserError, match="does not know how the layer"):
        warm_start.WarmStart(Model("cab", UsersLayer.Params(), **start))
    for names, alike in (("abc", ["body", "head"]), ("abcd", ["body"])):
        new = Model(names, UsersLayer.Params(), **start)
        warm_start.WarmStart(new)
        ours, theirs = (model.GetTask().table.vars for model in (new, old))
        assert [key for key in sorted(ours) if np.array_equal(ours[key], theirs[key])] == alike


def WriteCheckpoint(prefix, entries):
    """A softmax whose biases are 1, 2 and 3, written by TensorFlow alone."""
    tensors = {"task/table/bias_0/var": [1.0, 2.0, 3.0], **entries}
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[tf.constant(value) for value in tensors.values()],
    )
    return str(prefix)


def test_the_names_in_a_checkpoint_of_format_2(tmp_path):
    axes = """[{"kind": "classes", "weight": "task/table/bias_0/var", "axis": 0,
        "names": ["a", "b", "c"], "shards": ["task/table/bias_0/var"]}]"""
    entries = {"lingo/format_version": np.int64(2), "lingo/named_axes": axes}
    source = WriteCheckpoint(tmp_path / "ckpt", entries)
    new = Model("cab", init_from_checkpoint_override=source, reset_trainer=True)
    warm_start.WarmStart(new)
    assert new.GetTask().table.vars.bias_0.numpy().tolist() == [3, 1, 2]


def test_without_names_only_a_rule_that_names_its_source_in_full_loads_a_table(tmp_path):
    source = WriteCheckpoint(tmp_path / "ckpt", {})
    by_pattern = Model("cab", init_from_checkpoint_rules={source: ([("(.*bias.*)", "%s")], [])})
    with pytest.raises(UserError, match="does not say which classes"):
        warm_start.WarmStart(by_pattern)
    rule = (".*bias", "task/table/bias_0/var")
    in_full = Model("cab", init_from_checkpoint_rules={source: ([rule], [])})
    warm_start.WarmStart(in_full)
    assert in_full.GetTask().table.vars.bias_0.numpy().tolist() == [1, 2, 3]


def test_a_restore_refuses_other_names(tmp_path):
    Saved(Model("abc"), tmp_path)
    with pytest.raises(UserError, match="other classes, or in another order"):
        checkpointer.Checkpointer(tmp_path, Model("cab")).Restore()


def test_a_token_has_one_name_in_every_kind_of_vocabulary():
    fields = {"format_version": 1, "byte_fallback": True, "characters": "é"}
    file = assets.Put("characters.json", json.dumps(fields).encode())
    characters = tokenizers.CharTokenizer.Params(vocab=file).Instantiate()
    p = tokenizers.SentencePieceTokenizer.Params(vocab_size=270, add_dummy_prefix=False)
    [(_, p.spm_model)] = tokenizers.Propose("tokenizer", p, lambda: ["a é a é"])
    for tokenizer in (characters, p.Instantiate()):
        names = tokenizer.TokenNames()
        assert len(set(names)) == tokenizer.vocab_size
        assert names[:3] == ["<unk>", "<s>", "</s>"]
        found = [names[i] for text in "aéñ" for i in tokenizer.Encode(text)]
        assert found == ['"a"', '"é"', "<0xC3>", "<0xB1>"]
