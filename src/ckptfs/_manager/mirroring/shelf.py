"""The mirror's own run: opened on first use, and with a memory of the steps that it holds."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ckptfs._commit.status import State
from ckptfs._manager.amendments import Amendment, Change
from ckptfs._manager.damage import Damage
from ckptfs._manager.mirroring.settings import Mirror, check_apart, describe
from ckptfs._manager.mirroring.watched import WatchedFolder, Watcher
from ckptfs._manager.retention import Retention
from ckptfs._manager.run import Listing, Run
from ckptfs._manager.saving import Keeper
from ckptfs._storage.base import Storage
from ckptfs._storage.forks import ProcessLocal
from ckptfs._storage.location import Location, Where, locate, release
from ckptfs._storage.url import is_url, parse_url


class Shelf:
    """Only `keeper` and `survey` touch the mirror's storage."""

    def __init__(self, mirror: Mirror, own: Keeper, watcher: Watcher) -> None:
        check_apart(own.run.root.location, mirror.where)
        self._name = describe(mirror.where)
        self._where, self._own, self._watcher = _anchored(mirror.where), own, watcher
        self._retention = Retention(mirror.keep_last)
        self._keeper = ProcessLocal(self._open)
        self._location: Location | None = None
        self.damage = Damage()
        self.steps: frozenset[int] = frozenset()
        """As last seen, here or by the leader. Amendments may have voided some."""
        self.metadata: dict[str, Any] | None = None
        """The run's, as last read from the mirror or written to it."""
        self._looked_into: Collection[str] = ()
        self._last_resumed = 0.0
        self._was_seen = False

    def __str__(self) -> str:
        return self._name

    @property
    def keeper(self) -> Keeper:
        return self._keeper.get()

    def survey(self, *, afresh: bool = False) -> Listing:
        """Brings `steps` up to date. Looks into each step only once, unless `afresh`."""
        run = self.keeper.run
        listing = run.survey()
        committed = set() if afresh else listing.folders.keys() & self._looked_into
        for step in run.root.map(
            lambda n: run.look(listing, n), listing.folders.keys() - committed
        ):
            if step.status.state is State.DAMAGED and step.number not in self.damage.steps:
                self.damage.note(step.number)
            if run.counts(step):
                committed.add(step.folder.name)
        self._looked_into, self._last_resumed = committed, self.keeper.tenure.last_resumed(listing)
        self.steps = frozenset(listing.folders[name] for name in committed)
        self._was_seen = True
        return listing

    def may_hold(self, is_meant: Callable[[int], bool]) -> bool:
        return not self._was_seen or any(map(is_meant, self.steps))

    def in_force(self, amendments: list[Amendment]) -> list[Amendment]:
        """A job that resumed later, and never saw a note, has gone on from the steps it voids."""
        return [each for each in amendments if each.time > self._last_resumed]

    def standing(self, amendments: list[Amendment]) -> set[int]:
        """The known steps that no note has voided."""
        notes = self.in_force(amendments)
        return {step for step in self.steps if not any(each.voids(step) for each in notes)}

    def outdated(self, amendments: list[Amendment]) -> set[int]:
        """The steps of which the mirror can have only the version before an overwrite."""
        return {each.step for each in self.in_force(amendments) if each.change is Change.REPLACE}

    def forget(self, step: int) -> None:
        """After its deletion, which may leave its folder."""
        parse = self._own.run.name_format.parse_name
        self._looked_into = {name for name in self._looked_into if parse(name) != step}
        self.steps -= {step}
        self.damage.steps.discard(step)

    def close(self) -> None:
        if self._location:
            release(self._location, self._where)

    def _open(self) -> Keeper:
        own, self._location = self._own, locate(self._where)
        check_apart(own.run.root.location, self._location, on_disk=True)
        root = WatchedFolder(self._location, self._location, self._watcher)
        run = Run(root, own.run.name_format, allow_unmarked=False)
        return replace(Keeper.of(run, self._retention, own.tenure.over(run)), damage=self.damage)


def _anchored(where: Where) -> Where:
    """A relative path means what it did when the manager was made."""
    if isinstance(where, Location | Storage) or is_url(where):
        return where
    return "/" + parse_url(where).path
