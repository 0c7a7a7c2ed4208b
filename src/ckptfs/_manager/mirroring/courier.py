"""The thread on which a mirror's work runs, and how long anybody waits for it.

The thread lives only while there is work, so an idle mirror costs nothing. It is a daemon, since a
storage call may hang for ever. A second thread, which is none, waits beside it: when the program
ends without a `close`, that one does the waiting, before JAX shuts down.
"""

import math
import threading
import time
from collections.abc import Callable

from ckptfs._storage.threads import start_thread
from ckptfs.errors import ProcessError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_TICK_SECONDS = 0.2
_FRESH_SECONDS = 10.0  # A try that fails this long after `finish` began is as good as a new one.


class Courier:
    """Repeats `work` after each `wake` until it returns True, or until that is given up."""

    def __init__(
        self,
        work: Callable[[], bool],
        on_giving_up: Callable[[], object],
        have_others_moved: Callable[[], bool],
        patience: float,
    ) -> None:
        self._work, self._on_giving_up, self._patience = work, on_giving_up, patience
        self._have_others_moved = have_others_moved
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._finishing_since = math.inf
        self._last_progress = 0.0
        self._is_working = self._is_guarded = False
        self._worker: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self._answered < self._asked

    def wake(self) -> None:
        with self._changed:
            if not self.is_busy:
                self._finishing_since = math.inf
            self._asked += 1
            self._changed.notify_all()
            needs_worker, self._is_working = not self._is_working, True
            needs_guard, self._is_guarded = not self._is_guarded, True
        if needs_worker and start_thread(self._run) is None:
            self._finishing_since = time.monotonic()  # Python is exiting.
            self._run()
        if needs_guard and start_thread(self._guard, daemon=False) is None:
            self._is_guarded = False
            self.finish()

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def check_wanted(self) -> None:
        """Called by the work, which it ends if that was given up."""
        if not self.is_busy:
            raise ProcessError("the manager stopped waiting for its mirror")

    def finish(self) -> None:
        """Waits for the work, unless one more try fails or it stalls for `patience` seconds."""
        if self._worker is threading.current_thread():
            return  # A listener for the mirror's own events is asking.
        with self._changed:
            self._last_progress = time.monotonic()
            self._finishing_since = min(self._finishing_since, self._last_progress)
            self._changed.notify_all()
            try:
                while self.is_busy and not self._has_stalled():
                    self._changed.wait(_TICK_SECONDS)
            finally:
                self._give_up()

    def _has_stalled(self) -> bool:
        if self._have_others_moved():
            self.note_progress()
        return time.monotonic() - self._last_progress >= self._patience

    def _run(self) -> None:
        self._worker, pause = threading.current_thread(), _FIRST_PAUSE
        while (asked := self._next_request()) is not None:
            began = time.monotonic()
            has_succeeded = self._work()
            with self._changed:
                since = self._finishing_since
                if has_succeeded:
                    self._answered, pause = max(self._answered, asked), _FIRST_PAUSE
                    self._changed.notify_all()
                elif since <= max(began, time.monotonic() - _FRESH_SECONDS):
                    self._give_up()
                elif since == math.inf and self._asked == asked:
                    self._changed.wait(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)

    def _next_request(self) -> int | None:
        with self._changed:
            if self.is_busy:
                return self._asked
            self._is_working, self._worker = False, None
            return None

    def _give_up(self) -> None:
        if self.is_busy:
            self._answered = self._asked
            self._changed.notify_all()
            self._on_giving_up()

    def _guard(self) -> None:
        with self._changed:
            while self.is_busy:
                if threading.main_thread().is_alive():
                    self._changed.wait(_TICK_SECONDS)
                else:
                    self.finish()
            self._is_guarded = False
