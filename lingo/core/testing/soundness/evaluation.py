"""The checks on what evaluation must not depend on: chance, the batch, stepping and padding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.base.calls import Call
from lingo.core.devices import cluster_factory
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap
from lingo.core.testing.contract.example import Array
from lingo.core.testing.contract.verdicts import AssertSame, NotApplicable, Violation
from lingo.core.testing.soundness.model_under_test import CountRows, Fault, ModelUnderTest, Rows
from lingo.core.testing.soundness.recording import Align, Recording, SomeRows

_JUNK = 100.0
_NUM_CUTS = 3
"""How many lengths a row is cut to. A strided layer may go wrong at only some of them."""
_MASKS = ("padding", "weight", "mask", "segment")


def Determinism(subject: ModelUnderTest) -> None:
    """Evaluating a batch again gives the same result."""
    for task, batch in subject.Cases():
        first, again, when = Recording(task, batch), Recording(task, batch), "evaluated again"
        if fault := next(again.Faults(first, when), None):
            raise fault
        first.AssertSameLoss(again.loss, when, iter(()))
        # A task may draw for itself, as a GAN does its noise, but dropout must be off.
        if task.path not in first.random_layer_paths:
            later = Recording(task, batch, step=1).Faults(first, "evaluated at another step")
            if (fault := next(later, None)) and fault.path in first.random_layer_paths:
                raise fault


def Batch(subject: ModelUnderTest) -> None:
    """An example is evaluated alike alone and in a batch."""
    if subject.batch_size_fault:
        raise subject.batch_size_fault
    reasons = []
    for task, batch in subject.Cases():
        whole, count = Recording(task, batch), CountRows(batch)
        if count < 2 or task.path in whole.random_layer_paths:
            reasons.append("the task draws random numbers" if count > 1 else "a batch has one row")
            continue
        alone = [Recording(task, Rows(batch, slice(i, i + 1))) for i in range(count)]
        when = "with each row alone"
        faults = [
            next(one.Faults(whole, when, SomeRows(range(i, i + 1), count)), None)
            for i, one in enumerate(alone)
        ]
        suspects = [fault for fault in faults if fault]
        # An RNN skips the frames that pad every row, so only its longest row's are the same alone.
        if len(suspects) == count:
            raise suspects[0]
        if (total := sum(one.weight for one in alone)) and not whole.has_experts:
            loss = sum(one.loss * one.weight for one in alone) / total
            whole.AssertSameLoss(loss, when, iter(suspects))
    if len(reasons) == len(subject.batches):
        raise NotApplicable(reasons[0])


def Steps(subject: ModelUnderTest) -> None:
    """Decoding step by step gives what the full pass does."""
    seen: set[str] = set()
    for task, batch in subject.Cases():
        whole = Call(task, "FProp", (batch,), {}, task.theta)
        for call in [*Recording(task, batch).calls, whole]:
            by_step: Any = getattr(call.layer, "FPropByStep", None)
            is_pass = call.method in ("FProp", "ComputePredictions")
            if not by_step or not is_pass or call.layer.path in seen:
                continue
            with cluster_factory.SetEval(True):
                pair = by_step(call.theta, *call.args, **call.kwargs)
            if pair is not None:
                seen.add(call.layer.path)
                try:
                    AssertSame({"its output": pair[0]}, {"its output": pair[1]}, "step by step")
                except Violation as violation:
                    raise Fault(call.layer.path, str(violation)) from None
    if not seen:
        raise NotApplicable("no layer implements FPropByStep")


class _Frames(NamedTuple):
    """The fields of a batch that share a time axis."""

    keys: list[str]
    is_padded: Array
    """`[batch, time]`."""


def Padding(subject: ModelUnderTest) -> str | None:
    """What padded frames hold, and how many there are, changes nothing."""
    tried, uncut = False, []
    for key, batches in subject.batches.items():
        task = subject.model.GetTask(key)
        for batch, name, frames in _Cases(subject, batches):
            tried = True
            _TryJunk(task, batch, name, frames)
            if subject.batch_size_fault or not _TryCutting(task, batch, name, frames):
                uncut.append(name)
    if not tried:
        raise NotApplicable("no batch has frames that a field `paddings` or `lengths` leaves out")
    if uncut:
        return f"Fewer were not tried for {', '.join(uncut)}: the model takes one shape only."
    return None


def _TryJunk(task: BaseTask, batch: NestedMap, name: str, frames: _Frames) -> None:
    """Raises a Fault if junk in the padded frames changes the loss."""
    with_junk = _Changed(batch, frames.keys, _JunkFiller(frames.is_padded))
    for do_eval in (True, False):  # Batch norm reads the batch only in training.
        plain, junk = (Recording(task, x, do_eval=do_eval) for x in (batch, with_junk))
        when = f"{'' if do_eval else 'in training, '}with junk in the frames that {name} leaves out"
        plain.AssertSameLoss(junk.loss, when, junk.Faults(plain, when, _Unpadded(frames.is_padded)))


def _TryCutting(task: BaseTask, batch: NestedMap, name: str, frames: _Frames) -> bool:
    """Raises a Fault if cutting the padding off the shortest row changes its loss.

    Returns False if the model does not run on the shorter row.
    """
    row = int(frames.is_padded.sum(1).argmax())
    length = int(np.flatnonzero(~frames.is_padded[row]).max(initial=0)) + 1
    plain = Recording(task, one := Rows(batch, slice(row, row + 1)))
    when = f"with the padding of {name} cut off"
    for kept in range(length, min(length + _NUM_CUTS, frames.is_padded.shape[1])):
        try:
            cut = Recording(task, _Changed(one, frames.keys, _Cutter(kept)))
        except (ValueError, tf.errors.InvalidArgumentError):
            return False
        plain.AssertSameLoss(cut.loss, when, cut.Faults(plain, when, _PerExampleVectors))
    return True


def _Cases(
    subject: ModelUnderTest, batches: list[NestedMap]
) -> Iterator[tuple[NestedMap, str, _Frames]]:
    """Yields `(batch, key, frames)` for each field of paddings or lengths that pads some row."""
    for path, _ in batches[0].FlattenItems():
        for batch in filter(CountRows, batches):
            if (frames := _FramesOf(batch, path)) and frames.is_padded.any():
                start = min(int(frames.is_padded.sum(1).argmax()), max(CountRows(batch) - 2, 0))
                rows = slice(None) if subject.batch_size_fault else slice(start, start + 2)
                yield Rows(batch, rows), path, frames._replace(is_padded=frames.is_padded[rows])
                break


def _FramesOf(batch: NestedMap, path: str) -> _Frames | None:
    """Finds the fields that the field `path` pads, or returns None if it describes no padding.

    Those are the fields of the same map whose names have the same prefix.
    """
    name, marks = path.rpartition(".")[2], np.asarray(batch.Get(path))

    def SiblingFields(suffix: str) -> dict[str, Array]:
        stem = path[: len(path) - len(name) + name.index(suffix)]
        return {
            key: x.numpy()
            for key, x in batch.FlattenItems()
            if isinstance(x, tf.Tensor) and x.ndim > 1 and x.dtype != tf.string
            if key.startswith(stem) and key.count(".") == path.count(".")
        }

    if "padding" in name and marks.ndim == 2:
        keys = [key for key, x in SiblingFields("padding").items() if x.shape[:2] == marks.shape]
        marks_real = "mask" in name and marks[:, 0].all()  # A `padding_mask` comes both ways.
        return _Frames(keys, (marks > 0) != marks_real)
    if name.endswith("lengths") and marks.ndim == 1 and marks.dtype.kind == "i":
        # Lengths do not give the padded width. It comes from a field that is zero beyond them.
        fields = SiblingFields("_lengths" if "_lengths" in name else "lengths")
        for x in fields.values():
            is_padded = np.arange(x.shape[1]) >= marks[:, None]
            if marks.max() <= x.shape[1] and not x[is_padded].any():
                keys = [key for key, y in fields.items() if y.shape[:2] == is_padded.shape]
                return _Frames(keys, is_padded)
    return None


def _Changed(batch: NestedMap, keys: list[str], change: Callable[[str, Array], Array]) -> NestedMap:
    """Returns a copy of `batch` with `change(name, array)` in place of each field of `keys`."""
    batch = batch.DeepCopy()
    for key in keys:
        x = batch.Get(key)
        batch.Set(key, tf.constant(change(key.rpartition(".")[2], x.numpy()), x.dtype))
    return batch


def _Cutter(length: int) -> Callable[[str, Array], Array]:
    """Returns a function that cuts a field to its first `length` frames."""
    return lambda _, x: x[:, :length]


def _JunkFiller(is_padded: Array) -> Callable[[str, Array], Array]:
    """Returns a function that fills a field's padded frames with junk, unless it is a mask."""

    def Change(name: str, x: Array) -> Array:
        if any(word in name for word in _MASKS) or is_padded.all():
            return x
        x = x.copy()
        # An id must stay in range, so it is taken from the real frames.
        x[is_padded] = _JUNK if x.dtype.kind == "f" else x[~is_padded].max()
        return x

    return Change


def _Unpadded(is_padded: Array) -> Align:
    """Returns an `Align` that compares only the frames that are not padded."""

    def Pick(a: Array, b: Array) -> tuple[Array, Array] | None:
        for mask in (is_padded, is_padded.T):
            if a.shape[:2] == b.shape[:2] == mask.shape:
                return a[~mask], b[~mask]
        return _PerExampleVectors(a, b)

    return Pick


def _PerExampleVectors(a: Array, b: Array) -> tuple[Array, Array] | None:
    """An `Align` that compares only `[batch, dim]` floats, which have no time axis left."""
    return (a, b) if a.shape == b.shape and a.ndim == 2 and a.dtype.kind == "f" else None
