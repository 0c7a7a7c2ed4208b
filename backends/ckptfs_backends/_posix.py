"""System calls that the local backend needs and Python lacks, each with a fallback."""

import contextlib
import ctypes
import errno
import os
import re
import sys
from collections.abc import Sequence

_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_RENAME_EXCHANGE = 2
_SYNC_FILE_RANGE_WRITE = 2
_MAX_IOVECS = 1024
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_MOUNT_TABLE = "/proc/self/mounts"
_OBJECT_STORE_MOUNT = re.compile(r"gcsfuse|s3fs|mountpoint|rclone|blobfuse|goofys|geesefs")

_libc = ctypes.CDLL(None, use_errno=True)
_renameat2 = getattr(_libc, "renameat2", None)
_sync_file_range = getattr(_libc, "sync_file_range", None)


def rename_without_replacing(source: str, destination: str) -> None:
    """Moves a file, or raises `FileExistsError`."""
    if not _rename_with(_RENAME_NOREPLACE, source, destination):
        os.link(source, destination)
        os.unlink(source)


def replace_existing(source: str, destination: str) -> None:
    """Replaces a file, but where possible not one that was just deleted. May leave `source`."""
    if not _rename_with(_RENAME_EXCHANGE, source, destination):
        os.replace(source, destination)


def _rename_with(flag: int, source: str, destination: str) -> bool:
    """Returns False if the system or the filesystem does not know the flag."""
    if _renameat2 is None:
        return False
    if _renameat2(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(destination), flag) == 0:
        return True
    if (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), destination)
    return False


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Sets the disk to work now, so that the final sync has little left to wait for."""
    if _sync_file_range is not None:
        span = ctypes.c_int64(offset), ctypes.c_int64(length)
        _sync_file_range(descriptor, *span, _SYNC_FILE_RANGE_WRITE)


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # Plain fsync leaves the data in the drive's cache there.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_directory(path: str) -> None:
    # A directory that is gone was pruned or moved by someone who synced its parent.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def read_fully(descriptor: int, buffers: Sequence[memoryview], offset: int) -> bool:
    """Fills the buffers from `offset`, and returns False if the file ends first."""
    views = [buffer for buffer in buffers if buffer.nbytes]
    first = 0
    while first < len(views):
        count = os.preadv(descriptor, views[first : first + _MAX_IOVECS], offset)
        if count == 0:
            return False
        offset += count
        while count and count >= views[first].nbytes:
            count -= views[first].nbytes
            first += 1
        if count:
            views[first] = views[first].cast("B")[count:]
    return True


def is_object_store_mount(path: str) -> bool:
    """Tells whether `path` is in a bucket mounted with FUSE, which renames object by object."""
    try:
        with open(_MOUNT_TABLE, errors="surrogateescape") as table:
            mounts = [line.split()[:3] for line in table]
    except OSError:
        return False
    path = os.path.realpath(path).rstrip("/") + "/"
    deepest, is_bucket = -1, False
    for device, escaped, kind in mounts:
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped).rstrip("/")
        if path.startswith(point + "/") and len(point) >= deepest:
            deepest = len(point)
            is_bucket = "fuse" in kind and bool(_OBJECT_STORE_MOUNT.search(f"{device} {kind}"))
    return is_bucket
