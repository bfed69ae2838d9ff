"""Divides examples into sets, so that no copy and no group is both trained on and scored."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from lingo.core.data.catalogue import format_1
from lingo.core.data.catalogue.examples import Draws, Example, Inventory
from lingo.core.data.readers.marks import DEV, TRAIN
from lingo.errors import DataError

LEFT_OUT = ""
"""The key in `Sets` of the examples that are unused, since another set has their copy or group."""

Sets = dict[str, np.ndarray]
"""The indices of each set's examples in the inventory."""

_NEVER = 2.0  # Above every draw.
_MIN_TO_SCORE = 5  # A class of this many examples can spare one for the dev set.


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """How a task holds out a dev set, where the data has none."""

    most: int | None = None
    """About how many examples are enough for a steady score. With `from_end`, characters."""
    fewest: int = 0
    """Nothing is held out of fewer examples."""
    beside_test: bool = False
    """Whether a dev set is held out even if the data has a test set."""
    from_end: bool = False
    """Whether to hold out the end of running text, in which neighbouring passages are alike."""
    classes_of: Callable[[Iterable[Example]], Iterable[Iterable[Hashable]]] | None = None
    """Yields each example's classes, if it may hold several. Each keeps an example to train on."""
    fewest_to_score: int | None = None
    """Such a class that this many examples hold also has one in the dev set."""
    labels_are_classes: bool = True
    """False if, in spite of `HAS_CLASSES`, a label as a whole is not one class."""


class HoldOutParams(NamedTuple):
    """`input.dev_share` and `input.split_seed`."""

    dev_share: float
    split_seed: int


def Divide(inventory: Inventory, rule: HoldOut, params: HoldOutParams, seen: np.ndarray) -> Sets:
    """Returns the sets that the data marks, and holds out a dev set if one is needed.

    Args:
        inventory: The examples.
        rule: The task's rule for holding out a dev set.
        params: The user's share and seed for it.
        seen: The contents and groups that the network was trained on before this run.
    """
    sets = {split: inventory.Marked(split) for split in inventory.sources}
    train = inventory.Marked(TRAIN)
    if not len(train):
        return sets
    given = [indices for split, indices in sets.items() if split != TRAIN]
    if given and not inventory.is_format_1:
        is_shared = Overlaps(inventory, train, KeysOf(inventory, np.concatenate(given)))
        sets[TRAIN], sets[LEFT_OUT] = train[~is_shared], train[is_shared]
        if 2 * len(sets[TRAIN]) < len(train):
            raise DataError(_TooMuchOverlapMessage(inventory, sets))
        for split in inventory.sources.keys() - {TRAIN}:
            is_seen = Overlaps(inventory, sets[split], seen)
            if 2 * is_seen.sum() <= len(is_seen):  # Otherwise it stays whole, and is refused.
                sets[LEFT_OUT] = np.union1d(sets[LEFT_OUT], sets[split][is_seen])
                sets[split] = sets[split][~is_seen]
    is_wanted = params.dev_share and DEV not in sets and (rule.beside_test or not given)
    train = sets[TRAIN]
    if is_wanted and len(train) >= rule.fewest:
        if inventory.is_format_1:
            is_held = _HeldOutInFormat1(inventory, train, rule, params)
        else:
            is_held = _HeldOut(inventory, train, rule, params, Overlaps(inventory, train, seen))
        sets[TRAIN], sets[DEV] = train[~is_held], train[is_held]
    return sets


def KeysOf(inventory: Inventory, indices: np.ndarray) -> np.ndarray:
    """Returns the distinct content keys and group keys of the examples at `indices`."""
    columns = inventory.columns
    groups = columns["group_keys"][IsIn(columns["group_members"], indices)]
    return SortedUnique(columns["contents"][indices], groups)


