"""ClassifierTask on arrays and on files. tests/docs has it on texts."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from scipy import special

import lingo
from lingo.core import base_input_generator, catalogue, classifier, layers
from lingo.core.data.generators import own
from lingo.core.serving.prediction import Prediction
from lingo.errors import DataError, UserError

POINTS = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
SIDES = (POINTS[:, 0] > 0).astype(np.int32)


class Sides(classifier.ClassifierTask):
    def __init__(self, params):
        super().__init__(params)
        self.classes = ["left", "right"]
        self.CreateChild("fc", layers.FCLayer.Params(input_dim=2, output_dim=2, activation="NONE"))

    def ComputePredictions(self, theta, batch):
        return self.fc.FProp(theta.fc, batch.data)


class Files(catalogue.ClassInput):
    SUFFIXES = (".point",)

    @classmethod
    def List(cls, listing):
        for origin, path, label in listing.ClassFolders(lambda path: path.suffix == ".point"):
            yield origin, catalogue.Example(files=(str(path),), label=label)

    def Spec(self):
        return {"data": tf.TensorSpec([2]), "label": tf.TensorSpec([], tf.int32)}

    def Load(self, example, number, once):
        return {"data": np.loadtxt(example.path), "label": self.class_numbers[example.label]}

    def _PreprocessInputBatch(self, batch):
        batch.data, batch.label = 10 * batch.data, batch.label + 0
        return batch


def test_logits_are_all_that_a_classifier_needs(tmp_path):
    p = Sides.Params(name="sides")
    p.train.Set(max_steps=60, learning_rate=0.1, fuse_kernels=False)
    data = (POINTS, SIDES)
    run = lingo.Train(p, train_data=data, dev_data=data, logdir=tmp_path / "run")
    fc = run.task.fc.theta
    probs = special.softmax(POINTS @ fc.w.numpy() + fc.b.numpy(), 1)
    figures = run.result["eval_dev"]
    assert figures["loss"] == pytest.approx(-np.log(probs[range(64), SIDES]).mean(), rel=1e-4)
    assert figures["accuracy"] == np.mean(probs.argmax(1) == SIDES) > 0.9
    assert (run.logdir / "decoder_dev/confusion.csv").read_text().startswith("truth,prediction")

    np.save(tmp_path / "one.npy", POINTS[3])
    run = lingo.Load(run.logdir)  # It does not have the arrays.
    lines = run.Predict(tmp_path / "one.npy", arrays=POINTS[:3])
    assert [x["label"] for x in lines] == [["left", "right"][i] for i in probs[:4].argmax(1)]
    assert [x["probability"] for x in lines] == pytest.approx(probs[:4].max(1), abs=1e-5)
    for bad in (POINTS, [1.0, np.nan], ["a", "b"]):
        with pytest.raises(UserError, match=r"one example's data is finite float32 \[2\]"):
            run.Predict(arrays=[bad])
    session = onnxruntime.InferenceSession(run.Export("onnx")["onnx"]["path"])
    np.testing.assert_allclose(session.run(["probs"], {"data": POINTS})[0], probs, atol=1e-5)


def test_a_file_is_loaded_and_preprocessed_as_in_training(tmp_path):
    task = Sides.Params(
        name="sides", input=Files.Params(class_names=["left", "right"])
    ).Instantiate()
    (tmp_path / "a.point").write_text("0.1 -0.2")
    (tmp_path / "labels.csv").write_text("It is no input, since the model reads no text.")
    serve = task.ServingFunctions()["default"]
    assert list(serve.specs) == ["data"]

    def Run(name, data):
        return {k: x.numpy() for k, x in serve.method(data=np.float32(data)).items()}

    [line] = Prediction(task.CreatePredictHandler(), [tmp_path]).Lines(Run)
    expected = special.softmax(np.array([1, -2]) @ task.fc.theta.w.numpy())
    assert line["probability"] == pytest.approx(expected.max(), abs=1e-6)


BAD_FILES = {
    "nan": ("1 nan", "its data holds NaN or infinity"),
    "short": ("1", "its data has the shape [], but must have [2]"),
    "wide": ("1 2 3", "its data has the shape [3], but must have [2]"),
    "word": ("1 two", "Files.Load raises ValueError: could not convert string 'two'"),
}


def TaskOnFiles(folder, **texts):
    """A task whose training set has a good file of each class, and whose test set has `texts`."""
    files = {"train/left/a": "-1 0", "train/right/b": "1 0"}
    for name, text in (files | {f"test/left/{k}": x for k, x in texts.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.point").write_text(text)
    p = Files.Params(class_names=["left", "right"], data_dir=str(folder), batch_size=2)
    return Sides.Params(name="sides", input=p).Instantiate()


def test_files_that_do_not_load_as_the_spec_says_are_named_before_training(tmp_path):
    task = TaskOnFiles(tmp_path, good="0 1", **{k: text for k, (text, _) in BAD_FILES.items()})
    with pytest.raises(DataError, match="has 4 faults") as listed:
        task.input.Stream(0, once=False)
    for name, (_, fault) in BAD_FILES.items():
        path = tmp_path / f"test/left/{name}.point"
        assert f"{path}: {fault}" in str(listed.value)
        with pytest.raises(DataError) as refused:
            task.CreatePredictHandler().Read(path)
        assert f"{path}: {fault}" in str(refused.value)


def test_reports_name_each_example_by_its_file(tmp_path):
    task = TaskOnFiles(tmp_path)
    [(_, batch)] = task.input.Stream(0, once=True)
    decoded = task.DecodeWithTheta(task.theta, batch)
    assert dict(zip(decoded.ids.numpy(), decoded.labels.numpy(), strict=True)) == {
        bytes(tmp_path / "train/left/a.point"): 0,
        bytes(tmp_path / "train/right/b.point"): 1,
    }


def test_a_classifier_of_texts_takes_the_tables_in_a_folder(tmp_path):
    class Texts(Files):
        SUFFIXES = ()

    task = Sides.Params(name="sides", input=Texts.Params(class_names=["a", "b"])).Instantiate()
    names = ["a.txt", "a.tsv.gz", "a.json", "a.xlsx", "a.png"]
    handler = task.CreatePredictHandler()
    assert [name for name in names if not handler.Accepts(tmp_path / name)] == ["a.png"]


def test_an_input_of_files_must_say_of_which_kinds(tmp_path):
    class Unsaid(Files):
        SUFFIXES = ()

    for side in ("left", "right"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "a.point").write_text(f"0 {len(side)}")
    files = Unsaid.Params(class_names=["left", "right"], data_dir=str(tmp_path))
    task = Sides.Params(name="sides", input=files).Instantiate()
    with pytest.raises(UserError, match="SUFFIXES"):
        task.CheckData(task.input)


def test_fields_may_be_nested():
    class Nested(Sides):
        def ComputePredictions(self, theta, batch):
            return batch.src.x

    examples = tf.data.Dataset.from_tensor_slices({"src": {"x": POINTS}, "label": SIDES})
    task = Nested.Params(name="nested", input=own.InputFor(examples, "data")).Instantiate()
    fetches = task.ServingFunctions()["default"].method(src_x=tf.constant(POINTS))
    np.testing.assert_array_equal(fetches["prediction"], POINTS.argmax(1))


def test_logits_that_read_the_label_are_not_served():
    class Cheat(Sides):
        def ComputePredictions(self, theta, batch):
            return batch.data + tf.one_hot(batch.label, 2)

    class Arrays(base_input_generator.BaseArrayInput):
        def Arrays(self):
            return {"data": POINTS, "label": SIDES}

    task = Cheat.Params(name="cheat", input=Arrays.Params(batch_size=4)).Instantiate()
    with pytest.raises(UserError, match="not on label or weight"):
        task.ServingFunctions()
