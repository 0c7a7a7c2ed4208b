"""`save` and `save_async`."""

import contextlib
import time

from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET
from ckptfs._formats.native.content import SingleTree
from ckptfs._model.tree import PyTree
from ckptfs._progress import Progress
from ckptfs._runtime.group import DEFAULT_TIMEOUT, Group, join_group
from ckptfs._runtime.meeting import Operation
from ckptfs._storage.folder import Folder
from ckptfs._storage.location import Location, Where, located
from ckptfs._writing.background import PendingSave, start, wait_for_saves
from ckptfs._writing.job import SaveJob
from ckptfs._writing.plan import check_options, own_metadata, plan_save


def save(
    where: Where,
    tree: PyTree,
    *,
    overwrite: bool = False,
    metadata: object = None,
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
      metadata: object JSON value, for `ckptfs.open(where).metadata`.
      compression: None or "zstd".
      layout: "ocdbt", or "zarr" for one plain zarr folder an array.
      memory_budget: The most bytes to use beyond the arrays themselves.
      progress: True for a bar on a terminal, or a function of (bytes done, total).
      alone: Under `jax.distributed`, save from this process only. Otherwise all must call.
      timeout: Seconds to wait for the other processes to make this call.
    """
    with contextlib.ExitStack() as resources:
        location, group = _open_together(where, resources, alone, timeout)
        with group.preparing():
            options = check_options(
                location, overwrite, compression, layout, memory_budget, progress, timeout
            )
            content = SingleTree.of(tree, own_metadata(metadata, location))
            plan = plan_save(Folder(location), content, options, group)
        wait_for_saves(location)
        SaveJob(plan, group).run()


def save_async(
    where: Where,
    tree: PyTree,
    *,
    overwrite: bool = False,
    metadata: object = None,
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
    since = time.monotonic()
    with contextlib.ExitStack() as resources:
        location, group = _open_together(where, resources, alone, timeout)
        with group.preparing():
            options = check_options(
                location, overwrite, compression, layout, memory_budget, progress, timeout
            )
            content = SingleTree.of(tree, own_metadata(metadata, location))
            plan = plan_save(Folder(location), content, options, group).snapshot()
        return start(PendingSave(location, SaveJob(plan, group), resources), since)


def _open_together(
    where: Where, resources: contextlib.ExitStack, alone: bool, timeout: float
) -> tuple[Location, Group]:
    try:
        location = resources.enter_context(located(where))
    except BaseException:
        with join_group(Operation(""), alone=alone, timeout=timeout).preparing():
            raise
    operation = Operation.at("save", location.name, str(location))
    return location, join_group(operation, alone=alone, timeout=timeout)
