"""Keeping a job that has been replaced, but is still alive, from writing to its run.

Each step records when its manager began, and whether that was by resuming. A manager that finds a
step whose writer resumed after it began has been replaced. Resuming takes a time later than any
that the newest steps record, so the order holds even between machines whose clocks disagree.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import NamedTuple

from ckptfs._commit.record import Pointer, Record
from ckptfs._commit.status import inspect
from ckptfs._manager.run import Listing, Run
from ckptfs._model.documents import JsonValue, expect_time, parsing
from ckptfs.errors import CheckpointError, PermissionDeniedError, SupersededError

# More than the latest, which may be damaged, or our own from a race with the successor's first.
_STEPS_CHECKED = 3


@dataclass
class _Term:
    since: float
    has_resumed: bool = False
    has_saved: bool = False


class _Writer(NamedTuple):
    since: float
    has_resumed: bool
    has_mirror: bool


class Tenure:
    def __init__(self, run: Run, term: _Term | None = None) -> None:
        self._run, self._term = run, term or _Term(time.time())
        self._writers: dict[Pointer, _Writer] = {}

    @property
    def since(self) -> float:
        return self._term.since

    def over(self, mirror: Run) -> Tenure:
        """The same manager's, in its other run."""
        return Tenure(mirror, self._term)

    def note_for_step(self) -> dict[str, JsonValue]:
        self._term.has_saved = True
        return {"since": self._term.since, "resumed": self._term.has_resumed}

    def is_own(self, note: dict[str, JsonValue]) -> bool:
        return note.get("since") == self._term.since

    def has_mirror(self) -> bool:
        """Whether a manager with a mirror has saved to the run lately."""
        return any(each.has_mirror for each in self._newest_writers(self._run.survey()).values())

    def last_resumed(self, listing: Listing) -> float:
        """When the newest steps' writers last took the run over, or zero."""
        writers = self._newest_writers(listing).values()
        return max((each.since for each in writers if each.has_resumed), default=0.0)

    def now(self) -> float:
        """A time after all the takeovers that are known here, whatever the clocks say."""
        known = max(self._term.since, self.last_resumed(self._run.survey()))
        return max(time.time(), known + 1e-3)

    def check_if_writer(self, listing: Listing) -> None:
        """An evaluator that only deletes is not a job, so nothing replaces it."""
        if self._term.has_resumed or self._term.has_saved:
            self.check(listing)

    def take_over(self) -> None:
        earlier = [w.since + 1e-3 for w in self._newest_writers(self._run.survey()).values()]
        term = self._term
        term.since, term.has_resumed = max(time.time(), term.since, *earlier), True

    def check(self, listing: Listing) -> None:
        for name, writer in self._newest_writers(listing).items():
            if writer.has_resumed and writer.since > self._term.since:
                raise SupersededError(
                    f"another manager has resumed {self._run.root} and saved step "
                    f"{listing.folders[name]}, so this one may not change the run. If this job is "
                    "the one that should go on, stop the other and call resume"
                )

    def _newest_writers(self, listing: Listing) -> dict[str, _Writer]:
        found, writers = {}, {}
        for name in list(listing.folders)[::-1][: 4 * _STEPS_CHECKED]:
            folder = self._run.root / name
            with contextlib.suppress(CheckpointError, PermissionDeniedError), parsing(folder):
                if pointer := inspect(folder).pointer:
                    if (writer := self._writers.get(pointer)) is None:
                        note = Record(folder, pointer).info.get("writer", {"since": 0})
                        since = expect_time(note["since"])
                        writer = _Writer(since, bool(note.get("resumed")), "mirror" in note)
                    found[name] = writers[pointer] = writer
            if len(found) == _STEPS_CHECKED:
                break
        self._writers = writers
        return found
