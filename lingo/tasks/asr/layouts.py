"""Lists utterances as each corpus lays them out. No recording is opened."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from lingo.core.data.catalogue import Example, Listing, Origin
from lingo.core.data.readers import Column, ReadLines, Row, delimited
from lingo.errors import DataError
from lingo.tasks.asr import audio, transcripts

Utterances = Iterator[tuple[Origin, Example]]

_PATH_NAMES = ("audio", "audio_path", "audio_file", "audio_filepath", "file", "filename")
_COLUMNS = (
    Column("path", (*_PATH_NAMES, "filepath", "wav", "wav_path", "wav_filename")),
    Column("text", ("transcript", "transcription", "sentence"), may_be_blank=True),
)
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_TEST_TAKES = 5
_LIBRISPEECH_SETS = {
    "train-": "train",
    "dev-clean": "dev",
    "dev-other": "devother",
    "test-clean": "test",
    "test-other": "testother",
}


def ListTables(listing: Listing) -> Utterances:
    """The utterances in a user's tables of recordings and transcripts."""
    splits = set()
    for origin, row in listing.Rows(_COLUMNS, lists=audio.IsAudio, headerless=_RowsWithoutHeader):
        splits.add(origin.split)
        with listing.CollectingFaults():
            file, words = _Recording(row), transcripts.Normalize(row.cells["text"])
            listing.Use([file])
            if not words:
                raise DataError(f"{row.where}: {row.cells['path']} has no transcript.")
            if len(words) > transcripts.MAX_CHARS:
                limit = f"{transcripts.MAX_CHARS:,}"
                raise DataError(f"{row.where}: its text is over {limit} characters.")
            name = transcripts.Normalize(row.cells["path"]).replace("\\", "/")
            yield origin, Example(name, (str(file),), label=words)
    if splits and not listing.is_format_1:
        for path in filter(audio.IsAudio, listing.Unused()):
            if len(splits) > 1 or not listing.IsHeldOut(path):
                listing.problems.Add(
                    f"{path}: it has no transcript. Give it a row, or move it away."
                )


def _RowsWithoutHeader(listing: Listing, path: Path) -> Iterator[Row] | None:
    """The rows of a table in which a recording and a tab come before anything like a header."""
    encoding = listing.params.encoding
    with contextlib.suppress(DataError):  # Reading it as a table says what is wrong.
        lines = ReadLines(path, encoding=encoding) if path.is_file() else []
        for line in itertools.islice(lines, delimited.MAX_LINES_ABOVE_HEADER):
            cells = line.split("\t")
            if _COLUMNS[0].Candidates(cells[:100]):
                return None
            with contextlib.suppress(DataError):
                if len(cells) == 2 and _Recording(Row(path, 0, {"path": cells[0].strip()})):
                    rows = transcripts.Read(path, listing.problems, encoding=encoding)
                    return (Row(path, n, {"path": key, "text": words}) for n, key, words in rows)
    return None


def _Recording(row: Row) -> Path:
    """The file that a row names, with or without its suffix."""
    try:
        return row.File("path")
    except DataError:
        for suffix in (*audio.SUFFIXES, *map(str.upper, audio.SUFFIXES)):
            with contextlib.suppress(DataError):
                return Row(row.table, row.line, {"path": row.cells["path"] + suffix}).File("path")
        raise


def ListDigits(listing: Listing) -> Utterances:
    """The Free Spoken Digit Dataset: `recordings/DIGIT_SPEAKER_INDEX.wav`."""
    folder = _Within(listing.location, "recordings")
    for path in listing.files:
        if not audio.IsAudio(path) or not path.is_relative_to(folder):
            continue
        if match := re.fullmatch(r"([0-9])_.+_([0-9]{1,9})", path.stem):
            origin = Origin("test" if int(match[2]) < _DIGIT_TEST_TAKES else "train", str(folder))
            yield origin, Example(path.stem, (str(path),), label=_DIGITS[int(match[1])])
        else:
            listing.problems.Add(f"{path}: it has no transcript: name it DIGIT_SPEAKER_INDEX.wav.")


def ListLibriSpeech(listing: Listing) -> Utterances:
    """`SUBSET/SPEAKER/CHAPTER/`, with a `.trans.txt` file beside the recordings. In lower case."""
    root, origins = _Within(listing.location, "LibriSpeech"), {}
    for path in listing.files:
        subset = path.parts[len(root.parts)] if root in path.parent.parents else ""
        for start, split in _LIBRISPEECH_SETS.items():
            if subset.startswith(start):
                origins[path] = Origin(split, str(root / subset))
    unclaimed = {(path.parent, path.stem): path for path in origins if audio.IsAudio(path)}
    for path in (path for path in origins if path.name.lower().endswith(".trans.txt")):
        with listing.CollectingFaults():
            lines = transcripts.Read(path, listing.problems, " ", encoding=listing.params.encoding)
            for line, key, words in lines:
                where = f"{path}, line {line}"
                if not (recording := unclaimed.pop((path.parent, key), None)):
                    listing.problems.Add(f"{where}: there is no recording {key}.flac beside it.")
                elif not words:
                    listing.problems.Add(f"{where}: {recording.name} has no transcript.")
                else:
                    yield origins[path], Example(key, (str(recording),), label=words.lower())
    for path in unclaimed.values():
        listing.problems.Add(f"{path}: it has no transcript in a .trans.txt file beside it.")


def _Within(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_dir() else folder
