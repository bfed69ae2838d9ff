"""Words the errors for modules, names and methods that Lingvo has and lingo leaves out."""

from __future__ import annotations

import configparser
import fnmatch
import functools
import inspect
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lingo.errors import Suggest, UserError

NAMES = Path(__file__).with_name("lingvo") / "left_out_names.ini"
ADVICE = NAMES.with_name("left_out_advice.ini")

_CALLED_IN_FPROP = {
    "AttenProbs",
    "ComputeAndUpdateMoments",
    "DenseWeights",
    "GetCurrentMoments",
    "ProcessProjectionVec",
    "ShapedAttention",
    "SimpleLogits",
    "StreamStepAddSkipConnection",
}
"""Public methods that Lingvo's layers use themselves, as they do their private ones."""

_accepted: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that `RefuseUncalledOverrides` has passed, and need not read for each instance."""


@functools.cache
def Names() -> list[str]:
    """Each module, name or method that is left out, by its path below `lingo`."""
    listed = _Read(NAMES, "left out")
    return [
        f"{parent}.{name}".removeprefix("lingo.")
        for parent, names in listed.items()
        for name in names.split()
    ]


def _Read(path: Path, section: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, delimiters=["="])
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    parser.read_string(path.read_text("utf-8"))
    return dict(parser[section])


def Advice() -> dict[str, str]:
    """Maps space-separated patterns of left-out paths to advice on what to use instead."""
    return {key: " ".join(text.split()) for key, text in _Read(ADVICE, "advice").items()}


def Explanation(path: str) -> str | None:
    """Returns the message for a left-out path such as `lingo.core.program`, or else None."""
    below = path.removeprefix("lingo.")
    if below == path or below not in Names():
        return None
    advice = next(
        text
        for patterns, text in Advice().items()
        if any(fnmatch.fnmatchcase(below, pattern) for pattern in patterns.split())
    )
    return f"{path} is a part of Lingvo that lingo leaves out. {advice}"


@functools.cache
def _OwnersOf(name: str) -> list[str]:
    return [path.removesuffix(f".{name}") for path in Names() if path.endswith(f".{name}")]


def ExplanationOfMethod(cls: type, name: str) -> str | None:
    """Returns the message for a method that only Lingvo's version of `cls` has, or else None."""
    if name.startswith("__"):
        return None
    bases = {base.__name__ for base in cls.__mro__}
    for owner in _OwnersOf(name):
        is_namesake = owner.rpartition(".")[2] in bases  # Asked first, since it imports nothing.
        if is_namesake and pkgutil.resolve_name(f"lingo.{owner}") in cls.__mro__:
            return Explanation(f"lingo.{owner}.{name}")
    return None


def UncalledOverrides(cls: type, is_hook: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
    """The methods of a user's class that Lingvo would call, and that nothing calls here.

    Yields:
        Each method's name, as `Class.method`, and its explanation.
    """
    user_classes = [base for base in cls.__mro__ if not base.__module__.startswith("lingo.")]
    inherited = [base for base in cls.__mro__ if base not in user_classes]
    members = [(base, name, _CodeOf(x)) for base in user_classes for name, x in vars(base).items()]
    for base, name, code in members:
        if not (code and is_hook(name)) or any(name in vars(x) for x in inherited):
            continue
        if not (explanation := ExplanationOfMethod(cls, name)):
            continue
        if not any(x and other != name and _Mentions(x, name) for _, other, x in members):
            yield f"{base.__name__}.{name}", explanation


def RefuseUncalledOverrides(cls: type) -> None:
    """Refuses a layer or a builder that overrides a part of the computation that lingo lacks."""
    if cls in _accepted:
        return
    overrides = UncalledOverrides(cls, lambda x: x.startswith("_") or x in _CALLED_IN_FPROP)
    for method, explanation in overrides:
        raise UserError(
            f"Nothing would call {method}, so move its work into a method that lingo has, such as "
            f"FProp. {explanation}"
        )
    _accepted.add(cls)


def _CodeOf(member: Any) -> types.CodeType | None:
    """Returns the code object of a method or property, unwrapping its decorators."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    if not inspect.isroutine(member):
        return None
    return getattr(inspect.unwrap(member), "__code__", None)


def _Mentions(code: types.CodeType, name: str) -> bool:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return name in code.co_names or any(_Mentions(x, name) for x in inner)


class ExplainsMethods(type):
    """The metaclass of layers, builders and Params, which explains the methods that they lack."""

    if not TYPE_CHECKING:  # Hidden, or type checkers would take any misspelt name for a real one.

        def __getattr__(cls, name):
            unknown = f"type object {cls.__name__!r} has no attribute {name!r}"
            raise AttributeError(ExplanationOfMethod(cls, name) or unknown)


def ExplainIn(module_name: str) -> None:
    """Gives a module a `__getattr__` that explains the names that only Lingvo's version has."""
    module = sys.modules[module_name]

    def Missing(name: str) -> NoReturn:
        if name.startswith("_"):  # The import system and many libraries ask for such names.
            raise AttributeError(f"{module_name} has no attribute {name!r}.")
        suggestion = Suggest(name, getattr(module, "__all__", vars(module)))
        unknown = f"{module_name} has no attribute {name!r}.{suggestion}"
        raise AttributeError(Explanation(f"{module_name}.{name}") or unknown)

    attributes: dict[str, Any] = vars(module)
    attributes["__getattr__"] = Missing
