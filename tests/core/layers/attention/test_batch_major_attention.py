import numpy as np
import pytest
import tensorflow as tf

from lingo.core import batch_major_attention as bma
from lingo.core import cluster_factory, layers
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError
from lingo.core.tshape import Shape
from tests.core.layers.attention import formulas
from tests.core.layers.attention.formulas import Arrays, AssertClose, Build, Heads, Mix, Qkv, Random

X, SOURCE, PADDING = Random(2, 3, 6), Random(2, 5, 6), formulas.Paddings([5, 3], 5)
HIDDEN = PADDING[:, None, None]
SIZES = {"input_dim": 6, "hidden_dim": 16, "num_heads": 4}
ATTENTION = bma.MultiHeadedAttention.Params(**SIZES)
XL = bma.MultiHeadedAttentionXL.Params(rel_pos_emb_dim=4, **SIZES)


def _Check(layer, theta, want, query=X):
    outputs, probs = layer.FProp(theta, query, SOURCE, SOURCE, PADDING)
    AssertClose(outputs, want[0])
    AssertClose(probs, want[1])


def test_every_width_may_differ():
    layer, theta = Build(
        ATTENTION, input_dim={"query": 6, "key": 2, "value": 7}, dim_per_head=3, output_dim=5
    )
    w, inputs = Arrays(theta), (X, Random(2, 5, 2), Random(2, 5, 7))
    per_step = np.broadcast_to(np.eye(3, 5), (2, 3, 5))
    assert w.post.w.shape == (5, 4, 3)
    want, _ = Mix(w, *Qkv(w, *inputs), HIDDEN + per_step[:, None])
    AssertClose(layer.FProp(theta, *inputs, PADDING, None, per_step)[0], want)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"enable_query_scale": False}, 1),
        ({"enable_per_dim_scale": False}, 1 / 2),
        ({"enable_per_dim_scale": False, "dim_per_head": 9}, 1 / 2),
        ({"enable_per_dim_scale": False, "dim_per_head": 9, "hidden_dim": 0}, 1 / 3),
    ],
)
def test_fixed_scales_without_biases(settings, scale):
    layer, theta = Build(ATTENTION, use_bias=False, **settings)
    w = Arrays(theta)
    assert len(w.Flatten()) == 4
    qkv = Heads(w.query, X) * scale, Heads(w.key, SOURCE), Heads(w.value, SOURCE)
    _Check(layer, theta, Mix(w, *qkv, HIDDEN))


def test_logit_cap():
    layer, theta = Build(ATTENTION, atten_logit_cap=0.5)
    w = Arrays(theta)
    _Check(layer, theta, Mix(w, *Qkv(w, X, SOURCE, SOURCE), HIDDEN, lambda x: np.tanh(2 * x) / 2))


def test_an_extra_logit_takes_its_share():
    layer, theta = Build(ATTENTION, atten_extra_logit=1.5)
    q, k, _ = Qkv(Arrays(theta), X, SOURCE, SOURCE)
    weights = np.exp(np.einsum("btnh,bsnh->bnts", q, k)) * (1 - HIDDEN)
    want = weights / (weights.sum(-1, keepdims=True) + np.exp(1.5))
    AssertClose(layer.FProp(theta, X, SOURCE, SOURCE, PADDING)[1], want)


