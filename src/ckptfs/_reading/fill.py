"""Producing arrays: choose where each goes, read what this process needs, and hand it to JAX."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ckptfs._model.grid import Region
from ckptfs._model.tree import ArrayType, Path, PyTree, describe
from ckptfs._progress import Progress, reporting
from ckptfs._reading.read import read_regions
from ckptfs._reading.ref import ArrayRef

if TYPE_CHECKING:
    from ckptfs._runtime.placing import Placement


class AsJax(NamedTuple):
    """What kind of `jax.Array` to make."""

    saved: ArrayType
    """Gives the sharding and the like, where `like` does not."""
    key_impl: str | None
    like: object = None
    """A leaf of the target."""


@dataclass(slots=True)
class Wanted:
    """One array to produce: with the dtype of `ref`, and as numpy unless `jax` is given."""

    ref: ArrayRef
    jax: AsJax | None = None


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
    arrays = []
    with reporting(progress, total, "Loading") as advance:
        for batch in _batches(orders, budget) if is_staged else [orders]:
            regions = [(order.wanted.ref, region) for order in batch for region in order.regions]
            values = iter(read_regions(regions, budget, advance))
            arrays += [_finish(order, values) for order in batch]
            del values  # Before the next batch is read.
    return arrays


def _finish(order: _Order, values: Iterator[PyTree]) -> PyTree:
    wanted, regions, placement = order
    if not (placement and wanted.jax):
        return next(values)
    return placement.place([next(values) for _ in regions], wanted.jax.key_impl, wanted.ref.leaf)


def _orders(wanted: Sequence[Wanted]) -> list[_Order]:
    if not any(each.jax for each in wanted):
        return [_Order(each, [each.ref.metadata.region], None) for each in wanted]
    from ckptfs._runtime.placing import Placer

    where = next(each.ref.tree.folder for each in wanted if each.jax)
    placer, orders = Placer(where), []
    for each in wanted:
        ref, jax = each.ref, each.jax
        placement = placer.choose(ref.leaf, ref.dtype, jax.saved, jax.like) if jax else None
        regions = placement.regions if placement else [ref.metadata.region]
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
    """Limits the host memory that waits to be copied to devices."""
    batch: list[_Order] = []
    nbytes = 0
    for order in orders:
        if batch and nbytes + order.nbytes > most_bytes:
            yield batch
            batch, nbytes = [], 0
        batch.append(order)
        nbytes += order.nbytes
    yield batch
