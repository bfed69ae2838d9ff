"""Formats a param's value as text, and parses text by the param's type without running it."""

from __future__ import annotations

import decimal
import enum
import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from lingo.core.params import hints, symbols
from lingo.core.params.hints import TypeMismatch
from lingo.core.params.nested_map import NestedMap

QUOTED = (
    r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|"""
    r"\u2018[^\u2018\u2019]*+\u2019|\u201c[^\u201c\u201d]*+\u201d"
)
"""A quoted string. Word processors curl the quotes."""

_TOKEN = re.compile(rf"\s*({QUOTED}|[][(){{}},:]|[^][(){{}},:]+)", re.DOTALL)
_ESCAPE = re.compile(r"""\\([\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})""")
# "000" is the tail of a number with a thousands separator, which must not pass for two numbers.
_NUMBER = re.compile(
    r"(?!0\d\d$)[-+\u2212]?((\d[\d_]{0,400}+(\.\d*+)?|\.\d++)(e[-+\u2212]?\d{1,3})?|inf|infinity)",
    re.IGNORECASE | re.ASCII,
)
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_MAX_DEPTH = 32
_NONE = ("none", "nonetype", "null")
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "off", "0"], False
)
_FROM_LITERAL: dict[Any, Callable[[Any], Any]] = {
    np.ndarray: np.array,
    NestedMap: NestedMap.FromNestedDict,
}

# Text that is split at its brackets and commas but has no types yet: a word, with any quotes, or a
# container of such nodes.
_Node = str | list[Any] | tuple[Any, ...] | dict[Any, Any]


def Format(value: Any) -> str:
    """The value as it stands in `params.txt`, on one line."""
    return "NoneType" if value is None else _FormatItem(value)


def _FormatItem(value: Any) -> str:
    """Formats a value as text that is the same in every process. Strings are quoted."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    for kind, codec in hints.CODECS.items():
        if isinstance(value, kind):
            return codec.encode(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, list):
        return f"[{', '.join(map(_FormatItem, value))}]"
    if isinstance(value, tuple):
        trailing_comma = "," if len(value) == 1 else ""
        return f"({', '.join(map(_FormatItem, value))}{trailing_comma})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_FormatItem(k)}: {_FormatItem(v)}' for k, v in value.items())}}}"
    if isinstance(value, (set, frozenset)) and value:  # Their own order differs in every process.
        return f"{{{', '.join(sorted(map(_FormatItem, value)))}}}"
    if callable(value) and hasattr(value, "__qualname__"):
        return symbols.Name(value)
    if isinstance(value, str):
        return str.__repr__(value)
    # An address would differ in every process, and show as a change on resume.
    return " ".join(re.sub(r" at 0x[0-9a-f]+", "", repr(value)).split())


def Parse(text: str, hint: Any) -> Any:
    """Reads `text` as a value of the type `hint`, or raises TypeMismatch.

    >>> Parse("no", bool), Parse("1e3", int), Parse("5, 5", tuple[int, int])
    (False, 1000, (5, 5))
    """
    text = text.strip()
    readings: list[_Node] = [text]
    try:
        items = _ReadItems(_TOKEN.findall(text)[::-1], closer=None, depth=0)
    except TypeMismatch:
        items = None
    if isinstance(items, list) and len(items) == 1 and not isinstance(items[0], str):
        # A bare string may look like a list, but only a field that takes no list reads it so.
        takes_list = hint is Any or any(
            hints.Container(option) or option in _FROM_LITERAL
            for option in hints.Alternatives(hint)
        )
        readings = items if takes_list else readings
    elif items is not None and text and hint is not Any:
        readings.append(items)  # Brackets may be left off.
    for node in readings:
        try:
            return hints.Check(_Convert(node, hint), hint)
        except TypeMismatch:
            continue
    raise TypeMismatch


def SplitList(text: str) -> list[str]:
    """Splits `[a, b]` into the text of each item. Raises TypeMismatch if `text` is not a list."""
    tokens = _TOKEN.findall(text.strip())
    if tokens[:1] != ["["]:
        raise TypeMismatch
    items, depth = [""], 0
    for index, token in enumerate(tokens, 1):
        depth += (token in _CLOSERS) - (token in _CLOSERS.values())
        if (depth == 0) != (index == len(tokens)):
            raise TypeMismatch
        if (token, depth) == (",", 1):
            items.append("")
        elif 1 < index < len(tokens):
            items[-1] += f"{token} " if token == "," else token
    return [item.strip() for item in items if item.strip()]


def ParseKey(text: str) -> Any:
    """Parses a dict's key as a number, a bool or None if it looks like one, or else as a string."""
    try:
        return _ConvertWord(text, _LiteralType(text) or str)
    except TypeMismatch:
        return text


def _ReadItems(tokens: list[str], closer: str | None, depth: int) -> list[Any] | dict[Any, Any]:
    """Pops comma-separated items, or `key: value` pairs, up to and including `closer`."""

    def Peek() -> str | None:
        return tokens[-1] if tokens else None

    items, pairs = [], {}
    while Peek() != closer:
        node = _ReadNode(tokens, depth)
        if Peek() == ":" and isinstance(node, str):
            tokens.pop()
            pairs[node] = _ReadNode(tokens, depth)
        else:
            items.append(node)
        if Peek() == ",":
            tokens.pop()
        elif Peek() != closer:
            raise TypeMismatch
    if closer:
        tokens.pop()
    if (items and closer == "}") or (pairs and closer != "}"):
        raise TypeMismatch
    return pairs if closer == "}" else items


def _ReadNode(tokens: list[str], depth: int) -> _Node:
    if not tokens or tokens[-1] in tuple("])},:") or depth > _MAX_DEPTH:
        raise TypeMismatch
    token = tokens.pop()
    if token not in _CLOSERS:
        return token.strip()
    items = _ReadItems(tokens, _CLOSERS[token], depth + 1)
    return tuple(items) if token == "(" else items


def _Convert(node: _Node, hint: Any) -> Any:
    """Converts a word, or a container of words, to the type `hint`, or raises TypeMismatch."""
    if len(hints.Alternatives(hint)) > 1:
        # The type that a word looks like goes first. Any word is a string, so strings come last.
        literal_type = _LiteralType(node) if isinstance(node, str) else type(node)
        for option in sorted(
            get_args(hint), key=lambda o: (_BaseType(o) is not literal_type, o is str)
        ):
            try:
                return hints.Check(_Convert(node, option), option)
            except TypeMismatch:
                continue
        raise TypeMismatch
    if get_origin(hint) is Annotated:
        return _Convert(node, get_args(hint)[0])
    if isinstance(node, str):
        return _ConvertUntyped(node) if hint is Any else _ConvertWord(node, hint)
    if hint in _FROM_LITERAL:
        literal = _Convert(node, Any)
        try:
            return _FROM_LITERAL[hint](literal)
        except ValueError:
            raise TypeMismatch from None
    hint = type(node) if hint is Any else hint
    if not hints.Container(hint) or isinstance(node, dict) != (hints.Container(hint) is dict):
        raise TypeMismatch
    if isinstance(node, dict):
        key_hint, value_hint = get_args(hint) or (Any, Any)
        return {_Convert(k, key_hint): _Convert(v, value_hint) for k, v in node.items()}
    return type(node)(map(_Convert, node, hints.ItemHints(hint, len(node))))


def _BaseType(hint: Any) -> Any:
    """Returns the plain type behind `hint`, such as `int` for `Size` or `list` for `list[str]`."""
    if get_origin(hint) is Annotated:
        return _BaseType(get_args(hint)[0])
    if get_origin(hint) is Literal:
        return type(get_args(hint)[0])
    return hints.Container(hint) or hint


def _LiteralType(word: str) -> type | None:
    """Returns the type that `word` is a literal of, or None for an unquoted word."""
    if word.lower() in _NONE:
        return type(None)
    if word.lower() in ("true", "false"):
        return bool
    if _NUMBER.fullmatch(word):
        return float if re.search("[.ei]", word, re.IGNORECASE) else int
    return str if re.fullmatch(QUOTED, word, re.DOTALL) else None


def _ConvertWord(word: str, hint: Any) -> Any:
    """Parses one word, which may be quoted, as the type `hint`, or raises TypeMismatch."""
    quoted = re.fullmatch(QUOTED, word, re.DOTALL)
    text = _ESCAPE.sub(_Unescape, word[1:-1]) if quoted else word
    if hint is str:
        if not quoted and word.startswith(("'", '"')):
            raise TypeMismatch
        return text
    if hint is type(None) and word.lower() in _NONE:
        return None
    if hint is bool and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if hint in (int, float) and _NUMBER.fullmatch(text):
        return _Number(text, hint)
    if get_origin(hint) is Literal:
        for choice in get_args(hint):
            if str(choice).lower() == text.lower():
                return choice
    if hint in hints.CODECS and (name := re.fullmatch(r"(?:\w++\.)?(\w++)", text)):
        return name[1].lower()  # People write tf.float32 too.
    if isinstance(hint, enum.EnumType) and text.rpartition(".")[2] in hint.__members__:
        return hint.__members__[text.rpartition(".")[2]]
    if hints.IsCallable(hint) and text.startswith(symbols.PREFIX):
        return symbols.Resolve(text)
    raise TypeMismatch


def _Number(text: str, kind: type) -> int | float:
    number = decimal.Decimal(text.replace("_", "").replace("\u2212", "-"))  # Exact for large seeds.
    if kind is int and number.is_finite() and number == number.to_integral_value():
        return int(number)
    if number.is_finite() and math.isinf(float(number)):
        raise TypeMismatch
    return float(number)


def _Unescape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if code[1:] else {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)


def _ConvertUntyped(word: str) -> Any:
    """Parses a word for a field that has no declared type, inferring the type from the word."""
    if literal_type := _LiteralType(word):
        return _ConvertWord(word, literal_type)
    if word.startswith(symbols.PREFIX):
        return symbols.Resolve(word)
    for kind, codec in hints.CODECS.items():
        try:
            if codec.encode(value := hints.Check(_ConvertWord(word, kind), kind)) == word:
                return value
        except TypeMismatch:
            continue
    return _ConvertWord(word, str)


def HintFor(value: Any) -> Any:
    """Returns the type by which to parse text for a field that `Define` made with `value`."""
    if isinstance(value, bool):
        return bool | None
    if isinstance(value, (int, float)):
        return (int | float | None) if isinstance(value, int) else (float | None)
    for kind in (*_FROM_LITERAL, str, list, tuple, dict, *hints.CODECS):
        if isinstance(value, kind):
            return kind | None
    return type(value) if isinstance(value, enum.Enum) else Any
