"""Grouping work by its size in bytes."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Consecutive items of at most `most` bytes in all. A larger one is a batch by itself."""
    batch: list[T] = []
    nbytes = 0
    for item in items:
        size = size_of(item)
        if batch and nbytes + size > most:
            yield batch
            batch, nbytes = [], 0
        batch.append(item)
        nbytes += size
    if batch:
        yield batch
