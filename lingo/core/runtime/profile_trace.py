"""Records steps with TensorFlow's profiler, and reads from the trace how long each op took."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from lingo.core.runtime import files, tf_errors
from lingo.errors import RunError

_STEP = "train_step"
_OP = re.compile(r"([\w./>-]+):(\w+)")
_ASYNC = "ExecutorState::ProcessAsync::"
_CONTAINERS = re.compile(r"(Stateless)?(While|If|Case)")  # The ops within have their own events.
_RECEIVERS = ("_Recv", "_HostRecv")  # They last from the step's start until their tensor comes.


class OpRun(NamedTuple):
    """One run of one op."""

    name: str
    type: str
    device: str
    start: float
    seconds: float


class Recorder(contextlib.ExitStack):
    """Traces from the first `Step` to the end of the last, into the layout of TensorBoard."""

    def __init__(self, folder: Path, count: int) -> None:
        super().__init__()
        self._folder = folder
        self._count = count
        self._taken = 0

    @contextlib.contextmanager
    def Step(self) -> Iterator[None]:
        if not self._taken:
            self._Start()
        self._taken += 1
        with tf.profiler.experimental.Trace(_STEP, step_num=self._taken, _r=1):
            yield
        if self._taken == self._count:
            self.close()

    @property
    def path(self) -> Path:
        """The trace, once it is written."""
        traces = self._folder.glob("plugins/profile/*/*.xplane.pb")
        return max(traces, key=lambda path: path.stat().st_mtime_ns)

    def _Start(self) -> None:
        # Level 3 asks for the cheap ops too. TensorFlow 2.22 does not heed it.
        options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
        try:
            tf.profiler.experimental.start(str(self._folder), options)
        except tf.errors.OpError as error:
            raise RunError(f"The profiler did not start: {tf_errors.Reason(error)}") from None
        self.callback(self._Stop)

    def _Stop(self) -> None:
        with files.Writing(self._folder, tf.errors.OpError):
            tf.profiler.experimental.stop()


class _Event(NamedTuple):
    name: str
    start: float
    seconds: float
    stats: dict[str, Any]


def Read(path: Path) -> list[list[OpRun]]:
    """For each recorded step, the ops that began within it."""
    space = xplane_pb2.XSpace.FromString(path.read_bytes())
    steps: list[_Event] = []
    on_host: list[OpRun] = []
    on_devices: list[OpRun] = []
    for plane in space.planes:
        events = list(_Events(plane))
        if plane.name.startswith("/device:"):
            on_devices += _DeviceOps(events, plane.name.removeprefix("/device:"))
        else:
            steps += [event for event in events if event.name == _STEP]
            on_host += _HostOps(events)
    launched = {run.name for run in on_devices}  # For these, the host's time is only the launch's.
    runs = on_devices + [run for run in on_host if run.name not in launched]
    steps.sort(key=lambda step: step.start)
    return [[run for run in runs if 0 <= run.start - step.start <= step.seconds] for step in steps]


def _Events(plane: Any) -> Iterator[_Event]:
    """Yields the events of one plane of the profiler's trace, with times in seconds."""
    names = {key: metadata.name for key, metadata in plane.stat_metadata.items()}

    def Value(stat: Any) -> Any:
        field = stat.WhichOneof("value")
        return names[stat.ref_value] if field == "ref_value" else field and getattr(stat, field)

    for line in plane.lines:
        for event in line.events:
            metadata = plane.event_metadata[event.metadata_id]
            stats = {names[s.metadata_id]: Value(s) for s in (*metadata.stats, *event.stats)}
            start = line.timestamp_ns / 1e9 + event.offset_ps / 1e12
            yield _Event(metadata.name, start, event.duration_ps / 1e12, stats)


def _HostOps(events: list[_Event]) -> Iterator[OpRun]:
    """Yields the CPU's runs of ops, apart from ops that only contain others or receive tensors."""
    # An op that may wait, such as a read or a call of XLA, has two events with a number in common.
    ends = {event.stats.get("_c"): event.start for event in events if event.name == f"{_ASYNC}Done"}
    for name, start, seconds, stats in events:
        if name == f"{_ASYNC}Start" and stats.get("_p") in ends:
            run = OpRun(
                stats["name"], stats["kernel_type"], "CPU", start, ends[stats["_p"]] - start
            )
        elif match := _OP.fullmatch(name):
            run = OpRun(match[1], match[2], "CPU", start, seconds)
        else:
            continue
        if not _CONTAINERS.fullmatch(run.type) and run.type not in _RECEIVERS:
            yield run


def _DeviceOps(events: list[_Event], device: str) -> Iterator[OpRun]:
    """Each kernel, under the name of the op that launched it."""
    for event in events:
        if match := _OP.fullmatch(str(event.stats.get("tf_op", ""))):
            yield OpRun(match[1], match[2], device, event.start, event.seconds)
