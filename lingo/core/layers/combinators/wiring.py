"""Layers in series, side by side, or wired together by the names of their inputs and outputs."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.layers import nests
from lingo.core.layers.combinators.children import ChainMeta, CreateNamedChild, Meta
from lingo.core.params import REQUIRED, ParamsError, Size, nested_map
from lingo.core.params.nested_map import NestedMap

_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_ABSENT = object()


class SequentialLayer(BaseLayer):
    """Feeds each layer's outputs to the next. With no layers it returns its inputs."""

    class Params(BaseLayer.Params):
        sub: list[BaseLayer.Params] = []
        """The layers, in order. Each is a child under its name, or else `sub_<index>`."""
        repeat: Size = 1
        """Runs this many copies of `sub`, each with weights of its own, as `rep[<index>]`."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.repeat > 1:
            copies = [p.Copy().Set(name=f"{i:03d}", repeat=1) for i in range(p.repeat)]
            self.CreateChildren("rep", copies)
        else:
            self._keys = [CreateNamedChild(self, sub, f"sub_{i}") for i, sub in enumerate(p.sub)]

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """Runs the layers in order on `args`, and returns the last layer's outputs."""
        if self.params.repeat > 1:
            chain = list(zip(self.rep, theta.rep, strict=True))
        else:
            chain = [(self._children[key], theta[key]) for key in self._keys]
        for layer, weights in chain:
            args = nests.AsTuple(layer.FProp(weights, *args))
        return nests.FromTuple(args)

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        return ChainMeta(p.sub * p.repeat, args)


