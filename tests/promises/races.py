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
from tests.promises.outcomes import Crash, assert_cleans_up, save, save_step, seen_by_orbax, stored
from tests.promises.scheduler import Chance, Plan, Scheduler
from tests.support.backends import Serial, Swapping, files, put

PLACE = "run/a"
WRITERS = {"writer 3": 3, "writer 4": 4}
PROTOCOLS = ["rename", "marker", "swap"]
_MARKER = f"{PLACE}/{names.MARKER}"


@dataclass(frozen=True)
class Race:
    actors: tuple[str, ...]
    old: int | None = None
    """The version that is there first, which the writers overwrite."""
    faults: bool = False
    layout: str = "ocdbt"
    outsiders: bool = False
    """Whether the checkpoint's folder also holds a user's files and another checkpoint."""
    late: bool = False
    """Whether commits may land late. Only a swap is proof against that."""
    base: str | None = None
    """Where the first writer finds its own values, to clone them."""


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
    "outsiders": Race((*WRITERS, "hasty cleaner", "copier"), old=1, faults=True, outsiders=True),
    "late commits": Race((*WRITERS, "reader"), old=1, late=True),
    "clones": Race((*WRITERS, "reader", "hasty cleaner", "base's deleter"), faults=True, base="b"),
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
    "clone, base's deleter": Race(("writer 3", "base's deleter"), base="b"),
    "deleter, locker": Race(("deleter", "locker"), old=1),
}
RACES = CROWDS | PAIRS


def explore(name, protocol, schedule):
    """Runs one interleaving, from a seed or a `Plan`, and returns its calls.

    An error's notes say how to repeat it.
    """
    race, is_plan = RACES[name], isinstance(schedule, Plan)
    run = _Run(race, protocol, schedule if is_plan else Chance(schedule, race.faults, race.late))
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


@functools.cache
def _outsiders():
    storage = Serial("marker")
    with repeatable("outsiders"):
        save_step(storage / "steps", 7)
    item = files(storage / "steps/7/default")
    mine = {"notes.txt": b"mine", "eval/a.json": b"{}", **{f"ema/{n}": item[n] for n in item}}
    return {f"{PLACE}/{name}": data for name, data in mine.items()}


def protocols_for(name):
    return ["swap"] if RACES[name].late else PROTOCOLS


