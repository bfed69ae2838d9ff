"""The columns that a task wants of a table, and how a header's names are matched to them."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

from lingo.errors import DataError


class MissingColumnError(DataError):
    """A table lacks a column that is needed."""


@dataclasses.dataclass(frozen=True)
class Column:
    """A column, under any of its names. Case, spaces and punctuation in a header do not count."""

    name: str
    synonyms: tuple[str, ...] = ()
    """Names that stand in when no column is called `name`."""
    fallbacks: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    """Names that stand in, the earliest first, when no synonym does either, such as `id`."""
    optional: bool = False
    """A table may lack it."""
    may_be_blank: bool = False
    """A row may leave it empty."""
    keeps_spaces: bool = False
    """The spaces around it are a part of it, except those before an unquoted cell of CSV."""
    holds_json: bool = False
    """In JSON it may be a list or an object, which the cell then has as JSON text."""
    param: str = ""
    """The param with which a user chooses another column, such as `input.text_column`."""

    def Candidates(self, header: Sequence[str]) -> list[int]:
        """Returns the indices of the cells of a header that could be this column.

        >>> Column("path", ("filename",)).Candidates(["id", " File Name "])
        [1]
        """
        keys = [_Key(cell) for cell in header]
        fallbacks = ({_Key(name)} for name in self.fallbacks)
        for names in ({_Key(self.name)}, set(map(_Key, self.synonyms)), *fallbacks):
            if found := [index for index, key in enumerate(keys) if key in names]:
                return found
        return []


def Missing(columns: Sequence[Column], header: Sequence[str]) -> list[Column]:
    """The columns that a table must have, and this header lacks."""
    return [column for column in columns if not column.optional and not column.Candidates(header)]


def Locate(columns: Sequence[Column], header: Sequence[str], where: str) -> dict[str, int]:
    """The index of each column that a header has. `where` names the header in messages."""
    if missing := Missing(columns, header):
        synonyms = f" (or {', '.join(missing[0].synonyms)})" if missing[0].synonyms else ""
        found = ", ".join(repr(cell.strip()[:40]) for cell in header[:12])
        needed = " and ".join(column.name for column in columns if not column.optional)
        params = " and ".join(column.param for column in missing if column.param)
        raise MissingColumnError(
            f"{where}: no column is named {missing[0].name}{synonyms}. Found {found or 'none'}. "
            f"Name the columns {needed}{f', or set {params}' if params else ''}."
        )
    indices = {}
    for column in columns:
        candidates = column.Candidates(header)
        if len(candidates) > 1:
            rivals = " and ".join(f"{i + 1} ({header[i].strip()!r})" for i in candidates[:12])
            choice = f", or set {column.param} to its name" if column.param else ""
            raise DataError(
                f"{where}: columns {rivals} could each be the {column.name}. Give the name "
                f"{column.name!r} to only one of them{choice}."
            )
        if candidates:
            indices[column.name] = candidates[0]
    return indices


def _Key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name[:200])).casefold()
