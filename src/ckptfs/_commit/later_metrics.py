"""Metrics that were added to a checkpoint after its commit, in one small file beside its record."""

import contextlib
import json
from collections.abc import Mapping

from ckptfs._commit import names
from ckptfs._commit.record import digest
from ckptfs._commit.status import Status
from ckptfs._model.documents import JsonValue, expect, expect_shallow, parsing, to_json
from ckptfs._storage.folder import Folder
from ckptfs.errors import AlreadyExistsError, CorruptCheckpointError, UnsupportedError


def merged(folder: Folder, status: Status, saved: JsonValue) -> JsonValue:
    """The metrics that were `saved` with a checkpoint, updated with any later ones."""
    later = _parse(folder, status, folder.read_if_present(names.LATER_METRICS))
    return {**(saved if isinstance(saved, dict) else {}), **later} if later else saved


def add(folder: Folder, status: Status, metrics: Mapping[str, JsonValue]) -> None:
    """Keeps those added before, also by a racing call if the storage can swap."""
    while True:
        stored, earlier = folder.read_if_present(names.LATER_METRICS), {}
        with contextlib.suppress(CorruptCheckpointError):  # Setting them again is the repair.
            earlier = _parse(folder, status, stored)
        fields = {"attempt": _attempt(status), "metrics": {**earlier, **metrics}}
        data = to_json({**fields, "sha256": digest(to_json(fields))})
        try:
            if stored is None:
                return folder.write(names.LATER_METRICS, data, if_absent=True)
            if folder.compare_and_swap(names.LATER_METRICS, stored, data):
                return
        except AlreadyExistsError:
            continue
        except UnsupportedError:
            return folder.write(names.LATER_METRICS, data)


def _parse(folder: Folder, status: Status, stored: bytes | None) -> dict[str, JsonValue]:
    if stored is None:
        return {}
    with parsing(folder / names.LATER_METRICS):
        fields = expect_shallow(expect(json.loads(stored), dict))
        if fields.pop("sha256") != digest(to_json(fields)):
            raise ValueError("its checksum is wrong")
        # Those of a checkpoint that has been replaced say nothing about this one.
        return expect(fields["metrics"], dict) if fields["attempt"] == _attempt(status) else {}


def _attempt(status: Status) -> str | None:
    return status.pointer.attempt if status.pointer else None
