"""The one path from stored chunks to values, for `load`, slicing, `copy` and `verify`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ckptfs._chunks.decoding import Destination
from ckptfs._chunks.memory import allocate
from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET, ChunkReader, Job, job_for, plan_jobs
from ckptfs._chunks.stored import StoredTree
from ckptfs._formats.base import Source
from ckptfs._model import dtypes, grid
from ckptfs._model.dtypes import Array
from ckptfs._model.grid import Region
from ckptfs._model.tree import ArrayLeaf
from ckptfs._reading.ref import ArrayRef
from ckptfs._storage.folder import Folder
from ckptfs.errors import CorruptCheckpointError

_JOBS_AT_ONCE = 20_000


def read_regions(
    wanted: Sequence[tuple[ArrayRef, Region]],
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    advance: Callable[[int], None] = lambda nbytes: None,
) -> list[Array]:
    """Reads many regions at once, so that each chunk is fetched once and requests are merged."""
    shapes = [(tuple(map(len, r)), ref.casts[0] if ref.casts else ref.dtype) for ref, r in wanted]
    outs = allocate(shapes, wanted[0][0].tree.folder) if wanted else []
    destinations: dict[ArrayLeaf, tuple[ArrayRef, list[Destination]]] = {}
    for (ref, region), out in zip(wanted, outs, strict=True):
        destinations.setdefault(ref.leaf, (ref, []))[1].append(Destination(region, out))
    jobs: dict[Source, dict[Folder, list[Job]]] = {}
    for (source, tree, leaf, _), each in destinations.values():
        jobs.setdefault(source, {}).setdefault(tree.folder, []).extend(plan_jobs(tree, leaf, each))
    for source, by_folder in jobs.items():
        with source.unchanged():
            for folder, batch in by_folder.items():
                ChunkReader(folder, memory_budget, advance).run(batch)
    for number, (ref, _) in enumerate(wanted):
        for dtype in ref.casts[1:]:
            values, outs[number] = outs[number], np.empty_like(outs[number], dtype)
            dtypes.assign(outs[number], values)
    return outs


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
