"""Finding out what is committed at a location, whoever wrote it."""

from __future__ import annotations

import abc
import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any

from ckptfs._commit import foreign, names
from ckptfs._commit.record import SIGNATURES, Record
from ckptfs._commit.status import State, Status, inspect, owning_step
from ckptfs._formats.native import body as native
from ckptfs._formats.native.views import METRICS_ITEM
from ckptfs._formats.orbax.reader import lost_marker, read_json, read_orbax_tree
from ckptfs._model.documents import expect, expect_shallow, expect_time, parsing
from ckptfs._model.tree import StoredTree
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import is_key
from ckptfs._storage.location import commits_by_rename
from ckptfs.errors import (
    CkptfsError,
    CorruptCheckpointError,
    IncompleteCheckpointError,
    InvalidArgumentError,
    NotACheckpointError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)

WHOLE = ""
"""The item name of a tree that is the whole checkpoint."""

_LEVELS_SEARCHED = 6


class Contents(abc.ABC):
    """A committed checkpoint's items. `kinds` maps each name to "tree", "json" or "other"."""

    record: Record | None = None
    kinds: dict[str, str]
    metadata: Any
    time: float | None

    def __init__(self, folder: Folder, status: Status) -> None:
        self.folder, self.status = folder, status
        self.named_item: str | None = None
        """The item whose own folder the caller named."""

    @abc.abstractmethod
    def read(self, item: str) -> StoredTree:
        """Reads an item's structure, or a JSON item's value."""

    @property
    def metrics(self) -> Any:
        return self.read(METRICS_ITEM).root if self.kinds.get(METRICS_ITEM) == "json" else None

    def choose(self, item: str | None) -> str:
        """The item meant, or an error that lists the choices."""
        if self.named_item and item not in (None, self.named_item):
            raise InvalidArgumentError(f"{self.folder / self.named_item} is not the item {item!r}")
        item = item or self.named_item or self.obvious_item
        if item is not None and item in self.kinds:
            return item
        if WHOLE in self.kinds:
            raise NotFoundError(f"{self.folder} is a single tree, with no item {item!r}")
        if item is None:
            raise InvalidArgumentError(
                f"{self.folder} has the items {list(self.kinds)}; choose one with item="
            )
        raise NotFoundError(f"{self.folder} has no item {item!r}, only {list(self.kinds)}")

    @property
    def obvious_item(self) -> str | None:
        trees = [name for name, kind in self.kinds.items() if kind == "tree"]
        candidates = ["default"] if "default" in trees else trees or list(self.kinds)
        return candidates[0] if len(candidates) == 1 else None

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Tells a checkpoint that was replaced or deleted during the block from a damaged one."""
        try:
            yield
        except CorruptCheckpointError as error:
            self._check_unchanged(error)
            raise
        if self.record is None:
            self._check_unchanged(None)  # Orbax's files have no checksums that would show it.

    def _check_unchanged(self, cause: Exception | None) -> None:
        now = inspect(self.folder)
        if (now.state, now.marker) != (self.status.state, self.status.marker):
            raise IncompleteCheckpointError(
                f"{self.folder} was replaced or deleted while it was being read; open it again"
            ) from cause
        if cause and isinstance(cause.__cause__, NotFoundError) and self._was_put_back():
            raise IncompleteCheckpointError(
                f"{self.folder} was moved for a moment while it was being read; open it again"
            ) from cause

    def _was_put_back(self) -> bool:
        """A deletion that renames a checkpoint away, and then finds it locked, renames it back."""
        if self.status.pointer and self.folder.can_be_renamed():
            with contextlib.suppress(CkptfsError):
                files = Record(self.folder, self.status.pointer).family_sizes()
                return files.keys() <= self.folder.entries().keys()
        return False

    def _json_item(self, item: str, value: Any) -> StoredTree:
        """Run it inside `parsing`."""
        expect_shallow(value)
        return StoredTree(self.folder / item, value, lambda leaf, position: None, "json")


class _Ours(Contents):
    record: Record

    def __init__(self, folder: Folder, status: Status, *, with_body: bool) -> None:
        super().__init__(folder, status)
        assert status.pointer
        with self.unchanged():
            self.record = Record(folder, status.pointer, with_body=with_body)
        self.metadata, self.time = self.record.info.get("metadata"), self.record.time
        self.kinds = {WHOLE: "tree"}
        if "json_items" in self.record.info:
            with parsing(self.record.path):
                listed = [_item_name(name) for name in self.record.info["json_items"]]
            self.kinds = dict.fromkeys(self.record.items, "tree") | dict.fromkeys(listed, "json")

    @property
    def metrics(self) -> Any:
        return self.record.info.get("metrics")

    def read(self, item: str) -> StoredTree:
        with self.unchanged():
            if item in self.record.items:
                pointer = self.record.items[item]
                return native.read_tree(Record(self.folder / item, pointer, with_body=True))
            if not self.record.body:
                self.record = Record(self.folder, self.record.pointer, with_body=True)
            if item == WHOLE:
                return native.read_tree(self.record)
            with parsing(self.record.path):
                return self._json_item(item, json.loads(self.record.body)[item])


class _Orbax(Contents):
    def __init__(self, folder: Folder, status: Status) -> None:
        super().__init__(folder, status)
        with parsing(folder / names.CHECKPOINT_METADATA):
            fields = read_json(folder, names.CHECKPOINT_METADATA) or {}
            self.metadata = fields.get("custom_metadata") or fields.get("custom") or None
            expect_shallow(self.metadata)
            committed = fields.get("commit_timestamp_nsecs")
            self.time = None if committed is None else expect_time(committed / 1e9)
            handlers = fields.get("item_handlers")
            listed = list(map(_item_name, handlers)) if isinstance(handlers, dict) else []
        self._children = {WHOLE: status.children}
        self.kinds = {WHOLE: _kind(folder, status.children)}
        if self.kinds[WHOLE] == "other":
            folders = {name[:-1] for name in status.children if name.endswith("/")}
            items = sorted({*listed, *filter(_may_be_item, folders)})
            inside = folder.map(lambda item: foreign.visible(folder / item), items)
            self._children = dict(zip(items, inside, strict=True))
            self.kinds = {item: _kind(folder / item, self._children[item]) for item in items}
        if any(_is_ours(folder / item, inside) for item, inside in self._children.items()):
            with self.unchanged():
                raise lost_marker(folder)
        if not self.kinds or not all(self._children.values()):
            gone = next((i for i in self.kinds if not self._children[i]), names.TREE_METADATA)
            with self.unchanged():
                raise CorruptCheckpointError(f"{folder / gone} is missing")

    def read(self, item: str) -> StoredTree:
        folder, children = self.folder / item, self._children[item]
        if self.kinds[item] == "other":
            raise UnsupportedError(
                f"{folder} is neither a pytree nor JSON; it needs its own Orbax handler"
            )
        with self.unchanged():
            if self.kinds[item] == "tree":
                return read_orbax_tree(folder, children)
            (file,) = set(children).intersection(foreign.JSON_ITEM_FILES)
            with parsing(folder / file):
                return self._json_item(item, json.loads(folder.read(file)))


def _is_ours(folder: Folder, children: Collection[str]) -> bool:
    signature = SIGNATURES[names.TREE_METADATA]
    # A record alone proves nothing: it may be that of an overwrite that has yet to commit.
    return bool(names.attempts_with(names.RECORD, children)) and (
        foreign.peek(folder, names.TREE_METADATA, len(signature)) == signature
    )


def _item_name(name: object) -> str:
    if not is_key(expect(name, str)) or "/" in str(name):
        raise ValueError(f"{name!r} is not an item's name")
    return str(name)


def _may_be_item(name: str) -> bool:
    return name not in (names.LOCK, "d") and not name.startswith((".", "ocdbt.process_"))


def _kind(folder: Folder, children: Any) -> str:
    if foreign.holds_tree(folder, children):
        return "tree"
    return "json" if len(set(children).intersection(foreign.JSON_ITEM_FILES)) == 1 else "other"


def contents_of(folder: Folder, status: Status, *, with_body: bool = False) -> Contents:
    """For a folder that is known to hold a checkpoint."""
    return _Ours(folder, status, with_body=with_body) if status.pointer else _Orbax(folder, status)


def find_contents(folder: Folder, *, allow_unmarked: bool = False) -> Contents:
    """Opens a checkpoint or one of its items, or explains why that cannot be done."""
    status = inspect(folder)
    if status.pointer and not status.pointer.is_item:
        return contents_of(folder, status, with_body=True)
    if names.is_temporary(folder.parent.name) and status.state is not State.ABSENT:
        raise _unfinished(folder.parent)
    # An item's own marker is only a view, so its step has the last word.
    if step := owning_step(folder):
        return _as_item(contents_of(folder.parent, step, with_body=True), folder.name)
    if status.error:
        raise status.error
    if status.state is State.UNFINISHED:
        raise _unfinished(folder)
    if status.state is State.COMMITTED:
        return contents_of(folder, status, with_body=True)

    parent = _inspect_if_allowed(folder.parent) if folder.name and status.children else None
    if parent and parent.state is State.UNFINISHED:
        raise _unfinished(folder.parent)
    if parent and parent.state in (State.COMMITTED, State.UNMARKED) and not parent.pointer:
        step_contents = _Orbax(folder.parent, parent)
        if folder.name in step_contents.kinds and (
            parent.state is State.COMMITTED or allow_unmarked
        ):
            return _as_item(step_contents, folder.name)
    if status.state is State.OTHER and foreign.holds_bare_items(folder, status.children):
        if allow_unmarked or commits_by_rename(folder.location):
            return _Orbax(folder, status)
    elif status.state is not State.UNMARKED:
        raise _not_a_checkpoint(folder, status)
    if allow_unmarked:
        return _Orbax(folder, status)
    raise IncompleteCheckpointError(
        f"{folder} has no {names.MARKER}, which on this storage is what shows that a save "
        "finished. Older Orbax releases wrote none on local disks, so a checkpoint copied from "
        "there lacks it. If you know that it is complete, pass allow_unmarked=True"
    )


def _as_item(contents: Contents, item: str) -> Contents:
    contents.named_item = item
    return contents


def _inspect_if_allowed(folder: Folder) -> Status | None:
    with contextlib.suppress(StorageError):
        return inspect(folder.with_retries(0))
    return None


def _unfinished(folder: Folder) -> IncompleteCheckpointError:
    return IncompleteCheckpointError(
        f"{folder} is not committed: it has no {names.MARKER}, or has a temporary name. A save or "
        "a deletion is under way there, or was cut short"
    )


def _not_a_checkpoint(folder: Folder, status: Status) -> CkptfsError:
    if status.state is State.ABSENT and not folder.is_file():
        return NotFoundError(f"there is no checkpoint at {folder}")
    folders = [name[:-1] for name in status.children if name.endswith("/")]
    steps = sorted(filter(names.looks_like_step, folders), key=lambda n: (len(n), n), reverse=True)
    for name in (steps + sorted(folders))[:20]:
        inside = _inspect_if_allowed(folder / name)
        if inside and inside.state in (State.COMMITTED, State.UNMARKED):
            what = "the root of a run" if name in steps else "a folder of checkpoints"
            return NotACheckpointError(
                f"{folder} is {what}, not a checkpoint. Did you mean {folder / name}?"
                + " CheckpointManager finds the latest step." * (name in steps)
            )
    above = folder
    for _ in range(min(_LEVELS_SEARCHED, folder.location.key.count("/") + 1)):
        above = above.parent
        with contextlib.suppress(StorageError):
            signs = (names.MARKER, names.TREE_METADATA, names.CHECKPOINT_METADATA, names.MANIFEST)
            if any(map(above.with_retries(0).exists, signs)) and "ocdbt.process_" not in above.name:
                return NotACheckpointError(
                    f"{folder} is inside a checkpoint, but is not an item. Did you mean {above}? "
                    "subtree= loads part of a tree"
                )
    return NotACheckpointError(f"{folder} is not a checkpoint")
