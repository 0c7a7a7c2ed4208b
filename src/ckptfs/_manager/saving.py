"""Saving one step: where it may go, and what surrounds its job."""

import logging
from dataclasses import dataclass

from ckptfs._manager.run import Run
from ckptfs._manager.tenure import Tenure
from ckptfs._manager.tidying import Tidier
from ckptfs._storage import events
from ckptfs._writing.job import SaveJob
from ckptfs.errors import AlreadyExistsError, InvalidArgumentError, StorageError, SupersededError

_log = logging.getLogger("ckptfs")


@dataclass(frozen=True)
class Keeper:
    """What a manager knows of its run. Only the first process's copy is ever consulted."""

    run: Run
    tenure: Tenure
    tidier: Tidier
    damaged: set[int]
    """Steps that a fallback passed over. They block no save, and are replaced when reached."""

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
        return run.usual_folder(step).name, replaces


@dataclass(frozen=True)
class StepJob(SaveJob):
    step: int
    keeper: Keeper

    def run(self) -> None:
        with events.about_step(self.step):
            super().run()
        self.keeper.damaged.discard(self.step)
        if self.group.index == 0:
            with events.in_background(0.0):
                self._expire()

    def lead(self) -> int:
        tidier = self.keeper.tidier
        tidier.make_room(self.keeper.run.survey(), self.plan.folder.name)
        try:
            return super().lead()
        except StorageError as error:
            if type(error) is StorageError:  # As for a full disk, or a quota.
                tidier.make_room_urgently()
            raise

    def before_commit(self) -> None:
        self.keeper.tenure.check(self.keeper.run.survey())  # Writing may have taken hours.

    def _expire(self) -> None:
        keeper, folder = self.keeper, self.plan.folder
        try:
            keeper.tenure.check(listing := keeper.run.survey())
            keeper.tidier.expire(listing, folder.name, keeper.damaged)
        except SupersededError:
            pass  # The next save says so.
        except Exception as error:  # The user's `keep` may raise anything.
            _log.warning("%s is saved, but older steps could not be removed: %r", folder, error)
