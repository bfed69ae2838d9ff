"""The task: learns from patches, and is scored and served on whole volumes."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
import tensorflow as tf

from lingo.core.base import tensors
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.devices import cluster_factory
from lingo.core.model import named_axes
from lingo.core.model.metrics import BaseMetric, Metrics
from lingo.core.model.named_axes import NamedAxis
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.task import BaseTask
from lingo.core.params import Count, NonNegative, ParamsError, Probability, Range, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import Suggest
from lingo.tasks.volume import geometry, layers, losses, preparation, ranges
from lingo.tasks.volume.cases import Case
from lingo.tasks.volume.handler import VolumeHandler
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.labelling import Labeller
from lingo.tasks.volume.metrics import CaseTable, NameOfEach
from lingo.tasks.volume.unet import UNet

__all__ = ["Segmenter"]


class Segmenter(BaseTask):
    """Gives each voxel of a `VolumeInput`'s cases a class."""

    class Params(BaseTask.Params):
        network: layers.BaseNetwork.Params = UNet.Params()
        """The network, which maps a patch to its logits."""
        cross_entropy_weight: NonNegative = 1.0
        """The weight in the loss of the voxels' mean cross-entropy."""
        small_class_share: Probability = 0.01
        """In the cross-entropy, a class with a smaller share of the voxels counts as if it had this
        share."""
        dice_weight: NonNegative = 1.0
        """The weight of the Dice loss, which is 1 minus the foreground classes' mean soft Dice."""
        dice_of_absent_classes: bool = False
        """The mean Dice also counts the classes that a batch lacks, which suppresses rare ones."""
        window_shape: tuple[Size, Size, Size] | None = None
        """The voxels of a whole volume that are labelled at once. None takes a patch's."""
        window_overlap: Annotated[float, Range(at_least=0, below=1)] = 0.25
        """The least share of a window that its neighbour covers too."""
        write_probs: bool = False
        """Prediction also writes each class's probability."""
        feature_maps: list[str] = []
        """The network's layers whose outputs prediction also writes."""
        feature_channels: list[Count] = []
        """Which channels of those; by default, all."""

        _IN_OLDER_RUNS = {"small_class_share": 0.0, "dice_of_absent_classes": True}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p, given = self.params, self.volumes.params
        if not p.cross_entropy_weight and not p.dice_weight:
            raise ParamsError("cross_entropy_weight and dice_weight are both 0: there is no loss.")
        sizes = {"input_dim": given.num_channels, "output_dim": len(given.label_values)}
        self.CreateChild("network", p.network.Copy().Set(**sizes))
        self.window_shape = p.window_shape or given.patch_shape
        self._labeller = Labeller(given, self.window_shape, p.window_overlap)
        self._CheckShapes()
        self._CheckFeatureMaps()

    @property
    def volumes(self) -> VolumeInput:
        """The training input, whose params say how any volume is prepared."""
        generator = self.input_generator
        if not isinstance(generator, VolumeInput):
            raise ParamsError(f"its input must be a VolumeInput, not {type(generator).__name__}.")
        return generator

    def NamedAxes(self) -> list[NamedAxis]:
        labels = [str(value) for value in self.volumes.params.label_values]
        return named_axes.Of(self.network.children.get("head", self.network), "classes", labels)

    def _CheckShapes(self) -> None:
        network, given = self.network, self.volumes.params
        if given.margin != (margin := network.Margin(network.params)):
            raise ParamsError(f"input.margin is {given.margin}, but the network needs {margin}.")
        multiples = network.Multiples(network.params)
        shapes = {"input.patch_shape": given.patch_shape, "window_shape": self.window_shape}
        for name, shape in shapes.items():
            if (rest := np.negative(shape) % multiples).any():
                raise ParamsError(
                    f"{name} is {shape}, but the network takes multiples of {multiples}, such as "
                    f"{tuple((shape + rest).tolist())}."
                )

    def _CheckFeatureMaps(self) -> None:
        p, dims = self.params, self.network.map_dims
        for name in p.feature_maps:
            if name not in dims:
                raise ParamsError(
                    f"feature_maps: the network has no {name!r}.{Suggest(name, dims)} It has "
                    f"{', '.join(dims) or 'none'}."
                )
            if max(p.feature_channels, default=0) >= dims[name]:
                raise ParamsError(f"feature_channels: {name} has only 0 to {dims[name] - 1}.")
        if p.feature_channels and not p.feature_maps:
            raise ParamsError("feature_channels has no effect without feature_maps.")

    def CheckData(self, generator: BaseInputGenerator) -> None:
        generator.Fingerprint()  # Which reads every case.

    # Patches.

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        outputs: NestedMap = self.network.FProp(theta.network, input_batch.image)
        return outputs

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, dict[str, tf.Tensor]]:
        p, count = self.params, predictions.logits.shape[-1]
        size = tf.shape(input_batch.image)[0]
        # Pooled patches give rare classes a steadier Dice, but no score may depend on its batch.
        rows = [size, -1] if self.do_eval else [-1]
        log_probs = tf.nn.log_softmax(tf.reshape(tensors.Widen(predictions.logits), [*rows, count]))
        truth = tf.one_hot(tf.reshape(input_batch.classes, rows), count, dtype=log_probs.dtype)
        cross_entropy = losses.CrossEntropy(log_probs, truth, p.small_class_share)
        dice = losses.SoftDice(tf.exp(log_probs), truth, with_absent=p.dice_of_absent_classes)
        loss = p.cross_entropy_weight * cross_entropy + p.dice_weight * dice
        means = {"loss": loss, "cross_entropy": cross_entropy, "dice_loss": dice}
        return {name: (mean, size) for name, mean in means.items()}, {}

    # Whole volumes.

    def Decode(self, input_batch: NestedMap) -> NestedMap:
        """Returns only the cases' paths, since volumes are large and differ in size."""
        return NestedMap(case=input_batch.case)

    def MainMetric(self) -> tuple[str, str]:
        return "decoder", "dice"

    def DecodingWork(self) -> float:
        """Estimates the cost of labelling a whole case, which takes a pass for each window."""
        p = self.volumes.params
        if not (p.seen and p.seen.extents):
            return super().DecodingWork()
        voxels = np.mean(p.seen.extents, axis=1) / p.spacing
        strides = np.multiply(p.patch_shape, 1 - self.params.window_overlap)
        return max(float(np.ceil(voxels / strides).prod()) / 3, super().DecodingWork())

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        p = self.volumes.params
        return CaseTable(p.label_values, p.label_names).Metrics()

    def PostProcessDecodeOut(
        self, decode_out: NestedMap, metrics: Mapping[str, Any]
    ) -> list[tuple[str, Any]]:
        return [self._Score(text, metrics["dice"]) for text in decode_out.case]

    def _Score(self, description: bytes, table: CaseTable) -> tuple[str, Any]:
        """Scores what prediction would write: labels on the case's own grid."""
        case = Case.FromFiles(*json.loads(description))
        scan = self.volumes.AsUsed(case).Read()
        found = self._labeller.Segment(case.name, scan, self._traced_window).classes
        truth = preparation.Classes(scan, self.volumes.params)
        is_unlabelled = truth == preparation.IGNORED
        truth[is_unlabelled] = found[is_unlabelled] = 0
        scores = table.Update(case.name, truth, found, scan.grid.spacing)
        dice, upright = table.last_dice, geometry.Frame(scan.grid)
        image, truth, found = map(upright.Turn, (scan.image[..., 0], truth, found))
        table.gallery.Offer(case.name, dice, image, truth, found, upright.spacing)
        labels = {label: label_scores._asdict() for label, label_scores in scores.items()}
        for label, name in table.names.items():
            labels[label]["name"] = name
        return case.name, {"dice": dice, "labels": labels}

    @functools.cached_property
    def _traced_window(self) -> Callable[[np.ndarray], Mapping[str, Any]]:
        def Run(image: tf.Tensor) -> dict[str, tf.Tensor]:
            with cluster_factory.SetEval(True):
                return {"probs": self.LabelWindows(image)["probs"]}

        traced: Callable[[np.ndarray], Mapping[str, Any]] = tf.function(Run, autograph=False)
        return traced

    # Serving.

    def LabelWindows(self, image: tf.Tensor) -> dict[str, tf.Tensor]:
        """From a batch of prepared windows to `probs` and any feature maps, on the same voxels."""
        p, outputs = self.params, self.ComputePredictions(self.theta, NestedMap(image=image))
        results = {"probs": tf.nn.softmax(tensors.Widen(outputs.logits))}
        for name in p.feature_maps:
            maps = outputs.maps[name]
            maps = tf.gather(maps, p.feature_channels, axis=-1) if p.feature_channels else maps
            for axis in (1, 2, 3):
                size = tf.shape(outputs.logits)[axis]
                maps = tf.gather(maps, tf.range(size) * tf.shape(maps)[axis] // size, axis=axis)
            results[name] = maps
        return results

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        feeds = {"image": tf.TensorSpec([None, None, None, None, self.volumes.params.num_channels])}
        return {
            "window": ServingFunction(self.LabelWindows, feeds, self._ExampleWindows, portable=True)
        }

    def _ExampleWindows(self, count: int) -> dict[str, np.ndarray]:
        """Made-up windows. Their size differs with their number, so an export must take several."""
        given, multiples = self.volumes.params, self.network.Multiples(self.network.params)
        steps = [1, 2, 3] if count > 1 else np.floor_divide(self.window_shape, multiples)
        sizes = np.multiply(steps, multiples) + 2 * given.margin
        random = np.random.default_rng(count)
        return {"image": random.normal(size=(count, *sizes, given.num_channels))}

    def ServingMetadata(self) -> dict[str, Any]:
        given = self.volumes.params
        names = NameOfEach(given.label_names)
        keys = ("label_values", "spacing", "margin", "use_mask", "trim_padding", "trim_air_to")
        return {key: given.Get(key) for key in keys} | {
            "class_names": [names.get(str(value), str(value)) for value in given.label_values],
            "scales": [preparation.ScaleOf(n, given) for n in range(given.num_channels)],
            "window_shape": self.window_shape,
            "window_multiples": self.network.Multiples(self.network.params),
            "window_overlap": self.params.window_overlap,
            "limits": ranges.SafeLimits(given),
            "layouts": given.seen.layouts if given.seen else [],
        }

    def CreatePredictHandler(self) -> VolumeHandler:
        p, dims = self.params, self.network.map_dims
        channels = sum(len(p.feature_channels) or dims[name] for name in p.feature_maps)
        return VolumeHandler(self.volumes, self._labeller, p.write_probs, channels)
