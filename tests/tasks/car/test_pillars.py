import math

import numpy as np
import pytest
import tensorflow as tf

from lingo.core import cluster_factory
from lingo.core.params.nested_map import NestedMap
from lingo.errors import UserError
from lingo.tasks.car import anchors, geometry
from lingo.tasks.car.anchors import AnchorClass
from lingo.tasks.car.kitti_input import FAR, KittiInput
from lingo.tasks.car.kitti_layout import Frame
from lingo.tasks.car.kitti_report import KittiReport
from lingo.tasks.car.pillars import PointPillars
from lingo.tasks.car.prediction import Detections
from tests.tasks.car import made_up


def _Params(**settings):
    p = PointPillars.Params(name="detector", **settings)
    p.pillars.Set(x_range=(0.0, 18.0), y_range=(-7.0, 7.0), pillar_size=0.4, output_dim=4)
    p.backbone.Set(stage_dims=[4, 4, 4], stage_layers=[1, 2, 1], upsampled_dim=4)
    return p


def _Batch():
    boxes = [
        [[9, 2, -1, 4, 1.7, 1.5, 3.0], [5, -3, -0.7, 0.7, 0.5, 1.8, -1], [14, 0, -1, 5, 2, 2, 0]]
    ]
    boxes += [[[9.3, -2, -1, 3.5, 1.5, 1.4, 0.8], [99, 0, -1, 4, 2, 1.5, 0], [0] * 7]]
    types = [["car", "pedestrian", "van"], ["car", "car", ""]]
    return NestedMap(boxes=tf.constant(boxes), types=tf.constant(types))


def test_assignment_agrees_with_all_pairs():
    task, batch = _Params().Instantiate(), _Batch()
    assigned = task.anchors.Assign(batch.boxes, batch.types).Transform(np.array)
    all_anchors, labels = np.array(task.anchors.Boxes()), np.array(task.anchors.Labels())
    kinds = [task.params.classes[label] for label in labels]
    is_alike = np.array(batch.types)[..., None] == np.array(
        [k.name.lower().encode() for k in kinds], object
    )
    iou = geometry.IoUBev(np.array(batch.boxes)[:, :, None], all_anchors) * is_alike
    is_best = (iou == iou.max(2, keepdims=True)) & (iou > 0)
    is_match = (iou.max(1) >= [k.match_iou for k in kinds]) | is_best.any(1)
    assert sorted(assigned.indices) == np.flatnonzero(is_match).tolist()
    assert iou.max(1)[is_match].min() < 0.45 and len(assigned.indices) > 3
    is_background = (iou.max(1) < [k.background_iou for k in kinds]) & ~is_match
    np.testing.assert_array_equal(assigned.is_background, is_background.ravel())
    frames, slots = np.divmod(assigned.indices, task.anchors.count)
    np.testing.assert_array_equal(assigned.anchors, all_anchors[slots])
    np.testing.assert_array_equal(
        assigned.boxes, np.array(batch.boxes)[frames, iou.argmax(1)[frames, slots]]
    )


def test_the_best_iou_is_that_of_all_anchors_within_the_grid_and_beyond_it():
    task = _Params().Instantiate()
    all_anchors, labels = np.array(task.anchors.Boxes()), np.array(task.anchors.Labels())
    low, high = (-3, -10, -1, 0.5, 0.4, 1, -3), (21, 10, -1, 5, 2, 1, 3)
    boxes = np.random.default_rng(0).uniform(low, high, (12, 7))
    for label, kind in enumerate(task.params.classes):
        expected = geometry.IoUBev(boxes[:, None], all_anchors[labels == label]).max(1)
        ours = [task.anchors.BestIoU(kind, box[None]) for box in boxes]
        np.testing.assert_allclose(ours, expected, atol=1e-6)
        assert task.anchors.BestIoU(kind, boxes) == max(ours)


def test_points_above_the_grid_are_ignored():
    p = _Params().pillars.Set(name="pillars", is_eval=True)
    points = tf.constant([[[1.0, 1, 0, 0.5], [9, 1, 1.5, 0.5]]])
    maps = [p.Set(z_range=(-3, top)).Instantiate().FPropDefaultTheta(points) for top in (1, 2)]
    assert [np.any(x, -1).sum() for x in maps] == [1, 2]


