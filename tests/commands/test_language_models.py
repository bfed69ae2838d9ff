"""The registered language models from the command line, and the vocabulary that a run keeps."""

import json
import math
import re
import shutil

import pytest
import tensorflow as tf

from tests.docs import pages

TEXT = "".join(f"the cat {i} sat on a naïve 日本 😀\n" for i in range(20))
QUICK = "input.length:8; input.batch_size:4; train.fuse_kernels:False; task.decode.max_steps:12"
STACK = "task.lm.stack"
TINY = f"{QUICK}; {STACK}.num_layers:1; {STACK}.mdl_dim:8; {STACK}.hidden_dim:8"
ADAM = "train.optimizer.adam_variables:."  # Muon's products are slow to trace.
OWN = "lm.own.Transformer"


def Data(folder, text=TEXT):
    (folder / "input.txt").write_text(text, "utf-8")
    return f"--data_dir={folder}"


def Lines(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.fixture(scope="module")
def trained(new_run, tmp_path_factory):
    run = new_run(OWN)
    run.data = tmp_path_factory.mktemp("text")
    slowly = "train.lr_schedule.warmup_steps:40; train.save_interval_steps:2"  # It hardly learns.
    run.outcome = run(Data(run.data), TINY, "--max_steps=4", slowly)
    return run


@pytest.fixture
def moved(trained, tmp_path):
    return trained.CopyTo(tmp_path).As(None)


def test_it_scores_the_last_tenth(trained):
    count = int(re.search(r"Dev: (\d+) tokens of 263 kinds", trained.outcome.err)[1])
    assert TEXT[-count - 1] == "\n" and count <= len(TEXT) / 4  # It starts with a passage.
    result = trained.outcome.result
    assert result["eval_dev"]["log_pplx"] == pytest.approx(math.log(263), abs=0.1)
    assert "eval_test" not in result


def test_it_resumes_exactly(trained, moved):
    for path in moved.path.glob("train/ckpt-00000004*"):
        path.unlink()
    assert moved().result["start_step"] == 2
    moved.AssertSameAs(trained)


@pytest.mark.slow
def test_a_moved_run_predicts_and_exports_without_its_data(trained, moved, tmp_path):
    prompts, hidden = ["naïve 😀", ""], trained.data.rename(tmp_path / "hidden")
    respelt = "\ufeffNai\u0308ve\u00a0😀\r"
    try:
        flags = (f"--prompt={text}" for text in [*prompts, respelt])
        *lines, same_text = Lines(moved("--mode=predict", *flags))
        moved("--mode=write_inference_graph")
    finally:
        hidden.rename(trained.data)
    assert [x["text"] for x in lines] == [x["input"] + x["continuation"] for x in lines]
    assert [x["input"] for x in lines] == prompts
    assert all(x["continuation"] and x["truncated"] for x in lines)
    export = moved.path / "export/saved_model"
    assert len(list(export.glob("assets.extra/characters-*.json"))) == 1
    loaded = tf.saved_model.load(str(export))
    served = loaded.signatures["serving_default"](prompt=tf.constant(prompts[::-1]))
    assert [x.decode() for x in served["continuation"].numpy()[::-1]] == [
        x["continuation"] for x in lines
    ]
    assert same_text["continuation"] == lines[0]["continuation"]
    again = loaded.signatures["serving_default"](prompt=tf.constant([respelt]))
    assert again["continuation"][0] == served["continuation"][1] and again["truncated"][0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="which the training text does not"):
        loaded.signatures["serving_default"](prompt=tf.constant(["the ש"]))
    feeds = {"ids": tf.constant([[3 + ord("\n")]]), "lengths": tf.constant([1])}
    same, other = (loaded.signatures["ids"](**feeds, seed=tf.constant(n, tf.int64)) for n in (0, 1))
    assert same["continuation"][0] == served["continuation"][0] != other["continuation"][0]


@pytest.mark.slow
def test_the_manuals_onnx_script_continues_as_predict_does(moved):
    greedy = moved("--mode=predict", "--prompt=naïve 😀", "task.decode.strategy:greedy").result
    moved("--mode=write_inference_graph", "--export_format=onnx")
    by_onnx = pages.RunWithoutTensorFlow("text.md", "onnxruntime", moved.path, "export", "naïve 😀")
    assert by_onnx == greedy["continuation"] + "\n"


def test_a_prompt_in_another_script_is_refused(moved):
    moved("--mode=predict", "--prompt=the ש", status=2).Says("--prompt has 'ש' (U+05E9)")


@pytest.mark.parametrize("fault", ["has changed", "is missing"])
def test_a_damaged_vocabulary_is_refused(moved, fault):
    [path] = moved.path.glob("control/assets/*")
    path.write_bytes(path.read_bytes().replace("ï".encode(), "é".encode()))
    if fault == "is missing":
        path.unlink()
    moved("--mode=predict", "--prompt=a", status=2).Says(path, fault)


def test_a_warm_start_says_how_to_keep_the_old_vocabulary(trained, new_run, tmp_path):
    [kept] = trained.path.glob("control/assets/*")
    start = Data(tmp_path, TEXT.replace("ï", "é")), TINY, ADAM, f"--init_from={trained.path}"
    run = new_run(OWN)
    run(*start, status=2).Says("other tokens", f"input.tokenizer.vocab:{kept}", "--reset_trainer")
    given = shutil.copy(kept, tmp_path / ".mine.json")
    run(*start, "--reset_trainer", f"input.tokenizer.vocab:{given}", "--job=controller")
    assert [p.read_bytes() for p in run.path.glob("control/assets/*")] == [kept.read_bytes()]
    assert str(given) not in (run.path / "control/run.json").read_text()


def test_another_kind_of_tokenizer_is_refused(moved):
    other = "input.tokenizer.cls:type/lingo.core.tokenizers/ByteTokenizer"
    moved("--mode=predict", "--prompt=a", other, status=2).Says("input.tokenizer does not match")


@pytest.mark.slow
def test_a_tokenizer_that_is_chosen_by_its_class_is_learned_and_kept(new_run, tmp_path):
    run, pieces = new_run(OWN), "type/lingo.core.tokenizers/SentencePieceTokenizer"
    chosen = f"input.tokenizer.cls:{pieces}"
    run(Data(tmp_path), TINY, ADAM, chosen, "input.tokenizer.vocab_size:290", "--max_steps=0").Says(
        "tokens of 290 kinds"
    )
    assert len(list(run.path.glob("control/assets/sentencepiece-*.model"))) == 1
    outcome = run("--mode=predict", "--prompt=the 😀 ש", chosen, "input.characters:None")
    assert outcome.result["text"].startswith("the 😀 ש")
    assert "code has changed" not in outcome.err
    assert "eval_dev" in run.As(None)(chosen, "--job=evaler_dev").result


@pytest.mark.parametrize(("strategy", "unused"), [("greedy", "top_k"), ("sample", "beam_size")])
def test_what_the_strategy_does_not_use_is_refused(moved, strategy, unused):
    flags = f"task.decode.strategy:{strategy}", f"task.decode.{unused}:3"
    moved("--mode=predict", "--prompt=a", *flags, status=2).Says(f"{unused} has no effect")


def test_it_needs_data(new_run):
    new_run("lm.shakespeare.Transformer")(TINY, status=2).Says("Add --download, or --data_dir")


@pytest.mark.slow
def test_experts_report_their_load(new_run, tmp_path):
    run = new_run("lm.shakespeare.Moe")
    train = run(Data(tmp_path), TINY, f"{STACK}.num_layers:2", ADAM, "--max_steps=1").result[
        "train"
    ]
    assert train["loss"] == pytest.approx(train["log_pplx"] + 0.01 * train["moe_balance_loss"])
    assert train["moe_max_load"] >= 1 > train["moe_dropped"] >= 0


@pytest.mark.slow
def test_words_are_continued_after_a_space(new_run, tmp_path):
    run = new_run("lm.wikitext2.Lstm")
    run(Data(tmp_path), QUICK, ADAM, "task.lm.softmax.num_sampled:8", "--max_steps=1")
    (prompts := tmp_path / "prompts.txt").write_text("the cat\n\nhat\n")
    lines = Lines(run("--mode=predict", f"--inputs={prompts}", "task.decode.num_hyps:2"))
    assert [line["input"] for line in lines] == [f"{prompts}:1", f"{prompts}:3"]
    assert lines[0]["text"].startswith("the cat ")
    assert len(lines[0]["other_continuations"]) == 1
