"""Fully connected layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import compilation, factored, precision, shapes, tensors
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers import activations
from lingo.core.layers.activations import Activation, GatedActivation
from lingo.core.layers.dropout import DropoutLayer
from lingo.core.layers.normalization import BatchNormLayer
from lingo.core.params import ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap

SkipConnection = Literal["ResNet", "DenseNet"]

_FLOATS_IN_4_KB = 1024
_FLOATS_IN_CACHE_LINE = 16
_MIN_ROWS_TO_COPY = 1024  # With fewer rows, copying a matrix costs more than it saves.


def Project(
    x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor | None = None, *, transpose: bool = False
) -> tf.Tensor:
    """Returns `x @ w + bias`, mapping `[..., a]` to `[..., b]` with one matrix product.

    `w` is `[a, b]`, or `[b, a]` with `transpose`.
    """
    x = tf.convert_to_tensor(x)
    is_matrix = x.shape.rank == 2
    a, b = shapes.GetShape(w, 2)
    if transpose:
        a, b = b, a
    rows = precision.ForProduct(x if is_matrix else tf.reshape(x, [-1, a]))
    if factors := factored.OfMatrix(w):
        y = _AddAnyBias(factored.MatMul(rows, factors, transpose=transpose), bias)
    elif not transpose and _ThrashesCache(rows, w):
        y = _AffineWithoutThrashing(rows, precision.ForProduct(w), bias)
    else:
        y = _AddAnyBias(tf.matmul(rows, precision.ForProduct(w), transpose_b=transpose), bias)
    y = tf.cast(y, x.dtype)
    return y if is_matrix else tf.reshape(y, [*shapes.GetShape(x)[:-1], b])


def _AddAnyBias(y: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    return y if bias is None else precision.AddBias(y, precision.ForProduct(bias))


def _ThrashesCache(x: tf.Tensor, w: tf.Tensor) -> bool:
    """Whether a gradient of `x @ w` would be slow on a CPU.

    If the rows of a matrix lie a multiple of 4 KB apart, they all compete for one set of the cache.
    A product that reads across them then takes 1.5 to 2.5 times as long.
    """
    if x.dtype != tf.float32 or not precision.IsCpu(x.device) or not compilation.ShouldFuse(x):
        return False
    return _HasAlignedRows(w) or _NeedsPadding(x)


def _HasAlignedRows(matrix: tf.Tensor) -> bool:
    """Whether the rows of a float32 matrix lie a multiple of 4 KB apart."""
    return matrix.shape[1] is not None and matrix.shape[1] % _FLOATS_IN_4_KB == 0


def _NeedsPadding(x: tf.Tensor) -> bool:
    """Whether `WeightGradient` pads the rows of `x`. The kernels for AVX-512 do not need that."""
    if x.dtype != tf.float32 or not precision.IsCpu(x.device) or "avx512f" in precision.CpuFlags():
        return False
    return _HasAlignedRows(x) and (x.shape[0] or 0) >= _MIN_ROWS_TO_COPY


def _AffineWithoutThrashing(x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    """Returns `x @ w + bias`, whose gradient avoids the products that `_ThrashesCache`."""

    @compilation.CustomGradient
    def Affine(x: tf.Tensor, w: tf.Tensor, bias: tf.Tensor | None = None) -> Any:
        def Gradient(dy: tf.Tensor) -> list[tf.Tensor]:
            dbias = [] if bias is None else [tf.raw_ops.BiasAddGrad(out_backprop=dy)]
            return [_InputGradient(w, dy), WeightGradient(x, dy), *dbias]

        return _AddAnyBias(tf.matmul(x, w), bias), Gradient

    return Affine(x, w) if bias is None else Affine(x, w, precision.ForProduct(bias))


def _InputGradient(w: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """Returns `dy @ wᵀ`."""
    if not _HasAlignedRows(w):
        return tf.matmul(dy, w, transpose_b=True)
    if dy.shape[0] >= _MIN_ROWS_TO_COPY:
        return tf.matmul(dy, _Materialized(tf.transpose(w)))
    # A batch of products has another kernel, which reads `w` in blocks.
    return tf.squeeze(tf.matmul(dy[None], w[None], transpose_b=True), 0)


def WeightGradient(x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    """Returns `xᵀ @ dy`. Rows that would compete for a CPU's cache are first padded apart."""
    if not (_NeedsPadding(x) or _NeedsPadding(dy)):
        return precision.MatMul(x, dy, transpose_a=True)
    margins = [[0, 0], [0, _FLOATS_IN_CACHE_LINE]]
    padded = [tf.pad(each, margins) if _NeedsPadding(each) else each for each in (x, dy)]
    return tf.matmul(*padded, transpose_a=True)[: x.shape[1], : dy.shape[1]]


