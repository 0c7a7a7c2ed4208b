"""The rename and marker protocols, and the choice between them."""

from __future__ import annotations

from collections.abc import Collection

from ckptfs._commit import foreign, leftovers, names, views
from ckptfs._commit.attempt import Attempt, explain
from ckptfs._commit.lock import refuse_locked
from ckptfs._commit.record import Record, Sealed
from ckptfs._commit.status import State, Status, inspect, refuse_item
from ckptfs._storage.folder import Folder
from ckptfs.errors import (
    AlreadyExistsError,
    CheckpointError,
    IncompleteCheckpointError,
    InvalidArgumentError,
    NotACheckpointError,
    StorageError,
    UnsupportedError,
)


def begin(folder: Folder, overwrite: bool, fixed_names: Collection[str] = ()) -> Attempt:
    """Checks the destination and chooses the protocol. Nothing is written until `with`.

    `fixed_names` are the files or subfolders that the caller will write under names that are not
    unique to the attempt.
    """
    folder.require_writable()
    if names.is_temporary(folder.name):
        raise InvalidArgumentError(
            f"{folder}: {names.TMP_SUFFIX!r} is reserved for unfinished saves"
        )
    children, is_file = folder.together(folder.children, folder.is_file)
    if is_file:
        raise AlreadyExistsError(f"{folder} is a file; a checkpoint needs a folder")
    status = inspect(folder) if children else Status(State.ABSENT)
    if status.state is State.OTHER:
        raise (NotACheckpointError if overwrite else AlreadyExistsError)(
            f"{folder} already holds files that are not a checkpoint, and ckptfs never "
            "replaces those. Save to a new folder"
        )
    if status.state not in (State.ABSENT, State.UNFINISHED):
        if not overwrite:
            raise AlreadyExistsError(f"{folder} already holds a checkpoint;").with_hint(
                "pass overwrite=True", command="pass --overwrite"
            )
        if fixed_names:
            raise UnsupportedError(
                f"{folder}: layout='zarr' has fixed chunk names, so it cannot overwrite safely. "
                "Save to a new folder, or use the default layout"
            )
        refuse_item(folder, status, "overwrite")
        refuse_locked(folder)
    # An empty local directory may be a mount point or a link, or have permissions of its own.
    if not children and folder.can_be_renamed() and not folder.exists_on_disk():
        return _ByRename(folder)
    return _ByMarker(folder, status, set(folder.entries()) if children else set(), fixed_names)


