"""Reads conversations from tables: a column of `messages`, or prompts and their completions."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lingo.core.data.catalogue import Example, Listing, Origin
from lingo.core.data.catalogue.examples import Key, Normalized
from lingo.core.data.readers import Column, Row, folders, table
from lingo.core.pretrained.chat import Turn
from lingo.errors import DataError

MESSAGES = Column("messages", ("conversations", "conversation"), holds_json=True)
_INSTRUCTION = Column("instruction", keeps_spaces=True)
_OUTPUT = Column("output", ("response",), keeps_spaces=True)
_INPUT = Column("input", optional=True, may_be_blank=True, keeps_spaces=True)
_CONTEXT = Column("context", optional=True, may_be_blank=True, keeps_spaces=True)
_SYSTEM = Column(
    "system",
    ("system_prompt", "system_message"),
    optional=True,
    may_be_blank=True,
    keeps_spaces=True,
)
_HISTORY = Column("history", optional=True, may_be_blank=True, holds_json=True)
_TOOLS = Column("tools", optional=True, may_be_blank=True, holds_json=True)
_LABEL = Column("label", optional=True, may_be_blank=True, holds_json=True)

_ROLES = {"system": "system", "user": "user", "assistant": "assistant"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_UNREAD_FIELDS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
"""Parts of a turn that the model would not be shown, although they change what it should learn."""
_WEIGHT_FIELDS = ("weight", "train", "loss", "loss_mask")
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]""")


def AreIn(p: Any) -> bool:
    """Whether the `data_dir` of an input with these params holds conversations."""
    location = Path(p.data_dir).expanduser()
    files = map(Path, folders.Walk(location)) if location.is_dir() else [location]
    return any(_ColumnsOf(path, p) for path in files)


def List(listing: Listing) -> Iterator[tuple[Origin, Example]]:
    """Yields each conversation. Its last answer is the label, and the turns before it the text.

    The text is JSON. Any turns after the last answer are dropped.
    """
    columns = _CommonColumns(listing.files, listing.params)
    for origin, row in listing.Rows(WithOptional(columns, listing.params)):
        with listing.CollectingFaults():
            turns = TurnsOfRow(row, columns)
            while turns and turns[-1]["role"] != "assistant":
                turns.pop()
            _CheckAnswers(row, columns, turns)
            before = json.dumps(turns[:-1], ensure_ascii=False)
            yield origin, Example(text=before, label=turns[-1]["content"])


def TurnsOfExample(example: Example) -> list[Turn]:
    return [*json.loads(example.text), {"role": "assistant", "content": example.label}]


def SharedSystemPrompt(examples: Iterable[Example]) -> str | None:
    """Returns the system prompt with which nine in ten conversations start, if there is one."""
    firsts = (TurnsOfExample(example)[0] for example in examples)
    counts = collections.Counter(x["content"] if x["role"] == "system" else None for x in firsts)
    [(prompt, count)] = counts.most_common(1)
    return prompt if count >= 0.9 * counts.total() else None


def FindCopies(examples: Iterable[Example]) -> Iterator[tuple[int, int]]:
    """Yields the positions of conversations that differ only in having the commonest system prompt.

    That prompt may become the template's default, and the two are then the same to the model.
    """
    positions: dict[str | None, dict[int, int]] = collections.defaultdict(dict)
    for position, example in enumerate(examples):
        if not example.label:  # It is running text, which a warm start's source may have read.
            continue
        turns = json.loads(example.text)
        system = turns.pop(0)["content"] if turns[0]["role"] == "system" else None
        positions[system][Key(Normalized(json.dumps(turns, ensure_ascii=False)))] = position
    without_prompt = positions.pop(None, {})
    with_usual_prompt = max(positions.values(), key=len, default={})
    for key in without_prompt.keys() & with_usual_prompt.keys():
        yield without_prompt[key], with_usual_prompt[key]


