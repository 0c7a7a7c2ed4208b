"""When a save is due."""

import datetime
import time
from collections.abc import Callable

from ckptfs._model.arguments import check_positive, to_seconds
from ckptfs._runtime.group import Group


class Schedule:
    def __init__(self, every: int | None, interval: float | datetime.timedelta | None) -> None:
        check_positive("save_every", every)
        self._interval = None if interval is None else to_seconds("save_interval", interval)
        # Saving every step is only the default, and would leave an interval nothing to do.
        self._every = None if every == 1 and interval is not None else every
        self.restart()

    def restart(self) -> None:
        self._last_save = time.monotonic()

    def is_due(self, step: int, join_group: Callable[[], Group]) -> bool:
        if self._every and step % self._every == 0:
            return True
        if self._interval is None:
            return False
        # Clocks differ, so the first process's decides for all.
        is_late = time.monotonic() - self._last_save >= self._interval
        return bool(join_group().by_leader(lambda offers: offers[0], is_late))
