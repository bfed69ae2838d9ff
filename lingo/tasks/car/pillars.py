"""PointPillars (Lang et al., 2019): a detector of upright boxes in LiDAR scans."""

from __future__ import annotations

import collections
import functools
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core import layers, left_out
from lingo.core.base import shapes, tensors
from lingo.core.base.initializers import WeightInit
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model import named_axes
from lingo.core.model.metrics import BaseMetric, Metrics
from lingo.core.model.named_axes import NamedAxis
from lingo.core.model.predict_handler import PredictHandler
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.task import BaseTask
from lingo.core.params import Count, NonNegative, ParamsError, Probability, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.car import (
    anchors,
    detection_decoder,
    grid_ranges,
    kitti_layout,
    kitti_report,
    plots,
    prediction,
    scan_ranges,
    served_scans,
)
from lingo.tasks.car.anchors import AnchorClass
from lingo.tasks.car.kitti_input import FAR, KittiInput
from lingo.tasks.car.kitti_layout import Frame
from lingo.tasks.car.pillars_network import Backbone, PillarEncoder
from lingo.tasks.car.scan_ranges import ScanRanges

__all__ = ["PointPillars"]
left_out.ExplainIn(__name__)

_log = logging.getLogger(__name__)
_PRIOR_LOGIT = math.log(0.01 / 0.99)
"""Where scores start, so that the background does not swamp the first steps (Lin et al., 2017)."""
_HUBER_DELTA = 1 / 9
_OUTPUTS = (1, 7, 1)
"""An anchor's logit, residuals and direction."""
_MIN_FIXED_POINTS = 4096
_SMALL = {"z": -0.6, "match_iou": 0.5, "background_iou": 0.35}


