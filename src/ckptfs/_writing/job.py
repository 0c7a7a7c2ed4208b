"""Running a save: agree, claim, write, index, commit.

Every process of the group runs the same job on its own plan, on any thread. All of them write
chunks, and only the first touches the commit protocol. If one fails, the others hear of it at
their next exchange, so all leave with the same outcome.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgpack
import numpy as np

from ckptfs._chunks.writer import CHUNK_ROW, ChunkWriter, Written
from ckptfs._commit import protocols
from ckptfs._commit.attempt import Ticket
from ckptfs._commit.record import Draft
from ckptfs._formats.native import body
from ckptfs._progress import reporting
from ckptfs._runtime.group import Group
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import join
from ckptfs._writing.agreement import agree_on_plan, confirm_shared, elsewhere
from ckptfs._writing.plan import SavePlan


@dataclass(frozen=True)
class SaveJob:
    plan: SavePlan
    group: Group

    def run(self) -> None:
        with self.group.taking_part():
            agree_on_plan(self.plan, self.group)
            if self.group.index == 0:
                self._lead()
            else:
                self._follow()
            self.group.broadcast("committed")

    def _lead(self) -> None:
        plan, group = self.plan, self.group
        spanning = {name: share.spanning for name, share in plan.shares.items()}
        with protocols.begin(plan.folder, plan.options.overwrite, plan.fixed_names) as attempt:
            group.broadcast([attempt.ticket, spanning])
            try:
                own = self._write(attempt.work, attempt.id, spanning)
            except Exception:
                # The others must have stopped writing before the attempt's files are removed.
                with contextlib.suppress(Exception):
                    group.gather(b"")
                raise
            written = [own, *map(decode_written, group.gather(b"")[1:])]
            attempt.commit(index(plan, written, attempt.id))

    def _follow(self) -> None:
        fields, spanning = self.group.broadcast()
        ticket = Ticket(*fields)
        work = ticket.work_folder(self.plan.folder)
        if ticket.name != self.plan.folder.name:
            raise elsewhere(self.plan.folder)
        written = self._write(work, ticket.attempt, spanning)
        confirm_shared(self.plan.folder, ticket, _sizes(written), self.group.patience)
        self.group.gather(encode_written(written))

    def _write(
        self, work: Folder, attempt: str, spanning: Mapping[str, Sequence[int]]
    ) -> dict[str, Written]:
        options, shares, written = self.plan.options, self.plan.shares, {}
        chunks = {name: share.chunks(spanning[name]) for name, share in shares.items()}
        total = sum(shares[name].values.nbytes(chunks[name]) for name in chunks)
        with reporting(options.progress, total, options.activity) as advance:
            for name, tree in self.plan.trees.items():
                values = shares[name].values
                copies = values.copies(any(leaf.type.metadata.compressed for leaf in tree.arrays))
                writer = ChunkWriter(
                    work / name, values.fetch, advance, options.memory_budget, copies
                )
                written[name] = body.write_chunks(
                    tree, writer, chunks[name], attempt, self.group.index
                )
        return written


def index(plan: SavePlan, written: Sequence[Mapping[str, Written]], attempt: str) -> Draft:
    """Merges what each process wrote into the record, the OCDBT index and Orbax's files."""
    drafts = {
        name: body.draft_tree(tree, [each[name] for each in written], attempt)
        for name, tree in plan.trees.items()
    }
    return plan.content.draft(drafts)


def _sizes(written: Mapping[str, Written]) -> dict[str, int]:
    return {join(name, file): n for name, each in written.items() for file, n in each.files.items()}


def encode_written(written: Mapping[str, Written]) -> bytes:
    fields = {name: (w.files, w.rows.tobytes(), w.places.tobytes()) for name, w in written.items()}
    return bytes(msgpack.packb(fields))


def decode_written(message: bytes) -> dict[str, Written]:
    return {
        name: Written(files, np.frombuffer(rows, np.int64), np.frombuffer(places, CHUNK_ROW))
        for name, (files, rows, places) in msgpack.unpackb(message).items()
    }
