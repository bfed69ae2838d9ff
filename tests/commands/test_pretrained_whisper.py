"""asr.pretrained.Whisper on tiny random models: as they are, and tuned."""

import json
import shutil
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import lingo
from benchmarks import pretrained as benchmark
from lingo.core.nested_map import NestedMap
from lingo.core.pretrained import tensor_files
from lingo.errors import DataError
from lingo.tasks.asr import audio, transcripts
from lingo.tasks.asr.pretrained import handler, model, windows
from lingo.tasks.asr.pretrained.transcriber import DETECT, Transcriber
from tests.core.pretrained import tiny_models
from tests.tasks.asr import made_up

MODEL = "asr.pretrained.Whisper"
WHISPER = tiny_models.Folder("whisper")
RATE = 16000
WORDS = {"cat": 0.2, "(this)": 0.7}
"""The seconds of each word. The published model is not allowed to write a bracket."""


def Published(tmp_path, folder=WHISPER, **task):
    overrides = {f"task.{key}": value for key, value in task.items()}
    return lingo.Load(tmp_path / "none", model=MODEL, pretrained=folder, overrides=overrides)


def Text(run, ids):
    return transcripts.Normalize(run.task.tokens.Decode(ids))


def WriteTable(path, rows):
    """Each row is the samples of a recording, and its text."""
    lines = ["path,text"]
    for number, (samples, text) in enumerate(rows):
        made_up.Save(path.with_name(f"{path.stem}_{number}.wav"), samples, RATE)
        lines.append(f'{path.stem}_{number}.wav,"{text}"')
    path.write_text("\n".join(lines) + "\n", "utf-8")
    return path


def Say(word, take):
    sound = made_up.Voice(WORDS[word], RATE)
    return sound + np.random.default_rng(take).normal(0, 1e-4, len(sound))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whisper", "whisper_en"])
def test_the_published_model_writes_what_transformers_does(tmp_path, name):
    folder, expected = tiny_models.Folder(name), tiny_models.Expected(name)
    run = Published(tmp_path, folder)
    hiss = np.random.default_rng(0).normal(0, 0.01, 2 * RATE)
    *silent, line = run.Predict(folder / "sound.wav", arrays=[np.zeros(RATE), hiss])
    assert line["text"] == Text(run, expected["greedy"]) and line["truncated"]
    language = run.task.tokens.Decode([expected["language"]]) if "language" in expected else "en"
    assert line["language"] == language.strip("<|>")
    assert [(x["text"], x["pieces"]) for x in silent] == [("", [])] * 2
    assert run.Predict(arrays=[np.zeros(1)])[0]["text"] == ""
    assert not run.logdir.exists()


@pytest.mark.slow
def test_a_language_that_is_set_or_published_goes_into_the_prompt(tmp_path):
    expected, folder = tiny_models.Expected("whisper"), tiny_models.Copy("whisper", tmp_path / "m")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"language": "chinese"}))
    samples = audio.Read(folder / "sound.wav", RATE)[None]
    texts = set()
    for code, run in (
        ("zh", Published(tmp_path, folder)),
        ("fr", Published(tmp_path, language="fr")),
    ):
        found = run.task.Transcribe(run.task.theta, samples, tf.constant([samples.shape[1]]))
        texts.add(text := transcripts.Normalize(found.text[0].numpy().decode()))
        assert (found.language[0], text) == (code.encode(), Text(run, expected[f"greedy_{code}"]))
    assert len(texts) == 2


