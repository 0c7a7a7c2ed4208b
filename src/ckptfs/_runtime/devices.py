"""Getting a `jax.Array`'s values off its devices: which shards exist, and whose job each is."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from ckptfs._model import grid
from ckptfs._model.dtypes import Array, DType
from ckptfs._model.grid import Region, Shape
from ckptfs._runtime.shardings import describe_sharding, on_device


class Shard(NamedTuple):
    region: Region
    holders: tuple[int, ...]
    """The processes that have a copy."""
    device: Any
    """Where this process has one."""


def is_jax_array(value: object) -> bool:
    return isinstance(value, jax.Array | jax.core.Tracer)


def unwrap(array: jax.Array) -> tuple[jax.Array, str | None]:
    """Returns the array, or a PRNG key's data and implementation. Raises `TypeError` if neither."""
    if isinstance(array, jax.core.Tracer):
        raise TypeError("a tracer; call save outside jit, grad and vmap")
    if array.is_deleted():
        raise TypeError("an array that was deleted or donated")
    if isinstance(array.dtype, np.dtype):
        return array, None
    if not jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError(f"an array of dtype {array.dtype}")
    implementation = jax.random.key_impl(array)
    if not isinstance(implementation, str):
        raise TypeError("a key of a custom PRNG; save jax.random.key_data(key) instead")
    return jax.random.key_data(array), implementation


@functools.lru_cache(maxsize=256)
def serialize_sharding(sharding: Sharding) -> str | None:
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise TypeError("an unreduced array, whose shards are partial sums")
    metadata = describe_sharding(sharding)
    return metadata.to_serialized_string() if metadata else None


@functools.lru_cache(maxsize=1024)
def local_shards(sharding: Any, shape: Shape) -> list[Shard]:
    """The distinct shards that this process holds."""
    process = jax.process_index()
    holders: dict[Region, set[int]] = {}
    local: dict[Region, Any] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        region = grid.region_of(index, shape)
        holders.setdefault(region, set()).add(device.process_index)
        if device.process_index == process:
            local.setdefault(region, device)
    return [Shard(region, tuple(sorted(holders[region])), local[region]) for region in local]


@functools.lru_cache(maxsize=1024)
def shares_host_memory(sharding: Any, dtype: DType) -> bool:
    """Tells whether such an array and a numpy array can be the same memory."""
    is_packed = jax.dtypes.itemsize_bits(dtype) < 8
    return next(iter(sharding.device_set)).platform == "cpu" and not is_packed


def shard_values(array: jax.Array, shards: list[Shard]) -> Sequence[Array | jax.Array]:
    """Each shard as a numpy view where that is free, and otherwise as a one-device array."""
    sharding = array.sharding
    if sharding.num_devices == 1:
        pieces = [array][: len(shards)]
    else:
        by_device = {shard.device: shard.data for shard in array.addressable_shards}
        pieces = [by_device[shard.device] for shard in shards]
    if shares_host_memory(sharding, array.dtype):
        # Holding the view keeps the memory alive and unchanged, even through donation.
        return list(map(np.asarray, pieces))
    if sharding.memory_kind in ("pinned_host", "unpinned_host"):
        return [to_host(_new_handle(piece)) for piece in pieces]  # Devices cannot slice these.
    return pieces


def to_host(array: Any) -> Array:
    with _reading_devices():
        return np.asarray(array)


def _reading_devices() -> contextlib.AbstractContextManager[None]:
    """The user asked for these copies, so a transfer guard must not refuse them."""
    return jax.transfer_guard("allow")


class Transfer:
    """Part of a one-device array on its way to the host."""

    def __init__(self, shard: jax.Array, start: Shape, size: Shape) -> None:
        # JAX caches a host copy on the array it came from, so that must not be the user's.
        with jax.set_mesh(None), _reading_devices():
            self._part = _new_handle(shard) if size == shard.shape else _slice(shard, start, size)
            self._part.copy_to_host_async()

    def result(self) -> Array:
        return to_host(self._part)


def _new_handle(shard: jax.Array) -> jax.Array:
    (device,) = shard.devices()
    sharding = on_device(device, shard.sharding.memory_kind)
    return jax.make_array_from_single_device_arrays(shard.shape, sharding, [shard])


_slice = jax.jit(jax.lax.dynamic_slice, static_argnums=2)
