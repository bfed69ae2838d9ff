"""`lingo.Train`, `lingo.Load` and `Run`, beside the commands that are built on them."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import lingo
from lingo.core import base_model_params, optimizer
from lingo.core.nested_map import NestedMap
from lingo.errors import UserError
from tests.docs import pages
from tests.slow import SlowExcept


def Rows(toy, count):
    data, labels = toy.Data(count)
    return {"data": data, "label": labels, "sample_ids": np.arange(count)}


def test_importing_lingo_loads_no_tensorflow():
    code = "import sys, lingo; lingo.Train; assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_gives_the_commands_bits_and_result(finished, new_run):
    command, ours = finished("toy.Everything"), new_run()
    run = lingo.Train("toy.Everything", logdir=ours.path)
    ours.AssertSameAs(command)
    assert run.result == command.outcome.result
    assert run.Metrics("train") == command.Lines()
    loaded = lingo.Load(ours.path)
    assert loaded.result.items() <= run.result.items()
    assert loaded.Evaluate("test") == run.result["eval_test"]


def test_the_task_is_the_chosen_checkpoints_and_evaluates(new_run, toy):
    folder = new_run()
    overrides = {"task.drop.keep_prob": 0.5, "task.hidden": 7}
    lingo.Train("toy.Plain", logdir=folder.path, overrides=overrides)
    batch = NestedMap(Rows(toy, 5))
    for choice, step in (("best", 6), (2, 2)):
        run, weights = lingo.Load(folder.path, checkpoint=choice), folder.Tensors(step)
        hidden = np.tanh(batch.data @ weights["toy/body/w/var"] + weights["toy/body/b/var"])
        logits = hidden @ weights["toy/head/w/var"] + weights["toy/head/b/var"]
        found = run.task.ComputePredictions(run.task.theta, batch)
        np.testing.assert_allclose(found, logits, atol=1e-5)
        (activation,) = run.Activations(batch, "body$").values()
        np.testing.assert_allclose(activation, hidden, atol=1e-5)
    first = run.Batch("test")
    np.testing.assert_array_equal(first.data, toy.Data(10)[0][first.sample_ids.numpy().astype(int)])


def test_sub_params_given_in_python_are_recorded(new_run, toy):
    whole, broken = new_run(), new_run()
    overrides = {
        "train.optimizer": optimizer.Momentum.Params(alpha=0.5),
        "train.hooks": [toy.Nudge.Params(share=0.1)],
    }
    lingo.Train("toy.Plain", logdir=whole.path, overrides=overrides)
    lingo.Train("toy.Plain", logdir=broken.path, overrides=overrides, max_steps=4)
    assert "Warning" not in broken.As(None)("--max_steps=6").err
    broken.AssertSameAs(whole)


def test_a_class_needs_no_registration(new_run, toy):
    class Local(base_model_params.SingleTaskModelParams):
        Train, Test, Task, TASK = toy.Plain.Train, toy.Plain.Test, toy.Plain.Task, toy.Task

    folder = new_run().path
    result = lingo.Train(Local, logdir=folder).result
    assert lingo.Load(folder).Evaluate("test") == result["eval_test"]


@pytest.mark.parametrize("kind", SlowExcept(["arrays", "dataset", "batches"], "arrays"))
def test_data_in_memory_trains_resumes_and_is_scored(new_run, toy, kind):
    def Given(count, shift=0):
        rows = Rows(toy, count)
        rows["data"] = rows["data"].astype(np.float64) + shift
        examples = tf.data.Dataset.from_tensor_slices(rows)
        return {"arrays": rows, "dataset": examples, "batches": examples.batch(3)}[kind]

    whole, broken = new_run(), new_run()
    shared = {"train_data": Given(50), "dev_data": Given(7)}
    task, rate = toy.Task.Params(), {"train.learning_rate": 0.1}
    run = lingo.Train(task, logdir=whole.path, max_steps=4, overrides=rate, **shared)
    lingo.Train(task, logdir=broken.path, max_steps=2, overrides=rate, **shared)
    lingo.Train(logdir=broken.path, max_steps=4, **shared)
    assert broken.Lines() == whole.Lines()
    assert run.Evaluate("dev")["num_samples"] == 7
    assert lingo.Load(whole.path, test_data=Given(9)).Evaluate("test")["num_samples"] == 9
    assert lingo.Load(whole.path, dev_data=Given(9)).Evaluate("dev")["num_samples"] == 9
    assert whole.Column("num_samples", "eval_dev") == [7]
    with pytest.raises(UserError, match="trained on other data"):
        lingo.Train(task, logdir=whole.path, train_data=Given(50, shift=1))
    with pytest.raises(UserError, match="give it as dev_data"):
        lingo.Load(whole.path).Evaluate("dev")
    with pytest.raises(UserError, match="again, as train_data"):
        lingo.Train(logdir=whole.path, max_steps=6)


def test_a_dataset_is_batched_once_or_refused(new_run, toy):
    def BatchSize(data, **keywords):
        run = lingo.Train(toy.Task.Params(), train_data=data, logdir=new_run().path, **keywords)
        return run.task.input.params.batch_size

    examples = tf.data.Dataset.from_tensor_slices(Rows(toy, 50))
    fixed = examples.batch(5, drop_remainder=True)
    with pytest.raises(UserError, match=r"a batch of 5: .* add \.unbatch\(\)\.batch\(5\)"):
        BatchSize(fixed)
    with pytest.raises(UserError, match="unknown shapes"):
        BatchSize(fixed.map(lambda x: {"data": tf.numpy_function(abs, [x["data"]], tf.float32)}))
    assert BatchSize(fixed.unbatch().batch(5), max_steps=1) == 5
    assert BatchSize(examples.batch(5), max_steps=1, overrides={"input.batch_size": 7}) == 7


@pytest.mark.slow
def test_a_large_sorted_dataset_is_mixed_and_learnt_at_the_defaults(new_run, toy):
    rows = Rows(toy, 12_000)
    data = tf.data.Dataset.from_tensor_slices(rows).batch(200)
    run = lingo.Train(toy.Task.Params(), train_data=data, logdir=new_run().path, max_steps=1)
    assert run.task.params.train.learning_rate == 0.001
    given = lingo.Load(run.logdir, train_data=data).task.input
    assert given.GetPreprocessedInputBatch().sample_ids.numpy().max() > 11_000


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_step": 3}, "no keyword max_step. Did you mean max_steps"),
        ({"seed": -1}, "seed must be"),
        ({"data_dir": "gs://bucket"}, "data_dir: expected a local path"),
        ({"overrides": {"task.hiden": 3}}, "Did you mean task.hidden"),
        ({"overrides": {"task.hidden": "wide"}}, "task.hidden: expected"),
        ({"overrides": {"task.body.input_dim": 9}}, "body"),
        ({"train_data": ([1], [1])}, "reads its own data"),
    ],
)
def test_a_mistake_is_a_user_error_and_the_next_call_works(new_run, toy, keywords, message):
    folder = new_run().path
    with pytest.raises(UserError, match=message):
        lingo.Train("toy.Plain", logdir=folder, **keywords)
    assert lingo.Train("toy.Plain", logdir=folder, max_steps=1, job="trainer").result["step"] == 1


def test_load_refuses_what_is_not_there(finished, tmp_path):
    with pytest.raises(UserError, match="is not a run's folder"):
        lingo.Load(tmp_path)
    with pytest.raises(UserError, match=r"no checkpoint of step 5\. .* 0, 2, 4, 6"):
        lingo.Load(finished("toy.Plain").path, checkpoint=5)


def test_ctrl_c_saves_and_returns_control_however_often_it_is_pressed(finished, new_run, toy):
    whole, run = finished("toy.Plain"), new_run()
    for event in ("IterationStarted", 2), ("IterationFinished", 3):
        toy.Spy.ACTIONS[event] = lambda _: signal.raise_signal(signal.SIGINT)
    handler, state = signal.getsignal(signal.SIGINT), np.random.get_state()[1].copy()
    with pytest.raises(KeyboardInterrupt):
        lingo.Train("toy.Plain", logdir=run.path)
    assert run.Steps()[-1] == 3 and signal.getsignal(signal.SIGINT) is handler
    np.testing.assert_array_equal(np.random.get_state()[1], state)
    lingo.Train(logdir=run.path)
    run.AssertSameAs(whole)


@pytest.mark.slow
def test_the_notebook(tmp_path, monkeypatch):
    cells = json.loads(pages.PATHS["python.md"].with_name("tour.ipynb").read_text("utf-8"))["cells"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
    assert [line["label"] for line in names["predictions"]] == ["circle", "square"]
    assert len(names["rows"]) >= 5 and names["maps"].shape[:2] == (24, 24)
    assert names["report"]["step"] == names["run"].result["best_step"]
