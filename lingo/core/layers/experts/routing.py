"""Top-2 gating (GShard: Lepikhin et al., 2020), and the statistics that it reports to a task.

Tokens are routed in groups. In each group an expert has a fixed number of slots, which go to all
first choices in token order, and then to second choices. Tokens reach their slots by gathers, so
the cost grows with the tokens, and not with tokens times slots as a one-hot product's does.

Replicas share their gates, so that all drop the choices that one device would for the whole batch.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import tensorflow as tf

from lingo.core import contexts
from lingo.core.base import compilation, shapes, tensors
from lingo.core.base.shapes import InputError
from lingo.core.devices import replicas, sharding
from lingo.core.layers.dense import Project
from lingo.core.params import ParamsError

_EPSILON = 1e-9
_SLOT_MULTIPLE = 4


class Routing(NamedTuple):
    """The statistics of one call of one mixture of experts. Padded tokens are not counted."""

    balance_loss: tf.Tensor
    """GShard's auxiliary loss: 1 if the experts are used evenly, and more if not."""
    load: tf.Tensor
    """`[experts]`: how many tokens chose each, first or second."""
    dropped: tf.Tensor
    """How many of those choices found their expert full."""


_collection: ContextVar[tuple[list[Routing], tf.Graph] | None] = ContextVar("moe", default=None)


@contextlib.contextmanager
def CollectRouting() -> Iterator[list[Routing]]:
    """Gathers a `Routing` from each mixture of experts that runs within.

    An enclosing collection gets them too.
    """
    routings: list[Routing] = []
    with contexts.Setting(_collection, (routings, tf.compat.v1.get_default_graph())):
        yield routings
    for routing in routings:
        _Report(routing)


def _Report(routing: Routing) -> None:
    """Adds `routing` to the innermost `CollectRouting`, if there is one."""
    if (collection := _collection.get()) is None:
        return
    routings, graph = collection
    if graph is not tf.compat.v1.get_default_graph():
        raise ParamsError(
            "its balance loss cannot leave the loop, or the compiled or recomputed layer, that it "
            "runs in. Unroll the loop, and set jit_compile on the whole task."
        )
    routings.append(routing)


def RoutingMetrics(routings: Sequence[Routing]) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """A task's metrics for these calls, each weighted by the tokens.

    `moe_balance_loss` is the sum over the calls: add about 0.01 of it to the loss. `moe_dropped` is
    the share of choices that were dropped. `moe_max_load` is the load of the busiest expert of any
    call, where 1 is an even share.
    """
    choices = sum(tf.reduce_sum(routing.load) for routing in routings)
    peaks = [tf.math.divide_no_nan(tf.reduce_max(r.load), tf.reduce_mean(r.load)) for r in routings]
    values = {
        "moe_balance_loss": sum(routing.balance_loss for routing in routings),
        "moe_dropped": tf.math.divide_no_nan(sum(r.dropped for r in routings), choices),
        "moe_max_load": tf.reduce_max(peaks),
    }
    return {name: (value, choices / (2 * len(routings))) for name, value in values.items()}


@dataclasses.dataclass(frozen=True)
class Capacity:
    """An expert's slots in a group: `at_least`, or `factor`·tokens/experts if that is more."""

    at_least: int = 0
    factor: float = 0.0

    def Slots(self, tokens: int | tf.Tensor, experts: int) -> int | tf.Tensor:
        """Returns an expert's number of slots, which is never more than `tokens`.

        A count that comes from `factor` is rounded up to a multiple of 4.
        """
        if isinstance(tokens, int):
            share = max(int(tokens * self.factor / experts), 1)
            return min(_RoundUp(share) if share > self.at_least else self.at_least, tokens)
        exact = tf.cast(tokens, tf.float64) * self.factor / experts
        share = tf.maximum(tf.cast(exact, tf.int32), 1)
        return tf.minimum(tf.where(share > self.at_least, _RoundUp(share), self.at_least), tokens)


