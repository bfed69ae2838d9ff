"""A run that is stopped and started again ends as an unbroken one does."""

import shutil
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from lingo.core.runtime import evaluation


def Cut(path):
    path.write_bytes(path.read_bytes()[:40])


def Flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_resumes_bit_for_bit_with_everything_on(finished, new_run):
    whole, run = finished("toy.Everything"), new_run("toy.Everything")
    names = " ".join(whole.Tensors())
    for part in ("moving_mean", "ExponentialMovingAverage", "Adam", "Nudge/total", "best_step"):
        assert part in names
    run("--max_steps=4")
    outcome = run().Says("Restored step 4", "step_seen has not improved since step 2")
    run.AssertSameAs(whole)
    assert (outcome.result["step"], outcome.result["best_step"]) == (10, 2)
    assert outcome.result == whole.outcome.result | {"start_step": 4}


def test_a_run_that_stopped_early_stays_stopped(finished, tmp_path):
    run = finished("toy.Everything").CopyTo(tmp_path)
    run().Says("already finished, at step 10")
    run.AssertSameAs(finished("toy.Everything"))


@pytest.mark.slow
def test_a_run_that_stopped_early_keeps_its_params_until_it_takes_a_step(finished, tmp_path):
    run = finished("toy.Everything").CopyTo(tmp_path)
    recorded = (path := run.path / "control/params.txt").read_text()
    run("task.drop.keep_prob:0.5", status=2).Says("already finished", "keep_prob: 0.7 -> 0.5")
    run("train.learning_rate:0.01", status=2).Says("already finished", "-> 0.01")
    run("train.save_max_to_keep:7").Says("they are not recorded")
    assert path.read_text() == recorded
    assert run("task.drop.keep_prob:0.5; train.early_stop.window:9").result["step"] == 12
    assert "task.drop.keep_prob : 0.5" in path.read_text()


@pytest.mark.slow
def test_an_evaluation_that_a_signal_cut_short_is_made_up(finished, new_run, toy):
    whole, run = finished("toy.Everything"), new_run("toy.Everything")
    toy.Spy.ACTIONS["IterationFinished", 2] = lambda _: signal.raise_signal(signal.SIGTERM)
    run(status=143)
    assert run.Steps() == [0, 2] and not (run.path / "eval_dev/metrics.jsonl").exists()
    run()
    run.AssertSameAs(whole)


@pytest.mark.slow
def test_other_hooks_do_not_miss_the_step_at_which_one_failed(finished, new_run, toy):
    whole, run = finished("toy.Everything"), new_run("toy.Everything")
    toy.Spy.ACTIONS["IterationFinished", 5] = lambda _: 1 / 0
    run(status=1).Says("ZeroDivisionError")
    assert run.Steps()[-1] == 5
    run()
    run.AssertSameAs(whole)


@pytest.mark.slow
def test_resumes_a_model_of_several_tasks(finished, new_run):
    whole, run = finished("toy.TwoTasks"), new_run("toy.TwoTasks")
    run("--max_steps=5")
    scores = run().result["eval_test"]
    run.AssertSameAs(whole)
    assert set(run.Column("task")[:5]) == set(run.Column("task")[5:]) == {"a", "b"}
    assert (scores["a/num_samples"], scores["b/num_samples"]) == (10, 5)
    assert sum(name.endswith("body/w/var") for name in run.Tensors()) == 1


def test_another_batch_size_goes_on_from_the_same_example(new_run):
    singly, run = new_run(), new_run()
    singly("input.batch_size:1", "--max_steps=27", "--job=trainer")
    run("--max_steps=3", "--job=trainer")
    run("input.batch_size:5", "--job=trainer").Says("input.batch_size: 4 -> 5")
    order = singly.Column("id")
    assert sorted(order[:22]) == list(range(22)) != order[:22]
    batches = np.split(order, [4, 8, 12, 17, 22])
    assert run.Column("id") == pytest.approx([batch.mean() for batch in batches])


