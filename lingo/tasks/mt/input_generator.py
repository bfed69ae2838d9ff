"""Batches of sentences and their translations."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import shapes
from lingo.core.data import order, packing, tokenizers, unicode_text
from lingo.core.data.catalogue import CatalogueInput, Example, Examples, HoldOut
from lingo.core.data.catalogue.examples import KeyOfParams, Normalized
from lingo.core.data.catalogue.indexed_input import Gatherer
from lingo.core.data.readers.problems import Problems
from lingo.core.data.tokenizers import ops
from lingo.core.params import Count, Probability, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.mt import sentences

__all__ = ["BasePairInput"]
left_out.ExplainIn(__name__)

_SHORTEST_ROW = 64  # Shorter rows leave more of themselves empty, and longer ones slow attention.
_PAIRS_PER_TOKEN_OF_A_BATCH = 8  # A stretch then has about a hundred batches.
_SAMPLE_PAIRS = 5000  # This many pairs show what is usual in a training set.
_FITS, _TOO_LONG, _UNALIGNED = range(3)
_UNALIGNED_FAULT = "it cannot be split, since its two sides have different numbers of sentences."

LENGTH_MARGIN = 1.5
"""A model is trusted with sentences up to this many times the length of those it was trained on."""

_Reader = Callable[[tf.Tensor], tf.Tensor]


class _Encoded(NamedTuple):
    """The ids of the pairs, with the end of each sentence."""

    ids: np.ndarray
    """Each source and then its target, one pair after another."""
    lengths: np.ndarray
    """`[pairs, 2]`, of the pairs that fit. One that is split counts once for each sentence."""
    longest_source: int
    """The length of the longest source, in characters."""
    too_long: Examples
    unaligned: Examples
    """The pairs that are to be split, but whose two sides have different numbers of sentences."""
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
        max_share_lost: Probability = 0.01
        """The share of training pairs that the model may be unable to learn.

        If more are too long, `mt.own.Transformer` raises `max_length`. If more have a translation
        that the tokenizer cannot write, the tokenizer is refused.
        """
        normalize_text: bool = True
        """Composes the accents (NFC) of all text, and drops byte-order marks and CR line ends."""
        characters: str | None = None
        """The characters of the training sources. Others are respelt or refused. None accepts
        all."""
        target_words: list[str] = []
        """Common words of the training translations that their sources lack. A source that is
        largely made of these is in the wrong language, and is refused."""
        source_words: list[str] = []
        """The same of the sources. They speak against that refusal."""
        longest_source: Count = 0
        """The characters in the longest training source. Longer ones are split. 0 is no limit."""
        most_sentences: Count = 0
        """The most sentences in 99% of training sources. Longer sources are split. 0 is no
        limit."""
        split_pairs: bool = True
        """Splits training pairs with more than `most_sentences` too, as prediction does."""

        _IN_OLDER_RUNS = {
            "max_share_lost": 1.0,
            "normalize_text": False,
            "characters": None,
            "target_words": [],
            "source_words": [],
            "longest_source": 0,
            "most_sentences": 0,
            "split_pairs": False,
        }

    NOUN = "pairs"
    LISTING_PARAMS: ClassVar[tuple[str, ...]] = ("normalize_text",)
    SHUFFLES_ONE_PASS = False

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self.CreateChild("tokenizer", p.tokenizer)
        self._normalizes, self._characters = p.normalize_text, p.characters
        self._longest_source, self._most_sentences = p.longest_source, p.most_sentences
        self._source_words, self._target_words = p.source_words, p.target_words
        self._max_share_lost = p.max_share_lost

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        return HoldOut(most=2000)  # This many give a steady BLEU, and more are slow to decode.

    # What the training set shows.

    @classmethod
    def MostSentences(cls, p: Any) -> int:
        """The value of `most_sentences` that the set with these params gives."""
        sample = [pair.text for pair in cls.ExamplesFor(p).Sample(_SAMPLE_PAIRS)]
        counts = sentences.Split(tf.constant(sample)).row_lengths()
        return int(np.quantile(counts, 0.99, method="higher"))

    def SourceRange(self) -> dict[str, Any]:
        """The values that this set gives to the params by which new sources are checked."""
        sample = list(self.examples.Sample(_SAMPLE_PAIRS))
        sources, targets = [pair.text for pair in sample], [pair.label for pair in sample]
        source_words, target_words = sentences.TypicalWords(sources, targets)
        return {
            "source_words": source_words,
            "target_words": target_words,
            "characters": unicode_text.CharactersOf(self.examples),
            "longest_source": self._encoded.longest_source,
        }

    @property
    def lengths(self) -> np.ndarray:
        """`[pairs, 2]`: the tokens of each source and target, with their ends."""
        return self._encoded.lengths

    @property
    def has_many_long_pairs(self) -> bool:
        """Whether over `max_share_lost` of the pairs are longer than `max_length`."""
        too_long, fitting = len(self._tokenized.too_long), len(self._tokenized.fitting)
        return too_long > self._max_share_lost * (too_long + fitting)

    def CheckTranslationsCanBeWritten(self) -> None:
        """Refuses a tokenizer that normalises the translations, or lacks their characters."""
        sample, changed = self.examples.Sample(_SAMPLE_PAIRS), []
        for pair in sample:
            written = self.tokenizer.Decode(self.tokenizer.Encode(pair.label))
            if written.split() != pair.label.split():
                changed.append(pair.Fault(f"{pair.label!r} becomes {written!r}"))
        if len(changed) > self._max_share_lost * len(sample):
            raise DataError(
                f"input.tokenizer cannot write {len(changed) / len(sample):.0%} of the training "
                f"translations, so the model could never give them. In {changed[0]}. Leave the "
                "tokenizer for lingo to learn, or accept the loss with input.max_share_lost=1."
            )

    # New sources.

    def Sentences(self, sources: tf.Tensor, *, checked: bool) -> tf.RaggedTensor:
        """Normalises and splits `[batch]` sources as in training, into the texts to translate.

        With `checked`, the graph fails on a text that is still too long, has unknown characters or
        is in the target's language.
        """
        if self._normalizes:
            sources = unicode_text.NormalizeInGraph(sources)
        sources = sentences.Strip(sources)
        parts = sentences.Split(sources)
        is_long = _Exceeds(tf.strings.length(sources, unit="UTF8_CHAR"), self._longest_source)
        is_split = is_long | _Exceeds(parts.row_lengths(), self._most_sentences)
        owners = parts.value_rowids()
        is_part = tf.gather(is_split, owners)
        # A source that stays whole takes the place of its first sentence.
        texts = tf.where(is_part, parts.values, tf.gather(sources, owners))
        is_kept = is_part | tf.not_equal(owners, ops.Before(owners, -1))
        texts = self._InTrainingSpelling(texts[is_kept])
        return tf.RaggedTensor.from_value_rowids(
            self._Checked(texts) if checked else texts, owners[is_kept], parts.nrows()
        )

    def _InTrainingSpelling(self, texts: tf.Tensor) -> tf.Tensor:
        return self._alphabet.RespellInGraph(texts) if self._alphabet else texts

    def _Checked(self, texts: tf.Tensor) -> tf.Tensor:
        if self._alphabet:
            texts = self._alphabet.CheckedInGraph(texts, "The source")
        if self._target_words:
            is_target = sentences.AreInTargetLanguage(texts, self._source_words, self._target_words)
            texts = shapes.Checked(
                texts,
                ~tf.reduce_any(is_target),
                "The source seems to be in the language that this model translates into. Give it "
                "the other side, or lift this check with input.target_words=[].",
            )
        limit = int(LENGTH_MARGIN * self._longest_source)
        message = (
            f"The source has a sentence of over {limit:,} characters, but the longest in training "
            f"had {self._longest_source:,} (input.longest_source). Split it, one sentence a line."
        )
        is_long = _Exceeds(tf.strings.length(texts, unit="UTF8_CHAR"), limit)
        return shapes.Checked(texts, ~tf.reduce_any(is_long), message)

    @functools.cached_property
    def _alphabet(self) -> unicode_text.Alphabet | None:
        return unicode_text.Alphabet(self._characters) if self._characters else None

    # Batches.

    @property
    def _too_long(self) -> str:
        return f"it is over the limit of {self.params.max_length:,} tokens (input.max_length)."

    def _Encode(self, text: str) -> np.ndarray | None:
        """Returns a sentence's ids with its end, or None if it is over `max_length`."""
        limit = self.params.max_length
        # No token is this long, so a whole book on one line is refused without being read.
        ids = self.tokenizer.Encode(text[: 100 * limit])
        fits = len(ids) < limit and len(text) <= 100 * limit
        return np.array([*ids, self.tokenizer.eos_id], np.int32) if fits else None

    @functools.cached_property
    def _tokenized(self) -> _Encoded:
        """The ids of the pairs, and which pairs were left out. It is cached on disk."""
        self.CheckAll()
        p, examples = self.params, self._Limited(self.catalogue, self.params)

        most = p.most_sentences if p.split_pairs and p.split == "train" else 0

        others = self.catalogue.Others(p.split) if most else []
        held_out = {Normalized(example.text) for other in others for example in other}

        def Encode() -> Iterator[dict[str, Any]]:
            pairs = examples.Tracked("Tokenising pairs")
            while block := [(x.text, x.label) for x in itertools.islice(pairs, 1000)]:
                fates, rows, longest = [], [], 0
                for parts in sentences.SplitPairs(block, most):
                    if len(parts) > 1:  # The catalogue compared only the whole paragraph.
                        parts = [part for part in parts if Normalized(part[0]) not in held_out]
                    encoded = [self._Encode(text) for part in parts for text in part]
                    if not parts:
                        fates.append(_UNALIGNED)
                    elif any(ids is None for ids in encoded):
                        fates.append(_TOO_LONG)
                    else:
                        fates.append(_FITS)
                        rows += [ids for ids in encoded if ids is not None]
                        longest = max(longest, *(len(source) for source, _ in parts))
                lengths, ids = list(map(len, rows)), np.concatenate([[], *rows])
                yield {"fates": fates, "lengths": lengths, "ids": ids, "longest": [longest]}

        dtypes = {"ids": np.int32, "lengths": np.int32, "fates": np.uint8, "longest": np.int64}
        digest = hashlib.sha256("\n".join(sorted(held_out)).encode()).hexdigest()
        key = [KeyOfParams(p.tokenizer), p.max_length, most, digest]
        found = examples.Prepared(key, dtypes, Encode)
        too_long, unaligned, fitting = (
            examples.Take(np.flatnonzero(found["fates"] == fate))
            for fate in (_TOO_LONG, _UNALIGNED, _FITS)
        )
        lengths, longest = found["lengths"].reshape([-1, 2]), int(found["longest"].max(initial=0))
        return _Encoded(found["ids"], lengths, longest, too_long, unaligned, fitting)

    @functools.cached_property
    def _encoded(self) -> _Encoded:
        """`_tokenized`, but left-out pairs are an error in a held-out set that the user chose."""
        split, found = self.params.split, self._tokenized
        # Leaving a pair out of a set that the user chose would change its score.
        if not found.fitting or not (split == "train" or self.catalogue.IsDrawn(split)):
            problems = Problems()
            for pair in found.too_long:
                problems.Add(pair.Fault(f"{self._too_long} Split the pair, or raise the limit."))
            for pair in found.unaligned:
                problems.Add(pair.Fault(_UNALIGNED_FAULT))
            problems.Raise()
        return found

    @functools.cached_property
    def examples(self) -> Examples:
        return self._encoded.fitting

    @property
    def row_length(self) -> int:
        """The `time` of a training batch, in which the longest sentence fits."""
        return max(_SHORTEST_ROW, -(-int(self._encoded.lengths.max()) // 16) * 16)

    @property
    def rows_per_epoch(self) -> int:
        """An upper bound on a pass, since packing fills the rows at least half on average."""
        tokens = int(self.lengths.max(axis=1).sum(dtype=np.int64))
        return -(-2 * tokens // self.row_length)

    @property
    def batches_per_epoch(self) -> int:
        """An upper bound, as `rows_per_epoch` is."""
        return -(-self.rows_per_epoch // self.params.batch_size)

    def Describe(self) -> str:
        source, target = self._encoded.lengths.sum(axis=0, dtype=np.int64)
        kinds = self.tokenizer.vocab_size
        text = f"with {source:,} source and {target:,} target tokens of {kinds:,} kinds"
        found = self._encoded
        for pairs, why in ((found.too_long, self._too_long), (found.unaligned, _UNALIGNED_FAULT)):
            if pairs:
                note = f". Left out {len(pairs):,} more, as {pairs[0].Fault(why)}"
                text += note.removesuffix(".")
        return text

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
            ids = [*self.tokenizer.Encode(text), self.tokenizer.eos_id]
            fields |= {
                f"{side}.ids": ids,
                f"{side}.weights": np.ones(len(ids)),
                f"{side}.text": text,
            }
        return fields

    @tf.autograph.experimental.do_not_convert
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
        rows, length, count = self.params.batch_size, self.row_length, len(self.lengths)
        size = _PAIRS_PER_TOKEN_OF_A_BATCH * rows * length
        indices = order.ShuffledIndices(count, self._seed, stretch * size, repeat=True).take(size)

        def Pairs(block: tf.Tensor) -> tf.data.Dataset:
            """Reads a block of pairs at once, since their ids may come from the disk."""
            bounds = read_bounds(2 * block[:, None] + tf.range(3, dtype=tf.int64))
            id_indices = tf.ragged.range(bounds[:, 0], bounds[:, 2])
            ids = read_ids(id_indices.values)
            within = bounds - bounds[:, :1] + id_indices.row_starts()[:, None]

            def Pair(offsets: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
                start, middle, end = tf.unstack(offsets, 3)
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
        """Makes the target's ids its labels, and shifts the ids right behind a start token."""
        tgt = batch.tgt
        tgt.labels, tgt.weights = tgt.ids, 1 - tgt.paddings
        tgt.ids = tf.where(is_first, self.tokenizer.sos_id, tf.roll(tgt.labels, 1, axis=1))
        return batch

    def _ContentInFormat1(self) -> Iterator[bytes]:
        return (ascii((pair.text, pair.label)).encode() for pair in self.examples)


def _Exceeds(values: tf.Tensor, limit: int) -> tf.Tensor:
    """Whether each value is over `limit`. A limit of 0 means that there is none."""
    return (values > limit) & bool(limit)
