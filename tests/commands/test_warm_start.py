"""Starting a run from another's checkpoint."""

import numpy as np
import pytest

BODY, HEAD = ["toy/body/w/var", "toy/body/b/var"], ["toy/head/w/var", "toy/head/b/var"]
AT_ONCE = ("--max_steps=0", "--job=trainer")


def Equal(ours, theirs):
    """The names of the weights that two checkpoints have alike."""
    return [n for n in BODY + HEAD if np.array_equal(ours.get(n), theirs[n])]


def Rules(source, rules):
    return f"train.init_from_checkpoint_rules:{ {str(source.path): rules} }"


@pytest.mark.parametrize(
    ("location", "step"),
    [("", 6), ("train", 6), ("train/checkpoint", 6), ("train/ckpt-00000002.index", 2)],
)
def test_starts_from_a_file_or_a_folders_newest(finished, new_run, location, step):
    source, run = finished(), new_run()
    run(f"--init_from={source.path / location}", *AT_ONCE).Says(source.Prefix(step))
    assert run.Steps() == [step]
    assert Equal(run.Tensors(), source.Tensors(step)) == BODY + HEAD


def test_every_kind_of_start_takes_a_runs_best_checkpoint(finished, new_run, tmp_path):
    source = finished().CopyTo(tmp_path)
    (source.path / "train/best_checkpoint").write_text("ckpt-00000002\n")
    assert not Equal(source.Tensors(2), source.Tensors(6))
    best = source.Tensors(2)
    for run, words in [
        (new_run(), [f"--init_from={source.path}"]),
        (new_run(), [f"--init_from={source.path}", "--reset_trainer"]),
        (new_run(), [Rules(source, ([("(.*)", "%s")], []))]),
        (source, ["--reset_trainer"]),
    ]:
        run(*words, *AT_ONCE)
        assert Equal(run.Tensors(), best) == BODY + HEAD


def test_takes_the_trainers_state_too(finished, new_run):
    source, run = finished(), new_run()
    run(f"--init_from={source.Prefix(2)}", "--max_steps=4")
    run(f"--init_from={source.Prefix(2)}").Says("Restored step 4")
    assert run.Lines() == source.Lines()[2:]


def test_reset_trainer_keeps_only_the_network(finished, new_run):
    source, run = finished(), new_run()
    outcome = run(f"--init_from={source.path}", "--reset_trainer", "train.ema_decay:0.9")
    outcome.Says("Loaded from", *BODY, *HEAD, "start afresh")
    start, fresh = run.Tensors(0), source.Tensors(0)
    assert Equal(start, source.Tensors()) == BODY + HEAD
    assert np.array_equal(start[f"{BODY[0]}/ExponentialMovingAverage"], start[BODY[0]])
    for name in fresh.keys() - {*BODY, *HEAD}:
        assert np.array_equal(start[name], fresh[name]), name
    assert run.Column("id") == source.Column("id")


def test_a_new_head_on_a_frozen_body(finished, new_run):
    source, run = finished(), new_run()
    flags = (f"--init_from={source.path}", "task.classes:4")
    run(*flags, status=2).Says("toy/head/w/var is [5, 4]", "--reset_trainer")
    outcome = run(*flags, "--reset_trainer", "train.bprop_variable_exclusion:body")
    assert all(name in outcome.err.partition("newly initialised")[2] for name in HEAD)
    assert Equal(run.Tensors(), source.Tensors()) == Equal(run.Tensors(), run.Tensors(0)) == BODY


def test_reset_trainer_in_place_keeps_the_old_run_and_happens_once(finished, tmp_path):
    run = finished().CopyTo(tmp_path)
    run("--reset_trainer", "--max_steps=2").Says(run.path / "earlier/1")
    assert Equal(run.Tensors(0), finished().Tensors()) == BODY + HEAD
    assert (run.path / "earlier/1/train/ckpt-00000006.index").exists()
    assert run("--reset_trainer", "--max_steps=3").result["start_step"] == 2
    assert run.Column("step") == [1, 2, 3]


def test_a_reset_that_was_cut_short_before_its_first_save_is_taken_up(finished, tmp_path, toy):
    run = finished().CopyTo(tmp_path)
    toy.Spy.ACTIONS["GraphCreated", 0] = lambda _: 1 / 0
    run("--reset_trainer", status=1)
    assert not run.Steps()
    run("--reset_trainer", *AT_ONCE)
    assert Equal(run.Tensors(0), finished().Tensors()) == BODY + HEAD


def test_rules_rename_and_leave_out(finished, new_run):
    source, run = finished(), new_run()
    words = ("task.name:new", Rules(source, ([("new/(.*)", "toy/%s")], [".*/head/"])))
    outcome = run(*words, *AT_ONCE)
    loaded, _, fresh = outcome.err.partition("Loaded from")[2].partition("Not loaded")
    assert "new/body/w/var" in loaded and "head" not in loaded and "new/head/w/var" in fresh
    renamed = {name.replace("new/", "toy/"): value for name, value in run.Tensors(0).items()}
    assert Equal(renamed, source.Tensors()) == BODY
    run(*words, "--max_steps=1", "--job=trainer").Says("Restored step 0")


@pytest.mark.parametrize(
    ("renames", "phrase"),
    [
        ([("nothing/(.*)", "%s")], "loads no variable"),
        ([("toy/(.*)", "toi/%s")], "Did you mean toy/"),
        ([("toy/(.*", "%s")], "not a regular expression"),
        ([("toy/(.*)", "%s/%s")], "one %s for each group"),
        ([("toy/body/w", "toy/head/w/var")], "toy/body/w/var is [4, 5], but [5, 3]"),
    ],
)
def test_bad_rules_are_refused(finished, new_run, renames, phrase):
    run = new_run()
    run(Rules(finished(), (renames, [])), status=2).Says(phrase)
    assert not run.path.exists()


def test_a_start_from_nothing_is_refused(finished, new_run, tmp_path):
    run = new_run()
    run(f"--init_from={tmp_path}", status=2).Says(f"no checkpoint at {tmp_path}")
    run("--reset_trainer", status=2).Says("--init_from")
    flags = (f"--init_from={finished().path}", "--reset_trainer", "task.name:new")
    run(*flags, status=2).Says("No weight", "init_from_checkpoint_rules")


@pytest.mark.parametrize("flag", ["--job=evaler_test", "--mode=write_inference_graph"])
def test_a_source_that_would_not_be_loaded_is_refused(finished, flag):
    run = finished()
    run(flag, f"--init_from={run.Prefix(2)}", status=2).Says("--init_from", "no effect")
