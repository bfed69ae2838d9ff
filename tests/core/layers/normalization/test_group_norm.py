import numpy as np
import pytest
import tensorflow as tf

from lingo.core import bn_layers
from lingo.core.base.shapes import InputError
from lingo.core.params import ParamsError

GAMMA, BETA = np.random.default_rng(0).normal(size=(2, 6))
PADDINGS = np.arange(4) >= [[4], [2]]


def Draw(rank):
    return np.random.default_rng(rank).normal(size=(2, 4, *(3, 2)[: rank - 3], 6))


def Build(**settings):
    p = bn_layers.GroupNormLayer.Params(name="gn", dim=6, num_groups=2, dtype=tf.float64)
    layer = p.Set(**settings).Instantiate()
    layer.vars.gamma.assign(GAMMA.reshape(layer.vars.gamma.shape))
    layer.vars.beta.assign(BETA.reshape(layer.vars.beta.shape))
    return layer


def Grouped(x, groups=2):
    """`[batch, group, time, the rest]`."""
    return np.stack([part.reshape(2, 4, -1) for part in np.split(x, groups, -1)], 1)


def Ungrouped(y, shape):
    return np.concatenate([y[:, g].reshape(*shape[:-1], -1) for g in range(y.shape[1])], -1)


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize(
    ("settings", "groups"),
    [({}, 2), ({"num_groups": 32}, 6), ({"num_groups": 6, "min_group_size": 2}, 3)],
)
def test_normalises_each_group(rank, settings, groups):
    x, layer = Draw(rank), Build(input_rank=rank, epsilon=0.5, **settings)
    g = Grouped(x, groups)
    unit = (g - g.mean((2, 3), keepdims=True)) / np.sqrt(g.var((2, 3), keepdims=True) + 0.5)
    want = Ungrouped(unit, x.shape) * (1 + GAMMA) + BETA
    np.testing.assert_allclose(layer.FPropDefaultTheta(x), want, atol=1e-12)
    assert layer.num_groups == groups


@pytest.mark.parametrize("cumulative", [False, True])
def test_padded_frames_count_for_nothing(cumulative):
    x, layer = Draw(3), Build(input_rank=3, cumulative=cumulative)
    y, paddings = layer.FPropDefaultTheta(np.where(PADDINGS[..., None], np.nan, x), PADDINGS)
    np.testing.assert_allclose(y[1:, :2], layer.FPropDefaultTheta(x[1:, :2]), atol=1e-12)
    np.testing.assert_array_equal(paddings, PADDINGS)
    assert np.isfinite(layer.FPropDefaultTheta(x, np.ones([2, 4]))[0]).all()


def test_cumulative_statistics_and_streaming():
    x, layer = Draw(4), Build(cumulative=True)

    def RunningMean(values):
        return values.mean(-1, keepdims=True).cumsum(2) / np.arange(1, 5)[:, None]

    deviations = Grouped(x) - RunningMean(Grouped(x))
    unit = deviations / np.sqrt(RunningMean(deviations**2) + 1e-3)
    want = Ungrouped(unit, x.shape) * (1 + GAMMA) + BETA
    np.testing.assert_allclose(layer.FPropDefaultTheta(x), want, atol=1e-12)

    state = layer.zero_state(2)
    for frames in (slice(0, 1), slice(1, 4)):
        y, _, state = layer.StreamStep(
            layer.theta, x[:, frames], np.zeros([2, 4])[:, frames], state
        )
        np.testing.assert_allclose(y, want[:, frames], atol=1e-12)


def test_weights_are_not_regularised():
    assert [weight.regularized for weight in Build().Weights()] == [False, False]


def test_bad_params_and_inputs():
    for settings in ({"num_groups": 4}, {"min_group_size": 4}):
        with pytest.raises(ParamsError, match=r"dim \(6\) does not split evenly"):
            Build(**settings)
    layer = Build()
    with pytest.raises(InputError, match=r"gn.*dim=6\], but has \[2, 4, 6\]"):
        layer.FPropDefaultTheta(Draw(3))
    with pytest.raises(ParamsError, match="needs cumulative=True"):
        layer.StreamStep(layer.theta, Draw(4), PADDINGS, layer.zero_state(2))
