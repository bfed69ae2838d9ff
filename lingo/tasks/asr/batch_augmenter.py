"""Chooses which changes a training batch of speech gets, and relabels its rows to match."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lingo.tasks.asr import augmentation, transcripts, vocabulary

JOINED_SECONDS = 5.0
"""Utterances are joined up to about this length. Longer ones have several words already."""
NOISE_BEYOND_BUCKET = 0.08
"""The seconds by which added noise may make a row exceed its bucket."""
GARBLED = "<garbled>"
"""The name of a row, or of a part of one, that stands for `<unk>`."""

_NOISE_SECONDS = 0.4  # The most that noise adds to a row.
_LEVEL_JITTER = 8.0  # In decibels. Sounds that are joined differ in level by about this much.
_MAX_ATTENUATION = 25.0  # In decibels. The segmenter makes a yet quieter voice a piece of its own.
_REVERSED_SHARE = 0.25  # Of the nonwords. The others are spliced.


class Row(NamedTuple):
    """An utterance on its way into a batch."""

    samples: np.ndarray
    text: str
    name: str


class BatchAugmenter:
    """Joins, distorts and replaces the utterances of a batch.

    Args:
        params: Those of the `SpeechInput`, whose shares say how often each change is made.
        splits: The number of replicas, each of which must be left a row.
        texts: All the training transcripts.
    """

    def __init__(self, params: Any, splits: int, texts: Sequence[str]) -> None:
        self.params, self._splits = params, splits
        closed = set(texts) if vocabulary.IsClosed(texts) else set()
        # Only a transcript that is one word of a closed vocabulary can be made into a nonword.
        self._lone_words = {text for text in closed if len(transcripts.Words(text)) == 1}

    def Apply(self, rows: list[Row], random: np.random.Generator) -> list[Row]:
        """A training batch, changed to teach what its recordings alone would not."""
        p, rate = self.params, self.params.sample_rate
        if random.uniform() < p.joined_share:
            rows = self._Join(rows, random)
        else:
            rows = [self._PerhapsNonword(row, rows, p.nonword_share, random) for row in rows]
            rows = [self._PerhapsAtWrongSpeed(row, random) for row in rows]
        longest = max(len(row.samples) for row in rows)
        bounds = (bound * rate // 100 for bound in p.bucket_upper_bound)
        width = next((x for x in bounds if x >= longest), longest)
        width += int(NOISE_BEYOND_BUCKET * rate)
        changed = []
        for row in rows:
            samples, text, name = self._PerhapsNonspeech(row, random)
            if random.uniform() < p.clipped_share:
                samples = augmentation.Clip(samples, random)
            if random.uniform() < p.noisy_share:
                extra = min(width - len(samples), int(_NOISE_SECONDS * rate))
                samples = augmentation.AddNoise(samples, extra, random)
            if random.uniform() < p.narrowband_share:
                samples = augmentation.Narrow(samples, rate, random)
            changed.append(Row(samples, text, name))
        return changed

    def _Join(self, rows: list[Row], random: np.random.Generator) -> list[Row]:
        """Joins the utterances into fewer rows, grouping those of like level, often one voice's."""
        p = self.params
        fitting = int(JOINED_SECONDS * p.sample_rate / max(len(row.samples) for row in rows))
        most = min(p.most_joined, fitting, len(rows) // self._splits)
        if most < 2:
            return rows
        levels = 20 * np.log10([row.samples.std() + 1e-9 for row in rows])
        by_level = np.argsort(random.normal(levels, _LEVEL_JITTER))
        count, joined = -(-len(rows) // random.integers(2, most + 1)), []
        for group in np.array_split(by_level, count):
            parts = [rows[n] for n in random.permutation(group)]
            parts = [self._PerhapsNonword(x, rows, p.nonword_share / 2, random) for x in parts]
            parts = [self._PerhapsNonspeech(part, random) for part in parts]
            sounds, texts, names = zip(*parts, strict=True)
            is_quieter = random.uniform(size=len(sounds)) < p.quieter_share
            gains = 10 ** (-random.uniform(0, _MAX_ATTENUATION, len(sounds)) * is_quieter / 20)
            scaled = [sound * gain for sound, gain in zip(sounds, gains.tolist(), strict=True)]
            # Run into its neighbours, a spliced word could not be told from two real ones.
            nonwords = [index for index, name in enumerate(names) if name == GARBLED]
            samples = augmentation.Join(scaled, p.sample_rate, random, apart=nonwords)
            joined.append(Row(samples, transcripts.Join(texts), "+".join(names)))
        return joined

    def _PerhapsAtWrongSpeed(self, row: Row, random: np.random.Generator) -> Row:
        p = self.params
        if not (p.wrong_speed_share and row.text) or random.uniform() >= p.wrong_speed_share:
            return row
        samples = augmentation.AtWrongSpeed(row.samples, p.sample_rate, random)
        return Row(samples, vocabulary.UNKNOWN, GARBLED)

    def _PerhapsNonword(
        self, row: Row, batch: list[Row], share: float, random: np.random.Generator
    ) -> Row:
        """The row, or with the probability `share` a word that is made from it and is unknown."""
        if not share or row.text not in self._lone_words:
            return row

        def SplicedWith(partners: list[Row]) -> np.ndarray:
            partner = partners[random.integers(len(partners))]
            return augmentation.Splice(
                row.samples, partner.samples, self.params.sample_rate, random
            )

        draw = random.uniform()
        if draw < share:
            others = [x for x in batch if x.text in self._lone_words and x.text != row.text]
            is_reversed = not others or random.uniform() < _REVERSED_SHARE
            samples = row.samples[::-1] if is_reversed else SplicedWith(others)
            return Row(samples, vocabulary.UNKNOWN, GARBLED)
        if draw < 2 * share:  # These keep their label, so that a seam means nothing.
            return row._replace(samples=SplicedWith([x for x in batch if x.text == row.text]))
        return row

    def _PerhapsNonspeech(self, row: Row, random: np.random.Generator) -> Row:
        """The row, or now and then another sound of its length and about its level."""
        if random.uniform() >= self.params.nonspeech_share:
            return row
        sound = augmentation.NonSpeech(len(row.samples), self.params.sample_rate, random)
        level = row.samples.std() * 10 ** (random.normal(0, _LEVEL_JITTER) / 20)
        return Row(np.asarray(level * sound, np.float32), "", "nonspeech")
