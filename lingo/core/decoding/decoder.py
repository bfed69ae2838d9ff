"""`Decoder`, which continues prompts by greedy search, beam search or sampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import tensorflow as tf

from lingo.core.base import shapes
from lingo.core.base.shapes import InputError
from lingo.core.decoding import beam_search, repetition, sampling, search
from lingo.core.params import (
    Count,
    InstantiableParams,
    NonNegative,
    ParamsError,
    Positive,
    Range,
    Size,
    UnusedParams,
)
from lingo.core.params.nested_map import NestedMap

Prefill = Callable[[tf.Tensor, tf.Tensor, Any], Any]
"""`state = prefill(ids, paddings, state)` feeds the unpadded ids of `[batch, time]` to a model."""


class Decoder:
    """Continues prompts with a model's step function. A result does not depend on its batch.

    >>> def Step(ids, state, position):
    ...     return 9 * tf.one_hot(ids + 1, 6), state
    >>> decoder = Decoder.Params(strategy="beam", max_steps=4).Instantiate()
    >>> hyps = decoder.Decode(Step, (), [[1], [3]], eos_id=5)
    >>> hyps.ids[:, 0].numpy().tolist(), hyps.lengths[:, 0].numpy().tolist()
    ([[2, 3, 4, 0], [4, 0, 0, 0]], [3, 1])
    """

    class Params(InstantiableParams):
        strategy: Literal["greedy", "beam", "sample"] = "greedy"
        """Takes the likeliest token at each step, searches with a beam, or draws at random."""
        max_steps: Size = 100
        """The most tokens to add to a prompt, counting the end of sequence."""
        num_hyps: Size = 1
        """The results for each prompt: the n best of a beam, or that many samples."""
        length_normalization: NonNegative = 1.0
        """A score is a log probability over the number of tokens to this power."""
        beam_size: Size = 4
        """For `beam`, the hypotheses that are kept alive."""
        temperature: NonNegative = 1.0
        """For `sample`, divides the logits. 0 is greedy."""
        top_k: Count = 0
        """For `sample`, keeps only this many of the likeliest tokens. 0 keeps all."""
        top_p: Annotated[float, Range(above=0, at_most=1)] = 1.0
        """For `sample`, then keeps the fewest likeliest tokens that have this much probability."""
        seed: Annotated[int, Range(at_least=0, below=2**63)] = 0
        """For `sample`. The same seed and prompt give the same text."""
        repetition_penalty: Positive = 1.0
        """Divides the positive logits, and multiplies the negative ones, of the tokens that the
        prompt and the result have so far (Keskar et al., 2019). 1 changes nothing."""

        _OMITTED_IF_DEFAULT = ("repetition_penalty",)

        def _UnusedParams(self) -> UnusedParams:
            strategy = f"the strategy is {self.strategy}."
            if self.strategy != "beam":
                yield ["beam_size"], f"{strategy} Set decode.strategy to beam."
            if self.strategy != "sample":
                yield (
                    ["temperature", "top_k", "top_p", "seed"],
                    f"{strategy} Set decode.strategy to sample.",
                )
            elif not self.temperature:
                yield (
                    ["top_k", "top_p", "seed"],
                    "a temperature of 0 always takes the likeliest token. Raise it.",
                )

    def __init__(self, params: Params) -> None:
        params.Validate()
        self.params = p = params.Copy().Freeze()
        self.max_steps, self._num_hyps = p.max_steps, p.num_hyps
        self._length_normalization = p.length_normalization
        self._sampler, self._seed = sampling.Sampler(), 0
        self.width = p.beam_size if p.strategy == "beam" else p.num_hyps
        """The rows that a step is given for each prompt."""
        if p.strategy == "sample":
            self._sampler, self._seed = sampling.Sampler(p.temperature, p.top_k, p.top_p), p.seed
        if p.strategy == "greedy" and p.num_hyps > 1:
            raise ParamsError(f"num_hyps ({p.num_hyps}) needs the strategy beam or sample.")
        if p.num_hyps > self.width:
            raise ParamsError(f"num_hyps ({p.num_hyps}) is more than beam_size ({p.beam_size}).")

    def Tile(self, tree: Any, axis: int = 0) -> Any:
        """Repeats each row of every tensor once for each hypothesis, as a step expects."""
        return search.Repeat(tree, self.width, axis)

    def Decode(
        self,
        step: search.Step,
        state: Any,
        prompts: tf.Tensor,
        lengths: tf.Tensor | None = None,
        *,
        eos_id: int | Sequence[int] | None,
        prefill: Prefill | None = None,
        limits: int | tf.Tensor | None = None,
        seed: int | tf.Tensor | None = None,
        row_axis: int = 0,
        step_for: Callable[[tf.Tensor], search.Step] | None = None,
    ) -> NestedMap:
        """Continues each prompt until it ends or reaches its limit.

        Args:
            step: `step(ids, state, position)` gives the logits of the next token, `[rows, vocab]`,
                and the next state. `ids` and their `position` are `[rows]`: `width` consecutive
                rows for each prompt. It closes over what never changes, such as an encoder's
                outputs, which is then never reordered.
            state: A nest of tensors with `batch` rows, and of scalars. Known sizes never change.
            prompts: `[batch, time]` ids, padded on the right.
            lengths: `[batch]`, each at least 1. None is `time`.
            eos_id: The token that ends a sequence, or several that each do, or None.
            prefill: `prefill(ids, paddings, state)` gives the state after `[batch, time]` ids.
                Each prompt's last token counts as padding, since `step` is given that one.
                Prompts of one token need none.
            limits: A scalar or `[batch]`: the most tokens to add, where that is below `max_steps`.
            seed: A scalar or `[batch]` of integers, which vary the samples as the param does.
            row_axis: The axis of the rows in `state`.
            step_for: `step_for(prompts)` gives `step` for just the prompts with these numbers. With
                it, a search on a batch of open size spends no more work on finished prompts.

        Returns:
            `ids`, `[batch, num_hyps, steps]`: the new tokens without the end of sequence, then
            zeros. As `[batch, num_hyps]`, their `lengths`; whether they `ended` before the limit;
            the model's `log_probs` of them, after any penalty; and their `scores`. A beam's best
            come first, and if it finds too few, the rest are empty and score -inf.
        """
        prompts = tf.cast(prompts, tf.int32)
        shapes.CheckShape(prompts, "prompts", ["batch", "time"])
        batch, time = shapes.GetShape(prompts)
        lengths = _CheckLengths(tf.fill([batch], time) if lengths is None else lengths, prompts)
        if prefill:
            paddings = 1 - tf.sequence_mask(lengths - 1, time, tf.float32)
            state = prefill(prompts, tf.ensure_shape(paddings, prompts.shape), state)
        elif prompts.shape[1] != 1:
            raise InputError("prompts that may have more than one token need a prefill function.")
        steps: int | tf.Tensor = self.max_steps
        if limits is not None:
            limits = tf.clip_by_value(tf.cast(limits, tf.int32), 0, self.max_steps)
            steps = tf.maximum(tf.reduce_max(limits), 0)
        if (penalty := self.params.repetition_penalty) != 1:
            state = state, repetition.History(prompts, lengths, steps, row_axis)
            step = repetition.Penalized(step, penalty)
            if step_for:
                step_for = repetition.PenalizedFor(step_for, penalty)
        problem = search.Problem(
            step=step,
            state=self.Tile(state, row_axis),
            row_axis=row_axis,
            width=self.width,
            last_ids=tf.gather(prompts, lengths - 1, batch_dims=1),
            positions=lengths - 1,
            limits=tf.broadcast_to(steps if limits is None else limits, [batch]),
            steps=steps,
            step_for=step_for,
            end_ids=_EndIds(eos_id),
        )
        if self.params.strategy == "beam":
            return beam_search.BeamSearch(problem, self._num_hyps, self._length_normalization)
        seeds = tf.constant(self._seed, tf.int64), 0 if seed is None else seed
        keys = sampling.PromptKeys(prompts, lengths, *seeds)
        return sampling.Sample(problem, self._sampler, keys, self._length_normalization)


def _EndIds(eos_id: int | Sequence[int] | None) -> tuple[int, ...]:
    if eos_id is None:
        return ()
    return tuple(eos_id) if isinstance(eos_id, Sequence) else (eos_id,)


def _CheckLengths(lengths: tf.Tensor, prompts: tf.Tensor) -> tf.Tensor:
    lengths = tf.cast(lengths, tf.int32)
    shapes.CheckShape(lengths, "lengths", [("batch", prompts.shape[0])])
    message = "each prompt's length must be from 1 to the width of the prompts."
    fits = tf.reduce_all((lengths >= 1) & (lengths <= tf.shape(prompts)[1]))
    return tf.ensure_shape(shapes.Checked(lengths, fits, message), prompts.shape[:1])
