"""From a user's pytree to the tree that is stored. Every leaf is checked, and no value is read."""

import enum
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ckptfs._chunks.writer import CHUNK_BYTES
from ckptfs._model import dtypes, grid, limits
from ckptfs._model.grid import Shape
from ckptfs._model.tree import ArrayLeaf, ArrayType, Node, Path, PyTree, Value, describe
from ckptfs._model.zarr_metadata import ArrayMetadata
from ckptfs._reading.blocks import scratch_bytes
from ckptfs._reading.ref import ArrayRef, Lazy, ref_of
from ckptfs._runtime.pytrees import VALUE_TYPES, is_jax_ref, member_value, stored_key, take_apart
from ckptfs.errors import UnsupportedLeafError


class Compression(enum.Enum):
    OFF = enum.auto()
    ZSTD = enum.auto()
    AS_STORED = enum.auto()
    """Each array that comes from a checkpoint keeps what it has there."""


@dataclass(frozen=True)
class Encoding:
    compression: Compression
    chunk_bytes: int
    most_chunk_bytes: int | None
    memory_budget: int


def scan(
    tree: PyTree, encoding: Encoding, where: object, process: int | None
) -> tuple[Node, dict[ArrayLeaf, PyTree]]:
    """Returns the tree to store, and each leaf's numpy array, `jax.Array` or `ArrayRef`."""
    scanner = _Scanner(encoding, where, process)
    return scanner.scan(tree, ()), scanner.arrays


class _Scanner:
    def __init__(self, encoding: Encoding, where: object, process: int | None) -> None:
        self.arrays: dict[ArrayLeaf, PyTree] = {}
        self._encoding, self._where, self._process = encoding, where, process
        self._types: dict[Hashable, ArrayType] = {}

    def scan(self, node: PyTree, path: Path) -> Node:
        try:
            parts = None if isinstance(node, Lazy) else take_apart(node)
            if parts is None:
                return self._leaf(node, path)
            if len(path) >= limits.MAX_DEPTH:
                raise TypeError(f"nested more than {limits.MAX_DEPTH} deep, or contains itself")
            keys = list(map(stored_key, parts.keys))
            if len(set(keys)) != len(keys):
                raise TypeError("a node whose children share a key")
        except TypeError as error:
            raise UnsupportedLeafError(
                f"cannot save to {self._where}: leaf {describe(path)} is or has {error}"
            ) from None
        if parts.kind in (list, tuple):
            return parts.kind([self.scan(c, (*path, i)) for i, c in enumerate(parts.children)])
        pairs = list(zip(keys, parts.children, strict=True))
        if parts.kind is dict:
            pairs = _sorted_by_key(pairs)  # As JAX does, so that all processes agree.
        return parts.kind({key: self.scan(child, (*path, key)) for key, child in pairs})

    def _leaf(self, value: PyTree, path: Path) -> Node:
        if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
            array: PyTree = np.asarray(value)
            kind = self._type(array.shape, array.dtype)
        elif isinstance(value, Lazy):
            array = ref_of(value)
            kind = self._stored_type(array)
        elif value is None or isinstance(value, (*VALUE_TYPES, np.generic, enum.Enum)):
            return _plain_value(member_value(value) if isinstance(value, enum.Enum) else value)
        else:
            array, kind = self._jax_array(value[...] if is_jax_ref(value) else value)
        leaf = ArrayLeaf(path, kind)
        self.arrays[leaf] = array
        return leaf

    def _jax_array(self, value: PyTree) -> tuple[PyTree, ArrayType]:
        from ckptfs._runtime import devices

        if not devices.is_jax_array(value):
            raise TypeError(
                f"a value of type {type(value).__name__}. Leaves may be arrays, PRNG keys, "
                "numbers, enums, str, bytes or None"
            )
        array, key_impl = devices.unwrap(value)
        if self._process is None and not (array.is_fully_addressable or array.is_fully_replicated):
            raise TypeError("shards on other processes, so it cannot be saved alone")
        traits = (array.sharding, value.sharding, key_impl, array.committed, array.weak_type)
        return array, self._type(array.shape, array.dtype, traits)

    def _type(self, shape: Shape, dtype: dtypes.DType, traits: tuple[Any, ...] = ()) -> ArrayType:
        if (kind := self._types.get((shape, dtype, traits))) is None:
            if traits:
                from ckptfs._runtime.devices import serialize_sharding

                physical, logical, *rest = traits
                metadata = self._metadata(shape, dtype, physical.shard_shape(shape))
                kind = ArrayType(metadata, True, serialize_sharding(logical), *rest)
            else:
                kind = ArrayType(self._metadata(shape, dtype, shape))
            self._types[shape, dtype, traits] = kind
        return kind

    def _stored_type(self, array: ArrayRef) -> ArrayType:
        source = array.leaf.type
        if (kind := self._types.get((source, array.dtype))) is None:
            metadata = self._metadata(array.shape, array.dtype, array.shape)
            metadata = replace(metadata, chunks=self._chunks_of_stored(array))
            if self._encoding.compression is Compression.AS_STORED:
                metadata = replace(metadata, compressed=source.metadata.compressed)
            kind = self._types[source, array.dtype] = replace(source, metadata=metadata)
        return kind

    def _chunks_of_stored(self, array: ArrayRef) -> Shape:
        """Each further cut decodes a stored chunk once more, so there are as few as can be."""
        most = max(self._encoding.memory_budget // 8, CHUNK_BYTES)  # A writer holds several.
        first = array.metadata.chunk_region((0,) * len(array.shape))
        if scratch := scratch_bytes(array, first):  # And what a computed one is made from.
            room = self._encoding.memory_budget // 4
            computed = math.prod(grid.shape_of(first)) * array.dtype.itemsize
            most = min(most, max(computed * room // scratch, self._encoding.chunk_bytes // 16))
        most = min(most, self._encoding.most_chunk_bytes or most)
        if math.prod(array.metadata.chunks) * array.dtype.itemsize <= most:
            return array.metadata.chunks
        filled = tuple(map(min, array.metadata.chunks, array.shape))
        return grid.chunk_shape(array.shape, filled, array.dtype.itemsize, most, most)

    def _metadata(self, shape: Shape, dtype: dtypes.DType, shard: Shape) -> ArrayMetadata:
        stored = dtypes.storable(dtype)
        if stored is None or len(shape) > limits.MAX_RANK:
            raise TypeError(f"a {len(shape)}-dimensional array of dtype {dtype}")
        sizes = self._encoding.chunk_bytes, self._encoding.most_chunk_bytes
        chunks = grid.chunk_shape(shape, shard, stored.itemsize, *sizes)
        is_zstd = self._encoding.compression is Compression.ZSTD
        return ArrayMetadata(shape, stored.name, chunks, compressed=is_zstd)


def _plain_value(value: PyTree) -> Value:
    if value is None or (
        isinstance(value, np.generic) and dtypes.storable(value.dtype) is not None
    ):
        return value
    for kind in VALUE_TYPES:
        if isinstance(value, kind):
            return cast(Value, value if type(value) is kind else kind(value))
    raise TypeError(f"a value of type {type(value).__name__}")


def _sorted_by_key(pairs: list[tuple[Any, PyTree]]) -> list[tuple[Hashable, PyTree]]:
    try:
        return sorted(pairs, key=lambda pair: pair[0])
    except TypeError:
        return sorted(pairs, key=lambda pair: repr(pair[0]))
