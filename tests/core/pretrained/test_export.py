"""Writing a model back, against the files that transformers wrote."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.core import pretrained, tokenizers
from lingo.core.data.tokenizers import Propose
from lingo.core.params import assets
from lingo.core.pretrained import tensor_files
from lingo.core.pretrained.export import Change, Exporter, NoAdapterError
from lingo.errors import UserError
from lingo.tasks.lm import recipes
from lingo.tasks.lm.layers import DecoderLm
from tests.core.pretrained import tiny_models


def Unallocated(p):
    with tf.Graph().as_default():
        return p.Set(name="lm").Instantiate()


def ExporterOf(lm, files=None, **more):
    return Exporter(pretrained.ModelToExport(pretrained.DECODER, lm, "lm", files or {}, **more))


def Published(name):
    model = pretrained.Open(str(tiny_models.Folder(name)))
    return model, Unallocated(model.Configure(DecoderLm.Params()))


def Floats(folder):
    return {name: x.astype(np.float32) for name, x in tensor_files.TensorFiles(folder).items()}


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_the_round_trip_keeps_the_weights_the_config_and_the_tokenizer(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 30_000 if name == "mistral" else 10**9)
    (model, lm), out = Published(name), tmp_path / "out"
    files = pretrained.TokenizerFiles(model.Tokenizer().Instantiate())
    ExporterOf(lm, files, config=model.ConfigAsset()).WriteModel(out, model.Weights(lm).__getitem__)
    np.testing.assert_equal(Floats(out), Floats(model.folder))
    assert (out / tensor_files.INDEX).exists() == (name == "mistral")
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    again = pretrained.Open(str(out))
    assert again.config.values == model.config.values | dict.fromkeys(
        ["dtype", "torch_dtype"], "float32"
    )
    assert (out / "chat_template.jinja").read_text().startswith("{% for message")
    ours, theirs = again.Tokenizer(), model.Tokenizer()
    assert (ours.tokenizer_json, ours.end_ids) == (theirs.tokenizer_json, theirs.end_ids)
    assert json.loads(assets.Read(ours.tokenizer_config)) == json.loads(
        assets.Read(theirs.tokenizer_config)
    )


@pytest.mark.parametrize("name", tiny_models.NAMES)
def test_params_alone_give_the_config_that_transformers_wrote(name, tmp_path):
    (model, lm), out = Published(name), tmp_path / "out"
    ExporterOf(lm, source="made/up").WriteModel(out, model.Weights(lm).__getitem__)
    again = pretrained.Open(str(out))
    assert again.Configure(DecoderLm.Params()) == model.Configure(DecoderLm.Params())
    theirs = {key: x for key, x in model.config.values.items() if x is not None}
    shared = again.config.values.keys() & theirs.keys() - {"dtype", "activation_function"}
    shared = [key for key in shared if not key.endswith("token_id")]
    assert {key: again.config.values[key] for key in shared} == {key: theirs[key] for key in shared}
    assert {"model_type", "architectures", "vocab_size", "tie_word_embeddings"} <= set(shared)


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_an_adapter_by_pefts_formula_gives_the_merged_weights(name, tmp_path):
    (model, lm), rng = Published(name), np.random.default_rng(0)
    weights, changes = dict(model.Weights(lm)), {}
    for key in [key for key in weights if key.endswith("/w/var")]:
        rows, columns = weights[key].reshape(len(weights[key]), -1).shape
        a, b, scale = Change(rng.normal(size=[rows, 2]), rng.normal(size=[2, columns]), 1.5)
        weights[key] = weights[key] + scale * (a @ b).reshape(weights[key].shape)
        changes[key] = Change(a, b, scale)
    exporter = ExporterOf(lm, source="made/up")
    exporter.WriteModel(tmp_path / "merged", weights.__getitem__)
    exporter.WriteAdapter(tmp_path / "adapter", changes)

    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    factors = safetensors.numpy.load_file(tmp_path / "adapter/adapter_model.safetensors")
    expected = Floats(model.folder)
    assert len(config["target_modules"]) == (8 if name == "gpt2" else 14)
    for module in config["target_modules"]:
        a, b = (factors[f"base_model.model.{module}.lora_{part}.weight"] for part in "AB")
        change = config["lora_alpha"] / config["r"] * b @ a
        expected[f"{module}.weight"] += change.T if config["fan_in_fan_out"] else change
    for key, found in Floats(tmp_path / "merged").items():
        np.testing.assert_allclose(found, expected[key], atol=1e-5)


def test_what_peft_cannot_hold_is_named(tmp_path):
    _, lm = Published("llama")
    query = next(weight.name for weight in lm.Weights() if "/query/" in weight.name)
    for source, name, message in [
        (None, query, "did not start from a published model"),
        ("made/up", "lm/softmax/weight_0/var", "not the matrix of a linear layer"),
        ("made/up", query, "not of low rank in the published layout"),
    ]:
        with pytest.raises(NoAdapterError, match=message):
            change = Change(np.ones([64, 1]), np.ones([1, 4]), 1.0)
            ExporterOf(lm, source=source).WriteAdapter(tmp_path / "adapter", {name: change})
    assert not (tmp_path / "adapter").exists()


def test_another_network_is_refused_with_the_overrides_that_would_do(tmp_path):
    p = recipes.SmallTransformer(100).lm.Set(**{"stack.num_layers": 1, "stack.dropout_prob": 0.1})
    with pytest.raises(UserError, match="nearest is llama") as error:
        ExporterOf(Unallocated(p))
    activation = "stack.transformer_layer_params_tpl.tr_fflayer_tpl.activation"
    lines = [line.strip() for line in str(error.value).splitlines()[1:]]
    assert sorted(lines) == ["lm.softmax.use_bias:False", f"lm.{activation}:'SWISH_GLU'"]

    # This network keeps its softmax as [dim, vocab], which no published one does.
    lm = p.Set(is_eval=True, **{activation: "SWISH_GLU", "softmax.use_bias": False}).Instantiate()
    values = {weight.name: weight.variable.numpy() for weight in lm.Weights()}
    ExporterOf(lm).WriteModel(tmp_path / "out", values.__getitem__)
    expected = tiny_models.Logits(lm, [4, 5, 6])
    found = tiny_models.Logits(tiny_models.Load(tmp_path / "out"), [4, 5, 6])
    tiny_models.AssertLogitsAgree(found, expected)


def test_an_override_that_changes_the_result_is_not_hidden_by_the_kept_config():
    model = pretrained.Open(str(tiny_models.Folder("llama")))
    p = model.Configure(DecoderLm.Params()).Set(**{"softmax.logits_abs_max": 3.0})
    with pytest.raises(UserError, match=r"lm\.softmax\.logits_abs_max:None"):
        ExporterOf(Unallocated(p), config=model.ConfigAsset())


def test_a_network_from_nothing_is_no_qwen2_since_transformers_would_change_its_ids():
    with pytest.raises(UserError, match="No architecture"):
        ExporterOf(Published("qwen2")[1])


LEARNED = {
    "bytes": tokenizers.ByteTokenizer.Params(),
    "characters": tokenizers.CharTokenizer.Params(),
    "no bytes": tokenizers.CharTokenizer.Params(byte_fallback=False),
    "pieces": tokenizers.SentencePieceTokenizer.Params(vocab_size=300),
    "no space": tokenizers.SentencePieceTokenizer.Params(vocab_size=300, add_dummy_prefix=False),
}
BITS = [*" \n\tahz4é日🙂", "the", " cat", "  ", "that"]


@pytest.mark.parametrize("kind", LEARNED)
@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from(BITS), max_size=9).map("".join), min_size=80, max_size=80))
def test_a_learned_vocabulary_gives_the_same_ids_in_the_library(kind, texts):
    p = LEARNED[kind].Copy()
    for key, value in Propose("", p, lambda: ["the cat sat  on thé mat, that is that"] * 9):
        p.Set(**{key[1:]: value})
    ours = p.Instantiate()
    files = pretrained.TokenizerFiles(ours, adds_start=True, composes_accents=True)
    theirs = pretrained.HubTokenizer.Params(
        tokenizer_json=assets.Put("a.json", files["tokenizer.json"]),
        tokenizer_config=assets.Put("b.json", files["tokenizer_config.json"]),
    ).Instantiate()
    assert (theirs.prefix_ids, theirs.eos_id) == ([ours.sos_id], ours.eos_id)
    assert theirs.Encode("e\u0301") == ours.Encode("é")
    for text in texts:
        assert theirs.Encode(text) == (ids := ours.Encode(text))
        assert ours.unk_id in ids or theirs.Decode(ids) == text


def test_a_vocabulary_that_the_format_cannot_express():
    with pytest.raises(UserError, match="cannot express this AsciiTokenizer"):
        pretrained.TokenizerFiles(tokenizers.AsciiTokenizer.Params().Instantiate())
