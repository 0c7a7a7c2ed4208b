"""The storage contract on a general fsspec filesystem.

Only methods that take a path literally and report their errors are called: never `cat`, `rm` or
`copy`, which glob, nor `find` or `exists`, which take a denial for absence.
"""

import contextlib
import errno
import glob
import os
import re
import stat
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from ckptfs import (
    Buffer,
    Capabilities,
    CkptfsError,
    Entry,
    InvalidKeyError,
    NotFoundError,
    Parts,
    PermissionDeniedError,
    Storage,
    StorageError,
    TransientError,
    UnsupportedError,
)
from ckptfs_backends import _remote

Info = Mapping[str, Any]

_STAGING = ".ckptfs-staging-"
_OBJECT_STORES = {"abfs", "az", "gcs", "gs", "oss", "s3", "s3a"}
_SHARED = _OBJECT_STORES | {"file", "ftp", "hdfs", "sftp", "smb", "ssh", "webhdfs"}
_SECRET_NAME = re.compile("token|secret|pass|pwd|key|cred|sig|auth|connection", re.IGNORECASE)
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "created")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_ERRORS: dict[Any, type[StorageError]] = {
    _ABSENT: NotFoundError,
    PermissionError: PermissionDeniedError,
    (ConnectionError, TimeoutError): TransientError,
    NotImplementedError: UnsupportedError,
}

# By class, since instances may share their state, as those of the memory filesystem do.
_locks: dict[tuple[int, type], threading.RLock] = {}


