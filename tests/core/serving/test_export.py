import contextlib
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from lingo.core import predictor
from lingo.core.serving import export, litert, live_model, outputs
from lingo.core.serving.agreement import Reference
from lingo.errors import RunError, UserError

W = np.arange(6, dtype=np.float32).reshape(2, 3)
X = np.array([[1.0, 2.0]], np.float32)
placeholder = tf.compat.v1.placeholder


def Through(fn):
    """An `Inference` whose one subgraph gives `fn(x @ w)`."""

    def Inference(task):
        x = placeholder(tf.float32, [None, 2])
        return {"default": ({"y": fn(x @ task.theta.w)}, {"x": x})}

    return Inference


def Served(run, name="serving_default", **feeds):
    loaded = tf.saved_model.load(str(run / "export" / "saved_model"))
    results = loaded.signatures[name](**{key: tf.constant(x) for key, x in feeds.items()})
    return {key: value.numpy() for key, value in results.items()}


def Contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("can_swap", [True, False])
def test_an_export_replaces_the_earlier_one(make_live, tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(outputs, "_Swap", lambda *_: False)
    export.Export(make_live(Through(tf.identity)), tmp_path)
    before = Contents(tmp_path)
    (tmp_path / "export" / "saved_model" / "variables" / "stale").touch()
    export.Export(make_live(Through(tf.identity), w=-W), tmp_path)
    np.testing.assert_allclose(Served(tmp_path, x=X)["y"], -X @ W)
    assert Contents(tmp_path).keys() == before.keys()


def test_an_export_keeps_what_the_user_added_to_the_saved_model(make_live, tmp_path):
    export.Export(make_live(Through(tf.identity)), tmp_path)
    added = [tmp_path / "export/saved_model" / x for x in ("assets.extra/warmup", "README.md")]
    for path in added:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    export.Export(make_live(Through(tf.identity), w=-W), tmp_path)
    assert [path.read_text() for path in added] == ["mine", "mine"]


def test_an_export_clears_what_a_killed_one_left(make_live, tmp_path):
    for name in ("export/.partial-a1/saved_model/variables", "inference_graphs/.partial-b2"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "half").write_text("half")
    export.Export(make_live(Through(tf.identity)), tmp_path)
    left = sorted(path.name for path in tmp_path.glob("*/*"))
    assert left == ["inference.pbtxt", "saved_model"]


def test_a_folder_may_be_named_like_a_pattern(make_live, tmp_path):
    run = tmp_path / "pets [1]"
    export.Export(make_live(Through(tf.identity)), run)
    weights = run / "export" / "saved_model" / "variables" / "variables"
    np.testing.assert_allclose(predictor.Predictor(run, checkpoint=weights).Run("y", x=X), X @ W)


def test_an_export_that_disagrees_replaces_nothing(make_live, tmp_path, monkeypatch):
    export.Export(make_live(Through(tf.identity)), tmp_path)
    before, live = Contents(tmp_path), make_live(Through(tf.identity))
    other = make_live(Through(tf.identity), w=1.01 * W)
    monkeypatch.setattr(live, "WriteSavedModel", other.WriteSavedModel)
    with pytest.raises(RunError, match=r"saved_model does not agree.*y of the function default"):
        export.Export(live, tmp_path)
    assert Contents(tmp_path) == before


@pytest.mark.parametrize(
    ("quantized", "wrong", "agrees"),
    [
        (False, {}, True),
        (False, {"id": 2}, False),
        (False, {"b": np.nan}, False),
        (False, {"b": np.ones((1, 1, 1))}, False),
        (True, {"id": 2, "a": 1.1, "b": 2}, True),
        (True, {"a": 2, "b": np.nan}, False),
    ],
)
def test_what_counts_as_agreeing(make_live, quantized, wrong, agrees):
    def Inference(task):
        x = placeholder(tf.float32, [None, 2])
        return {"f": ({"a": x, "b": x @ task.theta.w, "id": tf.shape(x)}, {"x": x})}

    def Run(name, feeds):
        return {key: x * wrong.get(key, 1) for key, x in live.Run(name, feeds).items()}

    live = make_live(Inference)
    with contextlib.nullcontext() if agrees else pytest.raises(RunError, match="does not agree"):
        Reference(live).Check("It", Run, ["f"], quantized=quantized)


def test_a_model_that_decodes_text_in_a_loop(make_live, tmp_path):
    vocabulary = tmp_path / "vocabulary.txt"
    vocabulary.write_text("a\nb\n")

    def Inference(task):
        words = placeholder(tf.string, [None])
        steps = tf.compat.v1.placeholder_with_default(2, [])
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        ids = tf.compat.v1.lookup.StaticHashTable(lines, 0).lookup(words)
        _, total = tf.while_loop(
            lambda i, _: i < steps,
            lambda i, total: (i + 1, total + tf.gather(task.theta.w, ids)[:, 1]),
            (0, tf.zeros_like(ids, tf.float32)),
        )
        fetches = {"text": tf.as_string(total, 0), "luck": tf.random.normal([]), "same": words}
        return {"decode": (fetches, {"words": words, "steps": steps})}

    live = make_live(Inference)
    assert not export.Export(live, tmp_path / "run")["unchecked"]
    with pytest.raises(UserError, match="none of its serving functions is portable"):
        export.Export(live, tmp_path / "run", "litert")
    vocabulary.unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert Served(moved, words=["b", "a"], steps=3)["text"].tolist() == [b"12", b"3"]


def test_a_model_without_weights(make_live, tmp_path):
    def Inference(task):
        x = placeholder(tf.float32, [None, 2])
        return {"default": ({"y": -x}, {"x": x})}

    export.Export(make_live(Inference), tmp_path)
    np.testing.assert_allclose(Served(tmp_path, x=X)["y"], -X)
    np.testing.assert_allclose(predictor.Predictor(tmp_path).Run("y", x=X), -X)


def test_a_function_whose_results_are_all_random_is_listed_as_unchecked(make_live, tmp_path):
    def Inference(task):
        x = placeholder(tf.float32, [None, 2])
        return {"noisy": ({"y": x + tf.random.normal([2])}, {"x": x})}

    report = export.Export(make_live(Inference), tmp_path)
    assert "differ from one call to the next" in report["unchecked"]["noisy"]


def test_feeds_that_cannot_be_made_up(make_live, tmp_path):
    def Inference(task):
        text = placeholder(tf.string, [None])
        return {"parse": ({"y": tf.strings.to_number(text) * task.theta.w[0, 1]}, {"text": text})}

    report = export.Export(make_live(Inference), tmp_path)
    assert "could not correctly convert" in report["unchecked"]["parse"]
    live = make_live(Inference, lambda task, name, size: {"text": ["1.5"] * size})
    assert not export.Export(live, tmp_path)["unchecked"]
    with pytest.raises(UserError, match="parse does not run on its example"):
        export.Export(make_live(Inference, lambda *_: {"text": ["x"]}), tmp_path)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda y: tf.numpy_function(np.sin, [y], tf.float32), "calls Python"),
        (lambda y: tf.linalg.det(tf.linalg.diag(y)), "no builtin op for .*MatrixDeterminant"),
    ],
)
def test_what_cannot_be_exported_says_why(make_live, tmp_path, fn, cause):
    with pytest.raises(UserError, match=cause):
        export.Export(make_live(Through(fn)), tmp_path, "litert")
    assert not any(Contents(tmp_path).values())


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(UserError, match="extra litert"):
        litert.Interpreter()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({}, r"ServingFunctions\(\) is not implemented"),
        ({"a": ({"y": 1}, {})}, r"a must be \(fetches, feeds"),
    ],
)
def test_a_bad_inference_method(make_params, result, message):
    with pytest.raises(UserError, match=message):
        live_model.Serve(make_params(lambda task: result))


