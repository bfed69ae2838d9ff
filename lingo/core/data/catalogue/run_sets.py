"""The catalogue of a run: which example is in which set, worked out once and then remembered."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core.data import arrays
from lingo.core.data.catalogue import splitting
from lingo.core.data.catalogue.examples import Example, Examples, Inventory, Key
from lingo.core.data.catalogue.splitting import LEFT_OUT, HoldOutParams, Sets
from lingo.core.data.readers.marks import DEV, TRAIN
from lingo.core.params import Params, ParamsError, values
from lingo.errors import DataError

_LOCATION_PARAMS = ("data_dir", "encoding")  # They may change while the examples stay the same.


@dataclasses.dataclass(frozen=True)
class StoredSets:
    """What a run keeps of one task's sets. It holds digests, and no names or text."""

    sets: dict[str, np.ndarray]
    """For each set, in order, the key that `_StoredKeys` gives each of its examples."""
    trained: np.ndarray
    """The contents and groups of the training set."""
    settings: dict[str, str]
    """The params that chose the sets."""
    is_format_1: bool


def ToBytes(by_task: Mapping[str, StoredSets]) -> bytes:
    """The sets of each task as a NumPy archive. docs/internals/architecture.md describes it."""
    about, keys = {}, []
    for task, stored in by_task.items():
        counts = {split: len(set_keys) for split, set_keys in stored.sets.items()}
        about[task] = [counts, len(stored.trained), stored.settings, stored.is_format_1]
        keys += [*stored.sets.values(), stored.trained]
    file = io.BytesIO()
    text = np.frombuffer(json.dumps(about).encode(), np.uint8)
    np.savez(file, about=text, keys=np.concatenate(keys))
    return file.getvalue()


def Read(path: Path) -> dict[str, StoredSets]:
    """The inverse of `ToBytes`."""
    text, keys = arrays.ReadNpz(path, ["about", "keys"], max_bytes=path.stat().st_size)
    by_task = {}
    for task, (counts, trained, settings, is_format_1) in json.loads(text.tobytes()).items():
        *sets, trained_keys, keys = np.split(keys, np.cumsum([*counts.values(), trained]))
        by_task[task] = StoredSets(
            dict(zip(counts, sets, strict=True)), trained_keys, settings, is_format_1
        )
    return by_task


class Catalogue:
    """The examples at one location, in sets."""

    def __init__(self, inventory: Inventory, sets: Sets, faults: Mapping[str, str]) -> None:
        self.inventory = inventory
        faults = {split: fault for split, fault in faults.items() if fault}
        self.sets = {
            split: indices for split, indices in sets.items() if len(indices) or split in faults
        }
        self.faults = faults

    @property
    def splits(self) -> list[str]:
        """The names of the sets that there are."""
        return [split for split in self.sets if split != LEFT_OUT]

    def Set(self, split: str) -> Examples:
        """A set's sound examples. Raises DataError if there is no such set, or it has changed."""
        if split not in self.splits or split in self.faults:
            self.inventory.problems.Raise()
            only = f", only {' and '.join(self.splits)}" if self.splits else ""
            absent = f"{self.inventory.location} has no {split} set{only}."
            raise DataError(self.faults.get(split, absent))
        return Examples(self.inventory, self.sets[split])

    def Others(self, split: str) -> list[Examples]:
        """Returns the sets other than `split`, leaving out any that cannot be read."""
        names = [name for name in self.splits if name != split and name not in self.faults]
        return list(map(self.Set, names))

    def CountLeftOut(self, split: str) -> int:
        """How many examples that are marked for a set are not in it."""
        left_out = self.sets.get(LEFT_OUT, np.zeros(0, np.int64))
        return int(splitting.IsIn(left_out, self.inventory.Marked(split)).sum())

    def IsDrawn(self, split: str) -> bool:
        """Whether a set was held out of the training data, and not marked by the user."""
        return split == DEV and DEV not in self.inventory.sources and TRAIN in self.sets

    def Source(self, split: str) -> str:
        sources = self.inventory.sources
        return sources.get(split) or sources[TRAIN]


