"""Saving one step: where it may go, and what surrounds its job."""

import contextlib
import logging
from dataclasses import dataclass, replace

from ckptfs._commit.delete import delete, mark_vacant
from ckptfs._commit.status import State
from ckptfs._formats.base import METRICS_ITEM
from ckptfs._manager.run import Listing, Run
from ckptfs._manager.tenure import Tenure
from ckptfs._manager.tidying import Tidier
from ckptfs._runtime.group import Group
from ckptfs._storage import events
from ckptfs._writing.job import SaveJob
from ckptfs.errors import (
    AlreadyExistsError,
    CkptfsError,
    InvalidArgumentError,
    ProcessError,
    StorageError,
    SupersededError,
)

_log = logging.getLogger("ckptfs")


@dataclass(frozen=True)
class Keeper:
    """What a manager knows of its run. Only the first process's copy is ever consulted."""

    run: Run
    tenure: Tenure
    tidier: Tidier
    damaged: set[int]
    """Steps that a fallback passed over. They block no save, and are replaced when reached."""
    deleted: set[int]
    """Steps that were deleted on request, which other managers may still remember."""

    def destination(self, step: int, overwrite: bool) -> tuple[str, bool]:
        """Checks that a step may be saved. Returns its name, and whether it replaces one."""
        run, listing = self.run, self.run.survey()
        self.tenure.check(listing)
        replaces, latest = overwrite or step in self.damaged, None
        for name, number in reversed(listing.numbers.items()):
            if number < step:
                break
            if (latest is not None and number > step) or not run.counts(run.look(listing, name)):
                continue
            if number == step:
                if not replaces and latest is None:
                    raise AlreadyExistsError(
                        f"{run.root / name} exists; overwrite=True replaces it"
                    )
                if overwrite or latest is None:
                    return name, True
            elif number not in self.damaged:
                latest = number
        if latest is not None:
            raise InvalidArgumentError(
                f"cannot save step {step}: {run.root} is already at step {latest}. To go back, "
                f"first call rewind({step - 1}), which deletes the later steps"
            )
        if step < max(self.damaged, default=step):
            self.reopen(listing, step - 1, step)
        return run.usual_folder(step).name, replaces

    def reopen(self, listing: Listing, after: int, last: float) -> None:
        """Going back means saving expired steps again, whose folders may hold the user's files."""
        for name, number in listing.folders.items():
            if after < number <= last and self.run.look(listing, name).status.state is State.OTHER:
                mark_vacant(self.run.root / name)


@dataclass(frozen=True)
class StepJob(SaveJob):
    step: int
    keeper: Keeper

    def run(self) -> None:
        with events.about_step(self.step):
            try:
                super().run()
            except Exception as error:
                conference = self.group.successor()
                if not self._has_made_room(error, conference):
                    raise
                _log.warning("removed abandoned saves, and will try again after: %s", error)
                SaveJob.run(replace(self, group=conference.successor()))
        self.keeper.damaged.discard(self.step)
        if self.group.index == 0:
            with events.in_background(0.0):
                self._expire()

    def lead(self) -> int:
        folder = self.plan.folder
        self.keeper.tidier.make_room(self.keeper.run.survey(), folder.name)
        if self.plan.options.overwrite and folder.is_link():
            delete(folder)  # What it leads to is not this run's to replace.
        return super().lead()

    def _has_made_room(self, error: Exception, group: Group) -> bool:
        """A full disk or quota gives a plain `StorageError`, which all processes have by now."""
        is_refusal = type(error) is StorageError and "committed" not in str(error)
        tidier = self.keeper.tidier
        with contextlib.suppress(CkptfsError):
            if not isinstance(error, ProcessError):
                return bool(group.by_leader(lambda _: is_refusal and tidier.make_room_urgently()))
        return False

    def before_commit(self) -> None:
        self.keeper.tenure.check(self.keeper.run.survey())  # Writing may have taken hours.

    def _expire(self) -> None:
        keeper, folder = self.keeper, self.plan.folder
        try:
            is_again = self.plan.options.overwrite or self.step in keeper.deleted
            if is_again and METRICS_ITEM in self.plan.content.json_items:
                keeper.run.announce_change(folder.name)
            keeper.tenure.check(listing := keeper.run.survey())
            keeper.tidier.expire(listing, folder.name, keeper.damaged)
        except SupersededError:
            pass  # The next save says so.
        except Exception as error:  # The user's `keep` may raise anything.
            _log.warning("%s is saved, but older steps could not be removed: %r", folder, error)
