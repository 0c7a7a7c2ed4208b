"""Wrappers over any `Storage` that inject faults, add latency and count requests.

counted = CountingStorage(SlowStorage(storage, latency=0.03))
ckptfs.save(counted / "a", tree)
print(counted.calls, counted.peak_in_flight)
"""

import collections
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ckptfs._storage.base import Buffer, Entry, Parts, Storage
from ckptfs.errors import TransientError

__all__ = ["Call", "CountingStorage", "FaultyStorage", "SlowStorage", "StorageWrapper"]

T = TypeVar("T")


@dataclass
class Call:
    """One storage call. `nbytes` is what it has read or written so far."""

    method: str
    key: str
    nbytes: int = 0


class StorageWrapper(Storage):
    """Passes every call to `inner` through `intercept`, which subclasses override.

    Where `inner` derives a method from the basic five, each underlying call is intercepted.
    """

    def __init__(self, inner: Storage) -> None:
        self.inner = inner
        self.capabilities = inner.capabilities

    def intercept(self, call: Call, proceed: Callable[[], T]) -> T:
        """Runs around each call; `proceed()` performs it."""
        return proceed()

    def read(self, key: str, offset: int = 0, length: int | None = None) -> Buffer:
        call = Call("read", key)

        def proceed() -> Buffer:
            data = self.inner.read(key, offset, length)
            call.nbytes = memoryview(data).nbytes
            return data

        return self.intercept(call, proceed)

    def write(self, key: str, parts: Parts, *, if_absent: bool = False) -> None:
        call = Call("write", key)

        def measured() -> Iterator[Buffer]:
            for part in parts:
                call.nbytes += memoryview(part).nbytes
                yield part

        passed_on = Parts(measured(), parts.nbytes)
        self.intercept(call, lambda: self.inner.write(key, passed_on, if_absent=if_absent))

    def size(self, key: str) -> int:
        return self.intercept(Call("size", key), lambda: self.inner.size(key))

    def list_objects(self, prefix: str = "") -> Iterable[Entry]:
        call = Call("list_objects", prefix)
        return self.intercept(call, lambda: list(self.inner.list_objects(prefix)))

    def delete(self, key: str) -> None:
        self.intercept(Call("delete", key), lambda: self.inner.delete(key))

    def read_into(self, key: str, buffers: Sequence[memoryview], offset: int = 0) -> None:
        if not self._overrides("read_into"):
            return super().read_into(key, buffers, offset)
        call = Call("read_into", key)

        def proceed() -> None:
            self.inner.read_into(key, buffers, offset)
            call.nbytes = sum(buffer.nbytes for buffer in buffers)

        return self.intercept(call, proceed)

    def children(self, prefix: str = "") -> Iterable[str]:
        if not self._overrides("children"):
            return super().children(prefix)
        return self.intercept(Call("children", prefix), lambda: list(self.inner.children(prefix)))

    def exists(self, key: str) -> bool:
        if not self._overrides("exists"):
            return super().exists(key)
        return self.intercept(Call("exists", key), lambda: self.inner.exists(key))

    def delete_tree(self, prefix: str) -> None:
        if not self._overrides("delete_tree"):
            return super().delete_tree(prefix)
        return self.intercept(Call("delete_tree", prefix), lambda: self.inner.delete_tree(prefix))

    def rename_tree(self, source: str, destination: str) -> None:
        call = Call("rename_tree", source)
        self.intercept(call, lambda: self.inner.rename_tree(source, destination))

    def compare_and_swap(self, key: str, expected: bytes, data: bytes) -> bool:
        if not self._overrides("compare_and_swap"):
            return super().compare_and_swap(key, expected, data)
        call = Call("write", key)

        def proceed() -> bool:
            call.nbytes = len(data)
            return self.inner.compare_and_swap(key, expected, data)

        return self.intercept(call, proceed)

    def is_link(self, key: str) -> bool:
        if not self._overrides("is_link"):
            return False
        return self.intercept(Call("is_link", key), lambda: self.inner.is_link(key))

    def sweep(self, prefix: str, older_than: float) -> None:
        if self._overrides("sweep"):
            self.intercept(Call("sweep", prefix), lambda: self.inner.sweep(prefix, older_than))

    def local_path(self, key: str) -> str | None:
        return self.inner.local_path(key)

    def close(self) -> None:
        self.inner.close()

    def _overrides(self, method: str) -> bool:
        if isinstance(self.inner, StorageWrapper) and (
            getattr(type(self.inner), method) is getattr(StorageWrapper, method)
        ):
            return self.inner._overrides(method)
        return getattr(type(self.inner), method) is not getattr(Storage, method)


class FaultyStorage(StorageWrapper):
    """Fails the calls for which `when(index, call)` is true; `index` counts calls from 0.

        FaultyStorage(storage, lambda index, call: index == 3, after=True)

    With `after`, the call takes effect first, as when a reply is lost. `faults` counts failures.
    """

    def __init__(
        self,
        inner: Storage,
        when: Callable[[int, Call], bool],
        *,
        error: Callable[[str], BaseException] = TransientError,
        after: bool = False,
    ) -> None:
        super().__init__(inner)
        self.faults = 0
        self._when, self._error, self._after = when, error, after
        self._index = 0
        self._lock = threading.Lock()

    def intercept(self, call: Call, proceed: Callable[[], T]) -> T:
        with self._lock:
            fails = self._when(self._index, call)
            self._index += 1
            self.faults += fails
        if not fails:
            return proceed()
        if self._after:
            proceed()
        raise self._error(f"injected fault in {call.method}({call.key!r})")


class SlowStorage(StorageWrapper):
    """Adds `latency` seconds to each call, and caps each call at `bandwidth` bytes a second."""

    def __init__(self, inner: Storage, latency: float, bandwidth: float | None = None) -> None:
        super().__init__(inner)
        self._latency, self._bandwidth = latency, bandwidth

    def intercept(self, call: Call, proceed: Callable[[], T]) -> T:
        time.sleep(self._latency)
        result = proceed()
        if self._bandwidth:
            time.sleep(call.nbytes / self._bandwidth)
        return result


class CountingStorage(StorageWrapper):
    """Counts requests.

    `log` lists the calls and `calls` counts them by method. `peak_in_flight` is the most that ran
    at once, and `in_sequence` the longest chain of calls that each began after the last ended.
    """

    def __init__(self, inner: Storage) -> None:
        super().__init__(inner)
        self._lock = threading.Lock()
        self._in_flight = 0
        self.reset()

    def reset(self) -> None:
        self.log: list[Call] = []
        self.peak_in_flight = 0
        self.in_sequence = 0

    @property
    def calls(self) -> collections.Counter[str]:
        return collections.Counter(call.method for call in self.log)

    @property
    def bytes_read(self) -> int:
        return sum(call.nbytes for call in self.log if call.method != "write")

    @property
    def bytes_written(self) -> int:
        return sum(call.nbytes for call in self.log if call.method == "write")

    def intercept(self, call: Call, proceed: Callable[[], T]) -> T:
        with self._lock:
            self.log.append(call)
            self._in_flight += 1
            self.peak_in_flight = max(self.peak_in_flight, self._in_flight)
            depth = self.in_sequence + 1
        try:
            return proceed()
        finally:
            with self._lock:
                self._in_flight -= 1
                self.in_sequence = max(self.in_sequence, depth)