class RunSets:
    """Gives all the inputs of one task the same catalogue, which is the run's if it has one.

    Args:
        training: The params of the training input, which decide the sets.
        recall: Reads what the run has stored, if anything.
        has_format_1: Whether the run's folder has format 1, which stores no sets.
        recall_seen: Gives the contents and groups that a warm start's network was trained on.
        recall_inputs: Gives the params of the inputs that it was trained with.
    """

    def __init__(
        self,
        training: Any,
        recall: Callable[[], StoredSets | None] = lambda: None,
        has_format_1: bool = False,
        recall_seen: Callable[[], Iterable[np.ndarray]] = tuple,
        recall_inputs: Callable[[], Iterable[Any]] = tuple,
    ) -> None:
        self._training, self._recall, self._has_format_1 = training, recall, has_format_1
        self._recall_seen, self._recall_inputs = recall_seen, recall_inputs
        self._opened: dict[str, Catalogue] = {}

    @functools.cached_property
    def _stored(self) -> StoredSets | None:
        return self._recall()

    @functools.cached_property
    def _seen(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *self._recall_seen()])

    @property
    def is_format_1(self) -> bool:
        """Whether the run was begun in format 1, and so keeps the sets that it chose then."""
        return self._stored.is_format_1 if self._stored else self._has_format_1

    def Open(self, p: Any) -> Catalogue:
        """The catalogue that an input with these params reads."""
        training = self._training
        if not p.data_dir:
            fetch = "--download, or " if p.cls.DOWNLOAD_FOLDER else ""
            raise DataError(f"Add {fetch}--data_dir=DIR, where DIR holds {p.cls.Layout(p)}.")
        is_own = _ListingKey(p) == _ListingKey(training)
        if is_own and _HoldOutParams(p) != _HoldOutParams(training):
            raise ParamsError(
                "dev_share and split_seed must be the same for every set, or the sets would "
                "overlap. Set them as input.dev_share and input.split_seed."
            )
        key = _CatalogueKey(p, is_own)
        if key not in self._opened:
            self._opened[key] = self._TrainingCatalogue() if is_own else self._OtherCatalogue(p)
        return self._opened[key]

    @property
    def has_added_sets(self) -> bool:
        """Whether the run's own data has been read, and has a set that the run has not stored."""
        catalogue = self._opened.get(_CatalogueKey(self._training, is_own=True))
        return bool(catalogue and self._stored and catalogue.sets.keys() - self._stored.sets.keys())

    def ToStored(self) -> StoredSets:
        """What the run is to keep: all that it had, and any sound set that has been added."""
        catalogue = self.Open(self._training)
        if self._stored and not self.has_added_sets:
            return self._stored
        keys = _StoredKeys(catalogue.inventory)
        sound = [split for split in catalogue.sets if split not in catalogue.faults]
        sets = {split: keys[catalogue.sets[split]] for split in sound}
        earlier = self._stored.sets if self._stored else {}
        return StoredSets(sets | earlier, self.TrainedKeys(), self._settings, self.is_format_1)

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        p = self._training
        free = (*_LOCATION_PARAMS, *p.cls.LISTING_LIMITS)
        names = [*HoldOutParams._fields, *(x for x in ListingParams(p).GetKeys() if x not in free)]
        return {name: values.Format(p.Get(name)) for name in names}

    def TrainedKeys(self) -> np.ndarray:
        """The contents and groups that the network is trained on, in this run or before it."""
        if self._stored:
            return self._stored.trained
        p = self._training
        catalogue = self.Open(p)
        catalogue.Set(p.split)
        return splitting.SortedUnique(
            splitting.KeysOf(catalogue.inventory, catalogue.sets[p.split]), self._seen
        )

    def _TrainingCatalogue(self) -> Catalogue:
        """Returns the catalogue of the training input's data, with the run's sets if it has any."""
        p = self._training
        inventory = Inventory(p.cls, ListingParams(p), self.is_format_1)
        if self._stored:
            return self._StoredCatalogue(inventory, self._stored)
        copies = self._CopiesOfSeen(p.cls, inventory, np.arange(len(inventory)), self._seen)
        seen = np.concatenate([self._seen, copies])
        try:
            sets = splitting.Divide(inventory, p.cls.HoldOutRule(p), _HoldOutParams(p), seen)
        except DataError:
            inventory.problems.Raise()
            raise
        if len(sets.get(TRAIN, ())):
            held_out = sets.keys() - {TRAIN, LEFT_OUT}
            faults = {split: _LeakMessage(inventory, sets[split], seen) for split in held_out}
            return Catalogue(inventory, sets, faults)
        only = f", only {' and '.join(sets)}" if sets else ""
        fault = (
            f"{inventory.location} has no {p.cls.NOUN} to train on{only}. --data_dir must hold "
            f"{p.cls.Layout(p)}."
        )
        return Catalogue(inventory, sets | {TRAIN: inventory.Marked(TRAIN)}, {TRAIN: fault})

    def _OtherCatalogue(self, p: Any) -> Catalogue:
        """Returns the catalogue of other data: all of it, or the part marked as `p.split`."""
        inventory = Inventory(p.cls, ListingParams(p), is_format_1=False)
        indices = inventory.Marked(TRAIN if list(inventory.sources) == [TRAIN] else p.split)
        trained = self.TrainedKeys()
        copies = self._CopiesOfSeen(p.cls, inventory, indices, trained, self._training)
        fault = _LeakMessage(inventory, indices, np.concatenate([trained, copies]))
        if not len(indices):
            fault = f"{inventory.location} has no {p.split} set. It must hold {p.cls.Layout(p)}."
        return Catalogue(inventory, {p.split: indices}, {p.split: fault})

    def _CopiesOfSeen(
        self, task: Any, inventory: Inventory, indices: np.ndarray, seen: np.ndarray, *inputs: Any
    ) -> np.ndarray:
        """Returns the content keys of the examples that are altered copies of ones in `seen`.

        Digests cannot show such copies, so the originals are read again from the data of `inputs`
        and of a warm start's source, wherever that data still exists.
        """
        sources = [*inputs, *self._recall_inputs()] if len(seen) else []
        sources = [p for p in sources if p.cls.FindCopies.__func__ is task.FindCopies.__func__]
        contents, found = inventory.columns["contents"], []

        def CandidatesThenSeen() -> Iterator[Example]:
            yield from inventory.Read(indices)
            for p in sources:
                with contextlib.suppress(DataError):
                    earlier = Inventory(p.cls, ListingParams(p), is_format_1=False)
                    keys = earlier.columns["contents"]
                    # The inventory has already linked its own examples to their copies.
                    is_wanted = splitting.IsIn(keys, seen) & ~splitting.IsIn(keys, contents)
                    yield from earlier.Read(np.flatnonzero(is_wanted))

        if sources:
            for pair in task.FindCopies(CandidatesThenSeen()):
                if min(pair) < len(indices) <= max(pair):  # One is a candidate, and one was seen.
                    found.append(indices[min(pair)])
        return np.asarray(contents[np.array(found, np.int64)])

    def _StoredCatalogue(self, inventory: Inventory, stored: StoredSets) -> Catalogue:
        """Rebuilds the stored sets by finding their keys among today's examples."""
        for name, now in self._settings.items():
            if (then := stored.settings.get(name, now)) != now:
                raise DataError(
                    f"input.{name} is {now}, but this run's sets were chosen with {then}, so it "
                    "was trained on other data. Go back to that, or choose another --logdir."
                )
        keys = _StoredKeys(inventory)
        order = np.argsort(keys)
        in_order = keys[order]
        sets, faults, is_new = {}, {}, np.ones(len(keys), bool)
        for split, remembered in stored.sets.items():
            indices = np.searchsorted(in_order, remembered)
            is_within = indices < len(keys)
            indices = indices[is_within]
            sets[split] = order[indices[in_order[indices] == remembered[is_within]]]
            is_new[sets[split]] = False
        for split in dict.fromkeys([*stored.sets, *inventory.sources]):
            marked = inventory.Marked(split)
            new = marked[is_new[marked]]
            if split not in stored.sets:
                sets[split] = new
                faults[split] = _LeakMessage(inventory, new, stored.trained)
            elif split != LEFT_OUT:
                faults[split] = _ChangeMessage(
                    inventory, split, len(stored.sets[split]), sets[split], new
                )
        return Catalogue(inventory, sets, faults)


