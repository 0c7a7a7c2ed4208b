"""`save` and `save_async`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET, check_budget
from ckptfs._chunks.writer import chunk_size_limits
from ckptfs._formats.detect import WHOLE
from ckptfs._progress import Progress, check_progress
from ckptfs._runtime.group import DEFAULT_TIMEOUT, join_group
from ckptfs._storage.folder import Folder
from ckptfs._storage.location import Location, Where, locate, release
from ckptfs._writing.background import PendingSave, wait_for_saves
from ckptfs._writing.job import Content, Write
from ckptfs._writing.plan import Encoding, gather
from ckptfs.errors import InvalidArgumentError, UnsupportedError


def save(
    where: Where,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    compression: str | None = None,
    layout: str = "ocdbt",
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: Progress = None,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Saves a pytree, and returns once it is committed.

        ckptfs.save("gs://bucket/run/100", state, metadata={"lr": 3e-4})

    Args:
      overwrite: Replace an existing checkpoint. At every moment the old or the new one loads.
      metadata: Any JSON value, for `ckptfs.open(where).metadata`.
      compression: None or "zstd".
      layout: "ocdbt", or "zarr" for one plain zarr folder an array.
      memory_budget: The most bytes to use beyond the arrays themselves.
      progress: True for a bar on a terminal, or a function of (bytes done, total).
      alone: Under `jax.distributed`, save from this process only. Otherwise all must call.
      timeout: Seconds to wait for the other processes to make this call.
    """
    options = SaveOptions(
        overwrite, metadata, compression, layout, memory_budget, progress, alone, timeout
    )
    location, write = prepare(where, lambda: ({WHOLE: tree}, {}), options, snapshot=False)
    wait_for_saves(location)
    write()


def save_async(
    where: Where,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Any = None,
    compression: str | None = None,
    layout: str = "ocdbt",
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: Progress = None,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> PendingSave:
    """Like `save`, but returns as soon as the tree's arrays may be changed or donated.

        pending = ckptfs.save_async(where, state)
        ...
        pending.result()

    A `jax.Array` on the CPU is not copied. Numpy arrays, and arrays on accelerators, are copied
    to host memory first, which costs their size beyond `memory_budget`. A bad tree or argument
    raises here, and anything else from `result()`.
    """
    options = SaveOptions(
        overwrite, metadata, compression, layout, memory_budget, progress, alone, timeout
    )
    return PendingSave(*prepare(where, lambda: ({WHOLE: tree}, {}), options, snapshot=True))


@dataclass(frozen=True)
class SaveOptions:
    overwrite: bool = False
    metadata: Any = None
    compression: str | None = None
    layout: str = "ocdbt"
    memory_budget: int = DEFAULT_MEMORY_BUDGET
    progress: Progress = None
    alone: bool = False
    timeout: float = DEFAULT_TIMEOUT
    is_copy: bool = False
    """Keep each `StoredArray`'s own compression, and take the metadata as it comes."""

    def check(self, where: object) -> None:
        check_budget(self.memory_budget)
        check_progress(self.progress)
        problem = None
        if self.compression not in (None, "zstd"):
            problem = f"compression must be None or 'zstd', not {self.compression!r}"
        elif self.layout not in ("ocdbt", "zarr"):
            problem = f"layout must be 'ocdbt' or 'zarr', not {self.layout!r}"
        elif not (isinstance(self.timeout, int | float) and self.timeout > 0):
            problem = f"timeout must be a positive number of seconds, not {self.timeout!r}"
        if problem:
            raise InvalidArgumentError(f"cannot save to {where}: {problem}")


def prepare(
    where: Where,
    items: Callable[[], tuple[Mapping[str, Any], dict[str, Any]]],
    options: SaveOptions,
    *,
    snapshot: bool,
) -> tuple[Location, Callable[[], None]]:
    """Does all that needs the caller's thread or its arrays, and returns the rest of the save.

    `items` gives the trees and the JSON values by name. It is called here so that the other
    processes hear of its failure.
    """
    group = join_group(alone=options.alone, timeout=options.timeout)
    location = None
    try:
        location = locate(where)
        options.check(location)
        folder = Folder(location)
        if group.size > 1 and not folder.capabilities.shared:
            raise UnsupportedError(
                f"{location} is not shared between processes, so {group.size} cannot save to it "
                "together. Use shared storage, or pass alone=True on one process"
            )
        sizes = chunk_size_limits(folder.capabilities, options.memory_budget)
        compressed = None if options.is_copy else options.compression == "zstd"
        encoding = Encoding(options.layout, compressed, *sizes, options.memory_budget)
        process = group.index if group.size > 1 else None
        trees, json_items = items()
        content = Content(
            {
                name: gather(tree, encoding, location / name, process)
                for name, tree in trees.items()
            },
            json_items,
            options.metadata if options.is_copy else _metadata(options.metadata, location),
        )
        if snapshot:
            for tree in content.trees.values():
                tree.values.snapshot()
    except BaseException:
        if location:
            release(location, where)
        with group.taking_part():
            raise

    def write() -> None:
        try:
            Write(
                folder, content, group, options.overwrite, options.memory_budget, options.progress
            ).run()
        finally:
            release(folder.location, where)

    return location, write


def _metadata(metadata: Any, where: Location) -> Any:
    """A private copy, since the caller may change the original while a save runs."""
    try:
        _check_keys(metadata)
        return json.loads(json.dumps(metadata, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"cannot save to {where}: metadata is not JSON: {error}"
        ) from None


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a string")
        value = list(value.values())
    for child in value if isinstance(value, list | tuple) else ():
        _check_keys(child)
