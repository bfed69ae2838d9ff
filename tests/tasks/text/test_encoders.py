"""Each encoder of text against what transformers computed for a tiny random model."""

import json
import math
import shutil

import huggingface_hub
import numpy as np
import pytest

import lingo
from lingo.core import pretrained
from lingo.core.params import assets
from lingo.core.params.nested_map import NestedMap
from lingo.core.pretrained import sentence_transformers, tensor_files, tokenizer
from lingo.errors import DataError
from tests.core.pretrained import tiny_models
from tests.core.pretrained.loopback_hub import hub as hub
from tests.tasks.text import made_up

MODEL = "text.pretrained.Classifier"


def Published(folder, tmp_path, **overrides):
    return lingo.Load(tmp_path / "none", model=MODEL, pretrained=folder, overrides=overrides)


def Classify(task, texts):
    """All in one batch, so that most are padded."""
    batch = task.input.Collate([task.input.Encode("\x1f".join(x))[0] for x in texts])
    return batch, task.Classify(NestedMap(batch))


@pytest.mark.parametrize("name", made_up.NAMES)
def test_ids_logits_and_embeddings_are_those_of_transformers(name, tmp_path):
    rows, run = made_up.Expected(name), Published(made_up.TINY / name, tmp_path)
    batch, fetches = Classify(run.task, [row["texts"] for row in rows])
    for row, ids, mask in zip(rows, batch["input_ids"], batch["attention_mask"], strict=True):
        assert ids[mask > 0].tolist() == row["ids"]
    for ours, theirs in (("logits", "logits"), ("embedding", "mean")):
        tiny_models.AssertLogitsAgree(fetches[ours], np.array([row[theirs] for row in rows]))

    before = tensor_files.TensorFiles(made_up.TINY / name)
    after = tensor_files.TensorFiles(tmp_path / run.Export("huggingface")["huggingface"]["path"])
    assert set(before) == set(after)
    for key in before:
        np.testing.assert_array_equal(before[key], after[key])
    count = sum(math.prod(before.Shape(key)) for key in before)
    model = pretrained.Open(str(after.folder), pretrained.TEXT_ENCODER)
    assert model.num_weights == pytest.approx(count, rel=0.06)
    assert model.class_names == ["NO", "MAYBE", "YES"]


def test_a_special_token_in_a_text_stays_text():
    model = pretrained.Open(str(made_up.TINY / "roberta"), pretrained.TEXT_ENCODER)
    ids, _, _ = model.Tokenizer().Instantiate().EncodeForEncoder(["a</s><pad>"])
    assert (ids[0], ids[-1]) == (0, 2) and not {0, 1, 2} & set(ids[1:-1])


def SentenceTransformer(folder, pooling, normalize):
    made_up.Copy("bert", folder, architectures=["BertModel"])
    (folder / "1_Pooling").mkdir()
    steps = ["Transformer", "Pooling", "Normalize"][: 2 + normalize]
    modules = [{"type": f"sentence_transformers.models.{step}"} for step in steps]
    (folder / "modules.json").write_text(json.dumps(modules))
    flags = {"pooling_mode_cls_token": pooling == "first", "pooling_mode_max_tokens": normalize}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    return folder


@pytest.mark.parametrize(("pooling", "normalize"), [("first", False), ("max", True)])
def test_a_sentence_transformer_gives_its_own_embeddings(tmp_path, pooling, normalize):
    folder = SentenceTransformer(tmp_path / "model", pooling, normalize)
    run = Published(folder, tmp_path)
    short, long = run.Predict(prompts=["cat", "the cat is good and bad"])
    assert list(short) == ["input", "embedding"] and long["truncated"]
    ids = np.array([run.task.input.Encode("cat")[0]["input_ids"]])
    vectors = run.task.network.FPropDefaultTheta(ids, np.zeros(ids.shape), 0 * ids).vectors[0]
    expected = np.max(vectors, 0) if pooling == "max" else vectors[0]
    expected /= np.linalg.norm(expected) if normalize else 1
    np.testing.assert_allclose(short["embedding"], expected, atol=1e-5)

    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.Dense"}]))
    with pytest.raises(DataError, match=r"modules\.json has the modules .*Dense"):
        sentence_transformers.Read(str(folder))


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_what_transformers_has_cached_does_not_show_the_pooling(hub, tmp_path, pooling):
    is_plain = pooling == "mean"
    folder = made_up.TINY / "bert" if is_plain else SentenceTransformer(tmp_path, pooling, False)
    hub.Publish("made/up", folder)
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download("made/up", name)
    with pytest.raises(DataError, match=r"without modules\.json.*Add --download"):
        Published("made/up", tmp_path).Predict(prompts="cat")
    fetched = lingo.Load(tmp_path / "none", model=MODEL, pretrained="made/up", download=True)
    assert fetched.task.params.pooling == pooling
    hub.models.clear()
    assert Published("made/up", tmp_path).task.params.pooling == pooling


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_attention_heads": 5}, "must divide hidden_size"),
        ({"model_type": "llama"}, r"use --model=lm\.pretrained\.Decoder"),
    ],
)
def test_a_config_that_is_not_followed_is_refused(tmp_path, fields, fault):
    with pytest.raises(DataError, match=fault):
        Published(made_up.Copy("bert", tmp_path / "model", **fields), tmp_path).Predict(prompts="a")


def test_a_tokenizers_own_limit_is_not_handed_to_clients(tmp_path):
    folder = shutil.copytree(made_up.TINY / "bert", tmp_path / "model")
    limit = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    spec = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"truncation": limit}))
    assert not json.loads(assets.Read(tokenizer.ParamsOf(folder).tokenizer_json))["truncation"]


def test_a_published_model_asks_what_a_tab_means(tmp_path):
    run = lingo.Load(tmp_path, model="text.pretrained.Classifier", pretrained=made_up.TINY / "bert")
    with pytest.raises(DataError, match=r"it has a tab.*input\.form"):
        run.Predict(prompts="the cat\tsat")