class ParallelLayer(BaseLayer):
    """Gives the same inputs to several layers, and merges their outputs."""

    class Params(BaseLayer.Params):
        sub: list[BaseLayer.Params] = []
        """The layers. Each is a child under its name, or else `sub_<index>`."""
        merge: Callable[..., Any] = REQUIRED
        """Takes a list with a tuple of outputs for each layer, and returns a tuple."""
        merge_meta: Callable[..., Any] | None = None
        """For `FPropMeta`: takes that list's shapes, and returns `flops` and `out_shapes`."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if not params.sub:
            raise ParamsError("sub is empty. Set it to the layers whose outputs are merged.")
        self._keys = [CreateNamedChild(self, sub, f"sub_{i}") for i, sub in enumerate(params.sub)]

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """Runs every layer on `args`, and returns the result of `merge` on their outputs."""
        outputs = [
            _AsOutputTuple(self._children[key].FProp(theta[key], *args)) for key in self._keys
        ]
        return nests.FromTuple(_AsOutputTuple(self.params.merge(outputs)))

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        if p.merge_meta is None:
            raise NotImplementedError(f"{p.name}: set merge_meta to use FPropMeta.")
        metas = [Meta(sub, *args) for sub in p.sub]
        merged = p.merge_meta([tuple(meta.out_shapes) for meta in metas])
        flops = merged.flops + sum(meta.flops for meta in metas)
        return NestedMap(flops=flops, out_shapes=tuple(merged.out_shapes))


def _AsOutputTuple(outputs: Any) -> tuple[Any, ...]:
    """Returns outputs as a tuple. As in Lingvo, a list also counts as several outputs here."""
    return tuple(outputs) if isinstance(outputs, list) else nests.AsTuple(outputs)


class GraphLayer(BaseLayer):
    """Runs layers in order, each on values that the inputs or earlier layers have named.

    A signature such as `"a,b->c,d"` names a layer's arguments and its outputs. `x.y` is the entry
    `y` of the NestedMap `x`, on either side. Among arguments, `[a,b]` makes a list and `(k=a,v=b)`
    a NestedMap. A name is given a value once.
    """

    class Params(BaseLayer.Params):
        input_endpoints: list[str] = []
        """The names of this layer's arguments."""
        output_endpoints: list[str] = []
        """The names of the values that it returns."""
        sub: list[tuple[str, BaseLayer.Params]] = []
        """`(signature, layer)` pairs. An unnamed layer is called `<first output>_<index>`."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        if not params.output_endpoints:
            raise ParamsError("output_endpoints is empty. Set it to the names to return.")
        self._signatures = [_Parse(text) for text, _ in params.sub]
        _CheckWiring(params, self._signatures)
        self._keys = [
            CreateNamedChild(self, sub, f"{self._signatures[i].outputs[0]}_{i:02d}")
            for i, (_, sub) in enumerate(params.sub)
        ]

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """Takes the values of `input_endpoints`, and returns the values of `output_endpoints`."""

        def Run(index: int, inputs: list[Any]) -> Any:
            key = self._keys[index]
            return self._children[key].FProp(theta[key], *inputs)

        return nests.FromTuple(_RunGraph(self.params, self._signatures, args, Run))

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        flops = []

        def Run(index: int, inputs: list[Any]) -> Any:
            meta = Meta(p.sub[index][1], *inputs)
            flops.append(meta.flops)
            return nests.FromTuple(meta.out_shapes)

        out_shapes = _RunGraph(p, [_Parse(text) for text, _ in p.sub], args, Run)
        return NestedMap(flops=sum(flops), out_shapes=out_shapes)


@dataclasses.dataclass(frozen=True)
class _Signature:
    text: str
    inputs: list[Any]
    """A nest of names."""
    outputs: list[str]


def _Parse(text: str) -> _Signature:
    """Parses a signature such as `a,[b,c]->d`, or raises ParamsError."""

    def Read(node: ast.expr) -> Any:
        if isinstance(node, ast.List):
            return [Read(item) for item in node.elts]
        if isinstance(node, ast.Call) and not node.args and ast.unparse(node.func) == "map":
            return NestedMap({str(item.arg)[1:]: Read(item.value) for item in node.keywords})
        if isinstance(node, ast.Name | ast.Attribute):
            return ".".join(part[1:] for part in ast.unparse(node).split("."))
        raise SyntaxError

    inputs, _, outputs = text.partition("->")
    names = [name.strip() for name in outputs.split(",")]
    # Prefixing each name with `_`, in case it is a keyword, makes the arguments valid Python
    # syntax.
    source = re.sub(r"\b(?=[A-Za-z_])", "_", inputs).replace("(", "map(")
    try:
        if all(map(_PATH.fullmatch, names)):
            return _Signature(text, Read(ast.parse(f"[{source}]", mode="eval").body), names)
    except SyntaxError:
        pass
    raise ParamsError(f"sub has the signature {text!r}. Write it like 'a,[b,c],(k=d)->e,f.g'.")


def _CheckWiring(p: GraphLayer.Params, signatures: Sequence[_Signature]) -> None:
    """Raises ParamsError if a name is used before it has a value, or is assigned twice."""
    known: list[str] = []

    def Use(names: Sequence[str], user: str) -> None:
        for name in names:
            if not any(_IsPathPrefix(name, other) or _IsPathPrefix(other, name) for other in known):
                raise ParamsError(f"{user} uses {name}, but by then there are only {known}.")

    def Assign(names: Sequence[str], giver: str) -> None:
        for name in names:
            if any(_IsPathPrefix(name, other) for other in known):
                raise ParamsError(f"{giver} gives {name} a second value. Choose a new name.")
            known.append(name)

    Assign(p.input_endpoints, "input_endpoints")
    for signature in signatures:
        Use(nested_map.Flatten(signature.inputs), repr(signature.text))
        Assign(signature.outputs, repr(signature.text))
    Use(p.output_endpoints, "output_endpoints")


def _IsPathPrefix(outer: str, inner: str) -> bool:
    """Whether the dotted path `inner` equals `outer` or lies beneath it."""
    return f"{inner}.".startswith(f"{outer}.")


def _RunGraph(
    p: GraphLayer.Params,
    signatures: Sequence[_Signature],
    args: Sequence[Any],
    run: Callable[[int, list[Any]], Any],
) -> tuple[Any, ...]:
    """Calls `run(index, inputs)` for each layer, and returns the values of `output_endpoints`.

    The values may be tensors or shapes.
    """
    values = NestedMap()

    def Store(names: Sequence[str], given: Sequence[Any], giver: str) -> None:
        if len(given) != len(names):
            raise InputError(f"{giver} names {len(names)} values, but got {len(given)}.")
        for name, value in zip(names, given, strict=True):
            if values.Get(name, _ABSENT) is not _ABSENT:
                raise InputError(f"{giver} gives {name} a second value.")
            # Copy it, so that adding an entry later does not change the caller's NestedMap.
            values.Set(name, value.DeepCopy() if isinstance(value, NestedMap) else value)

    def Load(name: str) -> Any:
        if (value := values.Get(name, _ABSENT)) is _ABSENT:
            raise InputError(f"there is no {name} among {[k for k, _ in values.FlattenItems()]}.")
        return value.DeepCopy() if isinstance(value, NestedMap) else value

    Store(p.input_endpoints, args, "input_endpoints")
    for index, signature in enumerate(signatures):
        outputs = run(index, nested_map.Transform(Load, signature.inputs))
        is_several = len(signature.outputs) > 1 and isinstance(outputs, list | tuple)
        Store(signature.outputs, outputs if is_several else [outputs], repr(signature.text))
    return tuple(map(Load, p.output_endpoints))
