import functools
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import lingo
from lingo import model_registry
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError, UserError
from lingo.tasks.asr import audio
from lingo.tasks.asr.streaming.gain_control import GainControl
from tests.docs import pages
from tests.tasks.asr import made_up

NAME = "asr.own.StreamingConformer"
TINY = {
    "task.encoder.num_layers": 1,
    "task.encoder.conv_channels": [4, 4],
    "task.encoder.model_dim": 32,
    "task.encoder.hidden_dim": 16,
    "task.encoder.left_context": 4,
    "task.encoder.kernel_size": 3,
    "task.encoder.dropout_prob": 0,
    "task.frontend.num_bins": 12,
    "task.augmenter": None,
    "task.known_words": ["a", "ace", "add", "bad", "be", "bee", "cab", "dab"],
    "task.least_probability": 0.1,
    "task.initial_frames": 0,  # So small a network cannot remember a letter for that long.
    "task.final_frames": 5,
    "input.bang_share": 0.0,
    "input.wrong_speed_share": 0.0,  # At another speed, one letter's tone would be another's.
    "train.optimizer.adam_variables": "var",
    "train.learning_rate": 0.01,
    "train.save_interval_steps": 395,
    "input.batch_size": 6,
    "input.bucket_upper_bound": [100],
}
SPEECH = np.float32(np.concatenate([made_up.Speak("a cab"), np.zeros(999), made_up.Voice(2.5)]))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return made_up.Write(tmp_path_factory.mktemp("data"))


def Params(data):
    p = model_registry.GetParams(NAME, "Test")
    p.input.data_dir, p.task.is_eval = str(data), True
    p.task.encoder.Set(num_layers=2, conv_channels=[2, 2], model_dim=8, hidden_dim=8)
    return p


@pytest.fixture(scope="module")
def untrained(data):
    """A task that writes nonsense, and a function that streams chunks through it."""
    tf.random.set_seed(0)
    task = Params(data).Instantiate().GetTask()
    output = task.decoder.vars.output.w
    output.assign(4 * output)  # Else it gives only blanks.

    def Run(chunks, finish=True):
        state, probs, text = np.zeros(task.ServingMetadata()["state_size"], np.float32), [], b""
        for number, chunk in enumerate(chunks, 1):
            feeds = {"samples": chunk, "sample_rate": np.int32(8000), "state": state}
            found = task.run_function("step", is_last=finish and number == len(chunks), **feeds)
            state, text = found["next_state"], text + b"".join(found["texts"])
            probs.append(found["probs"])
        return np.concatenate(probs), text.decode().strip(), state

    return task, Run


@functools.cache
def Whole(task):
    """The probabilities and text of `SPEECH`, from a batch in which it is not the longest."""
    batch = [*map(tf.constant, audio.Stack([SPEECH, np.tile(SPEECH, 2)[:30001]]))]
    probs, outputs = task.Probabilities(task.theta, *batch)
    return probs[0, : outputs[0]], task.Transcribe(task.theta, *batch).text[0].numpy().decode()


