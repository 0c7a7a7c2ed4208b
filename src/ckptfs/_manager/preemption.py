"""Noticing that the job is about to be stopped."""

import itertools
import signal
import threading
import weakref
from types import FrameType
from typing import Any

from ckptfs._runtime.group import is_distributed

_polls = itertools.count()
_all_were_told = False


class PreemptionWatch:
    """Holds a SIGTERM back until a save has been made.

    Under `jax.distributed`, JAX catches the signal, and tells every process on the same call.
    """

    def __init__(self) -> None:
        self._is_signalled = False
        self._previous: Any = None
        self._handler: Any = None

    def poll(self) -> bool:
        """Starts watching on the first call, so that a manager that only reads changes nothing."""
        if is_distributed():
            return _poll_all_processes()
        if self._handler is None and threading.current_thread() is threading.main_thread():
            self._install()
        return self._is_signalled

    def pass_on(self) -> None:
        """Does what the signal would have done, but lets `finally` blocks and pending saves run."""
        self._is_signalled = False
        _act_as(self._previous, None)

    def dismiss(self) -> None:
        """For a program that ends itself. A handler of its own still hears of the signal."""
        self._is_signalled = False
        if callable(self._previous):
            self._previous(signal.SIGTERM, None)

    def close(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self._handler and signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
        self._handler = None
        if self._is_signalled:
            self.pass_on()

    def _install(self) -> None:
        reference, previous = weakref.ref(self), signal.getsignal(signal.SIGTERM)

        def handler(number: int, frame: FrameType | None) -> None:
            watch = reference()
            if watch and watch._handler is handler:
                watch._is_signalled = True
            else:
                _act_as(previous, frame)

        self._previous, self._handler = previous, handler
        signal.signal(signal.SIGTERM, handler)


def _act_as(handler: Any, frame: FrameType | None) -> None:
    if callable(handler):
        handler(signal.SIGTERM, frame)
    elif handler is not signal.SIG_IGN:
        raise SystemExit(128 + signal.SIGTERM)


def _poll_all_processes() -> bool:
    global _all_were_told
    from jax.experimental.multihost_utils import reached_preemption_sync_point

    try:
        # JAX needs consecutive numbers, which the user's steps may not be.
        _all_were_told |= reached_preemption_sync_point(next(_polls))
    except RuntimeError:
        return False  # Its preemption service is turned off.
    return _all_were_told
