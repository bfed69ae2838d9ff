"""In every task, weights follow their classes and tokens from one run to another.

A network whose classes or tokens have only changed places computes the same loss as before.
"""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
from sentencepiece import sentencepiece_model_pb2

from tests.slow import SlowExcept
from tests.tasks.car import made_up as scenes
from tests.tasks.lm.gpt2 import made_up as gpt2

FORMAT_1 = Path(__file__).with_name("own_runs_format_1")
OWN_TASKS = ["asr", "image", "lm", "mt", "volume"]
SCORED = "--job=trainer,evaler_dev"
AT_ONCE = ("--max_steps=0", SCORED)
DETECTOR = (
    "--model=car.kitti.PillarsTiny",
    "task.pillars.x_range:(0.0,19.2); task.pillars.y_range:(-8.0,8.0); input.augment:None",
    "task.backbone.stage_dims:[8]; task.backbone.stage_layers:[1]; train.learning_rate:0.1",
    "train.lr_schedule.warmup_steps:1; train.fuse_kernels:False",
)
CAR = "name:Car; size:(3.9,1.6,1.56); z:-1.0; match_iou:0.5; background_iou:0.35"
CYCLIST = "name:Cyclist; size:(1.76,0.6,1.73); z:-0.6; match_iou:0.35; background_iou:0.2"


def ReversedCharacters(run, folder):
    [path] = run.glob("control/assets/*")
    fields = json.loads(path.read_bytes())
    fields["characters"] = fields["characters"][::-1]
    (folder / "reversed.json").write_text(json.dumps(fields))
    return f"input.tokenizer.vocab:{folder / 'reversed.json'}"


def ReversedPieces(run, folder):
    """The pieces keep their scores, so a text is cut as it was before."""
    [path] = run.glob("control/assets/*")
    old, new = (sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes()) for _ in range(2))
    ids = [i for i, piece in enumerate(old.pieces) if piece.type == piece.NORMAL]
    for target, source in zip(ids, reversed(ids), strict=True):
        new.pieces[target].CopyFrom(old.pieces[source])
    (folder / "reversed.model").write_bytes(new.SerializeToString())
    return f"input.tokenizer.spm_model:{folder / 'reversed.model'}"


def SwappedAnchors(run, folder):
    places = {0: CYCLIST, 2: CAR}
    return "; ".join(f"task.classes[{i}].{x}" for i in places for x in places[i].split("; "))


REORDERINGS = {
    "asr": ReversedCharacters,
    "car": SwappedAnchors,
    "image": lambda run, folder: "input.class_names:['rows', 'columns']",
    "lm": ReversedCharacters,
    "mt": ReversedPieces,
    "volume": lambda run, folder: "input.label_values:[0, 7, 2]",
}


@dataclasses.dataclass
class Source:
    """A trained run, its loss on the dev set, and an override that reorders its names."""

    run: object
    command: tuple[str, ...]
    loss: float
    reordered: str


def SameVocabulary(task):
    """An override that gives a new run the vocabulary of the stored one, if that has any."""
    key = "input.tokenizer.spm_model" if task == "mt" else "input.tokenizer.vocab"
    return [f"{key}:{path}" for path in (FORMAT_1 / task).glob("run/control/assets/*")]


@pytest.fixture(scope="module")
def source_of(new_run, tmp_path_factory):
    """`source_of(task)` is a Source. All but the detector have the weights of a stored run."""
    made = {}

    def Get(task):
        if task not in made:
            run, folder = new_run(None), tmp_path_factory.mktemp(task)
            if task == "car":
                command = (*DETECTOR, f"--data_dir={scenes.Write(folder / 'data', frames=3)}")
                outcome = run(*command, "--max_steps=3", SCORED)
            else:
                recorded = json.loads((FORMAT_1 / task / "recorded.json").read_bytes())
                data = shutil.copytree(FORMAT_1 / task / "data", folder / "data")
                command = (*recorded["command"], f"--data_dir={data}")
                start = (f"--init_from={FORMAT_1 / task / 'run'}", "--reset_trainer")
                outcome = run(*command, *start, *SameVocabulary(task), *AT_ONCE)
            loss = outcome.result["eval_dev"]["loss"]
            made[task] = Source(run, command, loss, REORDERINGS[task](run.path, folder))
        return made[task]

    return Get


def AssertSameLoss(outcome, source):
    outcome.Says("by name", "New, so newly initialised: none")
    assert outcome.result["eval_dev"]["loss"] == pytest.approx(source.loss, rel=1e-5)


@pytest.mark.parametrize("task", SlowExcept(REORDERINGS, "lm"))
def test_a_warm_start_follows_names_into_another_order(source_of, new_run, task):
    source = source_of(task)
    start = (f"--init_from={source.run.path}", "--reset_trainer", source.reordered)
    AssertSameLoss(new_run(None)(*source.command, *start, *AT_ONCE), source)


