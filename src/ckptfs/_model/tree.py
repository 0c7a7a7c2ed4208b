"""A stored tree: plain containers whose leaves are Python values or `ArrayLeaf`s."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ckptfs._model.grid import Shape
from ckptfs._model.zarr_metadata import ArrayMetadata
from ckptfs._storage.folder import Folder

Path: TypeAlias = tuple[Any, ...]


class Fields(dict[Any, Any]):
    """A node of some other class, by key. It loads as a dict; only Orbax's files tell it apart."""


class Positions(dict[Any, Any]):
    """A node of some other class whose children are numbered."""


@dataclass(frozen=True, eq=False)
class ArrayType:
    """All that is known of an array but its name and values. Alike leaves share one."""

    metadata: ArrayMetadata
    """For a PRNG key, that of its key data."""
    is_jax: bool = False
    sharding: str | None = None
    """As Orbax's JSON."""
    key_impl: str | None = None
    committed: bool = True
    weak_type: bool = False


@dataclass(slots=True, eq=False)
class ArrayLeaf:
    path: Path
    type: ArrayType
    name: str = ""
    """The prefix of its zarr keys."""
    first_chunk: int = 0
    """Its first row in the table of chunks, in a checkpoint that has one."""


class Extent(NamedTuple):
    """Where stored bytes are: a range of a file, a whole file (no length), or already at hand."""

    file: str
    offset: int = 0
    length: int | None = None
    crc: int | None = None
    inline: bytes | None = None


@dataclass(frozen=True)
class StoredTree:
    folder: Folder
    root: Any
    locate: Callable[[ArrayLeaf, Shape], Extent | None]
    """Finds a chunk by its grid position; None if the index has no such chunk."""
    layout: str


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys and values, or None for a leaf."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else None


def leaves(node: Any, path: Path = (), *, empty: bool = False) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, None included; with `empty`, empty containers too."""
    below = children(node)
    if below is None or (empty and not node):
        yield path, node
    else:
        for key, child in below:
            yield from leaves(child, (*path, key), empty=empty)


def arrays(node: Any) -> list[ArrayLeaf]:
    return [leaf for _, leaf in leaves(node) if isinstance(leaf, ArrayLeaf)]


def map_leaves(function: Callable[[Any], Any], node: Any, *, plain: bool = True) -> Any:
    """Copies a tree with each leaf replaced. With `plain`, every kind of dict becomes a dict."""
    if isinstance(node, dict):
        mapped = {key: map_leaves(function, child, plain=plain) for key, child in node.items()}
        return mapped if plain else type(node)(mapped)
    if isinstance(node, list | tuple):
        return type(node)([map_leaves(function, child, plain=plain) for child in node])
    return function(node)


def describe(path: Path) -> str:
    """A path for messages: quoted, so that no stored text acts on a terminal."""
    return repr("/".join(map(str, path))) if path else "at the root"
