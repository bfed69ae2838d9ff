"""Stacks of Transformer layers, each with its own variables or with all of them stacked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import tensorflow as tf

from lingo.core.base import compilation
from lingo.core.base.layer import BaseLayer
from lingo.core.base.shapes import InputError
from lingo.core.base.tshape import Shape
from lingo.core.layers.attention.batch_major.multi_headed import MultiHeadedAttention
from lingo.core.layers.attention.batch_major.sublayer import CacheLayoutKwargs
from lingo.core.layers.attention.batch_major.transformer import TransformerLayer
from lingo.core.layers.combinators.children import Meta
from lingo.core.layers.combinators.rematerialization import Rematerialize
from lingo.core.layers.combinators.stacked import RepeatLayer
from lingo.core.layers.dropout import DropoutRate
from lingo.core.layers.layer_norm import LayerNorm
from lingo.core.layers.pipelining import schedule
from lingo.core.params import REQUIRED, Count, ParamsError, Size, UnusedParams
from lingo.core.params.nested_map import NestedMap


class StackedTransformerLayers(BaseLayer):
    """`num_layers` Transformer layers in a row, and optionally a norm."""

    class Params(BaseLayer.Params):
        num_layers: Size = 0
        """The number of layers."""
        mdl_dim: Size = REQUIRED
        """The width of inputs and outputs."""
        hidden_dim: Size = REQUIRED
        """The width of each feed-forward layer's hidden layer."""
        num_atten_heads: Size = REQUIRED
        """The number of heads."""
        dropout_prob: DropoutRate | None = None
        """Every dropout rate in the layers. None leaves those of the template."""
        mask_self_atten: bool = False
        """Makes the self-attention causal."""
        has_aux_atten: bool = False
        """Gives each layer cross-attention."""
        packed_input: bool = False
        """Rows hold several sequences, which segment masks keep apart."""
        add_unnormalized_input: bool = True
        """The skip connections around attention carry the raw input, not the normalised one."""
        transformer_layer_params_tpl: TransformerLayer.Params | list[TransformerLayer.Params] = (
            TransformerLayer.Params()
        )
        """The layers. Each entry of a list serves an equal run of consecutive layers."""
        sliding_window: Size | None = None
        """Lets self-attention see only this many steps, the present one among them."""
        global_layers: list[Count] = []
        """The layers, counted from 0, that have no such window."""
        global_rope_tpl: BaseLayer.Params | None = None
        """The rotary positions of those layers, if they differ from the template's."""
        final_layer_norm: bool = False
        """Normalises the outputs."""
        layernorm_tpl: BaseLayer.Params = LayerNorm.Params()
        """The norm that `final_layer_norm` applies."""
        remat: bool = False
        """Recomputes each layer's activations for the gradient, so as not to keep them."""
        num_stages: Size = 1
        """Above 1, makes a pipeline: stage i, an equal run of layers, is on device i of the split.

        Variables keep their names. Each stage is rematerialised.
        """
        num_micro_batches: Size = 1
        """How many parts the pipeline cuts the batch into."""

        def _UnusedParams(self) -> UnusedParams:
            if not self.global_layers:
                yield ["global_rope_tpl"], "there are no global_layers."
            if not (self.sliding_window or self.global_rope_tpl):
                yield ["global_layers"], "no layer has a window. Set sliding_window."

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        p = self.params
        if p.num_stages > p.num_layers:
            raise ParamsError(f"num_stages is {p.num_stages}, but num_layers only {p.num_layers}.")
        if p.num_stages == 1 and p.num_micro_batches > 1:
            raise ParamsError("num_micro_batches is for a pipeline. Set num_stages to 2 or more.")
        stages = [i * p.num_stages // p.num_layers for i in range(p.num_layers)]
        self._stages = [
            [layer for layer, its_stage in enumerate(stages) if its_stage == stage]
            for stage in range(p.num_stages)
        ]
        devices = [schedule.Device(stage) for stage in stages] if p.num_stages > 1 else ()
        self.CreateChildren("x_layers", _AllLayerParams(p), devices=devices)
        if p.final_layer_norm:
            self.CreateChild("final_ln", _FinalNormParams(p))

    def FProp(
        self,
        theta: NestedMap,
        query_vec: tf.Tensor,
        paddings: tf.Tensor | None = None,
        aux_vec: tf.Tensor | None = None,
        aux_paddings: tf.Tensor | None = None,
        per_step_padding_override: tf.Tensor | None = None,
        segment_mask: tf.Tensor | None = None,
        aux_segment_mask: tf.Tensor | None = None,
        collect_per_layer_output: bool = False,
    ) -> tuple[Any, ...]:
        """Transforms `[batch, time, mdl_dim]`, with the arguments of `TransformerLayer.FProp`.

        Returns:
            The outputs and the paddings; then, if `collect_per_layer_output`, a list of the
            outputs of each layer.
        """
        p = self.params
        x = self.CheckInput(query_vec, "query_vec", ["batch", "time", "mdl_dim"])
        masks = {
            "per_step_padding_override": per_step_padding_override,
            "segment_mask": segment_mask,
            "aux_segment_mask": aux_segment_mask,
        }
        stages = [self._Stage(theta, indices, collect_per_layer_output) for indices in self._stages]
        state = NestedMap(each=[x], others=(paddings, aux_vec, aux_paddings), masks=masks)
        if p.num_stages > 1:
            state = schedule.Run(stages, state, p.num_micro_batches)
        else:
            state = stages[0].fn(stages[0].theta, state)
        outputs = self._ApplyFinalNorm(theta, state.each[-1]), paddings
        return (*outputs, state.each[1:]) if collect_per_layer_output else outputs

    def _Stage(
        self, theta: NestedMap, indices: list[int], keep_all_outputs: bool
    ) -> schedule.Stage:
        """Returns the pipeline stage that runs the layers at `indices`.

        The stages pass on a NestedMap whose list `each` ends in the latest activations. With
        `keep_all_outputs`, that list also holds the stack's input and each earlier layer's output.
        """
        layers = [self.x_layers[i] for i in indices]

        def Run(weights: list[NestedMap], state: NestedMap) -> NestedMap:
            each = state.each
            for layer, layer_theta in zip(layers, weights, strict=True):
                run = functools.partial(_LayerOutputs, layer)
                args = (layer_theta, each[-1], *state.others), state.masks
                x = Rematerialize(run, *args, layer=layer) if self.params.remat else run(*args)
                each = [*each, x] if keep_all_outputs else [x]
            is_last = layers[-1] is self.x_layers[-1]
            return NestedMap(each=each) if is_last else NestedMap(state, each=each)

        accumulators = [
            accumulator for layer in layers for accumulator in layer.accumulators.Flatten()
        ]
        return schedule.Stage(Run, [theta.x_layers[i] for i in indices], accumulators)

    def InitStates(
        self,
        theta: NestedMap,
        target_batch_size: int | tf.Tensor,
        target_max_length: int | tf.Tensor,
        *,
        batch_major: bool = False,
    ) -> NestedMap:
        """An empty cache for each layer, as the list `x_layers`."""
        layers = zip(self.x_layers, theta.x_layers, strict=True)
        sizes = target_batch_size, target_max_length
        layout = CacheLayoutKwargs(batch_major)
        return NestedMap(x_layers=[layer.InitStates(w, *sizes, **layout) for layer, w in layers])

    def PackSource(
        self, theta: NestedMap, aux_vec: tf.Tensor, aux_paddings: tf.Tensor | None
    ) -> NestedMap:
        """Returns each layer's cross-attention keys and values, for `ExtendStep`'s `aux_vec`."""
        layers = zip(self.x_layers, theta.x_layers, strict=True)
        return NestedMap(x_layers=[x.PackSource(w, aux_vec, aux_paddings) for x, w in layers])

    def ExtendStep(
        self,
        theta: NestedMap,
        query_vec: tf.Tensor,
        aux_vec: tf.Tensor | NestedMap | None,
        aux_paddings: tf.Tensor | None,
        cached_states: NestedMap,
        time_step: int | tf.Tensor,
        use_short_seq_opt: bool = False,
        **kwargs: Any,
    ) -> tuple[tf.Tensor, NestedMap]:
        """The next steps, `[batch, steps, mdl_dim]`, and the new caches.

        The arguments are those of `TransformerLayer.ExtendStep`.
        """
        caches = cached_states.get("x_layers", ()) if isinstance(cached_states, dict) else ()
        if len(caches) != len(self.x_layers):
            raise InputError("cached_states must hold a cache for each layer: see InitStates.")
        x, states = query_vec, []
        sources = aux_vec.x_layers if isinstance(aux_vec, NestedMap) else [aux_vec] * len(caches)
        steps = self._StepFunctions(is_one_step=x.shape[1] == 1)
        for step, weights, source, old in zip(steps, theta.x_layers, sources, caches, strict=True):
            x, new = step(weights, x, source, aux_paddings, old, time_step, kwargs)
            states.append(new)
        return self._ApplyFinalNorm(theta, x), NestedMap(x_layers=states)

    def _StepFunctions(self, is_one_step: bool) -> Sequence[Callable[..., Any]]:
        """Returns a function for each layer that runs `_ExtendLayer` on it.

        Under `compilation.CompilingSteps`, layers with equal params share one traced function.
        """
        step_fns = [functools.partial(_ExtendLayer, layer) for layer in self.x_layers]
        # A user's layer may read weights that are not in `theta`, and so cannot stand for another.
        is_built_in = all(type(layer).__module__.startswith("lingo.") for layer in self.Layers())
        if tf.executing_eagerly() or not (compilation.CompilesSteps() and is_built_in):
            return step_fns
        kinds = [layer.params.Copy().Set(name="").ToText() for layer in self.x_layers]
        shared = {
            kind: compilation.Shared(step, jit_compile=is_one_step)
            for kind, step in zip(kinds, step_fns, strict=True)
        }

        def Call(kind: str, theta: NestedMap, *arguments: Any) -> Any:
            # A trace would hold on to variables, but takes new tensors at each call.
            return shared[kind](theta.Transform(tf.convert_to_tensor), *arguments)

        return [functools.partial(Call, kind) for kind in kinds]

    def _ApplyFinalNorm(self, theta: NestedMap, x: tf.Tensor) -> tf.Tensor:
        return self.final_ln.FProp(theta.final_ln, x) if self.params.final_layer_norm else x

    @classmethod
    def FPropMeta(
        cls,
        p: Params,
        inputs: Shape,
        paddings: Shape | None = None,
        aux: Shape | None = None,
        *unused: Shape | None,
    ) -> NestedMap:
        flops = sum(Meta(layer, inputs, paddings, aux).flops for layer in _AllLayerParams(p))
        if p.final_layer_norm:
            flops += Meta(_FinalNormParams(p), inputs).flops
        return NestedMap(flops=flops, out_shapes=(inputs, paddings))


def _LayerOutputs(
    layer: TransformerLayer, args: tuple[Any, ...], masks: dict[str, Any]
) -> tf.Tensor:
    """Runs a layer and drops its attention probabilities, which take most of the memory."""
    return layer.FProp(*args, **masks)[0]


def _ExtendLayer(layer: TransformerLayer, *arguments: Any) -> tuple[tf.Tensor, NestedMap]:
    """Returns the outputs and cache of `layer.ExtendStep`. The last argument is its kwargs."""
    *args, options = arguments
    outputs, _, cache = layer.ExtendStep(*args, **options)
    return outputs, cache


def _AllLayerParams(p: StackedTransformerLayers.Params) -> list[TransformerLayer.Params]:
    given = p.transformer_layer_params_tpl
    templates = given if isinstance(given, list) else [given]
    if not templates or p.num_layers % len(templates):
        raise ParamsError(
            f"transformer_layer_params_tpl has {len(templates)} entries, which must divide "
            f"num_layers ({p.num_layers})."
        )
    if any(index >= p.num_layers for index in p.global_layers):
        raise ParamsError(f"global_layers must be under num_layers ({p.num_layers}).")
    run = p.num_layers // len(templates)
    return [_LayerParams(p, templates[i // run], i) for i in range(p.num_layers)]


def _LayerParams(
    p: StackedTransformerLayers.Params, template: TransformerLayer.Params, index: int
) -> TransformerLayer.Params:
    """Returns the params of layer `index`: its template, with the stack's settings applied."""
    layer = template.Copy().Set(
        name=f"layer_{index}",
        input_dim=p.mdl_dim,
        output_dim=p.mdl_dim,
        has_aux_atten=p.has_aux_atten,
        mask_self_atten=p.mask_self_atten,
        packed_input=p.packed_input,
    )
    rate = p.dropout_prob
    layer.tr_fflayer_tpl.Set(hidden_dim=p.hidden_dim)
    if rate is not None:
        layer.tr_fflayer_tpl.Set(relu_dropout_prob=rate, residual_dropout_prob=rate)
    for atten in filter(None, [layer.tr_atten_tpl, layer.tr_self_atten_tpl]):
        atten.Set(num_heads=p.num_atten_heads, add_unnormalized_input=p.add_unnormalized_input)
        if rate is not None:
            atten.Set(atten_dropout_prob=rate, residual_dropout_prob=rate)
    if index in p.global_layers:
        if p.global_rope_tpl:
            _SelfAttention(layer).rope_tpl = p.global_rope_tpl.Copy()
    elif p.sliding_window:
        _SelfAttention(layer).sliding_window = p.sliding_window
    return layer


def _SelfAttention(layer: TransformerLayer.Params) -> MultiHeadedAttention.Params:
    """Returns the self-attention's params, first separating them from the cross-attention's."""
    layer.tr_self_atten_tpl = layer.tr_self_atten_tpl or layer.tr_atten_tpl.Copy()
    return layer.tr_self_atten_tpl.atten_tpl


def _FinalNormParams(p: StackedTransformerLayers.Params) -> BaseLayer.Params:
    return p.layernorm_tpl.Copy().Set(input_dim=p.mdl_dim)


class RepeatedTransformerLayer(RepeatLayer):
    """`repeat` copies of a `TransformerLayer` in a row. Their caches are stacked on axis 0."""

    class Params(RepeatLayer.Params):
        body: BaseLayer.Params = TransformerLayer.Params()
        unroll: Literal["always"] = "always"
        """Each copy is traced."""
        atten_prob_aggregation: Literal["mean"] | None = None
        """Gives the mean of the copies' probabilities. None stacks them on a new first axis."""

    def FProp(  # type: ignore[override]
        self, theta: NestedMap, query_vec: tf.Tensor, paddings: tf.Tensor | None, **kwargs: Any
    ) -> tuple[tf.Tensor, NestedMap]:
        """Runs each copy's `TransformerLayer.FProp`. Pass further arguments by keyword."""
        probs = []

        def Run(index: int, layer: TransformerLayer, weights: NestedMap, x: tf.Tensor) -> tf.Tensor:
            x, own_probs = layer.FProp(weights, x, paddings, **kwargs)
            probs.append(own_probs)
            return x

        outputs = self._Unroll(theta, Run, query_vec)
        return outputs, self._Aggregate(probs)

    def InitStates(self, theta: NestedMap, *args: Any, **kwargs: Any) -> NestedMap:
        """`TransformerLayer.InitStates` for each copy."""

        def Run(index: int, layer: TransformerLayer, weights: NestedMap, caches: Any) -> Any:
            return [*caches, layer.InitStates(weights, *args, **kwargs)]

        states: NestedMap = _Stack(self._Unroll(theta, Run, []))
        return states

    def ExtendStep(
        self, theta: NestedMap, query_vec: tf.Tensor, *, cached_states: NestedMap, **kwargs: Any
    ) -> tuple[tf.Tensor, tf.Tensor | None, NestedMap]:
        """Runs each copy's `TransformerLayer.ExtendStep`. Pass further arguments by keyword."""
        probs, caches = [], []

        def Run(index: int, layer: TransformerLayer, weights: NestedMap, x: tf.Tensor) -> tf.Tensor:
            old = cached_states.Transform(lambda stacked: stacked[index])
            x, own_probs, new = layer.ExtendStep(weights, x, cached_states=old, **kwargs)
            probs.append(own_probs)
            caches.append(new)
            return x

        outputs = self._Unroll(theta, Run, query_vec)
        return outputs, None if probs[0] is None else self._Aggregate(probs), _Stack(caches)

    def _Aggregate(self, probs: list[Any]) -> Any:
        if self.params.atten_prob_aggregation:
            return tf.nest.map_structure(lambda x: tf.reduce_mean(x, 0), _Stack(probs))
        return _Stack(probs)

    @classmethod
    def FPropMeta(cls, p: Params, *args: Any) -> NestedMap:  # type: ignore[override]
        meta = Meta(p.body, *args)
        outputs, probs = meta.out_shapes
        if not p.atten_prob_aggregation:
            probs = NestedMap({key: Shape([p.repeat, *shape]) for key, shape in probs.items()})
        return NestedMap(flops=p.repeat * meta.flops, out_shapes=(outputs, probs))


def _Stack(nests: list[Any]) -> Any:
    return tf.nest.map_structure(lambda *leaves: tf.stack(leaves), *nests)
