"""`open`: a checkpoint's structure without its values."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ckptfs._api.stored_array import StoredArray, notebook_bundle
from ckptfs._formats.detect import WHOLE, Contents, find_contents
from ckptfs._formats.native.views import METRICS_ITEM
from ckptfs._model.tree import ArrayLeaf, StoredTree, map_leaves
from ckptfs._storage.folder import Folder
from ckptfs._storage.location import Location, Where, locate, release

if TYPE_CHECKING:
    from zarr.abc.store import Store


def open(where: Where, *, item: str | None = None, allow_unmarked: bool = False) -> Checkpoint:
    """Reads a checkpoint's metadata, and none of its arrays.

    with ckptfs.open("gs://bucket/run/100") as checkpoint:
        print(checkpoint.tree["params"]["w"][0, :4])
    """
    location = locate(where)
    try:
        contents = find_contents(Folder(location), allow_unmarked=allow_unmarked)
        return Checkpoint(location, where, contents, item)
    except BaseException:
        release(location, where)
        raise


class Checkpoint:
    """What `ckptfs.open` returns."""

    def __init__(
        self, location: Location, where: Where, contents: Contents, item: str | None
    ) -> None:
        self.location = location
        self._where, self._contents, self._item = where, contents, item
        if item is not None or contents.named_item or contents.obvious_item is not None:
            self._stored  # noqa: B018  (damage should show here, not on first use)

    @functools.cached_property
    def tree(self) -> Any:
        """The tree with `StoredArray` leaves, or a JSON item's value."""
        return with_stored_arrays(self._contents, self._stored)

    @functools.cached_property
    def _stored(self) -> StoredTree:
        """Apart from `tree`, which the caller may edit."""
        return self._contents.read(self._contents.choose(self._item))

    @property
    def items(self) -> tuple[str, ...]:
        """The names of a step's items; empty for a single tree."""
        return tuple(name for name in self._contents.kinds if name != WHOLE)

    @property
    def metadata(self) -> Any:
        """What `save` was given, or None."""
        return self._contents.metadata

    @property
    def metrics(self) -> Any:
        """What `CheckpointManager.save` was given, or None."""
        return self._contents.metrics

    def zarr_store(self) -> Store:
        """A read-only zarr store: a group with each array under its `StoredArray.name`."""
        from ckptfs._inspect.zarr_checkpoint import CheckpointStore

        return CheckpointStore(self)

    def close(self) -> None:
        """Closes the storage if `open` opened it. Reading an array later opens it again."""
        release(self.location, self._where)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.location)!r})"

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        from ckptfs._inspect.treescope_adapter import render_checkpoint

        return render_checkpoint(self, path, subtree_renderer)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str] | None:
        return notebook_bundle(self)


def whole_tree(checkpoint: Checkpoint) -> Any:
    """All there is to look at: the chosen or only item, or else each readable one by its name."""
    contents, items = checkpoint._contents, readable_items(checkpoint)
    if items in ([], [contents.obvious_item]):
        return checkpoint.tree
    return {item: with_stored_arrays(contents, contents.read(item)) for item in items}


def readable_items(checkpoint: Checkpoint) -> list[str]:
    """A step's items other than its metrics; none for a single tree or a chosen item."""
    kinds = checkpoint._contents.kinds
    if checkpoint._item or checkpoint._contents.named_item:
        return []
    return [
        item
        for item in checkpoint.items
        if kinds[item] == "tree" or (kinds[item] == "json" and item != METRICS_ITEM)
    ]


def unreadable_items(checkpoint: Checkpoint) -> list[str]:
    """The items that `whole_tree` leaves out because they need their own Orbax handler."""
    contents = checkpoint._contents
    if checkpoint._item or contents.named_item:
        return []
    return [item for item, kind in contents.kinds.items() if kind == "other"]


def with_stored_arrays(contents: Contents, stored: StoredTree, *, plain: bool = True) -> Any:
    def wrap(leaf: Any) -> Any:
        return StoredArray(contents, stored, leaf) if isinstance(leaf, ArrayLeaf) else leaf

    return stored.root if stored.layout == "json" else map_leaves(wrap, stored.root, plain=plain)
