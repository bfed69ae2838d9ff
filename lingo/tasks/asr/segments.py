"""The times and the channel in a manifest, which make a row a segment of a longer recording."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lingo.core.data.readers import Column, Row
from lingo.errors import DataError
from lingo.tasks.asr import audio


def _Names(words: tuple[str, ...], units: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the spellings of a column of times, such as `start_s` and `start_time_s`."""
    return tuple(
        f"{word}{time}_{unit}" for word in words for time in ("", "_time") for unit in units
    )


_STARTS, _ENDS = ("start", "offset", "begin"), ("end", "stop")
_SECONDS, _MILLISECONDS = ("", "s", "sec", "secs", "seconds"), ("ms", "msec", "milliseconds")
COLUMNS = tuple(
    Column(name, synonyms, optional=True, may_be_blank=True)
    for name, synonyms in {
        "start": _Names(_STARTS, _SECONDS),
        "end": _Names(_ENDS, _SECONDS),
        "duration": _Names(("duration",), _SECONDS),
        "start_ms": _Names(_STARTS, _MILLISECONDS),
        "end_ms": _Names(_ENDS, _MILLISECONDS),
        "duration_ms": _Names(("duration",), _MILLISECONDS),
        "channel": (
            "channel_id",
            "channel_selector",
            "channel_no",
            "channel_number",
            "channel_index",
        ),
    }.items()
)

# How far stated times may be off, in seconds.
_ROUNDING = 0.011
_OVERRUN = 0.1  # Decoders differ by so much on where a compressed file ends.
_ROUGH_ROUNDING = 1.0
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}


class Times(NamedTuple):
    """What a row states, in seconds."""

    start: float | None
    """None if the row has only a duration, which may merely describe its whole file."""
    end: float | None


def TimesOf(row: Row) -> Times | None:
    """A row's times, if it has any. Raises DataError if they make no sense."""
    start, end, duration = (_Seconds(row, name) for name in ("start", "end", "duration"))
    if start is None and end is None:
        return Times(None, duration) if duration else None
    start = start or 0.0
    if end is None and duration is not None:
        end = start + duration
    if end is not None and end <= start:
        raise DataError(f"{row.where}: it ends at {end:g} s, and starts at {start:g} s.")
    return Times(start, end)


def Channels(cells: Iterable[str]) -> dict[str, int]:
    """The channel, from 0, for each cell of the column `channel`, if they tell channels apart.

    Such a column may also hold the number of channels, or where a recording is from.

    >>> Channels(["1", "2"]), Channels(["B"]), Channels(["2"]), Channels(["BBC"])
    ({'1': 0, '2': 1}, {'B': 1}, {}, {})
    """
    names = sorted(set(cells) - {""}, key=lambda name: (len(name), name))
    if all(name.casefold() in _SIDES for name in names):
        return {name: _SIDES[name.casefold()] for name in names}
    numbers = [name.removesuffix(".0") for name in names]  # As pandas writes whole numbers.
    counts = ([str(first + n) for n in range(len(names))] for first in (0, 1))
    are_indices = numbers in counts and numbers != ["1"]
    return {name: n for n, name in enumerate(names)} if are_indices else {}


def CheckMixable(path: Path, cells: Sequence[str]) -> None:
    """Refuses to mix a recording's channels if its rows seem to name some.

    `cells` are its distinct cells of the column `channel`, which `Channels` did not understand.
    One may be the number of its channels, or the name of a station.
    """
    count, number = audio.CountChannels(path), cells[0].removesuffix(".0")
    if count > 1 and (len(cells) > 1 or (number.isdigit() and number != str(count))):
        raise DataError(
            f"{path}: it has {count} channels, and it is not clear which is meant by "
            f"{' or '.join(map(repr, cells))} in the column channel. Write left or right there, "
            "or leave it blank to mix them."
        )


def _Seconds(row: Row, name: str) -> float | None:
    """Parses the time in the column `name`, or else `<name>_ms`. Returns None if both are blank."""
    column, unit = (name, 1.0) if row.cells.get(name) else (f"{name}_ms", 1000.0)
    if not (cell := row.cells.get(column)):
        return None
    try:
        if clock := _CLOCK.fullmatch(cell):
            hours, minutes, seconds = (float(x.replace(",", ".")) for x in clock.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
        if 0 <= (number := float(cell)) < math.inf:
            return number / unit
    except ValueError:
        pass
    raise DataError(f"{row.where}: its {column}, {cell[:40]!r}, is not a time like 75.2 or 1:15.2.")


def Locate(path: Path, times: Times) -> audio.Segment:
    """The part of a recording that these times mean. Raises DataError if it lies outside it."""
    status = path.stat()
    length = _Length(path, status.st_size, status.st_mtime_ns)
    start, end = times.start or 0.0, length if times.end is None else times.end
    if times.start is None:
        is_in_milliseconds = abs(end / 1000 - length) <= _OVERRUN < end / 1000
        if abs(end - length) < _ROUGH_ROUNDING or is_in_milliseconds:
            return audio.WHOLE
    # Some corpora publish the segment as a file, with its times in the recording that it is from.
    if abs(end - start - length) <= _ROUNDING and not _ROUNDING < start < length:
        return audio.WHOLE
    if start >= length or end > length + _OVERRUN:
        raise DataError(
            f"{path}: it lasts {length:.2f} s, so it has no segment from {start:g} to {end:g} s. "
            "Give times in seconds, or name their columns start_ms, end_ms or duration_ms."
        )
    return audio.Segment(start, end)


@functools.lru_cache(maxsize=1024)
def _Length(path: Path, *version: int) -> float:
    """Returns a recording's seconds. It is cached, since measuring may mean decoding it all."""
    return audio.Seconds(path)