def Mix(
    inputs: tf.Tensor,
    paddings: tf.Tensor | None,
    gate: tf.Tensor,
    run_experts: Callable[[tf.Tensor], tf.Tensor],
    *,
    groups: int | tf.Tensor,
    capacity: Capacity | None,
    spans_replicas: bool,
    group_split: Sequence[int] | None = None,
) -> tf.Tensor:
    """Runs each token through its top two experts, and sums their outputs by gate weight.

    It also reports the call's `Routing`.

    Args:
        inputs: `[..., dim]`. The tokens form groups in row order.
        paddings: `[...]`. A padded token takes no slot, and its output is 0.
        gate: `[dim, experts]`, which gives a token's logits.
        run_experts: Maps `[experts, slots, dim]` to the same shape.
        groups: The number of groups.
        capacity: None makes room for every choice.
        spans_replicas: The groups are those of the whole batch, whose examples are on axis 0.
        group_split: How `[groups, experts, slots, dim]` lies on a mesh before it goes to the
            experts' devices, and after it has come back.

    Returns:
        `[..., dim]`. A choice that was dropped adds 0.
    """
    shape, experts = shapes.GetShape(inputs), gate.shape[1]
    is_shared = spans_replicas and replicas.HasPeers()
    all_groups = groups
    if is_shared:
        groups = 1
    dim, size = shape[-1], _GroupSize(shape[:-1], groups)
    token_split = group_split and [group_split[0], -1, -1]
    x = sharding.Split(tf.reshape(inputs, [groups, size, dim]), token_split)
    is_real = tf.ones([groups, size], tf.bool)
    if paddings is not None:
        is_real = tf.reshape(tf.cast(paddings, tf.float32), [groups, size]) <= 0
        x = tensors.ApplyPadding(~is_real, x)

    gates = tf.nn.softmax(Project(tensors.Widen(x), tensors.Widen(gate)))
    expert, chosen, weight = _Top2Gating(gates, is_real)
    if is_shared:
        position, slots, is_kept = _AssignSlotsOnReplica(
            gates, is_real, chosen, all_groups, capacity
        )
    else:
        position, slots, is_kept = _AssignSlots(gates, is_real, chosen, capacity)

    slot_of_choice = tf.where(is_kept, expert * slots + position, experts * slots)
    choice_of_slot = _Invert(slot_of_choice, experts * slots)
    dispatched = _GatherRows(tf.concat([x, x], 1), choice_of_slot, slot_of_choice)
    dispatched = sharding.Split(tf.reshape(dispatched, [groups, experts, slots, dim]), group_split)
    by_expert = tf.reshape(tf.transpose(dispatched, [1, 0, 2, 3]), [experts, groups * slots, dim])
    outputs = tf.reshape(run_experts(by_expert), [experts, groups, slots, dim])
    outputs = sharding.Split(tf.transpose(outputs, [1, 0, 2, 3]), group_split)
    outputs = tf.reshape(outputs, [groups, experts * slots, dim])
    by_choice = _GatherRows(outputs, slot_of_choice, choice_of_slot)
    weighted = by_choice * tf.cast(weight, x.dtype)[:, :, None]
    return tf.reshape(tf.reduce_sum(tf.reshape(weighted, [groups, 2, size, dim]), 1), shape)


def _RoundUp(slots: int | tf.Tensor) -> int | tf.Tensor:
    return (slots + _SLOT_MULTIPLE - 1) // _SLOT_MULTIPLE * _SLOT_MULTIPLE


def _GroupSize(sizes: Sequence[int | tf.Tensor], groups: int | tf.Tensor) -> int | tf.Tensor:
    tokens: int | tf.Tensor = 1
    for size in sizes:
        tokens *= size
    if isinstance(tokens, int) and isinstance(groups, int) and tokens % groups:
        raise InputError(f"num_groups ({groups}) must divide the batch's {tokens} tokens.")
    return tokens // groups


