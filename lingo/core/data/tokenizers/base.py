"""What all tokenizers share: the special ids, padding, and the way from ids back to text."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from lingo.core.base.layer import BaseLayer
from lingo.core.params import Count, ParamsError, assets

UNKNOWN = "\ufffd".encode()

SPECIAL_NAMES = {"unk": "<unk>", "sos": "<s>", "eos": "</s>"}


class BytePairs(NamedTuple):
    """A vocabulary as a byte-pair encoding of characters, which other libraries can run."""

    pieces: list[str]
    """The text of each id. A byte, for the characters that have no id, is spelt as `<0xC3>`."""
    merges: list[tuple[str, str]]
    """The pairs of pieces to join, those that go first at the front."""
    adds_space: bool = False
    """Whether a text is read as if a space came before it."""


class BaseTokenizer(BaseLayer):
    """Turns text into ids and back. It has no weights, and its constructor reads no file.

    A subclass implements `Encode` and `_Spellings`. One that also implements `_Tokenize` can take
    text in an export.
    """

    class Params(BaseLayer.Params):
        name: str = "tokenizer"
        vocab_size: Count = 64
        """The most ids in a vocabulary that is learned. The property gives the real number."""
        append_eos: bool = True
        """Whether `StringsToIds` counts the end-of-text label as part of the text."""
        pad_to_max_length: bool = True
        """False makes `StringsToIds` pad only to the longest text of the batch."""
        target_unk_id: Count = 0
        """The id of what is not in the vocabulary, unless the vocabulary says."""
        target_sos_id: Count = 1
        """The id that starts a text, likewise."""
        target_eos_id: Count = 2
        """The id that ends one, likewise."""

    _FILE_PARAM: ClassVar[str | None] = None
    """The `assets.File` param that holds the vocabulary, for a subclass that has `_Learn`."""

    # What a subclass implements.

    def Encode(self, text: str) -> list[int]:
        """The ids of a text, without the start and end."""
        raise NotImplementedError(f"{type(self).__name__} does not implement Encode.")

    def _Spellings(self) -> list[bytes]:
        """The UTF-8 text of each id."""
        raise NotImplementedError(f"{type(self).__name__} does not implement _Spellings.")

    def _Tokenize(self, strs: tf.Tensor) -> tf.RaggedTensor:
        """`Encode` of `[batch]` strings in TensorFlow's own ops."""
        raise NotImplementedError(f"{type(self).__name__} does not implement _Tokenize.")

    def _Lead(self) -> bytes:
        """The separator before each token, which is dropped from the start of a decoded text."""
        return b""

    def _SpecialIds(self) -> dict[str, int]:
        """The ids of `unk`, `sos` and `eos`, as far as the vocabulary fixes them."""
        return {}

    def _Learn(self, texts: Callable[[], Iterable[str]]) -> str:
        """Makes a vocabulary, and returns what `assets.Put` gave for it."""
        raise NotImplementedError(f"{type(self).__name__} does not implement _Learn.")

    def AsBytePairs(self) -> BytePairs | None:
        """Returns the vocabulary as byte pairs for Hugging Face's format, or None if it cannot."""
        return None

    # The vocabulary.

    @property
    def vocab_size(self) -> int:
        return len(self._spellings)

    @property
    def unk_id(self) -> int:
        return self._SpecialId("unk")

    @property
    def sos_id(self) -> int:
        return self._SpecialId("sos")

    @property
    def eos_id(self) -> int:
        return self._SpecialId("eos")

    @property
    def end_ids(self) -> list[int]:
        """Every id that ends a generated text."""
        return [self.eos_id]

    @property
    def encodes_in_graph(self) -> bool:
        """Whether `Tokenize` needs no Python, and so can be exported."""
        return type(self)._Tokenize is not BaseTokenizer._Tokenize

    def TokenNames(self) -> list[str]:
        """A name for each id, by which the same token is found in another vocabulary.

        A token is named by its text in quotes, a special one as `<unk>`, `<s>` or `</s>`, and
        bytes that make no text as `<0xC3>`. The list is empty while there is no vocabulary.
        """
        if self._FILE_PARAM and not self.params.Get(self._FILE_PARAM):
            return []
        names = [_NameOfSpelling(spelling) for spelling in self._spellings]
        for kind, special_id in self._SpecialIds().items():
            names[special_id] = SPECIAL_NAMES[kind]
        # Where a byte and a later piece are spelt alike, texts are encoded with the piece. So the
        # last id keeps the plain name, and those before it are numbered.
        seen: collections.Counter[str] = collections.Counter()
        for token_id, name in reversed(list(enumerate(names))):
            seen[name] += 1
            if seen[name] > 1:
                names[token_id] = f"{name} ({seen[name]})"
        return names

    def Metadata(self) -> dict[str, Any]:
        """For a client of an export: each id's text, or its bytes as numbers if they make none."""

        def Spelt(spelling: bytes) -> str | list[int]:
            try:
                return spelling.decode()
            except UnicodeDecodeError:
                return list(spelling)

        special = {"unk_id": self.unk_id, "sos_id": self.sos_id, "eos_id": self.eos_id}
        spelling = {"tokens": [*map(Spelt, self._spellings)], "lead": self._Lead().decode()}
        return {**spelling, **special, "end_ids": self.end_ids}

    @functools.cached_property
    def _spellings(self) -> list[bytes]:
        return self._Spellings()

    def _SpecialId(self, kind: str) -> int:
        key = f"target_{kind}_id"
        asked: int = self.params.Get(key)
        fixed = self._SpecialIds().get(kind, asked)
        if asked not in (fixed, self.params._fields[key].default):
            raise ParamsError(f"{self.path}: {key} is {asked}, but {fixed} in the vocabulary.")
        return fixed

    def _ReadFile(self) -> tuple[str, bytes]:
        """The vocabulary's name, for messages, and its content."""
        if not (file := self.params.Get(str(self._FILE_PARAM))):
            raise ParamsError(
                f"{type(self).__name__} has no vocabulary. Name the training text with --data_dir, "
                f"or set the tokenizer's {self._FILE_PARAM}."
            )
        return file, assets.Read(file)

    # In Python.

    def Decode(self, ids: Iterable[int]) -> str:
        """The text of some ids. Bytes that make no character become U+FFFD."""
        table = self._spellings
        text = b"".join(table[i if 0 <= i < len(table) else self.unk_id] for i in ids)
        return text.removeprefix(self._Lead()).decode(errors="replace")

    # In a graph.

    def Tokenize(self, strs: Any) -> tf.RaggedTensor:
        """`Encode` of `[batch]` strings, as int32 `[batch, None]`."""
        strs = tf.ensure_shape(tf.convert_to_tensor(strs, tf.string), [None])
        if self.encodes_in_graph:
            return self._Tokenize(strs)

        def Encode(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = [self.Encode(text.decode(errors="replace")) for text in texts]
            flat = np.array([i for row in rows for i in row], np.int32)
            return flat, np.array(list(map(len, rows)), np.int64)

        flat, lengths = tf.numpy_function(Encode, [strs], [tf.int32, tf.int64], stateful=False)
        return tf.RaggedTensor.from_row_lengths(
            tf.reshape(flat, [-1]), tf.reshape(lengths, [-1]), validate=False
        )

    def StringsToIds(
        self, strs: Any, max_length: int | tf.Tensor, external_append_eos: bool | None = None
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Turns `[batch]` strings into a decoder's inputs and labels. Longer texts are cut.

        Returns:
            `ids` (the start, then the text), `labels` (the text, then the end) and `paddings`,
            each `[batch, max_length]`. The end's id is the filler.
        """
        p = self.params
        append_eos = p.append_eos if external_append_eos is None else external_append_eos
        tokens = self.Tokenize(strs)
        lengths = tf.minimum(tf.cast(tokens.row_lengths(), tf.int32), max_length - 1)
        rows = tf.size(lengths) if tf.is_tensor(max_length) else None
        text = tokens.to_tensor(self.eos_id, shape=[rows, max_length - 1])
        ids = tf.pad(text, [[0, 0], [1, 0]], constant_values=self.sos_id)
        labels = tf.pad(text, [[0, 0], [0, 1]], constant_values=self.eos_id)
        paddings = 1 - tf.sequence_mask(lengths + int(append_eos), max_length, tf.float32)
        if p.pad_to_max_length:
            return ids, labels, paddings
        width = tf.maximum(tf.reduce_max(lengths), 0) + 1
        return ids[:, :width], labels[:, :width], paddings[:, :width]

    def IdsToStrings(self, ids: Any, lens: Any) -> tf.Tensor:
        """`Decode` of the first `lens` `[batch]` of `ids` `[batch, time]`, in plain ops."""
        ids = tf.cast(self.CheckIds(ids, "ids", ["batch", "time"]), tf.int32)
        size, lead = self.vocab_size, self._Lead()
        ids = tf.where((ids >= 0) & (ids < size), ids, self.unk_id)
        ids = tf.where(tf.sequence_mask(lens, tf.shape(ids)[1]), ids, size)
        table = tf.constant(np.array([*self._spellings, b""], object), tf.string)
        texts = tf.strings.reduce_join(tf.gather(table, ids), axis=1)
        if lead:
            has_lead = tf.equal(tf.strings.substr(texts, 0, len(lead)), lead)
            start = len(lead) * tf.cast(has_lead, tf.int32)
            texts = tf.strings.substr(texts, start, tf.strings.length(texts))
        return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")


def _NameOfSpelling(spelling: bytes) -> str:
    try:
        return json.dumps(spelling.decode(), ensure_ascii=False)
    except UnicodeDecodeError:
        return f"<0x{spelling.hex().upper()}>"


def Propose(
    key: str, params: BaseTokenizer.Params, texts: Callable[[], Iterable[str]]
) -> Iterator[tuple[str, str]]:
    """For `ProposeParams`: learns a vocabulary, if the tokenizer needs one and was given none.

    Args:
        key: Where `params` are in the model's, as in `input.tokenizer`.
        params: The tokenizer's params.
        texts: Gives the lines of the training text, each time that it is called.
    """
    name = params.cls._FILE_PARAM
    # Params copied from another run refer to its vocabulary, which the same text gives again.
    if name and (not (file := params.Get(name)) or assets.IsAbsent(file)):
        yield f"{key}.{name}", params.Instantiate()._Learn(texts)
