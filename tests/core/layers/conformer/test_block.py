import numpy as np
import pytest
import tensorflow as tf

from lingo.core import bn_layers, layers
from lingo.core.base import calls, updates
from lingo.core.base.shapes import InputError
from lingo.core.conformer_layer import ConformerLayer, LConvLayer
from lingo.core.nested_map import NestedMap
from lingo.core.params import ParamsError

X = tf.constant(np.random.default_rng(0).normal(size=(2, 7, 4)))
PADDINGS = np.arange(7) >= [[7], [4]]
FRAMES = NestedMap(features=X, paddings=PADDINGS)


def Common(**settings):
    sizes = {"input_dim": 4, "atten_num_heads": 2, "kernel_size": 3, "fflayer_hidden_dim": 5}
    return ConformerLayer.CommonParams(**sizes, **settings).Set(name="block", dtype=tf.float64)


@pytest.mark.parametrize(
    ("settings", "children"),
    [
        ({}, "fflayer_start trans_atten lconv fflayer_end"),
        ({"layer_order": "conv_before_mhsa"}, "fflayer_start lconv trans_atten fflayer_end"),
        ({"layer_order": "mhsa", "lconv_tpl": None}, "fflayer_start trans_atten fflayer_end"),
        ({"layer_order": "conv", "fflayer_start_tpl": None}, "lconv fflayer_end"),
        ({"fflayer_weight_sharing": True}, "fflayer_start trans_atten lconv fflayer_start"),
    ],
)
def test_runs_its_children_in_order(settings, children):
    layer, x = Common().Set(**settings).Instantiate(), X
    for key in children.split():
        sources = [None] if key == "trans_atten" else []
        x = tf.nest.flatten(layer.children[key].FPropDefaultTheta(x, *sources, PADDINGS))[0]
    outputs = layer.FPropDefaultTheta(NestedMap(FRAMES, speaker="passed on"))
    np.testing.assert_allclose(outputs.features, layer.final_ln.FPropDefaultTheta(x), atol=1e-12)
    assert outputs.speaker == "passed on"
    assert {w.name.split("/")[1] for w in layer.Weights()} == {*children.split(), "final_ln"}


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6]),
        ({"is_causal": True}, [0, 1, 2, 3]),
        ({"is_causal": True, "atten_left_context": 2}, [2, 3]),
        ({"atten_local_context": 1}, [2, 3, 4]),
        ({"atten_right_context": 2}, [0, 1, 2, 3, 4, 5]),
        ({"atten_left_context": 1}, [3, 4, 5, 6]),
        ({"is_causal": True, "layer_order": "conv"}, [1, 2, 3]),
    ],
)
def test_the_frames_that_frame_3_sees(settings, seen):
    layer = Common(**{"layer_order": "mhsa", **settings}).Set(is_eval=True).Instantiate()
    with tf.GradientTape() as tape:
        tape.watch(X)
        output = layer.FPropDefaultTheta(FRAMES).features[0, 3, 0]
    assert list(np.flatnonzero(np.abs(tape.gradient(output, X)[0]).sum(-1))) == seen


def test_remat_runs_twice_and_changes_no_number():
    plain, ran = Common().Instantiate(), []
    weights = [v for v in plain.vars.Flatten() if v.trainable]

    def Run(layer):
        with calls.Observe(lambda call, run: ran.append(call.layer) or run()):
            with updates.CollectUpdates() as asked, tf.GradientTape() as tape:
                y = layer.FProp(plain.theta, FRAMES).features
            return [y, *tape.gradient(y, weights, X), *(update.value for update in asked)]

    remat = Common().Set(remat=True).Instantiate()
    for got, want in zip(Run(remat), Run(plain), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)
    assert (ran.count(plain.lconv), ran.count(remat.lconv)) == (1, 2)


def test_common_params_reach_the_children():
    p = Common(
        dropout_prob=0.25,
        atten_logit_cap=5,
        use_relative_atten=False,
        fflayer_activation="RELU",
        fflayer_residual_weight=1,
        conv_norm_layer_tpl=bn_layers.GroupNormLayer.Params(),
        lconv_tpl=LConvLayer.Params(kernel_size=5),
    )
    layer = p.Set(final_ln_tpl=layers.RMSNorm.Params()).Instantiate()
    atten, fflayer = layer.trans_atten.atten.params, layer.fflayer_end.params
    assert (atten.num_heads, atten.atten_logit_cap, atten.atten_dropout_prob) == (2, 5, 0.25)
    assert "u" not in layer.vars.trans_atten.atten
    assert (fflayer.activation, fflayer.residual_weight, fflayer.relu_dropout_prob) == (
        "RELU",
        1,
        0.25,
    )
    assert layer.lconv.params.kernel_size == 5
    assert isinstance(layer.lconv.norm, bn_layers.GroupNormLayer)
    assert isinstance(layer.final_ln, layers.RMSNorm)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"is_causal": True, "atten_right_context": 1}, "is_causal rules out atten_right_context"),
        ({"fflayer_weight_sharing": True, "fflayer_start_tpl": None}, "needs an fflayer_start_tpl"),
        ({"lconv_tpl": None}, "'mhsa_before_conv' needs lconv_tpl"),
    ],
)
def test_bad_params(settings, message):
    with pytest.raises(ParamsError, match=message):
        Common().Set(**settings).Instantiate()


def test_bad_arguments():
    with pytest.raises(ParamsError, match="give atten_local_context, or"):
        Common(atten_local_context=1, atten_left_context=2)
    with pytest.raises(InputError, match=r"block.*NestedMap with features and paddings"):
        Common().Instantiate().FPropDefaultTheta(X)
