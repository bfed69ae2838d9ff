"""A user's labelled texts, in tables or in a folder for each class, as batches of like length."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from lingo.core import text_files
from lingo.core.data.catalogue import Example, Inspection, LabelInput, Listing, Origin
from lingo.core.data.catalogue.examples import KeyOfParams, Normalized
from lingo.core.data.catalogue.listing import IsDocument
from lingo.core.data.length_batches import LengthBatches
from lingo.core.data.readers import Column, Row, table
from lingo.core.data.readers.text import HoldsText
from lingo.core.params import Size
from lingo.core.pretrained import HubTokenizer
from lingo.errors import DataError

BETWEEN_PAIR = "\x1f"
"""Stands between the two texts of a pair in an example's `text`."""

_FIRST_OF_PAIR = ("text_a", "text1", "sentence1", "premise", "question1")
_SECOND_OF_PAIR = ("text_b", "text2", "sentence2", "hypothesis", "question2")
_OTHER_TEXTS = (
    "sentence",
    "question",
    "review",
    "comment",
    "comment_text",
    "content",
    "message",
    "tweet",
)
_AMBIGUOUS_COLUMNS = ("answer", "response", "reply", "passage", "context", "document", "evidence")
_MAX_PADDING = 0.3
"""The largest share of a batch that may be padding. With less, a small set would fall into
batches of a few texts each."""


class TextInput(LabelInput):
    """Batches of `input_ids`, `attention_mask` and `token_type_ids`, as transformers has them."""

    class Params(LabelInput.Params):
        tokenizer: HubTokenizer.Params = HubTokenizer.Params()
        """The pretrained model's tokenizer."""
        max_length: Size = 512
        """The most tokens of a text or a pair, with the special ones. The rest is cut off."""
        batch_tokens: Size = 4096
        """Long texts come fewer to a batch, so that it has at most this many tokens."""
        text_column: str = "text"
        """The column that holds the text, or the first of a pair."""
        pair_column: str = "text_pair"
        """The column that holds the second text, if a table has it. With "", texts are single."""
        form: Literal["row", "pair", "file"] | None = None
        """What an example is, and so an input of `predict`. It follows the data."""
        scripts: list[str] = []
        """The scripts of the training texts' letters, such as `LATIN`. `predict` refuses a text
        that is mostly in others, unless this is empty."""

    NOUN = "texts"
    LISTING_PARAMS = (*LabelInput.LISTING_PARAMS, "text_column", "pair_column")

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.CreateChild("tokenizer", self.params.tokenizer)

    @classmethod
    def Layout(cls, p: Any) -> str:
        return "a table of text and label, or a folder of text files for each class"

    @classmethod
    def List(cls, listing: Listing) -> Iterator[tuple[Origin, Example]]:
        p = listing.params
        columns = [*TextColumns(p), *cls.LabelColumns(p)]
        for origin, row in listing.Rows(columns):
            RefuseUnclearPair(row, p)
            with listing.CollectingFaults():
                yield origin, Example(text=TextOfRow(row, p), label=cls.LabelOfRow(row, p))
        if not listing.Tables(columns):
            files = listing.ClassFolders(lambda path: IsOneText(path, p.encoding))
            for origin, path, label in files:
                with listing.CollectingFaults():
                    text = TextOfFile(path, p.encoding)
                    yield origin, Example(listing.Name(path), (str(path),), text, label)

    @classmethod
    def Inspect(cls, example: Example, params: Any) -> Inspection:
        # Texts that differ only in case are copies, since many encoders cannot tell them apart.
        return Inspection(Normalized(example.text).casefold().encode())

    def Check(self, example: Example) -> None:
        super().Check(example)
        CheckForm(example.text, self.params, "it")

    def Describe(self) -> str:
        limit = self.params.max_length
        if not (count := np.sum(self.counts["tokens"] > limit)):
            return super().Describe()
        return f"{super().Describe()}. {count:,} of them are over {limit:,} tokens, and are cut"

    def Spec(self) -> Mapping[str, tf.TensorSpec]:
        names = ("input_ids", "attention_mask", "token_type_ids")
        specs = dict.fromkeys(names, tf.TensorSpec([None], tf.int32))
        return specs | {"text": tf.TensorSpec([], tf.string), "label": self.LabelSpec()}

    def Load(self, example: Example, number: int, once: bool) -> Mapping[str, Any]:
        shown = example.name or example.text.replace(BETWEEN_PAIR, "\t")
        return self.Encode(example.text)[0] | {"text": shown, "label": self.Target(example)}

    def Encode(self, text: str) -> tuple[dict[str, Any], int]:
        """Returns the network's fields for a text or a pair, and its length before any cut."""
        texts, limit = text.split(BETWEEN_PAIR), self.params.max_length
        ids, segments, length = self.tokenizer.EncodeForEncoder(texts, limit)
        mask = [1] * len(ids)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}, length

    def Order(self, position: int, once: bool) -> tf.data.Dataset:
        return self.Batches(once).Order(position, once)

    @property
    def batches_per_epoch(self) -> int:
        return len(self.Batches(once=False))

    def Batches(self, once: bool) -> LengthBatches:
        """The batches of one pass of evaluation, or else of training."""
        p, indices = self.params, None if once else self.TrainingPass()
        lengths = np.minimum(self.counts["tokens"], p.max_length)
        return LengthBatches(
            lengths, p.batch_size, p.batch_tokens, self._seed, _MAX_PADDING, indices
        )

    @functools.cached_property
    def counts(self) -> Mapping[str, np.ndarray]:
        """For each example, its number of `tokens`, and how many of them are `unknown`."""

        def Count() -> Iterator[dict[str, list[int]]]:
            for example in self.examples.Tracked("Tokenising texts"):
                ids = self.tokenizer.EncodeForEncoder(example.text.split(BETWEEN_PAIR))[0]
                yield {"tokens": [len(ids)], "unknown": [ids.count(self.tokenizer.unknown_id)]}

        dtypes = {"tokens": np.int64, "unknown": np.int64}
        return self.examples.Prepared(KeyOfParams(self.params.tokenizer), dtypes, Count)


