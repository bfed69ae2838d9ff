"""Brings text into one Unicode form, and into the characters that a model was trained on.

Each step exists in Python and in plain TensorFlow ops, so that an export reads text as training
did. TensorFlow has no op for Unicode normalisation.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.data.catalogue import Examples
from lingo.core.data.tokenizers import ops
from lingo.errors import DataError

# Ranges for a character class, which mean the same to Python and to TensorFlow.
HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
KANA = "\u3040-\u30ff\uff66-\uff9f"
UNSPACED = f"{HAN}{KANA}\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
"""The scripts without spaces between words: these two, Thai, Lao, Tibetan, Burmese and Khmer."""

_LAST_WITH_ACCENTS = 0x2FFFF  # No later character has a decomposition or a combining class.
_MAX_ACCENTS = 32  # On one letter, as in Unicode's stream-safe format.
_PLAIN_FORMS = {
    **dict.fromkeys("\u2018\u2019\u201a\u02bc", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\t\n\r\u2028\u2029", " "),
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff", ""),  # These are invisible.
}
_UNSEEN = (
    "which the training text does not have, so the model cannot read it. Replace it, train on "
    "text that has it, or set input.characters=None to have the model guess."
)


def Normalize(text: str) -> str:
    """Text with composed accents (NFC), line feeds for line ends, and no byte-order mark."""
    text = text.lstrip("\ufeff")
    if "\r" in text:
        text = re.sub(r"(?<!\r)\r++(\n|\Z)", r"\1", text)
    return unicodedata.normalize("NFC", text)


def ComposePieces(pieces: Iterable[str]) -> Iterator[str]:
    """NFC of a text that arrives in pieces, which may part a letter from its accents."""
    held = ""
    for piece in pieces:
        text = unicodedata.normalize("NFC", held + piece)
        held = text[-_MAX_ACCENTS:]
        yield text[:-_MAX_ACCENTS]
    yield held


def NormalizeInGraph(texts: tf.Tensor) -> tf.Tensor:
    """`Normalize` of `[batch]` strings."""
    decompositions, classes, compositions = _UnicodeTables()
    texts = tf.strings.regex_replace(texts, "^\ufeff+|\r+$|\r+(\n)", r"\1")
    split = tf.strings.unicode_split(decompositions.Apply(texts), "UTF-8")
    characters, rows = split.values, split.value_rowids()
    # A character of class 0 is a base. The accents that follow it are sorted by their classes.
    ranks = tf.maximum(classes.Find(characters), 0)
    is_base = tf.equal(ranks, 0) | tf.not_equal(rows, ops.Before(rows, -1))
    keys = 256 * tf.cumsum(tf.cast(is_base, tf.int64)) + tf.cast(ranks, tf.int64)
    order = tf.argsort(keys, stable=True)

    def Compose(
        _: tf.Tensor, characters: tf.Tensor, ranks: tf.Tensor, rows: tf.Tensor
    ) -> list[tf.Tensor]:
        """Joins each base with the first character after it that composes with it."""
        positions = tf.range(tf.size(characters))
        is_base = tf.equal(ranks, 0)
        base_places = tf.concat([[0], positions[is_base]], 0)
        bases = tf.gather(base_places, tf.cumsum(tf.cast(is_base, tf.int32), exclusive=True))
        pairs = tf.gather(characters, bases) + characters
        composed = compositions.Replace(pairs)
        is_in_reach = tf.equal(bases, positions - 1) | (ops.Before(ranks, 256) < ranks)
        joins = is_in_reach & tf.equal(rows, tf.gather(rows, bases)) & tf.not_equal(composed, pairs)
        joins &= ~tf.gather(joins, bases)  # That base is about to join an earlier one.
        count = tf.size(positions)
        first = tf.math.unsorted_segment_min(tf.where(joins, positions, count), bases, count)
        joins = tf.equal(positions, tf.gather(first, bases))
        characters = tf.tensor_scatter_nd_update(characters, bases[joins][:, None], composed[joins])
        return [tf.reduce_any(joins), characters[~joins], ranks[~joins], rows[~joins]]

    _, characters, _, rows = tf.while_loop(
        lambda goes_on, *_: goes_on,
        Compose,
        [tf.size(rows) > 0, tf.gather(characters, order), tf.gather(ranks, order), rows],
        [tf.TensorShape([]), *[tf.TensorShape([None])] * 3],
    )
    return tf.strings.unsorted_segment_join(characters, rows, tf.size(texts))


class _Replacements:
    """Replaces strings by others, in a graph."""

    def __init__(self, entries: dict[str, str]) -> None:
        self._numbers = ops.Table({old: number for number, old in enumerate(entries, 1)})
        self._new = np.array([b"", *(new.encode() for new in entries.values())], object)

    def Replace(self, strings: tf.Tensor) -> tf.Tensor:
        """Each of `[n]` strings that has an entry is replaced whole."""
        numbers = tf.maximum(self._numbers.Find(strings), 0)
        return tf.where(numbers > 0, tf.gather(tf.constant(self._new, tf.string), numbers), strings)

    def Apply(self, texts: tf.Tensor) -> tf.Tensor:
        """Each character of `[batch]` texts that has an entry is replaced."""
        characters = tf.strings.unicode_split(texts, "UTF-8")
        replaced = self.Replace(characters.values)
        return tf.strings.unsorted_segment_join(replaced, characters.value_rowids(), tf.size(texts))


@functools.cache
def _UnicodeTables() -> tuple[_Replacements, ops.Table, _Replacements]:
    """Each character's decomposition and combining class, and what each pair composes into."""
    decompositions, classes, compositions = {}, {}, {}
    for character in map(chr, range(_LAST_WITH_ACCENTS + 1)):
        if rank := unicodedata.combining(character):
            classes[character] = rank
        if (parts := unicodedata.normalize("NFD", character)) == character:
            continue
        if codes := unicodedata.decomposition(character).split():
            decompositions[character] = parts
            pair = "".join(chr(int(code, 16)) for code in codes)
        else:  # A Korean syllable, whose last letter joins what the others make.
            pair = unicodedata.normalize("NFC", parts[:-1]) + parts[-1]
        if unicodedata.is_normalized("NFC", character):
            compositions[pair] = character
    return _Replacements(decompositions), ops.Table(classes), _Replacements(compositions)


