"""Reading the whole index of an OCDBT store."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptfs._chunks.stored import Extent
from ckptfs._commit.names import MANIFEST
from ckptfs._formats.orbax.ocdbt.wire import MANIFEST_MAGIC, NODE_MAGIC, Cursor
from ckptfs._model.documents import parsing
from ckptfs._model.limits import INDEX_BYTES_PER_LEAF, Allowance
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import is_key
from ckptfs.errors import CorruptCheckpointError, NotFoundError, OutOfRangeError


class _Node(NamedTuple):
    extent: Extent
    height: int
    base: str
    key_prefix: bytes


def read_index(folder: Folder, leaves: int = 0) -> dict[bytes, Extent]:
    """Maps each key of the current version to its value. Takes one round of reads a level.

    `leaves` is how many arrays other metadata declares, which makes a larger index credible.
    """
    allowance = Allowance()
    allowance.left += leaves * INDEX_BYTES_PER_LEAF
    with parsing(folder / MANIFEST):
        manifest = read_extent(folder, Extent(MANIFEST))
        level = _roots(Cursor(manifest, MANIFEST_MAGIC, allowance))
    index: dict[bytes, Extent] = {}
    visited: list[Extent] = []
    while level:
        visited += (node.extent for node in level)
        _refuse_overlap(folder, visited, "an index node")
        nodes, level = level, []
        for first in range(0, len(nodes), folder.workers):
            batch = nodes[first : first + folder.workers]
            contents = folder.map(lambda node: read_extent(folder, node.extent), batch)
            for node, stored in zip(batch, contents, strict=True):
                with parsing(f"the index node in {folder / node.extent.file}"):
                    cursor = Cursor(stored, NODE_MAGIC, allowance)
                    if cursor.take(1)[0] != node.height:
                        raise ValueError("its height is not the one its parent gives")
                    if node.height:
                        level += _interior(cursor, node, allowance)
                    else:
                        _add_leaf(index, cursor, node, allowance)
    _refuse_overlap(folder, (e for e in index.values() if e.inline is None), "a value")
    return index


def _refuse_overlap(folder: Folder, extents: Iterable[Extent], what: str) -> None:
    """Bytes that count many times over would let a small file ask for any amount of work."""
    for one, following in itertools.pairwise(sorted(extents)):
        if one.file == following.file and one.offset + (one.length or 0) > following.offset:
            raise CorruptCheckpointError(f"{folder / one.file}: {what} is used twice")


def read_extent(folder: Folder, extent: Extent) -> bytes:
    if extent.inline is not None:
        return extent.inline
    try:
        return folder.read(extent.file, extent.offset, extent.length)
    except NotFoundError as error:
        raise CorruptCheckpointError(f"{folder / extent.file} is missing") from error
    except OutOfRangeError as error:
        raise CorruptCheckpointError(f"{folder / extent.file} is truncated") from error


def _roots(cursor: Cursor) -> list[_Node]:
    cursor.take(16)  # The store's id.
    if cursor.varint() != 0:
        raise ValueError("numbered manifests are not supported")
    cursor.column(2)  # Size limits and the version tree's arity concern only writers.
    cursor.take(1)
    if cursor.varint():
        cursor.take(4)  # The compression level.
    files = cursor.file_table("")
    count = cursor.count()
    cursor.column(count)
    height = cursor.take(count)[-1]
    file, offset, length = (cursor.column(count)[-1] for _ in range(3))
    path, base = files[file]
    return [_Node(_extent(_inside(path), offset, length), height, base, b"")] if path else []


def _interior(cursor: Cursor, node: _Node, allowance: Allowance) -> Iterator[_Node]:
    files = _file_table(cursor, node)
    count = cursor.count()
    shared, lengths = cursor.column(max(0, count - 1)), cursor.column(count)
    common = cursor.column(count)
    keys = cursor.prefixed(shared, lengths)
    allowance.spend(count * len(node.key_prefix))
    places = (cursor.column(count) for _ in range(3))
    for key, keep, file, offset, length in zip(keys, common, *places, strict=True):
        path, base = files[file]
        prefix = node.key_prefix + key[:keep]
        yield _Node(_extent(path, offset, length), node.height - 1, base, prefix)


def _add_leaf(
    index: dict[bytes, Extent], cursor: Cursor, node: _Node, allowance: Allowance
) -> None:
    files = _file_table(cursor, node)
    count = cursor.count()
    keys = cursor.prefixed(cursor.column(max(0, count - 1)), cursor.column(count))
    allowance.spend(count * len(node.key_prefix))
    lengths, kinds = cursor.column(count), cursor.column(count)
    if max(kinds, default=0) > 1:
        raise ValueError("a value has an unknown kind")
    places = zip(cursor.column(sum(kinds)), cursor.column(sum(kinds)), strict=True)
    for key, length, is_indirect in zip(keys, lengths, kinds, strict=True):
        if is_indirect:
            file, offset = next(places)
            extent = _extent(files[file][0], offset, length)
        else:
            extent = Extent(node.extent.file, 0, length, None, cursor.take(length))
        if index.setdefault(node.key_prefix + key, extent) is not extent:
            raise ValueError("a key appears twice")


def _file_table(cursor: Cursor, node: _Node) -> list[tuple[str, str]]:
    return [(_inside(path), base) for path, base in cursor.file_table(node.base)]


def _inside(path: str) -> str:
    if not is_key(path):
        raise ValueError(f"it refers to {path[:200]!r}, which is outside the checkpoint")
    return path


def _extent(path: str, offset: int, length: int) -> Extent:
    if offset + length >= 1 << 62:
        raise ValueError("it refers to an impossible offset")
    return Extent(path, offset, length)
