"""A small residual network (He et al., 2016)."""

from __future__ import annotations

import tensorflow as tf

from lingo.core import layers
from lingo.core.base.layer import BaseLayer
from lingo.core.layers import activations
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap

__all__ = ["ResNet", "ResidualBlock"]

# The moving statistics must settle within a run of a few hundred steps.
_CONVOLUTION = layers.Conv2DLayer.Params(bn_decay=0.9)


def _Convolution(
    template: layers.Conv2DLayer.Params, size: int, dims: tuple[int, int], stride: int
) -> layers.Conv2DLayer.Params:
    return template.Copy().Set(filter_shape=(size, size, *dims), filter_stride=(stride, stride))


class ResidualBlock(BaseLayer):
    """Two 3x3 convolutions, added to the input, which is projected if its shape differs."""

    class Params(BaseLayer.Params):
        input_dim: Size = 0
        """The channels that come in."""
        output_dim: Size = 0
        """The channels that go out."""
        stride: Size = 1
        """Divides the height and width."""
        conv_tpl: layers.Conv2DLayer.Params = _CONVOLUTION
        """Each convolution, with its batch norm and activation."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        dims, linear = (p.input_dim, p.output_dim), p.conv_tpl.Copy().Set(activation="NONE")
        self.CreateChild("first", _Convolution(p.conv_tpl, 3, dims, p.stride))
        self.CreateChild("second", _Convolution(linear, 3, (p.output_dim, p.output_dim), 1))
        if p.stride > 1 or p.input_dim != p.output_dim:
            self.CreateChild("shortcut", _Convolution(linear, 1, dims, p.stride))

    def FProp(self, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
        """`[batch, height, width, input_dim]` to `[batch, height / stride, ..., output_dim]`."""
        change, _ = self.first.FProp(theta.first, inputs)
        change, _ = self.second.FProp(theta.second, change)
        if "shortcut" in theta:
            inputs, _ = self.shortcut.FProp(theta.shortcut, inputs)
        return activations.GetFn(self.params.conv_tpl.activation)(inputs + change)


class ResNet(BaseLayer):
    """A convolution, then stages of residual blocks, each of which halves the height and width."""

    class Params(BaseLayer.Params):
        input_dim: Size = 3
        """The pictures' channels."""
        stem_dim: Size = 16
        """The channels of the first convolution."""
        stem_stride: Size = 1
        """The stride of the first convolution. A larger one makes large pictures cheap."""
        stage_dims: list[Size] = [32, 64, 128]
        """The channels of each stage."""
        blocks_per_stage: Size = 1
        """How many blocks a stage has."""
        conv_tpl: layers.Conv2DLayer.Params = _CONVOLUTION
        """Each convolution, with its batch norm and activation."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        size, dim = 2 * p.stem_stride + 1, p.stem_dim
        self.CreateChild("stem", _Convolution(p.conv_tpl, size, (p.input_dim, dim), p.stem_stride))
        blocks = []
        for stage, stage_dim in enumerate(p.stage_dims):
            for index in range(p.blocks_per_stage):
                block = ResidualBlock.Params(
                    name=f"stage{stage}_{index}", conv_tpl=p.conv_tpl.Copy()
                )
                blocks.append(
                    block.Set(input_dim=dim, output_dim=stage_dim, stride=1 if index else 2)
                )
                dim = stage_dim
        self.CreateChildren("blocks", blocks)

    def FProp(self, theta: NestedMap, images: tf.Tensor) -> tf.Tensor:
        """`[batch, height, width, input_dim]` to feature maps with the last stage's channels."""
        maps, _ = self.stem.FProp(theta.stem, images)
        for index, block in enumerate(self.blocks):
            maps = block.FProp(theta.blocks[index], maps)
        return maps
