"""Models of the user's own pictures."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from lingo import model_registry
from lingo.core.model import optimizer, schedule
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.core.params import origins
from lingo.tasks.image import own_input, pictures
from lingo.tasks.image.augmentation import Augmentation
from lingo.tasks.image.cues import Cues
from lingo.tasks.image.own_classifier import PictureClassifier
from lingo.tasks.image.own_input import PictureInput
from lingo.tasks.image.resnet import ResNet

_log = logging.getLogger(__name__)
_SMALLEST_SIDE = 8
_FEW_PICTURES = 5000
_BRIGHTNESS = 0.4  # With far less, a network learns the exposure, and fails on dimmer photographs.


@model_registry.RegisterSingleTaskModel
class Classifier(SingleTaskModelParams):
    """A small residual network for your own pictures: --data_dir holds train/<class>/*."""

    SIDE = 64
    """Pictures are scaled down to the area of a square of this side, or for classes that differ in
    fine detail of two or four times this side."""
    MIN_STEPS = 300

    def Train(self) -> PictureInput.Params:
        return PictureInput.Params(split="train")

    def Dev(self) -> PictureInput.Params:
        return self.Train().Set(split="dev")

    def Test(self) -> PictureInput.Params:
        return self.Train().Set(split="test")

    def Task(self) -> PictureClassifier.Params:
        network = ResNet.Params()
        p = PictureClassifier.Params(name="classifier", extract=network, label_smoothing=0.05)
        p.softmax.Set(input_dim=network.stage_dims[-1], num_classes=2)
        p.train.max_steps = self.MIN_STEPS
        p.train.optimizer = optimizer.AdamW.Params(weight_decay=0.05)
        p.train.learning_rate = 3e-3
        p.train.lr_schedule = schedule.LinearRampupCosineSchedule.Params(
            warmup_init=0.1, warmup_steps=None, warmup_share=0.05, final_value=0.01
        )
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        if not p.input.data_dir:
            return
        yield from PictureInput.ProposeClasses(p)
        yield from _ProposeReading(p.input, self.SIDE)
        yield "task.softmax.num_classes", len(p.input.class_names)

        if p.task.extract.cls is ResNet:
            height, width, channels = p.input.data_shape
            # The stages work on maps of about 32x32, whatever the pictures' size.
            yield "task.extract.stem_stride", max(1, round(math.sqrt(height * width) / 32))
            yield "task.extract.input_dim", channels
            yield (
                "task.softmax.input_dim",
                [p.task.extract.stem_dim, *p.task.extract.stage_dims][-1],
            )

        # A larger set is given more steps, but fewer passes: 16 over 1,000 pictures, 2 over 60,000.
        examples = PictureInput.Catalogue(p.input).Set(p.input.split)
        count = min(len(examples), p.input.num_samples or math.inf)
        if count < _FEW_PICTURES:
            other = "--model=image.pretrained.Classifier"
            _log.info("With only %s pictures, %s is likely to do better.", f"{count:,}", other)
        steps = round(512 * math.sqrt(count) / p.input.batch_size, -1)
        yield "task.train.max_steps", max(int(steps), self.MIN_STEPS)
        yield from PictureInput.ProposeWholePass(p)


def _ProposeReading(p: PictureInput.Params, side: int) -> Iterator[tuple[str, Any]]:
    """Proposes the pictures' shape and augmentation, and the limits that serving checks."""
    examples = PictureInput.Catalogue(p).Set(p.split)
    yield from own_input.ProposeDepth(p)
    cues = Cues(examples if p.adapt_to_labels else examples.Take([]), p.value_range)
    own_input.RefuseLostSize(p, cues)
    if cues.NeedProportions():
        yield "input.keep_proportions", True
    facts = map(pictures.FactsOf, examples)
    headers = [x.in_version_1 if p.reading_version == 1 else x[:3] for x in facts]
    heights, widths, colours = zip(*headers, strict=True)
    if p.canvas:
        heights = widths = (p.canvas,)
    shapes = [_Shape(heights, widths, side * factor, p.keep_proportions) for factor in (1, 2, 4)]
    height, width = cues.SmallestShape(list(dict.fromkeys(shapes)))
    yield "input.data_shape", (height, width, 3 if any(colours) else 1)

    yield from own_input.ProposeLimits(p)
    yield from own_input.ProposeMeanLevels(p)
    if p.augment and p.augment.cls is Augmentation:
        is_open = origins.Assignment(p.augment, "brightness") is None
        if is_open and p.reading_version > 1:  # Older runs keep the default that they began with.
            yield "input.augment.brightness", _BRIGHTNESS
        for name, value in cues.HarmfulChanges(p.data_shape[:2], p.augment).items():
            yield f"input.augment.{name}", value
        if p.canvas:
            yield "input.augment.zoom", 0.0
        # On a canvas, a picture's level would be mostly that of the padding.
        if p.augment.Get("brightness") and p.reading_version > 1 and not p.canvas:
            yield "input.dim_level", cues.DimLevel(p.data_shape[:2])


def _Shape(
    heights: Sequence[int], widths: Sequence[int], side: int, is_padded: bool
) -> tuple[int, int]:
    """Returns the median height and width, scaled down to the area of a square of `side`."""
    height, width = statistics.median_low(heights), statistics.median_low(widths)
    if is_padded:  # Both tall and wide pictures must fit.
        height = width = statistics.median_high(map(max, heights, widths))
    scale = min(1, side / math.sqrt(height * width))
    return max(round(height * scale), _SMALLEST_SIDE), max(round(width * scale), _SMALLEST_SIDE)
