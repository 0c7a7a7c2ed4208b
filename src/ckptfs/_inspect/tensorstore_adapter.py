"""A `StoredArray` as a TensorStore, whose bytes still come through `Storage`."""

from typing import Any

import tensorstore

from ckptfs._api.stored_array import StoredArray
from ckptfs._model.dtypes import Array
from ckptfs.errors import UnsupportedError


def tensorstore_view(array: StoredArray) -> tensorstore.TensorStore:
    try:
        dtype = tensorstore.dtype(array.dtype.name)
    except ValueError:
        raise UnsupportedError(
            f"{array!r}: TensorStore has no {array.dtype.name}. Convert it first, as in "
            "array.astype('float32').tensorstore()"
        ) from None

    def read_chunk(domain: tensorstore.IndexDomain, out: Array, parameters: Any) -> None:
        out[...] = array[domain.index_exp]

    return tensorstore.virtual_chunked(
        read_chunk,
        dtype=dtype,
        shape=array.shape,
        chunk_layout=tensorstore.ChunkLayout(read_chunk_shape=array.chunks),
    )
