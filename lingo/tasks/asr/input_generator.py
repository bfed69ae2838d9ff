"""Input from recordings and their transcripts."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import shapes
from lingo.core.data import tokenizers
from lingo.core.data.catalogue import CatalogueInput, Example, HoldOut, Inspection, Listing
from lingo.core.params import Count, ParamsError, Probability, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.asr import audio, layouts, segments, transcripts, vocabulary
from lingo.tasks.asr.batch_augmenter import GARBLED, NOISE_BEYOND_BUCKET, BatchAugmenter, Row
from lingo.tasks.asr.buckets import Buckets

__all__ = ["SpeechInput"]
left_out.ExplainIn(__name__)

_LENGTHS_PER_SECOND = 25  # Batches come in few lengths, since kernels are prepared for each.
_MAX_LONE_SHARE = 0.1
_MIN_FIXED_TOKENS = 16
_NEWER_SHARES = (
    "rare_class_share",
    "narrowband_share",
    "noisy_share",
    "clipped_share",
    "nonspeech_share",
    "wrong_speed_share",
    "nonword_share",
    "joined_share",
    "quieter_share",
)
_LAYOUTS = {
    "table": (layouts.ListTables, "train.csv, with the columns path and text"),
    "fsdd": (
        layouts.ListDigits,
        "the Free Spoken Digit Dataset's recordings/DIGIT_SPEAKER_INDEX.wav",
    ),
    "librispeech": (
        layouts.ListLibriSpeech,
        "LibriSpeech's subsets, as train-clean-100/SPEAKER/CHAPTER/. For recordings that a table "
        "lists, use --model=asr.own.Conformer",
    ),
}


def FactsOf(example: Example) -> audio.Facts:
    frames, rate, digest = example.facts["audio"]
    return audio.Facts(frames, rate, bytes.fromhex(digest))


def ReadSamples(example: Example, rate: int) -> np.ndarray:
    """An utterance's audio, which may be a segment of its file, as `audio.Read` gives it."""
    segment = audio.Segment(*example.facts["segment"])
    return audio.Resample(*audio.Decode(example.path, segment), rate, segment.as_in_format_1)


