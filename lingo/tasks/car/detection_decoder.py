"""From a detector's many overlapping boxes to one for each object."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import shapes
from lingo.errors import UserError
from lingo.tasks.car import ops

__all__ = ["DecodeWithNMS"]
left_out.ExplainIn(__name__)


def DecodeWithNMS(
    predicted_bboxes: tf.Tensor,
    classification_scores: tf.Tensor,
    nms_iou_threshold: float | Sequence[float],
    score_threshold: float | Sequence[float],
    max_boxes_per_class: int | None = None,
    use_oriented_per_class_nms: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Non-maximum suppression. It runs eagerly, in a graph and in an export.

    The oriented kind keeps, for each class and best first, the boxes that score at least the
    threshold and whose 3D IoU with each box kept so far is at most the limit. Unused slots hold
    box 0 with a score of 0.

    The other kind runs once for all classes, on `(x, y, dx, dy)` without the heading. A box counts
    with its best class's score, or with 0 if that is class 0, the background, and must be above the
    threshold. Unused slots hold box 0 with its scores.

    Args:
        predicted_bboxes: `[batch, boxes, 7]`.
        classification_scores: `[batch, boxes, classes]`.
        nms_iou_threshold: One number, or for the oriented kind one for each class.
        score_threshold: The same.
        max_boxes_per_class: The number of slots. By default there is one for each box.
        use_oriented_per_class_nms: Chooses the oriented kind.

    Returns:
        Boxes `[batch, classes, slots, 7]`, their scores `[batch, classes, slots]`, and a mask of
        that shape which is 1 for the slots in use.
    """
    boxes = tf.convert_to_tensor(predicted_bboxes)
    scores = tf.convert_to_tensor(classification_scores)
    exact = ops.Boxes(boxes, "predicted_bboxes", 3)
    if not scores.shape.is_compatible_with([*exact.shape[:2], None]):
        raise shapes.InputError(
            f"classification_scores must be [batch, boxes, classes], but has shape {scores.shape} "
            f"where predicted_bboxes has {boxes.shape}."
        )
    if max_boxes_per_class is not None and max_boxes_per_class < 0:
        raise UserError(f"max_boxes_per_class must not be negative, but is {max_boxes_per_class}.")
    scores = tf.ensure_shape(scores, [None] * 3)
    batch, count, classes = shapes.GetShape(scores)
    slots = count if max_boxes_per_class is None else max_boxes_per_class
    is_oriented, wide = use_oriented_per_class_nms, tf.cast(scores, tf.float64)
    max_iou = _PerClass(nms_iou_threshold, "nms_iou_threshold", scores, is_oriented)
    min_score = _PerClass(score_threshold, "score_threshold", scores, is_oriented)
    if (known := tf.get_static_value(max_iou)) is not None and not np.all(abs(known - 0.5) <= 0.5):
        raise UserError(f"nms_iou_threshold must be from 0 to 1, but is {nms_iou_threshold}.")
    passes = classes if is_oriented else 1
    max_iou = tf.broadcast_to(max_iou, [passes])
    # Rounded as the scores are, so that a score of 0.7 meets a threshold of 0.7.
    min_score = tf.broadcast_to(tf.cast(tf.cast(min_score, scores.dtype), tf.float64), [passes])

    def Pass(index: tf.Tensor) -> tf.Tensor:
        row, k = index // passes, index % passes
        if is_oriented:
            kept = ops.OrientedNms(exact[row], wide[row, :, k], max_iou[k], min_score[k], slots)
        else:
            kept = _AxisAlignedNms(exact[row], wide[row], max_iou[k], min_score[k], slots)
        return tf.pad(kept, [[0, slots - tf.size(kept)]], constant_values=-1)

    kept = tf.reshape(tf.map_fn(Pass, tf.range(batch * passes)), [batch, passes, slots])
    kept = tf.broadcast_to(kept, [batch, classes, slots])
    indices, spare = tf.maximum(kept, 0), [[0, 0], [0, 1], [0, 0]]  # There may be no box 0.
    out_boxes = tf.gather(tf.pad(boxes, spare), indices, batch_dims=1)
    out_scores = tf.gather(tf.transpose(tf.pad(scores, spare), [0, 2, 1]), indices, batch_dims=2)
    if is_oriented:
        out_scores = tf.where(kept >= 0, out_scores, tf.zeros_like(out_scores))
    return out_boxes, out_scores, tf.cast(kept >= 0, scores.dtype)


def _PerClass(
    value: float | Sequence[float], name: str, scores: tf.Tensor, is_oriented: bool
) -> tf.Tensor:
    """Returns a threshold as float64, after checking that it is one number or one per class."""
    thresholds = tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
    if thresholds.shape.rank and not is_oriented:
        raise UserError(
            f"{name} must be one number, because axis-aligned suppression runs once for all "
            "classes. For one each, set use_oriented_per_class_nms=True."
        )
    if thresholds.shape.rank and not thresholds.shape.is_compatible_with(scores.shape[2:]):
        raise UserError(
            f"{name} must be one number, or one for each of the {scores.shape[2]} classes, but has "
            f"shape {thresholds.shape}."
        )
    return thresholds


def _AxisAlignedNms(
    boxes: tf.Tensor, scores: tf.Tensor, max_iou: tf.Tensor, min_score: tf.Tensor, limit: tf.Tensor
) -> tf.Tensor:
    best = tf.reduce_max(scores, 1)
    best = tf.where(best > scores[:, 0], best, tf.zeros_like(best))
    corners = tf.concat([boxes[:, :2] - boxes[:, 3:5] / 2, boxes[:, :2] + boxes[:, 3:5] / 2], 1)
    corners, best, max_iou, min_score = (
        tf.cast(x, tf.float32) for x in (corners, best, max_iou, min_score)
    )
    return tf.image.non_max_suppression(corners, best, limit, max_iou, min_score)
