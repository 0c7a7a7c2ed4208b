"""From a user's pytree to a plan, and to the values of the chunks that this process writes."""

import collections
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptfs._api.stored_array import StoredArray
from ckptfs._chunks.writer import CHUNK_BYTES, Chunk
from ckptfs._formats.native.plan import TreePlan, plan_tree
from ckptfs._model import dtypes, grid, limits
from ckptfs._model.grid import Region, Shape
from ckptfs._model.tree import ArrayLeaf, ArrayType, Path, describe
from ckptfs._model.zarr_metadata import ArrayMetadata
from ckptfs._runtime.pytrees import VALUE_TYPES, plain_key, take_apart
from ckptfs._writing.staging import DevicePart, StoredPart, Values
from ckptfs.errors import UnsupportedLeafError


@dataclass(frozen=True)
class Encoding:
    layout: str
    compressed: bool | None
    """None keeps what each `StoredArray` has."""
    chunk_bytes: int
    most_chunk_bytes: int | None
    memory_budget: int


@dataclass
class Gathered:
    plan: TreePlan
    values: Values
    chunks: list[Chunk]
    """This process's share."""
    host_local: dict[int, list[Chunk]]
    """On other processes than the first: chunks, by first row, that the first may have as well."""
    spanning: list[int]
    """The first rows of the arrays that this process does not hold whole."""


def gather(tree: Any, encoding: Encoding, where: object, process: int | None) -> Gathered:
    """Checks every leaf and reads no values. `process` is None for a save by one process alone."""
    scanner = _Scanner(encoding, where, process)
    plan = plan_tree(scanner.scan(tree, ()), encoding.layout)
    gathered = Gathered(plan, Values(), [], {}, [])
    dealer = Dealer(process)
    for leaf in plan.arrays:
        array = scanner.arrays[leaf]
        if isinstance(array, np.ndarray | StoredArray):
            if not process:
                _add_whole(gathered, leaf, array)
        else:
            _add_shards(gathered, leaf, array, dealer)
    return gathered


