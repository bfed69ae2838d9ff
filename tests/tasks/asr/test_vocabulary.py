import numpy as np
import pytest
import tensorflow as tf

from lingo.tasks.asr import vocabulary
from tests.tasks.asr import made_up


def Zipf(words, count):
    """So many running words, whose frequencies fall with their rank, as a language's do."""
    weights = 1 / np.arange(1, len(words) + 1)
    return np.random.default_rng(0).choice(words, count, p=weights / weights.sum()).tolist()


def test_digits_are_a_closed_vocabulary_even_with_a_misspelling():
    assert vocabulary.IsClosed([*made_up.DIGITS * 10, "sevn"])


@pytest.mark.parametrize("count", [0, 100, 200_000])
def test_open_speech_is_not_closed_however_much_there_is(count):
    assert not vocabulary.IsClosed(Zipf([f"w{n}" for n in range(5000)], count))
    assert not vocabulary.IsClosed(["".join(Zipf([chr(0x4E00 + n) for n in range(3000)], count))])


def Marked(rows, known_words, least_probability):
    texts, probabilities = zip(*rows, strict=True)
    found = vocabulary.MarkUnrecognised(
        tf.constant(texts), tf.math.log(probabilities), known_words, least_probability
    )
    return [text.decode() for text in found.numpy()]


def test_a_word_outside_the_vocabulary_is_marked():
    rows = [(text, 0.1) for text in ("zéro six", "six sixsix  zéro ", "si", "")]
    assert Marked(rows, ["six", "zéro"], 0.0) == ["zéro six", "six <unk> zéro", "<unk>", ""]


def test_a_text_in_doubt_is_marked_and_so_is_a_doubtful_silence():
    rows = [("six", 0.51), ("six", 0.49), ("", 0.51), ("", 0.49), ("你好", 0.9)]
    assert Marked(rows, [], 0.5) == ["six", "<unk>", "", "<unk>", "你好"]
    assert Marked([("go on", 0.26), ("go on", 0.24)], [], 0.5) == ["go on", "<unk>"]
