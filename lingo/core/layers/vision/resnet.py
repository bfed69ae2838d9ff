"""The residual network for ImageNet (He et al., 2016), as PyTorch's libraries lay it out."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.layers.convolution import ConvolutionLayer
from lingo.core.layers.normalization import BatchNormLayer
from lingo.core.layers.pooling import PoolingLayer
from lingo.core.layers.vision.encoder import PictureEncoder
from lingo.core.params import ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

BOTTLENECK_REDUCTION = 4
"""A bottleneck's inner convolutions are this many times narrower than its output."""


class ResNetEncoder(PictureEncoder):
    """A 7x7 convolution and max pooling, stages of residual blocks, and the mean of the last maps.

    It is for tuning a published network: batch norm uses its stored statistics in training too.
    """

    class Params(PictureEncoder.Params):
        stem_dim: Size = 64
        """The channels of the first convolution."""
        stage_dims: list[Size] = [256, 512, 1024, 2048]
        """The channels of each stage."""
        stage_depths: list[Size] = [3, 4, 6, 3]
        """The number of blocks in each stage."""
        bottleneck: bool = True
        """A block has convolutions of 1x1, 3x3 and 1x1, and not two of 3x3."""
        stride_in_1x1: bool = False
        """A bottleneck has its stride in the first convolution, and not in the second."""
        stride_first_stage: bool = False
        """The first stage halves the height and width, as each later one does."""

        def _UnusedParams(self) -> UnusedParams:
            if not self.bottleneck:
                yield ["stride_in_1x1"], "the blocks are no bottlenecks."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if not p.stage_dims or len(p.stage_dims) != len(p.stage_depths):
            raise ParamsError("stage_dims and stage_depths must have an entry for each stage.")
        self.CreateChild("stem", _Stem.Params(conv=_Conv(7, 3, p.stem_dim, 2)))
        self.CreateChildren("blocks", BlockParams(p))
        self.CreateChild("pool", _MeanOfMaps.Params())

    @property
    def output_dim(self) -> int:
        return self.params.stage_dims[-1]


def BlockParams(p: ResNetEncoder.Params) -> list[_Block.Params]:
    """The params of each block, stage after stage."""
    blocks, input_dim = [], p.stem_dim
    for stage, (dim, depth) in enumerate(zip(p.stage_dims, p.stage_depths, strict=True)):
        for index in range(depth):
            stride = 2 if index == 0 and (stage > 0 or p.stride_first_stage) else 1
            block = _Block.Params(convs=_Branch(p, input_dim, dim, stride))
            if stride > 1 or input_dim != dim:
                block.shortcut = _Conv(1, input_dim, dim, stride, relu=False)
            blocks.append(block)
            input_dim = dim
    return blocks


def _Branch(
    p: ResNetEncoder.Params, input_dim: int, dim: int, stride: int
) -> list[_NormedConvolution.Params]:
    """Returns the convolutions of a block's residual branch: two, or a bottleneck's three."""
    if not p.bottleneck:
        return [_Conv(3, input_dim, dim, stride), _Conv(3, dim, dim, 1, relu=False)]
    inner = dim // BOTTLENECK_REDUCTION
    first_stride, second_stride = (stride, 1) if p.stride_in_1x1 else (1, stride)
    return [
        _Conv(1, input_dim, inner, first_stride),
        _Conv(3, inner, inner, second_stride),
        _Conv(1, inner, dim, 1, relu=False),
    ]


def _Conv(
    size: int, input_dim: int, output_dim: int, stride: int, *, relu: bool = True
) -> _NormedConvolution.Params:
    shape = (size, size, input_dim, output_dim)
    return _NormedConvolution.Params(filter_shape=shape, stride=stride, relu=relu)


def _Padded(maps: tf.Tensor, margin: int) -> tf.Tensor:
    """Pads height and width equally on both sides, as PyTorch does. SAME pads the end more."""
    margins = [[0, 0], [margin, margin], [margin, margin], [0, 0]]
    return tf.pad(maps, margins) if margin else maps


class _BatchNorm(BatchNormLayer):
    """Batch norm with PyTorch's epsilon."""

    @property
    def epsilon(self) -> float:
        return 1e-5


class _NormedConvolution(BaseLayer):
    """A convolution, batch norm and perhaps ReLU."""

    class Params(BaseLayer.Params):
        filter_shape: tuple[Size, Size, Size, Size] = (0, 0, 0, 0)
        stride: Size = 1
        relu: bool = True

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        conv = ConvolutionLayer.Params(filter_shape=p.filter_shape, filter_stride=p.stride)
        self.CreateChild("conv", conv.Set(padding="VALID" if p.stride > 1 else "SAME"))
        norm = _BatchNorm.Params(dim=p.filter_shape[-1], gamma_one_init=True, freeze_bn_stats=True)
        self.CreateChild("bn", norm)

    def FProp(self, theta: NestedMap, maps: tf.Tensor) -> tf.Tensor:
        p = self.params
        if p.stride > 1:
            maps = _Padded(maps, p.filter_shape[0] // 2)
        maps = self.bn.FProp(theta.bn, self.conv.FProp(theta.conv, maps))
        return tf.nn.relu(maps) if p.relu else maps


class _Stem(BaseLayer):
    """A convolution and max pooling, each of which halves the height and width."""

    class Params(BaseLayer.Params):
        conv: _NormedConvolution.Params = _NormedConvolution.Params()

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("conv", self.params.conv)
        pool = PoolingLayer.Params(window_shape=(3, 3), window_stride=(2, 2))
        self.CreateChild("pool", pool.Set(padding_algorithm="VALID"))

    def FProp(self, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
        inputs = self.CheckInput(inputs, "inputs", ["batch", "height", "width", ("channels", 3)])
        maps = self.conv.FProp(theta.conv, inputs)
        return self.pool.FProp(theta.pool, _Padded(maps, 1))  # After ReLU, no value is below 0.


class _Block(BaseLayer):
    """Convolutions whose result is added to the input, which is projected if its shape differs."""

    class Params(BaseLayer.Params):
        convs: list[_NormedConvolution.Params] = []
        shortcut: _NormedConvolution.Params | None = None

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChildren("convs", self.params.convs)
        if self.params.shortcut:
            self.CreateChild("shortcut", self.params.shortcut)

    def FProp(self, theta: NestedMap, maps: tf.Tensor) -> tf.Tensor:
        branch = maps
        for conv, conv_theta in zip(self.convs, theta.convs, strict=True):
            branch = conv.FProp(conv_theta, branch)
        if self.params.shortcut:
            maps = self.shortcut.FProp(theta.shortcut, maps)
        return tf.nn.relu(maps + branch)


class _MeanOfMaps(BaseLayer):
    """Averages each channel over the height and width."""

    def FProp(self, theta: NestedMap, maps: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(maps, axis=[1, 2])