@settings(max_examples=20)
@given(sizes=st.lists(st.sampled_from([0, 1, 319, 320, 321]) | st.integers(0, 9000), max_size=9))
def test_chunks_of_any_size_give_the_whole_pass(untrained, sizes):
    task, run = untrained
    probs, text, state = run(np.split(SPEECH, np.cumsum(sizes, dtype=int)))
    np.testing.assert_allclose(probs, Whole(task)[0], rtol=0, atol=1e-5)
    assert len(probs) == 2 * (len(SPEECH) // 320 + task.params.final_frames)
    assert text == Whole(task)[1] and len(text) > 2
    assert not state.any()  # It is ready for the next recording.


def test_it_looks_just_as_far_ahead_as_it_says(untrained):
    task, run = untrained
    assert task.look_ahead_ms == 160
    start, needed = 10 * 320, 10 * 320 + 160 * 8  # Of the frame that has outputs 20 and 21.
    assert len(run([SPEECH[:needed]], finish=False)[0]) == 22
    assert len(run([SPEECH[: needed - 1]], finish=False)[0]) == 20

    rows = np.tile(SPEECH[: 3 * start], [3, 1])
    rows[1, needed:], rows[2, needed - 80 :] = 0.5, 0.5
    plain, later, sooner = np.log(task.Probabilities(task.theta, rows, tf.fill([3], 3 * start))[0])
    np.testing.assert_allclose(later[:22], plain[:22], rtol=0, atol=1e-6)
    assert np.abs(sooner[20:22] - plain[20:22]).max() > 2e-5


def test_what_is_long_past_leaves_no_trace(untrained):
    _, run = untrained
    loud = np.float32(np.random.default_rng(0).uniform(-16, 16, 320 * 500))
    _, _, first = run([np.tile(SPEECH, 2)], finish=False)
    _, _, later = run([loud, np.tile(SPEECH, 2)], finish=False)
    np.testing.assert_allclose(later, first, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("gain", [0.1, 10])
def test_the_level_does_not_matter(untrained, gain):
    task, run = untrained
    np.testing.assert_allclose(run([SPEECH * np.float32(gain)])[0], Whole(task)[0], atol=1e-3)


@pytest.mark.parametrize("cuts", [[], [0, 0, 1, 700]])
def test_a_constant_offset_changes_nothing(untrained, cuts):
    task, run = untrained
    quiet = np.float32(np.round(SPEECH * 300) / 32768)  # As a 16-bit file has it.
    plain, offset = (run(np.split(x, cuts))[0] for x in (quiet, quiet + 0.75))
    np.testing.assert_array_equal(offset, plain)
    batch = audio.Stack([quiet, quiet + 0.75, np.tile(quiet, 2)])
    whole = task.Probabilities(task.theta, *map(tf.constant, batch))[0][:2, : len(plain)]
    np.testing.assert_allclose(whole, [plain, plain], rtol=0, atol=1e-5)


def test_a_sample_far_beyond_full_scale_is_refused(untrained):
    task, _ = untrained
    with pytest.raises(DataError, match="has the sample 999, but floats must be from -1 to 1"):
        task.OpenStream(8000).Feed([999.0])


def test_the_gain_follows_its_formula():
    x = np.random.default_rng(0).normal(5, 2, [1, 4, 3, 1]).astype(np.float32)
    x[:, 2] -= 6  # So faint that the gain is turned up for it.
    power = np.exp(2 * np.float64(x))
    own = power.mean((0, 2, 3))
    recent = np.minimum(np.convolve(own, np.array([27, 8, 1]) / 36)[:4], own / 0.003)
    for level, divisor in ((None, recent[:, None, None] + 0.01), (30.0, 1000)):
        layer = GainControl.Params(num_frames=3, fixed_level=level).Instantiate()
        features, _ = layer.FPropDefaultTheta(x, layer.zero_state(1))
        np.testing.assert_allclose(features, np.log(power / divisor + 1e-5) / 4 + 1, atol=1e-5)


def test_a_bang_hides_nothing_and_is_forgotten_within_300_ms():
    layer = GainControl.Params().Instantiate()
    speech = np.random.default_rng(0).normal(5, 0.5, [1, 40, 8, 1]).astype(np.float32)
    bang = layer.zero_state(1) + 1e15  # Over 100 dB louder.
    plain, after = (layer.FPropDefaultTheta(speech, x)[0][0] for x in (layer.zero_state(1), bang))
    np.testing.assert_array_equal(after[29:], plain[29:])
    # Until then, each frame has its own spectrum, but is fainter.
    np.testing.assert_allclose(np.diff(after, axis=1), np.diff(plain, axis=1), atol=0.03)


def test_loudness_is_kept_if_nothing_else_tells_transcripts_apart(tmp_path):
    random, rows = np.random.default_rng(0), ["path,text"]
    for number, (text, gain) in enumerate([("loud", 1), ("soft", 0.1)] * 8):
        voice = np.pad(made_up.Voice(random.uniform(0.3, 0.5)), 800) * random.uniform(0.5, 1)
        made_up.Save(tmp_path / f"{number}.wav", gain * voice + random.normal(0, 3e-5, len(voice)))
        rows.append(f"{number}.wav,{text}")
    (tmp_path / "train.csv").write_text("\n".join(rows))
    p = model_registry.GetParams(NAME, "Train")
    p.input.data_dir, p.task.encoder.num_layers = str(tmp_path), 1
    task = p.Instantiate().GetTask()
    assert task.params.gain_control.fixed_level and not task.input.params.quieter_share


@pytest.mark.parametrize(
    ("key", "value"),
    [("decoder.beam_size", 8), ("frontend.stack_right_context", 1), ("frontend.preemph", 0.97)],
)
def test_what_cannot_stream_is_refused(key, value):
    p = model_registry.GetParams(NAME, "Train").task
    owner, name = key.split(".")
    p.Get(owner).Set(**{name: value})
    with pytest.raises(ParamsError, match=f"to stream, {key} must be"):
        p.Instantiate()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"known_words": ["a"], "least_probability": 0.0}, "least_probability is 0, so"),
        ({"initial_frames": 7, "final_frames": 7}, "must be more than initial_frames"),
    ],
)
def test_params_that_contradict_each_other_are_refused(values, message):
    with pytest.raises(ParamsError, match=message):
        model_registry.GetParams(NAME, "Train").task.Set(**values).Instantiate()


