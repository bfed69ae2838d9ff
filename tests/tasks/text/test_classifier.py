"""text.pretrained.Classifier on tiny random encoders: its data, its training and its exports."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import lingo
from lingo import model_registry
from lingo.core.runtime import checkpoint_folder
from lingo.errors import DataError, UserError
from tests.tasks.catalogues import WriteFiles
from tests.tasks.text import made_up
from tests.tasks.text.made_up import Table, Text

MODEL = "text.pretrained.Classifier"
BERT = made_up.TINY / "bert"


def Train(data, logdir, overrides=(), pretrained=BERT, **keywords):
    overrides = {"train.learning_rate": 0.01, "train.fuse_kernels": False, **dict(overrides)}
    return lingo.Train(
        MODEL, data_dir=data, logdir=logdir, pretrained=pretrained, overrides=overrides, **keywords
    )


def Derived(data, **settings):
    """The model's params, with all that follows from the data."""
    model, p = model_registry.GetClass(MODEL)(), model_registry.GetParams(MODEL, "Train")
    settings |= {"input.data_dir": str(data), "task.pretrained": str(BERT)}
    for key, value in model.ProposeParams(p.Set(**settings)):
        p.Set(**{key: settings.get(key, value)})
    return p


def Exported(run, tmp_path):
    """The run as lingo reads its export for transformers, and that export's config."""
    folder = run.logdir / "export/huggingface"
    run.Export("huggingface")
    again = lingo.Load(tmp_path / "none", model=MODEL, pretrained=folder)
    return again, json.loads((folder / "config.json").read_text())


@pytest.mark.slow
def test_a_rare_class_is_learnt_and_every_export_agrees(tmp_path):
    counts = {"cat": 200, "dog": 100, "film": 6}
    rows = [(Text(word, n), word) for word, count in counts.items() for n in range(count)]
    folder = made_up.Copy("bert", tmp_path / "bert", dtype="float16", torch_dtype="float16")
    run = Train(Table(tmp_path / "texts.csv", rows), tmp_path / "run", pretrained=folder)
    shutil.rmtree(folder)
    assert run.result["decoder_dev"]["macro_f1"] == 1

    run = lingo.Load(run.logdir, overrides={"task.predict_embedding": True})
    texts = [Text(word, 500) for word in counts]
    lines = run.Predict(prompts=texts)
    assert [line["label"] for line in lines] == list(counts)
    feeds = run.task.input.Collate([run.task.input.Encode(text)[0] for text in texts])
    feeds = {name: np.int32(x) for name, x in feeds.items()}
    session = onnxruntime.InferenceSession(run.Export("onnx")["onnx"]["path"])
    probs, embeddings = session.run(["probs", "embedding"], feeds)
    np.testing.assert_allclose(probs.max(1), [x["probability"] for x in lines], atol=1e-5)
    np.testing.assert_allclose(embeddings, [x["embedding"] for x in lines], atol=1e-5)
    saved = tf.saved_model.load(str(run.logdir / "export/saved_model"))
    np.testing.assert_allclose(saved.signatures["default"](**feeds)["probs"], probs, atol=1e-5)

    again, config = Exported(run, tmp_path)
    assert config["id2label"] == {"0": "cat", "1": "dog", "2": "film"}
    assert config["dtype"] == config["torch_dtype"] == "float32"
    found = [line["probability"] for line in again.Predict(prompts=texts)]
    np.testing.assert_allclose(found, probs.max(1), atol=1e-5)
    with pytest.raises(DataError, match="is a pair of texts, but the model reads single ones"):
        run.Predict(Table(tmp_path / "pairs.csv", [("a", "b")], ("text", "text_pair")))


