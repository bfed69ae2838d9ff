import json
import math
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingo.commands import score_detections as score
from lingo.errors import DataError
from lingo.tasks.car import geometry, kitti_files, kitti_scores
from lingo.tasks.car.kitti_files import Objects

CAR = "Car 0 0 0.5 100 100 200 200 1.5 1.6 4 2 1.7 20 0.3"


def _Overlaps(labels, results, view):
    """The IoUs, and the shares of each detection that each object covers."""
    if view != "2d":
        common, a, b = geometry.Overlap(
            labels.boxes[:, None], results.boxes, from_above=view == "bev"
        )
    else:
        (l1, t1, r1, b1), (l2, t2, r2, b2) = labels.image_boxes.T[..., None], results.image_boxes.T
        common = (np.minimum(r1, r2) - np.maximum(l1, l2)).clip(0)
        common = common * (np.minimum(b1, b2) - np.maximum(t1, t2)).clip(0)
        a, b = (r1 - l1) * (b1 - t1), (r2 - l2) * (b2 - t2)
    return common / (a + b - common), common / b


def _Plainly(frames, name, difficulty):
    """The protocol one box at a time: the precision and the orientation similarity."""
    height, occlusion, truncation = [(40, 0, 0.15), (25, 1, 0.3), (25, 2, 0.5)][difficulty]
    need = 0.7 if name == "Car" else 0.5
    neighbour = {"Car": "Van", "Pedestrian": "Person_sitting"}.get(name)

    def Counts(kind, row):
        return (
            kind == name
            and row[6] - row[4] > height
            and row[1] <= occlusion
            and row[0] <= truncation
        )

    def Pass(threshold):
        hits, wrong = [], 0
        for labels, results, iou, cover in frames:
            small = results.heights_in_pixels < height
            free = [j for j, kind in enumerate(results.types) if kind == name or small[j]]
            free = [j for j in free if threshold is None or results.scores[j] >= threshold]
            for i, (kind, row) in enumerate(zip(labels.types, labels.values, strict=True)):
                near = [j for j in free if kind in (name, neighbour) and iou[i, j] > need]
                if near:
                    liking = results.scores if threshold is None else np.where(small, 0, iou[i])
                    free.remove(j := max(near, key=liking.__getitem__))
                    if Counts(kind, row) and not small[j]:
                        hits.append((results.scores[j], row[2] - results.alpha[j]))
            regions = cover[labels.types == "DontCare"]
            wrong += sum(not small[j] and not (regions[:, j] > need).any() for j in free)
        return hits, wrong

    total = sum(sum(map(Counts, labels.types, labels.values)) for labels, *_ in frames)
    scores, curves, step, target = (
        sorted(s for s, _ in Pass(None)[0])[::-1],
        np.zeros((2, 41)),
        0,
        0,
    )
    for i, threshold in enumerate(scores):
        if i == len(scores) - 1 or (i + 2) / total - target >= target - (i + 1) / total:
            hits, wrong = Pass(threshold)
            right = len(hits), sum((1 + math.cos(error)) / 2 for _, error in hits)
            curves[:, step] = np.divide(right, max(len(hits) + wrong, 1))
            step, target = step + 1, target + 1 / 40
    return np.array([[curve[i:].max() for i in range(41)] for curve in curves])


def _Crowd(random):
    """Objects of all kinds on top of each other, at the limits, with tied scores and twins."""
    kinds = ["Car", "Car", "Van", "Pedestrian", "Person_sitting", "Cyclist", "DontCare", "Truck"]

    def Draw(count, kinds):
        rows = []
        for spot in random.integers(0, 3, count):
            left, height = (
                60 * spot + random.integers(0, 12),
                random.choice([24, 25, 26, 40, 41, 44]),
            )
            limits = random.choice([0, 0, 0.15, 0.3, 0.5, 0.6]), random.choice([0, 0, 0, 1, 2, 3])
            place = random.normal((5 * spot, 1.7, 20, 0), (0.2, 0.1, 0.1, 0.05))
            image_box = [left, 100, left + 50, 100 + height]
            rows.append(
                [*limits, random.normal(), *image_box, 1.5, 1.6, 4, *place, random.integers(-3, 30)]
            )
        return Objects(random.choice(kinds, count), np.reshape(rows, (-1, 15)))

    labels, results = Draw(random.integers(0, 14), kinds), Draw(random.integers(0, 12), kinds[:6])
    labels.values[labels.types == "DontCare", 7:14] = [-1, -1, -1, -1000, -1000, -1000, -10]
    return labels, results


