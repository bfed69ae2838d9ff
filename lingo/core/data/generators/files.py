"""Input generators for files of records."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from lingo.core.data import generic_input, tokenizers
from lingo.core.data.generators.base import BaseInputGenerator
from lingo.core.data.options import RepeatCount
from lingo.core.data.pipeline import Pipeline
from lingo.core.params import Count, NonNegative, ParamsError, Size
from lingo.core.params.nested_map import NestedMap

_FROM_FILES = "_DataSourceFromFilePattern"
_DEFAULT = "default"


class _PipelineFound(BaseException):
    """Leaves a subclass's method at its call of GenericInput, with that call's pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline


class BaseInputGeneratorFromFiles(BaseInputGenerator):
    """Batches from `file_pattern`, checked beforehand, streamed and exactly resumable.

    A subclass implements `_DataSourceFromFilePattern` with one call of `GenericInput`.
    """

    class Params(BaseInputGenerator.Params):
        file_pattern: str | list[str] | list[tuple[str, NonNegative]] = ""
        """A pattern such as `tfrecord:train-*`, a list of them, or `(pattern, weight)` pairs."""
        encoding: str | None = None
        """The encoding of a `text:` pattern's files, as `--encoding` names it. None means UTF-8."""
        use_within_batch_mixing: bool = False
        """Draws each example's source by weight. Patterns with weights need it."""
        file_random_seed: int = 301
        """Fixes the order. With 0, the run's seed does."""
        file_buffer_size: Size = 10000
        """How many records of each source are held for shuffling."""
        file_parallelism: Size = 16
        """How many files of each source take turns to give a record."""
        num_batcher_threads: Size = 1
        """How many records are processed at once. The order does not depend on it."""
        repeat_count: RepeatCount = -1
        """The number of epochs, or -1 for no end. Evaluation makes one pass regardless."""
        num_input_replicas: Size = 1
        """How many disjoint shards the records are dealt into."""
        input_replica_id: Count = 0
        """Which of them to read."""

    CHOOSING_PARAMS = (*BaseInputGenerator.CHOOSING_PARAMS, "file_pattern")

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._dropped: tf.Variable | None = None
        self._most_reported = 0
        self._pipelines: dict[bool, Pipeline] = {}
        self._streaming: Pipeline | None = None

    def _DataSourceFromFilePattern(
        self, file_pattern: str, input_source_weights: list[float] | None = None
    ) -> Any:
        """The next batch, by `GenericInput(..., **self.CommonInputOpArgs())`.

        It gets `input_source_weights` only if the patterns have weights. What it does before that
        call it may do more than once; what it does after is part of the step.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not implement _DataSourceFromFilePattern."
        )

    def CommonInputOpArgs(self) -> dict[str, Any]:
        """The arguments of `GenericInput` that the params settle."""
        p = self.params
        same = ["file_random_seed", "file_buffer_size", "file_parallelism", "repeat_count"]
        same += ["num_samples", "num_input_replicas", "input_replica_id", "encoding"]
        args = {name: p.Get(name) for name in same}
        if self.cluster.params.require_sequential_input_order:
            args["require_sequential_order"] = True
        return args | {"num_threads": p.num_batcher_threads} | self._InputOpBucketingArgs()

    def _InputOpBucketingArgs(self) -> dict[str, Any]:
        if not self.InfeedBatchSize():
            raise ParamsError(f"{self.path}: batch_size is not set.")
        return {
            "bucket_upper_bound": [tf.int32.max],
            "bucket_batch_limit": [self.InfeedBatchSize()],
        }

    def _InputBatch(self) -> NestedMap:
        is_own = self.is_seekable and not self._pipeline
        batch: NestedMap = super()._InputBatch() if is_own else self._BuildDataSource()
        return batch

    @tf.autograph.experimental.do_not_convert
    def _BuildDataSource(self) -> Any:
        """Calls `_DataSourceFromFilePattern`, for a subclass that has its own `_InputBatch`."""
        if not self.params.IsImmutable() and tf.executing_eagerly():
            raise ParamsError(
                "a batch that is read in __init__ would be the only one. Call _BuildDataSource "
                "in _InputBatch."
            )
        calls: list[None] = []

        def Read(_: Callable[[], Pipeline]) -> tuple[tf.Tensor, Any]:
            if calls:
                raise ParamsError(
                    f"{self.path} calls GenericInput twice, but has one position to resume from. "
                    "Give one call all the patterns, with weights."
                )
            calls.append(None)
            keys, batch = self._Next()
            return keys, batch

        with generic_input.ReadingBy(Read):
            return self._CallWithPattern()

    def _CallWithPattern(self) -> Any:
        """Calls `_DataSourceFromFilePattern` with the patterns joined, and any weights."""
        p = self.params
        parts = [p.file_pattern] if isinstance(p.file_pattern, str) else p.file_pattern
        if not (pairs := [part for part in parts if isinstance(part, tuple)]):
            return self._DataSourceFromFilePattern(",".join(map(str, parts)))
        if not p.use_within_batch_mixing:
            raise ParamsError(
                f"{self.path}: file_pattern has weights, so set use_within_batch_mixing=True. "
                "Drawing each whole batch from one source is not supported."
            )
        return self._DataSourceFromFilePattern(
            ",".join(pattern for pattern, _ in pairs),
            input_source_weights=[weight for _, weight in pairs],
        )

    @property
    def _pipeline(self) -> Pipeline | None:
        """The pipeline of the subclass's call of GenericInput, or None if it makes none."""
        if not self._Implements(BaseInputGeneratorFromFiles, _FROM_FILES):
            return None
        if self.do_eval not in self._pipelines:  # The processor may ask which it is.
            self._pipelines[self.do_eval] = self._FindPipeline()
        return self._pipelines[self.do_eval]

    def _FindPipeline(self) -> Pipeline:
        """Runs the subclass's method up to its call of GenericInput, to get that pipeline."""

        def Stop(make: Callable[[], Pipeline]) -> NoReturn:
            raise _PipelineFound(make())

        try:
            with tf.init_scope(), generic_input.ReadingBy(Stop):
                self._CallWithPattern()
        except _PipelineFound as found:
            return found.pipeline
        raise ParamsError(
            f"{self.path}: _DataSourceFromFilePattern must call GenericInput. For a "
            "tf.data.Dataset of your own, derive from BaseDatasetInput."
        )

    @property
    def is_seekable(self) -> bool:
        return self._Implements(BaseInputGeneratorFromFiles, "Dataset", "Stream", _FROM_FILES)

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        if not self._pipeline:
            return super().Stream(position, once)
        if tf.executing_eagerly():  # A session's user runs no initialiser for the input.
            if self._dropped is None:
                self._dropped = tf.Variable(0, trainable=False, dtype=tf.int64)
            self._dropped.assign(0)
        self._streaming = self._pipeline
        return self._streaming.Stream(position, once, self._dropped)

    def Fingerprint(self) -> str:
        return self._pipeline.Fingerprint() if self._pipeline else ""

    def Summary(self) -> str:
        return self._pipeline.Summary() if self._pipeline else ""

    def ExplainingErrors(self) -> contextlib.AbstractContextManager[None]:
        return self._pipeline.ExplainingErrors() if self._pipeline else super().ExplainingErrors()

    @property
    def num_dropped(self) -> int:
        """How many examples since `Seek` were too long, those read ahead or replayed included."""
        return 0 if self._dropped is None else int(self._dropped.numpy())

    def _RefuseLongInSample(self, dataset: str) -> None:
        if self._pipeline and self._pipeline.HasLongInSample():
            raise self._pipeline.TooLongToScore(dataset)

    def _RefuseDropped(self, dataset: str) -> None:
        if self.num_dropped and (pipeline := self._streaming):
            self._streaming = None  # `Close` need not warn of them as well.
            raise pipeline.TooLongToScore(dataset)

    def Close(self) -> None:
        super().Close()
        # Evaluation makes the same pass again and again, and once is enough to say so.
        if self.num_dropped > self._most_reported and self._streaming:
            self._most_reported = self.num_dropped
            self._streaming.WarnOfDropped(self._most_reported)


