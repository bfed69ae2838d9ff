"""Runs on a local disk that is made to answer as network file systems do."""

import errno
import fcntl
import os
import re
import stat
import tempfile
import time
from pathlib import Path

import pytest

from lingo.core import locks
from lingo.core.runtime.run_folder import RunFolder

ELSEWHERE = "another-machine 7 0123456789abcdef\n"


def Raise(number):
    raise OSError(number, os.strerror(number))


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, None], ids=["Lustre", "NFS", "local locks"])
def _no_shared_flock(request, monkeypatch):
    """`flock` fails, or is granted whatever other machines hold. Leases are short."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: request.param and Raise(request.param))
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 0.5)


@pytest.mark.usefixtures("_no_shared_flock")
def test_a_live_trainer_on_another_machine_keeps_its_run(new_run, monkeypatch):
    run = new_run()
    folder = RunFolder(run.path)
    monkeypatch.setattr(locks, "_EXPIRY_SECONDS", 30)
    with folder.Locked():
        monkeypatch.setattr(locks.socket, "gethostname", lambda: "another-machine")
        assert folder.has_live_trainer
        run(status=2).Says("Another trainer is running")
        locks.CheckHeld()
    assert not folder.has_live_trainer


@pytest.mark.slow
@pytest.mark.usefixtures("_no_shared_flock")
def test_a_run_that_was_killed_on_another_machine_resumes(finished, tmp_path):
    run = finished().CopyTo(tmp_path)
    (run.path / "control/lease").write_text(ELSEWHERE)
    start = time.monotonic()
    assert not RunFolder(run.path).has_live_trainer
    assert time.monotonic() - start >= 0.5
    assert run("--max_steps=7").Says("Waiting up to 0.5 s").result["start_step"] == 6
    assert not (run.path / "control/lease").exists()


@pytest.mark.parametrize("event", ["IterationStarted", "IterationFinished"])
def test_a_trainer_whose_run_was_taken_over_writes_nothing_more(new_run, toy, event):
    run, before = new_run(), {}

    def TakeOver(session):
        (run.path / "control/lease").write_text(ELSEWHERE)
        before.update(run.Contents())

    toy.Spy.ACTIONS[event, 4] = TakeOver
    run("train.async_checkpointing:no", status=1).Says("has lost its lock")
    changed = {path.name for path, data in run.Contents().items() if before.get(path) != data}
    assert changed == {"log.txt"}
    assert (run.path / "control/lease").read_text() == ELSEWHERE


@pytest.mark.parametrize(("number", "status"), [(errno.EINVAL, 0), (errno.EIO, 1)])
def test_a_folder_need_not_have_fsync_but_must_not_fail_it(new_run, monkeypatch, number, status):
    monkeypatch.setattr(
        os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and Raise(number)
    )
    new_run()("--max_steps=1", status=status)


def test_a_read_only_run_is_scored(finished, tmp_path, monkeypatch):
    whole = finished("toy.Decoding")
    run, access = whole.CopyTo(tmp_path).As(None), os.access

    def Stamps():
        return {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}

    before = Stamps()
    # Permissions would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: path != run.path and access(path, mode))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outcome = run("--job=decoder_test")
    assert outcome.result["decoder_test"] == whole.outcome.result["decoder_test"]
    assert Stamps() == before
    results = Path(re.search(r"read-only, so results go to (.*)\.", outcome.err)[1])
    name = "decoder_test/predictions.jsonl"
    assert (results / name).read_text() == (whole.path / name).read_text()
