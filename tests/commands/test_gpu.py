"""What lingo asks of TensorFlow on a machine with NVIDIA's driver. The GPUs are made up."""

import os
import threading
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.config import is_op_determinism_enabled

import lingo
from lingo.core.data.generators.base import Cursor
from lingo.core.devices import local
from lingo.core.devices.cluster import Cluster
from lingo.core.runtime import tf_errors
from lingo.core.runtime.engines import workers
from lingo.errors import UserError
from lingo.runs import jobs, startup
from lingo.runs.config import RunConfig

pytestmark = pytest.mark.skipif(
    bool(tf.config.list_physical_devices("GPU")), reason="needs a machine without a GPU"
)


@pytest.fixture
def _driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("_driver")
def test_a_driver_without_a_gpu_is_an_error_unless_the_cpu_is_asked_for(new_run, monkeypatch):
    run = new_run()
    run(status=2).Says("NVIDIA's driver", "tensorflow[and-cuda]", "--run_locally=cpu")
    run("--mode=inspect_params")
    run("--run_locally=cpu", "--max_steps=0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run("--max_steps=0")


@pytest.mark.usefixtures("_driver")
def test_a_run_that_was_trained_on_the_cpu_is_scored_there(toy, tmp_path):
    run = lingo.Train(toy.Plain, logdir=tmp_path / "run", max_steps=0, worker_gpus=0)
    assert run.Evaluate("test")["num_samples"] == 10


@pytest.fixture
def visible(monkeypatch):
    """The list of the GPUs that TensorFlow sees, of a machine's four."""
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(4)]
    seen = list(gpus)

    def ForGpus(name, answer):
        real = getattr(tf.config, name)
        monkeypatch.setattr(
            tf.config, name, lambda x=None: answer(x) if "GPU" in str(x) else real(x)
        )

    def SetVisible(devices, kind):
        seen[:] = devices

    ForGpus("list_physical_devices", lambda _: gpus)
    ForGpus("get_visible_devices", lambda _: list(seen))
    ForGpus("get_logical_device_configuration", lambda _: None)
    monkeypatch.setattr(tf.config, "set_visible_devices", SetVisible)
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    yield seen
    local.SetDeterministic(False)


@pytest.mark.parametrize(
    ("flags", "count", "is_deterministic"),
    [
        ({}, 1, True),
        ({"worker_gpus": 3}, 3, True),
        ({"worker_split_size": 2}, 2, True),
        ({"nondeterministic": True}, 1, False),
        ({"tf_data_service_address": "127.0.0.1:2230"}, 1, False),
        ({"run_locally": "cpu"}, 0, False),
    ],
)
def test_which_gpus_and_kernels_are_used(visible, flags, count, is_deterministic):
    local.SetDeterministic(not is_deterministic)  # As an earlier call may have left it.
    startup.StartTensorFlow(RunConfig(**flags))
    assert (len(visible), is_op_determinism_enabled()) == (count, is_deterministic)
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    with pytest.raises(UserError, match="Give --worker_gpus=4 to a new process"):
        local.RequireGpus(4)


def test_an_input_job_uses_no_gpu_but_has_the_trainers_replicas(visible, toy, monkeypatch):
    served = []
    monkeypatch.setattr(
        "lingo.core.data.remote.Service", lambda _, inputs, *__: served.extend(inputs)
    )
    monkeypatch.setattr(jobs.peers, "CheckPortIsFree", lambda address: None)
    monkeypatch.setattr(jobs, "_ServeUntilSignal", lambda where: 1 / 0)
    flags = {"job": "input", "tf_data_service_address": "127.0.0.1:2230", "worker_gpus": 2}
    with pytest.raises(ZeroDivisionError):
        jobs.Run(RunConfig(toy.Plain, **flags))
    assert not visible and served[0]._built_in.num_splits_per_client == 2


@pytest.mark.parametrize(("gpus", "expected"), [(0, "AUTO"), (2, "NCCL")])
def test_workers_with_gpus_ask_for_nccl(monkeypatch, gpus, expected):
    monkeypatch.setattr(context, "context", mock.Mock())  # This process must join no cluster.
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", lambda _, options: options)
    p = Cluster.Params().Set(mode="sync", job="worker")
    p.worker.Set(name="/job:worker", replicas=2, targets="a:1,b:1", gpus_per_replica=gpus)
    assert workers._Strategy(p.Instantiate()).implementation.name == expected


@pytest.fixture
def _deterministic(monkeypatch):
    """Runs on the CPU have the switch on, as those on a GPU do."""
    switch = local.SetDeterministic
    start = startup.StartTensorFlow
    monkeypatch.setattr(startup, "StartTensorFlow", lambda *args: (start(*args), switch(True)))
    switch(True)
    yield
    switch(False)


@pytest.mark.slow
@pytest.mark.usefixtures("_deterministic")
def test_training_and_the_benchmark_work_with_deterministic_kernels(new_run, monkeypatch):
    monkeypatch.setattr("lingo.core.runtime.benchmark._MATMUL_SIZE", 8)
    run = new_run("toy.Everything")
    assert run("--max_steps=2").result["step"] == 2
    assert 0 < run("--mode=benchmark", "--max_steps=2").result["input_wait_share"] < 1
    assert is_op_determinism_enabled()


@pytest.mark.usefixtures("_deterministic")
def test_an_input_with_state_still_reads_ahead():
    has_read_ahead = threading.Event()

    def Load(number):
        if number:
            has_read_ahead.set()
        return number

    numbers = tf.data.Dataset.range(9).map(lambda n: (n, tf.numpy_function(Load, [n], tf.int64)))
    cursor = Cursor()
    cursor.Open(numbers.prefetch(2), 0)
    assert cursor.Next() == 0 and has_read_ahead.wait(10)
    cursor.Close()


@pytest.mark.usefixtures("_deterministic")
def test_an_op_without_a_deterministic_kernel_is_explained():
    with pytest.raises(tf.errors.OpError) as raised:
        tf.timestamp()
    assert "--nondeterministic" in tf_errors.Explain(raised.value)
