"""GPT-2's byte-level byte-pair encoding: by the `tokenizers` library, and in plain ops."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core import extras, text_files
from lingo.core.data.tokenizers import BaseTokenizer, ops
from lingo.core.params import assets
from lingo.core.pretrained import config
from lingo.core.pretrained.tokenizer import ALPHABET
from lingo.errors import DataError

__all__ = ["Gpt2Tokenizer"]

END = "<|endoftext|>"

_FILES = ("tokenizer.json", "vocab.json", "merges.txt")
_SPACE = r"\t-\r\x{85}\p{Z}"
_WORD = rf"'(?:[stmd]|re|ve|ll)| ?\pL+| ?\pN+| ?[^{_SPACE}\pL\pN]+|[{_SPACE}]+"
_CUT = b"\xff"  # No UTF-8 text has this byte.


class _Vocabulary(NamedTuple):
    ids: dict[str, int]
    merges: list[tuple[str, str]]
    added: dict[str, int]
    """Tokens that are found as they are written, before the text is cut into words."""


class Gpt2Tokenizer(BaseTokenizer):
    """Spells any text in pieces of its UTF-8 bytes. `<|endoftext|>` starts and ends a text."""

    class Params(BaseTokenizer.Params):
        tokenizer_json: assets.File = None
        """A `tokenizer.json` of Hugging Face. By default, that of the pretrained model."""

    def Encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()
        return list(self._encoder.encode(text, add_special_tokens=False).ids)

    def TokenNames(self) -> list[str]:
        return super().TokenNames() if self.params.tokenizer_json else []

    def _Spellings(self) -> list[bytes]:
        ids, _, added = self._vocabulary
        table = {ord(character): byte for byte, character in enumerate(ALPHABET)}
        spelt = {i: piece.translate(table).encode("latin-1", "replace") for piece, i in ids.items()}
        spelt |= {i: token.encode() for token, i in added.items()}
        return [spelt[i] for i in range(len(spelt))]

    def _SpecialIds(self) -> dict[str, int]:
        return dict.fromkeys(["unk", "sos", "eos"], self._vocabulary.added[END])

    def _Tokenize(self, strs: tf.Tensor) -> tf.RaggedTensor:
        ids, merges, added = self._vocabulary
        whole = ops.Table(added)
        texts = tf.strings.unicode_transcode(strs, "UTF-8", "UTF-8", errors="replace")
        parts, rows = texts, tf.range(tf.size(texts, tf.int64))
        for pattern, rewrite in (
            ("|".join(map(re.escape, sorted(added, key=len, reverse=True))), rb"%b\0%b"),
            # RE2 cannot look ahead, so the last space before a word is cut off beforehand.
            (f"[{_SPACE}][^{_SPACE}]", rb"%b\0"),
            (_WORD, rb"%b\0"),
        ):
            marked = tf.strings.regex_replace(parts, pattern, rewrite.replace(b"%b", _CUT))
            marked = tf.where(tf.equal(whole.Find(parts), ops.MISSING), marked, parts)
            cut = tf.strings.split(marked, _CUT)
            parts, rows = cut.values, tf.gather(rows, cut.value_rowids())

        # An added token passes through the merges as a word of no bytes, and joins in afterwards.
        added_ids = whole.Find(parts)
        is_word = tf.equal(added_ids, ops.MISSING)
        letters = tf.constant(np.array([c.encode() for c in ALPHABET], object), tf.string)
        spelt = ops.Bytes(tf.where(is_word, parts, ""))
        merger = ops.Merger({" ".join(pair): rank for rank, pair in enumerate(merges)}, joint=" ")
        pieces = merger.Merge(spelt.with_values(tf.gather(letters, spelt.values)))
        values = tf.concat([ops.Table(ids).Find(pieces.values), added_ids[~is_word]], 0)
        owners = tf.concat([pieces.value_rowids(), tf.where(~is_word)[:, 0]], 0)
        order = tf.argsort(owners, stable=True)
        rows = tf.gather(rows, tf.gather(owners, order))
        count = tf.size(texts, tf.int64)
        return tf.RaggedTensor.from_value_rowids(
            tf.gather(values, order), rows, count, validate=False
        )

    @functools.cached_property
    def _vocabulary(self) -> _Vocabulary:
        file = self.params.tokenizer_json
        if not file:
            raise DataError("Gpt2Tokenizer has no vocabulary. Set its tokenizer_json.")
        return _Parse(assets.Read(file), file)

    @functools.cached_property
    def _encoder(self) -> Any:
        library = extras.Import("tokenizers", "GPT-2's tokenizer")
        encoder = library.Tokenizer.from_str(_Json(self._vocabulary))
        return encoder.compile() if hasattr(encoder, "compile") else encoder  # Since 1.0.


def IsIn(folder: Path) -> bool:
    """Whether a model's folder has the files of a tokenizer."""
    whole, vocab, merges = (folder / name for name in _FILES)
    return whole.is_file() or (vocab.is_file() and merges.is_file())


def ReadFrom(folder: Path) -> str:
    """Checks a folder's tokenizer, and returns it as a value for `tokenizer_json`."""
    if not IsIn(folder):
        raise DataError(f"{folder} has no tokenizer.json, nor a vocab.json and a merges.txt.")
    whole, vocab, merges = (folder / name for name in _FILES)
    if whole.is_file():
        vocabulary = _Parse(assets.Read(str(whole)), str(whole))
    else:
        lines = text_files.ReadText(merges, assets.MAX_BYTES).splitlines()
        pairs = [line for line in lines if line and not line.startswith("#version")]
        spec = {"model": {"vocab": config.ReadJson(vocab), "merges": pairs}}
        vocabulary = _Parse(json.dumps(spec).encode(), str(vocab))
    return assets.Put(whole.name, _Json(vocabulary).encode())


def _Parse(content: bytes, name: str) -> _Vocabulary:
    """Parses a `tokenizer.json`, and raises DataError unless it is byte-level BPE like GPT-2's."""
    try:
        spec = json.loads(content)
        ids = {piece: int(i) for piece, i in spec["model"]["vocab"].items()}
        pairs = (x.split(" ") if isinstance(x, str) else x for x in spec["model"]["merges"])
        merges = [(left, right) for left, right in pairs]
        added = {token["content"]: int(token["id"]) for token in spec.get("added_tokens", [])}
        if END in ids:
            added.setdefault(END, ids[END])
        numbers = {*ids.values(), *added.values()}
        pre_tokenizer = spec.get("pre_tokenizer") or {}
        faults = {
            "it changes the text first": spec.get("normalizer")
            or pre_tokenizer.get("add_prefix_space"),
            "it finds words by another rule": pre_tokenizer.get("type", "ByteLevel") != "ByteLevel"
            or pre_tokenizer.get("use_regex") is False,
            "it lacks some of the 256 bytes": not ids.keys() >= set(ALPHABET),
            "its merges name pieces that it lacks": any(
                not (left in ids and right in ids and left + right in ids) for left, right in merges
            ),
            f"it has no {END}": END not in added,
            "its ids have gaps": numbers != set(range(len(numbers))),
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        faults = {"it holds no vocabulary and merges": True}
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise DataError(f"{name} is not a GPT-2 tokenizer: {fault}.")
    return _Vocabulary(ids, merges, added)


def _Json(vocabulary: _Vocabulary) -> str:
    """Returns the vocabulary as the text of a `tokenizer.json`."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": x, "special": True, **flags} for x, i in vocabulary.added.items()]
    spec = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": vocabulary.ids, "merges": vocabulary.merges},
    }
    return json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
