"""Reads the addresses of a cluster's jobs from `--cluster_spec` or `TF_CONFIG`. No TensorFlow."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from lingo.errors import Suggest, UserError

Jobs = dict[str, list[str]]
"""Maps each job's name to the addresses of its tasks, as `host:port`."""

_SERVING_JOBS = ("worker", "ps", "trainer", "input")
_OTHER_JOBS = re.compile(r"controller|trainer_client|evaluator|(evaler|decoder)(_\w+)?")
_ADDRESS = re.compile(r"(\w[\w-]{0,62}(?:\.\w[\w-]{0,62})*|\[[0-9A-Fa-f:.]+\]):(\d{1,5})", re.ASCII)


def Parse(text: str) -> Jobs:
    """Parses `--cluster_spec`. Jobs that need no address, such as evalers, are left out.

    >>> Parse("worker=a:1, b:1@ps=c:2@controller=a:3")
    {'worker': ['a:1', 'b:1'], 'ps': ['c:2']}
    """
    pairs = []
    for part in text.split("@"):
        job, is_pair, addresses = part.partition("=")
        if not is_pair:
            raise UserError(
                f"--cluster_spec has {part[:80]!r} where a job belongs. Write it as in "
                "worker=host:2222,other:2222@ps=third:2222."
            )
        pairs.append((job.strip(), addresses.split(",")))
    return _Checked(pairs, "--cluster_spec", _SERVING_JOBS)


def ParseTfConfig(text: str, *, synchronous: bool) -> tuple[Jobs, str | None, int]:
    """Parses `TF_CONFIG`, and returns the jobs with this process's job and task.

    Its `chief` is worker 0 in synchronous training, and otherwise the trainer.
    """
    try:
        config = json.loads(text)
        cluster, this_task = config.get("cluster", {}), config.get("task", {})
        job, task = this_task.get("type"), int(this_task.get("index", 0))
        if not all(isinstance(tasks, list) for tasks in cluster.values()) or task < 0:
            raise ValueError("each job needs a list of addresses, and the index is 0 or more")
        if not isinstance(job, str | None):
            raise ValueError("the task's type is the name of a job")
    except (ValueError, AttributeError, TypeError, OverflowError) as error:
        reason = error if isinstance(error, ValueError) else "a part is not of the right type"
        raise UserError(
            f"TF_CONFIG cannot be read: {reason}. Unset it, or write it as in\n"
            '  {"cluster": {"worker": ["a:2222", "b:2222"]}, '
            '"task": {"type": "worker", "index": 0}}'
        ) from None
    jobs = _Checked(cluster.items(), "TF_CONFIG", (*_SERVING_JOBS, "chief"))
    if job in jobs:
        CheckTask(jobs, job, task)
    if chief := jobs.pop("chief", []):
        home = "worker" if synchronous else "trainer"
        jobs[home] = chief + jobs.get(home, [])
        task += len(chief) if job == home else 0
        job = home if job == "chief" else job
    return jobs, job, task


def ParseAddresses(text: str, job: str, origin: str) -> list[str]:
    """One job's addresses, split by commas."""
    return _Checked([(job, text.split(","))], origin, (job,))[job]


def CheckTask(jobs: Jobs, job: str, task: int) -> None:
    if job not in jobs:
        raise UserError(f"This process is a {job}, but the cluster has only {', '.join(jobs)}.")
    if task >= (count := len(jobs[job])):
        raise UserError(
            f"Task {task} (--task) is out of range: the cluster's {job} job has "
            f"{f'tasks 0 to {count - 1}' if count > 1 else 'only task 0'}."
        )


def HostAndPort(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _Checked(pairs: Iterable[tuple[str, list[Any]]], origin: str, known: tuple[str, ...]) -> Jobs:
    """Validates `(job, addresses)` pairs, and returns those of the `known` jobs."""
    jobs: Jobs = {}
    seen: set[str] = set()
    for job, given in pairs:
        if job not in known and not _OTHER_JOBS.fullmatch(job):
            raise UserError(
                f"{origin} has the job {job[:80]!r}, which is not one of {', '.join(known)}."
                f"{Suggest(job, known)}"
            )
        if job in jobs:
            raise UserError(f"{origin} has the job {job} twice. Split its addresses by commas.")
        jobs[job] = [_Address(str(text), job, origin) for text in given]
        for address in jobs[job]:
            if address in seen:
                raise UserError(f"{origin} has {address} twice. Give each task a port of its own.")
            seen.add(address)
    return {job: tasks for job, tasks in jobs.items() if job in known and tasks}


def _Address(text: str, job: str, origin: str) -> str:
    match = _ADDRESS.fullmatch(text.strip().removeprefix("grpc://"))
    if not match or not 0 < int(match[2]) < 2**16:
        raise UserError(
            f"{origin} gives the job {job} the address {text[:80]!r}. Write host:port, with a port "
            "from 1 to 65535."
        )
    return f"{match[1]}:{int(match[2])}"
