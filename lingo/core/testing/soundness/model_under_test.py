"""The model under check, and the batches that it is tried on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import calls
from lingo.core.base.layer import BaseLayer
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import tf_errors, warm_start
from lingo.core.testing.contract.layer_under_test import Rng

BATCHES = 3
ROWS = 4
"""How many of a batch's rows most checks use."""

_NUDGE = 0.02


class Fault(Exception):
    """A failed check: `path` is the first layer at fault, and `seen` says what went wrong."""

    def __init__(self, path: str, seen: str) -> None:
        super().__init__(f"{path}: {seen}")
        self.path, self.seen = path, seen


class ModelUnderTest:
    """A model to check, with the functions that build it anew and list its held-out sets."""

    def __init__(
        self,
        params: Any,
        build: Callable[[Any], BaseModel],
        held_out: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        self.params, self.build, self.held_out = params, build, held_out
        self.model = self.Fresh()
        """The model, with noise in its all-zero weights, since zeros would hide mistakes."""
        for weight in self.model.Weights():
            variable = weight.variable
            if variable.trainable and not np.any(variable):
                noise = Rng(weight.name).normal(0, _NUDGE, variable.shape)
                variable.assign(tf.cast(noise, variable.dtype))

    def Fresh(self, build: Callable[[Any], BaseModel] | None = None) -> BaseModel:
        """Builds a new model as a run would start it, with any pretrained weights."""
        model = (build or self.build)(self.params)
        pretrained = warm_start.Pretrained(model)
        for name, variable in model.NetworkVariables().items():
            if name in pretrained:
                variable.assign(pretrained[name])
        return model

    @functools.cached_property
    def batches(self) -> dict[str, list[NestedMap]]:
        """Each task's first training batches."""
        tasks = {key: self.model.GetTask(key) for key in self.model.task_names}
        return {key: Read(task, task.input_generator, BATCHES) for key, task in tasks.items()}

    @functools.cached_property
    def batch_size_fault(self) -> Fault | None:
        """A Fault if the model runs on a full batch but not on fewer rows, and otherwise None."""
        for key, (batch, *_) in self.batches.items():
            task, count = self.model.GetTask(key), CountRows(batch)
            try:
                task.Forward(Rows(batch, slice(max(min(ROWS, count - 1), 1))))
            except (ValueError, tf.errors.InvalidArgumentError) as error:
                task.Forward(batch)
                return Fault(
                    calls.FailedLayerPath(error) or task.path,
                    f"it takes only batches of {count} rows, which replicas and a set's last batch "
                    "do not have. Take the size from tf.shape, not from batch_size.",
                )
        return None

    def Few(self, batch: NestedMap) -> NestedMap:
        """Returns a few rows of `batch`, or all of it if the model takes only full batches."""
        return batch if self.batch_size_fault else Rows(batch, slice(ROWS))

    def Cases(self, model: BaseModel | None = None) -> Iterator[tuple[BaseTask, NestedMap]]:
        """Yields each task, with a few rows of its first batch."""
        for key, batches in self.batches.items():
            yield (model or self.model).GetTask(key), self.Few(batches[0])


def Read(
    task: BaseTask, generator: BaseInputGenerator, count: int, once: bool = False
) -> list[NestedMap]:
    """Reads up to `count` batches. Raises a Fault if reading fails or a value is not finite."""
    batches: list[NestedMap] = []
    try:
        task.CheckData(generator)
        generator.Seek(0, once)
        with generator.ExplainingErrors(), contextlib.suppress(tf.errors.OutOfRangeError):
            while len(batches) < count:
                batches.append(generator.GetPreprocessedInputBatch())
    except Exception as error:
        raise Fault(generator.path, tf_errors.Reason(error)) from error
    finally:
        generator.Close()
    if not batches:
        raise Fault(generator.path, "it gives no batch.")
    for index, batch in enumerate(batches):
        for name, x in batch.FlattenItems():
            if isinstance(x, tf.Tensor) and x.dtype.is_floating and not np.isfinite(x).all():
                raise Fault(generator.path, f"{name} of batch {index} is not finite.")
    return batches


def CountRows(batch: NestedMap) -> int:
    """The size that every field has along axis 0, or 0 if they have none in common."""
    sizes = {x.shape[0] for x in batch.Flatten() if len(getattr(x, "shape", ()))}
    return int(sizes.pop()) if len(sizes) == 1 else 0


def Rows(batch: NestedMap, rows: slice) -> NestedMap:
    if not CountRows(batch):
        return batch
    return batch.Transform(lambda x: x[rows] if len(getattr(x, "shape", ())) else x)


@contextlib.contextmanager
def ForceTrue(layers: Iterable[BaseLayer], name: str) -> Iterator[None]:
    """Temporarily sets the boolean param `name` to True in layers that are already built."""
    before = [(layer._params._values, layer._params._values[name]) for layer in layers]
    for values, _ in before:
        values[name] = True
    try:
        yield
    finally:
        for values, value in before:
            values[name] = value