class PointPillars(BaseTask):
    """Scores each anchor for its own class, corrects its box, and tells its front from its back."""

    class Params(BaseTask.Params):
        pillars: PillarEncoder.Params = PillarEncoder.Params()
        """The grid, and the features of its pillars."""
        widen_grid: bool = True
        """The registered models widen a range that you have not set, if it misses many boxes."""
        backbone: Backbone.Params = Backbone.Params()
        """The convolutions. This task sets their `input_dim`."""
        classes: list[AnchorClass] = [
            AnchorClass(name="Car"),
            AnchorClass(name="Pedestrian", size=(0.8, 0.6, 1.73), **_SMALL),
            AnchorClass(name="Cyclist", size=(1.76, 0.6, 1.73), **_SMALL),
        ]
        """What to detect. Objects of other types are background."""
        more_classes: list[str] | None = None
        """Types that the registered models add to `classes`, with anchors of their usual size.

        With None the classes follow the labels, unless those are KITTI's own or you set `classes`.
        """
        focal_alpha: Probability = 0.25
        """The weight of objects in the focal loss. The background has the rest."""
        focal_gamma: NonNegative = 2.0
        """How strongly that loss discounts the anchors that are nearly right."""
        box_loss_weight: NonNegative = 2.0
        """The weight of the smooth L1 loss of the residuals."""
        direction_loss_weight: NonNegative = 0.2
        """The weight of the cross-entropy of the directions."""
        score_threshold: Probability = 0.1
        """The lowest score of a detection."""
        nms_iou_threshold: Probability = 0.01
        """The most that two detections of a class overlap."""
        max_boxes_per_class: Size = 100
        """The most detections of a class in a scan. The registered models raise it for crowds."""
        num_pictures: Count = 16
        """How many frames decoding draws from above."""
        training_scans: ScanRanges | None = ScanRanges()
        """What the training scans were like. Prediction and the exports refuse one that is not."""

        _IN_OLDER_RUNS = {"training_scans": None, "widen_grid": False, "more_classes": []}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateChild("pillars", p.pillars)
        self.CreateChild("backbone", p.backbone.Copy().Set(input_dim=p.pillars.output_dim))
        self._extent = (p.pillars.x_range, p.pillars.y_range)
        cell = p.pillars.pillar_size * Backbone.STRIDE
        xs, ys = (
            low + cell * (np.arange(math.ceil(count / Backbone.STRIDE)) + 0.5)
            for (low, _), count in zip(self._extent, self.pillars.shape, strict=True)
        )
        self.anchors = anchors.Anchors(p.classes, xs, ys)
        known = {name.lower() for name in self.anchors.names}
        if missing := [name for name in p.more_classes or () if name.lower() not in known]:
            raise ParamsError(
                f"more_classes has {', '.join(missing)}, which classes lacks. A registered model "
                "adds it when it starts to train on a --data_dir, in a new --logdir."
            )
        for kind in p.classes:
            kind._UseAll()  # Sizes are first read in a step, after overrides have been checked.
        if p.training_scans:
            p.training_scans._UseAll()  # Only predicting reads them.
        head = layers.FCLayer.Params(activation="NONE", params_init=WeightInit.Gaussian(0.01))
        width = self.anchors.per_cell * sum(_OUTPUTS)
        self.CreateChild("head", head.Set(input_dim=self.backbone.output_dim, output_dim=width))

    def FixShapes(self, input_batch: NestedMap) -> NestedMap:
        """Pads the scans, and matches the boxes to anchors, which XLA could not compile."""
        assigned = self.anchors.Assign(input_batch.boxes, input_batch.types)
        return NestedMap(points=_Padded(input_batch.points), targets=self.anchors.ByFrame(assigned))

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> tf.Tensor:
        """`[batch, anchors, 9]`: each anchor's logit, 7 residuals, and its direction's logit."""
        canvas = self.pillars.FProp(theta.pillars, input_batch.points)
        outputs = self.head.FProp(theta.head, self.backbone.FProp(theta.backbone, canvas))
        outputs = tf.cast(tensors.Widen(outputs), tf.float32)
        return tf.reshape(outputs, [shapes.GetShape(canvas)[0], self.anchors.count, sum(_OUTPUTS)])

    def ComputeLoss(
        self, theta: NestedMap, predictions: tf.Tensor, input_batch: NestedMap
    ) -> tuple[Metrics, dict[str, tf.Tensor]]:
        """Each loss is summed over the anchors, and divided by the matched anchors plus frames."""
        p, rows = self.params, tf.reshape(predictions, [-1, sum(_OUTPUTS)])
        if "targets" in input_batch:
            assigned = self.anchors.FromFrames(input_batch.targets)
        else:
            assigned = self.anchors.Assign(input_batch.boxes, input_batch.types)
        logits, residuals, directions = tf.split(tf.gather(rows, assigned.indices), _OUTPUTS, 1)
        true_residuals, true_directions = anchors.Residuals(assigned.anchors, assigned.boxes)
        labels = tf.gather(self.anchors.Labels(), assigned.indices % self.anchors.count)
        class_weights = tf.gather([float(kind.weight) for kind in p.classes], labels)
        class_weights *= assigned.weights

        def WeightedSum(losses: tf.Tensor) -> tf.Tensor:
            """Sums `[matched anchors, terms]` losses, each weighted by its anchor's
            `class_weights`."""
            return tf.reduce_sum(class_weights[:, None] * losses)

        def Focal(margins: tf.Tensor) -> tf.Tensor:
            """(1 - q)^gamma * -log q, for the probability q = sigmoid(margin) of the truth."""
            return tf.exp(-p.focal_gamma * tf.nn.softplus(margins)) * tf.nn.softplus(-margins)

        background = tf.where(assigned.is_background, Focal(-rows[:, 0] - _PRIOR_LOGIT), 0.0)
        errors = residuals - true_residuals
        # A box turned by half a circle is the same box. The direction tells the two apart.
        errors = tf.abs(tf.concat([errors[:, :6], tf.sin(errors[:, 6:])], 1))
        near = tf.minimum(errors, _HUBER_DELTA)
        sums = {
            "focal_loss": p.focal_alpha * WeightedSum(Focal(logits + _PRIOR_LOGIT))
            + (1 - p.focal_alpha) * tf.reduce_sum(background),
            "box_loss": WeightedSum(near * near / (2 * _HUBER_DELTA) + errors - near),
            "direction_loss": WeightedSum(
                tf.nn.sigmoid_cross_entropy_with_logits(true_directions[:, None], directions)
            ),
        }
        sums["loss"] = (
            sums["focal_loss"]
            + p.box_loss_weight * sums["box_loss"]
            + p.direction_loss_weight * sums["direction_loss"]
        )
        matched = tf.reduce_sum(assigned.weights)
        frames = tf.cast(tf.shape(predictions)[0], tf.float32)
        weight = matched + frames  # Never 0, and the same in sum however a batch is split.
        metrics = {name: (total / weight, weight) for name, total in sums.items()}
        return metrics | {"matched_anchors": (matched / frames, frames)}, {}

    def CheckData(self, generator: BaseInputGenerator) -> None:
        if not isinstance(generator, KittiInput):
            return
        frames = generator.frames.values()
        examples = generator.examples.Sample(kitti_layout.SAMPLE_SIZE)
        sample = [generator.frames[x.name] for x in examples]
        if self.params.training_scans:  # Older runs have none, and go on as they began.
            kitti_layout.CheckLabelsAreInView(sample)
        if self.params.input is None or generator is not self.input:
            plots.Require()  # Now, and not once training has ended.
            return
        kitti_layout.CheckLabelsMeetPoints(sample)
        types, boxes = map(np.concatenate, zip(*(frame.objects for frame in frames), strict=True))
        closest = {
            kind.name: self.anchors.BestIoU(kind, class_boxes)
            for kind in self.params.classes
            if len(class_boxes := boxes[types == kind.name.lower()])
        }
        faults = [
            f"The best anchor for a {c.name} has an IoU of {closest[c.name]:.2f}, and needs "
            f"{c.match_iou}."
            if c.name in closest
            else f"No training frame has a {c.name}."
            for c in self.params.classes
            if closest.get(c.name, 0.0) < c.match_iou
        ]
        if len(faults) == len(self.params.classes):
            raise DataError(
                f"No anchor matches any box in {generator.params.data_dir}. {' '.join(faults)}\n"
                "Check the names and sizes in task.classes, that task.pillars.x_range and y_range "
                "cover the objects, and the calibration."
            )
        if seen := self.params.training_scans:
            kitti_layout.CheckBoxesFitPoints(sample)
            self._CheckTypes(types, generator.params.data_dir)
            cell = self.params.pillars.pillar_size * Backbone.STRIDE
            grid_ranges.CheckCellsPartObjects(sample, self.anchors.names, cell)
            if self.params.pillars.scales_reflectance:
                scan_ranges.CheckOneScale(generator.params.data_dir, seen)
        for fault in faults:
            _log.warning("%s See task.classes.", fault)
        self._ReportBoxesOutside(frames)

    def _ReportBoxesOutside(self, frames: Iterable[Frame]) -> None:
        """Says what is left outside a range that the user has set, or is too little to widen it."""
        for name, boxes in grid_ranges.BoxesByClass(frames, self.anchors.names).items():
            for axis, key in enumerate(grid_ranges.KEYS):
                span = self.params.pillars.Get(key)
                if count := grid_ranges.CountOutside(span, axis, boxes):
                    _log.info(
                        "%s: %d of %d boxes lie outside task.pillars.%s, %s, and are not learnt.",
                        *(name, count, len(boxes), key, span),
                    )

    def _CheckTypes(self, types: np.ndarray, source: str) -> None:
        """Refuses labels that seem to call one of the classes by another name."""
        others = collections.Counter(types.tolist())
        counts = {name: others.pop(name.lower(), 0) for name in self.anchors.names}
        absent = [number for number, count in enumerate(counts.values()) if not count]
        if absent and others.total() > sum(counts.values()):
            ((commonest, count),) = others.most_common(1)
            raise DataError(
                f"Most objects in {source} would be learnt as background, such as the {count:,} of "
                f"the type {commonest}, and none is a {self.anchors.names[absent[0]]}. Name the "
                f"labels' own types, as with task.classes[{absent[0]}].name={commonest}, or leave "
                "the absent classes out of task.classes."
            )

    def _ScoreAnchors(self, theta: NestedMap, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each anchor's corrected box, `[batch, anchors, 7]`, and its score, `[batch, anchors]`."""
        outputs = self.ComputePredictions(theta, NestedMap(points=points))
        logits, residuals, directions = tf.split(outputs, _OUTPUTS, 2)
        is_reversed = tf.cast(directions[..., 0] > 0, tf.float32)
        boxes = anchors.Corrected(self.anchors.Boxes(), residuals, is_reversed)
        return boxes, tf.sigmoid(logits[..., 0] + _PRIOR_LOGIT)

    def Detect(self, theta: NestedMap, points: tf.Tensor) -> NestedMap:
        """Finds the objects in `[batch, points, 4]`.

        Returns:
            `boxes` `[batch, classes, slots, 7]`, best first, with `scores` and `mask`
            `[batch, classes, slots]`. Unused slots are all 0.
        """
        p, (boxes, scores) = self.params, self._ScoreAnchors(theta, points)
        is_own = tf.one_hot(self.anchors.Labels(), len(p.classes), True, False)
        boxes, scores, mask = detection_decoder.DecodeWithNMS(
            boxes,
            tf.where(is_own, scores[..., None], -1.0),
            p.nms_iou_threshold,
            p.score_threshold,
            p.max_boxes_per_class,
            use_oriented_per_class_nms=True,
        )
        return NestedMap(boxes=boxes * mask[..., None], scores=scores, mask=mask)

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        points = _Padded(input_batch.points) if self.params.jit_compile else input_batch.points
        return NestedMap(self.Detect(theta, points), scans=input_batch.scans)

    def MainMetric(self) -> tuple[str, str]:
        return "decoder", kitti_report.MAIN_METRIC

    def CreateDecoderMetrics(self) -> dict[str, BaseMetric]:
        p = self.params
        files = self._KittiInputParams()
        read_frame = functools.partial(Frame, encoding=files.encoding, image_size=files.image_size)
        report = kitti_report.KittiReport(
            self.anchors.names, self._extent, p.num_pictures, read_frame
        )
        return report.Metrics()

    def PostProcessDecodeOut(
        self, decode_out: NestedMap, metrics: Mapping[str, Any]
    ) -> list[tuple[str, Any]]:
        found = prediction.Unbatch(decode_out, self.anchors.names)
        report = metrics[kitti_report.MAIN_METRIC]
        return [
            (report.Update(scan, detections), detections.ToJson())
            for scan, detections in zip(decode_out.scans, found, strict=True)
        ]

    def NamedAxes(self) -> list[NamedAxis]:
        """Each class has a block of the head's outputs. As in labels, letter case is ignored."""
        block = self.anchors.per_cell // len(self.anchors.names) * sum(_OUTPUTS)
        outputs = [name.lower() for name in self.anchors.names for _ in range(block)]
        return named_axes.Of(self.head, "classes", outputs)

    def DetectInScans(self, points: tf.Tensor) -> dict[str, tf.Tensor]:
        """As `Detect`, with `class_names`. A scan unlike the training scans fails its batch."""
        points, faults = self._InView(points)
        with tf.control_dependencies([served_scans.Refuse(faults)]):
            found = self.Detect(self.theta, tf.identity(points))
        return dict(found, class_names=tf.constant(self.anchors.names))

    def CandidatesInScans(self, points: tf.Tensor) -> dict[str, tf.Tensor]:
        """What suppression would choose from. A scan with a `fault` has NaN for its scores."""
        points, faults = self._InView(points)
        boxes, scores = self._ScoreAnchors(self.theta, points)
        scores = tf.where(faults[:, None] > 0, math.nan, scores)
        return {"boxes": boxes, "scores": scores, "labels": self.anchors.Labels(), "fault": faults}

    def _InView(self, points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The scans, cut to the view of the training scans, and the fault of each."""
        if not (seen := self.params.training_scans):
            return points, tf.zeros(tf.shape(points)[:1], tf.int32)
        points = served_scans.CutToView(points, seen)
        return points, served_scans.Faults(points, seen, self.pillars.reflectance_scales)

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        feeds = {"points": tf.TensorSpec([None, None, 4])}

        def Example(count: int) -> dict[str, np.ndarray]:
            seen = self.params.training_scans or ScanRanges()
            return {"points": served_scans.Examples(count, seen)}

        def DetectUnchecked(points: tf.Tensor) -> dict[str, tf.Tensor]:
            """The handler has cut the scan to its own camera's view, and checked it."""
            return dict(self.Detect(self.theta, points))

        return {
            "default": ServingFunction(self.DetectInScans, feeds, Example),
            "candidates": ServingFunction(self.CandidatesInScans, feeds, Example, portable=True),
            "unchecked": ServingFunction(DetectUnchecked, feeds, exported=False),
        }

    def ServingMetadata(self) -> dict[str, Any]:
        p, seen = self.params, self.params.training_scans
        thresholds = ("score_threshold", "nms_iou_threshold", "max_boxes_per_class")
        return {
            "class_names": self.anchors.names,
            **{key: p.Get(key) for key in thresholds},
            **{key: p.pillars.Get(key) for key in ("x_range", "y_range", "z_range", "pillar_size")},
            "reflectance_scales": self.pillars.reflectance_scales,
            "azimuth": seen.azimuth if seen else None,
            "faults": served_scans.FAULTS,
        }

    def CreatePredictHandler(self) -> PredictHandler:
        seen, image_size = self.params.training_scans, self._KittiInputParams().image_size
        scales = self.pillars.reflectance_scales
        return prediction.ScanHandler(self.anchors.names, self._extent, seen, scales, image_size)

    def _KittiInputParams(self) -> KittiInput.Params:
        """The input's params, or the defaults if the task was given another kind of input."""
        p = self.params
        return p.input if isinstance(p.input, KittiInput.Params) else KittiInput.Params()


def _Padded(points: tf.Tensor) -> tf.Tensor:
    """`[batch, points, 4]`, filled up to one of a few numbers of points."""
    count = shapes.GetShape(points)[1]
    spare = shapes.DoubledUntil(_MIN_FIXED_POINTS, count) - count
    return tf.pad(tf.cast(points, tf.float32), [[0, 0], [0, spare], [0, 0]], constant_values=FAR)
