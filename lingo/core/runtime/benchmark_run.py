"""A short run of the ordinary training loop, in a temporary folder, with a clock on each step."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from lingo.core.data.generators import BaseInputGenerator
from lingo.core.devices import local
from lingo.core.model.metrics import NUM_SAMPLES
from lingo.core.model.models import BaseModel
from lingo.core.params import REQUIRED
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import engines
from lingo.core.runtime.hooks import Hook, Session
from lingo.core.runtime.loop import Trainer
from lingo.errors import DataError

_T = TypeVar("_T")

WARM_UP_STEPS = 2
"""How many of each task's steps are not timed: they compile, and fill caches."""

INPUT_SCOPE = "read_input"
"""The name scope of the ops that read a batch."""

Builder = Callable[[Any], BaseModel]
"""Makes a model from its params."""


@dataclasses.dataclass(frozen=True)
class Step:
    """The measurements of one iteration of the training loop, including its hooks."""

    task_name: str
    position: int
    """The position of the task's input when the step began."""
    seconds: float
    input_seconds: float
    examples: float
    loss: float


class TimedRun:
    """Trains a fresh model for `count` timed steps, and leaves nothing behind."""

    def __init__(
        self,
        params: Any,
        build: Builder,
        count: int,
        around_step: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        """Runs the steps. `around_step` is entered around each timed step, outside its time."""
        self.steps: list[Step] = []
        self._count = count
        self._around_step = around_step
        self._iterations: dict[str, int] = {}
        self._waited = tf.Variable(0, dtype=tf.float64, trainable=False)
        self._open_step = contextlib.ExitStack()
        self.model = build(self._ParamsForTiming(params))
        for task in self.model.tasks:
            self._TimeReads(task.input_generator)
        with tempfile.TemporaryDirectory(prefix="lingo-") as folder, self._open_step:
            session = Trainer(self.model, Path(folder), show_progress=False).Run()
        if session.error:
            raise session.error
        if not self.steps:
            raise DataError(
                f"The training data has ended after {session.step} steps, before any was timed. "
                "Repeat the data, or make the batches smaller."
            )

    @property
    def fastest(self) -> Step:
        """The step that other work on the machine disturbed least."""
        return min(self.steps, key=lambda step: step.seconds)

    def Replay(self, step: Step, measure: Callable[[Callable[[], Any]], _T]) -> _T:
        """Returns `measure(train_step)`, where `train_step` reads the batches of `step` again."""
        task = self.model.GetTask(step.task_name)
        task.input_generator.Seek(step.position)
        try:
            with engines.Of(self.model).cluster.FirstSplitOnly():
                return measure(task.TrainStep)
        finally:
            task.input_generator.Close()

    def _ParamsForTiming(self, params: Any) -> Any:
        """Returns `params` for a run that saves nothing, and stops once its steps are timed."""
        params = params.Copy()
        train = params.train
        settings = {
            "max_steps": sys.maxsize,
            "early_stop": None,
            "save_interval_steps": sys.maxsize,
            "async_checkpointing": False,  # Or step 0 would be written during the timed steps.
            "hooks": [_IterationCallback.Params(callback=self._OnIteration), *train.hooks],
        }
        # Overrides of these are meant for a real run, so they must not be reported as unused.
        for name in [*settings, "save_interval_seconds"]:
            train._Use(name)
        if train.early_stop:
            train.early_stop._UseAll()
        train.Set(**settings)
        return params

    def _OnIteration(self, session: Session) -> None:
        """Stops timing the previous step, and starts timing the next unless it is a warm-up."""
        self._open_step.close()
        key = session.task_name
        self._iterations[key] = self._iterations.get(key, 0) + 1
        if len(self.steps) == self._count:
            session.RequestStop("the steps are timed")
        elif self._iterations[key] > WARM_UP_STEPS:
            self._open_step.enter_context(self._Timing(session))

    @contextlib.contextmanager
    def _Timing(self, session: Session) -> Iterator[None]:
        """Times the step within the context, and adds it to `steps` if it was completed."""
        key, number = session.task_name, session.step
        position = self.model.GetTask(key).input_generator.position
        self._waited.assign(0)
        with self._around_step():
            start = time.perf_counter()
            yield
            seconds = time.perf_counter() - start
        # The data may have ended, a hook may have stopped the run, or an error rewound it.
        if session.step == number + 1 and not session.stop_reason:
            examples, loss = session.metrics[NUM_SAMPLES], session.metrics["loss"]
            self.steps.append(Step(key, position, seconds, float(self._waited), examples, loss))

    def _TimeReads(self, generator: BaseInputGenerator) -> None:
        """Wraps the input so that the graph adds the time of each read to `_waited`."""
        read = generator.GetPreprocessedInputBatch

        def Read() -> NestedMap:
            with tf.name_scope(INPUT_SCOPE):
                start = _Now()
                with tf.control_dependencies([start]):
                    batch = read()
                parts = tf.nest.flatten(batch, expand_composites=True)
                with tf.control_dependencies(list(filter(tf.is_symbolic_tensor, parts))):
                    self._waited.assign_add(_Now() - start, read_value=False)
            return batch

        vars(generator).update(GetPreprocessedInputBatch=Read)


def _Now() -> tf.Tensor:
    """The time in seconds. With deterministic kernels, TensorFlow refuses to read its own clock."""
    if local.IsDeterministic():
        return tf.ensure_shape(tf.numpy_function(time.perf_counter, [], tf.float64), [])
    return tf.timestamp()


class _IterationCallback(Hook):
    """Reports the start of each iteration."""

    class Params(Hook.Params):
        callback: Callable[[Session], None] = REQUIRED

    def IterationStarted(self, session: Session) -> None:
        self.params.callback(session)