def test_a_users_dataset_resumes_and_its_end_is_a_normal_finish(new_run):
    run = new_run("toy.OwnDataset")
    run("--max_steps=4")
    result = run("--max_steps=99").Says("the training data has ended").result
    assert run.Column("id") == [1.5, 5.5, 8.5] * 2
    assert (result["step"], run.Steps()[-1]) == (6, 6)
    assert (result["eval_test"]["num_samples"], result["eval_test"]["id"]) == (10, 4.5)
    run("--max_steps=99").Says("already finished")


def test_input_without_examples_is_a_mistake(new_run):
    new_run("toy.OwnDataset")("input.epochs:0", status=2).Says("too little data")


def test_lingvo_style_input_trains_evaluates_and_says_that_it_starts_over(new_run):
    run = new_run("toy.LingvoStyle")
    run("--max_steps=4", "train.eval_interval_steps:2")
    assert run.Column("id", "eval_test") == [4.5, 4.5]
    assert run.Column("num_samples", "eval_test") == [10, 10]
    run("train.eval_interval_steps:2").Says("LingvoInput has no input position")
    assert run.Column("id") == [1.5, 5.5, 8.5, 1.5, 1.5, 5.5]


def test_endless_held_out_input_is_cut_off(new_run, monkeypatch):
    monkeypatch.setattr(evaluation, "_ENDLESS_SAMPLES", 20)
    outcome = new_run("toy.OwnDataset")("test.epochs:-1", "task.eval.samples_per_summary:0")
    assert outcome.result["eval_test"]["num_samples"] == 20


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [(".data-00000-of-00001", Cut), (".data-00000-of-00001", Flip), (".index", Cut)],
)
def test_a_damaged_newest_checkpoint_is_set_aside(finished, tmp_path, suffix, damage):
    run = finished().CopyTo(tmp_path)
    damage(run.Prefix(6).with_suffix(suffix))
    outcome = run().Says("Warning: ", "ckpt-00000006 is damaged", "Using ckpt-00000004")
    assert outcome.result["start_step"] == 4 and len(outcome.err.splitlines()) < 15
    assert len(list((run.path / "train/damaged/ckpt-00000006").iterdir())) == 2
    run.AssertSameAs(finished())


def test_with_no_whole_checkpoint_nothing_is_overwritten(finished, tmp_path):
    run = finished().CopyTo(tmp_path)
    for path in run.path.glob("train/*.data-*"):
        Cut(path)
    before = run.Contents()
    run(status=2).Says("No checkpoint in", "is whole")
    assert run.Contents() == before


@pytest.mark.slow
def test_tensorboard_shows_no_point_that_was_taken_back(new_run):
    run = new_run("toy.Decoding")
    often = "train.summary_interval_steps:1; train.eval_interval_steps:1"
    run(often)
    for step in (4, 6):
        Cut(run.Prefix(step).with_suffix(".index"))
    run(often, "--max_steps=3")
    for job, tag, steps in [
        ("train", "loss", [1, 2, 3]),
        ("eval_test", "loss", [1, 2, 3]),
        ("decoder_test", "accuracy", [3]),
    ]:
        assert run.Column("step", job) == steps
        folder = str(run.path / job)
        points = event_accumulator.EventAccumulator(folder).Reload().Scalars(tag)
        assert [point.step for point in points] == steps
        assert [point.value for point in points] == pytest.approx(run.Column(tag, job))
        served = plugin_event_accumulator.EventAccumulator(folder).Reload().Tensors(tag)
        assert [point.step for point in served] == steps


def test_a_finished_run_says_so_and_goes_on_after_a_move(new_run, finished, tmp_path):
    run = new_run()
    first = run("--max_steps=4").result
    run.path = shutil.move(run.path, tmp_path / "a new [place]")
    again = run.As(None)().Says("already finished, at step 4", "--max_steps").result
    assert again == first | {"start_step": 4}
    longer = run.As(None)("--max_steps=6").Says("Restored step 4")
    assert "Params have changed" not in longer.err  # It did just as it was told.
    assert run.Lines() == finished().Lines()


def test_one_seed_fixes_the_run(finished, new_run):
    same, other = new_run(), new_run()
    same("--seed=0")
    same.AssertSameAs(finished())
    other("--seed=1")
    assert other.Column("id") != same.Column("id")
    assert (other.Tensors(0)["toy/body/w/var"] != same.Tensors(0)["toy/body/w/var"]).all()


