"""image.pretrained.Classifier on tiny random models: as they are, and tuned."""

import io
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import lingo
from lingo.core.data.catalogue import frozen_features
from lingo.errors import UserError
from lingo.tasks.image.params import pretrained as recipe
from tests.core.pretrained import tiny_models
from tests.tasks.image import made_up

MODEL = "image.pretrained.Classifier"
PICTURES = tiny_models.Folder("pictures")
DINO = tiny_models.Folder("dinov2")
HEAD = {"classifier/network/head/b/var", "classifier/network/head/w/var"}


def MarkAtTheSide(number, random):
    """The classes differ only in a strip that the published crop would cut off."""
    pixels = random.integers(110, 140, [20, 40, 3], dtype=np.uint8)
    pixels[:, :9] = 255 * number
    return pixels


def Softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return made_up.WriteClasses(tmp_path_factory.mktemp("data"), MarkAtTheSide, count=20)


@pytest.fixture(scope="module")
def tuned(data, tmp_path_factory):
    logdir = tmp_path_factory.mktemp("tuned") / "run"
    return lingo.Train(MODEL, pretrained=DINO, data_dir=data, logdir=logdir, max_steps=60)


def test_a_model_with_a_head_predicts_its_own_classes(tmp_path):
    overrides = {"task.predict_embedding": True}
    folder, expected = tiny_models.Folder("resnet"), tiny_models.Expected("resnet")
    lines = lingo.Load(tmp_path, model=MODEL, pretrained=folder, overrides=overrides).Predict(
        PICTURES
    )
    probs = Softmax(expected["logits"])
    assert [x["label"] for x in lines] == [["ant", "bee", "cat"][i] for i in probs.argmax(1)]
    np.testing.assert_allclose([x["probability"] for x in lines], probs.max(1), rtol=1e-4)
    tiny_models.AssertLogitsAgree(np.array([x["embedding"] for x in lines]), expected["embedding"])


@pytest.mark.slow
def test_a_model_without_one_gives_embeddings_whatever_the_container(tmp_path):
    pixels = np.asarray(Image.open(PICTURES / "small.png"))
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    (tmp_path / "b.png").write_bytes(tf.io.encode_png(pixels.astype(np.uint16) * 257).numpy())
    turned, exif = Image.fromarray(np.rot90(pixels)), Image.Exif()
    exif[0x0112] = 6
    turned.save(tmp_path / "c.png", exif=exif)
    lines = lingo.Load(tmp_path / "none", model=MODEL, pretrained=DINO).Predict(tmp_path)
    assert [list(line) for line in lines] == [["input", "embedding"]] * 3
    for line in lines:
        expected = tiny_models.Expected("dinov2")["embedding"][1]
        tiny_models.AssertLogitsAgree(np.array(line["embedding"]), expected)


@pytest.mark.slow
def test_a_new_head_learns_from_the_whole_picture(tuned, data):
    assert tuned.result["eval_dev"]["accuracy"] == tuned.result["decoder_dev"]["macro_f1"] == 1
    assert {line["label"] for line in tuned.Predict(data / "b")} == {"b"}
    # What was scored from stored features is what the whole network gives.
    path = tuned.logdir / "decoder_dev/predictions.jsonl"
    scored = list(map(json.loads, path.read_text().splitlines()))
    served = tuned.Predict([data / line["key"] for line in scored])
    np.testing.assert_allclose(
        [x["probability"] for x in served], [x["prediction"]["probability"] for x in scored], 1e-5
    )