def test_onnx_reduces_segments_that_are_empty_or_very_long(make_live, tmp_path):
    def Inference(self):
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
        ids = tf.compat.v1.placeholder(tf.int32, [None], "ids")
        fetches = {
            "sum": tf.math.unsorted_segment_sum(x, ids, 3),
            "max": tf.math.unsorted_segment_max(x, ids, 3),
        }
        return {"default": (fetches, {"x": x, "ids": ids})}

    export.Export(make_live(Inference), tmp_path, "onnx")
    options, lowest = onnxruntime.SessionOptions(), np.finfo(np.float32).min
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx", options)
    x, ids = np.float32([[9, 9], [-1, 5]] + [[1, -2]] * 200_000), np.int32([-3] + [2] * 200_001)
    sums, maxima = session.run(["sum", "max"], {"x": x, "ids": ids})
    assert sums.tolist() == [[0, 0], [0, 0], [199_999, -399_995]]
    assert maxima.tolist() == [[lowest] * 2, [lowest] * 2, [1, 5]]
    assert not session.run(["sum"], {"x": x[:0], "ids": ids[:0]})[0].any()


def test_onnx_takes_no_nan_from_the_branch_that_is_not_chosen(make_live, tmp_path):
    def Inference(self):
        x = placeholder(tf.float32, [None], "x")
        return {"default": ({"y": tf.where(tf.math.is_finite(x), 2 * x, 0.0)}, {"x": x})}

    export.Export(make_live(Inference), tmp_path, "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    assert session.run(["y"], {"x": np.float32([1, np.nan, np.inf])})[0].tolist() == [2, 0, 0]
