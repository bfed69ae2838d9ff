"""Lists sentences with their translations, from parallel files or from tables."""

from __future__ import annotations

import collections
import html
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lingo.core import text_files
from lingo.core.data import unicode_text
from lingo.core.data.catalogue import Example, Listing, Origin
from lingo.core.data.catalogue.listing import SPLIT, GroupColumn
from lingo.core.data.readers import marks, table, text
from lingo.core.data.readers.columns import Locate, MissingColumnError
from lingo.core.data.readers.table import Column, Row
from lingo.errors import DataError

Pairs = Iterator[tuple[Origin, Example]]

LAYOUT = (
    "two files with one sentence a line, as train.src and train.tgt or train.en and train.de, or "
    "one table, as train.csv, with the columns source and target"
)
_SOURCE = Column("source", ("src",))
_TARGET = Column("target", ("tgt", "trg", "translation"))
_ENGLISH = ("en", "eng", "english")
_NOT_DATA = re.compile(
    r"(readme|_about|licen[cs]e|sha256sums|dataset.(infos?|metadata))\b.*"
    r"|.*\.(ids|md|py|scores)",
    re.IGNORECASE,
)
_SEGMENT = re.compile(r"<seg\b[^>]*>(.*)</seg>")
_MARKUP = re.compile(
    r"</?(\?xml|mteval|srcset|refset|tstset|doc|p|hl|h1|url|keywords|speaker|talkid|title"
    r"|description|reviewer|translator)\b.*>",
    re.IGNORECASE,
)
_FIRST_MARKUP = re.compile(r"<(\?xml|mteval|srcset|refset|tstset|doc|url)\b.*>", re.IGNORECASE)
_SCORE = r"-?\d+\.\d+"
_ADDRESS = r"https?://\S+"
# The rows of published tables without a header that hold more than a pair, and their columns.
_PUBLISHED_ROWS = {
    r"\d+\.\d+\t[^\t]+\t[^\t]+": ["score", "source", "target"],  # WikiMatrix and CCMatrix.
    r"\d+\t[^\t]+\t\d+\t[^\t]+": ["id", "source", "second id", "target"],  # Tatoeba.
    rf"\S+\t{_SCORE}\t[^\t]+\t[^\t]+": ["site", "score", "source", "target"],  # JParaCrawl.
    rf"\S+\t\S+\t{_SCORE}\t[^\t]+\t[^\t]+": ["site", "second site", "score", "source", "target"],
    rf"({_ADDRESS}\t){{2}}[^\t]+\t.+": ["page", "second page", "source", "target"],  # ParaCrawl.
    # The Tatoeba Challenge, whose rows start with codes such as `eng` and `cmn_Hans`.
    r"([a-z]{3}(_\w+)?\t){2}[^\t]*[^\w\t][^\t]*\t[^\t]+": [
        "language",
        "second language",
        "source",
        "target",
    ],
}


def List(listing: Listing) -> Pairs:
    """The pairs of every set."""

    def MayBeData(path: Path) -> bool:
        name = text_files.PlainName(path.name)
        if _NOT_DATA.fullmatch(name) or listing.IsPassedOver(path):
            return False
        if not (table.IsTable(path) or listing.HoldsText(path)):
            return False
        # IWSLT's held-out sets are XML. So are OPUS's alignments, which hold no sentences.
        p, is_xml = listing.params, name.lower().endswith(".xml")
        return not is_xml or (p.strip_markup and _HasSegments(path, p.encoding))

    by_split = collections.defaultdict(list)
    for origin, path in listing.Files(MayBeData):
        by_split[origin.split].append(path)
    direction = None
    for split, files in sorted(by_split.items(), reverse=True):  # Training sets the direction.
        if marks.AreShards(files) and all(_MayBeTable(listing, path) for path in files):
            for path in files:
                yield from _FromTable(listing, path, split)
        elif not listing.location.is_dir():
            raise DataError(f"{files[0]} is no table. For parallel files, give their folder.")
        else:
            sides = _Sides(listing, files)
            direction = direction or _Direction(listing, sides)
            for source, target in _Partners(listing, sides, direction):
                yield from FromParallelFiles(listing, source, target, split)