@pytest.mark.slow
def test_a_forced_prompt_gives_the_language_as_in_transformers(tmp_path):
    folder, tokens = tiny_models.Copy("whisper", tmp_path / "m"), Published(tmp_path).task.tokens

    def Language(generation, config, **others):
        for name, forced in (("generation_config.json", generation), ("config.json", config)):
            ids = forced and [[n, tokens.TokenId(f"<|{x}|>")] for n, x in enumerate(forced, 1)]
            fields = json.loads((WHISPER / name).read_text()) | {"language": None, "task": None}
            (folder / name).write_text(json.dumps(fields | {"forced_decoder_ids": ids} | others))
        return Published(tmp_path, folder).task.language_code

    english = ["en", "transcribe"]
    assert Language(["fr", "transcribe"], english) == "fr"
    assert Language(["left open", "transcribe"], english) is None
    assert Language(None, english) == "en"
    assert Language(english, english, task="transcribe") is None
    with pytest.raises(DataError, match=r"forced_decoder_ids.*translate"):
        Language(["fr", "translate"], None)


@pytest.mark.parametrize("is_sure", [False, True])
def test_most_of_a_long_recording_decides_a_doubtful_language(tmp_path, is_sure):
    """The greeting is quiet, and the rest is loud."""
    tokens, asked = Published(tmp_path).task.tokens, []

    def Aligned(_, samples, lengths, languages):
        asked.append(language := languages[0])
        if language == DETECT:
            language = int(np.abs(samples).max() > 0.1)
        window = {"rows": 0, "starts": 0, "ends": lengths[0], "languages": language, "lengths": 1}
        window |= {"ids": tokens.EncodePlain("ab"[language]), "log_probs": 0.0, "ended": True}
        window |= {"alignment": np.ones((2, 201)), "is_sure": is_sure}
        return {name: np.array([value]) for name, value in window.items()}

    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 14 * RATE).astype(np.float32)
    samples[: 4 * RATE] *= 0.1
    (line,) = handler.TimedTranscripts(tokens, DETECT, 1, 4).Predict([samples], Aligned)
    other, main, *_ = tokens.languages
    assert (line["language"], line["languages"]) == (main, [main, other] if is_sure else [main])
    assert line["text"].split() == ["a" if is_sure else "b"] + ["b"] * (asked.count(DETECT) - 1)
    assert asked.count(1) == (not is_sure)


@pytest.mark.slow
def test_a_window_keeps_a_language_that_it_is_sure_of(tmp_path, monkeypatch):
    """The first does, but not the next: one is short, one doubtful, and one may be noise."""
    monkeypatch.setattr(model, "_SURE_SECONDS", 2)
    run, pause = Published(tmp_path), np.zeros(6 * RATE)
    codes = list(run.task.tokens.languages)
    second = tf.constant([0.99, 0.99, 0.8, 0.99, 0, 0, 0, 0])
    probs = tf.pad(tf.stack([1 - second, second], 1), [[0, 0], [0, len(codes) - 2]])
    monkeypatch.setattr(Transcriber, "Listen", lambda *_: (probs, tf.one_hot(3, 8)))
    long, short = np.tile(Say("(this)", 0), 3), Say("cat", 0)
    samples = np.float32(np.concatenate([long, pause, short, *[pause, long] * 6]))

    def Heard(task):
        found = task.Transcribe(task.theta, samples[None], tf.constant([len(samples)]))
        return [x.decode() for x in (found.language[0].numpy(), *found.piece_languages[0].numpy())]

    # The main language, and then each window's. The text of the noise is dropped.
    assert Heard(run.task) == [codes[0], codes[1], *[codes[0]] * 6]
    assert set(Heard(Published(tmp_path, language=codes[0]).task)) == {codes[0]}


@pytest.mark.slow
def test_noise_does_not_vote_on_the_language(tmp_path, monkeypatch):
    task = Published(tmp_path).task
    heard = tf.one_hot([0, 1], len(task.tokens.languages)), tf.constant([0.9, 0.1])
    monkeypatch.setattr(Transcriber, "Listen", lambda *_: heard)
    samples = np.float32([*Say("(this)", 0), *np.zeros(6 * RATE), *Say("cat", 0)])[None]
    found = task.Transcribe(task.theta, samples, tf.shape(samples)[1:])
    assert found.language[0] == list(task.tokens.languages)[1]


