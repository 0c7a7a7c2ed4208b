"""Incremental saves: cloning the data files of an earlier checkpoint in place of writing them.

A clone gets a name of the new attempt, so the new checkpoint owes nothing to its base. The base is
only ever a short cut. Whatever goes wrong with it, the chunks are written, and the save is right.

Each process takes a digest of each of its chunks. It clones the base's files that consist mostly of
chunks with the same digest at the same place. The other unchanged chunks go into files of their
own, which the next save can clone, and the changed ones into the rest.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from ckptfs._chunks.writer import DIGEST, Chunk, ChunkWriter, Written, stored_crc
from ckptfs._formats.detect import find
from ckptfs._formats.native import body
from ckptfs._formats.native.lineage import Lineage, is_suspect
from ckptfs._formats.native.plan import Skeleton
from ckptfs._formats.native.source import NativeSource
from ckptfs._model.dtypes import Array, bytes_of
from ckptfs._runtime.group import Group
from ckptfs._storage.folder import Folder
from ckptfs._writing.staging import Values
from ckptfs.errors import CkptfsError, StorageError, UnsupportedError

_log = logging.getLogger("ckptfs")

FULL_EVERY = 50
MOST_DEAD_SHARE = 0.25
"""Of the bytes of a cloned file, those that may belong to no chunk of the new checkpoint."""
_PATIENCE_SECONDS = 10.0  # With a base that fails for longer, writing is the faster way.
_CLONED, _UNCHANGED, _CHANGED = range(3)


@dataclass(frozen=True)
class Increment:
    """What the caller asks for. With no base, the save only prepares to be one."""

    base: Folder | None
    full_every: int = FULL_EVERY
    may_clone: bool = True


@dataclass(frozen=True)
class Base:
    """The base as this process found it, with what all have agreed on."""

    trees: dict[str, body.Table] = field(default_factory=dict)
    """By the folder of the new tree."""
    lineage: Lineage | None = None
    """That of the new checkpoint, or None if it is written in full."""

    def write(
        self,
        name: str,
        tree: Skeleton,
        values: Values,
        writer: ChunkWriter,
        chunks: Sequence[Chunk],
        files: body.DataFiles,
    ) -> Written:
        """Stores this process's chunks of one tree."""
        digests, table = _digests(chunks, values, writer), self.trees.get(name)
        is_same = np.zeros(len(chunks), bool)
        cloned = Written.joined([])
        if table is not None:
            rows = np.array([chunk.row for chunk in chunks], np.int64)
            old_rows = table.rows_for(tree)[rows]
            is_same = _compare(table, old_rows, digests, chunks, writer)
            if self.lineage and table.digests is not None:
                cloned = self._clone(table, rows[is_same], old_rows[is_same], writer.folder, files)
        done = set(cloned.rows.tolist())
        writer.advance(values.nbytes([chunk for chunk in chunks if chunk.row in done]))
        parts = [cloned]
        for kind, wanted in ((_UNCHANGED, is_same), (_CHANGED, ~is_same)):
            some = [chunks[n] for n in np.flatnonzero(wanted).tolist() if chunks[n].row not in done]
            parts.append(writer.write_packed(some, files.pattern(kind)))
        written = Written.joined(parts)
        position = {chunk.row: number for number, chunk in enumerate(chunks)}
        written.digests = digests[[position[row] for row in written.rows.tolist()]]
        return written

    def _clone(
        self, table: body.Table, rows: Array, old_rows: Array, work: Folder, files: body.DataFiles
    ) -> Written:
        """Clones the files that are worth it, given the unchanged chunks' new and old rows."""
        places, sources = table.places[old_rows], list(table.files.items())
        alive = np.bincount(places["file"], places["length"].astype(float), len(sources))
        worthy = [
            n for n, (_, size) in enumerate(sources) if 0 < (1 - MOST_DEAD_SHARE) * size <= alive[n]
        ]
        names = {number: files.pattern(_CLONED).format(number) for number in worthy}
        work = work.with_retries(_PATIENCE_SECONDS)
        failures: list[CkptfsError] = []

        def clone(number: int) -> None:
            source, size = sources[number]
            try:
                if not failures:
                    work.clone(names[number], table.folder, source)
                    if work.size(names[number]) != size:
                        raise StorageError(
                            f"{table.folder / source} does not have its {size:,} bytes"
                        )
            except CkptfsError as error:
                failures.append(error)

        work.map(clone, worthy)
        if failures:
            # A base that lacks one file may have other damage, so none of it is used.
            self._take_back(work, list(names.values()), failures[0])
            return Written.joined([])
        is_cloned = np.isin(places["file"], worthy)
        places = places[is_cloned]
        places["file"] = np.searchsorted(worthy, places["file"])
        return Written({names[n]: sources[n][1] for n in worthy}, rows[is_cloned], places)

    def _take_back(self, work: Folder, names: list[str], failure: CkptfsError) -> None:
        if isinstance(failure, UnsupportedError):
            _log.info("writing everything: %s", failure)
        else:
            _log.warning("writing everything, since the base could not be cloned: %s", failure)
        with contextlib.suppress(CkptfsError):
            work.delete(*names)


