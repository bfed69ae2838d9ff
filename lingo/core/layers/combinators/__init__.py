"""Layers that put other layers together: Lingvo's `builder_layers`.

All follow one convention. A layer's arguments are tensors or NestedMaps; it returns one of those,
or a tuple of several, which become the next layer's arguments.
"""

from lingo.core.layers.combinators.branch import BranchLayer
from lingo.core.layers.combinators.functions import (
    ArgIndexLayer,
    ConcatLayer,
    CreateNestedMapLayer,
    FirstNLayer,
    FnLayer,
    MapLayer,
    ReshapeLayer,
)
from lingo.core.layers.combinators.linear import BiasLayer, LinearLayer
from lingo.core.layers.combinators.rematerialization import RematerializationLayer, Rematerialize
from lingo.core.layers.combinators.stacked import RepeatLayer, SoftCondLayer
from lingo.core.layers.combinators.wiring import GraphLayer, ParallelLayer, SequentialLayer

__all__ = [
    "ArgIndexLayer",
    "BiasLayer",
    "BranchLayer",
    "ConcatLayer",
    "CreateNestedMapLayer",
    "FirstNLayer",
    "FnLayer",
    "GraphLayer",
    "LinearLayer",
    "MapLayer",
    "ParallelLayer",
    "RematerializationLayer",
    "Rematerialize",
    "RepeatLayer",
    "ReshapeLayer",
    "SequentialLayer",
    "SoftCondLayer",
]
