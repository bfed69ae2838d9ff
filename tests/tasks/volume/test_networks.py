import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layer_contract, layers
from lingo.core.layer_contract import Example, Floats
from lingo.core.nested_map import NestedMap
from lingo.core.params import ParamsError
from lingo.tasks.volume import labelling
from lingo.tasks.volume.deepmedic import DeepMedic
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.layers import ConvBlock
from lingo.tasks.volume.model import Segmenter
from lingo.tasks.volume.unet import UNet

UNET = UNet.Params(dims=[2, 3], strides=[(2, 2, 1)])
DEEPMEDIC = DeepMedic.Params(factors=[1, 2], dims=[[3], [4, 4]], joint_dims=[5])


@pytest.mark.slow
@pytest.mark.parametrize(("p", "size"), [(UNET, 4), (DEEPMEDIC, 12)], ids=["unet", "deepmedic"])
def test_contract(p, size):
    example = Example(p, [Floats("batch", size, size, size, 1)])
    outcomes = layer_contract.Check(example, ["theta", "batch", "bfloat16", "text"])
    assert all(outcome.status == "passed" for outcome in outcomes)
    network = p.Copy().Set(name="net").Instantiate()
    outputs = network.FPropDefaultTheta(tf.ones([1, size, size, size, 1]))
    assert outputs.logits.shape == [1, 4, 4, 4, 2]
    assert {name: x.shape[-1] for name, x in outputs.maps.items()} == network.map_dims


def test_deepmedic_sees_as_far_as_its_coarsest_pathway_and_has_no_seams():
    p = DEEPMEDIC.Copy().Set(name="net", is_eval=True)
    p.block_tpl.activation = "TANH"
    network = p.Instantiate()

    def Logits(image, shape):
        def Run(window):
            return {"y": network.FPropDefaultTheta(window[None]).logits[0].numpy()}

        return labelling.Slide(image, Run, shape, overlap=0, margin=DeepMedic.Margin(p))["y"]

    image = np.random.default_rng(0).normal(size=(16, 2, 2, 1)).astype(np.float32)
    whole = Logits(image, (16, 2, 2))
    np.testing.assert_allclose(Logits(image, (4, 2, 2)), whole, atol=1e-5)
    image[8] += 1
    reached = np.abs(Logits(image, (16, 2, 2)) - whole).max(axis=(1, 2, 3)) > 1e-6
    assert np.flatnonzero(reached).tolist() == list(range(4, 14))


def test_a_block_takes_another_normalisation():
    norm = layers.GroupNormLayer.Params(num_groups=2)
    p = ConvBlock.Params(name="b", input_dim=1, output_dim=2, norm_tpl=norm, activation="NONE")
    outputs = p.Instantiate().FPropDefaultTheta(tf.random.normal([2, 4, 4, 4, 1], 9))
    np.testing.assert_allclose(np.mean(outputs, axis=(1, 2, 3)), 0, atol=1e-4)


def Task(**params):
    volumes = VolumeInput.Params(patch_shape=(4, 4, 4))
    return Segmenter.Params(name="task", input=volumes, network=UNET.Copy()).Set(**params)


def test_the_loss_weighs_its_parts():
    task = Task(cross_entropy_weight=2, dice_weight=0.5).Instantiate()
    batch = NestedMap(image=tf.ones([1, 4, 4, 4, 1]), classes=tf.ones([1, 4, 4, 4], tf.int32))
    found, _ = task.ComputeLoss(task.theta, NestedMap(logits=tf.zeros([1, 4, 4, 4, 2])), batch)
    assert found["loss"][0].numpy() == pytest.approx(2 * np.log(2) + 0.5 * (1 - 65 / 97))


@pytest.mark.parametrize("is_eval", [False, True])
def test_training_pools_the_patches_and_evaluation_scores_each(is_eval):
    task = Task(is_eval=is_eval).Instantiate()
    classes = np.ones([2, 4, 4, 4], np.int32)
    classes[1], classes[1, 0] = 255, 0  # 64 voxels of foreground, and 16 of background.
    batch = NestedMap(image=tf.ones([2, 4, 4, 4, 1]), classes=tf.constant(classes))
    logits = tf.zeros([2, 4, 4, 4, 2]) + tf.math.log([0.25, 0.75])
    found, _ = task.ComputeLoss(task.theta, NestedMap(logits=logits), batch)
    entropy = np.average(-np.log([0.75, 0.25]), weights=None if is_eval else [64, 16])
    dice = (97 / 113 + 1) / 2 if is_eval else 97 / 125  # A patch without foreground adds no loss.
    assert found["cross_entropy"][0].numpy() == pytest.approx(entropy, rel=1e-5)
    assert found["dice_loss"][0].numpy() == pytest.approx(1 - dice, rel=1e-5)


@pytest.mark.parametrize(
    ("params", "phrase"),
    [
        ({"window_shape": (5, 4, 3)}, r"multiples of \(2, 2, 1\), such as \(6, 4, 3\)"),
        ({"network": DEEPMEDIC}, "input.margin is 0, but the network needs 4"),
        ({"network": UNet.Params(dims=[2, 2])}, "2 dims need 1 strides"),
        ({"feature_maps": ["up_9"]}, "It has down_0, down_1, up_0"),
        ({"feature_maps": ["up_0"], "feature_channels": [2]}, "only 0 to 1"),
        ({"feature_channels": [0]}, "no effect"),
        ({"dice_weight": 0, "cross_entropy_weight": 0}, "no loss"),
    ],
)
def test_params_that_do_not_fit_are_refused_at_once(params, phrase):
    with pytest.raises(ParamsError, match=phrase):
        Task(**params).Instantiate()