def agree_on_base(increment: Increment, trees: Sequence[str], group: Group) -> Base:
    """Every process opens the base, and the first says whether it may be cloned."""
    found, lineage = _open(increment.base, trees) if increment.base else ({}, None)
    is_due = lineage is not None and lineage.saves + 1 >= increment.full_every
    is_sound = increment.may_clone and not (lineage and is_suspect(lineage))

    def decide(offers: list[tuple[Lineage | None, bool]]) -> Lineage | None:
        is_agreed = all(sound and seen in (None, offers[0][0]) for seen, sound in offers)
        return lineage.next() if lineage and is_agreed and not is_due else None

    decided = group.decide(decide, (lineage, is_sound))
    return Base(found, decided and Lineage(*decided))


def _open(base: Folder, trees: Sequence[str]) -> tuple[dict[str, body.Table], Lineage | None]:
    try:
        found = find(base.with_retries(_PATIENCE_SECONDS), allow_unmarked=True)
        if not isinstance(source := found.source, NativeSource):
            _log.info("writing everything, since ckptfs did not write the base %s", base)
            return {}, None
        items = {name: name or None for name in trees}
        # A step's state may be the base of a single tree, or the reverse.
        if len(trees) == 1 and items[trees[0]] not in found.items and len(found.candidates) == 1:
            items = {trees[0]: found.candidates[0]}
        tables = {name: source.read_table(item) for name, item in items.items()}
        return {name: table for name, table in tables.items() if table}, source.lineage
    except CkptfsError as error:
        _log.warning("writing everything, since the base cannot be opened: %s", error)
        return {}, None


def _digests(chunks: Sequence[Chunk], values: Values, writer: ChunkWriter) -> Array:
    memos = [values.memo_of(chunk) for chunk in chunks]
    digests = [memo and memo.digests.get(region) for memo, region in memos]
    unknown = [number for number, digest in enumerate(digests) if not digest]
    fresh = writer.survey([chunks[number] for number in unknown], _digest)
    for number, digest in zip(unknown, fresh, strict=True):
        digests[number] = digest
        memo, region = memos[number]
        if memo:
            memo.digests[region] = digest
    return np.array(digests, DIGEST)


def _digest(chunk: Chunk, values: Array) -> bytes:
    return xxhash.xxh3_128_digest(
        bytes_of(np.ascontiguousarray(values, chunk.leaf.type.metadata.dtype))
    )


def _compare(
    table: body.Table, old_rows: Array, digests: Array, chunks: Sequence[Chunk], writer: ChunkWriter
) -> Array:
    """Which chunks are as in the base. If that has no digests, a guess that only guides packing."""
    is_same: Array = old_rows >= 0
    known = np.flatnonzero(is_same)
    if table.digests is not None:
        is_same[known] = table.digests[old_rows[known]] == digests[known]
    else:
        crcs = writer.survey([chunks[number] for number in known.tolist()], stored_crc)
        is_same[known] = table.places["crc"][old_rows[known]] == np.array(crcs, np.uint32)
    return is_same
