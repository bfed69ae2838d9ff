"""lm.pretrained.Decoder on tiny random models: as they are, and tuned."""

import io
import json
import shutil
import sys

import numpy as np
import pytest

import lingo
from lingo import model_registry
from lingo.core import pretrained
from lingo.core.data.readers import table
from lingo.core.devices import memory
from lingo.core.serving import onnx_files
from lingo.tasks.lm.pretrained import conversations, handler
from lingo.tasks.lm.pretrained.input_generator import TuningInput
from tests.core.pretrained import tiny_models
from tests.core.pretrained.chats import Turns
from tests.docs import pages

MODEL = "lm.pretrained.Decoder"
LLAMA = tiny_models.Folder("llama")
PUBLISHED = f"--pretrained={LLAMA}"


def WriteLines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def ChatMl(turns):
    return "".join(f"<|im_start|>{x['role']}\n{x['content']}<|im_end|>\n" for x in turns)


@pytest.fixture(scope="module")
def tokenizer():
    return pretrained.Open(str(LLAMA)).Tokenizer().Instantiate()


@pytest.fixture(scope="module")
def network():
    return tiny_models.Load(LLAMA)


class Terminal(io.StringIO):
    """It keeps what it showed at each flush."""

    shown = ()

    def isatty(self):
        return True

    def flush(self):
        self.shown += (self.getvalue(),)


def test_the_published_model_replies_to_prompts_and_conversations(tmp_path, tokenizer, network):
    def Reply(turns):
        prompt, new = tokenizer.Encode(ChatMl(turns) + "<|im_start|>assistant\n"), []
        for _ in range(5):
            new.append(int(tiny_models.Logits(network, prompt + new)[-1].argmax()))
        assert not set(new) & set(tokenizer.end_ids)
        return tokenizer.Decode(new)

    longer = Turns("the", "cat", "sat", system="this")
    rows = [
        {"messages": longer[1:], "system": "this"},
        {"messages": Turns("the cat", "the right answer")},
    ]
    overrides = {"task.decode.max_steps": 5}
    run = lingo.Load(tmp_path / "none", model=MODEL, pretrained=LLAMA, overrides=overrides)
    lines = run.Predict(WriteLines(tmp_path / "chats.jsonl", rows), prompts="the cat")
    short = Reply(Turns("the cat"))
    assert [line["continuation"] for line in lines] == [short, Reply(longer), short]
    assert not run.logdir.exists()
    ids = tokenizer.Encode("the cat")
    logits = run.task.LogitsOfIds([ids])["logits"][0]
    np.testing.assert_allclose(logits, tiny_models.Logits(network, ids), atol=1e-5)

    rows = [{"messages": Turns("a", "b")[1:]}, {"messages": Turns("the " * 200)}]
    with pytest.raises(ValueError, match=r"(?s)line 1: .* a user's turn.*line 2: .* context, 128"):
        run.Predict(WriteLines(tmp_path / "bad.jsonl", rows))


@pytest.mark.parametrize(("model", "name"), [(MODEL, "llama"), ("lm.gpt2.Small", "gpt2")])
def test_a_published_repetition_penalty_is_followed_and_exported(tmp_path, model, name):
    folder = tiny_models.Copy(name, tmp_path / name)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    task = lingo.Load(tmp_path / "none", model=model, pretrained=folder).task
    assert task.search.params.repetition_penalty == 1.5
    written = json.loads(task.HuggingFaceFiles()["generation_config.json"])
    assert written["repetition_penalty"] == task.ServingMetadata()["repetition_penalty"] == 1.5


@pytest.mark.slow
def test_the_manuals_onnx_script_replies_as_predict_does(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "_LARGE_BYTES", 1024)  # As for a model of a real size.
    overrides = {"task.decode.max_steps": 12, "task.decode.repetition_penalty": 2}
    run = lingo.Load(tmp_path / "none", model=MODEL, pretrained=LLAMA, overrides=overrides)
    run.Export("onnx")
    (line,) = run.Predict(prompts="the cat")
    reply = pages.RunWithoutTensorFlow(
        "pretrained.md", "onnxruntime", run.logdir, "export", "the cat"
    )
    assert line["continuation"] and reply == line["continuation"] + "\n"


