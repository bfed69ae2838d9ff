import json
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingo.commands.sweep import process, search
from lingo.core.params import values
from lingo.core.runtime.signals import Interrupted
from lingo.errors import UserError

SWEEP = "--mode=sweep"
BY_TEST = "--minimize=eval_test.loss"


@pytest.mark.slow
@given(st.lists(st.recursive(st.text() | st.integers() | st.none(), st.lists), min_size=1))
def test_any_values_can_be_choices(choices):
    texts = [*dict.fromkeys(map(values.Format, choices))]
    assert search.ParseSpace([f"a: [{', '.join(texts)}]"]) == {"a": texts}


@given(st.text("[](),.'0123456789e-log ", max_size=12))
def test_any_text_is_read_or_refused(text):
    try:
        (axis,) = search.ParseSpace([f"a: {text}"]).values()
    except UserError:
        return
    assert axis.low < axis.high if isinstance(axis, search.Range) else all(axis)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Say what to vary"),
        (["--sweep=a:1"], "Write choices as"),
        (["--sweep=a:log 0..1"], "above zero"),
        (["--sweep=a:[1]", "--sweep=a:[2]"], "has a twice"),
        (["--sweep=a:1..2"], "Add --trials"),
        ([f"--sweep={key}:{[*range(20)]}" for key in "abc"], "8,000 trials"),
        (["--sweep=a:[1]", "--minimize=x", "--maximize=y"], "not both"),
        (["--sweep=task.train.max_steps:[1, 2]", "--max_steps=3"], "--max_steps would replace"),
    ],
)
def test_bad_flags(new_run, flags, message):
    new_run()(SWEEP, *flags, status=2).Says(message)


@pytest.mark.slow
def test_a_grid_of_real_runs(new_run, monkeypatch):
    monkeypatch.setattr(process, "Train", process.TrainInProcess)
    run = new_run()
    flags = SWEEP, "--sweep=train.learning_rate:[0, -1, 0.05]", "--max_steps=4"
    new_run()(*flags, status=2).Says("on a Dev set to choose by")
    flags += (BY_TEST,)
    outcome = run(*flags).Says("too hopeful")
    assert outcome.result["trials"] == {"done": 2, "pruned": 0, "failed": 1}
    assert outcome.result["best"]["overrides"] == {"train.learning_rate": "0.05"}
    table = [line.split() for line in (run.path / "trials.txt").read_text().splitlines()[2:]]
    assert [row[:3] for row in table] == [
        ["trial_002", "done", "0.05"],
        ["trial_000", "done", "0"],
        ["trial_001", "failed", "-1"],
    ]
    again = new_run()(f"--model_params_file_override={run.path}/best_overrides.txt", flags[2])
    assert again.result["eval_test"]["loss"] == outcome.result["best"]["score"]
    monkeypatch.setattr(process, "Train", None)
    assert run(*flags).result == outcome.result
    run(*flags[:2], BY_TEST, status=2).Says("with --max_steps 4, not unset")


@pytest.mark.slow
def test_stages_end_with_the_weights_of_one_run(new_run, monkeypatch):
    monkeypatch.setattr(process, "Train", process.TrainInProcess)
    sweep, whole = new_run(), new_run()
    outcome = sweep(SWEEP, "--sweep=train.learning_rate:[0.02]", "--trials=1", BY_TEST)
    assert json.loads((sweep.path / "sweep.json").read_text())["trials"][0]["steps"] == [2, 3, 6]
    loss = whole("train.learning_rate:0.02").result["eval_test"]["loss"]
    assert outcome.result["best"]["score"] == loss


class Parabola:
    """Stands in for the trainer: the score is best at x = 3, and gains with each step."""

    def __init__(self, stop_at=None):
        self.calls, self._stop_at = 0, stop_at

    def __call__(self, args):
        self.calls += 1
        if self.calls == self._stop_at:
            raise Interrupted(signal.SIGTERM)
        if args.job == "controller":
            (control := args.logdir / "control").mkdir(parents=True, exist_ok=True)
            (control / "params.txt").write_text("task.train.max_steps : 8")
            return 0, {}
        x, step = float(args.overrides[0].text), args.pause_at or int(args.max_steps)
        return 0, {"step": step, "eval_dev": {"gain": step - (x - 3) ** 2}}


