"""A high-pass filter against mains hum and rumble, in ops that every export can hold."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_BLOCK_SECONDS = 0.01
_REACH = 2  # In blocks, on each side. The filter then goes from stop to pass within about 80 Hz.


def HighPass(samples: tf.Tensor, lengths: tf.Tensor, rate: int, hertz: float) -> tf.Tensor:
    """Removes what lies below `hertz` from `[batch, time]` samples, without delaying the rest.

    What comes out beyond a row's length has no meaning.
    """
    step = round(rate * _BLOCK_SECONDS)
    batch, time = tf.unstack(tf.shape(samples))
    count = tf.maximum((time + step - 1) // step, 1)  # ONNX cannot reshape to a size of 0.
    extended = _Extended(samples, lengths, tf.range(-_REACH * step, (count + _REACH) * step))
    blocks = tf.reshape(extended, [batch, count + 2 * _REACH, step])
    windows = tf.concat([blocks[:, n : n + count] for n in range(2 * _REACH + 1)], 2)
    # One product filters all of a block, which is far faster than a convolution of one channel.
    weights = tf.constant(_Weights(step, hertz / rate), samples.dtype)
    filtered = tf.matmul(tf.reshape(windows, [-1, weights.shape[0]]), weights)
    return tf.reshape(filtered, [batch, count * step])[:, :time]


def _Weights(step: int, cutoff: float) -> np.ndarray:
    """The matrix that takes a window of blocks to its middle block, less its low frequencies."""
    reach = _REACH * step
    low_pass = np.sinc(2 * cutoff * np.arange(-reach, reach + 1)) * np.hamming(2 * reach + 1)
    taps = -low_pass / low_pass.sum()
    taps[reach] += 1
    return np.stack([np.pad(taps, (n, step - 1 - n)) for n in range(step)], axis=1)


def _Extended(samples: tf.Tensor, lengths: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    """Each row at these times. Beyond an end it goes on upside down, so that hum makes no click."""
    last = tf.maximum(lengths - 1, 0)[:, None]
    nearest = tf.minimum(tf.maximum(times, 0), last)
    mirrored = tf.minimum(tf.maximum(2 * nearest - times, 0), last)
    starts = tf.range(tf.size(lengths))[:, None] * tf.shape(samples)[1]
    flat = tf.pad(tf.reshape(samples, [-1]), [[0, 1]])  # A batch may have no samples.
    return 2 * tf.gather(flat, starts + nearest) - tf.gather(flat, starts + mirrored)
