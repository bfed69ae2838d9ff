"""The network of PointPillars (Lang et al., 2019): from points to a map seen from above."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from lingo.core import layers
from lingo.core.base import compilation, shapes
from lingo.core.base.layer import BaseLayer
from lingo.core.params import ParamsError, Positive, Probability, Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.car import scan_ranges

__all__ = ["Backbone", "PillarEncoder"]

_POINT_FEATURES = 9


def FullScales(mean: tf.Tensor, peak: tf.Tensor, scales: Sequence[float]) -> tf.Tensor:
    """Returns, for each scan, the value that stands for full reflectance, such as 1 or 255.

    It is `scan_ranges.FullScale` for tensors of each scan's mean and highest reflectance.
    """
    chosen = tf.zeros_like(mean) + scales[-1]
    for scale in reversed(scales[:-1]):
        chosen = tf.where((peak if scale == scan_ranges.PERCENT else mean) <= scale, scale, chosen)
    return chosen


class PillarEncoder(BaseLayer):
    """Describes each column of a grid by the largest of each feature of its points.

    Every point in range counts: there is no cap on the pillars, or on the points in one.
    """

    class Params(BaseLayer.Params):
        x_range: tuple[float, float] = (0.0, 69.12)
        """The grid's extent ahead of the scanner, in metres."""
        y_range: tuple[float, float] = (-39.68, 39.68)
        """The grid's extent to the left, in metres."""
        z_range: tuple[float, float] = (-3.0, 1.0)
        """The grid's extent upward, in metres."""
        pillar_size: Positive = 0.16
        """The side of a column."""
        output_dim: Size = 64
        """The number of features."""
        bn_decay: Probability = 0.99
        """How much of batch norm's moving statistics each step keeps."""
        scales_reflectance: bool = True
        """Reads a scan's reflectance as 0 to 1, to 255 or to 65,535, as its mean shows."""
        reads_percent: bool = True
        """Reads a scan as 0 to 100, and not as 0 to 255, if none of its reflectances is over
        100."""

        _IN_OLDER_RUNS = {"scales_reflectance": False, "reads_percent": False}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        for name in ("x_range", "y_range", "z_range"):
            if p.Get(name)[0] >= p.Get(name)[1]:
                raise ParamsError(f"{name} must be (low, high), but is {p.Get(name)}.")
        self._low, self._high = zip(p.x_range, p.y_range, p.z_range, strict=True)
        self.shape = tuple(
            math.ceil((high - low) / p.pillar_size - 1e-6) for low, high in (p.x_range, p.y_range)
        )
        """The number of pillars along x and along y."""
        self.reflectance_scales = scan_ranges.ReflectanceScales(p)
        fc = layers.ProjectionLayer.Params(
            input_dim=_POINT_FEATURES, output_dim=p.output_dim, batch_norm=True
        )
        fc.bn_params.decay = p.bn_decay
        self.CreateChild("fc", fc)

    def FProp(self, theta: NestedMap, points: tf.Tensor) -> tf.Tensor:
        """`[batch, points, 4]` to `[batch, *shape, output_dim]`. It ignores points out of range."""
        points = tf.cast(points, tf.float32)  # Half precision would put them in other pillars.
        low, high = tf.constant(self._low, tf.float32), tf.constant(self._high, tf.float32)
        is_within = tf.reduce_all((points[..., :3] >= low) & (points[..., :3] < high), -1)
        is_used = is_within & tf.math.is_finite(points[..., 3])
        encode = self._EncodeAll if compilation.IsCompiling() else self._EncodeUsed
        shape = [shapes.GetShape(points)[0], *self.shape, self.params.output_dim]
        return tf.reshape(encode(theta, points, is_used), shape)

    def _EncodeUsed(self, theta: NestedMap, points: tf.Tensor, is_used: tf.Tensor) -> tf.Tensor:
        """`[pillars of the batch, output_dim]`. It works only on those that have a point."""
        batch, used = shapes.GetShape(points)[0], tf.where(is_used)
        points, frame = tf.gather_nd(points, used), tf.cast(used[:, 0], tf.int32)
        pillar, offsets = self._Locate(points, frame)
        pillars, owner = tf.unique(pillar)
        features = self._Features(points, offsets, frame, batch, owner, tf.size(pillars))
        described = self.fc.FProp(theta.fc, features)
        pooled = tf.math.unsorted_segment_max(described, owner, tf.size(pillars))
        shape = [batch * math.prod(self.shape), self.params.output_dim]
        return tf.scatter_nd(pillars[:, None], pooled, shape)

    def _EncodeAll(self, theta: NestedMap, points: tf.Tensor, is_used: tf.Tensor) -> tf.Tensor:
        """Encodes the points in shapes that do not depend on the points' values, as XLA needs.

        The points that are not used move to the first pillar of one more frame, which is dropped.
        """
        batch = shapes.GetShape(points)[0]
        count = batch * math.prod(self.shape) + 1
        points = tf.reshape(tf.where(is_used[..., None], points, [*self._low, 0.0]), [-1, 4])
        frame = tf.reshape(tf.where(is_used, tf.range(batch)[:, None], batch), [-1])
        pillar, offsets = self._Locate(points, frame)
        features = self._Features(points, offsets, frame, batch + 1, pillar, count)
        paddings = tf.cast(tf.reshape(~is_used, [-1, 1]), tf.float32)
        described = self.fc.FProp(theta.fc, features, paddings)
        # No feature is below 0, so this changes only the empty pillars, whose maximum is -inf.
        return tf.nn.relu(tf.math.unsorted_segment_max(described, pillar, count))[:-1]

    def _Locate(self, points: tf.Tensor, frame: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The number of each point's pillar in the batch, and its place from that one's centre."""
        rows, columns = self.shape
        # A graph would turn a division into this product, and so put points that lie on an edge in
        # other pillars than eager code does.
        place = (points[:, :2] - self._low[:2]) * (1 / self.params.pillar_size)
        cell = tf.minimum(tf.cast(place, tf.int32), [rows - 1, columns - 1])
        pillar = (frame * rows + cell[:, 0]) * columns + cell[:, 1]
        return pillar, place - tf.cast(cell, tf.float32) - 0.5

    def _Features(
        self,
        points: tf.Tensor,
        offsets: tf.Tensor,
        frame: tf.Tensor,
        num_frames: tf.Tensor,
        pillar: tf.Tensor,
        num_pillars: tf.Tensor,
    ) -> tf.Tensor:
        """`[points, 9]`, for `[points, 4]` that each lie in a `frame` and a `pillar`."""
        low, high = tf.constant(self._low, tf.float32), tf.constant(self._high, tf.float32)
        xyz, reflectance = tf.split(points, [3, 1], 1)
        if self.params.scales_reflectance:
            mean = tf.math.unsorted_segment_mean(reflectance, frame, num_frames)
            peak = tf.math.unsorted_segment_max(reflectance, frame, num_frames)
            reflectance /= tf.gather(FullScales(mean, peak, self.reflectance_scales), frame)
        means = tf.math.unsorted_segment_mean(xyz, pillar, num_pillars)
        features = [  # All of about the same size, so that none starts out drowning the others.
            (2 * xyz - (low + high)) / (high - low),
            reflectance,
            xyz - tf.gather(means, pillar),
            offsets,
        ]
        return tf.concat(features, 1)


class Backbone(BaseLayer):
    """Stages of convolutions that each halve the map. All are enlarged to the first, and joined."""

    STRIDE = 2
    """How many pillars lie along the side of a cell of the output."""

    class Params(BaseLayer.Params):
        input_dim: Size = 0
        """The channels that come in."""
        stage_dims: list[Size] = [64, 128, 256]
        """The channels of each stage."""
        stage_layers: list[Size] = [4, 6, 6]
        """The number of 3x3 convolutions in each stage."""
        upsampled_dim: Size = 128
        """The channels that each stage adds to the output."""
        bn_decay: Probability = 0.99
        """How much of batch norm's moving statistics each step keeps."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if not p.stage_dims or len(p.stage_dims) != len(p.stage_layers):
            raise ParamsError(
                "stage_dims and stage_layers must each have one entry for each stage."
            )
        self.output_dim = len(p.stage_dims) * p.upsampled_dim
        convs, ups, dim = [], [], p.input_dim
        for stage, (width, depth) in enumerate(zip(p.stage_dims, p.stage_layers, strict=True)):
            for index in range(depth):
                conv = layers.Conv2DLayer.Params(name=f"stage{stage}_{index}", bn_decay=p.bn_decay)
                stride = 1 if index else self.STRIDE
                conv.Set(filter_shape=(3, 3, dim, width), filter_stride=(stride, stride))
                convs.append(conv)
                dim = width
            # A transposed convolution whose windows do not overlap is one product of matrices.
            up = layers.ProjectionLayer.Params(name=f"up{stage}", input_dim=dim, activation="NONE")
            ups.append(up.Set(output_dim=self.STRIDE ** (2 * stage) * p.upsampled_dim))
        self.CreateChildren("convs", convs)
        self.CreateChildren("ups", ups)
        self.CreateChild("bn", layers.BatchNormLayer.Params(dim=self.output_dim, decay=p.bn_decay))

    def FProp(self, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
        """`[batch, rows, columns, input_dim]` to `[batch, rows / 2, columns / 2, output_dim]`."""
        x, outputs, first = inputs, [], 0
        for stage, depth in enumerate(self.params.stage_layers):
            for index in range(first, first + depth):
                x, _ = self.convs[index].FProp(theta.convs[index], x)
            first += depth
            up = self.ups[stage].FProp(theta.ups[stage], x)
            outputs.append(tf.nn.depth_to_space(up, self.STRIDE**stage) if stage else up)
        _, rows, columns, _ = shapes.GetShape(outputs[0])  # The others may have been rounded up.
        joined = tf.concat([output[:, :rows, :columns] for output in outputs], -1)
        return tf.nn.relu(self.bn.FProp(theta.bn, joined))