def test_every_class_and_view_agrees_with_the_protocol_one_box_at_a_time():
    random = np.random.default_rng(0)
    labels, results = zip(*(_Crowd(random) for _ in range(60)), strict=True)
    scores = kitti_scores.Score(labels, results)
    assert scores.objects["car/hard"] > 41 > scores.objects["car/easy"]
    for view in ("2d", "bev", "3d"):
        frames = [(a, b, *_Overlaps(a, b, view)) for a, b in zip(labels, results, strict=True)]
        for name in ("Car", "Pedestrian", "Cyclist"):
            expected = np.array([_Plainly(frames, name, difficulty) for difficulty in range(3)])
            assert 0 < expected[2, 0].mean() < 1
            np.testing.assert_allclose(scores.curves[f"{name.lower()}/{view}"], expected[:, 0])
            if view == "2d":
                np.testing.assert_allclose(scores.curves[f"{name.lower()}/aos"], expected[:, 1])


@pytest.fixture
def run(tmp_path, capsys):
    """`run(labels, results)` writes a file for each text, and gives the status and the output."""

    def Run(labels, results, *flags, encoding="utf-8"):
        for folder, texts in (("labels", labels), ("results", results)):
            (tmp_path / folder).mkdir(exist_ok=True)
            for frame, text in enumerate(texts):
                (tmp_path / folder / f"{frame:06d}.txt").write_text(text, encoding)
        status = score.main([str(tmp_path / "labels"), str(tmp_path / "results"), *flags])
        out, err = capsys.readouterr()
        return status, err if status else json.loads(out.splitlines()[-1])

    return Run


def test_another_encoding_is_read_only_when_it_is_named(run):
    files = [CAR] * 2, [f"{CAR} 0.9"] * 2
    assert run(*files, "--encoding=utf-16", encoding="utf-16") == run(*files)
    status, message = run(*files, encoding="utf-16")
    assert status == 2 and "000000.txt, line 1: " in message and "--encoding=utf-16" in message


def test_curves_replace_only_earlier_curves(run, tmp_path):
    flag, plot = f"--output_dir={tmp_path}/out", tmp_path / "out/curves.png"
    for _ in range(2):
        assert run([CAR], [f"{CAR} 1"], flag)[0] == 0
    plot.write_text("my own plot")
    status, message = run([CAR], [f"{CAR} 1"], flag)
    assert status == 2 and f"would overwrite {plot}" in message
    assert plot.read_text() == "my own plot"


def test_perfect_boxes_score_100_on_the_frames_that_have_a_result(run, caplog):
    results = [f"\ufeff\r\n{CAR.lower()} {100 + i} \r\n\r\n" for i in range(41)]
    _, figures = run([CAR] * 60, results)
    assert len(figures) == 3 * 6 * 3 * 2 and not caplog.text
    for key, figure in figures.items():
        assert figure == pytest.approx(100 if key.startswith("car/") else 0), key


def test_an_empty_result_misses_its_objects_and_few_objects_bring_a_warning(run, caplog):
    _, figures = run([CAR] * 6, [f"{CAR} 0.9"] * 5 + [""])
    assert figures["car/3d/easy/r40"] == pytest.approx(100 * 4 / 40)
    assert figures["car/3d/easy/r11"] == pytest.approx(100 * 2 / 11)
    assert "Too few objects" in caplog.text and "car/easy has 6" in caplog.text


def test_a_detector_of_image_boxes_has_no_other_scores(run, caplog):
    flat = "Car -1 -1 -10 100 100 200 200 -1 -1 -1 -1000 -1000 -1000 -10 0.9"
    _, figures = run([CAR] * 41, [f"{flat}\n{flat.replace('Car', 'Vehicle')}"] * 41)
    assert (figures["car/2d/easy/r40"], figures["car/bev/easy/r40"]) == (100, 0)
    assert "car/aos/easy/r40" not in figures and "Vehicle are not scored" in caplog.text


def test_detections_without_image_boxes_score_0_and_a_warning_says_why(run, caplog):
    _, figures = run([CAR] * 41, [f"{CAR.replace('100 100 200 200', '0 0 0 0')} 0.9"] * 41)
    assert figures["car/3d/hard/r40"] == 0
    assert "Every Car detection is under 25 pixels high" in caplog.text


def test_all_faults_are_named_with_file_and_line(run):
    labels = [f"{CAR}\n\n{CAR[:-4]}", CAR, CAR]
    status, message = run(labels, ["", CAR, f"{CAR} 0,9", ""])
    assert status == 2
    for phrase in [
        "labels/000000.txt, line 3: it has 14 fields",
        "results/000001.txt, line 1: it has 15 fields, but a result has 16",
        "results/000002.txt, line 1: score has '0,9'",
        "results/000003.txt has no labels",
    ]:
        assert phrase in message


