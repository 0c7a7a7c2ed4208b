"""Deciding where a loaded array goes, and putting it there."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from ckptfs._api.stored_array import StoredArray
from ckptfs._model import grid
from ckptfs._model.dtypes import Array, DType
from ckptfs._model.grid import Region, Shape
from ckptfs._model.tree import ArrayType, describe
from ckptfs._reading.match import Slot
from ckptfs._runtime import devices
from ckptfs._runtime import internals as jax_internals
from ckptfs._runtime.shardings import ShardingMetadata, from_serialized_string, on_device
from ckptfs.errors import CorruptCheckpointError, TreeMismatchError


@dataclass(frozen=True)
class Placement:
    sharding: Any
    regions: list[Region]
    """The distinct shards that this process needs."""
    devices: list[Any]
    region_of_device: list[int]
    committed: bool
    weak_type: bool
    layout: Any
    is_adopted: bool
    """Whether the host buffers become the array's own memory."""

    def place(self, slot: Slot, shards: list[Array]) -> Any:
        array = jax_internals.assemble(
            slot.type.metadata.shape,
            slot.dtype,
            self.sharding,
            [shards[number] for number in self.region_of_device],
            self.devices,
            committed=self.committed,
            weak_type=self.weak_type,
        )
        if self.layout is not None and self.layout.layout != array.format.layout:
            array = jax.device_put(array, self.layout)
        if not self.is_adopted:
            array.block_until_ready()  # Only then is the host buffer free.
        if slot.key_impl is None:
            return array
        try:
            return jax.random.wrap_key_data(array, impl=slot.key_impl)
        except (TypeError, ValueError) as error:
            raise CorruptCheckpointError(
                f"leaf {describe(slot.path)} is no PRNG key: {error}"
            ) from error


class Placer:
    """Chooses placements, and notes the leaves that could not have theirs."""

    def __init__(self, where: object) -> None:
        self.without_devices: list[Slot] = []
        self.too_wide: list[Slot] = []
        self._where = where
        self._default = on_device(_default_device())
        self._placements: dict[tuple[Any, ...], Placement | None] = {}
        self._saved: dict[ArrayType, Sharding | None] = {}

    def choose(self, slot: Slot) -> Placement | None:
        """Returns None for a leaf that JAX would narrow, which therefore stays numpy."""
        like, kind = slot.like, slot.type
        if isinstance(like, StoredArray):
            kind = like._leaf.type
            like = None
        sharding, layout = _wanted_sharding(like)
        committed = getattr(like, "committed", True)
        if sharding is None:
            committed = kind.committed and kind.sharding is not None
            sharding = self._saved_sharding(kind) if committed else None
            if committed and sharding is None:
                self.without_devices.append(slot)
                committed = False
            sharding = self._on_known_mesh(like, sharding)
            committed |= sharding is not None
        weak_type = kind.weak_type if like is None else getattr(like, "weak_type", False)
        shape = slot.type.metadata.shape
        request = (sharding or self._default, shape, slot.dtype, committed, weak_type, layout)
        if request not in self._placements:
            try:
                self._placements[request] = _placement(*request)
            except (ValueError, IndexError) as error:
                raise TreeMismatchError(
                    f"{self._where}: leaf {describe(slot.path)} does not fit its sharding: {error}"
                ) from error
        if (placement := self._placements[request]) is None:
            self.too_wide.append(slot)
        return placement

    def _saved_sharding(self, kind: ArrayType) -> Sharding | None:
        if kind not in self._saved:
            self._saved[kind] = saved_sharding(kind)
        return self._saved[kind]

    def _on_known_mesh(self, like: Any, saved: Sharding | None) -> Sharding | None:
        """`jax.eval_shape` may give a sharding on an abstract mesh, which needs real devices."""
        abstract = getattr(like, "sharding", None)
        if isinstance(abstract, NamedSharding) and abstract.mesh.axis_names:
            for mesh in (jax.sharding.get_mesh(), getattr(saved, "mesh", None)):
                if mesh is not None and mesh.shape_tuple == abstract.mesh.shape_tuple:
                    return NamedSharding(mesh, abstract.spec)
        return saved


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def _wanted_sharding(like: Any) -> tuple[Any, Any]:
    """A target leaf's sharding, if it names real devices, and its memory layout, if it has one."""
    sharding, layout = getattr(like, "sharding", None), None
    if isinstance(sharding, ShardingMetadata):
        sharding = sharding.to_jax_sharding()
    elif hasattr(sharding, "layout"):
        sharding, layout = sharding.sharding, sharding  # type: ignore[union-attr]
    elif isinstance(like, jax.ShapeDtypeStruct) and like.format.layout is not None:
        layout = like.format
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        return None, None
    return sharding, layout if getattr(layout, "layout", None) is not None else None


def _placement(
    sharding: Any, shape: Shape, dtype: DType, committed: bool, weak_type: bool, layout: Any
) -> Placement | None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return None
    sharding.shard_shape(shape)  # Raises unless the shape divides evenly.
    indices = sharding.addressable_devices_indices_map(shape)
    numbers: dict[Region, int] = {}
    of_device = [
        numbers.setdefault(grid.region_of(i, shape), len(numbers)) for i in indices.values()
    ]
    is_adopted = devices.shares_host_memory(sharding, dtype)
    return Placement(
        sharding, list(numbers), list(indices), of_device, committed, weak_type, layout, is_adopted
    )


def saved_sharding(kind: ArrayType) -> Sharding | None:
    """The stored sharding, if it makes sense and its devices exist."""
    try:
        sharding = from_serialized_string(kind.sharding or "").to_jax_sharding()
        sharding.shard_shape(kind.metadata.shape)
    except Exception:  # JAX has many ways to refuse a sharding, and the remedy is the same.
        return None
    return sharding


@functools.lru_cache(maxsize=16)
def key_impl_of(dtype: Any) -> str:
    found = []
    key = jax.ShapeDtypeStruct((), dtype)
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), key)
    return str(found[0])


def like_on(array: StoredArray, device: Any) -> Any:
    sharding = device if isinstance(device, Sharding) else on_device(device)
    return jax.ShapeDtypeStruct(array.shape, np.dtype(array.dtype), sharding=sharding)
