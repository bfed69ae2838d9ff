import numpy as np
import pytest
from PIL import Image

from lingo.core.params import text
from lingo.core.params.settings import OverrideUsage, Setting
from lingo.errors import DataError
from lingo.tasks.car import geometry, kitti_files, kitti_layout
from lingo.tasks.car.augmentation import Augmentation, Scene
from lingo.tasks.car.kitti_input import KittiInput
from lingo.tasks.car.kitti_layout import Frame
from tests.tasks import catalogues
from tests.tasks.car import made_up

STILL = {"paste": {}, "flip": False}
STILL |= dict.fromkeys(["object_degrees", "object_shift", "degrees", "zoom", "shift"], 0.0)
STILL |= {"pitch": 0.0, "roll": 0.0}


@pytest.fixture
def data(tmp_path):
    return made_up.Write(tmp_path / "my kitti")


def _Names(root):
    sets = catalogues.Sets(KittiInput, root)
    return {split: [int(frame.name) for frame in frames] for split, frames in sets.items()}


def _Counts(scene):
    return geometry.IsWithinBBox3D(scene.points[:, :3], scene.boxes).sum(0)


def test_labels_and_points_meet_in_the_scans_frame(data):
    frame = Frame(data / "training/velodyne/000001.bin")
    scene = Scene(frame.Points(), *frame.objects)
    assert scene.types.tolist() == ["car", "car", "pedestrian", "cyclist"]
    np.testing.assert_allclose(scene.boxes[0], [10, -2.5, -0.95, 3.9, 1.6, 1.5, 0.1])
    assert _Counts(scene).tolist() == [100] * 4
    x, y = scene.points[:, :2].T
    assert (abs(y) < x).all() and len(x) > 500


def test_real_frames_turn_back_into_their_labels(shared):
    scans = shared / "data/kitti/training/velodyne"
    frame = Frame(scans / "000000.bin")
    points = kitti_files.ReadScan(frame.scan)[:, :3]
    seen = geometry.TransformPoints(points, frame.calibration.scan_to_camera)
    assert geometry.IsWithinBBox3D(seen, frame.labels.boxes).sum() == 376
    assert frame.calibration.image_size == (1224, 370)

    frame = Frame(scans / "000008.bin")
    cars, results = (
        frame.labels[frame.labels.Are("Car")],
        frame.calibration.Results(*frame.objects, np.ones(6)),
    )
    np.testing.assert_allclose(results.values[:, 7:14], cars.values[:, 7:14], atol=1e-3)
    np.testing.assert_allclose(results.image_boxes, cars.image_boxes, atol=3)
    np.testing.assert_allclose(results.alpha, cars.alpha, atol=0.05)


def test_results_leave_out_what_the_camera_cannot_see(data):
    calibration = Frame(data / "training/velodyne/000000.bin").calibration
    boxes = np.array([[x, y, -1, 4, 2, 2, 0] for x, y in [(12.3, 0), (-9, 0), (5, 30)]])
    (row,) = calibration.Results(np.array(["Car"] * 3), boxes, np.array([0.5, 1, 1])).values
    np.testing.assert_allclose(
        row, [-1, -1, -1.5708, 550, 180, 690, 320, 2, 2, 4, 0, 2, 12, -1.5708, 0.5]
    )


def test_the_lists_split_the_frames(data, monkeypatch):
    assert _Names(data) == {"train": [0, 1, 2], "dev": [3]} and not catalogues.Notes(
        KittiInput, data
    )
    (data / "train.txt").unlink()
    (data / "val.txt").write_text("1\r\n\r\n2\r\n", "utf-8-sig")
    assert _Names(data) == {"train": [0, 3], "dev": [1, 2]}
    (data / "val.txt").write_text("000001\n000777\n")
    assert _Names(data) == {"train": [0, 2, 3], "dev": [1]}
    (data / "val.txt").write_text("000001\n000777\n000778\n")
    assert _Names(data) == {"train": [0, 1, 2, 3]}
    assert "names 3 frames, of which 1 have a scan. That is too few" in catalogues.Notes(
        KittiInput, data
    )
    assert "the training frames are scored as `fit`" in catalogues.Notes(KittiInput, data)
    monkeypatch.setattr(kitti_layout, "FEWEST_TO_SPLIT", 3)
    (data / "val.txt").write_text("000001\n000888\n000889\n")
    assert _Names(data) == {"train": [0, 2, 3], "dev": [1]} and "left out" in catalogues.Notes(
        KittiInput, data
    )
    assert _Names(data / "training") == {"train": [0, 1, 2, 3]}


def test_all_faults_are_named_before_training(data):
    files = data / "training"
    (files / "velodyne/000000.bin").write_bytes(bytes(100))
    (files / "velodyne/._000001.bin").write_bytes(b"clutter")
    (files / "calib/000001.txt").unlink()
    (files / "calib/000002.txt").write_text(made_up.CALIBRATION.replace(" -0.3", ""))
    (files / "calib/000003.txt").write_text(made_up.CALIBRATION.replace("P2", "P1"))
    (files / "label_2/000003.txt").write_text("\nCar 0 0\n")
    with pytest.raises(DataError, match="has 5 faults") as raised:
        _Names(data)
    for phrase in [
        "000000.bin has 100 bytes",
        "000001.bin has no calibration: there is no",
        "calib/000002.txt, line 3: Tr_velo_to_cam has 11 numbers",
        "calib/000003.txt has no line for P2",
        "label_2/000003.txt, line 2: it has 3 fields",
    ]:
        assert phrase in str(raised.value)
    with pytest.raises(DataError, match=r"has no frames.*velodyne"):
        _Names(files / "calib")