@pytest.mark.parametrize(
    ("model", "word", "phrases"),
    [
        ("toy.Decoding", "--seed=0", ["--model=toy.Plain", "toy.Decoding", "--logdir"]),
        ("toy.Plain", "--seed=3", ["--seed=0, not 3"]),
        ("toy.Plain", "input.count:23", ["other data", "22 examples", "23 examples"]),
        ("toy.Plain", "task.hidden:7", ["task.hidden: 5 -> 7", "toy/body/w/var is [4, 7]"]),
        ("toy.Plain", "train.ema_decay:0.9", ["train.ema_decay: 0.0 -> 0.9", "MovingAverage"]),
        ("toy.Plain", "task.body.activation:RELU", ["already finished", "'TANH' -> 'RELU'"]),
        ("toy.Plain", "train.learning_rate:0.25", ["already finished", "0.05 -> 0.25"]),
        ("toy.Plain", "input.batch_size:3", ["already finished", "batch_size"]),
        ("toy.Plain", "input.repeat:no", ["already finished", "input.repeat"]),
        (None, "task.body.has_bias:no", ["task.body.has_bias", "toy/body/b/var is not in the"]),
        (None, "--init_from=elsewhere", ["init_from_checkpoint_override has no effect"]),
    ],
)
def test_what_does_not_fit_the_folder_is_refused_and_changes_nothing(
    finished, tmp_path, model, word, phrases
):
    run = finished().CopyTo(tmp_path)
    before = run.Contents()
    run.As(model)(word, status=2).Says(*phrases)
    assert run.Contents() == before


def test_changed_params_are_shown_used_and_recorded(finished, tmp_path):
    run = finished().CopyTo(tmp_path)
    run("train.learning_rate:0.25", "--max_steps=7").Says("task.train.learning_rate: 0.05 -> 0.25")
    assert run.Column("learning_rate")[-2:] == pytest.approx([0.05, 0.25])
    assert "task.train.learning_rate : 0.25\n" in (run.path / "control/params.txt").read_text()
    assert "0.05 -> 0.25" in (run.path / "control/log.txt").read_text()


def test_a_finished_run_keeps_the_record_of_how_it_was_trained(new_run):
    run = new_run()
    run("train.learning_rate:0.25", "--job=trainer")
    run("--job=trainer").Says("0.25 -> 0.05", "not recorded", "already finished")
    run.As(None)("--max_steps=7", "--job=trainer")
    assert run.Column("learning_rate") == [0.25] * 7


def test_a_command_that_lacks_an_override_of_the_run_is_refused(new_run, toy):
    run, rate = new_run(), "train.learning_rate:0.25"
    toy.Spy.ACTIONS["IterationFinished", 2] = lambda _: signal.raise_signal(signal.SIGTERM)
    run(rate, "test.num_samples:3", "--max_steps=4", "--job=trainer", status=143)
    before = run.Contents()
    refusal = run("--job=trainer", status=2).err.partition("this command lacks")[2]
    assert all(x in refusal for x in ("rate : 0.25", "test.num_samples : 3", "max_steps : 4"))
    assert run.Contents() == before
    run(rate, "test.num_samples:3", "--max_steps=4", "--job=trainer")
    run("task.train.learning_rate:0.05", "test.num_samples:0", "--job=trainer")
    assert run.Column("learning_rate") == pytest.approx([0.25] * 4 + [0.05] * 2)


def test_keeps_the_last_few_and_the_best(new_run):
    run = new_run("toy.Everything")
    run("train.save_max_to_keep:2", "train.save_interval_steps:1", "--max_steps=5")
    assert run.Steps() == [2, 4, 5]
    run.As(None)("--max_steps=30")
    assert run.Steps() == [2, 9, 10]
    assert len(list(run.path.glob("train/ckpt-*"))) == 3 * 2


@pytest.mark.parametrize(("seconds", "steps"), [("1e-9", [0, 1, 2, 3]), ("1e9", [0, 3])])
def test_saves_by_the_clock_and_at_both_ends(new_run, seconds, steps):
    run = new_run()
    by_clock = f"train.save_interval_steps:None; train.save_interval_seconds:{seconds}"
    run(by_clock, "--max_steps=3", "--job=trainer")
    assert run.Steps() == steps
