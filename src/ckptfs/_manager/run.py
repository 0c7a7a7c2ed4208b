"""The stored side of a manager: finding a run's steps while others add and remove them."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ckptfs._commit import later_metrics, names
from ckptfs._commit.status import State, Status, examine, inspect
from ckptfs._commit.steps import NameFormat, Step
from ckptfs._formats.detect import summarize
from ckptfs._formats.members import holds_one
from ckptfs._manager.retention import Best, StepInfo, explain_unranked, ranked
from ckptfs._model.documents import JsonValue
from ckptfs._storage.folder import Folder
from ckptfs.errors import CheckpointError, IncompleteCheckpointError, NotFoundError

_log = logging.getLogger("ckptfs")

_MOST_LOOKS = 20
_CHANGES = ".ckptfs-changes"
"""Holds an empty file with a new name for each step whose metrics have changed. So one listing
tells every manager which of the metrics that it remembers are out of date."""


class Listing(NamedTuple):
    """One look at the root. Names are those of steps, oldest first, with their numbers."""

    folders: dict[str, int]
    files: dict[str, int]
    """They may be Flax's checkpoints, which are resumed from and never deleted."""
    temporary: list[str]
    children: Collection[str]

    @property
    def numbers(self) -> dict[str, int]:
        """Files and folders together, still oldest first."""
        return dict(sorted((self.files | self.folders).items(), key=lambda each: each[1]))


class _Remembered(NamedTuple):
    info: StepInfo
    status: Status
    changes: frozenset[str]


