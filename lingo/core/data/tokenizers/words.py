"""A tokenizer of whole words, from a file that lists them."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import tensorflow as tf

from lingo.core import text_files
from lingo.core.data.tokenizers import ops
from lingo.core.data.tokenizers.base import SPECIAL_NAMES, BaseTokenizer
from lingo.core.params import ParamsError, assets
from lingo.errors import DataError

MAX_ID = 1 << 24


class VocabFileTokenizer(BaseTokenizer):
    """Splits text at a delimiter, and looks each word up. Any other word is `<unk>`.

    The file has a token on each line, with `<unk>`, `<s>` and `</s>` among them, in either case.
    """

    class Params(BaseTokenizer.Params):
        token_vocab_filepath: assets.File = None
        """The vocabulary. Without one, `Propose` lists the training text's commonest words."""
        load_token_ids_from_vocab: bool = True
        """Whether each token is followed by a tab and its id. If not, they count up from 0."""
        tokens_delimiter: str = " "
        """What stands between tokens. With "", each character is one."""

    _FILE_PARAM = "token_vocab_filepath"

    def Encode(self, text: str) -> list[int]:
        ids, unknown = self._ids, self.unk_id
        return [ids.get(word, unknown) for word in self._Words(text)]

    def _Words(self, text: str) -> Iterable[str]:
        delimiter = self.params.tokens_delimiter
        return filter(None, text.split(delimiter)) if delimiter else text

    def _Tokenize(self, strs: tf.Tensor) -> tf.RaggedTensor:
        if delimiter := self.params.tokens_delimiter:
            words = tf.strings.split(strs, delimiter)
            words = tf.ragged.boolean_mask(words, words.with_values(tf.not_equal(words.values, "")))
        else:
            words = tf.strings.unicode_split(strs, "UTF-8")
        ids = self._table.Find(words.values)
        return words.with_values(tf.where(tf.equal(ids, ops.MISSING), self.unk_id, ids))

    def _Spellings(self) -> list[bytes]:
        tokens = {i: token for token, i in self._ids.items()}
        ids = range(max(tokens) + 1)
        unknown = tokens[self.unk_id]
        return [self._Lead() + tokens.get(i, unknown).encode() for i in ids]

    def _Lead(self) -> bytes:
        return self.params.tokens_delimiter.encode()

    def _SpecialIds(self) -> dict[str, int]:
        return _FindSpecial(self._ids)

    @functools.cached_property
    def _table(self) -> ops.Table:
        return ops.Table(self._ids)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        file, content = self._ReadFile()
        lines = text_files.ReadText(Path(file), content=content).split("\n")
        ids: dict[str, int] = {}
        taken: set[int] = set()
        for number, line in enumerate(lines, 1):
            if not line:
                continue
            token, *columns = line.split("\t")
            where = f"{file}, line {number}"
            id_ = _Id(columns, where) if self.params.load_token_ids_from_vocab else len(ids)
            if token in ids or id_ in taken:
                twice = repr(token[:40]) if token in ids else f"the id {id_}"
                raise DataError(f"{where}: {twice} is listed twice.")
            ids[token] = id_
            taken.add(id_)
        found = _FindSpecial(ids)
        if lacking := [name for kind, name in SPECIAL_NAMES.items() if kind not in found]:
            raise DataError(f"{file} lacks {' and '.join(lacking)}. Add a line for each.")
        return ids

    def _Learn(self, texts: Callable[[], Iterable[str]]) -> str:
        p, special = self.params, list(SPECIAL_NAMES.values())
        if p.vocab_size <= len(special):
            raise ParamsError(f"{self.path}: vocab_size must be above {len(special)}.")
        counts = collections.Counter(word for text in texts() for word in self._Words(text))
        unfit = re.compile("[\t\n\r\0\ufeff]")  # The file could not hold such a word.
        words = [word for word in counts if word not in special and not unfit.search(word)]
        tokens = (special + sorted(words, key=lambda word: (-counts[word], word)))[: p.vocab_size]
        lines = "".join(f"{token}\t{i}\n" for i, token in enumerate(tokens))
        return assets.Put("words.txt", lines.encode())


def _Id(columns: list[str], where: str) -> int:
    if not (columns and re.fullmatch(r" *[0-9]{1,9} *", columns[0]) and int(columns[0]) < MAX_ID):
        raise DataError(
            f"{where}: expected a token, a tab and an id below {MAX_ID:,}. For a file of tokens "
            "alone, set load_token_ids_from_vocab=False."
        )
    return int(columns[0])


def _FindSpecial(ids: dict[str, int]) -> dict[str, int]:
    spelt = [(kind, s) for kind, name in SPECIAL_NAMES.items() for s in (name.upper(), name)]
    return {kind: ids[name] for kind, name in spelt if name in ids}