class _Scanner:
    def __init__(self, encoding: Encoding, where: object, process: int | None) -> None:
        self.arrays: dict[ArrayLeaf, Any] = {}
        self._encoding, self._where, self._process = encoding, where, process
        self._types: dict[tuple[Any, ...], ArrayType] = {}

    def scan(self, node: Any, path: Path) -> Any:
        try:
            parts = None if isinstance(node, StoredArray) else take_apart(node)
            if parts is None:
                return self._leaf(node, path)
            if len(path) >= limits.MAX_DEPTH:
                raise TypeError(f"nested more than {limits.MAX_DEPTH} deep, or contains itself")
            keys = list(map(plain_key, parts.keys))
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

    def _leaf(self, value: Any, path: Path) -> Any:
        if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
            array: Any = np.asarray(value)
            kind = self._type(array.shape, array.dtype)
        elif isinstance(value, StoredArray):
            array, kind = value, self._stored_type(value)
        elif value is None or isinstance(value, (*VALUE_TYPES, np.generic)):
            return _plain_value(value)
        else:
            array, kind = self._jax_array(value)
        leaf = ArrayLeaf(path, kind)
        self.arrays[leaf] = array
        return leaf

    def _jax_array(self, value: Any) -> tuple[Any, ArrayType]:
        from ckptfs._runtime import devices

        if not devices.is_jax_array(value):
            raise TypeError(
                f"a value of type {type(value).__name__}. Leaves may be arrays, PRNG keys, "
                "numbers, str, bytes or None"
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

    def _stored_type(self, array: StoredArray) -> ArrayType:
        source = array._leaf.type
        if (kind := self._types.get((source, array.dtype))) is None:
            metadata = self._metadata(array.shape, array.dtype, array.shape)
            metadata = replace(metadata, chunks=self._chunks_of_stored(array))
            if self._encoding.compressed is None:
                metadata = replace(metadata, compressed=source.metadata.compressed)
            kind = self._types[source, array.dtype] = replace(source, metadata=metadata)
        return kind

    def _chunks_of_stored(self, array: StoredArray) -> Shape:
        """Each further cut decodes a stored chunk once more, so there are as few as can be."""
        most = max(self._encoding.memory_budget // 8, CHUNK_BYTES)  # A writer holds several.
        most = min(most, self._encoding.most_chunk_bytes or most)
        if math.prod(array.chunks) * array.dtype.itemsize <= most:
            return array.chunks
        filled = tuple(map(min, array.chunks, array.shape))
        return grid.chunk_shape(array.shape, filled, array.dtype.itemsize, most, most)

    def _metadata(self, shape: Shape, dtype: dtypes.DType, shard: Shape) -> ArrayMetadata:
        stored = dtypes.storable(dtype)
        if stored is None or len(shape) > limits.MAX_RANK:
            raise TypeError(f"a {len(shape)}-dimensional array of dtype {dtype}")
        sizes = self._encoding.chunk_bytes, self._encoding.most_chunk_bytes
        chunks = grid.chunk_shape(shape, shard, stored.itemsize, *sizes)
        return ArrayMetadata(shape, stored.name, chunks, compressed=bool(self._encoding.compressed))


def _plain_value(value: Any) -> Any:
    if value is None or (
        isinstance(value, np.generic) and dtypes.storable(value.dtype) is not None
    ):
        return value
    for kind in VALUE_TYPES:
        if isinstance(value, kind) and not isinstance(value, enum.Enum):
            return value if type(value) is kind else kind(value)
    raise TypeError(f"a value of type {type(value).__name__}")


def _sorted_by_key(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    try:
        return sorted(pairs, key=lambda pair: pair[0])
    except TypeError:
        return sorted(pairs, key=lambda pair: repr(pair[0]))


class Dealer:
    """Spreads replicated chunks over the processes that hold them. All reach the same answer."""

    def __init__(self, process: int | None) -> None:
        self.process = process
        self._dealt: collections.Counter[tuple[tuple[int, ...], int]] = collections.Counter()

    def share(self, leaf: ArrayLeaf, region: Region, holders: tuple[int, ...]) -> list[Chunk]:
        """This process's chunks of one shard."""
        metadata = leaf.type.metadata
        if metadata.chunk_count == 1:
            chunks = [Chunk(leaf, (0,) * len(metadata.shape), leaf.first_chunk)]
        else:
            chunks = [
                Chunk(leaf, position, leaf.first_chunk + metadata.chunk_number(position))
                for position in grid.chunks_touching(region, metadata.chunks)
            ]
        if self.process is None or len(holders) < 2:
            return chunks
        # Taking turns within each size class keeps alternating kernels and biases balanced.
        deck = holders, metadata.chunk_bytes.bit_length()
        first = (holders.index(self.process) - self._dealt[deck]) % len(holders)
        self._dealt[deck] += len(chunks)
        return chunks[first :: len(holders)]


def _add_whole(gathered: Gathered, leaf: ArrayLeaf, array: Any) -> None:
    region = leaf.type.metadata.region
    chunks = Dealer(None).share(leaf, region, ())
    gathered.chunks += chunks
    is_stored = isinstance(array, StoredArray)
    _add_values(gathered.values, chunks, array, region, StoredPart if is_stored else None)
    if not is_stored:
        gathered.values.mutable += [chunk.row for chunk in chunks]


def _add_shards(gathered: Gathered, leaf: ArrayLeaf, array: Any, dealer: Dealer) -> None:
    from ckptfs._runtime import devices

    chunks = gathered.chunks
    if dealer.process is not None:
        if not array.is_fully_addressable:
            gathered.spanning.append(leaf.first_chunk)
        elif dealer.process and leaf.type.metadata.chunk_count:
            chunks = gathered.host_local[leaf.first_chunk] = []
    shards = devices.local_shards(array.sharding, array.shape, devices.process_index())
    for shard, values in zip(shards, devices.shard_values(array, shards), strict=True):
        mine = dealer.share(leaf, shard.region, shard.holders)
        chunks += mine
        lazy = None if isinstance(values, np.ndarray) else DevicePart
        _add_values(gathered.values, mine, values, shard.region, lazy)


def _add_values(
    values: Values,
    chunks: Sequence[Chunk],
    array: Any,
    region: Region,
    lazy: Callable[[Any, Region], Any] | None,
) -> None:
    """Notes where each chunk is in `array`, which holds `region` of its leaf."""
    for leaf, position, row in chunks:
        metadata = leaf.type.metadata
        if lazy is None and metadata.chunks == array.shape:
            values.parts[row] = array
            continue
        spans = tuple(_relative(metadata.chunk_region(position), region))
        slices = (*(slice(span.start, span.stop) for span in spans), ...)
        values.parts[row] = lazy(array, spans) if lazy else array[slices]


def _relative(inner: Region, outer: Region) -> Iterator[range]:
    for span, frame in zip(inner, outer, strict=True):
        yield range(span.start - frame.start, span.stop - frame.start)
