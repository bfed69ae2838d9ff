"""Runs on a user's own data, as lingo stored them in each format.

Each folder of `own_runs_format_1` holds:

- `data`, which has no dev or test set, so that one was held out, and a few examples twice. A copy
  of a held-out picture, recording, volume or line of text was trained on.
- `run`, stopped at step 3 of 6. It names its data by the relative path `data`.
- `recorded.json`: the command that began the run, and what the lingo that stored it gave when it
  scored the run and when it resumed it.
- for pictures, `exports.tar.xz`: the SavedModel and the inference graph that that lingo wrote.

`own_runs_format_2` has a `run` and a `recorded.json` for the same data. Its copies are on one side.

They are never made anew: they stand for what users have.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import predictor
from lingo.tasks.lm.corpus_input import CorpusInput
from tests.slow import SlowExcept

HERE = Path(__file__).parent
MODELS = [
    "asr.own.Conformer",
    "image.own.Classifier",
    "lm.own.Transformer",
    "mt.own.Transformer",
    "volume.own.UNet",
]
FORMAT_1 = [(1, model) for model in MODELS]
FORMAT_2 = [(2, model) for model in MODELS]


@pytest.fixture
def run(request, version, new_run, monkeypatch):
    """A copy of a stored run, with its data in the working directory and what was `recorded`."""
    run, task = new_run(None), request.param.partition(".")[0]
    shutil.copytree(HERE / "own_runs_format_1" / task / "data", run.path.with_name("data"))
    shutil.copytree(HERE / f"own_runs_format_{version}" / task, run.path.parent, dirs_exist_ok=True)
    monkeypatch.chdir(run.path.parent)
    run.recorded = json.loads(Path("recorded.json").read_text("utf-8"))
    return run


def ScoreDev(run):
    decodes = "decoder_dev" in run.recorded["figures_as_stored"]
    job = "--job=evaler_dev,decoder_dev" if decodes else "--job=evaler_dev"
    return run(job, "--checkpoint=last").result  # Which is the one that those lingos scored.


def AssertScored(run, result, figures):
    """Checks the figures, and that they are of the examples that were held out at the start."""
    for job, expected in figures.items():
        found = {name: result[job][name] for name in expected}
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5), job
    if "decoder_dev" in figures:  # A language model names no examples. Its figures tell them.
        scored = [line["key"] for line in run.Lines("decoder_dev", "predictions.jsonl")]
        assert sorted(scored) == sorted(run.recorded["dev_examples"])


def AssertResumed(run, result):
    assert (result["start_step"], result["step"]) == (3, 6)
    assert run.Column("loss") == pytest.approx(run.recorded["losses"], rel=1e-3)


@pytest.mark.parametrize(
    ("version", "run"),
    SlowExcept([*FORMAT_1, *FORMAT_2], *FORMAT_1, (2, "lm.own.Transformer")),
    indirect=["run"],
)
def test_it_scores_as_it_did_and_resumes_with_its_folder_alone(run):
    AssertScored(run, ScoreDev(run), run.recorded["figures_as_stored"])
    AssertResumed(run, run("--job=trainer").result)
    AssertScored(run, ScoreDev(run), run.recorded["figures_after_resuming"])


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("run", SlowExcept(MODELS, "lm.own.Transformer"), indirect=True)
def test_it_resumes_with_the_command_that_began_it(run):
    result = run(*run.recorded["command"], "--checkpoint=last").result
    AssertResumed(run, result)
    AssertScored(run, result, run.recorded["figures_after_resuming"])
    AssertScored(run, ScoreDev(run), run.recorded["figures_after_resuming"])


@pytest.mark.slow
@pytest.mark.parametrize(("version", "run"), [(1, "lm.own.Transformer")], indirect=["run"])
def test_its_steps_are_not_raised_to_one_pass(run, monkeypatch):
    monkeypatch.setattr(CorpusInput, "batches_per_epoch", 400)
    run("--job=trainer")
    flags = [flag for flag in run.recorded["command"] if not flag.startswith("--max_steps")]
    assert 6 < run(*flags, "--job=trainer").result["step"] < 400


@pytest.mark.parametrize(("version", "run"), [(1, "image.own.Classifier")], indirect=["run"])
def test_its_exports_still_load(run):
    with tarfile.open("exports.tar.xz") as archive:
        archive.extractall(run.path, filter="data")
    path = Path("data/rows/4.png")
    line = run("--mode=predict", f"--inputs={path}").result
    files = [path.read_bytes()]
    model = tf.saved_model.load(str(run.path / "export/saved_model"))
    for probs in (
        predictor.Predictor(run.path, "encoded", run.path).Run("probs", image_bytes=files),
        model.signatures["serving_default"](image_bytes=tf.constant(files))["probs"],
    ):
        assert np.max(probs) == pytest.approx(line["probability"], abs=1e-6)
