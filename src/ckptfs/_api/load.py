"""`load`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckptfs._api.stored_array import StoredArray
from ckptfs._chunks.decoding import Target, scatter
from ckptfs._chunks.memory import allocate
from ckptfs._chunks.reader import (
    DEFAULT_MEMORY_BUDGET,
    ChunkReader,
    Job,
    check_budget,
    plan_jobs,
)
from ckptfs._formats.detect import Contents, find_contents
from ckptfs._model.grid import Region
from ckptfs._model.tree import StoredTree, describe
from ckptfs._progress import Progress, check_progress, reporting
from ckptfs._reading.match import Matcher, Slot, build, select
from ckptfs._storage.folder import Folder
from ckptfs._storage.location import Where, located

if TYPE_CHECKING:
    from ckptfs._runtime.placing import Placement


def load(
    where: Where,
    target: Any = None,
    *,
    subtree: Any = None,
    item: str | None = None,
    partial: bool = False,
    keep_missing: bool = False,
    cast: bool = False,
    as_numpy: bool = False,
    allow_unmarked: bool = False,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: Progress = None,
) -> Any:
    """Loads a checkpoint that ckptfs or Orbax wrote, checking every checksum.

        state = ckptfs.load("gs://bucket/run/100", jax.eval_shape(init))

    Args:
      target: A pytree of arrays or `ShapeDtypeStruct`s that gives the structure, node types,
        float dtypes and shardings. Without one, the tree comes back as saved.
      subtree: A key, or a tuple of keys: read only that part.
      item: Which item of a step, if several are pytrees.
      partial: Skip stored leaves that the target lacks.
      keep_missing: Keep the target's own leaves where nothing is stored.
      cast: Allow any conversion to the target's dtypes, not only between floats.
      as_numpy: Return numpy arrays in place of JAX's, and PRNG keys as their data.
      allow_unmarked: Accept an Orbax checkpoint without `commit_success.txt` on marker storage.
      memory_budget: The most bytes to use beyond the arrays themselves.
      progress: True for a bar on a terminal, or a function of (bytes done, total).
    """
    check_budget(memory_budget)
    check_progress(progress)
    with located(where) as location:
        contents = find_contents(Folder(location), allow_unmarked=allow_unmarked)
        stored = contents.read(contents.choose(item))
        node, path = (
            (stored.root, ()) if subtree is None else select(stored.root, subtree, location)
        )
        matcher = Matcher(partial, keep_missing, cast, as_numpy)
        if target is not None:
            outline = matcher.as_target(target, node, path, location)
        else:
            outline = node if stored.layout == "json" else matcher.as_saved(node)
        _fill(contents, stored, matcher.slots, memory_budget, progress)
        return build(outline)


def load_array(array: StoredArray, device: Any) -> Any:
    from ckptfs._runtime.placing import like_on

    leaf, like = array._leaf, None if device is None else like_on(array, device)
    slot = Slot(leaf.path, leaf.type, leaf, array.dtype, True, array.key_impl, like)
    _fill(array._contents, array._tree, [slot], DEFAULT_MEMORY_BUDGET, None)
    return slot.value


class _Order(NamedTuple):
    slot: Slot
    regions: list[Region]
    placement: Placement | None

    @property
    def nbytes(self) -> int:
        return (
            sum(math.prod(map(len, region)) for region in self.regions) * self.slot.dtype.itemsize
        )


def _fill(
    contents: Contents, stored: StoredTree, slots: list[Slot], budget: int, progress: Progress
) -> None:
    """Gives each slot its value: allocate, read into place, hand to JAX."""
    orders = _orders(slots, stored.folder)
    is_staged = any(order.placement and not order.placement.is_adopted for order in orders)
    total = sum(order.nbytes for order in orders) if progress else 0
    with contents.unchanged(), reporting(progress, total, "Loading") as advance:
        reader = ChunkReader(stored.folder, budget // 2 if is_staged else budget, advance)
        for batch in _batches(orders, budget // 2) if is_staged else [orders]:
            _fill_batch(stored, batch, reader)


def _fill_batch(stored: StoredTree, batch: list[_Order], reader: ChunkReader) -> None:
    shapes = [(tuple(map(len, r)), order.slot.dtype) for order in batch for r in order.regions]
    buffers = iter(allocate(shapes, stored.folder))
    jobs: list[Job] = []
    for slot, regions, _ in batch:
        targets = [Target(region, next(buffers)) for region in regions]
        slot.value = [target.out for target in targets]
        if isinstance(slot.source, np.ndarray):
            scatter(slot.source, (), targets)
        elif targets:
            jobs += plan_jobs(stored, slot.source, targets)
    reader.run(jobs)
    for slot, _, placement in batch:
        slot.value = placement.place(slot, slot.value) if placement else slot.value[0]


def _orders(slots: list[Slot], where: object) -> list[_Order]:
    if not any(slot.is_jax for slot in slots):
        return [_Order(slot, [slot.type.metadata.region], None) for slot in slots]
    from ckptfs._runtime.placing import Placer

    placer = Placer(where)
    orders = []
    for slot in slots:
        placement = placer.choose(slot) if slot.is_jax else None
        regions = placement.regions if placement else [slot.type.metadata.region]
        orders.append(_Order(slot, regions, placement))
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


def _warn(slots: list[Slot], cause: str, outcome: str) -> None:
    if slots:
        leaves = f"{len(slots)} leaves, starting with {describe(slots[0].path)},"
        warnings.warn(f"{cause}, so {leaves} {outcome}", stacklevel=5)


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
