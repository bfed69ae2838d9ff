"""A generative adversarial network: one task with two losses, and a hook that draws its samples."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from lingo.core import layers
from lingo.core.base import random_streams, tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.devices import cluster_factory, replicas
from lingo.core.model.learner import Learner
from lingo.core.model.metrics import Metrics
from lingo.core.model.optimizer import Adam
from lingo.core.model.serving_functions import ServingFunction
from lingo.core.model.task import BaseTask
from lingo.core.model.train_params import TrainParams
from lingo.core.params import Size
from lingo.core.params.nested_map import NestedMap
from lingo.core.runtime.hooks import Hook, Session

__all__ = ["Discriminator", "GanTask", "Generator", "SampleHook"]


class _Convolutional(BaseLayer):
    class Params(BaseLayer.Params):
        image_shape: tuple[Size, Size, Size] = (28, 28, 1)
        """`(height, width, channels)`."""
        channels: Size = 32
        """The width of the layer next to the image. The one beyond it has twice as many."""

    @property
    def _inner_shape(self) -> tuple[int, int, int]:
        """The feature map after two strides of 2."""
        height, width, _ = self.params.image_shape
        return -(-height // 4), -(-width // 4), 2 * self.params.channels


class Generator(_Convolutional):
    """Noise to an image, through a projection and two transposed convolutions."""

    class Params(_Convolutional.Params):
        noise_dim: Size = 32
        """The size of the noise vector."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        size = int(np.prod(self._inner_shape))
        up = layers.TransposedConvolutionLayer.Params(filter_stride=2)
        norm = layers.BatchNormLayer.Params(decay=0.99)
        self.CreateChild(
            "fc",
            layers.ProjectionLayer.Params(
                input_dim=p.noise_dim, output_dim=size, batch_norm=True, bn_params=norm
            ),
        )
        self.CreateChild("up", up.Copy().Set(filter_shape=(4, 4, 2 * p.channels, p.channels)))
        self.CreateChild("norm", norm.Copy().Set(dim=p.channels))
        self.CreateChild(
            "out", up.Set(filter_shape=(4, 4, p.channels, p.image_shape[2]), bias=True)
        )

    def FProp(self, theta: NestedMap, noise: tf.Tensor) -> tf.Tensor:
        """`[batch, noise_dim]` to `[batch, *image_shape]`, from -1 to 1."""
        height, width, _ = self.params.image_shape
        act = tf.reshape(self.fc.FProp(theta.fc, noise), [-1, *self._inner_shape])
        act = tf.nn.relu(self.norm.FProp(theta.norm, self.up.FProp(theta.up, act)))
        return tf.tanh(self.out.FProp(theta.out, act))[:, :height, :width]


class Discriminator(_Convolutional):
    """An image to the logit of its being real."""

    def __init__(self, params: _Convolutional.Params) -> None:
        super().__init__(params)
        p = self.params
        widths = [(p.image_shape[2], p.channels), (p.channels, 2 * p.channels)]
        down = layers.ConvolutionLayer.Params(filter_stride=2, bias=True)
        self.CreateChildren(
            "down", [down.Copy().Set(filter_shape=(4, 4, *pair)) for pair in widths]
        )
        size = int(np.prod(self._inner_shape))
        self.CreateChild(
            "fc", layers.FCLayer.Params(input_dim=size, output_dim=1, activation="NONE")
        )

    def FProp(self, theta: NestedMap, images: tf.Tensor) -> tf.Tensor:
        """`[batch, *image_shape]` to `[batch]`."""
        act = self.CheckInput(images, "images", ["batch", *self.params.image_shape])
        for layer, weights in zip(self.down, theta.down, strict=True):
            act = tf.nn.leaky_relu(layer.FProp(weights, act))
        return self.fc.FProp(theta.fc, tf.reshape(act, [-1, self.fc.params.input_dim]))[:, 0]


