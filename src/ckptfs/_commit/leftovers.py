"""What attempts leave behind, and the rules for removing it without harming a live writer."""

import contextlib
import json
import time
from collections.abc import Collection, Iterable

from ckptfs._commit import names, views
from ckptfs._commit.record import Record
from ckptfs._commit.status import State, inspect
from ckptfs._model.documents import expect, parsing, to_json
from ckptfs._storage.folder import Folder
from ckptfs.errors import AlreadyExistsError, CorruptCheckpointError, NotFoundError


def write_note(folder: Folder, attempt: str, suffix: str, listed: Iterable[str] = ()) -> None:
    """Writes a claim, a heartbeat or a pending list: the time, and some names."""
    note = {"time": time.time(), "names": sorted(listed)}
    folder.write(names.attempt_file(attempt, suffix), to_json(note))


def read_note(folder: Folder, attempt: str, suffix: str) -> tuple[float, list[str]] | None:
    """Reads the time and the names from a note, or from the head of a record."""
    name = names.attempt_file(attempt, suffix)
    stored = folder.read_if_present(name)
    with contextlib.suppress(CorruptCheckpointError), parsing(name):
        if stored is not None:
            note, _ = json.JSONDecoder().raw_decode(stored.decode("latin-1"))
            return float(note["time"]), [expect(entry, str) for entry in note.get("names", ())]
    return None


def noted_files(folder: Folder, attempt: str, suffix: str, listing: Collection[str]) -> set[str]:
    """The listed files that a note names, directly or by their folder."""
    if names.attempt_file(attempt, suffix) not in listing:
        return set()
    _, listed = read_note(folder, attempt, suffix) or (0, [])
    noted = set(listed) - {names.MARKER}

    def is_noted(name: str) -> bool:
        segments = name.split("/")
        return any("/".join(segments[: end + 1]) in noted for end in range(len(segments)))

    return set(filter(is_noted, listing))


def attempts_in(listing: Collection[str]) -> dict[str, set[str]]:
    """Each attempt's uniquely named files in a folder and its items, but no nested checkpoint's."""
    found: dict[str, set[str]] = {}
    for name in listing:
        first, _, rest = name.partition("/")
        if (attempt := names.attempt_of(name)) is None:
            continue
        is_nested = rest and any(
            f"{first}/{sign}" in listing
            for sign in (names.CHECKPOINT_METADATA, names.attempt_file(attempt, names.CLAIM))
        )
        if not is_nested and rest.removeprefix("d/").count("/") == 0:
            found.setdefault(attempt, set()).add(name)
    return found


def evict(folder: Folder, attempt: str) -> bool:
    """Takes an attempt's claim away, and tells whether it can now never commit.

    A writer seals and then looks for its claim. This removes the claim and then looks for the
    seal, so at least one of the two notices the other.
    """
    seal = names.attempt_file(attempt, names.RECORD)
    if folder.exists(seal):
        return False
    folder.delete(names.attempt_file(attempt, names.CLAIM))
    return not folder.exists(seal)


def garbage_of(folder: Folder, attempt: str, listing: Collection[str]) -> set[str]:
    """The files of an attempt that is not current and never will be, less any a commit owns."""
    own = attempts_in(listing).get(attempt, set())
    fixed = noted_files(folder, attempt, names.PENDING, listing)
    if not fixed:
        return own
    status = inspect(folder)
    if status.pointer:
        owned = Record(folder, status.pointer).family_sizes()
        return own | {name for name in fixed - owned.keys() if not _is_protected(name, listing)}
    if status.state is not State.UNFINISHED:
        return own
    if names.attempts_with(names.CLAIM, listing) - {attempt}:
        # Another writer may be using the same names; the pending list stays for later.
        return own - {names.attempt_file(attempt, names.PENDING)}
    return own | fixed


def _is_protected(name: str, listing: Collection[str]) -> bool:
    attempt = names.attempt_of(name)
    return name == names.LOCK or names.attempt_file(attempt or "", names.CLAIM) in listing


def remove(folder: Folder, files: Collection[str]) -> None:
    """Deletes garbage in an order that keeps the rest recognisable if this is cut short."""
    last = [
        name
        for name in files
        if names.attempt_of(name) and name.endswith((names.CLAIM, names.PENDING))
    ]
    views.take_down(folder, [name for name in sorted(files) if name not in last])
    folder.delete(*last)


def move_to_trash(folder: Folder) -> Folder:
    """Renames a folder to a name that shows it is being deleted."""
    name = folder.name.partition(names.TMP_SUFFIX)[0]
    trash = folder.parent / (names.temporary_name(name, names.new_attempt()) + names.TRASH_SUFFIX)
    # Either error means that it has moved: by another's hand, or by a try whose reply was lost.
    with contextlib.suppress(NotFoundError, AlreadyExistsError):
        folder.rename_to(trash)
    return trash
