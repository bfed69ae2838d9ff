"""What a translation model serves, and how `--mode=predict` uses it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.data.readers import table, text
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.model.task import BaseTask, Subgraphs
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.mt import layouts, sentences
from lingo.tasks.mt.input_generator import BasePairInput

_Tensors = dict[str, tf.Tensor]
_Placeholder = tf.compat.v1.placeholder
_PROBED_LINES = 20
_MAX_CHARS = 20_000
"""The most text in one search, whose memory grows with the number of sentences."""


def TranslationSubgraphs(task: BaseTask) -> Subgraphs:
    """`default` reads text, if the tokenizer is made of plain ops, and `ids` reads ids."""
    if not task.tokenizer.encodes_in_graph:
        ids, lengths = _Placeholder(tf.int32, [None, None]), _Placeholder(tf.int32, [None])
        found = _TranslateIds(task, task.theta, ids, lengths, checked=True)
        return {"ids": (_WithBest(found), {"src_ids": ids, "src_lens": lengths})}
    # One search serves both: feeding the ids cuts the tokenizer off.
    sources = _Placeholder(tf.string, [None], name="src_strings")
    parts, ids, lengths = _Encode(task, sources, checked=True)
    ids = tf.compat.v1.placeholder_with_default(ids, [None, None], name="src_ids")
    lengths = tf.compat.v1.placeholder_with_default(lengths, [None], name="src_lens")
    found = _TranslateIds(task, task.theta, ids, lengths, checked=True)
    return {
        "default": (_WithBest(_Joined(found, parts)), {"src_strings": sources}),
        "ids": (_WithBest(found), {"src_ids": ids, "src_lens": lengths}),
    }


def TranslateText(
    task: BaseTask, theta: NestedMap, sources: tf.Tensor, *, checked: bool
) -> NestedMap:
    """`task.Translate` of `[batch]` strings. With `checked`, what is out of range fails."""
    parts, ids, lengths = _Encode(task, sources, checked=checked)
    return _Joined(_TranslateIds(task, theta, ids, lengths, checked=checked), parts)


def _Encode(
    task: BaseTask, sources: tf.Tensor, *, checked: bool
) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
    """The sentences of each source, and the padded ids and the length of each sentence."""
    if isinstance(task.input_generator, BasePairInput):
        parts = task.input_generator.Sentences(sources, checked=checked)
    else:
        parts = tf.RaggedTensor.from_tensor(sentences.Strip(sources)[:, None])
    rows = task.tokenizer.Tokenize(parts.values)
    return parts, rows.to_tensor(), tf.cast(rows.row_lengths(), tf.int32)


def _TranslateIds(
    task: BaseTask, theta: NestedMap, ids: tf.Tensor, lengths: tf.Tensor, *, checked: bool
) -> NestedMap:
    """`ids` `[batch, time]` and their `lengths` leave out the end of sequence."""
    if checked:
        fits = tf.reduce_all((lengths >= 0) & (lengths <= tf.shape(ids)[1]))
        ids = shapes.Checked(ids, fits, "Each of src_lens must be at most src_ids' width.")
    if checked and (limit := getattr(task.input_generator.params, "max_length", None)):
        message = (
            f"The source is over the limit of {limit:,} tokens (input.max_length). Split it, one "
            "sentence a line."
        )
        ids = shapes.Checked(ids, tf.reduce_all(lengths < limit), message)
    ids = tf.pad(ids, [[0, 0], [0, 1]])
    position, end = tf.range(tf.shape(ids)[1]), lengths[:, None]
    source = NestedMap(
        ids=tf.where(position < end, ids, task.tokenizer.eos_id),
        paddings=tf.cast(position > end, tf.float32),
    )
    found: NestedMap = task.Translate(theta, source)
    return found


def _Joined(found: NestedMap, parts: tf.RaggedTensor) -> NestedMap:
    """A source's nth translation joins the nth of each sentence, and has their mean score."""
    owners, count = parts.value_rowids(), parts.nrows()
    num_hyps = found.topk_lens.shape[1]
    is_token = tf.sequence_mask(found.topk_lens, tf.shape(found.topk_ids)[2])
    sentence, hyp, _ = tf.unstack(tf.where(is_token), 3, axis=1)
    rows = tf.gather(owners, sentence) * num_hyps + hyp
    ids = tf.ragged.stack_dynamic_partitions(found.topk_ids[is_token], rows, count * num_hyps)
    ids = ids.to_tensor()
    cut_short = tf.math.segment_sum(tf.cast(found.topk_truncated, tf.int32), owners)
    return NestedMap(
        topk_ids=tf.reshape(ids, [count, num_hyps, tf.shape(ids, tf.int64)[1]]),
        topk_lens=tf.math.segment_sum(found.topk_lens, owners),
        topk_scores=tf.math.segment_mean(found.topk_scores, owners),
        topk_truncated=cut_short > 0,
        topk_decoded=sentences.Join(found.topk_decoded, owners, count),
    )


