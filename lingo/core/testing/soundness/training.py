"""The checks on the data and the training step, on one device and on two."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams, updates
from lingo.core.base.layer import BaseLayer
from lingo.core.devices import cluster_factory, local
from lingo.core.layers.normalization import BatchNormLayer
from lingo.core.model.task import BaseTask
from lingo.core.model.training import DIVERGED
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime import divergence
from lingo.core.runtime.engines.mirrored import Mirrored
from lingo.core.testing.contract.verdicts import AssertSame, NotApplicable, Violation
from lingo.core.testing.soundness.model_under_test import (
    CountRows,
    Fault,
    ForceTrue,
    ModelUnderTest,
    Read,
    Rows,
)
from lingo.core.testing.soundness.recording import Recording, SomeRows

_MAX_STEPS = 50

_Figures = dict[str, np.float32]

# Batch norm's float32 sums over a large map round differently when split, by up to this fraction.
# Losses that are this close are compared again, as strictly, with the statistics held fixed.
_NORM_ROUNDING = 1e-3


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


def Devices(subject: ModelUnderTest) -> str | None:
    """Two devices take the step of one, but for their dropout masks."""
    if local.CountCpus() < 2:
        raise NotApplicable("TensorFlow has started with one CPU device")
    if subject.batch_size_fault:
        raise NotApplicable("the model takes batches of one size only")
    engine = Mirrored(cluster_factory.ForTestingWorker(gpus=0, cpus=2, split_size=1))
    one, two = subject.Fresh(), subject.Fresh(engine.Build)
    engine.Prepare(two)

    def Steps(task: BaseTask, twin: BaseTask, batch: NestedMap) -> tuple[_Figures, _Figures]:
        """Takes a step, and returns the loss and gradient norms on two devices and on one."""
        originals = one.NetworkVariables()
        for name, variable in two.NetworkVariables().items():
            variable.assign(originals[name])
        vars(twin.input_generator).update(GetPreprocessedInputBatch=lambda: batch)
        expected, actual = task.TrainStep(batch), engine.Trace(twin)().metrics
        names = [name for name in actual if name == "loss" or name.startswith("grad_norm")]
        wanted = {name: np.float32(expected[name][0]) for name in names}
        return {name: np.float32(actual[name]) for name in names}, wanted

    caveat = None
    for (task, batch), (twin, _) in zip(subject.Cases(one), subject.Cases(two), strict=True):
        batch = Rows(batch, slice(3))  # Uneven parts show a wrong weight.
        layers, random_layer_paths = (
            [*task.Layers(), *twin.Layers()],
            _RandomLayerPaths(task, batch),
        )
        norms = [x for x in layers if isinstance(x, BatchNormLayer)]
        with ForceTrue((x for x in layers if x.path in random_layer_paths), "is_eval"):
            got, wanted = Steps(task, twin, batch)
            is_near = np.isclose(got["loss"], wanted["loss"], rtol=_NORM_ROUNDING)
            if norms and is_near and _Difference(got, wanted):
                _HoldStatistics(task, batch)
                with ForceTrue(norms, "is_eval"):
                    got, wanted = Steps(task, twin, batch)
                caveat = "They agree once batch norm's statistics are held fixed."
            if seen := _Difference(got, wanted):
                advice = "Is the loss a mean, with its denominator as its weight?"
                with ForceTrue(norms, "is_eval"):  # They span the replicas.
                    raise next(
                        _BatchDependentLayers(task, batch), Fault(task.path, f"{seen} {advice}")
                    )
    return caveat


def _Difference(got: _Figures, wanted: _Figures) -> str | None:
    try:
        AssertSame(got, wanted, "on two devices")
    except Violation as violation:
        return str(violation)
    return None


def _RandomLayerPaths(task: BaseTask, batch: NestedMap) -> set[str]:
    """Returns the paths of the layers that draw random numbers. The batch must be divisible."""
    if CountRows(batch) < 2:
        raise NotApplicable("a batch has one row, or fields without a batch axis")
    return Recording(task, batch, do_eval=False).random_layer_paths - {task.path}


def _HoldStatistics(task: BaseTask, batch: NestedMap) -> None:
    """Sets batch norm's moving statistics to those of this batch."""
    with updates.CollectUpdates() as wanted:
        Recording(task, batch, do_eval=False)
    for update in wanted:
        update.variable.assign(update.value)


def _BatchDependentLayers(task: BaseTask, batch: NestedMap) -> Iterator[Fault]:
    """Returns a fault for each layer whose results change when the batch loses its last row."""
    count = CountRows(batch)
    parts = [Rows(batch, slice(rows)) for rows in (count - 1, count)]
    part, whole = (Recording(task, x, do_eval=False) for x in parts)
    return part.Faults(whole, "on a part of the batch", SomeRows(range(count - 1), count))
