"""Races at one location, and what must hold during and after each."""

import collections
import contextlib
import functools
from dataclasses import dataclass

import ckptfs
import ckptfs.utils
from ckptfs._commit import names
from ckptfs._commit.record import Pointer, Record
from ckptfs._storage.folder import Folder
from tests.promises.control import HOUR, repeatable
from tests.promises.outcomes import Crash, assert_cleans_up, save, seen_by_orbax, stored
from tests.promises.scheduler import Chance, Plan, Scheduler
from tests.support.backends import Serial

PLACE = "run/a"
WRITERS = {"writer 3": 3, "writer 4": 4}
_MARKER = f"{PLACE}/{names.MARKER}"


@dataclass(frozen=True)
class Race:
    actors: tuple[str, ...]
    old: int | None = None
    """The version that is there first, which the writers overwrite."""
    faults: bool = False
    layout: str = "ocdbt"


# A hasty cleaner takes every save for abandoned, as if the writers had stalled for hours.
CROWDS = {
    "new saves": Race((*WRITERS, "reader", "cleaner")),
    "new saves, hasty cleaner": Race((*WRITERS, "reader", "hasty cleaner")),
    "new saves, faults": Race((*WRITERS, "reader", "hasty cleaner"), faults=True),
    "overwrites": Race((*WRITERS, "reader", "cleaner"), old=1),
    "overwrites, hasty cleaner": Race((*WRITERS, "reader", "hasty cleaner"), old=1),
    "overwrites, faults": Race((*WRITERS, "reader", "hasty cleaner"), old=1, faults=True),
    "everyone": Race((*WRITERS, "reader", "hasty cleaner", "deleter"), old=1),
    "locker": Race(("deleter", "locker", "reader", "cleaner"), old=1),
    "zarr saves": Race((*WRITERS, "reader"), layout="zarr"),
}
PAIRS = {
    "two saves": Race((*WRITERS,)),
    "two saves, lost reply": Race((*WRITERS,), faults=True),
    "two overwrites": Race((*WRITERS,), old=1),
    "two overwrites, lost reply": Race((*WRITERS,), old=1, faults=True),
    "save, hasty cleaner": Race(("writer 3", "hasty cleaner")),
    "save, deleter": Race(("writer 3", "deleter")),
    "overwrite, hasty cleaner": Race(("writer 3", "hasty cleaner"), old=1),
    "overwrite, deleter": Race(("writer 3", "deleter"), old=1),
    "overwrite, locker": Race(("writer 3", "locker"), old=1),
    "deleter, locker": Race(("deleter", "locker"), old=1),
}
RACES = CROWDS | PAIRS


def explore(name, protocol, schedule):
    """Runs one interleaving, from a seed or a `Plan`, and returns its calls.

    An error's notes say how to repeat it.
    """
    race, is_plan = RACES[name], isinstance(schedule, Plan)
    run = _Run(race, protocol, schedule if is_plan else Chance(schedule, race.faults))
    try:
        with repeatable(0 if is_plan else schedule):
            run.play()
            run.judge()
    except Exception as error:
        error.add_note(f"explore({name!r}, {protocol!r}, {schedule}): {run.scheduler.results}")
        error.add_note("\n".join(run.scheduler.trace))
        raise
    return run.scheduler.trace


def exhaust(name, protocol, most_switches):
    """Runs every plan for a pair with up to so many switches, and returns their number."""
    queue = collections.deque(Plan(first, (), PAIRS[name].faults) for first in (0, 1))
    count = 0
    while queue:
        plan, count = queue.popleft(), count + 1
        explore(name, protocol, plan)
        if len(plan.switches) < most_switches:
            for switch in range(max(plan.switches, default=0) + 1, plan.passed + 1):
                queue.append(Plan(plan.first, (*plan.switches, switch), plan.loses_a_reply))
    return count


@functools.cache
def _first_files(old):
    storage = Serial("marker")
    if old is not None:
        with repeatable("first"):
            save(storage / PLACE, old)
    return storage.objects


