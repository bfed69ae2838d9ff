"""Runs one job of a benchmark in a process of its own, and measures it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from typing import Any


def Measure(*command: object) -> dict[str, Any]:
    """The figures that a command prints last, with its wall and CPU time and its peak memory."""
    start = time.perf_counter()
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=environment) as job:
        assert job.stdout is not None
        lines = job.stdout.readlines()
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(f"A job of {command[0]} has failed. Its messages are above.")
    figures: dict[str, Any] = json.loads(lines[-1])
    figures["seconds"] = time.perf_counter() - start
    figures |= {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_mb": usage.ru_maxrss // 1024}
    print(figures, file=sys.stderr, flush=True)
    return figures