class FileStorage(Storage):
    def __init__(self, filesystem: Any, root: str, shared: bool | None) -> None:
        self._filesystem = filesystem
        self._root = filesystem._strip_protocol(root) if root else filesystem.root_marker
        protocol = filesystem.protocol
        protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self._is_local = isinstance(filesystem, LocalFileSystem)
        self._is_thread_safe = self._is_local or filesystem.async_impl
        self._has_directories = not protocols & _OBJECT_STORES
        # The inherited `mv` is a copy, no more atomic than writing in place.
        self._renames = (
            self._has_directories
            and not isinstance(filesystem, MemoryFileSystem)
            and type(filesystem).mv is not AbstractFileSystem.mv
        )
        self.capabilities = Capabilities(
            shared=bool(protocols & _SHARED) if shared is None else shared,
            # A cache would hide other writers, and an archive cannot replace a member.
            read_only=isinstance(filesystem, AbstractArchiveFileSystem | CachingFileSystem),
            streaming_writes=self._is_local,
            concurrency=None if self._is_thread_safe else 1,
        )

    def read(self, key: str, offset: int = 0, length: int | None = None) -> Buffer:
        path = self._path(key)
        with self._calling():
            if offset == 0 and length is None:
                return bytes(self._filesystem.cat_file(path))
            # Filesystems differ in what they do past the end, so none is asked to go there.
            wanted = _remote.check_range(key, self.size(key), offset, length)
            end = offset + wanted
            data = self._filesystem.cat_file(path, start=offset, end=end) if wanted else b""
        if len(data) != wanted:
            raise TransientError(f"{key!r} changed while it was read")
        return bytes(data)

    def write(self, key: str, parts: Parts, *, if_absent: bool = False) -> None:
        path = self._path(key)
        self._require_writable()
        if if_absent:
            raise UnsupportedError("an fsspec filesystem does not promise one winner")
        if _STAGING in key:
            raise InvalidKeyError(f"{key!r}: names with {_STAGING!r} are reserved")
        if self._renames and not self._is_local and glob.has_magic(path):
            raise InvalidKeyError(f"{key!r}: this filesystem's rename may take it for a pattern")
        if not self._renames:
            return self._write_whole(key, path, parts)
        directory, slash, _ = path.rpartition("/")
        staging = f"{directory}{slash}{_STAGING}{uuid.uuid4().hex}"
        try:
            (self._write_streamed if self._is_local else self._write_whole)(key, staging, parts)
            with self._calling(absent=TransientError):
                self._filesystem.mv(staging, path)
        except BaseException:
            with contextlib.suppress(StorageError), self._calling():
                self._filesystem.rm_file(staging)
            raise

    def size(self, key: str) -> int:
        with self._calling():
            info = self._filesystem.info(self._path(key))
        if info["type"] == "directory":
            raise NotFoundError(f"{key!r} is a directory")
        return int(info["size"])

    def list_objects(self, prefix: str = "") -> Iterable[Entry]:
        return list(self._objects(prefix))

    def children(self, prefix: str = "") -> Iterable[str]:
        return [
            key.rpartition("/")[2] + ("" if info["type"] == "file" else "/")
            for key, info in self._level(prefix)
            if _is_object(key, info)
            or (info["type"] == "directory" and self._may_hold_objects(key))
        ]

    def delete(self, key: str) -> None:
        self._require_writable()
        if self._remove_link(key):
            return
        with contextlib.suppress(NotFoundError), self._calling():
            self.size(key)  # A directory is no object, and `rm_file` may remove one.
            self._filesystem.rm_file(self._path(key))

    def delete_tree(self, prefix: str) -> None:
        self._require_writable()
        if self._remove_link(prefix):
            return
        for key, info in list(self._walk(prefix)):
            if info.get("islink"):
                self._remove_link(key)
        super().delete_tree(prefix)
        if prefix and self._has_directories:
            self._remove_empty_directories(prefix)

    def is_link(self, key: str) -> bool:
        with contextlib.suppress(NotFoundError), self._calling():
            if key and (self._is_local or "sftp" in self._filesystem.protocol):
                lstat = os.lstat if self._is_local else self._filesystem.ftp.lstat
                return stat.S_ISLNK(lstat(self._path(key)).st_mode)
        return False

    def _remove_link(self, key: str) -> bool:
        if not self.is_link(key):
            return False
        with contextlib.suppress(NotFoundError), self._calling():
            (os.unlink if self._is_local else self._filesystem.ftp.remove)(self._path(key))
        return True

    def sweep(self, prefix: str, older_than: float) -> None:
        for key, info in list(self._walk(prefix)):
            modified = _modified(info)
            if _is_staging(key) and modified is not None and time.time() - modified >= older_than:
                self.delete(key)

    def _write_whole(self, key: str, path: str, parts: Parts) -> None:
        content = b"".join(bytes(part) for part in parts)
        with self._calling(absent=TransientError):
            self._make_room(key)
            self._filesystem.pipe_file(path, content)

    def _write_streamed(self, key: str, path: str, parts: Parts) -> None:
        with self._calling(absent=TransientError):
            self._make_room(key)
            file = self._filesystem.open(path, "wb")
        try:
            for part in parts:
                with self._calling():
                    file.write(part)
        finally:
            with self._calling():
                file.close()

    def _make_room(self, key: str) -> None:
        if not self._has_directories:
            return
        path = self._path(key)
        if self._filesystem.isdir(path):
            self._remove_empty_directories(key)
            if self._filesystem.isdir(path):
                raise InvalidKeyError(f"{key!r} is a directory, so it cannot also be a file")
        parent = key.rpartition("/")[0]
        if not self._filesystem.isdir(self._path(parent)):
            if any(map(self.exists, _remote.ancestors(key))):
                raise InvalidKeyError(f"{key!r} is below a file")
            if not isinstance(self._filesystem, MemoryFileSystem):
                self._filesystem.makedirs(self._path(parent), exist_ok=True)

    def _remove_empty_directories(self, prefix: str) -> None:
        below = [key for key, info in self._walk(prefix) if _is_directory(info)]
        for key in sorted([prefix, *below], reverse=True):
            with contextlib.suppress(StorageError), self._calling():
                if not self._level(key):
                    self._filesystem.rmdir(self._path(key))

    def _may_hold_objects(self, prefix: str) -> bool:
        try:
            return any(self._objects(prefix))
        except PermissionDeniedError:
            return True  # Such as lost+found, which must not break the listing of its parent.

    def _objects(self, prefix: str) -> Iterator[Entry]:
        for key, info in self._walk(prefix):
            if _is_object(key, info):
                yield Entry(key, int(info["size"]), _modified(info))

    def _walk(self, prefix: str) -> Iterator[tuple[str, Info]]:
        directories = [prefix]
        while directories:
            for key, info in self._level(directories.pop()):
                yield key, info
                if _is_directory(info):
                    directories.append(key)

    def _level(self, prefix: str) -> list[tuple[str, Info]]:
        path = self._path(prefix)
        try:
            with self._calling():
                infos = self._filesystem.ls(path, detail=True)
        except NotFoundError:
            return []
        # Listing a file or a folder placeholder gives that path itself.
        below = [info for info in infos if info["name"].strip("/") != path.strip("/")]
        start = f"{prefix}/" if prefix else ""
        keys = [start + info["name"].rstrip("/").rpartition("/")[2] for info in below]
        return [(key, self._resolved(info)) for key, info in zip(keys, below, strict=True)]

    def _resolved(self, info: Info) -> Info:
        """A listing does not say what a link leads to."""
        if info.get("islink") or info["type"] == "link":
            with contextlib.suppress(NotFoundError), self._calling():
                info = self._filesystem.info(info["name"])
            return {**info, "islink": True}
        return info

    def _path(self, key: str) -> str:
        if not key:
            return str(self._root)
        path = f"{self._root.rstrip('/')}/{key}" if self._root else key
        if self._filesystem._strip_protocol(path).strip("/") != path.strip("/"):
            raise InvalidKeyError(f"the filesystem would read {key!r} as another name")
        return path

    def _require_writable(self) -> None:
        if self.capabilities.read_only:
            raise UnsupportedError(f"{type(self._filesystem).__name__} is read-only")

    @contextlib.contextmanager
    def _calling(self, absent: type[StorageError] = NotFoundError) -> Iterator[None]:
        lock = _locks.setdefault((os.getpid(), type(self._filesystem)), threading.RLock())
        try:
            with contextlib.nullcontext() if self._is_thread_safe else lock:
                self._filesystem.invalidate_cache()
                yield
        except (CkptfsError, MemoryError):
            raise
        except Exception as error:
            cls = next((c for kind, c in _ERRORS.items() if isinstance(error, kind)), StorageError)
            if getattr(error, "errno", None) == errno.ENAMETOOLONG:
                cls = InvalidKeyError
            if getattr(error, "errno", None) == errno.ELOOP:
                cls = NotFoundError
            message = describe(error, self._filesystem.storage_options)
            raise (absent if cls is NotFoundError else cls)(message) from None


def describe(error: Exception, options: Mapping[str, Any]) -> str:
    """A filesystem's error as text, without the secrets among its options."""
    return _remote.redacted(f"{type(error).__name__}: {error}", _secrets(options))


def _secrets(options: Mapping[str, Any]) -> Iterator[object]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif _SECRET_NAME.search(str(name)):
            yield value


def _is_staging(key: str) -> bool:
    return key.rpartition("/")[2].startswith(_STAGING)


def _is_object(key: str, info: Info) -> bool:
    return info["type"] == "file" and not _is_staging(key)


def _is_directory(info: Info) -> bool:
    """A link to one is never entered, so that a deletion cannot leave its tree."""
    return info["type"] == "directory" and not info.get("islink")


def _modified(info: Info) -> float | None:
    value = next((info[name] for name in _TIME_FIELDS if name in info), None)
    if isinstance(value, datetime):
        return value.timestamp()
    return float(value) if isinstance(value, int | float) else None
