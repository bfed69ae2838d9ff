"""Converts a SavedModel's signature to an ONNX file, and runs one."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core import extras
from lingo.core.serving.agreement import Runner
from lingo.core.serving.served_model import ServedModel
from lingo.errors import UserError

OPSET = 18
"""The newest that tf2onnx writes. ONNX Runtime has read it since 1.14."""
MAX_BYTES = 2**31 - 2**24
"""An ONNX file is one protocol buffer, which holds under 2 GiB."""

# tf2onnx's ReshapeOptimizer is left out: it mixes up the axes of a shape with two open sizes.
_OPTIMIZERS = ("Transpose", "ConstFold", "Loop", "MergeDuplicatedNodes", "Identity", "BackToBack")
_SEGMENT_OPS = {"UnsortedSegmentSum": "add", "UnsortedSegmentMax": "max"}
_CURE = "Leave out --export_format=onnx, and serve the SavedModel."
_FAULT = re.compile(
    r"Tensorflow op \[(.*): (\w+)\] is not supported|Failed to convert node '(.*?)'"
)


def Import(module: str) -> Any:
    return extras.Import(module, "Exporting to ONNX")


def Write(served: ServedModel, name: str, signature: Any, path: Path, *, int8: bool) -> None:
    """Writes one function's graph and weights. Sizes that its specs leave open stay open."""
    size = sum(x.shape.num_elements() * x.dtype.size for x in signature.variables)
    if size > MAX_BYTES:
        raise UserError(
            f"This model cannot be an ONNX file: its weights take {size / 2**30:.1f} GiB, and the "
            f"limit is 2.\n{_CURE}"
        )
    with _Logged("tf2onnx") as messages:
        graph = _Convert(signature, served.functions[name].specs)
        _RefuseFaults(served, graph, messages)
        library = Import("tf2onnx.optimizer")
        optimizers = {kind: getattr(library, f"{kind}Optimizer") for kind in _OPTIMIZERS}
        model = library.optimize_graph(graph, False, optimizers).make_model(name)
    if not int8:
        Import("onnx").save(model, path)
        return
    quantization = Import("onnxruntime.quantization")
    with _Logged(""):  # It advises on the root logger.
        # Signed weights overflow in the products of x86 processors that lack VNNI.
        quantization.quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul", "Conv", "Gather"],
            weight_type=quantization.QuantType.QUInt8,
            extra_options={
                "EnableSubgraph": True,
                "DefaultTensorType": Import("onnx").TensorProto.FLOAT,
            },
        )


def _Convert(signature: Any, specs: Mapping[str, tf.TensorSpec]) -> Any:
    """tf2onnx's graph of a signature, with its weights as constants and its own names."""

    @tf.function(autograph=False)
    def Call(*feeds: tf.Tensor) -> Any:
        return signature(**dict(zip(specs, feeds, strict=True)))

    function = Call.get_concrete_function(*specs.values())
    inputs = {tensor.name: key for key, tensor in zip(specs, function.inputs, strict=False)}
    outputs = {tensor.name: key for key, tensor in function.structured_outputs.items()}
    with tf.device("CPU:0"):
        frozen = Import("tf2onnx.tf_loader").from_function(function, [*inputs], [*outputs])
    handlers = {"SelectV2": _ConvertSelect, **dict.fromkeys(_SEGMENT_OPS, _ConvertSegmentOp)}
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        return Import("tf2onnx.tfonnx").process_tf_graph(
            graph,
            continue_on_error=True,
            opset=OPSET,
            custom_op_handlers={op: (convert, []) for op, convert in handlers.items()},
            input_names=[*inputs],
            output_names=[*outputs],
            tensors_to_rename=inputs | outputs,
        )


def _ConvertSelect(graph: Any, node: Any, *_: Any) -> None:
    """tf2onnx multiplies by the condition, which lets a NaN in the other branch through."""
    if graph.get_dtype(node.output[0]) == Import("onnx").TensorProto.FLOAT:
        node.type = "Where"
    else:
        Import("tf2onnx.onnx_opset.controlflow").Select.version_9(graph, node)


def _ConvertSegmentOp(graph: Any, node: Any, *_: Any) -> None:
    """Writes a reduction by segments as one ScatterElements.

    tf2onnx's own form pads every segment to the longest, and fails if there are none. ScatterND is
    no way out, since ONNX Runtime's threads lose updates that go to the same row.
    """
    data, ids, count = node.input
    onnx, reduction, rank = Import("onnx"), _SEGMENT_OPS[node.type], graph.get_rank(data)
    if graph.get_rank(ids) != 1 or rank is None:
        raise ValueError("The segment ids must be a vector, and the data's rank known.")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(data)))
    lowest = np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min

    def Op(kind: str, *inputs: str, **attributes: Any) -> str:
        return str(graph.make_node(kind, list(inputs), attr=attributes).output[0])

    def Constant(value: Any, dtype: Any = np.int64) -> str:
        name = Import("tf2onnx.utils").make_name(node.name)
        return str(graph.make_const(name, np.array(value, dtype)).output[0])

    count = Op("Reshape", Op("Cast", count, to=onnx.TensorProto.INT64), Constant([1]))
    # Negative ids are to be dropped, so they go to a spare last row.
    ids = Op("Max", Op("Cast", ids, to=onnx.TensorProto.INT64), Constant(-1))
    ids = Op("Expand", Op("Reshape", ids, Constant([-1] + [1] * (rank - 1))), Op("Shape", data))
    shape = Op("Concat", Op("Add", count, Constant(1)), Op("Shape", data, start=1), axis=0)
    start = Op("Expand", Constant(0 if reduction == "add" else lowest, dtype), shape)
    rows = Op("ScatterElements", start, ids, data, reduction=reduction)
    graph.replace_all_inputs(node.output[0], Op("Slice", rows, Constant([0]), count))
    graph.remove_node(node.name)


def _RefuseFaults(served: ServedModel, graph: Any, messages: list[str]) -> None:
    """tf2onnx only logs what it cannot convert, and leaves that op in the graph."""
    op_types = {node.name: node.type for node in graph.get_nodes()}
    faults = set()
    for match in filter(None, map(_FAULT.match, messages)):
        node = match[1] or match[3]
        op_type = match[2] or op_types.get(node, node.rpartition("/")[2])
        faults.add(f"{op_type} in {served.LayerIn(node)}")
    if faults:
        raise UserError(
            f"This model cannot be an ONNX file: there is no ONNX op for "
            f"{', '.join(sorted(faults)[:5])}.\n{_CURE}"
        )


@contextlib.contextmanager
def _Logged(name: str) -> Iterator[list[str]]:
    """Collects a library's messages in place of printing them."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger = logging.getLogger(name)
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [Collector()], False
    logger.setLevel(logging.WARNING)
    try:
        yield messages
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)


def Open(served: ServedModel, paths: Mapping[str, Path]) -> Runner:
    """Loads each function's file into ONNX Runtime."""
    runtime = Import("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well.
    with _Refusing(served):
        sessions = {
            name: runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            for name, path in paths.items()
        }

    def Run(name: str, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        keys = [output.name for output in sessions[name].get_outputs()]
        with _Refusing(served):
            return dict(zip(keys, sessions[name].run(keys, dict(feeds)), strict=True))

    return Run


@contextlib.contextmanager
def _Refusing(served: ServedModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise UserError(
            f"This model converts, but ONNX Runtime cannot run {served.LayerIn(str(error))}: "
            f"{str(error)[:500]}\n{_CURE}"
        ) from None
