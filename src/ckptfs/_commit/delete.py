"""Deleting a checkpoint: first un-commit it in one step, then remove its files."""

import os
from collections.abc import Callable

from ckptfs._commit import leftovers, names
from ckptfs._commit.lock import is_locked, refuse_locked
from ckptfs._commit.status import State, Status, inspect, refuse_item
from ckptfs._storage.folder import Folder
from ckptfs.errors import IncompleteCheckpointError, LockedError, NotACheckpointError

_MOST_PASSES = 10


def check_deletable(folder: Folder) -> Status:
    """Raises what `delete` would, and changes nothing."""
    folder.require_writable()
    status = inspect(folder)
    if status.state is State.OTHER or (status.state is State.ABSENT and folder.is_file()):
        raise NotACheckpointError(f"{folder} is not a checkpoint, so ckptfs will not delete it")
    refuse_item(folder, status, "delete")
    if status.state is not State.ABSENT:
        refuse_locked(folder)
    return status


def delete(folder: Folder) -> None:
    status = check_deletable(folder)
    if status.state is State.ABSENT:
        return
    if isinstance(folder.location, os.PathLike) and os.path.islink(folder.location):
        return folder.delete_tree()  # Only the link goes.
    if status.state is State.UNFINISHED and not names.is_temporary(folder.name):
        # Nothing proves that the other files here belong to the save.
        return _delete_in_place(folder, lambda listing: _unfinished_files(folder, listing))
    if folder.can_be_renamed():
        return _delete_by_rename(folder)
    _delete_in_place(folder, lambda listing: listing)


def _delete_by_rename(folder: Folder) -> None:
    """Writes nothing, so it works on a full disk."""
    trash = leftovers.move_to_trash(folder)
    if is_locked(trash):
        trash.rename_to(folder)
        raise LockedError(f"{folder} was locked just now, and stays")
    trash.delete_tree()


def _delete_in_place(folder: Folder, choose: Callable[[set[str]], set[str]]) -> None:
    """Deletes what `choose` picks from the listing, until a racing save has added nothing."""
    deletion = names.new_attempt()
    pending = names.attempt_file(deletion, names.PENDING)
    files = choose(set(folder.entries())) - {names.LOCK}
    for _ in range(_MOST_PASSES):
        # Without this list, what a crash leaves could pass for an old Orbax checkpoint.
        leftovers.write_note(folder, deletion, names.PENDING, files - {names.MARKER})
        if is_locked(folder):
            folder.delete(pending)
            raise LockedError(f"{folder} was locked just now, and stays")
        folder.delete(*files & {names.MARKER})
        # A writer looks for its claim before it commits, and for its record afterwards.
        writers = names.attempts_with(names.CLAIM, files)
        claims = [names.attempt_file(attempt, names.CLAIM) for attempt in writers]
        folder.delete(*claims)
        sealed = writers | names.attempts_with(names.RECORD, files)
        records = [names.attempt_file(attempt, names.RECORD) for attempt in sealed]
        folder.delete(*records)
        leftovers.remove(folder, files - {names.MARKER, *claims, *records})
        files = choose(set(folder.entries())) - {names.LOCK, pending}
        # Two deletions must not keep each other going with their lists.
        if len(files) == len(names.attempts_with(names.PENDING, files)):
            return folder.delete(pending)
    raise IncompleteCheckpointError(
        f"{folder}: files keep appearing there while it is deleted. Stop the save that writes "
        "them, and delete it again"
    )


def _unfinished_files(folder: Folder, listing: set[str]) -> set[str]:
    if names.MARKER in listing or not names.ORBAX_FILES.isdisjoint(listing):
        return listing  # It was a whole checkpoint once.
    files = set[str]().union(*leftovers.attempts_in(listing).values())
    for attempt in names.attempts_with(names.PENDING, listing):
        files |= leftovers.noted_files(folder, attempt, names.PENDING, listing)
    return files
