import numpy as np
import pytest
import tensorflow as tf

from lingo.core import batch_major_attention as bma
from lingo.core.runtime import benchmark_flops

STACK = bma.StackedTransformerLayers.Params(
    name="stack", num_layers=2, mdl_dim=8, hidden_dim=7, num_atten_heads=2, random_seed=1
).Set(mask_self_atten=True, has_aux_atten=True)
RNG = np.random.default_rng(0)
X, AUX = (tf.constant(RNG.normal(size=(2, n, 8)), tf.float32) for n in (5, 3))
PADDINGS = tf.constant([[0.0] * 5, [0, 0, 0, 1, 1]])


@pytest.mark.slow
def test_remat_recomputes_and_changes_nothing_else():
    def Run(remat):
        layer = STACK.Copy().Set(remat=remat).Instantiate()

        def Step():
            with tf.GradientTape() as tape:
                tape.watch([X, AUX])
                outputs, _ = layer.FProp(layer.theta, X, PADDINGS, AUX, tf.zeros([2, 3]))
                loss = tf.reduce_sum(tf.sin(outputs))
            return [loss, *tape.gradient(loss, [X, AUX, *layer.vars.Flatten()])]

        flops = sum(benchmark_flops.Count(Step).values())
        return [weight.name for weight in layer.Weights()], Step(), flops

    names, expected, flops = Run(remat=False)
    remat_names, found, remat_flops = Run(remat=True)
    assert remat_names == names
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)
    assert 3 * remat_flops == 4 * flops  # One more forward pass.
