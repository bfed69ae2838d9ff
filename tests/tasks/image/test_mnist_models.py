import numpy as np
import pytest

from lingo import model_registry
from lingo.core import py_utils
from lingo.core.runtime import loop


def Moved(model, step):
    """The names of the trainable variables that `step()` changes."""
    weights = [weight for weight in model.Weights() if weight.variable.trainable]
    before = [weight.variable.numpy() for weight in weights]
    step()
    return {w.name for w, old in zip(weights, before, strict=True) if np.any(w.variable != old)}


def Gan():
    p = model_registry.GetParams("image.mnist.Gan", "Train").Set(random_seed=1)
    p.input.batch_size = 4
    p.task.generator.channels = p.task.discriminator.channels = 2
    return p


@pytest.mark.parametrize(("idle", "moving"), [(0, "discriminator"), (1, "generator")])
def test_each_learner_of_the_gan_moves_only_its_own_network(idle, moving):
    p = Gan()
    p.train.learner[idle].learning_rate = 0
    model = p.Instantiate()
    own = {w.name for w in model.GetTask().children[moving].Weights() if w.variable.trainable}
    assert Moved(model, model.GetTask().TrainStep) == own


def test_the_gans_losses_and_samples():
    task = Gan().Instantiate().GetTask()
    batch = task.input.GetPreprocessedInputBatch()
    logits = py_utils.NestedMap(fake=np.float32([-1, 2, 0, 3]), real=np.float32([1, 0, -2, 4]))
    is_real = logits.Transform(lambda x: 1 / (1 + np.exp(-x)))
    metrics, _ = task.ComputeLoss(task.theta, logits, batch)
    np.testing.assert_allclose(
        [metrics["generator_loss"][0], metrics["discriminator_loss"][0]],
        [-np.log(is_real.fake).mean(), -np.log(is_real.real * (1 - is_real.fake)).mean()],
        1e-5,
    )
    samples = task.Sample(3).numpy()
    assert (samples.shape, samples.dtype) == ((3, 28, 28, 1), np.uint8)
    np.testing.assert_array_equal(task.Sample(3), samples)
    assert np.any(task.Sample(3, seed=1) != samples)


@pytest.mark.slow
def test_the_gan_draws_at_its_interval_and_at_the_end(tmp_path):
    p = Gan()
    p.train.Set(max_steps=3, fuse_kernels=False).hooks[0].interval_steps = 2
    loop.Trainer(p.Instantiate(), tmp_path, show_progress=False).Run()
    assert [int(x.stem[-8:]) for x in sorted(tmp_path.rglob("*.png"))] == [2, 3]


@pytest.mark.parametrize("key", ["digit", "parity"])
def test_a_task_of_digit_and_parity_moves_the_features_and_its_own_softmax(key):
    model = model_registry.GetParams("image.mnist.DigitAndParity", "Train").Instantiate()
    own = model.GetTask("digit").extract.Weights() + model.GetTask(key).softmax.Weights()
    assert Moved(model, model.GetTask(key).TrainStep) == {weight.name for weight in own}
    assert len(model.Weights()) == len(own) + 2
    assert model.GetTask(key).input.labels.max() == {"digit": 9, "parity": 1}[key]
