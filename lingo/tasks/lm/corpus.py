"""Lists running text and documents as passages, by which copies are found."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from lingo.core import text_files
from lingo.core.data import unicode_text
from lingo.core.data.catalogue import Example, HoldOut, Listing, Origin, splitting
from lingo.core.data.catalogue.examples import Key, Normalized
from lingo.core.data.readers import table, workbook
from lingo.core.data.readers.columns import Column
from lingo.core.params import ParamsError
from lingo.errors import DataError

HOLD_OUT = HoldOut(most=1 << 20, beside_test=True, from_end=True)
"""A million characters give a steady score. The rest of a large corpus is for training."""
MIN_CHARS = 10

_SHORTEST, _LONGEST = 64, 1000  # Shorter lines recur in any text, so they do not show a copy.
_LINE_OR_PART = re.compile(
    rf".{{0,{_LONGEST}}}+\n"  # A line.
    rf"|.{{{_SHORTEST},{_LONGEST}}}?[.!?。](?= )"  # Or else some sentences,
    rf"|.{{1,{_LONGEST}}}(?= )|.{{1,{_LONGEST}}}"  # some words, or some characters.
)
_END_OF_TEXT = "<|endoftext|>"
_TEXT_BEFORE_END = re.compile(rf"(?<=\S)[ \t]*{re.escape(_END_OF_TEXT)}")
_TEXT_AFTER_END = re.compile(rf"{re.escape(_END_OF_TEXT)}[ \t]*(?=\S)")
_BOILERPLATE_PLACES = 5  # A long line among this many different neighbours is part of a template.
_BLOCK_LINES = 50_000  # How far ahead such lines are looked for.
_ABOUT_NAME = re.compile(r"(readme|licen[cs]e|copying|(sha\d*|md5)sums)(\.\w+)?", re.IGNORECASE)
_METADATA_NAME = re.compile(r"dataset.(infos?|dict|metadata)\.json")  # Hugging Face's and Kaggle's.

_Document: TypeAlias = tuple[Origin, str]
_Line: TypeAlias = tuple[str, bool]
"""A line, and whether it is boilerplate."""


def List(listing: Listing) -> Iterator[tuple[Origin, Example]]:
    """The passages of every text file and document, each named for its file or row."""
    p = listing.params

    @functools.cache
    def IsText(path: Path) -> bool:
        is_table = bool(p.text_column) and table.IsTable(path)
        return not listing.IsPassedOver(path) and (is_table or listing.HoldsText(path))

    def IsCorpus(path: Path) -> bool:
        is_metadata = p.text_column and _METADATA_NAME.fullmatch(path.name)
        return not is_metadata and not _ABOUT_NAME.fullmatch(path.name) and IsText(path)

    files = listing.Files(IsCorpus if any(map(IsCorpus, listing.files)) else IsText, joined=True)
    full = [(origin, path) for origin, path in files if not _IsEmpty(listing, path)]
    filled = {origin.split for origin, _ in full}
    for origin, path in files:
        if origin.split not in filled:
            raise DataError(f"{path} is empty: it has no {origin.split} text. Add some.")
    cut = _CutInFormat1(listing, full) if listing.is_format_1 else -1
    lines = itertools.chain.from_iterable(_FromFile(listing, *file) for file in full)
    for (origin, name), document in itertools.groupby(_MarkBoilerplate(lines), lambda x: x[0]):
        for text, body in _Passages(line for _, line in document):
            parts = [(text, body)]
            if origin.split == "train":
                if 0 < cut < len(text):
                    parts = [(part, part) for part in (text[:cut], text[cut:])]
                cut -= len(text)
            for part, part_body in parts:
                yield (
                    origin,
                    Example(name, text=part, facts=None if part_body == part else part_body),
                )


def _IsEmpty(listing: Listing, path: Path) -> bool:
    return not workbook.IsWorkbook(path) and not any(map(str.strip, _Pieces(listing, path)))


def _FromFile(listing: Listing, origin: Origin, path: Path) -> Iterator[tuple[_Document, str]]:
    """Each line of a file, with its document."""
    if listing.params.text_column and table.HoldsRows(path, encoding=listing.params.encoding):
        return _FromTable(listing, path, origin.split)
    return (((origin, name), line) for name, line in _FromText(listing, path))


def _FromText(listing: Listing, path: Path) -> Iterator[tuple[str, str]]:
    """The lines of a text file, each with the name of its document."""
    name, pieces = listing.Name(path), _Pieces(listing, path)
    if not (pattern := listing.params.document_separator):
        yield from ((name, line) for line in _Lines(pieces))
        return
    try:
        separator = re.compile(pattern)
    except re.error as error:
        raise ParamsError(f"input.document_separator is no regular expression: {error}.") from None
    if separator.fullmatch(_END_OF_TEXT):
        pieces = _WithEndsOnOwnLines(pieces)
    runs = itertools.groupby(_Lines(pieces), lambda line: bool(separator.fullmatch(line.strip())))
    documents = (run for is_separator, run in runs if not is_separator)
    for number, document in enumerate(documents, 1):
        own_name = name if number == 1 else f"{name}, document {number}"
        for line in itertools.dropwhile(lambda line: line == "\n", document):
            yield own_name, line


def _WithEndsOnOwnLines(pieces: Iterable[str]) -> Iterator[str]:
    """Puts line breaks around each `<|endoftext|>` that stands within a line."""
    held = ""
    for piece in pieces:
        text = held + piece
        if _END_OF_TEXT in text:
            text = _TEXT_BEFORE_END.sub(f"\n{_END_OF_TEXT}", text)
            text = _TEXT_AFTER_END.sub(f"{_END_OF_TEXT}\n", text)
        held = text[-_SHORTEST:]  # A piece may end within the mark.
        yield text[:-_SHORTEST]
    yield held


def _FromTable(listing: Listing, path: Path, split: str) -> Iterator[tuple[_Document, str]]:
    """The lines of a table or of JSON, in which each row is a document."""
    p = listing.params
    column = Column(p.text_column, may_be_blank=True, keeps_spaces=True)
    first = table.ColumnNames(path, encoding=p.encoding)
    if not column.Candidates(first) and not table.HasColumns(path, [column], encoding=p.encoding):
        names = ", ".join(repr(name[:40]) for name in first[:12])
        raise DataError(
            f"{path} is a table or JSON, but has no column or field named {column.name}"
            f"{f', only {names}' if names else ''}. If one holds whole documents, name it with "
            f"input.text_column. Otherwise write each example out in one named {column.name}, as "
            "the model is to read it, or move the file away. lm.pretrained.Decoder learns "
            "conversations: a field messages, or two columns that input.prompt_column and "
            "input.completion_column name."
        )
    name = listing.Name(path)
    for number, (origin, row) in enumerate(listing.RowsOf(path, split, [column])):
        document = row.cells[column.name]
        document = unicode_text.Normalize(document) if p.normalize_text else document
        if document.strip():
            for line in _Lines([document.strip("\n") + "\n"]):
                yield (origin, f"{name}, document {number + 1}"), line


def Content(passage: Example) -> bytes:
    """Returns the text by which copies of a passage are found: its long line, or all of it.

    Boilerplate does not count. `List` leaves the text without it in `facts`.
    """
    text = passage.facts or passage.text
    last = text[text.rfind("\n", 0, -1) + 1 :]
    return Normalized(last if len(last) >= _SHORTEST else text).encode()


def _MarkBoilerplate(lines: Iterator[tuple[_Document, str]]) -> Iterator[tuple[_Document, _Line]]:
    """Marks the long lines that recur in different places, as a template's do."""
    boilerplate: set[str] = set()
    while block := list(itertools.islice(lines, _BLOCK_LINES)):
        texts = [line for _, line in block if line.strip()]
        places = set(zip(texts, texts[1:], texts[2:], strict=False))
        counts = collections.Counter(line for _, line, _ in places if len(line) >= _SHORTEST)
        boilerplate.update(line for line, n in counts.items() if n >= _BOILERPLATE_PLACES)
        yield from ((document, (line, line in boilerplate)) for document, line in block)


