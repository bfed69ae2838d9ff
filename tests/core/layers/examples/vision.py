from lingo.core import vision_layers
from lingo.core.layer_contract import Example, Floats

VIT = vision_layers.VisionTransformer.Params(
    num_layers=1, model_dim=4, hidden_dim=3, num_heads=2, patch_size=2, grid_size=3
)

EXAMPLES = [
    Example(
        VIT.Copy().Set(interpolate_positions=True, layer_scale=True, pool_patches=True),
        [Floats("batch", 4, 2, 3)],
    ),
    Example(
        vision_layers.ResNetEncoder.Params(stem_dim=2, stage_dims=[4], stage_depths=[1]),
        [Floats("batch", 5, 4, 3)],
    ),
]
