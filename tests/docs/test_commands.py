"""Types the manual's commands in the order of its pages, shortened, on made-up data."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry, trainer
from lingo.commands import flags as flag_types
from lingo.commands.sweep import process
from lingo.core.runtime import benchmark
from lingo.runs import placement
from tests.core.pretrained import tiny_models
from tests.docs import pages
from tests.tasks.asr import made_up as speech
from tests.tasks.car import made_up as scans
from tests.tasks.image import made_up as pictures
from tests.tasks.lm import made_up as text
from tests.tasks.lm.gpt2 import made_up as gpt2
from tests.tasks.mt import made_up as pairs
from tests.tasks.text import made_up as labelled
from tests.tasks.volume import made_up as volumes

STACK = "task.encoder.transformer_stack"
SMALLER = {
    "asr.own.Conformer": "task.encoder.num_layers:1",
    "asr.own.StreamingConformer": "task.encoder.num_layers:1",
    "asr.pretrained.Whisper": "task.pretrained:whisper; task.decode.max_steps:4",
    "car.kitti.PillarsTiny": "task.backbone.stage_layers:[1,1]; task.num_pictures:0",
    "image.mnist.LeNet5": "input.num_samples:256",
    "image.own.Classifier": "task.extract.stage_dims:[8]",
    "image.pretrained.Classifier": "task.pretrained:dinov2",
    "lm.gpt2.Small": "task.pretrained:gpt2; task.decode.max_steps:4",
    "lm.own.Transformer": "task.lm.stack.num_layers:1; train.optimizer.adam_variables:.",
    "lm.pretrained.Decoder": "task.pretrained:llama; task.decode.max_steps:4",
    "lm.shakespeare.Pipelined": "task.lm.stack.num_layers:2; train.optimizer.adam_variables:.",
    "mt.own.Transformer": f"{STACK}.num_transformer_layers:1; task.decoder.num_trans_layers:1",
    "text.pretrained.Classifier": "task.pretrained:encoder",
    "volume.own.UNet": "task.network.dims:[4,4]",
}
"""The models of other names are small enough. Those of the user's train as long as they say."""
NEEDS_OTHERS = re.compile(r"--(cluster_spec|tpu|tf_data_service_address)=|=tpu$|runs/async")
"""Such commands are only parsed. tests/commands runs their like in a network of their own."""

JOURNEYS = {
    "pictures": ["README.md", "data.md", "serving.md"],
    "pretrained pictures": ["pictures.md"],
    "mnist": ["install.md", "command-line.md", "runs.md", "check.md", "sweeps.md", "scaling.md"],
    "gpu": ["gpu.md"],
    "first model": ["your-first-model.md"],
    "own task": ["catalogue.md"],
    "speed": ["performance.md"],
    "text": ["text.md", "pipelining.md"],
    "pretrained": ["pretrained.md", "decoding.md"],
    "text classification": ["text-classification.md"],
    "gshard": ["gshard.md"],
    "translation": ["translation.md"],
    "speech": ["speech.md", "streaming.md"],
    "whisper": ["whisper.md"],
    "detection": ["detection.md"],
    "volumes": ["volumes.md"],
    "clusters": ["remote-input.md", "tpu.md"],
}
NET = """
from lingo import model_registry
from lingo.tasks.image.params import mnist

@model_registry.RegisterSingleTaskModel
class Net(mnist.MnistV2):
    pass
"""


def Folder(name):
    Path(name).mkdir()
    return Path(name)


