"""A detector from its data to its result files, predictions and export."""

import json
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from lingo.commands import score_detections as score
from lingo.tasks.car import geometry, kitti_files
from lingo.tasks.car.kitti_layout import Frame
from tests.docs import pages
from tests.tasks.car import made_up

SMALL = (
    "task.pillars.x_range:(0.0,19.2); task.pillars.y_range:(-8.0,8.0); task.pillars.bn_decay:0.8;"
    "task.backbone.stage_dims:[24]; task.backbone.stage_layers:[3]; task.backbone.bn_decay:0.8;"
    "train.lr_schedule.warmup_steps:5; train.lr_schedule.total_steps:70; train.learning_rate:0.02;"
    "input.augment:None; task.num_pictures:1"
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = made_up.Write(tmp_path_factory.mktemp("data") / "kitti", frames=2)
    for name in ("train.txt", "val.txt"):
        (folder / name).unlink()
    return folder


@pytest.fixture(scope="module")
def run(new_run, data):
    run = new_run("car.kitti.PillarsTiny")
    run(SMALL, f"--data_dir={data}", "--max_steps=3", "--job=trainer")
    run = run.As(None)
    run.outcome = run("--max_steps=70")
    return run


def test_it_resumes_fits_its_frames_and_says_that_none_is_held_out(run):
    result = run.outcome.Says("No frame is held out", "Too few objects").result
    assert (result["start_step"], result["step"]) == (3, 70) and "decoder_dev" not in result
    assert result["decoder_fit"]["car/recall"] == result["decoder_fit"]["car/precision"] == 1
    pictures = {path.name.rpartition("-")[0] for path in run.path.glob("decoder_fit/*.png")}
    breakdowns = {f"by_{name}" for name in ("difficulty", "distance", "num_points", "rotation")}
    assert pictures == {"frame-000000", "curves", *breakdowns}


def test_its_result_files_score_the_same_from_outside(run, data, capsys):
    assert score.main([str(data), str(run.path / "decoder_fit")]) == 0
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert figures == json.loads((run.path / "decoder_fit/scores.json").read_text())
    assert (
        figures["car/bev/moderate/r40"]
        == run.outcome.result["decoder_fit"]["car/bev/moderate/r40"]
        > 0
    )


def test_predict_writes_what_decoding_did(run, data, tmp_path):
    scans = shutil.copytree(data / "training", tmp_path / "testing") / "velodyne"
    lone = shutil.copy(scans / "000000.bin", tmp_path / "lone.bin")
    out = scans.with_name("label_2")
    (out / "000000.txt").unlink()
    labels = (out / "000001.txt").read_text()
    flags = [f"--inputs={scans}", f"--inputs={lone}", f"--output_dir={out}"]
    outcome = run("--mode=predict", *flags).Says("lone.bin has no calibration")
    first, _, last = map(json.loads, outcome.out.splitlines())
    assert "output" not in last and (out / "lone.png").exists()
    assert (out / "000001.txt").read_text() == labels and (out / "000001-2.txt").exists()
    assert {found["label"] for found in first["detections"]} >= {"Car", "Pedestrian"}
    ours, decoded = (
        kitti_files.ReadObjects(folder / "000000.txt", scored=True)
        for folder in (out, run.path / "decoder_fit/data")
    )
    np.testing.assert_allclose(ours.values, decoded.values, atol=0.01)


@pytest.fixture(scope="module")
def export(run):
    run("--mode=write_inference_graph", "--export_format=onnx")
    return run.path / "export"


@pytest.mark.slow
def test_the_export_suppresses_within_its_graph_and_refuses_as_predict_does(run, data):
    run("--mode=write_inference_graph")
    model = tf.saved_model.load(str(run.path / "export/saved_model"))
    points = Frame(data / "training/velodyne/000000.bin").Points()
    fetches = model.signatures["serving_default"](points=tf.constant(points[None]))
    decoded = run.Lines("decoder_fit", "predictions.jsonl")[0]["prediction"]
    cars = [found["box"] for found in decoded if found["label"] == "Car"]
    assert fetches["class_names"][0] == b"Car" and np.sum(fetches["mask"]) == len(decoded)
    np.testing.assert_allclose(fetches["boxes"][0, 0, : len(cars)], cars, atol=2e-3)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Scan.*1.*Its ground is not"):
        model.signatures["default"](points=np.stack([points, points + np.float32([0, 0, 1.8, 0])]))


@pytest.mark.slow
def test_the_manuals_script_gives_predicts_boxes_or_stops(run, data, export, tmp_path, capfd):
    def Script(points):
        points.astype("<f4").tofile(scan)
        lines = pages.RunWithoutTensorFlow("detection.md", "onnxruntime", tmp_path, export, scan)
        return list(map(json.loads, lines.splitlines()))

    scan, whole = tmp_path / "scan.bin", kitti_files.ReadScan(data / "training/velodyne/000000.bin")
    candidates, kept = Script(whole * [1, 1, 1, 100]), []
    for found in candidates:
        rivals = [other["box"] for other in kept if other["label"] == found["label"]]
        if all(geometry.IoU3D(np.array(found["box"]), np.array(box)) <= 0.01 for box in rivals):
            kept.append(found)
    expected = json.loads(run("--mode=predict", f"--inputs={scan}").out)["detections"]
    assert len(candidates) > len(kept) >= 4
    assert [x["label"] for x in kept] == [x["label"] for x in expected]
    for key in ("box", "score"):
        np.testing.assert_allclose([x[key] for x in kept], [x[key] for x in expected], atol=1e-3)
    with pytest.raises(subprocess.CalledProcessError):
        Script(whole * [1000, 1000, 1000, 1])
    assert "Give them in metres" in capfd.readouterr().err


@pytest.mark.slow
def test_onnx_finds_the_fault_of_each_scan_in_a_batch(data, export):
    whole = kitti_files.ReadScan(data / "training/velodyne/000000.bin")
    factors = [[1, 1, 1, 1], [1, 1, 1, 255], [0, 0, 0, 1], [3, 3, 3, 1], [1, 1, 1, 4095]]
    session = onnxruntime.InferenceSession(export / "model.onnx")
    feeds = {"points": whole * np.float32(factors)[:, None]}
    scores, faults = session.run(["scores", "fault"], feeds)
    assert faults.tolist() == [0, 0, 1, 5, 6] and np.isnan(scores[2:]).all()
    np.testing.assert_allclose(scores[1], scores[0], atol=1e-5, equal_nan=False)


@pytest.mark.slow
def test_a_run_keeps_the_classes_of_its_labels_and_does_not_call_them_overrides(new_run, tmp_path):
    data = made_up.Write(tmp_path / "vans", frames=2)
    for path in data.glob("training/label_2/*.txt"):
        path.write_text(path.read_text().replace("Car ", "Van ").replace("Cyclist", "Pedestrian"))
    run = new_run("car.kitti.PillarsTiny")
    run(SMALL, f"--data_dir={data}", "--max_steps=0", "--job=trainer")
    for _ in range(2):  # The first resume writes the record anew.
        outcome = run.As(None)("--job=trainer").Says("Overrides: ")
        assert "task.classes" not in outcome.err and "has changed" not in outcome.err
    shown = run.As(None)("--mode=inspect_params").out
    assert "input.class_names : ['Pedestrian', 'Van']" in shown and "classes[2]" not in shown
