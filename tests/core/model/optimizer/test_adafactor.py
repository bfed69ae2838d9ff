import numpy as np
import pytest
import tensorflow as tf

from lingo.core import optimizer, py_utils
from lingo.core.params import ParamsError
from lingo.errors import UserError

RATE = 0.1
RNG = np.random.default_rng(0)
START, GRADS = RNG.normal(size=(3, 4)), RNG.normal(size=(3, 3, 4))


def _Params(**settings):
    return optimizer.XLAShardingAdafactor.Params(min_dim_size_to_factor=3).Set(**settings)


def _Step(opt, var, grad, step):
    with py_utils.GlobalStepContext(step):
        opt.Apply(RATE, [py_utils.VarGrad(var, grad)])


def _Rms(x):
    return np.sqrt(np.mean(x**2))


def _Paper(p, weights):
    """Algorithms 4 and 5 of the paper, for a matrix."""
    square, mean_step = 0, 0
    for t, grad in enumerate(GRADS, 1):
        if p.decay_exponent_pow:
            decay = 1 - max(t - p.decay_exponent_offset, 1) ** -p.decay_exponent_pow
        else:
            decay = p.beta2 * (1 - p.beta2 ** (t - 1)) / (1 - p.beta2**t)
        estimate = square = decay * square + (1 - decay) * grad**2
        if p.factored and p.min_dim_size_to_factor <= 3:
            estimate = np.outer(square.sum(1), square.sum(0)) / square.sum()
        step = grad / np.sqrt(estimate)
        step /= max(1, _Rms(step) / (p.clipping_threshold or np.inf))
        step *= RATE * (max(_Rms(weights), 1e-3) if p.multiply_by_parameter_scale else 1)
        mean_step = p.beta1 * mean_step + (1 - p.beta1) * step
        weights = weights - mean_step
    return weights


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta1": 0.7, "beta2": 0.5},
        {"clipping_threshold": 0.6, "cond_is_finite": True},
        {"decay_exponent_pow": 0.8},
        {"decay_exponent_pow": 0.8, "decay_exponent_offset": 1},
        {"factored": False, "multiply_by_parameter_scale": False},
        {"min_dim_size_to_factor": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("start", [START, START * 0], ids=["random", "zeros"])
def test_follows_the_paper(settings, start):
    opt, var = _Params(**settings).Instantiate(), tf.Variable(start)
    for step, grad in enumerate(GRADS):
        _Step(opt, var, tf.constant(grad), step)
    np.testing.assert_allclose(var, _Paper(opt.params, start), rtol=1e-6)


def test_follows_the_paper_under_xla_with_a_sparse_gradient():
    opt, var = _Params(beta1=0.5).Instantiate(), tf.Variable(START)

    @tf.function(jit_compile=True, autograph=False)
    def Step(rows, step):
        _Step(opt, var, tf.IndexedSlices(rows, tf.constant([2, 1, 0]), tf.shape(var)), step)

    for step, grad in enumerate(GRADS):
        Step(grad[::-1], tf.constant(step))
    np.testing.assert_allclose(var, _Paper(opt.params, START), rtol=1e-6)


@pytest.mark.parametrize(
    ("beta1", "shape", "slots"),
    [
        (0, [3, 4], [[3], [4]]),
        (0, [4, 2, 3], [[2, 3], [4, 2]]),
        (0, [9, 2], [[9, 2]]),
        (0, [], [[]]),
        (0.9, [3, 4], [[3, 4], [3], [4]]),
    ],
)
def test_keeps_the_slots_that_lingvo_saves(beta1, shape, slots):
    opt, var = _Params(beta1=beta1).Instantiate(), tf.Variable(tf.ones(shape), name="w/var")
    _Step(opt, var, tf.zeros(shape), 0)
    names = ["w/var/Adafactor", "w/var/Adafactor_1", "w/var/Adafactor_2"]
    actual = {name: slot.shape.as_list() for name, slot in opt.state.items()}
    assert actual == dict(zip(names, slots, strict=False))
    np.testing.assert_array_equal(var, np.ones(shape))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_can_skip_a_step_that_is_not_finite(bad):
    opt, var = _Params(cond_is_finite=True, beta1=0.5).Instantiate(), tf.Variable(START)
    for step, grad in enumerate(GRADS):
        _Step(opt, var, tf.constant(np.where(np.eye(3, 4), bad, grad)), step)
        _Step(opt, var, tf.constant(grad), step)
    np.testing.assert_allclose(var, _Paper(opt.params, START), rtol=1e-6)


def test_refuses_an_offset_that_would_do_nothing():
    with pytest.raises(ParamsError, match="without decay_exponent_pow"):
        _Params(decay_exponent_offset=5).Instantiate()


def test_says_so_if_there_is_no_step():
    with tf.Graph().as_default(), pytest.raises(UserError, match="GlobalStepContext"):
        _Params().Instantiate().Apply(RATE, [py_utils.VarGrad(tf.Variable(1.0), tf.ones([]))])