def Shortened(flags):
    args = trainer._Parser().parse_args(flags)
    if (args.model or "").startswith(
        ("my.W", "waves.", "reviews.")
    ) or "--logdir=runs/my.Wide" in flags:
        return flags
    more = [f"--model_params_override={SMALLER[args.model]}"] if args.model in SMALLER else []
    if args.pretrained:
        folders = {"asr": "whisper", "image": "resnet", "lm": "llama", "text": "encoder"}
        more.append(f"--pretrained={folders[args.model.partition('.')[0]]}")
    trains = args.mode in ("sync", "sweep", "benchmark", "profile") and args.max_steps != "0"
    if trains and (args.model or args.max_steps):
        more.append(f"--max_steps={2 if args.model else 3}")
    if args.model == "bench.Transformer":  # Most CPUs only emulate its precision.
        more.append("--model_params_override=input.batch_size:1; task.body.num_layers:1")
    return [*flags, *more]


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """`follow(journey)` runs its pages' commands in an empty folder, and gives their last lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(process, "Train", process.TrainInProcess)
    monkeypatch.setattr(benchmark, "_MATMUL_SIZE", 64)
    known = set(model_registry._registered)

    def Type(flags):
        if NEEDS_OTHERS.search(" ".join(flags)):
            return placement.Read(flag_types.ToConfig(trainer._Parser().parse_args(flags)))
        status = trainer.main(Shortened(flags))
        out, err = capsys.readouterr()
        assert status == 0, f"lingo {' '.join(flags)}\n{err}"
        last = out.splitlines()[-1]
        return json.loads(last) if last.startswith("{") else last

    def Follow(journey, *before):
        commands = [flags for page in JOURNEYS[journey] for flags in pages.Commands(page)]
        return [Type(flags) for flags in [*map(str.split, before), *commands]]

    yield Follow
    for name in model_registry._registered.keys() - known:
        if not model_registry.GetClass(name).__module__.startswith("lingo."):
            del model_registry._registered[name]
    for module in ("my", "waves", "reviews"):
        sys.modules.pop(module, None)


def test_every_page_with_commands_is_followed():
    followed = {page for journey in JOURNEYS.values() for page in journey}
    assert not [page for page in pages.PATHS.keys() - followed if any(pages.Commands(page))]


@pytest.mark.slow
def test_pictures(follow):
    pictures.Write(Folder("pets"))
    for name in ("new_photos", "photos"):
        shutil.copytree("pets/train/a", name)
    shutil.copy("photos/0.png", "rex.jpg")
    (Folder("pairs") / "train.csv").write_text("source,target\nbook,książka\n", "cp1250")
    Path("new.txt").write_text("book\n", "utf-16")
    (Folder("numbers") / "a.txt").write_text("4\n5\n")
    Path("my.py").write_text(pages.Block("serving.md", "class Doubler"))
    assert follow("pictures")[-1]["output"] == str(Path("doubled/a.npy").resolve())
    names = {"batch": np.zeros([1, 8, 8, 1], np.float32)}
    for phrase in ("predictor.Predictor(", "tf.saved_model.load(", "Interpreter("):
        exec(pages.Block("serving.md", phrase), names)
    assert names["labels"][0] in (b"a", b"b")


@pytest.mark.slow
def test_pretrained_pictures(follow):
    shutil.copytree(pictures.Write(Folder("pets")) / "train/a", "new_photos")
    for name in ("dinov2", "resnet"):
        tiny_models.Copy(name, Path(name))
    _, asked, exported, _, published, embedded, both = follow("pretrained pictures")
    assert asked["label"] in ("a", "b") and published["label"] in ("ant", "bee", "cat")
    assert exported["huggingface"]["model_type"] == "dinov2"
    assert len(embedded["embedding"]) == len(both["embedding"]) == 24


@pytest.mark.slow
def test_mnist(follow):
    Path("my.py").write_text(NET)
    pictures.WriteMnist(Folder("data"))
    follow("mnist")
    assert len(list(Path("runs/sweep").glob("trial_*"))) == 6
    Path("session.toml").write_text(pages.Block("command-line.md", 'run_locally = "cpu"'))
    assert trainer.main(["--config=session.toml", "--max_steps=1", "--job=trainer"]) == 0


@pytest.mark.slow
def test_gpu(follow):
    (trained,) = follow("gpu")
    assert trained["step"] == 2


@pytest.mark.slow
def test_your_first_model(follow):
    page = pages.Text("your-first-model.md")
    for name, source in re.findall(r"(?s)as `(\w+\.py)`:\n\n```python\n(.*?)```", page):
        Path(name).write_text(source)
    *_, wide, sine = follow("first model")
    assert (wide["start_step"], wide["step"]) == (300, 600)
    assert wide["eval_test"]["accuracy"] > 0.9
    assert sine["eval_test"]["num_samples"] == 500
    assert sine["eval_test"]["loss"] < 0.01  # A constant would give about 0.5.


def test_a_task_on_users_files(follow):
    Path("reviews.py").write_text(pages.Block("catalogue.md", "class Texts"))
    rows = [
        f"{word} {n},{label}" for n in range(100) for word, label in (("good", "+"), ("bad", "-"))
    ]
    (Folder("reviews") / "all.csv").write_text("\n".join(["text,label", *rows]))
    result, line, exported = follow("own task")
    assert line["label"] == "+" and exported["onnx"]["error"] < 1e-5
    names = {}
    exec(pages.Block("catalogue.md", "onnxruntime"), names)
    assert names["labels"].tolist() == ["+"]
    assert result["eval_dev"]["accuracy"] == 1 and "eval_test" not in result
    assert result["decoder_dev"]["macro_f1"] == 1
    assert result["eval_dev"]["num_samples"] == pytest.approx(20, abs=13)  # Three deviations.


@pytest.mark.slow
def test_speed(follow):
    Path("my.py").write_text(NET)
    results = follow("speed", "--model=test.MnistV2 --logdir=runs/first --job=trainer")
    assert results[1]["precision"] == "bfloat16" and "best_overrides" in results[-1]


@pytest.mark.slow
def test_text(follow):
    for name in ("my_text", "tinyshakespeare"):
        (text.Write(Folder(name)) / "a play.txt").write_text("ROMEO: Peace.\n")
    assert follow("text")[1]["text"].startswith("ROMEO:")


@pytest.mark.slow
def test_pretrained(follow):
    gpt2.Write(Path("gpt2"))
    text.Write(Folder("my_text"))
    tiny_models.Copy("llama", Path("llama"))
    Path("chats.jsonl").write_text(pages.Block("pretrained.md", '{"messages"'))
    results = follow("pretrained", "--model=image.mnist.LeNet5 --job=trainer")
    _, asked, before, tuned, _, replied, exported, _, full, lora, *_ = results
    assert exported["huggingface"]["model_type"] == "llama"
    assert "continuation" in asked.keys() & replied.keys() and before["eval_dev"]["log_pplx"] > 0
    assert tuned["step"] == full["step"] == lora["step"] == 2


@pytest.mark.slow
def test_text_classification(follow):
    labelled.Copy("distilbert", Path("encoder"))
    Path("tickets.csv").write_text(pages.Block("text-classification.md", "text,label"))
    _, line, exported, published, _ = follow("text classification")
    assert line["label"] in ("delivery", "billing") and exported["onnx"]["error"] < 1e-5
    assert published["label"] in ("NO", "MAYBE", "YES")


@pytest.mark.slow
def test_gshard(follow):
    assert follow("gshard")[2]["step"] == 2


@pytest.mark.slow
def test_translation(follow):
    pairs.Write(Folder("my_pairs"))
    for suffix, sentence in ("src", "A cat runs."), ("tgt", "Eine Katze rennt."):
        with Path(f"my_pairs/train.{suffix}").open("a") as file:
            file.write(f"{sentence}\n")
    Path("sentences.txt").write_text("a cat\n")
    assert follow("translation")[1]["source"] == "a cat"
    names = {}
    exec(pages.Block("translation.md", "saved_model.load("), names)
    assert names["model"].signatures["ids"].structured_outputs["translation"].dtype == tf.string


@pytest.mark.slow
def test_speech(follow):
    speech.Write(Folder("calls"))
    speech.Save(Folder("new_calls") / "a.wav", speech.Speak("ab"))
    assert follow("speech")[1]["input"].endswith("a.wav")


@pytest.mark.slow
def test_whisper(follow):
    speech.Write(Folder("calls"))
    tiny_models.Copy("whisper", Path("whisper"))
    speech.Save(Folder("talks") / "a.wav", speech.Voice())
    first, french, before, tuned, *_, exported = follow("whisper")
    assert Path(first["output"]).read_text("utf-8").startswith("1\n") and french["language"] == "fr"
    assert "normalized_wer" in before["decoder_test"] and tuned["step"] == 2
    assert Path(exported["huggingface"]["adapter"]).is_dir()


@pytest.mark.slow
def test_detection(follow):
    scans.Write(Path("kitti"))
    follow("detection")
    assert Path("results/000000.txt").exists()


@pytest.mark.slow
def test_volumes(follow):
    volumes.Write(Path("Task04_Hippocampus"))
    for name in ("Task04_Hippocampus/imagesTs", "new_scans"):
        volumes.Save(Path(name, "new.nii.gz"), volumes.Arrays(9)[0])
    volumes.Write(Path("clinic"), count=3)
    small = "task.network.dims = [4, 4]\ntrain.max_steps = 2\n"
    Path("tune.toml").write_text(pages.Block("volumes.md", "init_from") + small)
    assert Path(follow("volumes")[-1]["probs"]).name == "new_probs.nii.gz"


def test_clusters(follow):
    assert [request.job for request in follow("clusters")[:2]] == ["input", "input"]
