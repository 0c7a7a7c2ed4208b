"""State that a forked child must not inherit. All of ckptfs's handling of fork is here."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ProcessLocal(Generic[T]):
    """A value, such as a client, that each process makes for itself on first use.

        self._client = ProcessLocal(lambda: connect(host))
        self._client.get().ping()

    A child keeps its parent's value alive and untouched, since closing it there could end the
    parent's connections. A pickle holds only `make`.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> T:
        """This process's value. Threads that ask at once get the same one."""
        pid = os.getpid()
        try:
            return self._values[pid]
        except KeyError:
            pass
        with self._locks.setdefault(pid, threading.RLock()):
            if pid not in self._values:
                self._values[pid] = self._make()
            return self._values[pid]

    def pop(self) -> T | None:
        """Hands over this process's value, if it has one, to be closed. `get` makes another."""
        return self._values.pop(os.getpid(), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._make,)


def in_forked_children(action: Callable[[], object]) -> None:
    """Runs `action` in each child right after a fork, on the systems that have one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
