"""The task of a classifier of pictures that starts from a published encoder."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from lingo.core import pretrained
from lingo.core.base import tensors
from lingo.core.base.initializers import WeightInit
from lingo.core.base.layer import BaseLayer
from lingo.core.data.catalogue.frozen_features import FrozenFeatures
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.layers.dense import FCLayer
from lingo.core.layers.vision import PictureEncoder
from lingo.core.model.metrics import Metrics
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.params import REQUIRED, Count, NonNegative, ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.image import pictures
from lingo.tasks.image.classifier import PictureTask
from lingo.tasks.image.pretrained import processor
from lingo.tasks.image.pretrained.input_generator import PretrainedPictures

_THUMBNAIL = (192, 192)


class EncoderWithHead(BaseLayer):
    """What an architecture of the kind `IMAGE_ENCODER` configures."""

    class Params(BaseLayer.Params):
        encoder: PictureEncoder.Params = REQUIRED
        """Makes a picture's embedding."""
        num_classes: Count = 0
        """The outputs of the linear head, which starts at zero. With 0 there is none."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateChild("encoder", p.encoder)
        if p.num_classes:
            head = FCLayer.Params(input_dim=self.encoder.output_dim, output_dim=p.num_classes)
            self.CreateChild(
                "head", head.Set(activation="NONE", params_init=WeightInit.Constant(0))
            )

    def FProp(self, theta: NestedMap, inputs: tf.Tensor, *, start: int = 0) -> NestedMap:
        """Returns `embedding` and any `logits`. `inputs` enter the encoder at its part `start`."""
        outputs = NestedMap(embedding=self.encoder.FProp(theta.encoder, inputs, start=start))
        if self.params.num_classes:
            outputs.logits = self.head.FProp(theta.head, outputs.embedding)
        return outputs


class PretrainedClassifier(PictureTask, pretrained.PretrainedClassifierTask):
    """Trains a head, and perhaps the encoder's last layers, on a `PretrainedPictures`.

    Unless the pictures are augmented, the layers below those are run only once on each.
    """

    KIND = pretrained.IMAGE_ENCODER

    class Params(pretrained.PretrainedClassifierTask.Params):
        pretrained: str = "facebook/dinov2-small"
        network: EncoderWithHead.Params = EncoderWithHead.Params()
        """The encoder and its head."""
        tuned_layers: Count | Literal["all"] = 0
        """How many of the encoder's last layers train with the head. "all" is every weight."""
        head_penalty: NonNegative = 0.0
        """Adds this times the head's Σw²/2, and times the embeddings' mean square, to the loss."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        layers = len(self.network.encoder.blocks)
        if p.tuned_layers == "all":
            self._num_frozen = 0
        elif p.tuned_layers > layers:
            raise ParamsError(
                f"tuned_layers is {p.tuned_layers}, but the encoder has {layers}. To train every "
                "weight, set it to all."
            )
        elif p.tuned_layers:
            self._num_frozen = 1 + layers - p.tuned_layers
        elif p.train.lora.rank:
            raise ParamsError("train.lora adapts the tuned layers. Set task.tuned_layers.")
        else:
            self._num_frozen = len(self.network.encoder.parts)

    # Training.

    @classmethod
    def IsMostlyFrozen(cls, p: Any) -> bool:
        return bool(p.tuned_layers != "all")

    def FrozenLayers(self) -> Sequence[BaseLayer]:
        parts: list[BaseLayer] = self.network.encoder.parts
        return parts[: self._num_frozen]

    def CheckData(self, generator: BaseInputGenerator) -> None:
        super().CheckData(generator)
        if isinstance(generator, PretrainedPictures):
            generator.examples  # noqa: B018  Reading it checks them.
            if not self._StoresFeatures(generator):
                generator.pixels  # noqa: B018  Reading it decodes every picture.

    def PrepareInput(self, generator: BaseInputGenerator) -> None:
        if isinstance(generator, PretrainedPictures) and self._StoresFeatures(generator):
            generator.UseFeatures(self._frozen_features)

    def _StoresFeatures(self, generator: PretrainedPictures) -> bool:
        """Whether to cache the frozen layers' outputs. Augmented or remote training cannot."""
        is_read_anew = generator.Augments(generator.params) or self.cluster.input_addresses
        return bool(self._num_frozen) and not (generator is self.input and is_read_anew)

    @functools.cached_property
    def _frozen_features(self) -> FrozenFeatures:
        encoder, (height, width, _) = self.network.encoder, self.input.params.data_shape
        return FrozenFeatures(
            self.FrozenLayers(),
            lambda data: encoder.FProp(encoder.theta, data, stop=self._num_frozen),
            tf.TensorSpec([height, width, 3]),
        )

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """Returns the `embedding`, `[batch, dim]`, and the `logits`, `[batch, classes]`."""
        if "features" in input_batch:
            inputs, start = input_batch.features, self._num_frozen
        else:
            inputs, start = input_batch.data, 0
        outputs: NestedMap = self.network.FProp(theta.network, inputs, start=start)
        return outputs

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, Mapping[str, tf.Tensor]]:
        metrics, per_example = super().ComputeLoss(theta, predictions, input_batch)
        if self.do_eval or not self.params.head_penalty:
            return metrics, per_example
        embedding, w = tensors.Widen(predictions.embedding), tensors.Widen(theta.network.head.w)
        mean_square = tf.stop_gradient(tf.reduce_mean(tf.square(embedding)))
        loss, weight = metrics["loss"]
        loss += self.params.head_penalty * mean_square * tf.nn.l2_loss(w)
        return {**metrics, "loss": (loss, weight)}, per_example

    def PostProcessDecodeOut(
        self, decode_out: NestedMap, metrics: Mapping[str, Any]
    ) -> list[tuple[Any, Any]]:
        if "paths" in decode_out:  # The batch had only features, so the mistakes are read again.
            are_wrong = decode_out.logits.argmax(axis=1) != decode_out.labels
            pairs = zip(decode_out.paths, are_wrong, strict=True)
            decode_out.pictures = [
                self._Thumbnail(x) if is_wrong else None for x, is_wrong in pairs
            ]
        return super().PostProcessDecodeOut(decode_out, metrics)

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        decoded = super().DecodeWithTheta(theta, input_batch)
        if "paths" in input_batch:
            decoded.paths = input_batch.paths
        return decoded

    def _Thumbnail(self, path: bytes) -> np.ndarray:
        value_range = self.input.params.value_range
        channels = pictures.Preview(Path(os.fsdecode(path)), _THUMBNAIL, value_range)
        for channel in channels:
            channel.thumbnail(_THUMBNAIL)
        return np.stack([np.asarray(channel) for channel in channels], axis=2)

    # Serving.

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        functions = super().ServingFunctions()
        del functions["default"]  # Lingvo has no such model.
        return functions

    def ServingMetadata(self) -> dict[str, Any]:
        p = self.input.params
        return super().ServingMetadata() | {
            "resample": p.resample,
            "shortest_side": p.shortest_side,
        }

    def HuggingFaceFiles(self) -> Mapping[str, bytes]:
        return {processor.FILE: processor.Write(self.input.params)}
