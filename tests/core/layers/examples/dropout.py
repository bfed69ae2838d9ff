from lingo.core import layers
from lingo.core.layer_contract import Example, Floats

EXAMPLES = [
    Example(layers.DropoutLayer.Params(keep_prob=0.7), [Floats("batch", "time", 4)]),
    Example(
        layers.DeterministicDropoutLayer.Params(keep_prob=0.5, noise_shape_broadcast_dims=[0]),
        [Floats("time", "batch", 4)],
        name="shared-over-time",
    ),
]