def CharactersOf(examples: Examples) -> str:
    """Each character that the examples' texts have, once and in order."""

    def Collect() -> Iterator[dict[str, list[int]]]:
        found: set[str] = set()
        for example in examples.Tracked("Listing characters"):
            found.update(example.text)
        yield {"codes": sorted(map(ord, found))}

    return "".join(map(chr, examples.Prepared("characters", {"codes": np.int32}, Collect)["codes"]))


def Scripts(text: str) -> list[str]:
    """The script of each letter, as the first word of its name in Unicode.

    >>> Scripts("\uff41 1 \u0436\u732b!")
    ['LATIN', 'CYRILLIC', 'CJK']
    """
    letters = filter(str.isalpha, unicodedata.normalize("NFKC", text))
    return [unicodedata.name(letter, "UNNAMED").split()[0] for letter in letters]


class Alphabet:
    """The characters that a model was trained to read.

    Another character is read as a known one that differs from it only in case, width or
    typography. One that has no such stand-in is refused.

    >>> Alphabet("abc' ").Respell("A\u2019b\u00a0\uff43")
    "a'b c"
    """

    def __init__(self, characters: str) -> None:
        self._known = set(characters)
        by_form = {_PlainForm(c).lower(): c for c in sorted(characters, reverse=True)}
        self._stand_ins: dict[str, str] = {}
        for character in map(chr, range(0x10000)):
            plain = _PlainForm(character)
            options = plain, plain.lower(), by_form.get(plain.lower(), character)
            stand_in = next(filter(self._known.issuperset, options), None)
            if character not in self._known and stand_in is not None:
                self._stand_ins[character] = stand_in

    def Respell(self, text: str) -> str:
        """The text with stand-ins for the unknown characters that have one."""
        return "".join(self._stand_ins.get(character, character) for character in text)

    def Check(self, text: str, what: str) -> None:
        """Raises a DataError, which starts with `what`, if the text has an unknown character."""
        for character in text:
            if character not in self._known:
                raise DataError(f"{what} has {character!r} (U+{ord(character):04X}), {_UNSEEN}")

    def RespellInGraph(self, texts: tf.Tensor) -> tf.Tensor:
        """`Respell` of `[batch]` strings."""
        return _Replacements(self._stand_ins).Apply(texts)

    def CheckedInGraph(self, texts: tf.Tensor, what: str) -> tf.Tensor:
        """Returns the `[batch]` strings, with an assertion that all their characters are known."""
        characters = tf.strings.unicode_split(texts, "UTF-8").values
        known = ops.Table(dict.fromkeys(self._known, 0))
        unknown = characters[tf.equal(known.Find(characters), ops.MISSING)]
        shown = tf.strings.reduce_join(tf.unique(unknown).y[:10])
        message = tf.strings.join([f"{what} has \u201c", shown, f"\u201d, {_UNSEEN}"])
        return shapes.Checked(texts, tf.equal(tf.size(unknown), 0), message)


def _PlainForm(character: str) -> str:
    """A character without its typography. A power or a fraction stays, since it means more."""
    if unicodedata.decomposition(character).startswith(("<super>", "<sub>", "<fraction>")):
        return character
    return _PLAIN_FORMS.get(character, unicodedata.normalize("NFKC", character))
