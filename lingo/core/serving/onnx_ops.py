"""Conversions to ONNX of the ops to which tf2onnx gives another meaning than TensorFlow does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lingo.core import extras

_SEGMENT_OPS = {"UnsortedSegmentSum": "add", "UnsortedSegmentMax": "max"}


def Import(module: str) -> Any:
    return extras.Import(module, "Exporting to ONNX")


def Handlers() -> dict[str, tuple[Callable[..., None], list[Any]]]:
    """tf2onnx's `custom_op_handlers`. Each is called with the graph and the node."""
    handlers = {
        "SelectV2": _ConvertSelect,
        "OneHot": _ConvertOneHot,
        "Erfc": _ConvertErfc,
        **dict.fromkeys(["FloorDiv", "FloorMod"], _ConvertFloorOp),
        **dict.fromkeys(_SEGMENT_OPS, _ConvertSegmentOp),
    }
    return {op: (convert, []) for op, convert in handlers.items()}


class _Replacement:
    """Makes the ONNX ops that take the place of one node."""

    def __init__(self, graph: Any, node: Any) -> None:
        self._graph, self._node = graph, node

    def Op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return str(self._graph.make_node(kind, list(inputs), attr=attributes).output[0])

    def Int64(self, tensor: str) -> str:
        return self.Op("Cast", tensor, to=Import("onnx").TensorProto.INT64)

    def Constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = Import("tf2onnx.utils").make_name(self._node.name)
        return str(self._graph.make_const(name, np.array(value, dtype)).output[0])

    def Finish(self, kind: str, *inputs: str) -> None:
        """Makes the last op, which takes over the node's name and output."""
        graph, node = self._graph, self._node
        shapes, dtypes = node.output_shapes, node.output_dtypes
        graph.remove_node(node.name)
        graph.make_node(
            kind, list(inputs), name=node.name, outputs=node.output, shapes=shapes, dtypes=dtypes
        )


def _DType(graph: Any, tensor: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = Import("onnx").helper.tensor_dtype_to_np_dtype(graph.get_dtype(tensor))
    return dtype


def _ConvertSelect(graph: Any, node: Any, *_: Any) -> None:
    """Converts a select of floats to Where. tf2onnx multiplies, which lets NaN through."""
    if graph.get_dtype(node.output[0]) == Import("onnx").TensorProto.FLOAT:
        node.type = "Where"
    else:
        Import("tf2onnx.onnx_opset.controlflow").Select.version_9(graph, node)


def _ConvertErfc(graph: Any, node: Any, *_: Any) -> None:
    """Converts Erfc, which TensorFlow's GELU uses and ONNX lacks, to 1 - Erf."""
    new = _Replacement(graph, node)
    one = new.Constant(1, _DType(graph, node.output[0]))
    new.Finish("Sub", one, new.Op("Erf", node.input[0]))


def _ConvertOneHot(graph: Any, node: Any, *_: Any) -> None:
    """Converts OneHot so that a negative index sets nothing. ONNX would count it from the end."""
    indices, depth, on, off = node.input
    new, axis = _Replacement(graph, node), node.get_attr_value("axis", -1)
    later_axes = 0 if axis == -1 else graph.get_rank(indices) - axis
    positions = new.Op("Range", new.Constant(0), new.Int64(depth), new.Constant(1))
    positions = new.Op("Reshape", positions, new.Constant([-1] + [1] * later_axes))
    indices = new.Op("Unsqueeze", new.Int64(indices), new.Constant([axis]))
    new.Finish("Where", new.Op("Equal", indices, positions), on, off)


def _ConvertFloorOp(graph: Any, node: Any, *_: Any) -> None:
    """Converts FloorDiv and FloorMod so that they round down. tf2onnx rounds towards zero."""
    (x, y), new = node.input, _Replacement(graph, node)
    if _DType(graph, x).kind == "f":
        quotient = new.Op("Div", x, y)
        if node.type == "FloorDiv":
            new.Finish("Floor", quotient)
        else:
            new.Finish("Sub", x, new.Op("Mul", new.Op("Floor", quotient), y))
    elif node.type == "FloorDiv":
        new.Finish("Div", new.Op("Sub", x, new.Op("Mod", x, y)), y)
    else:
        new.Finish("Mod", x, y)


def _ConvertSegmentOp(graph: Any, node: Any, *_: Any) -> None:
    """Writes a reduction by segments as one ScatterElements.

    tf2onnx's own form pads every segment to the longest, and fails if there are none. ScatterND is
    no way out, since ONNX Runtime's threads lose updates that go to the same row.
    """
    data, ids, count = node.input
    reduction, rank = _SEGMENT_OPS[node.type], graph.get_rank(data)
    if graph.get_rank(ids) != 1 or rank is None:
        raise ValueError("The segment ids must be a vector, and the data's rank known.")
    new, dtype = _Replacement(graph, node), _DType(graph, data)
    lowest = np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min
    count = new.Op("Reshape", new.Int64(count), new.Constant([1]))
    # Negative ids are to be dropped, so they go to a spare last row.
    ids = new.Op("Max", new.Int64(ids), new.Constant(-1))
    ids = new.Op("Reshape", ids, new.Constant([-1] + [1] * (rank - 1)))
    ids = new.Op("Expand", ids, new.Op("Shape", data))
    num_rows = new.Op("Add", count, new.Constant(1))
    shape = new.Op("Concat", num_rows, new.Op("Shape", data, start=1), axis=0)
    start = new.Op("Expand", new.Constant(0 if reduction == "add" else lowest, dtype), shape)
    rows = new.Op("ScatterElements", start, ids, data, reduction=reduction)
    new.Finish("Slice", rows, new.Constant([0]), count)
