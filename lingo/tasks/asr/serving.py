"""What a recogniser's serving functions need beside the network: feeds and WAV files."""

from __future__ import annotations

import io
import wave
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.tasks.asr import audio

SAMPLES = {"samples": tf.TensorSpec([None, None]), "lengths": tf.TensorSpec([None], tf.int32)}
"""The feeds of a batch of recordings."""


def DecodeWav(wav: tf.Tensor, rate: int) -> tf.Tensor:
    """The samples of a 16-bit WAV file at this rate, in one channel, as `audio.Read` gives them."""
    channels, its_rate = tf.audio.decode_wav(wav)
    message = f"This model takes audio at {rate} Hz. Resample it. Its rate is:"
    with tf.control_dependencies([tf.Assert(tf.equal(its_rate, rate), [message, its_rate])]):
        centred = channels - tf.reduce_mean(channels, 0)
    energies = tf.reduce_sum(tf.square(centred), 0)
    loudest = tf.argmax(energies)
    products = tf.reduce_sum(centred * centred[:, loudest, None], 0)
    is_inverted = products < audio.INVERTED_BELOW * tf.sqrt(energies * energies[loudest])
    return tf.reduce_mean(tf.where(is_inverted, -channels, channels), 1)


def ExampleSamples(rate: int, size: int) -> dict[str, Any]:
    """Feeds of `size` made-up recordings: short, vowel-like sounds of rising pitch, in noise."""
    random, rows = np.random.default_rng(size), []
    for row in range(size):
        time = np.arange(rate * (row % 4 + 4) // 32) / rate
        phase = 2 * np.pi * (120 + 60 * time) * time
        harmonics = sum(np.sin(n * phase) / n for n in range(1, 20))
        rows.append(0.2 * np.hanning(len(time)) * harmonics + random.normal(0, 0.002, len(time)))
    return dict(zip(SAMPLES, audio.Stack(rows), strict=True))


def ExampleWav(rate: int, size: int) -> dict[str, Any]:
    """The last of `ExampleSamples` as a file."""
    samples, lengths = ExampleSamples(rate, size).values()
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples[-1, : lengths[-1]] * audio.FULL_SCALE).astype("<i2").tobytes())
    return {"wav": np.array(file.getvalue(), object)}
