"""The one owner of preemption in a process, which serves all of its managers.

Each manager takes a `Seat` on its first call, and tells the `Board` of every step. After SIGTERM
the board sets a bar for each: the last step that it, or a manager that keeps step with it, has
reached on any process. The first call past the bar saves. Once the managers that the loop calls on
every turn have saved, the last of them ends the process.

The same agreement on a bar serves `save_interval`, whose clock is the first process's.
"""

from __future__ import annotations

import collections
import enum
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckptfs._manager.roll_call import RollCall, Steps
from ckptfs._manager.schedule import Schedule
from ckptfs._manager.sigterm import Sigterm
from ckptfs._runtime.service import is_distributed, process_index
from ckptfs._storage.forks import ProcessLocal

_STOP = "SIGTERM"  # Any other reason for a roll call is the key of a manager whose time has come.


class Urge(enum.Enum):
    NONE = enum.auto()
    LATE = enum.auto()
    """The processes have agreed that `save_interval` has passed."""
    STOP = enum.auto()


@dataclass(eq=False)
class Seat:
    key: str
    reaction: str | None
    """The manager's `on_preemption`."""
    shared_schedule: Schedule | None
    steps: collections.deque[int] = field(default_factory=lambda: collections.deque(maxlen=2))
    turns: collections.deque[int] = field(default_factory=lambda: collections.deque([0] * 3, 3))
    """When it was last called, in calls of any manager."""
    has_stopped: bool = False

    def keeps_pace_with(self, other: Seat) -> bool:
        """Whether this was called on both of the other's last two turns of the loop."""
        return self.turns[2] > other.turns[1] and self.turns[1] >= other.turns[0]


class Board:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._seats: weakref.WeakSet[Seat] = weakref.WeakSet()
        self._sigterm = Sigterm(lambda: any(seat.reaction for seat in list(self._seats)))
        self._roll_call: RollCall | None = None
        self._keys = {kind: itertools.count() for kind in ("joint", "alone")}
        self._turns = itertools.count(1)
        self._closed: Steps = {}
        """Where managers that are closed had got to. Another process may not be there yet."""
        self._stop_bars: Steps | None = None
        self._late_bars: Steps = {}
        self._signal_turn = 0
        self._stopped: list[tuple[str | None, Exception | None]] = []

    def take_seat(self, reaction: str | None, schedule: Schedule, is_joint: bool) -> Seat:
        kind = "joint" if is_joint else "alone"
        shared = schedule if is_joint and schedule.has_interval else None
        seat = Seat(f"{kind} {next(self._keys[kind])}", reaction, shared)
        with self.lock:
            self._seats.add(seat)
            if (reaction or shared) and is_distributed() and self._roll_call is None:
                self._roll_call = RollCall(self)
        return seat

    def arrive(self, seat: Seat, step: int) -> Urge:
        """Notes a call, and says whether it must save."""
        if seat.reaction:
            self._sigterm.catch()
        if seat.has_stopped:
            self._conclude()  # The loop has come round, so no other manager is coming.
        with self.lock:
            is_alone = self._roll_call is None
            if is_alone and self._sigterm.has_arrived and self._stop_bars is None:
                self.obey(_STOP, self.judge(_STOP, [self.report()]))
            seat.steps.append(step)
            seat.turns.append(next(self._turns))
            if seat.reaction and self._stop_bars is not None and not seat.has_stopped:
                is_stuck = is_alone and seat.turns[1] > self._signal_turn  # Its steps do not rise.
                if is_stuck or step > self._stop_bars.get(seat.key, -1):
                    return Urge.STOP
            return Urge.LATE if step > self._late_bars.get(seat.key, step) else Urge.NONE

    def note_save(self, seat: Seat, step: int) -> None:
        with self.lock:
            if step > self._late_bars.get(seat.key, step):
                del self._late_bars[seat.key]

    def note_stop(self, seat: Seat, failure: Exception | None) -> None:
        """Follows the save that `Urge.STOP` asked for. May raise `SystemExit`, or a failure."""
        seat.has_stopped = True
        self._stopped.append((seat.reaction, failure))
        others = (other for other in list(self._seats) if other.reaction and not other.has_stopped)
        if not any(other.keeps_pace_with(seat) for other in others):
            self._conclude()

    def leave(self, seat: Seat) -> None:
        with self.lock:
            self._seats.discard(seat)
            if self._roll_call and seat.steps:
                self._closed[seat.key] = seat.steps[-1]

    def after_close(self, is_failing: bool) -> None:
        """Passes on a signal that is still held back, unless an error is ending the program."""
        is_last = not any(seat.reaction for seat in list(self._seats))
        if is_last:
            self._sigterm.release()
        if self._stopped and not is_failing:
            self._conclude()
        elif is_last and self._roll_call is None and self._sigterm.has_arrived:
            self._reset()
            if not is_failing:
                self._sigterm.pass_on()

    def reason_to_call(self) -> str | None:
        with self.lock:
            seats = list(self._seats)
        is_watching = self._stop_bars is None and any(seat.reaction for seat in seats)
        if is_watching and self._sigterm.has_reached_any_process():
            return _STOP
        for seat in seats if process_index() == 0 else ():
            schedule = seat.shared_schedule
            if schedule and seat.key not in self._late_bars and schedule.is_late():
                return seat.key
        return None

    def report(self) -> tuple[Steps, Steps]:
        """Each manager's last step, and the last of any that is one call ahead in the same turn."""
        seats = [seat for seat in list(self._seats) if seat.steps]
        own = {seat.key: seat.steps[-1] for seat in seats}
        ahead = {
            seat.key: max(other.steps[-1] for other in seats if seat.steps[-1] in other.steps)
            for seat in seats
        }
        return self._closed | own, self._closed | ahead

    def judge(self, reason: str, reports: Sequence[tuple[Steps, Steps]]) -> Steps:
        if reason != _STOP:
            return {reason: max(own.get(reason, -1) for own, _ in reports)}
        bars: Steps = {}
        for _, ahead in reports:
            bars |= {key: max(step, bars.get(key, step)) for key, step in ahead.items()}
        # Managers that are level on one process stay level. The second pass spreads what the
        # first has raised.
        for _, ahead in [*reports] * 2:
            for key, step in ahead.items():
                bars[key] = max(bars[other] for other in ahead if ahead[other] == step)
        return bars

    def obey(self, reason: str, verdict: Steps) -> None:
        if reason == _STOP:
            self._stop_bars, self._signal_turn = verdict, next(self._turns)
            if not self._sigterm.has_arrived:
                self._sigterm.note_arrival("a process of this job")
        else:
            self._late_bars |= verdict

    def _conclude(self) -> None:
        if not (stopped := self._stopped):
            return
        self._stopped = []
        if failures := [failure for _, failure in stopped if failure]:
            for seat in list(self._seats):  # A loop that goes on gets to try again.
                seat.has_stopped = False
            raise failures[0]
        if self._roll_call is None:
            self._reset()
        exits = any(reaction == "exit" for reaction, _ in stopped)
        self._sigterm.pass_on() if exits else self._sigterm.dismiss()

    def _reset(self) -> None:
        self._sigterm.has_arrived, self._stop_bars, self._stopped = False, None, []
        for seat in list(self._seats):
            seat.has_stopped = False


board = ProcessLocal(Board)
