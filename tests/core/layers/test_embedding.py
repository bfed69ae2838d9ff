import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layers
from lingo.core.base.shapes import InputError

IDS = np.array([[0, 6, 2], [2, 2, 5]])
TABLES = [
    layers.EmbeddingLayer.Params(),
    layers.SimpleEmbeddingLayer.Params(),
    layers.SimpleEmbeddingLayer.Params(use_matmul=True),
]
SHARDED = layers.EmbeddingLayer.Params(max_num_shards=3, embedding_dim=2**17)


def _Build(p, **settings):
    sizes = {"vocab_size": 7, "embedding_dim": p.embedding_dim or 4}
    return p.Copy().Set(name="emb", **sizes | settings).Instantiate()


@pytest.mark.parametrize("p", TABLES)
@pytest.mark.parametrize("scaled", [False, True])
def test_reads_the_rows_of_its_table(p, scaled):
    layer = _Build(p, scale_sqrt_depth=scaled)
    (table,) = layer.vars.Flatten()
    expected = table.numpy()[IDS] * (2 if scaled else 1)
    np.testing.assert_allclose(layer.EmbLookupDefaultTheta(IDS), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "is_sparse"),
    [
        ({}, True),
        ({"use_matmul": True}, False),
        ({"fprop_mode": "matmul"}, False),
        ({"use_matmul": True, "fprop_mode": "gather"}, True),
    ],
)
def test_the_gradient_is_sparse_unless_it_multiplies(settings, is_sparse):
    layer = _Build(layers.SimpleEmbeddingLayer.Params(), **settings)
    with tf.GradientTape() as tape:
        rows = layer.FPropDefaultTheta(IDS)
    grad = tape.gradient(rows, layer.vars.wm)
    assert isinstance(grad, tf.IndexedSlices) == is_sparse
    np.testing.assert_array_equal(tf.convert_to_tensor(grad)[:, 0], np.bincount(IDS.ravel()))


@pytest.mark.parametrize(
    ("vocab_size", "limit", "rows"),
    [(1024, 4, [1024]), (1025, 4, [513] * 2), (4001, 3, [1334] * 3), (4001, 0, [4001])],
)
def test_shards_a_large_table_as_lingvo_does(vocab_size, limit, rows):
    layer = _Build(TABLES[0], vocab_size=vocab_size, embedding_dim=256, max_num_shards=limit)
    shapes = [(weight.name, weight.variable.shape[0]) for weight in layer.Weights()]
    assert shapes == [(f"emb/var_{i}/var", count) for i, count in enumerate(rows)]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_ids_go_round_the_shards(jit_compile):
    layer = _Build(SHARDED)

    @tf.function(jit_compile=jit_compile, autograph=False)
    def Lookup(ids):
        with tf.GradientTape() as tape:
            rows = layer.EmbLookupDefaultTheta(ids)
        return rows, [tf.convert_to_tensor(grad) for grad in tape.gradient(rows, layer.vars.wm)]

    rows, grads = Lookup(IDS)
    np.testing.assert_array_equal(rows, np.array(layer.vars.wm)[IDS % 3, IDS // 3])
    np.testing.assert_array_equal(np.array(grads)[..., 0], [[1, 0, 1], [0, 0, 0], [3, 1, 0]])


@pytest.mark.parametrize("p", [*TABLES, SHARDED])
@pytest.mark.parametrize("bad", [-1, 7])
def test_refuses_an_id_outside_the_vocabulary(p, bad):
    with tf.device("CPU"), pytest.raises(tf.errors.InvalidArgumentError, match=r"emb .*\[0, 7\)"):
        _Build(p).EmbLookupDefaultTheta([1, bad])


def test_refuses_floats():
    with pytest.raises(InputError, match=r"emb .*ids must be int32 or int64, but is float32"):
        _Build(TABLES[0]).EmbLookupDefaultTheta([1.5])
