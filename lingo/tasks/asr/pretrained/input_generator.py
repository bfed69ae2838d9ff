"""The recordings and transcripts that Whisper is tuned and scored on."""

from __future__ import annotations

from lingo.core.data.catalogue import Example
from lingo.core.data.readers import Problems
from lingo.core.data.readers.marks import TRAIN
from lingo.core.params import Probability, Size, UnusedParams
from lingo.errors import DataError
from lingo.tasks.asr.input_generator import FactsOf, SpeechInput
from lingo.tasks.asr.pretrained.tokenizer import WhisperTokenizer

_CURE = "Give each part of it a row, with its seconds in the columns start and end."


class WhisperInput(SpeechInput):
    """A `SpeechInput` in Whisper's tokens. What is only scored may be longer than a window."""

    class Params(SpeechInput.Params):
        tokenizer: WhisperTokenizer.Params = WhisperTokenizer.Params()
        bucket_upper_bound: list[Size] = [3000, 12000]
        bucket_batch_limit: list[Size] = [8, 1]
        # These teach a network that starts from random weights what Whisper has heard already.
        rare_class_share: Probability = 0.0
        clipped_share: Probability = 0.0
        nonspeech_share: Probability = 0.0
        wrong_speed_share: Probability = 0.0
        nonword_share: Probability = 0.0
        joined_share: Probability = 0.0
        scoring_batch_size: Size = 8
        """The most utterances in a batch of a held-out set, where each fits in a window."""

        def _UnusedParams(self) -> UnusedParams:
            yield from super()._UnusedParams()
            yield ["wrong_speed_share", "nonword_share"], "Whisper has no token for <unk>."
            if self.batch_size:
                yield ["scoring_batch_size"], "input.batch_size takes its place. Make that 0."

    @property
    def infeed_bucket_batch_limit(self) -> list[int]:
        p, limits = self.params, super().infeed_bucket_batch_limit
        return limits if p.split == TRAIN or p.batch_size else [p.scoring_batch_size, *limits[1:]]

    def Check(self, example: Example) -> None:
        if (seconds := FactsOf(example).seconds) > self.max_seconds:
            raise DataError(
                f"{example.path}: it lasts {seconds:.2f} s, over the limit of "
                f"{self.max_seconds:g} for a row. {_CURE}"
            )

    def CheckFits(self, window_seconds: int, max_tokens: int) -> None:
        """Names each utterance that is too long to train on, as sound or as text."""
        problems = Problems()
        for example in self.examples.Tracked("Checking transcripts"):
            seconds, tokens = FactsOf(example).seconds, len(self.tokenizer.Encode(example.label))
            if seconds > window_seconds:
                fault = f"it lasts {seconds:.2f} s, and the model hears {window_seconds} at once."
                problems.Add(example.Fault(f"{example.path}: {fault} {_CURE}"))
            elif tokens > max_tokens:
                fault = f"its text has {tokens:,} tokens, and the model writes {max_tokens:,}."
                problems.Add(example.Fault(f"{example.path}: {fault} {_CURE}"))
        problems.Raise()
