"""A run keeps to its sets, in every task, and overrides reach the sets that they are meant for."""

import json
import shutil
from pathlib import Path

import pytest

from lingo.core.data.catalogue import run_sets
from tests.slow import SlowExcept
from tests.tasks.numbered import TASKS
from tests.tasks.text.made_up import TINY

FORMAT_1 = Path(__file__).with_name("own_runs_format_1")
DETECTOR = (
    "--model=car.kitti.PillarsTiny",
    "task.pillars.x_range:(0.0,19.2); task.pillars.y_range:(-8.0,8.0); input.augment:None",
    "task.backbone.stage_dims:[8]; task.backbone.stage_layers:[1]; train.fuse_kernels:False",
)
NUMBERS = range(52)


def Command(task):
    """That of a tiny model, which stops as soon as it can."""
    if task == "car":
        words = DETECTOR
    elif task == "text":
        words = "--model=text.pretrained.Classifier", f"--pretrained={TINY / 'roberta'}"
    else:
        recorded = json.loads((FORMAT_1 / task / "recorded.json").read_text("utf-8"))["command"]
        words = [word for word in recorded if not word.startswith(("--data_dir", "--max_steps"))]
    steps = 1 if task == "text" else 0  # A new head is not scored until it has been trained.
    return [*words, f"--max_steps={steps}", "--job=trainer,evaler_dev", "input.dev_share:0.2"]


@pytest.fixture(scope="module", params=SlowExcept(TASKS, "mt"))
def begun(request, new_run):
    """A run on `data`, whose dev set was drawn, with its `task` and its `figures` there."""
    run = new_run(None)
    run.task, run.data = request.param, run.path.with_name("data")
    Write(run.task, run.data, {"train": NUMBERS})
    run.figures = run(*Command(run.task), f"--data_dir={run.data}").result["eval_dev"]
    return run


def Write(task, root, folders):
    TASKS[task].Write(root, folders)
    if task == "car" and "val" not in folders:
        (root / "train.txt").unlink()
    return root


def Stored(run):
    return run_sets.Read(run.path / "control/sets.npz")[""].sets


def Score(run, *words, job="dev", status=0):
    outcome = run(f"--job=evaler_{job}", *words, status=status)
    return outcome if status else outcome.result[f"eval_{job}"]


def test_it_scores_the_same_examples_wherever_they_lie(begun, tmp_path):
    """Here they have other names and another order, and have been moved up a level."""
    run = begun.CopyTo(tmp_path)
    moved = Write(begun.task, tmp_path / "moved", {"train": NUMBERS[::-1]})
    if begun.task != "car":
        for path in list((moved / "train").iterdir()):
            path.rename(moved / path.name)
    assert Score(run, f"--data_dir={moved}") == pytest.approx(begun.figures)
    assert "already finished" in run("--job=trainer", f"--data_dir={moved}").err


def test_it_refuses_sets_that_have_changed(begun, tmp_path):
    run = begun.CopyTo(tmp_path)
    more = Write(begun.task, tmp_path / "more", {"train": range(60)})
    assert Score(run, f"--data_dir={more}") == pytest.approx(begun.figures)
    run("--job=trainer", f"--data_dir={more}", status=2).Says("other data", "8 are new")
    fewer = Write(begun.task, tmp_path / "fewer", {"train": NUMBERS[20:23]})
    Score(run, f"--data_dir={fewer}", status=2).Says("Its dev set had", "gone or changed")
    Score(run, "input.split_seed:1", status=2).Says("input.split_seed is 1")


def test_other_data_is_scored_on_request_unless_it_was_trained_on(begun, tmp_path):
    run = begun.CopyTo(tmp_path)
    fresh = Write(begun.task, tmp_path / "fresh", {"train": [52, 53]})
    figures = Score(run, f"dev.data_dir:{fresh}", f"--data_dir={tmp_path / 'gone'}")
    assert figures["loss"] != begun.figures["loss"]
    assert figures["num_samples"] == 2 or begun.task == "lm"  # That counts windows.
    assert run.Column("loss", "eval_dev") == [begun.figures["loss"]]
    assert run.Column("loss", "overridden/eval_dev") == [figures["loss"]]
    (tmp_path / "empty").mkdir()
    Score(run, f"dev.data_dir:{tmp_path / 'empty'}", status=2).Says("empty has no dev set")
    seen = Write(begun.task, tmp_path / "seen", {"train": range(20)})
    Score(run, f"dev.data_dir:{seen}", status=2).Says("copies of what the network was trained on")


def test_an_override_that_chooses_data_stays_in_its_set(begun, tmp_path):
    run = begun.CopyTo(tmp_path)
    assert Score(run, "input.num_samples:2; input.split:train") == pytest.approx(begun.figures)
    assert Score(run, "dev.num_samples:2")["num_samples"] == 2
    run("--job=trainer", "input.split:dev", status=2).Says("only the set train is trained on")
    Score(run, "dev.num_sample:2", status=2).Says("dev.num_sample", "Did you mean")


def test_a_warm_start_is_never_scored_on_what_its_source_was_trained_on(begun, new_run):
    """Another seed would draw another dev set, but only the source's own is still unseen."""
    run, command = new_run(None), [*Command(begun.task), f"--data_dir={begun.data}"]
    result = run(
        *command, f"--init_from={begun.path}", "--reset_trainer", "input.split_seed:5"
    ).result
    assert result["eval_dev"]["num_samples"] > 0
    assert set(Stored(run)["dev"]) <= set(Stored(begun)["dev"])


