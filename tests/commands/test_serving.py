"""Predicting and exporting, from runs that have moved and lost their data."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lingo import model_registry, trainer
from lingo.core import predictor
from tests.docs import pages

CLASSES = ["across", "down ↓"]

WITHOUT_LINGO = """
import json, pathlib, sys
sys.modules["lingo"] = None
import numpy as np, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

export, *paths = sys.argv[1:]
model = tf.saved_model.load(f"{export}/saved_model")
files = tf.constant([pathlib.Path(path).read_bytes() for path in paths])
outputs = {"saved_model": model.signatures["serving_default"](image_bytes=files)}
pixels = np.stack([Image.open(path) for path in paths]).astype(np.float32)
for name in ("model.tflite", "model.int8.tflite"):
    outputs[name] = Interpreter(f"{export}/{name}").get_signature_runner()(pixels=pixels)
for name, output in outputs.items():
    labels = [bytes(label).decode() for label in np.asarray(output["label"])]
    print(json.dumps([name, labels, np.max(output["probs"], 1).tolist()]))
"""


def WriteStripes(folder, count, seed):
    random = np.random.default_rng(seed)
    for axis, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            stripes = np.broadcast_to(random.integers(0, 256, (12, 1, 3), np.uint8), (12, 12, 3))
            Image.fromarray(stripes.swapaxes(0, axis).copy()).save(folder / name / f"{i}.png")
    return sorted(folder.glob("*/*.png"))


@pytest.fixture(scope="module")
def run(main, tmp_path_factory):
    home = tmp_path_factory.mktemp("serving")
    WriteStripes(home / "data" / "train", 24, seed=0)
    settings = "task.extract.stem_dim:8;task.extract.stage_dims:[32];input.batch_size:16"
    main(
        *("--model=image.own.Classifier", f"--data_dir={home / 'data'}", "--job=trainer"),
        *(f"--logdir={home / 'run'}", "--max_steps=60", f"--model_params_override={settings}"),
    )
    shutil.rmtree(home / "data")
    return (home / "run").rename(home / "moved once")


def Lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.slow
def test_every_way_of_serving_agrees(main, run, tmp_path):
    exported = shutil.copytree(run, tmp_path / "exported")
    for flags in ([], ["--int8"]):
        flags += [f"--logdir={exported}", "--mode=write_inference_graph", "--export_format=litert"]
        result = main(*flags).result
        assert (result["step"], result["unchecked"]) == (60, {})
    assert 0 < result["litert"]["error"] < 0.05
    main(f"--logdir={exported}", "--mode=write_inference_graph", "--export_format=onnx")
    moved = exported.rename(tmp_path / "moved again")
    paths = WriteStripes(tmp_path / "new", 20, seed=1)

    lines = Lines(main(f"--logdir={moved}", "--mode=predict", f"--inputs={tmp_path / 'new'}").out)
    assert [line["input"] for line in lines] == [*map(str, paths)]
    labels, probabilities = ([line[key] for line in lines] for key in ("label", "probability"))
    assert labels == [path.parent.name for path in paths]

    p = predictor.Predictor(moved, "encoded", moved)
    names, probs = p.Run(["label", "probs"], image_bytes=[path.read_bytes() for path in paths])
    answers = [("Predictor", [name.decode() for name in names], probs.max(1))]
    command = [sys.executable, "-I", "-c", WITHOUT_LINGO, moved / "export", *paths]
    answers += Lines(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    printed = pages.RunWithoutTensorFlow("serving.md", "onnxruntime", moved, "export", *paths)
    names, probs = zip(*(line.rsplit(" ", 1) for line in printed.splitlines()), strict=True)
    answers.append(("onnx", [*names], [*map(float, probs)]))
    assert len(answers) == 5
    for name, their_labels, theirs in answers:
        assert their_labels == labels, name
        np.testing.assert_allclose(theirs, probabilities, atol=0.02 if "int8" in name else 1e-5)


def test_bad_pictures_cost_no_other_results(run, tmp_path, capsys):
    cut, fake, *good = WriteStripes(tmp_path, 2, seed=2)
    cut.write_bytes(cut.read_bytes()[:70])
    fake.write_text("not a picture")
    (tmp_path / "notes.txt").write_text("a stray")
    Image.open(good[0]).resize((50, 30)).save(tiff := tmp_path / "z.tiff")
    inputs = [f"--inputs={tmp_path}", f"--inputs={tmp_path / 'gone.png'}"]
    assert trainer.main([f"--logdir={run}", "--mode=predict", *inputs]) == 2
    out, err = capsys.readouterr()
    assert [line["input"] for line in Lines(out)] == [*map(str, [*good, tiff])]
    errors = [line for line in err.splitlines() if line.startswith("Error: ")]
    for path in (cut, fake, tmp_path / "gone.png"):
        assert sum(line.startswith(f"Error: {path}: ") for line in errors) == 1
    assert "3 input(s), named above, failed" in errors[-1]
    assert 'File "' not in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mode=predict", "needs --inputs"),
        ("--mode=predict --inputs=", "--inputs is empty"),
        ("--mode=predict --prompt=hello", "does not read text"),
        ("--mode=predict --inputs=. --output_dir=out", "--output_dir has no effect"),
        ("--mode=write_inference_graph --int8", "needs --export_format=litert or"),
        ("--mode=write_inference_graph --model_task_name=a", "no task 'a'"),
    ],
)
def test_flags_that_make_no_sense(main, run, flags, message):
    main(f"--logdir={run}", *flags.split(), status=2).Says(message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=test.MnistV2 --mode=write_inference_graph", "has no checkpoint"),
        ("--model=image.mnist.Gan --mode=predict --inputs=.", "has no CreatePredictHandler"),
        ("--model=image.mnist.DigitAndParity --mode=predict --inputs=.", "digit or parity"),
    ],
)
def test_models_that_cannot_be_served_so(main, tmp_path, flags, message):
    main(f"--logdir={tmp_path}", *flags.split(), status=2).Says(message)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_of_lingvos_is_exported(main, shared, tmp_path):
    theirs = shared / "conformance" / "lingvo_runs" / "mnist_v2"
    for part in ("control", "train"):
        shutil.copytree(theirs / part, tmp_path / part)
    main(f"--logdir={tmp_path}", "--mode=write_inference_graph")
    recorded = np.load(theirs / "io.npz")
    p = predictor.Predictor(tmp_path, checkpoint=tmp_path)
    logits = p.Run("logits", normalized_image=recorded["data"][0])
    np.testing.assert_allclose(logits, recorded["logits"][0], atol=1e-6)


@pytest.fixture
def pages_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("doubling.py").write_text(pages.Block("serving.md", "class Doubler"))
    yield "--model_imports=doubling.py", "--model=doubling.Doubler"
    del sys.modules["doubling"], model_registry._registered["doubling.Doubler"]


def test_the_pages_task_reads_prompts_and_writes_files(main, pages_model):
    main(*pages_model, "--logdir=run")
    Path("in").mkdir()
    Path("in/a.txt").write_text("4\n5\n")
    flags = ["--logdir=run", "--mode=predict", "--prompt=1 2 3", "--inputs=in"]
    lines = Lines(main(*flags, "--output_dir=out").out)
    assert [(line["input"], round(line["sum"])) for line in lines] == [
        ("1 2 3", 12),
        ("in/a.txt", 18),
    ]
    assert [line["output"] for line in lines] == [
        str(Path.cwd() / "out" / name) for name in ("prompt.npy", "a.npy")
    ]
    np.testing.assert_allclose(np.load("out/a.npy"), [8, 10], atol=0.01)
    assert "output" not in main(*flags).result
    assert main("--logdir=run", "--mode=write_inference_graph").result["subgraphs"] == ["default"]


@pytest.mark.slow
def test_the_pages_task_is_decoded(main, pages_model):
    source = Path("doubling.py").read_text()
    scored = pages.Block("serving.md", "class ScoredDoubling")
    source = source.replace("@model_registry", f"{scored}\n@model_registry")
    source = source.replace("p = Doubling.", "p = ScoredDoubling.").replace(
        ".repeat()", ".repeat(9)"
    )
    Path("doubling.py").write_text(f"{source}\n    def Dev(self):\n        return self.Train()\n")
    result = main(*pages_model, "--logdir=run", "--max_steps=5").result
    lines = Lines(Path("run/decoder_dev/predictions.jsonl").read_text())
    errors = [abs(line["prediction"]["y"] - 2 * line["key"]) for line in lines]
    assert result["decoder_dev"]["error"] == pytest.approx(np.mean(errors), rel=1e-5)
