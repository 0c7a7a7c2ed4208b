"""Copying one checkpoint between any two storages."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from ckptfs._api.open import with_stored_arrays
from ckptfs._api.save import SaveOptions, prepare
from ckptfs._api.stored_array import StoredArray
from ckptfs._commit import foreign, names, protocols
from ckptfs._commit.record import Draft
from ckptfs._commit.status import State, Status, inspect
from ckptfs._formats.detect import WHOLE, Contents, contents_of
from ckptfs._formats.native.views import ITEM_MARKER_TEXT
from ckptfs._model.tree import leaves
from ckptfs._progress import Progress, reporting
from ckptfs._reading.verify import verify_contents
from ckptfs._storage.base import Buffer, Parts
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import join
from ckptfs._storage.threads import parallel_map
from ckptfs.errors import CorruptCheckpointError, UnsupportedError

_PIECE_BYTES = 4 << 20
_BYTES_PER_WORKER = 20 << 20


def copy_checkpoint(
    contents: Contents, destination: Folder, overwrite: bool, memory_budget: int, progress: Progress
) -> None:
    """Orbax's files are copied as they are where that is safe. All else is saved anew."""
    replaces = overwrite and inspect(destination).state not in (State.ABSENT, State.UNFINISHED)
    sizes = {} if replaces else _orbax_files(contents)
    if sizes and max(sizes.values()) <= _largest_file(destination, memory_budget):
        _copy_files(contents, sizes, destination, memory_budget, progress)
    else:
        _save_again(contents, destination, overwrite, replaces, memory_budget, progress)


def _orbax_files(contents: Contents) -> dict[str, int]:
    """The sizes by name, if this is a whole Orbax checkpoint that can be listed."""
    if contents.record or contents.named_item or not contents.folder.capabilities.listable:
        return {}
    return {
        name: entry.size
        for name, entry in contents.folder.entries().items()
        if name != names.MARKER and name.partition("/")[0] != names.LOCK
        if not (names.is_litter(name) or names.attempt_of(name))
    }


def _largest_file(destination: Folder, memory_budget: int) -> float:
    abilities = destination.capabilities
    most = abilities.max_object_bytes or math.inf
    return most if abilities.streaming_writes else min(most, memory_budget // 2)


def _save_again(
    contents: Contents,
    destination: Folder,
    overwrite: bool,
    replaces: bool,
    memory_budget: int,
    progress: Progress,
) -> None:
    """Streams checked chunks into a new attempt, packed to suit the destination."""
    trees: dict[str, Any] = {}
    json_items: dict[str, Any] = {}
    layout = "ocdbt"
    for item in [contents.named_item] if contents.named_item else contents.kinds:
        stored = contents.read(item)
        name = WHOLE if contents.named_item else item
        if stored.layout != "json":
            trees[name] = with_stored_arrays(contents, stored, plain=False)
        elif name == WHOLE:
            raise UnsupportedError(f"{stored.folder} is only JSON; copy the step that holds it")
        else:
            json_items[name] = stored.root
        if stored.layout == "zarr" and not replaces:  # That layout cannot overwrite.
            layout = "zarr"
    total = sum(leaf.nbytes for _, leaf in leaves(trees) if isinstance(leaf, StoredArray))
    with reporting(progress, total, "Copying") as advance:
        options = SaveOptions(
            overwrite=overwrite,
            metadata=contents.metadata,
            layout=layout,
            memory_budget=memory_budget,
            progress=_in_steps(advance),
            alone=True,
            is_copy=True,
        )
        _, write = prepare(
            destination.location, lambda: (trees, json_items), options, snapshot=False
        )
        write()


def _in_steps(advance: Callable[[int], None]) -> Progress:
    """Passes on a save's running total, so that the bar is the copy's own."""
    reported = 0

    def listen(done: int, total: int) -> None:
        nonlocal reported
        advance(done - reported)
        reported = done

    return listen


def _copy_files(
    contents: Contents,
    sizes: dict[str, int],
    destination: Folder,
    memory_budget: int,
    progress: Progress,
) -> None:
    source = contents.folder
    held = (
        _BYTES_PER_WORKER if destination.capabilities.streaming_writes else 2 * max(sizes.values())
    )
    workers = min(destination.workers, memory_budget // max(1, held))
    # An item needs a marker of its own for Orbax to read it on marker storage.
    markers = [join(item, names.MARKER) for item in contents.kinds if item != WHOLE]
    markers = [name for name in markers if name not in sizes]
    with protocols.begin(destination, overwrite=False, fixed_names=[*sizes, *markers]) as attempt:
        with contents.unchanged(), reporting(progress, sum(sizes.values()), "Copying") as advance:

            def copy(name: str) -> None:
                pieces = functools.partial(_pieces, source, name, sizes[name], advance)
                attempt.work.create(name, lambda: Parts(pieces(), sizes[name]))

            parallel_map(copy, sizes, workers)
        attempt.work.map(lambda name: attempt.work.write(name, ITEM_MARKER_TEXT), markers)
        _verify_copy(attempt.work, source, memory_budget)
        attempt.commit(Draft(data=sizes), as_orbax=True)


def _pieces(
    source: Folder, name: str, size: int, advance: Callable[[int], None]
) -> Iterator[Buffer]:
    for offset in range(0, size, _PIECE_BYTES):
        piece = source.read(name, offset, min(_PIECE_BYTES, size - offset))
        yield piece
        advance(len(piece))


def _verify_copy(work: Folder, source: Folder, memory_budget: int) -> None:
    """Orbax's files can be checked only as a whole, so the copy is read back before its commit."""
    found = inspect(work)
    status = Status(found.state, found.marker, children=foreign.visible(work))
    report = verify_contents(contents_of(work, status), memory_budget, None)
    if not report.ok:
        raise CorruptCheckpointError(
            f"{source} is damaged, and was not copied: {report.problems[0]}"
        )
