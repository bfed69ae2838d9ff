"""What `scan_ranges` does to a scan before prediction, in ops that an export can hold."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from lingo.tasks.car import pillars_network, scan_ranges
from lingo.tasks.car.scan_ranges import GROUND_LAYER_METRES, TILTS, ScanRanges

FAULTS = (
    "",
    "It has no point in the view of the training scans. Turn it so that x is forward and z up.",
    "Its points are much nearer or farther than in the training scans. Give them in metres.",
    "It has far fewer points than the training scans. Give all of it, or train on such scans too.",
    "Its ground is missing, or slopes unlike that of the training scans. Level it, with z up.",
    "Its ground is not at the z of the training scans'. Give it in metres, and move it there.",
    "Its reflectance is unlike that of the training scans. Put it on the same scale.",
)
"""What each number that `Faults` gives means."""

_LAYERS = 256
"""The ground is sought in this many layers round the scanner, which span about 50 m."""


def CutToView(points: tf.Tensor, seen: ScanRanges) -> tf.Tensor:
    """`[batch, points, 4]`, with NaN for those that `scan_ranges.CutToView` would leave out."""
    azimuths = tf.atan2(points[..., 1], points[..., 0])
    low, high = map(math.radians, seen.azimuth)
    has_direction = tf.reduce_any(tf.not_equal(points[..., :3], 0), -1)
    is_kept = (azimuths >= low) & (azimuths <= high) & has_direction
    return tf.where(is_kept[..., None], points, math.nan)


def Faults(points: tf.Tensor, seen: ScanRanges, scales: Sequence[float]) -> tf.Tensor:
    """Returns, for each of `[batch, points, 4]` scans, the index of its first fault, or 0."""
    # A scan may be padded with any point out of range, so copies of its last one do not count.
    is_padding = tf.reduce_all(tf.equal(points, points[:, -1:]), -1)
    is_point = tf.reduce_all(tf.math.is_finite(points), -1) & ~is_padding
    points, weights = tf.where(is_point[..., None], points, 0.0), tf.cast(is_point, tf.float32)
    count, limits = tf.reduce_sum(weights, 1), scan_ranges.Limits(seen)

    def HoldsForMost(condition: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(condition, weights, 0.0), 1) > count / 2

    distances, (nearest, farthest) = tf.norm(points[..., :3], axis=-1), limits["distance"]
    pitches, rolls, on_ground = _GroundPlanes(points, weights)
    is_tilted = _IsOutside(pitches, limits["pitch"]) | _IsOutside(rolls, limits["roll"])
    dips = tf.atan2(-points[..., 2], tf.norm(points[..., :2], axis=-1))
    steep = tf.reduce_sum(tf.where(dips >= math.radians(limits["dip"][0]), weights, 0.0), 1)
    lacks_ground = (on_ground < count * limits["ground_share"][0]) | (
        (steep < count * scan_ranges.STEEP_SHARE) & (on_ground < count * seen.least_ground_share)
    )
    found = {
        1: count < 1,
        2: HoldsForMost(distances < nearest) | HoldsForMost(distances > farthest),
        3: count < limits["points"][0],
        4: is_tilted | lacks_ground,
        5: _IsOutside(_Grounds(points[..., 2], weights), limits["ground"]),
    }
    if seen.has_reflectance:
        values = points[..., 3]
        mean = tf.reduce_sum(values, 1) / tf.maximum(count, 1)
        peak = tf.reduce_max(tf.where(is_point, values, -math.inf), 1)
        is_constant = tf.reduce_min(tf.where(is_point, values, math.inf), 1) >= peak
        scale = pillars_network.FullScales(mean, peak, scales)
        lowest_peak, highest_peak = limits["peak_reflectance"]
        is_peak_wrong = (peak / scale > highest_peak) | ((scale > 1) & (peak / scale < lowest_peak))
        found[6] = is_constant | is_peak_wrong | _IsOutside(mean / scale, limits["reflectance"])
    faults = tf.zeros_like(count, tf.int32)
    for number, is_found in reversed(found.items()):
        faults = tf.where(is_found, number, faults)
    return faults


def Refuse(faults: tf.Tensor) -> tf.Operation:
    """An op that fails, with the cause, unless all the faults are 0."""
    worst = tf.argmax(faults)
    cause = tf.gather(FAULTS, faults[worst])
    return tf.debugging.Assert(tf.equal(faults[worst], 0), ["Scan", worst, cause])


def Examples(count: int, seen: ScanRanges) -> np.ndarray:
    """`[count, points, 4]`: made-up scans that have no fault, padded with NaN."""
    random, shape = np.random.default_rng(count), (count, max(5000, seen.fewest_points))
    azimuths = np.radians(random.uniform(*seen.azimuth, shape))
    radii = random.uniform(0.2, 1.8, shape) * np.clip(10, *seen.distance)
    rises = random.uniform(-4, 2, shape).clip(0)  # Two thirds of the points are the ground.
    mean = np.clip(0.3, *seen.reflectance)
    shares = mean + random.uniform(-0.01, 0.01, shape)
    shares[:, 0] = np.clip(1, *seen.peak_reflectance)
    heights = np.clip(scan_ranges.KITTI_GROUND, *seen.ground) + rises
    xs, ys = radii * np.cos(azimuths), radii * np.sin(azimuths)
    for along, tilts in ((xs, seen.pitch), (ys, seen.roll)):
        heights += (along - along.mean()) * np.tan(np.radians(np.clip(0, *tilts)))
    points = np.stack([xs, ys, heights, shares], -1)
    return np.pad(points, [(0, 0), (0, 10), (0, 0)], constant_values=np.nan)


def _LayerCounts(heights: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Counts `[batch, points]` in each thin layer, as `[batch, layers]`."""
    batch = tf.shape(heights)[0]
    layers = tf.clip_by_value(tf.round(heights / GROUND_LAYER_METRES) + _LAYERS / 2, 0, _LAYERS - 1)
    bins = tf.cast(layers, tf.int32) + _LAYERS * tf.range(batch)[:, None]
    counts = tf.math.unsorted_segment_sum(
        tf.reshape(weights, [-1]), tf.reshape(bins, [-1]), batch * _LAYERS
    )
    return tf.reshape(counts, [batch, _LAYERS])


