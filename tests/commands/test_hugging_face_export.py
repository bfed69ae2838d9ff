"""`--export_format=huggingface`, from runs of the command."""

import json
import shutil

import numpy as np
import safetensors.numpy

import lingo
from lingo.core import pretrained
from lingo.core.pretrained import tensor_files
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
