"""The Vision Transformer (Dosovitskiy et al., 2021)."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.layers.activations import Activation, GatedActivation
from lingo.core.layers.attention.batch_major import TransformerAttentionLayer, TransformerLayer
from lingo.core.layers.attention.feed_forward import TransformerFeedForwardLayer
from lingo.core.layers.convolution import ConvolutionLayer
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.layers.residual import ResidualLayer
from lingo.core.layers.vision.encoder import PictureEncoder
from lingo.core.params import NonNegative, Size
from lingo.core.params.nested_map import NestedMap

_CUBIC_SLOPE = -0.75  # As in PyTorch's bicubic interpolation without antialiasing.


class VisionTransformer(PictureEncoder):
    """Transformer layers over a class token and the patches of a picture, with norms first."""

    class Params(PictureEncoder.Params):
        num_layers: Size = 0
        """The number of Transformer layers."""
        model_dim: Size = 0
        """The width of a token."""
        hidden_dim: Size = 0
        """The inner width of the feed-forward layers."""
        num_heads: Size = 0
        """The number of attention heads."""
        patch_size: Size = 16
        """The side of a patch, in pixels."""
        grid_size: Size = 14
        """The side, in patches, of the square grid that has position embeddings."""
        interpolate_positions: bool = False
        """Takes pictures of other sizes too, by bicubic interpolation of those embeddings."""
        activation: Activation | GatedActivation = "GELU"
        """The activation of the feed-forward layers."""
        epsilon: NonNegative = 1e-6
        """The epsilon of the layer norms."""
        qkv_bias: bool = True
        """Gives the queries, keys and values a bias."""
        layer_scale: bool = False
        """Learns a factor for each channel of each residual branch (Touvron et al., 2021)."""
        pool_patches: bool = False
        """The embedding has the mean of the patches after the class token, so is twice as wide."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        norm = LayerNorm.Params(input_dim=p.model_dim, direct_scale=True, epsilon=p.epsilon)
        stem = _Patches.Params(dim=p.model_dim, patch_size=p.patch_size, grid_size=p.grid_size)
        self.CreateChild("stem", stem.Set(interpolate=p.interpolate_positions))
        self.CreateChildren("blocks", [_BlockParams(p, norm)] * p.num_layers)
        self.CreateChild("pool", _Pool.Params(norm=norm, with_patches=p.pool_patches))

    @property
    def output_dim(self) -> int:
        return self.params.model_dim * (2 if self.params.pool_patches else 1)


def _BlockParams(p: VisionTransformer.Params, norm: LayerNorm.Params) -> TransformerLayer.Params:
    attention = (_ScaledAttention if p.layer_scale else TransformerAttentionLayer).Params()
    attention.Set(num_heads=p.num_heads, ln_tpl=norm.Copy())
    attention.atten_tpl.enable_per_dim_scale = False
    if not p.qkv_bias:
        attention.atten_tpl.without_bias = ["query", "key", "value"]
    feed_forward = (_ScaledFeedForward if p.layer_scale else TransformerFeedForwardLayer).Params()
    feed_forward.Set(hidden_dim=p.hidden_dim, activation=p.activation, ln_tpl=norm.Copy())
    return _Block.Params(input_dim=p.model_dim, tr_atten_tpl=attention, tr_fflayer_tpl=feed_forward)


class _Block(TransformerLayer):
    """A Transformer layer on tokens that are never padded."""

    def FProp(self, theta: NestedMap, tokens: tf.Tensor) -> tf.Tensor:  # type: ignore[override]
        return super().FProp(theta, tokens, None)[0]


class _LayerScale(ResidualLayer):
    """Multiplies each channel of the result by `layer_scale`, before the skip connection."""

    def _CreateLayerVariables(self) -> None:
        shape = [self.params.Get("input_dim")]
        self.CreateVariable("layer_scale", WeightParams(shape, WeightInit.Constant(1.0)))

    def _AddResidual(
        self, theta: NestedMap, skip: tf.Tensor, result: tf.Tensor, weight: float = 1.0
    ) -> tf.Tensor:
        return super()._AddResidual(theta, skip, result * theta.layer_scale, weight)


