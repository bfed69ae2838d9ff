"""Every registered model has golden params, and takes a step on made-up files of its format."""

import difflib
import fnmatch
import re
from pathlib import Path

import pytest
import tensorflow as tf

from lingo import model_registry, models_test_helper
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
SMALLER = {
    "asr.librispeech.*": "task.encoder.num_layers:1",
    "car.kitti.Pillars": "input.batch_size:1",
}
"""What would only take time."""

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


@pytest.fixture
def step_nodes(monkeypatch):
    """The nodes of each training step that is traced, those in loops and branches too."""
    nodes, step = [], engines.Engine.Step

    def Step(engine, task):
        metrics = step(engine, task)
        graph = tf.compat.v1.get_default_graph().as_graph_def()
        nodes.extend([*graph.node, *(x for one in graph.library.function for x in one.node_def)])
        return metrics

    monkeypatch.setattr(engines.Engine, "Step", Step)
    return nodes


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


@pytest.mark.parametrize("name", [name for name in NAMES if name not in GIANTS])
def test_it_takes_a_step(name, tmp_path, step_nodes):
    # Compiling kernels would take longer than the step. They have tests of their own.
    overrides = [Entry(SMALLER, name)]
    if "task" in model_registry.GetParams(name, "Train"):
        overrides.append("train.fuse_kernels:False")
    if name.startswith("lm.gpt2."):
        overrides.append(f"task.pretrained:{gpt2.Write(tmp_path / 'gpt2')}")
    if name.startswith("lm.pretrained."):
        overrides.append(f"task.pretrained:{tiny_models.Folder('gemma3')}")
    if name.startswith("text."):
        overrides.append(f"task.pretrained:{labelled.TINY / 'distilbert'}")
    if name.startswith("asr.pretrained."):
        overrides.append(f"task.pretrained:{tiny_models.Folder('whisper')}")
    if name.startswith("image.pretrained."):
        overrides.append(f"task.pretrained:{tiny_models.Folder('dinov2')}")
    flags = [f"--model_params_override={text}" for text in overrides if text]
    if (write := Entry(WRITERS, name)) is not None:
        (data := tmp_path / "data").mkdir()
        write(data)
        flags.append(f"--data_dir={data}")
    result = models_test_helper.TakeStep(name, *flags)
    assert result["step"] == 1 and 0 < result["train"]["loss"] < 1e4
    assert step_nodes and not [node.name for node in step_nodes if not IsDeterministic(node)]
    assert not [node.name for node in step_nodes if IsInt64Pad(node)]
