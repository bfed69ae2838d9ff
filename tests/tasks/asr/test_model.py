import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import scipy.signal
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from lingo import model_registry, trainer
from lingo.commands import score_transcripts as score
from lingo.core import cluster_factory, predictor
from lingo.core.py_utils import NestedMap
from lingo.core.serving import live_model
from lingo.tasks.asr import audio, handler
from tests.docs import pages
from tests.tasks.asr import made_up

NETWORK = "task.encoder.num_layers=1;task.encoder.conv_channels=[4,4];task.encoder.model_dim=32"
OWN = f"""--model_params_override={NETWORK};task.encoder.hidden_dim=16;task.frontend.num_bins=12
    task.augmenter.freq_mask_max_bins=2;task.train.learning_rate=0.01;input.batch_size=6
    input.bucket_upper_bound=[100];task.train.lr_schedule.total_steps=500
    task.encoder.dropout_prob=0;task.augmenter.time_mask_count=0
    task.train.optimizer.adam_variables='var'
    task.known_words=['a','ace','add','bad','be','bee','cab','cede','dab']
"""


def Tiny(name, data=None):
    p = model_registry.GetParams(name, "Test")
    p.input.data_dir = data and str(data)
    p.task.encoder.Set(num_layers=1, conv_channels=[2, 2], model_dim=8)
    if "decode" in p.task.decoder:
        p.task.decoder.Set(rnn_dim=8, atten_dim=4).decode.max_steps = 5
    return p


@pytest.mark.parametrize(
    ("name", "frontend"),
    [
        ("asr.fsdd.ConformerCtc", {}),
        ("asr.fsdd.ConformerCtc", {"stack_right_context": 2}),
        ("asr.fsdd.ConformerCtc", {"pad_end": True}),
        ("asr.fsdd.Las", {}),
    ],
)
def test_a_hypothesis_does_not_depend_on_its_batch(name, frontend):
    rows = [made_up.Speak("seven")[:n] for n in (3200, 1730, 1650, 100)]
    rows = [row.astype(np.float32) for row in rows]
    with cluster_factory.SetEval(True):
        p = Tiny(name)
        p.task.frontend.Set(**frontend)
        task = p.Instantiate().GetTask()
        output = task.decoder.vars.output.w
        output.assign(20 * output)  # Else an untrained CTC gives only blanks.
        together = task.Transcribe(task.theta, *map(tf.constant, audio.Stack(rows)))
        for n in (1, 2, 3):
            alone = task.Transcribe(task.theta, *map(tf.constant, audio.Stack([rows[n]])))
            assert alone.text[0] == together.text[n]
            np.testing.assert_allclose(alone.log_probs[0], together.log_probs[n], rtol=1e-4)
    assert [bool(text) for text in together.text.numpy()] == [True, True, True, False]


@pytest.mark.parametrize("name", ["asr.fsdd.ConformerCtc", "asr.fsdd.Las"])
def test_digital_silence_gives_no_nan(name):
    batch = NestedMap(samples=tf.zeros([2, 1600]), lengths=tf.constant([1600, 900]))
    batch.update(labels=tf.constant([[5, 6], [7, 0]]), label_lengths=tf.constant([2, 1]))
    metrics = Tiny(name).Instantiate().GetTask().TrainStep(batch)
    assert metrics["has_nan_or_inf"][0] == 0
    assert 0 < metrics["loss"][0] < 100


@pytest.mark.slow
def test_the_loss_is_the_same_on_one_and_two_splits(tmp_path):
    def Loss(splits):
        p = Tiny("asr.fsdd.ConformerCtc", made_up.WriteDigits(tmp_path))
        p.task.input, p.input = p.input, None
        p = p.task
        p.input.cur_iter_in_seed = False
        p.input.Set(bucket_upper_bound=[100], bucket_batch_limit=[2 * 2 / splits])
        p.input.Set(**made_up.UNCHANGED)
        with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
            tf.random.set_seed(1)
            with cluster_factory.ForTestingWorker(gpus=splits, do_eval=True):
                metrics, _ = p.Instantiate().FPropDefaultTheta()
            sess.run(tf.compat.v1.global_variables_initializer())
            return sess.run([metrics["loss"], metrics["num_samples_in_batch"]])

    np.testing.assert_allclose(Loss(1), Loss(2), rtol=1e-5)


