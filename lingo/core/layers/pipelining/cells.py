"""The cells of a pipeline, made by hand or by cutting a sequence of layers evenly."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.layers import fetch, nests
from lingo.core.layers.combinators.children import ChainMeta, CreateNamedChild, Meta
from lingo.core.layers.combinators.wiring import SequentialLayer
from lingo.core.params import Count, ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.errors import Suggest


class FeatureExtractionLayer(BaseLayer):
    """Layers in a row, past which activations can travel from one cell to a later one."""

    class Params(BaseLayer.Params):
        sub: list[BaseLayer.Params] = []
        """The layers, in order. Each is a child under its name, or else `sub_<index>`."""
        variable_name_prefix: str = ""
        """Put before each layer's name."""
        num_act_inputs: Count = 0
        """How many of the last arguments are activations that go past the layers."""
        act_fetch_layers: list[str] | None = []
        """The names of FetchLayers in `sub`, whose first inputs join those activations."""
        num_act_outputs: Count = 0
        """How many activations follow the outputs: all of both kinds, or 0 to drop them."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        self._keys = [CreateNamedChild(self, sub, sub.name) for sub in _NamedSubLayers(p)]
        children = (self._children[key] for key in self._keys)
        taps = {x.params.name: x for x in children if isinstance(x, fetch.FetchLayer)}
        names = p.act_fetch_layers or []
        if missing := next((name for name in names if name not in taps), None):
            raise ParamsError(
                f"act_fetch_layers has {missing}, which is no FetchLayer in sub."
                + Suggest(missing, taps)
            )
        self._taps = [taps[name] for name in names]
        if p.num_act_outputs not in (0, total := p.num_act_inputs + len(names)):
            raise ParamsError(
                f"num_act_outputs is {p.num_act_outputs}, but num_act_inputs and act_fetch_layers "
                f"make {total}."
            )

    def FProp(self, theta: NestedMap, *args: Any) -> Any:
        """Runs the layers on `args`, whose last `num_act_inputs` entries bypass them.

        Returns the last layer's outputs, followed by `num_act_outputs` bypassed and fetched
        activations.
        """
        args, bypassed = _SplitArguments(self.params, args)
        for key in self._keys:
            args = nests.AsTuple(self._children[key].FProp(theta[key], *args))
        bypassed += tuple(tap.inputs[0] for tap in self._taps)
        return nests.FromTuple(args + bypassed[: self.params.num_act_outputs])

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:
        args, bypassed = _SplitArguments(p, args)
        with fetch.CollectShapes() as fetched:
            meta = ChainMeta(_NamedSubLayers(p), args)
        bypassed += tuple(dict(fetched)[name][0] for name in p.act_fetch_layers or [])
        meta.out_shapes += bypassed[: p.num_act_outputs]
        return meta


def _NamedSubLayers(p: FeatureExtractionLayer.Params) -> list[BaseLayer.Params]:
    names = (p.variable_name_prefix + (sub.name or f"sub_{i}") for i, sub in enumerate(p.sub))
    return [sub.Copy().Set(name=name) for sub, name in zip(p.sub, names, strict=True)]


def _SplitArguments(
    p: FeatureExtractionLayer.Params, args: tuple[Any, ...]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Splits `args` into the layers' inputs and the activations that bypass the layers."""
    num_inputs = len(args) - p.num_act_inputs
    if num_inputs < 0 or (p.num_act_inputs and not num_inputs):
        raise InputError(
            f"num_act_inputs is {p.num_act_inputs}, which leaves none of the {len(args)} arguments "
            "for its layers. Set num_act_outputs in the cell before."
        )
    return args[:num_inputs], args[num_inputs:]


def PartitionSequentialLayers(
    params: BaseLayer.Params, num_partitions: int, *shapes: Any
) -> list[FeatureExtractionLayer.Params]:
    """Cuts a SequentialLayer into cells, minimising the FLOPs of the most expensive cell.

    Args:
        params: The layers. Nested SequentialLayers are flattened. Each layer needs `FPropMeta`.
        num_partitions: The number of cells.
        *shapes: A `tshape.Shape` for each input.

    Returns:
        Cells named `d0`, `d1` and so on, whose layers are numbered throughout from `cell_000`.
    """
    layers = [x.Copy().Set(name=f"cell_{i:03d}") for i, x in enumerate(_FlattenSequential(params))]
    if not 1 <= num_partitions <= len(layers):
        raise ParamsError(f"{len(layers)} layers cannot be cut into {num_partitions} partitions.")
    costs = []
    for layer in layers:
        meta = Meta(layer, *shapes)
        costs.append(int(meta.flops))
        shapes = tuple(meta.out_shapes)
    boundaries = _BalancedBoundaries(costs, num_partitions)
    return [
        FeatureExtractionLayer.Params(name=f"d{i}", sub=layers[start:end])
        for i, (start, end) in enumerate(itertools.pairwise(boundaries))
    ]


def _FlattenSequential(params: BaseLayer.Params) -> Iterator[BaseLayer.Params]:
    if not isinstance(params, SequentialLayer.Params):
        yield params
        return
    for sub in params.sub * params.repeat:
        yield from _FlattenSequential(BaseLayer.CopyBaseParams(params, sub.Copy()))


def _BalancedBoundaries(costs: Sequence[int], count: int) -> list[int]:
    """Returns the boundaries that cut `costs` into `count` non-empty runs.

    It minimises the cost of the most expensive run. Ties go to the most even cut.
    """
    sums = [0, *itertools.accumulate(costs)]
    # For each end: the greatest cost, the sum of squared costs and the bounds of the best cut.
    best = {0: (0, 0, [0])}
    for _ in range(count):
        best = {
            end: min(
                (max(largest, cost), squares + cost**2, [*bounds, end])
                for start, (largest, squares, bounds) in best.items()
                if start < end
                for cost in [sums[end] - sums[start]]
            )
            for end in range(min(best) + 1, len(sums))
        }
    return best[len(costs)][2]