def FromParallelFiles(listing: Listing, source_file: Path, target_file: Path, split: str) -> Pairs:
    """Line n of one file is the translation of line n of the other, whatever is blank."""
    files, origin = (source_file, target_file), Origin(split, f"{source_file} and {target_file}")
    p = listing.params
    strips = "strip_markup" in p and p.strip_markup
    sides = (Sentences(path, p.encoding, strip_markup=strips) for path in files)
    counts, ends, num_pairs, first_gap = [0, 0], [0, 0], 0, ""
    for number, pair in enumerate(itertools.zip_longest(*sides), 1):
        for side in (0, 1):
            if pair[side]:
                counts[side], ends[side] = counts[side] + 1, number
        if all(pair):
            num_pairs += 1
            where = f"{source_file}, line {number} and {target_file}, line {number}"
            yield origin, _Pair(listing, *pair)._replace(where=where)
        elif any(pair) and not first_gap:
            first_gap = f"{source_file if pair[0] else target_file}, line {number} has no partner"
    if not all(counts):
        raise DataError(f"{files[counts.index(0)]} is empty. Give it one sentence a line.")
    if first_gap and counts[0] == counts[1]:
        raise DataError(
            f"{first_gap}: the other file is blank there. Either line n of one file goes with line "
            "n of the other, and sentences are missing, or the blank lines are stray. Remove those "
            "that are stray from their file, and those that stand for a sentence from both."
        )
    if ends[0] != ends[1]:
        raise DataError(
            f"{source_file} has {counts[0]:,} lines of text, but {target_file} has {counts[1]:,}, "
            f"and {first_gap}. Line n of one file must be the translation of line n of the other."
        )
    if first_gap:
        num_unpaired = sum(counts) - 2 * num_pairs
        listing.notes.append(f"Left out {num_unpaired:,} pair(s) with a blank side: {first_gap}.")


def _Pair(listing: Listing, source: str, target: str) -> Example:
    if listing.params.normalize_text:
        source, target = unicode_text.Normalize(source), unicode_text.Normalize(target)
    return Example(text=source, label=target)


def _HasSegments(path: Path, encoding: str | None) -> bool:
    try:
        start = next(text_files.Pieces(path, encoding), "")
    except text_files.EncodingError:
        return False
    return "<mteval" in start


def StartsMarkup(first_line: str) -> bool:
    """Whether a file that starts so has WMT's or IWSLT's tags."""
    return bool(_FIRST_MARKUP.fullmatch(first_line.strip()))


def Sentences(path: Path, encoding: str | None, *, strip_markup: bool) -> Iterator[str]:
    """Yields a file's lines. In WMT's or IWSLT's markup, a line of tags alone becomes blank."""
    has_markup = False
    for number, line in enumerate(text.ReadLines(path, encoding=encoding)):
        sentence = line.strip()
        if number == 0 and strip_markup:
            has_markup = StartsMarkup(sentence)
        if has_markup and (segment := _SEGMENT.fullmatch(sentence)):
            yield html.unescape(segment[1]).strip()
        else:
            yield "" if has_markup and _MARKUP.fullmatch(sentence) else sentence


def _Sides(listing: Listing, files: list[Path]) -> dict[Path, str]:
    """Returns each file's side, such as `en` or `src`, from the words of its path.

    The side is the last word that names no set and is no number, once any ending that all the files
    share is dropped.
    """
    names = []
    for path in files:
        name = text_files.PlainName(listing.Name(path)).casefold().removesuffix(".txt")
        words = re.split(r"[/._ ]" if "." in name else r"[/_ -]", name)
        names.append([x for x in words if not marks.InName(x) and not x.isdigit()] or [""])
    while len(names) > 1 and all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
        names = [name[:-1] for name in names]
    return {path: name[-1] for path, name in zip(files, names, strict=True)}


