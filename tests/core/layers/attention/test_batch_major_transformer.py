import cProfile
import pstats

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import batch_major_attention as bma
from lingo.core import layers
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError
from lingo.core.py_utils import NestedMap
from tests.core.layers.attention import formulas
from tests.core.layers.attention.formulas import Arrays, AssertClose, Build, Norm, Paddings, Random
from tests.slow import SlowExcept

X, PADDING = Random(2, 5, 8), Paddings([5, 4], 5)
AUX, AUX_PADDING = Random(2, 3, 8), Paddings([2, 3], 3)
CAUSAL = PADDING[:, None, None] + formulas.Future(5)
ATTENTION = bma.TransformerAttentionLayer.Params(input_dim=8, num_heads=2)
STACK = bma.StackedTransformerLayers.Params(
    num_layers=2, mdl_dim=8, hidden_dim=7, num_atten_heads=4, mask_self_atten=True
)
Plain = bma.MultiHeadedAttention.Params
VARIANTS = {
    "rotary": Plain(
        rope_tpl=layers.RotaryPositionalEmbeddingLayer.Params(),
        num_kv_heads=2,
        enable_per_dim_scale=False,
    ),
    "bias": Plain(
        relative_bias_tpl=bma.BucketedRelativeBias.Params(num_buckets=4, max_distance=4),
        use_mqa=True,
        num_kv_heads=1,
    ),
    "xl": bma.MultiHeadedAttentionXL.Params(rel_pos_emb_dim=4),
    "xl_without_b": bma.MultiHeadedAttentionXL.Params(rel_pos_emb_dim=4, skip_term_b=True),
}


