"""Faults as they really come: other processes, signals and a disk that takes no more."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and prlimit")
MODEL = "toy.Everything"


def NetworkSockets(pid):
    process = Path(f"/proc/{pid}")
    held = {str(link.readlink()) for link in (process / "fd").iterdir()}
    tables = [process / "net" / name for name in ("tcp", "tcp6", "udp", "udp6")]
    rows = [row for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    return [row for row in rows if f"socket:[{row.split()[9]}]" in held]


@pytest.mark.parametrize(
    ("number", "status", "model"),
    [
        (signal.SIGINT, 130, "toy.Plain"),
        pytest.param(signal.SIGTERM, 143, MODEL, marks=pytest.mark.slow),
    ],
)
def test_a_signal_finishes_the_step_and_saves(finished, new_run, number, status, model):
    run = new_run(model)
    process = run.Start(pause="IterationStarted 4")
    process.popen.send_signal(number)
    outcome = process.WaitFor("Stopping after this step").Finish(status)
    outcome.Says(f"Stopped by {number.name}. Step 5 is saved")
    assert outcome.result["step"] == run.Steps()[-1] == 5
    run()
    run.AssertSameAs(finished(model))


def test_a_signal_during_the_last_save_is_not_lost(new_run, toy):
    run = new_run()
    toy.Spy.ACTIONS["SessionFinished", 6] = lambda _: signal.raise_signal(signal.SIGTERM)
    assert "eval_test" not in run(status=143).result
    assert run.Steps()[-1] == 6


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once(new_run):
    run = new_run()
    process = run.Start("train.async_checkpointing:no", pause="IterationStarted 3")
    while process.popen.poll() is None:  # It stays paused, so its step never ends.
        process.popen.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.popen.wait(0.2)
    process.Finish(130).Says("Left at once")
    assert run.Steps() == [0, 2]


@pytest.mark.slow
def test_a_live_trainer_is_quiet_opens_no_port_and_has_the_folder_to_itself(new_run):
    run = new_run()
    process = run.Start(pause="IterationStarted 0")
    assert len(process.lines) - 1 <= 15
    assert all(
        line.startswith(("toy.Plain:", "Devices:", "Train:", "Test:"))
        for line in process.lines[:-1]
    )
    assert not NetworkSockets(process.popen.pid)
    run(status=2).Says("Another trainer is running", run.path)
    process.popen.kill()
    process.Finish(-signal.SIGKILL)
    assert run().result["step"] == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pause", "start_step"),
    [("IterationStarted 8", 6), ("rename ckpt-00000006.index", 3)],
    ids=["between saves", "during a save"],
)
def test_a_kill_loses_nothing(finished, new_run, pause, start_step):
    run = new_run(MODEL)
    process = run.Start(f"train.async_checkpointing:{'rename' in pause}", pause=pause)
    process.popen.kill()
    process.Finish(-signal.SIGKILL)
    assert run().result["start_step"] == start_step
    run.AssertSameAs(finished(MODEL))
    assert not (run.path / "train/.partial").exists()


@pytest.mark.slow
def test_a_full_disk_leaves_earlier_checkpoints_whole(new_run):
    import resource

    run, whole, wide = new_run(), new_run(), "task.hidden:2000"
    process = run.Start(wide, "train.async_checkpointing:no", pause="IterationStarted 3")
    resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    outcome = process.Finish(1).Says(f"Cannot write {run.Prefix(4)}", "File too large")
    assert "Traceback" not in outcome.err
    assert run.Steps() == [0, 2] and not (run.path / "train/.partial").exists()
    assert run(wide).result["start_step"] == 2
    whole(wide)
    run.AssertSameAs(whole)


@pytest.mark.slow
def test_an_evaler_and_a_decoder_follow_a_trainer_and_end_with_it(finished, new_run):
    run, whole = new_run("toy.Decoding"), finished("toy.Decoding")
    trainer = run.Start("--job=trainer", "train.async_checkpointing:no", pause="IterationStarted 3")
    jobs = {"eval_test": "evaler_test", "decoder_test": "decoder_test"}
    followers = {name: run.As(None).Start(f"--job={job}") for name, job in jobs.items()}
    for name, follower in followers.items():
        assert follower.WaitFor(f"{name} at step 2").popen.poll() is None
    assert not trainer.Finish().result.keys() & jobs.keys()
    for name, follower in followers.items():
        result = follower.Finish().result
        assert (result["step"], result[name]) == (6, whole.outcome.result[name])
        assert run.Column("step", name) in ([2, 6], [2, 4, 6])


@pytest.mark.parametrize(
    ("flag", "status", "phrase"),
    [("--help", 0, "--logdir"), ("--mode=list", 0, "test.MnistV2"), ("--model=LeNet", 2, "LeNet5")],
)
def test_quick_answers_import_no_tensorflow(tmp_path, flag, status, phrase):
    command = [sys.executable, "-X", "importtime", "-m", "lingo.trainer", flag]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.returncode == status and phrase in done.stdout + done.stderr
    assert "lingo.commands" in done.stderr and "tensorflow" not in done.stderr
    assert not list(tmp_path.iterdir())


UNCLOSED = """
import sys
from pathlib import Path

import tensorflow as tf
import toy
from lingo import model_registry

LOG = Path(__file__).with_name("log.txt").open("w")
print("keras" in sys.modules, tf.keras.optimizers.Adam().name, file=LOG)


@model_registry.RegisterSingleTaskModel
class Model(toy.Plain):
    def Task(self):
        return super().Task()
"""


@pytest.mark.slow
def test_a_quick_start_and_exit_keep_keras_and_what_is_in_unclosed_files(new_run, toy, tmp_path):
    (tmp_path / "unclosed.py").write_text(UNCLOSED)
    imports = [f"--model_imports={file}" for file in (toy.__file__, tmp_path / "unclosed.py")]
    new_run("unclosed.Model").Start(*imports, "--max_steps=1", "--job=trainer").Finish()
    assert (tmp_path / "log.txt").read_text() == "False adam\n"