@pytest.mark.parametrize("use_mqa", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(kv_heads, use_mqa):
    layer, theta = Build(
        ATTENTION, num_heads=6, dim_per_head=4, num_kv_heads=kv_heads, use_mqa=use_mqa
    )
    w = Arrays(theta)
    q = Heads(w.query, X) * formulas.DimScale(w.per_dim_scale.per_dim_scale)
    if use_mqa:
        k, v = np.split(Heads(w.kv, SOURCE), 2, -1)
    else:
        k, v = Heads(w.key, SOURCE), Heads(w.value, SOURCE)
    order = np.array([0, 3, 1, 4, 2, 5] if use_mqa and kv_heads == 2 else range(6))
    shared = order // (6 // kv_heads)
    _Check(layer, theta, Mix(w, q[:, :, order], k[:, :, shared], v[:, :, shared], HIDDEN))
    assert layer.InitStates(theta, 2, 7).key.shape == (7, 2, kv_heads, 4)


@pytest.mark.parametrize("name", ["qk", "qkv"])
def test_fused_projections(name):
    layer, theta = Build(ATTENTION, **{f"enable_{name}_proj_in_onestep": True})
    w = Arrays(theta)
    q, k, *v = np.split(Heads(w[name], SOURCE), len(name), -1)
    q = q * formulas.DimScale(w.per_dim_scale.per_dim_scale)
    _Check(layer, theta, Mix(w, q, k, v[0] if v else Heads(w.value, SOURCE), HIDDEN), SOURCE)
    with pytest.raises(InputError, match=r"key_vec must have shape \[batch=2, source=3"):
        layer.FProp(theta, X, SOURCE, SOURCE, None)


def test_rotary_positions():
    def Rotate(x):
        angles = np.arange(x.shape[1])[:, None, None] * np.array([1, 0.01])
        z = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    layer, theta = Build(ATTENTION, rope_tpl=layers.RotaryPositionalEmbeddingLayer.Params())
    w = Arrays(theta)
    q = Rotate(Heads(w.query, X)) * formulas.DimScale(w.per_dim_scale.per_dim_scale)
    _Check(layer, theta, Mix(w, q, Rotate(Heads(w.key, SOURCE)), Heads(w.value, SOURCE), HIDDEN))


def test_relative_bias_is_added_to_the_logits():
    layer, theta = Build(ATTENTION, relative_bias_tpl=bma.BucketedRelativeBias.Params())
    w = Arrays(theta)
    bias = w.relative_bias.wrb[:, np.maximum(np.arange(3)[:, None] - np.arange(5), 0)]
    _Check(layer, theta, Mix(w, *Qkv(w, X, SOURCE, SOURCE), HIDDEN, lambda x: x + bias))


@pytest.mark.parametrize(
    ("bidirectional", "buckets"),
    [
        (False, {-5: 0, 0: 0, 15: 15, 18: 16, 19: 17, 32: 21, 112: 30, 113: 31, 999: 31}),
        (True, {-999: 31, -16: 26, -1: 17, 0: 0, 7: 7, 15: 9, 16: 10, 63: 13, 64: 14, 999: 15}),
    ],
)
def test_buckets(bidirectional, buckets):
    layer, theta = Build(bma.BucketedRelativeBias.Params(num_heads=1, bidirectional=bidirectional))
    theta.wrb = tf.range(32.0)[None]
    got = layer.FProp(theta, [list(buckets)], [[0]])[0, 0, :, 0]
    assert got.numpy().tolist() == list(buckets.values())


def test_relative_bias_starts_at_its_own_scale():
    layer = bma.BucketedRelativeBias.Params(name="bias", num_heads=128).Instantiate()
    assert np.std(layer.vars.wrb) == pytest.approx(1 / 64, rel=0.1)


@pytest.mark.parametrize("skip_term_b", [False, True])
def test_xl(skip_term_b):
    layer, theta = Build(XL, skip_term_b=skip_term_b)
    w = Arrays(theta)
    q, k, v = Qkv(w, X, SOURCE, SOURCE)
    angles = (np.arange(3)[:, None] - np.arange(5))[..., None] * np.array([1, 1e-4])
    r = Heads(w.pos_proj, np.concatenate([np.sin(angles), np.cos(angles)], -1))
    bias = np.einsum("btnh,tsnh->bnts", q * (not skip_term_b) + w.v, r)
    _Check(layer, theta, Mix(w, q + w.u, k, v, HIDDEN, lambda x: x + bias))


def test_packed_rows_keep_their_segments_and_junk_apart():
    ids = np.array([[1, 1, 2, 2, 2], [1, 2, 2, 0, 0]])
    layer, theta = Build(ATTENTION, packed_input=True)
    apart = ids[:, None, :, None] != ids[:, None, None]
    want, _ = formulas.Attention(Arrays(theta), SOURCE, SOURCE, apart)

    def Run(x):
        return layer.FProp(theta, x, x, x, PADDING, bma.SegmentMask(ids, ids))[0].numpy()

    AssertClose(Run(SOURCE), want)
    AssertClose(Run(np.where(PADDING[..., None], np.nan, SOURCE))[ids > 0], want[ids > 0])


@pytest.mark.parametrize("packed_input", [False, True])
def test_a_segment_mask_and_paddings_both_count(packed_input):
    ids = np.array([[1, 1, 2, 2, 2], [1, 2, 2, 2, 2]])  # The last segment runs into the padding.
    layer, theta = Build(ATTENTION, packed_input=packed_input)
    hidden = (ids[:, None, :, None] != ids[:, None, None]) | (HIDDEN > 0)
    want, _ = formulas.Attention(Arrays(theta), SOURCE, SOURCE, hidden)
    outputs, _ = layer.FProp(theta, SOURCE, SOURCE, SOURCE, PADDING, bma.SegmentMask(ids, ids))
    AssertClose(outputs, want)


def test_a_segment_mask_needs_its_axis_of_heads():
    layer, theta = Build(ATTENTION, packed_input=True)
    with pytest.raises(InputError, match=r"segment_mask must have shape"):
        layer.FProp(theta, X, X, X, None, np.zeros((2, 3, 3)))


def test_dropout_zeroes_or_doubles_each_probability():
    layer, theta = Build(ATTENTION, atten_dropout_prob=0.5)
    with cluster_factory.SetEval(True):
        _, whole = layer.FProp(theta, X, SOURCE, SOURCE, None)
    assert set(np.round(layer.FProp(theta, X, SOURCE, SOURCE, None)[1] / whole, 6).flat) == {0, 2}


def test_flops_are_lingvos():
    p = bma.MultiHeadedAttention.Params(input_dim=8, hidden_dim=8, num_heads=2)
    source = Shape([2, 5, 8])
    meta = p.cls.FPropMeta(p, Shape([2, 3, 8]), source, source, source[:2])
    assert meta.flops == 15 * 2 * 3 * 5 * 8 + 4 * 2 * (3 + 5) * 8 * 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_heads": 3}, r"hidden_dim \(16\) must be a positive multiple of num_heads \(3\)"),
        ({"num_kv_heads": 3}, "must divide num_heads"),
        ({"use_mqa": True}, "needs num_kv_heads"),
        ({"input_dim": {"query": 3}}, "one for each of query, key and value"),
        ({"num_kv_heads": 2, "enable_qkv_proj_in_onestep": True}, "excludes use_mqa"),
        (
            {"input_dim": {"query": 3, "key": 3, "value": 4}, "use_mqa": True, "num_kv_heads": 1},
            "kv needs one input_dim for key, value",
        ),
        ({"relative_bias_tpl": bma.BucketedRelativeBias.Params(max_distance=16)}, "max_distance"),
    ],
)
def test_bad_params(settings, message):
    with pytest.raises(ParamsError, match=message):
        Build(ATTENTION, **settings)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X[0], X, X, None), r"query_vec must have shape \[batch, target, input_dim=6\]"),
        ((X, SOURCE, X, None), r"value_vec must have shape \[batch=2, source=5"),
        ((X, SOURCE, SOURCE, PADDING.T), r"paddings must have shape \[batch=2, source=5\]"),
        ((X, X, X, None, None, np.zeros((3, 3))), "per_step_padding must have shape"),
        ((tf.ones([2, 3, 6]), X, X, None), "query_vec must be float64"),
    ],
)
def test_bad_input(inputs, message):
    layer, theta = Build(ATTENTION)
    with pytest.raises(InputError, match=message):
        layer.FProp(theta, *inputs)