def test_the_direction_undoes_half_a_turn():
    random = np.random.default_rng(0)
    own, boxes = tf.constant(
        random.uniform((-9, -9, -2, 1, 1, 1, -3), (9, 9, 2, 4, 4, 4, 3), (2, 99, 7))
    )
    residuals, directions = anchors.Residuals(own, boxes)
    residuals += np.outer(random.integers(-1, 2, 99), [0] * 6 + [math.pi])
    np.testing.assert_allclose(anchors.Corrected(own, residuals, directions), boxes)


def test_losses_follow_their_formulas():
    weights = {"box_loss_weight": 3.0, "direction_loss_weight": 0.5}
    p = _Params(focal_alpha=0.3, focal_gamma=1.5, **weights)
    p.classes[1].weight = 4.0
    task, batch = p.Instantiate(), _Batch()
    outputs = np.random.default_rng(0).normal(0, 0.5, (2, task.anchors.count, 9)).astype(np.float32)
    metrics, _ = task.ComputeLoss(task.theta, tf.constant(outputs), batch)
    assigned = task.anchors.Assign(batch.boxes, batch.types)
    residuals, directions = map(np.array, anchors.Residuals(assigned.anchors, assigned.boxes))
    rows = outputs.reshape(-1, 9).astype(np.float64)
    q, own = 1 / (1 + 99 * np.exp(-rows[:, 0])), np.array(assigned.indices)
    counts = np.where(np.array(assigned.boxes)[:, 3] < 1, 4, 1)  # The pedestrian is short.
    focal = -0.3 * ((1 - q) ** 1.5 * np.log(q))[own] @ counts
    focal -= 0.7 * (q**1.5 * np.log(1 - q))[np.array(assigned.is_background)].sum()
    errors = rows[own, 1:8] - residuals
    errors = abs(np.column_stack([errors[:, :6], np.sin(errors[:, 6])]))
    box = np.where(errors < 1 / 9, 4.5 * errors**2, errors - 1 / 18).sum(1) @ counts
    direction = np.log1p(np.exp(rows[own, 8] * (1 - 2 * directions))) @ counts
    expected = (focal + 3 * box + 0.5 * direction) / (len(own) + 2), len(own) + 2
    np.testing.assert_allclose(metrics["loss"], expected, rtol=1e-5)


def test_detection_inverts_the_targets(monkeypatch):
    task, batch = _Params(max_boxes_per_class=3).Instantiate(), _Batch()
    assigned = task.anchors.Assign(batch.boxes, batch.types)
    residuals, directions = anchors.Residuals(assigned.anchors, assigned.boxes)
    outputs = np.zeros((2 * task.anchors.count, 9), np.float32)
    outputs[assigned.indices] = np.column_stack([directions * 0 + 9, residuals, directions - 0.5])
    monkeypatch.setattr(PointPillars, "ComputePredictions", lambda *_: outputs.reshape(2, -1, 9))
    found = task.Detect(task.theta, None).Transform(np.array)
    assert found.mask.shape == (2, 3, 3) and found.mask.sum(2).tolist() == [[1, 1, 0], [1, 0, 0]]
    expected = np.array(batch.boxes)[[0, 0, 1], [0, 1, 0]]
    np.testing.assert_allclose(found.boxes[found.mask > 0], expected, atol=1e-5)


def test_a_scans_outputs_depend_on_its_own_points_in_range_alone():
    task = _Params().Instantiate()
    points = np.float32(task.ServingFunctions()["default"].example(2)["points"][:, :200])
    junk = np.float32([[[FAR] * 4, [np.nan] * 4, [5, 0, 1.5, 0], [5, 0, 0, np.nan]]])
    with cluster_factory.SetEval(True):
        both, alone, empty = (
            task.ComputePredictions(task.theta, NestedMap(points=x))
            for x in (points, np.concatenate([junk, points[1:, ::-1]], 1), junk)
        )
        canvas = task.pillars.FPropDefaultTheta([[[4.1, -6.9, 0, 1]]])
    np.testing.assert_allclose(alone[0], both[1], atol=1e-7)
    assert np.isfinite(empty).all() and np.abs(both[0] - both[1]).max() > 1e-5
    assert np.argwhere(np.any(canvas, -1)).tolist() == [[0, 10, 0]]


