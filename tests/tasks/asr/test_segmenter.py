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
VOICE = made_up.Voice(0.3)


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


def CutWords(*rows, **params):
    """With the defaults, for a model of single words that are spoken with a voice."""
    ranges = {"longest_pause": 0.25, "longest_piece": 0.9, "quietest_level": -40.0}
    segmenter = SpeechSegmenter.Params(sample_rate=RATE, **ranges | params).Instantiate()
    return segmenter.Cut(*Batch(rows)).Transform(lambda values: values.numpy())


def Sine(hertz, seconds):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE)


def Trimmed(*rows, min_lengths=0):
    samples, lengths = Make().FPropDefaultTheta(*Batch(rows), min_lengths)
    return [row[:length] for row, length in zip(samples.numpy(), lengths, strict=True)]


def Times(*rows, **params):
    pieces = Make(**params).Cut(*Batch(rows))
    return np.stack([pieces.rows, pieces.starts / RATE, pieces.ends / RATE], 1)


@pytest.mark.parametrize("mask", [Noise(3, 0.16), 4 * Sine(1000, 3)], ids=["hiss", "tone"])
def test_a_voice_is_found_under_a_louder_sound(mask):
    voice = 0.15 * VOICE / VOICE.std()
    assert not Times(mask).size
    ((_, start, end),) = Times(mask + Join(1.2, voice, 1.5))
    assert 0.9 < start <= 1.2 and 1.5 <= end < 1.8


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


def test_a_bang_hides_no_speech():
    recording = Join(Noise(0.2, 1), 1, WORD / 50, 1, WORD / 2000, 1)
    found = Times(recording, quietest_level=-60.0, longest_pause=0.5)
    np.testing.assert_allclose(found, [[0, 0, 0.2], [0, 1.2, 1.6], [0, 2.6, 3]], atol=0.04)


@pytest.mark.parametrize("longest_piece", [0.9, 20.0])
@pytest.mark.parametrize("pause", [0.15, 1])
def test_a_far_fainter_voice_is_a_piece_of_its_own(longest_piece, pause):
    recording = Join(VOICE, pause, VOICE / 300, pause, VOICE)
    ranges = {"longest_piece": longest_piece, "longest_pause": max(longest_piece / 10, 0.25)}
    pieces = CutWords(recording, **ranges)
    np.testing.assert_allclose(pieces.starts / RATE, np.arange(3) * (0.3 + pause), atol=0.04)


def test_an_echo_and_a_faint_click_are_no_pieces():
    room = Noise(1, 0.01) * 10 ** (-5 * np.arange(RATE) / RATE)
    room[0] = 1
    assert len(CutWords(Join(np.convolve(VOICE, room), 0.5, Noise(0.06, 1e-3), 0.5)).rows) == 1


@settings(max_examples=25)
@given(
    decibels=st.integers(10, 55),
    seconds=st.sampled_from([0.2, 0.4, 1.2]),
    gap=st.sampled_from([0.1, 0.5]),
    margin=st.sampled_from([0, 0.1, 1]),
    noise=st.sampled_from([0, 1e-5]),
    order=st.sampled_from([1, -1]),
)
def test_a_faint_word_that_is_a_steady_tone_is_kept(decibels, seconds, gap, margin, noise, order):
    tone = Sine(700, seconds) * 10 ** (-decibels / 20)
    recording = Join(*[margin, VOICE, gap, tone, margin][::order])
    recording += Noise(len(recording) / RATE, noise)
    spoken = 0.3 + gap + seconds
    assert len(Trimmed(recording)[0]) / RATE >= spoken
    found = Times(recording)
    np.testing.assert_allclose([found[0, 1], found[-1, 2]], [margin, margin + spoken], atol=0.03)


def test_a_word_that_clipping_has_made_steady_is_kept():
    np.testing.assert_allclose(Times(np.clip(VOICE * 1e4, -1, 1)), [[0, 0, 0.3]], atol=0.02)


def test_a_fixed_level_keeps_differences_in_loudness():
    (loud, soft), _ = Make(fixed_level=-20.0).FPropDefaultTheta(*Batch([WORD, WORD / 10]))
    assert np.std(loud) / np.std(soft) == pytest.approx(10, rel=1e-3)


def test_silence_has_no_pieces():
    hum = 0.01 * np.sin(2 * np.pi * 50 * np.arange(RATE) / RATE)
    noises = [Noise(2, 1e-4), Noise(3, 0.05, 0.9), hum]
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
    assert np.max(pieces.ends - pieces.starts) <= 3 * RATE
    assert np.sum(np.square(pieces.samples)) == pytest.approx(np.sum(recording**2), rel=1e-3)


def test_measuring():
    loud, quiet = (Make().Measure(np.float32(Join(1, x, 0.5, x, 1))) for x in (WORD, WORD / 10))
    for found in (loud, quiet):
        np.testing.assert_allclose([found.pause, found.length], [0.5, 1.3], atol=0.05)
    np.testing.assert_allclose(loud.level - quiet.level, 20, atol=1e-3)
    uneven = Make().Measure(np.float32(Join(VOICE, 0.5, VOICE / 100)))
    np.testing.assert_allclose([loud.range, uneven.range], [0, 40], atol=0.2)
    assert Make().Measure(tf.zeros([RATE])).length == 0
