"""The penalty on repeated tokens, as a wrapper round a model's step function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.decoding import search


def History(
    prompts: tf.Tensor, lengths: tf.Tensor, steps: int | tf.Tensor, row_axis: int
) -> tf.Tensor:
    """Returns each prompt's ids with room for `steps` more, with its rows on `row_axis`.

    The first id is the filler, since it is penalised in any case.
    """
    ids = tf.pad(prompts, [[0, 0], [0, steps]])
    history = tf.where(tf.sequence_mask(lengths, shapes.GetShape(ids)[1]), ids, prompts[:, :1])
    return tf.reshape(history, [1] * row_axis + shapes.GetShape(history))


def Penalized(step: search.Step, penalty: float) -> search.Step:
    """Returns a step whose state is the pair of the model's state and a `History`."""

    def Step(ids: tf.Tensor, both: Any, positions: tf.Tensor) -> tuple[tf.Tensor, Any]:
        state, history = both
        logits, state = step(ids, state, positions)
        logits = tf.cast(logits, tf.float32)
        rows, time = shapes.GetShape(history)[-2:]
        history = tf.where(tf.equal(tf.range(time), positions[:, None]), ids[:, None], history)
        seen = tf.reshape(history, [rows, time])
        places = tf.stack([tf.broadcast_to(tf.range(rows)[:, None], [rows, time]), seen], 2)
        old = tf.gather_nd(logits, places)
        new = tf.where(old > 0, old / penalty, old * penalty)
        return tf.tensor_scatter_nd_update(logits, places, new), (state, history)

    return Step


def PenalizedFor(
    step_for: Callable[[tf.Tensor], search.Step], penalty: float
) -> Callable[[tf.Tensor], search.Step]:
    """`Penalized`, for the steps that `step_for` gives."""
    return lambda prompts: Penalized(step_for(prompts), penalty)
