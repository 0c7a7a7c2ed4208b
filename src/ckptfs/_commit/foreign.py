"""Recognising, by names alone, the checkpoints that Orbax wrote."""

from collections.abc import Collection

from ckptfs._commit import names
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import basename, dirname
from ckptfs.errors import NotFoundError, OutOfRangeError

_MSGPACK_CONTAINERS = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])
_STORE_FOLDERS = ("d/", f"{names.ARRAY_METADATA}/", "ocdbt.process_")
_MOST_BARE_ITEMS = 64

JSON_ITEM_FILES = ("metadata", "data.json", "metrics")


def visible(folder: Folder) -> set[str]:
    """The names in a folder, less litter. Without listing, the well-known ones that exist."""
    if folder.capabilities.listable:
        return {name for name in folder.children() if not names.is_litter(name)}
    known = [*names.ORBAX_FILES, *JSON_ITEM_FILES, names.MARKER]
    found = folder.map(folder.exists, known)
    return {name for name, exists in zip(known, found, strict=True) if exists}


def peek(folder: Folder, name: str, length: int) -> bytes:
    try:
        return folder.read(name, 0, length)
    except (NotFoundError, OutOfRangeError):
        return b""


def holds_tree(folder: Folder, children: Collection[str]) -> bool:
    if names.TREE_METADATA in children:
        return True
    # TensorFlow keeps a text file of the same name.
    first = peek(folder, names.AGGREGATE, 1) if names.AGGREGATE in children else b""
    return bool(first) and first[0] in _MSGPACK_CONTAINERS


def is_checkpoint(folder: Folder, children: Collection[str]) -> bool:
    if names.CHECKPOINT_METADATA in children or names.V1_MARKER in children:
        return True
    # Items with nothing beside them could also be a folder of unrelated checkpoints.
    vouched_for = names.MARKER in children or names.looks_like_step(folder.name)
    return holds_tree(folder, children) or (vouched_for and holds_bare_items(folder, children))


def holds_bare_items(folder: Folder, children: Collection[str]) -> bool:
    """Tells whether a folder looks like a step of an old release, which has only item folders."""
    items = [name[:-1] for name in children if name.endswith("/")]
    files = {name for name in children if not name.endswith("/") and not names.attempt_of(name)}
    if files - {names.MARKER, names.LOCK} or len(items) > _MOST_BARE_ITEMS:
        return False
    if any(map(names.looks_like_step, items)):
        return False
    contents = folder.map(lambda item: visible(folder / item), items)
    return not any(names.CHECKPOINT_METADATA in inside for inside in contents) and any(
        holds_tree(folder / item, inside) for item, inside in zip(items, contents, strict=True)
    )


def files_of_checkpoint(listing: Collection[str]) -> set[str]:
    """Picks, from all the files in a checkpoint's folder, those that belong to Orbax's layout."""
    nested = tuple(
        f"{dirname(name)}/" for name in listing if name.endswith(f"/{names.CHECKPOINT_METADATA}")
    )
    if names.GATES.isdisjoint(listing):
        folders: tuple[str, ...] = ("",)  # Every subfolder is an item.
    else:
        arrays = (name for name in listing if basename(name) in (".zarray", "zarr.json"))
        folders = (*_STORE_FOLDERS, *(f"{dirname(name)}/" for name in arrays))
    return {
        name
        for name in listing
        if name in names.ORBAX_FILES
        or ("/" in name and name.startswith(folders) and not name.startswith(nested))
        if not names.attempt_of(name)
    }