@pytest.mark.slow
def test_a_run_on_pairs_and_numbers_resumes_exactly(tmp_path):
    values = {"good": 5200.5, "bad": 4800.5}
    rows = [(Text("film", n), word, x + n) for n in range(40) for word, x in values.items()]
    data = Table(tmp_path / "pairs.csv", rows, ("sentence1", "sentence2", "score"))
    options = {"overrides": {"task.network.stack.dropout_prob": 0.01}, "max_steps": 60}
    whole = Train(data, tmp_path / "whole", **options)
    Train(data, tmp_path / "cut", pause_at=7, job="trainer", **options)
    cut = Train(data, tmp_path / "cut", job="trainer", **options)
    assert cut.result["start_step"] == 7
    ours, theirs = (checkpoint_folder.ReadFrom(x.logdir, "last")[1] for x in (whole, cut))
    for name in (name for name in ours if name.startswith("classifier/")):
        np.testing.assert_array_equal(ours[name], theirs[name])

    assert whole.result["decoder_dev"]["rmse"] < 60  # The mean would give 200.
    [line] = whole.Predict(prompts="film a b\tgood")
    again, config = Exported(whole, tmp_path)
    assert config["problem_type"] == "regression"
    pair = Table(tmp_path / "pair.csv", [("film a b", "good")], ("premise", "hypothesis"))
    assert again.Predict(pair)[0]["value"] == pytest.approx(line["value"], rel=1e-5)
    with pytest.raises(DataError, match="is one text, but the model reads pairs"):
        whole.Predict(prompts="film")

    rows = [(Text("dog", n), "good", 5000.5 + n / 100) for n in range(20)]
    narrow = Table(tmp_path / "narrow.csv", rows, ("sentence1", "sentence2", "score"))
    warm = Train(narrow, tmp_path / "warm", init_from=whole.logdir, reset_trainer=True, max_steps=0)
    assert warm.Predict(prompts="film a b\tgood")[0]["value"] == pytest.approx(line["value"])


@pytest.mark.slow
def test_mistakes_in_a_notebook_are_named(tmp_path):
    class Frame(list):
        """Like a pandas DataFrame, it iterates over the names of its columns."""

        columns = ("cat",)

    rows = [(Text(word, n), word) for word in ("cat", "dog") for n in range(10)]
    data = Table(tmp_path / "texts.csv", rows, ("Customer message", "Team"))
    with pytest.raises(UserError, match="data_dir must be the path of a file or folder, not a Fr"):
        Train(Frame(), tmp_path / "run")
    with pytest.raises(DataError, match=r"or set input.text_column and input.label_column"):
        Train(data, tmp_path / "run")
    columns = {"input.text_column": "Customer message", "input.label_column": "Team"}
    run = Train(data, tmp_path / "run", columns, max_steps=1)

    for table in (Frame(["cat"]), {"cat": ["dog", "film"]}):
        with pytest.raises(UserError, match="prompts must be a list or a single column"):
            run.Predict(prompts=table)
    with pytest.raises(UserError, match="Prompt 2 of 2 is nan, which is not text"):
        run.Predict(prompts=["cat", float("nan")])
    with pytest.raises(DataError, match=r"a text is empty. This is prompt 2 of 3"):
        run.Predict(prompts=["cat", " ", "dog"])
    assert [x["input"] for x in run.Predict(prompts=np.array(["dog", "cat"]))] == ["dog", "cat"]


@pytest.mark.slow
def test_several_labels_are_learnt_with_lora(tmp_path):
    words = {"cat": (1, 0), "dog": (0, 1), "cat dog": (1, 1), "film": (0, 0)}
    rows = [(Text(word, n), *flags) for word, flags in words.items() for n in range(40)]
    data = Table(tmp_path / "texts.csv", rows, ("comment", "cat", "dog"))
    overrides = {"input.label_columns": ["cat", "dog"], "train.lora.rank": 4}
    run = Train(data, tmp_path / "run", overrides, made_up.TINY / "xlm-roberta", max_steps=200)
    texts = [Text(word, 5) for word in words]
    for served in (run, Exported(run, tmp_path)[0]):
        found = [sorted(line["labels"]) for line in served.Predict(prompts=texts)]
        assert found == [["cat"], ["dog"], ["cat", "dog"], []]


