"""Examples: listed and checked once, kept in the cache, and read by index."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import os
import secrets
import sys
import sysconfig
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lingo.core import progress_bar
from lingo.core.data import tokenizers
from lingo.core.data.catalogue import cache
from lingo.core.data.catalogue.format_1 import Format1Listing
from lingo.core.data.catalogue.listing import Listing, Origin
from lingo.core.data.readers import folders, marks
from lingo.core.data.readers.problems import Problems
from lingo.core.params import assets
from lingo.errors import DataError, NamingFiles

_BLOCK = 4096  # How many examples are written or read at a time.
_LOADED_AT = time.time()
_INSTALLED = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[3]}{os.sep}",  # lingo itself.
)
_COLUMNS = {
    "records": np.uint8,  # Each example as JSON, and where each one ends.
    "ends": np.int64,
    "chars": np.int64,
    "marks": np.uint8,  # An index into the names of the sets.
    "identities": np.uint64,
    "contents": np.uint64,
    "labels": np.uint64,
    "group_keys": np.uint64,  # These two pair each group with each of its examples.
    "group_members": np.int64,
    "about": np.uint8,  # JSON, of the whole.
}


class Example(NamedTuple):
    """One example, as a task lists it. Its files are not opened until it is inspected or loaded."""

    name: str = ""
    """What results call it."""
    files: tuple[str, ...] = ()
    """The files that hold it."""
    text: str = ""
    """What the model is given, if that is text."""
    label: str = ""
    """What the model should answer: a class, a transcript or a translation."""
    where: str = ""
    """The table and line that list it. The catalogue fills this in."""
    facts: Any = None
    """What `Inspect` found. The catalogue fills this in."""

    @property
    def path(self) -> Path:
        return Path(self.files[0])

    def Fault(self, message: object) -> str:
        """Returns `message`, prefixed by the table and line that list the example, if any."""
        return f"{self.where}: {message}" if self.where else str(message)


class Inspection(NamedTuple):
    """What a task finds when it checks an example."""

    content: bytes
    """What the model is given, or a digest of it. Examples with the same content are copies."""
    facts: Any = None
    """Plain values, such as a size, that are kept as JSON."""
    identity: bytes = b""
    """With its text and label, identifies it in a run's stored sets. It defaults to `content`."""


def Key(*parts: str | bytes) -> int:
    """Returns a 64-bit hash. Among ten million examples, the odds of a clash are 1 in 400,000."""
    encoded = [x if isinstance(x, bytes) else x.encode("utf-8", "surrogatepass") for x in parts]
    return int.from_bytes(hashlib.blake2b(b"\xff".join(encoded), digest_size=8).digest())


