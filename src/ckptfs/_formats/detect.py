"""Finding out what is stored at a location, whoever wrote it."""

import contextlib
import pkgutil
from collections.abc import Iterator

from ckptfs._commit import names
from ckptfs._commit.status import State, Status, inspect, inspect_if_allowed
from ckptfs._formats.base import Format, Place, Selection, Summary
from ckptfs._storage.folder import Folder
from ckptfs.errors import CkptfsError, NotACheckpointError, NotFoundError, StorageError

# In the order in which they are tried. Each is imported only when it is reached.
FORMATS = [
    "ckptfs._formats.native.source:NativeFormat",
    "ckptfs._formats.orbax.source:OrbaxFormat",
]

_LEVELS_SEARCHED = 6


def find(folder: Folder, allow_unmarked: bool = False) -> Selection:
    """Opens a checkpoint or one of its items, or explains why that cannot be done."""
    place = Place(folder, inspect(folder), allow_unmarked)
    for stored_format in _formats():
        if found := stored_format.open(place):
            return found
    raise _not_a_checkpoint(folder, place.status)


def summarize(folder: Folder, status: Status) -> Summary:
    """For a folder that is known to hold a checkpoint."""
    for stored_format in _formats():
        if summary := stored_format.summarize(Place(folder, status, allow_unmarked=True)):
            return summary
    raise _not_a_checkpoint(folder, status)


def _formats() -> Iterator[Format]:
    return (pkgutil.resolve_name(name)() for name in FORMATS)


def _not_a_checkpoint(folder: Folder, status: Status) -> CkptfsError:
    if status.state is State.ABSENT and not folder.is_file():
        return NotFoundError(f"there is no checkpoint at {folder}")
    folders = [name[:-1] for name in status.children if name.endswith("/")]
    steps = sorted(filter(names.looks_like_step, folders), key=lambda n: (len(n), n), reverse=True)
    for name in (steps + sorted(folders))[:20]:
        inside = inspect_if_allowed(folder / name)
        if inside and inside.state in (State.COMMITTED, State.UNMARKED):
            what = "the root of a run" if name in steps else "a folder of checkpoints"
            error = NotACheckpointError(
                f"{folder} is {what}, not a checkpoint. Did you mean {folder / name}?"
            )
            if name in steps:
                error.with_hint(
                    "CheckpointManager finds the latest step.",
                    command="`ckptfs ls` lists the steps.",
                )
            return error
    above = folder
    for _ in range(min(_LEVELS_SEARCHED, folder.location.key.count("/") + 1)):
        above = above.parent
        with contextlib.suppress(StorageError):
            signs = (names.MARKER, names.TREE_METADATA, names.CHECKPOINT_METADATA, names.MANIFEST)
            if any(map(above.with_retries(0).exists, signs)) and "ocdbt.process_" not in above.name:
                return NotACheckpointError(
                    f"{folder} is inside a checkpoint, but is not an item. Did you mean {above}?"
                ).with_hint("subtree= loads part of a tree")
    return NotACheckpointError(f"{folder} is not a checkpoint")
