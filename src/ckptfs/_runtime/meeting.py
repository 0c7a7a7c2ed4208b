"""Pairing the calls of several processes by what they are, and not by how many came before.

Each follower posts a request that says what it is doing. The leader answers the request that equals
its own operation with that operation's number, under which `group` does the rest. When requests
differ, the call that is behind fails and the one ahead waits a little for the other process to
catch up. So a call that one process skipped costs one error, and the next finds everyone in step
again.

A request has one answer, written by whoever comes first: the leader, or its owner on giving up.
"""

from __future__ import annotations

import collections
import itertools
import json
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptfs._runtime.service import POLL_SECONDS, Keys
from ckptfs.errors import ProcessError

_GRACE_SECONDS = 10.0  # For a process to catch up, once it is known to have been elsewhere.
_REORDERING_SECONDS = 2.0  # Background saves may be started in different orders.
_AT_EXIT_SECONDS = 60.0


class Operation(NamedTuple):
    kind: str
    """Empty for a call that failed before it could tell, which meets any other."""
    numbers: Sequence[int] = ()
    """The step, by which two of a kind are ordered."""
    place: str = ""
    """Breaks ties only, since one folder may have different paths on different machines."""

    @classmethod
    def at(cls, verb: str, name: str, place: str) -> Operation:
        """One whose step, if it has any, is part of a folder's name."""
        numbers = [int(digits) for digits in re.findall("[0-9]{1,30}", name)]
        return cls(f"{verb} {re.sub('[0-9]{1,30}', '#', name)}", numbers, place)

    def meets(self, other: Operation) -> bool:
        is_same = self.kind == other.kind and list(self.numbers) == list(other.numbers)
        return is_same or not (self.kind and other.kind)

    def precedes(self, other: Operation) -> bool:
        return self.kind == other.kind and list(self.numbers) < list(other.numbers)

    def __str__(self) -> str:
        if " " in self.kind and self.place:
            return f"{self.kind.partition(' ')[0]} at {self.place}"
        step = "".join(f" of step {number}" for number in self.numbers)
        return f"{self.kind}{step}" + (f" at {self.place}" if self.place else "")


@dataclass
class _Clock:
    """A wait's time limit, which is short once the program is exiting."""

    timeout: float
    _deadline: float | None = None

    def shorten(self, seconds: float) -> None:
        limit = time.monotonic() + min(seconds, self.timeout)
        self._deadline = min(limit, self._deadline or limit)

    def is_up(self) -> bool:
        self.shorten(self.timeout if threading.main_thread().is_alive() else _AT_EXIT_SECONDS)
        return time.monotonic() > (self._deadline or 0)


class Guest:
    """A follower's side of one meeting."""

    def __init__(self, keys: Keys, operation: Operation, timeout: float, leader: int) -> None:
        self._keys, self._clock, self._leader = keys, _Clock(timeout), leader
        keys.put("request", json.dumps(operation).encode())

    def wait(self) -> int:
        """Returns the operation's number."""
        keys, difference = self._keys, None
        try:
            while (answer := keys.get("answer", POLL_SECONDS)) is None:
                if difference := difference or keys.get("difference"):
                    self._clock.shorten(_GRACE_SECONDS)
                if self._clock.is_up() and keys.put_new("answer", b"null"):
                    absent = _absent(self._leader, self._clock.timeout)
                    raise ProcessError(difference.decode() if difference else absent)
        except KeyboardInterrupt:
            keys.put_new("answer", b"null")
            raise
        keys.clear()
        number: int | str = json.loads(answer)
        if isinstance(number, str):
            raise ProcessError(number)
        return number


@dataclass(eq=False)
class Meeting:
    """The leader's side of one."""

    number: int
    operation: Operation
    clock: _Clock
    missing: dict[int, None]
    """The followers yet to come, in order."""
    places: set[str] = field(default_factory=set)
    difference: str | None = None


@dataclass(eq=False)
class _Request:
    keys: Keys
    operation: Operation
    seen: float = field(default_factory=time.monotonic)
    was_passed: bool = False


