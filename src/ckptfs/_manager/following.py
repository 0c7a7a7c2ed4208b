"""Waiting for a run's new steps, and holding each while it is read."""

import contextlib
import logging
import time

from ckptfs._commit.lock import leased
from ckptfs._commit.status import State
from ckptfs._manager.run import Run
from ckptfs.errors import (
    IncompleteCheckpointError,
    PermissionDeniedError,
    StorageError,
    TransientError,
    UnsupportedError,
)

_log = logging.getLogger("ckptfs")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Follower:
    def __init__(self, run: Run, after: int, lease_seconds: float) -> None:
        self._run, self._after, self._lease_seconds = run, after, lease_seconds
        self._done: set[str] = set()
        self._lease = contextlib.ExitStack()
        self._may_write = True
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
        listing = self._run.survey()
        numbers = listing.numbers
        self._done &= numbers.keys()  # A step that is saved again after a rewind is new.
        for name in numbers:
            if name in self._done or numbers[name] <= self._after:
                continue
            step = self._run.look(listing, name)
            if not self._run.counts(step) or step.status.state is State.DAMAGED:
                continue
            try:
                if self._may_write and name in listing.folders:
                    step.folder.require_writable()
                    self._lease.enter_context(leased(step.folder, step.status, self._lease_seconds))
            except IncompleteCheckpointError:
                continue  # Retention was quicker.
            except TransientError:
                raise
            except StorageError as error:
                self._may_write = not isinstance(error, PermissionDeniedError | UnsupportedError)
                _log.warning("steps may expire while they are read, with no lease: %s", error)
            self._done.add(name)
            return step.number
        return None
