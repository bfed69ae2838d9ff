from lingo.core import layers
from lingo.core.layer_contract import Example, Floats, Given, Ids, Paddings

FRAMES = [Floats("batch", "time", 4), Paddings("batch", "time", 1)]
IDS = Ids("batch", "time", below=6)
CLASSES = {"input_dim": 4, "num_classes": 6}
TABLE = {"vocab_size": 6, "embedding_dim": 4}
WEIGHTED = [Floats("batch", 4), Given([1.0, 0.0, 0.5], "batch")]
LABELS = {"class_ids": Ids("batch", below=6)}
DISTRIBUTIONS = Given(
    [[0.5, 0, 0, 0.5, 0, 0], [1 / 8] * 4 + [1 / 4] * 2, [0] * 5 + [1]], "batch", 6
)

EXAMPLES = [
    Example(layers.FCLayer.Params(input_dim=4, output_dim=2, activation="SWISH_GLU"), FRAMES),
    Example(
        layers.ProjectionLayer.Params(
            input_dim=4, output_dim=2, activation="GELU", batch_norm=True, weight_norm=True
        ),
        FRAMES,
    ),
    Example(
        layers.FeedForwardNet.Params(
            input_dim=4,
            hidden_layer_dims=[4, 2],
            activation="TANH",
            skip_connections=["ResNet", "DenseNet"],
            dropout=layers.DropoutLayer.Params(keep_prob=0.8),
        ),
        FRAMES,
    ),
    Example(layers.LayerNorm.Params(input_dim=4), FRAMES[:1]),
    Example(layers.RMSNorm.Params(input_dim=4, trainable_scale_and_bias=False), FRAMES[:1]),
    Example(layers.EmbeddingLayer.Params(**TABLE, scale_sqrt_depth=True), [IDS]),
    Example(layers.SimpleEmbeddingLayer.Params(**TABLE, use_matmul=True), [IDS]),
    Example(layers.PositionalEmbeddingLayer.Params(embedding_dim=4, trainable_scaling=True), [5]),
    Example(
        layers.PositionalEmbeddingLayer.Params(embedding_dim=4, frequency_scaling=True),
        [IDS],
        call="FPropWithPosition",
        name="positions",
    ),
    Example(
        layers.RotaryPositionalEmbeddingLayer.Params(embedding_dim=4),
        [Floats("batch", "time", 2, 4)],
    ),
    Example(layers.SimpleFullSoftmax.Params(**CLASSES, num_shards=2), WEIGHTED, LABELS),
    Example(
        layers.SimpleFullSoftmax.Params(**CLASSES, chunk_size=2), WEIGHTED, LABELS, name="chunks"
    ),
    Example(
        layers.SimpleFullSoftmax.Params(**CLASSES, chunk_size=2, skip_unweighted=True),
        WEIGHTED,
        LABELS,
        name="skipping",
    ),
    Example(
        layers.FocalFullSoftmax.Params(**CLASSES, focal_loss_gamma=2.0, logits_soft_max=3.0),
        WEIGHTED,
        {"class_probabilities": DISTRIBUTIONS},
    ),
    Example(layers.SingleShardEmbeddingLayer.Params(**TABLE), [IDS]),
    Example(
        layers.OneHotEmbeddingLayer.Params(vocab_size=6, embedding_dim=6, uncertainty=0.1), [IDS]
    ),
    Example(layers.SingleShardFullSoftmax.Params(**CLASSES), WEIGHTED, LABELS),
    Example(layers.EinsumSoftmax.Params(**CLASSES, focal_loss_gamma=2.0), WEIGHTED, LABELS),
    Example(
        layers.GradNormTracker.Params(),
        [2.0],
        call="GradientScale",
        waive={"bfloat16": "it is always float32", "gradients": "its result is 0 or 1"},
    ),
    Example(layers.SharedSoftmaxLayer.Params(**CLASSES), WEIGHTED, LABELS),
    Example(layers.SharedSoftmaxLayer.Params(**CLASSES), [IDS], call="EmbLookup", name="lookup"),
    Example(
        layers.UniformLabelSmoother.Params(
            num_classes=6, token_id_uncertainty_larger=2, uncertainty_larger=0.3
        ),
        [Paddings("batch", "time"), IDS, IDS],
    ),
]