@pytest.mark.parametrize("task", SlowExcept(OWN_TASKS, "lm"))
def test_so_does_one_with_the_trainer_from_a_run_of_format_1(source_of, new_run, task):
    source = source_of(task)
    start = (f"--init_from={FORMAT_1 / task / 'run'}", source.reordered)
    AssertSameLoss(new_run(None)(*source.command, *start, "--max_steps=3", SCORED), source)


@pytest.mark.parametrize("task", SlowExcept(["image", "lm"], "lm"))
def test_so_do_rules(source_of, new_run, task):
    source = source_of(task)
    rules = {str(source.run.path): ([("(.*)", "%s")], [])}
    start = (f"train.init_from_checkpoint_rules:{rules}", source.reordered)
    AssertSameLoss(new_run(None)(*source.command, *start, *AT_ONCE), source)


@pytest.mark.slow
def test_so_does_a_reset_in_place(source_of, new_run):
    source, run = source_of("image"), new_run(None)
    shutil.copytree(FORMAT_1 / "image/run", run.path)
    AssertSameLoss(run(*source.command, "--reset_trainer", source.reordered, *AT_ONCE), source)


@pytest.mark.slow
def test_training_goes_on_as_if_the_order_had_not_changed(source_of, new_run):
    """It would not if the optimiser's moments or the moving averages stayed where they were."""
    source, first, second = source_of("image"), new_run(None), new_run(None)
    command = (*source.command, "train.ema_decay:0.9", SCORED)
    unbroken = first(*command).result
    moved = second(*command, f"--init_from={first.Prefix(3)}", source.reordered).result
    assert second.Column("loss") == pytest.approx(first.Column("loss")[3:], rel=1e-4)
    assert moved["eval_dev"]["loss"] == pytest.approx(unbroken["eval_dev"]["loss"], rel=1e-4)


@pytest.mark.parametrize("task", SlowExcept(REORDERINGS, "lm", "volume"))
@pytest.mark.parametrize("use", ["--max_steps=9", "--job=evaler_dev"])
def test_a_run_is_not_resumed_or_scored_in_another_order(source_of, tmp_path, task, use):
    source = source_of(task)
    run = source.run.CopyTo(tmp_path)
    causes = "trained (with another vocabulary|with other classes|on other data)"
    assert re.search(causes, run(use, source.reordered, status=2).err)
    assert run.Steps() == source.run.Steps()


@pytest.mark.parametrize("task", SlowExcept(["image", "volume"], "volume"))
@pytest.mark.parametrize("use", ["--job=evaler_dev", "--mode=write_inference_graph"])
def test_nor_is_a_run_of_format_1_scored_or_served(new_run, monkeypatch, task, use):
    run = new_run(None)
    shutil.copytree(FORMAT_1 / task, run.path.parent, dirs_exist_ok=True)
    monkeypatch.chdir(run.path.parent)
    # The digest of its pictures covers their classes, and scoring checks that first.
    is_in_digest = (task, use) == ("image", "--job=evaler_dev")
    cause = "2 classes (columns, rows)" if is_in_digest else "other classes, or in another order"
    run(use, REORDERINGS[task](None, None), status=2).Says(cause)


def LoneCheckpoint(task, folder):
    for path in (FORMAT_1 / task).glob("run/train/ckpt-*"):
        shutil.copy(path, folder)
    return folder / "ckpt-00000003"


@pytest.mark.slow
def test_a_checkpoint_of_format_1_needs_its_run_to_name_its_classes(source_of, new_run, tmp_path):
    source, lone = source_of("image"), LoneCheckpoint("image", tmp_path)
    phrases = ("does not say which classes", "within its run's folder")
    start = (f"--init_from={lone}", "--reset_trainer")
    new_run(None)(*source.command, *start, status=2).Says(*phrases)
    chosen = f"task.eval.load_checkpoint_from:{lone}"
    source.run("--job=evaler_dev", chosen, status=2).Says(*phrases)


def test_its_vocabulary_file_names_its_tokens(source_of, new_run, tmp_path):
    source, run = source_of("lm"), new_run(None)
    start = (*source.command, f"--init_from={LoneCheckpoint('lm', tmp_path)}", "--reset_trainer")
    run(*start, source.reordered, status=2).Says("another vocabulary")
    result = run(*start, *SameVocabulary("lm"), *AT_ONCE).result
    assert result["eval_dev"]["loss"] == pytest.approx(source.loss, rel=1e-5)


def test_pretrained_weights_refuse_a_tokenizer_with_other_ids(new_run, tmp_path):
    swapped = gpt2.VOCAB | {"a": gpt2.VOCAB["b"], "b": gpt2.VOCAB["a"]}
    other = tmp_path / "other.json"
    other.write_text(json.dumps({"model": {"vocab": swapped, "merges": gpt2.MERGES}}))
    flags = (
        f"task.pretrained:{gpt2.Write(tmp_path / 'gpt2')}",
        f"input.tokenizer.tokenizer_json:{other}",
    )
    outcome = new_run("lm.gpt2.Small")("--mode=predict", "--prompt=a", *flags, status=2)
    outcome.Says('id 97 is "b" in input.tokenizer, but "a" in theirs')
