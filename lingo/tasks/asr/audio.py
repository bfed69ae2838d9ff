"""Reads recordings, whatever their format, rate, width and channels. No TensorFlow.

libsndfile reads what it can, since it opens a file seven times as fast as FFmpeg and notices more
kinds of damage. FFmpeg, through PyAV, reads the rest.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lingo.core import extras
from lingo.errors import DataError

__all__ = ["Read"]

SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".mp4", ".webm"),
    *(".aif", ".aiff", ".caf", ".sph", ".au", ".wma", ".amr", ".3gp", ".m4b", ".mov", ".mkv"),
    *(".m4v", ".mka", ".weba", ".mp2", ".mpga", ".w64", ".aifc"),
)
FULL_SCALE = 32768.0
"""Takes samples between -1 and 1 to the scale that the front end expects."""
MAX_SECONDS = 3600
"""The most that is read at once."""
RATES = range(1000, 384_001)
INVERTED_BELOW = -0.3
"""A channel whose correlation with the loudest is below this would cancel a part of it."""

_BLOCK_FRAMES = 1 << 16
_INTEGER_SCALES = (2.0**15, 2.0**23, 2.0**31)  # Some programs write floats on one of these.
_LARGEST_SAMPLE = _INTEGER_SCALES[-1]
LOUDEST_FLOAT = 16.0  # A mix may overshoot 1, but not by this much.
_ZERO_CROSSINGS = 32
_KAISER_BETA = 8.6  # Leaves about -86 dB of what would alias.
# libsndfile reads a short WAV or Ogg file without complaint, and only notes this in its log.
_SHORT_CHUNK = re.compile(r"^ *(?:data|SSND|riff|Riff size) : (\d+) \(should be (\d+)\)", re.M)
_SHORT_OGG = re.compile(r"lacks an end-of-stream bit.*Junk after the last page", re.S)
_MORE_OGG = "Junk after the last page"  # It stops after the first of several streams.
_WAV_HEADER = re.compile(rb"RIFF(.{4})WAVE.*?data(.{4})", re.S)
_TAG = re.compile(rb"\0?(?:ID3|id3 |LIST|TAG|APETAGEX)")
_UNKNOWN_BYTES = 0x7FFF0000  # A program that writes to a pipe puts at least this for the size.
_UNKNOWN_FRAMES = 2**62
# FFmpeg's other formats include playlists, which would make it open other files and hosts.
_FFMPEG_FORMATS = "aac,amr,asf,caf,flac,matroska,mov,mp3,ogg,wav"
_LEAD_IN_SECONDS = 0.5  # A decoder that starts within a file needs some time to settle.
_GAP_SECONDS = 0.2  # A video's sound that is less late than this is only stamped inexactly.
_NOT_AUDIO = (
    "it is not WAV, FLAC, MP3, Ogg, Opus, M4A, AAC or WebM audio, or its header is damaged or cut "
    "short"
)
_DAMAGED = "it is damaged or truncated"


class Segment(NamedTuple):
    """A part of a recording, in seconds from its start."""

    start: float = 0.0
    end: float | None = None
    """None is the recording's end."""
    channel: int | None = None
    """Counted from 0. None is all of them."""
    as_in_format_1: bool = False
    """Reads as such a run did: it believes an MP3's estimated length, and turns no channel."""


WHOLE = Segment()