def _Top2Gating(gates: tf.Tensor, is_real: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Picks two experts for each token from `[groups, tokens, experts]` gates.

    The choices are ordered with all first choices before all second choices.

    Returns:
        Each choice's expert, `[groups, 2·tokens]`; the same one-hot, with zeros for padding; and
        its weight. A token's two weights add up to 1, whether or not one is dropped later.
    """
    experts = gates.shape[-1]
    first = tf.argmax(gates, -1, tf.int32)
    second = tf.argmax(gates - 2 * tf.one_hot(first, experts, dtype=gates.dtype), -1, tf.int32)
    top = [
        tf.reduce_sum(gates * tf.one_hot(e, experts, dtype=gates.dtype), -1)
        for e in (first, second)
    ]
    weight = tf.concat([x / (top[0] + top[1] + _EPSILON) for x in top], 1)
    expert = tf.concat([first, second], 1)
    counts = tf.cast(tf.concat([is_real, is_real], 1), tf.int32)[:, :, None]
    return expert, tf.one_hot(expert, experts, dtype=tf.int32) * counts, weight


def _AssignSlots(
    gates: tf.Tensor, is_real: tf.Tensor, chosen: tf.Tensor, capacity: Capacity | None
) -> tuple[tf.Tensor, int | tf.Tensor, tf.Tensor]:
    """Assigns the choices to their experts' slots, and reports the `Routing`.

    Returns each choice's position at its expert, the number of slots of an expert, and whether each
    choice got a slot.
    """
    _, size, experts = shapes.GetShape(gates)
    position = _PositionsInExpert(chosen)
    slots = capacity.Slots(size, experts) if capacity else _CapacityWithoutDrops(position, size)
    is_kept = (tf.reduce_sum(chosen, -1) > 0) & (position < slots)
    _Report(_RoutingStatistics(gates, is_real, chosen, is_kept))
    return position, slots, is_kept


def _AssignSlotsOnReplica(
    gates: tf.Tensor,
    is_real: tf.Tensor,
    chosen: tf.Tensor,
    groups: int | tf.Tensor,
    capacity: Capacity | None,
) -> tuple[tf.Tensor, int | tf.Tensor, tf.Tensor]:
    """Assigns slots to one replica's tokens as one device would for the whole batch.

    The replica's tokens come as one group, and `groups` counts those of the whole batch. The
    results are those of `_AssignSlots`.
    """
    if not replicas.CanSum():
        raise ParamsError(
            "a mixture of experts within a loop, a pipeline or jit_compile cannot route the tokens "
            "of all the replicas together. Use one replica, or turn jit_compile off."
        )
    share, (_, size, experts) = replicas.CurrentRowRange(), shapes.GetShape(gates)
    rows = share.Take(tf.range(share.total))
    row_size = size // shapes.GetShape(rows)[0]
    group_size = _GroupSize([share.total, row_size], groups)

    # Each replica fills in its rows, so the sum has every token's gates and whether it is real.
    own = tf.concat([gates, tf.cast(is_real, gates.dtype)[:, :, None]], -1)
    own = tf.reshape(own, [-1, row_size, experts + 1])
    whole = replicas.Sum(tf.math.unsorted_segment_sum(own, rows, share.total))
    whole = tf.reshape(whole, [groups, group_size, experts + 1])
    all_gates, all_real = whole[:, :, :-1], whole[:, :, -1] > 0
    _, all_chosen, _ = _Top2Gating(all_gates, all_real)
    _, slots, all_kept = _AssignSlots(all_gates, all_real, all_chosen, capacity)

    by_rank = tf.transpose(tf.reshape(all_kept, [groups, 2, group_size]), [1, 0, 2])
    is_kept = tf.gather(tf.reshape(by_rank, [2, share.total, row_size]), rows, axis=1)
    is_kept = tf.reshape(is_kept, [1, 2 * size]) & (tf.reduce_sum(chosen, -1) > 0)
    place = _PositionsInExpert(chosen * tf.cast(is_kept, chosen.dtype)[:, :, None])
    max_slots = size
    # Only the groups that this replica's tokens touch can give it slots.
    if isinstance(size, int) and isinstance(slots, int):
        max_slots = min(size, slots * (-(-size // group_size) + 1))
    return place, _CapacityWithoutDrops(place, max_slots), is_kept


def _PositionsInExpert(chosen: tf.Tensor) -> tf.Tensor:
    """For each choice, how many earlier ones of its group went to the same expert."""
    return tf.reduce_sum(tf.cumsum(chosen, 1, exclusive=True) * chosen, -1)


def _CapacityWithoutDrops(position: tf.Tensor, tokens: int | tf.Tensor) -> int | tf.Tensor:
    """Returns the slots that the busiest expert needs, or `tokens` if shapes must be static."""
    is_static = compilation.IsCompiling() or sharding.IsOnMesh()
    return tokens if is_static else tf.maximum(tf.reduce_max(position), 0) + 1


def _RoutingStatistics(
    gates: tf.Tensor, is_real: tf.Tensor, chosen: tf.Tensor, is_kept: tf.Tensor
) -> Routing:
    counts = tf.cast(chosen, gates.dtype)
    first_share = tf.reduce_mean(tf.split(counts, 2, axis=1)[0], 1)
    mean_gate = tf.reduce_mean(tensors.ApplyPadding(~is_real, gates), 1)
    balance_loss = gates.shape[-1] ** 2 * tf.reduce_mean(mean_gate * first_share)
    load = tf.reduce_sum(counts, [0, 1])
    dropped = tf.reduce_sum(load) - tf.reduce_sum(tf.cast(is_kept, gates.dtype))
    return Routing(balance_loss, load, dropped)


def _Invert(index: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """Inverts each row of `[groups, n]` indices: returns where each of `count` values occurs.

    A value that does not occur gets n.
    """
    groups, n = shapes.GetShape(index)
    flat = index + tf.range(groups)[:, None] * (count + 1)
    from_end = tf.zeros_like(index) + (n - tf.range(n))
    found = tf.math.unsorted_segment_sum(from_end, flat, groups * (count + 1))
    return n - tf.reshape(found, [groups, count + 1])[:, :-1]


@compilation.CustomGradient
def _GatherRows(
    rows: tf.Tensor, source: tf.Tensor, target: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, None, None]]]:
    """Returns `rows[g, source[g]]`. An index one past the end gives zeros.

    `target` is the inverse of `source`.

    No row is used twice, so the gradient is a gather as well. A mesh can do that on each device,
    whereas the usual scatter would first bring all rows together.
    """

    def Gather(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.pad(x, [[0, 0], [0, 1], [0, 0]]), index, batch_dims=1)

    return Gather(rows, source), lambda dy: (Gather(dy, target), None, None)
