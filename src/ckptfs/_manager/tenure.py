"""Keeping a job that has been replaced, but is still alive, from writing to its run.

Each step records when its manager began, and whether that was by resuming. A manager that finds a
step whose writer resumed after it began has been replaced. Resuming takes a time later than any
that the newest steps record, so the order holds even between machines whose clocks disagree.
"""

import contextlib
import time

from ckptfs._commit.record import Pointer, Record
from ckptfs._commit.status import inspect
from ckptfs._manager.run import Listing, Run
from ckptfs._model.documents import JsonValue, expect_time, parsing
from ckptfs.errors import CheckpointError, PermissionDeniedError, SupersededError

# More than the latest, which may be damaged, or our own from a race with the successor's first.
_STEPS_CHECKED = 3


class Tenure:
    def __init__(self, run: Run) -> None:
        self._run, self._since, self._has_resumed = run, time.time(), False
        self._has_saved = False
        self._writers: dict[Pointer, tuple[float, bool]] = {}

    def note_for_step(self) -> JsonValue:
        self._has_saved = True
        return {"since": self._since, "resumed": self._has_resumed}

    def check_if_writer(self, listing: Listing) -> None:
        """An evaluator that only deletes is not a job, so nothing replaces it."""
        if self._has_resumed or self._has_saved:
            self.check(listing)

    def take_over(self) -> None:
        earlier = [since + 1e-3 for _, since, _ in self._newest_writers(self._run.survey())]
        self._since, self._has_resumed = max(time.time(), self._since, *earlier), True

    def check(self, listing: Listing) -> None:
        for name, since, has_resumed in self._newest_writers(listing):
            if has_resumed and since > self._since:
                raise SupersededError(
                    f"another manager has resumed {self._run.root} and saved step "
                    f"{listing.folders[name]}, so this one may not change the run. If this job is "
                    "the one that should go on, stop the other and call resume"
                )

    def _newest_writers(self, listing: Listing) -> list[tuple[str, float, bool]]:
        found, writers = [], {}
        for name in list(listing.folders)[::-1][: 4 * _STEPS_CHECKED]:
            folder = self._run.root / name
            with contextlib.suppress(CheckpointError, PermissionDeniedError), parsing(folder):
                if pointer := inspect(folder).pointer:
                    if (writer := self._writers.get(pointer)) is None:
                        note = Record(folder, pointer).info.get("writer", {"since": 0})
                        writer = expect_time(note["since"]), bool(note.get("resumed"))
                    writers[pointer] = writer
                    found.append((name, *writer))
            if len(found) == _STEPS_CHECKED:
                break
        self._writers = writers
        return found
