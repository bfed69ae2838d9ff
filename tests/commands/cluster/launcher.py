"""Starts the `lingo` commands that it reads, a line of JSON each, in its own network namespace.

It imports TensorFlow once and forks, which saves each command most of its time.
"""

import contextlib
import fcntl
import json
import os
import socket
import struct
import sys
from pathlib import Path

import lingo.runs.training  # noqa: F401
from lingo import trainer

SIOCSIFFLAGS, UP = 0x8914, 0x1


def Write(path, number):
    path.with_suffix(".new").write_text(str(number))
    path.with_suffix(".new").rename(path)


def Start(folder, flags, env):
    """Leaves `pid`, `out`, `err` and at last `status` in the folder, whose `in` is a pipe."""
    if os.fork():
        return
    if pid := os.fork():
        Write(folder / "pid", pid)
        Write(folder / "status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for number, name in enumerate(["in", "out", "err"]):
        os.dup2(os.open(folder / name, os.O_RDWR | os.O_APPEND), number)
    os.environ.update(env)
    sys.exit(trainer.main(flags))


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
    with os.fdopen(os.dup(0)) as requests:
        for line in requests:
            place, flags, env = json.loads(line)
            Start(Path(place), flags, env)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
