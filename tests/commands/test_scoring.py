"""Evaluation and decoding, against the same network in NumPy."""

import numpy as np
import pytest
import tensorflow as tf


def Logits(tensors, data, suffix="", activation=np.tanh):
    def Dense(x, name):
        return x @ tensors[f"toy/{name}/w/var{suffix}"] + tensors[f"toy/{name}/b/var{suffix}"]

    return Dense(activation(Dense(data, "body")), "head")


def Loss(toy, tensors, **options):
    data, labels = toy.Data(10)
    logits = Logits(tensors, data, **options)
    xent = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(10), labels]
    return pytest.approx(xent.mean(), rel=1e-5)


def test_each_example_counts_once_though_the_last_batch_is_short(finished, toy):
    run = finished("toy.Decoding")
    data, labels = toy.Data(10)
    guesses = Logits(run.Tensors(), data).argmax(axis=1)
    assert run.outcome.result == {
        "model": "toy.Decoding",
        "start_step": 0,
        "step": 6,
        "replicas": 1,
        "weights": 4 * 5 + 5 + 5 * 3 + 3,
        "checkpoint": 6,
        "train": {name: value for name, value in run.Lines()[-1].items() if name != "step"},
        "eval_test": {
            "loss": Loss(toy, run.Tensors()),
            "id": pytest.approx(4.5),
            "step_seen": 6,
            "num_samples": 10,
        },
        "decoder_test": {"accuracy": (guesses == labels).mean(), "num_samples": 10},
    }
    predictions = run.Lines("decoder_test", "predictions.jsonl")
    assert sorted((p["key"], p["prediction"]) for p in predictions) == list(enumerate(guesses))
    assert float((run.path / "decoder_test/accuracy.txt").read_text()) == (guesses == labels).mean()
    picture = tf.io.decode_png((run.path / "decoder_test/grey-00000006.png").read_bytes())
    assert picture.numpy().tolist() == [[[128]] * 3] * 2


def test_the_folder_is_laid_out_as_promised(finished):
    run = finished("toy.Decoding")
    control = {path.name for path in (run.path / "control").iterdir()} - {"lock"}
    assert control == {"params.txt", "model_analysis.txt", "log.txt", "run.json"}
    assert "toy/head/w/var" in (run.path / "control/model_analysis.txt").read_text()
    assert "Finished at step 6" in (run.path / "control/log.txt").read_text()
    for job in ("train", "eval_test", "decoder_test"):
        assert list((run.path / job).glob("events.out.tfevents.*")) and run.Lines(job)


def test_an_evaler_uses_the_averages_and_the_recorded_params(new_run, toy, monkeypatch):
    run = new_run()
    run("task.hidden:7; train.ema_decay:0.9; task.drop.keep_prob:0.5", "--job=trainer")
    assert not (run.path / "eval_test").exists()
    original = toy.Plain.Task

    def Edited(self):
        p = original(self)
        p.body.activation = "RELU"
        return p

    monkeypatch.setattr(toy.Plain, "Task", Edited)
    outcome = run("--job=evaler_test").Says("code has changed", "task.body.activation")
    loss = outcome.result["eval_test"]["loss"]
    assert loss == Loss(toy, run.Tensors(), suffix="/ExponentialMovingAverage")
    assert loss != Loss(toy, run.Tensors())


def test_an_evaler_scores_a_chosen_checkpoint_and_any_set(finished, toy, tmp_path):
    run = finished().CopyTo(tmp_path).As(None)
    chosen = f"task.eval.load_checkpoint_from:{run.Prefix(2)}"
    run(chosen, status=2).Says("no effect on a trainer", "--job=evaler_<set>")
    result = run("--job=evaler_test,evaler_train", chosen).result
    assert result["eval_test"]["loss"] == Loss(toy, run.Tensors(2))
    assert (result["step"], result["eval_train"]["num_samples"]) == (2, 22)
    assert run.Column("step", "eval_test") == [2, 6]


def test_evaluates_a_sample_while_training_and_the_whole_set_at_the_end(new_run):
    run = new_run()
    run(
        "train.eval_interval_steps:2; task.eval.samples_per_summary:8; task.eval.start_eval_after:3"
    )
    assert run.Column("step", "eval_test") == [4, 6]
    assert run.Column("num_samples", "eval_test") == [8, 10]


@pytest.mark.slow
def test_a_trainer_alone_still_stops_early(new_run):
    result = new_run("toy.Everything")("--job=trainer").result
    assert result["step"] == 10 and "eval_test" not in result


def test_a_controller_only_writes_the_control_folder(new_run):
    run = new_run()
    run("--job=controller")
    assert (run.path / "control/params.txt").exists() and not run.Steps()
    run("--job=evaler_test", status=2).Says("no checkpoint", "Train first")


@pytest.mark.parametrize(
    ("job", "phrase"),
    [
        ("evaler_tset", "Did you mean test?"),
        ("decoder_test", "does not implement Decode"),
        ("trainr", "Did you mean trainer"),
    ],
)
def test_a_job_that_cannot_be_done_is_refused(finished, job, phrase):
    finished()(f"--job={job}", status=2).Says(phrase)


def test_a_set_whose_method_lacks_its_return_is_not_dropped_in_silence(new_run, toy, monkeypatch):
    monkeypatch.setattr(toy.Plain, "Test", lambda self: None)
    assert "eval_test" not in new_run()().Says("Plain.Test() returns None", "return p").result