def test_a_folder_without_results_is_refused(run):
    status, message = run([CAR], [])
    assert status == 2 and "has no result files" in message


@given(st.lists(st.lists(st.sampled_from(["1", "-2.5e1", "nan", "x"]), min_size=13, max_size=17)))
def test_a_file_is_read_back_as_written_or_refused(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "objects.txt"
    path.write_text("\n".join(" ".join(words) for words in lines))
    if any(len(words) not in (15, 16) or {"nan", "x"} & set(words[1:]) for words in lines):
        with pytest.raises(DataError, match=r"objects\.txt, line \d"):
            kitti_files.ReadObjects(path)
    else:
        path.write_text((objects := kitti_files.ReadObjects(path)).ToText())
        assert len(objects) == len(lines)
        np.testing.assert_array_equal(kitti_files.ReadObjects(path).values, objects.values)


@pytest.mark.slow
def test_point_gnn_gets_its_published_curves_without_tensorflow(shared, tmp_path):
    kitti = shared / "data" / "kitti"
    for path in (kitti / "label_2.tar.gz", kitti / "pointgnn_val" / "detections.tar.gz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
    script = "import sys; sys.modules['tensorflow'] = None; import runpy; "
    script += "runpy.run_module('lingo.tasks.car.score', run_name='__main__')"
    command = [sys.executable, "-c", script, tmp_path, tmp_path, f"--output_dir={tmp_path}/out"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    figures = json.loads(done.stdout.splitlines()[-1])
    assert figures["car/3d/moderate/r40"] == pytest.approx(82.295, abs=1e-3)
    assert figures["car/bev/hard/r11"] == pytest.approx(87.156, abs=1e-3)
    names = {"2d": "detection_AP", "bev": "detection_BEV_AP", "3d": "detection_3D_AP"}
    names |= {"aos": "orientation_AOS", "bev_ahs": "orientation_BEV_AHS"}
    for ours, theirs in (names | {"3d_ahs": "orientation_3D_AHS"}).items():
        published = kitti / "pointgnn_val" / "curves" / f"car_{theirs}.txt"
        assert (tmp_path / "out" / f"car_{ours}.txt").read_text() == published.read_text()
    assert (tmp_path / "out" / "curves.png").exists()


@pytest.mark.parametrize("name", ["Fußgänger", "Truck"])
def test_a_class_of_ones_own_is_scored(run, name):
    own = CAR.replace("Car", name)
    _, figures = run([own] * 41, [f"{own} {100 + i}" for i in range(41)])
    assert figures[f"{name.lower()}/3d/moderate/r40"] == pytest.approx(100)


def test_results_that_lack_a_few_frames_are_refused(tmp_path):
    labels, results = tmp_path / "training/label_2", tmp_path / "results"
    for folder, count, line in ((labels, 20, CAR), (results, 9, f"{CAR} 0.9")):
        folder.mkdir(parents=True)
        for number in range(count):
            (folder / f"{number:06}.txt").write_text(line)
    assert len(score.ReadFrames(labels, results)[0]) == 9
    (tmp_path / "val.txt").write_text("".join(f"{number:06}\n" for number in range(10)))
    with pytest.raises(DataError, match=r"1 of the 10 frames in .*val.txt have no .* as 000009"):
        score.ReadFrames(labels, results)
    for number in range(9, 18):
        (results / f"{number:06}.txt").touch()
    with pytest.raises(DataError, match=r"2 of the 20 frames in .*label_2 have no"):
        score.ReadFrames(labels, results)


def test_results_that_lack_the_frames_with_few_objects_are_refused(tmp_path):
    labels, results = tmp_path / "labels", tmp_path / "results"
    for folder, count, line in ((labels, 60, CAR), (results, 30, f"{CAR} 0.9")):
        folder.mkdir()
        for number in range(count):
            (folder / f"{number:06}.txt").write_text(line)
    assert len(score.ReadFrames(labels, results)[0]) == 30
    for number in range(36, 60):
        (labels / f"{number:06}.txt").write_text(CAR.replace("Car", "Tram"))
    with pytest.raises(DataError, match=r"30 frames .*000030.txt. They have 0.2 .* others 1, "):
        score.ReadFrames(labels, results)
    (tmp_path / "val.txt").write_text("".join(f"{number:06}\n" for number in range(30)))
    assert len(score.ReadFrames(labels, results)[0]) == 30
    (tmp_path / "val.txt").unlink()
    (results / "000000.txt").write_text("")  # This detector writes a file for every frame.
    assert len(score.ReadFrames(labels, results)[0]) == 30