class SpeechInput(CatalogueInput):
    """One set of a corpus, in batches of like length. Recordings are read as they are needed.

    A batch has `samples`, `[batch, time]` from -1 to 1, and `labels`, `[batch, tokens]` without
    start or end, both filled up with zeros; and as `[batch]`, their `lengths` and `label_lengths`,
    `sample_ids` and `transcripts`. The position counts batches, so a run resumes at once.
    """

    class Params(CatalogueInput.Params):
        layout: Literal["table", "fsdd", "librispeech"] = "table"
        """How the corpus is laid out."""
        sample_rate: Size = 16000
        """Recordings are resampled to this."""
        tokenizer: tokenizers.BaseTokenizer.Params = tokenizers.AsciiTokenizer.Params()
        """Makes labels of the transcripts."""
        bucket_upper_bound: list[Size] = [3000]
        """Each bucket's longest utterance, in hundredths of a second. A longer one is a fault."""
        bucket_batch_limit: list[Size] = [8]
        """The most utterances in a batch of each bucket, for each split."""
        batch_size: Count = 0
        """If positive, the most in a batch of any bucket, for all splits together."""
        dev_share: Probability = 0.0
        max_blank_share: Probability = 0.05
        """A table with more blank transcripts than this, beyond a few, is taken for unfinished."""
        cache_megabytes: Count = 512
        """So much of a set's audio stays in memory once it is read."""
        rare_class_share: Probability = 0.4
        """Each pass of training repeats a transcript's recordings as many whole times as fit in
        this share of the commonest transcript's. 0 reads every recording once."""
        narrowband_share: Probability = 0.2
        """How often a training utterance is given only the bandwidth of a recording at 8 or 11
        kHz, so that the network also understands those."""
        noisy_share: Probability = 0.25
        """How often one is given background noise, which starts before it and ends after it."""
        clipped_share: Probability = 0.15
        """How often one is clipped, lightly or heavily."""
        nonspeech_share: Probability = 0.15
        """How often one is replaced by made-up bangs, beeps, music or noise, with a blank
        transcript, so that the network gives no text for those."""
        wrong_speed_share: Probability = 0.06
        """How often one is played far too fast or too slowly, and labelled `<unk>`, in the batches
        that `joined_share` leaves. Otherwise such speech would pass for noise."""
        nonword_share: Probability = 0.15
        """How often a word of a closed vocabulary is reversed, or spliced with another, and
        labelled `<unk>`, so that the network learns of other words. If joined, half as often."""
        joined_share: Probability = 0.5
        """In how many of the training batches short utterances are joined, so that the network
        learns where one ends and the next begins."""
        quieter_share: Probability = 0.2
        """How often one that is joined is made quieter than the others."""
        most_joined: Size = 6
        """The most utterances that are joined into one."""

        _IN_OLDER_RUNS = dict.fromkeys(_NEWER_SHARES, 0.0) | {"max_blank_share": 0.5}

        def _UnusedParams(self) -> UnusedParams:
            if self.batch_size:
                yield ["bucket_batch_limit"], "input.batch_size takes its place. Make that 0."
            if not self.joined_share:
                yield ["most_joined", "quieter_share"], "nothing is joined. Set input.joined_share."
            if self.joined_share == 1:
                yield ["wrong_speed_share"], "all is joined. Lower joined_share."

    AUGMENTER = BatchAugmenter
    NOUN = "utterances"
    LISTING_PARAMS = ("layout", "max_blank_share")
    LISTING_LIMITS = ("max_blank_share",)

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        bounds, limits = p.bucket_upper_bound, p.bucket_batch_limit
        if not bounds or any(a >= b for a, b in itertools.pairwise(bounds)):
            raise ParamsError(f"bucket_upper_bound must rise, but is {bounds}.")
        if len(limits) != len(bounds) and not p.batch_size:
            raise ParamsError(
                f"bucket_batch_limit has {len(limits)} sizes, but bucket_upper_bound has "
                f"{len(bounds)} buckets. For one size in all of them, set batch_size."
            )
        if p.sample_rate not in audio.RATES:
            raise ParamsError(f"sample_rate is in hertz, and cannot be {p.sample_rate:,}.")
        self.CreateChild("tokenizer", p.tokenizer)
        self._splits = self.cluster.num_splits_per_client
        self._cache: dict[bytes, np.ndarray] = {}
        self._cache_bytes = 0

    @classmethod
    def Layout(cls, p: Any) -> str:
        return _LAYOUTS[p.layout][1]

    @classmethod
    def List(cls, listing: Listing) -> layouts.Utterances:
        return _LAYOUTS[listing.params.layout][0](listing)

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        listed = example.facts or {}
        times = listed.get("times")
        segment = segments.Locate(example.path, segments.Times(*times)) if times else audio.WHOLE
        segment = segment._replace(
            channel=listed.get("channel"), as_in_format_1="as_in_format_1" in listed
        )
        frames, rate, digest = audio.Inspect(example.path, segment)
        if cells := listed.get("other_channels"):
            segments.CheckMixable(example.path, cells)
        facts = {"times": times, "segment": segment, "audio": [frames, rate, digest.hex()]}
        return Inspection(digest, facts)

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        # A tenth of fewer utterances would measure nothing, and be missed in training.
        return HoldOut(fewest=50, beside_test=p.layout != "table", classes_of=_LettersAndCommands)

    @property
    def infeed_bucket_batch_limit(self) -> list[int]:
        """The most utterances in a step, for each bucket."""
        p = self.params
        limits = [limit * self._splits for limit in p.bucket_batch_limit]
        return [p.batch_size] * len(p.bucket_upper_bound) if p.batch_size else limits

    def InfeedBatchSize(self) -> int:
        return max(self.infeed_bucket_batch_limit)

    def GlobalBatchSize(self) -> int:
        return self.InfeedBatchSize()

    @property
    def max_seconds(self) -> float:
        """The longest that an utterance may be."""
        return self.params.bucket_upper_bound[-1] / 100

    def Check(self, example: Example) -> None:
        if (seconds := FactsOf(example).seconds) > self.max_seconds:
            raise DataError(
                f"{example.path}: it lasts {seconds:.2f} s, over the limit of "
                f"{self.max_seconds:g}. Cut it up, or raise the last of input.bucket_upper_bound."
            )

    def Describe(self) -> str:
        seconds = [FactsOf(example).seconds for example in self.examples]
        words = sum(len(transcripts.Words(example.label)) for example in self.examples)
        blank = sum(not example.label for example in self.examples)
        return (
            f"of {min(seconds):.2f} to {max(seconds):.2f} s, {sum(seconds) / 60:,.1f} minutes and "
            f"{words:,} words in all, read at {self.params.sample_rate:,} Hz"
        ) + (f". {blank:,} have a blank transcript, and so stand for silence" if blank else "")

    def TrainingPass(self) -> np.ndarray:
        """The indices of the utterances, with those of rare transcripts several times."""
        texts = [example.label for example in self.examples]
        counts = collections.Counter(texts)
        wanted = self.params.rare_class_share * max(counts.values())
        if sum(count == 1 for count in counts.values()) > _MAX_LONE_SHARE * len(texts):
            return np.arange(len(texts))  # These are sentences, and not a set of commands.
        # One that occurs once is then a misspelling, so none is repeated more times than it occurs.
        repeats = [np.clip(int(wanted / counts[text]), 1, counts[text]) for text in texts]
        return np.repeat(np.arange(len(texts)), repeats)

    @property
    def batches_per_epoch(self) -> int:
        return self._Buckets(self.TrainingPass()).batches_per_epoch

    def _Buckets(self, members: np.ndarray) -> Buckets:
        """Deals the utterances with these indices into batches."""
        lengths = np.array([100 * FactsOf(example).seconds for example in self.examples])[members]
        bounds = self.params.bucket_upper_bound
        return Buckets(lengths.tolist(), bounds, self.infeed_bucket_batch_limit, self._seed)

    def Order(self, position: int, once: bool) -> tf.data.Dataset:
        members = np.arange(len(self.examples)) if once else self.TrainingPass()
        buckets = self._Buckets(members)
        one_pass = buckets.OnePass() if once else []
        stride = self._splits  # So that a position means about the same for any number of them.

        def Indices(number: np.int64) -> np.ndarray:
            if once:
                return one_pass[number]
            indices = members[buckets.Batch(int(number))]
            return np.resize(indices, max(len(indices), self._splits))  # So that no split idles.

        def Batch(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            indices = tf.numpy_function(Indices, [number], tf.int64)
            return (number + 1) * stride, tf.ensure_shape(indices, [None])

        numbers = tf.data.Dataset.range(position // stride, len(one_pass) if once else 2**62)
        return numbers.map(Batch)

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        return {
            "samples": tf.TensorSpec([None], tf.float32),
            "lengths": tf.TensorSpec([], tf.int32),
            "labels": tf.TensorSpec([None], tf.int32),
            "label_lengths": tf.TensorSpec([], tf.int32),
            "sample_ids": tf.TensorSpec([], tf.string),
            "transcripts": tf.TensorSpec([], tf.string),
        }

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        # Batches differ in size, so their numbers overlap, and the digest tells them apart.
        seed = None if once else [self._seed, number % 2**64, *FactsOf(example).digest]
        return {"row": Row(self._Samples(example), example.label, example.name), "seed": seed}

    def Collate(self, loaded: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        rows = [fields["row"] for fields in loaded]
        if seed := loaded[0]["seed"]:
            rows = self._augmenter.Apply(rows, np.random.default_rng(seed))
        return super().Collate([self._Fields(row) for row in rows])

    def _Fields(self, row: Row) -> dict[str, Any]:
        first, *others = row.text.split(vocabulary.UNKNOWN) if GARBLED in row.name else [row.text]
        labels = self.tokenizer.Encode(first)
        for text in others:
            labels = [*labels, self.tokenizer.unk_id, *self.tokenizer.Encode(text)]
        filler = -len(row.samples) % (self.params.sample_rate // _LENGTHS_PER_SECOND)
        return {
            "samples": np.pad(row.samples, (0, filler)),
            "lengths": len(row.samples),
            "labels": labels,
            "label_lengths": len(labels),
            "sample_ids": row.name,
            "transcripts": row.text,
        }

    def PadToBucket(self, batch: NestedMap) -> NestedMap:
        """The batch in the shape of the first bucket that is long enough, for `FixShapes`.

        Joined utterances may need more rows or samples than that has, so these are doubled until
        they fit, as the number of tokens is. `is_example` is false in the rows that are added.
        """
        p = self.params
        rate, unit = p.sample_rate, p.sample_rate // _LENGTHS_PER_SECOND
        widths = np.array(p.bucket_upper_bound) * rate // 100 + int(NOISE_BEYOND_BUCKET * rate)
        widths += -widths % unit
        limits = np.array(self.infeed_bucket_batch_limit)
        limits += -limits % self._splits
        rows, time = shapes.GetShape(batch.samples)
        tokens = shapes.GetShape(batch.labels)[1]
        bucket = tf.math.count_nonzero(tf.constant(widths[:-1], tf.int32) < time)
        more_rows = shapes.DoubledUntil(tf.gather(limits, bucket), rows) - rows
        more_samples = shapes.DoubledUntil(tf.gather(widths, bucket), time) - time
        more_tokens = shapes.DoubledUntil(_MIN_FIXED_TOKENS, tokens) - tokens
        padded = NestedMap(
            batch,
            samples=tf.pad(batch.samples, [[0, 0], [0, more_samples]]),
            labels=tf.pad(batch.labels, [[0, 0], [0, more_tokens]]),
            is_example=tf.ones([rows], tf.bool),
        )
        return padded.Transform(
            lambda x: tf.pad(x, [[0, more_rows]] + [[0, 0]] * (x.shape.rank - 1))
        )

    def _Samples(self, example: Example) -> np.ndarray:
        """Returns an example's samples at `sample_rate`, and caches them while there is room."""
        p, facts = self.params, FactsOf(example)
        key = facts.digest + facts.rate.to_bytes(4)
        if key in self._cache:
            return self._cache[key]
        samples = ReadSamples(example, p.sample_rate)
        if len(samples) != facts.SamplesAt(p.sample_rate):
            raise DataError(f"{example.path}: it has changed since the run began.")
        if self._cache_bytes + samples.nbytes <= p.cache_megabytes << 20:
            self._cache[key] = samples
            self._cache_bytes += samples.nbytes
        return samples

    @functools.cached_property
    def _augmenter(self) -> BatchAugmenter:
        texts = [example.label for example in self.examples]
        return self.AUGMENTER(self.params, self._splits, texts)

    _SAMPLED_EVENLY_IN_FORMAT_1 = True

    def _ContentInFormat1(self) -> Iterator[bytes]:
        """After a set's first ten hours, only the end of each recording counted."""
        seconds, by_file = 0.0, {}
        for example in self.catalogue.Set(self.params.split).Tracked("Matching utterances"):
            is_late = seconds >= 10 * 3600
            facts = audio.Inspect(example.path, digested=1024) if is_late else FactsOf(example)
            seconds, by_file[example.files] = seconds + facts.seconds, facts
        return (ascii([x.label, *by_file[x.files]]).encode() for x in self.examples)


def _LettersAndCommands(utterances: Iterable[Example]) -> Iterator[list[str]]:
    """Yields what each utterance has that must stay in training, or the model could not write it.

    That is its letters, and in a closed vocabulary its words that recur. Chinese, Japanese and
    Korean have too many letters: no speaker would be left to hold out.
    """
    texts = [utterance.label for utterance in utterances]
    closed = texts if vocabulary.IsClosed(texts) else []
    counts = collections.Counter(word for text in closed for word in transcripts.Words(text))
    for text in texts:
        letters = [c for c in text if c.isalpha() and c < "\N{CJK RADICAL REPEAT}"]
        words = transcripts.Words(text) if closed else []
        yield letters + [word for word in words if counts[word] > 1]
