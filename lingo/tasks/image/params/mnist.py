"""Models of MNIST's handwritten digits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo import model_registry
from lingo.core import layers
from lingo.core.layers import combinators
from lingo.core.model import schedule
from lingo.core.model.model_params import MultiTaskModelParams, SingleTaskModelParams
from lingo.core.model.models import MultiTaskModel
from lingo.core.params import Params
from lingo.errors import DataError
from lingo.tasks.image import classifier, digits, gan, input_generator, mnist_files, pictures


class Base(SingleTaskModelParams):
    """MNIST's two data sets. A subclass adds a `Task`."""

    def Train(self) -> input_generator.MnistTrainInput.Params:
        return input_generator.MnistTrainInput.Params()

    def Test(self) -> input_generator.MnistTestInput.Params:
        return input_generator.MnistTestInput.Params()

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        if p.input.cls is input_generator.MnistTrainInput and p.input.data_dir:
            with contextlib.suppress(DataError):  # The check of the data will report it.
                folder = Path(p.input.data_dir).expanduser()
                images, _ = mnist_files.Load(folder, p.input.data, p.input.label)
                if not digits.FillBox(images[:1000], p.input.digit_box):  # As in Fashion-MNIST.
                    yield "input.digit_box", None
                    spreads = np.ptp(images, axis=(1, 2, 3)).tolist()
                    yield "input.flat_below", pictures.FlatBelow(spreads)


@model_registry.RegisterSingleTaskModel
class LeNet5(Base):
    """LeNet-5, which reads over 99% of MNIST's test digits right after a minute or two."""

    BN = False
    DROPOUT = 0.2
    STEPS = 1400
    SAMPLE_STEPS = 400
    """For the embedded sample, of which that is already 13 passes."""

    def Train(self) -> input_generator.MnistTrainInput.Params:
        return super().Train().Set(batch_size=128)

    def Task(self) -> classifier.ModelV1.Params:
        p = classifier.ModelV1.Params(
            name="lenet5",
            filter_shapes=[(5, 5, 1, 20), (5, 5, 20, 50)],
            window_shapes=[(2, 2), (2, 2)],
            batch_norm=self.BN,
            dropout_prob=self.DROPOUT,
        )
        p.softmax.input_dim = 300
        p.softmax.num_classes = 10
        p.train.max_steps = self.STEPS
        p.train.learning_rate = 2e-3
        p.train.lr_schedule = schedule.CosineSchedule.Params(final_value=0.01)
        p.eval.samples_per_summary = 0
        return p

    def ProposeParams(self, p: Any) -> Iterator[tuple[str, Any]]:
        yield from super().ProposeParams(p)
        is_sample = p.input.cls is input_generator.MnistTrainInput and not (
            p.input.data_dir or p.input.ckpt
        )
        follows = schedule.FollowsMaxSteps(p.train.lr_schedule)
        if is_sample and follows and p.train.max_steps == LeNet5.STEPS:
            yield "task.train.max_steps", self.SAMPLE_STEPS


@model_registry.RegisterSingleTaskModel(name="test.MnistV2")
class MnistV2(Base):
    """One convolution and a softmax. It exists for its golden values, and reads digits poorly."""

    def Task(self) -> classifier.ModelV2.Params:
        p = classifier.ModelV2.Params(
            name="testv2",
            extract=layers.Conv2DLayerNoPadding.Params(
                filter_shape=(5, 5, 1, 50), filter_stride=(2, 2)
            ),
            label_smoothing=0.1,
        )
        p.softmax.input_dim = 50
        p.softmax.num_classes = 10
        p.train.max_steps = 200
        p.train.learning_rate = 0.1
        p.eval.samples_per_summary = 0
        return p


@model_registry.RegisterSingleTaskModel
class Gan(Base):
    """Draws digits: two learners in one task. Its samples are train/samples-<step>.png."""

    def Train(self) -> input_generator.MnistTrainInput.Params:
        return super().Train().Set(batch_size=64)

    def Task(self) -> gan.GanTask.Params:
        p = gan.GanTask.Params(name="gan")
        p.train.max_steps = 4000
        p.train.ema_decay = 0.99
        p.train.ema_decay_moving_vars = True
        p.eval.samples_per_summary = 0
        return p


@model_registry.RegisterMultiTaskModel
class DigitAndParity(MultiTaskModelParams):
    """Two tasks that share their features: which digit it is, and whether it is odd."""

    def Train(self) -> Params:
        return self._Inputs(Base().Train().Set(batch_size=64))

    def Test(self) -> Params:
        return self._Inputs(Base().Test())

    def Model(self) -> MultiTaskModel.Params:
        p = MultiTaskModel.Params(shared_layers=["extract"])
        for name, classes, share in (("digit", 10, 0.7), ("parity", 2, 0.3)):
            task = classifier.ModelV2.Params(name="classifier", extract=self._Features())
            task.softmax.Set(input_dim=128, num_classes=classes)
            task.train.learning_rate = 1e-3
            task.eval.samples_per_summary = 0
            p.task_params.Define(name, task, f"Tells the {name}.")
            p.task_probs.Define(name, share, "Its share of the steps.")
        p.train.max_steps = 2000
        return p

    def _Inputs(self, digit: Params) -> Params:
        inputs = Params()
        inputs.Define("digit", digit, "Labelled with the digit.")
        inputs.Define("parity", digit.Copy().Set(label_modulus=2), "Labelled 1 where it is odd.")
        return inputs

    def _Features(self) -> combinators.SequentialLayer.Params:
        p = combinators.SequentialLayer.Params()
        for i, shape in enumerate([(5, 5, 1, 16), (5, 5, 16, 32), (4, 4, 32, 128)]):
            p.sub += [
                layers.ConvolutionLayer.Params(
                    name=f"conv{i}", filter_shape=shape, filter_stride=2, padding="VALID", bias=True
                ),
                combinators.MapLayer.Params(name=f"relu{i}", fn=tf.nn.relu),
            ]
        return p
