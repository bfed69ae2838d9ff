"""Marks: the words in a file's or folder's name that say which set it belongs to."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lingo.errors import DataError

TRAIN, DEV, TEST = "train", "dev", "test"

_WORDS_OF_SET = {
    TRAIN: "train|training",
    DEV: "dev|devel|development|val|valid|validation|eval|evaluation",
    TEST: "test|testing|tst|devtest|holdout|heldout",
}
_EVERYDAY_WORDS = frozenset({"development", "evaluation", "testing"})
_MARKS = {
    split: re.compile(f"(news)?({words})((set|data|split|image|file|text)s?)?")
    for split, words in _WORDS_OF_SET.items()
}


@functools.lru_cache(maxsize=4096)
def InName(name: str) -> frozenset[str]:
    """The sets that the words of one name stand for.

    >>> [sorted(InName(name)) for name in ("wiki.valid.tokens", "myTestSet2", "contest")]
    [['dev'], ['test'], []]
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[^\W\d_]+", spaced.casefold())
    return frozenset(split for split, mark in _MARKS.items() if any(map(mark.fullmatch, words)))


def MayBeTitle(name: str) -> bool:
    """Whether a name that stands for a set reads as a document's title.

    That is so if it is a phrase, unlike `test set`, or if its mark is a word of everyday prose.

    >>> [MayBeTitle(x) for x in ("The Test of Time.txt", "development.md", "wiki.valid.tokens")]
    [True, True, False]
    """
    words = _WordsOfStem(name)
    is_phrase = " " in name and not any(mark.fullmatch("".join(words)) for mark in _MARKS.values())
    return is_phrase or len(words) > 3 or not _EVERYDAY_WORDS.isdisjoint(words)


def OtherWords(name: str) -> tuple[str, ...]:
    """The words of a name, without those that stand for a set.

    >>> OtherWords("tiny_stories_train_00.txt")
    ('tiny', 'stories')
    """
    return tuple(word for word in _WordsOfStem(name) if not InName(word))


def _WordsOfStem(name: str) -> list[str]:
    """The words before a name's first full stop, in lower case."""
    return re.findall(r"[^\W\d_]+", name.partition(".")[0].casefold())


def Of(names: Iterable[str], what: object) -> str | None:
    """Returns the set that the names along a path stand for, or None.

    Raises a DataError about `what` if it is unclear which of two sets they mean.
    """
    found = {split: name for name in names for split in sorted(InName(name))}
    if TRAIN not in found and len(set(found.values())) > 1:
        # `dev/newstest2013` is held out either way, and its folder says how.
        return next(iter(found))
    if len(found) > 1:
        readings = " or ".join(f"{split} (by the name {name!r})" for split, name in found.items())
        raise DataError(f"{what} could belong to {readings}. Rename it, so that one set is named.")
    return next(iter(found), None)


def AreShards(paths: Iterable[Path]) -> bool:
    """Whether files or folders have the same name, apart from its numbers."""
    return len({re.sub(r"[\d\W_]+", "", path.name.casefold()) for path in paths}) <= 1


def RefuseUnlessShards(paths: Sequence[Path], role: str) -> None:
    """Refuses several paths for one `role` unless they are shards, as they may be versions."""
    for other in paths:
        if not AreShards([paths[0], other]):
            raise DataError(
                f"{paths[0]} and {other} could each be {role}. Join them, or move one away."
            )


def CountShared(paths: Sequence[Sequence[str]]) -> int:
    """How many names at the start all the paths have in common.

    >>> CountShared([("data", "train"), ("data", "test")])
    1
    """
    columns = zip(*paths, strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, columns)))
