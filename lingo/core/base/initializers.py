"""How a variable is declared, and how its first value is drawn."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import random_streams
from lingo.core.devices.sharding import SplitDims
from lingo.core.params import Count, Params, ParamsError

SKIP_LP_REGULARIZATION = "skip_lp_regularization"
"""In `WeightParams.collections`, keeps a variable out of L1, L2 and weight decay."""

_PHILOX = 1


def _MakeFactory(method: Any, default_scale: float = 1.0) -> Callable[..., WeightInit]:
    def Factory(scale: float = default_scale, seed: int | None = None) -> WeightInit:
        return WeightInit(method=method, scale=scale, seed=seed)

    return staticmethod(Factory)


class WeightInit(Params):
    """A distribution for initial weights: `WeightInit.Uniform(0.1, seed=1)`.

    For a shape `[..., a, b]` with r the product of the leading sizes, fan-in is r·a and fan-out
    r·b. For a vector both are its length.

    | method | draw, at scale s |
    | --- | --- |
    | `Constant` | s |
    | `Identity` | s on a matrix's diagonal, and 0 elsewhere |
    | `Gaussian`, `TruncatedGaussian` | deviation s |
    | `Uniform`, `UniformPositive` | in (-s, s), in (0, s) |
    | `...SqrtDim`, `...SqrtFanIn`, `...SqrtFanOut` | s over the root of shape[0], fan-in, fan-out |
    | `Xavier` | uniform in ±s·√(6 / (in + out)) |
    | `GeoMeanXavier` | uniform in ±s·√(3 / √(in·out)) |
    | `UniformUnitScaling` | uniform in ±s·√(3 / in), where for a vector in is 1 |
    | `GaussianSqrtFanAvg` | deviation s·√(2 / (in + out)) |
    | `UniformUnitScalingFanAvg` | uniform in ±√(6s / (in + out)) |
    | `KaimingUniformFanInRelu` | uniform in ±√(6 / in), with in as above. s does not count |
    | `KaimingUniformFanInLeakyRelu` | the same over √(1 + s²): s is the slope, by default √5 |
    """

    method: Literal[
        "constant",
        "gaussian",
        "gaussian_sqrt_dim",
        "gaussian_sqrt_fanavg",
        "gaussian_sqrt_fanin",
        "gaussian_sqrt_fanout",
        "geo_mean_xavier",
        "identity",
        "kaiming_uniform_fanin_leakyrelu",
        "kaiming_uniform_fanin_relu",
        "truncated_gaussian",
        "truncated_gaussian_sqrt_dim",
        "truncated_gaussian_sqrt_fanin",
        "truncated_gaussian_sqrt_fanout",
        "uniform",
        "uniform_positive",
        "uniform_sqrt_dim",
        "uniform_unit_scaling",
        "uniform_unit_scaling_fan_avg",
        "xavier",
    ] = "xavier"
    """The distribution."""
    scale: float = 1.000001
    """The distribution's scale. The odd default marks an unset initialiser, which is inherited."""
    seed: int | None = None
    """Variables of equal seed share one stream of numbers. None takes it from their names."""

    Constant = _MakeFactory("constant")
    Gaussian = _MakeFactory("gaussian")
    GaussianSqrtDim = _MakeFactory("gaussian_sqrt_dim")
    GaussianSqrtFanAvg = _MakeFactory("gaussian_sqrt_fanavg")
    GaussianSqrtFanIn = _MakeFactory("gaussian_sqrt_fanin")
    GaussianSqrtFanOut = _MakeFactory("gaussian_sqrt_fanout")
    GeoMeanXavier = _MakeFactory("geo_mean_xavier")
    Identity = _MakeFactory("identity")
    KaimingUniformFanInLeakyRelu = _MakeFactory("kaiming_uniform_fanin_leakyrelu", math.sqrt(5))
    KaimingUniformFanInRelu = _MakeFactory("kaiming_uniform_fanin_relu")
    TruncatedGaussian = _MakeFactory("truncated_gaussian")
    TruncatedGaussianSqrtDim = _MakeFactory("truncated_gaussian_sqrt_dim")
    TruncatedGaussianSqrtFanIn = _MakeFactory("truncated_gaussian_sqrt_fanin")
    TruncatedGaussianSqrtFanOut = _MakeFactory("truncated_gaussian_sqrt_fanout")
    Uniform = _MakeFactory("uniform")
    UniformPositive = _MakeFactory("uniform_positive")
    UniformSqrtDim = _MakeFactory("uniform_sqrt_dim")
    UniformUnitScaling = _MakeFactory("uniform_unit_scaling")
    UniformUnitScalingFanAvg = _MakeFactory("uniform_unit_scaling_fan_avg")
    Xavier = _MakeFactory("xavier")


def DefaultParamInit() -> WeightInit:
    """The initialiser of a layer for which nobody chose one."""
    return WeightInit()


def IsDefaultParamInit(init: WeightInit) -> bool:
    return init == WeightInit()


