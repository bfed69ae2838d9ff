"""Speech and detection batches, padded for XLA, teach what they do unpadded."""

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.core.params.nested_map import NestedMap
from lingo.tasks.asr import audio
from lingo.tasks.asr.input_generator import SpeechInput
from lingo.tasks.car.kitti_input import FAR
from lingo.tasks.car.pillars import PointPillars
from tests.tasks.asr import made_up as speech


def Learnt(task, batch, *, is_compiled):
    """The metrics, gradients and moving averages of a pass. `jit_compile` acts only in a graph."""

    def Pass(batch):
        with task.training.Stepping():
            backward = task.training.Pass(batch)
        (loss,) = backward.gradients
        grads = {weight.name: grad for weight, grad in zip(loss.weights, loss.grads, strict=True)}
        return backward.metrics, grads, [move.value for move in backward.updates]

    if not is_compiled:
        return Pass(batch)
    open_specs = batch.Transform(
        lambda x: tf.TensorSpec([None, None, *x.shape[2:]][: x.ndim], x.dtype)
    )
    traced = tf.function(Pass, autograph=False).get_concrete_function(open_specs)
    assert any("_XlaMustCompile" in op.node_def.attr for op in traced.graph.get_operations())
    return traced(batch)


def AssertSameCompiled(task, batch):
    metrics, grads, moves = Learnt(task, batch, is_compiled=True)
    expected, expected_grads, expected_moves = Learnt(task, batch, is_compiled=False)
    for name, pair in expected.items():
        np.testing.assert_allclose(metrics[name], pair, rtol=1e-4, err_msg=name)
    largest = max(np.abs(grad).max() for grad in expected_grads.values())
    assert largest > 0
    for name, grad in expected_grads.items():
        np.testing.assert_allclose(grads[name], grad, atol=1e-4 * largest, err_msg=name)
    for move, expected_move in zip(moves, expected_moves, strict=True):
        np.testing.assert_allclose(move, expected_move, atol=1e-5)


def Utterances(rate):
    # In some takes, rounding moves an input of a ReLU across zero, and so changes the gradient.
    rows = [np.float32(speech.Speak(text, rate, take=1)) for text in ("seven", "one", "six")]
    samples, lengths = audio.Stack(rows)
    return NestedMap(
        samples=samples,
        lengths=lengths,
        labels=np.int32([[5, 6, 6, 7], [8, 9, 0, 0], [0] * 4]),
        label_lengths=np.int32([4, 2, 0]),
        sample_ids=np.array(["a", "b", "c"]),
    ).Transform(tf.constant)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["asr.fsdd.ConformerCtc", "asr.fsdd.Las", "asr.own.StreamingConformer"]
)
def test_a_recogniser(name):
    p = model_registry.GetParams(name, "Train")
    p.input.Set(bucket_upper_bound=[60], bucket_batch_limit=[4], sample_rate=8000)
    p.input.tokenizer = SpeechInput.Params().tokenizer
    p.task.Set(jit_compile=True, augmenter=None)
    p.task.frontend.Set(sample_rate=8000.0, upper_edge_hertz=3600.0, num_bins=12)
    p.task.encoder.Set(num_layers=1, conv_channels=[2, 2], model_dim=8, dropout_prob=0.0)
    if "rnn_dim" in p.task.decoder:
        p.task.decoder.Set(rnn_dim=8, atten_dim=4, dropout_prob=0.0)
    task, batch = p.Instantiate().GetTask(), Utterances(8000)
    AssertSameCompiled(task, batch)
    if p.task.segmenter:
        assert np.all(task.ComputePredictions(task.theta, task.FixShapes(batch)).paddings[3:] == 1)


def test_augmented_speech_comes_in_few_shapes(tmp_path):
    p = SpeechInput.Params(data_dir=str(speech.WriteDigits(tmp_path)), layout="fsdd", random_seed=1)
    p.Set(sample_rate=8000, bucket_upper_bound=[35, 100, 300], bucket_batch_limit=[8, 4, 2])
    generator, own, fixed = p.Instantiate(), set(), set()
    for _ in range(60):
        batch = generator.GetPreprocessedInputBatch()
        padded, (rows, time) = generator.PadToBucket(batch), batch.samples.shape
        assert padded.is_example.numpy().tolist().count(True) == rows
        assert np.array_equal(padded.samples[:rows, :time], batch.samples)
        assert np.count_nonzero(padded.labels) == np.count_nonzero(batch.labels)
        own.add((rows, time, batch.labels.shape[1]))
        fixed.add((*padded.samples.shape, padded.labels.shape[1]))
    generator.Close()
    # A bucket's samples are its bound and 0.08 s for noise, rounded up to a multiple of 0.04 s.
    assert {(8, 3520, 16), (4, 8640, 16)} <= fixed
    assert {shape[1] for shape in fixed} <= {3520, 8640, 24640}
    assert len(fixed) <= 6 and len(own) > 20


@pytest.mark.slow
@pytest.mark.parametrize("types", [[["car", "pedestrian"], ["", ""], ["car", ""]], [["", ""]] * 3])
def test_the_detector(types):
    p = PointPillars.Params(name="detector", jit_compile=True)
    p.pillars.Set(x_range=(0.0, 18.0), y_range=(-7.0, 7.0), pillar_size=0.4, output_dim=4)
    p.backbone.Set(stage_dims=[4, 4], stage_layers=[1, 1], upsampled_dim=4)
    random = np.random.default_rng(0)
    points = random.uniform([-1, -8, -3.5, 0], [19, 8, 1.5, 1], [3, 3000, 4]).astype(np.float32)
    points[1, 2000:], points[2, :9, 3] = FAR, np.nan
    points[2, :, 3] *= 255
    boxes = [[9, 2, -1, 4, 1.7, 1.5, 3.0], [5, -3, -0.7, 0.7, 0.5, 1.8, -1]]
    batch = NestedMap(points=points, boxes=np.float32([boxes] * 3), types=np.array(types))
    AssertSameCompiled(p.Instantiate(), batch.Transform(tf.constant))
