"""Zarr arrays that TensorStore wrote, on the fast path and off it."""

import json

import ml_dtypes
import numpy as np
import pytest

import ckptfs
from ckptfs._model.zarr_metadata import parse_zarr
from tests.format.foreign import (
    BLOSC,
    BYTES,
    CRC,
    GZIP,
    ZSTD,
    array_files,
    place,
    sharding,
    zarr2,
    zarr3,
)
from tests.support.backends import Serial
from tests.support.trees import assert_same

SHAPE, CHUNKS = [70, 50], [48, 32]
VALUES = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
TRANSPOSE = {"name": "transpose", "configuration": {"order": [1, 0]}}


def v3(*codecs, **more):
    return zarr3(SHAPE, CHUNKS, codecs, **more)


def v2(compressor=None, **more):
    return zarr2(SHAPE, CHUNKS, compressor, **more)


FAST = {
    "raw": v3(BYTES),
    "crc": v3(BYTES, CRC),
    "zstd": v3(BYTES, ZSTD),
    "zstd-crc": v3(BYTES, ZSTD, CRC),
    "one-inner-chunk": v3(sharding(CHUNKS, [BYTES, ZSTD])),
    "one-inner-chunk-crc": v3(sharding(CHUNKS, [BYTES, CRC])),
    "v2-keys": v3(BYTES, chunk_key_encoding={"name": "v2"}),
    "dotted": v3(
        BYTES, chunk_key_encoding={"name": "default", "configuration": {"separator": "."}}
    ),
    "zarr2": v2(),
    "zarr2-zstd-folders": v2({"id": "zstd"}, dimension_separator="/"),
}
SLOW = {
    "blosc": v3(BYTES, BLOSC),
    "gzip": v3(BYTES, GZIP, CRC),
    "transpose": v3(TRANSPOSE, BYTES, ZSTD),
    "big-endian": v3({"name": "bytes", "configuration": {"endian": "big"}}),
    "shards": v3(sharding([8, 16], [BYTES, ZSTD])),
    "index-first": v3(sharding(CHUNKS, index_location="start")),
    "nested-shards": v3(sharding([24, 16], [sharding([8, 8], [TRANSPOSE, BYTES, BLOSC])])),
    "zarr2-blosc": v2({"id": "blosc"}),
    "zarr2-gzip": v2({"id": "gzip"}),
    "zarr2-zlib": v2({"id": "zlib"}),
    "zarr2-fortran": v2(order="F"),
    "zarr2-big-endian": v2(dtype=">f4"),
}
CHAINS = FAST | SLOW


def first_chunk(files):
    return min(name for name in files if name.startswith(("w/c", "w/0")))


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("chain", CHAINS)
def test_every_chain_loads_slices_and_verifies(chain, ocdbt):
    where = place(array_files(CHAINS[chain], VALUES, ocdbt=ocdbt))
    assert_same(ckptfs.load(where), {"w": VALUES})
    assert_same(ckptfs.load(where, memory_budget=4096), {"w": VALUES})  # Streams its chunks.
    assert_same(ckptfs.open(where).tree["w"][60:3:-7, 30:35], VALUES[60:3:-7, 30:35])
    assert ckptfs.verify(where).ok


@pytest.mark.parametrize("chain", CHAINS)
def test_only_unusual_chains_go_to_tensorstore(chain):
    metadata = parse_zarr(json.dumps(CHAINS[chain]).encode(), all_chunks_stored=True)
    assert (metadata.rare_codecs is None) == (chain in FAST)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_truncated_chunk_is_blamed_on_its_file_and_leaf(chain):
    files = array_files(CHAINS[chain], VALUES)
    name = first_chunk(files)
    where = place({**files, name: files[name][:-30]})
    with pytest.raises(ckptfs.CorruptCheckpointError, match=f"leaf 'w'.*{name}"):
        ckptfs.load(where)
    assert [(p.file, p.leaf) for p in ckptfs.verify(where).problems] == [(name, "w")]


def test_an_unusual_chain_can_be_saved_again_with_checksums():
    destination = Serial("rename") / "again"
    ckptfs.save(destination, ckptfs.open(place(array_files(SLOW["shards"], VALUES))).tree)
    assert_same(ckptfs.load(destination), {"w": VALUES})
    assert not ckptfs.verify(destination).unchecked


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize(
    ("metadata", "fill"),
    [
        (v3(BYTES, fill=0), np.float32(0)),
        (v3(BYTES, fill=-0.0), np.float32(-0.0)),
        (v3(BYTES, GZIP, fill=1.5), np.float32(1.5)),
        (v3(sharding([8, 16]), fill="-Infinity"), np.float32("-inf")),
        (v3(BYTES, fill="NaN"), np.float32("nan")),
        (v3(BYTES, fill="0x7fc00001"), np.uint32(0x7FC00001).view(np.float32)),
        (v3(BYTES, dtype="bfloat16", fill=2), ml_dtypes.bfloat16(2)),
        (v3(BYTES, dtype="int4", fill=3), ml_dtypes.int4(3)),
        (v3(BYTES, dtype="uint64", fill=2**64 - 1), np.uint64(2**64 - 1)),
        (v3(BYTES, dtype="bool", fill=True), np.True_),
        (v3(BYTES, dtype="complex64", fill=[1, "Infinity"]), np.complex64(complex(1, np.inf))),
        (v2(dtype="<i2", fill=-7), np.int16(-7)),
        (v2(fill="NaN"), np.float32("nan")),
    ],
)
def test_chunks_that_were_left_out_read_as_the_fill_value(metadata, fill, ocdbt):
    values = np.full(SHAPE, fill)
    values[0, 0] = np.array(not fill).astype(values.dtype)
    where = place(array_files(metadata, values, ocdbt=ocdbt))
    assert_same(ckptfs.load(where), {"w": values})
    assert "missing chunks" in str(ckptfs.verify(where))

    strict = array_files(metadata, values, ocdbt=ocdbt, store_array_data_equal_to_fill_value=True)
    with pytest.raises(ckptfs.CorruptCheckpointError, match="leaf 'w'"):
        ckptfs.load(place(strict))


@pytest.mark.parametrize("fill", [0.5, 300, "NaN", "0x1234", [1], {}])
def test_a_fill_value_that_does_not_fit_is_refused(fill):
    files = array_files(v3(BYTES, dtype="int8"), np.zeros(SHAPE, np.int8))
    files["w/zarr.json"] = json.dumps(v3(BYTES, dtype="int8", fill=fill)).encode()
    with pytest.raises(ckptfs.CorruptCheckpointError, match="fill value"):
        ckptfs.load(place(files))
