"""Input from a user's own labelled pictures."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import BaseLayer
from lingo.core.data import order
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers.problems import Problems
from lingo.core.params import Count, ParamsError, Probability, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.image import collection
from lingo.tasks.image.augmentation import Augmentation
from lingo.tasks.image.collection import Some
from lingo.tasks.image.layouts import Example
from lingo.tasks.image.picture_set import PictureSet

__all__ = ["PictureInput"]


class PictureInput(BaseInputGenerator):
    """One set of the pictures in folders named for their classes, or listed in tables.

    A batch has `raw` (0 to 255) and `data` (-1 to 1) `[batch, *data_shape]`, and `label` and
    `sample_ids`, the pictures' names, `[batch]`. The position counts examples, so a run resumes at
    once, and with any batch size.
    """

    class Params(BaseInputGenerator.Params):
        batch_size: Size = 64
        data_dir: str | None = None
        """The folder, or one table."""
        split: Literal["train", "dev", "test"] = "train"
        """The set to read."""
        class_names: list[str] = []
        """The label of each of the softmax's outputs."""
        data_shape: tuple[Size, Size, Size] = (32, 32, 3)
        """The height and width to which pictures are stretched, and 1 (grey) or 3 channels."""
        dev_share: Probability = 0.1
        """How much is held out as `dev` when the data has no set but `train`."""
        split_seed: Count = 0
        """Decides which pictures those are. The run's seed does not, so that runs compare."""
        cache_megabytes: Count = 512
        """Decoded pictures stay in memory if all the sets together fit in this."""
        augment: BaseLayer.Params | None = Augmentation.Params()
        """Changes `raw` in training."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.data_shape[2] not in (1, 3):
            raise ParamsError(f"data_shape is {p.data_shape}, but pictures have 1 or 3 channels.")
        if p.augment:
            self.CreateChild("augment", p.augment)
        self._seed = random_streams.HostSeed(p.random_seed)

    @staticmethod
    def Collection(p: Params) -> collection.Collection:
        """All the sets at `p.data_dir`."""
        if not p.data_dir:
            raise DataError(
                "This model trains on your own pictures. Add --data_dir=DIR, where DIR holds "
                "train/<class>/<picture>, or train.csv with the columns path and label."
            )
        return collection.Open(Path(p.data_dir).expanduser(), p.dev_share, p.split_seed)

    @functools.cached_property
    def _pictures(self) -> PictureSet:
        p = self.params
        whole = self.Collection(p)
        sets = whole.Checked(p.data_shape, p.cache_megabytes << 20)
        if p.split not in sets:
            raise DataError(f"{whole.location} has no {p.split} set.")
        if unknown := sorted({x.label for x in sets[p.split].examples} - set(p.class_names)):
            raise DataError(
                f"{whole.sources[p.split]} has classes that the run's input.class_names lacks: "
                f"{Some(unknown, 10)}. Train on it in a new --logdir."
            )
        return sets[p.split]

    @property
    def examples(self) -> list[Example]:
        """Those in use. The first call checks all the data."""
        return [self._pictures.examples[index] for index in self._indices]

    @functools.cached_property
    def _indices(self) -> list[int]:
        """`num_samples` are taken evenly, because the list may be in order of class."""
        total = len(self._pictures.examples)
        count = min(total, self.params.num_samples or total)
        return [index * total // count for index in range(count)]

    def Fingerprint(self) -> str:
        classes = self.params.class_names
        labels = ascii([classes, [x.label for x in self.examples]]).encode()
        digest = hashlib.sha256(self._pictures.digest + labels).hexdigest()[:16]
        return (
            f"{len(self._indices):,} pictures of {len(classes):,} classes ({Some(classes, 10)}), "
            f"sha256 {digest}"
        )

    def Summary(self) -> str:
        p = self.params
        counts = collections.Counter(x.label for x in self.examples)
        classes = [f"{name}: {counts[name]:,}" for name in p.class_names if name in counts]
        sizes = sorted(self._pictures.sizes, key=math.prod)
        extremes = dict.fromkeys(f"{width}x{height}" for width, height in (sizes[0], sizes[-1]))
        height, width, channels = p.data_shape
        return (
            f"{counts.total():,} pictures from {self.Collection(p).sources[p.split]}, "
            f"{' to '.join(extremes)}, read as {width}x{height} "
            f"{'grey' if channels == 1 else 'colour'}, in {len(counts):,} classes "
            f"({Some(classes, 10)})"
        )

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        p, examples = self.params, self._pictures.examples
        numbers = {name: number for number, name in enumerate(p.class_names)}
        labels = tf.constant([numbers[x.label] for x in examples])
        names = tf.constant([x.name.encode("utf-8", "backslashreplace") for x in examples])
        used = tf.constant(self._indices, tf.int64)
        # Held-out sets are shuffled too, so that a sample of one has every class.
        shuffled = order.ShuffledIndices(len(self._indices), self._seed, position, repeat=not once)
        batches = self._pictures.Batches(
            shuffled.map(lambda index: tf.gather(used, index)),
            lambda dataset: dataset.batch(p.batch_size, drop_remainder=not once),
        )

        def Batch(
            number: tf.Tensor, pair: tuple[tf.Tensor, tf.Tensor]
        ) -> tuple[tf.Tensor, NestedMap]:
            ids, pixels = pair
            batch = NestedMap(
                raw=pixels, label=tf.gather(labels, ids), sample_ids=tf.gather(names, ids)
            )
            return position + number * p.batch_size + tf.size(ids, tf.int64), batch

        return batches.enumerate().map(Batch).prefetch(2)

    @contextlib.contextmanager
    def ExplainingErrors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            is_from_input = "IteratorGetNext" in error.message
            if is_from_input and not isinstance(error, tf.errors.OutOfRangeError):
                problems = Problems()  # A file has changed since the check, which finds it now.
                PictureSet(self.examples, self.params.data_shape, problems, keep=False)
                problems.Raise()
            raise

    def _PreprocessInputBatch(self, batch: NestedMap) -> NestedMap:
        batch.raw = tf.cast(batch.raw, tf.float32)
        changed = self.augment.FPropDefaultTheta(batch.raw) if self.params.augment else batch.raw
        batch.data = self._Preprocess(changed)
        return batch

    def _Preprocess(self, raw: tf.Tensor) -> tf.Tensor:
        """Makes a batch's `data` from its float32 `raw`."""
        return raw / 127.5 - 1
