"""Arrays by name that are read only when asked for, so that loading holds one at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Arrays: TypeAlias = Mapping[str, np.ndarray]
"""A plain dict, or a mapping that also has `Shape(name)` and reads each array when asked for it."""


class LazyArray(NamedTuple):
    """An array that has not been read yet."""

    shape: Sequence[int]
    read: Callable[[], np.ndarray]


class LazyArrays(Mapping[str, np.ndarray]):
    """A mapping that reads each array on demand and keeps none. Names and shapes cost nothing."""

    def __init__(self, entries: Mapping[str, LazyArray]) -> None:
        self._entries = entries

    def Shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name].shape)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._entries[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def Shape(arrays: Arrays, name: str) -> tuple[int, ...]:
    """The shape of one array, which is not read for this if it can be helped."""
    return tuple(arrays.Shape(name)) if hasattr(arrays, "Shape") else np.shape(arrays[name])


def Entries(arrays: Arrays) -> dict[str, LazyArray]:
    """An entry for each array, to make a `LazyArrays` of with others."""
    return {
        name: LazyArray(Shape(arrays, name), functools.partial(arrays.__getitem__, name))
        for name in arrays
    }
