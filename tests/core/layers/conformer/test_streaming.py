import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.core import bn_layers, layers
from lingo.core.conformer_layer import ConformerLayer
from lingo.core.nested_map import NestedMap
from lingo.core.params import ParamsError

NORMS = [
    layers.LayerNorm.Params(),
    bn_layers.BatchNormLayer.Params(),
    bn_layers.GroupNormLayer.Params(num_groups=2, cumulative=True),
]


def Block(**options):
    sizes = {"input_dim": 8, "atten_num_heads": 2, "kernel_size": 3, "fflayer_hidden_dim": 5}
    options = {"is_causal": True, "atten_left_context": 3, **sizes, **options}
    return ConformerLayer.CommonParams(**options).Set(name="block", is_eval=True).Instantiate()


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    options=st.fixed_dictionaries(
        {
            "atten_left_context": st.integers(1, 5),
            "atten_right_context": st.integers(0, 2),
            "kernel_size": st.integers(1, 4),
            "use_relative_atten": st.booleans(),
            "layer_order": st.sampled_from(["mhsa_before_conv", "conv_before_mhsa", "mhsa"]),
            "conv_norm_layer_tpl": st.sampled_from(NORMS),
        }
    ),
    chunks=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    seed=st.integers(0, 99),
)
def test_two_blocks_in_chunks_of_any_size_give_the_whole_pass(options, chunks, seed):
    rng, block = np.random.default_rng(seed), Block(**options)

    def Random(weight):
        noise = rng.normal(0, 0.3, weight.variable.shape) if weight.variable.trainable else 0
        return weight.variable + noise

    thetas = [block.MakeTheta(Random) for _ in range(2)]
    time, lag = sum(chunks), 2 * options["atten_right_context"]
    x = np.float32(rng.normal(size=(2, time + lag, 8)))
    padded = np.arange(time + lag) >= [[time], [rng.integers(time + 1)]]
    whole = NestedMap(features=x[:, :time], paddings=padded[:, :time])
    for theta in thetas:
        whole = block.FProp(theta, whole)

    states, outputs, cuts = [block.zero_state(2)] * 2, [], np.cumsum(chunks)[:-1]
    for y, pad in zip(np.split(x, cuts, 1), np.split(padded, cuts, 1), strict=True):
        for i, theta in enumerate(thetas):
            y, pad, states[i] = block.StreamStep(
                theta, NestedMap(features=y, paddings=pad), states[i]
            )
        outputs.append((y, pad))
    streamed, paddings = (np.concatenate(each, 1) for each in zip(*outputs, strict=True))
    np.testing.assert_array_equal(paddings, np.roll(padded, lag, 1))
    np.testing.assert_allclose(streamed[paddings == 0], whole.features[~whole.paddings], atol=1e-5)


def test_a_saved_function_streams_any_batch_with_a_state_of_plain_tensors(tmp_path):
    block = Block(atten_right_context=1, conv_norm_layer_tpl=NORMS[2])
    zero = block.zero_state(2)

    def Step(x, paddings, state):
        frames = NestedMap(features=x, paddings=paddings)
        y, paddings, state = block.StreamStep(block.theta, frames, zero.Pack(state))
        return y, paddings, state.Flatten()

    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in zero.Flatten()]
    module = tf.Module()
    module.weights = block.vars.Flatten()
    module.step = tf.function(
        Step, [tf.TensorSpec([None, None, 8]), tf.TensorSpec([None, None]), specs], autograph=False
    )
    next_state = module.step.get_concrete_function().structured_outputs[2]
    assert [tf.TensorSpec(x.shape, x.dtype) for x in next_state] == specs
    tf.saved_model.save(module, tmp_path)
    saved = tf.saved_model.load(tmp_path)

    x, state, outputs = tf.random.stateless_normal([2, 6, 8], [0, 0]), zero.Flatten(), []
    for chunk in tf.split(x, [1, 3, 2], 1):
        y, _, state = saved.step(chunk, tf.zeros(chunk.shape[:2]), state)
        outputs.append(y)
    whole = block.FPropDefaultTheta(NestedMap(features=x, paddings=None)).features
    np.testing.assert_allclose(tf.concat(outputs, 1)[:, 1:], whole[:, :-1], atol=1e-5)


def test_a_block_that_cannot_stream_says_why():
    frames = NestedMap(features=tf.ones([1, 2, 8]), paddings=None)
    block = Block(is_causal=False, atten_right_context=1)
    with pytest.raises(ParamsError, match="streaming needs is_causal"):
        block.StreamStep(block.theta, frames, block.zero_state(1))
    with pytest.raises(ParamsError, match="streaming needs a LocalSelfAttention"):
        Block(atten_left_context=None).zero_state(1)
    block = Block().params.Copy().Set(atten_left_context=2).Instantiate()
    with pytest.raises(ParamsError, match="a stream cannot be masked"):
        block.StreamStep(block.theta, frames, block.zero_state(1))
    with pytest.raises(ParamsError, match="atten_chunk_size is a Lingvo option"):
        Block(atten_chunk_size=2)


def test_a_block_computes_in_the_dtype_that_it_is_given():
    p = Block(atten_right_context=1).params.Copy()
    frames = NestedMap(features=tf.random.stateless_normal([2, 5, 8], [0, 0]), paddings=None)
    narrow = ConformerLayer.SetFPropDtype(p, tf.bfloat16).Instantiate()
    assert narrow.FPropDefaultTheta(frames).features.dtype == tf.bfloat16
    state = narrow.zero_state(2)
    y, _, next_state = narrow.StreamStep(narrow.theta, frames, state)
    assert y.dtype == tf.bfloat16
    assert next_state.Transform(lambda x: x.dtype) == state.Transform(lambda x: x.dtype)


def test_a_mask_that_is_wider_than_the_local_attention_is_refused():
    p = ConformerLayer.CommonParams(
        input_dim=4,
        atten_num_heads=2,
        kernel_size=3,
        fflayer_hidden_dim=4,
        atten_left_context=4,
        atten_right_context=0,
    )
    with pytest.raises(ParamsError, match=r"Set trans_atten_tpl\.atten_tpl\.left_context"):
        p.Set(name="block", atten_left_context=8).Instantiate()
