"""Reading a model's folder: its weights, its tokenizer, and what is wrong with it."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import lingo
from lingo import model_registry
from lingo.core import pretrained
from lingo.core.devices import memory
from lingo.core.pretrained import tensor_files
from lingo.core.pretrained.model import RequireMemory
from lingo.errors import DataError, UserError
from lingo.tasks.lm.layers import DecoderLm
from tests.core.pretrained import tiny_models

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def lm():
    return tiny_models.Load(tiny_models.Folder("llama"))


@pytest.fixture
def folder(tmp_path):
    return tiny_models.Copy("llama", tmp_path)


def Rewrite(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


def Read(folder, lm):
    return dict(pretrained.Open(str(folder)).Weights(lm))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: {name.removeprefix("model."): x for name, x in w.items()},
        lambda w: w | {HEAD: w[EMBEDDING]},
        lambda w: {HEAD if name == EMBEDDING else name: x for name, x in w.items()},
        lambda w: w | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.float32([1, 2])},
        lambda w: {name: x.astype(np.float64) for name, x in w.items()},
    ],
)
def test_the_ways_of_saving_a_model_give_the_same_weights(folder, lm, change):
    Rewrite(folder, change)
    safetensors.numpy.save_file({"a": np.float32([1])}, folder / "model-copy.safetensors")
    np.testing.assert_equal(Read(folder, lm), {w.name: w.variable.numpy() for w in lm.Weights()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w | {HEAD: w[EMBEDDING] * 2}, "lm_head.weight differs from .* ties them"),
        (lambda w: w | {"score.weight": w[EMBEDDING]}, "no place for score.weight"),
        (lambda w: w | {EMBEDDING: w[EMBEDDING][:9]}, r"is \[9, 16\], and should be \[304, 16\]"),
        (lambda w: w | {EMBEDDING: w[EMBEDDING].astype(np.int8)}, "I8, so the model is quantised"),
        (lambda w: {k: x for k, x in w.items() if "1.mlp.gate" not in k}, "gate_proj.* missing"),
    ],
)
def test_weights_that_do_not_fit_are_named(folder, lm, change, message):
    Rewrite(folder, change)
    with pytest.raises(DataError, match=message):
        Read(folder, lm)


def test_a_weight_is_read_only_when_asked_for_and_in_its_variables_dtype(monkeypatch):
    model, read = pretrained.Open(str(tiny_models.Folder("llama"))), []
    original = tensor_files.TensorFiles.__getitem__

    def Noting(files, name):
        read.append(name)
        return original(files, name)

    monkeypatch.setattr(tensor_files.TensorFiles, "__getitem__", Noting)
    lm = model.Configure(DecoderLm.Params(name="lm", dtype=tf.bfloat16)).Instantiate()
    weights, name = model.Weights(lm), "lm/softmax/weight_0/var"
    assert name in weights and weights.Shape(name) == (304, 16) and len(list(weights)) == 18
    assert not read
    assert weights[name].dtype == ml_dtypes.bfloat16
    assert read == [EMBEDDING]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{\n,}", "config.json, line 2"),
        ("config.json", "[]", "must hold a JSON object"),
        ("model.safetensors", None, "has no model.safetensors. lingo reads no pytorch_model.bin"),
        ("model.safetensors", "half a download", "Cannot read .*model.safetensors"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json is not a tokenizer"),
        ("generation_config.json", '{"eos_token_id": "2"}', 'eos_token_id is "2"'),
    ],
)
def test_a_bad_file_is_named(folder, lm, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(DataError, match=message):
        Read(folder, lm), pretrained.Open(str(folder)).Tokenizer()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model-9.safetensors", "has no model-9.safetensors, which its"),
        ("../other.safetensors", "must name a safetensors file of this folder"),
        ("pytorch_model.bin", "must name a safetensors file of this folder"),
    ],
)
def test_an_index_names_only_shards_that_are_beside_it(tmp_path, file, message):
    (tmp_path / tensor_files.INDEX).write_text(json.dumps({"weight_map": {"a": file}}))
    with pytest.raises(DataError, match=message):
        tensor_files.TensorFiles(tmp_path)


def test_a_model_that_cannot_fit_is_refused_with_the_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "Total", lambda: 20 * 10**9)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    folder = tiny_models.Copy("llama3", tmp_path, vocab_size=128256, **sizes)
    run = lingo.Load(tmp_path / "none", model="lm.pretrained.Decoder", pretrained=folder)
    with pytest.raises(UserError, match=r"8,030,261,248 weights need 32 GB, .* has 20 GB"):
        run.Predict(prompts="a")  # That is the published count of Llama 3 8B.

    train = model_registry.GetParams("lm.pretrained.Decoder", "Train").task.train
    train.lora.frozen_dtype = "bfloat16"
    RequireMemory("Llama", 8 * 10**9, train)
    train.lora.rank = 0
    with pytest.raises(UserError, match="gradients and moments need 128 GB"):
        RequireMemory("Llama", 8 * 10**9, train)


def test_an_older_file_of_llamas_heeds_legacy_false(tmp_path):
    folder, text = tiny_models.Copy("mistral", tmp_path), "the<|im_end|>cat"
    expected = Tokenizer(folder).Encode(text)  # This file is of the newer kind.

    def Change(name, **fields):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))

    steps = [
        {"type": "Prepend", "prepend": "\u2581"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
    ]
    Change(
        "tokenizer.json", pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps}
    )
    assert Tokenizer(folder).Encode(text) != expected
    Change("tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    assert Tokenizer(folder).Encode(text) == expected


def test_an_added_token_beyond_the_embedding_is_left_out(tmp_path):
    rows = Tokenizer(tiny_models.Folder("llama")).vocab_size
    folder = tiny_models.Copy("llama", tmp_path, vocab_size=rows)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"image_token": "<img>"}))
    assert Tokenizer(folder).vocab_size == rows
    assert max(Tokenizer(folder).Encode("<img>")) < rows


def Tokenizer(folder):
    return pretrained.Open(str(folder)).Tokenizer().Instantiate()


@pytest.mark.parametrize("name", ["llama", "llama3", "mistral", "gemma3"])
def test_the_ids_are_those_of_transformers(name):
    tokenizer = Tokenizer(tiny_models.Folder(name))
    for row in json.loads((tiny_models.Folder(name) / "expected.json").read_text("utf-8")):
        ids = tokenizer.Encode(row["text"])
        assert ids == row["ids"]
        assert tokenizer.EncodePlain(row["text"]) == row["plain"]
        assert tokenizer.prefix_ids + ids + tokenizer.suffix_ids == row["whole"]
        assert tokenizer.Decode([*ids, 303]) == row["decoded"]
    assert (tokenizer.sos_id, tokenizer.eos_id, tokenizer.end_ids) == (0, 2, [2, 0])
    assert tokenizer.special_ids == {0, 1, 2} == set(tokenizer.added_tokens.values())
    assert tokenizer.special_tokens == {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    assert tokenizer.chat_template.startswith("{% for message")


BITS = [*" \n\0az4é日🙂", "the", " cat", "<|im_end|>", "<|", "<0x41>"]
TEXTS = st.lists(st.sampled_from(BITS), max_size=8).map("".join)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3"])
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXTS, min_size=40, max_size=40))
def test_a_graph_decodes_as_the_library_does_and_plain_text_has_no_special_id(name, texts):
    tokenizer = Tokenizer(tiny_models.Folder(name))
    ids = tokenizer.Tokenize(texts)
    decoded = tokenizer.IdsToStrings(ids.to_tensor(), ids.row_lengths()).numpy()
    assert [text.decode() for text in decoded] == list(map(tokenizer.Decode, ids.to_list()))
    assert all(tokenizer.special_ids.isdisjoint(tokenizer.EncodePlain(text)) for text in texts)


def test_a_tokenizer_as_transformers_4_saved_it(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").unlink()
    templates = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_start|>"}}')
    spec = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"truncation": cut}))
    tokenizer = Tokenizer(folder)
    assert (tokenizer.chat_template, tokenizer.end_ids) == ("a", [1, 2])
    assert len(tokenizer.Encode("12345")) == 5


@pytest.mark.parametrize(
    "fields",
    [{"added_tokens_decoder": {"301": {"content": "<x>", "special": True}}}, {"eos_token": "<x>"}],
)
def test_a_token_that_only_the_config_names_gets_the_id_that_transformers_gives_it(folder, fields):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert Tokenizer(folder).Encode("a<x>") == [67, 295]
