import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.tasks.asr import audio
from lingo.tasks.asr.segmenter import SpeechSegmenter
from tests.tasks.asr import made_up

RATE = 8000
WORD = made_up.Speak("abcde")  # 0.4 s


def Noise(seconds, level=0.0, pole=0.0):
    white = np.random.default_rng(0).normal(size=round(seconds * RATE))
    noise = scipy.signal.lfilter([1], [1, -pole], white)
    return level * noise / noise.std()


def Join(*parts):
    """Each number stands for so many seconds of zeros."""
    return np.concatenate([np.zeros(round(x * RATE)) if np.isscalar(x) else x for x in parts])


def Batch(rows):
    return map(tf.constant, audio.Stack([np.float32(row) for row in rows]))


def Make(**params):
    return SpeechSegmenter.Params(sample_rate=RATE, **params).Instantiate()


def Trimmed(*rows, min_lengths=0):
    samples, lengths = Make().FPropDefaultTheta(*Batch(rows), min_lengths)
    return [row[:length] for row, length in zip(samples.numpy(), lengths, strict=True)]


def Times(*rows, **params):
    pieces = Make(**params).Cut(*Batch(rows))
    return np.stack([pieces.rows, pieces.starts, pieces.ends], 1)


def test_level_scale_offset_and_silence_make_no_difference():
    padded = Join(0.1, WORD, 0.1)
    copies = [padded / 10, padded * 32768, padded * 2.0**31, padded + 0.2, Join(1, WORD, 2)]
    expected, *found = Trimmed(padded, *copies)
    assert 0.4 <= len(expected) / RATE <= 0.5
    for row in found:
        np.testing.assert_allclose(row, expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize("pole", [0, 0.9, 0.99])
def test_background_noise_and_a_click_are_trimmed(pole):
    recording = Join(1, WORD, 1) + Noise(2.4, 0.01, pole)
    recording[1000] = 1
    np.testing.assert_allclose(Times(recording), [[0, 1, 1.4]], atol=0.04)
    assert 0.38 <= len(Trimmed(recording)[0]) / RATE <= 0.5


def test_trimming_leaves_room_for_the_transcript_and_a_silent_row_whole():
    speech, silence = Trimmed(Join(1, WORD, 1), Noise(2, 0.001), min_lengths=[RATE, 0])
    assert len(speech) == RATE
    assert len(silence) >= 2 * RATE


def test_a_bang_hides_no_speech_that_is_as_loud_as_in_training():
    recording = Join(Noise(0.2, 1), 1, WORD / 50, 1, WORD / 2000, 1)
    found = Times(recording, quietest_level=-60.0, longest_pause=0.5)
    np.testing.assert_allclose(found, [[0, 0, 0.2], [0, 1.2, 1.6]], atol=0.04)


def test_silence_has_no_pieces():
    hum = 0.01 * np.sin(2 * np.pi * 50 * np.arange(RATE) / RATE)
    noises = [Noise(2, 1e-4), Noise(0.2, 0.001), Noise(3, 0.05, 0.9), hum]
    rows = [Join(2), Join(1, np.ones(1), 1), np.full(RATE, 0.1), WORD * 1e-5, *noises]
    assert not len(Times(*rows))


def test_a_sound_that_is_fainter_than_training_speech_must_stand_out_more():
    rustle = Noise(2, 0.001) * Join(np.ones(RATE), np.full(RATE // 4, 2.5), np.ones(3 * RATE // 4))
    assert len(Times(rustle, quietest_level=-70.0)) == 1
    assert len(Times(rustle, quietest_level=-30.0)) == 0


def test_pauses_longer_than_trainings_are_cut():
    rows = [Join(0.5, WORD, 0.6, WORD / 10, 0.6, WORD), Join(1), WORD]
    expected = [[0, 0.5, 0.9], [0, 1.5, 1.9], [0, 2.5, 2.9], [2, 0, 0.4]]
    np.testing.assert_allclose(Times(*rows, longest_pause=0.25), expected, atol=0.03)
    np.testing.assert_allclose(Times(*rows), [[0, 0.5, 2.9], [2, 0, 0.4]], atol=0.03)


def test_a_faint_steady_vowel_between_pauses_is_not_taken_for_the_background():
    vowel = 0.01 * np.sin(np.arange(RATE // 2))
    found = Times(Join(WORD, 0.5, vowel, 0.5, WORD), longest_pause=0.25)
    np.testing.assert_allclose(found[:, 1], [0, 0.9, 1.9], atol=0.03)


def test_a_quick_run_of_words_is_cut_at_every_pause_or_else_is_too_long():
    params = {"longest_pause": 0.25, "longest_piece": 1.0}
    starts = Times(Join(*[WORD, 0.15] * 4), **params)[:, 1]
    np.testing.assert_allclose(starts, [0, 0.55, 1.1, 1.65], atol=0.03)
    pieces = Make(**params).Cut(*Batch([np.tile(WORD, 3), np.tile(WORD, 4)]))
    assert pieces.is_too_long.numpy().tolist() == [False, True]


def test_long_speech_is_cut_at_its_longest_pause():
    phrase = np.tile(WORD, 3)
    recording = Join(phrase, 0.1, phrase, 0.3, phrase, 0.1, phrase)
    expected = [[0, 0, 2.5], [0, 2.8, 5.3]]
    np.testing.assert_allclose(Times(recording, longest_piece=3.0), expected, atol=0.03)


@settings(max_examples=10)
@given(
    st.lists(st.tuples(st.integers(1, 20), st.sampled_from([0, 0.1, 1, 3])), min_size=1, max_size=4)
)
def test_sentences_are_cut_to_length_and_no_speech_is_lost_or_repeated(phrases):
    recording = Join(*(x for words, pause in phrases for x in (np.tile(WORD, words), pause)))
    pieces = Make(longest_piece=3.0).Cut(*Batch([recording]))
    assert np.max(pieces.ends - pieces.starts) < 3.001
    assert np.sum(np.square(pieces.samples)) == pytest.approx(np.sum(recording**2), rel=1e-3)


def test_measuring():
    loud, quiet = (Make().Measure(np.float32(Join(1, x, 0.5, x, 1))) for x in (WORD, WORD / 10))
    np.testing.assert_allclose(loud[1:], [0.5, 1.3], atol=0.05)
    np.testing.assert_allclose(loud - quiet, [20, 0, 0], atol=1e-3)
    assert Make().Measure(tf.zeros([RATE]))[2] == 0