def _GroundPlanes(points: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the pitch and roll of each scan's fullest thin layer, and its number of points."""
    tilts = np.array(TILTS, np.float32)
    along_x, along_y = np.tan(np.radians(tilts)).T[..., None, None]
    heights = points[..., 2] - along_x * points[..., 0] - along_y * points[..., 1]
    weights = tf.tile(weights, [len(TILTS), 1])  # [tilts * batch, points]
    counts = _LayerCounts(tf.reshape(heights, tf.shape(weights)), weights)
    fullest = tf.reduce_max(counts[:, 1:-1], 1)  # The outer layers hold all that lies beyond.
    fullest = tf.reshape(fullest, [len(TILTS), -1])
    best = tf.gather(tilts, tf.argmax(fullest, 0))
    return best[:, 0], best[:, 1], tf.reduce_max(fullest, 0)


def _Grounds(heights: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The z of each scan's thin layer that has the most points, among the lower half of them."""
    counts = _LayerCounts(heights, weights)
    room = tf.reduce_sum(counts, 1, keepdims=True) / 2 - tf.cumsum(counts, 1, exclusive=True)
    fullest = tf.cast(tf.argmax(tf.minimum(counts, room), 1), tf.float32)
    return (fullest - _LAYERS / 2) * GROUND_LAYER_METRES


def _IsOutside(values: tf.Tensor, limits: tuple[float, float]) -> tf.Tensor:
    return (values < limits[0]) | (values > limits[1])
