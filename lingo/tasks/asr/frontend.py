"""From samples to log-mel spectrograms, within the graph."""

from __future__ import annotations

from typing import Literal

import numpy as np
import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import compilation, shapes, tensors
from lingo.core.base.layer import BaseLayer
from lingo.core.params import Count, NonNegative, ParamsError, Positive, Size
from lingo.core.params.nested_map import NestedMap

__all__ = ["BaseAsrFrontend", "MelAsrFrontend"]
left_out.ExplainIn(__name__)

_SMALLEST_FFT = 512


def Energies(frames: tf.Tensor, size: int) -> tf.Tensor:
    """The squared magnitudes of a Fourier transform of `size` points, for each of the frames."""
    if compilation.IsPortable():  # ONNX has no complex numbers.
        turns = tf.range(frames.shape[2])[:, None] * tf.range(size // 2 + 1) % size
        angles = tf.cast(turns, frames.dtype) * (2 * np.pi / size)
        real, imaginary = Filter(frames, tf.cos(angles)), Filter(frames, tf.sin(angles))
    else:
        spectrum = tf.signal.rfft(frames, [size])
        real, imaginary = tf.math.real(spectrum), tf.math.imag(spectrum)
    return tf.square(real) + tf.square(imaginary)  # tf.abs would take longer than the transform.


def Filter(spectra: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
    """Multiplies `[batch, frames, bins]` by `[bins, filters]`.

    An int8 export would round the inputs of a `matmul` to 8 bits, and so erase the quiet bins.
    """
    return tf.einsum("btf,fg->btg", spectra, filters)


class BaseAsrFrontend(BaseLayer):
    """Makes features of audio. `FProp` takes and gives `src_inputs` and `paddings`."""


class MelAsrFrontend(BaseAsrFrontend):
    """Pre-emphasis, a window, the spectrum's magnitude, mel filters, a logarithm, normalisation.

    >>> frontend = MelAsrFrontend.Params().Instantiate()
    >>> second = NestedMap(src_inputs=tf.zeros([1, 16000]), paddings=tf.zeros([1, 16000]))
    >>> frontend.FPropDefaultTheta(second).src_inputs.shape.as_list()
    [1, 98, 80, 1]
    """

    class Params(BaseAsrFrontend.Params):
        name: str = "frontend"
        sample_rate: Positive = 16000.0
        """The audio's sample rate, in hertz."""
        frame_size_ms: Positive = 25.0
        """The length of a window."""
        frame_step_ms: Positive = 10.0
        """The step between windows."""
        pad_end: bool = False
        """Keeps the frames that run past the end, and fills them up with zeros."""
        preemph: float = 0.97
        """How much of each sample is taken from the next."""
        noise_scale: NonNegative = 8.0
        """The deviation of the dither that is added in training."""
        window_fn: Literal["HANNING"] | None = "HANNING"
        """The window's shape. None is a rectangle."""
        fft_overdrive: bool = True
        """Doubles the size of the Fourier transform."""
        compute_energy: bool = False
        """Filters the square of the magnitude."""
        num_bins: Size = 80
        """The number of mel filters."""
        lower_edge_hertz: NonNegative = 125.0
        """Where the lowest filter starts."""
        upper_edge_hertz: Positive = 7600.0
        """Where the highest ends."""
        output_floor: Positive = 1.0
        """The least that the logarithm is taken of, which keeps silence finite."""
        per_bin_mean: list[float] | None = None
        """Subtracted from each bin."""
        per_bin_stddev: list[Positive] | None = None
        """Divides each bin."""
        stack_left_context: Count = 0
        """How many earlier frames are joined to each."""
        stack_right_context: Count = 0
        """How many later ones."""
        frame_stride: Size = 1
        """Keeps every nth of the stacked frames."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if not p.lower_edge_hertz < p.upper_edge_hertz <= p.sample_rate / 2:
            raise ParamsError(
                f"upper_edge_hertz is {p.upper_edge_hertz:g}, but must be above lower_edge_hertz "
                f"({p.lower_edge_hertz:g}) and at most half of sample_rate ({p.sample_rate:g})."
            )
        if self.window_frame_size < 2 or not self.window_frame_step:
            raise ParamsError("frame_size_ms and frame_step_ms must each last at least a sample.")
        for name in ("per_bin_mean", "per_bin_stddev"):
            if (values := p.Get(name)) is not None and len(values) != p.num_bins:
                raise ParamsError(f"{name} has {len(values)} values, but num_bins is {p.num_bins}.")
        if p.frame_stride > 1 and self.output_dim == p.num_bins:
            raise ParamsError("frame_stride needs stack_left_context or stack_right_context.")

    @property
    def window_frame_size(self) -> int:
        """The samples in a frame, with the one more that any pre-emphasis uses up."""
        p = self.params
        return round(p.sample_rate * p.frame_size_ms / 1000) + bool(p.preemph)

    @property
    def window_frame_step(self) -> int:
        """The samples from one frame to the next."""
        return round(self.params.sample_rate * self.params.frame_step_ms / 1000)

    @property
    def output_dim(self) -> int:
        """The number of features in a stacked frame."""
        p = self.params
        return p.num_bins * (p.stack_left_context + 1 + p.stack_right_context)

    def CountFrames(self, samples: int) -> int:
        """Returns the fewest unpadded frames that this number of samples gives in any batch."""
        whole = (samples - self.window_frame_size) // self.window_frame_step + 1
        return -(-max(whole - self.params.stack_right_context, 0) // self.params.frame_stride)

    def FProp(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        """Computes the features, in float32 or wider whatever `fprop_dtype` is.

        Args:
            theta: Unused.
            input_batch: `src_inputs`, `[batch, samples]` on the scale of 16-bit integers and
                perhaps with a last axis of 1, and their `paddings`.

        Returns:
            `src_inputs`, `[batch, frames, output_dim, 1]`, and `paddings`, `[batch, frames]`. A
            frame is padding if any of its samples is.
        """
        p = self.params
        samples, paddings = self._Mono(input_batch.src_inputs), self._Mono(input_batch.paddings)
        size, step = self.window_frame_size, self.window_frame_step
        if p.pad_end:
            samples, paddings = (tf.pad(x, [[0, 0], [0, size - 1]]) for x in (samples, paddings))
        if p.preemph:  # Before framing, since frames of an odd size are gathered sample by sample.
            samples = samples[:, 1:] - p.preemph * samples[:, :-1]
            paddings = tf.maximum(paddings[:, 1:], paddings[:, :-1])
            size -= 1
        features = self._LogMel(tf.signal.frame(samples, size, step))
        paddings = tf.reduce_max(tf.signal.frame(paddings, size, step), axis=2)
        if self.output_dim > p.num_bins:
            features = self._Stack(features)
            paddings = tf.reduce_max(self._Stack(paddings[..., None]), axis=2)
        features, paddings = (tf.cast(x, self.fprop_dtype) for x in (features, paddings))
        return NestedMap(src_inputs=features[..., None], paddings=paddings)

    def _Mono(self, values: tf.Tensor) -> tf.Tensor:
        values = tensors.Widen(values)
        extra = [1] if values.shape.rank == 3 else []
        shapes.CheckShape(values, "src_inputs and paddings", ["batch", "samples", *extra])
        return values[..., 0] if extra else values

    def _LogMel(self, frames: tf.Tensor) -> tf.Tensor:
        """Turns `[batch, frames, samples]` into normalised `[batch, frames, num_bins]` log-mels."""
        p, dtype = self.params, frames.dtype
        if p.noise_scale and not self.do_eval:
            noise = tf.random.stateless_normal(tf.shape(frames), self.NextSeed(), dtype=dtype)
            frames += p.noise_scale * noise
        if p.window_fn:
            frames *= tf.signal.hann_window(self.window_frame_size - bool(p.preemph), dtype=dtype)
        size = max(_SMALLEST_FFT, 1 << (self.window_frame_size - 1).bit_length()) << p.fft_overdrive
        energy = Energies(frames, size)
        filters = tf.signal.linear_to_mel_weight_matrix(
            p.num_bins, size // 2 + 1, p.sample_rate, p.lower_edge_hertz, p.upper_edge_hertz, dtype
        )
        mel = Filter(energy if p.compute_energy else tf.sqrt(energy), filters)
        features = tf.math.log(tf.maximum(mel, p.output_floor))
        return (features - (p.per_bin_mean or 0.0)) / (p.per_bin_stddev or 1.0)

    def _Stack(self, x: tf.Tensor) -> tf.Tensor:
        """Joins neighbours in `[batch, frames, dim]`. The first and last frames repeat."""
        p = self.params
        batch, count, dim = shapes.GetShape(x)
        offsets = tf.range(-p.stack_left_context, p.stack_right_context + 1)
        centres = tf.range(0, count, p.frame_stride)
        joined = tf.gather(x, tf.clip_by_value(centres[:, None] + offsets, 0, count - 1), axis=1)
        return tf.reshape(joined, [batch, tf.size(centres), dim * (self.output_dim // p.num_bins)])
