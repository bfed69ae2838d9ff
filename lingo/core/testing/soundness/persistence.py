"""The checks on what is stored: checkpoints and exports."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.model.models import BaseModel
from lingo.core.model.task import BaseTask
from lingo.core.params import REQUIRED
from lingo.core.runtime.hooks import Hook, Session
from lingo.core.runtime.loop import Trainer
from lingo.core.serving import export, live_model
from lingo.core.testing.contract.verdicts import NotApplicable
from lingo.core.testing.soundness.model_under_test import Fault, ForceTrue, ModelUnderTest, Read
from lingo.core.testing.soundness.recording import Recording
from lingo.core.testing.soundness.training import Owner
from lingo.errors import RunError, UserError

_STOP, _END = 2, 3


class _CopyRun(Hook):
    """Copies the run's folder to `target` just after step `_STOP` has been saved."""

    class Params(Hook.Params):
        target: str = REQUIRED

    def IterationStarted(self, session: Session) -> None:
        if session.step == _STOP and session.logdir != Path(self.params.target):
            shutil.copytree(session.logdir, self.params.target)


def Resume(subject: ModelUnderTest) -> None:
    """A run that is resumed ends with the same bits as one that was not stopped."""
    with tempfile.TemporaryDirectory(prefix="lingo-") as name:
        unbroken, resumed = Path(name, "unbroken"), Path(name, "resumed")
        params = subject.params.Copy()
        train = params.train
        train.Set(max_steps=_END, save_interval_steps=_STOP, async_checkpointing=False)
        train.Set(save_max_to_keep=1, eval_interval_steps=sys.maxsize, early_stop=None)
        train.hooks = [*train.hooks, _CopyRun.Params(target=str(resumed))]
        model, expected = _Train(subject, params, unbroken)
        _, actual = _Train(subject, params, resumed)
    if differing := [key for key in expected if expected[key].tobytes() != actual[key].tobytes()]:
        for key in subject.batches:
            _DiagnoseResume(subject, key, model.GetTask(key))
        seen = f"one step after resuming, {differing[0]} differs."
        raise Fault(Owner(model, differing[0]).path, seen)


def _Train(subject: ModelUnderTest, params: Any, folder: Path) -> tuple[BaseModel, dict[str, Any]]:
    """Trains in `folder`, and returns the model and the final values of all its variables."""
    model = subject.build(params)
    if error := Trainer(model, folder, show_progress=False).Run().error:
        raise error
    variables = model.NetworkVariables() | model.TrainerVariables()
    return model, {name: np.asarray(variable) for name, variable in variables.items()}


def _DiagnoseResume(subject: ModelUnderTest, key: str, task: BaseTask) -> None:
    """Looks for the usual causes of an inexact resume, and raises a Fault for the first found."""
    generator, batch = task.input_generator, subject.batches[key][0]
    if not generator.is_seekable:
        raise Fault(generator.path, "it has no position. Implement Dataset, not _InputBatch.")
    again = Read(task, generator, 1)[0].Flatten()
    if not all(np.array_equal(a, b) for a, b in zip(again, batch.Flatten(), strict=True)):
        raise Fault(generator.path, "its first batch differs each time. Draw by a fixed seed.")
    known = {id(weight.variable) for weight in task.Weights()} | {id(task.global_step)}
    for layer in task.Layers():
        for name, value in vars(layer).items():
            if isinstance(value, tf.Variable) and id(value) not in known:
                raise Fault(layer.path, f"{name} is in no checkpoint. Use CreateVariable.")
    first, second = (Recording(task, batch, do_eval=False) for _ in range(2))
    if fault := next(second.Faults(first, "when a training step is repeated"), None):
        raise Fault(fault.path, f"{fault.seen} Draw with tf.random.stateless_* and NextSeed().")


def Export(subject: ModelUnderTest) -> None:
    """The export gives what the live model does."""
    model = subject.model
    if not any(map(_Serves, model.tasks)):
        raise NotApplicable("the task does not implement ServingFunctions")
    for task, batch in subject.Cases():
        evaluated = Recording(task, batch)
        with ForceTrue(list(task.Layers())[1:], "is_inference"):
            served = Recording(task, batch)
        if fault := next(served.Faults(evaluated, "with is_inference"), None):
            raise fault
    live = live_model.Serve(subject.params, seed=0, build=subject.build)
    variables = model.NetworkVariables() | {"global_step": model.global_step}
    live.Load(Path("the model"), {name: variable.numpy() for name, variable in variables.items()})
    with tempfile.TemporaryDirectory(prefix="lingo-") as folder:
        try:
            report = export.Export(live, Path(folder))
        except (UserError, RunError) as error:
            # An op is named after the layers that made it.
            inner = {layer.path.partition("/")[2]: layer.path for layer in model.Layers()}
            named = [path for tail, path in inner.items() if tail and f"/{tail}/" in str(error)]
            raise Fault(max(named, key=len, default=model.tasks[0].path), str(error)) from None
    if len(report["unchecked"]) == len(report["subgraphs"]):
        reasons = " ".join(f"{name}: {reason}" for name, reason in report["unchecked"].items())
        raise NotApplicable(f"no serving function can be compared. {reasons}")


def _Serves(task: BaseTask) -> bool:
    return type(task).Inference is not BaseTask.Inference or bool(task.ServingFunctions())