@compilation.CustomGradient
def _Materialized(x: tf.Tensor) -> Any:
    """Returns `x`, but keeps TensorFlow from folding the op that made it into the next one."""
    return tf.raw_ops.Snapshot(input=x), lambda dy: dy  # That op has no gradient of its own.


class ProjectionLayer(BaseLayer):
    """A product, then optionally a bias, batch norm and an activation. Padded outputs are 0."""

    class Params(BaseLayer.Params):
        input_dim: Size = 0
        """The width of the inputs."""
        output_dim: Size = 0
        """The width of the outputs."""
        activation: Activation | GatedActivation = "RELU"
        """The activation. A gated one makes the weights twice as wide."""
        has_bias: bool = False
        """Adds the bias `b`."""
        bias_init: float = 0.0
        """Where the bias starts."""
        batch_norm: bool | None = None
        """Normalises before the activation. None does not."""
        bn_params: BatchNormLayer.Params = BatchNormLayer.Params()
        """The template of that batch norm."""
        weight_norm: bool = False
        """Gives each column of `w` the length 1 + `g` (Salimans and Kingma, 2016)."""
        affine_last: bool = False
        """Puts batch norm and the activation before the product."""
        enable_vn: bool = False
        """Lets `vn` add its noise to `w`."""

        _OMITTED_IF_DEFAULT = (*BaseLayer.Params._OMITTED_IF_DEFAULT, "enable_vn")

        def _UnusedParams(self) -> UnusedParams:
            if not self.has_bias:
                yield ["bias_init"], "the layer has no bias. Set its has_bias."
            if not self.batch_norm:
                yield ["bn_params"], "the layer has no batch norm. Set its batch_norm."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        width = p.output_dim * activations.DimMultiplier(p.activation)
        if p.affine_last and width != p.output_dim:
            raise ParamsError(f"affine_last cannot follow the gated activation {p.activation}.")
        self.CreateVariable("w", WeightParams([p.input_dim, width]))
        if p.has_bias:
            self.CreateVariable("b", WeightParams([width], WeightInit.Constant(p.bias_init)))
        if p.weight_norm:
            self.CreateVariable("g", WeightParams([width], WeightInit.Constant(0)))
        if p.batch_norm:
            dim = p.input_dim if p.affine_last else width
            self.CreateChild("bn", p.bn_params.Copy().Set(dim=dim), scope="")

    def _TakesNoise(self, key: str) -> bool:
        return self.params.enable_vn and key == "w"

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Projects `[..., input_dim]` to `[..., output_dim]`. `paddings` is `[..., 1]`."""
        x = self.CheckInput(inputs, "inputs", [..., "input_dim"])
        if paddings is not None:
            leading = [("size", size) for size in x.shape[:-1]]
            paddings = self.CheckPaddings(paddings, "paddings", [*leading, 1])
        if self.params.affine_last:
            y = self._Affine(theta, self._Activate(theta, x, paddings))
        else:
            y = self._Activate(theta, self._Affine(theta, x), paddings)
        return y if paddings is None else tensors.ApplyPadding(paddings, y)

    def _Affine(self, theta: NestedMap, x: tf.Tensor) -> tf.Tensor:
        p, w = self.params, theta.w
        if p.weight_norm:
            w = tf.cast(tf.nn.l2_normalize(tensors.Widen(w), axis=0), w.dtype) * (1 + theta.g)
        return Project(x, w, theta.b if p.has_bias else None)

    def _Activate(self, theta: NestedMap, x: tf.Tensor, paddings: tf.Tensor | None) -> tf.Tensor:
        if self.params.batch_norm:
            x = self.bn.FProp(theta.bn, x, paddings)
        return activations.GetFn(self.params.activation)(x)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        outputs = Shape([*inputs[:-1], p.output_dim])
        width = p.output_dim * activations.DimMultiplier(p.activation)
        flops = 2 * inputs.size * width + outputs.size * activations.GetFlops(p.activation)
        if p.has_bias:
            flops += width
        if p.weight_norm:
            flops += 2 * p.input_dim + 2 * p.input_dim * width + 2
        if p.batch_norm:
            flops += p.bn_params.cls.FPropMeta(p.bn_params, outputs).flops
        return NestedMap(flops=flops, out_shapes=(outputs,))


class FCLayer(ProjectionLayer):
    """A `ProjectionLayer` with a bias and no batch norm."""

    class Params(ProjectionLayer.Params):
        has_bias: bool = True
        batch_norm: bool | None = False


class FeedForwardNet(BaseLayer):
    """A stack of projections, each followed by dropout.

    Every option but the sizes is one value for all layers, or a list with one for each.
    """

    class Params(BaseLayer.Params):
        input_dim: Size = 0
        """The width of the inputs."""
        hidden_layer_dims: list[Size] = []
        """The width of each layer's outputs."""
        activation: Activation | GatedActivation | list[Activation | GatedActivation] = "RELU"
        """The activation."""
        batch_norm: bool | list[bool] = False
        """Normalises before the activation."""
        has_bias: bool | list[bool | None] | None = None
        """Adds a bias. None adds one where there is no batch norm."""
        weight_norm: bool | list[bool] = False
        """Learns the length of each column apart from its direction."""
        skip_connections: SkipConnection | list[SkipConnection | None] | None = None
        """ResNet adds a layer's inputs to its outputs; DenseNet puts them in front."""
        projection: ProjectionLayer.Params | list[ProjectionLayer.Params] = ProjectionLayer.Params()
        """The template of the projections."""
        dropout: BaseLayer.Params | list[BaseLayer.Params] = DropoutLayer.Params()
        """The dropout after each."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateChildren("fc", _Projections(p))
        self.CreateChildren("dropout", _PerLayer(p, "dropout"))

    @property
    def output_dim(self) -> int:
        """The width of the outputs."""
        return self.NumOutputNodes(self.params)

    @classmethod
    def NumOutputNodes(cls, p: Params) -> int:
        """Returns the width of the outputs, without building the layer."""
        return _Widths(p)[-1]

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Maps `[..., input_dim]` to `[..., output_dim]`. `paddings` is `[..., 1]`."""
        return self.FPropAllLayers(theta, inputs, paddings)[-1]

    def FPropAllLayers(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> list[tf.Tensor]:
        """Returns a list of the inputs, followed by the outputs of each layer."""
        layers = [self.CheckInput(inputs, "inputs", [..., "input_dim"])]
        for i, skip in enumerate(_PerLayer(self.params, "skip_connections")):
            x = layers[-1]
            y = self.dropout[i].FProp(theta.dropout[i], self.fc[i].FProp(theta.fc[i], x, paddings))
            if skip == "ResNet":
                y += x
            elif skip == "DenseNet":
                y = tf.concat([x, y], axis=-1)
            layers.append(y)
        return layers

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        leading = inputs[:-1]
        flops = sum(
            fc.cls.FPropMeta(fc, Shape([*leading, fc.input_dim])).flops for fc in _Projections(p)
        )
        return NestedMap(flops=flops, out_shapes=(Shape([*leading, _Widths(p)[-1]]),))


def _PerLayer(p: FeedForwardNet.Params, name: str) -> Sequence[Any]:
    """Returns the param `name` as a list with one value for each layer."""
    value, count = p.Get(name), len(p.hidden_layer_dims)
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise ParamsError(f"{name} has {len(value)} entries, but hidden_layer_dims has {count}.")
    return value


def _Widths(p: FeedForwardNet.Params) -> list[int]:
    """Returns the inputs' width, followed by the width after each layer and its skip connection."""
    widths = [p.input_dim]
    for i, skip in enumerate(_PerLayer(p, "skip_connections")):
        width = p.hidden_layer_dims[i]
        if skip == "ResNet" and width != widths[-1]:
            raise ParamsError(
                f"skip_connections[{i}] is ResNet, so hidden_layer_dims[{i}] must be the width of "
                f"that layer's inputs, {widths[-1]}, but is {width}."
            )
        widths.append(width + widths[-1] if skip == "DenseNet" else width)
    return widths


def _Projections(p: FeedForwardNet.Params) -> list[ProjectionLayer.Params]:
    """Returns the params of each layer's projection. By default, batch norm replaces the bias."""
    options = {
        name: _PerLayer(p, name) for name in ("activation", "batch_norm", "has_bias", "weight_norm")
    }
    projections, widths = [], _Widths(p)
    for i, template in enumerate(_PerLayer(p, "projection")):
        settings = {name: values[i] for name, values in options.items()}
        if settings["has_bias"] is None:
            settings["has_bias"] = not settings["batch_norm"]
        sizes = {"input_dim": widths[i], "output_dim": p.hidden_layer_dims[i]}
        projections.append(template.Copy().Set(name=f"{p.name}_{i}", **sizes, **settings))
    return projections
