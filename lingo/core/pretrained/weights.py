"""A published model's weights, by the names of the variables of a network that was built for it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from lingo.core.base.layer import BaseLayer, Weight
from lingo.core.pretrained.architecture import Architecture
from lingo.core.pretrained.tables import Entry, Part
from lingo.core.pretrained.tensor_files import TensorFiles
from lingo.errors import DataError


def Rows(architecture: Architecture, network: BaseLayer) -> Iterator[tuple[Entry, Weight | None]]:
    """Yields each entry of the architecture's table, with the network's weight for it or None."""
    variables = network.vars
    weights = {weight.variable.ref(): weight for weight in network.Weights()}
    for entry in architecture.Table(network.params):
        variable = variables.Get(entry.ours)
        yield entry, None if variable is None else weights[variable.ref()]


class PublishedWeights(Mapping[str, np.ndarray]):
    """Maps variable names to published weights. It checks all shapes at once, but reads lazily.

    Args:
        architecture: The model's architecture.
        files: The model's tensors.
        network: The network that was built for the model.
        head_rows: For each of the network's classes, its row in the published head. With none,
            the head is left out.
        head_size: The number of rows in the published head.
    """

    def __init__(
        self,
        architecture: Architecture,
        files: TensorFiles,
        network: BaseLayer,
        head_rows: Sequence[int] = (),
        head_size: int = 0,
    ) -> None:
        self._files, self._architecture, self._head_rows = files, architecture, list(head_rows)
        self._rows: dict[str, tuple[Entry, Any]] = {}
        unused = set(files)
        for entry, weight in Rows(architecture, network):
            stored = [self._StoredNames(name, entry) for name in entry.theirs]
            unused.difference_update(*stored)
            if entry.part in (Part.BELOW_HEAD, Part.HEAD) and not head_rows:
                continue
            if weight is None:
                self._RaiseMismatch(f"it has no {entry.ours} for {entry.theirs[0]}")
            self._rows[weight.name] = entry, weight.variable
            shapes = entry.layout.Shapes(weight.variable.shape.as_list())
            if entry.part is Part.HEAD:
                shapes = [(head_size, *shape[1:]) for shape in shapes]
            if entry.part is Part.FIRST_ROWS and stored[0]:
                # The published tensor may have more rows than the variable, but not fewer.
                rows = max(files.Shape(stored[0][0])[:1], shapes[0][:1])
                shapes = [(*rows, *shape[1:]) for shape in shapes]
            for name, spellings, shape in zip(entry.theirs, stored, shapes, strict=True):
                self._CheckStored(name, spellings, shape)
        if pattern := architecture.NOT_WEIGHTS:
            unused = {name for name in unused if not re.search(pattern, name)}
        if unused:
            self._RaiseMismatch(f"it has no place for {min(unused)}")

    def Shape(self, name: str) -> tuple[int, ...]:
        """The shape of a weight, without reading it."""
        return tuple(self._rows[name][1].shape)

    def __getitem__(self, name: str) -> np.ndarray:
        entry, variable = self._rows[name]
        value = entry.layout.read(*(self._Read(theirs, entry) for theirs in entry.theirs))
        if entry.part is Part.FIRST_ROWS:
            value = value[: variable.shape[0]]
        value = np.ascontiguousarray(value, variable.dtype.as_numpy_dtype)
        return value.reshape(self.Shape(name))

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _StoredNames(self, name: str, entry: Entry) -> list[str]:
        """The names under which the files have a tensor of the table."""
        names = [name]
        for end, old_end in self._architecture.OLD_NAMES.items():
            if name.endswith(end):
                names.append(name.removesuffix(end) + old_end)
        without_prefix = [one.removeprefix(self._architecture.PREFIX) for one in names]
        spellings = dict.fromkeys([*names, *without_prefix, entry.tied])
        return [spelling for spelling in spellings if spelling in self._files]

    def _CheckStored(self, name: str, stored: list[str], shape: tuple[int, ...]) -> None:
        if not stored:
            self._RaiseMismatch(f"{name} is missing")
        for spelling in stored:
            self._files.RequireFloats(spelling)
            if (found := self._files.Shape(spelling)) != shape:
                self._RaiseMismatch(f"{spelling} is {list(found)}, and should be {list(shape)}")

    def _Read(self, name: str, entry: Entry) -> np.ndarray:
        """Reads a published tensor, and checks that any tied copies of it are equal.

        Of a head's tensor it returns only the `head_rows`.
        """
        first, *others = self._StoredNames(name, entry)
        tensor = self._files[first]
        for other in others:
            if not np.array_equal(tensor, self._files[other]):
                raise DataError(
                    f"{self._files.folder}: {other} differs from {first}, but its config.json ties "
                    "them."
                )
        return tensor[self._head_rows] if entry.part is Part.HEAD else tensor

    def _RaiseMismatch(self, reason: str) -> NoReturn:
        raise DataError(
            f"The weights in {self._files.folder} do not fit the network: {reason}. Check the "
            "model's config.json, and any override of the network's params."
        )
