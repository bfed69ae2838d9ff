"""Synchronous replicas in one process."""

import os
import socket
from pathlib import Path

import numpy as np
import pytest

from lingo.core.runtime import benchmark
from tests.slow import SlowExcept

SGD = "train.optimizer:SGD; train.save_interval_steps:100; train.max_steps:20; input.batch_size:7"


def AssertClose(run, other, atol=1e-5):
    ours, theirs = run.Tensors(), other.Tensors()
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name)


@pytest.fixture(scope="module")
def on_one(new_run):
    run = new_run()
    run.outcome = run(SGD)
    return run


@pytest.mark.parametrize("count", SlowExcept([2, 3, 4], 3))
def test_twenty_steps_give_the_weights_of_one_device(new_run, on_one, count):
    run = new_run()
    outcome = run(SGD, f"--cpu_devices={count}")
    outcome.Says(f"using CPU:0 to CPU:{count - 1}, for {count} replicas. Global batch: 7.")
    AssertClose(run, on_one)
    assert (outcome.result["replicas"], on_one.outcome.result["replicas"]) == (count, 1)
    for job in ("train", "eval_test"):
        assert outcome.result[job] == pytest.approx(on_one.outcome.result[job], abs=1e-5)


@pytest.mark.slow
def test_a_restart_is_bit_identical(new_run, toy):
    words = ("--cpu_devices=3", "--job=trainer", "task.drop.keep_prob:0.7; train.ema_decay:0.9")
    unbroken, run = new_run(), new_run()
    unbroken(*words)
    run(*words, "--max_steps=3")
    run(*words)
    run.AssertSameAs(unbroken)


@pytest.mark.slow
def test_a_run_goes_on_from_the_same_example_on_other_devices(new_run, on_one):
    run = new_run()
    run(SGD, "--cpu_devices=4", "--max_steps=9", "--job=trainer")
    outcome = run.As(None)("--max_steps=20", "--job=trainer")
    assert (outcome.result["start_step"], outcome.result["replicas"]) == (9, 1)
    assert run.Column("id") == pytest.approx(on_one.Column("id"))
    AssertClose(run, on_one)


@pytest.mark.slow
def test_each_task_of_several_is_replicated(new_run):
    one, two = new_run("toy.TwoTasks"), new_run("toy.TwoTasks")
    keep = "task_params.a.drop.keep_prob:1; task_params.b.drop.keep_prob:1"
    one(keep, "--job=trainer")
    two(keep, "--job=trainer", "--cpu_devices=2")
    AssertClose(two, one, atol=1e-4)


def test_a_divergence_on_one_replica_stops_all_and_is_explained(new_run):
    outcome = new_run()("task.trap.example:5", "--cpu_devices=2", status=1)
    outcome.Says("diverged", "toy/trap")


@pytest.mark.slow
def test_each_copy_of_a_pipeline_keeps_a_stages_weights_on_its_device(new_run, toy):
    devices = {}

    def Look(session):
        (task,) = session.model.tasks
        variables = session.model.NetworkVariables() | task.learners[0].optimizer.state
        for name, variable in variables.items():
            devices[name] = [copy.device[-5:] for copy in variable.values]

    one, many = new_run("toy.Pipelined"), new_run("toy.Pipelined")
    one("--max_steps=20")
    toy.Spy.ACTIONS["IterationFinished", 1] = Look
    outcome = many("--max_steps=20", "--cpu_devices=4", "--worker_split_size=2")
    assert outcome.result["replicas"] == 2
    for stage, wanted in (("first", ["CPU:0", "CPU:2"]), ("second", ["CPU:1", "CPU:3"])):
        # A weight and a bias, with Adam's two moments of each.
        assert [found for name, found in devices.items() if stage in name] == [wanted] * 6
    AssertClose(many, one)


def OwnNetworkSockets():
    """The inodes of this process's TCP and UDP sockets."""
    tables = [path for kind in ("tcp", "udp") for path in Path("/proc/self/net").glob(f"{kind}*")]
    inodes = {line.split()[9] for path in tables for line in path.read_text().splitlines()[1:]}
    links = {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
    return {inode for inode in inodes if any(x.endswith(f"socket:[{inode}]") for x in links)}


@pytest.mark.skipif(not Path("/proc/self/net/tcp").exists(), reason="reads Linux's /proc")
@pytest.mark.parametrize(
    "flags",
    [
        ["--cpu_devices=2"],
        ["--mode=async", "--run_locally=cpu", "--ps_replicas=1"],
        ["--job=worker", "--cluster_spec=worker=127.0.0.1:2222"],
    ],
)
def test_a_run_on_one_machine_opens_no_port(new_run, toy, flags):
    before, during = OwnNetworkSockets(), []
    with socket.create_server(("127.0.0.1", 0)):
        assert OwnNetworkSockets() - before
    toy.Spy.ACTIONS["IterationFinished", 2] = lambda _: during.append(OwnNetworkSockets() - before)
    new_run()(*flags, "--max_steps=2")
    assert during == [set()]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["benchmark", "profile"])
def test_replicas_can_be_measured(new_run, mode, monkeypatch):
    monkeypatch.setattr(benchmark, "_MATMUL_SIZE", 64)
    assert new_run()(f"--mode={mode}", "--cpu_devices=2", "--max_steps=1").out
