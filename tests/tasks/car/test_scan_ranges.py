"""Scans from other scanners and programs are read rightly, or refused by name."""

import logging

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.core.params import settings, text
from lingo.errors import DataError
from lingo.runs import experiment
from lingo.tasks.car import kitti_files, kitti_layout, scan_ranges, served_scans
from lingo.tasks.car.kitti_layout import Frame
from lingo.tasks.car.pillars_network import PillarEncoder
from lingo.tasks.car.prediction import ScanHandler
from tests.tasks.car import made_up

SCALES = [1, 100, 255, 65535]


@pytest.fixture
def frames(tmp_path):
    scans = made_up.Write(tmp_path / "kitti") / "training/velodyne"
    return [Frame(path) for path in sorted(scans.iterdir())]


def _Seen(frames):
    return scan_ranges.ScanRanges(
        **scan_ranges.Measure([frame.Points() for frame in frames], SCALES)
    )


def _Tilted(points, axis, degrees):
    return points + np.outer(points[:, axis], [0, 0, np.tan(np.radians(degrees)), 0])


def _Derived(folder, overrides="", model="car.kitti.PillarsTiny"):
    p = model_registry.GetParams(model, "Train")
    p.input.data_dir = str(folder)
    given = list(settings.Split(overrides, "the test"))
    for setting in given:
        text.Override(p, setting)
    experiment.Derive(model_registry.GetClass(model)(), p, given, {})
    return p


def _ReadAlone(points, seen, folder):
    points.astype("<f4").tofile(path := folder / "scan.bin")
    ((_, (read, _)),) = ScanHandler(["Car"], None, seen, SCALES, None).Read(path)
    return read


def test_scan_ranges_that_are_turned_off_from_python_stay_off(tmp_path):
    folder = made_up.Write(tmp_path / "kitti")
    p = model_registry.GetParams("car.kitti.PillarsTiny", "Train")
    p.input.data_dir = str(folder)
    p.task.training_scans = None
    assert p.Instantiate().GetTask().params.training_scans is None
    assert _Derived(folder, "task.training_scans:None").task.training_scans is None


def test_the_scale_of_each_scans_reflectance_does_not_matter(frames):
    p = PillarEncoder.Params(name="pillars", pillar_size=4.0, output_dim=4, is_inference=True)
    scans = np.float32([frames[0].Points() * [1, 1, 1, top] for top in SCALES])
    plain, *others = p.Instantiate().FPropDefaultTheta(scans)
    np.testing.assert_allclose(others, [plain] * 3, atol=1e-4)
    plain, other, *_ = p.Set(scales_reflectance=False).Instantiate().FPropDefaultTheta(scans)
    assert not np.allclose(other, plain, atol=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x * [1000, 1000, 1000, 1], "in metres from the scanner"),
        (lambda x: x * [3.28, 3.28, 3.28, 1], "its ground at z = -5"),
        (lambda x: x + np.array([0, 0, 1.8, 0]), "add -1.8 to z"),
        (lambda x: x[::4], "points in view, and the training scans had about"),
        (lambda x: _Tilted(x, 0, 6), "rise by [567] degrees along x"),
        (lambda x: _Tilted(x, 1, -7), "rise by -[678] degrees along y"),
        (lambda x: _Tilted(x, 1, 45), "shows no ground"),
        (lambda x: x * [1, 1, 1, 0], "same reflectance at every point"),
        (lambda x: x * [1, 1, 1, 1.9], "on the same scale"),
        (lambda x: x * [1, 1, 1, 127], "On a scale of 255 .* their peak 0.49"),
        (lambda x: x * [1, 1, 1, 400], "On a scale of 255 .* their peak 1.5"),
        (lambda x: x * [1, 1, 1, 4095], "on the same scale"),
        (lambda x: x * [1, 1, 1, 32767], "on the same scale"),
        (lambda x: x * [1, 1, 1, 20] - [0, 0, 0, 25], "on the same scale"),
        (lambda x: x * [-1, 1, 1, 1], "no point in the view"),
        (lambda x: x[:400, :3], "not four numbers each"),
        (lambda x: np.pad(x[:400], [(0, 0), (0, 1)]), "not four numbers each"),
    ],
)
def test_a_scan_unlike_the_training_scans_is_refused(frames, tmp_path, change, message):
    with pytest.raises(DataError, match=f"scan.bin.*{message}"):
        _ReadAlone(change(frames[0].Points()), _Seen(frames), tmp_path)


