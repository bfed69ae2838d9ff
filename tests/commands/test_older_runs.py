"""Runs that Lingvo wrote, or an earlier lingo."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.commands.sweep import process
from lingo.core import checkpointer
from lingo.core.base_layer import BaseLayer
from lingo.core.nested_map import NestedMap
from lingo.core.params import settings, text
from lingo.runs import older_runs

SAMPLES = Path(__file__).parent
"""Those here are never made anew: they stand for what users have. A new format gets its own."""


def Copied(new_run, source, model=None):
    run = new_run(model)
    shutil.copytree(source, run.path, copy_function=shutil.copyfile)
    for path in [run.path, *run.path.rglob("*")]:
        path.chmod(0o755)
    return run


@pytest.fixture
def lingvo_run(shared):
    return shared / "conformance/lingvo_runs/mnist_v2"


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """The text that the language models among the samples were trained on."""
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    lines = (f"the cat {i} sat on a naïve 日本 😀\n" for i in range(20))
    Path("corpus/input.txt").write_text("".join(lines), "utf-8")


def AssertScoresAsItDidAndResumes(run, dataset):
    (scores,), unbroken = run.Lines(f"eval_{dataset}"), run.Lines(name="unbroken.jsonl")
    result = run(f"--job=evaler_{dataset}").result
    assert {"step": result["step"], **result[f"eval_{dataset}"]} == pytest.approx(scores, rel=1e-4)
    assert run("--max_steps=6", "--job=trainer").result["start_step"] == 3
    assert run.Column("loss") == pytest.approx([line["loss"] for line in unbroken], rel=1e-4)


def test_a_run_of_format_1(new_run):
    AssertScoresAsItDidAndResumes(Copied(new_run, SAMPLES / "run_format_1"), "test")


def test_one_with_a_vocabulary_of_characters_and_lora(new_run, corpus):
    run = Copied(new_run, SAMPLES / "text_run_format_1")
    result = run("--mode=predict", "--prompt=naïve 日").result
    assert result["continuation"] == "\ufffd\ufffdvYpq\nï"
    AssertScoresAsItDidAndResumes(run, "dev")


def test_one_whose_checkpoints_have_a_base(new_run, corpus):
    AssertScoresAsItDidAndResumes(Copied(new_run, SAMPLES / "checkpoint_format_3"), "dev")


def test_a_sweep_of_format_1_takes_only_the_trial_that_is_left(new_run, monkeypatch):
    monkeypatch.setattr(process, "Train", process.TrainInProcess)
    sweep = Copied(new_run, SAMPLES / "sweep_format_1", "test.MnistV2")
    result = sweep("--mode=sweep", "--max_steps=2", "--sweep=train.learning_rate:[0, 0.01]").result
    assert result["trials"]["done"] == 2
    assert [path.name for path in sweep.path.glob("trial_*")] == ["trial_001"]


def test_lingvos_params_and_checkpoint_give_its_logits(lingvo_run):
    p = text.Build(settings.ReadFile(lingvo_run / "control/params.txt"))
    model = p.Instantiate()
    checkpointer.Checkpointer(lingvo_run / "train", model).Restore()
    task, io = model.GetTask(), np.load(lingvo_run / "io.npz")
    logits = task.ComputePredictions(task.theta, NestedMap(data=io["data"])).logits
    np.testing.assert_allclose(logits, io["logits"], atol=1e-5)


def test_lingvos_run_is_scored_and_resumed(lingvo_run, new_run):
    run = Copied(new_run, lingvo_run)
    alone = run("--job=evaler_test", "input.ckpt:None").result
    named = run.As("test.MnistV2")("--job=evaler_test").result
    assert (alone["step"], alone["model"]) == (3, None)
    assert alone["eval_test"] == pytest.approx(named["eval_test"])
    run(status=2).Says("Add --model")
    run("--job=evaler_test", "input.batch_size:3", status=2).Says("has no test set")

    outcome = run.As("test.MnistV2")("--max_steps=4", "--job=trainer").Says("no input position")
    assert (outcome.result["start_step"], run.Steps()) == (3, [3, 4])
    assert run.Tensors(4)["beta1_power"] == pytest.approx(0.9 * run.Tensors(3)["beta1_power"])
    original = (lingvo_run / "control/params.txt").read_text()
    assert (run.path / "control/params.original.txt").read_text() == original


def test_where_lingvo_ran_does_not_stop_its_run_from_being_scored(lingvo_run, new_run):
    run = Copied(new_run, lingvo_run)
    with (run.path / "control/params.txt").open("a") as file:
        file.write(
            "cluster.job : 'controller'\ncluster.logdir : '/logs'\ncluster.worker.replicas : 8\n"
            "cluster.worker.name : '/job:local'\ncluster.worker.gpus_per_replica : 4\n"
            "task.train.early_stop.metric_history.logdir : '/logs'\n"
        )
    outcome = run("--job=evaler_test", "input.ckpt:None")
    assert (outcome.result["step"], outcome.result["replicas"]) == (3, 1)


def Forget(run, key):
    """Makes a run look as if lingo had had no such param when it was stored."""
    record, params = run.path / "control/run.json", run.path / "control/params.txt"
    fields = json.loads(record.read_text())
    fields["overrides"] = [x for x in fields["overrides"] if key not in x[0]]
    record.write_text(json.dumps(fields))
    lines = params.read_text().splitlines(keepends=True)
    params.write_text("".join(line for line in lines if key not in line))


def test_a_run_from_before_variable_scopes_counted_keeps_its_names(new_run, toy, monkeypatch):
    whole, older = new_run(), new_run()
    whole("--max_steps=6")
    older("--max_steps=2")
    Forget(older, "use_variable_scopes")
    create = BaseLayer.CreateVariable

    def CreateInScope(*args, **kwargs):
        with tf.compat.v1.variable_scope("opened"):
            return create(*args, **kwargs)

    monkeypatch.setattr(BaseLayer, "CreateVariable", CreateInScope)
    older("--max_steps=4")
    older("--max_steps=6")

    older.AssertSameAs(whole)
    newer = new_run()
    newer("--max_steps=1")
    stored = tf.train.list_variables(str(newer.path / "train"))
    assert any("/opened/" in name for name, _ in stored)


@pytest.mark.parametrize("model", ["toy.Plain", None])
def test_a_run_that_is_older_than_a_param_keeps_the_earlier_behaviour(
    new_run, toy, monkeypatch, model
):
    whole, older = new_run(), new_run()
    whole("task.drop.keep_prob=0.5", "--max_steps=6")
    older("task.drop.keep_prob=0.5", "--max_steps=2")
    Forget(older, "drop.keep_prob")  # As if lingo had always dropped half.
    dropout = toy.layers.DropoutLayer.Params
    monkeypatch.setattr(dropout, "_IN_OLDER_RUNS", {"keep_prob": 0.5}, raising=False)

    older.As(model)("--max_steps=4")
    older.As(model)("--max_steps=6")

    older.AssertSameAs(whole)
    newer = new_run()
    newer("--max_steps=6")
    assert newer.Column("loss") != whole.Column("loss")


def test_a_schedule_of_fixed_length_follows_once_the_run_outlasts_it(new_run):
    run = Copied(new_run, SAMPLES.joinpath("own_runs_format_1", "lm", "run"))
    data = f"--data_dir={SAMPLES.joinpath('own_runs_format_1', 'lm', 'data')}"
    for steps, total in (50, 210), (5000, 0):
        shown = run("--mode=inspect_params", data, f"--max_steps={steps}").out
        assert f"task.train.lr_schedule.total_steps : {total}\n" in shown


def test_layers_that_lingvo_built_keep_their_attentions_scale():
    key = "task.lm.stack.transformer_layer_params_tpl.tr_atten_tpl.scale_by_dim_per_head"
    p = model_registry.GetParams("lm.gpt2.Small", "Train")
    lines = settings.Split(p.ToText())
    older_runs.KeepLingvosLayers(p, lines)
    assert p.Get(key)
    expected = p.Copy().Set(**{key: False})
    older_runs.KeepLingvosLayers(p, [line for line in lines if line.key.startswith("cluster")])
    assert p == expected