def _Self(w, x, hidden=CAUSAL):
    return formulas.Attention(w.atten, x, x, hidden)[0]


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"hidden_dim": 6}, lambda w: X + _Self(w, Norm(w.layer_norm, X))),
        ({"pre_layer_norm": False}, lambda w: Norm(w.layer_norm, X + _Self(w, X))),
        ({"add_skip_connection": False, "ln_tpl": None}, lambda w: _Self(w, X)),
        ({"add_unnormalized_input": False}, lambda w: (x := Norm(w.layer_norm, X)) + _Self(w, x)),
    ],
)
def test_attention_layer(settings, formula):
    layer, theta = Build(ATTENTION, is_masked=True, **settings)
    assert theta.atten.key.w.shape == (8, 2, settings.get("hidden_dim", 8) // 2)
    AssertClose(layer.FProp(theta, X, None, PADDING)[0], formula(Arrays(theta)))


def test_an_override_replaces_the_causal_mask():
    layer, theta = Build(ATTENTION, is_masked=True, ln_tpl=None)
    override = np.broadcast_to(np.eye(5), (2, 5, 5))
    AssertClose(
        layer.FProp(theta, X, None, None, override)[0], X + _Self(Arrays(theta), X, np.eye(5))
    )


def test_decoder_layer():
    p = bma.TransformerDecoderLayer.Params(input_dim=8, num_heads=2, aux_atten_input_dim=3)
    p.tr_fflayer_tpl.hidden_dim = 7
    layer, theta = Build(p)
    w, aux = Arrays(theta), AUX[..., :3]
    x = X + _Self(w.self_atten, Norm(w.self_atten.layer_norm, X))
    result, probs = formulas.Attention(
        w.cross_atten.atten, Norm(w.cross_atten.layer_norm, x), aux, AUX_PADDING[:, None, None]
    )
    x = x + result
    x = x + formulas.FeedForward(w.fflayer, Norm(w.fflayer.layer_norm, x)) * (
        1 - PADDING[..., None]
    )
    got = layer.FProp(theta, X, PADDING, aux, AUX_PADDING)
    AssertClose(got[0], x)
    AssertClose(got[1].aux_atten, probs)
    assert got[1].self_atten.shape == (2, 2, 5, 5)


def test_a_stack_runs_its_layers_in_order():
    layer, theta = Build(STACK, final_layer_norm=True)
    x, each = X, []
    for w in Arrays(theta).x_layers:
        x = x + _Self(w.self_atten, Norm(w.self_atten.layer_norm, x), formulas.Future(5))
        x = x + formulas.FeedForward(w.fflayer, Norm(w.fflayer.layer_norm, x))
        each.append(x)
    got = layer.FProp(theta, X, collect_per_layer_output=True)
    AssertClose(got[0], Norm(Arrays(theta).final_ln, x))
    AssertClose(got[2], each)


def test_a_stack_hands_its_settings_to_each_template():
    templates = [bma.TransformerLayer.Params(), bma.TransformerLayer.Params()]
    templates[1].tr_self_atten_tpl = ATTENTION.Copy().Set(atten_tpl=VARIANTS["xl"])
    stack, _ = Build(
        STACK,
        num_layers=4,
        transformer_layer_params_tpl=templates,
        dropout_prob=0.25,
        add_unnormalized_input=False,
    )
    assert ["u" in layer.self_atten.atten.vars for layer in stack.x_layers] == [0, 0, 1, 1]
    rates = [sub.params.keep_prob for sub in stack.Layers() if "keep_prob" in sub.params]
    assert rates.count(0.75) == 4 * 4
    for layer in stack.x_layers:
        assert layer.self_atten.params.num_heads == 4
        assert not layer.self_atten.params.add_unnormalized_input
    with pytest.raises(ParamsError, match=r"2 entries, which must divide num_layers \(3\)"):
        Build(STACK, num_layers=3, transformer_layer_params_tpl=templates)


def _Stack(variant, **settings):
    p = STACK.Copy()
    p.transformer_layer_params_tpl.tr_atten_tpl.atten_tpl = VARIANTS[variant]
    return Build(p, **settings)


class TestDecoding:
    @pytest.mark.parametrize("variant", VARIANTS)
    def test_a_prompt_and_then_steps_equal_the_full_pass(self, variant):
        layer, theta = _Stack(variant, has_aux_atten=True, final_layer_norm=True)
        x = Random(4, 5, 8)
        want, _ = layer.FProp(theta, x, None, AUX.repeat(2, 0), AUX_PADDING.repeat(2, 0))
        state = layer.InitStates(theta, 4, 7)
        for start, end in [(0, 3), (3, 4), (4, 5)]:
            y, state = layer.ExtendStep(theta, x[:, start:end], AUX, AUX_PADDING, state, start)
            AssertClose(y, want[:, start:end])

    @pytest.mark.parametrize("variant", SlowExcept(VARIANTS, "rotary"))
    def test_rows_at_different_steps_in_a_compiled_loop(self, variant):
        layer, theta = _Stack(variant, num_layers=1)
        lengths = tf.constant([1, 3])

        def Step(t, _, state):
            x = tf.gather(X, t[:, None], batch_dims=1)
            return t + 1, *layer.ExtendStep(theta, x, None, None, state, t)

        @tf.function(jit_compile=True)
        def Continue(prompts):
            y, state = layer.ExtendStep(
                theta, prompts, None, None, layer.InitStates(theta, 2, 5), 0
            )
            return tf.while_loop(lambda t, *_: t[0] < 3, Step, (lengths, y[:, :1], state))[1]

        want, _ = layer.FProp(theta, X)
        prompts = X[:, :3] + 9 * Paddings(lengths, 3)[..., None]
        AssertClose(Continue(prompts)[:, 0], [want[0, 2], want[1, 4]])

    @pytest.mark.parametrize("variant", VARIANTS)
    def test_packed_sequences_come_out_as_they_do_alone(self, variant):
        layer, theta = _Stack(variant, packed_input=True)
        ids = np.tile([1, 1, 2, 2, 2], [2, 1])
        mask = bma.SegmentMask(ids, ids)
        want = np.concatenate(
            [_Stack(variant)[0].FProp(theta, x)[0] for x in np.split(X, [2], 1)], 1
        )
        AssertClose(layer.FProp(theta, X, segment_mask=mask)[0], want)
        state = layer.InitStates(theta, 2, 5)
        AssertClose(layer.ExtendStep(theta, X, None, None, state, 0, segment_mask=mask)[0], want)


def test_hypotheses_take_their_sources_in_turn_in_a_full_pass():
    layer, theta = Build(STACK, num_layers=1, has_aux_atten=True)
    x = Random(4, 5, 8)
    want = [layer.FProp(theta, half, None, AUX, AUX_PADDING)[0] for half in np.split(x, 2)]
    AssertClose(layer.FProp(theta, x, None, AUX, AUX_PADDING)[0], np.concatenate(want))


def test_a_per_step_padding_hides_the_start_of_a_prompt():
    layer, theta = _Stack("rotary")
    hidden = np.broadcast_to(np.arange(5) < 2, (2, 5, 5))
    state = layer.InitStates(theta, 2, 5)
    y, _ = layer.ExtendStep(theta, X, None, None, state, 0, per_step_padding=hidden)
    AssertClose(y[:, 2:], layer.FProp(theta, X[:, 2:])[0])


@pytest.mark.parametrize(
    ("cache", "time_step", "message"),
    [
        ((2, 3), 3, "the cache holds 3 steps, so 1 from step 3 do not fit"),
        ((2, 3), [0, -1], "do not fit"),
        ((2, 3), 0.5, "time step must be an integer"),
        ((2, 3), [0, 1, 2], r"time step must have shape \[batch=2\]"),
        ((4, 3), 0, r"cached key must have shape \[time, batch=2, 2, 4\]"),
        (None, 0, "see InitStates"),
    ],
)
def test_bad_steps(cache, time_step, message):
    layer, theta = Build(ATTENTION, is_masked=True)
    state = cache and layer.InitStates(theta, *cache)
    with pytest.raises(InputError, match=message):
        layer.ExtendStep(theta, X[:, :1], state, time_step)


def test_bad_input():
    layer, theta = Build(STACK, has_aux_atten=True, mask_self_atten=False)
    with pytest.raises(InputError, match=r"layer/layer_0 .*aux_vec is needed"):
        layer.FProp(theta, X)
    with pytest.raises(InputError, match="aux_vec has 3 rows, which must divide the batch of 2"):
        layer.FProp(theta, X, None, Random(3, 4, 8))
    with pytest.raises(InputError, match="needs causal attention"):
        layer.ExtendStep(theta, X, AUX, None, layer.InitStates(theta, 2, 5), 0)
    with pytest.raises(InputError, match="a cache for each layer"):
        layer.ExtendStep(theta, X, AUX, None, NestedMap(), 0)
    layer, theta = Build(ATTENTION, atten_tpl=Plain(enable_qkv_proj_in_onestep=True))
    with pytest.raises(InputError, match="is for self-attention"):
        layer.FProp(theta, X, X, None)


@pytest.mark.slow
def test_building_and_tracing_take_work_linear_in_depth():
    def Calls(depth):
        with cProfile.Profile() as profile, tf.Graph().as_default():
            stack = STACK.Copy().Set(name="stack", num_layers=depth).Instantiate()
            stack.FPropDefaultTheta(tf.zeros([2, 5, 8]))
        return pstats.Stats(profile).total_calls

    Calls(1)  # What happens only once in a process would hide growth.
    assert Calls(48) < 12.1 * Calls(4)


@pytest.mark.parametrize(("follows_heads", "scale"), [(True, 8**-0.5), (False, 2**-0.5)])
def test_in_a_stack_the_scale_follows_dim_per_head(follows_heads, scale):
    p = STACK.Copy()
    sublayer = p.transformer_layer_params_tpl.tr_atten_tpl.Set(scale_by_dim_per_head=follows_heads)
    sublayer.atten_tpl.Set(dim_per_head=8, enable_per_dim_scale=False)
    stack, theta = Build(p)
    atten, theta = stack.x_layers[0].self_atten.atten, theta.x_layers[0].self_atten.atten
    w = Arrays(theta)
    qkv = formulas.Heads(w.query, X) * scale, formulas.Heads(w.key, X), formulas.Heads(w.value, X)
    AssertClose(atten.FProp(theta, X, X, X, None)[0], formulas.Mix(w, *qkv, 0 * CAUSAL)[0])


def test_a_stacks_window_is_for_self_attention_and_spares_the_global_layers():
    stack, _ = Build(STACK, has_aux_atten=True, sliding_window=3, global_layers=[1])
    assert [x.self_atten.atten.params.sliding_window for x in stack.x_layers] == [3, None]
    assert not any(x.cross_atten.atten.params.sliding_window for x in stack.x_layers)
    with pytest.raises(ParamsError, match=r"global_layers must be under num_layers \(2\)"):
        Build(STACK, sliding_window=3, global_layers=[2])