@pytest.mark.slow
def test_no_steps_score_the_published_model_on_the_answers(new_run, tmp_path, tokenizer, network):
    # The first two share a batch, in which one is padded.
    chats = [Turns("the cat", "sat"), Turns("the mat", "is"), Turns("a", "b", "c", "d", system="e")]
    rows = [{"messages": turns} for turns in chats]
    rows[-1]["system"] = "e"  # Some data sets say it twice.
    WriteLines(tmp_path / "data/test.jsonl", rows)
    WriteLines(tmp_path / "data/train.jsonl", [{"messages": Turns("this", "that")}])
    losses = []
    for turns in chats:
        ids = tokenizer.Encode(ChatMl(turns))
        logits = tiny_models.Logits(network, ids)
        log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        for index in (i for i, turn in enumerate(turns) if turn["role"] == "assistant"):
            start = len(tokenizer.Encode(ChatMl(turns[:index]) + "<|im_start|>assistant\n"))
            end = ids.index(tokenizer.eos_id, start)
            losses += [-log_probs[at - 1, ids[at]] for at in range(start, end + 1)]
    outcome = new_run(MODEL)(PUBLISHED, f"--data_dir={tmp_path / 'data'}", "--max_steps=0")
    assert outcome.result["eval_test"]["log_pplx"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert outcome.result["eval_test"]["num_samples"] == 3


@pytest.mark.slow
def test_a_tuned_run_resumes_exactly_and_is_whole_without_the_published_files(
    new_run, tmp_path, monkeypatch
):
    rows = "".join(f"the cat {i}{'!' * (i % 7)},sat\n" for i in range(24))
    (data := tmp_path / "pairs.csv").write_text(f"ask,say\n{rows}")
    folder, whole = tiny_models.Copy("llama3", tmp_path / "llama3"), new_run(MODEL)
    flags = [f"--data_dir={data}", "input.prompt_column:ask", "input.completion_column:say"]
    flags += ["train.learning_rate:0.04", "train.lora.also_train:softmax", "train.lora.rank:2"]
    flags += ["train.lora.frozen_dtype:bfloat16", "task.lm.stack.remat:True"]
    flags += ["train.save_interval_steps:10", "train.save_max_to_keep:9", "--job=trainer"]
    assert whole(f"--pretrained={folder}", *flags).result["step"] == 30
    assert whole.Column("loss")[-1] < whole.Column("loss")[0] / 2
    assert len(list(whole.path.glob("train/base-*.index"))) == 1
    whole(PUBLISHED, "--mode=predict", "--prompt=a", status=2).Says("holds a run of --pretrained")

    shutil.rmtree(folder)
    resumed = whole.CopyTo(tmp_path).As(None)
    for path in resumed.path.glob("train/ckpt-000000[23]0.*"):
        path.unlink()
    assert resumed("--job=trainer").result["start_step"] == 10
    resumed.AssertSameAs(whole)
    (asked := tmp_path / "asked.csv").write_text("ask\nthe cat 99\n")
    run = lingo.Load(resumed.path)
    assert run.Predict(asked) == [{"input": f"{asked}:2", "continuation": "sat"}]
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert run.Predict(prompts="the cat 99")[0]["continuation"] == "sat"
    assert list(dict.fromkeys(terminal.shown)) == ["", "s", "sat", "sat\n"]


def test_a_terminal_gets_whole_characters_and_no_escapes(tokenizer, capsys):
    echo, pieces = handler.TextStreamer(tokenizer), []
    with echo.Showing():
        for token_id in [0, *tokenizer.Encode("é\x1bx")]:
            echo.Add([token_id])
            pieces.append(capsys.readouterr().err)
    echo.Add([token_id])
    assert [*pieces, capsys.readouterr().err] == ["", "", "é", "", "x", ""]


@pytest.mark.slow
def test_running_text_comes_in_windows_after_the_start_token(tmp_path):
    (data := tmp_path / "text.txt").write_text("".join(f"the cat {i} sat\n" for i in range(80)))
    folder = tiny_models.Folder("llama3")
    options = {"pretrained": folder, "data_dir": data, "job": "trainer", "max_steps": 0}
    run = lingo.Train(MODEL, logdir=tmp_path / "run", **options)
    batch = run.Batch("train")
    assert batch.ids.shape == [4, 128] and not np.any(batch.ids[:, 0])
    np.testing.assert_array_equal(batch.ids[:, 1:], batch.labels[:, :-1])
    handler = run.task.CreatePredictHandler()
    assert handler.ReadPrompt("the cat") == ("the cat", [0, 284, 281])


def test_every_bad_conversation_is_named_by_its_line(new_run, tmp_path):
    def Refused(*rows):
        path = WriteLines(tmp_path / "chats.jsonl", [{"messages": x} for x in [good, *rows]])
        flags = PUBLISHED, f"--data_dir={path}", "input.dev_share:0"
        return new_run(MODEL)(*flags, status=2)

    good = Turns("the", "cat")
    Refused(
        Turns("the"),
        [good[0], {"role": "bot", "content": "cat"}],
        Turns("the", " "),
        [good[0], {**good[1], "tool_calls": [{}]}],
        [good[0], {"role": "assistant", "content": ["cat"]}],
        "the cat",
    ).Says(
        "chats.jsonl, line 2: the conversation has no answer",
        "line 3: turn 2 has the role 'bot'",
        "line 4: turn 2 is an empty answer",
        "line 5: turn 2 has tool_calls",
        "line 6: turn 2 needs a content that is text",
        "line 7: messages must be a list",
    )
    Refused(Turns("this", "the cat " * 70)).Says("line 2: the conversation has 1", "context is 128")


ASKED, SAID = Turns("the\n\ncat", "sat")
PARTS = [{"type": "text", "text": text} for text in ("s", "at")]


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [
                {"from": "human", "value": "the\n\ncat"},
                {"from": "gpt", "value": "sat"},
            ]
        },
        {"messages": [ASKED, {"role": "assistant", "content": PARTS, "train": True}]},
        {"prompt": [ASKED], "completion": [SAID], "label": True},
        {"instruction": "the", "input": "cat", "output": "sat", "text": "A title"},
        {"prompt": "the\n\ncat", "input": "cat", "completion": "sat"},
    ],
)
def test_the_usual_layouts_hold_the_same_conversation(tmp_path, row):
    path = WriteLines(tmp_path / "chats.jsonl", [row])
    p = TuningInput.Params(name="input", data_dir=str(path), conversations=True, dev_share=0)
    assert conversations.AreIn(p)
    assert list(map(conversations.TurnsOfExample, p.Instantiate().examples)) == [[ASKED, SAID]]
    column = conversations.PromptColumn(path, p, None)
    (asked,) = table.ReadTable(path, conversations.WithOptional([column], p))
    assert conversations.TurnsOfRow(asked, [column])[0] == ASKED