@pytest.mark.parametrize(
    ("kind", "phrase"),
    [
        (
            AnchorClass(name="Vehicle"),
            "No anchor matches any box .* No training frame has a Vehicle",
        ),
        (AnchorClass(size=(0.39, 0.16, 0.15)), "No anchor matches any box .* an IoU of 0.01"),
        (AnchorClass(background_iou=0.9), "up to match_iou"),
        (AnchorClass(name="Sports car"), "one word"),
    ],
)
def test_anchors_that_cannot_learn_are_refused(tmp_path, kind, phrase):
    data = KittiInput.Params(data_dir=str(made_up.Write(tmp_path)))
    with pytest.raises(UserError, match=phrase):
        task = _Params(classes=[kind], input=data).Instantiate()
        task.CheckData(task.input)


def test_one_class_that_cannot_learn_brings_a_warning(tmp_path, caplog):
    data = KittiInput.Params(data_dir=str(made_up.Write(tmp_path)))
    task = _Params(classes=[AnchorClass(), AnchorClass(name="Cyclist")], input=data).Instantiate()
    task.CheckData(task.input)
    # The cyclist's 1.8 x 0.6 m lie within a car's anchor of 3.9 x 1.6 m.
    assert "a Cyclist has an IoU of 0.17, and needs 0.6" in caplog.text
    assert "Car" not in caplog.text


def test_a_point_on_an_edge_is_in_the_same_pillar_eagerly_and_in_a_graph():
    encoder = _Params().Instantiate().pillars
    edges = np.arange(1, 34) * 0.4  # A scan's millimetres often lie on one.
    points = tf.constant([[[x, 7 - x, 0, 1] for x in edges]], tf.float32)
    traced = tf.function(encoder.FPropDefaultTheta, autograph=False)
    np.testing.assert_allclose(traced(points), encoder.FPropDefaultTheta(points), atol=1e-4)


def test_labels_that_call_a_class_by_another_name_are_refused(tmp_path):
    for path in (made_up.Write(tmp_path) / "training/label_2").iterdir():
        path.write_text(path.read_text().replace("Car ", "Vehicle ").replace("Cyclist", "Vehicle"))
    p = _Params(input=KittiInput.Params(data_dir=str(tmp_path)))
    p.classes[1].Set(match_iou=0.1, background_iou=0.1)
    with pytest.raises(UserError, match=r"task.classes\[0\].name=vehicle"):
        task = p.Instantiate()
        task.CheckData(task.input)


def _Report(folder, names, found):
    """The figures of a detector that finds the objects of these types exactly, and no others."""
    report = KittiReport(names, ((0, 18), (-7, 7)), 0)
    for scan in sorted(folder.glob("training/velodyne/*")):
        types, boxes = Frame(scan).objects
        is_found = np.isin(types, found)
        scores = np.linspace(0.5, 0.9, is_found.sum())
        report.Update(bytes(scan), Detections(types[is_found], boxes[is_found], scores))
    return {name: metric.value for name, metric in report.Metrics().items()}


def test_a_class_that_kitti_lacks_has_an_ap_too(tmp_path):
    for path in (made_up.Write(tmp_path, 21) / "training/label_2").iterdir():
        path.write_text(path.read_text().replace("Car ", "Cart "))
    assert _Report(tmp_path, ["Cart"], ["cart"])["mean_ap"] == 100
    figures = _Report(tmp_path, ["Cart", "Cyclist"], ["cart"])
    assert (figures["mean_ap"], figures["cart/3d/moderate/r40"]) == (50, 100)
    assert math.isnan(_Report(tmp_path, ["Bus"], [])["mean_ap"])


def test_labels_without_image_boxes_have_a_recall_and_no_ap(tmp_path):
    for path in (made_up.Write(tmp_path, 2) / "training/label_2").iterdir():
        path.write_text(path.read_text().replace("500 150 600 250", "0 0 0 0"))
    figures = _Report(tmp_path, ["Car", "Cyclist", "Bus"], ["car"])
    assert (figures["car/recall"], figures["cyclist/recall"]) == (1, 0)
    assert math.isnan(figures["car/3d/moderate/r40"]) and math.isnan(figures["bus/recall"])
