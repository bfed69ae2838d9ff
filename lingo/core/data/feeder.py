"""Feeder: pushes tuples of tensors from some processes into the bounded queues of others."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lingo.errors import UserError

__all__ = ["Feeder"]

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 1.0


class Feeder:
    """A queue on this device, which sources fill and which can be drained into other devices'.

    Feeders and consumers each make one with the same arguments, under their own `tf.device`. It is
    for graphs and sessions: `tf.compat.v1.train.start_queue_runners` starts its threads.

    Args:
        dtypes: The dtype of each tensor in a tuple.
        shapes: Their shapes. `set_many_fed_tensors` needs them.
        capacity: How many tuples each queue holds. A source waits while it is full.
        shared_name: The queue's name on each device, in every process.
    """

    def __init__(
        self,
        dtypes: Sequence[tf.DType],
        shapes: Sequence[Sequence[int]] | None = None,
        capacity: int = 10,
        shared_name: str = "feeding_queue",
    ) -> None:
        if tf.executing_eagerly():
            raise UserError("A Feeder is for sessions. Make it within tf.Graph().as_default().")
        if capacity < 1:
            raise UserError(f"A Feeder's capacity must be 1 or more, not {capacity}.")
        self._NewQueue = functools.partial(
            tf.queue.FIFOQueue, capacity, dtypes, shapes, shared_name=shared_name
        )
        self._queue = self._NewQueue()
        self._runner = _Runner(self._queue.close())
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS, self._runner)

    def set_fed_tensors(self, tensors: Sequence[tf.Tensor]) -> None:
        """Adds a source: `tensors` are computed again and again, each time as one tuple."""
        self._runner.sources.append(self._queue.enqueue(self._Checked(tensors)))

    def set_many_fed_tensors(self, tensors: Sequence[tf.Tensor]) -> None:
        """Like `set_fed_tensors`, for tensors with a tuple at each index of their first axis."""
        self._runner.sources.append(self._queue.enqueue_many(self._Checked(tensors)))

    def get_fed_tensors(self) -> list[tf.Tensor]:
        """The next tuple in this device's queue. Fetching any of its tensors uses up all."""
        return list(tf.nest.flatten(self._queue.dequeue()))

    def add_remote_device(self, remote_device: str) -> None:
        """Sends tuples to the queue on that device, whenever it has room."""
        tensors = self.get_fed_tensors()
        # None keeps the enclosing scopes, which name the feeder's own task, out of the name.
        with tf.device(None), tf.device(remote_device):
            self._runner.pushes.append(self._NewQueue().enqueue(tensors))

    def add_remote_replicas(
        self,
        job_name: str,
        replica_count: int,
        feeder_task_num: int | None = None,
        replicas_per_feeder: int | None = None,
        base_device_spec: str | None = None,
        *,
        as_tasks: bool = False,
    ) -> None:
        """Adds this feeder's share of a job's consumers, which are dealt round-robin.

        Args:
            job_name: The consumers' job.
            replica_count: How many consumers it has.
            feeder_task_num: Which feeder this is.
            replicas_per_feeder: How many consumers each feeder serves. None is all.
            base_device_spec: The rest of each device's name, such as `/device:CPU:0`.
            as_tasks: Consumer i is `/task:i`, as in a `tf.train.ClusterSpec`, not `/replica:i`.
        """
        share = replica_count if replicas_per_feeder is None else replicas_per_feeder
        if min(share, replica_count) < 1:
            raise UserError("replica_count and replicas_per_feeder must be 1 or more.")
        if share < replica_count and feeder_task_num is None:
            raise UserError("replicas_per_feeder needs feeder_task_num, to know whose turn it is.")
        first, field = (feeder_task_num or 0) * share, "task" if as_tasks else "replica"
        for turn in range(first, first + min(share, replica_count)):
            index = turn % replica_count
            self.add_remote_device(f"/job:{job_name}/{field}:{index}{base_device_spec or ''}")

    def _Checked(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if len(tensors) != len(self._queue.dtypes):
            raise UserError(
                f"The Feeder has {len(self._queue.dtypes)} dtypes, but is fed {len(tensors)} "
                "tensors."
            )
        return list(tensors)


class _Runner:
    """A Feeder's threads, in the form that `start_queue_runners` takes.

    TensorFlow's own runner closes the queue when it stops, which would end a consumer that has
    other feeders, and stops everything at one error.
    """

    def __init__(self, close: tf.Operation) -> None:
        self.sources: list[tf.Operation] = []
        self.pushes: list[tf.Operation] = []
        self._close = close

    def create_threads(
        self, sess: Any, coord: Any = None, daemon: bool = False, start: bool = False
    ) -> list[threading.Thread]:
        coord = coord or tf.train.Coordinator()

        def Supervise() -> None:
            # The others may wait on a queue until their session closes, so nobody joins them.
            for push in self.pushes:
                threading.Thread(target=_Push, args=(sess, coord, push), daemon=True).start()
            ended = threading.Barrier(len(self.sources) or 1, lambda: sess.run(self._close))
            for source in self.sources:
                args = sess, coord, source, ended
                threading.Thread(target=_Fill, args=args, daemon=True).start()
            coord.wait_for_stop()

        thread = threading.Thread(target=Supervise, name="feeder", daemon=daemon)
        coord.register_thread(thread)
        if start:
            thread.start()
        return [thread]


def _Fill(session: Any, coord: Any, source: tf.Operation, ended: threading.Barrier) -> None:
    """Runs a source until it ends. The last to end closes the queue; an error stops all."""
    try:
        while not coord.should_stop():
            session.run(source)
    except tf.errors.OutOfRangeError:
        ended.wait()
    except (tf.errors.CancelledError, RuntimeError):
        pass  # The session has closed.
    except tf.errors.OpError as error:
        coord.request_stop(error)


def _Push(session: Any, coord: Any, push: tf.Operation) -> None:
    """Sends tuples to one consumer. After a failure it tries again, and holds up no other."""
    is_failing = False
    with contextlib.suppress(tf.errors.OutOfRangeError, RuntimeError):  # Drained, or closed.
        while not coord.should_stop():
            try:
                session.run(push)
                is_failing = False
            except tf.errors.OutOfRangeError:
                raise
            except tf.errors.OpError as error:
                if not coord.wait_for_stop(_RETRY_SECONDS) and not is_failing:
                    reason = error.message.partition("\n")[0]
                    _log.warning("Cannot feed %s, and will keep trying: %s", push.device, reason)
                is_failing = True
