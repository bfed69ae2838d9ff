"""Parses `--sweep`, which lists the values to try for each param."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable

from lingo.core.params import hints, settings, values
from lingo.errors import UserError

_RANGE = re.compile(r"(log\s+)?(\S+?)\s*\.\.\s*(\S+)")


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. They are integers if both ends are."""

    low: float
    high: float
    is_log: bool


Space = dict[str, list[str] | Range]
"""For each key, its choices, as the texts of overrides, or its range."""


def Parse(texts: Iterable[str]) -> Space:
    """Reads `key: [a, b]`, `key: low..high` and `key: log low..high`, split by `;` or lines.

    >>> Parse(["a: [(1, 2), 'x,y']; b: log 1e-3..1"])
    {'a': ['(1, 2)', "'x,y'"], 'b': Range(low=0.001, high=1.0, is_log=True)}
    """
    space: Space = {}
    for setting in (x for text in texts for x in settings.Split(text, "--sweep")):
        if setting.key in space:
            raise UserError(f"--sweep has {setting.key} twice. List all its values once.")
        try:
            space[setting.key] = _Axis(setting.text)
        except hints.TypeMismatch:
            raise UserError(
                f"--sweep gives {setting.key} {setting.text[:80]!r}. Write choices as [0.1, 0.3], "
                "or a rising range as 1..8, 0.0..0.5 or, above zero, log 1e-4..1e-2."
            ) from None
    if not space:
        raise UserError("Say what to vary, as in --sweep='train.learning_rate: [0.001, 0.01]'.")
    return space


def _Axis(text: str) -> list[str] | Range:
    """Parses one key's values: a list of choices, or a range such as `log 1e-4..1e-2`."""
    if text.startswith("[") or not (match := _RANGE.fullmatch(text)):
        choices = list(dict.fromkeys(values.SplitList(text)))
        if not choices:
            raise hints.TypeMismatch
        return choices
    is_log, ends = bool(match[1]), match.groups()[1:]
    kind = int if all(re.fullmatch(r"-?\d+", end) for end in ends) else float
    low, high = (kind(values.Parse(end, kind)) for end in ends)
    if not (-math.inf < low < high < math.inf) or (is_log and low <= 0):
        raise hints.TypeMismatch
    return Range(low, high, is_log)
