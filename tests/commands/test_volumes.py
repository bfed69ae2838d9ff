"""Whole sessions on volumes, from the config files in docs/guides/volumes.md."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pytest

from tests.docs import pages
from tests.tasks.volume import made_up

TRAIN, TUNE = pages.Blocks("volumes.md", "toml")
SMALL = (
    "--model_params_override=task.network.dims:[8,8]; train.learning_rate:0.02; "
    "task.network.block_tpl.norm_tpl.decay:0.6"
)


def Lines(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.fixture(scope="module")
def study(main, tmp_path_factory):
    """A folder with train.toml and its finished run, and that run's result."""
    folder = tmp_path_factory.mktemp("study")
    names = {"labels": {"0": "background", "2": "Niere: größer", "7": "肝 v. 2/3"}}
    (made_up.Write(folder / "data") / "dataset.json").write_text(json.dumps(names))
    (folder / "train.toml").write_text(TRAIN)
    often = "--model_params_override=train.eval_interval_steps:25"
    return folder, main(f"--config={folder}/train.toml", SMALL, often, "--max_steps=50").result


def test_it_learns_and_records_what_it_took_from_the_data(study):
    folder, result = study
    assert min(result["decoder_dev"][key] for key in ("dice", "dice_2", "dice_肝 v. 2/3")) > 0.9
    assert {
        "input.label_values : [0, 2, 7]",
        "input.spacing : (2.0, 1.0, 1.0)",
        "input.patch_shape : (8, 16, 14)",
        "task.network.strides : [(1, 2, 2)]",
    } <= set((folder / "runs/first/control/params.txt").read_text().splitlines())
    pictures = sorted(x.name for x in (folder / "runs/first/decoder_dev").glob("*.png"))
    assert pictures == ["overlay-00000025.png", "overlay-00000050.png"]
    assert result["best_step"] in (25, 50)


def test_predictions_never_replace_the_ground_truth(main, study, tmp_path):
    made_up.Save(tmp_path / "images/a.nii.gz", made_up.Arrays(0)[0])
    made_up.Save(tmp_path / "images/b.nii.gz", made_up.Arrays(1)[0])
    truth = made_up.Save(tmp_path / "labels/b.nii.gz", made_up.Arrays(1)[1])
    content = truth.read_bytes()
    flags = [f"--logdir={study[0]}/runs/first", "--mode=predict", f"--inputs={tmp_path}/images"]
    main(*flags, f"--output_dir={truth.parent}", status=2).Says(f"would overwrite {truth}")
    assert {path: path.read_bytes() for path in truth.parent.iterdir()} == {truth: content}
    for _ in range(2):
        lines = Lines(main(*flags, f"--output_dir={tmp_path}/out"))
        assert [Path(line["output"]).name for line in lines] == ["a.nii.gz", "b.nii.gz"]


def test_predictions_lie_over_the_originals_and_are_what_was_scored(main, study, tmp_path):
    run = shutil.copytree(study[0] / "runs/first", tmp_path / "moved")
    row = next(csv.DictReader((run / "decoder_dev/cases.csv").read_text().splitlines()))
    image, labels = made_up.Arrays(int(row["case"][-1]))
    upright = nibabel.as_closest_canonical(nibabel.Nifti1Image(image, made_up.AFFINE))
    fine, fine_labels = made_up.Arrays(9, (33, 27, 25))
    sources = [
        made_up.Save(tmp_path / "new/a.nii.gz", image),
        made_up.Save(tmp_path / "new/b.nii", upright.get_fdata()[..., None], upright.affine),
        made_up.Save(tmp_path / "new/c.nii.gz", fine, made_up.AFFINE / [2, 2, 3, 1]),
    ]
    made_up.Save(tmp_path / "new/bad.nii.gz", np.stack([image] * 2, 3))
    flags = [f"--logdir={run}", "--mode=predict", f"--output_dir={tmp_path}/out"]
    outcome = main(*flags, f"--inputs={tmp_path}/new/bad.nii.gz", status=2)
    outcome.Says("Case bad", "has 2 channel(s)")
    more = "task.write_probs:true; task.feature_maps:[down_1]; task.feature_channels:[0,5]"
    lines = Lines(
        main(*flags, f"--model_params_override={more}", *(f"--inputs={x}" for x in sources))
    )

    for source, line in zip(map(nibabel.load, sources), lines, strict=True):
        files = [nibabel.load(line[key]) for key in ("output", "probs", "down_1")]
        assert [x.shape for x in files] == [source.shape, *((*source.shape[:3], n) for n in (3, 2))]
        assert all(np.array_equal(x.affine, source.affine) for x in files)
        probs = files[1].get_fdata()
        np.testing.assert_allclose(probs.sum(axis=3), 1, atol=1e-5)
        likeliest = np.take(made_up.LABELS, probs.argmax(axis=3))
        np.testing.assert_array_equal(likeliest, np.squeeze(files[0].dataobj))
    a, b, c = (nibabel.load(tmp_path / f"out/{name}.nii.gz") for name in "abc")
    found, truth = a.get_fdata() == 2, labels == 2
    assert float(row["dice"]) == round(2 * (found & truth).sum() / (found.sum() + truth.sum()), 4)
    assert lines[0]["label_names"] == {"2": "Niere: größer", "7": "肝 v. 2/3"}
    assert lines[0]["millilitres"]["2"] == pytest.approx(found.sum() * 2 / 1000)
    np.testing.assert_array_equal(nibabel.as_closest_canonical(a).dataobj, b.dataobj[..., 0])
    assert (c.get_fdata() == fine_labels).mean() > 0.95


