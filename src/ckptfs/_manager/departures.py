"""Keeping retention from taking the step that a deletion or a rewind is about to go back to.

Both wait for a save that is under way, and a mirror follows them later still. Until then the steps
that are to go would count for retention, and could push out the last one that is to stay.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator


class Departures:
    def __init__(
        self,
        goes_anyway: Callable[[int], bool] = lambda _: False,
        on_expiry: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._reasons, self._on_expiry = [goes_anyway], on_expiry

    @contextlib.contextmanager
    def announced(self, goes: Callable[[int], bool]) -> Iterator[None]:
        self._reasons.append(goes)
        try:
            yield
        finally:
            self._reasons.remove(goes)

    def goes(self, step: int) -> bool:
        return any(goes(step) for goes in list(self._reasons))

    def let_expire(self, step: int, steps: Iterable[int]) -> bool:
        """Ask right before the removal. Only the newest step that is to stay is refused."""
        later = sorted((each for each in steps if each > step), reverse=True)
        if later and all(map(self.goes, later)) and not self.goes(step):
            return False
        self._on_expiry(step)
        return True
