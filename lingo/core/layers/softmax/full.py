"""Softmaxes over all the classes."""

from __future__ import annotations

import tensorflow as tf

from lingo.core.base import factored, precision, tensors
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.layers.dense import Project
from lingo.core.layers.softmax import cross_entropy
from lingo.core.layers.softmax.base import Inputs, SoftmaxLayer
from lingo.core.params import Count, NonNegative, Params, ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap


class SimpleFullSoftmax(SoftmaxLayer):
    """A linear layer, and a softmax over all the classes."""

    class Params(SoftmaxLayer.Params):
        num_shards: Size = 1
        """Keeps the weights in this many blocks of consecutive classes: `weight_0`, `bias_0`..."""
        use_bias: bool = True
        """Adds a bias to the logits."""
        bias_init: float = 0.0
        """Where the bias starts."""
        use_num_classes_major_weight: bool = False
        """Keeps weights as `[classes, input_dim]`, which suits sharing them with an embedding."""
        num_sampled: Count = 0
        """If positive, training estimates the loss from this many classes and each example's own.

        The classes should be numbered from the commonest. Evaluation is exact.
        """

        def _UnusedParams(self) -> UnusedParams:
            if not self.use_bias:
                yield ["bias_init"], "the softmax has no bias. Set its use_bias."
            if self.num_sampled >= self.num_classes:
                yield ["num_sampled"], f"num_classes is only {self.num_classes:,}. Sample fewer."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        classes, left_over = divmod(p.num_classes, p.num_shards)
        if left_over:
            raise ParamsError(
                f"num_shards ({p.num_shards}) must divide num_classes ({p.num_classes})."
            )
        shape = [classes, p.input_dim] if p.use_num_classes_major_weight else [p.input_dim, classes]
        for i in range(p.num_shards):
            self.CreateVariable(f"weight_{i}", WeightParams(shape))
        for i in range(p.num_shards if p.use_bias else 0):
            init = WeightInit.Constant(p.bias_init)
            self.CreateVariable(f"bias_{i}", WeightParams([classes], init))

    def _TakesNoise(self, key: str) -> bool:
        return True

    def FProp(
        self,
        theta: NestedMap,
        inputs: Inputs,
        class_weights: tf.Tensor,
        class_ids: tf.Tensor | None = None,
        class_probabilities: tf.Tensor | None = None,
    ) -> NestedMap:
        """As `SoftmaxLayer.FProp`. A sampled loss comes with no logits, log_probs or argmax."""
        p = self.params
        is_sampled = 0 < p.num_sampled < p.num_classes and not self.do_eval
        if not is_sampled or class_probabilities is not None:
            return super().FProp(theta, inputs, class_weights, class_ids, class_probabilities)
        x = self._ConcatInputs(inputs)
        labels = tf.cast(self._Labels(x, class_ids, None), tf.int32)
        ids, log_counts = cross_entropy.SampleCandidates(
            p.num_classes, p.num_sampled, self.NextSeed()
        )
        label_logit = tf.reduce_sum(x * self.EmbLookup(theta, labels), -1)
        sampled_logits = Project(x, self.EmbLookup(theta, ids), transpose=True)
        if p.use_bias:
            bias = self._ConcatShards(theta, "bias", 0)
            label_logit += precision.Gather(bias, labels)
            sampled_logits += precision.Gather(bias, ids)
        label_logit = tensors.Widen(self._Cap(label_logit))
        sampled_logits = tensors.Widen(self._Cap(sampled_logits))
        sampled_logits -= tf.cast(log_counts, sampled_logits.dtype)
        xent = cross_entropy.SampledCrossEntropy(
            label_logit, sampled_logits, tf.equal(labels[..., None], ids)
        )
        return self._Totals(xent, self._Weights(x, class_weights))

    def Logits(self, theta: NestedMap, inputs: Inputs) -> tf.Tensor:
        """Maps `[..., input_dim]` inputs to `[..., num_classes]` logits."""
        p = self.params
        weight = self.AddVN(self._ConcatShards(theta, "weight", self._class_axis), per_step=True)
        bias = None
        if p.use_bias:
            bias = self.AddVN(self._ConcatShards(theta, "bias", 0), per_step=True)
        transpose = p.use_num_classes_major_weight
        return self._Cap(Project(self._ConcatInputs(inputs), weight, bias, transpose=transpose))

    def EmbLookup(self, theta: NestedMap, ids: tf.Tensor) -> tf.Tensor:
        """Returns the `[..., input_dim]` weight vectors of the classes `ids`."""
        ids = self.CheckIds(ids, "ids", [...])
        # After a gather from the variable itself, TensorFlow would copy it whole at each read.
        weight = tf.convert_to_tensor(self._ConcatShards(theta, "weight", self._class_axis))
        return factored.Gather(tf.transpose(weight) if self._class_axis else weight, ids)

    @property
    def _class_axis(self) -> int:
        return 0 if self.params.use_num_classes_major_weight else 1

    def _ConcatShards(self, theta: NestedMap, name: str, axis: int) -> tf.Tensor:
        shards = [theta[f"{name}_{i}"] for i in range(self.params.num_shards)]
        return tf.concat(shards, axis) if len(shards) > 1 else shards[0]


class FocalParams(Params):
    """The settings of a softmax that may have a focal loss."""

    focal_loss_alpha: list[NonNegative] | None = None
    """A weight for each class."""
    focal_loss_gamma: NonNegative | None = None
    """How strongly the loss of a likely class is damped."""

    def _IsFocal(self) -> bool:
        return self.focal_loss_alpha is not None or bool(self.focal_loss_gamma)

    def _CheckAlpha(self, num_classes: int) -> None:
        if self.focal_loss_alpha is not None and len(self.focal_loss_alpha) != num_classes:
            raise ParamsError(
                f"focal_loss_alpha has {len(self.focal_loss_alpha)} entries, but num_classes is "
                f"{num_classes}."
            )


class FocalFullSoftmax(SimpleFullSoftmax):
    """A softmax whose loss counts easy examples less (Lin et al., 2017).

    Class c contributes -alpha[c]·(1 - p[c])^gamma·label[c]·log p[c].
    """

    class Params(SimpleFullSoftmax.Params, FocalParams):
        pass

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if params.num_sampled and params._IsFocal():
            raise ParamsError("a focal loss needs every class, so num_sampled must be 0.")
        params._CheckAlpha(params.num_classes)

    def _Xent(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        p = self.params
        if not p._IsFocal():
            return super()._Xent(logits, labels)
        return cross_entropy.Focal(logits, labels, p.focal_loss_alpha, p.focal_loss_gamma)
