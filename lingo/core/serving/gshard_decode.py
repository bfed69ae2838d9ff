"""GShardDecode: a UniTransformer that is loaded once, and then continues batch after batch."""

from __future__ import annotations

import collections
import logging
import os
import re
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import tensorflow as tf

from lingo.core.data.tokenizers import SentencePieceTokenizer
from lingo.core.model.gshard import UniTransformer
from lingo.core.model.models import SingleTaskModel
from lingo.core.model.task import BaseTask
from lingo.core.params import assets, settings, text
from lingo.core.runtime import bundles, checkpoint_folder
from lingo.core.runtime.run_folder import RunFolder
from lingo.core.serving.graph_model import GraphModel
from lingo.errors import RunError, UserError

__all__ = ["Continuation", "GShardDecode"]

_log = logging.getLogger(__name__)
_CONNECT_SECONDS = 10

_T = TypeVar("_T")


class Continuation(NamedTuple):
    """The model's continuation of one prefix."""

    text: str
    """To be appended to the prefix as it is."""
    ids: list[int]
    log_prob: float
    ended: bool
    """Whether the model ended it, and not a limit."""


class GShardDecode:
    """Call `load_spm` and `load_model`, then `stream`, or `put` and `get` from any threads.

    Args:
        tpu: `grpc://host:port` of a TensorFlow server to run on. None runs in this process. A
            TPU's name is refused, since looking it up would ask a cloud's metadata service.
        worker_job_name: That server's job, with or without `/job:`.
        prefix_max_len: The most tokens in a prefix.
        is_cloud_tpu_node: Requires `tpu`.
        capacity: The most batches that have been put and not yet got.
    """

    def __init__(
        self,
        tpu: str | None = None,
        worker_job_name: str | None = None,
        prefix_max_len: int = 128,
        is_cloud_tpu_node: bool = False,
        *,
        capacity: int = 4,
    ) -> None:
        self._address = re.fullmatch(r"grpc://\[?([\w.:-]+?)\]?:(\d{1,5})", tpu or "")
        if (tpu or is_cloud_tpu_node) and not (self._address and int(self._address[2]) < 2**16):
            raise UserError(f"tpu must be an address such as grpc://10.0.0.2:8470, not {tpu!r}.")
        if prefix_max_len < 1 or capacity < 1:
            raise UserError("prefix_max_len and capacity must be at least 1.")
        self._tpu = tpu
        self._worker_job = worker_job_name and f"/job:{worker_job_name.removeprefix('/job:')}"
        self._prefix_max_len = prefix_max_len
        self._queue = WorkQueue[list[Continuation]](capacity)
        self._live: GraphModel | None = None
        self.spm: SentencePieceTokenizer | None = None
        self.task: UniTransformer | None = None

    # Loading.

    def load_spm(self, spm_model: str | os.PathLike[str]) -> None:
        """Reads the SentencePiece `.model` file that the checkpoint was trained with."""
        content = assets.Read(os.fspath(spm_model))
        spm = SentencePieceTokenizer.Params(spm_model=assets.Put(Path(spm_model).name, content))
        self._SetTokenizerAndTask(spm.Instantiate(), self.task)

    def load_model(self, checkpoint: str | os.PathLike[str], params: Any = None) -> None:
        """Builds the model, which decodes as its `decode` params say, and gives it its weights.

        Args:
            checkpoint: A checkpoint, or a folder or run whose newest is taken.
            params: A UniTransformer's, or its model's. None takes those that the run recorded.
        """
        if self._live:
            raise UserError("A model is loaded already. Make another GShardDecode.")
        if self._address:
            _RequireAnswer(self._address[1], int(self._address[2]))
        prefix, tensors = checkpoint_folder.ReadFrom(
            Path(checkpoint), "best", bundles.IsNeededForInference
        )
        params = _ModelParams(params, RunFolder(prefix.parent.parent))
        device = self._worker_job if self._tpu else None

        def Build(p: Any) -> Any:
            with tf.device(device):
                return p.Instantiate()

        live = GraphModel(params, build=Build)
        if self._tpu:
            config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
            live.session = tf.compat.v1.Session(self._tpu, live.graph, config)
        live.Load(prefix, tensors)
        self._SetTokenizerAndTask(self.spm, live.model.GetTask())
        self._live = live

    def _SetTokenizerAndTask(self, spm: SentencePieceTokenizer | None, task: Any) -> None:
        """Stores the tokenizer and the task, after checking that their vocabularies match."""
        size = spm.vocab_size if spm else 0
        if spm and task:
            p = task.params
            stored_vocabulary = p.input and assets.References(p.input).get("tokenizer.spm_model")
            is_other = stored_vocabulary and assets.Digest(stored_vocabulary) != assets.Digest(
                str(spm.params.spm_model)
            )
            if is_other or size != p.vocab_size:
                raise UserError(
                    f"The SentencePiece model, of {size:,} pieces, is not the vocabulary of "
                    f"{p.vocab_size:,} that the checkpoint was trained with."
                )
            if spm.eos_id != p.decoder_eos_id:
                _log.warning(
                    "decoder_eos_id is %d, but the SentencePiece model ends a text with %d.",
                    *(p.decoder_eos_id, spm.eos_id),
                )
        self.spm, self.task = spm, task

    # Decoding.

    def put(self, prefixes: Sequence[str], timeout: float | None = None) -> None:
        """Queues a batch. While the queue is full it waits, or raises TimeoutError."""
        if not (self._live and self.spm):
            raise UserError("Call load_spm and load_model first.")
        if isinstance(prefixes, (str, bytes)):
            raise UserError("A batch is a list of prefixes, not one string.")
        batch = list(prefixes)
        self._queue.Put(lambda: self._Continue(batch), timeout)

    def get(self, timeout: float | None = None) -> list[Continuation]:
        """Returns the oldest batch's continuations, or raises its error. Later batches go on."""
        return self._queue.Get(timeout)

    def stream(self, batches: Iterable[Sequence[str]]) -> Iterator[list[Continuation]]:
        """`put` and `get` for each batch, reading no further ahead than `capacity`."""
        waiting = 0
        try:
            for batch in batches:
                self.put(batch)
                waiting += 1
                while waiting == self._queue.capacity or (waiting and self._queue.has_result):
                    waiting -= 1
                    yield self.get()
            while waiting:
                waiting -= 1
                yield self.get()
        finally:  # Otherwise the next stream would start with this one's results.
            self._queue.Discard(waiting)

    def stop(self) -> None:
        """Finishes the current batch, drops the rest and frees the model. Waiting calls raise."""
        self._queue.Stop()
        if self._live:
            self._live.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _Continue(self, prefixes: list[str]) -> list[Continuation]:
        assert self._live and self.spm and self.task
        limit = min(self._prefix_max_len, self.task.context_length - 1)
        rows = []
        for index, prefix in enumerate(prefixes):
            if not isinstance(prefix, str):
                raise UserError(f"Prefix {index} is a {type(prefix).__name__}, not a str.")
            rows.append(self.spm.Encode(prefix))
            if len(rows[-1]) > limit:
                raise UserError(
                    f"Prefix {index} has {len(rows[-1]):,} tokens, but prefix_max_len and the "
                    f"model's context allow {limit:,}."
                )
        size = self.task.params.batch_size or len(rows) or 1
        return [
            x for start in range(0, len(rows), size) for x in self._Run(rows[start : start + size])
        ]

    def _Run(self, rows: list[list[int]]) -> Iterator[Continuation]:
        assert self._live and self.spm
        width = max(map(len, rows))
        ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
        hyps = self._live.Run("default", {"ids": ids, "lengths": list(map(len, rows))})
        for index, row in enumerate(rows):
            best = {name: value[index, 0] for name, value in hyps.items()}
            new = best["ids"][: best["lengths"]].tolist()
            # Alone, its first piece would lose the space that joins it to the prefix.
            words = self.spm.Decode(row + new)[len(self.spm.Decode(row)) :]
            yield Continuation(words, new, float(best["log_probs"]), bool(best["ended"]))


