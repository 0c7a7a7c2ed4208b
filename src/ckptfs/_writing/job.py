"""Writing a checkpoint: agree, claim, write chunks, index, commit."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np

from ckptfs._chunks.writer import CHUNK_ROW, ChunkWriter, Written
from ckptfs._commit import names, protocols
from ckptfs._commit.record import Draft
from ckptfs._formats.detect import WHOLE
from ckptfs._formats.native import body as native
from ckptfs._formats.native.views import METRICS_ITEM, checkpoint_views
from ckptfs._model.documents import to_json
from ckptfs._model.tree import ArrayLeaf, describe
from ckptfs._progress import Progress, reporting
from ckptfs._runtime.group import Group
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import join
from ckptfs._writing.plan import Gathered
from ckptfs.errors import ProcessError, TreeMismatchError


@dataclass
class Content:
    trees: dict[str, Gathered]
    json_items: dict[str, Any] = field(default_factory=dict)
    metadata: Any = None


@dataclass
class Write:
    folder: Folder
    content: Content
    group: Group
    overwrite: bool
    memory_budget: int
    progress: Progress

    def run(self) -> None:
        with self.group.taking_part():
            self._agree_on_trees()
            if self.group.index == 0:
                self._lead()
            else:
                self._follow()
            self.group.broadcast("committed")

    def _lead(self) -> None:
        trees = self.content.trees
        fixed = [join(item, name) for item in trees for name in trees[item].plan.fixed_names]
        with protocols.begin(self.folder, overwrite=self.overwrite, fixed_names=fixed) as attempt:
            spanning = {item: tree.spanning for item, tree in trees.items()}
            self.group.broadcast([attempt.id, attempt.work is not self.folder, spanning])
            try:
                own = self._write_chunks(attempt.work, attempt.id)
            except Exception:
                with contextlib.suppress(Exception):
                    self.group.gather(b"")
                raise
            shares = [own, *map(decode_share, self.group.gather(b"")[1:])]
            attempt.commit(draft_checkpoint(self.content, shares, attempt.id))

    def _follow(self) -> None:
        attempt, is_temporary, spanning = self.group.broadcast()
        name = names.temporary_name(self.folder.name, attempt)
        work = self.folder.parent / name if is_temporary else self.folder
        if not work.exists(names.attempt_file(attempt, names.CLAIM)):
            raise ProcessError(
                f"{self.folder} does not show what process 0 wrote. All processes must save to "
                "the same place, on storage that they share"
            )
        for item, tree in self.content.trees.items():
            for row in spanning[item]:
                tree.chunks += tree.host_local.pop(row, [])
        self.group.gather(encode_share(self._write_chunks(work, attempt)))

    def _write_chunks(self, work: Folder, attempt: str) -> dict[str, Written]:
        trees = self.content.trees
        total = sum(tree.values.parts[c.row].nbytes for tree in trees.values() for c in tree.chunks)
        with reporting(self.progress, total, "Saving") as advance:
            return {
                item: self._write_tree(work / item, tree, attempt, advance)
                for item, tree in trees.items()
            }

    def _write_tree(
        self, folder: Folder, tree: Gathered, attempt: str, advance: Callable[[int], None]
    ) -> Written:
        compressed = any(leaf.type.metadata.compressed for leaf in tree.plan.arrays)
        copies = tree.values.copies(compressed)
        writer = ChunkWriter(folder, tree.values.fetch, advance, self.memory_budget, copies)
        if tree.plan.layout == "zarr":
            return writer.write_separately(tree.chunks)
        return writer.write_packed(
            tree.chunks, lambda n: native.data_file(attempt, self.group.index, n)
        )

    def _agree_on_trees(self) -> None:
        """Compares digests, and only on a mismatch fetches a whole outline to name the leaves."""
        if self.group.size == 1:
            return
        outline = _outline(self.content)
        digests = self.group.gather(hashlib.sha256(to_json(outline)).digest())
        odd = self.group.broadcast(
            next((p for p, d in enumerate(digests) if d != digests[0]), None)
        )
        if odd is None:
            return
        outlines = self.group.gather(to_json(outline) if self.group.index == odd else b"")
        message = None
        if outlines:
            theirs = json.loads(outlines[odd])
            lines = [f"process 0 has {line}" for line in sorted(set(outline) - set(theirs))[:10]]
            lines += [
                f"process {odd} has {line}" for line in sorted(set(theirs) - set(outline))[:10]
            ]
            message = f"process {odd} passed a different tree than process 0: {'; '.join(lines)}"
        raise TreeMismatchError(f"cannot save to {self.folder}: {self.group.broadcast(message)}")


def _outline(content: Content) -> list[str]:
    """All that must be the same on every process. Values outside arrays need not be."""

    def summary(value: Any) -> str:
        if not isinstance(value, ArrayLeaf):
            return type(value).__name__
        metadata = value.type.metadata
        chunks = f"{'zstd ' * metadata.compressed}chunks of {metadata.chunks}"
        return f"{metadata.dtype}{list(metadata.shape)} in {chunks}"

    return [
        f"{describe((item, *path) if item else path)} as {summary(value)} ({tree.plan.layout})"
        for item, tree in content.trees.items()
        for path, value, _ in tree.plan.entries
    ]


def draft_checkpoint(content: Content, shares: Sequence[dict[str, Written]], attempt: str) -> Draft:
    drafts = {
        item: native.draft_tree(tree.plan, [share[item] for share in shares], attempt)
        for item, tree in content.trees.items()
    }
    if WHOLE in drafts:
        draft = drafts[WHOLE]
    else:
        info = {
            "json_items": list(content.json_items),
            "metrics": content.json_items.get(METRICS_ITEM),
        }
        draft = Draft(info=info, body=to_json(content.json_items), items=drafts)
    draft.info["metadata"] = content.metadata
    draft.views.update(checkpoint_views(draft, content.json_items))
    return draft


def encode_share(share: dict[str, Written]) -> bytes:
    return bytes(
        msgpack.packb(
            {i: (w.files, w.rows.tobytes(), w.places.tobytes()) for i, w in share.items()}
        )
    )


def decode_share(message: bytes) -> dict[str, Written]:
    return {
        item: Written(files, np.frombuffer(rows, np.int64), np.frombuffer(places, CHUNK_ROW))
        for item, (files, rows, places) in msgpack.unpackb(message).items()
    }
