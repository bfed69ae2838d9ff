from lingo.core import attention, layers
from lingo.core.layer_contract import Example, Floats, Paddings

FRAMES = Floats("batch", "time", 4)
PADDINGS = Paddings("batch", "time", 1)

EXAMPLES = [
    Example(layers.IdentityLayer.Params(), [FRAMES]),
    Example(layers.WeightedSumLayer.Params(num_sources=2, minimal_prob=0.1), [[FRAMES, FRAMES]]),
    Example(layers.GatedAverageLayer.Params(num_nodes=4, num_inputs=2), [[FRAMES, FRAMES]]),
    Example(layers.HighwaySkipLayer.Params(input_dim=4), [FRAMES, FRAMES, PADDINGS]),
    Example(layers.GatingLayer.Params(input_dim=4, has_bias=True), [FRAMES, FRAMES, PADDINGS]),
    Example(layers.GluLayer.Params(input_dim=4), [FRAMES, PADDINGS]),
    Example(
        attention.MergerLayer.Params(merger_op="atten", source_dim=4, query_dim=4, hidden_dim=2),
        [[FRAMES, FRAMES], FRAMES],
    ),
]
