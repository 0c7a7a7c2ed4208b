"""The stored side of a manager: looking up steps and removing expired ones."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from typing import Any

from ckptfs._commit.cleanup import DEFAULT_AGE, Cleaner
from ckptfs._commit.delete import delete
from ckptfs._commit.status import State, inspect
from ckptfs._commit.steps import NameFormat, Step, all_steps, newest_first, step_folders
from ckptfs._formats.detect import summarize
from ckptfs._manager.retention import Retention
from ckptfs._storage.folder import Folder
from ckptfs.errors import CheckpointError, CkptfsError, LockedError

_log = logging.getLogger("ckptfs")


class Run:
    def __init__(self, root: Folder, name_format: NameFormat, allow_unmarked: bool) -> None:
        self.root, self._format, self._allow_unmarked = root, name_format, allow_unmarked
        self._metrics: dict[str, Any] = {}
        """By folder, for steps that retention has seen whole. Saves reading them all each time."""

    def steps(self) -> list[Step]:
        return list(filter(self._counts, all_steps(self.root, self._format)))

    def newest_first(self) -> Iterator[Step]:
        return filter(self._counts, newest_first(self.root, self._format))

    def to_resume_from(self, allow_unmarked: bool) -> Iterator[Step]:
        """Like `newest_first`, but never starts a run afresh beside Orbax's unmarked steps."""
        unmarked, is_empty = None, True
        for step in newest_first(self.root, self._format):
            is_unmarked = step.status.state is State.UNMARKED
            if step.is_committed or (allow_unmarked and is_unmarked):
                is_empty = False
                yield step
            elif is_unmarked:
                unmarked = unmarked or step
        if is_empty and unmarked:
            yield unmarked  # Loading it raises the error that explains.

    def usual_folder(self, step: int) -> Folder:
        return self.root / self._format.build_name(step)

    def folder_of(self, step: int) -> Folder:
        """Where a step is, even under other padding, or else where it would go."""
        usual = self.usual_folder(step)
        if self.root.capabilities.listable and inspect(usual).state is State.ABSENT:
            for number, folder in step_folders(self.root, self._format):
                if number == step and self._counts(Step(number, folder, inspect(folder))):
                    return folder
        return usual

    def metrics(self, steps: list[Step]) -> list[tuple[Step, Any]]:
        """The metrics of those steps whose metadata is intact."""
        found = []

        def read(step: Step) -> None:
            with contextlib.suppress(CheckpointError):
                if step.status.state is not State.DAMAGED:
                    found.append((step, summarize(step.folder, step.status).metrics))

        self.root.map(read, steps)
        return found

    def tidy(self, retention: Retention, saved: Folder, damaged: Collection[int]) -> None:
        """Follows a commit. A failure here only leaves more than was asked, so it is logged."""
        try:
            self._metrics.pop(saved.name, None)
            self._tidy(retention, damaged)
        except CkptfsError as error:
            _log.warning("%s is saved, but older steps could not be removed: %s", saved, error)

    def _tidy(self, retention: Retention, damaged: Collection[int]) -> None:
        folders = [(n, f) for n, f in step_folders(self.root, self._format) if n not in damaged]
        unseen = [
            (number, folder) for number, folder in folders if folder.name not in self._metrics
        ]
        steps = self.root.map(lambda found: Step(*found, inspect(found[1])), unseen)
        for step in steps:
            if step.status.state is State.UNFINISHED:
                Cleaner(DEFAULT_AGE.total_seconds(), dry_run=False).clean(step.folder)
        committed = [step for step in steps if step.status.state is State.COMMITTED]
        self._metrics.update({step.folder.name: of for step, of in self.metrics(committed)})
        self._metrics = {
            f.name: self._metrics[f.name] for _, f in folders if f.name in self._metrics
        }

        whole = {number: folder for number, folder in folders if folder.name in self._metrics}
        for number in retention.expired({n: self._metrics[f.name] for n, f in whole.items()}):
            with contextlib.suppress(LockedError):
                delete(whole[number])
                del self._metrics[whole[number].name]

    def _counts(self, step: Step) -> bool:
        return step.is_committed or (self._allow_unmarked and step.status.state is State.UNMARKED)
