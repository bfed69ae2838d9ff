"""Hooks and their events, errors in a step, divergence, and the progress shown."""

import io
import re
import sys

import numpy as np
import pytest
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.runtime import loop


def Away():
    return tf.errors.UnavailableError(None, None, "the file server is away")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(loop, "_RETRY_SECONDS", (0, 0, 0))


def test_events_come_in_order(new_run, toy):
    new_run()("--max_steps=2")
    assert toy.EVENTS == [
        ("GraphCreated", 0),
        ("SessionStarted", 0),
        ("IterationStarted", 0),
        ("IterationFinished", 1),
        ("IterationStarted", 1),
        ("IterationFinished", 2),
        ("SessionFinished", 2),
    ]


def test_a_hook_can_record_save_and_stop(new_run, toy):
    run = new_run()
    toy.Spy.ACTIONS.update(
        {
            ("IterationFinished", 1): lambda session: session.RequestSave(),
            ("IterationFinished", 2): lambda session: session.metrics.update(mine=0.5),
            ("IterationStarted", 3): lambda session: session.RequestStop("it is tea time"),
        }
    )
    run().Says("Finished at step 3: it is tea time.")
    assert run.Steps() == [0, 1, 2, 3]
    assert [line.get("mine") for line in run.Lines()] == [None, 0.5, None]


def test_a_transient_error_is_retried_and_loses_nothing(finished, new_run, toy):
    whole, run = finished(), new_run()
    toy.EVENTS.clear()
    toy.FAULTS.update({4: [Away(), Away(), Away()], 6: [Away()]})
    outcome = run().Says("the file server is away", "Trying again")
    assert len(outcome.err.splitlines()) < 25
    run.AssertSameAs(whole)
    assert [step for event, step in toy.EVENTS if event == "SessionStarted"] == [0, 2, 2, 2, 4]


def test_retries_end_when_they_bring_no_progress(new_run, toy):
    toy.FAULTS.update({4: [Away()]})
    toy.Spy.ACTIONS["SessionFinished", 3] = lambda _: toy.FAULTS.update({3: [Away()] * 3})
    outcome = new_run()(status=1).Says("failed again and again", "the file server is away")
    assert outcome.err.count("Trying again") == 3


def test_another_error_is_not_retried_but_cleaned_up_after(new_run, toy):
    run, seen = new_run(), []
    toy.FAULTS[4] = [tf.errors.InternalError(None, None, "a bad record")]
    toy.Spy.ACTIONS["SessionFinished", 3] = seen.append
    assert "Trying again" not in run(status=1).Says("a bad record").err
    assert isinstance(seen[0].error, tf.errors.InternalError)
    with pytest.raises(tf.errors.OutOfRangeError):  # The input's pipeline is gone.
        seen[0].model.GetTask().input_generator.GetPreprocessedInputBatch()
    assert run.Steps() == [0, 2]  # The step may have been half applied, so it is not saved.
    assert run().result["step"] == 6


def test_an_op_that_fails_is_named_in_a_line(new_run):
    outcome = new_run("toy.OwnDataset")("task.trap.example:5; task.trap.asserts:yes", status=1)
    (line,) = outcome.err.partition("Error: ")[2].splitlines()
    assert re.fullmatch("InvalidArgumentError in toy/trap/CheckNumerics: a poisoned .*", line)


def test_a_broken_pipe_in_a_hook_is_a_failure(new_run, toy):
    def Fail(session):
        raise BrokenPipeError("the logger has gone")

    toy.Spy.ACTIONS["IterationFinished", 1] = Fail
    new_run()(status=1).Says("the logger has gone")


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("backward", "what"), [(False, "output"), (True, "gradient")])
def test_divergence_names_step_layer_and_checkpoint(new_run, accumulation, backward, what):
    run, step = new_run("toy.OwnDataset"), {1: 2, 2: 1}[accumulation]  # Of the second batch.
    trap = f"task.trap.example:5; task.trap.backward:{backward}"
    outcome = run(trap, f"train.accumulation_steps:{accumulation}", status=1)
    outcome.Says(f"diverged at step {step}: the {what} of toy/trap (Trap)", run.Prefix(0))
    assert "Traceback" not in outcome.err and "Trying again" not in outcome.err
    assert run.Steps() == [0] and run.Column("step") == list(range(1, step))


def test_divergence_after_a_save_can_be_resumed_from(finished, new_run):
    run = new_run("toy.OwnDataset")
    run("task.trap.example:9", status=1).Says("at step 3", run.Prefix(2))
    assert all(np.isfinite(value).all() for value in run.Tensors().values())
    run("task.trap.example:-1")
    run.AssertSameAs(finished("toy.OwnDataset"))


def test_weights_that_are_not_finite_are_never_saved(new_run, toy):
    run = new_run()
    toy.Spy.ACTIONS["IterationFinished", 4] = lambda session: (
        session.model.GetTask().head.vars.b.assign([np.inf] * 3)
    )
    run(status=1).Says("diverged", "toy/head/b/var")
    assert run.Steps() == [0, 2]


def test_progress_is_plain_lines_off_a_terminal(finished):
    err = finished().outcome.err
    assert re.search(
        r"^step 6/6  loss \d\.\d{4}  ([\d,]{2,}|\d\.\d\d) examples/s  0:00:00 left$", err, re.M
    )
    assert "\x1b" not in err and "\r" not in err


def test_progress_is_a_bar_on_a_terminal(new_run, toy, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    screen = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    toy.Spy.ACTIONS["GraphCreated", 0] = lambda _: setattr(sys, "stderr", screen)
    new_run()()
    shown = screen.getvalue()
    assert "━" in shown and "step 6/6  loss" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # The cursor is back.


def test_a_check_on_the_input_that_fails_within_the_step_is_a_mistake(new_run, toy, monkeypatch):
    original = toy.Task.ComputePredictions

    def ComputePredictions(self, theta, batch):
        fits = tf.reduce_all(batch.sample_ids < 9)
        return shapes.Checked(original(self, theta, batch), fits, "ids must be below [9].")

    monkeypatch.setattr(toy.Task, "ComputePredictions", ComputePredictions)
    assert new_run()(status=2).err.endswith("Error: ids must be below [9].\n")
