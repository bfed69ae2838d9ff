"""Attention in plain NumPy, and float64 layers with random weights to compare with it."""

import numpy as np
import tensorflow as tf


def Build(p, **settings):
    """A float64 layer, and a theta in which not even biases and scales are 0."""
    layer = p.Copy().Set(name="layer", dtype=tf.float64, **settings).Instantiate()
    rng = np.random.default_rng(0)
    return layer, layer.theta.Transform(lambda w: tf.constant(rng.normal(0, 0.5, w.shape)))


def Arrays(theta):
    return theta.Transform(np.asarray)


def Random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def Paddings(lengths, time):
    return (np.arange(time) >= np.array(lengths)[:, None]).astype(float)


def Future(time):
    return np.triu(np.ones((time, time)), 1)


def AssertClose(got, want):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, atol=1e-9, rtol=1e-9, equal_nan=False)


def Softmax(logits, hidden=0):
    weights = np.exp(logits) * (np.asarray(hidden) == 0)
    return weights / weights.sum(-1, keepdims=True)


def DimScale(w):
    return np.log1p(np.exp(w)) / np.log(2) / np.sqrt(len(w))


def Norm(w, x):
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + w.scale) + w.bias


def Heads(w, x):
    return np.einsum("btd,dnh->btnh", x, w.w) + w.get("b", 0)


def Mix(w, q, k, v, hidden=0, adjust=lambda logits: logits):
    """Outputs and probabilities from `[batch, time, heads, dim]` and a mask on the logits."""
    probs = Softmax(adjust(np.einsum("btnh,bsnh->bnts", q, k)), hidden)
    return np.einsum("bnts,bsnh,dnh->btd", probs, v, w.post.w) + w.post.get("b", 0), probs


def Qkv(w, query, key, value):
    scale = DimScale(w.per_dim_scale.per_dim_scale)
    return Heads(w.query, query) * scale, Heads(w.key, key), Heads(w.value, value)


def Attention(w, query, source, hidden=0):
    return Mix(w, *Qkv(w, query, source, source), hidden)


def FeedForward(w, x, activation=lambda x: np.maximum(x, 0)):
    first, second = w.fflayer.fc
    return activation(x @ first.w + first.b) @ second.w + second.b


def TimeMajorAttention(w, query, keys, values, heads, hidden=0):
    """Context and probabilities `[batch, heads, target, source]` of `[time, batch, dim]`."""

    def Project(name, x):
        return x @ w[name] + w.get(f"{name}_b", 0) if name in w else x

    def Split(x):
        return x.reshape(*x.shape[:2], heads, -1)

    q, k = Split(Project("query_proj", query)), Split(Project("source_proj", keys))
    v = k if values is None else Split(Project("ctx_proj", values))
    scale = DimScale(w.atten.get("per_dim_scale", np.zeros(q.shape[-1])))
    probs = Softmax(np.einsum("tbnh,sbnh->bnts", q * scale, k), hidden)
    context = np.einsum("bnts,sbnh->tbnh", probs, v).reshape(*query.shape[:2], -1)
    return Project("ctx_post_proj", context), probs
