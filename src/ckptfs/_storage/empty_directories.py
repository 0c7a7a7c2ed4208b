"""Local directories with no file in them, which the storage contract hides."""

import contextlib
import os
from collections.abc import Callable

from ckptfs._storage.folder import Folder


def remove_empty_directories(root: Folder, is_chosen: Callable[[str], bool], before: float) -> None:
    """Removes those below `root` with a chosen name that were last changed `before` that time."""
    for directory, subdirectories, _ in os.walk(root.path_on_disk) if root.path_on_disk else ():
        if is_chosen(os.path.basename(directory)):
            subdirectories.clear()
            tree = list(os.walk(directory, topdown=False))
            with contextlib.suppress(OSError):
                if os.stat(directory).st_mtime <= before and not any(files for *_, files in tree):
                    for empty, _, _ in tree:
                        os.rmdir(empty)
