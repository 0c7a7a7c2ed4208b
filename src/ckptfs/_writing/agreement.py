"""Making sure that the processes of a joint save mean the same tree and the same storage."""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection

from ckptfs._commit import names
from ckptfs._commit.attempt import Ticket
from ckptfs._model.documents import to_json
from ckptfs._model.tree import ArrayLeaf, Node, describe
from ckptfs._runtime.group import Group
from ckptfs._storage.folder import Folder
from ckptfs._storage.retry import wait_until
from ckptfs._writing.plan import SavePlan
from ckptfs.errors import ProcessError, StorageError, TreeMismatchError

_shared_mounts: set[str] = set()
"""Folders in which this process has seen a leader's files."""


def agree_on_plan(plan: SavePlan, group: Group) -> None:
    """Compares digests, and only on a mismatch fetches a whole outline to name the leaves."""
    if group.size == 1:
        return
    outline = _outline(plan)
    digests = group.gather(hashlib.sha256(to_json(outline)).digest())
    odd = group.broadcast(next((p for p, d in enumerate(digests) if d != digests[0]), None))
    if odd is None:
        return
    message = None
    if outlines := group.gather(to_json(outline) if group.index == odd else b""):
        ours, theirs = set(outline), set(json.loads(outlines[odd]))
        lines = [f"process 0 has {line}" for line in sorted(ours - theirs)[:10]]
        lines += [f"process {odd} has {line}" for line in sorted(theirs - ours)[:10]]
        message = f"process {odd} passed a different tree than process 0: {'; '.join(lines)}"
    raise TreeMismatchError(f"cannot save to {plan.folder}: {group.broadcast(message)}")


def _outline(plan: SavePlan) -> list[str]:
    """All that must be the same on every process. Values outside arrays need not be."""

    def summary(value: Node) -> str:
        if not isinstance(value, ArrayLeaf):
            return type(value).__name__
        metadata = value.type.metadata
        chunks = f"{'zstd ' * metadata.compressed}chunks of {metadata.chunks}"
        return f"{metadata.dtype}{list(metadata.shape)} in {chunks}"

    return [
        f"{describe((name, *path) if name else path)} as {summary(value)} ({tree.layout})"
        for name, tree in plan.trees.items()
        for path, value, _ in tree.entries
    ]


def confirm_shared(folder: Folder, ticket: Ticket, written: Collection[str], wait: float) -> None:
    """Raises, and takes back what a follower wrote, unless its folder shows the leader's claim.

    Mounts cache listings and misses, some for minutes. So this looks only after writing, which
    makes a new folder known to the mount, and only by listing. A folder that was listed before
    the claim may never show it in time; there, an earlier sight of the leader's files must do.
    """
    work, is_path = ticket.work_folder(folder), isinstance(folder.location, os.PathLike)
    is_bucket_mount = is_path and not folder.capabilities.atomic_rename
    if not written or (is_bucket_mount and str(folder.parent) in _shared_mounts):
        return
    signs = {names.attempt_file(ticket.attempt, names.CLAIM)}
    if is_bucket_mount and ticket.replaced:
        signs.add(names.attempt_file(ticket.replaced, names.RECORD))
    if not wait_until(lambda: not signs.isdisjoint(work.children()), wait if is_path else 0):
        with contextlib.suppress(StorageError):
            work.delete(*filter(names.attempt_of, written))
        raise elsewhere(folder)
    if is_bucket_mount:
        _shared_mounts.add(str(folder.parent))


def elsewhere(folder: Folder) -> ProcessError:
    return ProcessError(
        f"{folder} does not show what process 0 wrote. All processes must save to the same "
        "place, on storage that they share"
    )
