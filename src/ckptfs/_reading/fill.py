"""Producing arrays: choose where each goes, read what this process needs, and hand it to JAX."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ckptfs._model.grid import Region
from ckptfs._model.tree import ArrayLeaf, ArrayType, Path, PyTree, describe
from ckptfs._progress import Progress, reporting
from ckptfs._reading.read import read_regions
from ckptfs._reading.ref import ArrayRef, Constant, StoredRef

if TYPE_CHECKING:
    from ckptfs._runtime.placing import Placement


class AsJax(NamedTuple):
    """What kind of `jax.Array` to make."""

    saved: ArrayType
    """Gives the sharding and the like, where `like` does not."""
    key_impl: str | None
    like: object = None
    """A leaf of the target."""


@dataclass(slots=True, eq=False)
class Wanted:
    """One array to produce: with the dtype of `ref`, and as numpy unless `jax` is given."""

    ref: ArrayRef
    jax: AsJax | None = None
    path: Path = ()
    """What messages call it."""


class _Order(NamedTuple):
    wanted: Wanted
    regions: list[Region]
    placement: Placement | None

    @property
    def nbytes(self) -> int:
        count = sum(math.prod(map(len, region)) for region in self.regions)
        return count * self.wanted.ref.dtype.itemsize


def fill(wanted: Sequence[Wanted], budget: int, progress: Progress = None) -> list[PyTree]:
    """Returns the arrays in order."""
    orders = _orders(wanted)
    is_staged = any(order.placement and not order.placement.is_adopted for order in orders)
    budget = budget // 2 if is_staged else budget
    total = sum(order.nbytes for order in orders) if progress else 0
    arrays: dict[Wanted, PyTree] = {}
    with reporting(progress, total, "Loading") as advance, _transfers(orders):
        for batch in _batches(orders, budget) if is_staged else [orders]:
            regions = ((order.wanted.ref, region) for order in batch for region in order.regions)
            values = iter(read_regions(regions, budget, advance))
            arrays.update((order.wanted, _finish(order, values)) for order in batch)
            del values  # Before the next batch is read.
    return [arrays[each] for each in wanted]


def _transfers(orders: list[_Order]) -> contextlib.AbstractContextManager[None]:
    if not any(order.placement for order in orders):
        return contextlib.nullcontext()
    from ckptfs._runtime.internals import explicit_transfers

    return explicit_transfers()


def _finish(order: _Order, values: Iterator[PyTree]) -> PyTree:
    wanted, regions, placement = order
    if not (placement and wanted.jax):
        return next(values)
    if not regions and (resident := _on_devices(wanted.ref)) is not None:
        return placement.move(resident, wanted.jax.key_impl, wanted.path)
    return placement.place([next(values) for _ in regions], wanted.jax.key_impl, wanted.path)


def _on_devices(ref: ArrayRef) -> PyTree:
    """The `jax.Array` that a ref stands for, if it does: it needs no trip through the host."""
    own = ref.unconverted
    return own.values if type(own) is Constant and not isinstance(own.values, np.ndarray) else None


def _orders(wanted: Sequence[Wanted]) -> list[_Order]:
    if not any(each.jax for each in wanted):
        return [_Order(each, [each.ref.metadata.region], None) for each in wanted]
    from ckptfs._runtime.placing import Placer

    where = next(each.ref.where for each in wanted if each.jax)
    placer, orders = Placer(where), []
    for each in wanted:
        ref, jax = each.ref, each.jax
        placement = jax and placer.choose(each.path, ref.shape, ref.dtype, jax.saved, jax.like)
        if placement is None:
            regions = [ref.metadata.region]
        else:
            is_read = type(ref) is StoredRef or _on_devices(ref) is None
            regions = placement.regions if is_read else []
        orders.append(_Order(each, regions, placement))
    _warn(
        placer.without_devices,
        f"{where}: the devices of the saved sharding are not available",
        "go to the default device. A target with shardings chooses where they go",
    )
    _warn(
        placer.too_wide,
        f"{where}: JAX's 64-bit mode is off",
        "stay numpy arrays, so that no value is narrowed. Turn on jax_enable_x64, or give a target",
    )
    return orders


def _warn(paths: list[Path], cause: str, outcome: str) -> None:
    if paths:
        leaves = f"{len(paths)} leaves, starting with {describe(paths[0])},"
        warnings.warn(f"{cause}, so {leaves} {outcome}", stacklevel=6)


def _batches(orders: list[_Order], most_bytes: int) -> Iterator[list[_Order]]:
    """Limits the host memory that waits to be copied to devices.

    Arrays that are cut from one stored array share its chunks, so they go together if they fit.
    """
    families: dict[ArrayLeaf, list[_Order]] = {}
    for order in orders:
        ref = order.wanted.ref
        families.setdefault(next(ref.stored(), ref).leaf, []).append(order)
    batch: list[_Order] = []
    nbytes = 0
    for family in families.values():
        for order in family:
            coming = sum(o.nbytes for o in family) if order is family[0] else order.nbytes
            if batch and nbytes + coming > most_bytes:
                yield batch
                batch, nbytes = [], 0
            batch.append(order)
            nbytes += order.nbytes
    yield batch
