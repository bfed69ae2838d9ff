"""Sinusoids that tell a model where in a sequence it is."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from lingo.core.base import precision, shapes, tensors
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.params import REQUIRED, ParamsError, Positive, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

_FLOPS_PER_ELEMENT = 10


class _Sinusoids(BaseLayer):
    """Turns each position into `embedding_dim` / 2 angles."""

    class Params(BaseLayer.Params):
        embedding_dim: Size = 0
        """The width, which must be even."""
        min_timescale: Positive = 1.0
        """Sets the highest frequency."""
        max_timescale: Positive = 10_000.0
        """Sets the lowest frequency."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.embedding_dim % 2:
            raise ParamsError(f"embedding_dim must be even, but is {params.embedding_dim}.")

    def _SinCos(self, positions: tf.Tensor, frequencies: np.ndarray) -> list[tf.Tensor]:
        """Returns the sines and cosines, each `[..., embedding_dim / 2]`, of positions `[...]`."""
        # Half precision cannot represent all integers up to 300, so only the results are cast down.
        dtype = tf.float64 if self.fprop_dtype == tf.float64 else tf.float32
        angles = tf.expand_dims(tf.cast(positions, dtype), -1) * tf.constant(frequencies, dtype)
        return [tf.cast(wave(angles), self.fprop_dtype) for wave in (tf.sin, tf.cos)]


class PositionalEmbeddingLayer(_Sinusoids):
    """The sines, then the cosines, of the position at many frequencies (Vaswani et al., 2017).

    Frequency i of n is min·(max / min)^(-i / (n - 1)), for the two timescales min and max.
    """

    class Params(_Sinusoids.Params):
        trainable_scaling: bool = False
        """Multiplies the result by 1 + the variable `scale`."""
        trainable_scaling_init: float = 1.0
        """Where that factor starts."""
        frequency_scaling: bool = False
        """Multiplies the frequencies by 1 + the variable `freq_scale`."""

        def _UnusedParams(self) -> UnusedParams:
            if not self.trainable_scaling:
                yield (
                    ["trainable_scaling_init"],
                    "the layer has no scale. Set its trainable_scaling.",
                )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.trainable_scaling:
            self.CreateVariable("scale", WeightParams([1], WeightInit.Constant(0)))
        if params.frequency_scaling:
            self.CreateVariable("freq_scale", WeightParams([1], WeightInit.Constant(0)))

    def FProp(self, theta: NestedMap, seq_length: tf.Tensor | int) -> tf.Tensor:
        """The embeddings of the first `seq_length` positions: `[seq_length, embedding_dim]`."""
        return self.FPropWithPosition(theta, tf.range(self.CheckIds(seq_length, "seq_length", [])))

    def FPropWithPosition(self, theta: NestedMap, position_tensor: tf.Tensor) -> tf.Tensor:
        """Embeds positions `[...]`, which may be fractional, as `[..., embedding_dim]`."""
        p = self.params
        count = p.embedding_dim // 2
        exponents = -np.arange(count) / max(count - 1, 1)
        frequencies = p.min_timescale * (p.max_timescale / p.min_timescale) ** exponents
        positions = tf.convert_to_tensor(position_tensor)
        if p.frequency_scaling:
            factor = 1 + tensors.Widen(theta.freq_scale)[0]
            positions = tf.cast(positions, factor.dtype) * factor
        signal = tf.concat(self._SinCos(positions, frequencies), axis=-1)
        return signal * (p.trainable_scaling_init + theta.scale) if p.trainable_scaling else signal

    @classmethod
    def FPropMeta(cls, p: Params, seq_length: int) -> NestedMap:
        outputs = Shape([seq_length, p.embedding_dim])
        return NestedMap(flops=outputs.size * _FLOPS_PER_ELEMENT, out_shapes=(outputs,))


