"""Every registered model has golden params, and trains on made-up files of its format."""

import contextlib
import dataclasses
import difflib
import fnmatch
import math
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry, models_test_helper
from lingo.core.layers import activations
from lingo.core.model import training
from lingo.core.runtime import engines
from lingo.core.testing import goldens
from tests import golden_text
from tests.core.pretrained import tiny_models
from tests.tasks.asr import made_up as speech
from tests.tasks.car import made_up as scans
from tests.tasks.image import made_up as pictures
from tests.tasks.lm import made_up as text
from tests.tasks.lm.gpt2 import made_up as gpt2
from tests.tasks.mt import made_up as pairs
from tests.tasks.text import made_up as labelled
from tests.tasks.volume import made_up as volumes

NAMES = [
    name
    for name in model_registry.ListModels()
    if model_registry.GetClass(name).__module__.startswith("lingo.")
]
GIANTS = fnmatch.filter(NAMES, "lm.synthetic_packed_input.*[0-9E]")  # test_synthetic.py sizes them.


WRITERS = {
    "asr.fsdd.*": speech.WriteDigits,
    "asr.librispeech.*": speech.WriteLibriSpeech,
    "asr.own.*": speech.Write,
    "asr.pretrained.*": speech.Write,
    "car.*": scans.Write,
    "image.own.*": pictures.Write,
    "image.pretrained.*": pictures.Write,
    "lm.wikitext2.*": text.WriteWikiText,
    "lm.synthetic_packed_input.*": None,
    "lm.*": text.Write,
    "mt.multi30k.*": pairs.WriteMulti30k,
    "mt.own.*": pairs.Write,
    "text.*": labelled.Write,
    "volume.*": volumes.Write,
    **dict.fromkeys(["bench.*", "image.mnist.*", "test.*"]),  # These bring their own data.
}
PRETRAINED = {
    "asr.pretrained.*": tiny_models.Folder("whisper"),
    "image.pretrained.*": tiny_models.Folder("dinov2"),
    "lm.pretrained.*": tiny_models.Folder("gemma3"),
    "text.*": labelled.TINY / "distilbert",
}
SMALLER = {
    "asr.librispeech.*": "task.encoder.num_layers:1",
    "car.kitti.Pillars": "input.batch_size:1",
}
"""What would only take time."""

SHRUNKEN = {
    "asr.fsdd.Las": "task.encoder.num_layers:1; task.encoder.conv_channels:[4,4]",
    "asr.own.Conformer": "task.encoder.num_layers:1; task.encoder.conv_channels:[4,4]",
    "car.kitti.PillarsTiny": "task.backbone.stage_layers:[1,1]; input.batch_size:1",
    "image.mnist.Gan": "",
    "image.mnist.LeNet5": "",
    "image.own.Classifier": "task.extract.stage_dims:[8]",
    "lm.own.Transformer": "task.lm.stack.num_layers:1; input.batch_size:4",
    "lm.synthetic_packed_input.MoELmTiny": "",
    "lm.wikitext2.Lstm": "",
    "mt.own.Transformer": (
        "task.encoder.transformer_stack.num_transformer_layers:1; task.decoder.num_trans_layers:1"
    ),
    "text.pretrained.Classifier": "",
    "volume.hippocampus.DeepMedic": "",
    "volume.own.UNet": "task.network.dims:[4,4]",
}
"""One model of each architecture, with fewer layers."""
SLOW_LEARNERS = ["asr.own.Conformer", "car.kitti.PillarsTiny", "text.pretrained.Classifier"]
"""Their batches differ by more than four steps teach. Their tasks' tests train them for longer."""
FUSED = [
    "image.mnist.LeNet5",
    "lm.own.Transformer",
    "lm.synthetic_packed_input.MoELmTiny",
    "lm.wikitext2.Lstm",
    "mt.own.Transformer",
]
"""These use fused kernels even when shrunken, so the comparison with plain ops must take place."""
NUM_CLASSES = {
    "asr.fsdd.Las": ("loss", 76),
    "bench.Lstm": ("loss", 1024),
    "bench.Transformer": ("loss", 8192),
    "image.mnist.Gan": ("generator_loss", 2),
    "*.LeNet5": ("loss", 10),
    "lm.own.*": ("log_pplx", 263),  # 256 bytes, 3 special tokens and 4 characters beyond ASCII.
    "lm.shakespeare.*": ("log_pplx", 263),
    "lm.wikitext2.*": ("log_pplx", 14),
    "text.*": ("loss", 2),
    "volume.*": ("cross_entropy", 3),
}
"""These begin by finding every class as likely, so this metric starts at the log of the count."""

NOT_DETERMINISTIC_ON_A_GPU = re.compile(
    r"AdjustContrast.*|(Dense)?Bincount|CropAndResizeGrad.*|Dilation2DBackprop.*|Svd|Timestamp"
    r"|FakeQuant.*Gradient|MaxPoolGradWithArgmax|ResizeNearestNeighborGrad|SparseTensorDenseMatMul"
)
"""The ops that TensorFlow 2.22 refuses with deterministic kernels, by the messages in its library.

It refuses the fused cross-entropies too, but `tf.nn` then makes other ops in their place.
"""


def IsDeterministic(node):
    if node.op.startswith("FusedBatchNormGrad"):
        return node.attr["is_training"].b
    return not NOT_DETERMINISTIC_ON_A_GPU.fullmatch(node.op)


def IsInt64Pad(node):
    """It has no kernel for a GPU, so each one would be a round trip to the host."""
    return node.op in ("Pad", "PadV2") and node.attr["T"].type == tf.int64


