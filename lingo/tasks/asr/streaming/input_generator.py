"""Training input for the streaming recogniser, which has no segmenter and so hears every pause."""

from __future__ import annotations

import numpy as np

from lingo.core.params import Probability, UnusedParams
from lingo.tasks.asr import augmentation, transcripts
from lingo.tasks.asr.batch_augmenter import BatchAugmenter, Row
from lingo.tasks.asr.input_generator import SpeechInput

__all__ = ["StreamingInput"]

_SILENT_SECONDS = 3.0  # About as far back as the network hears.
_LEAD_SECONDS = 1.0  # The length of the lead-in that holds a bang and the pause after it.
_BANG_SECONDS = (0.2, 0.8)
_BANG_LEVELS = (-10.0, 45.0)  # In decibels above the speech.


class _StreamAugmenter(BatchAugmenter):
    """Also puts long silences around utterances, and bangs before them."""

    def Apply(self, rows: list[Row], random: np.random.Generator) -> list[Row]:
        # A DC offset would make a step wherever silence is added.
        rows = [row._replace(samples=row.samples - row.samples.mean()) for row in rows]
        rows = super().Apply(rows, random)
        if random.uniform() >= self.params.bang_share:
            return rows
        # Bangs come last, since clipping and noise scale with a row's level. After a loud bang
        # they would drown the speech.
        return [self._PrependBang(row, random) for row in rows]

    def _PrependBang(self, row: Row, random: np.random.Generator) -> Row:
        """Prepends `_LEAD_SECONDS` of silence, with a cough or other sound somewhere within it."""
        rate = self.params.sample_rate
        generate = augmentation.Coughs if random.integers(2) else augmentation.NonSpeech
        sound = generate(round(rate * random.uniform(*_BANG_SECONDS)), rate, random)
        spare = round(rate * _LEAD_SECONDS) - len(sound)
        before = random.integers(spare + 1)
        lead = np.pad(sound, (before, spare - before))
        if random.uniform() < self.params.noisy_share:
            lead = augmentation.AddNoise(lead, 0, random)
        lead *= row.samples.std() * 10 ** (random.uniform(*_BANG_LEVELS) / 20)
        return row._replace(samples=np.concatenate([lead, row.samples], dtype=np.float32))

    def _Join(self, rows: list[Row], random: np.random.Generator) -> list[Row]:
        rows = super()._Join(rows, random)
        if random.uniform() >= self.params.paused_share:
            return rows
        count = max((len(rows) + 1) // 2, self._splits)
        return [self._WithSilences(rows[start::count], random) for start in range(count)]

    def _WithSilences(self, rows: list[Row], random: np.random.Generator) -> Row:
        """Joins the rows into one, and spreads `_SILENT_SECONDS` of silence around them."""
        shares = random.dirichlet(np.full(len(rows) + 1, 0.6))
        first, *pauses = (shares * _SILENT_SECONDS * self.params.sample_rate).astype(int)
        sounds, texts, names = zip(*rows, strict=True)
        padded = [np.pad(sound, (0, pause)) for sound, pause in zip(sounds, pauses, strict=True)]
        samples = np.pad(np.concatenate(padded), (first, 0))
        return Row(samples, transcripts.Join(texts), "+".join(names))


class StreamingInput(SpeechInput):
    """A `SpeechInput` that also puts long silences around utterances, and bangs before them."""

    class Params(SpeechInput.Params):
        noisy_share: Probability = 0.4
        nonword_share: Probability = 0.08  # With more, a stream doubts too many known words.
        joined_share: Probability = 0.7
        paused_share: Probability = 0.25
        """The share of the joined batches that get long silences, which noise may then fill."""
        bang_share: Probability = 0.25
        """The share of the batches in which each row starts with a cough, a bang or the like, which
        may be far louder than its speech."""

        def _UnusedParams(self) -> UnusedParams:
            yield from super()._UnusedParams()
            if not self.joined_share:
                yield ["paused_share"], "nothing is joined. Set input.joined_share."

    AUGMENTER = _StreamAugmenter
