"""`--mode=benchmark` and `--mode=profile`."""

import re
import time
from pathlib import Path

import pytest
import tensorflow as tf

from lingo.core.runtime import benchmark, profile_trace
from lingo.core.runtime.checkpointer import Checkpointer

BENCHMARK, PROFILE = "--mode=benchmark", "--mode=profile"
# The toy is 4 -> 5 -> 3. A product has two gradients, but nothing wants that of the data.
BODY_FLOPS, HEAD_FLOPS = 2 * 2 * 4 * 5, 3 * 2 * 5 * 3
FLOPS = BODY_FLOPS + HEAD_FLOPS


@pytest.fixture(autouse=True)
def _small_matmul(monkeypatch):
    monkeypatch.setattr(benchmark, "_MATMUL_SIZE", 64)


def test_the_figures(new_run, toy):
    run = new_run()
    result = run(BENCHMARK).result
    assert (result["model"], result["precision"]) == ("toy.Plain", "float32")
    assert (result["weights"], result["flops_per_step"]) == (4 * 5 + 5 + 5 * 3 + 3, 4 * FLOPS)
    assert result["steps"] == 8
    assert [step for event, step in toy.EVENTS if event == "IterationFinished"] == [*range(1, 11)]
    seconds = result["step_ms"] / 1e3
    assert 0 < result["step_ms"] <= result["median_step_ms"]
    assert result["flops_per_second"] == pytest.approx(4 * FLOPS / seconds, rel=0.01)
    speed = result["flops_per_second"] / result["matmul_flops_per_second"]
    assert result["matmul_share"] == pytest.approx(speed, abs=1e-4)
    assert 0 < result["input_wait_share"] < 1
    assert result["peak_memory_bytes"] > 2**27
    assert not run.path.exists()


def test_a_run_is_left_alone_and_nothing_is_saved_between_steps(finished, toy, monkeypatch):
    run, saved, start_save = finished(), [], Checkpointer.StartSave
    before = run.Contents()

    def Save(self, step, **kwargs):
        saved.append((step, self._model.run_params.async_checkpointing))
        start_save(self, step, **kwargs)

    monkeypatch.setattr(Checkpointer, "StartSave", Save)
    overrides = "train.early_stop.window:2", "train.accumulation_steps:2"
    result = run.As(None)(BENCHMARK, "--max_steps=3", *overrides).result
    assert (result["model"], result["steps"]) == ("toy.Plain", 3)
    assert result["flops_per_step"] == 2 * 4 * FLOPS
    assert saved == [(0, False), (5, False)]
    assert run.Contents() == before


def test_waiting_for_input_is_measured(new_run, toy, monkeypatch):
    def Slow(self, batch):
        with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.05), [], [])]):
            return batch.Transform(tf.identity)

    monkeypatch.setattr(toy.Input, "_PreprocessInputBatch", Slow, raising=False)
    result = new_run()(BENCHMARK, "--max_steps=1").result
    assert result["input_wait_share"] * result["step_ms"] >= 49  # No machine can sleep faster.


@pytest.mark.slow
def test_several_tasks_and_tuning(new_run, toy):
    outcome = new_run("toy.TwoTasks")(BENCHMARK, "--tune")
    assert outcome.result["task_step_ms"].keys() == {"a", "b"}
    trials = outcome.result["trials"]
    assert [trial["overrides"] for trial in trials] == [
        "",
        "task_params.a.train.fuse_kernels:False;task_params.b.train.fuse_kernels:False",
        "task_params.a.jit_compile:True;task_params.b.jit_compile:True",
    ]
    assert [trial["loss"] for trial in trials] == pytest.approx([trials[0]["loss"]] * 3, rel=1e-4)
    new_run("toy.TwoTasks")("--mode=inspect_params", trials[-1]["overrides"])


def test_what_xla_cannot_compile_is_reported(new_run, toy, monkeypatch):
    def InPython(self, theta, x, ids):
        return x * tf.reshape(tf.numpy_function(lambda i: i[:1] * 0 + 1, [x[0]], x.dtype), [])

    monkeypatch.setattr(toy.Trap, "FProp", InPython)
    outcome = new_run()(BENCHMARK, "--tune", "--max_steps=1")
    trial = outcome.result["trials"][-1]
    assert (trial["overrides"], trial["step_ms"]) == ("task.jit_compile:True", None)
    assert "PyFunc" in trial["error"]
    assert "jit_compile" not in outcome.result["best_overrides"]


