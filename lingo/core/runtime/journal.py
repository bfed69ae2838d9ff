"""The figures of one job, such as `train` or `eval_test`: `metrics.jsonl` and TensorBoard."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.json_text import ToJson
from lingo.core.runtime import files
from lingo.core.runtime.files import Manifests

_Event, _Summary = tf.compat.v1.Event, tf.compat.v1.Summary
_EVENTS = "events.out.tfevents"


class Journal:
    """Writes a job's metrics and summaries. Each step appears once, even after a crash."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._path = folder / "metrics.jsonl"
        self._lines = self._path.open("a+b", buffering=0)
        self._manifests = Manifests()
        self._has_events = any(folder.glob(f"{_EVENTS}.*"))
        self._events: tf.io.TFRecordWriter | None = None

    def Rewind(self, step: int) -> dict[str, Any] | None:
        """Forgets all that came after `step`, and returns the last line that is left.

        It reads from the end, so the length of the run does not matter.
        """
        end, last = self._lines.seek(0, os.SEEK_END), None
        if end:
            with mmap.mmap(self._lines.fileno(), 0, access=mmap.ACCESS_READ) as text:
                while end and last is None:
                    start = text.rfind(b"\n", 0, end - 1) + 1
                    last = _ParseLine(text[start:end], step)
                    end = start if last is None else end
        with files.Writing(self._path):
            self._lines.truncate(end)
        if self._has_events:
            self._DropPoints(step + 1)
        return last

    def Line(self, step: int, figures: Mapping[str, Any]) -> None:
        """Adds a line to `metrics.jsonl`."""
        line = ToJson({"step": step, **figures}).encode() + b"\n"
        with files.Writing(self._path):
            while line:  # A write may be partial; on a full disk the next one raises.
                line = line[self._lines.write(line) :]

    def Replace(self, step: int, figures: Mapping[str, Any]) -> None:
        """Adds a line, replacing any for that step. It rewrites the whole file."""
        lines = map(_ParseLine, self._path.read_bytes().splitlines(keepends=True))
        by_step = {line["step"]: line for line in lines if line}
        if step == max(by_step, default=None):
            self._DropPoints(step)
        by_step[step] = {"step": step, **figures}
        self._lines.close()
        files.WriteText(self._path, "".join(f"{ToJson(by_step[s])}\n" for s in sorted(by_step)))
        self._lines = self._path.open("a+b", buffering=0)

    def Scalars(self, step: int, figures: Mapping[str, float]) -> None:
        """Adds points to TensorBoard."""
        values = [_Summary.Value(tag=name, simple_value=value) for name, value in figures.items()]
        self._WriteEvent(step=step, summary=_Summary(value=values))

    def Summaries(self, step: int, tensors: Mapping[str, Any]) -> None:
        """Adds to TensorBoard a point for each scalar, and a histogram for each other array."""
        summary = _Summary()
        for tag, tensor in tensors.items():
            array = np.asarray(tensor).astype(np.float64)
            if array.ndim:  # The op refuses NaN and infinities, which no bucket holds.
                made = tf.raw_ops.HistogramSummary(tag=tag, values=array[np.isfinite(array)])
                summary.MergeFromString(made.numpy())
            else:
                summary.value.add(tag=tag, simple_value=array.item())
        if summary.value:
            self._WriteEvent(step=step, summary=summary)

    def Image(self, step: int, name: str, pixels: np.ndarray) -> None:
        """Adds uint8 `[height, width, channels]` to TensorBoard, and as `<name>-<step>.png`."""
        png = tf.io.encode_png(pixels).numpy()
        path = self.folder / f"{name.replace('/', '-')}-{step:08d}.png"
        with files.Writing(path):
            path.write_bytes(png)
            self._manifests.Add(path)
        height, width, channels = pixels.shape
        image = _Summary.Image(
            height=height, width=width, colorspace=channels, encoded_image_string=png
        )
        self._WriteEvent(step=step, summary=_Summary(value=[_Summary.Value(tag=name, image=image)]))

    def Text(self, step: int, name: str, markdown: str) -> None:
        """Adds text to TensorBoard."""
        metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "text"})
        tensor = tf.make_tensor_proto(markdown.encode("utf-8", "backslashreplace"))
        value = _Summary.Value(tag=name, tensor=tensor, metadata=metadata)
        self._WriteEvent(step=step, summary=_Summary(value=[value]))

    def Close(self) -> None:
        self._lines.close()
        if self._events is not None:
            with contextlib.suppress(tf.errors.OpError):  # A write that failed has raised already.
                self._events.close()

    def _DropPoints(self, first_step: int) -> None:
        """Tells TensorBoard that the points so far, from this step on, no longer count."""
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._WriteEvent(step=first_step, session_log=start)

    def _WriteEvent(self, **fields: Any) -> None:
        with files.Writing(self.folder, tf.errors.OpError):
            if self._events is None:
                name = f"{_EVENTS}.{int(time.time())}.{time.time_ns()}"
                self._events = tf.io.TFRecordWriter(str(self.folder / name))
                version = _Event(wall_time=time.time(), file_version="brain.Event:2")
                self._events.write(version.SerializeToString())
            if not self._has_events:
                self._has_events = True
                self._DropPoints(0)  # TensorBoard heeds every such event of a run but the first.
            self._events.write(_Event(wall_time=time.time(), **fields).SerializeToString())
            self._events.flush()


def _ParseLine(line: bytes, last_step: float = math.inf) -> dict[str, Any] | None:
    """Returns a line's figures, or None if it is incomplete or later than `last_step`."""
    try:
        figures: dict[str, Any] = json.loads(line)
        return figures if line.endswith(b"\n") and figures["step"] <= last_step else None
    except (ValueError, KeyError, TypeError):
        return None
