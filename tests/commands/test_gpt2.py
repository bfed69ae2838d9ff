"""lm.gpt2.Small on a tiny made-up GPT-2: as it is, and fine-tuned."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.core import predictor
from lingo.core.runtime import checkpointer
from tests.core.pretrained import tiny_models
from tests.core.pretrained.loopback_hub import hub as hub
from tests.tasks.lm.gpt2 import made_up

MODEL = "lm.gpt2.Small"


def test_the_weights_give_gpt2s_logits(tmp_path):
    p = model_registry.GetParams(MODEL, "Train")
    p.task.pretrained = str(made_up.Write(tmp_path, layers=2))
    for key, value in model_registry.GetClass(MODEL)().ProposeParams(p):
        p.Set(**{key: value})
    model = p.Instantiate()
    task, ids = model.GetTask(), np.arange(0, 240, 10)
    checkpointer.Assign(model.NetworkVariables(), tmp_path, task.PretrainedWeights())
    logits = task.lm.Logits(task.theta.lm, ids[:, None], None)[:, 0]
    np.testing.assert_allclose(logits, made_up.Logits(ids, layers=2), atol=1e-4)

    for key, value, message in (
        ("num_layers", 1, "no place for transformer.h.1"),
        ("hidden_dim", 5, "should be"),
    ):
        other = p.Copy().Set(**{f"task.lm.stack.{key}": value}).Instantiate()
        with pytest.raises(ValueError, match=message):
            other.GetTask().PretrainedWeights()


@pytest.mark.slow
def test_predicting_needs_no_run_and_downloads_only_when_asked(new_run, tmp_path, hub):
    hub.Publish("openai-community/gpt2", made_up.Write(tmp_path / "gpt2"))
    run, flags = new_run(MODEL), ["--mode=predict", "--prompt=a cat", "task.decode.max_steps:6"]
    run(*flags, status=2).Says("openai-community/gpt2", "--download", "task.pretrained")
    assert not hub.requests
    ids = [made_up.VOCAB["a"], made_up.VOCAB["Ġcat"]]
    for _ in range(6):
        ids.append(made_up.Logits(ids)[-1].argmax())
    letters = "".join(list(made_up.VOCAB)[i] for i in ids)
    expected = bytes(map(made_up.ALPHABET.index, letters)).decode(errors="replace")
    outcome = run(*flags, "--download")
    assert outcome.result["text"] == expected and "Warning" not in outcome.err
    assert not run.path.exists()


@pytest.mark.slow
def test_lora_resumes_exactly_and_exports_merged(new_run, tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat on the mat\n" * 36)
    folder = made_up.Write(tmp_path / "gpt2")
    flags = [f"--data_dir={tmp_path / 'text.txt'}", f"task.pretrained:{json.dumps(str(folder))}"]
    flags += ["train.lora.rank:2", "train.learning_rate:0.1", "train.save_max_to_keep:9"]
    whole = new_run(MODEL)
    whole(*flags, "--max_steps=6", "--job=trainer", "train.save_interval_steps:3")
    first, last = whole.Tensors(0), whole.Tensors(6)
    np.testing.assert_array_equal(
        last["gpt2/lm/softmax/weight_0/var"], made_up.Weights()["wte.weight"]
    )
    changed = [name for name in last if name.endswith("/var") and (first[name] != last[name]).any()]
    assert len(changed) == 8
    assert all("/lora_" in name for name in changed)
    assert whole.Column("loss")[-1] < whole.Column("loss")[0] - 1

    shutil.rmtree(folder)
    resumed = whole.CopyTo(tmp_path).As(None)
    for path in resumed.path.glob("train/ckpt-00000006.*"):
        path.unlink()
    assert resumed("--job=trainer").result["start_step"] == 3
    resumed.AssertSameAs(whole)

    resumed("--mode=write_inference_graph", "task.decode.max_steps:2")
    exported = tf.saved_model.load(str(resumed.path / "export/saved_model"))
    saved = exported.signatures["logits"]
    values = {x.name.removesuffix(":0"): x.numpy() for x in saved.variables}
    assert not any("lora" in name for name in values)
    for name in changed:
        stem = name.partition("/lora_")[0]
        w, a, b = (last[f"{stem}/{part}var"] for part in ("", "lora_a/", "lora_b/"))
        expected = w + 8 * (a @ b).reshape(w.shape)
        np.testing.assert_allclose(values[f"{stem}/var"], expected, atol=1e-5)
    # A Predictor finds the base of the run's own checkpoint, and merges as it loads.
    served = predictor.Predictor(resumed.path / "inference_graphs/inference.pbtxt", "logits")
    served.Load(resumed.path)
    logits = served.Run("logits", ids=[[1, 2, 3]])
    np.testing.assert_array_equal(logits, saved(ids=tf.constant([[1, 2, 3]]))["logits"])
    assert np.abs(logits[0] - made_up.Logits([1, 2, 3])).max() > 0.1
    full = "q" * made_up.CONTEXT
    assert served.Run("log_pplx_per_token", subgraph_name="default", text=[full]).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="context of 24 tokens"):
        served.Run("log_pplx_per_token", subgraph_name="default", text=[full + "q"])


def test_a_vocabulary_larger_than_the_weights_is_refused(new_run, tmp_path):
    vocab = made_up.VOCAB | {"zz": len(made_up.VOCAB)}
    (made_up.Write(tmp_path) / "vocab.json").write_text(json.dumps(vocab))
    flags = "--mode=predict", "--prompt=a", f"task.pretrained:{json.dumps(str(tmp_path))}"
    new_run(MODEL)(*flags, status=2).Says("268 ids, but lm.vocab_size is 267")


def test_another_architecture_is_sent_to_the_model_that_takes_it(new_run):
    flags = "--mode=predict", "--prompt=a", f"task.pretrained:{tiny_models.Folder('llama')}"
    new_run(MODEL)(*flags, status=2).Says('model_type is "llama"', "--model=lm.pretrained.Decoder")
