"""A table of a model's layers, with their output shapes, weights and FLOPs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from lingo.core.base import calls
from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.model.models import BaseModel
from lingo.core.tables import Table

_LAYER_COLUMNS = ("layer", "class", "output shape", "weights", "FLOPs", "device")


def CountWeights(layer: BaseLayer) -> int:
    """The number of values that can be trained."""
    return sum(w.variable.shape.num_elements() for w in layer.Weights() if w.variable.trainable)


class Analysis:
    """Records each layer's output shape and FLOPs while a forward pass is traced."""

    def __init__(self) -> None:
        self._order: dict[BaseLayer, int] = {}
        self._shapes: dict[BaseLayer, str] = {}
        self._flops: dict[BaseLayer, int] = {}
        self._inner_flops: list[list[int]] = [[]]

    def Watching(self) -> contextlib.AbstractContextManager[object]:
        return calls.Observe(self._Watch)

    def _Watch(self, call: calls.Call, run: Callable[[], Any]) -> Any:
        """Runs a layer's call, and records the layer's order, output shape and FLOPs."""
        self._order.setdefault(call.layer, len(self._order))
        self._inner_flops.append([])
        try:
            result = run()
        finally:
            inner = self._inner_flops.pop()
        outputs = [result.logits] if hasattr(result, "logits") else tf.nest.flatten(result)
        if first := next((x.shape for x in outputs if isinstance(x, tf.Tensor)), None):
            self._shapes.setdefault(call.layer, f"[{', '.join(str(n or '?') for n in first)}]")
        flops = _StatedFlops(call)
        if flops is not None or inner:
            self._flops[call.layer] = sum(inner) if flops is None else flops
            self._inner_flops[-1].append(self._flops[call.layer])
        return result

    def Report(self, model: BaseModel) -> str:
        """The text of `model_analysis.txt`."""
        first = _ShortName(model.cluster.WorkerDeviceInModelSplit(0))
        layers = [row for task in model.tasks for row in self._Rows(task, 0, first)]
        variables = [
            (
                w.name,
                str(w.variable.shape.as_list()),
                w.variable.dtype.name,
                f"{w.variable.shape.num_elements():,}",
            )
            for w in model.Weights()
        ]
        return "\n".join(
            [
                *Table(_LAYER_COLUMNS, layers, left=3),
                "",
                *Table(("variable", "shape", "dtype", "size"), variables, left=3),
                "",
                f"total #params: {CountWeights(model):,}",
                "FLOPs are for one call on one batch, forward only. A layer without FPropMeta "
                "counts only its children.\n",
            ]
        )

    def _Rows(self, layer: BaseLayer, depth: int, device: str) -> Iterator[tuple[str, ...]]:
        """Yields the rows of `layer` and its children. `device` is for layers without weights."""
        devices = {_ShortName(w.variable.device) or device for w in layer.Weights()}
        device = ",".join(sorted(devices)) or device
        yield (
            "  " * depth + layer.params.name,
            type(layer).__name__,
            self._shapes.get(layer, "") if depth else "",
            f"{CountWeights(layer):,}",
            f"{self._flops[layer]:,}" if layer in self._flops else "",
            device,
        )
        used = [c for c in layer.children.Flatten() if c in self._order or c.Weights()]
        for child in sorted(used, key=lambda c: self._order.get(c, len(self._order))):
            yield from self._Rows(child, depth + 1, device.partition(",")[0])


def _ShortName(device: str) -> str:
    """`GPU:1`, or `ps:0/CPU:0` for a device of a named job."""
    spec = tf.DeviceSpec.from_string(device)
    process = "" if spec.job in (None, "localhost") else f"{spec.job}:{spec.task or 0}/"
    return f"{process}{spec.device_type}:{spec.device_index or 0}" if spec.device_type else ""


def _StatedFlops(call: calls.Call) -> int | None:
    """Returns the FLOPs that `FPropMeta` gives for a call, taking unknown sizes as 1."""

    def ToShape(x: Any) -> Any:
        return Shape([size or 1 for size in x.shape]) if isinstance(x, tf.Tensor) else x

    if call.method not in ("FProp", "Logits"):  # A task may call its softmax in two halves.
        return None
    try:
        args, kwargs = tf.nest.map_structure(ToShape, (call.args, call.kwargs))
        return int(call.layer.FPropMeta(call.layer.params, *args, **kwargs).flops)
    except Exception:  # A figure in a report must not stop a run.
        return None
