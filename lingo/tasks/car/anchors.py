"""Anchors: the boxes that a detector corrects, and which object each should turn into."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.params import Params, ParamsError, Positive, Probability
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.car import geometry, ops

__all__ = ["AnchorClass"]

_HEADINGS = (0.0, math.pi / 2)
_SEAM = math.pi / 4
"""Where one direction ends and the other starts: away from the headings that roads make common."""
_MAX_LOG_SCALE = 4.0
_MIN_FIXED_MATCHES = 1024


class AnchorClass(Params):
    """A kind of object to detect."""

    name: str = "Car"
    """Its type in the labels."""
    size: tuple[Positive, Positive, Positive] = (3.9, 1.6, 1.56)
    """Its usual length, width and height, in metres."""
    z: float = -1.0
    """The height of its centre above the scanner."""
    match_iou: Probability = 0.6
    """An anchor with this IoU from above learns the object. So does each object's best anchor."""
    background_iou: Probability = 0.45
    """An anchor whose IoU with every object is lower learns that it is background. Anchors between
    the two limits learn nothing."""
    weight: Positive = 1.0
    """How much its objects count in the losses."""

    _IN_OLDER_RUNS = {"weight": 1.0}


class Anchors:
    """The anchor boxes: one for each grid cell, each class and both headings, in that order.

    Args:
        classes: What to detect.
        xs: The centres of the grid's rows.
        ys: The centres of the grid's columns.
    """

    def __init__(self, classes: Sequence[AnchorClass], xs: np.ndarray, ys: np.ndarray) -> None:
        self.names = [kind.name for kind in classes]
        if not classes or len({name.lower() for name in self.names}) < len(classes):
            raise ParamsError(
                f"classes needs entries with names of their own, but has {self.names}."
            )
        for kind in classes:
            if kind.name.split() != [kind.name]:
                raise ParamsError(f"a class's name must be one word, as in labels: {kind.name!r}.")
            if not 0 < kind.background_iou <= kind.match_iou:
                raise ParamsError(f"{kind.name}'s background_iou must be above 0, up to match_iou.")
        self._classes = list(classes)
        self._xs, self._ys = xs, ys
        self.per_cell = len(classes) * len(_HEADINGS)
        self.count = len(xs) * len(ys) * self.per_cell

    def Boxes(self) -> tf.Tensor:
        """Returns every anchor's box, `[count, 7]`."""
        cell_boxes = [
            [0, 0, kind.z, *kind.size, turn] for kind in self._classes for turn in _HEADINGS
        ]
        along_x, along_y = (
            tf.constant(centres, tf.float32)[:, None, None] * tf.one_hot(axis, 7)
            for axis, centres in enumerate([self._xs, self._ys])
        )
        return tf.reshape(along_x[:, None] + along_y + tf.constant(cell_boxes, tf.float32), [-1, 7])

    def Labels(self) -> tf.Tensor:
        """`[count]`: the index of each one's class."""
        return tf.range(self.count) % self.per_cell // len(_HEADINGS)

    def BestIoU(self, kind: AnchorClass, boxes: np.ndarray) -> float:
        """The highest IoU of any of `[objects, 7]` boxes with a nearby anchor of this class.

        It tries the 4 x 4 cells round each box, and so gets through a whole data set in a second.
        """
        xs, ys = (
            centres.take(np.searchsorted(centres, at)[:, None] + np.arange(-2, 2), mode="clip").T
            for centres, at in ((self._xs, boxes[:, 0]), (self._ys, boxes[:, 1]))
        )
        nearby = (
            np.stack(np.broadcast_arrays(x, y, kind.z, *kind.size, turn), 1)
            for x, y, turn in itertools.product(xs, ys, _HEADINGS)
        )
        return max(float(geometry.IoUBev(boxes, anchors).max(initial=0)) for anchors in nearby)

    def Assign(self, boxes: tf.Tensor, types: tf.Tensor) -> NestedMap:
        """What each anchor should learn from `[batch, objects, 7]` boxes of these types.

        Returns:
            `is_background` `[batch * count]`, and for each anchor that learns an object its
            `indices` there, its own box `anchors`, the object's `boxes`, and `weights` of 1.
        """
        all_anchors, total = self.Boxes(), tf.shape(boxes)[0] * self.count
        names = tf.constant([name.lower() for name in self.names])
        found = tf.cast(tf.where(tf.equal(types[..., None], names)), tf.int32)
        objects, frames, labels = tf.gather_nd(boxes, found[:, :2]), found[:, 0], found[:, 2]

        pairs = ops.NearPairs(objects, all_anchors)
        is_alike = tf.equal(tf.gather(labels, pairs[:, 0]), tf.gather(self.Labels(), pairs[:, 1]))
        owner, anchor = tf.unstack(tf.boolean_mask(pairs, is_alike), 2, axis=1)
        iou = geometry.IoUBev(tf.gather(objects, owner), tf.gather(all_anchors, anchor))
        slot, label = tf.gather(frames, owner) * self.count + anchor, tf.gather(labels, owner)

        best = tf.gather(tf.math.unsorted_segment_max(iou, owner, tf.size(labels)), owner)
        is_best = (iou >= best) & (iou > 0)
        is_match = is_best | (iou >= tf.gather([c.match_iou for c in self._classes], label))
        is_near = is_match | (iou >= tf.gather([c.background_iou for c in self._classes], label))
        nearby = tf.math.unsorted_segment_sum(tf.cast(is_near, tf.int32), slot, total)

        # Of two objects that want an anchor, one whose best it is comes first, then the closer.
        wanted = tf.where(is_match)[:, 0]
        claim = tf.gather(iou + tf.cast(is_best, iou.dtype), wanted)
        wanted = tf.gather(wanted, tf.argsort(-claim, stable=True))
        indices, group = tf.unique(tf.gather(slot, wanted))
        first = tf.math.unsorted_segment_min(tf.range(tf.size(group)), group, tf.size(indices))
        chosen = tf.gather(wanted, first)
        return NestedMap(
            is_background=nearby < 1,
            indices=indices,
            anchors=tf.gather(all_anchors, tf.gather(anchor, chosen)),
            boxes=tf.gather(objects, tf.gather(owner, chosen)),
            weights=tf.ones_like(indices, tf.float32),
        )

    def ByFrame(self, assigned: NestedMap) -> NestedMap:
        """What `Assign` gave, with a row for each frame and in one of a few shapes.

        Returns:
            `is_background` `[batch, count]`. As `[batch, matches]`, padded with zeros: `indices`
            within the frame, `weights`, and `boxes`, which have a last axis of 7.
        """
        is_background = tf.reshape(assigned.is_background, [-1, self.count])
        order = tf.argsort(assigned.indices)
        frame = tf.gather(assigned.indices, order) // self.count
        index_in_frame = tf.range(tf.size(frame)) - tf.searchsorted(frame, frame)
        width = shapes.DoubledUntil(_MIN_FIXED_MATCHES, tf.reduce_max(index_in_frame) + 1)

        def Rows(values: tf.Tensor) -> tf.Tensor:
            shape = [tf.shape(is_background)[0], width, *values.shape[1:]]
            return tf.scatter_nd(
                tf.stack([frame, index_in_frame], 1), tf.gather(values, order), shape
            )

        return NestedMap(
            is_background=is_background,
            indices=Rows(assigned.indices % self.count),
            weights=Rows(assigned.weights),
            boxes=Rows(assigned.boxes),
        )

    def FromFrames(self, by_frame: NestedMap) -> NestedMap:
        """What `Assign` gives, from `ByFrame`. The padding stays, with `weights` of 0."""
        starts = tf.range(shapes.GetShape(by_frame.indices)[0])[:, None] * self.count
        anchors = tf.gather(self.Boxes(), tf.reshape(by_frame.indices, [-1]))
        weights = tf.reshape(by_frame.weights, [-1])
        return NestedMap(
            is_background=tf.reshape(by_frame.is_background, [-1]),
            indices=tf.reshape(starts + by_frame.indices, [-1]),
            anchors=anchors,
            # An empty box would have residuals that are not finite.
            boxes=tf.where(weights[:, None] > 0, tf.reshape(by_frame.boxes, [-1, 7]), anchors),
            weights=weights,
        )


