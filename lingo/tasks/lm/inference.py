"""What a language model serves, and how `--mode=predict` continues text with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.data import unicode_text
from lingo.core.data.readers import Column, table
from lingo.core.data.readers import text as text_reader
from lingo.core.model.predict_handler import PredictHandler, RunSubgraph
from lingo.core.model.task import BaseTask
from lingo.core.params.nested_map import NestedMap
from lingo.errors import DataError
from lingo.tasks.lm.corpus_input import CorpusInput

_Tensors = dict[str, tf.Tensor]
_Placeholder = tf.compat.v1.placeholder


def Subgraphs(task: BaseTask) -> dict[str, tuple[_Tensors, _Tensors]]:
    """Those on ids, and before them those on text if the tokenizer works in a graph."""
    if "tokenizer" not in task.input_generator.children:
        return {"logits": _Logits(task)}
    if not task.input_generator.tokenizer.encodes_in_graph:
        return {"ids": _FromIds(task), "logits": _Logits(task)}
    # The subgraph on ids enters the same loop further in, so it is built once.
    prompt = _Placeholder(tf.string, [None])
    fetches, feeds = _Continue(task, *map(tf.identity, _PromptIds(task, prompt)))
    return {
        "generate": (fetches, {"prompt": prompt}),
        "sample": (fetches, {"prompt": prompt, "seed": feeds["seed"]}),
        "default": _Score(task),
        "logits": _Logits(task),
        "ids": (fetches, feeds),
    }


def Example(task: BaseTask, subgraph: str, size: int) -> dict[str, Any]:
    """Feeds that fit any context."""
    known = getattr(task.input_generator.params, "characters", None) or "ab"
    texts, ids = [known[0], "", known[len(known) // 2]] * size, np.zeros([size, 1], np.int32)
    if subgraph in ("ids", "logits"):
        return {"ids": ids}
    return {"text" if subgraph == "default" else "prompt": texts[:size]}


def CheckedLength(length: tf.Tensor, limit: int | None, what: str) -> tf.Tensor:
    """`length`, unless there is a limit and it is over that."""
    message = f"A {what} is longer than the model's context of {limit} tokens."
    return shapes.Checked(length, length <= limit, message) if limit else length


def _Start(task: BaseTask) -> tuple[int, bool]:
    """The id before a text, and whether the model saw it before every text that it trained on."""
    generator = task.input_generator
    if isinstance(generator, CorpusInput):
        return generator.line_end_id, False
    return generator.tokenizer.sos_id, True


def _Reading(task: BaseTask) -> tuple[bool, unicode_text.Alphabet | None]:
    """Whether the model's text is normalised, and the characters that its prompts may have."""
    generator = task.input_generator
    if isinstance(generator, CorpusInput):
        return generator.normalizes_text, generator.alphabet
    return False, None


