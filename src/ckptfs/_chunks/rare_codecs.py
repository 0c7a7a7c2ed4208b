"""Codec chains off the fast path, which TensorStore decodes once their cost is bounded.

Anything wrong is a `ValueError`.
"""

import json
import math
import struct
from typing import Any

import numpy as np

from ckptfs._model.dtypes import Array
from ckptfs._model.limits import MAX_CODECS
from ckptfs._model.zarr_metadata import SHARDING, ArrayMetadata, codec_names


def decode_rare(metadata: ArrayMetadata, stored: bytes) -> Array:
    """Presents the chunk, in memory, as the only one of an array with the same codecs."""
    import tensorstore

    fields = {**json.loads(metadata.rare_codecs or ""), "shape": metadata.chunks}
    is_v3 = fields["zarr_format"] == 3
    if is_v3 or fields["compressor"]:
        codecs = fields["codecs"] if is_v3 else [{"name": fields["compressor"]["id"]}]
        _check_blosc(
            memoryview(stored), codecs, math.prod(metadata.chunks), metadata.dtype.itemsize
        )
    store = tensorstore.KvStore.open({"driver": "memory"}).result()
    store["zarr.json" if is_v3 else ".zarray"] = json.dumps(fields)
    store[metadata.chunk_key((0,) * len(metadata.chunks))] = stored
    spec = {"driver": "zarr3" if is_v3 else "zarr"}
    values = np.asarray(tensorstore.open(spec, kvstore=store, read=True).result().read().result())
    if values.size != math.prod(metadata.chunks):
        raise ValueError("a chunk decodes to the wrong size")
    return values


def _check_blosc(stored: memoryview, codecs: list[Any], elements: int, itemsize: int) -> None:
    """The other compressors stop at a chunk's end. Blosc expands to whatever its header says."""
    names = codec_names(codecs)
    if "blosc" in names:
        if int.from_bytes(stored[4:8], "little") > elements * itemsize + 4 * MAX_CODECS:
            raise ValueError("a chunk decodes to too many bytes")
    elif SHARDING in names:
        shard = codecs[names.index(SHARDING)]["configuration"]
        if not {"blosc", SHARDING}.isdisjoint(codec_names(shard["codecs"])):
            inner = math.prod(shard["chunk_shape"])
            for offset, length in _shard_index(stored, shard, elements // inner):
                if piece := stored[offset : offset + length]:  # An absent one is past the end.
                    _check_blosc(piece, shard["codecs"], inner, itemsize)


def _shard_index(stored: memoryview, shard: dict[str, Any], count: int) -> list[tuple[int, int]]:
    names = codec_names(shard["index_codecs"])
    if names not in (["bytes"], ["bytes", "crc32c"]):
        raise ValueError("the codecs of the shard index are not supported")
    size = 16 * count + 4 * ("crc32c" in names)
    if len(stored) < size:
        raise ValueError("a shard is shorter than its index")
    start = 0 if shard.get("index_location") == "start" else len(stored) - size
    index = list(struct.iter_unpack("<QQ", stored[start : start + 16 * count]))
    if sum(length for offset, length in index if offset < len(stored)) > len(stored):
        raise ValueError("a chunk's shard index is wrong")
    return index
