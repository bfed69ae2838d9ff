"""Running text from files, in windows of equal length."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import tensorflow as tf

from lingo.core.data import download, tokenizers, unicode_text
from lingo.core.data.catalogue import (
    CatalogueInput,
    Example,
    Examples,
    HoldOut,
    Inspection,
    Listing,
    Origin,
)
from lingo.core.data.catalogue.examples import KeyOfParams
from lingo.core.data.catalogue.indexed_input import Gatherer
from lingo.core.data.catalogue.run_sets import Catalogue
from lingo.core.params import Range, Size
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.lm import corpus

__all__ = ["CorpusInput", "ShakespeareInput", "WikiText2Input"]

_CHUNK_CHARS = 1 << 20  # How much text the tokenizer is given at a time.


class CorpusInput(CatalogueInput):
    """Windows of the text files in a folder: `ids`, `labels` and `weights`, `[batch, length]`.

    Files and documents are joined by the end-of-text id, which also stands for a line end if the
    tokenizer cannot spell one. Training shuffles the windows and shifts them for each epoch.
    Evaluation has each token as a label exactly once.
    """

    class Params(CatalogueInput.Params):
        dev_share: Annotated[float, Range(at_least=0, below=1)] = 0.1
        """Without files named for it, `dev` is this much of the end, up to a million characters."""
        batch_size: Size = 16
        length: Size = 128
        """The tokens in a window."""
        tokenizer: tokenizers.BaseTokenizer.Params = tokenizers.CharTokenizer.Params()
        """What makes ids of the text."""
        text_column: str | None = "text"
        """The column or JSON field that holds each document. None reads such files as text."""
        document_separator: str | None = r"<\|endoftext\|>|<doc id=.*>|</doc>"
        """A regular expression for the lines of a text file that only part its documents."""
        reads_bzip2_and_xz: bool = True
        """Reads files that are compressed so, as it does those of gzip."""
        normalize_text: bool = True
        """Composes the accents (NFC) of all text, and drops byte-order marks and CR line ends."""
        characters: str | None = None
        """The characters of the training text. Others in a prompt are respelt or refused. None
        accepts all."""

        _ALIASES = {"dev_fraction": "dev_share"}
        _IN_OLDER_RUNS = {
            "text_column": None,
            "normalize_text": False,
            "characters": None,
            "document_separator": None,
            "reads_bzip2_and_xz": False,
        }

    NOUN = "passages"
    LISTING_PARAMS: ClassVar[tuple[str, ...]] = (
        "dev_share",
        "text_column",
        "document_separator",
        "reads_bzip2_and_xz",
        "normalize_text",
    )

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("tokenizer", self.params.tokenizer)
        self.normalizes_text, self._characters = self.params.normalize_text, self.params.characters

    @classmethod
    def Layout(cls, p: Any) -> str:
        return "text files, or JSON or tables with a column text"

    @classmethod
    def List(cls, listing: Listing) -> Iterator[tuple[Origin, Example]]:
        return corpus.List(listing)

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        return Inspection(corpus.Content(example))

    @classmethod
    def HoldOutRule(cls, p: Any) -> HoldOut:
        return corpus.HOLD_OUT

    @classmethod
    def _Limited(cls, catalogue: Catalogue, p: Any) -> Examples:
        return catalogue.Set(p.split)  # Here `num_samples` counts windows.

    @functools.cached_property
    def line_end_id(self) -> int:
        """What comes before the start of a line, and so what an empty prompt is."""
        ids = self.tokenizer.Encode("\n")
        return int(ids[-1] if self.tokenizer.Decode(ids) == "\n" else self.tokenizer.eos_id)

    @functools.cached_property
    def alphabet(self) -> unicode_text.Alphabet | None:
        """The characters that a prompt may have, or None for any."""
        return unicode_text.Alphabet(self._characters) if self._characters else None

    @property
    def num_tokens(self) -> int:
        return len(self._ids) - 1

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.num_tokens // (self.params.batch_size * self.params.length))

    def _Size(self) -> str:
        return f"{self.num_tokens:,} tokens of {self.tokenizer.vocab_size:,} kinds"

    @functools.cached_property
    def _ids(self) -> np.ndarray:
        """The set's token ids, after one id that starts a line and is not scored."""
        p, examples = self.params, self.examples
        if p.split == "train" and examples.num_chars < corpus.MIN_CHARS:
            raise DataError(
                f"{self.catalogue.Source(p.split)} has only {examples.num_chars} characters, and "
                f"training needs at least {corpus.MIN_CHARS}."
            )
        dtype = np.uint16 if self.tokenizer.vocab_size <= 1 << 16 else np.int32

        def Encode() -> Iterator[dict[str, Any]]:
            passages = examples.Tracked("Tokenising passages")
            for number, (_, file) in enumerate(itertools.groupby(passages, lambda x: x.name)):
                yield {"ids": [self.tokenizer.eos_id if number else self.line_end_id]}
                for chunk in _Chunks(file):
                    yield {"ids": self._Encode(chunk)}

        ids = examples.Prepared(KeyOfParams(p.tokenizer), {"ids": dtype}, Encode)["ids"]
        if len(ids) < 2:
            raise DataError(f"The {p.split} set of {p.data_dir} is empty: it has no tokens.")
        return ids[: p.num_samples * p.length + 1] if p.num_samples else ids

    def _Encode(self, chunk: str) -> list[int]:
        eos = self.tokenizer.eos_id
        *lines, rest = chunk.split("\n") if self.line_end_id == eos else [chunk]
        ids = []
        for line in lines:
            ids += [*self.tokenizer.Encode(line), eos]
        return [*ids, *self.tokenizer.Encode(rest)]

    @tf.autograph.experimental.do_not_convert
    def Stream(self, position: int, once: bool) -> tf.data.Dataset:
        p, count, read = self.params, self.num_tokens, Gatherer(self._ids)
        windows = -(-count // p.length)

        def Batch(end: tf.Tensor, chosen: tf.Tensor) -> tuple[tf.Tensor, NestedMap]:
            starts = chosen * p.length
            if not once:  # Each epoch cuts the text at other places, and it wraps at the end.
                epochs = tf.range(end - p.batch_size, end) // windows
                starts += tf.ensure_shape(epochs * int(0.618 * p.length + 1), chosen.shape) % count
            indices = starts[:, None] + tf.range(p.length + 1, dtype=tf.int64)
            tokens = tf.cast(read(indices % (count + 1)), tf.int32)
            weights = tf.cast((indices[:, 1:] <= count) | (not once), tf.float32)
            batch = NestedMap(ids=tokens[:, :-1], labels=tokens[:, 1:], weights=weights)
            return end, batch

        batches = self._OrderOf(windows, position, once, shuffled=not once)
        return batches.map(Batch).prefetch(2)

    def _ContentInFormat1(self) -> Iterator[bytes]:
        return (example.text.encode() for example in self.examples)


def _Chunks(passages: Iterable[Example]) -> Iterator[str]:
    """Joins a document's passages into large chunks, which end at a line end if they can."""
    held: list[str] = []
    size = 0
    for passage in passages:
        held.append(passage.text)
        size += len(passage.text)
        if size >= _CHUNK_CHARS * (1 if passage.text.endswith("\n") else 2):
            yield "".join(held)
            held, size = [], 0
    if held:
        yield "".join(held)


class _PublishedInput(CorpusInput):
    """A corpus that `--download` can fetch."""

    class Params(CorpusInput.Params):
        download_url: str = ""
        """The folder on the web that has the files."""

    _FILES: ClassVar[dict[str, tuple[str, str]]]
    """For each file, its name on the web and its SHA-256."""

    def Download(self) -> None:
        p = self.params
        assert p.data_dir, "--download sets data_dir."
        for name, (source, checksum) in self._FILES.items():
            target = Path(p.data_dir).expanduser() / name
            if not target.with_name(f"{name}.gz").exists():
                download.Download(f"{p.download_url.rstrip('/')}/{source}", target, checksum)


class ShakespeareInput(_PublishedInput):
    """Tiny Shakespeare: 1,115,394 characters of the plays, put together by Andrej Karpathy."""

    class Params(_PublishedInput.Params):
        download_url: str = (
            "https://raw.githubusercontent.com/karpathy/char-rnn/"
            "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare"
        )

    DOWNLOAD_FOLDER = "tinyshakespeare"
    _FILES: ClassVar[dict[str, tuple[str, str]]] = {
        "input.txt": (
            "input.txt",
            "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
        )
    }


class WikiText2Input(_PublishedInput):
    """WikiText-2: two million words of Wikipedia (Merity et al., 2016; CC BY-SA)."""

    class Params(_PublishedInput.Params):
        download_url: str = (
            "https://raw.githubusercontent.com/pytorch/examples/main/"
            "word_language_model/data/wikitext-2"
        )
        tokenizer: tokenizers.BaseTokenizer.Params = tokenizers.VocabFileTokenizer.Params(
            vocab_size=50000
        )

    DOWNLOAD_FOLDER = "wikitext-2"
    _FILES: ClassVar[dict[str, tuple[str, str]]] = {
        "wiki.train.tokens": (
            "train.txt",
            "9e9fa1ad55b1c2c95b08e37dd8e653f638fac2c6de904b79e813611eefbc985f",
        ),
        "wiki.valid.tokens": (
            "valid.txt",
            "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
        ),
        "wiki.test.tokens": (
            "test.txt",
            "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
        ),
    }