class Run:
    def __init__(self, root: Folder, name_format: NameFormat, allow_unmarked: bool) -> None:
        self.root, self.name_format, self.allow_unmarked = root, name_format, allow_unmarked
        self._remembered: dict[str, _Remembered] = {}

    def survey(self) -> Listing:
        listing = Listing({}, {}, [], self.root.children())
        parsed = (
            (
                self.name_format.parse_name(child.removesuffix("/").partition(names.TMP_SUFFIX)[0]),
                child,
            )
            for child in listing.children
        )
        for number, child in sorted(each for each in parsed if each[0] is not None):
            if not names.is_temporary(child):
                found = listing.folders if child.endswith("/") else listing.files
                found[child.removesuffix("/")] = number or 0
            elif child.endswith("/"):
                listing.temporary.append(child[:-1])
        return listing

    def look(self, listing: Listing, name: str) -> Step:
        if name in listing.folders:
            return Step(listing.folders[name], self.root / name, examine(self.root / name))
        state = State.COMMITTED if holds_one(self.root / name) else State.OTHER
        return Step(listing.files[name], self.root / name, Status(state))

    def counts(self, step: Step, allow_unmarked: bool | None = None) -> bool:
        allowed = self.allow_unmarked if allow_unmarked is None else allow_unmarked
        return step.is_committed or (allowed and step.status.state is State.UNMARKED)

    def newest_first(self, listing: Listing) -> Iterator[Step]:
        """Whatever is named as a step. Looks into each only when it is asked for."""
        return (self.look(listing, name) for name in reversed(listing.numbers))

    def steps(self) -> list[Step]:
        """Those that count, oldest first."""
        for _ in range(3):
            listing = self.survey()
            found = self.root.map(functools.partial(self.look, listing), listing.numbers)
            counted = sorted(filter(self.counts, found), key=lambda step: step.number)
            # A step that went between the listing and the look was replaced by a newer one.
            if not found or (counted and all(s.status.state is not State.ABSENT for s in found)):
                break
        return counted

    def latest(
        self, but: Collection[int] = (), allow_unmarked: bool | None = None
    ) -> tuple[Step | None, list[Step]]:
        """The newest step that counts, and what is named as a step above it.

        A writer may commit a step and expire another between a listing and a look. So a result that
        passes anything over stands only once it has come out the same twice.
        """
        before = None
        for _ in range(_MOST_LOOKS):
            above, found = [], None
            for step in self.newest_first(self.survey()):
                if self.counts(step, allow_unmarked) and step.number not in but:
                    found = step
                    break
                above.append(step)
            seen = [(step.folder.name, step.status.state) for step in above]
            if (found and not above) or seen == before:
                return found, above
            before = seen
        raise IncompleteCheckpointError(
            f"the steps of {self.root} change faster than they are read"
        )

    def usual_folder(self, step: int) -> Folder:
        return self.root / self.name_format.build_name(step)

    def folder_of(self, step: int) -> Folder:
        """Where a step is, even under other padding, or else where it would go."""
        usual = self.usual_folder(step)
        if self.root.capabilities.listable and inspect(usual).state is State.ABSENT:
            listing = self.survey()
            for name, number in listing.numbers.items():
                if number == step and self.counts(self.look(listing, name)):
                    return self.root / name
        return usual

    def step(self, number: int) -> Step:
        folder = self.folder_of(number)
        return Step(number, folder, inspect(folder))

    def infos(self, listing: Listing, among: Collection[str]) -> dict[str, StepInfo]:
        """By name, for the steps whose metadata is intact. Reads each only once."""
        changes = self._changes(listing)

        def read(name: str) -> None:
            step = self.look(listing, name)
            with contextlib.suppress(CheckpointError, NotFoundError):
                if self.counts(step) and step.status.state is not State.DAMAGED:
                    summary = summarize(step.folder, step.status)
                    info = StepInfo(step.number, summary.metrics, summary.time)
                    known[name] = _Remembered(info, step.status, changes.get(name, frozenset()))

        known = {
            name: remembered
            for name, remembered in dict(self._remembered).items()
            if name in listing.folders and remembered.changes == changes.get(name, frozenset())
        }
        self.root.map(read, [name for name in among if name not in known])
        self._remembered = known
        return {name: known[name].info for name in among if name in known}

    def best(self, best: Best, elsewhere: Collection[StepInfo] = ()) -> int | None:
        """Steps that are `elsewhere` take part, unless the run has them too."""
        for _ in range(_MOST_LOOKS):
            listing = self.survey()
            infos = self.infos(listing, listing.folders)
            rivals = {info.step: info for info in (*elsewhere, *infos.values())}.values()
            step = next(iter(ranked(best, rivals)), None)
            if step is None and any(info.metrics for info in infos.values()):
                _log.warning("%s: %s", self.root, explain_unranked(best, infos.values()))
            if (name := next((n for n, info in infos.items() if info.step == step), None)) is None:
                break
            # Another manager may have replaced it since it was read.
            remembered = self._remembered.get(name)
            if remembered and inspect(self.root / name).marker == remembered.status.marker:
                break
            self.forget(name)
        return step

    def forget(self, name: str) -> None:
        self._remembered.pop(name, None)

    def set_metrics(self, step: int, metrics: Mapping[str, JsonValue]) -> None:
        self.root.require_writable()
        folder = self.folder_of(step)
        status = examine(folder)
        if status.error:
            raise status.error
        if not self.counts(Step(step, folder, status)):
            raise NotFoundError(f"{self.root} has no committed step {step} with a folder")
        later_metrics.add(folder, status, metrics)
        if inspect(folder).state is not status.state:
            folder.delete(names.LATER_METRICS)
            raise NotFoundError(f"{folder} went away while its metrics were being set")
        self.announce_change(folder.name)

    def announce_change(self, step_name: str) -> None:
        changes = self.root / _CHANGES
        earlier = [name for name in changes.children() if name.rpartition(".")[0] == step_name]
        changes.write(f"{step_name}.{names.new_attempt()}", b"")
        changes.delete(*earlier)

    def drop_changes_of_deleted_steps(self, listing: Listing, deleted: Collection[str]) -> None:
        changes = self._changes(listing)
        gone = changes.keys() - (listing.folders.keys() - set(deleted))
        (self.root / _CHANGES).delete(*(name for step in gone for name in changes[step]))

    def _changes(self, listing: Listing) -> dict[str, frozenset[str]]:
        found: dict[str, frozenset[str]] = {}
        for name in (self.root / _CHANGES).children() if f"{_CHANGES}/" in listing.children else ():
            step = name.rpartition(".")[0]
            found[step] = found.get(step, frozenset()) | {name}
        return found
