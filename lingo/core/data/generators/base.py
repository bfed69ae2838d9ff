"""BaseInputGenerator: a source of batches that knows where in its data it stands."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.base.layer import BaseLayer
from lingo.core.data import inline, remote
from lingo.core.devices import local
from lingo.core.params import Count
from lingo.core.params.nested_map import NestedMap


class BaseInputGenerator(BaseLayer):
    """Makes batches, as NestedMaps of tensors. Its constructor reads no data.

    Most inputs derive from `BaseArrayInput`, `BaseDatasetInput` or `BaseInputGeneratorFromFiles`.
    A direct subclass implements one of three methods:

    - `Dataset()`, a `tf.data.Dataset` of batches, used as it is. Resuming skips all those used.
    - `Stream(position, once)`, for data that can be entered anywhere, so that resuming is instant.
    - `_InputBatch()`, ops that give a batch each time they run. It has no position to resume from.
    """

    class Params(BaseLayer.Params):
        name: str = "input"
        batch_size: Count = 0
        """The number of examples in a batch."""
        num_samples: Count = 0
        """The most examples that a pass over the data has. 0 is all of them."""

    CHOOSING_PARAMS: ClassVar[tuple[str, ...]] = ("num_samples",)
    """The params that choose which examples are read. An override of one reaches only one set."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._seed = random_streams.HostSeed(self.params.random_seed)
        self._cursor = Cursor()
        self._built_in = self.cluster

    # What a subclass implements.

    def Dataset(self) -> tf.data.Dataset:
        """The batches, in an order that is the same in every process."""
        raise NotImplementedError("it implements none of Dataset, Stream and _InputBatch.")

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        """`(position after it, batch)` for each batch from `position` on.

        Args:
            position: A value that an earlier stream gave, or 0.
            once: Asks for one pass over the data, as evaluation makes.
        """
        return self.Dataset().enumerate(start=1).skip(position)

    def _InputBatch(self) -> NestedMap:
        batch: NestedMap = NestedMap.FromNestedDict(self._Next())
        return batch

    def _PreprocessInputBatch(self, batch: NestedMap) -> NestedMap:
        """Changes a batch within the step: augmentation by `NextSeed()` belongs here."""
        return batch

    def FieldSpecs(self) -> dict[str, tf.TensorSpec]:
        """The shape and dtype of each field of one example, by its key. It may open the data."""
        with tf.init_scope():
            _, batch = self.Stream(0, once=True).element_spec
        fields = NestedMap.FromNestedDict(batch).FlattenItems()
        return {key: tf.TensorSpec(spec.shape[1:], spec.dtype) for key, spec in fields}

    def Fingerprint(self) -> str:
        """Identifies the data, wherever it lies, so that a run is not resumed on other data."""
        return ""

    def Summary(self) -> str:
        """What the data is, in a line for the user."""
        return ""

    DOWNLOAD_FOLDER: ClassVar[str | None] = None
    """The data's folder in the user's cache, for a subclass that implements `Download`."""

    def Download(self) -> None:
        """Fetches the data into the folder that the subclass's param `data_dir` names."""
        raise NotImplementedError(f"{type(self).__name__} does not implement Download.")

    # Reading.

    def GetPreprocessedInputBatch(self) -> NestedMap:
        """The next batch. At the end of the data, running it raises `tf.errors.OutOfRangeError`."""
        return self._PreprocessInputBatch(self._InputBatch())

    @property
    def is_seekable(self) -> bool:
        """Whether it has a position, which one that only implements `_InputBatch` has not."""
        return self._Implements(BaseInputGenerator, "Dataset", "Stream")

    @property
    def position(self) -> int:
        """Where the next batch starts, as `Seek` takes it."""
        return self._cursor.position

    @property
    def may_be_endless(self) -> bool:
        """Whether reading on from the latest `Seek` cannot be counted on to end."""
        return not self.is_seekable or self._cursor.is_endless

    def Seek(self, position: int, once: bool = False) -> None:
        """Goes to `position`. Functions that are traced already read from there too."""
        if self.is_seekable:
            self._cursor.Open(self._BuildStream(position, once), position)

    def ExplainingErrors(self) -> contextlib.AbstractContextManager[None]:
        """Within it, TensorFlow's error about a bad record becomes a DataError that names it."""
        return contextlib.nullcontext()

    def _RefuseLongInSample(self, dataset: str) -> None:
        """For a held-out set: raises DataError if a sample has an example that it would drop."""

    def _RefuseDropped(self, dataset: str) -> None:
        """For a held-out set: raises DataError if it has dropped an example since `Seek`."""

    def _FetchingAhead(self, count: int) -> contextlib.AbstractContextManager[Callable[[], object]]:
        """As `Cursor.FetchingAhead`, for an engine that must not fail in the middle of a step."""
        return self._cursor.FetchingAhead(count)

    def Close(self) -> None:
        """Stops the threads that read ahead. `Seek` starts them again."""
        self._cursor.Close()

    def InfeedBatchSize(self) -> int:
        return self.params.batch_size

    def GlobalBatchSize(self) -> int:
        return self.params.batch_size

    @staticmethod
    def CountExamples(batch: Any) -> tf.Tensor:
        """A batch's first axis, less any filler rows, in which the field `is_example` is false."""
        if isinstance(batch, dict) and "is_example" in batch:
            return tf.math.count_nonzero(batch["is_example"], dtype=tf.int32)
        rows = [x for x in tf.nest.flatten(batch) if len(getattr(x, "shape", None) or ())]
        return tf.shape(rows[0])[0] if rows else tf.constant(1)

    def _Implements(self, base: type, *methods: str) -> bool:
        """Whether it overrides any of these methods of `base`."""
        return any(getattr(type(self), name) is not getattr(base, name) for name in methods)

    def _Next(self) -> Any:
        if not self._cursor.is_open:
            self._cursor.Open(self._BuildStream(0, once=False), 0)
        return self._cursor.Next()

    def _BuildStream(self, position: int, once: bool) -> tf.data.Dataset:
        with tf.init_scope():  # The first batch may be asked for inside a tf.function.
            if (services := self._built_in.input_addresses) and not once:
                with self._built_in:  # It makes copies of this input, for as many splits.
                    return remote.Stream(self, services, position)
            return self.Stream(position, once)