def test_only_a_clear_gain_is_recommended():
    given, near = benchmark.Trial("", 100), benchmark.Trial("near", 99)
    others = [near, benchmark.Trial("fast", 80), benchmark.Trial("failed", error="no")]
    assert benchmark.Best(given, [near]) is given
    assert benchmark.Best(given, [benchmark.Trial("good", 90), *others]).overrides == "fast"


def test_data_that_ends(new_run, toy):
    run = new_run("toy.OwnDataset")
    assert run(BENCHMARK).result["steps"] == 4
    run(BENCHMARK, "input.epochs:0", status=2).Says("too little data")
    run(BENCHMARK, "--max_steps=0", status=2).Says("needs a step")


def _Rows(text, title):
    """A table's rows, as dicts."""
    header, rule, *lines = text.split(f"{title}\n")[1].split("\n\n")[0].splitlines()
    spans = [slice(*match.span()) for match in re.finditer("-+", rule)]
    return [{header[span].strip(): line[span].strip() for span in spans} for line in lines]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_profile(new_run, toy, compiled):
    run, rows, hidden = new_run(), 512, 1000
    sizes = f"input.batch_size:{rows}", f"input.count:{4 * rows}", f"task.hidden:{hidden}"
    outcome = run(PROFILE, *sizes, f"task.body.jit_compile:{compiled}")
    text = (run.path / "profile" / "profile.txt").read_text()
    layers = {row["layer"]: row for row in _Rows(text, "By layer")}
    assert list(layers.values()) == _Rows(outcome.out, "By layer")
    body, head = layers["body"], layers["head"]
    assert (body["weights"], head["weights"]) == ("5,000", "3,003")
    assert (body["input shapes"], head["input shapes"]) == ("[512,4]", "[512,1000]")
    assert head["MFLOP"] == f"{3 * 2 * rows * hidden * 3 / 1e6:.2f}"
    assert body["MFLOP"] == f"{2 * 2 * rows * 4 * hidden / 1e6:.2f}"
    assert float(body["forward ms"]) > 0
    assert float(body["backward ms"]) > 0
    assert float(body["MiB"]) >= rows * hidden * 4 / 2**20
    assert body["device"] == "CPU"

    ops = [row for row in _Rows(text, "By op and layer") if row["layer"] == "toy/body"]
    products = [row for row in ops if row["MFLOP"]]
    assert sorted(row["pass"] for row in products) == ["backward", "forward"]
    for row in products:
        assert ("XLA" if compiled else "MatMul") in row["op"]
        assert "[512,4]" in row["input shapes"] or compiled
        assert row["calls"] == "1"

    trace = Path(outcome.result["trace"])
    assert trace.match(f"{run.path}/profile/plugins/profile/*/*.xplane.pb")
    assert len(profile_trace.Read(trace)) == 3
    assert [path.name for path in run.path.iterdir()] == ["profile"]


def test_a_profile_leaves_a_run_alone_and_learns_sizes_from_the_data(finished, tmp_path):
    run = finished("toy.OwnDataset").CopyTo(tmp_path).As(None)
    before = run.Contents()
    layers = _Rows(run(PROFILE, "--max_steps=2").out, "By layer")
    # The first step after the warm-up has the short batch that ends an epoch.
    assert {row["layer"]: row["input shapes"] for row in layers}["head"] == "[2,5]"
    assert {k: v for k, v in run.Contents().items() if k in before} == before
    assert {k.relative_to(run.path).parts[0] for k in run.Contents().keys() - before} == {"profile"}


@pytest.mark.slow
def test_a_profile_of_a_pipeline_has_each_stages_device_and_no_waiting(new_run, toy):
    run = new_run("toy.Pipelined")
    sizes = "input.batch_size:100000", "input.count:100000"  # The trace leaves out brief ops.
    run(PROFILE, *sizes, "--cpu_devices=2", "--worker_split_size=2")
    text = (run.path / "profile" / "profile.txt").read_text()
    devices = {row["layer"]: set(row["device"].split(",")) for row in _Rows(text, "By layer")}
    assert (devices["first"] - {"CPU"}, devices["second"] - {"CPU"}) == ({"CPU:0"}, {"CPU:1"})
    assert "_Recv" not in text


@pytest.mark.slow
def test_a_profile_has_every_task(new_run, toy):
    layers = _Rows(new_run("toy.TwoTasks")(PROFILE, "--max_steps=8").out, "By layer")
    assert [row["layer"] for row in layers if row["class"] == "Task"] == ["a", "b"]


def test_a_folder_that_cannot_be_written(new_run, toy):
    run = new_run()
    run.path.write_text("")
    run(PROFILE, status=2).Says("--logdir")
