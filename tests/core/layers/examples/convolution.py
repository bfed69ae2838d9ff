from lingo.core import bn_layers, layers
from lingo.core import conv_layers_with_time_padding as time_padded
from lingo.core.layer_contract import Example, Floats, Paddings, Steps

FRAMES = [Floats("batch", "time", 5, 2), Paddings("batch", "time")]
COLUMN = [Floats("batch", "time", 1, 2), Paddings("batch", "time")]
FILTER = {"filter_shape": (3, 2, 2, 3), "filter_stride": (1, 1)}
STRIDED = {"filter_shape": (3, 2, 2, 3), "filter_stride": (2, 1)}
CAUSAL = {"filter_shape": (3, 1, 2, 2), "bias": True}


def _StreamStep(layer, theta, state, t, inputs, paddings):
    outputs, _, state = layer.StreamStep(theta, inputs, paddings, state)
    return outputs, state


STREAM = Steps(
    lambda layer, theta, inputs, paddings: layer.zero_state(inputs.shape[0]), _StreamStep
)

EXAMPLES = [
    Example(layers.BatchNormLayer.Params(dim=2), [FRAMES[0], Paddings("batch", "time", 1, 1)]),
    Example(
        layers.BatchNormLayer.Params(dim=2, data_format="NCHW"),
        [Floats("batch", 2, "time")],
        name="fused",
    ),
    Example(bn_layers.GroupNormLayer.Params(dim=2, num_groups=2), FRAMES),
    Example(
        bn_layers.GroupNormLayer.Params(dim=6, num_groups=2, cumulative=True, input_rank=3),
        [Floats("batch", "time", 6), Paddings("batch", "time")],
        name="cumulative",
        steps=STREAM,
    ),
    Example(layers.BaseConv2DLayer.Params(**FILTER, activation="TANH", conv_last=True), FRAMES),
    Example(layers.Conv2DLayer.Params(**STRIDED, activation="TANH"), FRAMES, output_paddings="[1]"),
    Example(
        layers.DepthwiseConv2DLayer.Params(
            **FILTER, dilation_rate=(2, 1), weight_norm=True, activation="SWISH"
        ),
        FRAMES,
    ),
    Example(layers.Conv2DLayerNoPadding.Params(**STRIDED), FRAMES[:1]),
    Example(
        layers.ConvolutionLayer.Params(
            filter_shape=(3, 2, 4), filter_stride=2, dilations=2, bias=True, data_format="NCW"
        ),
        [Floats("batch", 2, "time")],
    ),
    Example(
        layers.TransposedConvolutionLayer.Params(filter_shape=(3, 2, 2, 2, 1), filter_stride=2),
        [Floats("batch", "time", 2, 1, 2)],
    ),
    Example(
        layers.PoolingLayer.Params(window_shape=(3, 2), window_stride=(2, 2)),
        FRAMES,
        output_paddings="[1]",
    ),
    Example(
        layers.PoolingLayer.Params(
            window_shape=(2, 2, 2), window_stride=(2, 1, 2), pooling_type="AVG"
        ),
        [Floats("batch", "time", 2, 4, 1), Paddings("batch", "time")],
        name="volume",
        output_paddings="[1]",
    ),
    Example(
        layers.PoolingLayer.Params(window_shape=(3, 2), window_stride=(1, 1), pooling_type="AVG"),
        FRAMES,
        name="average",
    ),
    Example(layers.BatchNormLayerNoPadding.Params(dim=2, epsilon=0.1), FRAMES[:1]),
    Example(
        layers.SeparableConv2DLayer.Params(**STRIDED, depth_multiplier=2, activation="TANH"),
        FRAMES,
        output_paddings="[1]",
    ),
    Example(
        layers.StackingOverTime.Params(left_context=1, right_context=1, stride=2),
        [Floats("batch", "time", 2)],
        call=lambda layer, theta, inputs: layer.FProp(inputs),
    ),
    Example(time_padded.GlobalPoolingLayer.Params(), FRAMES),
    Example(time_padded.GlobalPoolingLayer.Params(pooling_type="AVG"), FRAMES, name="average"),
    Example(
        time_padded.Conv2DLayerWithPadding.Params(**STRIDED, v2_padding=True),
        FRAMES,
        name="v2",
        output_paddings="[1]",
    ),
    Example(time_padded.BaseConv2DLayerWithPadding.Params(**FILTER), FRAMES),
    Example(time_padded.Conv2DLayerWithPadding.Params(**STRIDED), FRAMES, output_paddings="[1]"),
    Example(time_padded.DepthwiseConv2DLayer.Params(**STRIDED), FRAMES, output_paddings="[1]"),
    Example(time_padded.CausalConv2DLayerWithPadding.Params(**CAUSAL), COLUMN, steps=STREAM),
    Example(time_padded.CausalDepthwiseConv2DLayer.Params(**CAUSAL), COLUMN, steps=STREAM),
]