@pytest.mark.parametrize(
    ("trained", "given", "scale"),
    [(1, 100, 100), (100, 255, 255), (100, 100, 100), (255, 100, None), (0.35, 0.35 * 255, 255)],
)
def test_a_scale_of_100_is_told_from_one_of_255_or_refused(frames, tmp_path, trained, given, scale):
    points = frames[0].Points() * [1, 1, 1, given]
    for frame in frames:
        (kitti_files.ReadScan(frame.scan) * np.float32([1, 1, 1, trained])).tofile(frame.scan)
    p = _Derived(tmp_path / "kitti").task
    scales = scan_ranges.ReflectanceScales(p.pillars)
    if scale:
        scan_ranges.Check("scan", points, p.training_scans, scales)
        assert scan_ranges.FullScale(points[:, 3], scales) == scale
    else:
        with pytest.raises(DataError, match=r"On a scale of 255 .* their peak 0.39"):
            scan_ranges.Check("scan", points, p.training_scans, scales)
        scan_ranges.Check("scan", points / [1, 1, 1, 255], p.training_scans, scales)


@pytest.mark.parametrize(("share", "repeats"), [(0.25, 3), (0, 1)])
def test_a_rare_class_is_weighted_and_its_frame_read_more_often(tmp_path, share, repeats):
    labels = sorted((made_up.Write(tmp_path, 13) / "training/label_2").iterdir())
    for path, other in zip(labels[1:], ["Tram", *["Car"] * 11], strict=True):
        path.write_text(path.read_text().replace("Cyclist", other))  # Trams are not to be found.
    p = _Derived(tmp_path, "task.more_classes:[]")
    # A pass has the first frame thrice, and so 38 cars, 14 pedestrians and 3 cyclists.
    assert [kind.weight for kind in p.task.classes] == [1, 1, 10]
    p = p.input.Set(rare_class_share=share, batch_size=11 + repeats)
    _, epoch = next(iter(p.Instantiate().Order(0, once=False)))
    assert np.bincount(epoch).tolist() == [repeats] + [1] * 11


@pytest.mark.slow
@pytest.mark.parametrize("padding", [np.nan, 1e9, 500.0])
def test_an_export_finds_the_faults_that_predict_does(frames, padding):
    seen, random = _Seen(frames), np.random.default_rng(0)
    whole = kitti_files.ReadScan(frames[0].scan)
    units = random.choice([1, 1, 1, 1, 0.01, 0.7, 3.28, 100], (150, 1, 1))
    tops = random.choice([0, 0.1, 1, 1.9, 40, 100, 127, 255, 400, 4095, 65535], (150, 1, 1))
    scans = np.concatenate([whole[:, :3] * units, whole[:, 3:] * tops], 2).astype(np.float32)
    scans[..., 2] += random.uniform(-1, 1, (150, 1))
    scans[:5, :, 0] = -abs(scans[:5, :, 0])
    scans[5:15, np.arange(len(whole)) % 5 > 0, 0] = -50  # Out of view.
    for number in range(15, 35):
        scans[number] = _Tilted(scans[number], number % 2, random.choice([-7, 1, 7, 45]))
    phrases = [
        "",
        "no point",
        "from the scanner",
        "points in view",
        "Level it",
        "ground at",
        "reflect",
    ]
    expected = []
    for points in scans:
        try:
            scan_ranges.Check("scan", scan_ranges.CutToView(points, seen), seen, SCALES)
            expected.append(0)
        except DataError as error:
            expected.append(next(n for n, x in enumerate(phrases) if x and x in str(error)))
    padded = np.pad(scans, [(0, 0), (0, 3000), (0, 0)], constant_values=padding)
    padded[:, -3000:, 1] = 0  # Straight ahead, and so in view.
    found = served_scans.Faults(served_scans.CutToView(tf.constant(padded), seen), seen, SCALES)
    assert found.numpy().tolist() == expected and set(expected) == set(range(7))