def _WithBest(found: NestedMap) -> _Tensors:
    best = {"translation": found.topk_decoded[:, 0], "truncated": found.topk_truncated[:, 0]}
    return dict(found) | best


def TranslationExample(task: BaseTask, subgraph: str, size: int) -> dict[str, Any]:
    """Feeds of `size` sources of different lengths, which are within the model's range."""
    p = task.input_generator.params
    word = (getattr(p, "characters", None) or "man")[-3:]
    longest = getattr(p, "longest_source", 0) or None
    sources = [(word * (i % 3 + 1))[:longest] for i in range(size)]
    if subgraph == "default":
        return {"src_strings": sources}
    return _IdFeeds([task.tokenizer.Encode(source) for source in sources])


def _IdFeeds(rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    lengths = np.array([len(row) for row in rows], np.int32)
    ids = np.zeros([len(rows), lengths.max()], np.int32)
    for i, row in enumerate(rows):
        ids[i, : len(row)] = row
    return {"src_ids": ids, "src_lens": lengths}


class SentenceHandler(PredictHandler):
    """Translates a prompt, each line of a text file, or the source of each row of a table."""

    suffixes = (".txt", ".txt.gz")

    def __init__(self, task: BaseTask) -> None:
        self._task = task

    def Inference(self) -> Subgraphs:
        # This graph is not exported, so its tokenizer may call Python.
        sources = _Placeholder(tf.string, [None])
        found = TranslateText(self._task, self._task.theta, sources, checked=True)
        return {"default": (dict(found), {"src_strings": sources})}

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        if table.HoldsRows(path, encoding=self.encoding):
            column = layouts.SourceColumn(
                getattr(self._task.input_generator.params, "source_name", None)
            )
            return table.ReadExamples(path, column, self._Source, encoding=self.encoding)
        if path.is_file():  # A pipe cannot be read twice.
            top = list(
                itertools.islice(text.ReadLines(path, encoding=self.encoding), _PROBED_LINES)
            )
            if top and layouts.StartsMarkup(top[0]):
                lines = enumerate(layouts.Sentences(path, self.encoding, strip_markup=True), 1)
                return (
                    (f"{path}:{n}", self._Source(x, f"{path}, line {n}")) for n, x in lines if x
                )
            if len(top) > 1 and all("\t" in line.strip() for line in top):
                raise DataError(
                    f"{path} has several columns, but no header. Give it one that names a column "
                    "source and call it .tsv, or keep only the sentences to translate."
                )
        return text.ReadExamples(
            path, self._Source, "sentence", encoding=self.encoding, keep_blank=True
        )

    def ReadPrompt(self, text: str) -> str:
        return self._Source(text, "--prompt")

    def _Source(self, source: str, where: str) -> str:
        if len(source) > _MAX_CHARS:
            raise DataError(
                f"{where}: it is over the limit of {_MAX_CHARS:,} characters. Give it one "
                "sentence or one paragraph a line."
            )
        return source.strip()

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        size = max(_MAX_CHARS // max(1, *map(len, examples)), 1)
        for start in range(0, len(examples), size):
            sources = examples[start : start + size]
            found = run("default", src_strings=[x.encode(errors="surrogatepass") for x in sources])
            for source, result in zip(sources, Results(found), strict=True):
                yield {"source": source, **result}


def Results(found: Mapping[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    """For each source that `Translate` was given, the best translation and the others."""
    columns = found["topk_decoded"], found["topk_scores"], found["topk_truncated"]
    for texts, scores, truncations in zip(*columns, strict=True):
        best, *others = map(_Hypothesis, texts, scores, truncations)
        alternatives = [other for other in others if other["score"] > -np.inf]
        yield best | ({"alternatives": alternatives} if others else {})


def _Hypothesis(translation: bytes, score: float, is_truncated: bool) -> dict[str, Any]:
    fields = {"translation": translation.decode(errors="replace").strip(), "score": float(score)}
    return fields | ({"truncated": True} if is_truncated else {})