def test_optuna_nears_the_best_prunes_the_rest_and_resumes_to_the_same_end(new_run, monkeypatch):
    flags = SWEEP, "--sweep=x:log 0.1..30", "--trials=20", "--maximize=eval_dev.gain"
    whole, broken = new_run(), new_run()
    monkeypatch.setattr(process, "Train", unbroken := Parabola())
    result = whole(*flags).result
    assert float(result["best"]["overrides"]["x"]) == pytest.approx(3, abs=0.5)
    assert result["trials"]["pruned"] >= 5
    monkeypatch.setattr(process, "Train", stopped := Parabola(stop_at=19))
    broken(*flags, status=143)
    broken(*flags)
    assert stopped.calls == unbroken.calls + 1
    assert (broken.path / "trials.txt").read_text() == (whole.path / "trials.txt").read_text()


def test_by_default_it_goes_by_the_runs_main_metric_in_its_direction(new_run, monkeypatch):
    def Best(name):
        def Train(config):
            figures = {name: float(config.overrides[0].text), "loss": 1.0}
            return 0, {"step": 1, "decoder_dev": figures, "main_metric": f"decoder_dev.{name}"}

        monkeypatch.setattr(process, "Train", Train)
        return new_run()(SWEEP, "--sweep=x:[2, 3, 1]", status=2 if name == "gain" else 0)

    assert Best("bleu").result["best"]["score"] == 3
    assert Best("wer").result["best"]["score"] == 1
    Best("gain").Says("whether a lower decoder_dev.gain is better")


def test_a_result_names_its_main_metric(finished):
    assert finished("toy.Everything").outcome.result["main_metric"] == "eval_dev.step_seen"
    assert "main_metric" not in finished("toy.Plain").outcome.result


def test_optuna_tries_no_settings_twice(new_run, monkeypatch):
    monkeypatch.setattr(process, "Train", Parabola())
    (run := new_run())(SWEEP, "--sweep=x:1..7", "--trials=20", "--maximize=eval_dev.gain")
    rows = (run.path / "trials.txt").read_text().splitlines()[2:]
    assert sorted(row.split()[2] for row in rows) == list("1234567")


@pytest.mark.slow
def test_a_sweep_that_starts_anew_does_not_score_the_old_weights(new_run, monkeypatch):
    monkeypatch.setattr(process, "Train", process.TrainInProcess)
    run, flags = new_run(), (SWEEP, "--max_steps=2")
    run(*flags, "--sweep=train.learning_rate:[0.05]", "--minimize=lost", status=2)
    (run.path / "trial_notes.txt").write_text("mine")
    score = run(*flags, "--sweep=train.learning_rate:[0]", BY_TEST).result["best"]["score"]
    assert score == new_run()("train.learning_rate:0", flags[1]).result["eval_test"]["loss"]
    assert (run.path / "earlier/1/trial_000/train/checkpoint").exists()
    assert (run.path / "trial_notes.txt").read_text() == "mine"


def test_a_misspelt_metric_or_key_can_be_mended(new_run, monkeypatch):
    run = new_run()
    monkeypatch.setattr(process, "Train", Parabola())
    flags = SWEEP, "--sweep=x:[1, 2]", "--max_steps=1"
    run(*flags, "--maximize=eval_dev.gian", status=2).Says("Did you mean eval_dev.gain?")
    assert run(*flags, "--maximize=eval_dev.gain").result["best"]["trial"] == "trial_001"
    (run.path / "sweep.json").write_text("{")
    run(*flags, status=2).Says("sweep.json is damaged")
    monkeypatch.setattr(process, "Train", process.TrainInProcess)
    refusal = new_run()(SWEEP, "--sweep=task.hiden:[1, 2, 3, 4]", status=2)
    refusal.Says("--sweep: task.hiden: no such param. Did you mean task.hidden", "after 3 tries")


@pytest.mark.slow
def test_the_trial_of_a_killed_sweep_saves_and_goes_on(new_run, monkeypatch):
    run = new_run()
    flags = SWEEP, "--sweep=train.learning_rate:[0.05]", "--max_steps=100000"
    sweep = run.Start(*flags, "train.save_interval_steps:100000")
    sweep.WaitFor("step 1/")  # Before its first step, a trial has nothing to save.
    os.kill(sweep.popen.pid, signal.SIGKILL)
    sweep.WaitFor("is saved: run again")
    result = {"step": 1, "eval_dev": {"loss": 1.0}, "main_metric": "eval_dev.loss"}
    monkeypatch.setattr(process, "Train", lambda args: (0, result))
    assert run(*flags, "train.save_interval_steps:100000").result["trials"]["done"] == 1
