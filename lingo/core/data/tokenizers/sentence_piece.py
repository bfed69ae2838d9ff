"""A tokenizer of word pieces, by a SentencePiece model that is given or learned."""

from __future__ import annotations

import collections
import functools
import heapq
import io
import random
import re
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from lingo.core import extras
from lingo.core.data.tokenizers import ops
from lingo.core.data.tokenizers.base import UNKNOWN, BaseTokenizer, BytePairs
from lingo.core.params import Count, ParamsError, assets
from lingo.errors import DataError

SAMPLE_CHARS = 8 << 20
"""A model is learned from at most this much of the text, drawn at random from all of it."""

_SPACE = "\u2581"
"""How pieces spell a space. SentencePiece would turn this character itself into one."""
_DEFAULT_SIZE = 8000
_FIXED_IDS = 3 + 256
_SENTENCE_CHARS = 1000


class SentencePieceTokenizer(BaseTokenizer):
    """Word pieces. A learned model is byte-pair encoding that loses nothing of any text."""

    class Params(BaseTokenizer.Params):
        spm_model: assets.File = None
        """A `.model` file. Without one, `Propose` learns it from the training text."""
        vocab_size: Count = 0
        """The most ids to learn; 0 is 8,000. A small text gives fewer."""
        add_dummy_prefix: bool = True
        """Learns a model that spells a text's first word as if a space came before it."""

    _FILE_PARAM = "spm_model"

    def Encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()
        if _SPACE not in text or not self._is_lossless:
            return list(self._processor.encode(text))
        # No piece holds a NUL, so it marks the place of each such character.
        marked = iter(re.findall(f"[\0{_SPACE}]", text))
        byte_ids, ids = self._byte_ids, []
        for i in self._processor.encode(text.replace(_SPACE, "\0")):
            ids += [byte_ids[b] for b in next(marked).encode()] if i == byte_ids[0] else [i]
        return ids

    @property
    def encodes_in_graph(self) -> bool:
        model = self._model
        is_plain = all(p.type not in (p.USER_DEFINED, p.UNUSED) for p in model.pieces)
        is_bpe = model.trainer_spec.model_type == model.trainer_spec.BPE
        return self._is_lossless and is_plain and is_bpe

    def _Tokenize(self, strs: tf.Tensor) -> tf.RaggedTensor:
        strs = tf.where(tf.equal(strs, ""), strs, self._Lead() + strs)
        pieces = self._merger.Merge(tf.strings.unicode_split(strs, "UTF-8"))
        return ops.WithByteFallback(pieces, self._table.Find(pieces.values), self._byte_ids)

    def _Spellings(self) -> list[bytes]:
        def Spell(piece: Any) -> bytes:
            if piece.type == piece.BYTE:
                return bytes.fromhex(piece.piece[3:5])
            special = {piece.UNKNOWN: UNKNOWN, piece.CONTROL: b""}
            return special.get(piece.type, piece.piece.replace(_SPACE, " ").encode())

        return list(map(Spell, self._model.pieces))

    def AsBytePairs(self) -> BytePairs | None:
        if not self.encodes_in_graph:
            return None
        ids, pieces = self._ids, self._model.pieces
        best_first = sorted(ids, key=lambda piece: -pieces[ids[piece]].score)
        cuts = ((piece[:i], piece[i:]) for piece in best_first for i in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        return BytePairs([p.piece.replace(_SPACE, " ") for p in pieces], merges, bool(self._Lead()))

    def _Lead(self) -> bytes:
        return b" " * bool(self._model.normalizer_spec.add_dummy_prefix)

    def _SpecialIds(self) -> dict[str, int]:
        spm = self._processor
        ids = {"unk": spm.unk_id(), "sos": spm.bos_id(), "eos": spm.eos_id()}
        return {kind: i for kind, i in ids.items() if i >= 0}

    @functools.cached_property
    def _processor(self) -> Any:
        file, content = self._ReadFile()
        processor = _Import("sentencepiece").SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(content)
        except (RuntimeError, ValueError, OSError):
            raise DataError(f"{file} is not a SentencePiece model (a .model file).") from None
        return processor

    @functools.cached_property
    def _model(self) -> Any:
        proto = _Import("sentencepiece.sentencepiece_model_pb2").ModelProto
        return proto.FromString(self._processor.serialized_model_proto())

    @functools.cached_property
    def _is_lossless(self) -> bool:
        trainer, normalizer = self._model.trainer_spec, self._model.normalizer_spec
        changes = normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces
        is_usual = normalizer.escape_whitespaces and not trainer.treat_whitespace_as_suffix
        return bool(trainer.byte_fallback and is_usual and not changes)

    @functools.cached_property
    def _byte_ids(self) -> list[int]:
        return [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        pieces = enumerate(self._model.pieces)
        return {p.piece.replace(_SPACE, " "): i for i, p in pieces if p.type == p.NORMAL}

    @functools.cached_property
    def _table(self) -> ops.Table:
        return ops.Table(self._ids)

    @functools.cached_property
    def _merger(self) -> ops.Merger:
        scores = {piece: self._model.pieces[i].score for piece, i in self._ids.items()}
        ranks = {score: rank for rank, score in enumerate(sorted(scores.values(), reverse=True))}
        return ops.Merger({piece: ranks[score] for piece, score in scores.items()})

    def _Learn(self, texts: Callable[[], Iterable[str]]) -> str:
        p = self.params
        size = p.vocab_size or _DEFAULT_SIZE
        if size < _FIXED_IDS + 4:
            raise ParamsError(
                f"{self.path}: vocab_size must be at least {_FIXED_IDS + 4}, since the bytes and "
                f"the special ids take {_FIXED_IDS}."
            )
        sentences = _WithoutRareCharacters(_Sample(texts()), (size - _FIXED_IDS) * 3 // 4 - 1)
        model = io.BytesIO()
        _Import("sentencepiece").SentencePieceTrainer.train(
            sentence_iterator=iter([*sentences, ". ."]),  # So that a space is always a piece.
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=1.0,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            add_dummy_prefix=p.add_dummy_prefix,
            num_threads=1,
            minloglevel=2,
        )
        return assets.Put("sentencepiece.model", model.getvalue())


def _Import(module: str) -> Any:
    return extras.Import(module, "A SentencePiece tokenizer")


def _Sample(texts: Iterable[str]) -> list[str]:
    """A random sample of the sentences that keeps within SAMPLE_CHARS, in their own order.

    Each sentence draws a priority, and those with the highest stay. Taking every nth would not do,
    because text can have a period: in a parallel corpus, two languages alternate.
    """
    step = _SENTENCE_CHARS
    sentences = (text[i : i + step] for text in texts for i in range(0, len(text), step))
    generator = random.Random(0)  # The same text gives the same vocabulary, in every run.
    heap: list[tuple[float, int, str]] = []
    chars = 0
    for number, sentence in enumerate(sentences):
        heapq.heappush(heap, (generator.random(), number, sentence))
        chars += len(sentence)
        while chars > SAMPLE_CHARS:
            _, _, dropped = heapq.heappop(heap)
            chars -= len(dropped)
    in_order = sorted((number, sentence) for _, number, sentence in heap)
    return [sentence for _, sentence in in_order]


def _WithoutRareCharacters(sentences: list[str], limit: int) -> list[str]:
    """Cuts sentences at all but the `limit` commonest characters, which bytes will spell.

    The trainer gives each character that it sees an id, and fails if they are too many.
    """
    counts = collections.Counter("".join(sentences))
    rare = sorted(counts, key=lambda c: (-counts[c], c))[limit:]
    breaks = dict.fromkeys(map(ord, [*rare, _SPACE, "\0", "\r"]), "\n")
    return [part for s in sentences for part in s.translate(breaks).split("\n") if part]
