"""Softmaxes that keep one matrix, which may also be the embedding table."""

from __future__ import annotations

import abc
from typing import Any

import tensorflow as tf

from lingo.core.base import factored
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.layers.combinators.linear import BiasLayer, LinearLayer
from lingo.core.layers.dense import Project
from lingo.core.layers.softmax import cross_entropy
from lingo.core.layers.softmax.base import Inputs, SoftmaxLayer
from lingo.core.layers.softmax.full import FocalParams, SimpleFullSoftmax
from lingo.core.params import Count, ParamsError
from lingo.core.params.nested_map import NestedMap


class _SingleShardSoftmax(SoftmaxLayer):
    @abc.abstractmethod
    def DenseWeights(self, theta: NestedMap) -> NestedMap:
        """Returns the matrix `wm`, `[input_dim, num_classes]`, and `bias` if there is one."""

    @property
    def wm_transposed(self) -> bool:
        """False: the classes are the columns of `wm`."""
        return False

    def Logits(self, theta: NestedMap, inputs: Inputs) -> tf.Tensor:
        """Maps `[..., input_dim]` inputs to `[..., num_classes]` logits."""
        weights = self.DenseWeights(theta)
        return self._Cap(Project(self._ConcatInputs(inputs), weights.wm, weights.get("bias")))

    def EmbLookup(self, theta: NestedMap, ids: tf.Tensor) -> tf.Tensor:
        """Returns the `[..., input_dim]` weight vectors of the classes `ids`."""
        table = tf.transpose(self.DenseWeights(theta).wm)
        return factored.Gather(table, self.CheckIds(ids, "ids", [...]))


class SingleShardFullSoftmax(_SingleShardSoftmax):
    """A softmax over all the classes, whose weights are `linear.w` and `bias.b`."""

    def __init__(self, params: SoftmaxLayer.Params) -> None:
        super().__init__(params)
        p = self.params
        linear = LinearLayer.Params(input_dims=p.input_dim, output_dims=p.num_classes)
        self.CreateChild("linear", linear)
        self.CreateChild("bias", BiasLayer.Params(dims=p.num_classes))

    def DenseWeights(self, theta: NestedMap) -> NestedMap:
        return NestedMap(wm=theta.linear.w, bias=theta.bias.b)

    def XentLossFromLogits(  # type: ignore[override]
        self,
        theta: NestedMap,
        logits: tf.Tensor,
        class_ids: tf.Tensor | None = None,
        class_probabilities: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Like `SoftmaxLayer.XentLossFromLogits`, but without the argument `class_weights`."""
        return super().XentLossFromLogits(theta, logits, None, class_ids, class_probabilities)

    def XentLossByChunk(
        self,
        theta: NestedMap,
        activation: tf.Tensor,
        class_ids: tf.Tensor | None,
        class_probabilities: tf.Tensor | None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's loss and likeliest class, taking `[rows, input_dim]` by `chunk_size`."""
        x = self.CheckInput(activation, "activation", ["rows", "input_dim"])
        xent, argmax = self._ScoreRows(theta, x, self._Labels(x, class_ids, class_probabilities))
        return xent, argmax

    def _XentFromLogits(
        self, theta: NestedMap, logits: tf.Tensor, weights: tf.Tensor, *labels: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.XentLossFromLogits(theta, logits, *labels)


class EinsumSoftmax(_SingleShardSoftmax):
    """A softmax over all the classes, whose weights are `w` and `b`. Its loss may be focal."""

    class Params(SoftmaxLayer.Params, FocalParams):
        use_bias: bool = True
        """Adds a bias to the logits."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        p._CheckAlpha(p.num_classes)
        self.CreateVariable("w", WeightParams([p.input_dim, p.num_classes]))
        if p.use_bias:
            self.CreateVariable("b", WeightParams([p.num_classes], WeightInit.Constant(0.0)))

    def DenseWeights(self, theta: NestedMap) -> NestedMap:
        weights = NestedMap(wm=theta.w)
        if self.params.use_bias:
            weights.bias = theta.b
        return weights

    def _Xent(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        p = self.params
        if not p._IsFocal():
            return super()._Xent(logits, labels)
        return cross_entropy.Focal(logits, labels, p.focal_loss_alpha, p.focal_loss_gamma)


class SharedSoftmaxLayer(BaseLayer):
    """A softmax whose weights are also the embedding table (Press and Wolf, 2017)."""

    class Params(BaseLayer.Params):
        input_dim: Count = 0
        """The width of the inputs and embeddings."""
        num_classes: Count = 0
        """The number of classes and ids."""
        embedding_dim: Count = 0
        """`input_dim`, as an embedding layer calls it. Set either."""
        vocab_size: Count = 0
        """`num_classes`, as an embedding layer calls it. Set either."""
        scale_sqrt_depth: bool = False
        """Multiplies the embeddings by √`input_dim`."""
        softmax: SimpleFullSoftmax.Params | EinsumSoftmax.Params | SingleShardFullSoftmax.Params = (
            SimpleFullSoftmax.Params()
        )
        """The template of the softmax."""
        chunk_size: Count = 0
        """If positive, replaces the softmax's."""

    _SCOPES_CHILDREN = False

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("softmax", self._SoftmaxParams(self.params))

    @staticmethod
    def _SoftmaxParams(p: Params) -> SoftmaxLayer.Params:
        softmax = p.softmax.Copy().Set(name=p.name, chunk_size=p.chunk_size or p.softmax.chunk_size)
        for name, synonym in (("input_dim", "embedding_dim"), ("num_classes", "vocab_size")):
            sizes = {p.Get(name), p.Get(synonym)} - {0}
            if len(sizes) > 1:
                raise ParamsError(f"{name} is {p.Get(name)}, but {synonym} is {p.Get(synonym)}.")
            if sizes:
                softmax.Set(**{name: sizes.pop()})
        return softmax

    def EmbLookup(self, theta: NestedMap, ids: tf.Tensor) -> tf.Tensor:
        """Maps ids `[...]` to vectors `[..., input_dim]`."""
        rows = self.softmax.EmbLookup(theta.softmax, ids)
        return rows * self.softmax.params.input_dim**0.5 if self.params.scale_sqrt_depth else rows

    def Logits(self, theta: NestedMap, inputs: Inputs) -> tf.Tensor:
        """As `SoftmaxLayer.Logits`."""
        return self.softmax.Logits(theta.softmax, inputs)

    def FProp(self, theta: NestedMap, *args: Any, **kwargs: Any) -> Any:
        """As `SoftmaxLayer.FProp`."""
        return self.softmax.FProp(theta.softmax, *args, **kwargs)

    def XentLossFromLogits(self, theta: NestedMap, *args: Any, **kwargs: Any) -> Any:
        """As `SoftmaxLayer.XentLossFromLogits`."""
        return self.softmax.XentLossFromLogits(theta.softmax, *args, **kwargs)

    @classmethod
    def FPropMeta(cls, p: Params, *args: Shape, **kwargs: Shape) -> Any:
        return p.softmax.cls.FPropMeta(cls._SoftmaxParams(p), *args, **kwargs)