class RelativePositionalEmbeddingLayer(BaseLayer):
    """A learned vector, zero at first, for each distance up to `radius` (Shaw et al., 2018)."""

    class Params(BaseLayer.Params):
        radius: Size = REQUIRED
        """Distances beyond this, either way, share the vector of the last one."""
        dim: Size = REQUIRED
        """The width of the vectors."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        shape = [2 * params.radius + 1, params.dim]
        self.CreateVariable("w", WeightParams(shape, WeightInit.Constant(0.0)))

    def FProp(self, theta: NestedMap, relative_distance: tf.Tensor) -> tf.Tensor:
        """Embeds integer distances `[...]` as `[..., dim]`."""
        radius = self.params.radius
        distance = self.CheckIds(relative_distance, "relative_distance", [...])
        return precision.Gather(theta.w, tf.clip_by_value(distance, -radius, radius) + radius)

    @classmethod
    def FPropMeta(cls, p: Params, relative_distance: Shape) -> NestedMap:
        return NestedMap(flops=0, out_shapes=(Shape([*relative_distance, p.dim]),))


class RotaryPositionalEmbeddingLayer(_Sinusoids):
    """Rotates pairs of features by angles that grow with the position (Su et al., 2021).

    The product of a rotated query and key then depends only on the distance between them. Feature
    i of the first half pairs with feature i of the second, and turns by one radian in
    min·(max / min)^(2i / `embedding_dim`) positions.
    """

    class Params(_Sinusoids.Params):
        slowdown: Positive = 1.0
        """Divides the frequencies, to stretch a model over a longer context than it began with."""
        original_context: Size | None = None
        """The context length before `slowdown`. If it is set, only the slow pairs are slowed, as in
        Llama 3."""
        slow_turns: Positive = 1.0
        """A pair that turns fewer times than this in `original_context` is slowed in full."""
        fast_turns: Positive = 4.0
        """A pair that turns more times than this is not slowed. Pairs between the two limits are
        slowed in part."""

        def _UnusedParams(self) -> UnusedParams:
            if self.slowdown == 1:
                yield ["original_context"], "nothing is slowed. Set slowdown."
            if not self.original_context:
                yield ["slow_turns", "fast_turns"], "all are slowed alike. Set original_context."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.slow_turns >= params.fast_turns:
            raise ParamsError("slow_turns must be under fast_turns.")

    def _Frequencies(self) -> np.ndarray:
        """The radians by which each pair turns from one position to the next."""
        p = self.params
        exponents = np.arange(0, p.embedding_dim, 2) / p.embedding_dim
        frequencies = 1 / (p.min_timescale * (p.max_timescale / p.min_timescale) ** exponents)
        if not p.original_context:
            return np.asarray(frequencies / p.slowdown)
        turns = p.original_context * frequencies / (2 * np.pi)
        factors = np.interp(turns, [p.slow_turns, p.fast_turns], [1 / p.slowdown, 1])
        return np.asarray(frequencies * factors)

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, position: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Rotates `[batch, time, heads, embedding_dim]` inputs by their positions.

        `position` is `[batch, time]` or `[1, time]`. None counts from 0.
        """
        x = self.CheckInput(inputs, "inputs", ["batch", "time", "heads", "embedding_dim"])
        if position is None:
            position = tf.range(shapes.GetShape(x, 2)[1])[None]
        position = tf.convert_to_tensor(position)
        shapes.CheckShape(position, "position", ["batch", ("time", x.shape[1])])
        sin, cos = self._SinCos(position[..., None], self._Frequencies())
        # Products that broadcast over the heads, which lie between other axes, are slow.
        heads = [1, 1, shapes.GetShape(x)[2], 1]
        sin, cos = (tf.tile(tf.concat(pair, -1), heads) for pair in ([-sin, sin], [cos, cos]))
        first, second = tf.split(x, 2, axis=-1)
        return x * cos + tf.concat([second, first], -1) * sin

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, position: Shape | None = None) -> NestedMap:
        return NestedMap(flops=inputs.size * _FLOPS_PER_ELEMENT, out_shapes=(inputs,))
