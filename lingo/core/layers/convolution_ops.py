"""Convolution over one to three axes: the one implementation under every convolutional layer.

Inputs are channels-last. Cases for which some device has no forward or backward kernel are
rewritten into those that every device has: plain 2D or 3D convolution, and 2D depthwise convolution
with equal strides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import compilation, precision, shapes
from lingo.core.devices import sharding
from lingo.core.layers import spatial


def Convolve(
    inputs: tf.Tensor,
    filters: tf.Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: spatial.Padding,
    *,
    depthwise: bool = False,
) -> tf.Tensor:
    """Slides `[*window, in, out]` filters over `[batch, *sizes, in]`.

    With `depthwise` (1D and 2D), each input channel has `out` filters of its own, and the result
    has `in * out` channels.
    """
    *window, in_channels, out_channels = filters.shape
    spans = spatial.Spans(window, dilations)
    out_sizes = spatial.OutSizes(inputs.shape[1:-1], spans, strides, padding)
    x = spatial.ToKernelDtype(inputs, in_onednn=not depthwise)
    filters = tf.cast(filters, x.dtype)
    ones = [1] * len(window)
    if _IsStridedPointwise(window, strides):
        x, strides = _Subsample(x, strides), ones

    def Kernel(x: tf.Tensor, strides: Sequence[int], padding: str) -> tf.Tensor:
        if len(window) == 3 and precision.IsCpu(x.device):
            if padding == "SAME" and not _KernelPadsQuickly(x, window, strides):
                x, padding = _Pad(x, window, strides, padding), "VALID"
            if not _HasOneDnn():
                return _ConvolveBySlices(x, filters, strides)
        if not depthwise:
            layout = spatial.CHANNELS_LAST[len(window)]
            return _OnTwoOrMore(
                lambda x: tf.nn.convolution(x, filters, strides, padding, layout), x
            )
        steps = [1, strides[0], strides[0], 1]
        if len(window) == 2:
            return tf.nn.depthwise_conv2d(x, filters, steps, padding)
        rows = tf.nn.depthwise_conv2d(tf.expand_dims(x, 1), filters[None], steps, padding)
        return tf.squeeze(rows, 1)

    is_dilated = spans != window
    has_strided_kernel = not is_dilated and not (depthwise and len(set(strides)) > 1)
    if padding in ("CAUSAL", "CENTERED") or (padding == "SAME" and not has_strided_kernel):
        x, padding = _Pad(x, spans, strides, padding), "VALID"
    if has_strided_kernel:
        outputs = Kernel(x, strides, padding)
    else:
        # Most CPU kernels lack the gradient of a dilated convolution, and none reliably supports a
        # dilation together with a stride.
        outputs = tf.nn.with_space_to_batch(
            x, dilations, "VALID", lambda x, *_, **__: Kernel(x, ones, "VALID")
        )
        outputs = _Subsample(outputs, strides)
    channels = in_channels * out_channels if depthwise else out_channels
    outputs.set_shape([inputs.shape[0], *out_sizes, channels])
    return tf.cast(outputs, inputs.dtype)


def ConvolveTransposed(
    inputs: tf.Tensor,
    filters: tf.Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Literal["SAME", "VALID"],
) -> tf.Tensor:
    """The adjoint of `Convolve`: spreads `[batch, *sizes, in]` by `[*window, in, out]` filters."""
    x = spatial.ToKernelDtype(inputs)
    filters = tf.linalg.matrix_transpose(_Dilate(tf.cast(filters, x.dtype), dilations))
    if _IsStridedPointwise(filters.shape[:-2], strides):  # Zero taps do not change the result.
        filters = tf.pad(filters, [[0, int(step > 1)] for step in (*strides, 1, 1)])
    *spans, out_channels, _ = filters.shape

    def Kernel(x: tf.Tensor) -> tf.Tensor:
        batch, *sizes, _ = shapes.GetShape(x)
        shape = [batch, *TransposedSizes(sizes, spans, strides, padding), out_channels]
        outputs = tf.nn.conv_transpose(
            x, filters, shape, list(strides), padding, spatial.CHANNELS_LAST[len(spans)]
        )
        outputs.set_shape([size if isinstance(size, int) else None for size in shape])
        return outputs

    # Its gradient is a convolution, which would be slow for a single example.
    return tf.cast(_OnTwoOrMore(Kernel, x), inputs.dtype)


def TransposedSizes(
    sizes: Sequence[Any], spans: Sequence[int], strides: Sequence[int], padding: str
) -> list[Any]:
    """The spatial sizes that `ConvolveTransposed` makes of these. None stays None."""
    return [
        None if size is None else size * stride + (padding == "VALID") * max(span - stride, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    ]


def _HasOneDnn() -> bool:
    # No public API says whether oneDNN is on.
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def _OnTwoOrMore(convolve: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Returns `convolve(x)`. Where one example is slower than two, it convolves that one twice.

    With AVX2 alone, oneDNN has only its reference kernel for a 1D or 2D convolution of a single
    example, which is some 300 times slower.
    """
    may_be_single = x.shape[0] in (1, None) and x.shape.rank < 5
    is_run_by_this_cpu = precision.IsCpu(x.device) and not (
        compilation.IsCompiling() or compilation.IsExporting() or sharding.IsOnMesh()
    )
    has_only_avx2 = {"avx2", "avx512f"} & precision.CpuFlags() == {"avx2"}
    if not (may_be_single and is_run_by_this_cpu and has_only_avx2 and _HasOneDnn()):
        return convolve(x)
    batch = shapes.GetShape(x)[0]
    copies = 2 if isinstance(batch, int) else tf.where(tf.equal(batch, 1), 2, 1)
    # Padding would not do: oneDNN fuses it with the convolution, which pads only the other axes.
    return convolve(tf.tile(x, [copies, *[1] * (x.shape.rank - 1)]))[:batch]


