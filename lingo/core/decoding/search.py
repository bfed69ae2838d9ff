"""The description of a search, and the loop that all decoding strategies share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.params.nested_map import NestedMap

Step = Callable[[tf.Tensor, Any, tf.Tensor], tuple[tf.Tensor, Any]]
"""`logits, state = step(ids, state, positions)`, from `[rows]` to `[rows, vocab]` logits."""
Body = Callable[[NestedMap], NestedMap]
"""One iteration of a search, which maps the loop's state to the next state."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """Prompts that are ready to be continued, each in `width` consecutive rows."""

    step: Step
    state: Any
    row_axis: int
    width: int
    last_ids: tf.Tensor
    """`[batch]`, the last token of each prompt, which the model has yet to see."""
    positions: tf.Tensor
    """`[batch]`, where that token stands."""
    limits: tf.Tensor
    """`[batch]`, the most tokens to add."""
    steps: int | tf.Tensor
    """The greatest limit."""
    end_ids: tuple[int, ...]
    """The tokens that end a sequence."""
    step_for: Callable[[tf.Tensor], Step] | None = None
    """Returns the step function for the prompts at the given indices."""

    def Only(self, prompts: tf.Tensor) -> Problem:
        """Returns the problem for the prompts at these indices. Its `state` is unchanged."""
        assert self.step_for
        return dataclasses.replace(
            self,
            step=self.step_for(prompts),
            last_ids=tf.gather(self.last_ids, prompts),
            positions=tf.gather(self.positions, prompts),
            limits=tf.gather(self.limits, prompts),
        )

    @property
    def batch(self) -> int | tf.Tensor:
        return shapes.GetShape(self.last_ids)[0]

    def Advance(self, ids: tf.Tensor, state: Any, t: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """Feeds `[batch, width]` ids at step `t`. Returns `[rows, vocab]` log probs and state."""
        # A row that is past its limit keeps its position, so that it never exceeds the model's
        # context.
        positions = self.positions + tf.maximum(tf.minimum(t, self.limits - 1), 0)
        rows = Repeat(positions, self.width)
        logits, state = self.step(tf.reshape(ids, shapes.GetShape(rows)), state, rows)
        shapes.CheckShape(logits, "the step's logits", [("rows", rows.shape[0]), "vocab"])
        return tf.nn.log_softmax(tf.cast(logits, tf.float32)), state

    def IsEos(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.equal(ids[..., None], list(self.end_ids) or [-1]), -1)

    def Write(self, history: tf.Tensor, ids: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        """Returns the `[batch, n, steps]` history with `[batch, n]` ids written at step `t`."""
        return tf.where(tf.equal(tf.range(self.steps), t), ids[:, :, None], history)

    def Empty(self, count: int) -> NestedMap:
        """Returns `count` empty hypotheses for each prompt."""
        shape = [self.batch, count]
        return NestedMap(
            ids=tf.zeros([*shape, self.steps], tf.int32),
            lengths=tf.zeros(shape, tf.int32),
            ended=tf.zeros(shape, tf.bool),
            log_probs=tf.zeros(shape),
            scores=tf.zeros(shape),
        )


def Score(log_probs: tf.Tensor, tokens: tf.Tensor, length_normalization: float) -> tf.Tensor:
    """Returns the length-normalised score. `tokens` counts the end of sequence too."""
    return log_probs / tf.cast(tf.maximum(tokens, 1), tf.float32) ** length_normalization


def Repeat(tree: Any, times: int, axis: int = 0) -> Any:
    """Repeats each row of each tensor `times` times, with the copies next to one another."""

    def Repeated(x: tf.Tensor) -> tf.Tensor:
        rows = shapes.GetShape(x)[axis]
        return tf.gather(x, tf.range(rows * times) // times, axis=axis)

    return MapRows(Repeated if times > 1 else lambda x: x, tree)


def MapRows(fn: Callable[[tf.Tensor], tf.Tensor], tree: Any) -> Any:
    """Applies `fn` to each tensor that is not a scalar."""
    tensors = tf.nest.map_structure(tf.convert_to_tensor, tree)
    return tf.nest.map_structure(lambda x: x if x.shape.rank == 0 else fn(x), tensors)


def Solve(problem: Problem, body_of: Callable[[Problem], Body], start: NestedMap) -> NestedMap:
    """Takes steps until no prompt is active, and returns what is then in `best`.

    Args:
        problem: If it has `step_for`, the steps come in stages, each until a quarter of its
            prompts are finished and can be dropped.
        body_of: Returns the loop's body for a problem, or for a subset of its prompts.
        start: The loop's initial state. It holds the model's `state`, and `active`, `best` and any
            other entries, each with a row for every prompt.
    """
    if not problem.step_for or isinstance(problem.batch, int):  # A fixed size must stay fixed.
        return NestedMap(_Loop(body_of(problem), start).best)

    def Stage(prompts: tf.Tensor, search: NestedMap, best: NestedMap) -> list[Any]:
        search = _Loop(body_of(problem.Only(prompts)), search, tf.size(prompts) * 3 // 4)
        best = tf.nest.map_structure(
            lambda of_all, of_prompts: tf.tensor_scatter_nd_update(
                of_all, prompts[:, None], of_prompts
            ),
            best,
            search.best,
        )
        kept = tf.cast(tf.where(search.active)[:, 0], tf.int32)
        rows = tf.reshape(kept[:, None] * problem.width + tf.range(problem.width), [-1])
        state = MapRows(lambda x: tf.gather(x, rows, axis=problem.row_axis), search.pop("state"))
        search = MapRows(lambda x: tf.gather(x, kept), search)
        return [tf.gather(prompts, kept), NestedMap(search, state=state), best]

    *_, best = tf.while_loop(
        lambda prompts, search, best: tf.reduce_any(search.active),
        Stage,
        [tf.range(problem.batch), NestedMap(start, t=tf.constant(0)), start.best],
        parallel_iterations=1,
    )
    return NestedMap(best)


def _Loop(body: Body, start: NestedMap, max_active: int | tf.Tensor = 0) -> NestedMap:
    """Applies `body`, and increments `t`, until at most `max_active` prompts are active."""

    def Next(old: NestedMap) -> list[NestedMap]:
        new = NestedMap(body(old), t=old.t + 1)
        return [tf.nest.map_structure(_ShapedLike, old, new)]

    # One step at a time: a later step that held a cache would force this one to copy it.
    [end] = tf.while_loop(
        lambda old: tf.reduce_sum(tf.cast(old.active, tf.int32)) > max_active,
        Next,
        [NestedMap(start, t=start.get("t", tf.constant(0)))],
        parallel_iterations=1,
    )
    return NestedMap(tf.nest.map_structure(tf.stop_gradient, end))


def _ShapedLike(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    new = tf.convert_to_tensor(new, dtype_hint=old.dtype)
    if not new.shape.is_compatible_with(old.shape):
        raise shapes.InputError(
            f"a decoding step must keep the shapes of its state, but turned {old.shape} into "
            f"{new.shape}. Make room for every step at the start."
        )
    return new if new.shape.is_subtype_of(old.shape) else tf.ensure_shape(new, old.shape)
