"""Lists utterances as each corpus lays them out. No recording is decoded."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from lingo.core.data.catalogue import Example, Listing, Origin
from lingo.core.data.catalogue.indexed_input import FileDigest
from lingo.core.data.readers import Column, ReadLines, Row, delimited
from lingo.errors import DataError
from lingo.tasks.asr import audio, segments, transcripts

Utterances = Iterator[tuple[Origin, Example]]

_PATH_NAMES = ("audio", "audio_path", "audio_file", "audio_filepath", "file", "filename")
_TEXT_NAMES = ("transcript", "transcription", "sentence")
_COLUMNS = (
    Column("path", (*_PATH_NAMES, "filepath", "wav", "wav_path", "wav_filename")),
    Column("text", _TEXT_NAMES, fallbacks=("normalized_text", "wrd"), may_be_blank=True),
    *segments.COLUMNS,
)
_AUDIO_FOLDERS = ("", "clips/", "wavs/")  # Common Voice and LJ Speech name their files bare.
_COMMON_VOICE_SETS = {"train.tsv": "train", "dev.tsv": "dev", "test.tsv": "test"}
_RECORDINGS_TO_HOLD_OUT_WHOLE = 10  # With fewer, one of them would be too large a dev set.
_FEW_BLANK = 5
_PLACEHOLDERS = {"TODO", "TBD", "N/A", "n/a", "#N/A", "NaN", "nan", "?", "??", "???"}
_MAX_TRANSCRIPTS = 3  # Of one whole recording, which several people may have written down.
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
    found: list[tuple[Origin, Example]] = []
    for origin, row in _Rows(listing):
        with listing.CollectingFaults():
            found.append((origin, _Utterance(listing, row)))
    if not found or listing.is_format_1:
        return iter(found)
    found = list(_WithChannels(found))
    _RefuseSegmentsWithoutTimes(listing, found)
    _RefuseSegmentsWithoutEnds(listing, found)
    splits = {origin.split for origin, _ in found}
    for path in filter(audio.IsAudio, listing.Unused()):
        if len(splits) > 1 or not listing.IsHeldOut(path):
            listing.problems.Add(f"{path}: it has no transcript. Give it a row, or move it away.")
    for split in sorted(splits):
        _RefuseUntranscribed(listing, [pair for pair in found if pair[0].split == split])
    return _WithRecordings(found, may_group=len(splits) == 1 and bool(listing.params.group_columns))


def _Rows(listing: Listing) -> Iterator[tuple[Origin, Row]]:
    """Yields the rows of the data's tables. Of Common Voice it reads only the sets' tables."""
    releases = sorted({path.parent for path in listing.files if _IsOfCommonVoice(listing, path)})
    if not releases or not listing.location.is_dir():
        yield from listing.Rows(_COLUMNS, lists=audio.IsAudio, headerless=_RowsOfCorpus)
        return
    for folder in releases:
        # Its other tables hold what is in no set, has not been checked, or was found wrong.
        sets = {name: x for name, x in _COMMON_VOICE_SETS.items() if (folder / name).is_file()}
        for name, split in (sets or {"validated.tsv": "train"}).items():
            yield from listing.RowsOf(folder / name, split, _COLUMNS, _RowsOfCorpus)
        listing.notes.append(f"Of {folder}, only {', '.join(sets) or name} is read.")
        clips = folder / "clips"
        listing.Use(path for path in listing.files if path.parent == clips)


def _Utterance(listing: Listing, row: Row) -> Example:
    file, words = _Recording(row), transcripts.Normalize(row.cells["text"])
    listing.Use([file])
    if len(words) > transcripts.MAX_CHARS:
        raise DataError(f"{row.where}: its text is over {transcripts.MAX_CHARS:,} characters.")
    if words in _PLACEHOLDERS and not listing.is_format_1:
        raise DataError(
            f"{row.where}: its text is {words}, which stands for a missing transcript. Transcribe "
            "it or remove the row."
            + (" If that word is spoken, write it in another case." if words.isalpha() else "")
        )
    name = transcripts.Normalize(row.cells["path"]).replace("\\", "/")
    if listing.is_format_1:
        return Example(name, (str(file),), label=words, facts={"as_in_format_1": True})
    facts = {"times": segments.TimesOf(row), "channel": row.cells.get("channel", "")}
    return Example(name, (str(file),), label=words, facts=facts)


def _WithChannels(found: list[tuple[Origin, Example]]) -> Utterances:
    """Replaces each row's cell `channel` with the channel's number, or None for all.

    A file's cells that name no channel are kept as `other_channels`, to check once it is opened.
    """
    channels = segments.Channels(example.facts["channel"] for _, example in found)
    others = collections.defaultdict(set)
    for _, example in found:
        if (cell := example.facts["channel"]) and cell not in channels:
            others[example.files].add(cell)
    for origin, example in found:
        cell = example.facts["channel"]
        name = f"{example.name}#{cell}" if cell in channels and len(channels) > 1 else example.name
        facts = example.facts | {"channel": channels.get(cell)}
        if example.files in others:
            facts["other_channels"] = sorted(others[example.files])
        yield origin, example._replace(name=name, facts=facts)


def _RefuseSegmentsWithoutTimes(listing: Listing, found: list[tuple[Origin, Example]]) -> None:
    """Reports a file with many transcripts but no times, whose columns may be misnamed."""
    transcripts_of: dict[tuple[str, int | None], dict[str, Origin]] = collections.defaultdict(dict)
    for origin, example in found:
        if not (times := example.facts["times"]) or times.start is None:
            transcripts_of[example.files[0], example.facts["channel"]][example.label] = origin
    for (file, _), origins in transcripts_of.items():
        if len(origins) > _MAX_TRANSCRIPTS:
            listing.problems.Add(
                f"{next(iter(origins.values())).where}: {file} has {len(origins):,} different "
                "transcripts, and no times. Give each its seconds in the columns start and end."
            )


def _RefuseSegmentsWithoutEnds(listing: Listing, found: list[tuple[Origin, Example]]) -> None:
    """Reports a file in which several segments would all run on to its end."""
    starts_of: dict[tuple[str, int | None], dict[float, Origin]] = collections.defaultdict(dict)
    for origin, example in found:
        if (times := example.facts["times"]) and times.end is None:
            starts_of[example.files[0], example.facts["channel"]][times.start] = origin
    for (file, _), origins in starts_of.items():
        if len(origins) > 1:
            listing.problems.Add(
                f"{origins[min(origins)].where}: {file} has {len(origins):,} segments with a start "
                "and no end. Give each its seconds in a column named end or duration."
            )


def _RefuseUntranscribed(listing: Listing, utterances: list[tuple[Origin, Example]]) -> None:
    """Reports a set with so many blank transcripts that they are likely to be unfinished."""
    blank = [origin for origin, example in utterances if not example.label]
    is_few = len(blank) <= min(_FEW_BLANK, len(utterances) / 2)
    if not is_few and len(blank) > listing.params.max_blank_share * len(utterances):
        listing.problems.Add(
            f"{blank[0].where}: it has no transcript, like {len(blank):,} of the set's "
            f"{len(utterances):,} rows. A blank one means that nothing is said, so remove the rows "
            "that are not transcribed yet. If none of them has speech, set input.max_blank_share=1."
        )


def _WithRecordings(found: list[tuple[Origin, Example]], may_group: bool) -> Utterances:
    """Names the rows that share a file as its segments, and groups them if `may_group`.

    They are grouped only if there are enough such files to hold some out whole.
    """
    counts = collections.Counter(example.files[0] for _, example in found)
    with_starts = {x.files[0] for _, x in found if x.facts["times"] and x.facts["times"].start}
    shared = [file for file in with_starts if counts[file] > 1]
    is_grouped = may_group and len(shared) >= _RECORDINGS_TO_HOLD_OUT_WHOLE
    groups = {file: ("recording", FileDigest(file).hex()) for file in shared if is_grouped}
    for origin, example in found:
        file, times = example.files[0], example.facts["times"]
        if file in with_starts and times:
            times = times._replace(start=times.start or 0.0)  # The first may leave it out.
            name = f"{example.name}@{round(times.start, 3)}"
            example = example._replace(name=name, facts=example.facts | {"times": times})
        extra_groups = (groups[file],) if file in groups else ()
        yield origin._replace(groups=origin.groups + extra_groups), example


def _RowsOfCorpus(listing: Listing, path: Path) -> Iterator[Row] | None:
    """The rows of a table that is not CSV with a header, or None for one that is."""
    encoding = listing.params.encoding
    if _IsOfCommonVoice(listing, path):
        return _CommonVoiceRows(listing, path)
    with contextlib.suppress(DataError):  # Reading it as a table says what is wrong.
        lines = ReadLines(path, encoding=encoding) if path.is_file() else []
        for line in itertools.islice(lines, delimited.MAX_LINES_ABOVE_HEADER):
            tabbed, barred = line.split("\t"), line.split("|")
            if _COLUMNS[0].Candidates(tabbed[:100] + barred[:100]):
                return None
            if len(tabbed) == 2 and _NamesRecording(path, tabbed[0]):
                rows = transcripts.Read(path, listing.problems, encoding=encoding)
                return (Row(path, n, {"path": key, "text": words}) for n, key, words in rows)
            if len(barred) in (2, 3) and _NamesRecording(path, f"wavs/{barred[0]}"):
                return _LjSpeechRows(listing, path)
    return None


def _IsOfCommonVoice(listing: Listing, path: Path) -> bool:
    """Whether a file is one of the tables of a release that list sound recordings."""
    is_named_so = path.name in (*_COMMON_VOICE_SETS, "validated.tsv")
    if listing.is_format_1 or not is_named_so or not (path.parent / "clips").is_dir():
        return False
    top = itertools.islice(ReadLines(path, encoding=listing.params.encoding), 2)
    header, *rows = [line.split("\t") for line in top] or [[]]
    is_bare = not any("/" in dict(zip(header, x, strict=False)).get("path", "") for x in rows)
    return {"path", "sentence"} <= set(header) and is_bare


def _CommonVoiceRows(listing: Listing, path: Path) -> Iterator[Row]:
    """Yields a Common Voice table's rows. Quotes are part of a sentence unless doubled."""
    lines = enumerate(ReadLines(path, encoding=listing.params.encoding), 1)
    header = next(lines)[1].split("\t")
    for number, line in lines:
        cells = dict(zip(header, line.split("\t"), strict=False))
        if {"path", "sentence"} <= cells.keys() and line.rstrip().count("\t") < len(header):
            said = cells["sentence"]
            text = transcripts.Unquote(said) if '""' in said else said
            yield Row(path, number, cells | {"text": text})
        elif line.strip():
            listing.problems.Add(f"{path}, line {number}: its tabs do not match the header's.")