def _Direction(listing: Listing, sides: dict[Path, str]) -> tuple[str, str]:
    """Returns the source's side and the target's, such as `("en", "de")`."""
    p, files, names = listing.params, list(sides), sorted(set(sides.values()))
    source = (p.source_name or "").casefold() or _FirstPresent(
        names, _SOURCE.name, *_SOURCE.synonyms
    )
    target = (p.target_name or "").casefold() or _FirstPresent(
        names, _TARGET.name, *_TARGET.synonyms
    )
    if (
        not source
        and not target
        and len(names) == 2
        and (source := _FirstPresent(names, *_ENGLISH))
    ):
        _NoteEnglishSource(listing, source)
    others = [name for name in names if name not in (source, target)]
    if source and not target and len(others) == 1:
        target = others[0]
    if target and not source and len(others) == 1:
        source = others[0]
    if source and target and source != target:
        return source, target
    if len(files) == 1:
        raise DataError(f"{files[0]} has no partner. Its folder must hold {LAYOUT}.")
    raise DataError(
        f"{files[0].parent} has {', '.join(path.name for path in files[:10])}, so it is not clear "
        "what to translate into what. Choose with --model_params_override="
        f'"input.source_name={names[0]};input.target_name={names[-1]}", or keep only one table or '
        "one pair of files for each set."
    )


def _FirstPresent(names: list[str], *wanted: str) -> str:
    """Returns the first of `wanted` that is in `names`, or ""."""
    return next((name for name in wanted if name in names), "")


def _Partners(
    listing: Listing, sides: dict[Path, str], direction: tuple[str, str]
) -> Iterator[tuple[Path, Path]]:
    """Each source file of a set with its target file. There are several if they are shards."""
    files = list(sides)
    sources, targets = ([path for path in files if sides[path] == side] for side in direction)
    others = [path for path in files if sides[path] not in direction]
    for side, side_files in zip(direction, (sources, targets), strict=True):
        marks.RefuseUnlessShards(
            [*side_files, *filter(table.IsTable, others)], f"the text for {side}"
        )
    numbers = [
        [re.findall(r"\d+", listing.Name(x)) for x in side_files]
        for side_files in (sources, targets)
    ]
    if not sources or len(sources) != len(targets) or (sources[1:] and numbers[0] != numbers[1]):
        raise DataError(
            f"{files[0].parent} has {', '.join(path.name for path in files[:10])}, but each file "
            f"for {direction[0]} needs one for {direction[1]}. Add what is missing."
        )
    if others:
        listing.notes.append(
            f"Passing over {len(others):,} file(s) of neither side, as {others[0]}."
        )
    return zip(sources, targets, strict=True)


def _MayBeTable(listing: Listing, path: Path) -> bool:
    holds_rows = table.HoldsRows(path, encoding=listing.params.encoding)
    return holds_rows or len(_FirstCells(listing, path)) > 1


def _FirstCells(listing: Listing, path: Path) -> list[str]:
    lines = map(str.strip, text.ReadLines(path, encoding=listing.params.encoding))
    return next(filter(None, lines), "").split("\t")


class Languages(NamedTuple):
    """The input's params of these names, by which `--mode=predict` finds the source."""

    source_name: str | None = None
    target_name: str | None = None
    group_columns: Sequence[str] = ()

    @property
    def is_into_english(self) -> bool:
        return (self.target_name or "").casefold() in _ENGLISH


def SourceColumn(path: Path, p: Languages, encoding: str | None) -> Column:
    """The column of a table whose cells `--mode=predict` translates."""
    if p.source_name:
        return Column(p.source_name, (_SOURCE.name, "text"), may_be_blank=True)
    if p.target_name:  # As in training, the other of two columns is the source.
        names = _TextColumns(path, p.group_columns, encoding)
        if len(names) == 2 and len(found := Column(p.target_name).Candidates(names)) == 1:
            return Column(names[1 - found[0]], may_be_blank=True)
    english = () if p.is_into_english else _ENGLISH
    return Column(_SOURCE.name, (*_SOURCE.synonyms, "text", *english), may_be_blank=True)


def _TextColumns(path: Path, group_columns: Sequence[str], encoding: str | None) -> list[str]:
    """The names of a table's languages, or else of its columns that may hold sentences."""
    ignored = [SPLIT, Column("id", ("index", "idx")), *map(GroupColumn, group_columns)]
    names = table.ColumnNames(path, encoding=encoding)
    names = [x for x in names if x and not any(column.Candidates([x]) for column in ignored)]
    return table.Languages(path, encoding=encoding) or names