def PromptColumn(path: Path, p: Any, encoding: str | None) -> Column:
    """The column of a table that holds what the model is to reply to."""
    wanted = Column(p.prompt_column, fallbacks=("prompt",), keeps_spaces=True)
    choices = [MESSAGES, wanted, Column(p.prompt_column, holds_json=True), _INSTRUCTION]
    return next((x for x in choices if table.HasColumns(path, [x], encoding=encoding)), wanted)


def WithOptional(columns: list[Column], p: Any) -> list[Column]:
    """Returns `columns` with the optional ones that affect a conversation, such as `system`."""
    optional = [_SYSTEM, _TOOLS, _LABEL]
    if not columns[0].holds_json:
        optional += [_INPUT, _CONTEXT, _HISTORY]
    taken = [p.prompt_column, p.completion_column]
    return [*columns, *(column for column in optional if not column.Candidates(taken))]


def _OptionalCell(row: Row, columns: list[Column], optional: Column) -> str:
    """Returns a row's cell in an optional column, or "" if one of `columns` has taken its name."""
    is_taken = any(column.name == optional.name for column in columns)
    return "" if is_taken else row.cells.get(optional.name, "")


def TurnsOfRow(row: Row, columns: list[Column]) -> list[Turn]:
    """The conversation in a row, whose `columns` hold turns, or a prompt and any completion."""
    if _OptionalCell(row, columns, _TOOLS) not in ("", "[]"):
        raise DataError(
            f"{row.where}: the conversation has tools, which the model would not be shown. "
            "Describe them in its system turn, and remove the field."
        )
    read_turns = _ListedTurns if columns[0].holds_json else _TurnsOfTextColumns
    try:
        turns = read_turns(row, columns)
    except DataError as error:
        raise DataError(f"{row.where}: {error}") from None
    system = _OptionalCell(row, columns, _SYSTEM)
    if system and not any(turn["role"] == "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _Layouts(p: Any) -> list[list[Column]]:
    """The columns in which a table may have conversations, the likeliest first."""
    names = p.prompt_column, p.completion_column
    texts = [Column(name, keeps_spaces=True) for name in names]
    lists = [Column(name, holds_json=True) for name in names]
    return [[MESSAGES], texts, lists, [_INSTRUCTION, _OUTPUT]]


def _ColumnsOf(path: Path, p: Any) -> list[Column]:
    """The columns in which a file has conversations. There are none if it is of another kind."""
    with contextlib.suppress(DataError):  # The listing names the faults of the files that it reads.
        if table.HoldsRows(path, encoding=p.encoding):
            for columns in _Layouts(p):
                if table.HasColumns(path, columns, encoding=p.encoding):
                    return columns
    return []


def _CommonColumns(files: Iterable[Path], p: Any) -> list[Column]:
    """Returns the columns that hold the conversations, which must be the same in every file."""
    found = {tuple(columns): path for path in files if (columns := _ColumnsOf(path, p))}
    if len(found) > 1:
        each = (f"{path} has {_Describe(columns)}" for columns, path in found.items())
        raise DataError(f"{', but '.join(each)}. Save all the conversations in one of these forms.")
    return list(next(iter(found), _Layouts(p)[1]))


def _Describe(columns: Sequence[Column]) -> str:
    names = " and ".join(column.name for column in columns)
    return f"{names} as lists of turns" if columns[-1].holds_json and len(columns) > 1 else names


def _CheckAnswers(row: Row, columns: list[Column], turns: list[Turn]) -> None:
    if len(turns) < 2:
        raise DataError(
            f"{row.where}: the conversation has no answer to learn from. It needs a turn of the "
            "role assistant, after at least one other."
        )
    for number, turn in enumerate(turns, 1):
        if turn["role"] == "assistant" and not turn["content"].strip():
            raise DataError(f"{row.where}: turn {number} is an empty answer.")
    if _OptionalCell(row, columns, _LABEL).lower() == "false":
        raise DataError(
            f"{row.where}: its label is false, as for an answer to avoid, but every answer is "
            "learned. Remove the row, or the label."
        )


def _TurnsOfTextColumns(row: Row, columns: list[Column]) -> list[Turn]:
    """Returns the turns of a row that has a prompt, and perhaps a completion, as plain text."""
    texts = [row.cells[column.name] for column in columns]
    if _TURNS_AS_TEXT.match(texts[0]):
        raise DataError(
            f"the {columns[0].name} is a list of turns that was saved as text. Save the table as "
            "JSON Lines, with lists in every row or in none."
        )
    # Input and context are appended, unless a prompt holds them already. An instruction never does.
    full_prompt = "" if columns[0].name == _INSTRUCTION.name else texts[0]
    for column in (_INPUT, _CONTEXT):
        more = _OptionalCell(row, columns, column)
        if more.strip() and not _HoldsAsWords(full_prompt, more.strip()):
            texts[0] += f"\n\n{more}"
    earlier = _EarlierTexts(_OptionalCell(row, columns, _HISTORY))
    roles = zip(itertools.cycle(("user", "assistant")), earlier + texts)
    turns = [{"role": role, "content": text} for role, text in roles]
    return [_CheckedTurn(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]


def _HoldsAsWords(prompt: str, part: str) -> bool:
    """Whether `part` is in `prompt`, and not just within a word or number, as 5 is in 15."""
    start = prompt.find(part)
    while start >= 0:
        end = start + len(part)
        if not (prompt[start - 1 : start].isalnum() or prompt[end : end + 1].isalnum()):
            return True
        start = prompt.find(part, start + 1)
    return False


def _EarlierTexts(history: str) -> list[Any]:
    """Returns the questions and answers of a `history`, which LLaMA-Factory's tables have."""
    try:
        pairs = json.loads(history or "[]")
    except (ValueError, RecursionError):
        pairs = None
    if not isinstance(pairs, list) or not all(isinstance(x, list) and len(x) == 2 for x in pairs):
        raise DataError(
            'history must list the earlier turns in pairs, as [["Hi", "Hello"]]. If it holds '
            "something else, rename it."
        )
    return [text for pair in pairs for text in pair]


def _ListedTurns(row: Row, columns: list[Column]) -> list[Turn]:
    """Returns the turns of a row whose columns hold JSON lists of them."""
    turns = []
    for column in columns:
        try:
            listed = json.loads(row.cells[column.name])
        except (ValueError, RecursionError):
            listed = None
        if not isinstance(listed, list) or not all(isinstance(x, dict) for x in listed):
            example = '{"role": "user", "content": "Hi"}'
            raise DataError(f"{column.name} must be a list of turns such as {example}.")
        turns += listed
    return [_CheckedTurn(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]


def _CheckedTurn(turn: dict[str, Any], name: str) -> Turn:
    """Returns a turn's role and text. Raises DataError if it has parts that would be lost."""
    given, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not (role := (_ROLES | _SHAREGPT_ROLES).get(str(given))):
        found = "no role" if given is None else f"the role {given!r:.40}"
        raise DataError(f"{name} has {found}. Give it one of {', '.join(_ROLES)}.")
    for field in _UNREAD_FIELDS:
        if turn.get(field):
            raise DataError(
                f"{name} has {field}, but only its content is read. Write it into that, or remove "
                "it."
            )
    for field in _WEIGHT_FIELDS:
        if role == "assistant" and str(turn.get(field)) not in ("None", "True", "1", "1.0"):
            raise DataError(f"{name} has the key {field}, but all answers count alike. Remove it.")
    if isinstance(content, list) and all(map(_IsTextPart, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f"{name} needs a content that is text.")
    if content.encode(errors="replace").decode() != content:
        raise DataError(f"{name} has an escape for half a character. The text was cut; mend it.")
    return {"role": role, "content": content}


def _IsTextPart(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
