"""The engine's lazy array."""

from __future__ import annotations

import math
from typing import NamedTuple

from ckptfs._chunks.stored import Extent, StoredTree
from ckptfs._formats.base import Source
from ckptfs._model.dtypes import Array, DType
from ckptfs._model.grid import Shape
from ckptfs._model.tree import ArrayLeaf, ArrayType, Path, PyTree, map_leaves
from ckptfs._model.zarr_metadata import ArrayMetadata


class ArrayRef(NamedTuple):
    """An array in an opened checkpoint, of which nothing has been read."""

    source: Source
    tree: StoredTree
    leaf: ArrayLeaf
    casts: tuple[DType, ...] = ()
    """All of them in order, since each may round."""

    @property
    def metadata(self) -> ArrayMetadata:
        return self.leaf.type.metadata

    @property
    def shape(self) -> Shape:
        return self.leaf.type.metadata.shape

    @property
    def dtype(self) -> DType:
        return self.casts[-1] if self.casts else self.leaf.type.metadata.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * (self.dtype.itemsize if self.casts else self.metadata.itemsize)

    def astype(self, dtype: DType) -> ArrayRef:
        return self if dtype == self.dtype else self._replace(casts=(*self.casts, dtype))


class Lazy:
    """What the public `StoredArray` derives from, so that the engine can know one."""

    def __init__(self, ref: ArrayRef) -> None:
        self._ref = ref


def ref_of(array: Lazy) -> ArrayRef:
    return array._ref


def with_arrays(
    source: Source, tree: StoredTree, cls: type[Lazy] = Lazy, *, plain: bool = True
) -> PyTree:
    """A copy of a stored tree, with a `cls` for each array."""

    def wrap(leaf: object) -> object:
        return cls(ArrayRef(source, tree, leaf)) if type(leaf) is ArrayLeaf else leaf

    return map_leaves(wrap, tree.root, plain=plain)


def scalar_ref(source: Source, path: Path, value: Array) -> ArrayRef:
    """A number that is stored in the tree itself, as a 0-d array."""
    leaf = ArrayLeaf(path, ArrayType(ArrayMetadata((), value.dtype.name, (), checksummed=False)))
    extent = Extent("", 0, value.nbytes, inline=value.tobytes())
    return ArrayRef(source, StoredTree(source.folder, leaf, lambda *_: extent), leaf)