class SampleHook(Hook):
    """Draws a grid of samples, from the same noise each time, to a PNG and to TensorBoard."""

    class Params(Hook.Params):
        interval_steps: Size = 500
        """How often. It also draws when training ends."""
        grid_size: Size = 10
        """The rows, and the columns."""

    def IterationFinished(self, session: Session) -> None:
        if session.step % self.params.interval_steps == 0:
            self._Draw(session)

    def SessionFinished(self, session: Session) -> None:
        if not session.error and session.step % self.params.interval_steps:
            self._Draw(session)

    def _Draw(self, session: Session) -> None:
        n = self.params.grid_size
        samples = session.model.GetTask().Sample(n * n).numpy()
        _, height, width, channels = samples.shape
        rows = samples.reshape(n, n, height, width, channels).swapaxes(1, 2)
        session.journal.Image(
            session.step, "samples", rows.reshape(n * height, n * width, channels)
        )


def _LearnerFor(part: str) -> Learner.Params:
    return Learner.Params(
        name=f"{part}_loss",
        bprop_variable_filter=f"/{part}/",
        learning_rate=1e-3,
        optimizer=Adam.Params(beta1=0.5),
    )


class GanTask(BaseTask):
    """The non-saturating GAN (Goodfellow et al., 2014). Both networks step from the same pass.

    A batch has `raw` `[batch, height, width, channels]`, from 0 to 255, and `weight` `[batch]`.
    """

    class Params(BaseTask.Params):
        generator: Generator.Params = Generator.Params()
        """Makes the images."""
        discriminator: Discriminator.Params = Discriminator.Params()
        """Tells them from real ones."""
        train: TrainParams = TrainParams(
            learner=[_LearnerFor("generator"), _LearnerFor("discriminator")],
            hooks=[SampleHook.Params()],
        )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("generator", self.params.generator)
        self.CreateChild("discriminator", self.params.discriminator)

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """The logits of the `real` images, and of as many `fake` ones."""
        real = tf.cast(input_batch.raw / 127.5 - 1, self.fprop_dtype)
        fake = self._Generate(theta, tf.shape(real)[0])
        return NestedMap(real=real, fake=fake).Transform(
            lambda images: tensors.Widen(self.discriminator.FProp(theta.discriminator, images))
        )

    def ComputeLoss(
        self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap
    ) -> tuple[Metrics, dict[str, tf.Tensor]]:
        losses = {
            "generator_loss": tf.nn.softplus(-predictions.fake),
            "discriminator_loss": tf.nn.softplus(predictions.fake)
            + tf.nn.softplus(-predictions.real),
        }
        means = {name: tensors.WeightedMean(x, input_batch.weight) for name, x in losses.items()}
        return means, losses

    def Sample(self, count: int, seed: int = 0) -> tf.Tensor:
        """`count` uint8 images, by the weights' moving averages if the task keeps any."""
        with cluster_factory.SetEval(True), random_streams.GlobalStepContext(seed):
            return _ToBytes(_ToPixels(self._Generate(self.theta, count)))

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        """`default` draws pixels for each row of `noise`; `encoded`, a PNG for each of `seeds`."""
        noise = tf.TensorSpec([None, self.params.generator.noise_dim])
        return {
            "default": ServingFunction(self._Draw, {"noise": noise}, portable=True),
            "encoded": ServingFunction(self._DrawFiles, {"seeds": tf.TensorSpec([None], tf.int64)}),
        }

    def _Draw(self, noise: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"pixels": _ToPixels(self.generator.FProp(self.theta.generator, noise))}

    def _DrawFiles(self, seeds: tf.Tensor) -> dict[str, tf.Tensor]:
        def Noise(seed: tf.Tensor) -> tf.Tensor:
            size = self.params.generator.noise_dim
            return tf.random.stateless_normal([size], [seed, 0], alg="philox")

        pixels = self._Draw(tf.map_fn(Noise, seeds, fn_output_signature=tf.float32))["pixels"]
        return {"image_bytes": tf.io.encode_png(_ToBytes(pixels))}

    def _Generate(self, theta: NestedMap, count: tf.Tensor | int) -> tf.Tensor:
        size = self.params.generator.noise_dim
        seed = random_streams.NextSeed(self.path, self.params.random_seed, shared=True)
        noise = replicas.DrawRows(
            lambda rows: tf.random.stateless_normal([rows, size], seed, alg="philox"), count
        )
        return self.generator.FProp(theta.generator, tf.cast(noise, self.fprop_dtype))


def _ToPixels(images: tf.Tensor) -> tf.Tensor:
    """From -1 to 1, to floats from 0 to 255."""
    return (tensors.Widen(images) + 1) * 127.5


def _ToBytes(pixels: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.round(pixels), tf.uint8)
