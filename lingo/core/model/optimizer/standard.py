"""The usual optimisers. Each keeps the maths and slot names of its `tf.compat.v1.train` twin."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base.layer import Weight
from lingo.core.devices import sharding
from lingo.core.model.optimizer import unfused
from lingo.core.model.optimizer.base import Base, Decay
from lingo.core.params import NonNegative, Positive


def _SparseInputs(grad: tf.IndexedSlices) -> dict[str, tf.Tensor]:
    """Returns the `grad` and `indices` for a sparse kernel, with repeated rows summed."""
    indices, positions = tf.unique(grad.indices)
    rows = tf.math.unsorted_segment_sum(grad.values, positions, tf.size(indices))
    return {"grad": rows, "indices": indices}


def _RunKernel(name: str, grad: tf.Tensor | tf.IndexedSlices, **inputs: Any) -> tf.Operation:
    """Runs the kernel `ResourceApply<name>`, or the sparse one, which leaves other rows alone."""
    if sharding.IsOnMesh():
        return unfused.Assign(unfused.KERNELS[name](grad=grad, **inputs))
    inputs = {key: getattr(value, "handle", value) for key, value in inputs.items()}
    if isinstance(grad, tf.IndexedSlices):
        return getattr(tf.raw_ops, f"ResourceSparseApply{name}")(**_SparseInputs(grad), **inputs)
    return getattr(tf.raw_ops, f"ResourceApply{name}")(grad=grad, **inputs)


class SGD(Base):
    """Plain gradient descent."""

    class Params(Base.Params):
        name: str = "SGD"

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        if sharding.IsOnMesh():
            return unfused.Assign([(weight.variable, weight.variable - lr * grad)])
        handle = weight.variable.handle
        if isinstance(grad, tf.IndexedSlices):
            return tf.raw_ops.ResourceScatterSub(
                resource=handle, indices=grad.indices, updates=lr * grad.values
            )
        return tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=lr, delta=grad)


class Momentum(Base):
    """velocity ← alpha·velocity + gradient; weight ← weight - rate·velocity."""

    class Params(Base.Params):
        name: str = "Momentum"
        alpha: Decay = 0.9
        """How much of the velocity carries over."""
        use_nesterov: bool = False
        """Steps by gradient + alpha·velocity."""

    def _SlotSpecs(self, weight: Weight) -> dict[str, tuple[Sequence[int], float]]:
        shape = weight.variable.shape
        return {"Momentum": (shape, 0.0)}

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        p = self.params
        options = {"momentum": p.alpha, "use_nesterov": p.use_nesterov}
        return _RunKernel("Momentum", grad, var=weight.variable, accum=slots[0], lr=lr, **options)


class RMSProp(Base):
    """Divides each gradient by the root of a moving mean of its square, with momentum."""

    class Params(Base.Params):
        name: str = "RMSProp"
        decay: Decay = 0.9
        """The decay of the mean square."""
        momentum: Decay = 0.9
        """How much of the last step carries over."""
        epsilon: Positive = 1.0
        """Added under the root."""

    def _SlotSpecs(self, weight: Weight) -> dict[str, tuple[Sequence[int], float]]:
        shape = weight.variable.shape
        return {"RMSProp": (shape, 1.0), "RMSProp_1": (shape, 0.0)}

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        p = self.params
        options = {"rho": p.decay, "momentum": p.momentum, "epsilon": p.epsilon}
        return _RunKernel(
            "RMSProp", grad, var=weight.variable, ms=slots[0], mom=slots[1], lr=lr, **options
        )


class Adagrad(Base):
    """Divides each gradient by the root of the sum of its squares so far."""

    class Params(Base.Params):
        name: str = "Adagrad"
        initial_accumulator_value: Positive = 1.0
        """The initial value of the sum of squares."""

    def _SlotSpecs(self, weight: Weight) -> dict[str, tuple[Sequence[int], float]]:
        shape = weight.variable.shape
        return {"Adagrad": (shape, self.params.initial_accumulator_value)}

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        return _RunKernel("Adagrad", grad, var=weight.variable, accum=slots[0], lr=lr)


class Adam(Base):
    """Adam, with epsilon added before the bias correction, as in TensorFlow 1."""

    class Params(Base.Params):
        name: str = "Adam"
        beta1: Decay = 0.9
        """The decay of the mean gradient."""
        beta2: Decay = 0.999
        """The decay of the mean squared gradient."""
        epsilon: Positive = 1e-6
        """Added to the root of the mean squared gradient."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._scalars_of_step: dict[Any, dict[str, tf.Tensor]] = {}

    def Prepare(self, weights: Iterable[Weight]) -> None:
        if not self._state:
            self._MakeState("beta1_power", [], self.params.beta1, tf.float32)
            self._MakeState("beta2_power", [], self.params.beta2, tf.float32)
        super().Prepare(weights)

    def _SlotSpecs(self, weight: Weight) -> dict[str, tuple[Sequence[int], float]]:
        shape = weight.variable.shape
        return {"Adam": (shape, 0.0), "Adam_1": (shape, 0.0)}

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        scalars = self._Scalars(weight, lr)
        dense = tf.convert_to_tensor(grad)  # Adam moves every row at every step.
        return _RunKernel(
            "Adam", dense, var=weight.variable, m=slots[0], v=slots[1], lr=lr, **scalars
        )

    def _Scalars(self, weight: Weight, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the kernel's scalar inputs, which weights of one rate share in a graph."""
        p, key = self.params, (lr.ref(), weight.rate_multiplier)
        if key not in self._scalars_of_step:
            self._scalars_of_step[key] = {
                "beta1": tf.constant(p.beta1, lr.dtype),
                "beta2": tf.constant(p.beta2, lr.dtype),
                "epsilon": tf.constant(p.epsilon / weight.rate_multiplier, lr.dtype),
                "beta1_power": tf.cast(self._state["beta1_power"].read_value(), lr.dtype),
                "beta2_power": tf.cast(self._state["beta2_power"].read_value(), lr.dtype),
            }
        return self._scalars_of_step[key]

    def _Finish(self) -> tf.Operation:
        self._scalars_of_step.clear()
        decays = {"beta1_power": self.params.beta1, "beta2_power": self.params.beta2}
        return tf.group(
            [
                self._state[name].assign(self._state[name] * decay, read_value=False)
                for name, decay in decays.items()
            ]
        )


class AdamW(Adam):
    """Adam with weight decay that bypasses the gradient's moments (Loshchilov and Hutter, 2019)."""

    class Params(Adam.Params):
        name: str = "AdamW"
        weight_decay: NonNegative = 0.01
        """Each step first shrinks a weight by rate·weight_decay, unless it skips regularisation."""

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        var, shrunk = weight.variable, []
        self._Scalars(weight, lr)  # Cache them now, so that they do not wait for the decay.
        if weight.regularized:
            with tf.control_dependencies([getattr(grad, "values", grad)]):
                shrunk = [var.assign_sub(lr * self.params.weight_decay * var, read_value=False)]
        with tf.control_dependencies(shrunk):
            return super()._Update(weight, grad, lr, slots)
