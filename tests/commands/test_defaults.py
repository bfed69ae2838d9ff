"""What a run does with no option set: its schedule, its evaluations and its best checkpoint."""

import math

import numpy as np
import pytest

from lingo import model_registry
from lingo.core import checkpointer, early_stop, schedule
from lingo.errors import UserError

COSINE = "train.lr_schedule:CosineSchedule"


def Cosine(steps, total):
    return pytest.approx([0.025 * (1 + math.cos(math.pi * min(s / total, 1))) for s in steps], 1e-5)


def test_no_model_of_lingos_fixes_the_length_of_its_schedule():
    for name in model_registry.ListModels():
        train = model_registry.GetParams(name, "Train").train
        if "lr_schedule" in train and "total_steps" in train.lr_schedule and "toy" not in name:
            assert schedule.FollowsMaxSteps(train.lr_schedule), name
            assert dict(train.lr_schedule.IterParams()).get("warmup_steps") is None, name


@pytest.mark.slow
@pytest.mark.parametrize("model", ["toy.Plain", None])
def test_raising_max_steps_stretches_the_schedule(new_run, model):
    run = new_run()
    run(COSINE, "--max_steps=4")
    outcome = run.As(model)(*[COSINE] * bool(model), "--max_steps=8")
    outcome.Says("goes from 4 to 8, and the learning rate's schedule with it")
    assert run.Column("learning_rate")[:4] == Cosine(range(4), 4)
    assert run.Column("learning_rate")[4:] == Cosine(range(4, 8), 8)


def test_a_length_that_the_user_set_is_left_alone(new_run):
    run = new_run()
    run(COSINE, "train.lr_schedule.total_steps:6", "--max_steps=4")
    run.As(None)("--max_steps=6")
    assert run.Column("learning_rate") == Cosine(range(6), 6)


def test_the_warm_up_is_a_share_of_the_run(new_run):
    run = new_run()
    ramp = "train.lr_schedule.warmup_steps:None; train.lr_schedule.warmup_share:0.25"
    run("train.lr_schedule:LinearRampupCosineSchedule", ramp, "--max_steps=16")
    assert run.Column("learning_rate")[:4] == pytest.approx([0, 0.0125, 0.025, 0.0375])


def test_the_best_checkpoint_is_scored_unless_another_is_chosen(finished, tmp_path):
    run = finished("toy.Everything")
    result = run.outcome.result
    assert (result["step"], result["checkpoint"], result["eval_test"]["step_seen"]) == (10, 2, 2)
    run = run.CopyTo(tmp_path).As(None)
    for flags, step in ([], 2), (["--checkpoint=last"], 10), (["--checkpoint=6"], 6):
        outcome = run("--job=evaler_test", *flags).Says(f"Using step {step}")
        assert outcome.result["eval_test"]["step_seen"] == step
    assert run("--checkpoint=last").result["eval_test"]["step_seen"] == 10


@pytest.mark.slow
def test_the_last_step_can_be_the_best_and_a_trainer_alone_forgets_the_best(new_run):
    run = new_run("toy.Everything")
    later = "train.early_stop.metric_history.minimize:false"
    assert run(later, "--max_steps=5").result["best_step"] == 5
    unwatched = "train.early_stop:None"
    assert "best_step" not in run(unwatched, "--max_steps=7", "--job=trainer").result
    assert run.As(None)("--job=evaler_test").result["checkpoint"] == 7


@pytest.mark.slow
def test_another_direction_chooses_anew_among_the_earlier_checkpoints(new_run):
    run, history = new_run("toy.Everything"), "train.early_stop.metric_history"
    assert run(f"{history}.minimize:false", "--max_steps=6").result["best_step"] == 6
    assert run.As(None)(f"{history}.minimize:true").result["best_step"] == 2


@pytest.mark.slow
def test_evaluations_follow_the_runs_length_within_a_share_of_the_work(new_run):
    flags = "train.early_stop:None", "train.eval_interval_steps:None", "--max_steps=100"
    small, large = new_run("toy.Everything"), new_run("toy.Everything")
    small(*flags, "train.save_interval_steps:100")
    assert small.Column("step", "eval_dev") == list(range(10, 101, 10))
    # Scoring 110 examples is the work of training on 37, which is 15% of 31 steps of 8.
    large(*flags, "train.save_interval_steps:100", "dev.count:100")
    assert large.Column("step", "eval_dev") == [10, 50, 90, 100]


@pytest.mark.parametrize(("metric", "best"), [("accuracy", 3), ("macro_f1", 3), ("wer", 2)])
def test_a_metric_knows_its_direction_and_the_later_of_equals_is_best(metric, best):
    p = early_stop.EarlyStop.Params(window=2)
    p.metric_history.metric = metric
    stop = p.Instantiate()
    for step, value in enumerate([0.5, 0.9, 0.1, 0.9]):
        stop.Update(step, value)
    assert stop.best_step == best
    assert stop.ShouldStop(4) == (metric != "wer")


def test_a_metric_of_unknown_direction_is_refused(new_run):
    unknown = "train.early_stop.metric_history.minimize:None"
    new_run("toy.Everything")(unknown, status=2).Says("whether a lower step_seen is better")


def test_restore_takes_a_runs_folder_and_refuses_an_empty_one(finished, tmp_path):
    run, model = finished("toy.Plain"), model_registry.GetParams("toy.Plain", "Test").Instantiate()
    with pytest.raises(UserError, match="There is no checkpoint at"):
        checkpointer.Checkpointer(tmp_path, model).Restore()
    assert checkpointer.Checkpointer(tmp_path, model).Restore(allow_missing=True) is None
    checkpointer.Checkpointer(run.path, model).Restore()
    np.testing.assert_array_equal(model.GetTask().body.vars.w, run.Tensors()["toy/body/w/var"])


def test_the_line_of_overrides_has_only_the_users(new_run):
    run = new_run("toy.Proposing")
    run("train.learning_rate:0.01", "--job=trainer")
    lines = run.As(None)("--job=trainer").err.splitlines()
    assert [x for x in lines if x.startswith("Overrides")] == [
        "Overrides: train.learning_rate : 0.01"
    ]


def test_a_diff_of_two_runs_has_their_figures(finished, new_run):
    first, second = finished("toy.Plain"), new_run()
    losses = [first.outcome.result, second("train.learning_rate:0.01").result]
    shown = first.As(None)("--mode=inspect_params", f"--diff={second.path}").out
    (row,) = (line.split() for line in shown.splitlines() if line.startswith("eval_test.loss"))
    assert list(map(float, row[1:])) == pytest.approx(
        [x["eval_test"]["loss"] for x in losses], 1e-5
    )
    assert "+ task.train.learning_rate : 0.01" in shown
