"""Helpers for single values."""

import time
from collections.abc import Mapping

import jax
import numpy as np

from ckptfs._formats.orbax.aggregate import PLACEHOLDER_PREFIXES, placeholder_name
from ckptfs.errors import InvalidArgumentError

_last_checkpoint_time = time.time()


def is_scalar(x: object) -> bool:
    """Tells whether a value is a Python int or float, or a numpy number."""
    return isinstance(x, int | float | np.number)


def leaf_is_placeholder(leaf: object) -> bool:
    """Tells whether a leaf of an aggregate file stands for an array that is stored apart."""
    return placeholder_name(leaf) is not None


def leaf_placeholder(name: str) -> str:
    """The leaf that stands for the array of this name."""
    return PLACEHOLDER_PREFIXES[0] + name


def name_from_leaf_placeholder(placeholder: str) -> str:
    """The inverse of `leaf_placeholder`."""
    if (name := placeholder_name(placeholder)) is None:
        raise InvalidArgumentError(f"{placeholder!r} is not a placeholder")
    return name


def is_supported_empty_aggregation_type(value: object) -> bool:
    """Tells whether a value is None or an empty container."""
    return value is None or (isinstance(value, Mapping | list | tuple) and not value)


def is_supported_aggregation_type(value: object) -> bool:
    """Tells whether an aggregate file can hold a value as a leaf."""
    is_leaf = is_scalar(value) or isinstance(value, str | bytes | np.ndarray | jax.Array)
    return is_leaf or is_supported_empty_aggregation_type(value)


def fully_replicated_host_local_array_to_global_array(arr: jax.Array) -> jax.Array:
    """Makes one array, replicated over all processes, of a copy on each local device.

    The copies may be the rows of a `pmap` result, whose leading axis is then dropped.
    """
    copies = {shard.device: shard.data for shard in arr.addressable_shards}
    first = next(iter(copies.values()))
    is_stacked = first.shape != arr.shape
    if copies.keys() != set(jax.local_devices()) or (
        is_stacked and first.size * len(copies) != arr.size
    ):
        raise InvalidArgumentError("the array must have a whole copy on every local device")
    if is_stacked and first.shape not in (arr.shape[1:], (1, *arr.shape[1:])):
        raise InvalidArgumentError("the array is sharded, not replicated")
    shape = arr.shape[1:] if is_stacked else arr.shape
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    pieces = [copy.reshape(shape) for copy in copies.values()]
    return jax.make_array_from_single_device_arrays(shape, sharding, pieces)


def record_saved_duration(checkpoint_start_time: float) -> None:
    """Reports to `jax.monitoring` the time since the last checkpoint began, or since import."""
    global _last_checkpoint_time
    jax.monitoring.record_event_duration_secs(
        "/jax/checkpoint/write/duration_since_last_checkpoint_secs",
        checkpoint_start_time - _last_checkpoint_time,
    )
    _last_checkpoint_time = checkpoint_start_time