class BaseSequenceInputGenerator(BaseInputGeneratorFromFiles):
    """Batches of examples of like length, or of rows into which several are packed."""

    class Params(BaseInputGeneratorFromFiles.Params):
        bucket_upper_bound: list[Count] = [2560]
        """The largest key of each bucket. Training drops an example above the last.

        In a held-out set, such an example is an error.
        """
        bucket_batch_limit: list[Size] = [8]
        """The size of each bucket's batches."""
        packed_length: Size | None = None
        """Packs examples into rows of this length, with `segment_ids` and `segment_pos`."""
        tokenizer: tokenizers.BaseTokenizer.Params | None = tokenizers.AsciiTokenizer.Params()
        """What `StringsToIds` and `IdsToStrings` use."""
        tokenizer_dict: dict[str, tokenizers.BaseTokenizer.Params] = {}
        """More tokenizers, by the `key` that those methods take."""
        target_max_length: Size | None = 300
        """The length that `StringsToIds` pads or cuts a text to."""
        source_max_length: Size | None = None
        """The length that `StringsToIds` uses with `is_source`. None is `target_max_length`."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self._splits = self.cluster.num_splits_per_client
        p = self.params
        self.tokenizer_dict: dict[str, tokenizers.BaseTokenizer] = {}
        default = {_DEFAULT: p.tokenizer} if p.tokenizer else {}
        for key, tokenizer in (default | p.tokenizer_dict).items():
            child = "tokenizer" if key == _DEFAULT else f"tokenizer_{key}"
            self.CreateChild(child, tokenizer)
            self.tokenizer_dict[key] = getattr(self, child)

    def StringsToIds(
        self,
        strs: Any,
        is_source: bool = False,
        external_max_length: int | None = None,
        external_append_eos: bool | None = None,
        key: str | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """`(ids, labels, paddings)` of `[batch]` strings, as the tokenizer gives them."""
        p = self.params
        length = external_max_length or (is_source and p.source_max_length) or p.target_max_length
        if not length:
            raise ParamsError(f"{self.path}: StringsToIds needs target_max_length to be set.")
        return self._Tokenizer(key).StringsToIds(strs, length, external_append_eos)

    def IdsToStrings(self, ids: Any, lens: Any, key: str | None = None) -> tf.Tensor:
        """The text of the first `lens` `[batch]` of `ids` `[batch, time]`."""
        return self._Tokenizer(key).IdsToStrings(ids, lens)

    def _Tokenizer(self, key: str | None) -> tokenizers.BaseTokenizer:
        if (key := key or _DEFAULT) not in self.tokenizer_dict:
            raise ParamsError(
                f"{self.path} has no tokenizer {key}. It has {list(self.tokenizer_dict)}."
            )
        return self.tokenizer_dict[key]

    @property
    def infeed_bucket_batch_limit(self) -> list[int]:
        """`bucket_batch_limit`, which is for one split, for all the splits of a step."""
        return [limit * self._splits for limit in self.params.bucket_batch_limit]

    def InfeedBatchSize(self) -> int:
        return max(self.infeed_bucket_batch_limit)

    def GlobalBatchSize(self) -> int:
        return self.InfeedBatchSize()

    def _InputOpBucketingArgs(self) -> dict[str, Any]:
        p = self.params
        # [8] is the default limit.
        if p.batch_size and p.bucket_batch_limit == [8] and p.batch_size != 8:
            raise ParamsError(f"{self.path}: batch_size is not used. Set bucket_batch_limit.")
        return {
            "bucket_upper_bound": list(p.bucket_upper_bound),
            "bucket_batch_limit": self.infeed_bucket_batch_limit,
            "packed_length": p.packed_length,
            "num_splits": self._splits,
        }
