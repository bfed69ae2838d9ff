"""The residual network's wiring."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import layer_contract
from lingo.tasks.image.resnet import ResidualBlock, ResNet

IMAGES = np.random.default_rng(0).normal(size=[2, 17, 32, 3]).astype(np.float32)


def test_a_block_with_no_weights_passes_its_input_on():
    block = ResidualBlock.Params(name="block", input_dim=3, output_dim=3).Instantiate()
    outputs = block.FProp(block.theta.Transform(tf.zeros_like), IMAGES)
    np.testing.assert_array_equal(outputs, np.maximum(IMAGES, 0))


@pytest.mark.slow
def test_it_keeps_the_layer_contract():
    p = ResNet.Params(input_dim=1, stem_dim=2, stage_dims=[2])
    p.conv_tpl.activation = "SWISH"  # Smooth, for the finite differences.
    layer_contract.Check(layer_contract.Example(p, [layer_contract.Floats("batch", 4, 3, 1)]))


def test_strides_and_sizes():
    p = ResNet.Params(name="net", stem_dim=4, stem_stride=2, stage_dims=[5, 6], blocks_per_stage=2)
    p.conv_tpl.batch_norm = False
    net = p.Instantiate()
    assert net.FPropDefaultTheta(IMAGES).shape == (2, 3, 4, 6)
    stages = [9 * a * b + a * b + 3 * 9 * b * b for a, b in [(4, 5), (5, 6)]]
    assert sum(np.prod(v.shape) for v in net.vars.Flatten()) == 25 * 3 * 4 + sum(stages)