@pytest.mark.parametrize(
    ("fields", "settings", "turns"),
    [
        ({"system_prompt": "s"}, {}, Turns("a", "b", system="s")),
        ({"history": [["c", "d"]], "system": "s"}, {}, Turns("c", "d", "a", "b", system="s")),
        ({"history": [], "context": "c"}, {}, Turns("a\n\nc", "b")),
        ({"context": "c"}, {"completion_column": "context"}, Turns("a", "c")),
        ({"input": "c"}, {"prompt_column": "input"}, Turns("c", "b")),
        ({"input": "c", "context": "d"}, {"prompt_column": "input"}, Turns("c\n\nd", "b")),
        ({"input": "c", "context": "d"}, {}, Turns("a\n\nc\n\nd", "b")),
        ({"prompt": "Divide 15 by", "input": "5"}, {}, Turns("Divide 15 by\n\n5", "b")),
        ({"prompt": "Add 5 and 15", "input": "5"}, {}, Turns("Add 5 and 15", "b")),
        ({"prompt": "5 and 15", "input": "5"}, {}, Turns("5 and 15", "b")),
    ],
)
def test_what_an_answer_depends_on_is_shown_to_the_model(tmp_path, fields, settings, turns):
    path = WriteLines(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "b", **fields}])
    p = TuningInput.Params(data_dir=str(path), conversations=True, dev_share=0, **settings)
    assert list(map(conversations.TurnsOfExample, p.Instantiate().examples)) == [turns]
    column = conversations.PromptColumn(path, p, None)
    (asked,) = table.ReadTable(path, conversations.WithOptional([column], p))
    assert conversations.TurnsOfRow(asked, [column]) == turns[:-1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": [ASKED, SAID], "tools": [{"name": "a"}]}], "line 1: .* has tools"),
        ([{"prompt": "a", "completion": "b", "tools": [{"name": "a"}]}], "line 1: .* has tools"),
        (
            [{"prompt": [ASKED], "completion": [SAID]}, {"prompt": "a", "completion": "b"}],
            "0.jsonl has prompt and completion as lists of turns, but",
        ),
        ([{"messages": [ASKED, {**SAID, "loss_mask": 0}]}], "line 1: turn 2 has the key loss_mask"),
        ([{"prompt": "a", "completion": "b", "label": False}], "line 1: its label is false"),
        ([{"prompt": "a", "completion": "b", "history": "c"}], "line 1: history must list"),
        ([{"prompt": str([ASKED]), "completion": str([SAID])}], "line 1: .* saved as text"),
        (
            [{"messages": [ASKED, SAID]}, {"prompt": "a", "completion": "b"}],
            "0.jsonl has messages, but .*1.jsonl has prompt and completion",
        ),
    ],
)
def test_what_would_not_be_heeded_is_refused(tmp_path, rows, message):
    for number, row in enumerate(rows):
        WriteLines(tmp_path / f"{number}.jsonl", [row])
    p = TuningInput.Params(name="input", data_dir=str(tmp_path), conversations=True)
    with pytest.raises(ValueError, match=message):
        list(p.Instantiate().examples)


