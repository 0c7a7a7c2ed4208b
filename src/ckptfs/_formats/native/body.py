"""The body of a ckptfs record: a line of JSON for the tree, then a table of chunks.

Loading needs only this. The OCDBT index built beside it says the same to Orbax and TensorStore.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckptfs._chunks.stored import Extent, StoredTree
from ckptfs._chunks.writer import CHUNK_ROW, Chunk, ChunkWriter, Written
from ckptfs._commit import names
from ckptfs._commit.record import Draft, Record
from ckptfs._formats.native.plan import TreePlan
from ckptfs._formats.native.tree_json import decode_tree, encode_tree
from ckptfs._formats.native.views import tree_views
from ckptfs._formats.orbax.ocdbt.writer import build_index
from ckptfs._model import dtypes, grid
from ckptfs._model.documents import expect, expect_count, parsing, to_json
from ckptfs._model.dtypes import Array
from ckptfs._model.limits import Allowance
from ckptfs._model.tree import ArrayLeaf, ArrayType, Layout, Path
from ckptfs._model.zarr_metadata import ArrayMetadata, checked, parse_shape
from ckptfs.errors import ProcessError


def write_chunks(
    plan: TreePlan, writer: ChunkWriter, chunks: Sequence[Chunk], attempt: str, process: int
) -> Written:
    """Writes one process's share of a tree into the files that its layout has."""
    if plan.layout is Layout.ZARR:
        return writer.write_separately(chunks)
    return writer.write_packed(chunks, "d/" + names.attempt_file(attempt, f"{process}.{{}}.data"))


def draft_tree(plan: TreePlan, shares: Sequence[Written], attempt: str) -> Draft:
    """Merges what each process wrote into one tree's record, index and Orbax files."""
    files, table = _merge(plan, shares)
    views, zarr_values = tree_views(plan)
    blobs = {}
    if plan.layout is Layout.ZARR:
        views.update(zarr_values)
    else:
        index = f"d/{names.attempt_file(attempt, 'index')}"
        inline = {key.encode(): value for key, value in zarr_values.items()}
        blobs[index], views[names.MANIFEST] = build_index(
            _chunk_keys(plan), table, list(files), inline, index
        )
    body = to_json(_describe(plan)) + b"\n" + table.tobytes()
    return Draft(data=files, blobs=blobs, views=views, body=body)


def _merge(plan: TreePlan, shares: Sequence[Written]) -> tuple[dict[str, int], Array]:
    rows = np.concatenate([share.rows for share in shares])
    if not np.array_equal(np.sort(rows), np.arange(plan.chunk_count)):
        raise ProcessError("the processes did not write each chunk once; their shardings differ")
    table = np.empty(plan.chunk_count, CHUNK_ROW)
    files: dict[str, int] = {}
    for share in shares:
        table[share.rows] = share.places
        table["file"][share.rows] += len(files)
        files.update(share.files)
    return files, table


def _chunk_keys(plan: TreePlan) -> list[bytes]:
    suffixes: dict[ArrayType, list[bytes]] = {}
    keys: list[bytes] = []
    for leaf in plan.arrays:
        if leaf.type not in suffixes:
            metadata = leaf.type.metadata
            positions = grid.chunks_touching(metadata.region, metadata.chunks)
            suffixes[leaf.type] = [metadata.chunk_key(position).encode() for position in positions]
        prefix = f"{leaf.name}/".encode() if leaf.name else b""
        keys += map(prefix.__add__, suffixes[leaf.type])
    return keys


def _describe(plan: TreePlan) -> dict[str, object]:
    types = {kind: number for number, kind in enumerate(dict.fromkeys(a.type for a in plan.arrays))}
    shardings = {text: n for n, text in enumerate(dict.fromkeys(kind.sharding for kind in types))}
    numbers = {leaf: number for number, leaf in enumerate(plan.arrays)}
    return {
        "layout": plan.layout,
        "shardings": list(shardings),
        "types": [
            {
                "shape": kind.metadata.shape,
                "dtype": kind.metadata.dtype_name,
                "chunks": kind.metadata.chunks,
                "zstd": kind.metadata.compressed,
                "jax": kind.is_jax,
                "sharding": shardings[kind.sharding],
                "key_impl": kind.key_impl,
                "committed": kind.committed,
                "weak_type": kind.weak_type,
            }
            for kind in types
        ],
        "arrays": [(leaf.name, types[leaf.type]) for leaf in plan.arrays],
        "tree": encode_tree(plan.root, numbers.__getitem__),
    }


def read_tree(record: Record) -> StoredTree:
    """Decodes the body of a record that holds a tree."""
    with parsing(record.path):
        split = record.body.index(b"\n")
        fields = json.loads(record.body[:split])
        table = np.frombuffer(record.body, CHUNK_ROW, offset=split + 1)
        types = [_parse_type(kind, fields["shardings"]) for kind in fields["types"]]
        found: list[ArrayLeaf] = []
        rows = 0

        def array(number: int, path: Path) -> ArrayLeaf:
            nonlocal rows
            if number != len(found):
                raise ValueError("arrays are out of order")
            name, kind = fields["arrays"][number]
            found.append(ArrayLeaf(path, types[kind], expect(name, str), rows))
            rows += types[kind].metadata.chunk_count
            return found[-1]

        root = decode_tree(fields["tree"], array, Allowance(split))
        files = list(record.data)
        _check_table(table, rows, list(record.data.values()))
        layout = Layout(fields["layout"])

    def find_chunk(leaf: ArrayLeaf, position: grid.Shape) -> Extent:
        metadata = leaf.type.metadata
        row = leaf.first_chunk + (
            metadata.chunk_number(position) if metadata.chunk_count > 1 else 0
        )
        file, crc, offset, length = table.item(row)
        return Extent(files[file], offset, length, crc)

    return StoredTree(record.folder, root, find_chunk, layout)


def _parse_type(fields: dict[str, Any], shardings: list[Any]) -> ArrayType:
    metadata = ArrayMetadata(
        parse_shape(fields["shape"]),
        dtypes.parse_name(fields["dtype"]),
        parse_shape(fields["chunks"]),
        compressed=expect(fields["zstd"], bool),
    )
    sharding, key_impl = shardings[expect_count(fields["sharding"])], fields["key_impl"]
    return ArrayType(
        checked(metadata),
        is_jax=expect(fields["jax"], bool),
        sharding=None if sharding is None else expect(sharding, str),
        key_impl=None if key_impl is None else expect(key_impl, str),
        committed=expect(fields["committed"], bool),
        weak_type=expect(fields["weak_type"], bool),
    )


def _check_table(table: Array, rows: int, file_sizes: list[int]) -> None:
    if len(table) != rows:
        raise ValueError(f"it lists {len(table)} chunks instead of {rows}")
    sizes = np.array(file_sizes, np.uint64)[table["file"]]
    if np.any(table["offset"] > sizes) or np.any(table["length"] > sizes - table["offset"]):
        raise ValueError("a chunk lies outside its file")
    if table["length"].sum(dtype=np.float64) > 1.001 * sum(file_sizes):
        raise ValueError("chunks overlap")
