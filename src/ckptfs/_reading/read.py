"""The one path from stored chunks to values, for `load`, lazy arrays, `copy` and `verify`.

Stored values land in their final buffers, however they were rearranged. Computed arrays are made in
rounds, each with as many blocks as its scratch memory allows. A chunk is fetched once: it then also
serves every final buffer that wants it, and is kept for later rounds while the budget has room.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ckptfs._chunks.decoding import Destination, scatter
from ckptfs._chunks.jobs import Job, job_for, plan_jobs
from ckptfs._chunks.memory import allocate
from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET, ChunkReader
from ckptfs._chunks.stored import StoredTree
from ckptfs._formats.base import Source
from ckptfs._model import grid
from ckptfs._model.dtypes import Array
from ckptfs._model.grid import Region
from ckptfs._model.tree import ArrayLeaf
from ckptfs._reading.blocks import Block, ChunkId, cut, resolve
from ckptfs._reading.ref import ArrayRef, Computed, Piece, StoredRef
from ckptfs._storage.folder import Folder
from ckptfs.errors import CorruptCheckpointError

_JOBS_AT_ONCE = 20_000
_LEAST_SCRATCH_BYTES = 4096

_Advance: TypeAlias = Callable[[int], None]
_Wanting: TypeAlias = tuple[StoredRef, list[Destination]]


def read_regions(
    wanted: Iterable[tuple[ArrayRef, Region]],
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    advance: _Advance = lambda nbytes: None,
) -> list[Array]:
    """Reads many regions at once, so that each chunk is fetched once and requests are merged."""
    # With thousands of arrays, each small object that lives on costs garbage collections.
    shape_of = functools.cache(lambda region, dtype: (grid.shape_of(region), dtype))
    refs, regions, shapes = [], [], []
    for ref, region in wanted:
        refs.append(ref)
        regions.append(region)
        shapes.append(shape_of(region, ref.dtype))
    outs = allocate(shapes, refs[0].where) if refs else []
    final, tasks = _Landings(), []
    most_scratch = max(memory_budget // 2, _LEAST_SCRATCH_BYTES)
    for ref, region, out in zip(refs, regions, outs, strict=True):
        if type(ref) is StoredRef:
            final.add(ref, region, out)
            continue
        for piece in resolve(Piece(ref, region), out.dtype):
            if isinstance(piece.ref, StoredRef):
                final.add(piece.ref, piece.region, piece.view(out))
            else:
                tasks += [_Task(b, list(b.chunks()), out) for b in cut(piece, most_scratch)]
    if tasks:
        final = _compute(_rounds(tasks, most_scratch), final, memory_budget, advance)
    final.fetch(memory_budget, advance)
    return outs


def read_whole(refs: Sequence[ArrayRef]) -> list[Array]:
    return read_regions([(ref, ref.metadata.region) for ref in refs])


class _Landings:
    """The buffers that wait for stored values."""

    def __init__(self, wanting: Iterable[_Wanting] = ()) -> None:
        self._by_leaf: dict[ArrayLeaf, _Wanting] = {}
        for ref, destinations in wanting:
            self._by_leaf.setdefault(ref.leaf, (ref, []))[1].extend(destinations)

    def add(self, ref: StoredRef, region: Region, out: Array) -> None:
        self._by_leaf.setdefault(ref.leaf, (ref, []))[1].append(Destination(region, out))

    def prepare(self, piece: Piece, buffer: Array) -> Iterator[Callable[[], None]]:
        """Allocates a piece's scratch, and yields what to call, in order, once that has landed."""
        ref, region, view = piece
        if isinstance(ref, StoredRef):
            self.add(ref, region, view(buffer))
        elif isinstance(ref, Computed):
            needs = ref.needs(region)
            inputs = allocate([(shape, dtype) for shape, dtype, _ in needs], "a lazy array")
            for need, scratch in zip(needs, inputs, strict=True):
                for part in need.pieces:
                    for end in resolve(part, need.dtype):
                        yield from self.prepare(end, scratch)
            yield functools.partial(ref.compute, region, inputs, view(buffer))

    def by_chunk(self) -> dict[ChunkId, _Wanting]:
        """The same, cut where the chunks end."""
        found: dict[ChunkId, _Wanting] = {}
        for ref, destinations in self._by_leaf.values():
            chunks = ref.metadata.chunks
            for region, out in destinations:
                for position in grid.chunks_touching(region, chunks):
                    if met := grid.overlap(region, ref.metadata.chunk_start(position), chunks):
                        part = Destination(grid.within(region, met[1]), out[met[1]])
                        found.setdefault((ref.leaf, position), (ref, []))[1].append(part)
        return found

    def fetch(self, memory_budget: int, advance: _Advance) -> None:
        jobs: dict[tuple[Source, Folder], list[Job]] = {}
        for ref, destinations in self._by_leaf.values():
            batch = jobs.setdefault((ref.source, ref.tree.folder), [])
            batch += plan_jobs(ref.tree, ref.leaf, destinations)
        for (source, folder), batch in jobs.items():
            with source.unchanged():
                ChunkReader(folder, memory_budget, advance).run(batch)


