"""Telling, without reading an object, whether it is still the one that was cached.

The contract has no generation numbers, so a version is the size and the time in a listing that
began after the question was asked. Two writes within one tick of the storage's clock look alike,
so a version is worth keeping only once its tick has passed. Data files with random names are
written once, and for them the size will do where there is no time.
"""

import functools
import itertools
import os
import re
import stat
import threading
import time
from typing import NamedTuple

from ckptfs import Entry, PermissionDeniedError, Storage, UnsupportedError

_WRITTEN_ONCE = re.compile(
    r"(?:^|/)(?:ckptfs-[0-9a-f]{16}\.(?:[0-9.]+data|index|record)|d/[0-9a-f]{32})\Z"
)
_MOST_ENTRIES = 1000  # One page of a listing. It is fetched for each read.
_MOST_FOLDERS = 16
_FINE_TICK_SECONDS = 0.02


class Version(NamedTuple):
    size: int
    modified: float | None
    detail: tuple[int, ...] = ()

    def settle(self) -> bool:
        """Tells whether a later write would have another time. Waits, if that takes a moment."""
        if not self.modified:
            return False
        age = time.time() - self.modified
        if self.modified % 1:
            time.sleep(min(_FINE_TICK_SECONDS, max(0, _FINE_TICK_SECONDS - age)))
            return True
        # Some FTP servers count in minutes. The rest allows for clocks that differ.
        return age > (1 if self.modified % 60 else 60) + 2


def is_written_once(key: str) -> bool:
    return bool(_WRITTEN_ONCE.search(key))


class Versions:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._listing = functools.lru_cache(64)(functools.partial(_Listing, storage))

    def of(self, key: str) -> Version | None:
        """None if the object is missing, or if an overwrite of it could go unseen."""
        if (path := self._storage.local_path(key)) is not None:
            return _of_file(path)
        entry = self._listing(key.rpartition("/")[0]).entry(key)
        if entry is not None and entry.modified:
            return Version(entry.size, entry.modified)
        if is_written_once(key):
            return Version(self._storage.size(key) if entry is None else entry.size, None)
        return None


class _Listing:
    """One folder's listing, shared by the threads that were waiting when it began."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self._lock = threading.Lock()
        self._clock = itertools.count()
        self._began = -1
        self._entries: dict[str, Entry] = {}
        self._is_useful = storage.capabilities.listable

    def entry(self, key: str) -> Entry | None:
        asked = next(self._clock)
        with self._lock:
            if self._is_useful and self._began < asked:
                began = next(self._clock)
                try:
                    self._refresh()
                except (PermissionDeniedError, UnsupportedError):
                    self._is_useful = False
                self._began = began
            return self._entries.get(key) if self._is_useful else None

    def _refresh(self) -> None:
        if self._began < 0 and not self._is_small():
            self._is_useful = False
            return
        self._entries = {entry.key: entry for entry in self._storage.list_objects(self._folder)}
        has_times = not self._entries or any(entry.modified for entry in self._entries.values())
        self._is_useful = has_times and len(self._entries) <= _MOST_ENTRIES

    def _is_small(self) -> bool:
        """A listing takes in all depths, and this folder may be the top of a whole bucket."""
        folders, objects = [self._folder], 0
        for folder in folders:
            names = list(self._storage.children(folder))
            objects += len(names)
            folders += [f"{folder}/{name[:-1]}".lstrip("/") for name in names if name.endswith("/")]
            if objects > _MOST_ENTRIES or len(folders) > _MOST_FOLDERS:
                return False
        return True


def _of_file(path: str) -> Version | None:
    try:
        # Opened, because only that makes NFS look past its cached attributes.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return None
    return Version(status.st_size, status.st_ctime, (status.st_ino, status.st_mtime_ns))
