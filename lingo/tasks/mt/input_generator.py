"""Batches of sentences and their translations."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.data import order, packing, tokenizers
from lingo.core.data.catalogue import CatalogueInput, Example, Examples, HoldOut
from lingo.core.data.catalogue.examples import KeyOfParams
from lingo.core.data.catalogue.indexed_input import Gatherer
from lingo.core.data.readers.problems import Problems
from lingo.core.params import Probability, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError

__all__ = ["BasePairInput"]

_SHORTEST_ROW = 64  # Shorter rows leave more of themselves empty, and longer ones slow attention.
_PAIRS_PER_TOKEN_OF_A_BATCH = 8  # A stretch then has about a hundred batches.

_Reader = Callable[[tf.Tensor], tf.Tensor]


class _Encoded(NamedTuple):
    """The ids of the pairs, with the end of each sentence."""

    ids: np.ndarray
    """Each source and then its target, one pair after another."""
    lengths: np.ndarray
    """`[pairs, 2]`, of the pairs that fit."""
    too_long: Examples
    fitting: Examples


class BasePairInput(CatalogueInput):
    """One set of pairs of sentences. A subclass's `List` gives each as a `text` and a `label`.

    A batch has `src`, with `ids` and `paddings`, and `tgt`, with `labels` and `weights` too, all
    `[batch, time]`. In training, several pairs are packed into each row, so every batch has one
    shape, and both sides have `segment_ids` and `segment_pos`. One pass, as evaluation makes, has
    a row for each pair, in the files' order, and their `text`, `[batch]`.
    """

    class Params(CatalogueInput.Params):
        batch_size: Size = 32
        """The number of rows in a batch."""
        dev_share: Probability = 0.05
        """How much is held out as `dev`, up to about 2,000 pairs, if the data has only `train`."""
        tokenizer: tokenizers.BaseTokenizer.Params = tokenizers.SentencePieceTokenizer.Params()
        """One tokenizer for both languages."""
        max_length: Size = 256
        """The most tokens in a sentence, counting its end.

        Training leaves longer pairs out, and says so. Anywhere else they are an error.
        """

    NOUN = "pairs"
    SHUFFLES_ONE_PASS = False

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("tokenizer", self.params.tokenizer)

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        return HoldOut(most=2000)  # So many give a steady BLEU, and more are slow to decode.

    def EncodeSource(self, text: str, where: str) -> np.ndarray:
        """A sentence's ids, with its end. Raises DataError, which starts with `where`, if long."""
        if (ids := self._Encode(text)) is None:
            raise DataError(f"{where}: {self._too_long} Split it into sentences, one a line.")
        return ids

    @property
    def _too_long(self) -> str:
        return f"it is over the limit of {self.params.max_length:,} tokens (input.max_length)."

    def _Encode(self, text: str) -> np.ndarray | None:
        limit = self.params.max_length
        # No token is this long, so a whole book on one line is refused without being read.
        ids = self.tokenizer.Encode(text[: 100 * limit])
        fits = len(ids) < limit and len(text) <= 100 * limit
        return np.array([*ids, self.tokenizer.eos_id], np.int32) if fits else None

    @functools.cached_property
    def _encoded(self) -> _Encoded:
        self.CheckAll()
        p, examples = self.params, self._Limited(self.catalogue, self.params)

        def Encode() -> Iterator[dict[str, Any]]:
            pairs = examples.Tracked("Tokenising pairs")
            while block := list(itertools.islice(pairs, 1000)):
                fits, rows = [], []
                for pair in block:
                    source, target = self._Encode(pair.text), self._Encode(pair.label)
                    fits.append(source is not None and target is not None)
                    rows += [] if source is None or target is None else [source, target]
                ids = np.concatenate([[], *rows])
                yield {"fits": fits, "lengths": list(map(len, rows)), "ids": ids}

        dtypes = {"ids": np.int32, "lengths": np.int32, "fits": bool}
        found = examples.Prepared([KeyOfParams(p.tokenizer), p.max_length], dtypes, Encode)
        fitting = examples.Take(np.flatnonzero(found["fits"]))
        too_long = examples.Take(np.flatnonzero(~found["fits"]))
        # Leaving a pair out of a set that the user chose would change its score.
        if not fitting or not (p.split == "train" or self.catalogue.IsDrawn(p.split)):
            problems = Problems()
            for pair in too_long:
                problems.Add(pair.Fault(f"{self._too_long} Split the pair, or raise the limit."))
            problems.Raise()
        return _Encoded(found["ids"], found["lengths"].reshape([-1, 2]), too_long, fitting)

    @functools.cached_property
    def examples(self) -> Examples:
        return self._encoded.fitting

    @property
    def row_length(self) -> int:
        """The `time` of a training batch, in which the longest sentence fits."""
        return max(_SHORTEST_ROW, -(-int(self._encoded.lengths.max()) // 16) * 16)

    def Describe(self) -> str:
        source, target = self._encoded.lengths.sum(axis=0, dtype=np.int64)
        kinds = self.tokenizer.vocab_size
        text = f"with {source:,} source and {target:,} target tokens of {kinds:,} kinds"
        if long := self._encoded.too_long:
            text += f". Left out {len(long):,} more, as {long[0].Fault(self._too_long)}"
        return text.removesuffix(".")

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        fields = {
            "ids": tf.TensorSpec([None], tf.int32),
            "weights": tf.TensorSpec([None], tf.float32),
            "text": tf.TensorSpec([], tf.string),
        }
        return {f"{side}.{name}": spec for side in ("src", "tgt") for name, spec in fields.items()}

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        fields: dict[str, Any] = {}
        for side, text in (("src", example.text), ("tgt", example.label)):
            ids = self.EncodeSource(text, example.where)
            fields |= {
                f"{side}.ids": ids,
                f"{side}.weights": np.ones(len(ids)),
                f"{side}.text": text,
            }
        return fields

    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        if not once:
            lengths = self._encoded.lengths.ravel()
            bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            packed = functools.partial(self._Packed, Gatherer(self._encoded.ids), Gatherer(bounds))
            return order.Stretches(packed, position, None).prefetch(2)

        def Batch(end: tf.Tensor, batch: NestedMap) -> tuple[tf.Tensor, NestedMap]:
            for side in batch.values():
                side.paddings = 1 - side.pop("weights")
            return end, self._WithLabels(batch, is_first=tf.range(tf.shape(batch.tgt.ids)[1]) < 1)

        return super().Stream(position, once).map(Batch)

    def _Packed(
        self, read_ids: _Reader, read_bounds: _Reader, stretch: tf.Tensor
    ) -> tf.data.Dataset:
        """The full batches of one stretch of the endless shuffled pairs."""
        rows, length, count = self.params.batch_size, self.row_length, len(self.examples)
        size = _PAIRS_PER_TOKEN_OF_A_BATCH * rows * length
        indices = order.ShuffledIndices(count, self._seed, stretch * size, repeat=True).take(size)

        def Pairs(block: tf.Tensor) -> tf.data.Dataset:
            """It reads many pairs at once, since they may come from the disk."""
            bounds = read_bounds(2 * block[:, None] + tf.range(3, dtype=tf.int64))
            places = tf.ragged.range(bounds[:, 0], bounds[:, 2])
            ids = read_ids(places.values)
            within = bounds - bounds[:, :1] + places.row_starts()[:, None]

            def Pair(own: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
                start, middle, end = tf.unstack(own, 3)
                src, tgt = NestedMap(ids=ids[start:middle]), NestedMap(ids=ids[middle:end])
                return tf.constant(1), NestedMap(src=src, tgt=tgt)

            return tf.data.Dataset.from_tensor_slices(within).map(Pair)

        def Batch(_: tf.Tensor, batch: NestedMap) -> NestedMap:
            for side in batch.values():
                side.paddings = tf.cast(tf.equal(side.segment_ids, 0), tf.float32)
            return self._WithLabels(batch, is_first=tf.equal(batch.tgt.segment_pos, 0))

        filler = NestedMap(src=NestedMap(ids=0), tgt=NestedMap(ids=0))
        packed = packing.Pack(indices.batch(1024).flat_map(Pairs), length, filler)
        return packed.batch(rows, drop_remainder=True).map(Batch)

    def _WithLabels(self, batch: NestedMap, is_first: tf.Tensor) -> NestedMap:
        """The target's ids become its labels, and each is predicted from those before it."""
        tgt = batch.tgt
        tgt.labels, tgt.weights = tgt.ids, 1 - tgt.paddings
        tgt.ids = tf.where(is_first, self.tokenizer.sos_id, tf.roll(tgt.labels, 1, axis=1))
        return batch

    def _ContentInFormat1(self) -> Iterator[bytes]:
        return (ascii((pair.text, pair.label)).encode() for pair in self.examples)