class _ByRename(Attempt):
    """Builds the whole checkpoint in a temporary folder and renames that."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self.work = folder.parent / names.temporary_name(folder.name, self.id)

    def _claim(self) -> None:
        leftovers.write_note(self.work, self.id, names.CLAIM)

    def _prepare(self, sealed: Sealed, marker: bytes) -> None:
        views.write_all(self.work, {**sealed.blobs, **sealed.views, names.MARKER: marker})

    def _switch(self, marker: bytes) -> None:
        self.work.with_retries(0).rename_to(self.folder)

    def _finish(self, sealed: Sealed, marker: bytes, spent: list[str]) -> None:
        self._tidy(lambda folder: folder.delete(*spent, self._file(names.CLAIM)))

    def _abandon(self, work: Folder) -> None:
        # A rename that is still on its way must find all of the folder or none of it.
        (leftovers.move_to_trash(work) if self._may_have_committed else work).delete_tree()


class _ByMarker(Attempt):
    """Writes beside whatever is there, and commits by writing the marker."""

    def __init__(
        self, folder: Folder, status: Status, listing: set[str], fixed_names: Collection[str]
    ) -> None:
        super().__init__(folder, status.marker)
        self._listing = listing
        self._fixed_names = fixed_names
        self._obsolete = _superseded(folder, status, listing)
        unfinished = status.state is State.UNFINISHED
        self._overwrites = not unfinished and status.state is not State.ABSENT
        self._rivals = set(leftovers.attempts_in(listing)) if unfinished else set()

    def _claim(self) -> None:
        leftovers.write_note(self.work, self.id, names.CLAIM, self._obsolete)
        if self._fixed_names:
            leftovers.write_note(self.work, self.id, names.PENDING, self._fixed_names)
            self._refuse_company()
            views.take_down(self.folder, self._obsolete)
            self._listing -= self._obsolete
            self._obsolete = set()

    def _prepare(self, sealed: Sealed, marker: bytes) -> None:
        views.write_all(self.work, sealed.blobs)
        if self._fixed_names:
            self._refuse_company(sealed.data)
        if self._overwrites:
            refuse_locked(self.folder)  # Writing may have taken hours.

    def _refuse_company(self, written: Collection[str] = ()) -> None:
        """Fixed names cannot be shared, so any sign of another live writer ends this attempt."""
        listing = self.folder.entries().keys()
        others = leftovers.attempts_in(listing)
        others.pop(self.id, None)
        changed = others != leftovers.attempts_in(self._listing)
        if changed or names.MARKER in listing or not listing >= set(written):
            raise AlreadyExistsError(f"{self.folder}: another save or a cleanup is at work there")

    def _switch(self, marker: bytes) -> None:
        creates = self._previous_marker is None
        exclusive = creates and self.folder.capabilities.exclusive_create
        if creates and not exclusive and self.folder.exists(names.MARKER):
            raise AlreadyExistsError(names.MARKER)
        self.folder.with_retries(0).write(names.MARKER, marker, if_absent=exclusive)

    def _finish(self, sealed: Sealed, marker: bytes, spent: list[str]) -> None:
        obsolete = self._obsolete - sealed.data.keys()
        unique = {name for name in obsolete if names.attempt_of(name)}
        # A rival may have put views there since our listing, so all count as stale.
        stale = (obsolete - unique).union(sealed.views if self._overwrites else ())
        try:
            views.publish(self.folder, sealed.views, stale)
        except StorageError as error:
            explain(
                error,
                "The save is committed and ckptfs loads it, but Orbax cannot until ckptfs.cleanup "
                "restores its files",
            )
            raise

        def tidy(folder: Folder) -> None:
            folder.delete(*unique)
            for rival in sorted(self._rivals):
                if leftovers.evict(folder, rival):
                    leftovers.remove(folder, leftovers.attempts_in(self._listing)[rival])
            pending = [self._file(names.PENDING)] if self._fixed_names else []
            folder.delete(*{*spent, *pending, self._file(names.CLAIM)})

        def tidy_and_confirm(folder: Folder) -> None:
            current, has_record, _ = folder.together(
                lambda: folder.read_if_present(names.MARKER),
                lambda: folder.exists(self._file(names.RECORD)),
                lambda: self._tidy(tidy),
            )
            if current != marker or not has_record:
                self._give_way(folder, sealed, marker)

        self._tidy(tidy if self._file(names.RECORD) in spent else tidy_and_confirm)

    def _give_way(self, folder: Folder, sealed: Sealed, marker: bytes) -> None:
        """Deals with an overwrite or a deletion that came while we were committing.

        An overwrite takes our record only after our marker. So if the marker is there now, the
        record went to a deletion, between our look at the claim and our commit.
        """
        try:
            current = folder.read_if_present(names.MARKER)
            if current == marker:
                folder.delete(names.MARKER)
            views.settle(folder, marker, sealed.views)
            if current not in (marker, None):
                return
            views.take_down(folder, [*sealed.blobs, *sealed.data])
        except StorageError as error:
            raise IncompleteCheckpointError(
                f"{folder} was replaced or deleted while it was being saved"
            ) from error
        raise IncompleteCheckpointError(f"{folder} was deleted while it was being saved")

    def _abandon(self, work: Folder) -> None:
        if not self._may_have_committed:
            leftovers.remove(work, leftovers.garbage_of(work, self.id, work.entries()))


def _superseded(folder: Folder, status: Status, listing: set[str]) -> set[str]:
    """The files that a successful commit makes useless. Anything else in the folder stays."""
    if status.state is State.UNFINISHED:
        pending = (
            leftovers.noted_files(folder, attempt, names.PENDING, listing)
            for attempt in names.attempts_with(names.PENDING, listing)
        )
        return (listing & names.ORBAX_FILES).union(*pending)
    if status.pointer is None:
        return foreign.files_of_checkpoint(listing)
    attempt = status.pointer.attempt
    try:
        files = Record(folder, status.pointer).family_sizes().keys() & listing
    except CheckpointError:
        files = foreign.files_of_checkpoint(listing)
    # Its claim, if it is still there, lists what it had yet to delete itself.
    unfinished = leftovers.noted_files(folder, attempt, names.CLAIM, listing)
    return files | unfinished | leftovers.attempts_in(listing).get(attempt, set())