def test_the_loss_counts_the_paths_that_begin_with_blanks(untrained):
    task, _ = untrained
    features = tf.random.stateless_normal([1, task.params.initial_frames + 1, 8], [0, 0])
    encoded = NestedMap(features=features, paddings=tf.zeros(features.shape[:2]))
    letter, space = task.speech.tokenizer.Encode("a ")
    batch = NestedMap(labels=tf.constant([[letter]]), label_lengths=tf.constant([1]))
    scores = tf.nn.log_softmax(task.decoder.Logits(task.theta.decoder, encoded)[0][0]).numpy()
    only_path = scores[:-2, -1].sum() + scores[-2, letter] + scores[-1, space]
    np.testing.assert_allclose(
        task.ComputeLoss(task.theta, encoded, batch)[1]["loss"], -only_path, rtol=1e-5
    )


def test_tokens_that_are_not_characters_are_refused(data):
    p = Params(data)
    p.input.tokenizer.byte_fallback = True
    task = p.Instantiate().GetTask()
    with pytest.raises(ParamsError, match="CharTokenizer without byte_fallback"):
        task.CheckData(task.input)


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_training_hears_long_silences(data, share):
    p = Params(data)
    p.input.Set(**made_up.UNCHANGED).Set(split="train", joined_share=1.0, paused_share=share)
    p.input.Set(batch_size=6, bucket_upper_bound=[100], bang_share=0.0)
    batch = p.Instantiate().GetTask().input.GetPreprocessedInputBatch()
    zeros = batch.lengths - np.count_nonzero(batch.samples, 1)
    assert (zeros >= 23990).numpy().tolist() == [bool(share)] * len(zeros)
    words = b" ".join(batch.transcripts.numpy()).decode().split()
    assert sorted(words) == sorted(" ".join(made_up.SENTENCES).split())


def test_training_hears_bangs_before_speech(data):
    def Batch(share):
        p = Params(data)
        p.input.Set(**made_up.UNCHANGED).Set(split="train", bang_share=share)
        p.input.Set(batch_size=6, bucket_upper_bound=[100])
        return p.Instantiate().GetTask().input.GetPreprocessedInputBatch()

    plain, banged = Batch(0.0), Batch(1.0)
    leads, speech = np.split(banged.samples, [8000], axis=1)
    np.testing.assert_array_equal(speech, plain.samples)
    np.testing.assert_array_equal(banged.labels, plain.labels)
    ratios = np.abs(leads).max(1) / np.abs(speech).max(1)
    assert ratios.min() > 0.1 and ratios.max() > 30


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    logdir = tmp_path_factory.mktemp("stream") / "runs/live"
    return lingo.Train(NAME, data_dir=data, logdir=logdir, max_steps=400, overrides=TINY)


def Call():
    pause = np.zeros(30000)
    return np.concatenate([pause, made_up.Speak("be bad"), pause, made_up.Speak("ace")])


@pytest.mark.slow
def test_it_learns_and_marks_a_word_that_it_does_not_know(run):
    assert [run.result["decoder_test"][key] for key in ("errors", "words")] == [2, 12]
    assert "HYP: <unk> a <unk>\n" in (run.logdir / "decoder_test/errors.txt").read_text()
    hiss = np.random.default_rng(0).normal(0, 0.01, 40000)
    lines = run.Predict(arrays=[Call(), Call() / 100, np.zeros(99999), hiss])
    assert [line["text"] for line in lines] == ["be bad ace", "be bad ace", "", ""]


