"""Deals examples into sets, so that no copy and no group is both trained on and scored."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from lingo.core.data.catalogue import format_1
from lingo.core.data.catalogue.examples import Draws, Example, Inventory
from lingo.core.data.readers.marks import DEV, TRAIN
from lingo.errors import DataError

LEFT_OUT = ""
"""Stands for a set: the examples that are in none, since another set has a copy or their group."""

Sets = dict[str, np.ndarray]
"""The indices of each set's examples in the inventory."""

_NEVER = 2.0  # Above every draw.
_FEWEST_TO_SCORE = 5  # A class of this many examples can spare one for the dev set.


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """How a task holds out a dev set, where the data has none."""

    most: int | None = None
    """About how many examples are enough for a steady score. With `from_end`, characters."""
    fewest: int = 0
    """Nothing is held out of fewer examples."""
    beside_test: bool = False
    """It also holds out of data that has a test set."""
    from_end: bool = False
    """It takes the end of running text, since passages that lie close together are alike."""
    classes_of: Callable[[Example], Iterable[Hashable]] | None = None
    """The classes in an example that holds several. Each keeps an example to train on."""
    labels_are_classes: bool = True
    """False if, in spite of `HAS_CLASSES`, a label as a whole is not one class."""


class HoldOutParams(NamedTuple):
    """`input.dev_share` and `input.split_seed`."""

    dev_share: float
    split_seed: int


def Divide(inventory: Inventory, rule: HoldOut, params: HoldOutParams, seen: np.ndarray) -> Sets:
    """The sets that the data marks, and a dev set from the training set if it needs one.

    Args:
        inventory: The examples.
        rule: How the task holds out.
        params: How the user does.
        seen: The contents and groups that the network was trained on before this run.
    """
    sets = {split: inventory.Marked(split) for split in inventory.sources}
    train = inventory.Marked(TRAIN)
    if not len(train):
        return sets
    given = [indices for split, indices in sets.items() if split != TRAIN]
    if given and not inventory.is_format_1:
        is_shared = Shares(inventory, train, KeysOf(inventory, np.concatenate(given)))
        sets[TRAIN], sets[LEFT_OUT] = train[~is_shared], train[is_shared]
        if 2 * len(sets[TRAIN]) < len(train):
            raise DataError(_LittleLeft(inventory, sets))
        for split in inventory.sources.keys() - {TRAIN}:
            is_seen = Shares(inventory, sets[split], seen)
            if 2 * is_seen.sum() <= len(is_seen):  # Otherwise it stays whole, and is refused.
                sets[LEFT_OUT] = np.union1d(sets[LEFT_OUT], sets[split][is_seen])
                sets[split] = sets[split][~is_seen]
    is_wanted = params.dev_share and DEV not in sets and (rule.beside_test or not given)
    train = sets[TRAIN]
    if is_wanted and len(train) >= rule.fewest:
        if inventory.is_format_1:
            is_held = _HeldOutInFormat1(inventory, train, rule, params)
        else:
            is_held = _HeldOut(inventory, train, rule, params, Shares(inventory, train, seen))
        sets[TRAIN], sets[DEV] = train[~is_held], train[is_held]
    return sets


def KeysOf(inventory: Inventory, indices: np.ndarray) -> np.ndarray:
    """The contents and the groups of some examples, each once."""
    columns = inventory.columns
    groups = columns["group_keys"][IsAmong(columns["group_members"], indices)]
    return Distinct(columns["contents"][indices], groups)