class Host:
    """All the meetings of one leader. Any thread that waits for one of them serves them all."""

    def __init__(self, keys: Keys, members: Sequence[int]) -> None:
        self._keys, self._members = keys, members
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._meetings: list[Meeting] = []
        self._read: collections.Counter[int] = collections.Counter()
        self._open: dict[int, list[_Request]] = collections.defaultdict(list)
        self._missed: dict[int, list[Operation]] = collections.defaultdict(list)

    def announce(self, operation: Operation, timeout: float) -> Meeting:
        """Call it in program order."""
        followers = dict.fromkeys(self._members[1:])
        meeting = Meeting(next(self._numbers), operation, _Clock(timeout), followers)
        with self._lock:
            self._meetings.append(meeting)
        return meeting

    def wait(self, meeting: Meeting) -> None:
        next_round = 0.0
        try:
            while True:
                # All are answered now and then, so that none gives up on account of another.
                if time.monotonic() >= next_round:
                    self._serve(meeting, list(meeting.missing))
                    next_round = time.monotonic() + 1.0
                if (first := next(iter(list(meeting.missing)), None)) is None:
                    return
                if meeting.clock.is_up():
                    raise ProcessError(meeting.difference or _absent(first, meeting.clock.timeout))
                (self._keys / first / self._read[first]).get("request", POLL_SECONDS)
                self._serve(meeting, [first])
        finally:
            with self._lock:
                for follower in list(meeting.missing):  # So that they hear why it failed.
                    self._pair(follower)
                for follower in meeting.missing:
                    self._missed[follower] = [*self._missed[follower][-15:], meeting.operation]
                self._meetings.remove(meeting)

    def _serve(self, meeting: Meeting, followers: list[int]) -> None:
        with self._lock:
            for follower in followers:
                self._pair(follower)
                if next((m for m in self._meetings if follower in m.missing), None) is meeting:
                    self._settle_differences(meeting, follower)

    def _pair(self, follower: int) -> None:
        requests = self._open[follower]
        while posted := (keys := self._keys / follower / self._read[follower]).get("request"):
            requests.append(_Request(keys, Operation(*json.loads(posted))))
            self._read[follower] += 1
        for meeting in (each for each in self._meetings if follower in each.missing):
            ours = meeting.operation
            equal = [request for request in requests if request.operation.meets(ours)]
            for request in sorted(equal, key=lambda each: each.operation.place != ours.place):
                for earlier in requests[: requests.index(request)]:
                    self._pass(earlier, self._difference(follower, earlier, meeting))
                if self._answer(follower, request, meeting.number):
                    del meeting.missing[follower]
                    meeting.places.add(request.operation.place)
                    self._missed.pop(follower, None)
                    break

    def _settle_differences(self, meeting: Meeting, follower: int) -> None:
        """For a follower that is waiting at other operations than this one."""
        ours = meeting.operation
        for request in list(self._open[follower]):
            theirs, difference = request.operation, self._difference(follower, request, meeting)
            is_late = any(map(theirs.meets, self._missed[follower]))
            is_stale = request.was_passed and not ours.precedes(theirs)
            if is_late or is_stale or theirs.precedes(ours) or request.keys.get("answer"):
                if self._answer(follower, request, difference) and not (is_late or is_stale):
                    meeting.difference = difference
                    meeting.clock.shorten(_GRACE_SECONDS)
            elif ours.precedes(theirs) or time.monotonic() - request.seen > _REORDERING_SECONDS:
                self._pass(request, difference)
                raise ProcessError(difference)

    def _answer(self, follower: int, request: _Request, answer: int | str) -> bool:
        """Returns False if the follower had given up."""
        self._open[follower].remove(request)
        if not (is_in_time := request.keys.put_new("answer", json.dumps(answer).encode())):
            request.keys.clear()
        return is_in_time

    def _pass(self, request: _Request, difference: str) -> None:
        if not request.was_passed:
            request.was_passed = True
            request.keys.put("difference", difference.encode(errors="replace"))

    def _difference(self, follower: int, request: _Request, meeting: Meeting) -> str:
        return (
            f"process {follower} called {request.operation} while process {self._members[0]} "
            f"called {meeting.operation}. All must make the same calls, for the same step and the "
            "same place"
        )


def _absent(process: int, timeout: float) -> str:
    return (
        f"process {process} did not join within {timeout:g} s. Every process must make the same "
        "call; pass alone=True to save from just one"
    )
