"""The task of recognising speech while it is being spoken."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import compilation
from lingo.core.data import tokenizers
from lingo.core.data.generators import BaseInputGenerator
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.model.serving_functions import ServingFunction, Tensors
from lingo.core.params import Count, ParamsError, Size
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr import audio, handler, vocabulary
from lingo.tasks.asr.decoder import CtcDecoder
from lingo.tasks.asr.encoder import StreamingEncoder
from lingo.tasks.asr.frontend import MelAsrFrontend
from lingo.tasks.asr.model import AsrModel
from lingo.tasks.asr.streaming.gain_control import GainControl
from lingo.tasks.asr.streaming.search import LetterSearch, Search, WordSearch
from lingo.tasks.asr.streaming.stream import SpeechStream, StreamHandler, StreamSpec

__all__ = ["StreamingAsrModel"]

_MAX_FRAMES_AT_ONCE = 64  # Attention within a chunk costs the square of the chunk's length.
_PAUSE_SECONDS = 1.0  # A pause this long ends a word, even if no space followed it.
_REQUIRED_SETTINGS = {
    "segmenter": None,
    "frontend.pad_end": False,
    "frontend.preemph": 1.0,  # This keeps only differences of samples, and so removes a DC offset.
    "frontend.compute_energy": False,
    "frontend.per_bin_stddev": None,
    "frontend.stack_left_context": 0,
    "frontend.stack_right_context": 0,
    "decoder.beam_size": 1,
}


class StreamingAsrModel(AsrModel):
    """A recogniser that can take its audio in chunks, with a state whose size never changes.

    Training and the decoder job take each recording whole. `Step` computes the same in chunks, for
    `SpeechStream`, `predict` and the exports. Both put silence around a recording by repeating its
    first and last samples, since zeros would make a click beside a constant offset.
    """

    class Params(AsrModel.Params):
        segmenter: None = None
        """Must be None, because a segmenter would need the whole recording."""
        frontend: MelAsrFrontend.Params = MelAsrFrontend.Params(preemph=1.0, output_floor=1e-4)
        gain_control: GainControl.Params = GainControl.Params()
        """Evens out the spectrogram's level."""
        encoder: StreamingEncoder.Params = StreamingEncoder.Params()
        decoder: CtcDecoder.Params = CtcDecoder.Params(beam_size=1)
        initial_frames: Count = 5
        """The number of encoder frames at a recording's start in which training allows no letter.
        The network thus learns to hear most of a word before it spells it, and not to guess."""
        final_frames: Size = 7
        """The number of encoder frames after a recording's end in which letters may still come."""

    def __init__(self, params: Params) -> None:
        for key, value in _REQUIRED_SETTINGS.items():
            if params.Get(key) != value:
                raise ParamsError(f"to stream, {key} must be {value}, not {params.Get(key)}.")
        if params.initial_frames >= params.final_frames:
            raise ParamsError(
                f"final_frames ({params.final_frames}) must be more than initial_frames "
                f"({params.initial_frames}), or a transcript might not fit into its recording."
            )
        if params.known_words and not params.least_probability:
            raise ParamsError(
                "least_probability is 0, so a stream would write every word as one of known_words. "
                "Raise it, say to 0.5, or make known_words empty."
            )
        super().__init__(params)
        p, step = self.params, self.frontend.window_frame_step
        self.CreateChild("gain_control", p.gain_control)
        if self.frontend.window_frame_size < step:
            raise ParamsError("to stream, frontend.frame_size_ms must be at least frame_step_ms.")
        # These are numbers of samples. Each encoder frame advances by `_hop` samples, and also
        # reads the `_overlap` samples before those.
        self._hop = self.encoder.stride * step
        self._overlap = self._hop - 2 * step + self.frontend.window_frame_size
        self._final_silence = (p.encoder.right_context + p.final_frames) * self._hop

    @property
    def look_ahead_ms(self) -> float:
        """The most audio that must follow a moment before the stream scores that moment."""
        milliseconds: float = 1000 * self._hop / self._rate
        return (1 + self.params.encoder.right_context) * milliseconds

    @functools.cached_property
    def _search(self) -> Search:
        p, tokenizer = self.params, self.speech.tokenizer
        tokens = [tokenizer.Decode([n]) for n in range(p.decoder.vocab_size)]
        tokens[tokenizer.unk_id] = vocabulary.UNKNOWN
        pause = round(_PAUSE_SECONDS * self._rate / self._hop) * p.decoder.outputs_per_frame
        if p.known_words:
            return WordSearch(tokens, p.least_probability, pause, p.known_words)
        return LetterSearch(tokens, p.least_probability, pause, p.piece_separator)

    def CheckData(self, generator: BaseInputGenerator) -> None:
        tokenizer = self.speech.tokenizer
        if not isinstance(tokenizer, tokenizers.CharTokenizer) or tokenizer.params.byte_fallback:
            raise ParamsError(
                "A stream is written character by character, so input.tokenizer must be a "
                "CharTokenizer without byte_fallback."
            )
        super().CheckData(generator)
        if tokenizer.Encode(" ") == [tokenizer.unk_id]:
            raise ParamsError("A stream's words end in a space, which input.tokenizer lacks.")

    # A whole recording at once.

    def _Features(
        self, theta: NestedMap, samples: tf.Tensor, earlier_powers: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Maps `[batch, time]` samples to the features and powers that `GainControl` returns."""
        batch = NestedMap(src_inputs=samples * audio.FULL_SCALE, paddings=tf.zeros_like(samples))
        spectrogram = self.frontend.FProp(theta.frontend, batch).src_inputs
        x, powers = self.gain_control.FProp(theta.gain_control, spectrogram, earlier_powers)
        return x, powers

    def _Encode(self, theta: NestedMap, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        p, stride = self.params, self.encoder.stride
        batch, time = tf.unstack(tf.shape(samples))
        samples = tf.pad(samples, [[0, 0], [0, self._final_silence - time % self._hop]])
        last = tf.gather(samples, tf.maximum(lengths - 1, 0)[:, None], batch_dims=1)
        samples = tf.where(tf.sequence_mask(lengths, tf.shape(samples)[1]), samples, last)
        samples = tf.concat([tf.tile(samples[:, :1], [1, self._overlap]), samples], 1)
        x, _ = self._Features(theta, samples, self.gain_control.zero_state(batch))
        num_hops = (lengths + self._final_silence) // self._hop
        paddings = 1 - tf.sequence_mask((num_hops + 1) * stride - 1, tf.shape(x)[1], x.dtype)
        if p.augmenter:
            x, paddings = self.augmenter.FProp(theta.augmenter, x, paddings)
        features = self.encoder.FProp(theta.encoder, x, paddings).features
        # The last frames lack their right context. A stream never outputs them, so drop them here.
        num_frames, max_frames = (n // self._hop + p.final_frames for n in (lengths, time))
        paddings = 1 - tf.sequence_mask(num_frames, max_frames, x.dtype)
        return NestedMap(features=features[:, :max_frames], paddings=paddings)

    def _RowLosses(
        self, theta: NestedMap, encoded: NestedMap, labels: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns CTC's loss over the paths that have only blanks in the initial frames.

        A transcript's last word gets a space too, so that each word is closed as it ends.
        """
        for space in self.speech.tokenizer.Encode(self.params.piece_separator):
            labels = tf.pad(labels, [[0, 0], [0, 1]])
            labels = tf.where(tf.sequence_mask(lengths, tf.shape(labels)[1]), labels, space)
            lengths += tf.sign(lengths)
        start = self.params.initial_frames
        initial = encoded.Transform(lambda x: x[:, :start])
        rest = encoded.Transform(lambda x: x[:, start:])
        logits, _ = self.decoder.Logits(theta.decoder, initial)
        blanks = tf.nn.log_softmax(logits)[:, :, -1]
        losses, tokens = super()._RowLosses(theta, rest, labels, lengths)
        return losses - tf.reduce_sum(blanks, 1), tokens

    def Probabilities(
        self, theta: NestedMap, samples: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Scores whole recordings as a stream would.

        Returns:
            CTC's probabilities, `[batch, outputs, ids]`, and each recording's number of outputs.
        """
        with compilation.Portable(True):  # Use a stream's Fourier transform, and its rounding.
            encoded = self._Encode(theta, samples, lengths)
        logits, outputs = self.decoder.Logits(theta.decoder, encoded)
        return tf.nn.softmax(logits), outputs

    def Transcribe(self, theta: NestedMap, samples: tf.Tensor, lengths: tf.Tensor) -> NestedMap:
        """Transcribes whole recordings as a stream would.

        Returns:
            Each recording's `text`, the `log_probs` of its likeliest path, and `truncated`, which
            is always False. Each is `[batch]`.
        """
        probs, outputs = self.Probabilities(theta, samples, lengths)

        def Text(row: tf.Tensor) -> tf.Tensor:
            texts, _ = self._search.Step(
                probs[row, : outputs[row]], True, self._search.zero_state()
            )
            return tf.strings.strip(tf.strings.reduce_join(texts))

        is_real = tf.sequence_mask(outputs, tf.shape(probs)[1])
        return NestedMap(
            text=tf.map_fn(Text, tf.range(tf.size(lengths)), fn_output_signature=tf.string),
            log_probs=tf.reduce_sum(tf.where(is_real, tf.math.log(tf.reduce_max(probs, 2)), 0), 1),
            truncated=tf.zeros_like(lengths, tf.bool),
        )

    # A recording in chunks.

    def OpenStream(self, sample_rate: int) -> SpeechStream:
        """Opens a stream for audio at this rate, in hertz. Any number may be open at once."""
        return SpeechStream(self.run_function, self._spec, sample_rate)

    @functools.cached_property
    def run_function(self) -> RunSubgraph:
        """A function that runs the serving function `step` on arrays. All streams share it."""
        step = self.ServingFunctions()["step"]
        traced = tf.function(step.Fetches, input_signature=[step.specs], autograph=False)
        return lambda _, /, **feeds: {key: x.numpy() for key, x in traced(feeds).items()}

    def Step(
        self, samples: tf.Tensor, sample_rate: tf.Tensor, is_last: tf.Tensor, state: tf.Tensor
    ) -> Tensors:
        """Transcribes the next chunk of a stream.

        Args:
            samples: The chunk, `[time]`, from -1 to 1. It may be empty.
            sample_rate: The rate of the samples in hertz, which must be the model's.
            is_last: Whether this chunk ends the recording.
            state: Zeros for the first chunk, and after that the previous call's `next_state`.

        Returns:
            The `texts` to append to the transcript, `probs` `[outputs, ids]`, and `next_state`.
        """
        theta, hop, overlap = self.theta, self._hop, self._overlap
        samples = self._CheckedSamples(samples, sample_rate)
        old = _Unpack(state, self._ZeroState())
        has_begun = old.has_begun | (tf.size(samples) > 0)
        first = tf.reduce_sum(samples[:1])  # It is 0 if the chunk is empty.
        samples = tf.concat([tf.where(old.has_begun, old.samples, first), samples], 0)
        silence = tf.fill([self._final_silence * tf.cast(is_last, tf.int32)], samples[-1])
        samples = tf.concat([samples, silence], 0)
        unread = samples[hop - old.num_unread :]  # It starts with the overlap.
        size = tf.size(unread) - overlap
        end = size - size % hop

        def Read(start: tf.Tensor, network: NestedMap, probs: tf.Tensor) -> tuple[Any, ...]:
            stop = tf.minimum(start + _MAX_FRAMES_AT_ONCE * hop, end)
            new_probs, network = self._StepNetwork(theta, unread[start : stop + overlap], network)
            return stop, network, tf.concat([probs, new_probs], 0)

        ids = self.params.decoder.vocab_size + 1
        _, network, probs = tf.while_loop(
            lambda start, *_: start < end,
            Read,
            (0, old.network, tf.zeros([0, ids])),
            (
                tf.TensorShape([]),
                old.network.Transform(lambda x: x.shape),
                tf.TensorShape([None, ids]),
            ),
        )
        texts, search = self._search.Step(probs, is_last, old.search)
        new = NestedMap(
            has_begun=has_begun,
            samples=samples[-(overlap + hop) :],
            num_unread=size % hop,
            network=network,
            search=search,
        )
        next_state = tf.reshape(_Pack(new), state.shape)
        return {"texts": texts, "probs": probs, "next_state": tf.where(is_last, 0.0, next_state)}

    def _StepNetwork(
        self, theta: NestedMap, samples: tf.Tensor, state: NestedMap
    ) -> tuple[tf.Tensor, NestedMap]:
        """Runs the network on `_overlap` samples followed by a whole number of hops.

        Returns:
            The probabilities, `[outputs, ids]`, and the network's next state.
        """
        x, powers = self._Features(theta, samples[None], state.powers)
        encoded, encoder_state = self.encoder.StreamStep(theta.encoder, x, state.encoder)
        logits, outputs = self.decoder.Logits(theta.decoder, encoded)
        probs = tf.nn.softmax(logits[0])[tf.shape(logits)[1] - outputs[0] :]  # Padding comes first.
        done = tf.shape(x)[1] - (self.encoder.stride - 1)
        powers = tf.reshape(powers[:, done : done + state.powers.shape[1]], state.powers.shape)
        return probs, NestedMap(powers=powers, encoder=encoder_state)

    def _ZeroState(self) -> NestedMap:
        """Returns a stream's first state, before `_Pack` flattens it.

        A state keeps the latest `samples`. The last `num_unread` of them do not yet fill a hop.
        """
        powers, encoder = self.gain_control.zero_state(1), self.encoder.zero_state(1)
        return NestedMap(
            has_begun=tf.constant(False),
            samples=tf.zeros([self._overlap + self._hop]),
            num_unread=tf.constant(0),
            network=NestedMap(powers=powers, encoder=encoder),
            search=self._search.zero_state(),
        )

    def _CheckedSamples(self, samples: tf.Tensor, sample_rate: tf.Tensor) -> tf.Tensor:
        """Returns `samples`, and fails at run time if their rate or range is wrong.

        ONNX has no assertions. So a fault gives a `tf.fill` the size -1. The resulting error quotes
        that op's name, which says what to change.
        """
        in_range = tf.cast(tf.abs(samples) <= audio.LOUDEST_FLOAT, tf.int32)
        faults = {
            f"resample_the_audio_to_{self._rate}_Hz": tf.not_equal(sample_rate, self._rate),
            "samples_must_be_numbers_from_minus_1_to_1": tf.reduce_sum(in_range) < tf.size(samples),
        }
        empty = [tf.fill([-tf.cast(x, tf.int32)], 0.0, name=cure) for cure, x in faults.items()]
        return tf.concat([samples, *empty], 0)

    @functools.cached_property
    def _spec(self) -> StreamSpec:
        size = sum(x.shape.num_elements() for x in self._ZeroState().Flatten())
        return StreamSpec(self._rate, self.params.lowest_rate, size)

    def ServingFunctions(self) -> dict[str, ServingFunction]:
        specs = {
            "samples": tf.TensorSpec([None]),
            "sample_rate": tf.TensorSpec([], tf.int32),
            "is_last": tf.TensorSpec([], tf.bool),
            "state": tf.TensorSpec([self._spec.state_size]),
        }

        def Example(size: int) -> dict[str, Any]:
            samples = handler.ExampleSamples(self._rate, size)["samples"].ravel()
            feeds = {"samples": samples, "sample_rate": self._rate, "is_last": size == 1}
            return feeds | {"state": np.zeros(self._spec.state_size, np.float32)}

        return {"step": ServingFunction(self.Step, specs, Example, portable=True)}

    def ServingMetadata(self) -> dict[str, Any]:
        about = {"look_ahead_ms": self.look_ahead_ms, "state_size": self._spec.state_size}
        return super().ServingMetadata() | about

    def CreatePredictHandler(self) -> PredictHandler:
        # Only among known words does a stream say how sure it is.
        return StreamHandler(self._spec, checks_speed=bool(self.params.known_words))


def _Pack(state: NestedMap) -> tf.Tensor:
    """Flattens a state into one vector of floats, which is all that a client has to keep."""
    return tf.concat([tf.reshape(tf.cast(x, tf.float32), [-1]) for x in state.Flatten()], 0)


def _Unpack(vector: tf.Tensor, like: NestedMap) -> NestedMap:
    """Undoes `_Pack`. The state `like` gives the structure, shapes and dtypes."""
    leaves = like.Flatten()
    parts = tf.split(vector, [x.shape.num_elements() for x in leaves])
    pairs = zip(parts, leaves, strict=True)
    return like.Pack([tf.cast(tf.reshape(part, x.shape), x.dtype) for part, x in pairs])
