import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import inference_graph_exporter, predictor
from lingo.errors import DataError, UserError

W = np.arange(6, dtype=np.float32).reshape(2, 3)
X = np.array([[1.0, 2.0]])


def Inference(task):
    x = tf.compat.v1.placeholder(tf.float32, [None, 2])
    return {
        "default": ({"y": x @ task.theta.w, "w": task.theta.w}, {"x": x}),
        "twice": ({"y": 2 * x}, {"x": x}),
    }


@pytest.fixture
def graph(make_params, tmp_path):
    path = tmp_path / "inference_graphs" / "inference.pbtxt"
    inference_graph_exporter.InferenceGraphExporter.Export(make_params(Inference), export_path=path)
    return path


def test_runs_the_graph_that_lingvo_exported(shared):
    run = shared / "conformance" / "lingvo_runs" / "mnist_v2"
    recorded = np.load(run / "io.npz")
    p = predictor.Predictor(str(run / "inference_graphs" / "inference.pbtxt"), checkpoint=run)
    assert p.feed_shapes == {"normalized_image": [28, 28, 1]}
    assert p.fetch_keys == ["logits", "prediction", "probs"]
    for image, expected in zip(recorded["data"], recorded["logits"], strict=True):
        logits, prediction = p.Run(["logits", "prediction"], normalized_image=image)
        np.testing.assert_allclose(logits, expected, atol=1e-6)
        assert prediction == expected.argmax()


@pytest.mark.parametrize(
    ("where", "scale"),
    [("", 2), ("train", 2), ("train/ckpt-00000001", 1), ("train/ckpt-00000001.index", 1)],
)
def test_a_checkpoint_is_a_file_or_a_folder(graph, make_checkpoint, tmp_path, where, scale):
    make_checkpoint(W, 1), make_checkpoint(2 * W, 2)
    p = predictor.Predictor(tmp_path, checkpoint=tmp_path / where)
    np.testing.assert_allclose(p.Run("y", x=X), scale * X @ W)


@pytest.mark.parametrize("device_type", ["cpu", "gpu", "tpu"])
def test_any_device_gives_the_answer(graph, make_checkpoint, device_type):
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1)
    loaded = predictor.LoadInferenceGraph(graph)
    p = predictor.Predictor(loaded, None, make_checkpoint(), device_type, "", config)
    np.testing.assert_allclose(p.Run("y", x=X), X @ W)
    assert not config.allow_soft_placement


def test_subgraphs_and_keys(graph, make_checkpoint):
    p = predictor.Predictor(graph, "twice", make_checkpoint())
    assert (p.subgraphs, p.feed_keys, p.fetch_keys) == (["default", "twice"], ["x"], ["y"])
    assert p.fetch_shapes == {"y": [None, 2]}
    np.testing.assert_allclose(p.Run("y", x=X), 2 * X)
    np.testing.assert_allclose(p.Run("w", subgraph_name="default"), W)
    assert p.Run(["z", "y"], validate_fetches=False, x=X)[0] is None

    with pytest.raises(ValueError, match=r"no subgraph 'twise'.*\['default', 'twice'\]"):
        predictor.Predictor(graph, "twise")
    with pytest.raises(ValueError, match=r"no device_type 'npu'.*'cpu'"):
        predictor.Predictor(graph, device_type="npu")
    with pytest.raises(KeyError, match=r"^There is no fetch 'z'.*\['y'\]"):
        p.Run(["y", "z"], x=X)
    with pytest.raises(KeyError, match=r"no feed 'input'.*\['x'\]"):
        p.Run("y", input=X)
    with pytest.raises(UserError, match="needs the feed x"):
        p.Run("y")


def test_does_not_run_without_the_right_weights(graph, make_checkpoint, tmp_path):
    p = predictor.Predictor(graph)
    with pytest.raises(DataError, match="no checkpoint at"):
        p.Load(tmp_path)
    with pytest.raises(UserError, match="net/w/var is not in the checkpoint"):
        p.Load(make_checkpoint(name="other/w/var"))
    with pytest.raises(UserError, match=r"net/w/var is \[2, 3\], but \[2, 2\]"):
        p.Load(make_checkpoint(W[:, :2]))
    with pytest.raises(UserError, match="has no weights"):
        p.Run("y", x=X)
    p.Load(make_checkpoint())
    np.testing.assert_allclose(p.Run("y", x=X), X @ W)


def test_threads_see_one_checkpoint_or_the_other(graph, make_checkpoint):
    checkpoints = [make_checkpoint(W, 1), make_checkpoint(-W, 2)]
    p = predictor.Predictor(graph, checkpoint=checkpoints[0])

    def Work(i):
        if i % 10 == 0:
            p.Load(checkpoints[i // 10 % 2])
        y, w = p.Run(["y", "w"], x=i * X)
        np.testing.assert_array_equal(abs(w), W)
        np.testing.assert_allclose(y, i * X @ w)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(Work, range(200)))


def test_reads_lingvos_other_layouts(graph, make_checkpoint):
    loaded = predictor.LoadInferenceGraph(graph)
    loaded.feeds.update(loaded.subgraphs["default"].feeds)
    loaded.fetches.update(loaded.subgraphs["default"].fetches)
    loaded.ClearField("subgraphs")
    loaded.graph_def.node[0].device = "/job:elsewhere"
    graph.write_text(f'{loaded}\nfeeds_meta {{ key: "x" value {{ quantized: false }} }}')
    cleared = predictor.LoadInferenceGraph(graph, clear_device_placement=True)
    assert not any(node.device for node in cleared.graph_def.node)
    p = predictor.Predictor(cleared, checkpoint=make_checkpoint())
    np.testing.assert_allclose(p.Run("y", x=X), X @ W)


def test_a_bad_graph_file_is_named(graph):
    text = graph.read_bytes()
    for content in (b"", b"\xff\x00", b"not a graph", text[:500], text[: text.index(b"saver_def")]):
        graph.write_bytes(content)
        with pytest.raises(DataError, match=r"inference\.pbtxt .*not an inference graph"):
            predictor.Predictor(graph)
    graph.unlink()
    with pytest.raises(DataError, match="write_inference_graph writes it"):
        predictor.Predictor(graph)