def Residuals(anchors: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The `[..., 7]` corrections that turn anchors into boxes, and their directions, 0 or 1."""
    centres = (boxes[..., :3] - anchors[..., :3]) / _Units(anchors)
    sizes = tf.math.log(boxes[..., 3:6] / anchors[..., 3:6])
    is_reversed = (boxes[..., 6] - _SEAM) % (2 * math.pi) >= math.pi
    residuals = tf.concat([centres, sizes, boxes[..., 6:] - anchors[..., 6:]], -1)
    return residuals, tf.cast(is_reversed, boxes.dtype)


def Corrected(anchors: tf.Tensor, residuals: tf.Tensor, directions: tf.Tensor) -> tf.Tensor:
    """The inverse of `Residuals`. The residual gives the axis, and the direction its front end."""
    centres = anchors[..., :3] + residuals[..., :3] * _Units(anchors)
    sizes = anchors[..., 3:6] * tf.exp(tf.minimum(residuals[..., 3:6], _MAX_LOG_SCALE))
    axis = geometry.WrapAngleRad(anchors[..., 6] + residuals[..., 6], _SEAM, _SEAM + math.pi)
    heading = geometry.WrapAngleRad(axis + math.pi * directions)
    return tf.concat([centres, sizes, heading[..., None]], -1)


def _Units(anchors: tf.Tensor) -> tf.Tensor:
    diagonal = tf.norm(anchors[..., 3:5], axis=-1)
    return tf.stack([diagonal, diagonal, anchors[..., 5]], -1)