@pytest.mark.slow
def test_the_exports_give_what_predict_does(tuned, data, tmp_path):
    paths = [data / "a/0.png", data / "b/1.png"]
    expected = [line["probability"] for line in tuned.Predict(paths)]
    files = [path.read_bytes() for path in paths]
    tuned.Export("onnx")
    saved = tf.saved_model.load(str(tuned.logdir / "export/saved_model"))
    fetches = saved.signatures["encoded"](image_bytes=tf.constant(files))
    np.testing.assert_allclose(np.max(fetches["probs"], 1), expected, 1e-5)
    pixels = [Image.open(io.BytesIO(x)).resize((16, 16), Image.Resampling.BICUBIC) for x in files]
    session = onnxruntime.InferenceSession(tuned.logdir / "export/model.onnx")
    [embedding] = session.run(["embedding"], {"pixels": np.float32(pixels)})
    np.testing.assert_allclose(embedding, fetches["embedding"], atol=1e-2)

    folder = tuned.Export("huggingface")["huggingface"]["path"]
    lines = lingo.Load(tmp_path, model=MODEL, pretrained=folder).Predict(paths)
    assert [line["label"] for line in lines] == ["a", "b"]
    np.testing.assert_allclose([line["probability"] for line in lines], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "override", "trained"),
    [
        ("dinov2", "task.tuned_layers:0", []),
        ("vit", "task.tuned_layers:1", ["blocks_1", "pool"]),
        ("resnet", "task.tuned_layers:all", ["blocks_0", "blocks_1", "blocks_2", "stem"]),
        ("dinov2", "train.lora.rank:2", ["blocks_0", "blocks_1"]),
    ],
)
def test_only_the_tuned_layers_change(name, override, trained, data, new_run):
    run = new_run(MODEL)
    flags = [f"--pretrained={tiny_models.Folder(name)}", f"--data_dir={data}", "--max_steps=3"]
    run(*flags, "--job=trainer", override, "train.save_max_to_keep:9", "train.fuse_kernels:False")
    before, after = run.Tensors(0), run.Tensors(3)
    changed = {k for k in before if k.endswith("/var") and not np.array_equal(before[k], after[k])}
    assert changed >= HEAD and not [key for key in changed if "moving_" in key]
    assert sorted({key.split("/")[3] for key in changed - HEAD}) == trained
    if override.endswith(":1"):  # A step of Adam moves a weight by about its rate.
        moves = {key: np.abs(after[key] - before[key]).max() for key in changed}
        ratio = max(moves[key] for key in changed - HEAD) / max(moves[key] for key in HEAD)
        assert 0.02 < ratio < 0.12


@pytest.mark.slow
def test_stored_features_change_no_step_and_resume_exactly(data, new_run, monkeypatch, tmp_path):
    flags = [f"--pretrained={DINO}", f"--data_dir={data}", "--max_steps=6", "task.tuned_layers:1"]
    flags += ["train.fuse_kernels:False", "train.save_interval_steps:3", "train.save_max_to_keep:9"]
    whole, resumed, unstored = new_run(MODEL), new_run(MODEL), new_run(MODEL)
    whole(*flags)
    shutil.copytree(whole.path, resumed.path)
    for path in resumed.path.glob("train/ckpt-00000006*"):
        path.unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # The features are gone too.
    assert resumed(*flags).result["start_step"] == 3
    resumed.AssertSameAs(whole)
    monkeypatch.setattr(frozen_features, "MAX_BYTES", 0)
    unstored(*flags, "--job=trainer")
    np.testing.assert_allclose(unstored.Column("loss"), whole.Column("loss"), 1e-4)


@pytest.mark.slow
def test_a_published_head_that_has_the_classes_is_scored_as_it_is(tmp_path):
    folder, expected = tiny_models.Folder("resnet"), tiny_models.Expected("resnet")
    for name in ("ant", "cat"):
        made_up.Write(tmp_path / name)
        shutil.copytree(
            tmp_path / name / "train" / "ab"[name == "cat"], tmp_path / "data/train" / name
        )
    shutil.copytree(PICTURES, tmp_path / "data/test/ant")
    run = lingo.Train(
        MODEL, pretrained=folder, data_dir=tmp_path / "data", logdir=tmp_path / "run", max_steps=0
    )
    loss = -np.log(Softmax(expected["logits"][:, [0, 2]].astype(float))[:, 0]).mean()
    assert run.result["eval_test"]["loss"] == pytest.approx(loss, rel=1e-4)
    assert list((tmp_path / "run").glob("decoder_*/mistakes-*.png"))


