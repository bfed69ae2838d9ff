"""Runs the trainer in a process of its own, so that a crash or a leak ends with its trial."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from typing import Any

from lingo.commands import console
from lingo.runs import jobs
from lingo.runs.config import RunConfig


def Train(config: RunConfig) -> tuple[int, dict[str, Any]]:
    """Trains in a child process, and returns its exit status and result.

    If this process is stopped or killed, the child saves a checkpoint and exits.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_Child, args=(config, theirs))
    child.start()
    theirs.close()
    try:
        outcome: tuple[int, dict[str, Any]] = ours.recv()
        child.join()
        return outcome
    except EOFError:  # It was killed, perhaps for its memory.
        return 1, {}
    finally:
        ours.close()
        child.join()


def TrainInProcess(config: RunConfig) -> tuple[int, dict[str, Any]]:
    result: dict[str, Any] = {}
    return console.Guard(lambda: result.update(jobs.Run(config) or {})), result


def _Child(config: RunConfig, parent: Any) -> None:
    """Trains a trial in a child process and sends the outcome back. It stops if the parent does."""
    os.setpgrp()  # Ctrl-C then reaches only the parent, and the trial is told once.

    def StopWithParent() -> None:
        with contextlib.suppress(EOFError, OSError):
            parent.recv()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=StopWithParent, daemon=True).start()
    outcome = TrainInProcess(config)
    with contextlib.suppress(OSError):
        parent.send(outcome)
