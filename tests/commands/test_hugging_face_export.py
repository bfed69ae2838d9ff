"""`--export_format=huggingface`, from runs of the command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lingo
from lingo.core import pretrained
from lingo.core.pretrained import architecture, tensor_files
from tests.core.pretrained import tiny_models
from tests.docs import pages
from tests.tasks.lm.gpt2 import made_up

EXPORT = "--mode=write_inference_graph", "--export_format=huggingface"


def Text(folder):
    (folder / "text.txt").write_text("the cat sat on thé mat\n" * 36, "utf-8")
    return f"--data_dir={folder / 'text.txt'}"


def test_a_lora_run_gives_its_averages_merged_and_as_an_adapter(new_run, tmp_path):
    run, base = new_run("lm.gpt2.Small"), made_up.Write(tmp_path / "gpt2")
    flags = f"task.pretrained:{base}", "train.lora.rank:2", "train.learning_rate:0.1"
    run(Text(tmp_path), *flags, "train.ema_decay:0.5", "--max_steps=2", "--job=trainer")
    shutil.rmtree(base)
    result, out = run.As(None)(*EXPORT).result, run.path / "export/huggingface"
    report = {"path": str(out), "model_type": "gpt2", "adapter": str(out / "adapter")}
    assert (result["huggingface"], result["step"]) == (report, 2)
    assert list(out.parent.iterdir()) == [out]

    stored = run.Tensors()
    stem = next(name for name in stored if name.endswith("fflayer_0/w/lora_a/var"))[:-10]
    a, b = (stored[f"{stem}lora_{x}/var/ExponentialMovingAverage"] for x in "ab")
    assert np.abs(b - stored[f"{stem}lora_b/var"]).max() > 1e-3
    name, files = "h.0.mlp.c_fc", tensor_files.TensorFiles(out)
    expected = made_up.Weights()[f"{name}.weight"] + 8 * a @ b
    np.testing.assert_allclose(files[f"transformer.{name}.weight"], expected, atol=1e-5)
    factors = safetensors.numpy.load_file(out / "adapter/adapter_model.safetensors")
    np.testing.assert_array_equal(
        factors[f"base_model.model.transformer.{name}.lora_B.weight"], b.T
    )
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 16)
    assert config["base_model_name_or_path"] == str(base)

    before = run.Contents()
    run.As(None)(*EXPORT, "task.lm.softmax.logits_abs_max:3", status=2).Says("logits_abs_max:None")
    assert run.Contents() == before
    outcome = run.As(None)(*EXPORT, "train.lora.also_train:final_ln")
    assert "adapter" not in outcome.Says("no PEFT adapter", "also_train").result["huggingface"]
    assert not (out / "adapter").exists()


@pytest.mark.slow
def test_a_model_trained_from_nothing_is_a_llama_with_the_documented_overrides(new_run, tmp_path):
    overrides = pages.Block("pretrained.md", "task.lm.softmax.use_bias").split()
    small = "task.lm.stack.num_layers:1", "train.optimizer.adam_variables:.", "input.length:8"
    run = new_run("lm.own.Transformer")
    run(Text(tmp_path), *overrides, *small, "--max_steps=1", "--job=trainer")
    assert run(*EXPORT).result["huggingface"]["model_type"] == "llama"

    out, task = run.path / "export/huggingface", lingo.Load(run.path).task
    ids = pretrained.Open(str(out)).Tokenizer().Instantiate().Encode("thé cat")
    assert ids == task.input_generator.tokenizer.Encode("thé cat")
    found = tiny_models.Logits(tiny_models.Load(out), ids)
    tiny_models.AssertLogitsAgree(found, tiny_models.Logits(task.lm, ids))


def test_other_models_are_refused(new_run):
    new_run("toy.Plain")(*EXPORT, status=2).Says("has no HuggingFaceModel()")
    new_run("lm.wikitext2.Lstm")(*EXPORT, status=2).Says("only a DecoderLm")


@pytest.mark.slow
def test_a_tuned_chat_model_replies_alike_from_its_export(new_run, tmp_path):
    rows = [{"prompt": f"the cat {i}", "completion": "sat on the mat"} for i in range(12)]
    (data := tmp_path / "chats.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in rows))
    run, base = new_run("lm.pretrained.Decoder"), tiny_models.Copy("gemma3", tmp_path / "base")
    flags = "train.learning_rate:1", "train.lora.frozen_dtype:bfloat16", "--job=trainer"
    run(f"--pretrained={base}", f"--data_dir={data}", "--max_steps=1", *flags)
    report = run.As(None)(*EXPORT).result["huggingface"]
    assert report["model_type"] == "gemma3_text" and "adapter" in report

    ask = "--mode=predict", "--prompt=the cat", "task.decode.max_steps:8"
    tuned = run.As(None)(*ask).result
    fresh = new_run("lm.pretrained.Decoder")
    assert fresh(*ask, f"--pretrained={report['path']}").result == tuned
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (tensor_files.TensorFiles(x)[name] for x in (base, Path(report["path"])))
    assert np.abs(after - before).max() > 0.05


def test_a_users_own_architecture_is_written_back_with_no_run(new_run, tmp_path, monkeypatch):
    monkeypatch.setattr(architecture, "_registered", dict(architecture._registered))
    (file := tmp_path / "arcee.py").write_text(pages.Block("pretrained.md", "class Arcee"))
    run, base = new_run("lm.pretrained.Decoder"), tiny_models.Folder("arcee")
    run(*EXPORT, f"--pretrained={base}", status=2).Says('model_type is "arcee"')
    report = run(*EXPORT, f"--pretrained={base}", f"--model_imports={file}").result["huggingface"]
    written, published = (tensor_files.TensorFiles(x) for x in (Path(report["path"]), base))
    expected = {name: tensor.astype(np.float32) for name, tensor in published.items()}
    np.testing.assert_equal(dict(written), expected)
