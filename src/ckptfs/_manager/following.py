"""Waiting for a run's new steps, and holding each while it is read."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from ckptfs._commit.lock import leased
from ckptfs._commit.status import State
from ckptfs._commit.steps import Step
from ckptfs._manager.calls import Calls
from ckptfs._manager.tiers import Tiers
from ckptfs.errors import (
    IncompleteCheckpointError,
    PermissionDeniedError,
    StorageError,
    TransientError,
    UnsupportedError,
)

_log = logging.getLogger("ckptfs")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Followers:
    """A manager's loops over `follow`. The leader chooses each step, and holds it."""

    def __init__(self, tiers: Tiers, calls: Calls) -> None:
        self._tiers, self._calls = tiers, calls
        self._running: set[_Follower] = set()

    def follow(self, timeout: float | None, after: int, lease_seconds: float) -> Iterator[int]:
        self._running.add(follower := _Follower(self._tiers, after, lease_seconds))
        try:
            while True:
                with self._calls.together("follow") as group:
                    step = group.decide(lambda _: follower.advance(timeout))
                if step is None:
                    return
                yield step
        finally:
            self._running.discard(follower)
            follower.release()

    def release(self, is_meant: Callable[[int], bool] = lambda _: True) -> None:
        for follower in list(self._running):
            if follower.held is not None and is_meant(follower.held):
                follower.release()


class _Follower:
    def __init__(self, tiers: Tiers, after: int, lease_seconds: float) -> None:
        self._tiers, self._after, self._lease_seconds = tiers, after, lease_seconds
        self._done: set[int] = set()
        self._last = after
        self._lease = contextlib.ExitStack()
        self._leaseless: set[int] = set()
        """The tiers that have refused a lease."""
        self.held: int | None = None

    def advance(self, timeout: float | None) -> int | None:
        """Lets the last step go, and takes the next. Returns None if none comes in time."""
        self.release()
        start, pause = time.monotonic(), _FIRST_PAUSE
        while (step := self._take_oldest()) is None:
            left = pause if timeout is None else start + timeout - time.monotonic()
            if left <= 0:
                return None
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        self.held = step
        return step

    def release(self) -> None:
        self.held = None
        self._lease.close()

    def _take_oldest(self) -> int | None:
        for tier, step, is_folder in self._waiting():
            if not self._tiers.run(tier).counts(step) or step.status.state is State.DAMAGED:
                continue
            try:
                if is_folder and tier not in self._leaseless:
                    step.folder.require_writable()
                    self._lease.enter_context(leased(step.folder, step.status, self._lease_seconds))
            except IncompleteCheckpointError:
                continue  # Retention was quicker.
            except TransientError:
                raise
            except StorageError as error:
                if isinstance(error, PermissionDeniedError | UnsupportedError):
                    self._leaseless.add(tier)
                _log.warning("steps may expire while they are read, with no lease: %s", error)
            self._done.add(step.number)
            self._last = step.number
            return step.number
        return None

    def _waiting(self) -> Iterator[tuple[int, Step, bool]]:
        """Oldest first: each one's tier, a look into it, and whether it is a folder."""
        run = self._tiers.run()
        listing = run.survey()
        numbers = listing.numbers
        self._done &= {*numbers.values()}  # A step that is saved again after a rewind is new.
        own = [(n, 0, name) for name, n in numbers.items() if n > self._after]
        # A mirror gets its steps late, so those up to the last one have had their turn.
        mirrored = self._tiers.mirrored_steps(bool(numbers), afresh=False)
        for number, tier, name in sorted(own + [(n, 1, "") for n in mirrored if n > self._last]):
            if number not in self._done:
                step = self._tiers.run(tier).step(number) if tier else run.look(listing, name)
                yield tier, step, name not in listing.files