def test_a_scan_without_calibration_is_cut_to_the_training_view(frames, tmp_path):
    whole = kitti_files.ReadScan(frames[0].scan)
    x, y = _ReadAlone(whole, _Seen(frames), tmp_path)[:, :2].T
    assert (abs(y) < x).all() and len(frames[0].Points()) <= len(x) < len(whole)


def test_each_real_scan_is_like_the_first_four(shared):
    scans = sorted((shared / "data/kitti/training/velodyne").iterdir())
    points = [Frame(path).Points() for path in scans]
    grounds = scan_ranges.Measure(points, SCALES)["ground"]
    assert -2.1 < grounds[0] <= grounds[1] < -1.3  # KITTI's scanner is 1.73 m above the road.
    seen = scan_ranges.ScanRanges(**scan_ranges.Measure(points[:4], SCALES))
    for path, own in zip(scans, points, strict=True):
        scan_ranges.Check(path.name, own, seen, SCALES)
        scan_ranges.Check(path.name, own * [1, 1, 1, 100], seen, SCALES)
        for axis, degrees in ((0, 4), (1, -6), (0, 25), (1, 45)):
            with pytest.raises(DataError, match="Level it"):
                scan_ranges.Check(path.name, _Tilted(own, axis, degrees), seen, SCALES)


def test_a_real_scan_without_its_ground_is_refused_for_that(shared):
    scans = [Frame(x).Points() for x in sorted((shared / "data/kitti/training/velodyne").iterdir())]
    seen = scan_ranges.ScanRanges(**scan_ranges.Measure(scans, SCALES))
    for whole in scans:
        assert served_scans.Faults(whole[None], seen, SCALES)[0] == 0
        points = whole[whole[:, 2] > -1.4]
        with pytest.raises(DataError, match=r"shows no ground|points in view"):
            scan_ranges.Check("scan", points, seen, SCALES)
        assert served_scans.Faults(points[None], seen, SCALES)[0] in (3, 4)
    # So much of this one lies in one layer that only its lack of steep points gives it away.
    points = scans[1][scans[1][:, 2] > -1.4]
    with pytest.raises(DataError, match="no ground near the scanner"):
        scan_ranges.Check("scan", points, seen, SCALES)
    assert served_scans.Faults(points[None], seen, SCALES)[0] == 4
    assert served_scans.Faults(points[None], seen.Set(least_dip=-90.0), SCALES)[0] == 0


def test_a_slope_along_one_axis_does_not_stand_for_one_along_the_other(frames):
    pitched, rolled = (_Tilted(frames[0].Points(), axis, 7) for axis in (0, 1))
    seen = scan_ranges.ScanRanges(**scan_ranges.Measure([pitched], SCALES))
    scan_ranges.Check("scan", pitched, seen, SCALES)
    with pytest.raises(DataError, match="rise by 0 degrees along x"):
        scan_ranges.Check("scan", rolled, seen, SCALES)
    assert served_scans.Faults(np.float32([pitched, rolled]), seen, SCALES)[1] == 4


def test_a_wider_camera_keeps_the_points_that_it_sees(frames):
    path = frames[0].Companions()[0]
    path.write_text(made_up.CALIBRATION.replace("620 0 0 700 180", "960 0 0 700 540"))
    x, y = Frame(frames[0].scan).Points()[:, :2].T
    assert np.min(y / x) == pytest.approx(-960 / 700, abs=0.1)
    x, y = Frame(frames[0].scan, image_size=(1242, 1080)).Points()[:, :2].T
    assert np.min(y / x) == pytest.approx((960 - 1242) / 700, abs=0.1)