class _Task(NamedTuple):
    block: Block
    chunks: list[ChunkId]
    out: Array


def _rounds(tasks: list[_Task], most_bytes: int) -> list[list[_Task]]:
    """Puts blocks that need the same chunks next to each other, and then deals them out."""
    ranks: dict[ArrayLeaf, int] = {}

    def first_chunk(task: _Task) -> tuple[int, ...]:
        ranked = ((ranks.setdefault(leaf, len(ranks)), *at) for leaf, at in task.chunks)
        return min(ranked, default=())

    rounds, room = list[list[_Task]](), -1
    for task in sorted(tasks, key=first_chunk):
        if task.block.scratch_bytes > room:
            rounds.append([])
            room = most_bytes
        rounds[-1].append(task)
        room -= task.block.scratch_bytes
    return rounds


def _compute(
    rounds: list[list[_Task]], final: _Landings, memory_budget: int, advance: _Advance
) -> _Landings:
    """Runs the rounds. Returns those of the `final` buffers that they did not serve on the way."""
    unserved = final.by_chunk()
    last_round = {chunk: n for n, tasks in enumerate(rounds) for t in tasks for chunk in t.chunks}
    kept: dict[ChunkId, Array] = {}

    def run(number: int, tasks: list[_Task]) -> None:
        scratch = _Landings()
        steps = [step for task in tasks for step in scratch.prepare(task.block.piece, task.out)]
        wanted = scratch.by_chunk()
        for chunk in wanted.keys() & kept.keys():
            ref, destinations = wanted.pop(chunk)
            scatter(kept[chunk], ref.metadata.chunk_start(chunk[1]), destinations)
            if last_round[chunk] == number:
                del kept[chunk]
        held = sum(values.nbytes for values in kept.values())
        for chunk, (ref, destinations) in wanted.items():
            destinations += unserved.pop(chunk, (ref, []))[1]
            if last_round[chunk] > number and held + ref.metadata.chunk_bytes <= memory_budget // 4:
                region = ref.metadata.chunk_region(chunk[1])
                kept[chunk] = np.empty(grid.shape_of(region), ref.dtype)
                destinations.append(Destination(region, kept[chunk]))
                held += kept[chunk].nbytes
        held += sum(task.block.scratch_bytes for task in tasks)
        _Landings(wanted.values()).fetch(max(memory_budget - held, memory_budget // 4), advance)
        for step in steps:
            step()

    for number, tasks in enumerate(rounds):
        run(number, tasks)  # A function, so that one round's scratch is gone before the next.
    return _Landings(unserved.values())


def find_damage(
    tree: StoredTree, leaves: Iterable[ArrayLeaf], budget: int, advance: Callable[[int], None]
) -> Iterator[tuple[ArrayLeaf, str, CorruptCheckpointError]]:
    """Reads every chunk and keeps none. Yields each fault, with its leaf and any file."""
    found: list[tuple[ArrayLeaf, str, CorruptCheckpointError]] = []

    def all_jobs() -> Iterator[Job]:
        for leaf in leaves:
            metadata = leaf.type.metadata
            try:
                for position in grid.chunks_touching(metadata.region, metadata.chunks):
                    yield job_for(tree, leaf, position, ())
            except CorruptCheckpointError as error:
                found.append((leaf, "", error))

    def note(job: Job, error: CorruptCheckpointError) -> None:
        found.append((job.leaf, job.file, error))

    reader, jobs = ChunkReader(tree.folder, budget, advance, note), all_jobs()
    while (batch := list(itertools.islice(jobs, _JOBS_AT_ONCE))) or found:
        reader.run(batch)
        yield from found
        found.clear()
