"""SpecAugment (Park et al., 2019 and 2020)."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams, shapes
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers import bernoulli
from lingo.core.params import Count, NonNegative, ParamsError, Probability, UnusedParams
from lingo.core.params.nested_map import NestedMap

__all__ = ["SpectrumAugmenter"]

_FLOPS_PER_ELEMENT = 5
_Bound = Literal["static", "dynamic"]


class _Policy(NamedTuple):
    """One domain's value of each param of the same name."""

    freq_mask_max_bins: int
    freq_mask_count: int
    time_mask_max_frames: int
    time_mask_count: int
    time_mask_max_ratio: float
    use_dynamic_time_mask_max_frames: bool
    time_masks_per_frame: float
    time_warp_max_frames: int
    time_warp_max_ratio: float
    time_warp_bound: str


class SpectrumAugmenter(BaseLayer):
    """Warps a spectrogram in time, and zeroes spans of its frames and bands of its bins.

    Each param but `domain_ids` is one value, or a list with one for each domain. In evaluation the
    layer does nothing. With `random_seed`, the masks of step 0 are Lingvo's first, and so are those
    of a call outside any step.
    """

    class Params(BaseLayer.Params):
        freq_mask_max_bins: Count | list[Count] = 15
        """A band is narrower than this many bins. 0 masks none."""
        freq_mask_count: Count | list[Count] = 1
        """How many bands."""
        time_mask_max_frames: Count | list[Count] = 50
        """A span is shorter than this many frames. 0 masks none."""
        time_mask_count: Count | list[Count] = 1
        """How many spans."""
        time_mask_max_ratio: Probability | list[Probability] = 1.0
        """A span is cut to this share of its utterance."""
        use_dynamic_time_mask_max_frames: bool | list[bool] = False
        """Limits a span by `time_mask_max_ratio` of its utterance, and not by
        `time_mask_max_frames`."""
        time_masks_per_frame: NonNegative | list[NonNegative] = 0.0
        """If positive, how many spans there are for each frame, up to `time_mask_count`."""
        time_warp_max_frames: Count | list[Count] = 0
        """The warp moves one frame by at most this many, and stretches both sides to fit."""
        time_warp_max_ratio: Probability | list[Probability] = 0.0
        """The warp also moves its frame by at most this share of the utterance. 0 warps nothing."""
        time_warp_bound: _Bound | list[_Bound] = "static"
        """With `dynamic`, only that share limits the warp."""
        domain_ids: list[int] = [0]
        """The domains that have a policy. If there are several, any other passes unchanged."""

        def _UnusedParams(self) -> UnusedParams:
            def AreSet(*names: str) -> list[str]:
                """Returns the names of the params that are neither 0 nor False in some domain."""
                return [name for name in names if np.any(self.Get(name))]

            if len(keys := AreSet("freq_mask_count", "freq_mask_max_bins")) < 2:
                yield keys, "no band is masked. Set both freq_mask_count and freq_mask_max_bins."

            widths = AreSet("time_mask_max_frames", "use_dynamic_time_mask_max_frames")
            if not (widths and AreSet("time_mask_count")):
                keys = widths + AreSet(
                    "time_mask_count", "time_mask_max_ratio", "time_masks_per_frame"
                )
                yield keys, "no span is masked. Set both time_mask_count and time_mask_max_frames."
            elif np.all(self.use_dynamic_time_mask_max_frames):
                yield (
                    AreSet("time_mask_max_frames"),
                    "use_dynamic_time_mask_max_frames puts time_mask_max_ratio in its place.",
                )

            is_dynamic = np.asarray(self.time_warp_bound) == "dynamic"
            keys = AreSet("time_warp_max_frames", "time_warp_max_ratio")
            if not AreSet("time_warp_max_ratio"):
                yield [*keys, "time_warp_bound"], "nothing is warped. Set time_warp_max_ratio."
            elif is_dynamic.all():
                yield (
                    AreSet("time_warp_max_frames"),
                    "time_warp_bound is dynamic. Set it to static.",
                )
            elif len(keys) < 2 and not is_dynamic.any():
                yield keys, "nothing is warped. Set time_warp_max_frames."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, count = self.params, len(params.domain_ids)
        if not count or len(set(p.domain_ids)) < count:
            raise ParamsError(f"domain_ids must be distinct ids, at least one, not {p.domain_ids}.")
        columns = []
        for name in _Policy._fields:
            value = p.Get(name)
            columns.append(value if isinstance(value, (list, tuple)) else [value] * count)
            if len(columns[-1]) != count:
                raise ParamsError(f"{name} has {len(value)} values, but domain_ids has {count}.")
        self._policies = [_Policy(*row) for row in zip(*columns, strict=True)]

    def FProp(
        self,
        theta: NestedMap,
        inputs: tf.Tensor,
        paddings: tf.Tensor,
        domain_ids: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Augments `[batch, time, bins, channels]`. Returns that, and `paddings` as they were.

        Args:
            theta: Unused.
            inputs: The spectrograms.
            paddings: `[batch, time]`, with the padding last. Only time masks and the warp read it.
            domain_ids: `[batch, time]` or `[batch, 1]`. A single policy does not read them.
        """
        inputs = self.CheckInput(inputs, "inputs", ["batch", "time", "bins", "channels"])
        if self.do_eval:
            return inputs, paddings
        if len(self._policies) == 1:
            return self._Augment(self._policies[0], inputs, paddings), paddings
        if domain_ids is None:
            raise shapes.InputError("it has several domains, so FProp needs domain_ids.")
        ids = self._CheckShape(domain_ids, "domain_ids", [("batch", inputs.shape[0]), "time"], None)
        outputs = inputs
        for domain, policy in zip(self.params.domain_ids, self._policies, strict=True):
            is_chosen = tf.equal(tf.cast(ids, tf.int64), domain)[:, :, None, None]
            outputs = tf.where(is_chosen, self._Augment(policy, inputs, paddings), outputs)
        return outputs, paddings

    def _Augment(self, policy: _Policy, x: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
        batch, time, bins = shapes.GetShape(x, 3)
        zero = tf.zeros([], x.dtype)

        def Lengths() -> tf.Tensor:
            axes = [("batch", x.shape[0]), ("time", x.shape[1])]
            is_real = self.CheckPaddings(paddings, "paddings", axes) < 0.5
            return tf.reduce_sum(tf.cast(is_real, tf.float32), 1, keepdims=True)

        is_static = policy.time_warp_bound == "static"
        if policy.time_warp_max_ratio and (policy.time_warp_max_frames or not is_static):
            lengths = Lengths()
            max_shift = policy.time_warp_max_ratio * lengths
            if is_static:
                max_shift = tf.minimum(max_shift, policy.time_warp_max_frames)
            x = _WarpTime(x, lengths, max_shift, bernoulli.Uniform([2, batch, 1], self.NextSeed()))

        is_dynamic = policy.use_dynamic_time_mask_max_frames
        if policy.time_mask_count and (policy.time_mask_max_frames or is_dynamic):
            lengths = Lengths()
            for_width, for_start = self._Draws(batch, policy.time_mask_count)
            max_width = policy.time_mask_max_ratio * lengths
            widths = for_width * (max_width if is_dynamic else policy.time_mask_max_frames)
            widths = tf.floor(tf.minimum(widths, max_width))
            if policy.time_masks_per_frame:
                numbers = tf.range(policy.time_mask_count, dtype=tf.float32)
                widths = tf.where(numbers < policy.time_masks_per_frame * lengths, widths, 0)
            x = tf.where(_SpanMask(widths, for_start, lengths, time)[:, :, None, None], zero, x)

        if policy.freq_mask_count and policy.freq_mask_max_bins:
            for_width, for_start = self._Draws(batch, policy.freq_mask_count)
            num_bins = tf.cast(bins, tf.float32)
            widths = tf.minimum(tf.floor(for_width * policy.freq_mask_max_bins), num_bins)
            x = tf.where(_SpanMask(widths, for_start, num_bins, bins)[:, None, :, None], zero, x)
        return x

    def _Draws(self, batch: int | tf.Tensor, count: int) -> list[tf.Tensor]:
        """Two `[batch, count]` uniform draws: for the masks' widths, and for their starts."""
        seeds, fixed_seed = [self.NextSeed(), self.NextSeed()], self.params.random_seed
        if fixed_seed is not None:
            lingvo_seeds = fixed_seed + 1, 2 * fixed_seed
            seeds = list(map(random_streams.MatchLingvoAtStepZero, seeds, lingvo_seeds))
        return [bernoulli.Uniform([batch, count], seed) for seed in seeds]

    @classmethod
    def FPropMeta(
        cls, p: Params, inputs: Shape, paddings: Shape, domain_ids: Shape | None = None
    ) -> NestedMap:
        flops = inputs.size * _FLOPS_PER_ELEMENT * len(p.domain_ids)
        return NestedMap(flops=flops, out_shapes=(inputs, paddings))


def _SpanMask(widths: tf.Tensor, draws: tf.Tensor, length: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Returns a `[batch, size]` mask of spans that lie at random within the first `length` steps.

    `widths` and the uniform `draws` that place the spans are `[batch, count]`.
    """
    starts = tf.floor(draws * (length - widths + 1))
    offsets = tf.cast(tf.range(size), tf.float32) - starts[:, :, None]
    return tf.reduce_any((offsets >= 0) & (offsets < widths[:, :, None]), axis=1)


def _WarpTime(
    x: tf.Tensor, lengths: tf.Tensor, max_shift: tf.Tensor, draws: tf.Tensor
) -> tf.Tensor:
    """Moves one inner frame by up to `max_shift`, and stretches both sides to fit.

    The first frame, the last frame and the padding stay where they are.
    """
    last = lengths - 1
    origin = 1 + draws[0] * (last - 2)
    target = tf.minimum(tf.maximum(origin + (2 * draws[1] - 1) * max_shift, 1), last - 1)
    here = tf.cast(tf.range(shapes.GetShape(x)[1]), tf.float32)[None]
    before = here * origin / tf.maximum(target, 1)
    after = last - (last - here) * (last - origin) / tf.maximum(last - target, 1)
    source = tf.where((here < last) & (last >= 2), tf.where(here < target, before, after), here)
    low, high = (
        tf.gather(x, tf.cast(whole(source), tf.int32), batch_dims=1)
        for whole in (tf.floor, tf.math.ceil)
    )
    return low + tf.cast(source - tf.floor(source), x.dtype)[:, :, None, None] * (high - low)
