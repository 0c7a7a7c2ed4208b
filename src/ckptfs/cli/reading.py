"""Opening what a command names, and going through its arrays in bounded memory."""

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from ckptfs._chunks.reader import check_budget
from ckptfs._model import grid
from ckptfs._model.dtypes import Array
from ckptfs._model.grid import Region, Shape
from ckptfs._progress import reporting
from ckptfs._reading.opened import Opened
from ckptfs._reading.read import read_regions
from ckptfs._reading.ref import ArrayRef
from ckptfs._storage.location import located
from ckptfs.cli.output import complain


@contextlib.contextmanager
def opened(where: str, options: argparse.Namespace) -> Iterator[Opened]:
    with located(where) as location:
        checkpoint = Opened(location, options.item, options.allow_unmarked)
        for item in checkpoint.unreadable_items:
            place = checkpoint.location / item
            complain("warning", f"skipping {place}, which is no tree or JSON, or is missing")
        yield checkpoint


def scan(
    groups: Sequence[Sequence[ArrayRef]],
    visit: Callable[[int, list[Array]], object],
    memory_budget: int,
    label: str,
) -> None:
    """Calls `visit` with a group's number and the same block of each of its arrays.

    The arrays of a group have one shape. Small blocks are read together, to save round trips.
    """
    check_budget(memory_budget)
    block_bytes = max(memory_budget // 2, 4096)  # The other half is the reader's.
    batch: list[tuple[int, Region]] = []
    held = 0

    def flush() -> None:
        wanted = [(array, region) for number, region in batch for array in groups[number]]
        values = iter(read_regions(wanted, block_bytes))
        for number, _ in batch:
            visit(number, [next(values) for _ in groups[number]])
        advance(held)

    total = sum(array.nbytes for group in groups for array in group)
    with reporting(True, total, label) as advance:
        for number, group in enumerate(groups):
            itemsize = sum(array.dtype.itemsize for array in group)
            chunks = tuple(map(max, zip(*(array.metadata.chunks for array in group), strict=True)))
            for region in blocks(group[0].shape, chunks, block_bytes // itemsize):
                nbytes = math.prod(map(len, region)) * itemsize
                if held + nbytes > block_bytes:
                    flush()
                    batch, held = [], 0
                batch.append((number, region))
                held += nbytes
        flush()


def blocks(shape: Shape, chunks: Shape, most: int) -> Iterator[Region]:
    """Covers an array with regions of at most `most` elements, of whole chunks where they fit."""
    if 0 in shape:
        return
    counts = tuple(-(-length // size) for length, size in zip(shape, chunks, strict=True))
    most_chunks = max(1, most // math.prod(chunks))
    for first, count in grid.slabs((0,) * len(shape), counts, 1, most_chunks):
        start = tuple(index * size for index, size in zip(first, chunks, strict=True))
        lengths = zip(count, chunks, shape, start, strict=True)
        box = tuple(min(n * size, end - low) for n, size, end, low in lengths)
        for corner, size in grid.slabs(start, box, 1, most):
            yield tuple(range(low, low + n) for low, n in zip(corner, size, strict=True))