def Overlaps(inventory: Inventory, indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Whether each example at `indices` has its content, or one of its groups, among `keys`."""
    columns = inventory.columns
    members = columns["group_members"][IsIn(columns["group_keys"], keys)]
    return np.asarray(IsIn(columns["contents"][indices], keys) | IsIn(indices, members))


# NumPy's `unique` and `isin` hash their values, which is far slower for millions of keys.


def SortedUnique(*arrays: np.ndarray) -> np.ndarray:
    """Returns the distinct values of some arrays, sorted."""
    values = np.sort(np.concatenate(arrays))
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def IsIn(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each of `values` is in `others`, as `np.isin` says."""
    if not len(others) or not len(values):
        return np.zeros(len(values), bool)
    others = np.sort(others)
    return np.asarray(others.take(np.searchsorted(others, values), mode="clip") == values)


def _TooMuchOverlapMessage(inventory: Inventory, sets: Sets) -> str:
    """Returns the message for a training set that mostly overlaps the held-out sets."""
    held = " and ".join(source for split, source in inventory.sources.items() if split != TRAIN)
    first = next(inventory.Read(sets[LEFT_OUT][:1]))
    total = len(sets[TRAIN]) + len(sets[LEFT_OUT])
    message = (
        f"{len(sets[LEFT_OUT]):,} of the {total:,} training examples in "
        f"{inventory.sources[TRAIN]}, as {first.where or first.name}, are copies of held-out ones "
        f"in {held}"
    )
    cure = "Hold out examples that are not trained on."
    if inventory.has_groups:
        message += ", or are in a group with them"
        cure += " If a group may be on both sides, set input.group_columns=[]."
    return f"{message}. Leaving them out would leave little to train on. {cure}"


def _HeldOut(
    inventory: Inventory,
    train: np.ndarray,
    rule: HoldOut,
    params: HoldOutParams,
    is_seen: np.ndarray,
) -> np.ndarray:
    """Returns whether each training example goes to the dev set.

    A cluster of copies and groups goes as a whole, and never if it has an example that `is_seen`.
    """
    keys, firsts, clusters = np.unique(
        _Clusters(inventory)[train], return_index=True, return_inverse=True
    )
    is_unseen = ~IsIn(np.arange(len(keys)), clusters[is_seen])
    if rule.from_end:  # The text is read with each passage once.
        chars = inventory.columns["chars"][train[firsts]]
        wanted = chars.sum() - HeldOutStart(int(chars.sum()), params.dev_share, rule)
        order = np.argsort(-firsts)[:-1]
        order = order[is_unseen[order]]
        held = order[: max(int(np.sum(np.cumsum(chars[order]) <= wanted)), 1)]
    else:
        held = _DrawnClusters(inventory, train, rule, params, keys, clusters, is_unseen)
    return IsIn(clusters, held)


def _DrawnClusters(
    inventory: Inventory,
    train: np.ndarray,
    rule: HoldOut,
    params: HoldOutParams,
    keys: np.ndarray,
    clusters: np.ndarray,
    is_unseen: np.ndarray,
) -> np.ndarray:
    """Returns the clusters to hold out: those with the lowest draws, and one of each rare class.

    `keys` and `is_unseen` are for each cluster, and `clusters` has each training example's.
    """
    sizes, most = np.bincount(clusters), (1 + params.dev_share) / 2
    # One large group must not take it all.
    draws = np.where(sizes > most * len(train), _NEVER, Draws(keys, params.split_seed))
    labels = inventory.columns["labels"][train] * rule.labels_are_classes
    classes, holders = labels, clusters
    if rule.classes_of:
        classes, rows = _ClassesAndRows(rule.classes_of(inventory.Read(train)))
        holders = clusters[rows]
    spared = draws.copy()
    spared[_HoldersOfMost(classes, holders, most)] = _NEVER
    if (spared < _NEVER).any():  # Of two speakers, each has most of some rare letter.
        draws = spared
    eligible = _EligibleDraws(labels, draws[clusters])
    eligible = eligible[~IsIn(eligible, _HighestDraws(classes, draws[holders]))]

    order = np.argsort(draws)
    order = order[IsIn(draws[order], eligible) & is_unseen[order]]
    drawn = order[: max(int(np.sum(eligible < _DevShare(len(train), rule, params))), 1)]
    if rule.fewest_to_score:
        of_classes = _FirstOfClasses(classes, holders, order, rule.fewest_to_score)
    else:
        of_classes = _FirstOfClasses(labels, clusters, order, _MIN_TO_SCORE)
    held = np.concatenate([drawn, of_classes[~IsIn(of_classes, drawn)]])
    return np.asarray(held[np.cumsum(sizes[held]) <= most * len(train)])


def _ClassesAndRows(of_examples: Iterable[Iterable[Hashable]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns a number for each class of each example, and the index of that example."""
    numbers: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    pairs = ((numbers[name], row) for row, names in enumerate(of_examples) for name in set(names))
    classes, rows = np.fromiter(pairs, np.dtype((np.int32, 2))).T
    return classes, rows


def _HoldersOfMost(classes: np.ndarray, clusters: np.ndarray, share: float) -> np.ndarray:
    """Returns the clusters that hold over `share` of some class, which training cannot spare."""
    _, classes, totals = np.unique(classes, return_inverse=True, return_counts=True)
    pairs = clusters * len(totals) + classes
    _, firsts, counts = np.unique(pairs, return_index=True, return_counts=True)
    is_most = counts > np.maximum(share * totals[classes[firsts]], 1)
    return np.asarray(clusters[firsts[is_most]])


def _FirstOfClasses(
    labels: np.ndarray, clusters: np.ndarray, order: np.ndarray, fewest: int
) -> np.ndarray:
    """Returns each class's first cluster in `order`, so that a rare class is held out too."""
    ranks = np.full(clusters.max() + 1, len(order))
    ranks[order] = np.arange(len(order))
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    firsts = np.full(len(counts), len(order))
    np.minimum.at(firsts, classes, ranks[clusters])
    return np.asarray(order[SortedUnique(firsts[(firsts < len(order)) & (counts >= fewest)])])


def _HeldOutInFormat1(
    inventory: Inventory, train: np.ndarray, rule: HoldOut, params: HoldOutParams
) -> np.ndarray:
    """Returns whether each training example goes to the dev set, by the rule of format 1."""
    if rule.from_end:
        chars = inventory.columns["chars"][train]
        return np.asarray(np.cumsum(chars) > HeldOutStart(int(chars.sum()), params.dev_share, rule))
    examples = inventory.Read(train)
    draws = np.array([format_1.Draw(x.name or x.text, params.split_seed) for x in examples])
    eligible = _EligibleDraws(inventory.columns["labels"][train], draws)
    count = np.sum(eligible < _DevShare(len(train), rule, params))
    return IsIn(draws, eligible[: max(int(count), 0 if rule.fewest else 1)])


def _DevShare(total: int, rule: HoldOut, params: HoldOutParams) -> float:
    """Returns the share of `total` examples to hold out, capped by `rule.most`."""
    return min(params.dev_share, (rule.most or total) / total)


def _EligibleDraws(labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Returns the distinct draws that may be held out, sorted: all but each class's highest.

    So every class keeps an example to train on.
    """
    return SortedUnique(draws[~IsIn(draws, _HighestDraws(labels, draws))])


def _HighestDraws(labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Returns the highest draw of each class."""
    names, classes = np.unique(labels, return_inverse=True)
    highest = np.zeros(len(names))
    np.maximum.at(highest, classes, draws)
    return highest


def HeldOutStart(total: int, share: float, rule: HoldOut) -> int:
    """Returns where the held-out end of a text of `total` characters starts."""
    return min(max(int(total * (1 - share)), total - (rule.most or total), 2), total - 1)


def _Clusters(inventory: Inventory) -> np.ndarray:
    """A key for each example, which it shares with all that copies and groups link it to."""
    columns = inventory.columns
    if not len(columns["group_keys"]):
        return columns["contents"]
    members = np.concatenate([np.arange(len(inventory)), columns["group_members"]])
    links = np.concatenate([columns["contents"], columns["group_keys"]])
    _, link_ids = np.unique(links, return_inverse=True)
    # A cluster takes its lowest key. Groups' are the lower half, so a group that grows stays put.
    keys = columns["contents"] | np.uint64(1 << 63)
    keys[columns["group_members"]] = columns["group_keys"] >> np.uint64(1)
    while True:
        lowest = np.full(link_ids.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(lowest, link_ids, keys[members])
        if (lowest[link_ids] == keys[members]).all():
            return keys
        np.minimum.at(keys, members, lowest[link_ids])
