"""Activation functions, by the names that params give them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.base.tshape import Shape
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.errors import Suggest

__all__ = [
    "Activation",
    "ActivationLayer",
    "DimMultiplier",
    "GatedActivation",
    "GetFlops",
    "GetFn",
    "IsSupported",
]

Activation = Literal[
    "GELU",
    "GELU_APPROXIMATE",
    "GELU_RAW",
    "LEAKY_RELU",
    "NONE",
    "RELU",
    "RELU6",
    "SIGMOID",
    "SOFTPLUS",
    "SQUARED_RELU",
    "SWISH",
    "TANH",
]
"""The type of an `activation` param. GELU is exact; the other two use the tanh approximation."""

GatedActivation = Literal[
    "BILINEAR_GLU", "GELU_APPROXIMATE_GLU", "GELU_GLU", "GLU", "RELU_GLU", "SWISH_GLU"
]
"""Gated activations halve the width: they multiply the first half by an activation of the
second."""


class _Entry(NamedTuple):
    fn: Callable[[tf.Tensor], tf.Tensor]
    flops: int
    dim_multiplier: int = 1


def _Gated(gate: _Entry) -> _Entry:
    def Fn(x: tf.Tensor) -> tf.Tensor:
        values, gates = tf.split(x, 2, axis=-1)
        return values * gate.fn(gates)

    return _Entry(Fn, gate.flops + 1, dim_multiplier=2)


def _TanhGelu(x: tf.Tensor) -> tf.Tensor:
    """The tanh approximation of GELU (Hendrycks and Gimpel, 2016).

    TensorFlow's version is not used, because it rounds a constant to float32 in any dtype.
    """
    x = tf.convert_to_tensor(x)
    return 0.5 * x * (1.0 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * tf.pow(x, 3))))


_ENTRIES = {
    "GELU": _Entry(tf.nn.gelu, 15),
    "GELU_APPROXIMATE": _Entry(_TanhGelu, 6),
    "GELU_RAW": _Entry(_TanhGelu, 15),
    "LEAKY_RELU": _Entry(tf.nn.leaky_relu, 5),
    "NONE": _Entry(lambda x: x, 0),
    "RELU": _Entry(tf.nn.relu, 1),
    "RELU6": _Entry(tf.nn.relu6, 1),
    "SIGMOID": _Entry(tf.sigmoid, 4),
    "SOFTPLUS": _Entry(tf.nn.softplus, 3),
    "SQUARED_RELU": _Entry(lambda x: tf.square(tf.nn.relu(x)), 2),
    "SWISH": _Entry(lambda x: x * tf.sigmoid(x), 5),
    "TANH": _Entry(tf.tanh, 7),
}
_ENTRIES |= {
    "BILINEAR_GLU": _Gated(_ENTRIES["NONE"]),
    "GELU_APPROXIMATE_GLU": _Gated(_ENTRIES["GELU_APPROXIMATE"]),
    "GELU_GLU": _Gated(_ENTRIES["GELU"]),
    "GLU": _Gated(_ENTRIES["SIGMOID"]),
    "RELU_GLU": _Gated(_ENTRIES["RELU"]),
    "SWISH_GLU": _Gated(_ENTRIES["SWISH"]),
}


def IsSupported(activation_name: str) -> bool:
    return activation_name in _ENTRIES


def GetFn(activation_name: str) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns the activation function that has this name.

    >>> GetFn("RELU6")(tf.constant([-1.0, 3.0, 7.0])).numpy().tolist()
    [0.0, 3.0, 6.0]
    """
    return _Find(activation_name).fn


def GetFlops(activation_name: str) -> int:
    """Roughly how many operations the function takes for each element."""
    return _Find(activation_name).flops


def DimMultiplier(activation_name: str) -> int:
    """How many inputs the function takes for each output: 2 if it is gated, else 1."""
    return _Find(activation_name).dim_multiplier


class ActivationLayer(BaseLayer):
    """An activation function as a layer."""

    class Params(BaseLayer.Params):
        activation: Activation | GatedActivation = "RELU"
        """The function."""

    def FProp(
        self, theta: NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        """Applies the activation. Returns `(outputs, paddings)` if `paddings` is given."""
        outputs = GetFn(self.params.activation)(tf.convert_to_tensor(inputs))
        return outputs if paddings is None else (outputs, paddings)

    @classmethod
    def FPropMeta(cls, p: Params, inputs: Shape, paddings: Shape | None = None) -> NestedMap:
        outputs = Shape([*inputs[:-1], inputs[-1] // DimMultiplier(p.activation)])
        out_shapes = (outputs,) if paddings is None else (outputs, paddings)
        return NestedMap(flops=outputs.size * GetFlops(p.activation), out_shapes=out_shapes)


def _Find(name: str) -> _Entry:
    if not IsSupported(name):
        raise ParamsError(f"There is no activation {name!r}.{Suggest(name, _ENTRIES)}")
    return _ENTRIES[name]
