"""Deals examples into sets, so that no copy and no group is both trained on and scored."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import unicodedata
from typing import NamedTuple

import numpy as np

from lingo.core.data.catalogue.examples import Draws, Inventory
from lingo.core.data.readers.marks import DEV, TRAIN
from lingo.errors import DataError

LEFT_OUT = ""
"""Stands for a set: the training examples that a held-out set has a copy or a group of."""

Sets = dict[str, np.ndarray]
"""The indices of each set's examples in the inventory."""

_NEVER = 2.0  # Above every draw.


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


class Draw(NamedTuple):
    """The user's part in holding out."""

    dev_share: float
    split_seed: int


def Divide(inventory: Inventory, rule: HoldOut, draw: Draw) -> Sets:
    """The sets that the data marks, and a dev set from the training set if it needs one."""
    sets = {split: inventory.Marked(split) for split in inventory.sources}
    train = inventory.Marked(TRAIN)
    if not len(train):
        return sets
    given = [indices for split, indices in sets.items() if split != TRAIN]
    if given and not inventory.is_format_1:
        is_shared = Shares(inventory, sets[TRAIN], KeysOf(inventory, np.concatenate(given)))
        sets[TRAIN], sets[LEFT_OUT] = sets[TRAIN][~is_shared], sets[TRAIN][is_shared]
        if 2 * len(sets[TRAIN]) < len(train):
            raise DataError(_LittleLeft(inventory, sets))
    is_wanted = draw.dev_share and DEV not in sets and (rule.beside_test or not given)
    if is_wanted and len(train := sets[TRAIN]) >= rule.fewest:
        is_held = _HeldOut(inventory, train, rule, draw)
        sets[TRAIN], sets[DEV] = train[~is_held], train[is_held]
    return sets


def KeysOf(inventory: Inventory, indices: np.ndarray) -> np.ndarray:
    """The contents and the groups of some examples, each once."""
    columns = inventory.columns
    groups = columns["group_keys"][np.isin(columns["group_members"], indices)]
    return np.unique(np.concatenate([columns["contents"][indices], groups]))


def Shares(inventory: Inventory, indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Whether each of some examples has its content, or one of its groups, among the keys."""
    columns = inventory.columns
    members = columns["group_members"][np.isin(columns["group_keys"], keys)]
    return np.isin(columns["contents"][indices], keys) | np.isin(indices, members)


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
    if len(inventory.columns["group_keys"]):
        message += ", or are in a group with them"
        cure += " If a group may be on both sides, set input.group_columns=[]."
    return f"{message}. Leaving them out would leave little to train on. {cure}"


def _HeldOut(inventory: Inventory, train: np.ndarray, rule: HoldOut, draw: Draw) -> np.ndarray:
    """Whether each training example goes to the dev set."""
    if not inventory.is_format_1:
        keys = _Clusters(inventory)[train]
    elif rule.from_end:
        keys = train
    else:
        keys = np.array([_DrawInFormat1(x.name or x.text, draw) for x in inventory.Read(train)])
    keys, firsts, clusters, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    if rule.from_end:
        is_held = _AtEnd(inventory.columns["chars"][train[firsts]], firsts, rule, draw)
        return np.asarray(is_held[clusters])

    limit = len(train) if inventory.is_format_1 else len(train) * (1 + draw.dev_share) / 2
    draws = keys if inventory.is_format_1 else Draws(keys, draw.split_seed)
    draws = np.where(sizes > limit, _NEVER, draws)
    # Each class keeps its cluster with the highest draw, so that it has something to train on.
    _, classes = np.unique(inventory.columns["labels"][train], return_inverse=True)
    highest = np.zeros(classes.max() + 1)
    np.maximum.at(highest, classes, draws[clusters])
    draws[np.isin(draws, highest)] = _NEVER

    share = min(draw.dev_share, (rule.most or len(train)) / len(train))
    order = np.argsort(draws)
    count = int(np.sum((draws[order] < share) & (np.cumsum(sizes[order]) <= limit)))
    if draws.min() < _NEVER and not (inventory.is_format_1 and rule.fewest):
        count = max(count, 1)
    return np.isin(clusters, order[:count])


def _AtEnd(chars: np.ndarray, firsts: np.ndarray, rule: HoldOut, draw: Draw) -> np.ndarray:
    """Whether each cluster is in the end of the text, read with each passage once."""
    order = np.argsort(firsts)
    starts = np.empty_like(chars)
    starts[order] = np.cumsum(chars[order]) - chars[order]
    cut = CutOfText(int(chars.sum()), draw.dev_share, rule)
    return np.asarray((starts >= min(cut, starts.max())) & (starts > 0))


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


def _DrawInFormat1(name: str, draw: Draw) -> float:
    """Runs of format 1 drew by an example's name, and did not record the outcome."""
    key = os.fsencode(f"{draw.split_seed}/{unicodedata.normalize('NFC', name)}")
    return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48
