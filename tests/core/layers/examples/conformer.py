from lingo.core import bn_layers, conformer_layer
from lingo.core.layer_contract import Example, Floats, Paddings, Steps
from lingo.core.nested_map import NestedMap

FRAMES = [Floats("batch", "time", 4), Paddings("batch", "time")]
CUMULATIVE_NORM = bn_layers.GroupNormLayer.Params(num_groups=1, cumulative=True)

EXAMPLES = [
    Example(conformer_layer.LConvLayer.CommonParams(4, 3, dropout_prob=0.2), FRAMES),
    Example(
        conformer_layer.LConvLayer.CommonParams(4, 3, is_causal=True).Set(
            conv_norm_layer_tpl=CUMULATIVE_NORM
        ),
        FRAMES,
        name="causal",
        steps=Steps(
            lambda layer, theta, inputs, paddings: layer.zero_state(inputs.shape[0]),
            lambda layer, theta, state, t, *frames: layer.StreamStep(theta, *frames, state)[::2],
        ),
    ),
    Example(
        conformer_layer.ConformerLayer.CommonParams(
            input_dim=4,
            atten_num_heads=2,
            atten_local_context=2,
            kernel_size=3,
            fflayer_hidden_dim=5,
        ),
        [NestedMap(features=FRAMES[0], paddings=FRAMES[1])],
    ),
]
