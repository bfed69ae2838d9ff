"""Tokenizers with an id for each character or byte."""

from __future__ import annotations

import collections
import functools
import json
import re
import string
from collections.abc import Callable, Iterable

import tensorflow as tf

from lingo.core import formats
from lingo.core.data.tokenizers import ops
from lingo.core.data.tokenizers.base import SPECIAL_NAMES, UNKNOWN, BaseTokenizer, BytePairs
from lingo.core.params import Count, ParamsError, assets
from lingo.errors import DataError

_SPECIAL_IDS = {"unk": 0, "sos": 1, "eos": 2}
_SPECIAL_SPELLINGS = [UNKNOWN, b"", b""]
_BYTES = [bytes([byte]) for byte in range(256)]
_BYTE_IDS = range(len(_SPECIAL_IDS), len(_SPECIAL_IDS) + len(_BYTES))
_SPECIAL_PIECES = list(SPECIAL_NAMES.values())
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]


class ByteTokenizer(BaseTokenizer):
    """An id for each byte of UTF-8: 259 with the special ones."""

    def Encode(self, text: str) -> list[int]:
        return [_BYTE_IDS[byte] for byte in text.encode(errors="replace")]

    def _Tokenize(self, strs: tf.Tensor) -> tf.RaggedTensor:
        return ops.Bytes(strs) + _BYTE_IDS.start

    def _Spellings(self) -> list[bytes]:
        return _SPECIAL_SPELLINGS + _BYTES

    def AsBytePairs(self) -> BytePairs:
        return BytePairs(_SPECIAL_PIECES + _BYTE_PIECES, [])

    def _SpecialIds(self) -> dict[str, int]:
        return _SPECIAL_IDS


class CharTokenizer(BaseTokenizer):
    """An id for each character of the training text. Any other is spelt in bytes."""

    class Params(BaseTokenizer.Params):
        vocab: assets.File = None
        """The characters, as `Propose` learned them."""
        vocab_size: Count = 8192
        """The most ids to learn. The rarest characters go without one."""
        byte_fallback: bool = True
        """False leaves out the 256 bytes, and makes any other character the unknown id."""

    _FILE_PARAM = "vocab"

    def Encode(self, text: str) -> list[int]:
        known = self._ids
        try:
            return [known[character] for character in text]
        except KeyError:
            return [i for c in text for i in ([known[c]] if c in known else self._Unknown(c))]

    def _Unknown(self, character: str) -> list[int]:
        if not self.params.byte_fallback:
            return [self.unk_id]
        return [_BYTE_IDS[byte] for byte in character.encode(errors="replace")]

    def _Tokenize(self, strs: tf.Tensor) -> tf.RaggedTensor:
        characters = tf.strings.unicode_split(strs, "UTF-8")
        ids = self._table.Find(characters.values)
        if self.params.byte_fallback:
            return ops.WithByteFallback(characters, ids, _BYTE_IDS)
        return characters.with_values(tf.where(tf.equal(ids, ops.MISSING), self.unk_id, ids))

    def _Spellings(self) -> list[bytes]:
        file, content = self._ReadFile()
        try:
            fields = json.loads(content)
            formats.RefuseNewer(file, fields["format_version"], formats.CHARACTERS)
            has_bytes, learned = fields["byte_fallback"], [c.encode() for c in fields["characters"]]
        except formats.NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DataError(f"{file} is not a vocabulary of characters that lingo wrote.") from None
        if has_bytes != self.params.byte_fallback:  # Every id would mean another character.
            raise ParamsError(
                f"{self.path}: {file} was learned with byte_fallback:{has_bytes}. Set that, or "
                "learn a new vocabulary in another --logdir."
            )
        return self._FixedSpellings() + learned

    def AsBytePairs(self) -> BytePairs:
        fixed = _SPECIAL_PIECES + _BYTE_PIECES * self.params.byte_fallback
        return BytePairs(fixed + [text.decode() for text in self._spellings[len(fixed) :]], [])

    def _FixedSpellings(self) -> list[bytes]:
        return _SPECIAL_SPELLINGS + _BYTES * self.params.byte_fallback

    def _SpecialIds(self) -> dict[str, int]:
        return _SPECIAL_IDS

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        numbered = list(enumerate(self._spellings))[len(_SPECIAL_IDS) :]
        return {text.decode(): i for i, text in numbered if len(text) > 1 or text.isascii()}

    @functools.cached_property
    def _table(self) -> ops.Table:
        return ops.Table(self._ids)

    def _Learn(self, texts: Callable[[], Iterable[str]]) -> str:
        p, fixed = self.params, len(self._FixedSpellings())
        if p.vocab_size < fixed:
            raise ParamsError(f"{self.path}: vocab_size must be at least {fixed}.")
        counts: collections.Counter[str] = collections.Counter()
        for text in texts():
            if not (p.byte_fallback and text.isascii()):  # An ASCII character is its own byte.
                counts.update(text)
        wanted = [c for c in counts if not (p.byte_fallback and c.isascii())]
        kept = sorted(wanted, key=lambda c: (-counts[c], c))[: p.vocab_size - fixed]
        fields = {
            "format_version": formats.CHARACTERS,
            "byte_fallback": p.byte_fallback,
            "characters": "".join(sorted(kept)),
        }
        return assets.Put("characters.json", json.dumps(fields, ensure_ascii=False).encode())


_ASCII = [
    *("<unk>", "<s>", "</s>", " ", "<noise>"),
    *string.ascii_lowercase,
    *".'-:!~`;",
    *string.digits,
    *'"#$%&()*+,/<=>?@[\\]^_{|}',
    *("<epsilon>", "<text_only>", "<sorw>"),
]
_MARKERS = [token for token in _ASCII if len(token) > 1]
# Each marker is first replaced by a control byte, so that all that is left is one byte an id.
_STAND_INS = {marker: chr(number) for number, marker in enumerate(_MARKERS, 1)}
_CONTROLS = f"[\x01-{chr(len(_MARKERS))}]"
_ASCII_IDS = {ord(_STAND_INS.get(token, token)): i for i, token in enumerate(_ASCII)}
_ASCII_ID_OF_BYTE = [_ASCII_IDS.get(byte, 0) for byte in range(256)]


class AsciiTokenizer(BaseTokenizer):
    """Lingvo's 76 ids: lower-case letters, digits, punctuation and markers such as `<noise>`.

    It loses case, and each byte outside ASCII becomes `<unk>`.
    """

    def Encode(self, text: str) -> list[int]:
        text = re.sub(_CONTROLS, "\x7f", text.encode(errors="replace").lower().decode())
        for marker, stand_in in _STAND_INS.items():
            text = text.replace(marker, stand_in)
        return [_ASCII_ID_OF_BYTE[byte] for byte in text.encode()]

    def _Tokenize(self, strs: tf.Tensor) -> tf.RaggedTensor:
        strs = tf.strings.regex_replace(tf.strings.lower(strs), _CONTROLS, "\x7f")
        for marker, stand_in in _STAND_INS.items():
            strs = tf.strings.regex_replace(strs, marker, stand_in)
        spelt = ops.Bytes(strs)
        return spelt.with_values(tf.gather(_ASCII_ID_OF_BYTE, spelt.values))

    def _Spellings(self) -> list[bytes]:
        return [token.encode() for token in _ASCII]

    def _SpecialIds(self) -> dict[str, int]:
        return _SPECIAL_IDS
