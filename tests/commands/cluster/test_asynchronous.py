"""A trainer, two workers and two parameter servers."""

import json
import signal
import threading
import types

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.core.runtime.engines import parameter_server

CLUSTER = (
    "--mode=async",
    "--cluster_spec=worker=127.0.0.1:2222,127.0.0.1:2223@ps=127.0.0.1:2224,127.0.0.1:2225",
)


@pytest.mark.slow
def test_training_survives_the_loss_of_a_worker_but_not_of_a_server(machine, new_run):
    run = new_run()

    def Serve(job, task):
        return machine(run, *CLUSTER, f"--job={job}", f"--task={task}")

    def Train(steps, pause):
        words = (f"--max_steps={steps}", "--job=trainer", "train.save_interval_steps:20")
        trainer = machine(run, *CLUSTER, *words, TOY_PAUSE=f"IterationFinished {pause}")
        return trainer.WaitFor("paused")

    servers, workers = ([Serve(job, task) for task in (0, 1)] for job in ("ps", "worker"))
    trainer = Train(40, pause=5)
    workers[1].Signal(signal.SIGKILL)
    trainer.WaitFor("Lost worker 1").Resume()
    result = json.loads(trainer.Finish().out)
    assert (result["step"], result["replicas"], run.Tensors()["global_step"]) == (40, 2, 40)
    assert run.Column("step") == list(range(1, 41))
    losses = run.Column("loss")
    assert np.mean(losses[-10:]) < np.mean(losses[:5]) / 2
    assert run.Tensors()["lingo/input/position"] == 40 * 4
    assert run.As(None)("--job=evaler_test").result["eval_test"]["loss"] < losses[0]

    Serve("worker", 1)
    trainer = Train(80, pause=42).WaitFor("Restored step 40")
    servers[1].Signal(signal.SIGKILL).Finish(-signal.SIGKILL)
    trainer.Resume().Finish(1).WaitFor("Lost ps 1 at 127.0.0.1:2225")
    servers[0].Signal(signal.SIGTERM).Finish(143)


@pytest.mark.slow
def test_jobs_that_have_one_thread_each_do_not_hang(machine, new_run):
    run, one_thread = new_run(), {"TF_NUM_INTEROP_THREADS": "1"}
    cluster = ("--mode=async", "--cluster_spec=worker=127.0.0.1:2222@ps=127.0.0.1:2224")
    for job in ("ps", "worker"):
        machine(run, *cluster, f"--job={job}", **one_thread)
    trainer = machine(run, *cluster, "--job=trainer", "--max_steps=5", **one_thread)
    assert json.loads(trainer.Finish().out)["step"] == 5


@pytest.mark.slow
def test_steps_go_on_without_a_frozen_worker_and_the_trainer_does_not_hang(machine, new_run):
    run = new_run()
    members = [("ps", 0), ("ps", 1), ("worker", 0), ("worker", 1)]
    started = [machine(run, *CLUSTER, f"--job={job}", f"--task={i}") for job, i in members]
    for member in started:
        member.WaitFor("is serving")
    words = ("--job=trainer", "--max_steps=12", "--peer_timeout=3")
    trainer = machine(run, *CLUSTER, *words, TOY_PAUSE="IterationFinished 3").WaitFor("paused")
    started[-1].Signal(signal.SIGSTOP)
    trainer.Resume().Finish(1).WaitFor("Lost worker 1 at 127.0.0.1:2223 (it is silent)")
    assert run.Steps()[-1] == 12


def _Steps(fetch, *, silent=()):
    """Steps on one made-up worker, whose results come by way of `fetch(step, result)`."""

    class Workers(list):
        timeout = 0.2

    def Schedule(function, args):
        result = tf.nest.map_structure(lambda x: x.numpy(), function(*args))
        return types.SimpleNamespace(fetch=lambda: fetch(int(args[0]), result))

    model = model_registry.GetParams("toy.Plain", "Train").Instantiate()
    model.PrepareTraining()
    workers = Workers(["worker 0"])
    workers.silent = silent
    coordinator = types.SimpleNamespace(schedule=Schedule, done=lambda: False)
    return parameter_server._StepDispatcher(model.tasks[0], coordinator, workers), model.tasks[0]


def test_a_step_that_is_being_handed_on_is_waited_for(toy):
    asked = []

    def Fetch(step, result):
        asked.append(step)
        if step == 1 and asked.count(1) < 3:
            raise tf.errors.UnavailableError(None, None, "Socket closed")
        return result

    steps, task = _Steps(Fetch)
    for _ in range(3):
        steps.Next()
    assert (asked, int(task.global_step)) == ([0, 1, 1, 1, 2], 3)


def test_steps_that_are_given_up_again_and_again_are_a_stall(toy):
    stalls, has_ended = [], threading.Event()

    def Fetch(step, result):
        stalls.append(steps.is_stalled)
        if len(stalls) < 5:
            has_ended.wait()
        return result

    steps, _ = _Steps(Fetch, silent=["worker 1"])
    steps.Next()
    has_ended.set()
    assert stalls[4] and not steps.is_stalled
