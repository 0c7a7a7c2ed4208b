"""Buffers for loaded values."""

import ctypes
import math
import os
from collections.abc import Sequence

import numpy as np

from ckptfs._model.dtypes import Array, DType
from ckptfs._model.grid import Shape
from ckptfs.errors import CheckpointError

_ALIGNMENT = 64  # JAX on the CPU adopts memory so aligned, and copies any other.
# Linux promises memory that it does not have. Windows, which has no sysconf, refuses by itself.
_MACHINE_BYTES = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
)


def allocate(wanted: Sequence[tuple[Shape, DType]], where: object) -> list[Array]:
    """Makes uninitialised arrays, or refuses if together they cannot fit in this machine."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in wanted]
    try:
        if sum(sizes) > _MACHINE_BYTES:
            raise MemoryError
        arrays = []
        for (shape, dtype), nbytes in zip(wanted, sizes, strict=True):
            raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
            address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))  # `raw.ctypes` is slow.
            arrays.append(np.ndarray(shape, dtype, raw, -address % _ALIGNMENT))
    except MemoryError:
        raise CheckpointError(
            f"{where}: loading needs {sum(sizes):,} bytes of memory, more than there is. Load a "
            "subtree, shard it over more processes, or slice it through ckptfs.open"
        ) from None
    return arrays
