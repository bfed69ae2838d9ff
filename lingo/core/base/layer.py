"""BaseLayer, from which every layer, task, model, optimiser and input generator derives."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import tensorflow as tf

from lingo.core import left_out
from lingo.core.base import building, factored, initializers, random_streams, shapes, weight_noise
from lingo.core.base.accumulator import Accumulator
from lingo.core.base.building import JoinNames, Place, Weight
from lingo.core.base.initializers import WeightInit, WeightParams
from lingo.core.base.shapes import Axis, InputError
from lingo.core.base.weight_noise import WeightNoise
from lingo.core.devices import cluster
from lingo.core.params import InstantiableParams, ParamsError, nested_map
from lingo.core.params.nested_map import NestedMap
from lingo.errors import Suggest

__all__ = ["Accumulator", "BaseLayer", "InputError", "Weight", "initializer"]

_T = TypeVar("_T")
_P = TypeVar("_P", covariant=True)
_ChildParams = TypeVar("_ChildParams", bound="BaseLayer.Params")

UNREGULARIZED = "skip_lp_regularization"
"""An attribute that marks a variable, for code that is given variables and not `Weight`s."""

_NAME = re.compile(r"([A-Za-z0-9][A-Za-z0-9_./-]*)?")
_NO_NOISE = WeightNoise()
_INHERITED_IF_NONE = (
    "fprop_dtype",
    "random_seed",
    "is_eval",
    "is_inference",
    "jit_compile",
    "skip_lp_regularization",
)


class _Configured(Protocol[_P]):
    """Lets a type checker see that `layer.params` is of that layer's own Params class."""

    @property
    def Params(self) -> Callable[..., _P]: ...


