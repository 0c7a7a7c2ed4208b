"""Checkpoints in Orbax's layout, put together from what TensorStore writes."""

import json

import tensorstore

from ckptfs._storage.folder import Folder
from tests.support.backends import Serial

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
CRC = {"name": "crc32c"}
GZIP = {"name": "gzip", "configuration": {"level": 1}}
ZSTD = {"name": "zstd", "configuration": {"level": 1}}
BLOSC = {
    "name": "blosc",
    "configuration": {
        "cname": "lz4",
        "clevel": 1,
        "shuffle": "shuffle",
        "typesize": 4,
        "blocksize": 0,
    },
}


def sharding(inner, codecs=(BYTES,), **more):
    fields = {"chunk_shape": inner, "codecs": list(codecs), "index_codecs": [BYTES, CRC], **more}
    return {"name": "sharding_indexed", "configuration": fields}


def zarr3(shape, chunks, codecs=(BYTES,), dtype="float32", fill=0, **more):
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill,
        "codecs": list(codecs),
        **more,
    }


def zarr2(shape, chunks, compressor=None, dtype="<f4", fill=0, **more):
    return {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunks,
        "dtype": dtype,
        "compressor": compressor,
        "fill_value": fill,
        "filters": None,
        "order": "C",
        **more,
    }


class Memory:
    """Files in TensorStore's memory, as a plain store or as an OCDBT one."""

    def __init__(self, files=()):
        self._context = tensorstore.Context()
        self.plain = tensorstore.KvStore.open("memory://", context=self._context).result()
        for name, data in dict(files).items():
            self.plain[name] = data

    def ocdbt(self, path="", **config):
        spec = {"driver": "ocdbt", "base": f"memory://{path}", "config": config}
        return tensorstore.KvStore.open(spec, context=self._context).result()


def files_in(store):
    return {key.decode(): store[key] for key in store.list().result()}


def commit(store, entries):
    with tensorstore.Transaction(atomic=True) as transaction:
        for key, value in entries.items():
            store.with_transaction(transaction).write(key, value).result()


def write_array(store, metadata, values):
    """Writes the array "w". Chunks that equal the fill value are left out."""
    spec = {"driver": "zarr3" if metadata["zarr_format"] == 3 else "zarr", "metadata": metadata}
    array = tensorstore.open(spec, kvstore=store / "w/", create=True).result()
    array.write(values).result()


def array_files(metadata, values, *, ocdbt=False, **flags):
    """A checkpoint of `{"w": values}`."""
    memory = Memory()
    write_array(memory.ocdbt() if ocdbt else memory.plain, metadata, values)
    tree = tree_metadata([["w"]], use_ocdbt=ocdbt, **flags)
    return {**files_in(memory.plain), "_METADATA": tree}


def tree_metadata(paths, kinds=None, **flags):
    entries = {
        str(number): {
            "key_metadata": [{"key": str(k), "key_type": 2 - isinstance(k, int)} for k in path],
            "value_metadata": {
                "value_type": kinds[number] if kinds else "np.ndarray",
                "skip_deserialize": False,
            },
        }
        for number, path in enumerate(paths)
    }
    return json.dumps({"tree_metadata": entries, **flags}).encode()


def place(files, protocol="rename"):
    """A new storage that holds these files as one checkpoint."""
    return Serial(protocol, {f"run/1/{name}": data for name, data in files.items()}) / "run/1"


def folder_of(files):
    return Folder(place(files))