@pytest.mark.slow
def test_it_resumes_exactly(run, tmp_path):
    copy = shutil.copytree(run.logdir, tmp_path / "run")
    for file in (copy / "train").glob("ckpt-00000400.*"):
        file.unlink()
    assert lingo.Train(logdir=copy, job="trainer").result["start_step"] == 395
    ours, theirs = (tf.train.load_checkpoint(str(x / "train")) for x in (copy, run.logdir))
    for name in theirs.get_variable_to_shape_map():
        np.testing.assert_array_equal(ours.get_tensor(name), theirs.get_tensor(name), name)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "dtype"), [(8000, np.float64), (44100, np.int16)])
def test_a_stream_gives_text_as_it_goes(run, rate, dtype):
    offset = 0.9 + audio.Resample(Call(), 8000, rate) / 20
    samples = dtype(offset * (32768 if dtype is np.int16 else 1))
    stream = run.task.OpenStream(rate)
    texts = [stream.Feed(x[:, None]) for x in np.split(samples, [0, 1, 3 * rate, 5 * rate])]
    assert texts[:4] == ["", "", "", "be bad"]
    assert stream.Finish() == stream.Finish() == "be bad ace"
    with pytest.raises(UserError, match="has finished"):
        stream.Feed([])


def test_a_bad_chunk_is_refused_and_leaves_the_stream_as_it_was(untrained):
    task, _ = untrained
    stream, (first, second) = task.OpenStream(8000), np.array_split(SPEECH, 2)
    stream.Feed(first)
    for chunk, message in [
        (np.zeros([9, 2]), r"shape \[9, 2\], but must be one channel"),
        (np.zeros(9, np.uint8), "is uint8"),
        ([0.0, np.nan], "has the sample nan"),
        (b"\0\0", "np.frombuffer"),
    ]:
        with pytest.raises(DataError, match=message):
            stream.Feed(chunk)
    stream.Feed(second)
    assert stream.Finish() == Whole(task)[1] != ""
    for rate, message in ((4000, "lacks the high frequencies"), (16, "is in hertz")):
        with pytest.raises(UserError, match=message):
            task.OpenStream(rate)


@pytest.fixture(scope="module")
def folder(run):
    """It holds `runs/live` with its exports, and `call.wav`."""
    assert not run.Export("onnx")["unchecked"]
    return made_up.Save(run.logdir.parents[1] / "call.wav", Call()).parent


@pytest.mark.slow
@pytest.mark.parametrize("phrase", ["lingo.Load", "saved_model.load"])
def test_the_manuals_examples(folder, phrase, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    exec(pages.Block("streaming.md", phrase), {})
    assert capsys.readouterr().out.splitlines()[-1].strip() == "be bad ace"


@pytest.mark.slow
def test_the_manuals_script_needs_no_tensorflow(folder):
    assert pages.RunWithoutTensorFlow("streaming.md", "onnxruntime", folder) == "be bad ace \n"


@pytest.mark.slow
def test_the_exports_refuse_bad_audio(folder):
    export = folder / "runs/live/export"
    about = json.loads((export / "model.json").read_text())
    assert about["look_ahead_ms"] == 160 and about["state_size"] < 2000
    session = onnxruntime.InferenceSession(export / "model.onnx")
    model = tf.saved_model.load(str(export / "saved_model"))

    def Onnx(feeds):
        return session.run(["probs"], feeds)[0]

    def SavedModel(feeds):
        return model.signatures["step"](**{k: tf.constant(x) for k, x in feeds.items()})["probs"]

    feeds = {"samples": np.float32([]), "sample_rate": np.array(8000, np.int32)}
    feeds |= {"is_last": np.array(False), "state": np.zeros(about["state_size"], np.float32)}
    for step in (Onnx, SavedModel):
        assert len(step(feeds)) == 0
        with pytest.raises(Exception, match="resample_the_audio_to_8000_Hz"):
            step(feeds | {"sample_rate": np.array(16000, np.int32)})
        with pytest.raises(Exception, match="samples_must_be_numbers"):
            step(feeds | {"samples": np.float32([0, np.nan])})
