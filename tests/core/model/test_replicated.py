"""Steps and passes over several devices, against NumPy or one device."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_model, cluster_factory, experts, layers, py_utils
from lingo.core.devices import replicas
from lingo.core.model import replicated
from lingo.core.runtime import engines
from lingo.errors import UserError
from lingo.tasks.image import gan


def Train(task_params, count, steps=2):
    """The model after some steps on `count` devices, and the last step's metrics."""
    cluster = cluster_factory.ForTestingWorker(cpus=count)
    engine = engines.For(cluster, params := base_model.SingleTaskModel.Params(task_params))
    model = engine.Build(params)
    engine.Prepare(model)
    model.GetTask().input_generator.Seek(0)
    step = engine.Trace(model.GetTask())
    return model, [step() for _ in range(steps)][-1].metrics


def AssertSameAsOnOne(task_params, count, atol=1e-6):
    (one, expected), (many, metrics) = Train(task_params, 1), Train(task_params, count)
    assert metrics["has_nan_or_inf"] == 0
    variables = many.NetworkVariables() | many.TrainerVariables()
    for name, variable in (one.NetworkVariables() | one.TrainerVariables()).items():
        assert len(variables[name].values) == count
        for copy in variables[name].values:
            np.testing.assert_allclose(copy, variable, rtol=0, atol=atol, err_msg=name)
    return metrics, expected


@pytest.mark.parametrize(
    ("count", "batch_size", "accumulation"),
    [(4, 6, 1), (4, 3, 2)],
    ids=["uneven, and one all padding", "one empty, with accumulation"],
)
def test_the_gradient_is_the_mean_over_all_tokens(toy, count, batch_size, accumulation):
    model, metrics = Train(toy.Params(batch_size, accumulation_steps=accumulation), count)
    weights = toy.start
    for _ in range(2):
        loss, gradient = toy.LossAndGradient(weights)
        weights = weights - 0.1 * gradient
    np.testing.assert_allclose(toy.Read(model.GetTask().vars), weights, atol=1e-6)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["num_samples_in_batch"] == 6


@pytest.mark.parametrize(("count", "batch_size"), [(3, 6), (4, 3)])
def test_batch_norm_spans_the_replicas(toy, count, batch_size):
    AssertSameAsOnOne(toy.Params(batch_size).Set(normalize=True), count)


def test_batch_norm_can_keep_to_its_replica():
    p = layers.BatchNormLayer.Params(name="bn", dim=1, enable_cross_replica_sum_on_tpu=False)
    replica = replicas.Replica(
        replicas.RowRange(0, 2, 4), pytest.fail, tf.compat.v1.get_default_graph()
    )
    with replicas.Entered(replica):
        outputs = p.Instantiate().FPropDefaultTheta([[1.0], [3.0]])
    np.testing.assert_allclose(outputs, [[-1], [1]], atol=1e-3)


def test_batch_norm_that_cannot_span_the_replicas_is_refused(toy):
    with pytest.raises(UserError, match="cannot take its statistics over all the replicas"):
        Train(toy.Params(6).Set(normalize=True, jit_compile=True), 2)


def test_a_loss_scale_is_the_same_on_every_replica(toy):
    p = toy.Params().Set(fprop_dtype=tf.float16)
    toy.rows.y *= 100  # Which overflows the first scales.
    p.input.rows = toy.rows
    metrics, expected = AssertSameAsOnOne(p, 2)
    assert metrics["loss_scale"] == expected["loss_scale"] == 2**14


@pytest.mark.slow
def test_every_learner_of_a_gan_takes_one_devices_step(toy, monkeypatch):
    monkeypatch.setattr(replicated, "_PACK_BYTES", 256)  # Some alone, and the rest in a few packs.
    shape = {"image_shape": (4, 4, 1), "channels": 2}
    p = gan.GanTask.Params(name="gan", input=toy.Params(5).input)
    raw = np.random.default_rng(0).uniform(0, 255, (6, 4, 4, 1)).astype(np.float32)
    p.input.rows = py_utils.NestedMap(raw=raw, weight=np.ones(6, np.float32))
    p.generator.Set(noise_dim=3, **shape)
    p.discriminator.Set(**shape)
    for learner in p.train.learner:
        learner.Set(optimizer=toy.Params().train.optimizer, learning_rate=0.1)
    metrics, expected = AssertSameAsOnOne(p, 2, atol=1e-5)
    assert metrics == pytest.approx(expected, rel=1e-4)


