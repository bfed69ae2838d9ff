"""Synchronous workers in two processes."""

import json
import signal

import numpy as np
import pytest

pytestmark = pytest.mark.slow

ADDRESSES = ["127.0.0.1:2222", "127.0.0.1:2223"]
SGD = "train.optimizer:SGD; train.max_steps:20; input.batch_size:7; train.async_checkpointing:no"
NOISY = "task.drop.keep_prob:0.7; task.body.batch_norm:True; train.async_checkpointing:no"


def Worker(task):
    return f"--cluster_spec=worker={','.join(ADDRESSES)}", "--job=worker", f"--task={task}"


def TfConfig(job):
    cluster = {"chief": ADDRESSES[:1], "worker": ADDRESSES[1:]}
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}})


def test_two_processes_give_the_weights_of_one_and_only_the_chief_writes(machine, new_run):
    alone, run, elsewhere = new_run(), new_run(), new_run()
    chief = machine(run, SGD, TF_CONFIG=TfConfig("chief"))
    other = machine(elsewhere, SGD, TF_CONFIG=TfConfig("worker"))
    expected = alone(SGD).result
    result = json.loads(chief.Finish().WaitFor("2 workers, for 2 replicas. Global batch: 7").out)
    assert (result["step"], result["replicas"], result.keys()) == (20, 2, expected.keys())
    for name, value in alone.Tensors().items():
        np.testing.assert_allclose(run.Tensors()[name], value, rtol=0, atol=1e-5, err_msg=name)
    assert not other.Finish().out
    assert not elsewhere.path.exists()


def test_a_signal_and_a_killed_worker_leave_the_unbroken_runs_bits(machine, new_run):
    unbroken, run, elsewhere = new_run(), new_run(), new_run()

    def Start(**environment):
        return machine(run, NOISY, *Worker(0)), machine(elsewhere, NOISY, *Worker(1), **environment)

    chief, other = Start(TOY_PAUSE="IterationFinished 1")
    unbroken(NOISY, "--cpu_devices=2")  # A sum of two does not depend on who takes it.
    other.WaitFor("paused").Signal(signal.SIGTERM).WaitFor("Stopping").Resume().Finish(143)
    chief.Finish(143).WaitFor("Step 1 is saved")

    chief, other = Start(TOY_PAUSE="IterationFinished 3")
    other.WaitFor("paused").Signal(signal.SIGKILL)
    chief.Finish(1).WaitFor(f"Lost worker 1 at {ADDRESSES[1]}")

    chief, other = Start()
    assert json.loads(chief.Finish().out)["start_step"] in (2, 3)
    other.Finish()
    run.AssertSameAs(unbroken)


def test_a_worker_with_other_settings_is_refused(machine, new_run):
    run = new_run()
    chief, other = machine(run, *Worker(0)), machine(run, "task.hidden:6", *Worker(1))
    other.Finish(2).WaitFor("task.hidden: 5 -> 6")
    chief.Finish(1).WaitFor("Lost worker 1")


def test_workers_that_disagree_about_the_cluster_do_not_hang(machine, new_run):
    words = "--job=worker", "--peer_timeout=4"
    specs = [f"--cluster_spec=worker={','.join(x)}" for x in (ADDRESSES, ADDRESSES[::-1])]
    errors = [x.Finish(1).err for x in [machine(new_run(), spec, *words) for spec in specs]]
    assert any("the same --cluster_spec, in the same order" in error for error in errors)


def test_a_server_of_another_kind_is_not_taken_for_a_worker_or_an_input(machine, new_run):
    spec = f"--cluster_spec=worker={','.join(ADDRESSES)}@ps=127.0.0.1:2224"
    machine(new_run(), spec, "--mode=async", "--job=worker", "--task=1").WaitFor("serving")
    worker = machine(new_run(), *Worker(0), "--peer_timeout=1")
    trainer = machine(new_run(), f"--tf_data_service_address={ADDRESSES[1]}")
    worker.Finish(1).WaitFor("the same --mode")
    trainer.Finish(2).WaitFor(f"{ADDRESSES[1]} is not a --job=input")


def test_a_worker_that_never_starts_is_named(machine, new_run):
    run = new_run()
    chief = machine(run, *Worker(0), "--peer_timeout=0.5").Finish(1)
    chief.WaitFor(f"No answer in 0.5 s from worker 1 at {ADDRESSES[1]} (nothing listens there)")
    assert not run.path.exists()
