"""What a stored format implements.

`detect` offers a place to each `Format` in turn, and the one that recognises it returns a `Source`.
Loading, verifying, copying and the command use nothing else, so none of them knows which format it
has. A source never changes, but the storage under it may. Every read therefore runs inside
`unchanged`, which tells a checkpoint that was replaced from one that is damaged.
"""

from __future__ import annotations

import abc
import contextlib
import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from ckptfs._commit.status import Status, inspect
from ckptfs._model.documents import JsonValue, expect
from ckptfs._model.report import Report
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import is_key
from ckptfs.errors import (
    CorruptCheckpointError,
    IncompleteCheckpointError,
    InvalidArgumentError,
    NotFoundError,
)

if TYPE_CHECKING:  # These import numpy, which `ckptfs ls` does without.
    from ckptfs._chunks.stored import StoredTree
    from ckptfs._model.zarr_metadata import ArrayMetadata

Item: TypeAlias = str | None
"""An item's name. A checkpoint that is not a step has one item, which has none."""

METRICS_ITEM = "metrics"


class Kind(enum.Enum):
    TREE = enum.auto()
    JSON = enum.auto()
    OPAQUE = enum.auto()
    """Only the code that wrote it can read it."""


@dataclass(frozen=True)
class Place:
    """Where a checkpoint is sought. `folder` may turn out to name a file."""

    folder: Folder
    status: Status
    allow_unmarked: bool = False


@dataclass(frozen=True)
class Summary:
    time: float | None
    metrics: JsonValue
    size: Callable[[], int | None] = lambda: None
    """Finds its size in bytes, where that takes no listing."""


class Format(abc.ABC):
    @abc.abstractmethod
    def open(self, place: Place) -> Selection | None:
        """Returns None unless the place holds this format, and raises if that cannot be read."""

    def summarize(self, place: Place) -> Summary | None:
        """What a list of steps shows. Override it where that can cost less than `open`."""
        found = self.open(place)
        return Summary(found.source.time, found.source.metrics) if found else None


class Source(abc.ABC):
    """One opened checkpoint."""

    folder: Folder
    status: Status
    kinds: Mapping[Item, Kind]
    metadata: JsonValue = None
    time: float | None = None

    @abc.abstractmethod
    def read(self, item: Item) -> StoredTree:
        """Reads an item's structure. A JSON item is a tree with no arrays."""

    @abc.abstractmethod
    def check(self, items: Collection[Item], arrays: Sequence[ArrayMetadata]) -> Report:
        """Checks what reading all of `arrays` does not, and says how far the two together go."""

    @property
    def metrics(self) -> JsonValue:
        return None

    def verbatim(self) -> Verbatim | None:
        """How to copy it file by file, if that is better than saving its items anew."""
        return None

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises `IncompleteCheckpointError` for damage that a replacement or deletion explains."""
        try:
            yield
        except CorruptCheckpointError as damage:
            self.refuse_changed(damage)
            raise

    def refuse_changed(self, damage: CorruptCheckpointError | None = None) -> None:
        now = inspect(self.folder)
        if (now.state, now.marker) != (self.status.state, self.status.marker):
            raise IncompleteCheckpointError(
                f"{self.folder} was replaced or deleted while it was being read; open it again"
            ) from damage


@dataclass(frozen=True)
class Verbatim(abc.ABC):
    """The files of a source, by name: those to copy, and those to add to the copy."""

    sizes: Mapping[str, int]
    additions: Mapping[str, bytes]

    @abc.abstractmethod
    def open_copy(self, folder: Folder) -> Source:
        """Opens the copy before its commit, so that it can be verified."""


@dataclass(frozen=True)
class Selection:
    """What a caller's location stands for: a source, or with `named` just one of its items."""

    source: Source
    named: Item = None

    @property
    def items(self) -> list[Item]:
        return [self.named] if self.named else list(self.source.kinds)

    @property
    def candidates(self) -> list[Item]:
        """The items that a caller who names none may mean."""
        trees = [item for item in self.items if self.source.kinds.get(item) is Kind.TREE]
        return ["default"] if "default" in trees else trees or self.items

    def choose(self, item: Item) -> Item:
        """The item meant, or an error that lists the choices."""
        folder, kinds = self.source.folder, self.source.kinds
        if self.named and item not in (None, self.named):
            raise InvalidArgumentError(f"{folder / self.named} is not the item {item!r}")
        if not item and len(self.candidates) != 1:
            raise InvalidArgumentError(f"{folder} has the items {list(kinds)};").with_hint(
                "choose one with item=", command="choose one with --item"
            )
        if (item := item or self.candidates[0]) in kinds:
            return item
        if None in kinds:
            raise NotFoundError(f"{folder} is a single tree, with no item {item!r}")
        raise NotFoundError(f"{folder} has no item {item!r}, only {list(kinds)}")


def expect_item_name(name: object) -> str:
    """Run it inside `parsing`."""
    if not is_key(text := expect(name, str)) or "/" in text:
        raise ValueError(f"{name!r} is not an item's name")
    return text