class Cursor:
    """Reads `(position, batch)` elements, and keeps the latest position.

    A `tf.function` captures an iterator's resource. Opening the same resource again rewinds or
    moves it, so evaluating again or replaying a step needs no new trace.
    """

    def __init__(self) -> None:
        self._iterator: Any = None
        self._position: tf.Variable | None = None
        self._dataset: tf.data.Dataset | None = None
        self.is_endless = False

    @property
    def is_open(self) -> bool:
        return self._iterator is not None

    @property
    def position(self) -> int:
        return 0 if self._position is None else int(self._position.numpy())

    def Open(self, dataset: tf.data.Dataset, position: int) -> None:
        """Reads `dataset` from now on, which starts at `position`."""
        with tf.init_scope():
            dataset = inline.WithoutAutotuning(dataset)
            if not tf.executing_eagerly():
                # A session's user runs no initialiser for the input, and has no checkpoint of it.
                self._iterator = tf.compat.v1.data.make_one_shot_iterator(dataset)
                return
            if self._position is None:
                self._position = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._position.assign(position)
            self.is_endless = bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
            self._Attach(dataset)

    def Next(self) -> Any:
        assert self._iterator is not None, "Open comes first."
        position, batch = self._iterator.get_next()
        if self._position is not None:
            self._position.assign(position, read_value=False)
        return batch

    @contextlib.contextmanager
    def FetchingAhead(self, count: int) -> Iterator[Callable[[], object]]:
        """Yields a function that fetches the next `count` elements.

        What is traced within this reads only those, so it is the fetching that meets any error.
        """
        assert self._dataset is not None, "Open comes first."
        source, fetched = self._iterator, iter(self._dataset.take(0))

        @tf.function(autograph=False)
        def Fetch() -> None:
            parts = [tf.data.Dataset.from_tensors(source.get_next()) for _ in range(count)]
            _Point(fetched, functools.reduce(tf.data.Dataset.concatenate, parts))

        self._iterator = fetched
        try:
            yield Fetch
        finally:
            self._iterator = source

    def Close(self) -> None:
        """Drops the pipeline, and with it its threads."""
        if self._dataset is not None:
            # Without `Keep`, tf.data would first optimise all of the pipeline again.
            self._Attach(inline.Keep(self._dataset.take(0)))

    @local.OpeningInput()
    def _Attach(self, dataset: tf.data.Dataset) -> None:
        if self._iterator is None:
            self._iterator = iter(dataset)
        else:
            _Point(self._iterator, dataset)
        self._dataset = dataset


def _Point(iterator: Any, dataset: tf.data.Dataset) -> None:
    # TensorFlow has a public op for this, but no public way to an iterator's resource.
    variant = tf.data.experimental.to_variant(dataset)
    tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator._iterator_resource)
