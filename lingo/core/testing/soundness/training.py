"""The checks on the data and the training step."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import BaseLayer
from lingo.core.devices import cluster_factory
from lingo.core.model.task import BaseTask
from lingo.core.model.training import DIVERGED
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import divergence
from lingo.core.testing.contract.verdicts import NotApplicable
from lingo.core.testing.soundness.model_under_test import Fault, ModelUnderTest, Read
from lingo.core.testing.soundness.recording import Recording

_MAX_STEPS = 50


def Data(subject: ModelUnderTest) -> None:
    """The training data reads, and is finite."""
    assert subject.batches


def Datasets(subject: ModelUnderTest) -> None:
    """Every other data set builds, reads and suits the model."""
    if not (sets := subject.held_out()):
        raise NotApplicable("the model has only Train")
    for name, inputs in sets.items():
        for key, params in subject.model.InputsOf(inputs).items():
            task = subject.model.GetTask(key)
            try:
                with cluster_factory.SetEval(True):
                    generator = task.CopyBaseParams(task.params, params.Copy()).Instantiate()
                    (batch,) = Read(task, generator, 1, once=True)
                    task.Forward(subject.Few(batch))
            except Exception as error:
                seen = error.seen if isinstance(error, Fault) else str(error)
                path = getattr(error, "layer_path", "")
                path = path if path.startswith(f"{task.path}/") else f"{task.path}/input"
                raise Fault(path, f"{name}: {seen}") from error


def Gradients(subject: ModelUnderTest) -> None:
    """Every weight that is trained gets a gradient."""
    for key, batches in subject.batches.items():
        task = subject.model.GetTask(key)
        pending = [(x, w) for x in task.learners for w in x.Select(task.unfrozen_weights)]
        for step, batch in enumerate([subject.Few(batches[0]), *batches]):
            with random_streams.GlobalStepContext(step), tf.GradientTape(persistent=True) as tape:
                metrics, _ = task.Forward(batch)
                losses = {learner: learner.Loss(metrics)[0] for learner in task.learners}
            left = []
            for learner, loss in losses.items():
                weights = [weight for owner, weight in pending if owner is learner]
                grads = tape.gradient(loss, [weight.variable for weight in weights])
                for weight, grad in zip(weights, grads, strict=True):
                    if grad is None or not np.any(tf.convert_to_tensor(grad)):
                        left.append((learner, weight))
            if not (pending := left):
                break
        if pending:
            names = [weight.name for _, weight in pending]
            more = f", and nor do {len(names) - 1} other weights" if names[1:] else ""
            # Blame the weight nearest to the loss, since the earlier ones may only be cut off by
            # it.
            order = [call.layer for call in Recording(task, batch, do_eval=False).calls]
            owners = {name: Owner(task, name) for name in names}
            name = max(names, key=lambda x: order.index(owners[x]) if owners[x] in order else 1e9)
            raise Fault(owners[name].path, f"{name} gets no gradient, or only zeros{more}.")


def Owner(root: BaseLayer, weight_name: str) -> BaseLayer:
    """Returns the layer that has the weight, or the weight whose optimiser state is so named."""
    for layer in root.Layers():
        if any(weight_name.startswith(weight.name) for weight in layer._weights.Flatten()):
            return layer
    return root


def Learning(subject: ModelUnderTest) -> None:
    """The loss falls on one batch."""
    for task, batch in subject.Cases(subject.Fresh()):
        task.training.Prepare()
        step = tf.function(task.TrainStep, autograph=False)
        first = latest = _Losses(task, batch)
        for _ in range(_MAX_STEPS):  # A schedule may start near zero.
            if step(batch)[DIVERGED][0]:
                raise _Divergence(task)
            latest = _Losses(task, batch)
            if np.any(latest < first - 1e-6 * np.abs(first)):  # Adversaries cannot all gain.
                break
        else:
            raise Fault(
                task.learners[0].path,
                f"{_MAX_STEPS} steps on one batch take the loss from {first[0]:.6g} to "
                f"{latest[0]:.6g}. Check the learning rate and its schedule.",
            )


def _Losses(task: BaseTask, batch: NestedMap) -> Any:
    """Returns each learner's loss on `batch`, with the same dropout masks in every call."""
    with random_streams.GlobalStepContext(0):
        metrics, _ = task.Forward(batch)
    return np.array([learner.Loss(metrics)[0] for learner in task.learners])


def _Divergence(task: BaseTask) -> Fault:
    """Returns a Fault that names the layer in which training diverged."""
    task.input_generator.Seek(0)
    cause = divergence.Diagnose(task)
    task.input_generator.Close()
    named = [layer.path for layer in task.Layers() if f"{layer.path} (" in cause]
    return Fault(max(named, key=len, default=task.path), f"it diverges: {cause}.")
