"""Normalisation and stand-ins: the graph against Python, and Python against Unicode's own data."""

import itertools
import unicodedata

import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lingo.core.data import unicode_text
from lingo.errors import UserError

# Letters, accents of several classes, Korean's parts, vowels that compose, and exclusions.
AWKWARD = st.text(
    "aeo\u00e9\u1ec7\u212b\u0301\u0302\u0323\u0327\u031b\u0344\u0345\u03b1\u1112\u1161\u11ab"
    "\ud558\u304b\u3099\u09c7\u09be\u0915\u093c\u0958\u0dd9\u0dcf\u0dca\u0f73 \r\n\ufeff",
    max_size=12,
)


@tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
def InGraph(texts):
    return unicode_text.NormalizeInGraph(texts)


def Texts(tensor):
    return [text.decode() for text in tensor.numpy()]


@settings(max_examples=200)
@given(st.lists(AWKWARD | st.text(), max_size=4))
@example(["e", "\u0301", ""])
def test_the_graph_normalises_as_python_does(texts):
    found = InGraph(tf.constant([text.encode() for text in texts], tf.string))
    assert Texts(found) == list(map(unicode_text.Normalize, texts))


def test_the_graph_composes_every_character_that_unicode_does():
    apart = {unicodedata.normalize("NFD", chr(code)) for code in range(0x30000)}
    texts = [text for text in apart if len(text) > 1]
    assert Texts(InGraph(texts)) == [unicodedata.normalize("NFC", text) for text in texts]


def test_marks_and_returns_are_dropped():
    assert unicode_text.Normalize("\ufeffe\u0301\r\nb\rc\r") == "\u00e9\nb\rc"


@given(st.lists(AWKWARD, max_size=12))
def test_pieces_compose_as_their_whole_does(pieces):
    whole = unicodedata.normalize("NFC", "".join(pieces))
    assert "".join(unicode_text.ComposePieces(pieces)) == whole


@pytest.mark.parametrize(
    ("characters", "text", "expected"),
    [
        ("abfi'\". -", "A\u2019b\u00a0\u201c\ufb01\u201d\u2026\u00ad\t\u2013", 'a\'b "fi"... -'),
        ("AB\u2019\uff0c", "ab',", "AB\u2019\uff0c"),
        ("aA\u00e9\t", "aA\u00c9\t", "aA\u00e9\t"),
    ],
)
def test_unknown_characters_get_their_stand_ins(characters, text, expected):
    alphabet = unicode_text.Alphabet(characters)
    assert alphabet.Respell(text) == expected
    alphabet.Check(expected, "It")
    respelt = alphabet.RespellInGraph(tf.constant([text, ""]))
    assert Texts(alphabet.CheckedInGraph(respelt, "It")) == [expected, ""]


def test_a_character_that_means_something_else_is_refused():
    alphabet = unicode_text.Alphabet("e012")
    for known, unknown in itertools.product(["", "10"], "\u00b2\u00e9\u05e9"):
        text = alphabet.Respell(known + unknown)
        with pytest.raises(UserError, match=f"It has '{unknown}'"):
            alphabet.Check(text, "It")
        with pytest.raises(UserError, match=f"It has .{unknown}., which"):
            alphabet.CheckedInGraph(tf.constant([text]), "It")
