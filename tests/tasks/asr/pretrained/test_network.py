"""Whisper's features, layers and table of weights, against what transformers computed."""

import json

import numpy as np
import pytest
import tensorflow as tf

from lingo import model_registry
from lingo.core import pretrained
from lingo.core.params import ParamsError
from lingo.core.params.nested_map import NestedMap
from lingo.core.pretrained import tensor_files
from lingo.errors import DataError
from lingo.tasks.asr import audio
from lingo.tasks.asr.pretrained import features, settings
from lingo.tasks.asr.pretrained.network import WhisperNetwork
from lingo.tasks.asr.pretrained.tokenizer import WhisperTokenizer
from tests.core.pretrained import tiny_models

NAMES = ["whisper", "whisper_en"]


def Open(folder):
    return pretrained.Open(str(folder), pretrained.SPEECH_RECOGNIZER)


def Network(model, **encoder):
    p = model.Configure(WhisperNetwork.Params())
    p.encoder.Set(**encoder)
    network = p.Instantiate()
    weights = model.Weights(network)
    for weight in network.Weights():
        weight.variable.assign(weights[weight.name])
    return network


def Tokenizer(**params):
    files = Open(tiny_models.Folder("whisper")).Tokenizer()
    p = WhisperTokenizer.Params(**params)
    p.Set(tokenizer_json=files.tokenizer_json, tokenizer_config=files.tokenizer_config)
    return p.Instantiate()


@pytest.mark.parametrize("name", NAMES)
def test_features_and_logits_agree_from_the_file_on(name):
    model, expected = Open(tiny_models.Folder(name)), tiny_models.Expected(name)
    network, samples = Network(model), audio.Read(model.folder / "sound.wav", features.RATE)[None]
    found = features.LogMel(samples, model.config.Size("num_mel_bins"), 4)[0, :48]
    tiny_models.AssertLogitsAgree(found, expected["features"])
    logits = network.FPropDefaultTheta(samples, expected["ids"][None])
    tiny_models.AssertLogitsAgree(logits[0], expected["logits"])
    assert model.num_weights == sum(x.variable.shape.num_elements() for x in network.Weights())


def test_a_window_that_is_full_is_mirrored_at_both_ends():
    samples = np.random.default_rng(0).normal(0, 0.1, 16500)
    mirrored = np.pad(samples[:16000], 200, "reflect")
    frames = np.stack([mirrored[160 * n : 160 * n + 400] for n in range(100)])
    energies = np.abs(np.fft.rfft(frames * np.sin(np.pi * np.arange(400) / 400) ** 2)) ** 2
    expected = np.log10(energies @ features.MelFilters(80)) / 4 + 1
    tiny_models.AssertLogitsAgree(features.LogMel(samples[None], 80, 1)[0], expected)


def test_a_shorter_window_takes_the_first_positions_and_a_longer_one_is_refused():
    model = Open(tiny_models.Folder("whisper"))
    published = tensor_files.TensorFiles(model.folder)["model.encoder.embed_positions.weight"]
    np.testing.assert_array_equal(Network(model, seconds=3).encoder.vars.positions, published[:150])
    with pytest.raises(DataError, match=r"is \[200, 12\], and should be \[250, 12\]"):
        Network(model, seconds=5)


def test_long_windows_are_encoded_one_at_a_time_with_the_same_result():
    p = Open(tiny_models.Folder("whisper")).Configure(WhisperNetwork.Params()).encoder
    encoder = p.Set(name="encoder", seconds=11, is_eval=True).Instantiate()
    samples = np.random.default_rng(0).normal(0, 0.1, [3, 8000]).astype(np.float32)
    traced = tf.function(encoder.FPropDefaultTheta, [tf.TensorSpec([None, None])], autograph=False)
    tiny_models.AssertLogitsAgree(traced(samples), encoder.FPropDefaultTheta(samples))


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [
        ("config.json", "scale_embedding", True),
        ("config.json", "tie_word_embeddings", False),
        ("config.json", "max_source_positions", 120),
        ("config.json", "architectures", ["WhisperForAudioClassification"]),
        ("preprocessor_config.json", "hop_length", 320),
        ("preprocessor_config.json", "feature_size", 128),
        ("preprocessor_config.json", "dither", 0.1),
        ("generation_config.json", "task", "translate"),
        ("generation_config.json", "forced_decoder_ids", [1]),
        ("generation_config.json", "suppress_tokens", ["a"]),
        ("generation_config.json", "alignment_heads", [[1]]),
    ],
)
def test_what_would_change_the_result_and_is_not_followed_is_refused(tmp_path, file, field, value):
    path = tiny_models.Copy("whisper", tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    task = model_registry.GetClass("asr.pretrained.Whisper")().Task()
    with pytest.raises(DataError, match=f"/{file}: {field} is"):
        model = Open(tmp_path)
        model.Configure(task.network)
        list(settings.Propose(model, NestedMap(task=task)))


def test_a_transcript_starts_with_a_space_unless_its_script_has_none():
    tokens = Tokenizer()
    texts = ["the cat", "日本 語", "<|endoftext|>", ""]
    encoded = list(map(tokens.Encode, texts))
    assert list(map(tokens.Decode, encoded)) == [" the cat", "日本 語", " <|endoftext|>", ""]
    assert max(encoded[2]) < tokens.eos_id


def test_a_language_is_a_code_or_a_name():
    tokens = Tokenizer()
    assert {tokens.LanguageCode(x) for x in ("fr", "<|fr|>", "fr-CA", "French")} == {"fr"}
    with pytest.raises(ParamsError, match=r"french.* It has: en, fr, zh\."):
        tokens.LanguageCode("Frensh")
    with pytest.raises(ParamsError, match="knows only English"):
        Tokenizer(multilingual=False).LanguageCode("fr")
