"""A trainer and two input jobs."""

import json
import signal
import statistics

import pytest

pytestmark = pytest.mark.slow

ADDRESSES = "--tf_data_service_address=127.0.0.1:2230,127.0.0.1:2231"


def test_training_outlives_one_input_job_but_not_both(machine, new_run):
    run = new_run()
    # The first builds the input for itself, and the second is sent the trainer's.
    first = machine(run, ADDRESSES, "--job=input").WaitFor("serving")
    second = machine(new_run(None), ADDRESSES, "--job=input", "--task=1").WaitFor("serving")
    words = ADDRESSES, "--max_steps=60", "train.save_interval_steps:100"
    trainer = machine(run, *words, TOY_PAUSE="IterationFinished 5").WaitFor("paused")
    first.Signal(signal.SIGKILL)
    trainer.WaitFor("No answer from input 0").Resume().Finish().WaitFor("repeated exactly")
    result = json.loads(trainer.out)
    assert result["step"] == 60 and result["eval_test"]["num_samples"] == 10
    # The order of examples is random, so one batch tells little. Guessing would lose ln 3.
    assert statistics.mean(run.Column("loss")[-33:]) < 0.8
    assert len(set(run.Column("id"))) > 10

    words = "--tf_data_service_address=127.0.0.1:2231", "--max_steps=9999", "--peer_timeout=2"
    trainer = machine(run, *words, TOY_PAUSE="IterationFinished 62").WaitFor("paused")
    second.Signal(signal.SIGKILL)
    trainer.Resume().Finish(1).WaitFor("Lost input 0 at 127.0.0.1:2231")


@pytest.mark.parametrize("workers", [1, 2])
def test_training_goes_on_when_its_input_job_is_started_again(machine, new_run, workers):
    run, address = new_run(), "--tf_data_service_address=127.0.0.1:2230"
    job = machine(run, address, "--job=input").WaitFor("serving")
    spec = "--cluster_spec=worker=" + ",".join(f"127.0.0.1:{2222 + i}" for i in range(workers))
    words = address, spec, "--job=worker", "--max_steps=200", "train.save_interval_steps:500"
    words += ("train.accumulation_steps:2",)
    trainers = [
        machine(run, *words, f"--task={task}", TOY_PAUSE="IterationFinished 5")
        for task in range(workers)
    ]
    for trainer in trainers:
        trainer.WaitFor("paused")
    job.Signal(signal.SIGKILL).Finish(-signal.SIGKILL)
    machine(run, address, "--job=input").WaitFor("serving")
    for trainer in trainers:
        trainer.Resume()
    assert "An input job has started again" in "".join(x.Finish().err for x in trainers)
    assert json.loads(trainers[0].out)["step"] == run.Tensors()["global_step"] == 200
