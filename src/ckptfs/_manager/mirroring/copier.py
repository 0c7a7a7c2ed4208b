"""What the leader does for a mirror, on the mirror's thread.

It keeps no queue. Each round looks at both runs and at the amendments, and does what the difference
calls for. So catching up after a slow copy, an outage and a restart are all one thing.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

from ckptfs._commit.delete import delete
from ckptfs._commit.status import inspect
from ckptfs._commit.steps import Step
from ckptfs._formats.detect import find
from ckptfs._manager import run_metadata
from ckptfs._manager.amendments import Amendment, Amendments, Change
from ckptfs._manager.mirroring.copy_job import writer_of
from ckptfs._manager.mirroring.shelf import Shelf
from ckptfs._manager.run import Listing
from ckptfs._manager.saving import Keeper
from ckptfs._reading.verify import verify_selection
from ckptfs._storage import events
from ckptfs._writing.plan import SaveOptions
from ckptfs.errors import (
    AlreadyExistsError,
    CheckpointError,
    CkptfsError,
    CorruptCheckpointError,
    InvalidArgumentError,
    NotFoundError,
)

_log = logging.getLogger("ckptfs")
_MOST_MISSES = 2

Copy: TypeAlias = Callable[[dict[str, Any]], None]
"""Has all processes carry out an order to copy a step."""


class Copier:
    def __init__(
        self, own: Keeper, shelf: Shelf, amendments: Amendments, every: int, options: SaveOptions
    ) -> None:
        self._own, self._shelf, self._amendments = own, shelf, amendments
        self._every, self._options = every, options
        self.urgent: set[int] = set()
        """Steps that are due whatever their number."""
        self.waiting: set[int] = set()
        """Due steps that this manager has saved, and neither copied nor passed over."""
        self.new_steps: set[tuple[int, bool]] = set()
        """Those saved since the last round, with their `overwrite`. The mirror must be behind."""
        self._in_hand: frozenset[int] = frozenset()
        self._undue_since: tuple[int, int] | None = None
        """The first of the saves since the last due one, and their number."""
        self._may_warn = True

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step in self.urgent

    def note_save(self, step: int) -> None:
        """Warns once if saves keep missing the multiples of `every`, as those by the clock do."""
        if self.is_due(step):
            self.waiting.add(step)
            self._undue_since = None
            return
        first, count = self._undue_since or (step, 0)
        self._undue_since = first, count + 1
        if count >= _MOST_MISSES and step - first > _MOST_MISSES * self._every and self._may_warn:
            self._may_warn = False
            _log.warning(
                "no step saved from %d to %d was copied to the mirror %s, since none is a multiple "
                "of every=%d",
                *(first, step, self._shelf, self._every),
            )

    def held(self, amendments: list[Amendment]) -> set[int]:
        """The mirror's steps that the run may go on from, as far as is known."""
        return self._shelf.standing(amendments) - self._shelf.damage.steps

    def needed(self, listing: Listing) -> set[int]:
        """The steps that are being copied, and the one that is next."""
        wanted = self._next(listing, self._amendments.pending(listing))
        return _numbers(wanted) | self._in_hand

    def find_urgent(self) -> None:
        """The job before this one may have been ended while it copied its last step."""
        latest, _ = self._own.run.latest()
        with contextlib.suppress(CheckpointError):
            if latest and writer_of(latest.folder, latest.status).get("mirror") == "urgent":
                self.urgent.add(latest.number)

    def round(self, copy: Copy | None) -> bool:
        """Tells whether all is done. Without `copy`, does only what needs no other process."""
        own, shelf = self._own, self._shelf
        theirs = shelf.survey()  # First, since it may take as long as an outage.
        with self._amendments.at_rest():
            listing = own.run.survey()
            amendments, new_steps = self._amendments.pending(listing), set(self.new_steps)
        own.tenure.check_if_writer(listing)
        shelf.keeper.tenure.check_if_writer(theirs)
        self._refuse_another_run(new_steps, amendments)
        self._amendments.remove(set(amendments).difference(shelf.in_force(amendments)))
        amendments = shelf.in_force(amendments)
        replaced = [each for each in amendments if each.change is Change.REPLACE]
        try:
            wanted = self._next(listing, amendments) if copy else None
            self._in_hand = frozenset({each.step for each in replaced} | _numbers(wanted))
            self._amend([each for each in amendments if each not in replaced])
            renewed = self._renew(replaced, copy) if copy else set()
            if copy and wanted and wanted.number not in renewed:
                self._report_passed(wanted.number, listing)
                if not self._copy(wanted, copy):
                    return False
        finally:
            self._in_hand = frozenset()
        self._copy_metadata()
        return True

    def _next(self, listing: Listing, amendments: list[Amendment]) -> Step | None:
        """The newest due step, if the mirror has nothing as new."""
        run, latest = self._own.run, max(self.held(amendments), default=-1)
        for name, number in reversed(listing.folders.items()):
            if number <= latest:
                break
            is_wanted = self.is_due(number) and number not in self._own.damage.steps
            if is_wanted and run.counts(step := run.look(listing, name)):
                return step
        return None

    def _refuse_another_run(
        self, steps: set[tuple[int, bool]], amendments: list[Amendment]
    ) -> None:
        """A manager that did not resume must not mix its steps with those in the mirror."""
        new = {step for step, overwrite in steps if not (overwrite and step in self._shelf.steps)}
        if new and (latest := max(self.held(amendments), default=-1)) >= min(new):
            folder = self._shelf.keeper.run.folder_of(latest)
            if not self._own.tenure.is_own(writer_of(folder, inspect(folder))):
                raise InvalidArgumentError(
                    f"the mirror {self._shelf} is already at step {latest}, which "
                    f"{self._own.run.root} has not led to. Call resume to go on from there, or "
                    f"rewind({min(new) - 1}), which deletes the later steps"
                )
        self.new_steps -= steps

    def _amend(self, amendments: list[Amendment]) -> None:
        shelf = self._shelf
        for amendment in amendments:
            self._delete(amendment.voids)
            if amendment.change is Change.REWIND:
                shelf.keeper.reopen(shelf.survey(), amendment.step, float("inf"))
            elif amendment.change is Change.METRICS and amendment.step in shelf.steps:
                # The note or the step may be gone, or damaged, and no other try would mend that.
                with contextlib.suppress(NotFoundError, CorruptCheckpointError):
                    metrics = self._amendments.metrics(amendment)
                    shelf.keeper.run.set_metrics(amendment.step, metrics)
            self._amendments.remove([amendment])

    def _delete(self, is_void: Callable[[int], bool]) -> None:
        shelf = self._shelf
        for number in sorted(filter(is_void, shelf.steps), reverse=True):
            with events.about_step(number):
                delete(shelf.keeper.run.folder_of(number))
            shelf.forget(number)

    def _renew(self, replaced: list[Amendment], copy: Copy) -> set[int]:
        """Each old copy goes in one commit with the new, or by itself if there can be none."""
        run, renewed = self._own.run, set()
        for number, amendment in {each.step: each for each in replaced}.items():
            if number in self._shelf.steps:
                step = Step(number, folder := run.folder_of(number), inspect(folder))
                if run.counts(step) and self._copy(step, copy):
                    renewed.add(number)
                else:
                    self._delete(amendment.voids)
            self._amendments.remove(each for each in replaced if each.step == number)
        return renewed

    def _copy(self, step: Step, copy: Copy) -> bool:
        """Returns False if the step turns out to be damaged or gone."""
        shelf, number = self._shelf, step.number
        try:
            destination = shelf.keeper.destination(number, number in shelf.steps, self._options)
            copy({"step": number, "name": step.folder.name, "destination": destination})
        except (AlreadyExistsError, InvalidArgumentError) as error:
            shelf.survey()
            if max(self.held([]), default=-1) < number:
                raise CheckpointError(str(error)) from error
            return False  # Another manager of the run was quicker.
        except CkptfsError as error:
            if inspect(step.folder).marker != step.status.marker:
                return False
            if not isinstance(error, CorruptCheckpointError) or self._is_intact(step):
                raise
            _log.error("%s is damaged, and was not mirrored: %s", step.folder, error)
            self._own.damage.note(number)
            return False
        shelf.steps |= {number}
        self.waiting.discard(number)
        shelf.survey()
        return True

    def _is_intact(self, step: Step) -> bool:
        with contextlib.suppress(CorruptCheckpointError):
            found = find(step.folder, self._own.run.allow_unmarked)
            return verify_selection(found, self._options.memory_budget, None).ok
        return False

    def _report_passed(self, wanted: int, listing: Listing) -> None:
        latest = max(self.held([]), default=-1)
        due = {*self.waiting, *filter(self.is_due, listing.folders.values())}
        passed = sorted(number for number in due if latest < number < wanted)
        self.waiting -= {number for number in due if number < wanted}
        if passed:
            span = f"{len(passed)} due steps from {passed[0]} to {passed[-1]}"
            _log.warning(
                "the mirror %s has fallen behind: it skips %s, and goes on with step %d",
                *(self._shelf, f"step {passed[0]}" if len(passed) == 1 else span, wanted),
            )

    def _copy_metadata(self) -> None:
        with contextlib.suppress(CorruptCheckpointError):
            metadata = run_metadata.read(self._own.run.root)
            if metadata not in (None, self._shelf.metadata):
                run_metadata.write(self._shelf.keeper.run.root, metadata)
                self._shelf.metadata = metadata


def _numbers(step: Step | None) -> set[int]:
    return {step.number} if step else set()