def _LjSpeechRows(listing: Listing, path: Path) -> Iterator[Row]:
    """Yields the rows of `ID|TEXT|SPOKEN`, preferring SPOKEN, which spells out numbers."""
    written, spoken = set(), set()
    for number, line in enumerate(ReadLines(path, encoding=listing.params.encoding), 1):
        key, *texts = line.strip().removesuffix("|").split("|")
        if len(texts) in (1, 2):
            written.add(transcripts.WithoutCaseOrPunctuation(texts[0]))
            spoken.add(texts[-1])
            yield Row(path, number, {"path": key, "text": texts[-1]})
        elif line.strip():
            listing.problems.Add(f"{path}, line {number}: it must be an id, a bar and the text.")
    if 2 * len(spoken) < len(written) and not listing.is_format_1:
        listing.problems.Add(
            f"{path}: its third column, with values such as {min(spoken)!r}, does not spell out "
            "its second, as LJ Speech's does. Name the columns in a first line, such as "
            "path|text|speaker."
        )


def _NamesRecording(table: Path, cell: str) -> bool:
    with contextlib.suppress(DataError):
        return bool(_Recording(Row(table, 0, {"path": cell.strip()})))
    return False


def _Recording(row: Row) -> Path:
    """The file that a row names, with or without its suffix and its usual folder."""
    try:
        return row.File("path")
    except DataError:
        suffixes = ("", *audio.SUFFIXES, *map(str.upper, audio.SUFFIXES))
        for suffix, folder in itertools.product(suffixes, _AUDIO_FOLDERS):
            with contextlib.suppress(DataError):
                cells = {"path": folder + row.cells["path"] + suffix}
                return Row(row.table, row.line, cells).File("path")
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
