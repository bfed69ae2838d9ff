"""Applies settings in text form to a tree of Params."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from lingo.core.params import hints, keys, settings, symbols, values
from lingo.core.params.errors import ParamNameError, ParamsError, ParamTypeError
from lingo.core.params.params import HoldsParams, InstantiableParams, Params, Receipt
from lingo.core.params.settings import Setting
from lingo.errors import Suggest


@dataclasses.dataclass
class _Node:
    """The settings at and under one key."""

    key: str
    origin: str
    text: str | None = None
    children: dict[str, _Node] = dataclasses.field(default_factory=dict)


def Load(params: Params, text: str | Iterable[Setting]) -> None:
    """Makes `params` say what `text` says, rebuilding sub-params and lists of them as needed."""
    lines = settings.Split(text) if isinstance(text, str) else text
    _Writer(params, receipt=None).Write(lines)


def Override(params: Params, setting: Setting, receipt: Receipt | None = None) -> None:
    """Changes one setting. `receipt` is marked once something uses the value."""
    _Writer(params, receipt or Receipt()).Write([setting])


def Build(lines: list[Setting]) -> InstantiableParams:
    """New params from a whole `params.txt`, of the class that it names."""
    for line in lines:
        if line.key == "cls":
            params = _DefaultParams(line.text, Any)
            Load(params, lines)
            return params
    raise ParamsError("The params text has no `cls` line, so it is not a whole params.txt.")


class _Writer:
    """One pass of settings over one tree. With a receipt it overrides; without, it loads."""

    def __init__(self, root: Params, receipt: Receipt | None) -> None:
        self._root = root
        self._receipt = receipt
        self._at = _Node("", "")

    def Write(self, lines: Iterable[Setting]) -> None:
        tree = _Node("", "")
        for line in lines:
            node = tree
            for part in keys.Split(self._root._Home(line.key)):
                node = node.children.setdefault(part, _Node(keys.Join(node.key, part), line.origin))
            node.text, node.origin = line.text, line.origin
        try:
            if self._Updated(self._root, Any, tree) is not self._root:
                raise ParamsError(f"the text is for another class than {self._root._label}.")
        except ParamsError as error:
            where = "".join(f"{part}: " for part in (self._at.origin, self._at.key) if part)
            raise type(error)(f"{where}{error}") from None

    def _Updated(self, value: Any, hint: Any, node: _Node) -> Any:
        """What `value` becomes under the settings of `node`. Params are changed in place."""
        self._at = node
        if node.text is not None:
            value = self._Parse(node.text, value, hint)
        if not node.children:
            return value
        if next(iter(node.children)).startswith("["):
            return self._UpdatedItems(value, hint, node)
        return self._UpdatedParams(value, hint, node)

    def _Parse(self, text: str, current: Any, hint: Any) -> Any:
        if not HoldsParams(current) and text == values.Format(current):
            return current  # Which also lets through what has no text form, such as a lambda.
        declared = values.HintFor(current) if hint is Any else hint
        if hint is Any and isinstance(current, Params):
            declared = type(current) | None
        try:
            return values.Parse(text, declared)
        except hints.Misfit:
            pass
        if any(_IsParams(option, InstantiableParams) for option in hints.Alternatives(declared)):
            return _DefaultParams(text, hint)
        if self._receipt is None:
            # A saved value may be a required field's default, or of another type than Define saw.
            try:
                if values.Format(value := values.Parse(text, Any)) == text:
                    return value
            except hints.Misfit:
                pass
        raise ParamTypeError(f"expected {hints.Describe(declared)}, not {text[:80]!r}.")

    def _UpdatedParams(self, params: Any, hint: Any, node: _Node) -> Params:
        if (cls := node.children.get("cls")) and cls.text is not None:
            self._at = cls
            if values.Format(getattr(params, "cls", None)) != cls.text:
                fresh = _DefaultParams(cls.text, hint)
                params = params if getattr(params, "cls", None) is fresh.cls else fresh
            if self._receipt:
                params._receipts["cls"] = self._receipt
        elif params is None:
            groups = [option for option in hints.Alternatives(hint) if _IsParams(option, Params)]
            params = (
                groups[0]() if groups and not _IsParams(groups[0], InstantiableParams) else None
            )
        if not isinstance(params, Params):
            raise ParamNameError(f"it is {values.Format(params)}, which has no params inside.")
        for name, child in node.children.items():
            if name != "cls":
                self._UpdateField(params, name, child)
        return params

    def _UpdateField(self, params: Params, name: str, node: _Node) -> None:
        self._at = node
        if name in params:
            current, hint = params._values[name], params._fields[name].hint
        else:
            try:
                current, hint = params._Unsupported(name), Any
            except ParamNameError:
                while node.children:
                    self._at = node = next(iter(node.children.values()))
                known = [line.partition(" : ")[0] for line in self._root.ToText().splitlines()]
                raise ParamNameError(f"no such param.{Suggest(node.key, known)}") from None
        value = self._Updated(current, hint, node)
        self._at = node
        setattr(params, name, value)
        if self._receipt and name in params and not HoldsParams(value):
            params._receipts[name] = self._receipt
        elif self._receipt and node.text is not None and isinstance(value, InstantiableParams):
            value._receipts["cls"] = self._receipt
        elif self._receipt and (node.text is not None or name not in params):
            self._receipt.used = True

    def _UpdatedItems(self, container: Any, hint: Any, node: _Node) -> Any:
        declared = next((o for o in hints.Alternatives(hint) if hints.Container(o)), list)
        kind: Any = next((k for k in (list, tuple, dict) if isinstance(container, k)), None)
        items = dict(keys.Items(container)) if kind else {}
        kind = kind or hints.Container(declared) or list
        if self._receipt is None and any("cls" in n.children for n in _Under(node)):
            items = {part: items[part] for part in node.children if part in items}
        for part, child in node.children.items():
            if self._receipt and part not in items and kind is not dict:
                self._at = child
                raise ParamNameError(f"no such item. There are {', '.join(items) or 'none'}.")
            items[part] = self._Updated(items.get(part), _ItemHint(declared), child)
        named = [(part[1:-1], item) for part, item in items.items()]
        if kind is dict:
            return dict(named)
        if not all(name.isdecimal() for name, _ in named):
            return named
        return kind(item for _, item in sorted(named, key=lambda pair: int(pair[0])))


def _Under(node: _Node) -> Iterator[_Node]:
    """The items of a container's node, and those of containers directly within it."""
    for part, child in node.children.items():
        if part.startswith("["):
            yield child
            yield from _Under(child)


