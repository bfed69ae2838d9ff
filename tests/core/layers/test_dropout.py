import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_layer, cluster_factory, hyperparams, layers, py_utils


def Drop(inputs, step=1, **settings):
    layer = layers.DropoutLayer.Params(name="dropout", keep_prob=0.8).Set(**settings).Instantiate()
    with py_utils.GlobalStepContext(step):
        return np.asarray(layer.FPropDefaultTheta(inputs))


ONES = np.ones([20, 30, 40], np.float32)


def test_keeps_its_share_and_the_mean():
    outputs = Drop(3 * ONES)
    assert np.unique(outputs).tolist() == [0, 3 / 0.8]
    assert np.mean(outputs > 0) == pytest.approx(0.8, abs=0.015)


def test_the_mask_goes_by_the_step_and_not_by_the_dtype():
    mask = Drop(ONES) > 0
    np.testing.assert_array_equal(Drop(tf.cast(ONES, tf.bfloat16)) > 0, mask)
    agreement = np.mean((Drop(ONES, step=2) > 0) == mask)
    assert agreement == pytest.approx(0.8**2 + 0.2**2, abs=0.02)


def test_drops_in_evaluation_only_if_told_to():
    with cluster_factory.SetEval(True):
        assert Drop(ONES).min() == 1
        assert Drop(ONES, dropout_at_eval=True).min() == 0
    assert Drop(ONES, keep_prob=1).min() == 1


@pytest.mark.parametrize(
    "settings", [{"noise_shape": [20, 1, 40]}, {"noise_shape_broadcast_dims": [-2]}]
)
def test_a_mask_may_be_shared_along_an_axis(settings):
    outputs = Drop(ONES, **settings)
    assert [bool(np.ptp(outputs, axis).any()) for axis in range(3)] == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_prob": 0}, "keep_prob must be a number > 0"),
        ({"keep_prob": 1.5}, "keep_prob must be"),
        ({"noise_shape": [1], "noise_shape_broadcast_dims": [0]}, "not both"),
    ],
)
def test_bad_params(settings, message):
    with pytest.raises(hyperparams.ParamsError, match=message):
        Drop(ONES, **settings)


def test_bad_inputs():
    with pytest.raises(base_layer.InputError, match=r"dropout .* must be floats, but is int32"):
        Drop([1, 2])
    with pytest.raises(base_layer.InputError, match="has axis 3, but inputs has rank 3"):
        Drop(ONES, noise_shape_broadcast_dims=[3])
