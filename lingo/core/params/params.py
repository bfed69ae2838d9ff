"""Params: a tree of typed, documented settings."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias, TypeVar

from lingo.core import left_out
from lingo.core.params import hints, keys, lingvo_options, origins, trees, values
from lingo.core.params import text as text_form
from lingo.core.params.errors import ParamNameError, ParamsError, ParamTypeError
from lingo.core.params.fields import Field, ParamsMeta
from lingo.core.params.settings import OverrideUsage
from lingo.errors import Suggest

_P = TypeVar("_P", bound="Params")

UnusedParams: TypeAlias = Iterator[tuple[list[str], str]]
"""Yields `(keys, reason)`: params that have no effect, and a sentence that says why."""


class Params(metaclass=ParamsMeta):
    """A group of settings. Subclasses declare theirs as annotated fields.

    >>> class Beam(Params):
    ...     width: hints.Size = 4
    ...     '''How many hypotheses to keep.'''
    >>> Beam().Set(width=8).ToText()
    'width : 8\\n'

    A value is checked when it is assigned. A field whose default is outside its own type, such as
    a `Size` of 0 or `REQUIRED`, must be set before use.

    The Lingvo options that a class lacks are listed in `core/lingvo/`. Each may be read, and set
    to its default. Any other value is refused, unless the option cannot change a result.

    A subclass may set these. `_ALIASES` maps another spelling of a key prefix to the real one.
    `_IN_OLDER_RUNS` maps a param to the value that reproduces what lingo did before the param
    existed, for runs of that time. `_OMITTED_IF_DEFAULT` names rare params that `ToText` writes
    only once they are changed. `_UnusedParams` names the params that have no effect.
    """

    _ALIASES: ClassVar[dict[str, str]] = {}
    _IN_OLDER_RUNS: ClassVar[dict[str, Any]] = {}
    _OMITTED_IF_DEFAULT: ClassVar[tuple[str, ...]] = ()

    def __init__(self, /, **settings: Any) -> None:
        fields = type(self)._class_fields
        self._fields = fields
        self._values = {name: trees.Copy(field.initial) for name, field in fields.items()}
        self._group_options: lingvo_options.Options | None = None
        self._ignored: dict[str, Any] = {}
        self._label = type(self).__qualname__.removesuffix(".Params")
        self._usages: dict[str, OverrideUsage] = {}
        self._origins: dict[str, str] = {}
        self._frozen = False
        self.Set(**settings)

    def Define(self, name: str, default_value: Any, description: str) -> None:
        """Adds a field of no declared type to this instance, as Lingvo's layers do."""
        self._CheckMutable(name)
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ParamNameError(f"{name!r} cannot name a param: use lower_case_words.")
        if name in self._values:
            raise ParamNameError(f"Parameter {name} is already defined in {self._label}.")
        self._fields = {**self._fields, name: Field(name, default_value, description=description)}
        self._values[name] = default_value

    def Set(self, /, **settings: Any) -> Self:
        """Sets fields, under plain or dotted keys, and returns these params."""
        for key, value in settings.items():
            holder, name = self._Locate(key)
            setattr(holder, name, value)
        return self

    def Get(self, key: str) -> Any:
        """The value under a key such as `"sub[0].name"`."""
        found = self
        for part in keys.Split(self._CanonicalKey(key)):
            found = _Child(found, part, key)
        return found

    def Delete(self, *names: str) -> Self:
        """Removes fields from this instance."""
        for key in names:
            holder, name = self._Locate(key)
            holder._CheckMutable(name)
            if name not in holder._values:
                holder._RaiseUnknown(name)
            del holder._values[name]
            holder._fields = {k: v for k, v in holder._fields.items() if k != name}
        return self

    def Copy(self) -> Self:
        """A deep copy that is not frozen. Leaves such as functions and arrays are shared."""
        copy = object.__new__(type(self))
        copied = {name: trees.Copy(value) for name, value in self._values.items()}
        vars(copy).update(vars(self), _values=copied, _usages=dict(self._usages), _frozen=False)
        copy._origins = dict(self._origins)
        copy._ignored = trees.Copy(self._ignored)
        return copy

    def Freeze(self) -> Self:
        """Makes these params read-only, with all the params, lists and dicts within them."""
        if not self._frozen:
            self._values = {name: _Freeze(value) for name, value in self._values.items()}
            self._frozen = True
        return self

    def IsImmutable(self) -> bool:
        return self._frozen

    def IterParams(self) -> Iterator[tuple[str, Any]]:
        """Yields `(name, value)` for each field."""
        return iter(list(self._values.items()))

    def GetKeys(self) -> list[str]:
        return sorted(self._values)

    def Visit(
        self,
        visit_fn: Callable[[str, Any], None],
        enter_fn: Callable[[str, Any], bool] | None = None,
        exit_fn: Callable[[str, Any], None] | None = None,
    ) -> None:
        """Calls `visit_fn(key, value)` for each leaf, within params, containers and dataclasses.

        If `enter_fn(key, container)` returns False, the container is treated as a leaf. Otherwise
        `exit_fn(key, container)` is called after its items have been visited.
        """
        trees.Visit("", self, visit_fn, enter_fn, exit_fn)

    def ToText(self) -> str:
        """One `dotted.key : value` line for each leaf, sorted: the form of `params.txt`."""
        return "".join(f"{key} : {text}\n" for key, text in _Lines(self, ""))

    def FromText(self, text: str) -> Self:
        """Sets what `text` states, in the form of `ToText`, and returns these params."""
        text_form.Load(self, text)
        return self

    def TextDiff(self, other: Params) -> str:
        """The leaves that differ: `>` marks this side's value and `<` the other's."""
        ours, theirs = dict(_Lines(self, "")), dict(_Lines(other, ""))
        return "".join(
            f"{mark} {key}: {side[key]}\n"
            for key in sorted(ours | theirs)
            if ours.get(key) != theirs.get(key)
            for mark, side in ((">", ours), ("<", theirs))
            if key in side
        )

    def Validate(self) -> None:
        """Raises ParamsError if a required field is unset. Templates are checked when built.

        From here on an overridden field counts as used, unless `_UnusedParams` names it. A field
        may be first read much later, as when a checkpoint is saved.
        """
        for name, value in self.IterParams():
            field = self._fields[name]
            try:
                hints.Check(value, field.hint)
            except hints.TypeMismatch:
                if not _Same(value, field.default):
                    self._RaiseTypeMismatch(name, value)
                raise ParamsError(
                    f"{self._label}.{name} is not set. Set it to {hints.Describe(field.hint)}."
                    f" {field.doc}".rstrip()
                ) from None
        self._UntrackUnusedParams()
        for name, value in self.IterParams():
            if isinstance(value, Params) and not isinstance(value, InstantiableParams):
                value.Validate()
            self._Use(name)

    def _UnusedParams(self) -> UnusedParams:
        """Yields the params that have no effect, given the others. Their overrides are refused.

        A key may be dotted. A key that holds Params stands for everything within them.
        """
        yield from ()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __len__(self) -> int:
        return len(self._values)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Params)
            and self._values.keys() == other._values.keys()
            and all(_Same(value, other._values[name]) for name, value in self._values.items())
        )

    def __copy__(self) -> Self:
        return self.Copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.Copy()

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __repr__(self) -> str:
        changed = (
            f"{name}={value!r}"
            for name, value in self._values.items()
            if name != "cls" and not _Same(value, self._fields[name].default)
        )
        return f"{type(self).__qualname__}({', '.join(changed)})"

    def __str__(self) -> str:
        return self.ToText()

    if not TYPE_CHECKING:  # Hidden, or type checkers would take any misspelt field for a real one.

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            if name in self._values:
                self._Use(name)
                return self._values[name]
            if name in self._ALIASES:
                return self.Get(name)
            return self._ReadOption(name)

        def __setattr__(self, name, value):
            if name.startswith("_"):
                object.__setattr__(self, name, value)
            elif name in self._ALIASES:
                self.Set(**{name: value})
            else:
                self._Assign(name, value)

    def _Assign(self, name: str, value: Any) -> None:
        """Checks a value against the param's type, stores it, and notes the line that set it."""
        self._CheckMutable(name)
        if name not in self._values:
            self._AssignOption(name, value)
            return
        field = self._fields[name]
        try:
            value = hints.Check(value, field.hint)
        except hints.TypeMismatch:
            if not _Same(value, field.default):
                self._RaiseTypeMismatch(name, value)
            value = trees.Copy(field.default)
        if name in self._usages and not _Same(value, self._values[name]):
            del self._usages[name]
        self._origins[name] = origins.Caller()
        self._values[name] = value

    def _WrittenParams(self) -> list[tuple[str, Any]]:
        """Returns the `(name, value)` pairs that `ToText` writes, sorted by name."""
        return [
            (name, value)
            for name, value in sorted(self._values.items())
            if name not in self._OMITTED_IF_DEFAULT or not _Same(value, self._fields[name].default)
        ]

    def _ResetOmitted(self) -> None:
        """Resets the params of `_OMITTED_IF_DEFAULT` to their defaults."""
        for name in self._OMITTED_IF_DEFAULT:
            self._values[name] = trees.Copy(self._fields[name].default)

    def _Use(self, name: str) -> None:
        """Records that the override of the param `name`, if it has one, has been used."""
        if name in self._usages:
            self._usages[name].used = True

    def _UseAll(self) -> None:
        for params in trees.AllParams(self):
            for usage in params._usages.values():
                usage.used = True

    def _UntrackUnusedParams(self) -> None:
        """Stops tracking the overrides of `_UnusedParams`, so that reading them is not a use.

        Another copy of the same template still tracks those overrides, and may use them.
        """
        if not any(params._usages for params in trees.AllParams(self)):
            return
        unmarked = self.Copy()  # Reading a param in `_UnusedParams` is not a use.
        for params in trees.AllParams(unmarked):
            params._usages = {}
        for unused_keys, reason in unmarked._UnusedParams():
            for holder, name in map(self._Locate, unused_keys):
                if name in holder._usages:
                    holder._usages.pop(name).why_unused = reason
                for inner in trees.AllParams(holder._values[name]):
                    while inner._usages:
                        inner._usages.popitem()[1].why_unused = reason

    def _Options(self) -> lingvo_options.Options:
        return self._group_options or lingvo_options.Of(type(self))

    def _ReadOption(self, name: str) -> Any:
        """The value of a Lingvo option that these params lack, or a group of such options."""
        options = self._Options()
        if name in options:
            return self._ignored.get(name, trees.Copy(options[name].default))
        group = Params()
        group._label = f"{self._label}.{name}"
        group._group_options = {
            key.partition(".")[2]: option
            for key, option in options.items()
            if key.startswith(f"{name}.")
        }
        return group if group._group_options else self._RaiseUnknown(name)

    def _AssignOption(self, name: str, value: Any) -> None:
        """Sets a Lingvo option that these params lack. Refuses a value that would matter."""
        default = self._ReadOption(name)
        named = [one for key, one in self._Options().items() if key.partition(".")[0] == name]
        if all(option.is_ignored for option in named):
            self._ignored[name] = value
        elif not _Same(value, default):
            raise ParamsError(
                f"{self._label}.{name} is a Lingvo option that lingo does not support. Leave it "
                f"at {_DescribeValue(default)}, not {_DescribeValue(value)}."
            )

    def _CanonicalKey(self, key: str) -> str:
        """Returns `key` with any prefix from `_ALIASES` replaced by the real one."""
        for alias, home in self._ALIASES.items():
            if key.startswith(f"{alias}.") or (key == alias and "." not in alias):
                return home + key.removeprefix(alias)
        return key

    def _Locate(self, key: str) -> tuple[Params, str]:
        """Returns the Params that directly hold a dotted key, and the key's last name."""
        *path, name = keys.Split(self._CanonicalKey(key))
        holder = self
        for part in path:
            holder = _Child(holder, part, key)
        if not isinstance(holder, Params):
            raise ParamNameError(f"{key} is not a field of a Params.")
        return holder, name

    def _CheckMutable(self, name: str) -> None:
        if self._frozen:
            raise ParamTypeError(
                f"Cannot change {name}: these {self._label} params are frozen (immutable). "
                "Change a Copy()."
            )

    def _RaiseUnknown(self, name: str) -> NoReturn:
        unknown = f"{self._label} has no param {name}.{Suggest(name, self._values)}"
        raise ParamNameError(left_out.ExplanationOfMethod(type(self), name) or unknown)

    def _RaiseTypeMismatch(self, name: str, value: Any) -> NoReturn:
        expected = hints.Describe(self._fields[name].hint)
        raise ParamTypeError(
            f"{self._label}.{name} must be {expected}, not {_DescribeValue(value)}."
        ) from None