def _PromptIds(task: BaseTask, prompts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """As `Continuer.ReadPrompt`: padded ids and their lengths."""
    normalizes, alphabet = _Reading(task)
    if normalizes:
        prompts = unicode_text.NormalizeInGraph(prompts)
    if alphabet:
        prompts = alphabet.CheckedInGraph(alphabet.RespellInGraph(prompts), "The prompt")
    tokens, (start, always) = task.input_generator.tokenizer.Tokenize(prompts), _Start(task)
    ids, lengths = tokens.to_tensor(start), tf.cast(tokens.row_lengths(), tf.int32)
    if always:
        return tf.pad(ids, [[0, 0], [1, 0]], constant_values=start), lengths + 1
    return tf.pad(ids, [[0, 0], [0, 1]], constant_values=start), tf.maximum(lengths, 1)


def _FromIds(task: BaseTask) -> tuple[_Tensors, _Tensors]:
    return _Continue(task, _Placeholder(tf.int32, [None, None]), _Placeholder(tf.int32, [None]))


def _Continue(task: BaseTask, ids: tf.Tensor, lengths: tf.Tensor) -> tuple[_Tensors, _Tensors]:
    seed = tf.compat.v1.placeholder_with_default(tf.constant(0, tf.int64), [])
    hyps, tokenizer = task.Generate(task.theta, ids, lengths, seed), task.input_generator.tokenizer
    batch, count, steps = tf.unstack(tf.shape(hyps.ids))
    # A tokenizer drops the space before a first word, so a token goes before, and is cut off.
    before = tokenizer.Encode("a")
    rows = tf.reshape(hyps.ids, [batch * count, steps])
    rows = tf.concat([tf.tile([before], [batch * count, 1]), rows], 1)
    texts = tokenizer.IdsToStrings(rows, tf.reshape(hyps.lengths, [-1]) + len(before))
    texts = tf.strings.substr(texts, len(tokenizer.Decode(before).encode()), -1)
    texts = tf.reshape(texts, [batch, count])
    fetches = {
        "continuation": texts[:, 0],
        "continuations": texts,
        "truncated": ~hyps.ended[:, 0],
        "ended": hyps.ended,
        "new_ids": hyps.ids,
        "new_lengths": hyps.lengths,
        "log_probs": hyps.log_probs,
    }
    return fetches, {"ids": ids, "lengths": lengths, "seed": seed}


def _Logits(task: BaseTask) -> tuple[_Tensors, _Tensors]:
    ids = _Placeholder(tf.int32, [None, None])
    logits = task.lm.Logits(task.theta.lm, tf.transpose(ids), None, **_OneSegment(task, ids))
    return {"logits": tf.transpose(logits, [1, 0, 2])}, {"ids": ids}


def _Score(task: BaseTask) -> tuple[_Tensors, _Tensors]:
    """Lingvo's subgraph, which scores whole texts."""
    text, tokenizer = _Placeholder(tf.string, [None]), task.input_generator.tokenizer
    normalizes, _ = _Reading(task)
    tokens = tokenizer.Tokenize(unicode_text.NormalizeInGraph(text) if normalizes else text)
    start, has_ends = _Start(task)
    lengths = tf.cast(tokens.row_lengths(), tf.int32) + int(has_ends)
    padded = tokens.to_tensor(tokenizer.eos_id)
    ids = tf.pad(padded, [[0, 0], [1, 0]], constant_values=start)
    labels = tf.pad(padded, [[0, 0], [0, 1]], constant_values=tokenizer.eos_id)
    width = CheckedLength(tf.maximum(tf.reduce_max(lengths), 1), task.lm.max_length, "text")
    ids, labels = ids[:, :width], labels[:, :width]
    weights = tf.sequence_mask(lengths, tf.shape(ids)[1], tf.float32)
    batch = NestedMap(ids=ids, labels=labels, weights=weights, segment_ids=tf.ones_like(ids))
    losses = tf.transpose(task.ComputePredictions(task.theta, batch).per_example_xent) * weights
    is_unknown = tf.equal(labels, tokenizer.unk_id) & (weights > 0)
    fetches = {
        "log_pplx_per_token": losses,
        "log_pplx_per_sample": tf.math.divide_no_nan(
            tf.reduce_sum(losses, 1), tf.reduce_sum(weights, 1)
        ),
        "num_oovs_per_sample": tf.math.count_nonzero(is_unknown, 1, dtype=tf.int32),
        "tokens_from_labels": tokenizer.IdsToStrings(labels, lengths),
        "ids": ids,
        "paddings": 1 - weights,
        "lengths": lengths,
    }
    return fetches, {"text": text}


def _OneSegment(task: BaseTask, ids: tf.Tensor) -> _Tensors:
    return {"segment_id": tf.ones_like(tf.transpose(ids))} if task.lm.params.packed_input else {}


class Continuer(PredictHandler):
    """Continues each `--prompt`, each line of a text file that is not blank, and a table's rows."""

    suffixes = (".txt", ".txt.gz")
    batch_size = 8

    def __init__(self, task: BaseTask) -> None:
        self._task = task

    def Inference(self) -> dict[str, tuple[_Tensors, _Tensors]]:
        return {"ids": _FromIds(self._task)}

    def Read(self, path: Path) -> Iterator[tuple[str, Any]]:
        def Parse(prompt: str, where: str) -> tuple[str, list[int]]:
            return self._Encode(prompt, f"{where}: the prompt")

        text_column = getattr(self._task.input_generator.params, "text_column", "text")
        if text_column and table.HoldsRows(path, encoding=self.encoding):
            column = Column("prompt", (text_column,), keeps_spaces=True)
            return table.ReadExamples(path, column, Parse, encoding=self.encoding)
        return text_reader.ReadExamples(path, Parse, "prompt", encoding=self.encoding)

    def ReadPrompt(self, text: str) -> tuple[str, list[int]]:
        return self._Encode(text, "--prompt")

    def _Encode(self, text: str, what: str) -> tuple[str, list[int]]:
        normalizes, alphabet = _Reading(self._task)
        text = spelt = unicode_text.Normalize(text) if normalizes else text
        if alphabet:
            spelt = alphabet.Respell(text)
            alphabet.Check(spelt, what)
        ids = self._task.input_generator.tokenizer.Encode(spelt)
        start, always = _Start(self._task)
        ids = [start, *ids] if always or not ids else ids
        if (limit := self._task.lm.max_prompt_length) and len(ids) > limit:
            raise DataError(
                f"{what} has {len(ids):,} tokens, which is over the limit of the model's context, "
                f"{limit}. Shorten it."
            )
        return text, ids

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        lengths = [len(ids) for _, ids in examples]
        padded = [ids + [0] * (max(lengths) - len(ids)) for _, ids in examples]
        fetches = run("ids", ids=padded, lengths=lengths, seed=0)
        results = zip(examples, fetches["continuations"], fetches["ended"], strict=True)
        for (prompt, _), row, ended in results:
            best, *others = (text.decode() for text in row)
            line: dict[str, Any] = {"text": prompt + best, "continuation": best}
            if not ended[0]:
                line["truncated"] = True
            if others:
                line |= {"other_continuations": others, "others_truncated": (~ended[1:]).tolist()}
            yield line
