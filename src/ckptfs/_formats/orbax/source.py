"""Opening a checkpoint that Orbax wrote. It has no record, so its files' names tell its items."""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from typing import cast

from ckptfs._chunks.stored import StoredTree
from ckptfs._commit import foreign, names
from ckptfs._commit.record import SIGNATURES
from ckptfs._commit.status import State, Status, inspect, inspect_if_allowed, unfinished
from ckptfs._formats import base
from ckptfs._formats.base import METRICS_ITEM, Item, Kind, Place, Selection
from ckptfs._formats.orbax.reader import lost_marker, read_json, read_orbax_tree
from ckptfs._model.documents import JsonValue, expect_shallow, expect_time, parsing
from ckptfs._model.report import Report
from ckptfs._model.zarr_metadata import ArrayMetadata
from ckptfs._storage.folder import Folder
from ckptfs._storage.location import commits_by_rename
from ckptfs.errors import CorruptCheckpointError, IncompleteCheckpointError, UnsupportedError


class OrbaxFormat(base.Format):
    def open(self, place: Place) -> Selection | None:
        folder, status = place.folder, place.status
        if status.state is State.COMMITTED:
            return Selection(_Source(folder, status))
        if as_item := _open_as_item(place):
            return as_item
        is_bare = status.state is State.OTHER and foreign.holds_bare_items(folder, status.children)
        if not (is_bare or status.state is State.UNMARKED):
            return None
        if place.allow_unmarked or (is_bare and commits_by_rename(folder.location)):
            return Selection(_Source(folder, status))
        raise IncompleteCheckpointError(
            f"{folder} has no {names.MARKER}, which on this storage is what shows that a save "
            "finished. Older Orbax releases wrote none on local disks, so a checkpoint copied from "
            "there lacks it. If you know that it is complete,"
        ).with_hint("pass allow_unmarked=True", command="pass --allow-unmarked")


def _open_as_item(place: Place) -> Selection | None:
    folder = place.folder
    step = inspect_if_allowed(folder.parent) if folder.name and place.status.children else None
    if not step or step.pointer:
        return None
    if step.state is State.UNFINISHED:
        raise unfinished(folder.parent)
    if step.state is State.COMMITTED or (step.state is State.UNMARKED and place.allow_unmarked):
        source = _Source(folder.parent, step)
        return Selection(source, folder.name) if folder.name in source.kinds else None
    return None


class _Source(base.Source):
    def __init__(self, folder: Folder, status: Status) -> None:
        self.folder, self.status = folder, status
        with parsing(folder / names.CHECKPOINT_METADATA):
            fields = read_json(folder, names.CHECKPOINT_METADATA) or {}
            self.metadata = fields.get("custom_metadata") or fields.get("custom") or None
            expect_shallow(self.metadata)
            committed = fields.get("commit_timestamp_nsecs")
            self.time = None if committed is None else expect_time(committed / 1e9)
            handlers = fields.get("item_handlers")
            listed = [*map(base.expect_item_name, handlers)] if isinstance(handlers, dict) else []
        self._children: dict[Item, Collection[str]] = {None: status.children}
        self.kinds = {None: _kind(folder, status.children)}
        if self.kinds[None] is Kind.OPAQUE:
            folders = {name[:-1] for name in status.children if name.endswith("/")}
            items = sorted({*listed, *filter(_may_be_item, folders)})
            inside = folder.map(lambda item: foreign.visible(folder / item), items)
            self._children = dict(zip(items, inside, strict=True))
            self.kinds = {item: _kind(folder / item, self._children[item]) for item in items}
        with super().unchanged():
            if any(_is_ours(folder / (i or ""), inside) for i, inside in self._children.items()):
                raise lost_marker(folder)
            if not self.kinds or not all(self._children.values()):
                gone = next((i for i in self.kinds if not self._children[i]), names.TREE_METADATA)
                raise CorruptCheckpointError(f"{folder / (gone or '')} is missing")

    @property
    def metrics(self) -> JsonValue:
        has_metrics = self.kinds.get(METRICS_ITEM) is Kind.JSON
        return cast(JsonValue, self.read(METRICS_ITEM).root) if has_metrics else None

    def read(self, item: Item) -> StoredTree:
        folder, children = self.folder / (item or ""), self._children[item]
        if self.kinds[item] is Kind.OPAQUE:
            raise UnsupportedError(
                f"{folder} is neither a pytree nor JSON; it needs its own Orbax handler"
            )
        with self.unchanged():
            if self.kinds[item] is Kind.TREE:
                return read_orbax_tree(folder, children)
            (file,) = set(children).intersection(foreign.JSON_ITEM_FILES)
            with parsing(folder / file):
                return StoredTree(folder, expect_shallow(json.loads(folder.read(file))))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        with super().unchanged():
            yield
        self.refuse_changed()  # Orbax's files have no checksums that would show a change.

    def check(self, items: Collection[Item], arrays: Sequence[ArrayMetadata]) -> Report:
        checked = (
            "that the metadata parses, the checksums of any index, and that the chunks of "
            f"{len(arrays)} arrays decode to the right size"
        )
        unchecked = []
        if bare := sum(not metadata.checksummed for metadata in arrays):
            unchecked.append(f"the values of {bare} arrays: Orbax stores no checksums of data")
        unchecked.append("strings, scalars and JSON files, which have no checksums")
        if any(metadata.fill is not None for metadata in arrays):
            unchecked.append("missing chunks: this writer left out those that were all zero")
        return Report([], [checked], unchecked)

    def verbatim(self) -> base.Verbatim | None:
        if not self.folder.capabilities.listable:
            return None
        sizes = {
            name: entry.size
            for name, entry in self.folder.entries().items()
            if name != names.MARKER and name.partition("/")[0] != names.LOCK
            if not (names.is_litter(name) or names.attempt_of(name))
        }
        # An item needs a marker of its own for Orbax to read it on marker storage.
        markers = {f"{item}/{names.MARKER}" for item in self.kinds if item} - sizes.keys()
        return _Verbatim(sizes, dict.fromkeys(sorted(markers), names.ITEM_MARKER_TEXT))


class _Verbatim(base.Verbatim):
    def open_copy(self, folder: Folder) -> base.Source:
        found = inspect(folder)
        return _Source(folder, Status(found.state, found.marker, children=foreign.visible(folder)))


def _is_ours(folder: Folder, children: Collection[str]) -> bool:
    signature = SIGNATURES[names.TREE_METADATA]
    # A record alone proves nothing: it may be that of an overwrite that has yet to commit.
    return bool(names.attempts_with(names.RECORD, children)) and (
        foreign.peek(folder, names.TREE_METADATA, len(signature)) == signature
    )


def _may_be_item(name: str) -> bool:
    return name not in (names.LOCK, "d") and not name.startswith((".", "ocdbt.process_"))


def _kind(folder: Folder, children: Collection[str]) -> Kind:
    if foreign.holds_tree(folder, children):
        return Kind.TREE
    is_json = len(set(children).intersection(foreign.JSON_ITEM_FILES)) == 1
    return Kind.JSON if is_json else Kind.OPAQUE
