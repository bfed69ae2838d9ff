"""MNIST input."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import tensorflow as tf

from lingo.core.data.generators import BaseTinyDatasetInput
from lingo.core.params import Count, NonNegative, ParamsError, Size, UnusedParams
from lingo.core.runtime import bundles
from lingo.tasks.image import decoding, digits, mnist_files

__all__ = ["FakeMnistData", "MnistTestInput", "MnistTrainInput"]


class _MnistInputBase(BaseTinyDatasetInput):
    """`raw` is 0 to 255, and `data` has each image standardised to mean 0 and variance 1."""

    class Params(BaseTinyDatasetInput.Params):
        data_dir: str | None = None
        """A folder with the four IDX files, Keras's `mnist.npz` or Lingvo's checkpoint.

        With neither this nor `ckpt`, the data is a sample of 5,000 digits that ships with lingo.
        """
        download_url: str = mnist_files.DEFAULT_URL
        """Where `--download` finds the IDX files."""
        label_modulus: Size | None = None
        """Labels each image with its digit modulo this: 2 tells odd from even."""
        digit_box: Size | None = 20
        """The side of the square that the digits fill. A picture that is served is cropped to its
        digit and scaled to this. With None it is only stretched to `data_shape`."""
        flat_below: NonNegative = 0.0
        """Without a `digit_box`, serving refuses a picture whose values vary by less than this."""
        data_shape: tuple[Count, ...] = (28, 28, 1)
        batch_size: Size = 256

        _IN_OLDER_RUNS = {"digit_box": None, "flat_below": 0.0}

        def _UnusedParams(self) -> UnusedParams:
            if self.ckpt and self.data_dir:
                yield ["ckpt"], "the digits are read from data_dir. Give only one of the two."
            if self.digit_box:
                yield ["flat_below"], "with a digit_box, a blank picture is always refused."

    DOWNLOAD_FOLDER = "mnist"

    def _Location(self) -> Path | None:
        # The folder wins, so that a run which recorded a checkpoint can be given --data_dir.
        location = self.params.data_dir or self.params.ckpt
        return Path(location).expanduser() if location else None

    def _Load(self) -> tuple[np.ndarray, np.ndarray]:
        p = self.params
        images, labels = mnist_files.Load(self._Location(), p.data, p.label)
        return images, labels % p.label_modulus if p.label_modulus else labels

    def _Source(self) -> str:
        """Names the data in messages. Only the training set, which repeats, gives the hint."""
        if location := self._Location():
            return str(location)
        return "the embedded MNIST sample" + (
            " (--download or --data_dir gives the whole set)" if self.params.repeat else ""
        )

    def _Preprocess(self, raw: tf.Tensor) -> tf.Tensor:
        return tf.image.per_image_standardization(raw)

    def DecodePicture(self, encoded: tf.Tensor) -> tf.Tensor:
        """A picture file's bytes as one example's `raw`, for serving."""
        p = self.params
        if p.digit_box is None:
            return decoding.Decode(encoded, p.data_shape, decoding.Options(flat_below=p.flat_below))
        if p.digit_box > min(p.data_shape[:2]):
            raise ParamsError(f"digit_box is {p.digit_box}, which is larger than data_shape.")
        return digits.Decode(encoded, p.data_shape, p.digit_box)

    def Download(self) -> None:
        if not self.params.data_dir:
            raise ParamsError("Set data_dir to the folder to download into.")
        mnist_files.Fetch(Path(self.params.data_dir).expanduser(), self.params.download_url)


class MnistTrainInput(_MnistInputBase):
    """The training images, for ever."""

    class Params(_MnistInputBase.Params):
        num_samples: Count = 60000


class MnistTestInput(_MnistInputBase):
    """The test images, once."""

    class Params(_MnistInputBase.Params):
        data: str = "x_test"
        label: str = "y_test"
        num_samples: Count = 10000
        repeat: bool = False


def FakeMnistData(
    tmpdir: str | os.PathLike[str], train_size: int = 60000, test_size: int = 10000
) -> str:
    """Writes random images and labels as a checkpoint, and returns its prefix for `p.input.ckpt`.

    They are the numbers that Lingvo's tests draw, on which its golden values rest.
    """
    with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
        tf.compat.v1.set_random_seed(91)
        arrays: dict[str, tf.Tensor] = {}
        for part, size, seed in (("train", train_size, 0), ("test", test_size, 2)):
            images = tf.random.uniform((size, 28, 28, 1), 0, 255, tf.int32, seed=seed)
            labels = tf.random.categorical(0.1 * tf.ones((1, 10)), size, seed=seed + 1)[0]
            arrays |= {
                f"x_{part}": tf.cast(images, tf.uint8),
                f"y_{part}": tf.cast(labels, tf.uint8),
            }
        values = sess.run(arrays)
    prefix = Path(tmpdir) / "ckpt"
    bundles.Write(prefix, values)
    return str(prefix)
