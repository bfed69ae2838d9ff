"""The log-mel spectrogram that Whisper was trained on."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from lingo.tasks.asr import frontend

RATE = 16000
"""The samples in a second."""
FRAME_SIZE, FRAME_STEP = 400, 160
POSITIONS_PER_SECOND = 50
"""The encoder has one position for every two frames."""

_RANGE = 8.0  # In powers of ten: all that is 80 dB below a window's peak counts as alike.


def LogMel(samples: tf.Tensor, num_bins: int, seconds: int) -> tf.Tensor:
    """`[batch, time]` samples from -1 to 1, to `[batch, 100 * seconds, num_bins]`.

    Each row is first padded with zeros, or cut, to a length of `seconds`.
    """
    size = seconds * RATE
    samples = tf.cast(samples, tf.float32)[:, :size]
    samples = tf.pad(samples, [[0, 0], [0, size - tf.shape(samples)[1]]])
    samples = tf.reshape(samples, [-1, size])
    # Frame n is centred on sample n * FRAME_STEP. It lies within three rows of one step each.
    around = [FRAME_SIZE // 2, 2 * FRAME_STEP - FRAME_SIZE // 2]
    steps = tf.pad(samples, [[0, 0], around], "REFLECT")
    steps = tf.reshape(steps, [-1, size // FRAME_STEP + 2, FRAME_STEP])
    rest = FRAME_SIZE - 2 * FRAME_STEP
    frames = tf.concat([steps[:, :-2], steps[:, 1:-1], steps[:, 2:, :rest]], 2)
    window = np.hanning(FRAME_SIZE + 1)[:-1].astype(np.float32)
    energies = frontend.Energies(frames * window, FRAME_SIZE)
    mels = frontend.Filter(energies, tf.constant(MelFilters(num_bins), tf.float32))
    logs = tf.math.log(tf.maximum(mels, 1e-10)) / np.log(10)
    logs = tf.maximum(logs, tf.reduce_max(logs, [1, 2], keepdims=True) - _RANGE)
    return (logs + 4) / 4


def MelFilters(num_bins: int) -> np.ndarray:
    """`[frequencies, num_bins]`: triangles of equal area on Slaney's mel scale.

    That scale has 15 even steps up to 1 kHz, and then 27 for each factor of 6.4.
    """
    highest = 15 + 27 * np.log(RATE / 2 / 1000) / np.log(6.4)
    mels = np.linspace(0, highest, num_bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(FRAME_SIZE, 1 / RATE)[:, None]
    triangles = np.minimum((hertz - left) / (centre - left), (right - hertz) / (right - centre))
    return np.asarray(np.maximum(triangles, 0) * 2 / (right - left))
