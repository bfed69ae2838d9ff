"""The errors that lingo raises on purpose, and helpers that word them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

__all__ = ["DataError", "DatasetError", "RunError", "UserError"]

BAD_INPUT = "Bad input:"
"""The prefix that marks a graph's assertion as a user's mistake, like a `UserError`."""


class UserError(ValueError):
    """A mistake that the user can mend. The message names the file or param, and the cure.

    The command line prints the message alone and exits with status 2.
    """

    if not TYPE_CHECKING:
        __init__ = Exception.__init__  # This tells AutoGraph that it may re-raise the type.


class DataError(UserError):
    """A data file is missing, damaged or not what the model reads."""


class DatasetError(UserError):
    """A registered model has no such data set."""


class GetAllDatasetParamsNotImplementedError(NotImplementedError):
    """A registered model has a method for each data set, and no `GetAllDatasetParams`."""


class RunError(RuntimeError):
    """A run failed for a reason that the message explains in full: a full disk, a divergence.

    The command line prints the message alone and exits with status 1.
    """


def NamingFiles(error: Exception, files: Sequence[str]) -> str:
    """Returns an error's message, prefixed with the first file unless it names one of the files.

    >>> NamingFiles(DataError("it is empty."), ["in/a.csv"])
    'in/a.csv: it is empty.'
    """
    is_named = not files or any(PurePath(file).name in str(error) for file in files)
    return str(error) if is_named else f"{files[0]}: {error}"


def Suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the choices nearest to `word`, or "" if none is near.

    A dotted choice that ends in the same name is nearer than one that is only spelt alike.

    >>> Suggest("learning_rat", ["train.learning_rate", "train.max_steps"])
    ' Did you mean train.learning_rate?'
    """

    def Tail(name: str) -> str:
        return name.rpartition(".")[2].lower()

    def Likeness(a: str, b: str) -> float:
        return difflib.SequenceMatcher(None, a, b).ratio()

    scores = {
        choice: (Likeness(Tail(word), Tail(choice)), Likeness(word.lower(), choice.lower()))
        for choice in choices
    }
    near = {choice: sum(score) for choice, score in scores.items() if max(score) >= 0.7}
    if not near:
        return ""
    best = sorted(near, key=lambda choice: (-near[choice], choice))[:3]
    return f" Did you mean {' or '.join(c for c in best if near[c] > near[best[0]] - 0.1)}?"
