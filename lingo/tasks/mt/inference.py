"""What a translation model serves, and how `--mode=predict` uses it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.data.readers import text
from lingo.core.model.task import Subgraphs
from lingo.core.params.nested_map import NestedMap
from lingo.core.serving.predict_handler import PredictHandler, RunSubgraph

if TYPE_CHECKING:
    from lingo.tasks.mt.model import TransformerModel


def TranslationSubgraphs(task: TransformerModel) -> Subgraphs:
    """`default` reads text, if the tokenizer is made of plain ops, and `ids` reads ids."""
    v1, text_feeds = tf.compat.v1, {}
    if task.tokenizer.encodes_in_graph:
        # One search serves both: feeding the ids cuts the tokenizer off.
        text_feeds["src_strings"] = v1.placeholder(tf.string, [None], name="src_strings")
        rows = task.tokenizer.Tokenize(tf.strings.strip(text_feeds["src_strings"]))
        ids = v1.placeholder_with_default(rows.to_tensor(), [None, None], name="src_ids")
        lengths = tf.cast(rows.row_lengths(), tf.int32)
        lengths = v1.placeholder_with_default(lengths, [None], name="src_lens")
    else:
        ids = v1.placeholder(tf.int32, [None, None], name="src_ids")
        lengths = v1.placeholder(tf.int32, [None], name="src_lens")
    fetches = _Translate(task, ids, lengths)
    subgraphs = {"default": (fetches, text_feeds)} if text_feeds else {}
    return subgraphs | {"ids": (fetches, {"src_ids": ids, "src_lens": lengths})}


def _Translate(task: TransformerModel, ids: tf.Tensor, lengths: tf.Tensor) -> dict[str, tf.Tensor]:
    """`ids` `[batch, time]` and their `lengths` leave out the end of sequence."""
    fits = tf.reduce_all((lengths >= 0) & (lengths <= tf.shape(ids)[1]))
    ids = shapes.Checked(ids, fits, "Each of src_lens must be at most src_ids' width.")
    if limit := getattr(task.input_generator.params, "max_length", None):
        message = f"A source is over the limit of {limit:,} tokens (input.max_length)."
        ids = shapes.Checked(ids, tf.reduce_all(lengths < limit), message)
    ids = tf.pad(ids, [[0, 0], [0, 1]])
    position, end = tf.range(tf.shape(ids)[1]), lengths[:, None]
    source = NestedMap(
        ids=tf.where(position < end, ids, task.tokenizer.eos_id),
        paddings=tf.cast(position > end, tf.float32),
    )
    fetches = dict(task.Translate(task.theta, source))
    return fetches | {"translation": fetches["topk_decoded"][:, 0]}


def TranslationExample(task: TransformerModel, subgraph: str, size: int) -> dict[str, Any]:
    """Feeds of `size` sources of different lengths."""
    sentences = [" ".join(["a man"] * (i % 3 + 1)) for i in range(size)]
    if subgraph == "default":
        return {"src_strings": sentences}
    return _IdFeeds([task.tokenizer.Encode(sentence) for sentence in sentences])


def _IdFeeds(rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    lengths = np.array([len(row) for row in rows], np.int32)
    ids = np.zeros([len(rows), lengths.max()], np.int32)
    for i, row in enumerate(rows):
        ids[i, : len(row)] = row
    return {"src_ids": ids, "src_lens": lengths}


class SentenceHandler(PredictHandler):
    """Translates a prompt, or each line of a file. A blank line gets a blank translation."""

    def __init__(self, task: TransformerModel) -> None:
        self._input: Any = task.input_generator

    def Accepts(self, path: Path) -> bool:
        return path.name.lower().removesuffix(".gz").endswith(".txt")

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        return text.ReadExamples(
            path, self._Example, "sentence", encoding=self.encoding, keep_blank=True
        )

    def ReadPrompt(self, text: str) -> Any:
        return self._Example(text, "--prompt")

    def _Example(self, sentence: str, where: str) -> tuple[str, np.ndarray]:
        return sentence.strip(), self._input.EncodeSource(sentence.strip(), where)[:-1]

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        fetches = run("ids", **_IdFeeds([ids for _, ids in examples]))
        results = zip(examples, fetches["topk_decoded"], fetches["topk_scores"], strict=True)
        for (source, _), texts, scores in results:
            yield Result(source, texts, scores)


def Result(source: str, texts: Sequence[bytes], scores: Sequence[float]) -> dict[str, Any]:
    """One source's best translation, and the others that were found."""
    best, *others = (
        {"translation": text.decode("utf-8", "replace").strip(), "score": float(score)}
        for text, score in zip(texts, scores, strict=True)
    )
    others = [other for other, score in zip(others, scores[1:], strict=True) if score > -np.inf]
    return {"source": source, **best} | ({"alternatives": others} if len(texts) > 1 else {})