def _Passages(lines: Iterable[_Line]) -> Iterator[tuple[str, str]]:
    """Groups lines into passages, and yields each with and without its boilerplate.

    A passage is a long line with the few short ones before it, or a run of short lines. The text
    itself decides where a run ends, so a copy is cut alike wherever it starts. Boilerplate goes
    with the text before it.
    """
    text, body, has_ended = "", "", False
    for line, is_boilerplate in lines:
        is_long = len(line) >= _SHORTEST
        is_next = not is_boilerplate and (has_ended or (is_long and len(body) >= _SHORTEST))
        if is_next or len(text) >= _SHORTEST * _LONGEST:
            yield text, body
            text, body, has_ended = "", "", False
        text += line
        if not is_boilerplate:
            body += line
            may_end = len(body) >= _SHORTEST and Key(line) % 2 == 0
            has_ended = is_long or may_end or len(body) >= _LONGEST
    if text:
        yield text, body


def _Lines(pieces: Iterable[str]) -> Iterator[str]:
    """Each line with its end. A very long one comes in parts, cut after a sentence or a word."""
    held = ""
    for piece in pieces:
        lines, held = _LINE_OR_PART.findall(held + piece), ""
        while lines and not lines[-1].endswith("\n") and len(held) <= _LONGEST + 1:
            held = lines.pop() + held  # Where it ends may depend on what comes next.
        yield from lines
    yield from _LINE_OR_PART.findall(held)


def _Pieces(listing: Listing, path: Path) -> Iterator[str]:
    """A file's text, with no empty lines at either end and with one last line feed."""
    pending_newlines: int | None = None
    pieces = text_files.Pieces(path, listing.params.encoding)
    for piece in unicode_text.ComposePieces(pieces) if listing.params.normalize_text else pieces:
        if text := piece.rstrip("\n"):
            yield text.lstrip("\n") if pending_newlines is None else "\n" * pending_newlines + text
            pending_newlines = len(piece) - len(text)
        elif pending_newlines is not None:
            pending_newlines += len(piece)
    yield "\n"


def _CutInFormat1(listing: Listing, files: list[tuple[Origin, Path]]) -> int:
    """Returns the character of the training text from which a run of format 1 held out."""
    paths = [path for origin, path in files if origin.split == "train"]
    total = sum(len(piece) for path in paths for piece in _Pieces(listing, path))
    return splitting.HeldOutStart(total, listing.params.dev_share, HOLD_OUT)
