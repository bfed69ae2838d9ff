"""Muon: momentum whose steps on matrices are made orthogonal."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from lingo.core.base import compilation
from lingo.core.base.layer import Weight
from lingo.core.devices import sharding
from lingo.core.model.optimizer.base import Decay
from lingo.core.model.optimizer.standard import AdamW
from lingo.core.params import ParamsError, Positive, Size

_QUINTIC = (3.4445, -4.7750, 2.0315)
"""The coefficients of the Newton-Schulz polynomial. Applied repeatedly, it maps any singular value
between about 0.003 and 1 to a value between 0.7 and 1.2."""


class Muon(AdamW):
    """Steps each hidden matrix along its momentum with all singular values set near 1.

    AdamW trains vectors, embeddings and output layers. The steps are scaled to the size of Adam's,
    so one rate serves both (Jordan et al., 2024; Liu et al., 2025). A weight `[in, heads, dim]` is
    treated as the matrix `[in, heads·dim]`, and a filter `[..., out]` of more axes as `[-1, out]`.
    """

    class Params(AdamW.Params):
        name: str = "Muon"
        momentum: Decay = 0.95
        """The decay of a matrix's mean gradient, which is used as Nesterov momentum."""
        step_size: Positive = 0.2
        """The root mean square of a matrix's step, at a rate of 1."""
        iterations: Size = 5
        """The number of Newton-Schulz iterations in a step. Each costs three matrix products."""
        adam_variables: str = "emb|softmax|gating|/gate/var|depthwise"
        """A regular expression that finds the names of the matrices to leave to AdamW."""
        stacked_variables: str = r"/w[io](_\d+)?/var"
        """A regular expression that finds the three-axis weights that hold a matrix per expert."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        try:
            self._adam = re.compile(params.adam_variables or "$^")
            self._stacked = re.compile(params.stacked_variables or "$^")
        except re.error as error:
            raise ParamsError(f"{error.pattern!r} is not a regular expression: {error}.") from None
        self._shared_steps: dict[tuple[int, ...], Callable[..., Any]] = {}

    def _SlotSpecs(self, weight: Weight) -> dict[str, tuple[Sequence[int], float]]:
        shape = weight.variable.shape.as_list()
        is_matrix = self._MatrixShape(weight.name, shape)
        return {"Muon": (shape, 0.0)} if is_matrix else super()._SlotSpecs(weight)

    def _Update(
        self, weight: Weight, grad: tf.Tensor, lr: tf.Tensor, slots: list[tf.Variable]
    ) -> tf.Operation:
        p, var = self.params, weight.variable
        shape = self._MatrixShape(weight.name, var.shape.as_list())
        if shape is None:
            return super()._Update(weight, grad, lr, slots)
        if shape not in self._shared_steps:  # Matrices of one shape are traced once.
            step_fn = functools.partial(self._Step, shape)
            self._shared_steps[shape] = compilation.Shared(step_fn, inline=sharding.IsOnMesh())
        mean, step = self._shared_steps[shape](slots[0].value(), tf.convert_to_tensor(grad), lr)
        if weight.regularized:
            step += lr * p.weight_decay * var
        changes = slots[0].assign(mean, read_value=False), var.assign_sub(step, read_value=False)
        return tf.group([change for change in changes if change is not None])

    def _Step(
        self, shape: Sequence[int], mean: tf.Tensor, grad: tf.Tensor, lr: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a weight's new mean gradient and its step, viewing it as matrices of `shape`."""
        p = self.params
        mean = p.momentum * mean + (1 - p.momentum) * grad
        nesterov = tf.reshape(p.momentum * mean + (1 - p.momentum) * grad, shape)
        direction = tf.reshape(Orthogonalize(nesterov, p.iterations), grad.shape)
        return mean, direction * (lr * p.step_size * math.sqrt(max(shape[-2:])))

    def _MatrixShape(self, name: str, shape: Sequence[int]) -> tuple[int, ...] | None:
        """Returns the weight's shape as a matrix or a stack of them, or None if AdamW trains it."""
        if len(shape) < 2 or self._adam.search(name) or name.endswith("/b/var"):
            return None  # A bias for each head has two axes too.
        if len(shape) == 3:
            matrix = list(shape) if self._stacked.search(name) else [shape[0], shape[1] * shape[2]]
        else:
            matrix = [math.prod(shape[:-1]), shape[-1]]
        return tuple(matrix) if min(matrix[-2:]) > 1 else None


def Orthogonalize(x: tf.Tensor, iterations: int) -> tf.Tensor:
    """Moves the singular values of `[..., rows, columns]` near 1, keeping the singular vectors."""
    is_tall = x.shape[-2] > x.shape[-1]  # The products are taken on the smaller side.
    x *= tf.math.rsqrt(tf.reduce_sum(tf.square(x), [-2, -1], keepdims=True) + 1e-30)
    a, b, c = _QUINTIC
    diagonal = a * tf.eye(min(x.shape[-2:]), dtype=x.dtype)
    for _ in range(iterations):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        factor = diagonal + b * gram + c * tf.matmul(gram, gram)
        x = tf.matmul(x, factor) if is_tall else tf.matmul(factor, x)
    return x
