"""Choosing a step that no process has passed, without making every step wait for the slowest.

A process that wants a save calls the roll. In each process a thread of its own then stops the
managers from being called, reports the steps that they have reached, and waits for the verdict that
the caller makes of all reports. The pause lasts as long as those threads take to notice, however
far apart the training loops are, and no loop passes a step before it knows the verdict.
"""

import atexit
import contextlib
import json
import logging
import threading
import time
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from ckptfs._runtime.service import POLL_SECONDS, Keys, process_count, process_index
from ckptfs._storage.threads import start_thread
from ckptfs.errors import ProcessError

Steps: TypeAlias = dict[str, int]
"""A step for each manager, by the key that the manager has on every process."""

_log = logging.getLogger("ckptfs")
_PATIENCE_SECONDS = 60.0


class Class(Protocol):
    """The managers of one process."""

    lock: threading.RLock

    def reason_to_call(self) -> str | None: ...

    def report(self) -> tuple[Steps, Steps]: ...

    def judge(self, reason: str, reports: Sequence[tuple[Steps, Steps]]) -> Steps: ...

    def obey(self, reason: str, verdict: Steps) -> None: ...


class RollCall:
    def __init__(self, managers: Class) -> None:
        self._managers, self._keys = managers, Keys("ckptfs/roll/")
        self._me, self._number = process_index(), 0
        self._stop = threading.Event()
        # Whoever calls the roll after this waits for our answer; any earlier call we now see.
        (self._keys / "present").put(self._me, b"null")
        self._catch_up()
        self._thread = start_thread(self._listen)
        atexit.register(self._leave)

    def _listen(self) -> None:
        pause = min(2.0, 0.1 * max(1, process_count() / 32))  # The service is one process's.
        with contextlib.suppress(ProcessError):  # It has gone, and the job with it.
            while not self._stop.wait(pause):
                self._catch_up()

    def _catch_up(self) -> None:
        while True:
            call, is_ours = self._keys / self._number, False
            if (stored := call.get("reason")) is None:
                if (reason := self._managers.reason_to_call()) is None:
                    return
                if not (is_ours := call.put_new("reason", stored := reason.encode())):
                    continue
            with self._managers.lock:
                self._managers.obey(stored.decode(), self._verdict(call, stored.decode(), is_ours))
            self._number += 1

    def _verdict(self, call: Keys, reason: str, is_ours: bool) -> Steps:
        if (stored := call.get("verdict")) is None:
            (call / "reports").put(self._me, json.dumps(self._managers.report()).encode())
        # If the caller has died, another takes its place. Only the first verdict counts.
        while stored is None and (
            is_ours or not (stored := call.get("verdict", 2 * _PATIENCE_SECONDS))
        ):
            verdict = self._managers.judge(reason, self._collect(call))
            call.put_new("verdict", json.dumps(verdict).encode())
            (call / "reports").clear()
            stored = call.get("verdict")
        steps: Steps = json.loads(stored)
        return steps

    def _collect(self, call: Keys) -> list[tuple[Steps, Steps]]:
        present, deadline = self._keys / "present", time.monotonic() + _PATIENCE_SECONDS
        reports = []
        for process in present.all():
            while not (
                report := json.loads(
                    (call / "reports").get(process, POLL_SECONDS) or present.get(process) or "null"
                )
            ):
                if time.monotonic() > deadline:
                    _log.warning("process %s did not say which step it has reached", process)
                    break
            reports += [report] if report else []
        return reports

    def _leave(self) -> None:
        """Leaves a last report, which stands for all later calls."""
        self._stop.set()
        if self._thread:
            self._thread.join(_PATIENCE_SECONDS)
        with contextlib.suppress(ProcessError):
            (self._keys / "present").put(self._me, json.dumps(self._managers.report()).encode())