def Normalized(text: str) -> str:
    """Text with composed accents and one space between words, so that its copies are equal."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def Draws(keys: np.ndarray, seed: int) -> np.ndarray:
    """Returns a number in [0, 1) for each key, fixed by the key and `seed` (SplitMix64)."""
    x = keys ^ np.uint64(Key(str(seed)))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((x >> np.uint64(11)) / 2**53)


class Inventory:
    """Every example at a location, in the order of the listing, before it is dealt into sets.

    Args:
        task: The subclass of `CatalogueInput` that lists and inspects them.
        params: Those of its params that the listing may depend on.
        is_format_1: Whether it is for a run that was begun in format 1.
    """

    def __init__(self, task: Any, params: Any, is_format_1: bool) -> None:
        self.location = location = Path(params.data_dir).expanduser()
        if not location.exists():
            raise DataError(
                f"{location} does not exist. --data_dir must hold {task.Layout(params)}."
            )
        walked = folders.Walk(location) if location.is_dir() else [str(location)]
        files = list(progress_bar.Track(walked, "Finding files"))
        listing = (Format1Listing if is_format_1 else Listing)(location, params, files)
        self.problems: Problems = listing.problems
        self.is_format_1 = is_format_1

        def IsValid(columns: cache.Arrays) -> bool:
            about = json.loads(columns["about"].tobytes())
            return not self.problems.count and cache.Stamp(about["outside"]) == about["stamp"]

        stamp = cache.Stamp(progress_bar.Track(files, "Looking for changes", len(files)))
        self.key = [
            _CodeFingerprint(task),
            params.ToText(),
            str(location.resolve()),
            stamp,
            is_format_1,
        ]
        self.columns = cache.Fetch(
            self.key, _COLUMNS, lambda: _ListAndInspect(task, listing, files), IsValid
        )
        about = json.loads(self.columns["about"].tobytes())
        self.sources: dict[str, str] = about["sources"]
        """The files of each set that the data marks, in the order of the column `marks`."""
        self.notes: list[str] = about["notes"]
        self.has_groups = bool(len(self.columns["group_keys"]))
        """Whether a table puts examples in groups."""
        if not (is_format_1 or self.problems.count):
            self._LinkCopies(task, [self.key, about["stamp"], "copies"])

    def _LinkCopies(self, task: Any, key: object) -> None:
        """Adds groups that keep each example in the same set as its altered copies.

        An example joins one group for each such copy, whose key is that copy's content key.
        """
        contents = self.columns["contents"]

        def Find() -> Iterator[dict[str, np.ndarray]]:
            _, firsts = np.unique(contents ^ self.columns["labels"], return_index=True)
            pairs = np.array(list(task.FindCopies(self.Read(firsts))), np.int64).reshape([-1, 2])
            yield {"pairs": contents[firsts[pairs]]}

        pairs = cache.Fetch(key, {"pairs": np.uint64}, Find)["pairs"].reshape([-1, 2])
        others = collections.defaultdict(list)
        for first, second in pairs.tolist():
            others[first].append(second)
            others[second].append(first)
        members = np.flatnonzero(np.isin(contents, pairs)).tolist()
        added: dict[str, list[int]] = {"group_keys": [], "group_members": []}
        for member in members:
            copies = others[int(contents[member])]
            added["group_keys"] += copies
            added["group_members"] += [member] * len(copies)
        if not members:
            return
        for name, values in added.items():
            new = np.array(values, _COLUMNS[name])
            self.columns[name] = np.concatenate([self.columns[name], new])

    def __len__(self) -> int:
        return len(self.columns["ends"])

    def Marked(self, split: str) -> np.ndarray:
        """The indices of the examples that the data marks for a set."""
        names = list(self.sources)
        code = names.index(split) if split in names else len(names)
        return np.flatnonzero(self.columns["marks"] == code)

    def Read(self, indices: np.ndarray) -> Iterator[Example]:
        records, ends = self.columns["records"].data, self.columns["ends"]
        for first in range(0, len(indices), _BLOCK):
            block = indices[first : first + _BLOCK]
            starts = np.where(block, ends[block - 1], 0)
            spans = zip(starts.tolist(), ends[block].tolist(), strict=True)
            text = b",".join([records[start:end] for start, end in spans])
            for name, files, *rest in json.loads(b"[%s]" % text):
                yield Example(name, tuple(files), *rest)


def KeyOfParams(params: Any) -> list[object]:
    """Returns a cache key for a layer such as a tokenizer: its params, its files and its code."""
    return [params.ToText(), assets.ReadPaths(params), _CodeFingerprint(params.cls)]


def _CodeFingerprint(task: type) -> str:
    """Returns a cache key for a class, which changes when it or a module beside it is edited.

    Where edits cannot be detected, the key is random, so that nothing is taken from the cache.
    """
    try:
        files = {inspect.getfile(cls) for cls in task.__mro__[:-1]}
    except (TypeError, OSError):  # It was typed into a notebook, so an edit leaves no trace.
        return secrets.token_hex()
    folders_of_user = tuple(f"{Path(x).parent}{os.sep}" for x in files if not _IsInstalled(x))
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    beside = {x for x in loaded if isinstance(x, str) and x.startswith(folders_of_user)}
    user_files = [Path(x) for x in files | beside if not _IsInstalled(x)]
    if not all(path.exists() and path.stat().st_mtime < _LOADED_AT for path in user_files):
        return secrets.token_hex()  # The code that runs may be older than its file.
    return f"{task.__qualname__} {cache.Stamp(sorted({*files, *map(str, user_files)}))}"


def _IsInstalled(file: str) -> bool:
    return file.startswith(_INSTALLED)


def _ListAndInspect(task: Any, listing: Listing, files: list[str]) -> Iterator[Mapping[str, Any]]:
    """Lists and inspects the examples, and yields their columns a block at a time."""
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    sources: dict[str, list[str]] = {}
    block, count, end = collections.defaultdict[str, list[Any]](list), 0, 0
    named: set[str] = set()

    def Listed() -> Iterator[tuple[Origin, Example]]:
        for origin, example in task.List(listing):
            listing.Use(example.files)
            named.update(example.files)
            yield origin, example

    # Examples that are files are few enough to count first. Lines of text may not be.
    listed = Listed()
    head = list(itertools.islice(listed, 1))
    if has_files := bool(head and head[0][1].files):
        head += progress_bar.Track(listed, f"Listing {task.NOUN}")
        if not listing.is_format_1:
            head = _WithSetsFromFileNames(head, task.HAS_CLASSES)
    outside = sorted(named.difference(files))
    stamp, total = cache.Stamp(outside), len(head) if has_files else None
    for origin, example in progress_bar.Track(
        itertools.chain(head, listed), f"Checking {task.NOUN}", total
    ):
        where = example.where or origin.where
        sources.setdefault(origin.split, [origin.source, origin.source])[1] = origin.source
        try:
            found = task.Inspect(example, listing.params)
        except DataError as error:
            message = NamingFiles(error, example.files)
            listing.problems.Add(example._replace(where=where).Fault(message))
            continue
        record = encode([*example[:4], where, found.facts]).encode("utf-8", "surrogatepass")
        end += len(record)
        block["records"].append(record)
        block["ends"].append(end)
        block["chars"].append(len(example.text) + len(example.label))
        block["marks"].append(list(sources).index(origin.split))
        block["identities"].append(
            Key(found.identity or found.content, example.text, example.label)
        )
        block["contents"].append(Key(found.content))
        block["labels"].append(Key(example.label) if task.HAS_CLASSES else 0)
        for column, value in origin.groups:
            block["group_keys"].append(Key(column, Normalized(value).casefold()))
            block["group_members"].append(count)
        count += 1
        if count % _BLOCK == 0:
            yield _Flush(block)
    yield _Flush(block)
    listing.Finish(sources)
    about = {
        "sources": {split: _CommonPath(*ends) for split, ends in sources.items()},
        "notes": listing.notes,
        "outside": outside,
        "stamp": stamp,
    }
    yield {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}


def _WithSetsFromFileNames(
    listed: list[tuple[Origin, Example]], has_classes: bool
) -> list[tuple[Origin, Example]]:
    """Assigns sets by the examples' file names, if nothing else marks a held-out set.

    A stray `test.png` is not enough: some name must say `train`, or the held-out names must occur
    in at least two classes.
    """
    if not all(origin.split == marks.TRAIN and x.files for origin, x in listed):
        return listed
    found = []
    for _, example in listed:
        name = os.path.basename(example.files[0])  # noqa: PTH119  A Path takes ten times as long.
        is_of_class = has_classes and marks.InName(name) == marks.InName(example.label)
        found.append(None if is_of_class or len(marks.InName(name)) > 1 else marks.Of([name], name))
    pairs = list(zip(listed, found, strict=True))
    held = {x.label for (_, x), split in pairs if split not in (None, marks.TRAIN)}
    if marks.TRAIN not in found and not (has_classes and len(held) > 1):
        return listed
    return [(origin._replace(split=split or marks.TRAIN), x) for (origin, x), split in pairs]


def _Flush(block: dict[str, list[Any]]) -> dict[str, Any]:
    """Empties `block`, and returns its columns in the form that the cache takes."""
    columns = block | {"records": np.frombuffer(b"".join(block["records"]), np.uint8)}
    block.clear()
    return columns


def _CommonPath(first: str, last: str) -> str:
    """Returns the common path of a set's first and last source."""
    if first == last:
        return first
    with contextlib.suppress(ValueError):  # They are on two drives.
        return os.path.commonpath([first, last]) or "."
    return first