class InstantiableParams(Params):
    """Params that configure a class. Nest a subclass named `Params` in that class."""

    cls: type[Any] = hints.REQUIRED
    """The class that `Instantiate` builds."""

    def __init__(self, cls: type | None = None, /, **settings: Any) -> None:
        super().__init__()
        self._values["cls"] = cls or type(self)._owner
        self._label = getattr(self._values["cls"], "__name__", self._label)
        self.Set(**settings)

    def Instantiate(self, **kwargs: Any) -> Any:
        """Builds `cls` from these params. `kwargs` go to its constructor."""
        return self.cls(self, **kwargs)


def CopyFieldsTo(from_p: Params, to_p: _P, skip: str | Iterable[str] | None = None) -> _P:
    """Copies each field but `cls` and those in `skip`, and returns `to_p`."""
    left_out = {"cls", *([skip] if isinstance(skip, str) else skip or ())}
    return to_p.Set(**{k: trees.Copy(v) for k, v in from_p.IterParams() if k not in left_out})


def _Lines(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yields the dotted key and the text of each leaf of `value`, which lies at `key`."""
    if not trees.HoldsParams(value):
        yield key, values.Format(value)
        return
    # Items are not sorted, since only the order of the lines records a named list's order.
    parts = value._WrittenParams() if isinstance(value, Params) else keys.Items(value)
    for part, item in parts:
        yield from _Lines(item, keys.Join(key, part))


def _Child(holder: Any, part: str, key: str) -> Any:
    """Returns the field or item `part` of `holder`. The whole `key` is for the error message."""
    if isinstance(holder, Params) and not part.startswith("["):
        return getattr(holder, part)
    items = dict(keys.Items(holder)) if isinstance(holder, (list, tuple, Mapping)) else {}
    if not part.startswith("[") or keys.Spelling(part, holder) not in items:
        raise ParamNameError(f"{key}: there is no {part} in {_DescribeValue(holder)}.")
    return items[keys.Spelling(part, holder)]


def _DescribeValue(value: Any) -> str:
    if isinstance(value, Params):
        return f"{value._label} params"
    if isinstance(value, type) and hasattr(value, "Params"):
        return f"the class {value.__name__} (call its Params())"
    text = repr(value)
    return text if len(text) < 120 else f"{text[:120]}..."


def _Same(a: Any, b: Any) -> bool:
    """Compares two values. A list may equal a tuple, and arrays are compared by their text."""
    if a is b:
        return True
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_Same, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_Same(a[key], b[key]) for key in a)
    if isinstance(a, (Params, bool, int, float, str)):
        return isinstance(b, (Params, bool, int, float, str)) and a == b
    if callable(a):
        return callable(b) and bool(a == b)
    return type(a) is type(b) and values.Format(a) == values.Format(b)


def _Freeze(value: Any) -> Any:
    if isinstance(value, Params):
        return value.Freeze()
    return trees.ReadOnly(trees.MapItems(_Freeze, value))