@pytest.mark.slow
def test_a_window_with_too_much_text_is_halved_at_a_pause(tmp_path, monkeypatch):
    """A random model's text never ends."""
    monkeypatch.setattr(windows, "LONG_SECONDS", 2)
    run, word = Published(tmp_path, language="fr"), Say("(this)", 0)
    first = np.concatenate([word, word, np.zeros(RATE // 4)])
    short, long = run.Predict(arrays=[word, np.concatenate([first, word, word])])
    samples = np.float32(np.concatenate([first, word, word]))[None]
    found = run.task.Transcribe(run.task.theta, samples, tf.shape(samples)[1:])
    (start, cut), (end, _) = found.piece_starts[0].numpy(), found.piece_ends[0].numpy()
    assert start == 0 and 1.4 < cut == end < 1.65
    halves = run.Predict(arrays=np.split(samples[0], [round(float(cut) * RATE)]))
    assert long["text"] == " ".join(x["text"] for x in halves) != short["text"]
    assert long["pieces"][-1]["end"] > cut


@pytest.mark.slow
@pytest.mark.parametrize(("second_read", "num_pieces"), [(0.5, 2), (2.7, 1)])
def test_a_window_whose_text_stops_early_is_halved(tmp_path, monkeypatch, second_read, num_pieces):
    def Search(_, decoder, prompts, source, sizes):
        ones = tf.ones_like(sizes)
        found = {"lengths": ones, "ended": ones > 0, "log_probs": tf.zeros(tf.shape(sizes))}
        return NestedMap(found, ids=ones[:, None] * task.tokens.EncodePlain("a"))

    def Alignment(_, prompts, found, source, sizes, heads):
        return tf.one_hot(tf.fill([tf.size(sizes), 2], round(50 * second_read)), 200)

    monkeypatch.setattr(windows, "LONG_SECONDS", 2)
    monkeypatch.setattr(model, "_MAX_UNREAD_SECONDS", 1)
    monkeypatch.setattr(Transcriber, "Search", Search)
    monkeypatch.setattr(Transcriber, "Alignment", Alignment)
    task, word = Published(tmp_path, language="fr").task, Say("(this)", 0)
    samples = np.float32(np.concatenate([word, word, np.zeros(RATE // 4), word, word]))[None]
    assert task.Transcribe(task.theta, samples, tf.shape(samples)[1:]).num_pieces == [num_pieces]


def test_an_array_on_the_scale_of_integers_is_heard_as_one_of_floats():
    word = Say("cat", 0)
    read = handler.AudioHandler(RATE, 10).ReadArray(32768 * word, "the array")
    np.testing.assert_allclose(read, word, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("others", [0, 3])
def test_tuning_fixes_a_language_only_if_there_is_no_other(new_run, tmp_path, monkeypatch, others):
    def Listen(_, samples):
        """The language of most of the samples, which is the second where they are loud."""
        return tf.one_hot([int(np.mean(samples > 0.3) > 0.5)], 2), None

    for name in ("Encode", "PackSource"):
        monkeypatch.setattr(Transcriber, name, lambda _, samples: samples)
    monkeypatch.setattr(Transcriber, "Listen", Listen)
    sound = 0.1 * np.sin(np.arange(3 * RATE) / 10)
    rows = [(sound + n / 1000 + 0.5 * (n < others), "cat") for n in range(30)]
    flags = f"--pretrained={WHISPER}", f"--data_dir={WriteTable(tmp_path / 'train.csv', rows)}"
    outcome = new_run(MODEL)(*flags, "input.dev_share:0", "--mode=inspect_params")
    assert ("task.language : NoneType\n" in outcome.out) == bool(others)


@pytest.mark.slow
def test_a_doubtful_text_is_dropped_if_the_model_hears_no_speech(tmp_path):
    task = Published(tmp_path, no_speech_threshold=0.0).task
    samples = audio.Read(WHISPER / "sound.wav", RATE)[None]
    assert task.Transcribe(task.theta, samples, tf.constant([samples.shape[1]])).text[0] == b""


@pytest.mark.slow
def test_no_steps_score_it_as_written_and_without_case_or_punctuation(new_run, tmp_path):
    sound = audio.Read(WHISPER / "sound.wav", RATE)
    text = Text(Published(tmp_path), tiny_models.Expected("whisper")["greedy"])
    WriteTable(tmp_path / "data/train.csv", [(Say("cat", 0), "cat")])
    WriteTable(tmp_path / "data/test.csv", [(sound, f"{text.upper()} !")])
    flags = f"--pretrained={WHISPER}", f"--data_dir={tmp_path / 'data'}", "--max_steps=0"
    figures = new_run(MODEL)(*flags).result["decoder_test"]
    assert figures["wer"] > 0 and figures["normalized_wer"] == figures["normalized_cer"] == 0


def test_the_benchmark_takes_a_numeral_for_its_word(tmp_path):
    (tmp_path / "test.csv").write_text("path,text,speaker\na.wav,seven,x\nb.wav,two,x\n")
    with mock.patch.object(lingo, "Load") as load:
        load().Predict.return_value = [{"input": "a", "text": "7."}, {"input": "b", "text": "3"}]
        assert benchmark.DigitsBefore(tmp_path, tmp_path) == {"wer": 0.5}


def test_what_cannot_be_learnt_is_named_by_its_line(new_run, tmp_path):
    rows = [(Say("cat", 0), "cat"), (np.tile(Say("cat", 1), 24), "cat"), (Say("cat", 2), "x " * 20)]
    data = f"--data_dir={WriteTable(tmp_path / 'train.csv', rows)}"
    new_run(MODEL)(f"--pretrained={WHISPER}", data, "task.language:en", status=2).Says(
        "line 3", "lasts 4.80 s, and the model hears 4 at once", "line 4", "writes 19"
    )
    llama = f"--pretrained={tiny_models.Folder('llama')}"
    new_run(MODEL)(llama, data, status=2).Says("use --model=lm.pretrained.Decoder")
    outcome = new_run("asr.own.Conformer")(data, "--mode=inspect_params")
    outcome.Says(f"--model={MODEL} takes the same data")


def test_the_published_weights_come_back_from_the_export(tmp_path):
    path = Published(tmp_path).Export("huggingface")["huggingface"]["path"]
    ours, theirs = (tensor_files.TensorFiles(x) for x in (tmp_path / path, WHISPER))
    assert set(ours) == set(theirs)
    for name in theirs:
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.fixture(scope="module")
def tuned(new_run, tmp_path_factory):
    """A run on enough short clips to get a shorter window. Its published files are gone."""
    folder = tmp_path_factory.mktemp("whisper")
    published = tiny_models.Copy("whisper", folder / "published")
    # A window of a long recording has up to half a second before its word. A real model has heard
    # words at any place, and a random one must learn that.
    pauses = {take: (take % 6 * RATE // 10, 0) for take in range(100)}
    rows = [(np.pad(Say(word, take), pauses[take]), word) for take in pauses for word in WORDS]
    WriteTable(folder / "data/train.csv", rows)
    run = new_run(MODEL)
    flags = [f"--pretrained={published}", f"--data_dir={folder / 'data'}", "--job=trainer"]
    flags += ["train.lora.rank:4", "train.lora.also_train:softmax|conv", "train.learning_rate:0.03"]
    flags += ["train.save_interval_steps:45", "input.dev_share:0"]
    assert run(*flags).result["step"] == 100
    shutil.rmtree(published)
    return run


@pytest.fixture(scope="module")
def sentence():
    """Longer than a window: its samples, and the time and text of each word."""
    words = {1.0: "cat", 2.5: "(this)", 4.0: "(this)", 9.0: "cat"}
    samples = np.zeros(10 * RATE, np.float32)
    for start, word in words.items():
        sound = Say(word, 500)
        samples[round(start * RATE) :][: len(sound)] = sound
    return samples, words


@pytest.mark.slow
def test_a_tuned_run_resumes_exactly(tuned, tmp_path):
    resumed = tuned.CopyTo(tmp_path).As(None)
    for path in resumed.path.glob("train/ckpt-00000100.*"):
        path.unlink()
    assert resumed("--job=trainer").result["start_step"] == 90
    resumed.AssertSameAs(tuned)


@pytest.mark.slow
def test_a_run_that_starts_from_it_keeps_its_window(tuned, new_run, tmp_path):
    data = WriteTable(tmp_path / "train.csv", [(Say("cat", 0), "cat")])
    flags = f"--pretrained={WHISPER}", f"--data_dir={data}", f"--init_from={tuned.path}"
    outcome = new_run(MODEL)(*flags, "task.language:en", "--mode=inspect_params")
    assert "task.network.encoder.seconds : 3\n" in outcome.out


@pytest.mark.slow
def test_a_long_recording_gets_times_and_subtitles(tuned, sentence, tmp_path, monkeypatch):
    samples, words = sentence
    run, path = lingo.Load(tuned.path), made_up.Save(tmp_path / "talk.flac", samples, RATE)
    (line,) = run.Predict(path, output_dir=tmp_path / "out")
    assert line["text"] == " ".join(words.values()) and "truncated" not in line
    assert [piece["text"] for piece in line["pieces"]] == list(words.values())
    for piece, start in zip(line["pieces"], words, strict=True):
        assert start - 0.6 <= piece["start"] <= piece["end"] <= start + 0.9
    assert (tmp_path / "out/talk.srt").read_text().count("-->") == len(words)
    assert (tmp_path / "out/talk.vtt").read_text().startswith("WEBVTT")

    monkeypatch.setattr(handler, "READ_SECONDS", 4)
    monkeypatch.setattr(handler, "PART_SECONDS", 7)
    (in_parts,) = run.Predict(path)
    assert in_parts["text"] == line["text"]
    assert in_parts["pieces"][-1] == pytest.approx(line["pieces"][-1], abs=0.021)


@pytest.mark.slow
def test_the_exports_give_the_same_text(tuned, sentence, tmp_path):
    samples, words = sentence
    run = lingo.Load(tuned.CopyTo(tmp_path).path)
    feeds = {"samples": samples[None], "lengths": np.int32([len(samples)])}
    run.Export("onnx")
    export = run.logdir / "export"
    saved = tf.saved_model.load(str(export / "saved_model"))
    assert saved.signatures["samples"](**feeds)["text"][0] == " ".join(words.values())

    def Call(file, given):
        session = onnxruntime.InferenceSession(export / file)
        fetches = session.run(None, {x.name: given[x.name] for x in session.get_inputs()})
        names = (x.name.removeprefix("next_") for x in session.get_outputs())
        return given | dict(zip(names, fetches, strict=True))

    about, state = json.loads((export / "model.json").read_text()), Call("model.onnx", feeds)
    texts, is_open = [""] * len(words), True
    for _ in range(about["max_tokens"] - 1):
        ids = np.int32(state["logits"].argmax(1))
        is_open &= ids != about["eos_id"]
        for row in np.flatnonzero(is_open):
            texts[row] += about["tokens"][ids[row]]
        state = Call("model.step.onnx", state | {"ids": ids})
    assert texts == [f" {word}" for word in words.values()]

    report = run.Export("huggingface")["huggingface"]
    assert "adapter" not in report
    again = Published(tmp_path, report["path"]).task
    assert again.params.network.encoder.seconds == 3
    assert again.language_code == run.task.language_code is not None
    clip = Say("(this)", 501)[None].astype(np.float32)
    ours, theirs = (x.Transcribe(x.theta, clip, tf.shape(clip)[1:]) for x in (run.task, again))
    assert ours.text[0] == theirs.text[0] == "(this)"
    np.testing.assert_allclose(ours.log_prob, theirs.log_prob, atol=1e-4)
