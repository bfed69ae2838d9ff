"""Maps each of Lingvo's flat module names in `lingo.core` to where its code lives."""

HOMES = {
    "activations": "layers.activations",
    "assets": "params.assets",
    "attention": "layers.attention.time_major",
    "base_input_generator": "data.generators",
    "base_layer": "base.layer",
    "base_model": "model.base_model",
    "base_model_params": "model.model_params",
    "batch_major_attention": "lingvo.batch_major_attention",
    "batch_utils": "lingvo.batch_utils",
    "bn_layers": "layers.normalization",
    "builder": "lingvo.builder",
    "builder_layers": "layers.combinators",
    "catalogue": "data.catalogue",
    "checkpointer": "runtime.checkpointer",
    "classification": "model.classification",
    "classifier": "model.classifier",
    "cluster": "devices.cluster",
    "cluster_factory": "devices.cluster_factory",
    "conformer_layer": "layers.conformer",
    "conv_layers_builder": "lingvo.conv_layers_builder",
    "conv_layers_with_time_padding": "layers.convolution.time_padded",
    "decoding": "decoding",
    "early_stop": "model.early_stop",
    "entmax": "layers.softmax.entmax",
    "experts": "layers.experts",
    "feeder": "data.feeder",
    "generic_input": "data.generic_input",
    "gpipe": "layers.pipelining",
    "gradient_combiner": "model.gradient_combiner",
    "gshard_builder": "model.gshard",
    "gshard_decode": "serving.gshard_decode",
    "hooks": "runtime.hooks",
    "hyperparams": "params",
    "inference_graph_exporter": "serving.inference_graph_exporter",
    "layer_contract": "testing.contract",
    "layers": "layers",
    "layers_with_attention": "layers.attention.transformer",
    "learner": "model.learner",
    "metrics": "lingvo.metrics",
    "model_helper": "lingvo.model_helper",
    "named_axes": "model.named_axes",
    "nested_map": "params.nested_map",
    "optimizer": "model.optimizer",
    "predict_handler": "model.predict_handler",
    "predictor": "serving.predictor",
    "pretrained": "pretrained",
    "py_utils": "lingvo.py_utils",
    "readers": "data.readers",
    "recurrent": "layers.recurrent.scan",
    "replicas": "devices.replicas",
    "rnn_cell": "layers.recurrent.cells",
    "rnn_layers": "layers.rnn",
    "schedule": "model.schedule",
    "serving_functions": "model.serving_functions",
    "spectrum_augmenter": "layers.spectrum_augmenter",
    "spectrum_augmenter_on_device": "layers.spectrum_augmenter_on_device",
    "summary_utils": "lingvo.summary_utils",
    "task_scheduler": "model.task_scheduler",
    "test_utils": "testing.test_utils",
    "tokenizers": "data.tokenizers",
    "tshape": "base.tshape",
    "vision_layers": "layers.vision",
}

EXTENDED = {
    "batch_major_attention": "layers.attention.batch_major",
    "conv_layers_builder": "layers.convolution.padded_layers",
}
"""Maps the modules that add Lingvo's names to a package of layers to that package."""


def PublicNamesOf(module: str) -> list[str]:
    """The public modules that may export what `module` defines, the nearest first."""
    parts = module.split(".")

    def Shared(home: str) -> int:
        other = f"lingo.core.{home}".split(".")
        return sum(parts[:n] == other[:n] for n in range(1, len(other) + 1))

    homes = [*HOMES.items(), *EXTENDED.items()]
    near = [(name, home) for name, home in homes if Shared(home) > 2]  # More than lingo.core.
    near.sort(key=lambda pair: (-Shared(pair[1]), pair[1].count(".")))
    return [f"lingo.core.{name}" for name, _ in near]
