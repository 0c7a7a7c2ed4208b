"""The processes of one joint operation, and their exchanges of messages.

The first process leads: it makes every decision that depends on storage or a clock, and tells the
others. All of an operation runs inside `taking_part`, which reports a failure to whoever waits next
for this process. An operation ends with a broadcast, so all leave it with the same outcome.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckptfs import errors
from ckptfs._runtime.meeting import Guest, Host, Meeting, Operation
from ckptfs._runtime.service import (
    POLL_SECONDS,
    Keys,
    is_distributed,
    process_count,
    process_index,
)
from ckptfs._storage.threads import repeating, start_thread
from ckptfs.errors import CkptfsError, ProcessError

DEFAULT_TIMEOUT = 600.0
_LONGEST_SILENCE = 60.0  # Below the 100 s after which JAX itself ends every process.

_requests: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)
_hosts: dict[tuple[int, ...], Host] = {}


def join_group(
    operation: Operation,
    *,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    members: Sequence[int] | None = None,
) -> Group:
    """Announces an operation, and waits for nobody. Call it from the thread that the user called.

    `members` are the processes that take part, the leader first; by default, all in order.
    """
    if alone or not is_distributed():
        return Group()
    members = tuple(range(process_count()) if members is None else members)
    keys = Keys(f"ckptfs/{zlib.crc32(repr(members).encode())}/")
    if (me := process_index()) == members[0]:
        host = _hosts.setdefault(members, Host(keys / "requests", members))
        return _Leader(keys, members, timeout, host, host.announce(operation, timeout))
    guest = Guest(keys / "requests" / me / next(_requests[members]), operation, timeout, members[0])
    return _Follower(keys, members, timeout, guest)


class Group:
    """A group of one."""

    index = 0
    size = 1
    has_one_path = True
    """On the leader: whether every process spelled the place as it did."""

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """For work before `taking_part`: tells the others if it fails, without waiting for them."""
        yield

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        """Meets the others, shows signs of life during the block, and tells them if it fails."""
        yield

    def successor(self) -> Group:
        """The same processes again, for the part of an operation that goes on in the background."""
        return self

    def gather(self, message: bytes) -> list[bytes]:
        """Gives the leader every process's message, in order, and the others nothing."""
        return [message]

    def broadcast(self, value: Any = None) -> Any:
        """Gives every process the leader's JSON value."""
        return value

    def decide(self, action: Callable[[list[Any]], Any], offer: Any = None) -> Any:
        """The leader runs `action` on the JSON offers of all, and all get its result."""
        offers = self.gather(json.dumps(offer).encode())
        return self.broadcast(action(list(map(json.loads, offers))) if offers else None)

    def by_leader(self, action: Callable[[list[Any]], Any], offer: Any = None) -> Any:
        """A whole operation that is one decision."""
        with self.taking_part():
            return self.decide(action, offer)


class _Processes(Group):
    """Processes that have met, and exchange messages below `keys`."""

    def __init__(self, keys: Keys, members: Sequence[int], timeout: float) -> None:
        self.index, self.size = members.index(process_index()), len(members)
        self._keys, self._members, self._timeout = keys, members, timeout
        self._silence = min(timeout, _LONGEST_SILENCE)
        self._rounds = itertools.count()
        self._beats = itertools.count()
        self._last_seen: dict[int, tuple[bytes | None, float]] = {}
        self._heard_of: BaseException | None = None

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            tell = functools.partial(self._tell_when_met, self._report(error))
            if start_thread(tell, daemon=False) is None:
                tell()
            raise

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        try:
            self._beat()
            with repeating(self._beat, min(2.0, self._silence / 8)):
                self._welcome()
                yield
        except BaseException as error:
            with contextlib.suppress(ProcessError):
                self._keys.put(f"failed/{self.index}", self._report(error))
            raise
        finally:
            with contextlib.suppress(ProcessError):
                if self._keys.count("left") == self.size:
                    self._keys.clear()

    def successor(self) -> Group:
        keys = Keys(self._keys.prefix.rstrip("/") + "+/")
        successor = _Processes(keys, self._members, self._timeout)
        successor.has_one_path = self.has_one_path
        return successor

    def gather(self, message: bytes) -> list[bytes]:
        stage = next(self._rounds)
        if self.index:
            self._keys.put(f"{stage}/{self.index}", message)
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
        self._keys.put(key, json.dumps(value).encode())
        return value

    def _welcome(self) -> None:
        """What a leader does first, while its heartbeat keeps those who have come waiting."""

    def _tell_when_met(self, report: bytes) -> None:
        with contextlib.suppress(CkptfsError), self.taking_part():
            self._keys.put(f"failed/{self.index}", report)

    def _report(self, error: BaseException) -> bytes:
        kind = type(error).__name__
        blame = f"process {self._members[self.index]} failed: {kind}: "
        return json.dumps([kind, f"{'' if error is self._heard_of else blame}{error}"]).encode()

    def _beat(self) -> None:
        self._keys.put(f"alive/{self.index}", str(next(self._beats)).encode())

    def _get(self, key: str, sender: int) -> bytes:
        while (value := self._keys.get(key, POLL_SECONDS)) is None:
            if failure := self._keys.get(f"failed/{sender}"):
                if (value := self._keys.get(key)) is not None:
                    break  # It sent this first, so every process must see the two in that order.
                kind, text = json.loads(failure)
                self._heard_of = getattr(errors, kind, ProcessError)(text)
                raise self._heard_of
            self._check_alive(sender)
        return value

    def _check_alive(self, sender: int) -> None:
        if not self._last_seen:
            expected = range(self.size) if self.index == 0 else [0]
            self._last_seen = dict.fromkeys(expected, (None, time.monotonic()))
        beat = self._keys.get(f"alive/{sender}")
        if beat != self._last_seen[sender][0]:
            self._last_seen[sender] = beat, time.monotonic()
        # One that has announced the operation may still be busy with an earlier one.
        limit = self._timeout if beat is None else self._silence
        if time.monotonic() - self._last_seen[sender][1] > limit:
            who = f"process {self._members[sender]}"
            raise ProcessError(f"{who} has been silent for {limit:g} s, and may be dead")


class _Leader(_Processes):
    def __init__(
        self, keys: Keys, members: Sequence[int], timeout: float, host: Host, meeting: Meeting
    ) -> None:
        super().__init__(keys / meeting.number, members, timeout)
        self._host, self._meeting = host, meeting

    def _welcome(self) -> None:
        self._host.wait(self._meeting)
        self.has_one_path = self._meeting.places <= {self._meeting.operation.place}


class _Follower(_Processes):
    def __init__(self, keys: Keys, members: Sequence[int], timeout: float, guest: Guest) -> None:
        super().__init__(keys, members, timeout)
        self._guest = guest

    @contextlib.contextmanager
    def taking_part(self) -> Iterator[None]:
        self._keys /= self._guest.wait()
        with super().taking_part():
            yield
