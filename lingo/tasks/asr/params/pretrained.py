"""Whisper, as it was published or tuned on the user's recordings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lingo import model_registry
from lingo.core import pretrained
from lingo.core.data.catalogue import Examples
from lingo.core.model import optimizer
from lingo.core.runtime import checkpoint_folder
from lingo.tasks.asr.input_generator import FactsOf, ReadSamples
from lingo.tasks.asr.pretrained import network, settings
from lingo.tasks.asr.pretrained.features import POSITIONS_PER_SECOND, RATE
from lingo.tasks.asr.pretrained.input_generator import WhisperInput
from lingo.tasks.asr.pretrained.model import WhisperModel
from lingo.tasks.asr.pretrained.transcriber import Transcriber

_SHORTEST_WINDOW, _SHORTEST_PAUSE = 3, 0.4  # In seconds.
_SECONDS_TO_SHOW_A_LANGUAGE = 2.5
_SINGLE_SAMPLES = 60  # They miss a language that a tenth of the set is in once in 500 times.
_JOINED_SAMPLES, _JOINED_SECONDS = 4, 8
_SMALL = {
    "d_model": 768,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 12),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 12),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 3072),
}
"""Where the default model's config differs from the architecture's defaults."""


@model_registry.RegisterSingleTaskModel
class Whisper(pretrained.PretrainedModelParams):
    """Whisper, named by --pretrained: transcribe any recording, or tune it on your own."""

    LORA_RATE = 2e-3
    FULL_RATE = 4e-5
    WIDTH = 384
    """The width of network that `LORA_RATE` and `FULL_RATE` suit. A wider one gets lower rates."""
    MIN_STEPS = 30
    USUAL_STEPS = 200
    """A set that gives fewer steps is read up to `MAX_EPOCHS` times, and a larger one once."""
    MAX_EPOCHS = 4
    UTTERANCES_PER_STEP = 8
    UTTERANCES_TO_SHORTEN = 200
    """With fewer, the model would not learn to hear through a shorter window."""
    SHORT_WINDOW = 6
    """The longest window, in seconds, for which that is worth its while."""

    def Train(self) -> WhisperInput.Params:
        return WhisperInput.Params(dev_share=0.1)

    def Task(self) -> WhisperModel.Params:
        p, whisper = WhisperModel.Params(name="whisper"), pretrained.architectures.Whisper()
        whisper.Configure(pretrained.Config(_SMALL, p.pretrained, whisper.DEFAULTS), p.network)
        p.train.lora.Set(rank=16, alpha=16.0, pattern="/stack/")
        p.train.Set(optimizer=optimizer.AdamW.Params(beta2=0.98), learning_rate=self.LORA_RATE)
        p.train.Set(max_steps=self.USUAL_STEPS, clip_gradient_norm_to_value=1.0)
        self.SetShortRun(p.train, final_value=0.02, checkpoints=2)
        return p

    def ProposeFor(
        self, published: pretrained.PretrainedModel, p: Any
    ) -> Iterator[tuple[str, Any]]:
        yield from published.ProposeTokenizer("input.tokenizer")
        yield from settings.Propose(published, p)
        if not p.input.data_dir:
            return
        utterances = WhisperInput.ExamplesFor(p.input)
        if earlier_run := p.train.init_from_checkpoint_override:
            yield "task.network.encoder.seconds", _WindowOf(earlier_run, p.task.network.encoder)
        if p.train.max_steps:  # With no steps, the model is scored as it was published.
            yield from _ProposeAllowedTokens(p, utterances)
            if not p.task.language and p.input.tokenizer.multilingual:
                yield "task.language", _DetectLanguage(published, p, utterances)
            yield from self._ProposeWindow(p, utterances)
        yield from self._ProposeTraining(p, len(utterances))

    def _ProposeWindow(self, p: Any, utterances: Examples) -> Iterator[tuple[str, Any]]:
        """Proposes a short window for short clips, since silence in it costs as much as speech."""
        lengths = [FactsOf(one).seconds for one in utterances]
        seconds = max(math.ceil(max(lengths) + 0.5), _SHORTEST_WINDOW)
        most = min(self.SHORT_WINDOW, p.task.network.encoder.seconds)
        may_shorten = not p.train.init_from_checkpoint_override
        if may_shorten and seconds <= most and len(utterances) >= self.UTTERANCES_TO_SHORTEN:
            yield "task.network.encoder.seconds", seconds
        # A tuned model writes about as much as it saw, so longer speech is cut to be like that.
        yield "task.segmenter.longest_piece", float(min(seconds, p.task.segmenter.longest_piece))
        pause = max(float(np.median(lengths)) / 2, _SHORTEST_PAUSE)
        yield "task.segmenter.longest_pause", round(min(pause, p.task.segmenter.longest_pause), 2)

    def _ProposeTraining(self, p: Any, count: int) -> Iterator[tuple[str, Any]]:
        rows, seconds = self.UTTERANCES_PER_STEP, p.task.network.encoder.seconds
        if seconds > network.LONG_SECONDS:
            rows = 2
            yield "task.network.encoder.stack.remat", True
        yield "input.bucket_upper_bound", [100 * seconds, p.input.bucket_upper_bound[-1]]
        if not p.input.batch_size:
            yield "input.bucket_batch_limit", [rows, 1]
            yield "input.scoring_batch_size", network.RecordingsPerBatch(p.task.network)
        rows = p.input.batch_size or p.input.bucket_batch_limit[0]
        yield "task.train.accumulation_steps", max(self.UTTERANCES_PER_STEP // rows, 1)
        per_epoch = math.ceil(count / (rows * p.train.accumulation_steps))
        steps = max(per_epoch, min(self.MAX_EPOCHS * per_epoch, self.USUAL_STEPS))
        yield "task.train.max_steps", max(steps, self.MIN_STEPS)
        yield from WhisperInput.ProposeWholePass(p)
        # A step of Adam moves each weight alike, so it changes a wider layer's outputs more.
        narrowness = min(self.WIDTH / p.task.network.decoder.stack.mdl_dim, 1.0)
        rate = (self.LORA_RATE if p.train.lora.rank else self.FULL_RATE) * narrowness
        yield "task.train.learning_rate", float(f"{rate:.2g}")


def _WindowOf(run: str, encoder: network.WhisperEncoder.Params) -> int:
    """Returns the window of an earlier run in seconds. Its network has no positions for more."""
    _, tensors = checkpoint_folder.ReadFrom(run, "last")
    names = [name for name in tensors if name.endswith("/encoder/positions/var")]
    return len(tensors[names[0]]) // POSITIONS_PER_SECOND if names else encoder.seconds


def _ProposeAllowedTokens(p: Any, utterances: Examples) -> Iterator[tuple[str, Any]]:
    """Stops suppressing the tokens that the transcripts use, so that they can be written."""
    tokens = p.input.tokenizer.Instantiate()
    used, first = set(), {tokens.eos_id}  # A blank transcript teaches silence.
    for utterance in utterances.Tracked("Tokenising transcripts"):
        ids = [*tokens.Encode(utterance.label), tokens.eos_id]
        used.update(ids)
        first.add(ids[0])
    for name, allowed in (("suppressed_ids", used), ("first_suppressed_ids", first)):
        yield f"input.tokenizer.{name}", [x for x in tokens.params.Get(name) if x not in allowed]


def _DetectLanguage(
    published: pretrained.PretrainedModel, p: Any, utterances: Examples
) -> str | None:
    """The language of the training set, or None if samples of it differ."""
    layers = published.Configure(network.WhisperNetwork.Params(is_eval=True)).Instantiate()
    weights = published.Weights(layers)
    for weight in layers.Weights():
        weight.variable.assign(weights[weight.name])
    tokens = p.input.tokenizer.Instantiate()
    transcriber, found = Transcriber(layers, layers.theta, tokens), set()
    for window in _LanguageSamples(utterances, p.task.network.encoder.seconds):
        probs, _ = transcriber.Listen(transcriber.PackSource(transcriber.Encode(window[None])))
        found.add(list(tokens.languages)[int(np.argmax(probs))])
        if len(found) > 1:
            return None
    return found.pop() if found else None


def _LanguageSamples(utterances: Examples, window_seconds: int) -> Iterator[np.ndarray]:
    """Yields audio to detect the language from: long clips alone, and short ones joined.

    A clip is judged alone if it can be, since in joined clips the commoner language would win.
    """
    spread = utterances.Sample(200)
    shuffled = spread.Take(np.random.RandomState(0).permutation(len(spread)))
    spoken = [one for one in shuffled if one.label]
    alone = [one for one in spoken if FactsOf(one).seconds >= _SECONDS_TO_SHOW_A_LANGUAGE]
    for utterance in alone[:_SINGLE_SAMPLES]:
        yield ReadSamples(utterance, RATE)[: window_seconds * RATE]
    # A word or two show no language, so such clips are joined.
    joined, count = np.zeros(0, np.float32), 0
    for utterance in spoken:
        if count < _JOINED_SAMPLES and FactsOf(utterance).seconds < _SECONDS_TO_SHOW_A_LANGUAGE:
            joined = np.concatenate([joined, ReadSamples(utterance, RATE)])
            if len(joined) >= _JOINED_SECONDS * RATE:
                yield joined
                joined, count = joined[:0], count + 1
    if len(joined) and not (alone or count):  # Otherwise it would count as much as a full sample.
        yield joined
