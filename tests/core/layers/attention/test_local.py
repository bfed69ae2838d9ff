import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.core import batch_major_attention as bma
from lingo.core import hyperparams, layers
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError

SIZES = {"name": "atten", "input_dim": 4, "hidden_dim": 8, "num_heads": 4}
ROTARY = layers.RotaryPositionalEmbeddingLayer.Params()
KINDS = [
    bma.LocalSelfAttention.Params(**SIZES),
    bma.LocalSelfAttention.Params(**SIZES, rope_tpl=ROTARY, enable_per_dim_scale=False),
    bma.LocalSelfAttention.Params(**SIZES, num_kv_heads=2, atten_extra_logit=0.0),
    bma.LocalSelfAttentionXL.Params(**SIZES, rel_pos_emb_dim=6),
]


def RandomTheta(layer, rng):
    return layer.theta.Transform(lambda w: tf.constant(rng.normal(0, 0.5, w.shape), w.dtype))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(KINDS),
    left=st.integers(1, 5),
    right=st.integers(0, 3),
    block=st.integers(1, 5),
    chunks=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    seed=st.integers(0, 99),
)
def test_blocks_and_chunks_give_what_masked_full_attention_does(
    kind, left, right, block, chunks, seed
):
    rng, time = np.random.default_rng(seed), sum(chunks)
    local = kind.Copy().Set(left_context=left, right_context=right, block_size=block)
    layer = local.Copy().Set(force_consistent_probs_shape=True).Instantiate()
    theta = RandomTheta(layer, rng)
    x, padded = np.float32(rng.normal(size=(2, time, 4))), rng.random((2, time)) < 0.25

    full = (
        bma.MultiHeadedAttentionXL if "skip_term_b" in kind else bma.MultiHeadedAttention
    ).Params()
    hyperparams.CopyFieldsTo(local, full, skip=set(local.GetKeys()) - set(full.GetKeys()))
    ahead = np.arange(time) - np.arange(time)[:, None]
    outside = np.tile((ahead <= -left) | (ahead > right), [2, 1, 1])
    want, want_probs = full.Instantiate().FProp(theta, x, x, x, padded, None, outside)

    x[padded] = np.nan
    got, probs = layer.FProp(theta, x, x, x, padded)
    np.testing.assert_allclose(got[~padded], want[~padded], atol=1e-5)
    by_query = [np.moveaxis(each, 1, 2)[~padded] for each in (probs, want_probs)]
    np.testing.assert_allclose(*by_query, atol=1e-5)

    x = np.pad(x, [(0, 0), (0, right), (0, 0)])
    flushed = np.pad(padded, [(0, 0), (0, right)], constant_values=True)
    state, outputs, lagging = layer.zero_state(2), [], []
    cuts = np.cumsum(chunks)[:-1]
    for chunk, pad in zip(np.split(x, cuts, 1), np.split(flushed, cuts, 1), strict=True):
        y, out_pad, state = layer.StreamStep(theta, chunk, pad, chunk, pad, state)
        outputs.append(y)
        lagging.append(out_pad)
    is_real = np.concatenate(lagging, 1) == 0
    np.testing.assert_array_equal(is_real, np.pad(~padded, [(0, 0), (right, 0)]))
    np.testing.assert_allclose(np.concatenate(outputs, 1)[is_real], want[~padded], atol=1e-5)


def test_segment_masks_and_per_step_paddings_count():
    layer = KINDS[0].Copy().Set(left_context=3, right_context=2).Instantiate()
    x, segments = np.float32(np.random.default_rng(0).normal(size=(1, 7, 4))), [[1] * 3 + [2] * 4]
    apart = [layer.FPropDefaultTheta(y, y, y, None)[0] for y in (x[:, :3], x[:, 3:])]
    mask = bma.SegmentMask(segments, segments)
    for masks in ({"segment_mask": mask}, {"per_step_padding": mask[:, 0] < 0}):
        packed, _ = layer.FPropDefaultTheta(x, x, x, None, **masks)
        np.testing.assert_allclose(packed, tf.concat(apart, 1), atol=1e-6)


def test_what_cannot_be_done_is_refused():
    p, x = KINDS[0].Copy().Set(left_context=2, right_context=1), tf.ones([2, 3, 4])
    layer = p.Instantiate()
    with pytest.raises(ParamsError, match="Right context must be zero"):
        layer.ExtendStep(layer.theta, x, layer.InitStates(layer.theta, 2, 3), None, time_step=0)
    with pytest.raises(InputError, match=r"state0.key must have shape \[batch=2"):
        layer.StreamStep(layer.theta, x, None, x, None, layer.zero_state(3))
    with pytest.raises(InputError, match="key_vec must have shape"):
        layer.FPropDefaultTheta(x[:, :2], x, x, None)
    with pytest.raises(ParamsError, match="Set left_context instead"):
        p.Copy().Set(sliding_window=2).Instantiate()
    rotary = p.Copy().Set(rope_tpl=ROTARY).Instantiate()
    with pytest.raises(ParamsError, match="needs enable_per_dim_scale to be off"):
        rotary.StreamStep(rotary.theta, x, None, x, None, rotary.zero_state(2))
    with pytest.raises(ParamsError, match="needs both a left and a right context"):
        bma.TransformerAttentionLayer.CommonParams(4, 2, left_context=3)
