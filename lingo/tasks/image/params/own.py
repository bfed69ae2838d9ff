"""Models of the user's own pictures."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from lingo import model_registry
from lingo.core.model import optimizer, schedule
from lingo.core.model.model_params import SingleTaskModelParams
from lingo.tasks.image import collection
from lingo.tasks.image.own_classifier import PictureClassifier
from lingo.tasks.image.own_input import PictureInput
from lingo.tasks.image.resnet import ResNet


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

    def HasDataset(self, input_params: PictureInput.Params) -> bool:
        p = input_params
        return not p.data_dir or p.split in PictureInput.Collection(p).sets

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        if not p.input.data_dir:
            return
        collection.Open.cache_clear()  # In a notebook, the files may have changed since a run.
        data = PictureInput.Collection(p.input)
        yield "input.class_names", data.classes
        yield "input.data_shape", data.ProposeShape(self.SIDE)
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
        count = min(len(data.sets["train"]), p.input.num_samples or math.inf)
        steps = round(512 * math.sqrt(count) / p.input.batch_size, -1)
        yield "task.train.max_steps", max(int(steps), self.MIN_STEPS)
        if p.train.lr_schedule.cls is schedule.LinearRampupCosineSchedule:
            yield "task.train.lr_schedule.total_steps", max(p.train.max_steps, 1)
            yield "task.train.lr_schedule.warmup_steps", p.train.lr_schedule.total_steps // 20