class _Run:
    def __init__(self, race, protocol, schedule):
        self.race, self.has_faults = race, race.faults or race.late
        self.outsiders = dict(_outsiders()) if race.outsiders else {}
        objects, self.swaps = _first_files(race.old) | self.outsiders, protocol == "swap"
        self.storage = Swapping(objects) if self.swaps else Serial(protocol, objects)
        if race.base:
            with repeatable("base"):
                save(self.storage / race.base, 3, base=self.storage / "nothing")
        self.scheduler = Scheduler(self.storage, schedule, self.watch)
        self.was_committed = race.old is not None
        self.needed = {}
        self.sealed = False
        self.locked_in_time = False
        self.deletes = "deleter" in race.actors
        self.shares_names = race.layout == "zarr" and protocol != "rename"
        # The two stated limits: both can leave a marker without all its files for a moment.
        self.may_look_damaged = self.shares_names

    def play(self):
        options = {"overwrite": self.race.old is not None, "layout": self.race.layout}
        base = self.race.base
        actors = {
            "writer 3": lambda storage: save(
                storage / PLACE, 3, base=base and storage / base, **options
            ),
            "base's deleter": lambda storage: ckptfs.delete(storage / base),
            "writer 4": lambda storage: save(storage / PLACE, 4, **options),
            "reader": lambda storage: [self.read(storage) for _ in range(2)],
            "cleaner": lambda storage: ckptfs.cleanup(storage / "run", older_than=HOUR),
            "hasty cleaner": lambda storage: ckptfs.cleanup(storage / "run", older_than=0),
            "deleter": lambda storage: ckptfs.delete(storage / PLACE),
            "locker": self.lock,
            "copier": self.copy,
        }
        self.scheduler.run({name: actors[name] for name in self.race.actors})

    def read(self, storage):
        try:
            return stored(storage / PLACE)
        except ckptfs.CheckpointError:
            if not self.may_look_damaged:
                raise

    def copy(self, storage):
        """Brings in a checkpoint of long ago, its data first."""
        for key, data in sorted(_first_files(5).items(), key=lambda file: "/d/" not in file[0]):
            key = key.replace(PLACE, "run/copy")
            with contextlib.suppress(ckptfs.TransientError, Crash):
                put(storage / key, data)
            self.storage.objects[key] = self.outsiders[key] = data  # It never gives up.

    def lock(self, storage):
        ckptfs.utils.lock(storage / PLACE)
        self.locked_in_time = not self.sealed

    def watch(self, call):
        """At every moment, what is committed is whole, and only a deletion un-commits."""
        self.sealed |= call.method == "write" and call.key.endswith(names.RECORD)
        marker = self.storage.objects.get(_MARKER)
        assert marker or self.deletes or not self.was_committed, "the checkpoint is gone"
        assert self.outsiders.items() <= self.storage.objects.items(), "an outsider's file is gone"
        if marker and not self.shares_names:
            self.was_committed = True
            if missing := self.files_needed(marker) - self.storage.objects.keys():
                assert self.was_deleted_before_its_commit(marker), f"committed without {missing}"
                self.may_look_damaged = True

    def was_deleted_before_its_commit(self, marker):
        """Whether this is the commit of a save that got past its claim as a deletion took it."""
        attempt, trace = Pointer.decode(marker, PLACE).attempt, self.scheduler.trace
        taken = ("deleter: rename_tree", f"deleter: delete {PLACE}/ckptfs-{attempt}.claim")
        has_claimed = any(call.startswith("writer") and attempt in call for call in trace)
        return has_claimed and any(call.startswith(taken) for call in trace)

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
        elif winners and (race.old is None or not self.has_faults):
            assert number in winners, "a save returned, but its tree is not the one stored"
        elif winners or self.has_faults:
            assert number in (writers if winners else {race.old, *writers})
        else:
            assert number == race.old
        if not (self.has_faults or {"hasty cleaner", "deleter", "locker"} & {*race.actors}):
            overlap = self.swaps and len(winners) == 1  # Else one began after the other's commit.
            expected = 1 if race.old is None or overlap else 2
            assert len(winners) == expected, "a live save was disturbed"
        if self.locked_in_time:
            assert number == race.old, "a locked checkpoint was deleted or replaced"
        if number is not None and not self.has_faults:
            assert seen_by_orbax(place) == number, "Orbax does not see the last save"

        ckptfs.utils.unlock(place)
        tidied = self.storage.clone()
        spared = {key.removeprefix("run/") for key in (*self.outsiders, *self.unexplained(number))}
        assert_cleans_up(tidied / "run", {"a": number}, spared)
        save(place, 9, overwrite=number is not None)
        assert stored(place) == 9

    def unexplained(self, number):
        """Files with no note, which a cleanup must leave. It takes two mishaps to make any."""
        results = [self.scheduler.results.get(actor) for actor in (*WRITERS, "hasty cleaner")]
        was_cut_short = any(isinstance(r, Crash | ckptfs.TransientError) for r in results)
        if not (was_cut_short or (self.deletes and "writer 4" in self.race.actors)):
            return set()
        left = files(self.storage / PLACE)
        explained = names.noted_attempts(left)
        if number is not None:
            explained.add(Pointer.decode(left[names.MARKER], PLACE).attempt)
        listed = b"".join(data for name, data in left.items() if names.is_note(name))
        return {
            f"{PLACE}/{name}"
            for name in left
            if names.attempt_of(name) not in (None, *explained) and not name.endswith(names.BEAT)
            if name.encode() not in listed
        }

    def excuses(self, actor):
        """The errors that an actor may end with."""
        errors = (Crash, ckptfs.TransientError) if self.has_faults else ()
        if actor in WRITERS:
            errors += (ckptfs.AlreadyExistsError, ckptfs.IncompleteCheckpointError)
        if actor == "locker":
            errors += (ckptfs.NotFoundError, ckptfs.IncompleteCheckpointError)
        elif "locker" in self.race.actors and actor in (*WRITERS, "deleter"):
            errors += (ckptfs.LockedError,)
        return errors