def _ItemHint(hint: Any) -> Any:
    args = [arg for arg in get_args(hint) if arg is not Ellipsis]
    if hints.Container(hint) is dict:
        args = args[1:]
    return args[0] if len(set(args)) == 1 else Any


def _IsParams(hint: Any, base: type) -> bool:
    return isinstance(hint, type) and issubclass(hint, base)


def _DefaultParams(text: str, hint: Any) -> InstantiableParams:
    """The default params of the class that `text` names, in full or, like `SGD`, by itself."""
    if text.startswith(symbols.PREFIX):
        cls = symbols.Resolve(text)
    else:
        owners = [getattr(option, "_owner", None) for option in hints.Alternatives(hint)]
        family = {c for owner in filter(None, owners) for c in _Family(owner)}
        named = [c for c in family if c.__name__.lower() == text.strip("'\"").lower()]
        if len(named) != 1:
            choices = " or ".join(sorted(map(symbols.Name, named)))
            advice = f" Write {choices}." if named else Suggest(text, [c.__name__ for c in family])
            raise ParamTypeError(f"expected the name of one class, not {text[:80]!r}.{advice}")
        cls = named[0]
    params = cls.Params() if hasattr(cls, "Params") else None
    if not isinstance(params, InstantiableParams):
        raise ParamTypeError(f"{text} is not a class with Params.")
    return params


def _Family(cls: type[object]) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _Family(subclass)
