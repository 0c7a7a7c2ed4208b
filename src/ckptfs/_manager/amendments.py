"""Notes in a run of what was done to its steps, until its mirror has done the same.

A step that is deleted, rewound or replaced must not come back from the mirror, yet nothing may wait
for the mirror to hear of it. So the note is written first, in the run itself, where it outlasts an
outage and a restart. Whoever reads the mirror passes over what a note has voided, and whoever
copies to it first carries the notes out and removes them.
"""

import contextlib
import enum
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ckptfs._commit import names
from ckptfs._manager.run import Listing, Run
from ckptfs._model.documents import JsonValue, expect, parsing, to_json
from ckptfs._storage.forks import ProcessLocal

_FOLDER = ".ckptfs-unmirrored"


class Change(enum.StrEnum):
    DELETE = "delete"
    REWIND = "rewind"
    REPLACE = "replace"
    METRICS = "metrics"


_NAME = re.compile(rf"[0-9]+\.[0-9a-f]+\.({'|'.join(Change)})\.(-?[0-9]+)")


class Amendment(NamedTuple):
    name: str
    change: Change
    step: int

    def voids(self, step: int) -> bool:
        """Whether the mirror's copy of a step is of something that the run has given up."""
        if self.change is Change.REWIND:
            return step > self.step
        return step == self.step and self.change is not Change.METRICS


def standing(steps: Iterable[int], amendments: list[Amendment]) -> set[int]:
    return {step for step in steps if not any(each.voids(step) for each in amendments)}


class Amendments:
    def __init__(self, run: Run, is_mirrored: Callable[[], bool]) -> None:
        self._folder, self._is_mirrored = run.root / _FOLDER, is_mirrored
        self._lock = ProcessLocal(threading.RLock)

    @contextlib.contextmanager
    def making(self, change: Change, step: int) -> Iterator[None]:
        """Surrounds a change to the run."""
        with self._lock.get():
            self.add(change, step)
            yield

    def add(
        self, change: Change, step: int, metrics: Mapping[str, JsonValue] | None = None
    ) -> None:
        if self._is_mirrored():
            self._folder.require_writable()
            name = f"{time.time_ns():020}.{names.new_attempt()}.{change}.{step}"
            self._folder.write(name, b"" if metrics is None else to_json(metrics))

    def pending(self, listing: Listing) -> list[Amendment]:
        """Oldest first."""
        found = self._folder.children() if f"{_FOLDER}/" in listing.children else set()
        matches = filter(None, map(_NAME.fullmatch, sorted(found)))
        return [Amendment(match[0], Change(match[1]), int(match[2])) for match in matches]

    def at_rest(self) -> contextlib.AbstractContextManager[object]:
        """During the block, this manager is not halfway through a change."""
        return self._lock.get()

    def metrics(self, amendment: Amendment) -> dict[str, JsonValue]:
        with parsing(self._folder / amendment.name):
            return dict(expect(json.loads(self._folder.read(amendment.name)), dict))

    def remove(self, amendments: Iterable[Amendment]) -> None:
        self._folder.delete(*(each.name for each in amendments))