def test_degrees_and_sizes_in_another_order_are_refused(tmp_path):
    path, car = tmp_path / "a.txt", "Car 0 0 0 0 0 50 50 1.5 1.6 4 0 1.7 10"
    path.write_text(f"{car} -7.8\nCar -1 -1 -10 0 0 50 50 -1 -1 -1 -1000 -1000 -1000 -1000\n")
    assert len(kitti_files.ReadObjects(path)) == 2
    path.write_text(f"{car} 0\n{car} -90\n")
    with pytest.raises(DataError, match=r"line 2: rotation_y is -90\. Give radians"):
        kitti_files.ReadObjects(path)
    path.write_text(f"{car} 0".replace("1.5 1.6 4", "4 1.6 1.5"))
    with pytest.raises(DataError, match=r"line 1: this car is 4 m high and 1\.5 m long"):
        kitti_files.ReadObjects(path)


def test_a_scan_loses_its_lost_returns_and_has_a_limit(tmp_path):
    np.float32([[1, 2, 3, 4], [np.nan, 0, 0, 0]]).tofile(path := tmp_path / "scan.bin")
    assert kitti_files.ReadScan(path).tolist() == [[1, 2, 3, 4]]
    with path.open("wb") as file:
        file.truncate(16 * (kitti_files.MAX_POINTS + 1))
    with pytest.raises(DataError, match="over the limit"):
        kitti_files.ReadScan(path)


@pytest.mark.parametrize("dtypes", [("<f8", "<f8"), ("<f4", "<f8"), ("<f4", ">f4")])
def test_a_scan_of_other_floats_is_refused(tmp_path, dtypes):
    points = np.random.default_rng(0).uniform(-50, 50, [200, 4])
    points.astype(dtypes[0]).astype(dtypes[1]).tofile(path := tmp_path / "scan.bin")
    with pytest.raises(DataError, match="little-endian float32"):
        kitti_files.ReadScan(path)


def test_an_image_sets_the_view(data):
    (data / "training/image_2").mkdir()
    Image.new("L", (620, 375)).save(data / "training/image_2/000000.png")
    assert (Frame(data / "training/velodyne/000000.bin").Points()[:, 1] > 0).all()


@pytest.mark.parametrize("name", STILL)
def test_each_augmentation_acts_and_keeps_points_in_their_boxes(data, name):
    frame = Frame(data / "training/velodyne/000000.bin")
    scene = Scene(frame.Points(), *frame.objects)
    scene = scene._replace(points=scene.points[scene.points[:, 2] > made_up.GROUND])
    elsewhere = Scene(
        scene.points + np.float32([20, 0, 0, 0]), scene.types, scene.boxes + 20 * np.eye(7)[0]
    )
    settings = STILL | {name: Augmentation.Params().Get(name)}
    augment = Augmentation.Params(**settings).Instantiate()
    cutouts, random = augment.Cutouts([scene, elsewhere]), np.random.default_rng(0)
    draws = [augment.Apply(scene, cutouts, random) for _ in range(4)]
    assert any(x.boxes.shape != (4, 7) or abs(x.boxes - scene.boxes).max() > 0.01 for x in draws)
    for changed in draws:
        if name in ("pitch", "roll"):  # A box stays level, so its object's corners tilt out of it.
            sizes = changed.boxes[:, 3:6]
            sizes += sizes.max(1, keepdims=True) * np.radians(settings[name])
        assert _Counts(changed).tolist() == [100] * (7 if name == "paste" else 4)


def test_an_override_of_the_augmentation_is_not_refused_as_unused(data):
    p, usage = KittiInput.Params(name="input", data_dir=str(data)), OverrideUsage()
    text.Override(p, Setting("augment.zoom", "0.2"), usage)
    assert not usage.used
    p.Instantiate()
    assert usage.used


def test_a_stream_resumes_anywhere_and_evaluation_sees_plain_frames(data):
    (data / "training/label_2/000001.txt").write_text("")
    generator = KittiInput.Params(data_dir=str(data)).Instantiate()
    first, later = (list(generator.Stream(at, False).take(3).as_numpy_iterator()) for at in (0, 4))
    assert first[2][0] == later[0][0] == 6
    for key, value in first[2][1].items():
        np.testing.assert_array_equal(later[0][1][key], value)
    (_, pair), (end, last) = generator.Stream(0, once=True).as_numpy_iterator()
    assert end == 3 and pair["types"][1].tolist() == [b""] * 4
    np.testing.assert_array_equal(last["points"][0], generator.frames["000002"].Points())

    generator.frames["000000"].scan.write_bytes(b"cut")
    with pytest.raises(DataError, match="has 3 bytes"), generator.ExplainingErrors():
        list(generator.Stream(0, once=True))


def test_the_frames_of_a_test_list_are_not_trained_on(data):
    (data / "train.txt").rename(data / "test.txt")
    with pytest.raises(DataError, match=r"test\.txt is not read"):
        _Names(data)