def test_a_scale_of_its_own_and_biases_on_some_projections():
    settings = {"enable_per_dim_scale": False, "query_scale": 0.3, "without_bias": ["key", "post"]}
    layer, theta = Build(ATTENTION, **settings)
    w = Arrays(theta)
    assert [name for name, _ in w.FlattenItems() if name.endswith(".b")] == ["query.b", "value.b"]
    qkv = Heads(w.query, X) * 0.3, Heads(w.key, SOURCE), Heads(w.value, SOURCE)
    _Check(layer, theta, Mix(w, *qkv, HIDDEN))


def test_a_window_hides_earlier_keys_only():
    layer, theta = Build(ATTENTION, sliding_window=2)
    probs = layer.FProp(theta, X, X, X, None)[1].numpy()
    np.testing.assert_array_equal(probs[0, 0] > 0, [[1, 1, 1], [1, 1, 1], [0, 1, 1]])
    with pytest.raises(InputError, match="sliding_window is for self-attention"):
        layer.PackSource(theta, SOURCE, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"query_scale": 0.5}, "query_scale excludes enable_per_dim_scale"),
        ({"without_bias": ["key"], "enable_qkv_proj_in_onestep": True}, "all of query, key, value"),
    ],
)
def test_options_that_exclude_each_other(settings, message):
    with pytest.raises(ParamsError, match=message):
        Build(ATTENTION, **settings)