class _Run:
    def __init__(self, race, protocol, schedule):
        self.race = race
        self.storage = Serial(protocol, _first_files(race.old))
        self.scheduler = Scheduler(self.storage, schedule, self.watch)
        self.was_committed = race.old is not None
        self.needed = {}
        self.sealed = False
        self.locked_in_time = False
        # The two stated limits: both can leave a marker without all its files for a moment.
        self.deletes = "deleter" in race.actors
        self.shares_names = race.layout == "zarr" and protocol == "marker"
        self.may_look_damaged = self.shares_names or (self.deletes and "writer 3" in race.actors)

    def play(self):
        options = {"overwrite": self.race.old is not None, "layout": self.race.layout}
        actors = {
            "writer 3": lambda storage: save(storage / PLACE, 3, **options),
            "writer 4": lambda storage: save(storage / PLACE, 4, **options),
            "reader": lambda storage: [self.read(storage) for _ in range(2)],
            "cleaner": lambda storage: ckptfs.cleanup(storage / "run", older_than=HOUR),
            "hasty cleaner": lambda storage: ckptfs.cleanup(storage / "run", older_than=0),
            "deleter": lambda storage: ckptfs.delete(storage / PLACE),
            "locker": self.lock,
        }
        self.scheduler.run({name: actors[name] for name in self.race.actors})

    def read(self, storage):
        with contextlib.suppress(*[ckptfs.CheckpointError] * self.may_look_damaged):
            return stored(storage / PLACE)

    def lock(self, storage):
        ckptfs.utils.lock(storage / PLACE)
        self.locked_in_time = not self.sealed

    def watch(self, call):
        """At every moment, what is committed is whole, and only a deletion un-commits."""
        self.sealed |= call.method == "write" and call.key.endswith(names.RECORD)
        marker = self.storage.objects.get(_MARKER)
        assert marker or self.deletes or not self.was_committed, "the checkpoint is gone"
        if marker and not self.may_look_damaged:
            self.was_committed = True
            missing = self.files_needed(marker) - self.storage.objects.keys()
            assert not missing, f"committed without {missing}"

    def files_needed(self, marker):
        if marker not in self.needed:
            pointer = Pointer.decode(marker, PLACE)
            self.needed[marker] = {f"{PLACE}/{pointer.record_name}"}
            if self.needed[marker] <= self.storage.objects.keys():
                record = Record(Folder(self.storage / PLACE), pointer)
                self.needed[marker] |= {f"{PLACE}/{n}" for n in (*record.data, *record.blobs)}
        return self.needed[marker]

    def judge(self):
        race, results, place = self.race, self.scheduler.results, self.storage / PLACE
        for actor, result in results.items():
            if isinstance(result, BaseException) and not isinstance(result, self.excuses(actor)):
                raise result
        writers = {WRITERS[actor] for actor in race.actors if actor in WRITERS}
        winners = {WRITERS[a] for a in race.actors if a in WRITERS and results[a] is None}
        if race.old is None:
            assert len(winners) <= 1, "two saves won"
        if self.shares_names:
            assert self.read(self.storage) in (None, *writers)
            ckptfs.delete(place)
            return assert_cleans_up(place.parent, {"a": None})

        number = stored(place)
        if self.deletes:
            assert number in {None, *writers} or results["deleter"] is not None
        elif winners and (race.old is None or not race.faults):
            assert number in winners, "a save returned, but its tree is not the one stored"
        elif winners or race.faults:
            assert number in (writers if winners else {race.old, *writers})
        else:
            assert number == race.old
        if not (race.faults or {"hasty cleaner", "deleter", "locker"} & {*race.actors}):
            assert len(winners) == (1 if race.old is None else 2), "a live save was disturbed"
        if self.locked_in_time:
            assert number == race.old, "a locked checkpoint was deleted or replaced"
        if number is not None and not race.faults:
            assert seen_by_orbax(place) == number, "Orbax does not see the last save"

        ckptfs.utils.unlock(place)
        assert_cleans_up(self.storage.clone() / "run", {"a": number})
        save(place, 9, overwrite=number is not None)
        assert stored(place) == 9

    def excuses(self, actor):
        """The errors that an actor may end with."""
        errors = (Crash, ckptfs.TransientError) if self.race.faults else ()
        if actor in WRITERS:
            errors += (ckptfs.AlreadyExistsError, ckptfs.IncompleteCheckpointError)
        if actor == "locker":
            errors += (ckptfs.NotFoundError, ckptfs.IncompleteCheckpointError)
        elif "locker" in self.race.actors and actor in (*WRITERS, "deleter"):
            errors += (ckptfs.LockedError,)
        return errors
