"""Agreement among the processes of one operation, through JAX's coordination service.

The first process leads. Everything is a key in the service's store, so no device takes part and
any thread may wait. Operations pair up by order: every process must start the same ones.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckptfs import errors
from ckptfs._storage.threads import repeating
from ckptfs.errors import CkptfsError, ProcessError

DEFAULT_TIMEOUT = 600.0
_LONGEST_SILENCE = 60.0  # Below the 100 s after which JAX itself ends every process.
_POLL_MILLISECONDS = 250

_operations: collections.Counter[tuple[int, ...]] = collections.Counter()


def join_group(
    *, alone: bool = False, timeout: float = DEFAULT_TIMEOUT, members: Sequence[int] | None = None
) -> Group:
    """Starts this process's next operation. Call it in program order, never from a new thread.

    `members` are the processes that take part, the leader first; by default, all in order.
    """
    if alone or not is_distributed():
        return Group()
    import jax

    from ckptfs._runtime.internals import coordination_client

    members = tuple(range(jax.process_count()) if members is None else members)
    _operations[members] += 1
    prefix = f"ckptfs/{zlib.crc32(repr(members).encode())}/{_operations[members]}"
    rank = members.index(jax.process_index())
    return _Processes(coordination_client(), prefix, members, rank, timeout)


def process_index() -> int:
    if not is_distributed():
        return 0
    import jax

    return jax.process_index()


def is_distributed() -> bool:
    if "jax" not in sys.modules:
        return False
    import jax

    return jax.distributed.is_initialized() and jax.process_count() > 1


class Group:
    """A group of one."""

    index = 0
    size = 1
    patience = 0.0
    """How long a process may be silent, or slow to show what it did."""

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """For work before `taking_part`: tells the others if it fails."""
        try:
            yield
        except BaseException:
            with self.taking_part():
                raise

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        """Shows signs of life during the block, and tells the others if it fails."""
        yield

    def gather(self, message: bytes) -> list[bytes]:
        """Gives the leader every process's message, in order, and the others nothing."""
        return [message]

    def broadcast(self, value: Any = None) -> Any:
        """Gives every process the leader's JSON value."""
        return value

    def by_leader(self, action: Callable[[list[Any]], Any], offer: Any = None) -> Any:
        """A whole operation: the leader runs `action` on all offers, and all get its result."""
        with self.taking_part():
            offers = self.gather(json.dumps(offer).encode())
            return self.broadcast(action(list(map(json.loads, offers))) if offers else None)


class _Processes(Group):
    def __init__(
        self, client: Any, prefix: str, members: Sequence[int], index: int, timeout: float
    ) -> None:
        self.index, self.size, self._members = index, len(members), members
        self._client, self._prefix, self._timeout = client, prefix, timeout
        self.patience = min(timeout, _LONGEST_SILENCE)
        self._rounds = itertools.count()
        self._beats = itertools.count()
        self._last_seen: dict[int, tuple[bytes | None, float]] = {}
        self._heard_of: BaseException | None = None

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        try:
            self._beat()
            with repeating(self._beat, min(2.0, self.patience / 8)):
                yield
        except BaseException as error:
            kind = type(error).__name__
            text = (
                str(error)
                if error is self._heard_of
                else f"process {self._members[self.index]} failed: {kind}: {error}"
            )
            with contextlib.suppress(ProcessError):
                self._put(f"failed/{self.index}", json.dumps([kind, text]).encode())
            raise
        finally:
            with contextlib.suppress(RuntimeError):
                if self._client.key_value_increment(f"{self._prefix}/left", 1) == self.size:
                    self._client.key_value_delete(self._prefix)

    def gather(self, message: bytes) -> list[bytes]:
        stage = next(self._rounds)
        if self.index:
            self._put(f"{stage}/{self.index}", message)
            return []
        messages, failures = [message], []
        # Hearing everyone out means that nobody is still writing when the leader tidies up.
        for process in range(1, self.size):
            try:
                messages.append(self._get(f"{stage}/{process}", process))
            except CkptfsError as failure:
                failures.append(failure)
        if failures:
            self._heard_of = failures[0]
            raise failures[0]
        return messages

    def broadcast(self, value: Any = None) -> Any:
        key = f"{next(self._rounds)}/0"
        if self.index:
            return json.loads(self._get(key, 0))
        self._put(key, json.dumps(value).encode())
        return value

    def _beat(self) -> None:
        self._put(f"alive/{self.index}", str(next(self._beats)).encode())

    def _put(self, key: str, value: bytes) -> None:
        with _service():
            self._client.key_value_set_bytes(f"{self._prefix}/{key}", value, True)

    def _get(self, key: str, sender: int) -> bytes:
        patience = _POLL_MILLISECONDS
        while (value := self._peek(key, patience)) is None:
            if failure := self._peek(f"failed/{sender}"):
                kind, text = json.loads(failure)
                cls = getattr(errors, kind, ProcessError)
                self._heard_of = cls(text)
                raise self._heard_of
            self._check_alive(sender)
        return value

    def _check_alive(self, sender: int) -> None:
        if not self._last_seen:
            expected = range(self.size) if self.index == 0 else [0]
            self._last_seen = dict.fromkeys(expected, (None, time.monotonic()))
        beat = self._peek(f"alive/{sender}")
        if beat != self._last_seen[sender][0]:
            self._last_seen[sender] = beat, time.monotonic()
        waited = time.monotonic() - self._last_seen[sender][1]
        who = f"process {self._members[sender]}"
        if beat is None and waited > self._timeout:
            raise ProcessError(
                f"{who} did not join within {self._timeout:g} s. Every process must make the same "
                "call; pass alone=True to save from just one"
            )
        if beat is not None and waited > self.patience:
            raise ProcessError(f"{who} has been silent for {self.patience:g} s, and may be dead")

    def _peek(self, key: str, milliseconds: int = 0) -> bytes | None:
        key = f"{self._prefix}/{key}"
        with _service():
            try:
                if milliseconds:
                    return bytes(self._client.blocking_key_value_get_bytes(key, milliseconds))
                return bytes(self._client.key_value_try_get_bytes(key))
            except RuntimeError as error:
                if str(error).startswith(("NOT_FOUND", "DEADLINE_EXCEEDED")):
                    return None
                raise


@contextlib.contextmanager
def _service() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ProcessError(
            f"lost the coordination service, which process 0 runs: {error}"
        ) from error
