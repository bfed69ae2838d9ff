"""What all output layers share: the cross-entropy of their logits with labels."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from lingo.core.base import compilation, shapes, tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.base.tshape import Shape
from lingo.core.devices import sharding
from lingo.core.layers.softmax import cross_entropy
from lingo.core.layers.softmax.cross_entropy import SparseCrossEntropy
from lingo.core.params import Count, NonNegative, Positive, Size
from lingo.core.params.nested_map import NestedMap

Inputs: TypeAlias = tf.Tensor | Sequence[tf.Tensor]
"""A tensor, or a list of tensors whose widths add up to `input_dim`."""

_FLOPS_PER_LOGIT = 10


class SoftmaxLayer(BaseLayer):
    """The base of output layers. A subclass implements `Logits`."""

    class Params(BaseLayer.Params):
        input_dim: Size = 0
        """The width of the inputs."""
        num_classes: Size = 0
        """The number of classes."""
        logits_abs_max: Positive | None = None
        """Clips the logits to ± this."""
        logits_soft_max: NonNegative = 0.0
        """If c > 0, caps the logits smoothly, at c·tanh(logit / c)."""
        chunk_size: Count = 0
        """If positive, the loss and its gradient take this many examples at a time.

        A graph that uses neither `logits` nor `log_probs` then never holds all the logits.
        """
        skip_unweighted: bool = False
        """The loss computes no logits for examples whose weight is 0, such as a prompt's tokens.

        Their `per_example_xent` and `per_example_argmax` are 0.
        """

    @abc.abstractmethod
    def Logits(self, theta: NestedMap, inputs: Inputs) -> tf.Tensor:
        """Maps `[..., input_dim]` inputs to `[..., num_classes]` logits."""

    def FProp(
        self,
        theta: NestedMap,
        inputs: Inputs,
        class_weights: tf.Tensor,
        class_ids: tf.Tensor | None = None,
        class_probabilities: tf.Tensor | None = None,
    ) -> NestedMap:
        """The logits and their cross-entropy with labels, which is at least float32.

        Args:
            theta: The weights.
            inputs: `[..., input_dim]`.
            class_weights: How much each example counts: `[...]` or `[..., 1]`.
            class_ids: Each example's class: `[...]` or `[..., 1]`.
            class_probabilities: Or its distribution over the classes: `[..., num_classes]`.

        Returns:
            `logits` and `log_probs`, `[..., num_classes]`; `per_example_argmax`,
            `per_example_xent` and `per_example_weight`, `[...]`; and the scalars `total_xent`,
            `total_weight` and `avg_xent`, which is 0 if no example counts.
        """
        x = self._ConcatInputs(inputs)
        logits = self.Logits(theta, x)
        weights = self._Weights(x, class_weights)
        if self.params.chunk_size or self.params.skip_unweighted:
            labels = self._Labels(x, class_ids, class_probabilities)
            xent, argmax = self._XentFromInputs(theta, x, labels, weights)
        else:
            xent, argmax = self._XentFromLogits(
                theta, logits, class_weights, class_ids, class_probabilities
            )
        return NestedMap(
            self._Totals(xent, weights),
            logits=logits,
            log_probs=tf.nn.log_softmax(tensors.Widen(logits)),
            per_example_argmax=argmax,
        )

    def _Weights(self, x: tf.Tensor, class_weights: tf.Tensor) -> tf.Tensor:
        """Checked weights `[...]` for inputs `[..., input_dim]`, in the dtype of the loss."""
        dtype = tf.float64 if x.dtype == tf.float64 else tf.float32
        weights = tf.convert_to_tensor(class_weights, dtype_hint=dtype)
        return tf.cast(_PerExample(weights, "class_weights", x), dtype)

    def _Totals(self, xent: tf.Tensor, weights: tf.Tensor) -> NestedMap:
        """Returns the per-example, total and average losses and weights that `FProp` gives."""
        total_xent = tf.reduce_sum(tensors.ApplyPadding(tf.equal(weights, 0), xent) * weights)
        total_weight = tf.reduce_sum(weights)
        return NestedMap(
            per_example_xent=xent,
            per_example_weight=weights,
            total_xent=total_xent,
            total_weight=total_weight,
            avg_xent=tf.math.divide_no_nan(total_xent, total_weight),
        )

    def XentLoss(self, *args: Any, **kwargs: Any) -> NestedMap:
        """`FProp` with this layer's own weights."""
        return self.FProp(self.theta, *args, **kwargs)

    def XentLossFromLogits(
        self,
        theta: NestedMap,
        logits: tf.Tensor,
        class_weights: tf.Tensor | None = None,
        class_ids: tf.Tensor | None = None,
        class_probabilities: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each example's unweighted cross-entropy and likeliest class. Shapes are as in `FProp`."""
        logits = tf.convert_to_tensor(logits)
        shapes.CheckShape(logits, "logits", [..., ("num_classes", self.params.num_classes)])
        labels = self._Labels(logits, class_ids, class_probabilities)
        return self._Xent(logits, labels), tf.argmax(logits, axis=-1)

    def _XentFromLogits(
        self, theta: NestedMap, logits: tf.Tensor, weights: tf.Tensor, *labels: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Calls `XentLossFromLogits`, whose arguments differ among Lingvo's layers."""
        return self.XentLossFromLogits(theta, logits, weights, *labels)

    def _Labels(
        self, examples: tf.Tensor, ids: tf.Tensor | None, probabilities: tf.Tensor | None
    ) -> tf.Tensor:
        """Returns the checked labels: ids `[...]`, or probabilities `[..., num_classes]`.

        `examples` is `[..., width]`, and only its leading axes and its dtype are used.
        """
        if probabilities is not None:
            dtype = tf.float64 if examples.dtype == tf.float64 else tf.float32
            labels = tf.convert_to_tensor(probabilities, dtype_hint=dtype)
            axes = [*_Leading(examples), ("num_classes", self.params.num_classes)]
            shapes.CheckShape(labels, "class_probabilities", axes)
            return tf.cast(labels, dtype)
        if ids is None:
            raise InputError("it needs labels: pass class_ids or class_probabilities.")
        return _PerExample(self.CheckIds(ids, "class_ids", [...]), "class_ids", examples)

    def _XentFromInputs(
        self, theta: NestedMap, x: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As `XentLossFromLogits`, but it computes only the logits that it needs."""
        p, leading = self.params, shapes.GetShape(x)[:-1]
        x, labels, weights = (
            tf.reshape(value, [-1, *value.shape[len(leading) :]]) for value in (x, labels, weights)
        )
        has_weight = tf.not_equal(weights, 0)
        if not p.skip_unweighted:
            scores = self._ScoreRows(theta, x, labels)
        elif compilation.IsCompiling() or sharding.IsOnMesh():  # There, shapes must be static.
            scores = [
                tensors.ApplyPadding(~has_weight, y) for y in self._ScoreRows(theta, x, labels)
            ]
        else:
            indices = tf.where(has_weight)
            chosen = self._ScoreRows(theta, tf.gather_nd(x, indices), tf.gather_nd(labels, indices))
            scores = [tf.scatter_nd(indices, y, tf.shape(has_weight, tf.int64)) for y in chosen]
        xent, argmax = (tf.reshape(y, leading) for y in scores)
        return xent, argmax

    def _ScoreRows(self, theta: NestedMap, x: tf.Tensor, labels: tf.Tensor) -> Sequence[tf.Tensor]:
        """The loss and the likeliest class of each row of `[rows, input_dim]`."""

        def Score(theta: NestedMap, x: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = self.Logits(theta, x)
            return self._Xent(logits, labels), tf.argmax(logits, axis=-1)

        if chunk_size := self.params.chunk_size:
            return cross_entropy.ScoreInChunks(Score, theta, x, labels, chunk_size)
        return Score(theta, x, labels)

    def _Xent(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Each example's loss, in at least float32, for labels that are ids or probabilities."""
        if labels.dtype.is_integer:
            return SparseCrossEntropy(logits, labels)
        return tf.nn.softmax_cross_entropy_with_logits(labels, tensors.Widen(logits))

    def _ConcatInputs(self, inputs: Inputs) -> tf.Tensor:
        """The inputs as one checked tensor."""
        if isinstance(inputs, (list, tuple)) and any(hasattr(part, "shape") for part in inputs):
            inputs = tf.concat(list(inputs), axis=-1) if len(inputs) > 1 else inputs[0]
        return self.CheckInput(inputs, "inputs", [..., "input_dim"])

    def _Cap(self, logits: tf.Tensor) -> tf.Tensor:
        p = self.params
        if p.logits_abs_max is not None:
            logits = tf.clip_by_value(logits, -p.logits_abs_max, p.logits_abs_max)
        if p.logits_soft_max:
            logits = p.logits_soft_max * tf.tanh(logits / p.logits_soft_max)
        return logits

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, *labels: Shape, **named: Shape) -> NestedMap:
        each, scalar = inputs[:-1], Shape([])
        logits = Shape([*each, p.num_classes])
        outputs = NestedMap(
            dict.fromkeys(["logits", "log_probs"], logits)
            | dict.fromkeys(["per_example_argmax", "per_example_xent", "per_example_weight"], each)
            | dict.fromkeys(["total_xent", "total_weight", "avg_xent"], scalar)
        )
        flops = logits.size * (2 * p.input_dim + _FLOPS_PER_LOGIT)
        return NestedMap(flops=flops, out_shapes=(outputs,))


def _Leading(examples: tf.Tensor) -> list[shapes.Axis]:
    return [("size", size) for size in examples.shape[:-1]]


def _PerExample(value: tf.Tensor, name: str, examples: tf.Tensor) -> tf.Tensor:
    """Checks that `value` has one entry for each row of `examples`, and returns it as `[...]`.

    `examples` is `[..., width]`, and `value` is `[...]` or `[..., 1]`.
    """
    if value.shape.rank == examples.shape.rank and value.shape[-1] in (1, None):
        value = tf.squeeze(value, -1)
    shapes.CheckShape(value, name, _Leading(examples))
    return value