def test_scans_in_other_units_than_their_labels_are_refused(frames):
    kitti_layout.CheckLabelsMeetPoints(frames)
    for frame in frames:
        (kitti_files.ReadScan(frame.scan) * np.float32([100, 100, 100, 1])).tofile(frame.scan)
    with pytest.raises(DataError, match=r"16 of the 16 labelled boxes .* hold no point"):
        kitti_layout.CheckLabelsMeetPoints(frames)


def test_lost_returns_at_the_origin_do_not_count(frames, tmp_path):
    points, seen = frames[0].Points(), _Seen(frames)
    read = _ReadAlone(np.pad(points, [(0, 5000), (0, 0)]), seen, tmp_path)
    np.testing.assert_array_equal(read, points)


def test_training_scans_that_would_be_read_on_two_scales_are_refused(frames):
    def Check(*tops):
        ranges = scan_ranges.Measure([frames[0].Points() * [1, 1, 1, x] for x in tops], SCALES)
        scan_ranges.CheckOneScale("kitti", scan_ranges.ScanRanges(**ranges))

    Check(1, 255, 65535)
    with pytest.raises(DataError, match="scanner's full scale"):
        Check(400, 600)


@pytest.mark.parametrize(("rise", "z_range", "z"), [(0, (-3, 1), -1), (1.8, (-1.3, 2.7), 0.78)])
def test_the_grid_and_the_anchors_follow_the_ground(frames, tmp_path, rise, z_range, z):
    for frame in frames:
        (kitti_files.ReadScan(frame.scan) + np.float32([0, 0, rise, 0])).tofile(frame.scan)
        frame.Companions()[0].write_text(made_up.CALIBRATION.replace("-1 0 1", f"-1 {rise} 1"))
    p = _Derived(tmp_path / "kitti")
    assert (p.task.pillars.z_range, p.task.classes[0].z) == (z_range, z)


def _AddLabel(frames, kind, x, y, floor, size=made_up.SIZES["Car"]):
    length, width, height = size
    line = f"{kind} 0 0 0 500 150 600 250 {height} {width} {length} {-y} {-floor} {x - 0.3} 0\n"
    for frame in frames:
        labels = frame.Companions()[1]
        labels.write_text(labels.read_text() + line)


@pytest.mark.parametrize(("split", "count"), [("train", "6 of the 18"), ("dev", "2 of the 6")])
def test_labels_all_round_the_scanner_are_refused(frames, tmp_path, split, count):
    _AddLabel(frames, "Car", -12, 0, -1.7)
    _AddLabel(frames, "Car", 3, 15, -1.7)

    def Check(overrides=""):
        p = _Derived(tmp_path / "kitti", overrides)
        task = p.task.Set(input=p.input).Instantiate()
        held_out = p.input.Copy().Set(split="dev")
        task.CheckData(task.input if split == "train" else held_out.Instantiate())

    with pytest.raises(DataError, match=f"{count} labelled boxes .* outside the camera's view"):
        Check()
    Check("task.training_scans:None")  # As in an older run.


def test_boxes_that_the_image_cuts_off_and_one_stray_are_accepted(frames):
    _AddLabel(frames, "Car", 10, 9.5, -1.7)
    _AddLabel(frames[:1], "Car", -12, 0, -1.7)
    assert not frames[1].calibration.IsInView(frames[1].objects[1][-1:, :3]).any()
    frames[2].Companions()[1].write_text("")
    kitti_layout.CheckLabelsAreInView(frames)


def test_real_labels_are_in_view(shared):
    scans = sorted((shared / "data/kitti/training/velodyne").iterdir())
    kitti_layout.CheckLabelsAreInView([Frame(path) for path in scans])
    kitti_layout.CheckBoxesFitPoints([Frame(path) for path in scans])


