"""The one rule by which a user's files, tables and class folders fall into sets."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lingo.core import progress_bar, text_files
from lingo.core.data.catalogue import class_folders
from lingo.core.data.readers import marks, table, text
from lingo.core.data.readers.columns import Locate, MissingColumnError
from lingo.core.data.readers.marks import TRAIN
from lingo.core.data.readers.problems import Problems
from lingo.core.data.readers.table import Column, Row
from lingo.errors import DataError

FileTest = Callable[[Path], bool]
HeaderlessReader = Callable[["Listing", Path], Iterator[Row] | None]
"""Gives the rows of a table that has no header, or None for a table that has one."""


SPLIT = Column(
    "split", ("set", "subset", "partition", "data_split", "dataset_split"), optional=True
)
_UNREADABLE_TABLE = re.compile(r".*\.(parquet|arrow|feather|numbers)", re.IGNORECASE)
_DOCUMENT = re.compile(r".*\.(pdf|docx?|odt|rtf|epub|pages)", re.IGNORECASE)
_PLAIN_TEXT = re.compile(r".*\.(json|txt|xml)(\.gz)?", re.IGNORECASE)
_MIN_DOCUMENTS = 2


def GroupColumn(name: str) -> Column:
    """One of `input.group_columns`. Tables often call it `<name>_id`."""
    fallbacks = [f"{name}_id"]
    if name == "patient":  # A bare `subject` is more often a topic than a person.
        fallbacks += ["subject_id", "participant_id"]
    return Column(name, fallbacks=tuple(fallbacks), optional=True, may_be_blank=True)


class Origin(NamedTuple):
    """Where an example was found."""

    split: str
    """The set that it is marked for. What has no mark is `train`."""
    source: str
    """The table, file or folder, for the summary."""
    groups: tuple[tuple[str, str], ...] = ()
    """Pairs such as `("speaker", "anna")`. Examples that share one stay in the same set."""
    where: str = ""
    """The table and line that list it, for messages."""


class Listing:
    """Finds a user's files, tables and class folders, for a task's `List` to read.

    Attributes:
        location: The folder or file that `data_dir` names.
        params: Those of the input's params that the listing may depend on.
        problems: Takes the faults, which are reported together.
        notes: Sentences for the summary.
        is_format_1: Whether it is for a run that was begun in format 1.
    """

    is_format_1 = False

    def __init__(self, location: Path, params: Any, files: Sequence[str]) -> None:
        self.location, self.params = location, params
        self.problems = Problems()
        self.notes: list[str] = []
        self._files = files
        self._used: set[str] = set()
        self._has_layout = False  # A task that finds its own files passes over none of the rest.
        self._unreadable: dict[Path, DataError] = {}

    @functools.cached_property
    def files(self) -> list[Path]:
        """Every file at the location, at any depth, in order of name."""
        return list(map(Path, self._files))

    @contextlib.contextmanager
    def CollectingFaults(self) -> Iterator[None]:
        """Adds a DataError from within the block to the problems, so that listing goes on."""
        try:
            yield
        except DataError as error:
            self.problems.Add(error)

    def Use(self, paths: Iterable[str | Path]) -> None:
        """Records files as read. The layouts and the catalogue do so for those that they read."""
        self._used.update(map(str, paths))

    def Unused(self) -> list[Path]:
        """The files at the location that have not been read, under any spelling of their paths."""
        unused = [path for path in self._files if path not in self._used]
        real = set(map(os.path.realpath, self._used.difference(self._files))) if unused else set()
        return [Path(path) for path in unused if os.path.realpath(path) not in real]

    def Name(self, path: Path) -> str:
        """A file's path from the data's folder, which stays the same when that is moved."""
        if self.location.is_dir() and path.is_relative_to(self.location):
            return "/".join(self._Parts(path))
        root = self.location if self.location.is_dir() else self.location.parent
        return Path(os.path.relpath(path, root)).as_posix()

    # The three layouts.

    def Files(self, is_wanted: FileTest, *, joined: bool = False) -> list[tuple[Origin, Path]]:
        """The files of one kind that hold many examples each, such as text.

        Args:
            is_wanted: Whether a file is of that kind.
            joined: Files without a mark join those marked `train`, if no other set is marked.
        """
        wanted = self._Wanted(is_wanted) if self.location.is_dir() else self.files
        splits = self.Marks(wanted)
        if joined and set(splits.values()) <= {TRAIN, None}:
            splits = dict.fromkeys(splits)
        if joined and self.location.is_dir() and not self.is_format_1:
            self._RefuseTitlesAsMarks(splits)
        chosen = _WithUnmarked(splits)
        self.Use(chosen)
        unused = [x for x in self.Unused() if x in splits or IsDocument(x) or _IsTabular(x)]
        self._RefuseMostlyUnused(chosen, unused, _Size)
        return [(Origin(split, str(path)), path) for path, split in chosen.items()]

    def _RefuseTitlesAsMarks(self, splits: dict[Path, str | None]) -> None:
        """Refuses a file among other documents whose name may be a title, and not a set's."""
        folders = {path: self._Parts(path)[:-1] for path in splits}
        shared = marks.CountShared(list(folders.values()))
        in_marked_folders = {x for x in splits if any(map(marks.InName, folders[x][shared:]))}
        titles = {x for x in splits.keys() - in_marked_folders if marks.MayBeTitle(x.name)}
        if any(split == TRAIN and path not in titles for path, split in splits.items()):
            return
        if sum(split in (TRAIN, None) for split in splits.values()) < _MIN_DOCUMENTS:
            return
        # The sets of one corpus are named alike, as `my_short_stories_train` and its `_valid`.
        corpora = {marks.OtherWords(x.name) for x, split in splits.items() if split == TRAIN} - {()}
        for path, split in splits.items():
            is_of_corpus = marks.OtherWords(path.name) in corpora
            if split not in (TRAIN, None) and path in titles and not is_of_corpus:
                raise DataError(
                    f"{path} could be the {split} set, or a document with that word in its "
                    f"title. To hold it out, move it into a folder {split}/. To train on it, "
                    "rename it."
                )

    def Rows(
        self,
        columns: Sequence[Column],
        *,
        lists: FileTest | None = None,
        headerless: HeaderlessReader | None = None,
    ) -> Iterator[tuple[Origin, Row]]:
        """The rows of the tables that have these columns.

        Args:
            columns: The task's own. The columns `split` and `input.group_columns` are read too.
            lists: If the first column names a file, whether a file is of that kind.
            headerless: Reads the tables that have no header.
        """
        tables = self.Tables(columns, lists=lists, headerless=headerless)
        self.Use(tables)
        for path, mark in tables.items():
            for origin, row in self.RowsOf(path, mark or TRAIN, columns, headerless):
                if lists:
                    origin = self._WithSetOfFolder(origin, row, columns[0].name, mark)
                yield origin, row
        if lists and tables:
            self.RefuseUnlisted(lists, tables)
        elif not lists:
            self._RefuseMostlyUnused(tables, filter(_IsTabular, self.Unused()), _Size)

    def ClassFolders(self, is_wanted: FileTest) -> Iterator[tuple[Origin, Path, str]]:
        """The files of one kind, each with its class: the name of the folder that holds it."""
        self._has_layout = True
        wanted = self._Wanted(is_wanted)
        folders = {path: self._Parts(path)[:-1] for path in wanted}
        places = class_folders.Read(self.location, sorted(set(folders.values())))
        found = {path: places[folder] for path, folder in folders.items() if folder in places}
        unused = [path for path in wanted if path not in found and not self.IsHeldOut(path)]
        self._RefuseMostlyUnused(found, unused, lambda _: 1)
        for path, place in found.items():
            yield Origin(place.split or TRAIN, place.source), path, place.label

    # Helpers of the layouts, which a task may call too.

    def IsHeldOut(self, path: Path) -> bool:
        """Whether a file lies in a held-out set's folder. A contest gives those no labels."""
        return any(marks.InName(name) - {TRAIN} for name in self._Parts(path)[:-1])

    def IsPassedOver(self, path: Path) -> bool:
        """Whether a compressed file is not to be read, as when it lies beside its unpacked copy.

        It is for inputs with the param `reads_bzip2_and_xz`, and refuses text in Zstandard.
        """
        suffix = path.suffix.lower()
        if suffix not in (".gz", ".bz2", ".xz", ".zst"):
            return False
        if path.with_suffix("").is_file() or not (
            suffix == ".gz" or self.params.reads_bzip2_and_xz
        ):
            return True
        if suffix == ".zst":
            raise DataError(f"{path} is compressed with Zstandard. Unpack it with `zstd -d`.")
        return False

    def HoldsText(self, path: Path) -> bool:
        """Whether a file is text, in the data's encoding or another."""
        return text.HoldsText(path, self.params.encoding)

    def Marks(self, paths: Collection[Path]) -> dict[Path, str | None]:
        """Returns the set that each file's path names, or None.

        The folders that all the files share count only if no name below them marks a set.
        """
        self._has_layout = True
        if not self.location.is_dir():
            return dict.fromkeys(paths)
        names = {path: self._Parts(path) for path in paths}
        shared = marks.CountShared([parts[:-1] for parts in names.values()])
        found = {path: marks.Of(parts[shared:], path) for path, parts in names.items()}
        if any(found.values()):
            return found
        return {path: marks.Of(parts, path) for path, parts in names.items()}

    def Sets(self, paths: Collection[Path]) -> dict[Path, str]:
        """The set of each file, without the files that are passed over."""
        return _WithUnmarked(self.Marks(paths))

    def Tables(
        self,
        columns: Sequence[Column],
        *,
        lists: FileTest | None = None,
        headerless: HeaderlessReader | None = None,
    ) -> dict[Path, str | None]:
        """The tables that `Rows` reads, with the mark of each."""
        if not self.location.is_dir():
            return {self.location: None}
        usable = []
        tables = list(filter(table.IsTable, self.files)) or self._JsonTables(columns)
        if lists and any(map(lists, tables)):
            tables = self._WithoutListedFiles(tables, columns)
        for path, mark in self.Marks(tables).items():
            fault = self._FaultOfTable(path, columns, None if mark else lists, headerless)
            if not fault:
                usable.append(path)
            elif isinstance(fault, MissingColumnError) and _IsNamedForSet(path) and mark != TRAIN:
                raise DataError(f"{fault} If it has no labels, as in a contest, move it away.")
            elif _IsNamedForSet(path) or isinstance(fault, text_files.EncodingError):
                raise fault
            else:
                self._unreadable[path] = fault
        splits = self.Marks(usable)
        chosen = _WithUnmarked(splits)
        for split in set(chosen.values()):
            marks.RefuseUnlessShards(
                [path for path in chosen if chosen[path] == split], f"the {split} set"
            )
        for path, fault in self._unreadable.items():
            if any(x.parent == path.parent and marks.AreShards([x, path]) for x in chosen):
                raise fault  # It is a numbered part of a set, as `labels2.csv` is.
        return {path: splits[path] for path in chosen}

    def RowsOf(
        self,
        path: Path,
        split: str,
        columns: Sequence[Column],
        headerless: HeaderlessReader | None = None,
    ) -> Iterator[tuple[Origin, Row]]:
        """The rows of one table of a set. In a training table, the column `split` decides."""
        names, source = self.params.group_columns, str(path)
        wanted = [*columns, SPLIT, *map(GroupColumn, names)]
        rows = headerless(self, path) if headerless else None
        for row in rows or table.ReadTable(
            path, wanted, self.problems, encoding=self.params.encoding
        ):
            stated = row.cells.get(SPLIT.name, TRAIN) if split == TRAIN else split
            if len(named := marks.InName(stated)) != 1:
                self.problems.Add(f"{row.where}: the split {stated!r} is not train, dev or test.")
                continue
            groups = tuple((name, row.cells[name]) for name in names if row.cells.get(name))
            yield Origin(min(named), source, groups, row.where), row

    def RefuseUnlisted(self, is_wanted: FileTest, tables: Collection[Path] = ()) -> None:
        """Refuses data in which most files of the examples' kind are not in use, `tables` aside."""
        if not self.problems.count:
            used = [path for path in map(Path, sorted(self._used)) if path not in tables]
            unused = [
                path for path in self.Unused() if not self.IsHeldOut(path) and is_wanted(path)
            ]
            self._RefuseMostlyUnused(used, unused, lambda _: 1)

    def Finish(self, splits: Collection[str]) -> None:
        """Refuses a file named for a set that is not in `splits`, and notes the unused files."""
        others = self.Unused() if self._has_layout else []
        for path in others:
            error, named = self._unreadable.get(path), marks.InName(path.name)
            is_absent = bool(named) and named.isdisjoint(splits)
            if error and (is_absent or not splits):
                raise error
            is_text = IsDocument(path) or _PLAIN_TEXT.fullmatch(path.name)
            if is_absent and splits and (_IsTabular(path) or (is_text and _IsNamedForSet(path))):
                raise DataError(
                    f"{path} is named for the {min(named)} set, but this model cannot read it. "
                    "Save it in the form that the training data has, or move it away."
                )
        if others:
            self.notes.append(f"Passing over {len(others):,} other file(s), as {others[0]}.")

    def _Parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.location.parts) :]

    def _Wanted(self, is_wanted: FileTest) -> list[Path]:
        return list(
            filter(is_wanted, progress_bar.Track(self.files, "Sorting files", len(self.files)))
        )

    def _JsonTables(self, columns: Sequence[Column]) -> list[Path]:
        """The `.json` files that have these columns, as NeMo's manifests do. Most hold no rows."""
        found = []
        for path in self.files:
            with contextlib.suppress(DataError):
                is_json = path.name.lower().endswith((".json", ".json.gz"))
                if is_json and table.HasColumns(path, columns, encoding=self.params.encoding):
                    found.append(path)
        return found

    def _WithoutListedFiles(self, tables: list[Path], columns: Sequence[Column]) -> list[Path]:
        """Leaves out the tables that another one lists as examples, such as a sensor's readings."""
        listed = set()
        for path in sorted(tables, key=lambda path: len(path.parts)):  # A list is seldom deeper.
            if os.path.realpath(path) in listed:
                continue
            rows = table.ReadTable(path, columns, Problems(), encoding=self.params.encoding)
            with contextlib.suppress(DataError):  # `Tables` and `Rows` report these faults.
                for row in rows:
                    with contextlib.suppress(DataError):
                        listed.add(os.path.realpath(row.File(columns[0].name)))
        return [path for path in tables if os.path.realpath(path) not in listed]

    def _FaultOfTable(
        self,
        path: Path,
        columns: Sequence[Column],
        lists: FileTest | None = None,
        headerless: HeaderlessReader | None = None,
    ) -> DataError | None:
        """Returns why a table holds no examples, or None. With `lists`, a row must name a file."""
        if headerless and headerless(self, path):
            return None
        fault = DataError(f"{path} has a header but no rows.") if lists else None
        unfound = set()
        try:
            for row in table.ReadTable(path, columns, Problems(), encoding=self.params.encoding):
                try:
                    if lists:
                        row.File(columns[0].name)
                    return None
                except DataError as error:
                    fault = error
                    unfound.add(row.cells[columns[0].name])
            if lists and self._AreBareNames(unfound, lists):
                return None
            if not table.HasColumns(path, columns, encoding=self.params.encoding):
                # Only JSON gets here. This raises if its first object lacks a field.
                Locate(columns, table.ColumnNames(path, encoding=self.params.encoding), str(path))
                needed = " and ".join(x.name for x in columns if not x.optional)
                return DataError(f"{path} has no rows in which {needed} hold text.")
        except DataError as error:
            return error
        return fault

    def _AreBareNames(self, cells: set[str], is_wanted: FileTest) -> bool:
        """Whether the cells are, by and large, the training files without folder or suffix."""
        if self.is_format_1 or not cells:
            return False
        files = [path for path in self.files if not self.IsHeldOut(path) and is_wanted(path)]
        named = cells.intersection(name for path in files for name in (path.name, path.stem))
        return len(named) > 0.75 * max(len(cells), len(files))

    def _WithSetOfFolder(self, origin: Origin, row: Row, column: str, mark: str | None) -> Origin:
        """Holds out a row that has no `split`, if its file lies in a held-out set's folder."""
        if origin.split != TRAIN or SPLIT.name in row.cells:
            return origin
        file = Path(row.cells[column].replace("\\", "/"))
        if file.is_absolute():  # The folders that it shares with its table say nothing.
            shared = marks.CountShared([file.parent.resolve().parts, row.table.resolve().parts])
            file = Path(*file.parent.resolve().parts[shared:], file.name)
        folders = file.parent.parts
        labels = row.cells.values()  # A class may be called `test`.
        split = marks.Of([name for name in folders if name not in labels], row.where) or TRAIN
        if mark and split != TRAIN:
            raise DataError(
                f"{row.where} could belong to train (by its table's name) or {split} (by the "
                f"folder of {row.cells[column]}). Give the table a column split that says which."
            )
        return origin._replace(split=split)

    def _RefuseMostlyUnused(
        self, used: Collection[Path], unused: Iterable[Path], weigh: Callable[[Path], int]
    ) -> None:
        """Raises DataError if the unused files weigh more than the used ones."""
        largest = sorted(sorted(unused), key=weigh, reverse=True)
        if used and sum(map(weigh, largest)) > sum(map(weigh, used)):
            raise DataError(
                f"Most of the data in {self.location} would be passed over: {len(largest):,} "
                f"file(s), as {largest[0]}, against {len(used):,} in use, as {next(iter(used))}. "
                "Make them a part of a set, in the form that the others have, or move them away. "
                "To train on only what one table lists, give that table as --data_dir."
            )


def _WithUnmarked(splits: dict[Path, str | None]) -> dict[Path, str]:
    """Assigns unmarked files to `train`, or drops them if another file is marked `train`."""
    has_train = TRAIN in splits.values()
    return {path: split or TRAIN for path, split in splits.items() if split or not has_train}


def _IsNamedForSet(path: Path) -> bool:
    """Whether a file's name says nothing but a set, as `test.csv` and `val_list_2.txt` do."""
    stem = path.name.partition(".")[0]
    fillers = {"list", "ids", "files", "set", "split"}
    words = set(re.findall(r"[^\W\d_]+", stem.casefold())) - fillers
    return bool(marks.InName(stem)) and len(words) == 1


def IsDocument(path: Path) -> bool:
    """Whether a file is named as a PDF or a word processor's, which lingo does not read."""
    return bool(_DOCUMENT.fullmatch(path.name))


def _IsTabular(path: Path) -> bool:
    return table.IsTable(path) or bool(_UNREADABLE_TABLE.fullmatch(path.name))


def _Size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
