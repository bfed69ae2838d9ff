"""A UniTransformer's task that needs no data: to go on counting."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tensorflow as tf

from lingo.core.data.generators import BaseInputGenerator
from lingo.core.data.readers import Column, table
from lingo.core.data.readers.text import ReadExamples
from lingo.core.model.gshard import UniTransformer
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.params import ParamsError, Range, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError

__all__ = ["CountingInput", "CountingModel"]

_START, _END, _FIRST_NUMBER = 0, 1, 2
_MAX_STRIDE = 4
_MEAN_SEGMENT = 16
_BATCHES_IN_A_PASS = 8


class CountingInput(BaseInputGenerator):
    """Packed rows whose segments each count up by 1 to 4, from a random id, and wrap around."""

    class Params(BaseInputGenerator.Params):
        batch_size: Size = 0
        seq_len: Size = 0
        """The tokens in a row. Up to an eighth are padding."""
        vocab_size: Annotated[int, Range(above=_FIRST_NUMBER)] = 0
        """The number of ids. 0 starts a segment, and 1 ends it."""

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        numbers = tf.data.Dataset.range(position, _BATCHES_IN_A_PASS if once else 2**62)
        return numbers.map(lambda number: (number + 1, self._Batch(number)))

    def _Batch(self, number: tf.Tensor) -> NestedMap:
        """Returns the batch of this number. Each packed segment counts up by a random stride."""
        p = self.params
        seed = tf.stack([tf.constant(self._seed, tf.int64), number])
        shape, column = [4, p.batch_size, p.seq_len], tf.range(p.seq_len)
        cut, first, stride, spare = tf.unstack(
            tf.random.stateless_uniform(shape, seed, 0, 2**30, tf.int32)
        )
        is_start = tf.equal(cut % _MEAN_SEGMENT, 0) | tf.equal(column, 0)
        segment = tf.cumsum(tf.cast(is_start, tf.int32), 1)
        start, end = (tf.searchsorted(segment, segment, side) for side in ("left", "right"))
        first, stride = (tf.gather(x, start, batch_dims=1) for x in (first, stride))

        def Number(position: tf.Tensor) -> tf.Tensor:
            value = first + position * (stride % _MAX_STRIDE + 1)
            return _FIRST_NUMBER + value % (p.vocab_size - _FIRST_NUMBER)

        position = column - start
        tgt = NestedMap(
            ids=tf.where(is_start, _START, Number(position - 1)),
            labels=tf.where(tf.equal(column + 1, end) & (end < p.seq_len), _END, Number(position)),
            segment_ids=segment,
            segment_pos=position,
        )
        is_real = column < p.seq_len - spare[:, :1] % (p.seq_len // 8 + 1)
        return NestedMap(
            tgt=tgt.Transform(lambda x: tf.ensure_shape(tf.where(is_real, x, 0), shape[1:]))
        )


class CountingModel(UniTransformer):
    """A UniTransformer whose prompts are ids with spaces between them."""

    def CheckData(self, generator: BaseInputGenerator) -> None:
        size = generator.params.Get("vocab_size")
        if size > self.params.vocab_size:
            raise ParamsError(f"input.vocab_size ({size}) is more than task.vocab_size.")

    def CreatePredictHandler(self) -> PredictHandler:
        return _IdsHandler(self)


class _IdsHandler(PredictHandler):
    def __init__(self, task: UniTransformer) -> None:
        self._task = task
        self.batch_size = task.params.batch_size or self.batch_size

    def Accepts(self, path: Path) -> bool:
        return table.IsTextOrTable(path)

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        if table.HoldsRows(path, encoding=self.encoding):
            column = Column("prompt", ("text",))
            return table.ReadExamples(path, column, self._Parse, encoding=self.encoding)
        return ReadExamples(path, self._Parse, "prompt", encoding=self.encoding)

    def ReadPrompt(self, text: str) -> list[int]:
        return self._Parse(text, "--prompt")

    def _Parse(self, text: str, where: str) -> list[int]:
        words, size, limit = text.split(), self._task.params.vocab_size, self._task.context_length
        if len(words) >= limit:
            raise DataError(f"{where} has {len(words)} ids, but the limit is {limit - 1}.")
        for word in words:
            if not (word.isdecimal() and len(word) < 19 and int(word) < size):
                raise DataError(f"{where}: {word[:20]!r} is not an id from 0 to {size - 1}.")
        return list(map(int, words))

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        width = max(map(len, examples))
        ids = np.array([row + [0] * (width - len(row)) for row in examples], np.int32)
        hyps = run("default", ids=ids, lengths=list(map(len, examples)))
        for best, length, log_prob, ended in zip(
            *(hyps[name][:, 0] for name in ("ids", "lengths", "log_probs", "ended")), strict=True
        ):
            line = {"text": " ".join(map(str, best[:length])), "log_prob": float(log_prob)}
            yield line if ended else line | {"truncated": True}
