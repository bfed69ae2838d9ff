from lingo.core import activations, builder_layers, conv_layers_builder
from lingo.core.layer_contract import Example, Floats, Paddings, Steps

convs = conv_layers_builder
COLUMN = [Floats("batch", "time", 1, 4), Paddings("batch", "time")]
LIGHTWEIGHT = {"filter_shape": (3, 1, 2, 1), "weight_tiling_factor": 2, "dropconnect_prob": 0.2}

EXAMPLES = [
    Example(activations.ActivationLayer.Params(activation="GLU"), COLUMN),
    Example(builder_layers.ConcatLayer.Params(axis=-1), [Floats("batch", 2), Floats("batch", 3)]),
    Example(builder_layers.CreateNestedMapLayer.Params(keys=["x", "mask.time"]), COLUMN),
    Example(builder_layers.ReshapeLayer.Params(shape=[-1, 2, 3]), [Floats("batch", 6)]),
    Example(convs.BiasLayer.Params(dims=4), COLUMN),
    Example(convs.CausalPoolingLayer.Params(left_context=-1), COLUMN),
    Example(convs.CausalPoolingLayer.Params(left_context=2, pooling_type="MAX"), COLUMN),
    Example(convs.ConvBatchNormLayer.Params(dim=4), COLUMN),
    Example(convs.PaddingLayer.Params(), COLUMN),
    Example(convs.NormalizedDepthwiseConv2DLayer.Params(**LIGHTWEIGHT), COLUMN),
    Example(
        convs.CausalNormalizedDepthwiseConv2DLayer.Params(**LIGHTWEIGHT),
        COLUMN,
        steps=Steps(
            lambda layer, theta, inputs, paddings: layer.zero_state(inputs.shape[0]),
            lambda layer, theta, state, t, *frames: layer.StreamStep(theta, *frames, state)[::2],
        ),
    ),
]
