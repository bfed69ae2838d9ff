"""Converts between the batch sizes of a split, of a device, of the input and of the cluster.

In lingo every process reads the whole batch, so `use_per_host_infeed` changes nothing.
"""

from lingo.core.devices import cluster
from lingo.errors import UserError

__all__ = [
    "scale_global_to_infeed",
    "scale_global_to_worker",
    "scale_infeed_to_global",
    "scale_split_to_infeed",
]


def scale_infeed_to_global(infeed_batch_size: int, use_per_host_infeed: bool) -> int:
    """The size of a step's batch, from that of the input's."""
    return infeed_batch_size


def scale_global_to_infeed(global_batch_size: int, use_per_host_infeed: bool) -> int:
    """The size of the input's batch, from that of a step's."""
    return global_batch_size


def scale_split_to_infeed(split_batch_size: int, use_per_host_infeed: bool) -> int:
    """The size of the input's batch, from that of one copy of the model."""
    return split_batch_size * cluster.Current().num_splits_per_client


def scale_global_to_worker(global_batch_size: int) -> int:
    """Each device's share of a step's batch."""
    devices = cluster.Current().total_worker_devices
    if global_batch_size % devices:
        raise UserError(
            f"global_batch_size {global_batch_size} did not divide evenly by {devices} workers."
        )
    return global_batch_size // devices
