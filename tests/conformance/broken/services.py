"""Faults that show only when the service fails, or from a second storage or process."""

import contextlib
import fcntl
import os
import threading
import uuid
from dataclasses import replace
from pathlib import Path

from ckptfs import AlreadyExistsError, Capabilities, NotFoundError, StorageError
from tests.conformance.bases import Exclusive, Files, Serviced, gather
from tests.conformance.broken import fails


@fails("errors.denied", "NotFoundError")
@fails("errors.missing_bucket", "NotFoundError")
class ReportsFailureAsNotFound(Serviced):
    def size(self, key):
        try:
            return super().size(key)
        except StorageError as error:
            raise NotFoundError(key) from error


@fails("errors.timeout", "empty listing")
class ListsNothingOnFailure(Serviced):
    def list_objects(self, prefix=""):
        with contextlib.suppress(StorageError):
            yield from super().list_objects(prefix)


@fails("errors.denied", "exists gave False")
class DeniesExistenceOnFailure(Serviced):
    def exists(self, key):
        return not self.failing and super().exists(key)


@fails("errors.denied", "although delete returned")
class IgnoresFailedDelete(Serviced):
    def delete(self, key):
        with contextlib.suppress(StorageError):
            super().delete(key)


@fails("errors.timeout", "not a ckptfs.StorageError")
class LeaksTimeoutError(Serviced):
    def check_service(self):
        if self.failing:
            raise TimeoutError


@fails("shared.same_place", "gave no object")
class OpensAFreshPlace(Exclusive):
    capabilities = Capabilities(shared=True)

    @classmethod
    def from_url(cls, url):
        return cls() / "key"


@fails("process.current", "after the other side wrote it")
@fails("process.durable", "NotFoundError")
class LivesInOneProcess(Exclusive):
    capabilities = Capabilities(shared=True, durable=True)

    @classmethod
    def from_url(cls, url):
        return _IN_THIS_PROCESS / url.path


_IN_THIS_PROCESS = LivesInOneProcess()


@fails("shared.same_place", "closed")
class ClosesEveryonesClient(Files):
    closed = False

    def close(self):
        type(self).closed = True

    def size(self, key):
        if self.closed:
            raise StorageError("the client is closed")
        return super().size(key)


class _CreatesUnderALock(Files):
    def write(self, key, parts, *, if_absent=False):
        data = gather(parts)
        with self.lock:
            if if_absent and self.exists(key):
                raise AlreadyExistsError(key)
            self.store(key, data)


@fails("shared.races", "2 of 2 racing creates")
class LocksInTheInstance(_CreatesUnderALock):
    def __init__(self, root):
        super().__init__(root)
        self.lock = threading.Lock()


@fails("process.races", "2 of 2 racing creates")
class LocksInTheProcess(_CreatesUnderALock):
    lock = threading.Lock()


@fails("shared.current", "after the other side wrote it")
@fails("process.killed_writer", "just after write had returned")
@fails("process.durable", "NotFoundError")
class WritesBehind(Files):
    """Keeps the latest write until this instance's next call."""

    capabilities = Capabilities(shared=True, durable=True, concurrency=1)

    def flush(self):
        if pending := vars(self).pop("pending", None):
            self.store(*pending)

    def local_path(self, key):  # Every call of the local backend starts here.
        self.flush()
        return super().local_path(key)

    def write(self, key, parts, *, if_absent=False):
        self.flush()
        self.pending = key, gather(parts)

    close = flush


class _Serialised(Files):
    """A file lock hides every intermediate state, until its holder is killed."""

    @contextlib.contextmanager
    def locked(self):
        with open(self.beside + "lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def read(self, key, offset=0, length=None):
        with self.locked():
            return super().read(key, offset, length)


@fails("process.killed_writer", "was killed at")
class TruncatesUnderALock(_Serialised):
    def write(self, key, parts, *, if_absent=False):
        data, path = gather(parts), Path(self.local_path(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.locked(), path.open("wb") as file:
            file.write(data)


@fails("process.killed_writer", "wrongly holds")
class ShowsStagingOfTheDead(Files):
    def write(self, key, parts, *, if_absent=False):
        staging = f"{key}.{uuid.uuid4().hex}"
        self.store(staging, b"")
        super().write(key, parts, if_absent=if_absent)
        self.delete(staging)


@fails("process.killed_writer", "is locked")
class LeavesStaleLock(Files):
    """Marks the store as busy for the length of a write, and never doubts a mark it finds."""

    capabilities = replace(Files.capabilities, concurrency=1)

    def write(self, key, parts, *, if_absent=False):
        mark = Path(self.beside + "busy")
        if mark.exists():
            raise StorageError("the store is locked")
        mark.touch()
        super().write(key, parts, if_absent=if_absent)
        mark.unlink()


@fails("process.killed_renamer", "was killed at")
class MovesFileByFile(_Serialised):
    def rename_tree(self, source, destination):
        with self.locked():
            for entry in self.list_objects(source):
                os.renames(
                    self.local_path(entry.key),
                    self.local_path(destination + entry.key[len(source) :]),
                )


@fails("process.killed_save", "after a save was killed")
class RenamesOnClose(Files):
    def rename_tree(self, source, destination):
        self.close = lambda: Files.rename_tree(self, source, destination)