class Facts(NamedTuple):
    """What the check of a file finds."""

    frames: int
    rate: int
    digest: bytes
    """A digest of the samples that were read."""

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def SamplesAt(self, rate: int) -> int:
        """How many samples `Read` gives."""
        return -(-self.frames * rate // self.rate)


def IsAudio(path: Path) -> bool:
    """Whether a file's name is that of a recording."""
    return path.name.lower().endswith(SUFFIXES)


def Read(path: Path, rate: int) -> np.ndarray:
    """A recording as float32 `[samples]` at `rate`, with its channels mixed into one.

    Full scale is -1 to 1, even if the file holds floats on the scale of integers.

    Raises:
        DataError: Names the file, if it is empty, cut short or not audio.
    """
    return Resample(*Decode(Path(path)), rate)


def Decode(path: Path, segment: Segment = WHOLE) -> tuple[np.ndarray, int]:
    """The samples of a recording or of a part of it, in one channel, and their own rate.

    A channel that is wired the wrong way round is turned back, so that it adds to the others.
    """
    means = []
    totals, products = np.zeros(1), np.zeros([1, 1])
    for block, rate in _Blocks(path, segment):  # noqa: B007  The last rate is returned.
        means.append(block.mean(axis=1) if block.shape[1] > 1 else block[:, 0])
        if block.shape[1] > 1:
            wide = block.astype(np.float64)
            totals, products = totals + wide.sum(axis=0), products + wide.T @ wide
    samples = np.concatenate(means)
    covariances = products - np.outer(totals, totals) / len(samples)
    energies = np.maximum(np.diag(covariances), 0)
    loudest = energies.argmax()
    is_inverted = covariances[loudest] < INVERTED_BELOW * np.sqrt(energies * energies[loudest])
    if (is_inverted & (energies > 0)).any() and not segment.as_in_format_1:
        # Reading twice takes less memory than keeping all the channels.
        turned = (np.where(is_inverted, -block, block) for block, _ in _Blocks(path, segment))
        samples = np.concatenate([block.mean(axis=1) for block in turned])
    return samples if segment.as_in_format_1 else AtFullScale(samples), rate


def AtFullScale(samples: np.ndarray) -> np.ndarray:
    """Floats on the scale of integers are brought to -1 to 1. Others stay as they are."""
    peak = np.abs(samples).max()
    if peak <= LOUDEST_FLOAT:
        return samples
    scale: float = next((scale for scale in _INTEGER_SCALES if peak <= scale), peak)
    return np.asarray(samples / scale)


def Inspect(path: Path, segment: Segment = WHOLE, *, digested: int = 0) -> Facts:
    """Checks a recording by reading it. A positive `digested` hashes only its last samples."""
    samples, rate = Decode(path, segment)
    digest = hashlib.blake2b(samples[-digested:].tobytes(), digest_size=8)
    return Facts(len(samples), rate, digest.digest())


def CountChannels(path: Path) -> int:
    """The number of channels in a recording that is not empty."""
    with contextlib.closing(_Blocks(path, WHOLE)) as blocks:
        block, _ = next(blocks)
    return int(block.shape[1])


def Seconds(path: Path) -> float:
    """How long a recording is, however long that may be."""
    with _Open(path) as sound:
        return sound.CountFrames() / sound.rate


def Resample(
    samples: np.ndarray, rate: int, new_rate: int, as_in_format_1: bool = False
) -> np.ndarray:
    """`[samples]` at another rate, through a low-pass filter that stops aliasing.

    Beyond the recording, the filter sees its first and last samples. Runs of format 1 had zeros
    there, which make a click beside a constant offset.
    """
    if rate == new_rate:
        return samples
    up, down = (n // math.gcd(rate, new_rate) for n in (new_rate, rate))
    window, padtype = _LowPass(max(up, down)), "constant" if as_in_format_1 else "edge"
    resampled = _Signal().resample_poly(samples, up, down, window=window, padtype=padtype)
    return np.asarray(resampled, np.float32)


class Resampler:
    """`Resample` for a recording that comes in chunks. It holds back what its filter needs."""

    def __init__(self, rate: int, new_rate: int) -> None:
        self._rates = rate, new_rate
        self._period = rate // math.gcd(rate, new_rate)  # The two grids meet this often.
        self._reach = (
            0 if rate == new_rate else math.ceil(_ZERO_CROSSINGS * max(rate / new_rate, 1))
        )
        self._context = math.ceil(self._reach / self._period) * self._period
        self._held, self._has_begun = np.zeros(self._context, np.float32), False

    def Feed(self, samples: np.ndarray) -> np.ndarray:
        """The samples at the new rate that no later ones can change."""
        if len(samples) and not self._has_begun:
            self._held[:], self._has_begun = samples[0], True
        self._held = np.concatenate([self._held, samples])
        ready = max(len(self._held) - self._context - self._reach, 0)
        ready -= ready % self._period
        resampled = self.Finish()[: self._Count(ready)] if ready else self._held[:0]
        self._held = self._held[ready:]
        return resampled

    def Finish(self) -> np.ndarray:
        """The rest, if no more are to come."""
        return Resample(self._held, *self._rates)[self._Count(self._context) :]

    def _Count(self, samples: int) -> int:
        return samples * self._rates[1] // self._rates[0]


def Stack(rows: Sequence[np.ndarray], multiple: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """`[batch, time]`, filled up with zeros to a multiple of `multiple`, and the lengths."""
    lengths = np.array([len(x) for x in rows], np.int32)
    batch = np.zeros([len(rows), -(-lengths.max() // multiple) * multiple], rows[0].dtype)
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return batch, lengths


@functools.lru_cache(maxsize=4)
def _LowPass(factor: int) -> Any:
    taps = 2 * _ZERO_CROSSINGS * factor + 1
    return _Signal().firwin(taps, 1 / factor, window=("kaiser", _KAISER_BETA)).astype(np.float32)


def _Signal() -> Any:
    return extras.Import("scipy.signal", "Resampling audio")


def _Blocks(path: Path, segment: Segment) -> Generator[tuple[np.ndarray, int]]:
    """Yields blocks of `[frames, channels]` with their rate, checking each as it is read."""
    with _Open(path, trusts_estimates=segment.as_in_format_1) as sound:
        first, count = round(segment.start * sound.rate), 0
        wanted = math.inf if segment.end is None else round(segment.end * sound.rate) - first
        for block in sound.Blocks(first):
            block = block[: min(len(block), wanted - count)]
            if segment.channel is not None and block.shape[1] > 1:  # One may be split off already.
                if segment.channel >= block.shape[1]:
                    raise _Fault(
                        f"it has only {block.shape[1]} channels, but its row names another"
                    )
                block = block[:, [segment.channel]]
            if not np.abs(block).max(initial=0) <= _LARGEST_SAMPLE:  # NaN fails too.
                raise DataError(f"{path}: it has samples that are not numbers, or far too large.")
            count += len(block)
            if count > MAX_SECONDS * sound.rate:
                raise DataError(f"{path}: it lasts over {MAX_SECONDS // 60} minutes. Cut it up.")
            yield block, sound.rate
            if count == wanted:
                break
    if not count:
        raise DataError(f"{path}: it is empty: it has no samples.")


@contextlib.contextmanager
def _Open(path: Path, trusts_estimates: bool = False) -> Iterator[_LibsndfileSound | _FfmpegSound]:
    """Opens a sound with libsndfile, or failing that with FFmpeg. A fault becomes a DataError."""
    try:
        if path.exists() and not path.is_file():  # Opening a named pipe would wait for ever.
            raise _Fault("it is not a regular file")
        if not path.stat().st_size:
            raise _Fault("it is empty")
        # By a file object, since neither library can encode every name that a disk can hold.
        with path.open("rb") as file, contextlib.ExitStack() as stack:
            if not trusts_estimates:
                _CheckWavLength(file)
                file.seek(0)
            sound = _OpenWithLibsndfile(file, stack, trusts_estimates) or _FfmpegSound(file, stack)
            if sound.rate not in RATES:
                limits = f"{RATES[0]:,} to {RATES[-1]:,}"
                raise _Fault(f"its rate, {sound.rate:,} Hz, is not from {limits}")
            yield sound
    except _Fault as fault:
        raise DataError(f"{path}: {fault}.") from None
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from None


class _Fault(Exception):
    """What is wrong with a file, without its name."""


def _OpenWithLibsndfile(
    file: BinaryIO, stack: contextlib.ExitStack, trusts_estimates: bool
) -> _LibsndfileSound | None:
    """Opens a file, or returns None if libsndfile cannot, or would only guess its length."""
    soundfile = extras.Import("soundfile", "Reading audio")
    try:
        sound = stack.enter_context(soundfile.SoundFile(file))
    except (soundfile.SoundFileError, TypeError):  # The latter is for a name that ends in .raw.
        return None
    for stated, found in (map(int, pair) for pair in _SHORT_CHUNK.findall(sound.extra_info)):
        if found < stated < _UNKNOWN_BYTES:
            raise _Fault(f"it is truncated: it has {found:,} of {stated:,} bytes")
    if _SHORT_OGG.search(sound.extra_info):
        raise _Fault(_DAMAGED)
    is_estimated = sound.format == "MP3" and not _StatesItsLength(file)
    may_be_longer = is_estimated or _MORE_OGG in sound.extra_info
    if sound.frames >= _UNKNOWN_FRAMES or (may_be_longer and not trusts_estimates):
        return None
    return _LibsndfileSound(sound, soundfile.SoundFileError)


def _CheckWavLength(file: BinaryIO) -> None:
    """Refuses a WAV file with more than padding or a tag after the end that its header states."""
    if not (header := _WAV_HEADER.match(file.read(1 << 14))):
        return
    riff_bytes, data_bytes = (int.from_bytes(x, "little") for x in header.groups())
    end, size = max(8 + riff_bytes, header.end() + data_bytes), file.seek(0, os.SEEK_END)
    file.seek(end)
    rest = file.read(1 << 20)
    if len(rest.strip(b"\0")) > 1024 and not _TAG.match(rest):
        raise _Fault(
            f"its header covers only {end:,} of its {size:,} bytes, as when a recorder is cut off "
            "or files are joined. Mend it with `ffmpeg -ignore_length 1 -i OLD.wav NEW.wav`"
        )


def _StatesItsLength(mp3: BinaryIO) -> bool:
    """Whether an MP3's first frame gives its true length. In joined files, it does not."""
    position, size = mp3.tell(), mp3.seek(0, os.SEEK_END)
    mp3.seek(0)
    tag = mp3.read(10)
    tag_size = functools.reduce(lambda total, byte: total << 7 | byte, tag[6:], 0)
    size -= mp3.seek(len(tag) + tag_size if tag.startswith(b"ID3") else 0)
    found = re.search(rb"(?:Xing|Info)\0\0\0(.).{4}(.{4})", mp3.read(64), re.S)
    mp3.seek(position)
    if not found or found[1][0] & 3 != 3:  # These flags announce the frames and the bytes.
        return False
    return size <= int.from_bytes(found[2]) + 1024  # A tag may follow them.


class _LibsndfileSound:
    def __init__(self, sound: Any, errors: type[Exception]) -> None:
        self._sound, self._errors = sound, errors
        self.rate: int = sound.samplerate

    def CountFrames(self) -> int:
        return int(self._sound.frames)

    def Blocks(self, first: int) -> Iterator[np.ndarray]:
        """The samples from frame `first` on, as `[frames, channels]`."""
        left = self._sound.frames - first
        try:
            if first and left > 0:
                self._sound.seek(first)
            while left > 0:
                block = self._sound.read(min(left, _BLOCK_FRAMES), dtype="float32", always_2d=True)
                if not len(block):
                    raise _Fault(_DAMAGED)
                left -= len(block)
                yield block
        except self._errors:
            raise _Fault(_DAMAGED) from None


class _FfmpegSound:
    def __init__(self, file: BinaryIO, stack: contextlib.ExitStack) -> None:
        self._av = av = extras.Import("av", "Reading audio")
        file.seek(0)
        try:
            options = {"format_whitelist": _FFMPEG_FORMATS}
            self._file = stack.enter_context(
                av.open(file, container_options=options, metadata_errors="ignore")
            )
        except av.FFmpegError:
            raise _Fault(_NOT_AUDIO) from None
        if not self._file.streams.audio:
            raise _Fault("it has no sound track")
        self._stream = self._file.streams.audio[0]
        if not self._stream.codec_context or not self._stream.rate:
            raise _Fault(_NOT_AUDIO)
        self.rate: int = self._stream.rate
        self._format: str = self._file.format.name

    def CountFrames(self) -> int:
        return sum(map(len, self.Blocks(0)))

    def Blocks(self, first: int) -> Iterator[np.ndarray]:
        """The samples from frame `first` on, as `[frames, channels]`.

        Where a video's sound starts late or drops out, there is silence, so that times are the
        video's.
        """
        stream, has_times = self._stream, "mov" in self._format or "matroska" in self._format
        is_video = has_times and len(self._file.streams) > 1
        converter = self._av.AudioResampler("fltp", stream.layout, self.rate)
        try:
            frames, position, origin = self._Start(first) if has_times else (self._Frames(), 0, 0.0)
            yield from self._Silence(position - first)
            for frame in itertools.chain(frames, [None]):
                if is_video and frame and frame.time is not None:
                    due = round((frame.time - origin) * self.rate)
                    if due - position > _GAP_SECONDS * self.rate:
                        yield from self._Silence(due - max(position, first))
                        position = due
                for converted in converter.resample(frame):
                    if position + converted.samples > first:
                        yield converted.to_ndarray().T[max(first - position, 0) :]
                    position += converted.samples
        except (self._av.FFmpegError, ValueError, StopIteration):
            raise _Fault(_DAMAGED) from None
        # The other formats state no length, and a video's may be that of its pictures.
        if has_times and not is_video:
            stated = (self._file.duration or 0) / self._av.time_base
            if position < (stated - _LEAD_IN_SECONDS) * self.rate:
                raise _Fault(_DAMAGED)

    def _Frames(self) -> Iterator[Any]:
        yield from self._file.decode(self._stream)

    def _Start(self, first: int) -> tuple[Iterator[Any], int, float]:
        """Starts to decode shortly before sample `first`.

        Returns:
            The frames, how many samples precede them, and the time that the file gives sample 0.
        """
        frames = self._Frames()
        head = next(frames)
        origin, file_start = head.time, (self._file.start_time or 0) / self._av.time_base
        if origin - file_start > _GAP_SECONDS:
            origin = file_start
        time = origin + first / self.rate - _LEAD_IN_SECONDS
        if time > head.time + _LEAD_IN_SECONDS:
            self._file.seek(int(time / self._stream.time_base), stream=self._stream)
            frames = self._Frames()
            head = next(frames)
        return itertools.chain([head], frames), round((head.time - origin) * self.rate), origin

    def _Silence(self, frames: int) -> Iterator[np.ndarray]:
        if frames > MAX_SECONDS * self.rate:
            raise _Fault(_DAMAGED)
        for done in range(0, frames, _BLOCK_FRAMES):
            yield np.zeros([min(frames - done, _BLOCK_FRAMES), self._stream.channels], np.float32)