def TextColumns(p: Any) -> list[Column]:
    """Returns the columns of the text and any second text. Only default names have synonyms."""
    first = (*_FIRST_OF_PAIR, *_OTHER_TEXTS) if p.text_column == "text" else ()
    columns = [Column(p.text_column, first, param="input.text_column")]
    if p.pair_column == "text_pair":
        second = tuple(name for name in _SECOND_OF_PAIR if name != p.text_column)
        columns.append(Column(p.pair_column, second, optional=True))
        for name in _PossibleSecondColumns(p):
            columns.append(Column(name, optional=True, may_be_blank=True, holds_json=True))
    elif p.pair_column:
        columns.append(Column(p.pair_column, param="input.pair_column"))
    return columns


def _PossibleSecondColumns(p: Any) -> list[str]:
    """Returns the column names that suggest a second text, and that no param has claimed."""
    taken = {name.casefold() for name in (p.text_column, p.label_column, *p.label_columns)}
    return [name for name in _AMBIGUOUS_COLUMNS if name not in taken]


def RefuseUnclearPair(row: Row, p: Any) -> None:
    """Refuses a row with a column such as `answer`, which the label may or may not depend on."""
    if p.pair_column in row.cells:
        return
    for name in _AMBIGUOUS_COLUMNS:
        if row.cells.get(name) and name in _PossibleSecondColumns(p):
            raise DataError(
                f"{row.where}: the column {name} could be the second text of a pair. If it is, set "
                f'input.pair_column={name}, and otherwise input.pair_column="".'
            )


def TextOfRow(row: Row, p: Any) -> str:
    """Returns a row's text, or its two texts joined by `BETWEEN_PAIR`."""
    cells = [row.cells[name] for name in (p.text_column, p.pair_column) if name in row.cells]
    return BETWEEN_PAIR.join(cell.replace(BETWEEN_PAIR, " ") for cell in cells)


def IsOneText(path: Path, encoding: str | None) -> bool:
    """Whether a file is one example. A document counts, so that it is refused by name."""
    return IsDocument(path) or (not table.IsTable(path) and HoldsText(path, encoding))


def TextOfFile(path: Path, encoding: str | None) -> str:
    if IsDocument(path):
        raise DataError(f"{path} is not plain text. Save it as that, or move it away.")
    text = "".join(text_files.Pieces(path, encoding)).replace(BETWEEN_PAIR, " ").strip()
    if not text:
        raise DataError(f"{path} is empty.")
    return text


def CheckForm(text: str, p: Any, subject: str) -> None:
    """Refuses a pair where the model reads single texts, and the reverse."""
    if p.form == "pair" and BETWEEN_PAIR not in text:
        raise DataError(
            f"{subject} is one text, but the model reads pairs. Give a table the column "
            f"{p.pair_column}, or put a tab between the two texts of a line or a prompt."
        )
    if p.form in ("row", "file") and BETWEEN_PAIR in text:
        raise DataError(f"{subject} is a pair of texts, but the model reads single ones.")