@pytest.mark.slow
def test_no_steps_score_the_published_head_on_files(tmp_path):
    rows = made_up.Expected("bert")[:3:2]
    for split, suffix in (("train", " film"), ("test", "")):
        for row, label in zip(rows, ("yes", "no"), strict=True):
            (tmp_path / "data" / split / label).mkdir(parents=True)
            (tmp_path / "data" / split / label / "a.txt").write_text(row["texts"][0] + suffix)
    run = Train(tmp_path / "data", tmp_path / "run", max_steps=0)
    logits = np.array([row["logits"] for row in rows])[:, [2, 0]]
    loss = np.mean(np.logaddexp(*logits.T) - logits.diagonal())
    assert run.result["eval_test"]["loss"] == pytest.approx(loss, rel=1e-4)
    assert "1 of them are over 25 tokens, and are cut" in run.task.input.Summary()
    with pytest.raises(DataError, match="most of its tokens are unknown"):
        run.Predict(prompts="猫が好き")
    refused, answered, empty = run.Predict(prompts=["猫が好き", "The cat", ""], keep_refused=True)
    assert refused["error"].startswith("The prompt: most of its tokens are unknown")
    assert [answered] == run.Predict(prompts="The cat")
    assert empty == {"input": "", "error": "The prompt: a text is empty."}
    with pytest.raises(DataError, match="has a head for other classes"):
        Train(Table(tmp_path / "a.csv", [("cat", 0), ("dog", 1)]), tmp_path / "other", max_steps=0)
    with pytest.raises(UserError, match=r"set task\.network\.head_input='first'"):
        Train(tmp_path / "a.csv", tmp_path / "other", init_from=run.logdir, reset_trainer=True)
    (tmp_path / "new.txt").write_text("The\ncat")
    [line] = run.Predict(tmp_path / "new.txt")
    assert line["probability"] == pytest.approx(1 / (1 + np.exp(-np.ptp(logits[0]))), rel=1e-4)


def test_a_pass_has_each_text_once_in_batches_of_like_length(tmp_path):
    rows = [(Text("cat", n) + " is" * (n % 19), "ab"[n % 2]) for n in range(400)]
    settings = {"input.batch_tokens": 300, "input.dev_share": 0.0}
    generator = Derived(Table(tmp_path / "texts.csv", rows), **settings).input.Instantiate()
    batches = [batch for _, batch in generator.Stream(0, once=True).as_numpy_iterator()]
    assert sorted(x.decode() for batch in batches for x in batch["text"]) == sorted(dict(rows))
    masks = [batch["attention_mask"] for batch in batches]
    assert max(mask.size for mask in masks) <= 300 and max(map(len, masks)) == 32
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.size for mask in masks)


def test_a_text_in_other_case_is_a_copy(tmp_path):
    rows = [(Text("cat", n), "ab"[n % 2]) for n in range(10)]
    Table(tmp_path / "train.csv", rows)
    Table(tmp_path / "test.csv", [(rows[0][0].upper(), "a")])
    trained = Derived(tmp_path).input.Instantiate().examples
    assert [example.text for example in trained] == [text for text, _ in rows[1:]]


def test_a_question_beside_a_sentence_is_not_dropped(tmp_path):
    rows = [("cat", "dog", "a"), ("dog", "cat", "b")]
    with pytest.raises(DataError, match="could each be the text"):
        Derived(Table(tmp_path / "texts.csv", rows, ("question", "sentence", "label")))


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        (("question", "sentence", "label"), "could each be the text"),
        (("text", "gold"), "no column is named label .* Found 'text', 'gold'"),
    ],
)
def test_json_in_a_folder_is_refused_for_its_cause(tmp_path, fields, fault):
    (tmp_path / "rows.jsonl").write_text(json.dumps(dict.fromkeys(fields, "cat")))
    with pytest.raises(DataError, match=fault):
        Derived(tmp_path)


