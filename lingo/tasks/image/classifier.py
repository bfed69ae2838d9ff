"""Image classifiers."""

from __future__ import annotations

import abc
import functools
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from lingo.core import layers, left_out
from lingo.core.base import shapes, tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.data.generators import BaseInputGenerator, BaseTinyDatasetInput
from lingo.core.layers.dropout import DropoutRate
from lingo.core.model import classification, classifier
from lingo.core.model.metrics import BaseMetric, Metrics
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.model.schedule import LinearRampupExponentialDecayScaledByNumSplitSchedule
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.train_params import TrainParams
from lingo.core.params import REQUIRED, ParamsError, Probability, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.image import decoding, pictures

__all__ = ["BaseClassifier", "ModelV1", "ModelV2"]
left_out.ExplainIn(__name__)

_PICTURE_CHANNELS = (1, 3)


class PictureTask(classifier.ClassifierTask):
    """The reports, serving functions and `predict` of any classifier of pictures."""

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        decoded = super().DecodeWithTheta(theta, input_batch)
        if "raw" in input_batch and input_batch.raw.shape[3:] in ([1], [3]):
            decoded.pictures = input_batch.raw
        return decoded

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        return classification.CreateMetrics(self.classes, "pictures")

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        """`encoded` and `pixels` for batches, and Lingvo's `default` for one preprocessed image."""
        shape, functions = self._image_shape, {}
        if shape[2] in _PICTURE_CHANNELS:
            p = self.input_generator.params
            levels = p.Get("mean_levels") if "mean_levels" in p else None
            functions["encoded"] = ServingFunction(
                self.ClassifyFiles,
                {"image_bytes": tf.TensorSpec([None], tf.string)},
                lambda size: {"image_bytes": _ExampleFiles(shape, size, levels)},
            )
        functions["pixels"] = ServingFunction(
            self.ClassifyPixels,
            {"pixels": tf.TensorSpec([None, *shape])},
            lambda size: {"pixels": _ExamplePixels(shape, size)},
            portable=True,
        )
        one_image = {"normalized_image": tf.TensorSpec(shape)}
        return functions | {"default": ServingFunction(self._ClassifyOne, one_image)}

    def ClassifyFiles(self, image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        """`Classify` for the bytes of `[batch]` picture files."""
        shape = self._image_shape
        decode = getattr(self.input_generator, "DecodePicture", None)
        decode = decode or functools.partial(decoding.Decode, shape=shape)
        pixels = tf.map_fn(
            lambda one: tf.cast(decode(one), tf.float32),
            image_bytes,
            fn_output_signature=tf.TensorSpec(shape, tf.float32),
        )
        return self.ClassifyPixels(pixels)

    def ClassifyPixels(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        """`Classify` for `[batch, height, width, channels]` from 0 to 255."""
        preprocess = getattr(self.input_generator, "_Preprocess", tf.identity)
        return self.Classify(NestedMap(data=preprocess(pixels)))

    def _ClassifyOne(self, normalized_image: tf.Tensor) -> dict[str, tf.Tensor]:
        batched = self.Classify(NestedMap(data=normalized_image[None]))
        return {key: batched[key][0] for key in ("logits", "probs", "prediction")}

    def ServingMetadata(self) -> dict[str, Any]:
        p = self.input_generator.params
        reading = ("data_shape", "keep_proportions", "canvas", "value_range", "digit_box")
        names = reading + decoding.LIMITS
        return {**super().ServingMetadata(), **{name: p.Get(name) for name in names if name in p}}

    def CreatePredictHandler(self) -> _PictureHandler:
        if (channels := self._image_shape[2]) not in _PICTURE_CHANNELS:
            raise ParamsError(f"{self.path} takes {channels} channels, which no picture file has.")
        p = self.input_generator.params
        version = p.Get("reading_version") if "reading_version" in p else 2
        return _PictureHandler(version, self.Results)

    @property
    def _image_shape(self) -> tuple[int, ...]:
        p = self.input_generator.params
        shape = tuple(p.Get("data_shape")) if "data_shape" in p else ()
        if len(shape) != 3 or not all(shape):
            raise ParamsError(
                f"To serve {self.path}, input.data_shape must be (height, width, channels)."
            )
        return shape


class BaseClassifier(PictureTask):
    """Features, then a softmax.

    A batch has `data` `[batch, height, width, channels]`, `label` `[batch]` and perhaps `weight`
    `[batch]`. Evaluation reports `loss`, `accuracy` and `acc5`; decoding, each example's class.
    """

    class Params(PictureTask.Params):
        softmax: layers.SoftmaxLayer.Params = layers.SimpleFullSoftmax.Params()
        """The output layer."""

    @abc.abstractmethod
    def _Features(self, theta: NestedMap, images: tf.Tensor) -> tf.Tensor:
        """Maps `[batch, height, width, channels]` pictures to `[batch, softmax.input_dim]`."""

    def _Targets(self, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        """The softmax's `class_ids` or `class_probabilities`."""
        return {"class_ids": labels[:, None]}

    @property
    def _reports_accuracy(self) -> bool:
        return self.do_eval

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """`act`, the features, and `logits` `[batch, num_classes]`."""
        act = self._Features(theta, input_batch.data)
        return NestedMap(act=act, logits=self.softmax.Logits(theta.softmax, act))

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, dict[str, tf.Tensor]]:
        labels, weights = self.LabelsAndWeights(input_batch)
        shapes.CheckShape(labels, "label", [("batch", input_batch.data.shape[0])])
        xent = self.softmax.XentLossFromLogits(
            theta.softmax, predictions.logits, weights[:, None], **self._Targets(labels)
        )[0]
        metrics = dict.fromkeys(["loss", "log_pplx"], tensors.WeightedMean(xent, weights))
        if self._reports_accuracy:
            rank = _Rank(tensors.Widen(predictions.logits), labels)
            for hit, miss, top in (("accuracy", "error", 1), ("acc5", "error5", 5)):
                metrics[hit] = tensors.WeightedMean(rank < top, weights)
                metrics[miss] = tensors.WeightedMean(rank >= top, weights)
        return metrics, {"loss": xent}

    @functools.cached_property
    def classes(self) -> Sequence[str | int]:
        p = self.params
        names = p.input.Get("class_names") if p.input and "class_names" in p.input else []
        return names or range(p.softmax.num_classes)

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if isinstance(generator, BaseTinyDatasetInput):
            classes, labels = self.params.softmax.num_classes, generator.labels
            if labels.min() < 0 or labels.max() >= classes:
                raise DataError(
                    f"The labels go from {labels.min()} to {labels.max()}, but "
                    f"task.softmax.num_classes is {classes}. The data: {generator.Summary()}."
                )


def _Rank(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns how many classes outrank the right one. Ties go to the lower class, as in argmax."""
    label_logits = tf.gather(logits, labels, batch_dims=1)[:, None]
    is_lower = tf.range(tf.shape(logits)[1]) < labels[:, None]
    # Negated, so that NaN logits count as wrong.
    return tf.math.count_nonzero(
        ~tf.where(is_lower, logits < label_logits, logits <= label_logits), axis=1
    )


class ModelV1(BaseClassifier):
    """LeNet: blocks of convolution, ReLU, max pooling and dropout, then a dense layer."""

    class Params(BaseClassifier.Params):
        filter_shapes: list[tuple[Size, Size, Size, Size]] = [(0, 0, 0, 0)]
        """`(height, width, in_channels, out_channels)` for each block."""
        window_shapes: list[tuple[Size, Size]] = [(0, 0)]
        """Each block's pooling window, which is its stride too."""
        batch_norm: bool = False
        """Normalises after each convolution."""
        dropout_prob: DropoutRate = 0.0
        """The dropout after each block."""
        fc_tpl: layers.ProjectionLayer.Params = layers.FCLayer.Params()
        """The dense layer. Its sizes follow from the input and from `softmax.input_dim`."""
        train: TrainParams = TrainParams(
            learning_rate=1e-4,
            lr_schedule=LinearRampupExponentialDecayScaledByNumSplitSchedule.Params(
                warmup=100, decay_start=100000, decay_end=1000000, min=0.1
            ),
        )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if len(p.filter_shapes) != len(p.window_shapes):
            raise ParamsError("filter_shapes and window_shapes must be equally long.")
        convs, pools, dropouts = zip(*self._BlockParams(), strict=True)
        self.CreateChildren("conv", convs)
        self.CreateChildren("pool", pools)
        self.CreateChildren("dropout", dropouts)
        self.CreateChild("softmax", p.softmax)
        self._flat_size = self._FlatSize()
        fc = p.fc_tpl.Copy().Set(input_dim=self._flat_size, output_dim=p.softmax.input_dim)
        self.CreateChild("fc", fc)

    def _BlockParams(self) -> Iterator[tuple[BaseLayer.Params, BaseLayer.Params, BaseLayer.Params]]:
        p = self.params
        for i, (kernel, window) in enumerate(zip(p.filter_shapes, p.window_shapes, strict=True)):
            # ReLU commutes with max pooling, and is cheaper after it.
            yield (
                layers.Conv2DLayer.Params(
                    name=f"conv{i}",
                    filter_shape=kernel,
                    filter_stride=(1, 1),
                    batch_norm=p.batch_norm,
                    activation="NONE",
                ),
                layers.PoolingLayer.Params(
                    name=f"pool{i}", window_shape=window, window_stride=window
                ),
                layers.DropoutLayer.Params(name=f"dropout{i}", keep_prob=1 - p.dropout_prob),
            )

    def _FlatSize(self) -> int:
        """Returns the number of features of a picture after the last pooling layer."""
        p = self.params
        shape: Any = p.input.Get("data_shape") if p.input and "data_shape" in p.input else ()
        if len(shape) != 3 or not all(shape):
            raise ParamsError("it needs an input whose data_shape is (height, width, channels).")
        height, width, channels = shape
        for kernel, window in zip(p.filter_shapes, p.window_shapes, strict=True):
            if kernel[2] != channels:
                raise ParamsError(
                    f"filter_shapes has {kernel}, which takes {kernel[2]} channels, but it gets "
                    f"{channels}."
                )
            height, width, channels = -(-height // window[0]), -(-width // window[1]), kernel[3]
        return int(height * width * channels)

    def _Features(self, theta: NestedMap, images: tf.Tensor) -> tf.Tensor:
        act = images
        for i, (conv, pool, dropout) in enumerate(
            zip(self.conv, self.pool, self.dropout, strict=True)
        ):
            act, _ = conv.FProp(theta.conv[i], act)
            act = dropout.FProp(theta.dropout[i], tf.nn.relu(pool.FProp(theta.pool[i], act)))
        return self.fc.FProp(theta.fc, tf.reshape(act, [-1, self._flat_size]))


class ModelV2(BaseClassifier):
    """Any layer as the feature extractor. Feature maps are averaged over height and width."""

    class Params(BaseClassifier.Params):
        extract: BaseLayer.Params = REQUIRED
        """Takes images to `[batch, dim]` or `[batch, height, width, dim]`."""
        label_smoothing: Probability = 0.0
        """The share of each target that is spread over all classes."""
        compute_accuracy_for_training: bool = False
        """Reports accuracy for training batches too."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("extract", self.params.extract)
        self.CreateChild("softmax", self.params.softmax)

    @property
    def _reports_accuracy(self) -> bool:
        return self.do_eval or self.params.compute_accuracy_for_training

    def _Features(self, theta: NestedMap, images: tf.Tensor) -> tf.Tensor:
        act = self.extract.FProp(theta.extract, images)
        act = act[0] if isinstance(act, tuple) else act  # A convolution returns paddings too.
        return tf.reduce_mean(act, axis=list(range(1, act.shape.rank - 1)))

    def _Targets(self, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        p = self.params
        if not p.label_smoothing:
            return super()._Targets(labels)
        classes = p.softmax.num_classes
        one_hot = tf.one_hot(labels, classes, dtype=p.dtype)
        return {
            "class_probabilities": one_hot * (1 - p.label_smoothing) + p.label_smoothing / classes
        }


def _ExamplePixels(shape: Sequence[int], size: int) -> np.ndarray:
    """`size` made-up pictures: patches of colour, which are more like real ones than noise is."""
    height, width, channels = shape
    coarse = np.random.default_rng(size).normal(128, 128, (size, 7, 7, channels))
    rows, columns = (np.arange(n) * 7 // n for n in (height, width))
    return coarse[:, rows][:, :, columns].clip(0, 255).astype(np.uint8)


def _ExampleFiles(
    shape: Sequence[int], size: int, mean_levels: tuple[float, float] | None
) -> list[bytes]:
    """Returns the pictures of `_ExamplePixels` as PNG files, lit so that serving accepts them."""
    examples = _ExamplePixels(shape, size)
    if mean_levels:
        middle = sum(mean_levels) / 2
        contrast = min(middle, 255 - middle) / 256
        examples = np.round(middle + contrast * (examples - 128.0)).astype(np.uint8)
        examples[:, 0, 0, 0], examples[:, -1, -1, 0] = 0, 16  # A very dark one must not be blank.
    return [_Png(pixels) for pixels in examples]


def _Png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


class _PictureHandler(PredictHandler):
    """Gives each picture's `label`, which is its class's name or else its number."""

    def __init__(self, reading_version: int, results: classifier.Results) -> None:
        self._reading_version, self._results = reading_version, results

    def Accepts(self, path: Path) -> bool:
        return pictures.IsPicture(path)

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        yield str(path), pictures.Read(path, self._reading_version)

    def ReadArray(self, array: np.ndarray, name: str) -> bytes:
        return pictures.FromArray(array, name)

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        # An array of dtype S would drop a file's trailing zero bytes.
        return self._results(run("encoded", image_bytes=np.array(examples, object)))
