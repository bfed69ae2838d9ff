"""A linear regression that is small enough to follow in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import base_input_generator, base_model, layers, optimizer, py_utils


class Rows(base_input_generator.BaseInputGenerator):
    class Params(base_input_generator.BaseInputGenerator.Params):
        rows: py_utils.NestedMap | None = None

    def Dataset(self):
        p = self.params
        return tf.data.Dataset.from_tensor_slices(dict(p.rows)).repeat().batch(p.batch_size)


class Regression(base_model.BaseTask):
    """The loss is a mean of (x·w + b - y)²/2, with each row's `tokens` as its weight."""

    class Params(base_model.BaseTask.Params):
        normalize: bool = False

    def __init__(self, params):
        super().__init__(params)
        self.CreateChild("fc", layers.FCLayer.Params(input_dim=2, output_dim=1, activation="NONE"))
        if params.normalize:
            self.CreateChild("bn", layers.BatchNormLayer.Params(dim=2, decay=0.75))

    def ComputePredictions(self, theta, batch):
        x = tf.cast(batch.x, self.params.dtype)
        return self.fc.FProp(theta.fc, self.bn.FProp(theta.bn, x) if "bn" in theta else x)[:, 0]

    def ComputeLoss(self, theta, predictions, batch):
        errors = (predictions - tf.cast(batch.y, predictions.dtype)) ** 2 / 2
        loss = py_utils.WeightedMean(errors, tf.cast(batch.tokens, errors.dtype))
        return {"loss": loss, "mean": (tf.reduce_mean(predictions), 1)}, {"errors": errors}


class Toy:
    """Makes the task's params, and says in NumPy what it should compute."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.rows = py_utils.NestedMap(
            x=rng.normal(size=(6, 2)), y=rng.normal(size=6), tokens=np.array([1.0, 2, 7, 4, 0, 0])
        )
        self.start = np.array([0.5, 0.5, 0])

    def Params(self, batch_size=6, **train):
        p = Regression.Params(name="toy", params_init=py_utils.WeightInit.Constant(0.5))
        p.input = Rows.Params(rows=self.rows, batch_size=batch_size)
        if "learner" not in train:
            p.train.Set(learning_rate=0.1, optimizer=optimizer.SGD.Params())
        p.train.Set(**train)
        return p

    @staticmethod
    def Read(tree, run=lambda variables: variables):
        """`[*w, b]` from `vars` or `theta`."""
        return np.append(*run([tree.fc.w, tree.fc.b]))

    def LossAndGradient(self, weights):
        x = np.c_[self.rows.x, np.ones(6)]
        errors, shares = x @ weights - self.rows.y, self.rows.tokens / self.rows.tokens.sum()
        return shares @ errors**2 / 2, (shares * errors) @ x


@pytest.fixture
def toy():
    return Toy()


def _Numpy(tensor):
    return tensor.numpy()


@pytest.fixture(params=["eager", "function", "session", "bprop"])
def start(request):
    """`start(params)` gives the task, a function that takes a step, and one that reads tensors."""
    if request.param in ("eager", "function"):

        def StartEagerly(params):
            task = params.Instantiate()
            step = task.TrainStep
            if request.param == "function":
                step = tf.function(step, autograph=False)
            return task, step, lambda tensors: tf.nest.map_structure(_Numpy, tensors)

        yield StartEagerly
        return

    def StartInSession(params):
        task = params.Instantiate()
        if request.param == "bprop" and params.train.accumulation_steps == 1:
            task.FPropDefaultTheta()
            task.BProp()
        else:
            task.TrainStep()
        sess.run(tf.compat.v1.global_variables_initializer())
        return task, lambda: sess.run([task.train_op, task.eval_metrics])[1], sess.run

    with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
        yield StartInSession
