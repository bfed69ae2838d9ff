"""The TPU's command, with CPU devices in place of the cores of a real topology."""

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import py_utils
from lingo.core.devices import tpu
from lingo.core.model import replicated
from tests.core.pretrained import tiny_models
from tests.tasks.asr import made_up as speech
from tests.tasks.car import made_up as scans

NO_DROPOUT = "task.drop.keep_prob:1"


@pytest.fixture
def _four_cores(monkeypatch):
    places = [[[x, y, 0, 0] for x in range(2) for y in range(2)]]
    topology = tf.tpu.experimental.Topology(mesh_shape=[2, 2, 1, 1], device_coordinates=places)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", lambda resolver: topology)
    monkeypatch.setattr(tpu, "_assignments", {})
    monkeypatch.setattr(
        tf.distribute,
        "TPUStrategy",
        lambda resolver, assignment: tf.distribute.MirroredStrategy(
            [f"CPU:{i}" for i in range(assignment.num_replicas)],
            tf.distribute.ReductionToOneDevice(),
        ),
    )


@pytest.mark.usefixtures("_four_cores")
def test_it_takes_the_steps_of_one_device(new_run):
    one, many = new_run(), new_run()
    same = [NO_DROPOUT, "train.accumulation_steps:2", "--max_steps=3"]
    one(*same)
    layout = ["train.tpu_computation_shape:[1, 2, 1, 1]", "train.tpu_device_order_mode:MESH"]
    outcome = many(*same, *layout, "--job=executor_tpu", "--worker_split_size=2")
    assert outcome.result["replicas"] == 2 and "eval_test" in outcome.result
    cores = py_utils.GetTpuDeviceAssignment().core_assignment
    assert np.ptp(cores[0], axis=0).tolist() == [0, 1, 0, 0]
    expected = one.Tensors()
    for name, value in many.Tensors().items():
        if np.asarray(value).dtype == np.float32:
            np.testing.assert_allclose(value, expected[name], atol=1e-5, err_msg=name)
    assert many.Column("loss") == pytest.approx(one.Column("loss"), rel=1e-5)


@pytest.mark.usefixtures("_four_cores")
def test_a_batch_must_divide(new_run):
    new_run()("--run_locally=tpu", "input.batch_size:6", status=2).Says("its 4 replicas")


@pytest.mark.usefixtures("_four_cores")
def test_batches_must_have_one_shape(new_run):
    new_run("toy.OwnDataset")("--run_locally=tpu", status=2).Says("fixed shapes", "(None, 4)")


def AssertSameFigures(run, expected):
    for name in ("loss", "grad_norm", "num_samples_in_batch"):
        assert run.Column(name) == pytest.approx(expected.Column(name), rel=1e-3), name


@pytest.mark.slow
@pytest.mark.usefixtures("_four_cores")
def test_speech_has_a_program_for_each_bucket(new_run, tmp_path, monkeypatch):
    one, many = new_run("asr.fsdd.ConformerCtc"), new_run("asr.fsdd.ConformerCtc")
    same = [f"--data_dir={speech.WriteDigits(tmp_path)}", "--job=trainer", "--max_steps=4"]
    same += [f"input.{name}:0" for name in speech.UNCHANGED if name != "quieter_share"]
    same += ["input.bucket_upper_bound:[25,100]; input.batch_size:5; task.augmenter:None"]
    same += ["task.encoder.num_layers:1; task.encoder.model_dim:8; task.encoder.dropout_prob:0"]
    shapes, take = [], replicated.OneProgramStep.TakeOn

    def TakeOn(step, batches):
        shapes.append(batches[0].samples.shape)
        return take(step, batches)

    monkeypatch.setattr(replicated.OneProgramStep, "TakeOn", TakeOn)
    one(*same)
    many(*same, "--run_locally=tpu", "--worker_split_size=2")
    assert sorted(map(tuple, shapes)) == [(6, 2880), (6, 8640)]
    AssertSameFigures(many, one)


@pytest.mark.slow
@pytest.mark.usefixtures("_four_cores")
def test_the_detector_trains_on_replicas_and_is_scored_when_compiled(new_run, tmp_path):
    one, many, compiled = (new_run("car.kitti.PillarsTiny") for _ in range(3))
    same = [f"--data_dir={scans.Write(tmp_path)}", "--max_steps=2"]
    same += ["task.pillars.x_range:(0.0,19.2); task.pillars.y_range:(-8.0,8.0)"]
    same += ["task.backbone.stage_dims:[4]; task.backbone.stage_layers:[1]; task.num_pictures:0"]
    expected = one(*same).result["eval_dev"]
    many(*same, "--job=trainer", "--run_locally=tpu", "--worker_split_size=2")
    AssertSameFigures(many, one)
    result = compiled(*same, "task.jit_compile:True").result
    assert result["eval_dev"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_whisper_compiles(new_run, tmp_path):
    plain, compiled = new_run("asr.pretrained.Whisper"), new_run("asr.pretrained.Whisper")
    same = [f"--data_dir={speech.Write(tmp_path)}", "--job=trainer", "--max_steps=1"]
    same += [f"--pretrained={tiny_models.Folder('whisper')}", "input.batch_size:8"]
    plain(*same)
    compiled(*same, "task.jit_compile:True")
    assert plain.Column("num_samples_in_batch") == [6]
    AssertSameFigures(compiled, plain)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tpu=my-tpu"], "does not look up names"),
        (["--tpu="], "does not look up names"),
        (["--tpu=grpc://a:0"], "a port from 1"),
        (["--run_locally=tpu", "--cpu_devices=2"], "--cpu_devices has no effect"),
        (["--job=executor_tpu", "--mode=async"], "--mode=async has no effect"),
        (["--job=input"], "needs its address"),
        (["--job=input", "--tf_data_service_address=a:1", "--task=1"], "only task 0"),
        (["--tf_data_service_address=a"], "Write host:port"),
    ],
)
def test_bad_flags(new_run, flags, message):
    new_run()(*flags, status=2).Says(message)