def Script(export, source, target):
    """The labels that the manual's script writes."""
    pages.RunWithoutTensorFlow("volumes.md", "onnxruntime", target.parent, export, source, target)
    return nibabel.load(target, mmap=False)


@pytest.mark.slow
def test_the_manuals_script_labels_as_predict_does_or_stops(main, study, tmp_path, capfd):
    run = shutil.copytree(study[0] / "runs/first", tmp_path / "run")
    main(f"--logdir={run}", "--mode=write_inference_graph", "--export_format=onnx")
    about = json.loads((run / "export/model.json").read_text("utf-8"))
    assert about["class_names"] == ["0", "Niere: größer", "肝 v. 2/3"]
    # At the run's spacing, it is larger than a window along two axes and smaller along one.
    image, _ = made_up.Arrays(9, (41, 11, 25))
    image[3, 3, 3] = 100
    source = made_up.Save(tmp_path / "a.nii.gz", image, made_up.AFFINE / [1.5, 1, 2, 1])
    flags = [f"--logdir={run}", "--mode=predict", f"--output_dir={tmp_path}/out"]
    expected = nibabel.load(Lines(main(*flags, f"--inputs={source}"))[0]["output"])
    found = Script(run / "export", source, tmp_path / "labels.nii")
    assert tuple(np.unique(expected.dataobj)) == made_up.LABELS
    np.testing.assert_array_equal(found.dataobj, expected.dataobj)
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-5)

    for voxels, affine, phrase in (
        (np.pad(made_up.Arrays(9)[0], 1), made_up.AFFINE, "Cut off the padding"),
        (image, made_up.AFFINE * [10, 10, 10, 1], "Unusual extent"),
    ):
        with pytest.raises(subprocess.CalledProcessError):
            Script(run / "export", made_up.Save(source, voxels, affine), tmp_path / "labels.nii")
        assert phrase in capfd.readouterr().err


@pytest.mark.slow
def test_another_file_warm_starts_on_other_channels_and_masks_and_predicts(main, study):
    folder = study[0]
    made_up.WriteTable(folder / "clinic")
    (folder / "tune.toml").write_text(TUNE)
    config = f"--config={folder}/tune.toml"
    outcome = main(config, SMALL, "--max_steps=2").Says("Loaded from", "start afresh")
    assert (outcome.result["start_step"], outcome.result["step"]) == (0, 2)
    lines = Lines(main(config, "--mode=predict", SMALL, f"--inputs={folder}/clinic/train.csv"))
    assert [Path(x["output"]) for x in lines] == [
        folder / f"labelled/s{n}.nii.gz" for n in range(4)
    ]
    assert not nibabel.load(lines[0]["output"]).get_fdata()[..., -1].any()
    probs = nibabel.load(lines[0]["probs"]).get_fdata()
    assert (probs[:, :, -1] == [1, 0, 0]).all() and (probs[:, :, -2] > 0).all()


@pytest.mark.slow
def test_deepmedic_resumes_exactly_on_volumes_smaller_than_its_patch_and_exports(new_run, study):
    whole, broken = new_run("volume.hippocampus.DeepMedic"), new_run("volume.hippocampus.DeepMedic")
    words = [
        f"--data_dir={study[0]}/data",
        "task.network.factors:[1,2]; task.network.dims:[[2],[2]]; task.network.joint_dims:[]",
        "input.patch_shape:(10,18,16); train.lr_schedule.total_steps:4; input.batch_size:1",
    ]
    result = whole(*words, "--max_steps=4", "--job=trainer,decoder_test").result
    assert result["decoder_test"]["num_samples"] == 1
    broken(*words, "--max_steps=2", "--job=trainer")
    broken.As(None)("--max_steps=4", "--job=trainer")
    for name, value in whole.Tensors().items():
        np.testing.assert_array_equal(broken.Tensors()[name], value, name)
    whole.As(None)("--mode=write_inference_graph", "--export_format=onnx", "--int8")
    assert (whole.path / "export/model.int8.onnx").exists()


def test_bad_data_stops_the_command_before_training(new_run, tmp_path):
    path = made_up.Save(made_up.Write(tmp_path) / "labelsTr/case_4.nii.gz", np.zeros([3, 3, 3]))
    run = new_run("volume.own.UNet")
    run(f"--data_dir={tmp_path}", status=2).Says("Case case_4", path, "shape is 3x3x3")
    run(status=2).Says("--data_dir")
    assert not run.Steps()


@pytest.mark.slow
def test_the_other_network_on_ones_own_data(main, study):
    override = re.search(r"`(task.network:\S+)`", pages.Text("volumes.md"))[1]
    flags = ["--model=volume.own.UNet", f"--data_dir={study[0]}/data", "--mode=inspect_params"]
    lines = main(*flags, f"--model_params_override={override}").out.splitlines()
    assert {"input.margin : 20", "task.window_shape : (8, 16, 16)"} <= set(lines)
