"""Models of the user's own pictures."""

from __future__ import annotations

import logging
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from lingo import model_registry
from lingo.core.data.catalogue import Example
from lingo.core.model import optimizer, schedule
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.errors import DataError
from lingo.tasks.image.own_classifier import PictureClassifier
from lingo.tasks.image.own_input import PictureInput
from lingo.tasks.image.pictures import Header
from lingo.tasks.image.resnet import ResNet

_log = logging.getLogger(__name__)
_SMALLEST_SIDE = 8


@model_registry.RegisterSingleTaskModel
class Classifier(SingleTaskModelParams):
    """A small residual network for your own pictures: --data_dir holds train/<class>/*."""

    SIDE = 64
    """Pictures are scaled down to the area of a square of this side."""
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
            warmup_init=0.1, total_steps=self.MIN_STEPS, final_value=0.01
        )
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        if not p.input.data_dir:
            return
        examples = list(PictureInput.Catalogue(p.input).Set(p.input.split))
        yield "input.class_names", _Classes(p.input, examples)
        yield "input.data_shape", _Shape(examples, self.SIDE)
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
        count = min(len(examples), p.input.num_samples or math.inf)
        steps = round(512 * math.sqrt(count) / p.input.batch_size, -1)
        yield "task.train.max_steps", max(int(steps), self.MIN_STEPS)
        if p.train.lr_schedule.cls is schedule.LinearRampupCosineSchedule:
            yield "task.train.lr_schedule.total_steps", max(p.train.max_steps, 1)
            yield "task.train.lr_schedule.warmup_steps", p.train.lr_schedule.total_steps // 20


def _Classes(p: PictureInput.Params, examples: Sequence[Example]) -> list[str]:
    """In order, with 9 before 10, so that classes which are numbers keep them as their indices."""

    def NaturalOrder(label: str) -> tuple[list[str], str]:
        parts = re.split(r"(\d+)", label)
        return [part.rjust(20, "0") if part.isdigit() else part for part in parts], label

    classes = sorted({example.label for example in examples}, key=NaturalOrder)
    if len(classes) < 2:
        catalogue = PictureInput.Catalogue(p)
        catalogue.inventory.problems.Raise()
        raise DataError(
            f"{catalogue.Source(p.split)} has one class, {classes[0]!r}, and a classifier needs "
            "two. --data_dir must hold train/, or a folder for each class."
        )
    spellings: dict[str, str] = {}
    for label in classes:
        if (first := spellings.setdefault(label.strip().casefold(), label)) != label:
            _log.warning("These count as different classes: %r and %r.", first, label)
            break
    return classes


def _Shape(examples: Sequence[Example], side: int) -> tuple[int, int, int]:
    """The median picture's shape, scaled down to the area of a square of this side."""
    headers = [Header(*example.facts) for example in examples]
    height = statistics.median_low(header.height for header in headers)
    width = statistics.median_low(header.width for header in headers)
    scale = min(1, side / math.sqrt(height * width))
    height, width = (max(round(x * scale), _SMALLEST_SIDE) for x in (height, width))
    return height, width, 1 if all(header.is_grey for header in headers) else 3