def test_an_answer_beside_a_question_is_read_as_the_user_says(tmp_path):
    rows = [("cat", "dog", "a"), ("dog", "cat", "b")]
    data = Table(tmp_path / "texts.csv", rows, ("question", "Answer", "label"))
    fault = "line 2: the column answer could be the second text"
    with pytest.raises(DataError, match=fault):
        Derived(data)
    assert Derived(data, **{"input.pair_column": "answer"}).input.form == "pair"
    assert Derived(data, **{"input.pair_column": ""}).input.form == "row"
    labelled = Derived(data, **{"input.label_column": "Answer"}).input
    assert (labelled.form, labelled.class_names) == ("row", ["cat", "dog"])
    with pytest.raises(DataError, match=fault):
        lingo.Load(tmp_path / "none", model=MODEL, pretrained=BERT).Predict(data)


def test_folders_that_are_named_by_numbers_are_classes(tmp_path):
    for number in range(75):
        (folder := tmp_path / f"train/{number % 25}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(Text("cat", number))
    p = Derived(tmp_path).input
    assert (p.label_kind, p.class_names) == ("class", [str(n) for n in range(25)])


def test_columns_may_have_any_names_and_json_may_have_lists(tmp_path):
    rows = [{"q": Text("cat", n), "a": "dog", "kinds": ["x", 7][: n % 3]} for n in range(9)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    names = {"text_column": "q", "pair_column": "a", "label_column": "kinds"}
    p = Derived(data, **{f"input.{key}": name for key, name in names.items()}).input
    assert (p.form, p.label_kind, p.class_names) == ("pair", "classes", ["7", "x"])


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ([("cat", "a"), ("", "b"), ("dog", "b")], "line 3"),
        ([("cat", "a"), ("dog", "a")], "has one class, 'a'"),
        ([("猫が好き", "a"), ("犬が好き", "b")], "tokens in the train set are unknown"),
    ],
)
def test_data_that_cannot_be_learnt_is_refused(tmp_path, rows, fault):
    with pytest.raises(DataError, match=fault):
        Train(Table(tmp_path / "texts.csv", rows), tmp_path / "run")


def test_predict_takes_the_files_that_training_does(tmp_path):
    names = ["cat/101", "cat/102.eml", "dog/103", "dog/104.txt"]
    WriteFiles(tmp_path, {name: Text("cat", n) for n, name in enumerate(names)})
    WriteFiles(tmp_path, {"dog/a.png": b"\x89PNG\r\n\x1a\n\0\0"})
    task = Derived(tmp_path, **{"input.dev_share": 0}).Instantiate().GetTask()
    accepted = filter(task.CreatePredictHandler().Accepts, sorted(tmp_path.glob("*/*")))
    assert list(accepted) == [tmp_path / name for name in names]
    assert [example.name for example in task.input.examples] == names


def test_a_document_among_the_texts_is_not_passed_over(tmp_path):
    WriteFiles(tmp_path, {"cat/a.txt": "cat", "dog/b.txt": "dog", "film/c.docx": b"PK\x03\x04\0"})
    with pytest.raises(DataError, match=r"c\.docx is not plain text"):
        list(Derived(tmp_path).input.Instantiate().examples)


def test_a_text_in_a_script_that_training_lacked_is_refused(tmp_path):
    p = Derived(made_up.Write(tmp_path))
    assert p.input.scripts == ["LATIN"]
    handler = p.Instantiate().GetTask().CreatePredictHandler()
    handler.ReadPrompt("cat is \u043a\u043e\u0442")
    russian = "a b " + "\u043a\u043e\u0442" * 2  # Most of its tokens are known.
    with pytest.raises(DataError, match="written in CYRILLIC letters, and no training text is"):
        handler.ReadPrompt(russian)
    p.input.scripts = []
    p.Instantiate().GetTask().CreatePredictHandler().ReadPrompt(russian)
