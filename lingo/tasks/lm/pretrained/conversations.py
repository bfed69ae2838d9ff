"""Reads conversations from tables: a column of `messages`, or prompts and their completions."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lingo.core.data.catalogue import Example, Listing, Origin
from lingo.core.data.readers import Column, Row, folders, table
from lingo.core.pretrained.chat import Turn
from lingo.errors import DataError

MESSAGES = Column("messages", holds_json=True)
_SYSTEM = Column("system", optional=True, may_be_blank=True, keeps_spaces=True)
_TOOLS = Column("tools", optional=True, may_be_blank=True, holds_json=True)
OPTIONAL_COLUMNS = (_SYSTEM, _TOOLS)

_ROLES = ("system", "user", "assistant")
_UNREAD_FIELDS = ("tool_calls", "function_call", "reasoning_content", "thinking")
"""Parts of a turn that the model would not be shown, although they change what it should learn."""


def AreIn(p: Any) -> bool:
    """Whether the `data_dir` of an input with these params holds conversations."""
    location = Path(p.data_dir).expanduser()
    files = map(Path, folders.Walk(location)) if location.is_dir() else [location]
    return any(_ColumnsOf(path, p) for path in files)


def List(listing: Listing) -> Iterator[tuple[Origin, Example]]:
    """Each conversation up to its last answer, which is the label. The text is JSON of the rest."""
    p = listing.params
    columns = next(filter(None, (_ColumnsOf(path, p) for path in listing.files)), _PairColumns(p))
    for origin, row in listing.Rows([*columns, *OPTIONAL_COLUMNS]):
        with listing.CollectingFaults():
            turns = TurnsOfRow(row, columns)
            while turns and turns[-1]["role"] != "assistant":
                turns.pop()
            if len(turns) < 2:
                raise DataError(
                    f"{row.where}: the conversation has no answer to learn from. It needs a turn "
                    "of the role assistant, after at least one other."
                )
            before = json.dumps(turns[:-1], ensure_ascii=False)
            yield origin, Example(text=before, label=turns[-1]["content"])


def TurnsOfExample(example: Example) -> list[Turn]:
    return [*json.loads(example.text), {"role": "assistant", "content": example.label}]


def TurnsOfRow(row: Row, columns: list[Column]) -> list[Turn]:
    """The conversation in a row, whose `columns` are `MESSAGES`, or a prompt and any completion."""
    turns: list[Turn] = []
    if system := row.cells.get(_SYSTEM.name):
        turns.append({"role": "system", "content": system})
    try:
        if columns == [MESSAGES]:
            if row.cells.get(_TOOLS.name, "") not in ("", "[]"):
                raise DataError(
                    "the conversation has tools, which the model would not be shown. Describe "
                    "them in its system turn, and remove the field."
                )
            messages = _ParseMessages(row.cells[MESSAGES.name])
            has_system = any(turn["role"] == "system" for turn in messages)
            return messages if has_system else turns + messages
        for role, column in zip(("user", "assistant"), columns, strict=False):
            turn = {"role": role, "content": row.cells[column.name]}
            turns.append(_CheckedTurn(turn, f"the {column.name}"))
        return turns
    except DataError as error:
        raise DataError(f"{row.where}: {error}") from None


def _PairColumns(p: Any) -> list[Column]:
    return [Column(name, keeps_spaces=True) for name in (p.prompt_column, p.completion_column)]


def _ColumnsOf(path: Path, p: Any) -> list[Column]:
    """The columns in which a file has conversations. There are none if it is of another kind."""
    with contextlib.suppress(DataError):  # The listing names the faults of the files that it reads.
        if table.HoldsRows(path, encoding=p.encoding):
            for columns in ([MESSAGES], _PairColumns(p)):
                if table.HasColumns(path, columns, encoding=p.encoding):
                    return columns
    return []


def _ParseMessages(cell: str) -> list[Turn]:
    try:
        messages = json.loads(cell)
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        raise DataError(
            'messages must be a list of turns such as {"role": "user", "content": "Hi"}.'
        )
    return [_CheckedTurn(turn, f"turn {number}") for number, turn in enumerate(messages, 1)]


def _CheckedTurn(turn: dict[str, Any], name: str) -> Turn:
    role, content = turn.get("role"), turn.get("content")
    if role not in _ROLES:
        found = "no role" if role is None else f"the role {role!r:.40}"
        raise DataError(f"{name} has {found}. Give it one of {', '.join(_ROLES)}.")
    for field in filter(turn.get, _UNREAD_FIELDS):
        raise DataError(
            f"{name} has {field}, but only its content is read. Write it into that, or remove it."
        )
    if str(turn.get("weight")) not in ("None", "1", "1.0"):
        raise DataError(f"{name} has a weight, but all answers count alike. Remove it.")
    if not isinstance(content, str):
        raise DataError(f"{name} needs a content that is text.")
    if role == "assistant" and not content.strip():
        raise DataError(f"{name} is an empty answer.")
    if content.encode(errors="replace").decode() != content:
        raise DataError(f"{name} has an escape for half a character. The text was cut; mend it.")
    return {"role": role, "content": content}