def ListingParams(p: Any) -> Params:
    """Returns the params of an input that its `List` and `Inspect` may depend on."""
    chosen = Params()
    for name in (*_LOCATION_PARAMS, "group_columns", *p.cls.LISTING_PARAMS):
        chosen.Define(name, p.Get(name), "")
    return chosen


def _CatalogueKey(p: Any, is_own: bool) -> str:
    """Returns the key under which `RunSets` keeps the open catalogue of an input."""
    return repr([_ListingKey(p), _HoldOutParams(p), None if is_own else p.split])


def _ListingKey(p: Any) -> list[object]:
    """Returns a value that is equal for two inputs if they list the same examples."""
    params = ListingParams(p).Set(data_dir=str(Path(p.data_dir or "").expanduser().resolve()))
    return [p.cls.List.__func__, params.ToText()]


def _HoldOutParams(p: Any) -> HoldOutParams:
    return HoldOutParams(p.dev_share, p.split_seed)


def _StoredKeys(inventory: Inventory) -> np.ndarray:
    """Returns a key for each example, from its identity, its set and its rank among equals."""
    marks = np.array([Key(split) for split in inventory.sources], np.uint64)
    keys = inventory.columns["identities"] ^ marks[inventory.columns["marks"]]
    order = np.argsort(keys, kind="stable")
    ranks = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    keys[order] += ranks.astype(np.uint64)
    return np.asarray(keys)


def _ChangeMessage(
    inventory: Inventory, split: str, then: int, found: np.ndarray, new: np.ndarray
) -> str:
    """Describes how a stored set differs from today's data, or returns "" if it does not."""
    changes = []
    if len(found) < then:
        changes.append(f"{then - len(found):,} of them are gone or changed")
    for example in inventory.Read(new[:1]):
        changes.append(f"{len(new):,} are new, as {example.where or example.name}")
    if not changes:
        return ""
    if split == TRAIN:
        cure = "Choose another --logdir, or put the data back as it was."
    else:
        cure = f"Put the set back as it was. To score other data, set {split}.data_dir to it."
    return (
        f"This run was {'trained' if split == TRAIN else 'scored'} on other data. Its {split} set "
        f"had {then:,} examples, and in {inventory.location}, {' and '.join(changes)}.\n{cure}"
    )


def _LeakMessage(inventory: Inventory, indices: np.ndarray, trained: np.ndarray) -> str:
    """Describes how examples to score overlap the training data, or returns "" if not."""
    shared = indices[splitting.Overlaps(inventory, indices, trained)]
    for example in inventory.Read(shared[:1]):
        return (
            f"{len(shared):,} of the {len(indices):,} examples to score in {inventory.location}, "
            f"as {example.where or example.name}, are copies of what the network was trained "
            "on, or in a group with it. Remove them, or train anew with all the sets in one folder."
        )
    return ""
