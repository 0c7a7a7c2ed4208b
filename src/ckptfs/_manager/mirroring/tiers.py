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

from ckptfs._commit.destination import check_destination
from ckptfs._commit.status import inspect
from ckptfs._commit.steps import Step
from ckptfs._manager import run_metadata
from ckptfs._manager.amendments import Amendment
from ckptfs._manager.calls import Calls
from ckptfs._manager.mirroring.relay import MirrorRelay
from ckptfs._manager.mirroring.settings import Mirror
from ckptfs._manager.run import Run
from ckptfs._manager.saving import Keeper
from ckptfs._manager.tiers import Passed, Search, Tiers
from ckptfs._model.documents import JsonValue
from ckptfs._runtime.group import Group
from ckptfs._writing.plan import SaveOptions
from ckptfs.errors import (
    AlreadyExistsError,
    CkptfsError,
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
        self._relay = MirrorRelay(own, mirror, calls, options)
        self._shelf = self._relay.shelf
        self._is_cut_off = False
        """Whether the last search had to do without the run's own storage."""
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
        self._outage, self._is_cut_off = self._outage if passed else None, False
        try:
            own, amendments = super().latest(search, passed), self._amendments()
        except StorageError as error:
            self._is_cut_off = True
            damaged = {n for tier, n in passed if tier}
            return 1, self._mirrored(max(self._do_without_own(error, lambda n: n not in damaged)))
        known = max(self._shelf.standing(amendments), default=-1)
        if own and own[1].number >= known and not (passed or search.resumes or self._may_ask):
            return own
        try:
            if self._outage:
                raise self._outage
            self._shelf.survey(afresh=search.resumes and not passed)
            steps = self._shelf.standing(amendments) - {n for tier, n in passed if tier}
            if steps and (own is None or max(steps) > own[1].number):
                self._warn_if_outdated(max(steps), amendments)
                return 1, self._mirrored(max(steps))
        except StorageError as error:
            # The mirror may hold the very step that is missing or damaged here.
            may_go_on = own is not None and (search.fallback or not passed)
            self._bear(error, may_go_on, "which may hold a later step")
            self._outage = error
        return own

    def may_pass_over(self, search: Search, tier: int, number: int) -> bool:
        return search.fallback or search.resumes or self.has_stand_in(tier, number)

    def has_tier_after(self, tier: int) -> bool:
        return tier == 0

    def has_stand_in(self, tier: int, number: int) -> bool:
        is_mirrored = tier == 0 and self._is_mirrored(number)
        return is_mirrored and number not in self._shelf.outdated(self._amendments())

    def older(self, search: Search, number: int) -> Iterator[Step]:
        numbers = sorted(n for n in self._shelf.standing(self._amendments()) if n < number)
        theirs = map(self._mirrored, reversed(numbers))
        return heapq.merge(super().older(search, number), theirs, key=lambda step: -step.number)

    def read(self, number: int, read: Callable[[Run], T]) -> T:
        try:
            return super().read(number, read)
        except CorruptCheckpointError as damage:
            if not self.has_stand_in(0, number):
                raise
            warnings.warn(f"reading step {number} from the mirror, since {damage}", stacklevel=3)
        except (NotFoundError, IncompleteCheckpointError):
            if _has(self.run(), number) or not self._is_mirrored(number):
                raise
            self._warn_if_outdated(number, self._amendments())
        except StorageError as error:
            self._do_without_own(error, number.__eq__)
        try:
            return read(self.run(1))
        except CorruptCheckpointError:
            self.note_damage(1)
            raise

    def steps(self) -> set[int]:
        return self._with_mirrored(super().steps)

    def latest_step(self) -> int | None:
        latest = super().latest_step
        steps = self._with_mirrored(lambda: set() if (own := latest()) is None else {own})
        return max(steps, default=None)

    def metadata(self) -> dict[str, Any] | None:
        try:
            if (own := super().metadata()) is not None:
                return own
        except StorageError as error:
            self._do_without_own(error)
            return run_metadata.read(self.run(1).root)
        return run_metadata.read(self.run(1).root) if self._may_ask else self._shelf.metadata

    def set_metrics(self, number: int, metrics: Mapping[str, JsonValue]) -> None:
        try:
            super().set_metrics(number, metrics)
        except NotFoundError:
            if not self._is_mirrored(number):
                raise
            self.run(1).set_metrics(number, metrics)

    def take_over(self, step: int) -> None:
        if not self._is_cut_off:
            super().take_over(step)
            self._warn_of_obstacles(step)
        if self._outage is None:
            self._relay.start_afresh()
            self._shelf.keeper.tenure.take_over()
            with contextlib.suppress(CorruptCheckpointError):
                self._shelf.metadata = run_metadata.read(self.run(1).root)

    def resumed(self, group: Group) -> None:
        self._relay.is_training = True
        if not group.decide(lambda _: self._is_cut_off):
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

    def _mirrored(self, number: int) -> Step:
        folder = self.run(1).folder_of(number)
        return Step(number, folder, inspect(folder))

    def _with_mirrored(self, find_own: Callable[[], set[int]]) -> set[int]:
        try:
            own, amendments = find_own(), self._amendments()
        except StorageError as error:
            return self._do_without_own(error)
        try:
            if self._may_ask:
                self._shelf.survey(afresh=True)
        except StorageError as error:
            self._bear(error, bool(own), "whose steps may be left out")
        return own | self._shelf.standing(amendments)

    def _do_without_own(
        self, error: StorageError, is_wanted: Callable[[int], bool] = lambda _: True
    ) -> set[int]:
        """The mirror's steps, when the run's own storage fails. With none, the failure stands."""
        amendments, steps = list[Amendment](), set[int]()
        with contextlib.suppress(StorageError):
            amendments = self._amendments()
        with contextlib.suppress(StorageError):
            self._shelf.survey(afresh=True)
            steps = self._shelf.standing(amendments)
        if not (steps := set(filter(is_wanted, steps))):
            raise error
        warnings.warn(
            f"using the mirror {self._shelf} alone, which may lack the latest saves, deletions and "
            f"rewinds, since {self.run().root} cannot be read: {error}",
            stacklevel=4,
        )
        self._warn_if_outdated(max(steps), amendments)
        return steps

    def _warn_if_outdated(self, number: int, amendments: list[Amendment]) -> None:
        if number in self._shelf.outdated(amendments):
            warnings.warn(
                f"step {number} in the mirror {self._shelf} is the version before the overwrite, "
                "whose result was not copied there, and cannot be read",
                stacklevel=4,
            )

    def _warn_of_obstacles(self, resumed: int) -> None:
        """What is left of later steps may be a copy on its way, so only the user may remove it."""
        run, obstacles = self.run(), list[int]()
        for name, number in (listing := run.survey()).folders.items():
            if resumed < number and not run.counts(run.look(listing, name)):
                with contextlib.suppress(CkptfsError):
                    try:
                        check_destination(run.root / name, False, (), ())
                    except AlreadyExistsError:
                        obstacles.append(number)
        if obstacles:
            warnings.warn(
                f"saving the steps {obstacles} will fail: their folders in {run.root} hold files "
                "but no committed checkpoint, as after a purge. Unless a copy is on its way "
                "there, remove those folders or move them away",
                stacklevel=6,
            )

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
