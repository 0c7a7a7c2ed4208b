"""Keeping a job that has been replaced, but is still alive, from writing to its run.

Each step records when its manager began, and whether that was by resuming. A manager that finds a
step whose writer resumed after it began has been replaced. Resuming takes a time later than any
that the newest steps record, so the order holds even between machines whose clocks disagree.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ckptfs._commit.record import Pointer, Record
from ckptfs._commit.status import Status, inspect
from ckptfs._commit.steps import Step
from ckptfs._manager.run import Listing, Run
from ckptfs._model.documents import JsonValue, expect_time, parsing
from ckptfs._storage.folder import Folder
from ckptfs.errors import CheckpointError, NotFoundError, PermissionDeniedError, SupersededError

# More than the latest, which may be damaged, or our own from a race with the successor's first.
_STEPS_CHECKED = 3
_TICK = 1e-3  # By so much a time is put after another, when the clock is behind.


@dataclass
class _Term:
    since: float
    has_resumed: bool = False
    has_saved: bool = False


class Writer(NamedTuple):
    since: float
    has_resumed: bool
    has_mirror: bool


def writer_of(folder: Folder, status: Status) -> dict[str, JsonValue]:
    note = Record(folder, status.pointer).info.get("writer") if status.pointer else None
    return note if isinstance(note, dict) else {}


def saved_at(step: Step) -> float:
    """Later than a note that its writer left on taking over. Infinite if it cannot be told."""
    with contextlib.suppress(CheckpointError, NotFoundError), parsing(step.folder):
        if step.status.pointer:
            record = Record(step.folder, step.status.pointer)
            since = expect_time(record.info.get("writer", {}).get("since", 0))
            return max(record.time or math.inf, since + 2 * _TICK)
    return math.inf


def last_resumed(writers: Iterable[Writer]) -> float:
    """When the last of them took the run over, or zero."""
    return max((each.since for each in writers if each.has_resumed), default=0.0)


class Tenure:
    def __init__(self, run: Run, term: _Term | None = None) -> None:
        self._run, self._term = run, term or _Term(time.time())
        self._writers: dict[Pointer, Writer] = {}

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
        return any(each.has_mirror for each in self.newest_writers(self._run.survey()).values())

    def now(self) -> float:
        """A time after all the takeovers that are known here, whatever the clocks say."""
        writers = self.newest_writers(self._run.survey()).values()
        return max(time.time(), self._term.since + _TICK, last_resumed(writers) + _TICK)

    def check_if_writer(self, listing: Listing) -> None:
        """An evaluator that only deletes is not a job, so nothing replaces it."""
        if self._term.has_resumed or self._term.has_saved:
            self.check(listing)

    def take_over(self, after: Iterable[float]) -> None:
        term, earlier = self._term, [moment + _TICK for moment in after]
        term.since, term.has_resumed = max(time.time(), term.since, *earlier), True

    def check(self, listing: Listing) -> None:
        for name, writer in self.newest_writers(listing).items():
            if writer.has_resumed and writer.since > self._term.since:
                raise SupersededError(
                    f"another manager has resumed {self._run.root} and saved step "
                    f"{listing.folders[name]}, so this one may not change the run. If this job is "
                    "the one that should go on, stop the other and call resume"
                )

    def newest_writers(self, listing: Listing) -> dict[str, Writer]:
        found, writers = {}, {}
        for name in list(listing.folders)[::-1][: 4 * _STEPS_CHECKED]:
            folder = self._run.root / name
            with contextlib.suppress(CheckpointError, PermissionDeniedError), parsing(folder):
                if pointer := inspect(folder).pointer:
                    if (writer := self._writers.get(pointer)) is None:
                        note = Record(folder, pointer).info.get("writer", {"since": 0})
                        since = expect_time(note["since"])
                        writer = Writer(since, bool(note.get("resumed")), "mirror" in note)
                    found[name] = writers[pointer] = writer
            if len(found) == _STEPS_CHECKED:
                break
        self._writers = writers
        return found
