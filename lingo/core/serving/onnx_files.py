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

from lingo.core.serving.agreement import Runner
from lingo.core.serving.onnx_ops import Handlers, Import
from lingo.core.serving.served_model import ServedModel
from lingo.errors import UserError

OPSET = 18
"""The newest that tf2onnx writes. ONNX Runtime has read it since 1.14."""
MAX_BYTES = 2**31 - 2**24
"""An ONNX file is one protocol buffer, which holds under 2 GiB."""
_LARGE_BYTES = 2**18
"""Weights of this size are inputs of the graph during its conversion, which would otherwise keep
dozens of copies of them."""

# tf2onnx's ReshapeOptimizer is left out: it mixes up the axes of a shape with two open sizes.
_OPTIMIZERS = ("Transpose", "ConstFold", "Loop", "MergeDuplicatedNodes", "Identity", "BackToBack")
_CURE = "Leave out --export_format=onnx, and serve the SavedModel."
_FAULT = re.compile(
    r"Tensorflow op \[(.*): (\w+)\] is not supported|Failed to convert node '(.*?)'"
)


def Write(served: ServedModel, name: str, signature: Any, path: Path, *, int8: bool) -> None:
    """Writes one function's graph and weights. Sizes that its specs leave open stay open."""
    size = sum(x.shape.num_elements() * x.dtype.size for x in signature.variables)
    if size > MAX_BYTES:
        raise UserError(
            f"This model cannot be an ONNX file: its weights take {size / 2**30:.1f} GiB, and the "
            f"limit is 2.\n{_CURE}"
        )
    with _CapturingLog("tf2onnx") as messages:
        graph, weights = _Convert(signature, served.functions[name].specs)
        _RefuseFaults(served, graph, messages)
        library = Import("tf2onnx.optimizer")
        optimizers = {kind: getattr(library, f"{kind}Optimizer") for kind in _OPTIMIZERS}
        model = library.optimize_graph(graph, False, optimizers).make_model(name)
    for feed in [x for x in model.graph.input if x.name in weights]:
        model.graph.input.remove(feed)
        tensor = Import("onnx.numpy_helper").from_array(weights.pop(feed.name), feed.name)
        model.graph.initializer.append(tensor)
    Import("onnx").save(model, path)
    if not int8:
        return
    try:
        _Quantize(path)
    except ValueError as error:  # As for a convolution within a loop.
        raise UserError(
            f"ONNX Runtime cannot round the weights of {served.LayerNamedIn(str(error))} to 8 "
            f"bits: {error}.\nLeave out --int8."
        ) from None


def _Quantize(path: Path) -> None:
    """Quantizes the file's weights to 8 bits, in place.

    Constants are folded first, since only a weight that feeds a product directly is quantized.
    """
    runtime = Import("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    runtime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
    quantization = Import("onnxruntime.quantization")
    with _CapturingLog(""):  # It logs advice to the root logger.
        # Signed weights overflow in the products of x86 processors that lack VNNI.
        quantization.quantize_dynamic(
            Import("onnx").load(path),
            path,
            op_types_to_quantize=["MatMul", "Conv", "Gather"],
            weight_type=quantization.QuantType.QUInt8,
            extra_options={
                "EnableSubgraph": True,
                "DefaultTensorType": Import("onnx").TensorProto.FLOAT,
            },
        )


def _Convert(
    signature: Any, specs: Mapping[str, tf.TensorSpec]
) -> tuple[Any, dict[str, np.ndarray]]:
    """Converts a signature to a tf2onnx graph, and returns that with the large weights.

    Those weights are inputs of the graph. The other inputs and outputs keep their own names.
    """

    @tf.function(autograph=False)
    def Call(*feeds: tf.Tensor) -> Any:
        return signature(**dict(zip(specs, feeds, strict=True)))

    function = Call.get_concrete_function(*specs.values())
    inputs = {tensor.name: key for key, tensor in zip(specs, function.inputs, strict=False)}
    outputs = {tensor.name: key for key, tensor in function.structured_outputs.items()}
    loader = Import("tf2onnx.tf_loader")
    with tf.device("CPU:0"):
        frozen = loader.from_function(function, [*inputs], [*outputs], large_model=True)
    frozen = loader.fix_freezing_errors_part2(loader.fix_freezing_errors(frozen))
    weights = _TakeLargeConstants(frozen)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        with_shapes = graph.as_graph_def(add_shapes=True)
        optimized = loader.tf_optimize([*inputs, *weights], [*outputs], with_shapes)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(optimized, name="")
        converted = Import("tf2onnx.tfonnx").process_tf_graph(
            graph,
            continue_on_error=True,
            opset=OPSET,
            custom_op_handlers=Handlers(),
            input_names=[*inputs, *weights],
            output_names=[*outputs],
            tensors_to_rename=inputs | outputs,
        )
    return converted, weights


def _TakeLargeConstants(graph_def: Any) -> dict[str, np.ndarray]:
    """Replaces each large constant by a placeholder, and returns their values by tensor name."""
    taken = {}
    for node in graph_def.node:
        if node.op == "Const" and len(node.attr["value"].tensor.tensor_content) >= _LARGE_BYTES:
            taken[f"{node.name}:0"] = tf.make_ndarray(node.attr["value"].tensor)
            node.attr["shape"].shape.CopyFrom(node.attr["value"].tensor.tensor_shape)
            node.op = "Placeholder"
            del node.attr["value"]
    return taken


def _RefuseFaults(served: ServedModel, graph: Any, messages: list[str]) -> None:
    """Raises UserError for the ops that tf2onnx could not convert, which it only logs."""
    op_types = {node.name: node.type for node in graph.get_nodes()}
    faults = set()
    for match in filter(None, map(_FAULT.match, messages)):
        node = match[1] or match[3]
        op_type = match[2] or op_types.get(node, node.rpartition("/")[2])
        faults.add(f"{op_type} in {served.LayerNamedIn(node)}")
    if faults:
        raise UserError(
            f"This model cannot be an ONNX file: there is no ONNX op for "
            f"{', '.join(sorted(faults)[:5])}.\n{_CURE}"
        )


@contextlib.contextmanager
def _CapturingLog(name: str) -> Iterator[list[str]]:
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
    with _ExplainingErrors(served):
        sessions = {
            name: runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            for name, path in paths.items()
        }

    def Run(name: str, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        keys = [output.name for output in sessions[name].get_outputs()]
        with _ExplainingErrors(served):
            return dict(zip(keys, sessions[name].run(keys, dict(feeds)), strict=True))

    return Run


@contextlib.contextmanager
def _ExplainingErrors(served: ServedModel) -> Iterator[None]:
    """Turns an error of ONNX Runtime into a UserError that names the layer."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise UserError(
            f"This model converts, but ONNX Runtime cannot run {served.LayerNamedIn(str(error))}: "
            f"{str(error)[:500]}\n{_CURE}"
        ) from None
