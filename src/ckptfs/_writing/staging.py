"""Bringing chunks' values into host memory just before they are written."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ckptfs._chunks.writer import CHUNK_BYTES, Chunk
from ckptfs._model.dtypes import Array
from ckptfs._model.grid import Region
from ckptfs._reading.blocks import scratch_bytes
from ckptfs._reading.read import read_regions
from ckptfs._reading.ref import ArrayRef
from ckptfs._storage.threads import parallel_map

if TYPE_CHECKING:
    import jax

    from ckptfs._runtime.devices import Transfer

_SNAPSHOT_THREADS = 4
_READ_BUDGET = 3 * CHUNK_BYTES + (1 << 20)


class DevicePart(NamedTuple):
    shard: jax.Array
    region: Region

    @property
    def nbytes(self) -> int:
        return math.prod(map(len, self.region)) * int(self.shard.dtype.itemsize)

    def start(self) -> Transfer:
        from ckptfs._runtime.devices import Transfer

        corner = tuple(span.start for span in self.region)
        return Transfer(self.shard, corner, tuple(map(len, self.region)))


class StoredPart(NamedTuple):
    array: ArrayRef
    region: Region

    @property
    def nbytes(self) -> int:
        return math.prod(map(len, self.region)) * self.array.dtype.itemsize

    @property
    def scratch_bytes(self) -> int:
        return scratch_bytes(self.array, self.region)


Part: TypeAlias = Array | DevicePart | StoredPart


@dataclass(frozen=True)
class Values:
    """Each chunk's values by row: a numpy view, or a part still on a device or in a checkpoint."""

    parts: Mapping[int, Part]
    mutable: Sequence[int] = ()
    """The rows that are views of the user's own numpy arrays."""

    def nbytes(self, chunks: Sequence[Chunk]) -> int:
        return sum(self.parts[chunk.row].nbytes for chunk in chunks)

    def copies(self, compressed: bool) -> int:
        """How many chunks a writer may hold in memory of its own."""
        views = [part for part in self.parts.values() if isinstance(part, np.ndarray)]
        if len(views) < len(self.parts):
            stored = [part for part in self.parts.values() if isinstance(part, StoredPart)]
            largest = max(1, *(part.nbytes for part in self.parts.values()))
            scratch = max((part.scratch_bytes for part in stored), default=0)
            return 3 + compressed + -(-scratch // largest)
        return compressed + (not all(v.flags.c_contiguous and v.dtype.isnative for v in views))

    def snapshot(self) -> Values:
        """Copies whatever the caller could still change or donate."""
        parts = dict(self.parts)

        def copy(rows: Sequence[int]) -> None:
            # One block gets huge pages, and so faults in far faster than many of a chunk's size.
            room = np.empty(sum(self.parts[row].nbytes for row in rows), np.uint8)
            for row, view in zip(rows, self._fetch(rows), strict=True):
                parts[row] = copied = np.ndarray(view.shape, view.dtype, room)
                copied[...] = view
                room = room[view.nbytes :]

        def transfer(rows: Sequence[int]) -> None:
            parts.update(zip(rows, self._fetch(rows), strict=True))

        on_devices = [row for row, part in self.parts.items() if isinstance(part, DevicePart)]
        for keep, rows in ((copy, self.mutable), (transfer, on_devices)):
            lanes = [rows[lane::_SNAPSHOT_THREADS] for lane in range(_SNAPSHOT_THREADS)]
            parallel_map(keep, filter(None, lanes), _SNAPSHOT_THREADS)
        return Values(parts)

    def fetch(self, chunks: Sequence[Chunk]) -> Iterator[Array]:
        return self._fetch([chunk.row for chunk in chunks])

    def _fetch(self, rows: Sequence[int]) -> Iterator[Array]:
        """Works in batches of about a chunk, and keeps the next batch's device copies running."""
        started: collections.deque[list[Array | Transfer | StoredPart]] = collections.deque()
        for batch in self._batches(rows):
            started.append([p.start() if isinstance(p, DevicePart) else p for p in batch])
            if len(started) == 2:
                yield from _finish(started.popleft())
        while started:
            yield from _finish(started.popleft())

    def _batches(self, rows: Sequence[int]) -> Iterator[list[Part]]:
        batch: list[Part] = []
        nbytes = 0
        for row in rows:
            part = self.parts[row]
            if batch and nbytes + part.nbytes > CHUNK_BYTES:
                yield batch
                batch, nbytes = [], 0
            batch.append(part)
            nbytes += part.nbytes
        yield batch


def _finish(batch: list[Array | Transfer | StoredPart]) -> Iterator[Array]:
    stored = [part for part in batch if isinstance(part, StoredPart)]
    # A read gives half of its budget to scratch. The plan has made room for the largest part's.
    scratch = max((part.scratch_bytes for part in stored), default=0)
    loaded = iter(read_regions(stored, max(_READ_BUDGET, 2 * scratch)) if stored else ())
    for part in batch:
        if isinstance(part, np.ndarray):
            yield part
        else:
            yield next(loaded) if isinstance(part, StoredPart) else part.result()
