import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from lingo.core import base_model, cluster_factory, hyperparams, optimizer, schedule


@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 1e-6), (tf.float64, 1e-13)])
def test_steps_follow_the_gradient_and_the_schedule(toy, start, dtype, tolerance):
    decay = schedule.StepwiseExponentialSchedule.Params(decay=0.5, num_steps_per_decay=1)
    task, step, run = start(toy.Params(lr_schedule=decay).Set(dtype=dtype))
    weights = toy.start
    for count in range(3):
        metrics = step()
        loss, grad = toy.LossAndGradient(weights)
        assert_allclose(metrics["loss"], [loss, 14], tolerance)
        assert (metrics["num_samples_in_batch"][0], metrics["has_nan_or_inf"][0]) == (6, 0)
        weights = weights - 0.1 * 0.5**count * grad
    assert_allclose(toy.Read(task.vars, run), weights, atol=tolerance)
    assert run(task.global_step) == 3


def State(task):
    weights = [weight.variable for weight in task.Weights()]
    return [*weights, *task.training.state.values(), *task.ema.state.values(), task.global_step]


@pytest.mark.parametrize("bad", [np.nan, 1e30])
def test_a_step_that_is_not_finite_changes_nothing(toy, start, bad):
    toy.rows.y[2] = bad
    p = toy.Params(batch_size=2, optimizer=optimizer.Adam.Params(), ema_decay=0.5)
    task, step, run = start(p.Set(normalize=True))
    step()
    before = run(State(task))
    assert step()["has_nan_or_inf"][0] == 1
    np.testing.assert_equal(run(State(task)), before)


def test_only_the_train_op_changes_anything(toy):
    with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
        model = base_model.SingleTaskModel.Params(toy.Params().Set(normalize=True)).Instantiate()
        model.ConstructFPropBPropGraph()
        task = model.GetTask()
        moving = [task.vars.bn.moving_mean, task.vars.bn.moving_variance]
        sess.run(tf.compat.v1.global_variables_initializer())
        sess.run([task.loss, task.eval_metrics, task.per_example_tensors])
        assert sess.run(task.global_step) == 0
        assert_allclose(sess.run(moving), [[0, 0], [1, 1]])
        sess.run(task.train_op)
        assert_allclose(
            sess.run(moving), [toy.rows.x.mean(0) / 4, 0.75 + toy.rows.x.var(0) / 4], 1e-5
        )


def test_an_eager_forward_pass_changes_nothing(toy):
    task = toy.Params().Set(normalize=True).Instantiate()
    task.FPropDefaultTheta()
    assert task.per_example_tensors["errors"].shape == [6]
    assert_allclose(task.vars.bn.moving_mean, 0)
    with pytest.raises(hyperparams.ParamsError, match="Call TrainStep"):
        task.BProp()


def test_accumulation_equals_one_large_batch(toy, start):
    """The three batches have 3, 11 and 0 tokens."""
    task, step, run = start(toy.Params(batch_size=2, accumulation_steps=3))
    weights = toy.start
    for _ in range(2):
        metrics = step()
        loss, grad = toy.LossAndGradient(weights)
        assert_allclose([*metrics["loss"], metrics["num_samples_in_batch"][0]], [loss, 14, 6], 1e-6)
        weights = weights - 0.1 * grad
    assert_allclose(toy.Read(task.vars, run), weights, atol=1e-6)
    assert run(task.global_step) == 2


@pytest.mark.parametrize("decay", [0.2, 0.99])
def test_averages_equal_tensorflows_and_serve_evaluation(toy, start, decay):
    task, step, run = start(toy.Params(ema_decay=decay))
    history = []
    for _ in range(4):
        step()
        history.append(toy.Read(task.vars, run))
    with cluster_factory.SetEval(True):
        averages, loss = toy.Read(task.theta, run), run(task.FPropDefaultTheta()[0]["loss"][0])
    assert_allclose(toy.Read(task.theta, run), history[-1])

    with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
        var, count = tf.Variable(toy.start), tf.compat.v1.placeholder(tf.int64, [])
        twin = tf.train.ExponentialMovingAverage(decay, count)
        update = twin.apply([var])
        sess.run(tf.compat.v1.global_variables_initializer())
        for index, weights in enumerate(history):
            sess.run(var.assign(weights))
            sess.run(update, {count: index})
        expected = sess.run(twin.average(var))
    assert_allclose(averages, expected, atol=1e-6)
    assert_allclose(loss, toy.LossAndGradient(expected)[0], 1e-5)


@pytest.mark.parametrize("moving_vars", [None, True])
def test_which_variables_are_averaged(toy, moving_vars):
    p = toy.Params(ema_decay=0.9, ema_decay_moving_vars=moving_vars).Set(normalize=True)
    names = base_model.SingleTaskModel.Params(p).Instantiate().NetworkVariables()
    assert "toy/fc/w/var/ExponentialMovingAverage" in names
    assert ("toy/bn/moving_mean/var/ExponentialMovingAverage" in names) == bool(moving_vars)


def test_weight_noise_starts_on_time_and_stays_out_of_the_weights(toy):
    toy.rows.x[:] = [3, 0]
    p = toy.Params(learning_rate=0, vn_std=0.2, vn_start_step=2).Set(random_seed=1)
    task = p.Instantiate()
    step = tf.function(task.TrainStep, autograph=False)
    means = np.array([step()["mean"][0] for _ in range(402)])
    assert list(means[:3] == 1.5) == [True, True, False]
    assert_allclose(means[2:].std(), 0.2 * np.sqrt(3**2 + 1), 0.15)
    assert_allclose(toy.Read(task.vars), toy.start)
    with cluster_factory.SetEval(True):
        assert task.FPropDefaultTheta()[0]["mean"][0] == 1.5


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"loss": (1.0, 1.0)}, "two dicts"),
        (({"loss": 1.0}, {}), "loss must be a pair"),
        (({"loss": (np.ones(2), 1.0)}, {}), "loss must be two scalars"),
        (({"cost": (1.0, 1.0)}, {}), "reports only cost"),
    ],
)
def test_a_malformed_loss_is_explained(toy, result, message):
    task = toy.Params().Instantiate()
    task.ComputeLoss = lambda *_: result
    with pytest.raises(hyperparams.ParamsError, match=message):
        task.TrainStep()