class BaseLayer(metaclass=building.LayerMeta):
    """A function of weights and inputs, built from Params.

    A subclass declares a nested `Params`, makes its children and variables in `__init__` (or its
    variables in `_CreateLayerVariables`), and implements `FProp(theta, ...)`, which reads weights
    only through `theta`. Once built, a layer and its params do not change.

    >>> class Scale(BaseLayer):
    ...     class Params(BaseLayer.Params):
    ...         dim: int = 1
    ...
    ...     def __init__(self, params):
    ...         super().__init__(params)
    ...         self.CreateVariable("w", WeightParams([self.params.dim], WeightInit.Constant(2)))
    ...
    ...     def FProp(self, theta, inputs):
    ...         return theta.w * self.CheckInput(inputs, "inputs", [..., "dim"])
    >>> Scale.Params(name="scale", dim=2).Instantiate().FPropDefaultTheta([1, 3]).numpy().tolist()
    [2.0, 6.0]
    """

    class Params(InstantiableParams):
        name: str = ""
        """The layer's part of its variables' names. An unnamed child takes its key."""
        dtype: tf.DType = tf.float32
        """The dtype of the variables. Inherited while it is float32."""
        fprop_dtype: tf.DType | None = None
        """The dtype to compute in, if not `dtype`: `theta` and inputs are cast to it. Inherited."""
        random_seed: int | None = None
        """Seeds this layer's draws, and its weights if `tf.random.set_seed` was called.

        Inherited, so weights of equal shape then start equal.
        """
        params_init: WeightInit = WeightInit()
        """How weights start. Inherited while it is the default."""
        is_eval: bool | None = None
        """Fixes `do_eval`, whatever the cluster says. Inherited."""
        is_inference: bool | None = None
        """The layer is built for serving, which implies `do_eval`. Inherited."""
        jit_compile: bool | None = None
        """Compiles `FProp` with XLA, anew for each shape; for a task, in one with its gradient.

        Inherited.
        """
        skip_lp_regularization: bool | None = None
        """Keeps the weights out of L1, L2 and weight decay. Inherited."""
        vn: WeightNoise = WeightNoise()
        """Noise on the weights while training. Inherited while it is the default."""

        _OMITTED_IF_DEFAULT: ClassVar[tuple[str, ...]] = ("vn",)

    _SCOPES_CHILDREN: ClassVar[bool] = True
    """False leaves this layer's name out of the names of its children's variables."""

    _place: Place
    _variable_scope: str
    """The `tf.variable_scope` that was open when this layer's construction began."""
    _evaluates_by_default = False
    """Whether the layer is part of a model that was built by hand for a held-out set."""

    def __init__(self, params: Params) -> None:
        params.Validate()
        if not _NAME.fullmatch(params.name):
            raise ParamsError(f"name {params.name!r} may hold only letters, digits and _ . / -")
        self._given_params = params
        self._params = params.Copy()
        self._children = NestedMap()
        self._weights = NestedMap()
        self._accumulators = NestedMap()
        self._adapters: dict[str, BaseLayer] = {}

    def _CreateLayerVariables(self) -> None:
        """Runs after `__init__`, for subclasses that make their variables apart from it."""

    def _FinishBuilding(self) -> None:
        if "_params" not in vars(self):
            raise TypeError("__init__ must call super().__init__(params).")
        self._CreateLayerVariables()
        self._params.Freeze()

    # What a layer is.

    @property
    def params(self: _Configured[_P]) -> _P:
        """This layer's own copy of its params, with what it inherited."""
        return self._params  # type: ignore[attr-defined, no-any-return]

    @property
    def path(self) -> str:
        """The names of the layers from the root to this one: `lenet5/conv0`."""
        return self._place.path

    @property
    def cluster(self) -> cluster.Cluster:
        return cluster.Current()

    @property
    def do_eval(self) -> bool:
        """Whether to evaluate and not train. It follows the cluster at the time of the call."""
        p = self._params
        if p.is_eval is not None:
            return p.is_eval
        return p.is_inference or self.cluster.do_eval or self._is_evaluating_by_default

    @property
    def _is_evaluating_by_default(self) -> bool:
        return self._evaluates_by_default and self.cluster.params.do_eval is None

    @property
    def fprop_dtype(self) -> tf.DType:
        """The dtype that this layer computes in."""
        return self._params.fprop_dtype or self._params.dtype

    @property
    def children(self) -> NestedMap:
        return self._children.DeepCopy()

    @property
    def vars(self) -> NestedMap:
        """The variables of this layer and its children, in the shape of the layer tree."""
        return self._Tree(lambda layer: layer._weights.Transform(lambda weight: weight.variable))

    @property
    def theta(self) -> NestedMap:
        """`vars` as `FProp` takes them: the trainable ones cast to `fprop_dtype`, and with `vn`."""
        theta = self.MakeTheta(lambda weight: weight.variable)
        if self.do_eval or not any(layer._params.vn.global_vn for layer in self.Layers()):
            return theta
        with random_streams.Pass():
            return self.AddGlobalVN(theta)

    def MakeTheta(self, read: Callable[[Weight], tf.Tensor]) -> NestedMap:
        """Returns a `theta` with `read(weight)`, such as an average, in each variable's place."""

        def Read(layer: BaseLayer, weight: Weight) -> tf.Tensor:
            value, dtype = read(weight), layer._params.fprop_dtype
            adapter = layer._adapters.get(weight.name)
            if adapter or weight.declared_dtype:
                change = adapter.FProp(adapter.MakeTheta(read)) if adapter else ()
                dtype = dtype or weight.declared_dtype or value.dtype
                return factored.Factors(value, *change).Compose(dtype)
            is_cast = dtype not in (None, value.dtype) and value.dtype.is_floating
            return tf.cast(value, dtype) if is_cast and weight.variable.trainable else value

        return self._Tree(lambda layer: layer._weights.Transform(lambda w: Read(layer, w)))

    def AddGlobalVN(self, theta: NestedMap) -> NestedMap:
        """`theta` with the noise of `vn.global_vn`. Override it to `AddVN` to your own weights."""
        for key, weight in self._weights.FlattenItems():
            if weight.variable.trainable and self._TakesNoise(key):
                theta.Set(key, self.AddVN(theta.GetItem(key)))
        for key, child in self._children.FlattenItems():
            theta.Set(key, child.AddGlobalVN(theta.GetItem(key)))
        return theta

    def AddVN(
        self, value: tf.Tensor, per_step: bool = False, channel_reverse: bool = False
    ) -> tf.Tensor:
        """A weight with the noise of `vn.global_vn`, or of `vn.per_step_vn`, while training.

        With `channel_reverse`, `PerChannelLinf` takes the first axis for the channels.
        """
        if self.do_eval:
            return value
        return weight_noise.Add(self._params.vn, value, self.path, per_step, channel_reverse)

    def _TakesNoise(self, key: str) -> bool:
        """Whether `vn.global_vn` applies to this layer's own weight of this key."""
        return False

    def _AdaptWeights(self, adapters: Mapping[str, Params]) -> list[BaseLayer]:
        """Builds a LoRA adapter for each weight that `adapters` names, and returns them.

        From then on, `theta` adds the product of an adapter's outputs to its weight.
        """
        built = []
        for layer in list(self.Layers()):
            for name in (w.name for w in layer._weights.Flatten() if w.name in adapters):
                if name in layer._adapters:  # Another task shares the layer.
                    building.Share(layer._adapters[name], adapters[name])
                else:
                    stem = name.removesuffix("/var")
                    place = Place(stem, stem, stack=layer._place.stack, taken=layer._place.taken)
                    layer._adapters[name] = building.InstantiateAt(place, adapters[name])
                built.append(layer._adapters[name])
        return built

    def Layers(self) -> Iterator[BaseLayer]:
        """This layer and all beneath it, once each, in the order in which they were made."""
        seen, pending = set(), [self]
        while pending:
            if id(layer := pending.pop()) not in seen:
                seen.add(id(layer))
                yield layer
                pending += reversed(nested_map.Flatten(list(layer._children.values())))
                pending += reversed(layer._adapters.values())

    def Weights(self) -> list[Weight]:
        """Every variable of this layer and those beneath it, once each."""
        return [weight for layer in self.Layers() for weight in layer._weights.Flatten()]

    def _Tree(self, values_of: Callable[[BaseLayer], NestedMap]) -> NestedMap:
        """Returns a map in the shape of the layer tree, with `values_of(layer)` for each layer."""
        return NestedMap(
            self._children.Transform(lambda child: child._Tree(values_of)), **values_of(self)
        )

    def __getattr__(self, name: str) -> Any:
        if isinstance(member := getattr(type(self), name, None), property):
            return member.__get__(self)  # It raised AttributeError: show that one.
        children = vars(self).get("_children", {})
        if name not in children:
            advice = Suggest(name, children)
            unknown = f"{type(self).__name__} has no child or attribute {name}.{advice}"
            raise AttributeError(left_out.ExplanationOfMethod(type(self), name) or unknown)
        return children[name]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"

    # Building.

    def CreateVariable(
        self, name: str, var_params: WeightParams, trainable: bool = True, *, key: str = ""
    ) -> None:
        """Makes the variable `<scope>/<name>/var`, as `theta.<name>` or under `key` (`wm[0]`)."""
        p, place = self._params, self._place
        self._CheckKeyIsFree(key or name)
        if not place.scope:
            raise ParamsError("name is not set, and a layer with variables needs one.")
        stem = JoinNames(place.scope, self._OpenedScope(), name)
        if stem in place.taken:
            raise ParamsError(f"two variables are named {stem}. Give their layers different names.")
        place.taken.add(stem)
        init, dtype = var_params.init or p.params_init, var_params.dtype or p.dtype
        may_be_frozen = trainable and dtype.is_floating
        stored = place.storage_dtype(f"{stem}/var", var_params.shape) if may_be_frozen else None
        mapping = var_params.tensor_split_dims_mapping
        split = None if mapping is None else (*[-1] * len(place.stack), *mapping)
        with tf.init_scope(), tf.name_scope(""):
            variable = tf.Variable(
                lambda: initializers.InitialValue(
                    init,
                    var_params.shape,
                    stored or dtype,
                    name=stem,
                    layer_seed=p.random_seed,
                    stack=place.stack,
                ),
                name=f"{stem}/var",
                trainable=trainable,
                split=split,  # For `mesh.VariableCreator`.
            )
            # Eagerly a collection would keep the variable for good, but each test has its own.
            if not tf.executing_eagerly() or self.cluster.in_unit_test:
                collections = [*var_params.collections, f"{type(self).__name__}_vars"]
                tf.compat.v1.add_to_collections(collections, variable)
        skip = initializers.SKIP_LP_REGULARIZATION in var_params.collections
        regularized = not (skip or p.skip_lp_regularization)
        if not regularized:
            setattr(variable, UNREGULARIZED, True)
        declared = dtype if stored else None
        weight = Weight(f"{stem}/var", variable, regularized, split, len(place.stack), declared)
        self._weights.Set(key or name, weight)

    def CreateChild(
        self,
        name: str,
        params: Params,
        *,
        scope: str | None = None,
        stack: int | None = None,
        shared: Mapping[str, BaseLayer] | None = None,
    ) -> None:
        """Builds a child, as `self.<name>`, whose weights are `theta.<name>`.

        Args:
            name: The child's key.
            params: Its params, which are copied and then inherit from this layer's.
            scope: Replaces its `p.name` in its variables' names. With "" it shares this layer's.
            stack: Gives each variable beneath it a leading axis of this size.
            shared: Layers for it to use in place of its own children of those keys.
        """
        self._CheckChildKeyIsFree(name)
        self._children[name] = self._BuildChild(name, params, scope, stack, shared)

    def CreateChildren(
        self, name: str, params: Sequence[Any] | Mapping[str, Any], *, devices: Sequence[str] = ()
    ) -> None:
        """Builds a list or dict of children. Unnamed ones are `<name>_0`, `<name>_1` and so on.

        `devices`, if given, has a place for each one's variables.
        """
        self._CheckChildKeyIsFree(name)
        tree = NestedMap.FromNestedDict(params if isinstance(params, Mapping) else list(params))
        built = []
        for index, leaf in enumerate(nested_map.Flatten(tree)):
            with tf.device(devices[index] if devices else ""):
                built.append(self._BuildChild(f"{name}_{index}", leaf))
        self._children[name] = nested_map.Pack(tree, built)

    def AddChild(self, name: str, child: BaseLayer) -> None:
        """Adopts a layer that is built already, to share its weights."""
        self._CheckChildKeyIsFree(name)
        self._children[name] = child

    @staticmethod
    def CopyBaseParams(from_params: Params, to_params: _ChildParams) -> _ChildParams:
        """Gives `to_params` what a child inherits, and returns it."""
        if to_params.dtype == tf.float32:
            to_params.dtype = from_params.dtype
        if initializers.IsDefaultParamInit(to_params.params_init):
            to_params.params_init = from_params.params_init.Copy()
        if to_params.vn == _NO_NOISE:
            to_params.vn = from_params.vn.Copy()
        for name in _INHERITED_IF_NONE:
            if getattr(to_params, name) is None:
                setattr(to_params, name, getattr(from_params, name))
        return to_params

    def _BuildChild(
        self,
        key: str,
        params: Params,
        scope: str | None = None,
        stack: int | None = None,
        shared: Mapping[str, BaseLayer] | None = None,
    ) -> Any:
        """Builds the child `key` from a copy of `params`, or takes the layer shared under that key.

        Args:
            key: The child's key in this layer, and its name if `params` gives none.
            params: The child's params.
            scope: The child's part of its variables' names. None is its name.
            stack: The size of a new leading axis on all of its variables, for a repeated layer.
            shared: Existing layers that the child takes as its own children, by key.
        """
        if not isinstance(params, BaseLayer.Params):
            raise ParamsError(f"the child {key} needs a layer's Params(), but has {params!r}.")
        params = self.CopyBaseParams(self._params, params.Copy())
        params.name = params.name or key.lstrip("_")
        here = self._place
        if key in here.shared:
            return building.Share(here.shared[key], params)
        own_scope = here.scope if self._SCOPES_CHILDREN else here.outer_scope
        outer_scope = JoinNames(own_scope, self._OpenedScope())
        place = Place(
            path=JoinNames(here.path, params.name),
            scope=JoinNames(outer_scope, params.name if scope is None else scope),
            outer_scope=outer_scope,
            stack=here.stack if stack is None else (*here.stack, stack),
            shared=shared or {},
            taken=here.taken,
            storage_dtype=here.storage_dtype,
            uses_variable_scopes=here.uses_variable_scopes,
        )
        return building.InstantiateAt(place, params)

    def _OpenedScope(self) -> str:
        """The name of any `tf.variable_scope` that this layer has opened while it is built."""
        if not self._place.uses_variable_scopes:
            return ""
        current: str = tf.compat.v1.get_variable_scope().name
        return current.removeprefix(self._variable_scope).lstrip("/")

    def _CheckKeyIsFree(self, key: str) -> None:
        """Raises ParamsError unless a child or variable may still be added under `key`."""
        if self._params.IsImmutable():
            raise ParamsError(f"cannot add {key} to a layer that is built. Make it in __init__.")
        if key in self._children or self._weights.Get(key) is not None:
            raise ParamsError(f"it already has a child or variable named {key}.")

    def _CheckChildKeyIsFree(self, key: str) -> None:
        """Checks that `key` is free, and that none of lingo's own attributes would hide it."""
        self._CheckKeyIsFree(key)
        owner = next((cls for cls in type(self).__mro__ if key in vars(cls)), None)
        if owner and owner.__module__.startswith("lingo."):
            raise ParamsError(f"self.{key} is {owner.__name__}'s own. Give the child another key.")

    # Running.

    def FProp(self, theta: NestedMap, *args: Any, **kwargs: Any) -> Any:
        """Computes the outputs from the weights `theta` and the inputs."""
        raise NotImplementedError("it does not implement FProp.")

    def FPropDefaultTheta(self, *args: Any, **kwargs: Any) -> Any:
        """`FProp` with this layer's own weights."""
        return self.FProp(self.theta, *args, **kwargs)

    @classmethod
    def FPropMeta(cls, p: Any, *args: Any, **kwargs: Any) -> NestedMap:
        """Returns `flops` and `out_shapes` for `tshape.Shape` inputs, with no layer built."""
        raise NotImplementedError(f"{cls.__name__} does not implement FPropMeta.")

    def NextSeed(self) -> tf.Tensor:
        """A seed for a `tf.random.stateless_*` op, new at each step and each call."""
        return random_streams.NextSeed(self.path, self._params.random_seed)

    def CheckInput(self, value: Any, name: str, axes: Sequence[Axis]) -> tf.Tensor:
        """`value` as a tensor of `fprop_dtype`, or an InputError that says what was expected.

        `axes` is a shape such as `["batch", ..., "input_dim"]`. A name that is a param of this
        layer stands for its value. Floats of another dtype are cast only if `p.fprop_dtype` is set.
        """
        tensor = self._CheckShape(value, name, axes, self.fprop_dtype)
        if tensor.dtype == self.fprop_dtype:
            return tensor
        if not tensor.dtype.is_floating or self._params.fprop_dtype is None:
            raise InputError(
                f"{name} must be {self.fprop_dtype.name}, but is {tensor.dtype.name}. Cast it, or "
                "set the layer's dtype or fprop_dtype."
            )
        return tf.cast(tensor, self.fprop_dtype)

    def CheckIds(self, value: Any, name: str, axes: Sequence[Axis]) -> tf.Tensor:
        """As `CheckInput`, for integers."""
        tensor = self._CheckShape(value, name, axes, None)
        if not tensor.dtype.is_integer:
            raise InputError(f"{name} must be int32 or int64, but is {tensor.dtype.name}.")
        return tensor if tensor.dtype == tf.int64 else tf.cast(tensor, tf.int32)

    def CheckPaddings(self, value: Any, name: str, axes: Sequence[Axis]) -> tf.Tensor:
        """As `CheckInput`, for a mask of 0s and 1s, which may come in any dtype."""
        return tf.cast(self._CheckShape(value, name, axes, None), self.fprop_dtype)

    def _CheckShape(
        self, value: Any, name: str, axes: Sequence[Axis], dtype_hint: tf.DType | None
    ) -> tf.Tensor:
        if value is None or isinstance(value, Mapping):
            raise InputError(f"{name} must be a tensor, but is a {type(value).__name__}.")
        tensor = tf.convert_to_tensor(value, dtype_hint=dtype_hint)
        p = self._params
        sized = [(a, p.Get(a) or None) if isinstance(a, str) and a in p else a for a in axes]
        shapes.CheckShape(tensor, name, sized)
        return tensor

    # Accumulators.

    @property
    def accumulators(self) -> NestedMap:
        """The accumulators of this layer and its children, in the shape of the layer tree."""
        return self._Tree(lambda layer: layer._accumulators)

    def RegisterAccumulator(self, name: str, accumulator: Accumulator) -> None:
        self._CheckKeyIsFree(name)
        self._accumulators[name] = accumulator

    def GetAccumulatorValues(self) -> NestedMap:
        return self.accumulators.Transform(lambda accumulator: accumulator.GetValue())

    def SetAccumulatorValues(self, values: NestedMap) -> None:
        for accumulator, value in zip(self.accumulators.Flatten(), values.Flatten(), strict=True):
            accumulator.SetValue(value)


def initializer(method: _T) -> _T:
    """Returns `method`. Older Lingvo layers decorate `__init__` with this; lingo needs nothing."""
    return method
