"""Finding and removing abandoned saves, half-finished deletions and superseded files."""

import contextlib
import datetime
import math
import os
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ckptfs._commit import leftovers, names, views
from ckptfs._commit.record import Record
from ckptfs._commit.status import State, Status, inspect
from ckptfs._storage.base import Entry
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import basename, dirname, join
from ckptfs.errors import AlreadyExistsError, CorruptCheckpointError, NotFoundError

DEFAULT_AGE = datetime.timedelta(hours=1)
SEALED_GRACE_SECONDS = 24 * 3600.0
"""The assumption behind every promise: no writer stalls this long between its seal and commit."""


@dataclass(frozen=True)
class Cleaner:
    older_than: float
    dry_run: bool

    def clean(self, root: Folder) -> list[Folder]:
        """Returns what was removed: a folder where all of it went, and otherwise each file."""
        root.require_writable()
        temporary, homes = _survey(root)
        removed = [name for name in temporary if self._temporary(root / name, temporary[name])]
        for home, listing in homes.items():
            files = self._in_place(root / home, listing)
            whole = files and files >= listing.keys()
            removed += [home] if whole else [join(home, file) for file in sorted(files)]
        if not self.dry_run:
            self._sweep(root, {**temporary, **homes})
        # An item's files may have gone both as its own and as its step's.
        distinct = dict.fromkeys(removed)
        return [root / name for name in distinct if distinct.keys().isdisjoint(_above(name))]

    def _sweep(self, root: Folder, surveyed: Mapping[str, Collection[str]]) -> None:
        """Drops the backend's staging, but not near a live writer, whose upload may be stalled."""
        live = {
            name
            for name, listing in surveyed.items()
            for attempt in names.attempts_with(names.CLAIM, listing)
            if _idle_seconds(root / name, attempt, {}) < self.older_than
        }
        busy = live.union(*map(_above, live))
        for name in surveyed if live else [""]:
            if name not in busy and live.isdisjoint(_above(name)):
                (root / name).sweep(self.older_than)
        if isinstance(root.location, os.PathLike):
            _remove_empty_temporaries(os.fspath(root.location), self.older_than)

    def _temporary(self, folder: Folder, listing: Mapping[str, Entry]) -> bool:
        """Removes a temporary folder if it is abandoned, and tells whether it was."""
        is_trash = folder.name.endswith(names.TRASH_SUFFIX)
        attempts = {*filter(folder.name.endswith, leftovers.attempts_in(listing))}
        attempts |= names.attempts_naming(folder.name)  # It may have rewritten only a view.
        idle = min((_idle_seconds(folder, attempt, listing) for attempt in attempts), default=None)
        if idle is None:
            idle = _seconds_since(listing.values())  # Orbax's, which has no heartbeat.
        if names.LOCK in listing:
            # A deletion stopped before it could notice the lock and put the checkpoint back.
            stopped = is_trash and _seconds_since([listing[names.LOCK]]) >= self.older_than
            if stopped and not self.dry_run and folder.capabilities.atomic_rename:
                with contextlib.suppress(AlreadyExistsError, NotFoundError):
                    folder.rename_to(folder.parent / folder.name.partition(names.TMP_SUFFIX)[0])
            return False
        if not is_trash and idle < self.older_than:
            return False
        if not self.dry_run:
            # Renaming first takes the claim and the data away from a writer in one step.
            renames = folder.capabilities.atomic_rename and not is_trash
            (leftovers.move_to_trash(folder) if renames else folder).delete_tree()
        return True

    def _in_place(self, folder: Folder, listing: Mapping[str, Entry]) -> set[str]:
        before = inspect(folder)
        if before.state in (State.DAMAGED, State.OTHER):
            return set()
        attempts = leftovers.attempts_in(listing)
        attempts.pop(before.pointer.attempt if before.pointer else "", None)
        dead = [attempt for attempt in sorted(attempts) if self._is_dead(folder, attempt, listing)]

        # Only a look at the marker after the evictions shows that none of them committed.
        status = inspect(folder) if dead else before
        if status.marker != before.marker:
            return set()
        remaining = listing.keys() - {names.attempt_file(a, names.CLAIM) for a in dead}
        garbage = set[str]()
        try:
            for attempt in dead:
                garbage |= leftovers.garbage_of(folder, attempt, remaining)
                garbage |= attempts[attempt] - remaining
            if status.pointer and not names.attempts_with(names.CLAIM, remaining) & attempts.keys():
                garbage |= self._finish_for(folder, status, listing)
        except CorruptCheckpointError:
            return set()  # Older files may be all that is left to rescue.
        if not self.dry_run:
            leftovers.remove(folder, garbage)
            if not all(map(names.attempt_of, garbage)):
                views.settle(folder, status.marker, ())
        return garbage

    def _is_dead(self, folder: Folder, attempt: str, listing: Mapping[str, Entry]) -> bool:
        parent, seal = folder.parent, names.attempt_file(attempt, names.RECORD)
        claim = names.attempt_file(attempt, names.CLAIM)
        if folder.name and claim not in listing and (parent.exists(claim) or parent.exists(seal)):
            return False  # This folder is an item, and its step decides.
        idle = _idle_seconds(folder, attempt, listing)
        if idle < self.older_than:
            return False
        if seal not in listing:
            return self.dry_run or leftovers.evict(folder, attempt)
        # With no claim and no marker, this may be a checkpoint whose marker was lost in a copy.
        lost_marker = claim not in listing and names.MARKER not in listing
        was_published = not names.ORBAX_FILES.isdisjoint(listing)
        return idle >= SEALED_GRACE_SECONDS and not (lost_marker and was_published)

    def _finish_for(self, folder: Folder, status: Status, listing: Collection[str]) -> set[str]:
        """Does what the committed writer would have done next, and returns its leftovers."""
        assert status.pointer
        attempt = status.pointer.attempt
        own = (names.CLAIM, names.BEAT, names.PENDING)
        spent = {names.attempt_file(attempt, suffix) for suffix in own} & set(listing)
        if spent and _idle_seconds(folder, attempt, {}) < self.older_than:
            return set()
        record = Record(folder, status.pointer)
        obsolete = leftovers.noted_files(folder, attempt, names.CLAIM, listing)
        obsolete |= {names.STRINGS, names.SHARDINGS} & set(listing)  # A beaten rival's, perhaps.
        obsolete -= record.family_sizes().keys()
        wanted = views.kept_in(record)
        is_intact = folder.map(folder.read_if_present, wanted) == list(wanted.values())
        if not (self.dry_run or is_intact) and inspect(folder).marker == status.marker:
            fixed = {name for name in obsolete if not names.attempt_of(name)}
            views.publish(folder, wanted, {*wanted, *fixed})
            views.settle(folder, status.marker, wanted)
        return obsolete | spent


