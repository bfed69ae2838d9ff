"""Training batches made by other processes, and sent through the `tf.data` service.

Each input process is a service of its own, a dispatcher with one worker, so that none depends on
another. One that knows the model builds the input for itself; any other is sent the trainer's
graph, which cannot carry Python code.
"""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

from lingo.core.base.compilation import PYTHON_OPS
from lingo.core.base.layer import BaseLayer
from lingo.core.devices import peers, spec
from lingo.core.devices.cluster import Cluster
from lingo.errors import UserError

service = tf.data.experimental.service


class Input(Protocol):
    """What this module needs of a `BaseInputGenerator`."""

    @property
    def params(self) -> Any: ...
    @property
    def cluster(self) -> Cluster: ...
    @property
    def is_seekable(self) -> bool: ...
    def Stream(self, position: int, once: bool) -> tf.data.Dataset: ...
    def Fingerprint(self) -> str: ...


class Service:
    """Serves batches at `address` for as long as it is kept.

    It has `inputs` ready for a trainer, as service `index` of `count`.
    """

    def __init__(self, address: str, inputs: Sequence[Input], index: int, count: int) -> None:
        # Before the port opens, or a trainer would find them missing. They keep their code alive.
        self._offered = {_Identity(one): _Batches(one, index, count) for one in inputs}
        host, port = spec.HostAndPort(address)
        local = f"localhost:{port}"
        # A job is never dropped, so a trainer that restarts goes on where it was.
        config = service.DispatcherConfig(port=port, job_gc_timeout_ms=-1)
        try:
            self._dispatcher = service.DispatchServer(config)
        except (tf.errors.OpError, RuntimeError):
            raise peers.PortError(address) from None
        address_template = f"[{host}]:%port%" if ":" in host else f"{host}:%port%"
        self._worker = service.WorkerServer(
            service.WorkerConfig(local, worker_address=address_template)
        )
        for name, dataset in self._offered.items():
            service.register_dataset(local, dataset, dataset_id=name)


def Stream(generator: Input, addresses: Sequence[str], position: int) -> tf.data.Dataset:
    """As `generator.Stream`, from whichever service is ready. The position never advances."""
    batch_spec = _Local(generator).element_spec
    sources = [_Connect(generator, at, i, len(addresses)) for i, at in enumerate(addresses)]
    merged = tf.data.Dataset.from_tensor_slices(sources).interleave(
        lambda source: source, len(sources), num_parallel_calls=len(sources), deterministic=False
    )
    fixed_position = tf.constant(position, tf.int64)
    return merged.map(lambda *flat: (fixed_position, tf.nest.pack_sequence_as(batch_spec, flat)))


def IsRestart(error: tf.errors.NotFoundError) -> bool:
    """Whether a read failed because its service has started again, and knows no reader."""
    return "iteration client id" in error.message.lower()


def _Connect(generator: Input, address: str, index: int, count: int) -> tf.data.Dataset:
    """Returns the batches from one service, after sending it the input if it lacks that."""
    name = _Identity(generator)

    def Read(element_spec: Any) -> tf.data.Dataset:
        return service.from_dataset_id("parallel_epochs", address, name, element_spec, "lingo")

    try:
        return Read(None)  # It asks for the spec, and so finds whether the service has this input.
    except ValueError:
        dataset = _Batches(generator, index, count)
    if _CallsPython(dataset):
        splits = generator.cluster.num_splits_per_client
        raise UserError(
            f"{type(generator).__name__} runs Python code, which cannot be sent to {address}. "
            "Start that --job=input with this run's --model, --data_dir and overrides"
            + (f", and with --cpu_devices={splits} for its replicas." if splits > 1 else ".")
        )
    try:
        service.register_dataset(address, dataset, dataset_id=name)
    except tf.errors.UnimplementedError:
        raise UserError(
            f"What listens at {address} is not a --job=input. Check --tf_data_service_address."
        ) from None
    return Read(dataset.element_spec)


def _Local(generator: Input) -> tf.data.Dataset:
    if not generator.is_seekable:
        raise UserError(
            f"{type(generator).__name__} has no tf.data pipeline, so it cannot be read remotely. "
            "Implement Dataset, or leave out --tf_data_service_address."
        )
    return generator.Stream(0, once=False).map(lambda _, batch: batch)


def _Batches(generator: Input, index: int, count: int) -> tf.data.Dataset:
    """Returns one service's batches, as flat tuples.

    Each service shuffles with a seed of its own. If the order turns out not to depend on the seed,
    it takes every `count`th batch instead.
    """

    def Reshuffled() -> tf.data.Dataset:
        p = generator.params.Copy().Set(random_seed=secrets.randbits(31))
        if "file_random_seed" in p:
            p.Set(file_random_seed=0)
        # A batch that is itself a tuple, as GenericInput's is, comes as several arguments.
        return _Local(p.Instantiate()).map(lambda *parts: tuple(tf.nest.flatten(parts)))

    batches = Reshuffled()
    is_fixed = count > 1 and _Beginning(batches) == _Beginning(Reshuffled())
    return batches.shard(count, index) if is_fixed else batches


def _Beginning(batches: tf.data.Dataset) -> list[bytes]:
    """Returns the first two batches as bytes, by which two orders are compared."""
    parts = tf.nest.flatten(list(batches.take(2)), expand_composites=True)
    return [tf.io.serialize_tensor(part).numpy() for part in parts]


def _Identity(generator: Input) -> str:
    """Returns a name for an input, which is the same in any process that has the same input."""
    fingerprint = generator.Fingerprint()
    ignored = {name for name, _ in BaseLayer.Params().IterParams()} - {"cls"}
    if fingerprint:  # Otherwise only the paths tell one set of data from another.
        ignored |= {"data_dir", "file_pattern"}
    lines = generator.params.ToText().splitlines()
    kept = [line for line in lines if not ignored & set(line.partition(" :")[0].split("."))]
    limits = getattr(generator, "infeed_bucket_batch_limit", None)
    specs = tf.nest.flatten(_Local(generator).element_spec)
    text = repr((kept, limits, fingerprint, specs))
    return f"lingo-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _CallsPython(dataset: tf.data.Dataset) -> bool:
    variant = tf.data.experimental.to_variant(dataset)
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)  # Ignore.
    library = tf.compat.v1.GraphDef.FromString(graph.numpy()).library
    return any(node.op in PYTHON_OPS for function in library.function for node in function.node_def)
