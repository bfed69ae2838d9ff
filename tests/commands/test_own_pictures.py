"""`image.own.Classifier`, from a folder to a finished run."""

import shutil

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SMALL = ["task.extract.stage_dims=[8]", "train.save_interval_steps=50", "--max_steps=100"]
CLASSES = ["bars; 'upright' #1", "полосы"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noisy stripes that run one way or the other, in several sizes and formats."""
    root, rng = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for index in range(80):
        stripes = np.indices([12, 12])[index % 2] // 2 % 2 * 150 + rng.integers(100, size=[12, 12])
        path = root / CLASSES[index % 2] / f"{index}.{['png', 'jpg', 'bmp'][index % 3]}"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.uint8(stripes)).resize([12 if index % 5 else 30] * 2).save(path)
    (root / CLASSES[0] / "notes.txt").write_text("To do")
    return root


@pytest.fixture(scope="module")
def run(new_run, data):
    run = new_run("image.own.Classifier")
    run.outcome = run(f"--data_dir={data}", *SMALL)
    return run


def test_it_learns_and_reports(run):
    result = run.outcome.result
    assert "eval_test" not in result
    assert result["eval_dev"]["accuracy"] == result["decoder_dev"]["macro_f1"] == 1
    run.outcome.Says("notes.txt", "12x12 to 30x30, read as 12x12 grey, in 2 classes")
    for line in run.Lines("decoder_dev", "predictions.jsonl"):
        assert line["prediction"]["label"] == line["key"].split("/")[0]
        assert np.exp(-line["prediction"]["loss"]) == pytest.approx(
            line["prediction"]["probability"]
        )
    assert "полосы,1.0000" in (run.path / "decoder_dev" / "classes.csv").read_text("utf-8")
    assert list((run.path / "decoder_dev").glob("confusion*.png"))
    events = EventAccumulator(str(run.path / "decoder_dev")).Reload()
    assert "| полосы |" in events.Tensors("summary")[-1].tensor_proto.string_val[0].decode()
    assert events.SummaryMetadata("summary").plugin_data.plugin_name == "text"


def test_the_schedule_follows_the_users_budget(run):
    rates = run.Column("learning_rate")
    assert rates[-1] < 0.02 * max(rates) < rates[75]


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [100, 0])
def test_it_resumes_exactly_on_data_that_has_moved(run, data, tmp_path, megabytes):
    copy = run.CopyTo(tmp_path).As(None)
    for step in (step for step in copy.Steps() if step > 50):
        for path in copy.path.glob(f"train/{copy.Prefix(step).name}.*"):
            path.unlink()
    moved = shutil.copytree(data, tmp_path / "moved")
    outcome = copy(f"--data_dir={moved}", f"input.cache_megabytes={megabytes}")
    assert outcome.result["start_step"] == 50
    copy.AssertSameAs(run)


def test_a_moved_run_predicts_without_its_data(run, data, tmp_path):
    gone = data.rename(tmp_path / "gone")
    try:
        outcome = run.CopyTo(tmp_path).As(None)("--mode=predict", f"--inputs={gone / CLASSES[1]}")
    finally:
        gone.rename(data)
    assert outcome.result["label"] == CLASSES[1]


@pytest.mark.parametrize("model", ["image.own.Classifier", None])
def test_other_classes_are_refused(run, data, tmp_path, model):
    other = shutil.copytree(data, tmp_path / "other")
    (other / CLASSES[1]).rename(other / "stripes")
    run.As(model)(f"--data_dir={other}", *SMALL, status=2).Says("stripes", "--logdir")


def test_without_data_it_says_what_to_give(new_run):
    new_run("image.own.Classifier")(status=2).Says("Add --data_dir=DIR")
