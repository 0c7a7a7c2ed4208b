"""A tree together with the places of its chunks: what any format hands to the reader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptfs._model.grid import Shape
from ckptfs._model.tree import ArrayLeaf, Layout, Node
from ckptfs._storage.folder import Folder


class Extent(NamedTuple):
    """Where stored bytes are: a range of a file, a whole file (no length), or already at hand."""

    file: str
    offset: int = 0
    length: int | None = None
    crc: int | None = None
    inline: bytes | None = None


@dataclass(frozen=True, eq=False)
class StoredTree:
    folder: Folder
    root: Node
    find_chunk: Callable[[ArrayLeaf, Shape], Extent | None] = lambda leaf, position: None
    """By its position in the grid; None if the index has no such chunk."""
    layout: Layout = Layout.OCDBT
    find_runs: Callable[[ArrayLeaf], Sequence[Extent]] = lambda leaf: ()
    """For a flat array, in place of `find_chunk`: the ranges that hold its bytes, in order."""
