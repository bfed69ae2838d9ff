"""Windows, the times of words, and subtitles."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from lingo.tasks.asr import transcripts
from lingo.tasks.asr.pretrained import timing, windows
from lingo.tasks.asr.pretrained.timing import Word
from lingo.tasks.asr.segmenter import SpeechSegmenter
from tests.tasks.asr import made_up

RATE = 16000
QUICK = settings(max_examples=60, deadline=None, derandomize=True)


def Recording(seconds, starts):
    """A syllable of 0.4 s at each of these times."""
    samples, syllable = np.zeros(round(seconds * RATE), np.float32), made_up.Voice(0.4, RATE)
    for start in starts:
        samples[round(start * RATE) :][: len(syllable)] = syllable
    return samples


def test_windows_hold_all_the_speech_and_end_in_pauses():
    segmenter = SpeechSegmenter.Params(longest_pause=2.0, longest_piece=4.0).Instantiate()
    starts = [[1.5], [], [0.5, 1.2, 2.0, 3.1, 4.4, 5.0, 6.1, 7.0, 8.3, 13.0], [0.1, 3.5]]
    lengths = np.array([4, 3, 14, 4]) * RATE
    samples = np.stack([Recording(14, own) for own in starts])
    found = windows.Cut(segmenter, tf.constant(samples), tf.constant(lengths, tf.int32), 4 * RATE)
    spans = list(zip(*(found[key].numpy() for key in ("rows", "starts", "ends")), strict=True))
    assert spans[0] == (0, 0, 4 * RATE)  # What fits stays whole.
    assert [row for row, _, _ in spans] == [0, 2, 2, 2, 2, 3, 3]
    for (row, start, end), window in zip(spans, found.samples.numpy(), strict=True):
        assert end - start <= 4 * RATE and not window[end - start :].any()
        np.testing.assert_array_equal(window[: end - start], samples[row, start:end])
    for row, own in enumerate(starts):
        for time in own:
            first, last = (time + 0.03) * RATE, (time + 0.37) * RATE
            assert sum(x == row and a <= first and last <= b for x, a, b in spans) == 1


@QUICK
@given(st.integers(1, 4), st.integers(1, 6), st.integers(0, 1000))
def test_no_other_boundaries_score_more(rows, columns, seed):
    scores = np.random.default_rng(seed).normal(size=[rows, columns])

    def Total(bounds):
        return sum(scores[n, a:b].sum() for n, (a, b) in enumerate(itertools.pairwise(bounds)))

    inner = itertools.combinations_with_replacement(range(columns + 1), rows - 1)
    best = max(Total([0, *cuts, columns]) for cuts in inner)
    assert Total(timing.Boundaries(scores)) == pytest.approx(best)


def test_a_word_has_the_times_of_its_sound_without_the_pauses_around_it():
    spellings = [b" Caf", b"\xc3", b"\xa9", b",", b" ok", b"."]
    alignment = np.zeros([7, 150])
    for row, (start, end) in enumerate(itertools.pairwise([0, 35, 40, 50, 70, 135, 140, 150])):
        alignment[row, start:end] = 1
    words = timing.Words(spellings, alignment, Recording(3, [0.5, 2.0]), 60.0)
    assert [word.text for word in words] == [" Café,", " ok."]
    times = [(word.start, word.end) for word in words]
    np.testing.assert_allclose(times, [(60.5, 60.9), (62.0, 62.4)], atol=0.03)


@QUICK
@given(st.text("ab .,'日本語。कि\n", min_size=1, max_size=200), st.integers(0, 1000))
def test_subtitles_keep_every_character_in_order_and_are_short(text, seed):
    random, data = np.random.default_rng(seed), text.encode()
    cuts = sorted({0, len(data), *random.integers(len(data), size=len(data))})
    spellings = [data[a:b] for a, b in itertools.pairwise(cuts)]
    alignment, samples = random.normal(size=[len(cuts), 1000]), random.normal(size=20 * RATE)
    words = timing.Words(spellings, alignment, samples, 0.0)
    assert "".join(word.text for word in words).split() == text.split()
    cues = list(timing.Cues(words)) if words else []
    assert "".join(cue.text for cue in cues).replace(" ", "") == "".join(text.split())
    times = [time for cue in cues for time in (cue.start, cue.end)]
    assert times == sorted(times) and all(0 <= time <= 20 for time in times)
    single_words = {transcripts.Normalize(word.text) for word in words}
    for cue in cues:
        assert cue.text in single_words or (len(cue.text) <= 84 and cue.end - cue.start <= 7.01)


def test_subtitles_break_at_sentences_and_long_pauses(tmp_path):
    text = "Mr. Fish came. It cost <5 pounds & he paid it without a single word"
    words = [Word(3599 + 0.3 * n, 3599.3 + 0.3 * n, f" {x}") for n, x in enumerate(text.split())]
    cues = list(timing.Cues([*words, Word(3605, 3605.5, " then"), Word(3605.5, 3606, " left")]))
    timing.WriteSrt(cues, tmp_path / "a.srt")
    timing.WriteVtt(cues[1:2], tmp_path / "a.vtt")
    assert (tmp_path / "a.srt").read_text() == (
        "1\n00:59:59,000 --> 00:59:59,900\nMr. Fish came.\n\n"
        "2\n00:59:59,900 --> 01:00:03,500\n"
        "It cost <5 pounds & he paid it\nwithout a single word\n\n"
        "3\n01:00:05,000 --> 01:00:06,000\nthen left\n\n"
    )
    assert (tmp_path / "a.vtt").read_text() == (
        "WEBVTT\n\n00:59:59.900 --> 01:00:03.500\n"
        "It cost &lt;5 pounds &amp; he paid it\nwithout a single word\n\n"
    )