@pytest.mark.parametrize(
    ("count", "overrides", "limit"),
    [(49, "", 100), (129, "", 260), (129, "task.max_boxes_per_class:7", 7)],
)
def test_the_limit_on_detections_follows_the_fullest_frame(
    frames, tmp_path, count, overrides, limit
):
    for number in range(count):  # The frame has one pedestrian already.
        _AddLabel(frames[1:2], "Pedestrian", 20 + number // 10, number % 10, -1.7)
    assert _Derived(tmp_path / "kitti", overrides).task.max_boxes_per_class == limit


@pytest.mark.parametrize(("used", "mark"), [([2, 2], None), ([0, 3], True)])
def test_a_scan_with_a_full_class_is_marked_as_truncated(used, mark):
    mask = np.float32([np.arange(3) < np.array(used)[:, None]])
    outputs = {"boxes": np.ones((1, 2, 3, 7)), "scores": mask, "mask": mask}
    handler = ScanHandler(["Car", "Cyclist"], None, None, SCALES, None)
    (line,) = handler.Predict([(np.zeros((1, 4)), None)], lambda *_, **__: outputs)
    assert (len(line["detections"]), line.get("truncated")) == (sum(used), mark)


def _Grid(p):
    return [p.task.pillars.Get(key) for key in ("x_range", "y_range", "z_range")]


TINY_GRID = [(0, 51.2), (-25.6, 25.6), (-3, 1)]


@pytest.mark.parametrize(
    ("place", "axis", "span"),
    [
        ((67, 0, -1.7), 0, (0, 70.4)),  # Its corners reach 69.1 m, and 8 pillars are 3.2 m.
        ((45, -30, -1.7), 1, (-35.2, 25.6)),
        ((48, 0, 1.6), 2, (-3, 3.5)),  # Its roof is at 3.1 m.
    ],
)
def test_the_grid_is_widened_to_the_boxes(frames, tmp_path, place, axis, span):
    _AddLabel(frames, "Car", *place)
    expected = [span if number == axis else own for number, own in enumerate(TINY_GRID)]
    assert _Grid(_Derived(tmp_path / "kitti")) == expected
    assert _Grid(_Derived(tmp_path / "kitti", "task.widen_grid:False")) == TINY_GRID


def test_a_few_far_boxes_or_those_of_another_type_leave_the_grid_alone(frames, tmp_path, caplog):
    _AddLabel(frames[:1], "Car", 67, 0, -1.7)
    _AddLabel(frames, "Tram", 67, 0, -1.7)
    p = _Derived(tmp_path / "kitti", "task.more_classes:[]")
    assert _Grid(p) == TINY_GRID
    task = p.Instantiate().GetTask()
    with caplog.at_level(logging.INFO, "lingo"):
        task.CheckData(task.input)
    assert "Car: 1 of 7 boxes lie outside task.pillars.x_range" in caplog.text


def test_boxes_beyond_any_scanner_are_refused_unless_the_range_is_set(frames, tmp_path):
    _AddLabel(frames, "Car", 900, 0, -1.7)
    with pytest.raises(DataError, match=r"3 of the 9 .* Car lie outside task.pillars.x_range"):
        _Derived(tmp_path / "kitti")
    assert _Grid(_Derived(tmp_path / "kitti", "task.pillars.x_range:(0,20)"))[0] == (0, 20)


@pytest.mark.parametrize("model", ["car.kitti.Pillars", "car.kitti.PillarsTiny"])
def test_real_frames_keep_the_published_grid(shared, model):
    derived = _Derived(shared / "data/kitti", model=model)
    assert _Grid(derived) == _Grid(model_registry.GetParams(model, "Train"))
    assert derived.input.class_names == ["Car", "Pedestrian", "Cyclist"]


def test_the_classes_follow_labels_that_are_not_kittis_own(frames, tmp_path):
    def Classes(overrides=""):
        return _Derived(tmp_path / "kitti", overrides).input.class_names

    def Replace(companion, old, new):
        for path in (frame.Companions()[companion] for frame in frames):
            path.write_text(path.read_text().replace(old, new))

    usual = ["Car", "Pedestrian", "Cyclist"]
    _AddLabel(frames, "Truck", 25, 4, -1.7, size=(10, 2.6, 3.2))
    assert Classes() == [*usual, "Truck"]
    assert _Derived(tmp_path / "kitti").task.classes[3].size == (10, 2.6, 3.2)
    Replace(0, "700", "721.5377")
    assert Classes() == usual
    Replace(1, "Car ", "Vehicle ")
    assert Classes() == ["Pedestrian", "Cyclist", "Truck", "Vehicle"]
    assert Classes("task.classes[0].name:Vehicle") == ["Vehicle", *usual[1:], "Truck"]
    assert Classes("task.more_classes:[]") == usual


def test_the_summary_names_the_types_that_are_not_detected_and_how_to_add_one(frames, tmp_path):
    _AddLabel(frames, "Truck", 25, 4, -1.7, size=(10, 2.6, 3.2))
    summary = _Derived(tmp_path / "kitti", "task.more_classes:[]").input.Instantiate().Summary()
    assert "are not detected: truck." in summary and "task.more_classes:[truck]" in summary
    p = _Derived(tmp_path / "kitti", "task.more_classes:[truck]")
    *_, truck = p.task.classes
    assert (truck.name, truck.size, truck.z, truck.match_iou) == (
        "truck",
        (10, 2.6, 3.2),
        -0.1,
        0.5,
    )
    assert "not detected" not in p.input.Instantiate().Summary()
    with pytest.raises(DataError, match="more_classes has Lorry, but no training frame"):
        _Derived(tmp_path / "kitti", "task.more_classes:[Lorry]")


def test_the_tracking_benchmarks_calibration_is_read(frames):
    text = made_up.CALIBRATION.replace("R0_rect:", "R_rect").replace("_to_cam:", "_cam")
    points = frames[0].Points()
    frames[0].Companions()[0].write_text(text)
    np.testing.assert_array_equal(Frame(frames[0].scan).Points(), points)


@pytest.mark.parametrize(
    ("column", "change", "fault"),
    [(12, -0.8, "and not its centre"), (14, np.pi / 2, "turned by a right angle")],
)
def test_boxes_in_another_convention_are_refused(tmp_path, column, change, fault):
    made_up.Write(tmp_path, frames=7)
    for path in (tmp_path / "training/label_2").iterdir():
        rows = [line.split() for line in path.read_text().splitlines()[1:]]
        for row in rows:
            row[column] = str(float(row[column]) + change)
        path.write_text("".join(" ".join(row) + "\n" for row in rows))
    p = _Derived(tmp_path)
    task = p.task.Set(input=p.input).Instantiate()
    with pytest.raises(DataError, match=fault):
        task.CheckData(task.input)


def test_objects_that_share_their_anchors_are_refused(frames, tmp_path):
    for y in np.arange(-2, 2, 0.5):
        _AddLabel(frames, "Cone", 12, y, -1.7, size=(0.3, 0.3, 0.7))

    def Check(overrides):
        p = _Derived(tmp_path / "kitti", overrides)
        task = p.task.Set(input=p.input).Instantiate()
        task.CheckData(task.input)

    with pytest.raises(DataError, match=r"9 of 24 objects of the class Cone .* 0\.8 m apart"):
        Check("")
    Check("task.pillars.pillar_size=0.2")


def test_the_only_frame_of_a_class_is_not_held_out(frames, tmp_path):
    (tmp_path / "kitti/train.txt").unlink()
    (tmp_path / "kitti/val.txt").unlink()
    _AddLabel(frames[:1], "Bus", 12, 0, -1.7)
    for seed in range(4):
        p = _Derived(tmp_path / "kitti", f"input.dev_share=0.5;input.split_seed={seed}")
        assert "Bus" in p.input.class_names
