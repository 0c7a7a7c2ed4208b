"""An array that stays in its checkpoint until its values are asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET
from ckptfs._inspect.notebook import notebook_bundle
from ckptfs._model import dtypes
from ckptfs._model.dtypes import Array, DType
from ckptfs._model.grid import Shape
from ckptfs._model.indexing import parse_index
from ckptfs._model.tree import describe
from ckptfs._reading.fill import AsJax, Wanted, fill
from ckptfs._reading.read import read_regions
from ckptfs._reading.ref import Lazy
from ckptfs.errors import InvalidArgumentError

if TYPE_CHECKING:
    import jax
    import tensorstore

    from ckptfs._runtime.shardings import ShardingMetadata


class StoredArray(Lazy):
    """A leaf of `ckptfs.open(where).tree`.

        embedding = ckptfs.open(where).tree["embedding"]
        embedding[:8]            # reads only the chunks that hold these rows, as numpy
        np.asarray(embedding)

    It also serves as a leaf of a `load` target, or of a tree to `save`. A PRNG key appears as its
    uint32 data, with `key_impl` set.
    """

    @property
    def name(self) -> str:
        """Its name in zarr terms, as in `Checkpoint.zarr_store()`."""
        return self._ref.leaf.name

    @property
    def shape(self) -> Shape:
        return self._ref.metadata.shape

    @property
    def chunks(self) -> Shape:
        """The shape of the pieces in which it is stored and read."""
        return self._ref.metadata.chunks

    @property
    def dtype(self) -> DType:
        return self._ref.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._ref.size

    @property
    def nbytes(self) -> int:
        return self._ref.nbytes

    @property
    def key_impl(self) -> str | None:
        return self._ref.leaf.type.key_impl

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """The saved sharding, or None if there is none or its devices are absent."""
        if self._ref.leaf.type.sharding is None:
            return None
        from ckptfs._runtime.placing import rebuild_sharding

        return rebuild_sharding(self._ref.leaf.type)

    @property
    def sharding_metadata(self) -> ShardingMetadata | None:
        """The saved sharding, whether or not its devices exist."""
        if self._ref.leaf.type.sharding is None:
            return None
        from ckptfs._runtime.shardings import from_serialized_string

        try:
            return from_serialized_string(self._ref.leaf.type.sharding)
        except (ValueError, NotImplementedError):
            return None

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        length, rows = len(self), self.chunks[0] if self.shape else 1
        return (row for first in range(0, length, rows) for row in self[first : first + rows])

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __deepcopy__(self, memo: object) -> StoredArray:
        return self  # It never changes, and its storage may not be copyable.

    def __getitem__(self, index: Any) -> Any:
        """Basic indexing: integers, slices, `...` and None."""
        region, finish = parse_index(index, self.shape)
        return read_regions([(self._ref, region)])[0][finish]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a StoredArray has to be read, which makes a copy")
        values = read_regions([(self._ref, self._ref.metadata.region)])[0]
        return values if dtype is None else values.astype(dtype, copy=False)

    def __jax_array__(self) -> Any:
        import jax.numpy as jnp

        return jnp.asarray(np.asarray(self))

    def astype(self, dtype: Any) -> StoredArray:
        """The same array, converted as it is read."""
        is_named = isinstance(dtype, str) and dtype in dtypes.ITEM_SIZES
        wanted = dtypes.from_name(dtype) if is_named else dtypes.storable(np.dtype(dtype))
        if wanted is None or self.key_impl:
            raise InvalidArgumentError(
                f"leaf {describe(self._ref.leaf.path)} cannot become {dtype}"
            )
        return self if wanted == self.dtype else StoredArray(self._ref.astype(wanted))

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a single value")
        return np.asarray(self).item()

    def to_device(self, device: Any = None) -> Any:
        """Loads onto a device or a sharding; by default, as `load` would."""
        from ckptfs._runtime.placing import like_on

        like = None if device is None else like_on(self.shape, self.dtype, device)
        wanted = Wanted(self._ref, AsJax(self._ref.leaf.type, self.key_impl, like))
        return fill([wanted], DEFAULT_MEMORY_BUDGET)[0]

    def tensorstore(self) -> tensorstore.TensorStore:
        """A lazy, read-only TensorStore."""
        from ckptfs._inspect.tensorstore_adapter import as_tensorstore

        return as_tensorstore(self._ref, repr(self))

    def __repr__(self) -> str:
        return f"StoredArray({self.name!r}, {self.dtype.name}{list(self.shape)})"

    def __treescope_ndarray_adapter__(self) -> Any:
        from ckptfs._inspect.treescope_adapter import current_adapter

        return current_adapter()

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        from ckptfs._inspect.treescope_adapter import render_array_line

        return render_array_line(self._ref, path)

    def _repr_mimebundle_(self, **options: object) -> dict[str, str] | None:
        return notebook_bundle(self)
