"""The global step, and random numbers that are a function of it.

A layer's draw is keyed on the seeds, the step, the layer's path, how often that layer has drawn in
this pass, the indices of the loops around it, and the replica. Nothing has state, so a resumed run,
a replayed step and a recomputed activation all see the numbers that they saw before.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import hashlib
import secrets
import struct
from typing import Any

import tensorflow as tf

from lingo.core import contexts

_PHILOX = 1
_INDEX_MULTIPLIER = 1_000_003


@dataclasses.dataclass(frozen=True)
class _Stream:
    """Everything besides the seeds that determines the next random draw."""

    step: tf.Tensor | int | None = None
    branch: tuple[int, ...] = ()
    indices: tuple[tf.Tensor | int, ...] = ()
    draws: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    replica: tf.Tensor | int | None = None
    random_layer_paths: set[str] = dataclasses.field(default_factory=set)
    """The layers that have drawn. Unlike `draws`, it is shared with streams that branch off."""

    def Count(self, path: str) -> int:
        """Counts one more draw for `path`, and returns how many it has now made."""
        self.draws[path] += 1
        return self.draws[path]


_current: contextvars.ContextVar[_Stream | None] = contextvars.ContextVar("stream", default=None)


def GetOrCreateGlobalStepVar() -> tf.Variable:
    """The default graph's int64 `global_step`."""
    return tf.compat.v1.train.get_or_create_global_step()


def GetGlobalStep() -> tf.Tensor | None:
    """The step of the enclosing `GlobalStepContext`, else the graph's `global_step`, else None."""
    stream = _current.get()
    step = stream.step if stream else None
    if step is None:
        step = tf.compat.v1.train.get_global_step()
    return None if step is None else tf.cast(step, tf.int64)


def GlobalStepContext(step: tf.Tensor | int) -> contextlib.AbstractContextManager[object]:
    """Runs layers as at this step. Entering it again with the same step repeats their draws."""
    return contexts.Setting(_current, _Stream(step))


def Pass() -> contextlib.AbstractContextManager[object]:
    """Starts counting draws, unless an enclosing call already does."""
    return contexts.Setting(_current, _current.get() or _Stream())


def ForReplica(index: tf.Tensor | int) -> contextlib.AbstractContextManager[object]:
    """Gives a replica random draws of its own, without advancing the enclosing stream."""
    outer = _current.get() or _Stream()
    replica_stream = dataclasses.replace(outer, draws=outer.draws.copy(), replica=index)
    return contexts.Setting(_current, replica_stream)


def RandomLayerPaths() -> set[str]:
    """The paths of the layers that have drawn in the current pass."""
    stream = _current.get()
    return set(stream.random_layer_paths) if stream else set()


def GraphSeed() -> int | None:
    """What `tf.random.set_seed` last set for the default graph, or for eager execution."""
    from tensorflow.python.eager import context  # No public name tells a seed from the default.

    is_eager = tf.executing_eagerly()
    given = context.global_seed() if is_eager else tf.compat.v1.get_default_graph().seed
    return None if given is None else int(tf.compat.v1.get_seed(1)[0])


def HostSeed(layer_seed: int | None) -> int:
    """A seed for what is drawn outside the step, such as the order of the data."""
    seed = GraphSeed() if layer_seed is None else layer_seed
    return secrets.randbits(31) if seed is None else seed % 2**63


def NextSeed(path: str, layer_seed: int | None = None, *, shared: bool = False) -> tf.Tensor:
    """An int64 `[2]` seed for a `tf.random.stateless_*` op, new on each call within a pass.

    Each replica gets its own seed. If it is `shared`, all get the seed of a single device.
    """
    stream = _current.get() or _Stream()
    stream.random_layer_paths.add(path)
    fixed = repr((GraphSeed(), layer_seed, path, stream.branch, stream.Count(path)))
    words = struct.unpack("<2q", hashlib.blake2b(fixed.encode(), digest_size=16).digest())
    index = tf.constant(0, tf.int64)
    replica_key = () if shared or stream.replica is None else (stream.replica,)
    for loop_index in (*stream.indices, *replica_key):
        index = index * _INDEX_MULTIPLIER + tf.cast(loop_index, tf.int64)
    return tf.bitwise.bitwise_xor(tf.constant(words, tf.int64), tf.stack([_Step(), index]))


def MatchLingvoAtStepZero(seed: tf.Tensor, op_seed: int) -> tf.Tensor:
    """Returns `seed`, except at step 0 or outside a step, where it matches Lingvo's first draw.

    There it returns the seed that a stateful op with `op_seed` starts from.
    """
    step = GetGlobalStep()
    first = tf.constant(tf.compat.v1.get_seed(op_seed), tf.int64)
    return first if step is None else tf.where(tf.equal(step, 0), first, seed)


def CountEarlier(key: str) -> int:
    """Returns how often this was called with `key` earlier in the pass, on this replica."""
    return (_current.get() or _Stream()).Count(key) - 1


def StepAndCount() -> tf.Tensor:
    """Lingvo's form of a seed: the step, and how many such seeds this pass has made before."""
    stream = _current.get() or _Stream()
    if stream.branch or stream.replica is not None:  # A count would repeat there.
        return NextSeed("/step_seed")
    return tf.stack([_Step(), CountEarlier("/step_seed")])


def Normal(shape: Any, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The first draw of `tf.random.normal` under `seed`, which is `[graph seed, op seed]`."""
    return tf.raw_ops.StatelessRandomNormalV2(shape=shape, dtype=dtype, **Philox(seed))


def Uniform(shape: Any, seed: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Like `Normal`, for `tf.random.uniform`."""
    return tf.raw_ops.StatelessRandomUniformV2(shape=shape, dtype=dtype, **Philox(seed))


def Philox(seed: tf.Tensor) -> dict[str, Any]:
    """Returns the arguments with which a raw stateless op repeats a stateful op's first draw."""
    counter = tf.concat([tf.zeros([1], tf.int64), seed[1:]], 0)  # A GPU cannot `tf.pad` int64.
    return {
        "key": tf.bitcast(seed[:1], tf.uint64),
        "counter": tf.bitcast(counter, tf.uint64),
        "alg": _PHILOX,
    }


class Fork:
    """A stream of its own for code that runs many times from one trace, or runs again later.

    Make it outside a `tf.while_loop`, and wrap the body in `fork.At(i)`: each iteration then
    draws other numbers, and the same ones eagerly as in a graph. `At` with the same index repeats
    the draws, which is what rematerialisation needs.
    """

    def __init__(self) -> None:
        outer = _current.get() or _Stream()
        self._step = _Step()
        self._branch = (*outer.branch, outer.Count("/fork"))
        self._indices = outer.indices
        self._shared: dict[str, Any] = {
            "replica": outer.replica,
            "random_layer_paths": outer.random_layer_paths,
        }

    def At(self, index: tf.Tensor | int) -> contextlib.AbstractContextManager[object]:
        """Runs the enclosed code with the random numbers of iteration `index`."""
        stream = _Stream(self._step, self._branch, (*self._indices, index), **self._shared)
        return contexts.Setting(_current, stream)


def _Step() -> tf.Tensor:
    step = GetGlobalStep()
    if step is None:
        # A hand-written loop has no step to seed from, and must not get the same mask for ever.
        return tf.random.uniform([], maxval=2**62, dtype=tf.int64)
    return step