@given(st.lists(st.floats(-1, 1), min_size=1), st.integers(1, 20), st.integers(1, 20))
def test_cutting_loses_nothing(samples, longest, window):
    pieces = handler.CutAtPauses(np.array(samples), longest, window)
    assert np.concatenate(pieces).tolist() == samples
    assert all(0 < len(piece) <= longest for piece in pieces)


def test_a_long_recording_goes_to_the_model_in_parts():
    def Run(subgraph, samples, lengths):
        return {
            "log_prob": -np.ones(len(lengths)),
            "truncated": lengths == 950,
            "num_pieces": np.ones(len(lengths), int),
            "piece_texts": [[b"%d" % n] for n in lengths],
            "piece_starts": np.zeros([len(lengths), 1]),
            "piece_ends": lengths[:, None] / 1000,
        }

    long = np.concatenate([np.ones(700), np.zeros(100), np.ones(900)])
    reader = handler.AudioHandler(1000, 1.0, separator="+")
    pieces = [{"start": 0, "end": 0.75, "text": "750"}, {"start": 0.75, "end": 1.7, "text": "950"}]
    assert list(reader.Predict([np.ones(90), long], Run)) == [
        {"text": "90", "log_prob": -1, "pieces": [{"start": 0, "end": 0.09, "text": "90"}]},
        {"text": "750+950", "log_prob": -2, "pieces": pieces, "truncated": True},
    ]


def test_a_recording_that_is_heard_only_at_another_speed_is_refused():
    def HearsOnePitch(_, samples, lengths):
        pitches = np.abs(np.fft.rfft(samples, 8000)).argmax(1)
        zeros = np.zeros([len(lengths), 1])
        texts = np.where(abs(pitches - 600) < 9, b"go", b"")[:, None]
        pieces = {"piece_texts": texts, "piece_starts": zeros, "piece_ends": zeros}
        about = {"log_prob": zeros[:, 0] + np.log(probability), "truncated": zeros[:, 0]}
        return {**pieces, **about, "num_pieces": np.ones_like(lengths)}

    def Text(hertz):
        tone = np.float32(np.sin(2 * np.pi * hertz * np.arange(8000) / 8000))
        [line] = handler.AudioHandler(8000, 60, checks_speed=True).Predict([tone], HearsOnePitch)
        return line["text"]

    probability = 0.8
    assert Text(1200) == ""
    probability = 0.95
    assert (Text(600), Text(700)) == ("go", "")
    for hertz, speed in ((1200, "0.5"), (200, "3")):
        with pytest.raises(ValueError, match=f"at {speed} times its speed it says 'go'"):
            Text(hertz)


def test_what_follows_from_the_data(tmp_path):
    rows = [("你好", np.zeros(0)), ("再见", np.zeros(3200)), ("", np.zeros(40000))]
    for n, (_, pause) in enumerate(rows):
        word = made_up.Speak("abcde", take=n)
        made_up.Save(tmp_path / f"{n}.wav", np.concatenate([word, pause, word, np.zeros(8000)]))
    table = "".join(f"{n}.wav,{text}\n" for n, (text, _) in enumerate(rows))
    (tmp_path / "train.csv").write_text(f"path,text\n{table}", "utf-8")
    p = model_registry.GetParams("asr.own.Conformer", "Train")
    p.input.data_dir, proposed = str(tmp_path), {}
    for key, value in model_registry.GetClass("asr.own.Conformer")().ProposeParams(p):
        owner, _, name = key.rpartition(".")
        p.Get(owner).Set(**{name: value})
        proposed[name] = value
    assert (proposed["piece_separator"], proposed["lowest_rate"]) == ("", 8000)
    assert proposed["longest_piece"] == 5  # Training joins six, or as many as fit in that.
    # The filter against hum spreads a sound by 20 ms into each end of the pause of 0.4 s.
    assert proposed["longest_pause"] == pytest.approx(1.5 * 0.36, abs=0.06)
    assert -25 < proposed["quietest_level"] < -15  # The tones have a mean square of -18 dB.
    assert not proposed.keys() & {"fixed_level", "known_words", "least_probability"}


