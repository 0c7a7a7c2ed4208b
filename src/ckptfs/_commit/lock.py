"""Locks that keep a checkpoint from being deleted or overwritten."""

from ckptfs._commit import names
from ckptfs._commit.status import State, inspect
from ckptfs._storage.folder import Folder
from ckptfs.errors import IncompleteCheckpointError, LockedError, NotFoundError


def is_locked(folder: Folder) -> bool:
    # Ours is a file, since Orbax takes a folder in a step for an item. Orbax's own is a folder.
    inside = folder / names.LOCK
    if inside.exists_on_disk() or folder.exists(names.LOCK):
        return True
    return folder.capabilities.listable and bool(inside.children())


def refuse_locked(folder: Folder) -> None:
    if is_locked(folder):
        raise LockedError(f"{folder} is locked; release it with ckptfs.utils.unlock")


def lock(folder: Folder) -> None:
    """Locks a checkpoint. A deletion under way either sees the lock or makes this fail."""
    folder.require_writable()
    checkpoints = (State.COMMITTED, State.UNMARKED)
    if inspect(folder).state not in checkpoints:
        raise NotFoundError(f"{folder} is not a committed checkpoint, so it cannot be locked")
    # A lock that is there already may be about to fail, so it proves nothing.
    if is_new := not is_locked(folder):
        folder.write(names.LOCK, b"")
    deleting = names.attempts_with(names.PENDING, folder.children())
    status = inspect(folder)
    if status.pointer:
        deleting.discard(status.pointer.attempt)
    if deleting or status.state not in checkpoints:
        if is_new:
            folder.delete(names.LOCK)
        raise IncompleteCheckpointError(
            f"{folder} is being deleted. If that deletion was cut short, run ckptfs.cleanup"
        )


def unlock(folder: Folder) -> None:
    folder.require_writable()
    folder.delete(names.LOCK)
    (folder / names.LOCK).delete_tree()