def _ModelParams(params: Any, run: RunFolder) -> Any:
    if params is None:
        if not run.params_file.is_file():
            raise UserError(f"There is no {run.params_file}, so give load_model the params.")
        params = text.Build(settings.ReadFile(run.params_file))
        assets.Load(params, run.assets)
    if isinstance(params, BaseTask.Params):
        params = SingleTaskModel.Params(params)
    if not (
        isinstance(params, SingleTaskModel.Params) and issubclass(params.task.cls, UniTransformer)
    ):
        raise UserError("GShardDecode needs the params of a UniTransformer, or of its model.")
    return params


def _RequireAnswer(host: str, port: int) -> None:
    """Raises UserError if nothing listens at the address, where a session would wait for ever."""
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(f"Nothing answers at {host}:{port}: {error.strerror or error}.") from None


class WorkQueue(Generic[_T]):
    """Runs jobs in order on one thread. A job counts against `capacity` from `Put` to `Get`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._jobs: collections.deque[futures.Future[_T]] = collections.deque()
        self._changed = threading.Condition()
        self._worker = futures.ThreadPoolExecutor(1, "work_queue")
        self._is_stopped = False

    @property
    def has_result(self) -> bool:
        with self._changed:
            return bool(self._jobs) and self._jobs[0].done()

    def Put(self, job: Callable[[], _T], timeout: float | None = None) -> None:
        with self._changed:
            self._Wait(lambda: len(self._jobs) < self.capacity, timeout, "The queue is still full")
            self._jobs.append(self._worker.submit(job))
            self._jobs[-1].add_done_callback(self._Notify)

    def Get(self, timeout: float | None = None) -> _T:
        """Waits for the oldest job, and returns its result or raises its error."""
        with self._changed:
            self._Wait(lambda: self.has_result, timeout, "There is still no result")
            self._changed.notify_all()
            return self._jobs.popleft().result()

    def Discard(self, count: int) -> None:
        """Drops the `count` oldest jobs, and cancels those that have not started."""
        with self._changed:
            for _ in range(min(count, len(self._jobs))):
                self._jobs.popleft().cancel()
            self._changed.notify_all()

    def Stop(self) -> None:
        """Returns once the thread has ended. From now on `Put` and `Get` raise RunError."""
        with self._changed:
            self._is_stopped = True
            self.Discard(len(self._jobs))
        self._worker.shutdown()

    def _Notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _Wait(self, is_ready: Callable[[], bool], timeout: float | None, otherwise: str) -> None:
        if not self._changed.wait_for(lambda: self._is_stopped or is_ready(), timeout):
            raise TimeoutError(f"{otherwise} after {timeout} s.")
        if self._is_stopped:
            raise RunError("The queue has been stopped.")