def Untrained(tmp_path, folder, rows):
    data = WriteLines(tmp_path / "chats.jsonl", [{"messages": turns} for turns in rows])
    options = {"data_dir": data, "job": "trainer", "max_steps": 0}
    overrides = {"input.dev_share": 0}
    return lingo.Train(
        MODEL, pretrained=folder, logdir=tmp_path / "run", overrides=overrides, **options
    )


def Asked(run, text):
    return run.task.input.tokenizer.Decode(run.task.CreatePredictHandler().ReadPrompt(text).ids)


@pytest.mark.slow
def test_a_base_model_with_a_template_continues_text_and_ends_answers_its_own_way(tmp_path):
    folder = tiny_models.Copy("llama", tmp_path / "base")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["eos_token"] = "<|endoftext|>"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    assert Asked(lingo.Load(tmp_path / "none", model=MODEL, pretrained=folder), "the") == "the"
    run = Untrained(tmp_path, folder, [Turns("the", "cat")])
    labels = run.task.input.tokenizer.Decode(run.Batch("train").labels[0])
    assert labels == "user\nthe<|endoftext|>\n<|im_start|>assistant\ncat<|endoftext|>"


@pytest.mark.slow
def test_the_export_of_a_model_without_a_template_asks_as_its_run_does(tmp_path):
    (tiny_models.Copy("llama", tmp_path / "base") / "chat_template.jinja").unlink()
    run = Untrained(tmp_path, tmp_path / "base", [Turns("the", "cat")])
    path = run.Export("huggingface")["huggingface"]["path"]
    exported = lingo.Load(tmp_path / "none", model=MODEL, pretrained=path)
    assert Asked(exported, "the") == Asked(run, "the") == "the\n"


@pytest.mark.slow
def test_a_bare_prompt_gets_the_one_system_prompt_of_the_data(tmp_path):
    def Trained(name, *prompts):
        chats = [[{"role": "system", "content": x}, *Turns("the", "cat")] for x in prompts]
        return Untrained(tmp_path / name, LLAMA, chats)

    run = Trained("one", *["a mat"] * 39, "a mat ")
    path = run.Export("huggingface")["huggingface"]["path"]
    exported = lingo.Load(tmp_path / "none", model=MODEL, pretrained=path)
    assert Asked(run, "the") == Asked(exported, "the")
    assert Asked(run, "the").startswith(ChatMl([{"role": "system", "content": "a mat"}]))
    assert "a mat" not in Asked(Trained("two", "a mat", "a hat"), "the")


def test_a_conversation_without_the_usual_system_prompt_is_a_copy(tmp_path):
    train = [Turns(f"q{n}", "a", system="usual") for n in range(10)]
    train.append(Turns("q1", "a", system="another"))
    test = [Turns("q1", "a"), Turns("q2", "a", system="another"), Turns("new", "a")]
    for name, chats in {"train": train, "test": test}.items():
        WriteLines(tmp_path / f"{name}.jsonl", [{"messages": turns} for turns in chats])
    p = TuningInput.Params(data_dir=str(tmp_path), conversations=True, dev_share=0)
    trained = map(conversations.TurnsOfExample, TuningInput.ExamplesFor(p))
    assert list(trained) == [train[0], *train[2:]]


@pytest.mark.slow
def test_long_conversations_are_rematerialised_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(model_registry.GetClass(MODEL), "MAX_KEPT_BYTES", 200_000)
    short, long = Turns("the", "cat"), Turns("the cat " * 50, "sat")
    assert not Untrained(tmp_path / "a", LLAMA, [short]).task.params.lm.stack.remat
    assert Untrained(tmp_path / "b", LLAMA, [short, long]).task.params.lm.stack.remat
    monkeypatch.setattr(memory, "Total", lambda: 500_000)
    with pytest.raises(ValueError, match=r"line 2: .* can attend over about"):
        Untrained(tmp_path / "c", LLAMA, [short, long])


def test_a_template_that_refuses_every_conversation_is_named(new_run, tmp_path):
    folder = tiny_models.Copy("llama", tmp_path)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('No') }}")
    outcome = new_run(MODEL)(f"--pretrained={folder}", "--mode=predict", "--prompt=a", status=2)
    outcome.Says(f"{folder} cannot hold", "refuses it: No.", "input.conversations=False")


def test_other_models_refuse_conversations_and_the_flag(new_run, tmp_path):
    path = WriteLines(tmp_path / "chats.txt", [{"messages": Turns("the", "cat")}] * 20)
    run = new_run("lm.own.Transformer")
    run(f"--data_dir={path}", status=2).Says("'messages'", "lm.pretrained.Decoder")
    run(PUBLISHED, status=2).Says("--pretrained has no effect")


@pytest.mark.parametrize(("per_epoch", "steps"), [(2, 30), (50, 150), (140, 300), (9000, 9000)])
def test_the_steps_follow_the_data(per_epoch, steps):
    assert model_registry.GetClass(MODEL)()._Steps(per_epoch) == steps
