"""Every use of a private part of JAX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import config, core, distributed
from jax._src.interpreters import pxla

from ckptfs._model.dtypes import Array, DType
from ckptfs._model.grid import Shape


def coordination_client() -> Any:
    """The key-value store of `jax.distributed`, or None if that is not initialised."""
    return distributed.global_state.client


def assemble(
    shape: Shape,
    dtype: DType,
    sharding: jax.sharding.Sharding,
    shards: Sequence[Array],
    devices: Sequence[Any],
    *,
    committed: bool,
    weak_type: bool,
) -> jax.Array:
    """Makes a `jax.Array` from one host array for each device.

    The public ways cost two to five times as much for each leaf, and none of them can make an
    array that is uncommitted or weakly typed. To a transfer guard this is explicit, as they are.
    """
    kind = _abstract_value(shape, dtype, sharding, weak_type)
    with config.explicit_device_put_scope():
        array: jax.Array = pxla.batched_device_put(kind, sharding, shards, devices, committed)
    return array


@functools.lru_cache(maxsize=1024)
def _abstract_value(shape: Shape, dtype: DType, sharding: Any, weak_type: bool) -> Any:
    return core.update_aval_with_sharding(core.ShapedArray(shape, dtype, weak_type), sharding)
