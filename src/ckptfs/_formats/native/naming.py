"""The name under which each leaf is stored.

Orbax joins a leaf's keys with dots and escapes nothing. A leaf gets that name only if Orbax,
looking it up, can find nothing else; otherwise Orbax must find nothing at all, and fail.
"""

import collections
import posixpath
import re
import unicodedata
from collections.abc import Sequence

from ckptfs._commit import names
from ckptfs._formats.native.tree_json import is_unicode
from ckptfs._model.tree import Layout, Path, dotted
from ckptfs._storage.keys import is_key

_LONGEST_NAME = 4096
_LONGEST_FOLDER_NAME = 200
_UNPORTABLE = re.compile(r"[\x00-\x1f\x7f\\]|ckptfs-|orbax-checkpoint-tmp")
_RESERVED = {
    name.casefold()
    for name in (*names.ORBAX_FILES, names.MARKER, names.LOCK, names.ARRAY_METADATA, "zarr.json")
}


def assign_names(paths: Sequence[Path], layout: Layout) -> list[str]:
    natural = list(map(dotted, paths))
    as_folders = layout is Layout.ZARR
    looked_up = [_as_looked_up(name, as_folders) for name in natural]
    uses = collections.Counter(looked_up)

    def is_safe(name: str, found: str) -> bool:
        if uses[found] > 1 or len(name) > _LONGEST_NAME or not is_unicode(name):
            return False
        if not name:
            return not as_folders or len(natural) == 1
        return is_key(name) and (not as_folders or _suits_a_folder(name, found, uses))

    safe = list(map(is_safe, natural, looked_up))
    if all(safe):
        return natural
    prefix = "_unnamed"
    while any(prefix in name for name in looked_up):
        prefix += "_"
    return [name if safe[i] else f"{prefix}{i}" for i, name in enumerate(natural)]


def _as_looked_up(name: str, as_folders: bool) -> str:
    if as_folders:
        # The files may be copied to a filesystem that ignores case and Unicode form.
        name = unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()
    return posixpath.normpath("/" + name).strip("/") if "/" in name or name in (".", "..") else name


def _suits_a_folder(name: str, found: str, uses: collections.Counter[str]) -> bool:
    segments = found.split("/")
    return not (
        _UNPORTABLE.search(name)
        or len(name.encode()) > _LONGEST_FOLDER_NAME
        or segments[0] in _RESERVED
        or any(uses["/".join(segments[:end])] for end in range(1, len(segments)))
    )
