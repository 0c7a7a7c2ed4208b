"""Which chunks of a tree this process writes, and where their values are.

Every process works this out alone, from the shardings, and all must reach the same answer: each
chunk goes to exactly one of the processes that hold it.
"""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ckptfs._chunks.writer import Chunk
from ckptfs._model import grid
from ckptfs._model.grid import Region
from ckptfs._model.tree import ArrayLeaf, PyTree
from ckptfs._reading.ref import ArrayRef
from ckptfs._writing.staging import DevicePart, Part, StoredPart, Values


@dataclass(frozen=True)
class Share:
    values: Values
    certain: Sequence[Chunk]
    host_local: Mapping[int, Sequence[Chunk]]
    """On other processes than the first: chunks, by first row, that the first may have as well."""
    spanning: Sequence[int]
    """The first rows of the arrays that this process does not hold whole."""

    def chunks(self, spanning_on_first: Collection[int]) -> list[Chunk]:
        """What to write, once it is known which arrays the first process lacks parts of."""
        extra = (chunk for row in spanning_on_first for chunk in self.host_local.get(row, ()))
        return [*self.certain, *extra]


def deal(arrays: Mapping[ArrayLeaf, PyTree], process: int | None) -> Share:
    """`process` is None for a save by one process alone."""
    dealer, parts = Dealer(process), dict[int, Part]()
    certain, host_local, spanning, mutable = list[Chunk](), {}, [], list[int]()
    for leaf, array in arrays.items():
        if not isinstance(array, np.ndarray | ArrayRef):
            chunks = _deal_shards(leaf, array, dealer, parts)
            if process is not None and not array.is_fully_addressable:
                spanning.append(leaf.first_chunk)
            elif process and leaf.type.metadata.chunk_count:
                host_local[leaf.first_chunk] = chunks
                continue
            certain += chunks
        elif not process:
            chunks = dealer.share(leaf, leaf.type.metadata.region, ())
            _note_parts(parts, chunks, array, leaf.type.metadata.region)
            certain += chunks
            if isinstance(array, np.ndarray):
                mutable += [chunk.row for chunk in chunks]
    return Share(Values(parts, mutable), certain, host_local, spanning)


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


def _deal_shards(
    leaf: ArrayLeaf, array: PyTree, dealer: Dealer, parts: dict[int, Part]
) -> list[Chunk]:
    from ckptfs._runtime import devices

    chunks = []
    shards = devices.local_shards(array.sharding, array.shape)
    for shard, values in zip(shards, devices.shard_values(array, shards), strict=True):
        mine = dealer.share(leaf, shard.region, shard.holders)
        _note_parts(parts, mine, values, shard.region)
        chunks += mine
    return chunks


def _note_parts(
    parts: dict[int, Part], chunks: Sequence[Chunk], array: PyTree, region: Region
) -> None:
    """Notes where each chunk is in `array`, which holds `region` of its leaf."""
    for leaf, position, row in chunks:
        metadata = leaf.type.metadata
        if isinstance(array, np.ndarray) and metadata.chunks == array.shape:
            parts[row] = array
            continue
        spans = tuple(_relative(metadata.chunk_region(position), region))
        if isinstance(array, np.ndarray):
            slices: PyTree = (*(slice(span.start, span.stop) for span in spans), ...)
            parts[row] = array[slices]
        else:
            parts[row] = (StoredPart if isinstance(array, ArrayRef) else DevicePart)(array, spans)


def _relative(inner: Region, outer: Region) -> Iterator[range]:
    for span, frame in zip(inner, outer, strict=True):
        yield range(span.start - frame.start, span.stop - frame.start)
