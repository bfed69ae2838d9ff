"""The sampled softmax against the exact one."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from lingo.core import cluster_factory, layers
from lingo.core.layers.softmax import cross_entropy
from lingo.errors import UserError


def test_each_class_counts_once_on_average():
    def Draw(seed):
        return cross_entropy.SampleCandidates(30, 20, tf.stack([seed, 0]))

    draw = tf.function(tf.map_fn, autograph=False)
    ids, log_counts = draw(Draw, tf.range(500), fn_output_signature=(tf.int32, tf.float64))
    totals = np.bincount(ids.numpy().ravel(), np.exp(-log_counts.numpy().ravel()) / 500)
    np.testing.assert_allclose(totals[:10], 1)
    np.testing.assert_allclose(totals, 1, atol=0.25)  # Four deviations for the rarest.


def test_training_estimates_the_loss_and_evaluation_is_exact():
    p = layers.SimpleFullSoftmax.Params(name="s", input_dim=4, num_classes=500, num_sampled=200)
    layer, random = p.Instantiate(), np.random.default_rng(0)
    layer.vars.bias_0.assign(np.float32(-np.log(np.arange(1, 501))))
    x, labels = np.float32(random.normal(size=(3, 4))), [0, 7, 499]
    logits = x @ layer.vars.weight_0.numpy() + layer.vars.bias_0.numpy()
    exact = -special.log_softmax(logits, -1)[range(3), labels]
    estimate = layer.FPropDefaultTheta(x, tf.ones(3), labels)
    assert "logits" not in estimate
    np.testing.assert_allclose(estimate.per_example_xent, exact, atol=0.01)
    with cluster_factory.SetEval(True):
        xent = layer.FPropDefaultTheta(x, tf.ones(3), labels).per_example_xent
    np.testing.assert_allclose(xent, exact, rtol=1e-5)


def test_a_focal_loss_cannot_be_sampled():
    p = layers.FocalFullSoftmax.Params(name="s", input_dim=2, num_classes=9, num_sampled=4)
    with pytest.raises(UserError, match="num_sampled must be 0"):
        p.Set(focal_loss_gamma=2).Instantiate()