def _Columns(listing: Listing, path: Path) -> tuple[Column, Column]:
    """Returns the source's and the target's column. In a table of two, one implies the other."""
    p = listing.params
    source = Column(p.source_name) if p.source_name else _SOURCE
    target = Column(p.target_name) if p.target_name else _TARGET
    if (p.source_name and p.target_name) or table.HasColumns(
        path, [source, target], encoding=p.encoding
    ):
        return source, target
    names = _TextColumns(path, p.group_columns, p.encoding)
    chosen = p.source_name or p.target_name
    given = Column(chosen) if chosen else Column(_ENGLISH[0], _ENGLISH[1:])
    if len(names) != 2 or len(found := given.Candidates(names)) != 1:
        return source, target
    first, other = Column(names[found[0]]), Column(names[1 - found[0]])
    if not chosen:
        _NoteEnglishSource(listing, first.name)
    return (other, first) if p.target_name else (first, other)


def _NoteEnglishSource(listing: Listing, name: str) -> None:
    note = f"Translating from English. For the other way, set input.target_name={name}."
    if note not in listing.notes:
        listing.notes.append(note)


def _FromTable(listing: Listing, path: Path, split: str) -> Pairs:
    """Yields the pairs of a table. Rows with a blank side are left out, with a note."""
    encoding = listing.params.encoding
    source, target = _Columns(listing, path)
    is_empty, faults = True, listing.problems.count
    num_unpaired, first_gap = 0, ""
    headerless = _RowsWithoutHeader if (source, target) == (_SOURCE, _TARGET) else None
    try:
        for origin, row in listing.RowsOf(path, split, [source, target], headerless):
            if not (row.cells[source.name] and row.cells[target.name]):  # It has no header.
                num_unpaired, first_gap = num_unpaired + 1, first_gap or row.where
                continue
            is_empty = False
            if listing.is_format_1:  # It did not read the column `split`.
                origin = origin._replace(split=split)
            yield origin, _Pair(listing, row.cells[source.name], row.cells[target.name])
        if is_empty and not table.HasColumns(path, [source, target], encoding=encoding):
            # JSON has no header, so each row was a fault. This names the cause once.
            Locate([source, target], table.ColumnNames(path, encoding=encoding), str(path))
    except MissingColumnError as error:
        cure = "Or choose two with input.source_name and input.target_name."
        raise DataError(f"{error} {cure}") from None
    if num_unpaired:
        listing.notes.append(
            f"Left out {num_unpaired:,} pair(s) with a blank side, as {first_gap}."
        )
    if is_empty and listing.problems.count == faults:
        raise DataError(f"{path} has a header but no rows. Give it one pair a row.")


def _IsPlainPair(cells: list[str], group_columns: list[str]) -> bool:
    """Whether a first line starts with two sentences, and is no header, id, set or group."""
    names_languages = any(cell.strip().casefold() in _ENGLISH for cell in cells[:2])
    if len(cells) == 2:
        return not names_languages
    names_a_set = any(marks.InName(cell) and cell.isalpha() for cell in cells)
    names_a_column = any(x.Candidates(cells) for x in (SPLIT, *map(GroupColumn, group_columns)))
    is_no_text = any(re.fullmatch(f"{_SCORE}|{_ADDRESS}", cell) for cell in cells[:2])
    starts_otherwise = is_no_text or cells[0].isdigit()
    return not (names_languages or names_a_set or names_a_column or starts_otherwise)


def _RowsWithoutHeader(listing: Listing, path: Path) -> Iterator[Row] | None:
    """The rows of a TSV file that starts with a pair, as corpora are often published."""
    p = listing.params
    if ".tsv" not in path.name.lower() and table.HoldsRows(path, encoding=p.encoding):
        return None
    cells = _FirstCells(listing, path)
    if len(cells) < 2 or table.HasColumns(path, [_SOURCE, _TARGET], encoding=p.encoding):
        return None
    for pattern, names in _PUBLISHED_ROWS.items():
        if not listing.is_format_1 and re.fullmatch(pattern, "\t".join(cells)):
            return table.ReadHeaderless(path, names, listing.problems, encoding=p.encoding)
    if not listing.is_format_1 and not _IsPlainPair(cells, p.group_columns):
        return None
    listing.notes.append(
        f"{path} has no columns named source and target, so its first two are taken for those, "
        f"and its first line for a pair: {cells[0][:40]!r}, {cells[1][:40]!r}. If that is a "
        "header, set input.source_name and input.target_name to its names."
    )
    names = [_SOURCE.name, _TARGET.name]
    return table.ReadHeaderless(path, names, listing.problems, encoding=p.encoding)