class Mixture(base_model.BaseTask):
    """Experts with so little room that they drop many choices."""

    class Params(base_model.BaseTask.Params):
        groups: int = 1

    def __init__(self, params):
        super().__init__(params)
        p = experts.TransformerShardedMoeLayer.Params(input_dim=4, hidden_dim=5, num_experts=3)
        p.Set(num_groups=params.groups, expert_capacity_factor=0, expert_capacity_dim=3)
        self.CreateChild("moe", p)

    def FPropTower(self, theta, batch):
        with experts.CollectRouting() as routings:
            outputs = self.moe.FProp(theta.moe, batch.x, batch.paddings)
        metrics = experts.RoutingMetrics(routings)
        error, weight = py_utils.WeightedMean(tf.reduce_sum(outputs**2, -1), 1 - batch.paddings)
        return metrics | {"loss": (error + metrics["moe_balance_loss"][0], weight)}, {}


def MixtureParams(toy, batch_size, groups=1):
    p = Mixture.Params(name="mixture", groups=groups, input=toy.Params(batch_size).input)
    p.input.rows = py_utils.NestedMap(
        x=np.random.default_rng(0).normal(size=(6, 8, 4)).astype(np.float32),
        paddings=np.float32(np.arange(8) >= np.array([[8], [3], [8], [0], [7], [8]])),
    )
    p.train.Set(learning_rate=0.1, optimizer=toy.Params().train.optimizer)
    return p


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "batch_size", "groups"),
    [(2, 6, 1), (2, 5, 4), (4, 3, 2)],
    ids=["one group", "groups that straddle uneven shares", "a replica without rows"],
)
def test_experts_route_the_whole_batch(toy, count, batch_size, groups):
    metrics, expected = AssertSameAsOnOne(MixtureParams(toy, batch_size, groups), count, 1e-5)
    assert expected["moe_dropped"] > 0.1
    assert metrics == pytest.approx(expected, rel=1e-4)


def test_experts_that_cannot_span_the_replicas_are_refused(toy):
    with pytest.raises(UserError, match="cannot route the tokens of all the replicas"):
        Train(MixtureParams(toy, 6).Set(jit_compile=True), 2)


class Masks(base_model.BaseTask):
    """Reports each row's dropout mask, and which of them were kept as a number."""

    def __init__(self, params):
        super().__init__(params)
        self.CreateVariable("w", py_utils.WeightParams([], py_utils.WeightInit.Constant(1)))
        self.CreateChild("drop", layers.DropoutLayer.Params(keep_prob=0.5))

    def FPropTower(self, theta, batch):
        mask = self.drop.FProp(theta.drop, tf.ones([tf.shape(batch.x)[0], 64])) / 2
        mean = replicas.Sum(tf.reduce_sum(mask, 0)) / 2
        return {"loss": (theta.w, 1), "differ": (tf.reduce_max(mean * (1 - mean)), 1)}, {
            "mask": mask
        }


def test_each_replica_has_its_own_dropout(toy):
    p = Masks.Params(name="masks", input=toy.Params(2).input)
    assert Train(p, 2, steps=1)[1]["differ"] == 0.25
    with cluster_factory.ForTestingWorker(gpus=2):
        first, second = p.Instantiate().FPropDefaultTheta()[1]["mask"].numpy()
    assert (first != second).any()


@pytest.mark.parametrize("count", [2, 4, 7])
def test_a_forward_pass_over_splits_gives_the_loss_and_gradient_of_one(toy, count):
    loss, gradient = toy.LossAndGradient(toy.start)
    with tf.Graph().as_default(), cluster_factory.ForTestingWorker(gpus=count):
        task = toy.Params().Instantiate()
        metrics, per_example = task.FPropDefaultTheta()
        task.BProp()
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            metrics, errors, _ = session.run([metrics, per_example["errors"], task.train_op])
            np.testing.assert_allclose(
                toy.Read(task.vars, session.run), toy.start - 0.1 * gradient, atol=1e-6
            )
    assert metrics["loss"] == pytest.approx((loss, 14))
    assert metrics["num_samples_in_batch"][0] == 6
    np.testing.assert_allclose(errors, (toy.rows.x.sum(1) / 2 - toy.rows.y) ** 2 / 2, atol=1e-6)


def test_shares_cover_a_batch_once_and_evenly():
    for total, count in np.ndindex(9, 6):
        shares = [replicas.RowRange.Of(total, index, count + 1) for index in range(count + 1)]
        rows = [list(range(share.start, share.start + share.size)) for share in shares]
        assert rows == [part.tolist() for part in np.array_split(range(total), count + 1)]


def test_a_batch_that_is_not_batch_major_is_refused():
    batch = py_utils.NestedMap(ids=tf.zeros([5, 2]), weight=tf.zeros([2]), step=tf.zeros([]))
    with pytest.raises(UserError, match="ids has 5, weight has 2"):
        replicas.Split(batch, 0, 2)
    split = tf.function(lambda x: replicas.Split(x, 0, 2)[0], autograph=False)
    unknown = batch.Transform(lambda x: tf.TensorSpec([None] * x.shape.rank))
    with pytest.raises(tf.errors.InvalidArgumentError, match="examples on axis 0"):
        split.get_concrete_function(unknown)(batch)