class WeightParams(Params):
    """What `CreateVariable` needs to know: `WeightParams([3, 4], WeightInit.Constant(0))`."""

    shape: list[Count] = []
    """The variable's shape."""
    init: WeightInit | None = None
    """None takes the layer's `params_init`."""
    dtype: tf.DType | None = None
    """None takes the layer's `dtype`."""
    collections: list[str] = []
    """Graph collections to add it to, or `SKIP_LP_REGULARIZATION`."""
    tensor_split_dims_mapping: SplitDims = None
    """On a mesh, the mesh axis that each of its axes is cut along, or -1."""

    def __init__(
        self,
        shape: Sequence[int] = (),
        init: WeightInit | None = None,
        dtype: tf.DType | None = None,
        collections: Sequence[str] | None = None,
        device_mesh: Any = None,
        tensor_split_dims_mapping: Sequence[int] | None = None,
    ) -> None:
        given: dict[str, Any] = {"shape": list(shape), "init": init, "dtype": dtype}
        given |= {
            "device_mesh": device_mesh,
            "tensor_split_dims_mapping": tensor_split_dims_mapping,
        }
        super().__init__(**given, collections=list(collections or ()))


def InitialValue(
    init: WeightInit,
    shape: Sequence[int],
    dtype: tf.DType,
    *,
    name: str,
    layer_seed: int | None = None,
    stack: Sequence[int] = (),
) -> tf.Tensor:
    """Draws `[*stack, *shape]` values for the variable `name`. Only `shape` sets the fans.

    The numbers are those of the first run of Lingvo's stateful op. Drawing them without state
    makes them the same eagerly and in a graph, whatever was built before.
    """
    full_shape = tf.constant([*stack, *shape], tf.int64)
    if init.method == "constant":
        return tf.fill(full_shape, tf.cast(tf.constant(init.scale, tf.float64), dtype))
    if not dtype.is_floating:
        raise ParamsError(f"{name} is {dtype.name}, so its init must be WeightInit.Constant.")
    if init.method == "identity":
        if len(shape) != 2:
            raise ParamsError(f"{name} is not a matrix, so its init cannot be WeightInit.Identity.")
        return init.scale * tf.eye(*shape, batch_shape=list(stack), dtype=dtype)
    graph_seed, op_seed = tf.compat.v1.get_seed(_OpSeed(init, name, layer_seed))
    stream = {
        "shape": full_shape,
        "key": tf.constant([graph_seed], tf.uint64),
        "counter": tf.constant([0, op_seed], tf.uint64),
        "alg": _PHILOX,
        "dtype": dtype,
    }
    scale = _Gain(init) * _ShapeFactor(init.method, shape)
    if init.method.startswith("gaussian"):
        return tf.raw_ops.StatelessRandomNormalV2(**stream) * scale
    if init.method.startswith("truncated_gaussian"):
        return tf.raw_ops.StatelessTruncatedNormalV2(**stream) * scale
    unit = tf.raw_ops.StatelessRandomUniformV2(**stream)
    return unit * scale if init.method == "uniform_positive" else unit * (2 * scale) - scale


def _OpSeed(init: WeightInit, name: str, layer_seed: int | None) -> int:
    """Returns the op seed of the variable `name`. It is random if no seed was set at all."""
    if init.seed is not None:
        return init.seed
    if random_streams.GraphSeed() is None:
        return secrets.randbits(31)
    if layer_seed is not None:
        return layer_seed
    return int(hashlib.md5(name.encode(), usedforsecurity=False).hexdigest(), 16) % (2**31 - 1)


def _Gain(init: WeightInit) -> float:
    """Returns the part of the values' scale that does not depend on the variable's shape."""
    match init.method:
        case "kaiming_uniform_fanin_relu":
            return math.sqrt(2)
        case "kaiming_uniform_fanin_leakyrelu":
            return math.sqrt(2 / (1 + init.scale**2))
        case "uniform_unit_scaling_fan_avg":
            return math.sqrt(init.scale)
    return init.scale


def _ShapeFactor(method: str, shape: Sequence[int]) -> float:
    """Returns the factor by which the initialiser `method` scales a weight of this shape."""
    sizes = [max(size, 1) for size in shape] or [1]
    field = math.prod(sizes[:-2])
    fan_in, fan_out = (field * size for size in [sizes[0], *sizes][-2:])
    squares = {
        "sqrt_dim": 1 / sizes[0],
        "sqrt_fanin": 1 / fan_in,
        "sqrt_fanout": 1 / fan_out,
        "sqrt_fanavg": 2 / (fan_in + fan_out),
        "unit_scaling": 3 / math.prod(sizes[:-1]),
        "unit_scaling_fan_avg": 6 / (fan_in + fan_out),
        "relu": 3 / math.prod(sizes[:-1]),
        "geo_mean_xavier": 3 / math.sqrt(fan_in * fan_out),
        "xavier": 6 / (fan_in + fan_out),
    }
    return math.sqrt(next((v for suffix, v in squares.items() if method.endswith(suffix)), 1))
