"""Max and average pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import shapes, tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers import spatial
from lingo.core.params import ParamsError, Size
from lingo.core.params.nested_map import NestedMap


class PoolingLayer(BaseLayer):
    """Takes the maximum or the mean of each window: 1D, 2D or 3D, by the length of `window_shape`.

    The first spatial axis is time. Padded frames are left out, whatever they hold.
    """

    class Params(BaseLayer.Params):
        window_shape: tuple[Size, ...] = (0, 0)
        """The window's size along each spatial axis."""
        window_stride: tuple[Size, ...] = (0, 0)
        """The step between windows along each spatial axis."""
        pooling_type: Literal["MAX", "AVG"] = "MAX"
        """What to take of each window."""
        padding_algorithm: Literal["SAME", "VALID"] = "SAME"
        """SAME gives `ceil(size / stride)` outputs, and VALID only those of whole windows."""
        data_format: spatial.DataFormat = "NHWC"
        """NHWC for channels last, NCHW for channels on axis 1."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if len(p.window_shape) != len(p.window_stride) or not 1 <= len(p.window_shape) <= 3:
            raise ParamsError(
                f"window_shape {p.window_shape} and window_stride {p.window_stride} must have the "
                "same length, of 1 to 3."
            )

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        """Pools `[batch, time, ..., channels]`, or NCHW alike.

        Given `[batch, time]` paddings, it returns the outputs' paddings too.
        """
        p = self.params
        axes = spatial.InputAxes(p.data_format, len(p.window_shape), None)
        inputs = self.CheckInput(inputs, "inputs", axes)
        out_shape = self.OutShape(inputs.shape)
        x = spatial.ToChannelsLast(inputs, p.data_format)
        x = spatial.ToKernelDtype(x, in_onednn=p.pooling_type == "MAX" and x.shape.rank < 5)
        if paddings is None:
            x = self._Pool(x)
        else:
            frames = [("batch", x.shape[0]), ("time", x.shape[1])]
            x, paddings = self._PoolPadded(x, self.CheckPaddings(paddings, "paddings", frames))
        outputs = spatial.FromChannelsLast(tf.cast(x, inputs.dtype), p.data_format)
        outputs.set_shape(out_shape)
        return outputs if paddings is None else (outputs, paddings)

    def OutShape(self, in_shape: Iterable[int | None]) -> list[int | None]:
        """The shape of the outputs for inputs of this one. None is an unknown size."""
        return _OutShape(self.params, in_shape)

    def _Pool(self, x: tf.Tensor) -> tf.Tensor:
        p = self.params
        kernel = tf.nn.max_pool if p.pooling_type == "MAX" else tf.nn.avg_pool
        if len(p.window_shape) == 3 and x.dtype == tf.float64:
            return _PoolVolumeByPlanes(
                kernel, x, p.window_shape, p.window_stride, p.padding_algorithm
            )
        data_format = spatial.CHANNELS_LAST[len(p.window_shape)]
        return kernel(x, p.window_shape, p.window_stride, p.padding_algorithm, data_format)

    def _PoolPadded(self, x: tf.Tensor, paddings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Pools only the unpadded frames, and returns the outputs and their paddings."""
        p = self.params
        along_time = p.window_shape[0], p.window_stride[0], p.padding_algorithm
        if p.pooling_type == "MAX":
            x = self._Pool(tensors.ApplyPadding(paddings, x, x.dtype.min))
        else:
            real_share = tf.nn.avg_pool1d(1 - tf.cast(paddings, x.dtype)[:, :, None], *along_time)
            for _ in p.window_shape[1:]:
                real_share = real_share[..., None]
            x = tf.math.divide_no_nan(self._Pool(tensors.ApplyPadding(paddings, x)), real_share)
        out_paddings = spatial.OutPaddings(paddings, *along_time)
        return tensors.ApplyPadding(out_paddings, x), out_paddings

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        outputs = Shape(_OutShape(p, inputs))
        batch, (time, *_), _ = spatial.SplitShape(p.data_format, outputs)
        out_shapes = (outputs,) if paddings is None else (outputs, Shape([batch, time]))
        return NestedMap(flops=outputs.size * math.prod(p.window_shape), out_shapes=out_shapes)


class GlobalPoolingLayer(BaseLayer):
    """Takes the maximum or the mean of each channel, over all frames that are not padded."""

    class Params(BaseLayer.Params):
        pooling_type: Literal["MAX", "AVG"] = "MAX"
        """What to take."""

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Pools `[batch, time, width, channels]`, which has `[batch, time]` paddings.

        Returns `[batch, 1, 1, channels]` and `[batch, 1]` paddings or None. A row that is all
        padding gives a padded 0.
        """
        inputs = self.CheckInput(inputs, "inputs", ["batch", "time", "width", "channels"])
        x, is_max = tensors.Widen(inputs), self.params.pooling_type == "MAX"
        pool = tf.reduce_max if is_max else tf.reduce_mean
        if paddings is None:
            return tf.cast(pool(x, [1, 2], keepdims=True), inputs.dtype), None
        frames = [("batch", x.shape[0]), ("time", x.shape[1])]
        paddings = self.CheckPaddings(paddings, "paddings", frames)
        x = tensors.ApplyPadding(paddings, x, x.dtype.min if is_max else 0)
        x = pool(x, [1, 2], keepdims=True)
        if not is_max:
            real_share = tf.reduce_mean(1 - tf.cast(paddings, x.dtype), 1)
            x = tf.math.divide_no_nan(x, real_share[:, None, None, None])
        out_paddings = tf.reduce_min(paddings, 1, keepdims=True)
        return tf.cast(tensors.ApplyPadding(out_paddings, x), inputs.dtype), out_paddings


def _OutShape(p: PoolingLayer.Params, in_shape: Iterable[Any]) -> list[Any]:
    batch, sizes, channels = spatial.SplitShape(p.data_format, in_shape)
    out_sizes = spatial.OutSizes(sizes, p.window_shape, p.window_stride, p.padding_algorithm)
    return spatial.Arrange(p.data_format, batch, out_sizes, channels)


def _PoolVolumeByPlanes(
    kernel: Callable[..., tf.Tensor],
    x: tf.Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    padding: str,
) -> tf.Tensor:
    """Pools a volume within each plane and then across planes, for dtypes with no 3D kernel."""
    batch, depth, *plane = shapes.GetShape(x)
    x = kernel(tf.reshape(x, [batch * depth, *plane]), window[1:], strides[1:], padding)
    _, height, width, channels = shapes.GetShape(x)
    x = tf.reshape(x, [batch, depth, height * width, channels])
    x = kernel(x, [window[0], 1], [strides[0], 1], padding)
    return tf.reshape(x, [batch, shapes.GetShape(x)[1], height, width, channels])
