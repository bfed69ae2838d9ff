"""The filter against hum, and the segmenter that uses it."""

import numpy as np
import pytest
import scipy.signal
import tensorflow as tf

from lingo.tasks.asr import audio
from lingo.tasks.asr.high_pass import HighPass
from lingo.tasks.asr.segmenter import SpeechSegmenter
from tests.tasks.asr import made_up


@pytest.mark.parametrize("rate", [8000, 16000])
def test_each_row_is_filtered_as_scipy_does(rate):
    rows = [np.random.default_rng(n).normal(size=n).astype(np.float32) for n in (1234, 500)]
    found = HighPass(*map(tf.constant, audio.Stack(rows)), rate, 105.0).numpy()
    reach = rate // 50
    low_pass = scipy.signal.firwin(2 * reach + 1, 105.0, fs=rate)
    for row, filtered in zip(rows, found, strict=True):
        extended = np.pad(row, reach, "reflect", reflect_type="odd")
        expected = row - np.convolve(extended, low_pass, "valid")
        np.testing.assert_allclose(filtered[: len(row)], expected, atol=1e-5)


@pytest.mark.parametrize("hertz", [50, 60])
def test_speech_under_loud_hum_is_found_and_levelled_as_without_it(hertz):
    voice = np.pad(made_up.Voice() / 50, 8000)
    hum = (
        10 * voice[8000:-8000].std() * np.sin(2 * np.pi * hertz * np.arange(len(voice)) / 8000 + 1)
    )
    segmenter = SpeechSegmenter.Params(sample_rate=8000, lowest_hertz=105.0).Instantiate()
    batch = audio.Stack(np.float32([voice, voice + hum]))
    (clean, hummed), lengths = segmenter.FPropDefaultTheta(*map(tf.constant, batch))
    assert abs(lengths[0] - lengths[1]) <= 160
    assert np.std(hummed) == pytest.approx(np.std(clean), rel=0.02)


def test_zeros_around_a_noisy_recording_do_not_make_its_noise_count_as_speech():
    noisy = np.random.default_rng(0).normal(0, 0.01, 16000)
    noisy[6000:8400] += made_up.Voice() / 3
    segmenter = SpeechSegmenter.Params(sample_rate=8000, lowest_hertz=105.0).Instantiate()
    batch = audio.Stack(np.float32([np.pad(noisy, 8000)]))
    _, [length] = segmenter.FPropDefaultTheta(*map(tf.constant, batch))
    assert 2400 <= length < 3200
