"""An array that stays in its checkpoint until its values are asked for."""

from __future__ import annotations

import importlib.util
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckptfs._chunks.decoding import Target
from ckptfs._chunks.memory import allocate
from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET, ChunkReader, Job, plan_jobs
from ckptfs._formats.detect import Contents
from ckptfs._model import dtypes
from ckptfs._model.dtypes import Array, DType
from ckptfs._model.grid import Region, Shape
from ckptfs._model.tree import ArrayLeaf, StoredTree, describe
from ckptfs.errors import InvalidArgumentError

if TYPE_CHECKING:
    import jax
    import tensorstore

    from ckptfs._runtime.shardings import ShardingMetadata


class StoredArray:
    """A leaf of `ckptfs.open(where).tree`.

        embedding = ckptfs.open(where).tree["embedding"]
        embedding[:8]            # reads only the chunks that hold these rows, as numpy
        np.asarray(embedding)

    It also serves as a leaf of a `load` target, or of a tree to `save`. A PRNG key appears as its
    uint32 data, with `key_impl` set.
    """

    def __init__(
        self, contents: Contents, tree: StoredTree, leaf: ArrayLeaf, casts: tuple[DType, ...] = ()
    ) -> None:
        self._contents, self._tree, self._leaf = contents, tree, leaf
        self._casts = casts  # All of them, since each may round.

    @property
    def name(self) -> str:
        """Its name in zarr terms, as in `Checkpoint.zarr_store()`."""
        return self._leaf.name

    @property
    def shape(self) -> Shape:
        return self._leaf.type.metadata.shape

    @property
    def chunks(self) -> Shape:
        """The shape of the pieces in which it is stored and read."""
        return self._leaf.type.metadata.chunks

    @property
    def dtype(self) -> DType:
        return self._casts[-1] if self._casts else self._leaf.type.metadata.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def key_impl(self) -> str | None:
        return self._leaf.type.key_impl

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """The saved sharding, or None if there is none or its devices are absent."""
        if self._leaf.type.sharding is None:
            return None
        from ckptfs._runtime.placing import saved_sharding

        return saved_sharding(self._leaf.type)

    @property
    def sharding_metadata(self) -> ShardingMetadata | None:
        """The saved sharding, whether or not its devices exist."""
        if self._leaf.type.sharding is None:
            return None
        from ckptfs._runtime.shardings import from_serialized_string

        try:
            return from_serialized_string(self._leaf.type.sharding)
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
        region, finish = _parse_index(index, self.shape)
        return read_regions([(self, region)])[0][finish]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a StoredArray has to be read, which makes a copy")
        values = read_regions([(self, self._leaf.type.metadata.region)])[0]
        return values if dtype is None else values.astype(dtype, copy=False)

    def __jax_array__(self) -> Any:
        import jax.numpy as jnp

        return jnp.asarray(np.asarray(self))

    def astype(self, dtype: Any) -> StoredArray:
        """A view that converts as it reads."""
        is_named = isinstance(dtype, str) and dtype in dtypes.ITEM_SIZES
        wanted = dtypes.from_name(dtype) if is_named else dtypes.storable(np.dtype(dtype))
        if wanted is None or self.key_impl:
            raise InvalidArgumentError(f"leaf {describe(self._leaf.path)} cannot become {dtype}")
        if wanted == self.dtype:
            return self
        return StoredArray(self._contents, self._tree, self._leaf, (*self._casts, wanted))

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a single value")
        return np.asarray(self).item()

    def to_device(self, device: Any = None) -> Any:
        """Loads onto a device or a sharding; by default, as `load` would."""
        from ckptfs._api.load import load_array

        if len(self._casts) < 2:
            return load_array(self, device)
        import jax

        return jax.device_put(np.asarray(self), self.sharding if device is None else device)

    def tensorstore(self) -> tensorstore.TensorStore:
        """A lazy, read-only TensorStore view."""
        from ckptfs._inspect.tensorstore_adapter import tensorstore_view

        return tensorstore_view(self)

    def __repr__(self) -> str:
        return f"StoredArray({self.name!r}, {self.dtype.name}{list(self.shape)})"

    def __treescope_ndarray_adapter__(self) -> Any:
        from ckptfs._inspect.treescope_adapter import current_adapter

        return current_adapter()

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        from ckptfs._inspect.treescope_adapter import render_array_line

        return render_array_line(self, path)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str] | None:
        return notebook_bundle(self)


def notebook_bundle(value: object) -> dict[str, str] | None:
    """Not `_repr_html_`, since treescope would add that as a second page below every leaf."""
    if importlib.util.find_spec("treescope") is None or _has_html_formatter(value):
        return None
    from ckptfs._inspect.treescope_adapter import render_html

    return {"text/html": render_html(value)}


def _has_html_formatter(value: object) -> bool:
    """Treescope registers one as IPython's default, and a second page would read it all again."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    try:
        return bool(shell and shell.display_formatter.formatters["text/html"].lookup(value))
    except KeyError:
        return False


def read_regions(
    wanted: Sequence[tuple[StoredArray, Region]], memory_budget: int = DEFAULT_MEMORY_BUDGET
) -> list[Array]:
    """Reads many regions at once, so that each chunk is fetched once and requests are merged."""
    outs: list[Array] = []
    targets: dict[ArrayLeaf, tuple[StoredArray, list[Target]]] = {}
    for array, region in wanted:
        dtype = array._casts[0] if array._casts else array.dtype
        outs += allocate([(tuple(map(len, region)), dtype)], array._tree.folder)
        targets.setdefault(array._leaf, (array, []))[1].append(Target(region, outs[-1]))
    jobs: dict[tuple[Contents, Any], list[Job]] = {}
    for leaf, (array, each) in targets.items():
        source = array._contents, array._tree.folder
        jobs.setdefault(source, []).extend(plan_jobs(array._tree, leaf, each))
    for (contents, folder), batch in jobs.items():
        with contents.unchanged():
            ChunkReader(folder, memory_budget).run(batch)
    for number, (array, _) in enumerate(wanted):
        for dtype in array._casts[1:]:
            values, outs[number] = outs[number], np.empty_like(outs[number], dtype)
            dtypes.assign(outs[number], values)
    return outs


def _parse_index(index: Any, shape: Shape) -> tuple[Region, tuple[Any, ...]]:
    """Splits an index into an ascending region to read, and an index into what was read."""
    parts = index if isinstance(index, tuple) else (index,)
    ellipses = sum(part is ... for part in parts)
    spare = len(shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    region: list[range] = []
    finish: list[Any] = []
    for part in parts:
        if part is ... or part is None:
            region += map(range, shape[len(region) : len(region) + spare] if part is ... else ())
            finish.append(part)
        elif isinstance(part, slice):
            span = range(shape[len(region)])[part]
            region.append(span if span.step > 0 else span[::-1])
            finish.append(slice(None, None, 1 if span.step > 0 else -1))
        elif isinstance(part, bool | np.bool_) or np.ndim(part):
            raise IndexError("a StoredArray takes only integers, slices, ... and None")
        else:
            position, length = operator.index(part), shape[len(region)]
            if not -length <= position < length:
                raise IndexError(f"index {position} is outside axis {len(region)} of {shape}")
            region.append(range(position % length, position % length + 1))
            finish.append(0)
    return (*region, *map(range, shape[len(region) :])), tuple(finish)