@dataclasses.dataclass
class Trained:
    """What was seen of a few training steps."""

    nodes: list = dataclasses.field(default_factory=list)
    """The nodes of each step that was traced, those in loops and branches too."""
    weight_names: set = dataclasses.field(default_factory=set)
    """The weights that the learners are to train."""
    steps: list = dataclasses.field(default_factory=list)
    """For each step, its metrics and its gradients by the weight's name."""

    @property
    def is_fused(self):
        return any("_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b for x in self.nodes)


@contextlib.contextmanager
def Watching():
    seen, trace_step, apply = Trained(), engines.Engine.Step, training.Training.Apply

    def Step(engine, task):
        metrics = trace_step(engine, task)
        graph = tf.compat.v1.get_default_graph().as_graph_def()
        seen.nodes += [*graph.node, *(x for one in graph.library.function for x in one.node_def)]
        return metrics

    def Apply(self, backward, **options):
        seen.weight_names |= {weight.name for weight in self.weights}
        metrics = {name: value for name, (value, _) in backward.metrics.items()}
        gradients = {
            weight.name: gradient
            for loss in backward.gradients
            for weight, gradient in zip(loss.weights, loss.grads, strict=True)
        }

        def Keep(*arrays):
            copies = [np.copy(array) for array in arrays]
            seen.steps.append(tf.nest.pack_sequence_as((metrics, gradients), copies))

        tf.numpy_function(Keep, tf.nest.flatten((metrics, gradients)), [])
        return apply(self, backward, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines.Engine, "Step", Step)
        patch.setattr(training.Training, "Apply", Apply)
        yield seen


def Entry(table, name):
    return next((value for key, value in table.items() if fnmatch.fnmatchcase(name, key)), "")


def test_params_are_golden():
    folder, texts = Path(__file__).with_name("golden_params"), golden_text.Texts(NAMES)
    if goldens.IsUpdating():
        for path in folder.iterdir():
            path.unlink()
        for name, content in texts.items():
            (folder / name).write_text(content, "utf-8")
    stored = {path.name: path.read_text("utf-8") for path in folder.iterdir()}
    changes = []
    for name in sorted(stored | texts):
        before, after = (side.get(name, "").splitlines() for side in (stored, texts))
        changes += difflib.unified_diff(before, after, name, "now", lineterm="")
    if changes:
        cure = "If that is meant, run the test with LINGO_UPDATE_GOLDENS=1."
        pytest.fail("\n".join(["The params have changed:", *changes, cure]), pytrace=False)


def Flags(name, folder):
    """Writes the files that a model needs, and returns the flags that name them."""
    flags = []
    if name.startswith("lm.gpt2."):
        flags.append(f"--pretrained={gpt2.Write(folder / 'gpt2')}")
    if pretrained := Entry(PRETRAINED, name):
        flags.append(f"--pretrained={pretrained}")
    if (write := Entry(WRITERS, name)) is not None:
        (data := folder / "data").mkdir()
        write(data)
        flags.append(f"--data_dir={data}")
    return flags


def Train(name, flags, steps, *overrides):
    flags = [*flags, *(f"--model_params_override={text}" for text in overrides if text)]
    with Watching() as seen:
        result = models_test_helper.TakeStep(name, *flags, f"--max_steps={steps}")
    assert result["step"] == len(seen.steps) == steps
    return seen


def TrainAndCheck(name, folder, overrides):
    """Trains for a few steps with the default kernels, and returns each step's metrics."""
    flags = Flags(name, folder)
    seen = Train(name, flags, 4, overrides)
    assert seen.nodes and not [node.name for node in seen.nodes if not IsDeterministic(node)]
    assert not [node.name for node in seen.nodes if IsInt64Pad(node)]

    # A layer that starts at zero keeps the gradient from those before it until it has moved.
    reached = {key for _, gradients in seen.steps for key in gradients if gradients[key].any()}
    assert reached == seen.weight_names

    metrics, gradients = seen.steps[0]
    if entry := Entry(NUM_CLASSES, name):
        metric, num_classes = entry
        assert metrics[metric] == pytest.approx(math.log(num_classes), abs=0.2)

    assert seen.is_fused or name not in FUSED
    if seen.is_fused:
        unfused = Train(name, flags, 1, overrides, "train.fuse_kernels:False")
        assert not unfused.is_fused
        [(wanted_metrics, wanted)] = unfused.steps
        assert metrics["loss"] == pytest.approx(wanted_metrics["loss"], rel=1e-5)
        # Norms are compared, since rounding may move a ReLU's input across zero, which changes a
        # few elements. Some gradients are zero but for rounding, as that of the keys' bias is.
        rounding = 1e-6 * max(np.linalg.norm(gradient) for gradient in wanted.values())
        for key, gradient in wanted.items():
            error = np.linalg.norm(gradients[key] - gradient)
            assert error <= 1e-3 * np.linalg.norm(gradient) + rounding, key
    return [metrics for metrics, _ in seen.steps]


@pytest.mark.parametrize("name", SHRUNKEN)
def test_each_architecture_trains(name, tmp_path):
    first, *_, last = TrainAndCheck(name, tmp_path, SHRUNKEN[name])
    if name not in SLOW_LEARNERS:
        assert last["loss"] < 0.98 * first["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in NAMES if x not in GIANTS and SHRUNKEN.get(x) != ""])
def test_each_model_trains(name, tmp_path, monkeypatch):
    if name.endswith("Transformer"):
        # Among millions of a ReLU's inputs, rounding takes one across zero. That alone changes a
        # gradient by a thousandth of its norm, so a smooth function stands in.
        monkeypatch.setitem(activations._ENTRIES, "RELU", activations._ENTRIES["SWISH"])
    TrainAndCheck(name, tmp_path, Entry(SMALLER, name))
