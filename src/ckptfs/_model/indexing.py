"""Basic indexing, as numpy has it, in terms of regions."""

import operator
from typing import Any

import numpy as np

from ckptfs._model.grid import Region, Shape


def parse_index(index: Any, shape: Shape) -> tuple[Region, tuple[Any, ...]]:
    """Splits an index into an ascending region to read, and an index into what was read."""
    parts = index if isinstance(index, tuple) else (index,)
    ellipses = sum(part is ... for part in parts)
    spare = len(shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    region: list[range] = []
    finish: list[Any] = []
    for part in parts:
        if part is ... or part is None:
            region += map(range, shape[len(region) : len(region) + spare] if part is ... else ())
            finish.append(part)
        elif isinstance(part, slice):
            span = range(shape[len(region)])[part]
            region.append(span if span.step > 0 else span[::-1])
            finish.append(slice(None, None, 1 if span.step > 0 else -1))
        elif isinstance(part, bool | np.bool_) or np.ndim(part):
            raise IndexError("a StoredArray takes only integers, slices, ... and None")
        else:
            position, length = operator.index(part), shape[len(region)]
            if not -length <= position < length:
                raise IndexError(f"index {position} is outside axis {len(region)} of {shape}")
            region.append(range(position % length, position % length + 1))
            finish.append(0)
    return (*region, *map(range, shape[len(region) :])), tuple(finish)