class Examples:
    """The examples of one set, which are read from the cache as they are needed."""

    def __init__(self, inventory: Inventory, indices: np.ndarray) -> None:
        self._inventory, self._indices = inventory, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Example]:
        return self._inventory.Read(self._indices)

    def __getitem__(self, index: int) -> Example:
        return next(iter(self.Take([index])))

    def Take(self, indices: npt.ArrayLike) -> Examples:
        """Returns the examples at these indices of the set."""
        return Examples(self._inventory, self._indices[np.asarray(indices, np.int64)])

    def Sample(self, most: int) -> Examples:
        """Returns at most `most` examples, in order, chosen by their content. 0 gives all."""
        if not 0 < most < len(self):
            return self
        draws = Draws(self._inventory.columns["identities"][self._indices], seed=-1)
        return self.Take(np.sort(np.argsort(draws, kind="stable")[:most]))

    def Tracked(self, activity: str) -> Iterator[Example]:
        """Each example, with a progress bar if the loop over them takes long."""
        return progress_bar.Track(self, activity, len(self))

    @property
    def num_chars(self) -> int:
        """The length of all their texts and labels together."""
        return int(self._inventory.columns["chars"][self._indices].sum())

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the examples and their order, which does not depend on their location."""
        identities = self._inventory.columns["identities"][self._indices]
        return hashlib.sha256(identities.astype("<u8").tobytes()).hexdigest()

    def Prepared(
        self,
        key: object,
        dtypes: Mapping[str, npt.DTypeLike],
        produce: Callable[[], Iterable[Mapping[str, npt.ArrayLike]]],
    ) -> cache.Arrays:
        """Returns flat arrays derived from these examples, such as token ids, cached on disk.

        Args:
            key: Plain values that say what else the arrays depend on.
            dtypes: The dtype of each array, by name.
            produce: Yields values to append to the arrays, by name.
        """
        return cache.Fetch([self._inventory.key, self.digest, key], dtypes, produce)

    def ProposeVocabulary(
        self, key: str, params: Any, more: Sequence[str] = ()
    ) -> Iterator[tuple[str, str]]:
        """As `tokenizers.Propose`, from their texts and labels and `more`. The result is cached."""

        def Lines() -> Iterator[str]:
            yield from more
            for example in self.Tracked("Learning a vocabulary"):
                if example.label:
                    yield from filter(None, [example.text, example.label])
                else:
                    yield from example.text.removesuffix("\n").split("\n")

        def Learn() -> Iterator[dict[str, np.ndarray]]:
            for name, reference in tokenizers.Propose(key, params, Lines):
                about = json.dumps([name, assets.FileName(reference)]).encode()
                yield {"about": np.frombuffer(about, np.uint8)}
                yield {"file": np.frombuffer(assets.Read(reference), np.uint8)}

        absent = list(map(assets.IsAbsent, assets.References(params).values()))
        depends_on = [key, KeyOfParams(params), absent, list(more)]
        learnt = self.Prepared(depends_on, {"about": np.uint8, "file": np.uint8}, Learn)
        if len(learnt["about"]):
            name, file_name = json.loads(learnt["about"].tobytes())
            yield name, assets.Put(file_name, learnt["file"].tobytes())
