"""Builds the `tf.data` pipeline from a file pattern to batches, which can be resumed."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.data import inline, order
from lingo.core.data.batching import Batcher, Processor
from lingo.core.data.options import Options
from lingo.core.data.records.source import ParsePattern, Source
from lingo.core.params import ParamsError
from lingo.errors import DataError

_log = logging.getLogger(__name__)

_SAMPLED_RECORDS = 1000
# Each stretch ends with up to one batch for each bucket that had to be filled up, so it is long.
_MIN_STRETCH_RECORDS = 4096
_MIN_STRETCH_BATCHES = 128
_RECORDS_TO_A_PACKED_ROW = 16

MIXING_BLOCK = 1024
"""Each run of about this many records has every source's share of them, to within one."""


class Pipeline:
    """Checks the files when it is made, and then gives streams of `(keys, batch)`."""

    def __init__(self, file_pattern: str, processor: Processor, options: Options) -> None:
        options.Check()
        parts, weights = ParsePattern(file_pattern), options.input_source_weights
        if weights and len(weights) != len(parts):
            raise ParamsError(
                f"There are {len(weights)} weights for the {len(parts)} comma-separated patterns "
                f"of {file_pattern}."
            )
        self._options = options
        self._batcher = Batcher(processor, options)
        self._seed = random_streams.HostSeed(options.file_random_seed or None)
        groups = [[part] for part in parts] if weights else [parts]
        # Each has a seed of its own, or parallel files would be shuffled alike.
        self._sources = [
            Source(group, options, self._seed ^ (i + 1) << 40) for i, group in enumerate(groups)
        ]
        self._weights = {i: weight for i, weight in enumerate(weights or [1.0]) if weight}

    # Reading.

    @tf.autograph.experimental.do_not_convert
    def Stream(
        self, position: int, once: bool, dropped: tf.Variable | None = None
    ) -> tf.data.Dataset:
        """Returns `(position after it, (keys, batch))` for each batch from `position` on.

        The examples that are too long are counted in `dropped`. With `once`, it makes one pass in
        the order of the files, and does not mix the sources.
        """
        o = self._options
        is_endless = not once and o.repeat_count < 0
        if not once:
            self._CheckRepeatable()

        def Batches(number: tf.Tensor) -> tf.data.Dataset:
            records = self._InOrder() if once else self._Stretch(number)
            lead = order.Lead(position, number, o.num_splits) if o.num_splits > 1 else None
            return self._batcher.Batches(records, dropped, fill_up=is_endless, lead=lead)

        if once:
            count = 1
        elif is_endless:
            count = None
        else:
            count = -(-o.repeat_count // self._StretchSize())
        stream = order.Stretches(Batches, position, count, o.num_splits).prefetch(4)
        return inline.Keep(self._RequireAnyKept(stream) if is_endless else stream)

    def _RequireAnyKept(self, stream: tf.data.Dataset) -> tf.data.Dataset:
        """Returns `stream`, after checking that not every record is dropped."""
        kept = self._batcher.Process(self._InOrder()).filter(lambda record: record.is_kept)
        fault = (
            f"Every record of {self._Names()} is dropped: it has a negative bucket key, or is too "
            f"long for {self._Limits()}."
        )
        with self.ExplainingErrors():
            return order.RequireAny(inline.Keep(kept), stream, fault)

    def _CheckRepeatable(self) -> None:
        """Refuses a `repeat_count` for mixed sources, and a source with nothing to read."""
        o = self._options
        if len(self._weights) > 1 and o.repeat_count > 0:
            raise ParamsError("Sources that are mixed by weight never end: set repeat_count to -1.")
        for source in (self._sources[i] for i in self._weights):
            if not source.count:
                raise DataError(
                    f"{source.name} has too few {source.format.UNIT} for each of "
                    f"{o.num_input_replicas} input replicas to have one."
                )

    def _StretchSize(self) -> int:
        """Returns how many epochs of a single source, or blocks of a mixture, make a stretch.

        A stretch is no shorter than the data, as a mixture starts each by skipping into its epochs.
        """
        o = self._options
        records = sum(self._sources[i].count for i in self._weights)
        rows = _MIN_STRETCH_BATCHES * sum(o.bucket_batch_limit) // o.num_splits
        wanted = rows * (_RECORDS_TO_A_PACKED_ROW if o.packed_length else 1)
        unit = MIXING_BLOCK if len(self._weights) > 1 else records
        return -(-max(records, wanted, _MIN_STRETCH_RECORDS) // unit)

    def _Stretch(self, number: tf.Tensor) -> tf.data.Dataset:
        """Returns the records of one stretch, the unit that resuming replays."""
        size = self._StretchSize()
        if len(self._weights) > 1:
            sources = [functools.partial(self._From, i) for i in self._weights]
            weights = list(self._weights.values())
            return _Mix(sources, weights, self._seed, number * size, size)
        (index,) = self._weights
        epochs = tf.data.Dataset.range(number * size, (number + 1) * size)
        if self._options.repeat_count > 0:
            epochs = epochs.take(self._options.repeat_count - number * size)
        return self._WithSourceId(index, self._sources[index].Epochs(epochs))

    def _From(self, index: int, start: tf.Tensor) -> tf.data.Dataset:
        return self._WithSourceId(index, self._sources[index].From(start))

    def _InOrder(self, width: int = 1, most: int = -1) -> tf.data.Dataset:
        parts = (
            self._WithSourceId(i, self._sources[i].InOrder(width).take(most)) for i in self._weights
        )
        return functools.reduce(tf.data.Dataset.concatenate, parts)

    def _WithSourceId(self, index: int, records: tf.data.Dataset) -> tf.data.Dataset:
        """Pairs each record with its source's index, if the processor takes a `source_id`."""
        if not self._batcher.wants_source_id:
            return records
        return tf.data.Dataset.zip(records, tf.data.Dataset.from_tensors(index).repeat())

    # What the user is told.

    def Fingerprint(self) -> str:
        return "; ".join(source.Fingerprint() for source in self._sources)

    @tf.autograph.experimental.do_not_convert
    def Summary(self) -> str:
        """Describes the files and, unless in a graph, the lengths in a sample of the records."""
        total = sum(self._weights.values())
        parts = [
            (f"{weight / total:.3g} from " if weight < total else "") + self._sources[i].Summary()
            for i, weight in self._weights.items()
        ]
        if not tf.executing_eagerly():
            return "; ".join(parts)
        for keys, is_long in self._Sample():
            is_whole = len(keys) == sum(self._sources[i].count for i in self._weights)
            among = "" if is_whole else f" in a sample of {len(keys):,}"
            if len(lengths := keys[keys >= 0]) and lengths.min() < lengths.max():
                span = f"{lengths.min():,} to {lengths.max():,}"
                parts.append(f"lengths {span}, median {np.median(lengths):,.0f}{among}")
            if is_long.any():
                parts.append(f"{is_long.sum():,}{among} too long for {self._Limits()}")
        return "; ".join(parts)

    @tf.autograph.experimental.do_not_convert
    def _Sample(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """One batch of the first records' keys and whether each is too long, if there are any."""
        records = self._InOrder(self._options.file_parallelism, _SAMPLED_RECORDS)
        measured = inline.Keep(self._batcher.Process(records).map(lambda v: (v.key, v.is_long)))
        with self.ExplainingErrors():
            return list(measured.batch(_SAMPLED_RECORDS * len(self._weights)).as_numpy_iterator())

    def HasLongInSample(self) -> bool:
        return any(is_long.any() for _, is_long in self._Sample())

    @tf.autograph.experimental.do_not_convert
    def HasLong(self) -> bool:
        """Whether any record is too long. It runs the processor on all of them."""
        long = self._batcher.Process(self._InOrder()).filter(lambda record: record.is_long)
        with self.ExplainingErrors():
            return any(True for _ in inline.Keep(long.take(1)))

    def TooLongToScore(self, dataset: str) -> DataError:
        """The error for a held-out set of this name, some of whose examples are too long."""
        return DataError(
            f"The {dataset} set, {self._Names()}, has examples that are too long for "
            f"{self._Limits()}, and leaving them out would change its score. Raise the limit, as "
            f"with an override of {dataset}.bucket_upper_bound. To leave them out on purpose, "
            "give them a negative bucket key."
        )

    def WarnOfDropped(self, count: int) -> None:
        message = "Dropped %s examples of %s as too long for %s."
        _log.warning(message, f"{count:,}", self._Names(), self._Limits())

    def _Names(self) -> str:
        return ",".join(source.name for source in self._sources)

    def _Limits(self) -> str:
        o = self._options
        packed = f" or packed_length {o.packed_length:,}" if o.packed_length else ""
        return f"bucket_upper_bound {o.bucket_upper_bound[-1]:,}{packed}"

    @contextlib.contextmanager
    def ExplainingErrors(self) -> Iterator[None]:
        """Replaces TensorFlow's error about a record by one that says which record it is."""
        try:
            yield
        except tf.errors.OutOfRangeError:
            raise
        except tf.errors.OpError as error:
            if "IteratorGetNext" in error.message and tf.executing_eagerly():
                for source in self._sources:
                    source.CheckAgain()
                if "Cannot batch tensors with different shapes" in error.message:
                    raise ParamsError(
                        f"The examples of {self._Names()} differ in shape. Give GenericInput "
                        "dynamic_padding_dimensions, or pad them in the processor."
                    ) from None
                for index in self._weights:
                    self._FindRejectedRecord(index)
            raise

    @tf.autograph.experimental.do_not_convert
    def _FindRejectedRecord(self, index: int) -> None:
        """Raises DataError for the first record of a source on which the processor fails."""
        source = self._sources[index]
        for file in source.files:
            records, passed = self._WithSourceId(index, source.Records(file)), 0
            for step in (1024, 1):  # Quickly to the neighbourhood, and then to the record.
                keys = self._batcher.Process(records.skip(passed)).map(lambda v: v.key)
                try:
                    for _ in inline.Keep(keys.batch(step)):
                        passed += step
                    break
                except tf.errors.OpError as error:
                    cause = _Cause(error)
            else:
                place = source.format.Place(file.path, passed)
                raise DataError(f"{place}: the processor fails on it: {cause}") from None


def _Cause(error: tf.errors.OpError) -> str:
    """Returns an op's error message without the names of the nodes and iterators around it."""
    text = re.split(r"\n\t \[\[| \[Op:", error.message)[0].rpartition("with iterator: ")[2]
    return re.sub(r"^(\{\{.*?\}\} ?|Iterator::\S+ )+", "", text.strip())[:300]


def _Mix(
    sources: Sequence[Callable[[tf.Tensor], tf.data.Dataset]],
    weights: Sequence[float],
    seed: int,
    first_block: tf.Tensor,
    blocks: int,
) -> tf.data.Dataset:
    """Some blocks of the endless mixture.

    Args:
        sources: Each gives its endless elements, less as many as it is told to leave out.
        weights: In proportion to each source's share.
        seed: Fixes the order within the blocks.
        first_block: The number of the block to start with.
        blocks: How many to give.
    """
    shares = MIXING_BLOCK * np.array(weights, np.float64) / sum(weights)

    def UsedBefore(block: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.floor(tf.cast(block, tf.float64) * shares), tf.int64)

    def Choices(block: tf.Tensor) -> tf.data.Dataset:
        counts = UsedBefore(block + 1) - UsedBefore(block)
        choices = tf.repeat(tf.range(len(sources), dtype=tf.int64), counts)
        shuffled = tf.gather(choices, order.Permutation(tf.size(choices), seed, block))
        return tf.data.Dataset.from_tensor_slices(shuffled)

    starts = tf.unstack(UsedBefore(first_block))
    return tf.data.Dataset.choose_from_datasets(
        [source(start) for source, start in zip(sources, starts, strict=True)],
        tf.data.Dataset.range(first_block, first_block + blocks).flat_map(Choices),
    )