class _ScaledAttention(TransformerAttentionLayer, _LayerScale):
    """Attention with a layer scale."""


class _ScaledFeedForward(TransformerFeedForwardLayer, _LayerScale):
    """A feed-forward layer with a layer scale."""


class _Patches(BaseLayer):
    """Makes tokens of a picture: the class token, and then its patches row by row."""

    class Params(BaseLayer.Params):
        dim: Size = 0
        patch_size: Size = 0
        grid_size: Size = 0
        interpolate: bool = False

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, side = self.params, self.params.patch_size
        projection = ConvolutionLayer.Params(filter_shape=(side, side, 3, p.dim), bias=True)
        self.CreateChild("projection", projection.Set(filter_stride=side, padding="VALID"))
        init = WeightInit.Gaussian(0.02)
        self.CreateVariable("class_token", WeightParams([p.dim], init))
        self.CreateVariable("positions", WeightParams([1 + p.grid_size**2, p.dim], init))

    def FProp(self, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
        p = self.params
        patches = self.projection.FProp(theta.projection, inputs)
        batch, rows, columns, _ = shapes.GetShape(patches)
        tokens = tf.reshape(patches, [batch, rows * columns, p.dim])
        class_token = tf.tile(tf.reshape(theta.class_token, [1, 1, p.dim]), [batch, 1, 1])
        return tf.concat([class_token, tokens], axis=1) + self._Positions(theta, rows, columns)

    def _Positions(self, theta: NestedMap, rows: int, columns: int) -> tf.Tensor:
        """Returns the position embeddings of the class token and of `rows` x `columns` patches."""
        p, grid = self.params, self.params.grid_size
        if not isinstance(rows, int) or not isinstance(columns, int):
            raise InputError(
                "the height and width of the pictures must be known when it is traced."
            )
        if rows == columns == grid:
            return theta.positions
        if not p.interpolate:
            side = grid * p.patch_size
            raise InputError(
                f"the pictures must be {side}x{side}. For another size, set the encoder's "
                "interpolate_positions."
            )
        down, across = (
            tf.constant(_CubicWeights(grid, size), self.fprop_dtype) for size in (rows, columns)
        )
        table = tf.matmul(down, tf.reshape(theta.positions[1:], [grid, grid * p.dim]))
        table = tf.matmul(across, tf.reshape(table, [rows, grid, p.dim]))
        return tf.concat([theta.positions[:1], tf.reshape(table, [-1, p.dim])], axis=0)


def _CubicWeights(old_size: int, new_size: int) -> np.ndarray:
    """The `[new_size, old_size]` matrix of cubic convolution (Keys, 1981). The edges repeat."""
    weights = np.zeros([new_size, old_size])
    for index in range(new_size):
        centre = (index + 0.5) * old_size / new_size - 0.5
        for tap in range(math.floor(centre) - 1, math.floor(centre) + 3):
            x, a = abs(centre - tap), _CUBIC_SLOPE
            weight = (a + 2) * x**3 - (a + 3) * x**2 + 1 if x <= 1 else a * (x - 1) * (x - 2) ** 2
            weights[index, min(max(tap, 0), old_size - 1)] += weight
    return weights


class _Pool(BaseLayer):
    """Normalises the tokens, and gives the class token, perhaps with the mean of the patches."""

    class Params(BaseLayer.Params):
        norm: LayerNorm.Params = LayerNorm.Params()
        with_patches: bool = False

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("norm", self.params.norm)

    def FProp(self, theta: NestedMap, tokens: tf.Tensor) -> tf.Tensor:
        if not self.params.with_patches:
            return self.norm.FProp(theta.norm, tokens[:, 0])
        tokens = self.norm.FProp(theta.norm, tokens)
        return tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, 1:], axis=1)], axis=1)