@pytest.mark.parametrize(("silence", "has_segmenter"), [(8000, True), (0, True), (0, False)])
def test_trimming_or_joining_leaves_enough_frames_for_the_labels(silence, has_segmenter):
    samples = np.float32(np.pad(made_up.Speak("ab"), silence))
    batch = NestedMap(samples=tf.constant(samples[None]), lengths=tf.constant([len(samples)]))
    batch.update(labels=tf.fill([1, 20], 5), label_lengths=tf.constant([20]))
    p = Tiny("asr.fsdd.ConformerCtc")
    p.task.segmenter = p.task.segmenter if has_segmenter else None
    task = p.Instantiate().GetTask()
    metrics, _ = task.ComputeLoss(task.theta, task.ComputePredictions(task.theta, batch), batch)
    assert 0 < metrics["loss"][0] < 100


def Main(*flags, status=0):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        assert trainer.main(list(flags)) == status, err.getvalue()
    return [json.loads(line) for line in out.getvalue().splitlines()], err.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `data`, and a `run` that has learnt it and has a checkpoint shortly before its end."""
    folder = tmp_path_factory.mktemp("speech")
    flags = [f"--data_dir={made_up.Write(folder / 'data')}", f"--logdir={folder / 'run'}", OWN]
    flags += ["--max_steps=500", "--model_params_override=task.train.save_interval_steps=495"]
    [result], _ = Main("--model=asr.own.Conformer", "--job=trainer,decoder_test", *flags)
    (folder / "result.json").write_text(json.dumps(result))
    return folder


def test_it_learns_and_reports(folder, capsys):
    figures = json.loads((folder / "result.json").read_text())["decoder_test"]
    assert [figures[key] for key in ("errors", "words", "num_samples")] == [1, 12, 6]
    reports = folder / "run/decoder_test"
    assert score.main([str(reports / "ref.tsv"), str(reports / "hyp.tsv")]) == 0
    assert json.loads(capsys.readouterr().out).items() <= figures.items()
    assert "REF: cede a deed\nHYP: cede a <unk>\n" in (reports / "errors.txt").read_text()
    assert "task.frontend.per_bin_mean : [" in (folder / "run/control/params.txt").read_text()


def test_it_resumes_exactly(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    for file in (run / "train").glob("ckpt-00000500.*"):
        file.unlink()
    assert Main(f"--logdir={run}", "--job=trainer")[0][0]["start_step"] == 495
    ours, theirs = (tf.train.load_checkpoint(str(x / "train")) for x in (run, folder / "run"))
    for name in theirs.get_variable_to_shape_map():
        np.testing.assert_array_equal(ours.get_tensor(name), theirs.get_tensor(name), name)


def Twice():
    """Two sentences, at 1 to 1.48 s and at 2.48 to 2.72 s."""
    pause = np.zeros(8000)
    return np.concatenate([pause, made_up.Speak("be bad"), pause, made_up.Speak("ace"), pause])


def test_it_predicts_from_any_recording_or_refuses_it(folder, tmp_path):
    speech = made_up.Speak("add a bee")
    copy = scipy.signal.resample_poly(speech, 441, 80)
    made_up.Save(tmp_path / "fast.flac", np.stack([copy, -copy], 1), 44100)
    made_up.Save(tmp_path / "quiet.wav", np.pad(speech / 30, 8000))
    made_up.Save(tmp_path / "scaled.wav", speech * 32768, subtype="FLOAT")
    made_up.Encode(tmp_path / "memo.m4a", copy, "aac", 44100)
    made_up.Save(tmp_path / "short.wav", np.zeros(5))
    made_up.Save(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 0.001, 16000))
    made_up.Save(tmp_path / "twice.wav", Twice())
    (tmp_path / "empty.wav").touch()
    made_up.Save(tmp_path / "narrow.wav", speech[::2], 4000)
    # Too short a gap to cut at. With none, these tones would be the letters of one word.
    pair = [made_up.Speak("dab"), np.zeros(1200), made_up.Speak("ace")]
    made_up.Save(tmp_path / "breathless.wav", np.concatenate(pair))
    made_up.Save(tmp_path / "new.wav", made_up.Speak("cede a deed"))
    made_up.Save(tmp_path / "clipped.wav", np.clip(speech * 5, -1, 1))
    time = np.arange(4000) / 8000
    made_up.Save(tmp_path / "bell.wav", np.exp(-9 * time) * np.sin(5e3 * time + np.sin(7e3 * time)))
    lines, err = Main(
        f"--logdir={folder / 'run'}", "--mode=predict", f"--inputs={tmp_path}", status=2
    )
    assert {Path(line["input"]).stem: line["text"] for line in lines} == {
        **dict.fromkeys(["fast", "quiet", "scaled", "memo", "clipped"], "add a bee"),
        **dict.fromkeys(["short", "hiss", "bell"], ""),
        "breathless": "dab ace",
        "new": "cede a <unk>",
        "twice": "be bad ace",
    }
    times = [(piece["start"], piece["end"]) for piece in lines[-1]["pieces"]]
    np.testing.assert_allclose(times, [(1, 1.48), (2.48, 2.72)], atol=0.03)
    assert "empty.wav: it is empty" in err
    assert "narrow.wav: at 4,000 Hz it lacks the high frequencies" in err


def Exported(folder, copy, *flags):
    """A copy of the run, with its exports."""
    shutil.copytree(folder / "run", copy)
    [report], _ = Main(f"--logdir={copy}", "--mode=write_inference_graph", *flags)
    assert not report["unchecked"]
    return copy


@pytest.mark.slow
def test_the_manuals_script_needs_no_tensorflow(folder, tmp_path):
    run = Exported(folder, tmp_path / "run", "--export_format=onnx")
    recordings = {
        "be bad ace": np.outer(Twice(), [0.1, 0.2]),
        "add a bee": made_up.Speak("add a bee"),
        "cede a <unk>": made_up.Speak("cede a deed"),
        "": np.zeros(9999),
    }
    paths = [made_up.Save(tmp_path / f"{n}.wav", x) for n, x in enumerate(recordings.values())]
    script = "speech.md", "onnxruntime", run, "export"
    assert pages.RunWithoutTensorFlow(*script, *paths).splitlines() == list(recordings)

    about = shutil.copytree(run / "export", tmp_path / "export") / "model.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"least_probability": 1}))
    script = "speech.md", "onnxruntime", tmp_path, "export"
    assert pages.RunWithoutTensorFlow(*script, paths[0]) == "<unk> <unk>\n"

    session = onnxruntime.InferenceSession(run / "export/model.onnx")
    rows = [np.tile(made_up.Speak("add a bee"), 3), np.zeros(99), Twice()]
    feeds = dict(zip(["samples", "lengths"], audio.Stack([*map(np.float32, rows)]), strict=True))
    assert session.run(["rows"], feeds)[0].tolist() == [0, 2, 2]


@pytest.mark.parametrize("name", ["asr.fsdd.ConformerCtc", "asr.fsdd.Las"])
def test_a_guess_is_not_given_as_an_answer(name):
    with cluster_factory.SetEval(True):
        p = Tiny(name)
        p.task.least_probability = 0.5
        task = p.Instantiate().GetTask()
        rows = audio.Stack([np.float32(made_up.Speak("seven")), np.zeros(999, np.float32)])
        found = task.Transcribe(task.theta, *map(tf.constant, rows))
    assert found.text.numpy().tolist() == [b"<unk>", b""]


@pytest.mark.slow
def test_the_spellers_steps_give_what_its_search_does():
    p = Tiny("asr.fsdd.Las")
    p.task.decoder.decode.Set(strategy="greedy")
    served = live_model.LiveModel(p)
    samples, lengths = audio.Stack([np.float32(made_up.Speak(x)) for x in ("seven", "one")])
    feeds = {"samples": samples, "lengths": lengths}
    found, state, ids = served.Run("prefill", feeds), {}, []
    for _ in range(p.task.decoder.decode.max_steps):
        ids.append(found.pop("logits").argmax(1))
        state |= {name.removeprefix("next_"): values for name, values in found.items()}
        found = served.Run("step", {"ids": ids[-1], **state})
    tokens = served.model.GetTask().ServingMetadata()["tokens"]
    texts = ["".join(tokens[n] for n in row).partition("</s>")[0] for row in np.transpose(ids)]
    assert texts == [text.decode() for text in served.Run("samples", feeds)["text"]]
    assert all(texts)


@pytest.mark.slow
def test_the_export_takes_raw_audio(folder, tmp_path):
    run = Exported(folder, tmp_path / "run")
    served = predictor.Predictor(run, checkpoint=run)
    assert served.Run("text", wav=(folder / "data/test/1.wav").read_bytes()) == b"be bad"
    assert served.Run("text", wav=(folder / "data/test/5.wav").read_bytes()) == b"cede a <unk>"
    stereo = made_up.Save(folder / "stereo.wav", np.outer(Twice(), [0.1, -0.1])).read_bytes()
    assert served.Run("text", wav=stereo) == b"be bad ace"
    silence = made_up.Save(folder / "silence.wav", np.zeros(9999)).read_bytes()
    assert served.Run("text", wav=silence) == b""
    fast = made_up.Save(folder / "fast.wav", np.zeros(999), 16000).read_bytes()
    with pytest.raises(tf.errors.InvalidArgumentError, match="takes audio at 8000 Hz"):
        served.Run("text", wav=fast)


def test_every_fault_is_named_before_training(tmp_path):
    recordings = made_up.WriteDigits(tmp_path) / "recordings"
    made_up.Save(recordings / "3_short_9.wav", np.zeros(840))  # 8 frames are 4 outputs, of 6.
    made_up.Save(recordings / "3_enough_9.wav", np.zeros(841))
    (recordings / "1_tones_4.wav").write_bytes((recordings / "1_tones_4.wav").read_bytes()[:999])
    flags = ["--model=asr.fsdd.ConformerCtc", f"--data_dir={tmp_path}", f"--logdir={tmp_path}/run"]
    _, err = Main(*flags, f"--model_params_override={NETWORK}", status=2)
    assert "The data has 2 faults" in err
    assert "3_short_9.wav: it is too short for its transcript" in err
    assert "1_tones_4.wav: it is truncated" in err
    assert not (tmp_path / "run/train").exists()


def Derived(folder, rows):
    """`asr.own.Conformer` for a table of (samples, text, speaker)."""
    random, lines = np.random.default_rng(0), ["path,text,speaker"]
    for number, (samples, text, speaker) in enumerate(rows):
        noisy = np.pad(samples, 800) + random.normal(0, 3e-5, len(samples) + 1600)
        made_up.Save(folder / f"{number}.wav", noisy)
        lines.append(f"{number}.wav,{text},{speaker}")
    (folder / "train.csv").write_text("\n".join(lines), "utf-8")
    p = model_registry.GetParams("asr.own.Conformer", "Train")
    p.input.Set(data_dir=str(folder), sample_rate=8000)
    p.task.encoder.num_layers = 1
    return p.Instantiate().GetTask()


def test_training_keeps_a_faint_word_that_the_transcripts_have(tmp_path):
    both = np.concatenate([made_up.Voice(), np.zeros(4000), made_up.Voice() * 10 ** (-38 / 20)])
    task = Derived(tmp_path, [(both, "go yes", "a")] * 4)
    samples = np.float32(np.pad(both, 800))[None]
    _, [length] = task.segmenter.FPropDefaultTheta(samples, tf.constant([samples.size]))
    assert length >= len(both)
    assert len(task.segmenter.Cut(samples, tf.constant([samples.size])).rows) == 1


@pytest.mark.parametrize("is_same_sound", [True, False])
def test_loudness_is_kept_if_nothing_else_tells_transcripts_apart(tmp_path, is_same_sound):
    random, rows = np.random.default_rng(0), []
    for _ in range(8):
        loud, soft = (
            made_up.Voice(random.uniform(0.3, 0.5)) * random.uniform(0.5, 1) for _ in "ab"
        )
        soft = soft if is_same_sound else soft[::-1]
        rows += [(loud, "loud", "a"), (soft / 10, "soft", "a")]
    task, voice = Derived(tmp_path, rows), np.float32(made_up.Voice())
    (loud, soft), _ = task.segmenter.FPropDefaultTheta(*audio.Stack([voice, voice / 10]))
    assert np.std(loud) / np.std(soft) == pytest.approx(10 if is_same_sound else 1, rel=0.01)
    assert task.input.tokenizer.Decode(task.input.tokenizer.Encode("loud soft")) == "loud soft"
    assert (task.params.known_words, task.params.least_probability) == (["loud", "soft"], 0.5)


def test_commands_without_spaces_are_judged_by_their_probability_alone(tmp_path):
    task = Derived(tmp_path, [(made_up.Voice(), text, "a") for text in ["你好", "再见"] * 2])
    assert (task.params.known_words, task.params.least_probability) == ([], 0.5)


def test_a_letter_of_one_speaker_is_not_held_out(tmp_path):
    texts = ["søren", "zoë", "josé", "åsa", "on"]
    rows = [(made_up.Voice(), f"{texts[n % 5]} {n}", n % 5) for n in range(50)]  # Open speech.
    task = Derived(tmp_path, rows)
    assert {example.label.split()[0] for example in task.input.catalogue.Set("dev")} == {"on"}


def test_a_command_of_one_speaker_is_not_held_out(tmp_path):
    texts = ["no", "noon", "non", "ono", "on"]
    rows = [(made_up.Voice(), texts[n % 5] if n < 25 else "on", n % 5) for n in range(50)]
    task = Derived(tmp_path, rows)
    assert task.params.known_words == sorted(texts)
    assert {example.label for example in task.input.catalogue.Set("dev")} == {"on"}


def test_one_of_two_speakers_is_held_out_though_each_has_most_of_a_letter(tmp_path):
    rare = {0: "q", 2: "q", 4: "q", 1: "q", 3: "z", 5: "z", 6: "z"}
    rows = [(made_up.Voice(), f"{rare.get(n, 'a')} {n}", n % 2) for n in range(50)]
    assert len(Derived(tmp_path, rows).input.catalogue.Set("dev")) == 25


@pytest.mark.parametrize("name", ["asr.own.Conformer", "asr.own.StreamingConformer"])
def test_the_unknown_token_is_spelt_out_in_an_open_vocabulary(name, tmp_path):
    with cluster_factory.SetEval(True):
        task = Tiny(name, made_up.Write(tmp_path)).Instantiate().GetTask()
        unk_id, bias = task.input.tokenizer.unk_id, task.decoder.vars.output.b
        bias.assign(np.tile(50.0 * np.eye(bias.shape[0] // 2)[unk_id], 2))
        batch = audio.Stack([np.float32(made_up.Voice())])
        found = task.Transcribe(task.theta, *map(tf.constant, batch))
    assert not task.params.known_words
    assert found.text[0].numpy().decode() == task.ServingMetadata()["tokens"][unk_id] == "<unk>"
