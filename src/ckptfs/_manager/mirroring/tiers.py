"""Finding steps in a run and in its mirror. Where both have one, the run's own comes first.

While a loop may be running, questions about the mirror are answered from memory. Its storage is
touched only to resume, and to read or change a step that the run itself cannot supply.
"""

import contextlib
import heapq
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ckptfs._commit.status import inspect
from ckptfs._commit.steps import Step
from ckptfs._manager import run_metadata
from ckptfs._manager.amendments import Amendment
from ckptfs._manager.calls import Calls
from ckptfs._manager.mirroring.relay import MirrorRelay
from ckptfs._manager.mirroring.settings import Mirror
from ckptfs._manager.mirroring.shelf import Shelf
from ckptfs._manager.run import Run
from ckptfs._manager.saving import Keeper
from ckptfs._manager.tiers import Passed, Search, Tiers
from ckptfs._model.documents import JsonValue
from ckptfs._runtime.group import Group
from ckptfs._writing.plan import SaveOptions
from ckptfs.errors import (
    CorruptCheckpointError,
    IncompleteCheckpointError,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
)

T = TypeVar("T")


class MirroredTiers(Tiers):
    def __init__(self, own: Keeper, mirror: Mirror, calls: Calls, options: SaveOptions) -> None:
        if not isinstance(mirror, Mirror):
            raise InvalidArgumentError("mirror must be a ckptfs.Mirror, such as Mirror(where)")
        self._shelf = Shelf(mirror, own)
        self._relay = MirrorRelay(own, self._shelf, mirror.every, calls, options)
        self._outage: StorageError | None = None
        """What kept the last search from the mirror."""
        super().__init__(replace(own, relay=self._relay))

    def run(self, tier: int = 0) -> Run:
        return self._shelf.keeper.run if tier else super().run()

    def runs(self) -> list[Run]:
        return [self.run(0), self.run(1)]

    def note_damage(self, tier: int = 0, passed_over: int | None = None) -> None:
        self.keeper.damage.note(None if tier else passed_over)
        self._shelf.damage.note(passed_over if tier else None)

    def latest(self, search: Search, passed: Passed) -> tuple[int, Step] | None:
        own, amendments = super().latest(search, passed), self._amendments()
        self._outage = self._outage if passed else None
        known = max(self._shelf.standing(amendments), default=-1)
        if own and own[1].number >= known and not (passed or search.resumes or self._may_ask):
            return own
        try:
            if self._outage:
                raise self._outage
            self._shelf.survey(afresh=search.resumes and not passed)
            steps = self._shelf.standing(amendments) - {n for tier, n in passed if tier}
            if steps and (own is None or max(steps) > own[1].number):
                folder = self.run(1).folder_of(max(steps))
                return 1, Step(max(steps), folder, inspect(folder))
        except StorageError as error:
            # The mirror may hold the very step that is missing or damaged here.
            may_go_on = own is not None and (search.fallback or not passed)
            self._bear(error, may_go_on, "which may hold a later step")
            self._outage = error
        return own

    def may_pass_over(self, search: Search, tier: int, number: int) -> bool:
        return search.fallback or search.resumes or (tier == 0 and self._is_mirrored(number))

    def older(self, search: Search, number: int) -> Iterator[Step]:
        numbers = sorted(n for n in self._shelf.standing(self._amendments()) if n < number)
        folders = ((n, self.run(1).folder_of(n)) for n in reversed(numbers))
        theirs = (Step(n, folder, inspect(folder)) for n, folder in folders)
        return heapq.merge(super().older(search, number), theirs, key=lambda step: -step.number)

    def read(self, number: int, read: Callable[[Run], T]) -> T:
        try:
            return super().read(number, read)
        except CorruptCheckpointError as damage:
            if not self._is_mirrored(number):
                raise
            warnings.warn(f"reading step {number} from the mirror, since {damage}", stacklevel=3)
        except (NotFoundError, IncompleteCheckpointError):
            if _has(self.run(), number) or not self._is_mirrored(number):
                raise
        try:
            return read(self.run(1))
        except CorruptCheckpointError:
            self.note_damage(1)
            raise

    def steps(self) -> set[int]:
        own = super().steps()
        return own | self._mirrored_steps(bool(own))

    def latest_step(self) -> int | None:
        own = super().latest_step()
        steps = self._mirrored_steps(own is not None)
        return max(steps if own is None else {own, *steps}, default=None)

    def metadata(self) -> dict[str, Any] | None:
        if (own := super().metadata()) is not None:
            return own
        return run_metadata.read(self.run(1).root) if self._may_ask else self._shelf.metadata

    def set_metrics(self, number: int, metrics: Mapping[str, JsonValue]) -> None:
        try:
            super().set_metrics(number, metrics)
        except NotFoundError:
            if not self._is_mirrored(number):
                raise
            self.run(1).set_metrics(number, metrics)

    def take_over(self) -> None:
        super().take_over()
        if self._outage is None:
            self._relay.start_afresh()
            self._shelf.keeper.tenure.take_over()
            with contextlib.suppress(CorruptCheckpointError):
                self._shelf.metadata = run_metadata.read(self.run(1).root)

    def resumed(self, group: Group) -> None:
        self._relay.is_training = True
        self._relay.rouse(group)

    @property
    def _may_ask(self) -> bool:
        return not self._relay.is_training

    def _amendments(self) -> list[Amendment]:
        """Ask before looking at the mirror: a note goes only after what it has voided."""
        return self._relay.amendments.pending(self.run().survey())

    def _is_mirrored(self, number: int) -> bool:
        amendments = self._amendments()
        self._shelf.survey()
        return number in self._shelf.standing(amendments)

    def _mirrored_steps(self, has_own: bool) -> set[int]:
        amendments = self._amendments()
        try:
            if self._may_ask:
                self._shelf.survey(afresh=True)
        except StorageError as error:
            self._bear(error, has_own, "whose steps may be left out")
        return self._shelf.standing(amendments)

    def _bear(self, error: StorageError, may_go_on: bool, consequence: str) -> None:
        """An outage never makes a run look empty, and never passes in silence."""
        if not may_go_on:
            error.add_note(f"The mirror {self._shelf} may hold the newest good step of the run")
            raise error
        message = f"cannot reach the mirror {self._shelf}, {consequence}: {error}"
        warnings.warn(message, stacklevel=4)


def _has(run: Run, number: int) -> bool:
    folder = run.folder_of(number)
    return run.counts(Step(number, folder, inspect(folder)))