@pytest.mark.slow
@pytest.mark.parametrize("begun", ["mt"], indirect=True)
def test_what_a_warm_start_has_seen_is_left_out_of_a_given_set(begun, new_run, tmp_path):
    def Start(dev, status=0):
        data = Write("mt", tmp_path / str(status), {"train": range(100, 110), "dev": dev})
        words = [f"--data_dir={data}", f"--init_from={begun.path}", "--reset_trainer"]
        return new_run(None)(*Command("mt"), *words, "input.dev_share:0", status=status)

    trained = len(Stored(begun)["train"])
    outcome = Start([*NUMBERS, *range(200, 260)]).Says(f"Left out {trained} pairs that are copies")
    assert outcome.result["eval_dev"]["num_samples"] == 112 - trained
    Start(NUMBERS, status=2).Says(f"{trained} of the 52 examples to score")


@pytest.mark.parametrize(
    ("given", "cause"), [("dev", "the data has its own dev set"), ("test", "nothing is held out")]
)
def test_a_dev_share_that_would_be_ignored_is_refused(given, cause, new_run, tmp_path):
    data = Write("mt", tmp_path, {"train": range(20), given: range(20, 25)})
    words = [*Command("mt"), f"--data_dir={data}", "--job=trainer"]
    new_run(None)(*words, status=2).Says(f"input.dev_share has no effect: {cause}")


def test_the_data_is_no_place_for_a_run(begun, main):
    before = sorted(begun.data.rglob("*"))
    flags = [f"--data_dir={begun.data}", f"--logdir={begun.data}", "--reset_trainer"]
    main(Command(begun.task)[0], *flags, status=2).Says("--logdir and --data_dir are both")
    assert sorted(begun.data.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("begun", ["mt"], indirect=True)
def test_a_set_may_be_added_later_and_a_reset_chooses_anew(begun, tmp_path):
    run, data = begun.CopyTo(tmp_path), shutil.copytree(begun.data, tmp_path / "data")
    Write("mt", data, {"test": range(40, 55)})
    Score(run, f"--data_dir={data}", job="test", status=2).Says("the network was trained on")
    run("--job=trainer", f"--data_dir={data}")  # It must not store that set as a sound one.
    Score(run, f"--data_dir={data}", job="test", status=2).Says("the network was trained on")
    Write("mt", data, {"test": range(52, 55)})
    assert Score(run, f"--data_dir={data}", job="test")["num_samples"] == 3
    Write("mt", data, {"test": range(52, 54)})
    Score(run, f"--data_dir={data}", job="test", status=2).Says("Its test set had 3 examples")
    assert Score(run, f"--data_dir={data}") == pytest.approx(begun.figures)
    run("--reset_trainer", "--job=trainer", f"--data_dir={data}").Says("Train: 52 pairs")
    assert (run.path / "earlier/1/control/sets.npz").is_file()


@pytest.mark.parametrize("begun", ["mt"], indirect=True)
def test_without_its_sets_a_run_scores_only_the_very_same_data(begun, tmp_path):
    run = begun.CopyTo(tmp_path)
    (run.path / "control/sets.npz").write_bytes(b"PK")
    Score(run, status=2).Says("sets.npz is truncated or damaged")
    (run.path / "control/sets.npz").unlink()
    assert Score(run) == pytest.approx(begun.figures)
    more = Write("mt", tmp_path / "more", {"train": range(90)})
    Score(run, f"--data_dir={more}", status=2).Says("trained on other data")


@pytest.fixture
def older(new_run, monkeypatch):
    """`older(task)` is a run of format 1, with its data in the working directory."""

    def Copy(task):
        run = new_run(None)
        shutil.copytree(FORMAT_1 / task, run.path.parent, dirs_exist_ok=True)
        monkeypatch.chdir(run.path.parent)
        run.recorded = json.loads(Path("recorded.json").read_text("utf-8"))
        run.loss = pytest.approx(run.recorded["figures_as_stored"]["eval_dev"]["loss"], rel=1e-3)
        return run

    return Copy


def test_a_run_of_format_1_is_not_scored_on_a_new_draw(older):
    run = older("image")
    for path in sorted(Path("data").rglob("*.png")):
        path.rename(path.with_stem(f"{path.stem}x"))
    Score(run, status=2).Says("trained on other data")


@pytest.mark.slow
def test_a_reset_of_a_run_of_format_1_is_scored_only_on_what_that_held_out(older):
    run = older("image")
    run("--reset_trainer", "--max_steps=0", "--job=trainer,decoder_dev")
    scored = {line["key"] for line in run.Lines("decoder_dev", "predictions.jsonl")}
    assert scored and scored < set(run.recorded["dev_examples"])  # One has a copy in training.


def test_a_run_of_format_1_keeps_its_reading_of_names(older):
    run = older("lm")
    Path("data/b.txt").rename("data/b child development.txt")
    assert Score(run)["loss"] == run.loss


@pytest.mark.slow
def test_a_run_of_format_1_may_share_its_folder_with_its_data(older):
    run = older("asr")
    shutil.copytree("data", run.path, dirs_exist_ok=True)
    shutil.copy("data/train.csv", run.path / "train_small.csv")
    assert Score(run, f"input.data_dir:{run.path}")["loss"] == run.loss


def test_the_encoding_is_recorded_with_the_run(new_run, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n} książka\n" for n in range(200)), "cp1250")
    run, command = new_run(None), [*Command("lm"), f"--data_dir={tmp_path}"]
    run(*command, status=2).Says("a.txt, line 1: not UTF-8", "--encoding")
    figures = run(*command, "--encoding=cp1250").result["eval_dev"]
    [vocabulary] = run.path.glob("control/assets/*")
    assert json.loads(vocabulary.read_bytes())["characters"] == "ąż"
    assert Score(run) == figures
    new_run()("--encoding=cp1250", status=2).Says("--encoding has no effect")