def _above(name: str) -> Iterator[str]:
    while name:
        yield (name := dirname(name))


def _remove_empty_temporaries(root: str, older_than: float) -> None:
    """A kill can leave a temporary directory with no file in it, which no listing shows."""
    for directory, subdirectories, _ in os.walk(root):
        if names.is_temporary(os.path.basename(directory)):
            subdirectories.clear()
            tree = list(os.walk(directory, topdown=False))
            with contextlib.suppress(OSError):
                idle = time.time() - os.stat(directory).st_mtime
                if idle >= older_than and not any(files for _, _, files in tree):
                    for empty, _, _ in tree:
                        os.rmdir(empty)


def _survey(root: Folder) -> tuple[dict[str, dict[str, Entry]], dict[str, dict[str, Entry]]]:
    """The temporary folders below `root`, and the other folders that attempts wrote in."""
    entries = root.entries()
    if names.is_temporary(root.name):
        return ({"": entries} if entries else {}), {}
    temporary: dict[str, dict[str, Entry]] = {}
    homes: dict[str, dict[str, Entry]] = {}
    for name, entry in entries.items():
        before, suffix, after = name.partition(names.TMP_SUFFIX)
        if suffix and "/" in after:
            tail, _, inside = after.partition("/")
            temporary.setdefault(before + suffix + tail, {})[inside] = entry
        elif names.attempt_of(name):
            home = dirname(name)
            is_data = basename(home) == "d" and names.is_data(name)
            homes[dirname(home) if is_data else home] = {}
    for name, entry in entries.items():
        for home in _above(name):
            if home in homes:
                homes[home][name[len(home) :].lstrip("/")] = entry
    # An item's files are its step's business.
    for home in sorted(homes, reverse=True):
        step = homes.get(dirname(home), {}) if home else {}
        at_step = {names.attempt_of(name) for name in step if "/" not in name}
        is_item = at_step >= leftovers.attempts_in(homes[home]).keys()
        if is_item and names.CHECKPOINT_METADATA not in homes[home]:
            del homes[home]
    return dict(sorted(temporary.items())), dict(sorted(homes.items()))


def _idle_seconds(folder: Folder, attempt: str, listing: Mapping[str, Entry]) -> float:
    """The time since an attempt's last sign of life."""
    suffixes = (names.CLAIM, names.BEAT, names.PENDING, names.RECORD)
    notes = folder.map(lambda suffix: leftovers.read_note(folder, attempt, suffix), suffixes)
    if times := [note[0] for note in notes if note]:
        return max(0.0, time.time() - max(times))
    files = leftovers.attempts_in(listing).get(attempt, set())
    if names.attempts_with(names.CLAIM, files) or names.attempts_with(names.RECORD, files):
        return _seconds_since([listing[name] for name in files])
    return math.inf  # It has no claim, so it can never commit.


def _seconds_since(entries: Collection[Entry]) -> float:
    """The age of the newest entry; zero if the backend does not tell."""
    now = time.time()
    return max(0.0, now - max(now if e.modified is None else e.modified for e in entries))