def test_a_published_head_of_several_labels_is_refused(tmp_path, new_run):
    folder = tiny_models.Copy("resnet", tmp_path, problem_type="multi_label_classification")
    flags = f"--pretrained={folder}", "--mode=predict", f"--inputs={PICTURES}"
    new_run(MODEL)(*flags, status=2).Says("gives a number or several labels")


@pytest.mark.slow
def test_augmented_pictures_pass_through_the_frozen_layers_at_each_step(data, new_run):
    flags = [f"--pretrained={DINO}", f"--data_dir={data}", "--max_steps=2", "--job=trainer"]
    plain, changed = new_run(MODEL), new_run(MODEL)
    plain(*flags, "input.batch_size:16")
    changed(*flags, "input.augment.flip:True")
    assert plain.Column("grad_norm")[0] != pytest.approx(changed.Column("grad_norm")[0], 1e-3)


def Proposed(location, **overrides):
    p = lingo.model_registry.GetParams(MODEL, "Train")
    p.Set(**{"task.pretrained": str(DINO), "input.data_dir": str(location)}, **overrides)
    for key, value in recipe.Classifier().ProposeParams(p):
        if key not in overrides:
            p.Set(**{key: value})
    return p


@pytest.mark.slow
def test_the_defaults_follow_the_data(data, tmp_path, monkeypatch):
    few = Proposed(data)
    assert (few.task.tuned_layers, few.task.head_penalty, few.input.batch_size) == (0, 0.29, 256)
    monkeypatch.setattr(recipe.Classifier, "FEWEST_TO_TUNE", 35)
    assert (Proposed(data).task.tuned_layers, Proposed(data).train.max_steps) == (1, 100)
    assert Proposed(data, **{"task.tuned_layers": 0}).input.batch_size == 256

    def DeepBars(number, random):
        return random.integers(4096, size=[(8, 30), (30, 8)][number], dtype=np.uint16)

    p = Proposed(made_up.WriteClasses(tmp_path, DeepBars)).input
    assert (p.data_shape, p.value_range, p.keep_proportions) == ((16, 16, 1), (0, 4095), True)
    assert p.Instantiate().GetPreprocessedInputBatch().data.shape == (256, 16, 16, 3)


@pytest.mark.slow
def test_the_penalty_is_on_the_head_in_units_of_the_embeddings(data):
    task = Proposed(data, **{"task.head_penalty": 3.0}).Instantiate().GetTask()
    task.network.head.vars.w.assign(np.full([24, 2], 0.5))  # The classes stay equally likely.
    batch = task.input.GetPreprocessedInputBatch()
    mean_square = np.mean(task.ComputePredictions(task.theta, batch).embedding ** 2)
    metrics, _ = task.FProp(task.theta, batch)
    assert float(metrics["loss"][0]) == pytest.approx(np.log(2) + 3 * mean_square * 6, rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.tuned_layers": 3}, "the encoder has 2. To train every weight, set it to all"),
        ({"task.tuned_layers": 0, "task.train.lora.rank": 2}, "Set task.tuned_layers"),
        ({"input.keep_proportions": True, "input.shortest_side": 20}, "which pads, or"),
    ],
)
def test_params_that_cannot_hold_are_refused(overrides, message, data):
    with pytest.raises(UserError, match=message):
        Proposed(data, **overrides).Instantiate()


def test_a_model_from_nothing_points_to_the_pretrained_one(data, caplog):
    with caplog.at_level("INFO", "lingo"):
        made_up.Proposed(data)
    assert f"With only 40 pictures, --model={MODEL} is likely to do better." in caplog.messages