def _KernelPadsQuickly(x: tf.Tensor, window: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a CPU's 3D kernel had better add the zeros of SAME padding itself.

    Without AVX-512, oneDNN's filter gradient is a hundred times slower if it has to pad.
    """
    sizes = zip(x.shape[1:-1], window, strict=True)
    is_usual = max(strides) == 1 and all((size or 0) >= span for size, span in sizes)
    return is_usual and _HasOneDnn() and "avx512f" in precision.CpuFlags()


def _ConvolveBySlices(x: tf.Tensor, filters: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
    """A VALID 3D convolution as a 2D one, with depth in the batch and its taps among the channels.

    Without oneDNN, the gradients of a CPU's 3D kernel are several times slower, above all with few
    channels or a stride.
    """
    *window, in_channels, out_channels = filters.shape
    count = shapes.GetShape(x)[1] - window[0] + 1
    taps = [x[:, tap : tap + count : strides[0]] for tap in range(window[0])]
    batch, depth, *sizes, _ = shapes.GetShape(taps[0])
    slices = tf.reshape(tf.concat(taps, -1), [batch * depth, *sizes, window[0] * in_channels])
    outputs = tf.nn.conv2d(slices, tf.concat(tf.unstack(filters), 2), list(strides[1:]), "VALID")
    return tf.reshape(outputs, [batch, depth, *shapes.GetShape(outputs)[1:3], out_channels])


def _IsStridedPointwise(window: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether oneDNN would use its strided 1x1 kernel, whose filter gradient is at times wrong."""
    return max(window) == 1 and max(strides) > 1


def _Subsample(x: tf.Tensor, strides: Sequence[int]) -> tf.Tensor:
    return x[:, *(slice(None, None, step) for step in strides)] if max(strides) > 1 else x


def _Pad(x: tf.Tensor, spans: Sequence[int], strides: Sequence[int], padding: str) -> tf.Tensor:
    """Pads `x` so that a VALID convolution gives the SAME, CAUSAL or CENTERED result."""
    margins = []
    for size, span, stride in zip(shapes.GetShape(x)[1:-1], spans, strides, strict=True):
        overhang = span - 1 - (size - 1) % stride if stride > 1 else span - 1
        total = max(overhang, 0) if isinstance(overhang, int) else tf.maximum(overhang, 0)
        margins.append([total // 2, total - total // 2])
    if padding == "CAUSAL":
        margins[0] = [spans[0] - 1, 0]
    elif padding == "CENTERED":
        margins[0] = [(spans[0] - 1) // 2, spans[0] // 2]
    return tf.pad(x, [[0, 0], *margins, [0, 0]])


def _Dilate(filters: tf.Tensor, dilations: Sequence[int]) -> tf.Tensor:
    """`filters` with `rate - 1` zeros between neighbouring taps."""
    for axis, rate in enumerate(dilations):
        if rate > 1:
            taps = tf.unstack(filters, axis=axis)
            gap = [tf.zeros_like(taps[0])] * (rate - 1)
            filters = tf.stack([part for tap in taps for part in (*gap, tap)][rate - 1 :], axis)
    return filters