def Shares(inventory: Inventory, indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Whether each of some examples has its content, or one of its groups, among the keys."""
    columns = inventory.columns
    members = columns["group_members"][IsAmong(columns["group_keys"], keys)]
    return np.asarray(IsAmong(columns["contents"][indices], keys) | IsAmong(indices, members))


# NumPy's `unique` and `isin` hash their values, which is far slower for millions of keys.


def Distinct(*arrays: np.ndarray) -> np.ndarray:
    """The values of some arrays in order, each once."""
    values = np.sort(np.concatenate(arrays))
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def IsAmong(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    if not len(others) or not len(values):
        return np.zeros(len(values), bool)
    others = np.sort(others)
    return np.asarray(others.take(np.searchsorted(others, values), mode="clip") == values)


def _LittleLeft(inventory: Inventory, sets: Sets) -> str:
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
    """Whether each training example goes to the dev set. Clusters go whole, if unseen."""
    keys, firsts, clusters, sizes = np.unique(
        _Clusters(inventory)[train], return_index=True, return_inverse=True, return_counts=True
    )
    is_fresh = ~IsAmong(np.arange(len(keys)), clusters[is_seen])
    if rule.from_end:  # The text is read with each passage once.
        chars = inventory.columns["chars"][train[firsts]]
        wanted = chars.sum() - CutOfText(int(chars.sum()), params.dev_share, rule)
        order = np.argsort(-firsts)[:-1]
        order = order[is_fresh[order]]
        count = np.sum(np.cumsum(chars[order]) <= wanted)
    else:
        limit = len(train) * (1 + params.dev_share) / 2  # One large group must not take it all.
        draws = np.where(sizes > limit, _NEVER, Draws(keys, params.split_seed))
        labels = inventory.columns["labels"][train] * rule.labels_are_classes
        spare = _Spare(labels, draws[clusters])
        if rule.classes_of:
            rising = np.argsort(draws[clusters])
            pairs = zip(inventory.Read(train[rising]), draws[clusters][rising], strict=True)
            highest = {own: draw for example, draw in pairs for own in rule.classes_of(example)}
            spare = spare[~IsAmong(spare, np.array(list(highest.values())))]
        count = np.sum(spare < _Share(len(train), rule, params))
        order = np.argsort(draws)
        order = order[IsAmong(draws[order], spare) & is_fresh[order]]
        drawn, of_classes = order[: max(int(count), 1)], _FirstOfClasses(labels, clusters, order)
        order = np.concatenate([drawn, of_classes[~IsAmong(of_classes, drawn)]])
        order = order[np.cumsum(sizes[order]) <= limit]
        count = len(order)
    return IsAmong(clusters, order[: max(int(count), 1)])


def _FirstOfClasses(labels: np.ndarray, clusters: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each class's first cluster in the order, so that a rare class is held out too."""
    ranks = np.full(clusters.max() + 1, len(order))
    ranks[order] = np.arange(len(order))
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    firsts = np.full(len(counts), len(order))
    np.minimum.at(firsts, classes, ranks[clusters])
    return np.asarray(order[Distinct(firsts[(firsts < len(order)) & (counts >= _FEWEST_TO_SCORE)])])


def _HeldOutInFormat1(
    inventory: Inventory, train: np.ndarray, rule: HoldOut, params: HoldOutParams
) -> np.ndarray:
    if rule.from_end:
        chars = inventory.columns["chars"][train]
        return np.asarray(np.cumsum(chars) > CutOfText(int(chars.sum()), params.dev_share, rule))
    examples = inventory.Read(train)
    draws = np.array([format_1.Draw(x.name or x.text, params.split_seed) for x in examples])
    spare = _Spare(inventory.columns["labels"][train], draws)
    count = np.sum(spare < _Share(len(train), rule, params))
    return IsAmong(draws, spare[: max(int(count), 0 if rule.fewest else 1)])


def _Share(total: int, rule: HoldOut, params: HoldOutParams) -> float:
    return min(params.dev_share, (rule.most or total) / total)


def _Spare(labels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The different draws in order, less each class's highest, which it keeps to train on."""
    _, classes = np.unique(labels, return_inverse=True)
    highest = np.zeros(classes.max() + 1)
    np.maximum.at(highest, classes, draws)
    return Distinct(draws[~IsAmong(draws, highest)])


def CutOfText(total: int, share: float, rule: HoldOut) -> int:
    """Where the held-out end of a text of so many characters starts."""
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
