"""Building, in one go, the index of an OCDBT store over data files that are already written."""

import os
import struct
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckptfs._formats.orbax.ocdbt.wire import MANIFEST_MAGIC, NODE_MAGIC, file_table, varints, wrap
from ckptfs._model.dtypes import Array

_ENTRIES_PER_NODE = 4096
_MAX_INLINE_BYTES = 4096
_MAX_NODE_BYTES = 100_000_000
_VERSION_TREE_ARITY_LOG2 = 4


class _Subtree(NamedTuple):
    first_key: bytes
    offset: int
    length: int
    keys: int
    tree_bytes: int
    value_bytes: int


def build_index(
    keys: Sequence[bytes],
    places: Array,
    files: Sequence[str],
    inline: Mapping[bytes, bytes],
    index_name: str,
    entries_per_node: int = _ENTRIES_PER_NODE,
) -> tuple[bytes, bytes]:
    """Returns the file of B-tree nodes, to be stored as `index_name`, and the manifest.

    `places` has the fields `file` (a position in `files`), `offset` and `length` for each of
    `keys`. The values in `inline` are stored in the nodes themselves.
    """
    every_key, values = [*keys, *inline], list(inline.values())
    order = sorted(range(len(every_key)), key=every_key.__getitem__)
    nodes = bytearray()

    def add(body: bytes, first_key: bytes, count: int, below: int, value_bytes: int) -> _Subtree:
        node = wrap(NODE_MAGIC, body)
        nodes.extend(node)
        offset = len(nodes) - len(node)
        return _Subtree(first_key, offset, len(node), count, below + len(node), value_bytes)

    level = []
    for first in range(0, len(order), entries_per_node):
        members = order[first : first + entries_per_node]
        positions = np.array(members)
        is_indirect = positions < len(keys)
        indirect = places[positions[is_indirect]]
        small = [values[position] for position in (positions[~is_indirect] - len(keys)).tolist()]
        names = [every_key[member] for member in members]
        body = _leaf(names, is_indirect, indirect, small, files)
        level.append(add(body, names[0], len(names), 0, int(indirect["length"].sum())))

    height = 0
    while len(level) > 1:
        height += 1
        below, level = level, []
        for first in range(0, len(below), entries_per_node):
            group = below[first : first + entries_per_node]
            _, _, _, *totals = zip(*group, strict=True)
            body = _interior(height, group, index_name)
            level.append(add(body, group[0].first_key, *map(sum, totals)))
    return bytes(nodes), _manifest(level[0] if level else None, height, index_name)


def _key_lengths(keys: Sequence[bytes]) -> bytes:
    # Sharing no prefixes keeps this fast; compression removes the repeats.
    return varints([len(keys)], np.zeros(len(keys) - 1), list(map(len, keys)))


def _leaf(
    keys: list[bytes], is_indirect: Array, indirect: Array, small: list[bytes], files: Sequence[str]
) -> bytes:
    used, file_ids = np.unique(indirect["file"], return_inverse=True)
    lengths = np.empty(len(keys), np.uint64)
    lengths[is_indirect] = indirect["length"]
    lengths[~is_indirect] = list(map(len, small))
    table = file_table([files[file] for file in used.tolist()])
    columns = varints(lengths, is_indirect, file_ids, indirect["offset"])
    return b"".join([b"\0", table, _key_lengths(keys), *keys, columns, *small])


def _interior(height: int, children: list[_Subtree], index_name: str) -> bytes:
    keys, *columns = zip(*children, strict=True)
    zeros = [0] * len(children)  # For the common prefixes, and again for the file ids.
    head = [bytes([height]), file_table([index_name]), _key_lengths(keys), varints(zeros)]
    return b"".join([*head, *keys, varints(zeros, *columns)])


def _manifest(root: _Subtree | None, height: int, index_name: str) -> bytes:
    limits = varints([0, _MAX_INLINE_BYTES, _MAX_NODE_BYTES])
    config = os.urandom(16) + limits + struct.pack("<BBi", _VERSION_TREE_ARITY_LOG2, 1, 0)
    nowhere = 2**64 - 1
    _, *place = root or _Subtree(b"", nowhere, nowhere, 0, 0, 0)
    version = varints([1, 1]) + bytes([height]) + varints([0], place)
    no_older_versions = b"\0"
    table = file_table([index_name if root else ""])
    body = config + table + version + struct.pack("<Q", time.time_ns()) + no_older_versions
    return wrap(MANIFEST_MAGIC, body)
