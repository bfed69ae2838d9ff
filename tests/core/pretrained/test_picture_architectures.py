"""ViT, DINOv2 and ResNet against tiny models that transformers wrote, from the files on.

`tools/record_tiny_picture_models.py` records them.
"""

import json

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.core import pretrained
from lingo.core.pretrained import export, tensor_files
from lingo.errors import DataError
from tests.core.pretrained import tiny_models
from tests.tasks.image import made_up

MODEL = "image.pretrained.Classifier"
NAMES = ["vit", "dinov2", "dinov2_gated", "resnet", "resnet_basic"]
FILES = sorted(tiny_models.Folder("pictures").iterdir())


def Params(folder):
    p = model_registry.GetParams(MODEL, "Train")
    p.task.pretrained = str(folder)
    for key, value in model_registry.GetClass(MODEL)().ProposeParams(p):
        p.Set(**{key: value})
    return p


def Task(folder):
    task = Params(folder).Instantiate().GetTask()
    weights = task.PretrainedWeights()
    for weight in task.network.Weights():
        weight.variable.assign(weights[weight.name])
    return task


@pytest.mark.parametrize("name", NAMES)
def test_it_computes_what_transformers_does_and_writes_the_same_weights(name, tmp_path):
    task, expected = Task(tiny_models.Folder(name)), tiny_models.Expected(name)
    pixels = tf.stack([task.input.DecodePicture(tf.constant(x.read_bytes())) for x in FILES])
    np.testing.assert_array_equal(pixels, expected.pop("pixels"))
    found = task.network.FPropDefaultTheta(task.input._Preprocess(tf.cast(pixels, tf.float32)))
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        tiny_models.AssertLogitsAgree(found[key], value)
    if "logits" not in found:
        return  # It is exported once it has been given a head.

    values = {weight.name: weight.variable.numpy() for weight in task.network.Weights()}
    export.Exporter(task.HuggingFaceModel()).WriteModel(tmp_path / "out", values.__getitem__)
    ours, theirs = map(tensor_files.TensorFiles, [tmp_path / "out", tiny_models.Folder(name)])
    assert {x: ours.Shape(x) for x in ours} == {
        x: theirs.Shape(x) for x in theirs if not x.endswith("mask_token")
    }
    weights = [x for x in ours if not x.endswith("num_batches_tracked")]
    assert all(np.array_equal(ours[key], theirs[key]) for key in weights)
    assert Params(tmp_path / "out").input == Params(tiny_models.Folder(name)).input
    counted = pretrained.Open(str(tmp_path / "out"), pretrained.IMAGE_ENCODER).num_weights
    assert 0.3 < counted / sum(x.size for x in values.values()) <= 1.05


def test_a_graph_scales_as_eager_ops_do():
    decode = made_up.Decoder((32, 32, 3), resample="bicubic", shortest_side=36)
    found = [decode(path.read_bytes()) for path in FILES]
    np.testing.assert_array_equal(found, tiny_models.Expected("resnet")["pixels"])


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("vit", {"num_channels": 1}, "num_channels is 1, but lingo can follow only 3"),
        ("vit", {"patch_size": [4, 2]}, r"patch_size is \[4, 2\], but must be a whole number"),
        ("vit", {"num_attention_heads": 5}, "must divide hidden_size"),
        ("vit", {"architectures": ["ViTForMaskedImageModeling"]}, "lingo has only ViTFor"),
        ("resnet", {"depths": [2]}, "must be as long as hidden_sizes"),
        ("resnet", {"hidden_sizes": 8}, "must be a list of whole numbers"),
        ("resnet", {"layer_type": "wide"}, "lingo has only basic, bottleneck"),
        ("llama", {}, "use --model=lm.pretrained.Decoder"),
    ],
)
def test_a_config_that_is_not_followed_is_refused(name, fields, message, tmp_path):
    with pytest.raises(DataError, match=message):
        Params(tiny_models.Copy(name, tmp_path, **fields))


def WithProcessor(folder, name, **fields):
    (tiny_models.Copy(name, folder) / "preprocessor_config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("vit", {"size": 16}, ((16, 16, 3), None, "bilinear", 0.5)),
        ("dinov2", {"size": 256}, ((224, 224, 3), 256, "bicubic", 0.48145466)),
        (
            "resnet",
            {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "image_mean": 0.1},
            ((224, 224, 3), 256, "bicubic", 0.1),
        ),
        ("resnet", {}, ((384, 384, 3), None, "bicubic", 0.5)),
    ],
)
def test_an_older_processor_s_file_gets_transformers_defaults(name, fields, expected, tmp_path):
    p = Params(WithProcessor(tmp_path, name, **fields)).input
    assert (p.data_shape, p.shortest_side, p.resample, p.mean[0]) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"image_processor_type": "CLIPImageProcessor"},
        {"resample": 1},
        {"do_resize": False},
        {"rescale_factor": 1},
        {"image_std": [1, 0, 1]},
        {"image_mean": [0.5]},
        {"size": {"shortest_edge": 16}},
        {"size": "16"},
    ],
)
def test_a_preprocessing_that_is_not_followed_is_refused(fields, tmp_path):
    with pytest.raises(DataError, match=rf"preprocessor_config\.json: {next(iter(fields))} is"):
        Params(WithProcessor(tmp_path, "vit", **fields))


def test_a_model_without_its_preprocessing_is_refused(tmp_path):
    (tiny_models.Copy("vit", tmp_path) / "preprocessor_config.json").unlink()
    with pytest.raises(DataError, match="Save its image processor there too"):
        Params(tmp_path)
