"""Promise 2, and promise 4 when the power fails: the order of writes, syncs and renames."""

import pytest

import ckptfs
from ckptfs_backends.local import LocalStorage
from tests.promises.outcomes import save, seen_by_orbax, stored
from tests.promises.power import Disk
from tests.support.backends import Serial

pytestmark = pytest.mark.usefixtures("controlled")


def clone(where):
    base = where.replace("/runs/a/1", "/base")
    save(base, 3, base=base)
    save(where, 3, base=base)


# The version before, what is done, and the version after.
OPERATIONS = {
    "save": (None, lambda where: save(where, 3), 3),
    "zarr save": (None, lambda where: save(where, 3, layout="zarr"), 3),
    "overwrite": (1, lambda where: save(where, 3, overwrite=True), 3),
    "incremental save": (None, clone, 3),
    "deletion": (1, ckptfs.delete, None),
}
# Each function of the backend that syncs, and an operation that needs it to.
NEEDED = {
    "_write_synced": ("save", "rename"),
    "write": ("save", "marker"),
    "_make_directories": ("save", "rename"),
    "rename_tree": ("save", "rename"),
    "_prune": ("overwrite", "marker"),
}


def cut_the_power_at_every_moment(directory, operation, protocol, skipped=None):
    old, operate, new = OPERATIONS[operation]
    where = f"{directory.as_uri()}/runs/a/1?commit={protocol}"
    if old:
        save(where, old)
    with Disk(directory, skipped).recording() as disk:
        operate(where)
    seen = set()
    for files in disk.during():
        place = Serial(protocol, files) / "runs/a/1"
        seen.add(number := stored(place))
        assert number in (old, new)
        assert seen_by_orbax(place) in (old, None, new)
        save(place, 9, overwrite=number is not None)
    assert seen == {old, new}
    for files in disk.afterwards():
        place = Serial(protocol, files) / "runs/a/1"
        assert stored(place) == seen_by_orbax(place) == new
    return disk


@pytest.mark.parametrize("protocol", ["rename", "marker"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_power_cut_leaves_old_or_new_and_after_the_return_new(operation, protocol, tmp_path):
    disk = cut_the_power_at_every_moment(tmp_path, operation, protocol)
    assert disk.sync_sites <= {*NEEDED, "copy_object"}, "show below that the new sync is needed"


@pytest.mark.parametrize("site", NEEDED)
def test_every_sync_is_needed(site, tmp_path):
    with pytest.raises((AssertionError, ckptfs.CheckpointError)):
        cut_the_power_at_every_moment(tmp_path, *NEEDED[site], skipped=site)


@pytest.mark.parametrize("skipped", [None, "copy_object"])
def test_a_copy_needs_its_sync(skipped, tmp_path):
    """In a save, the index's sync happens to cover the clones beside it."""
    storage = LocalStorage(tmp_path)
    (storage / "a").write_bytes(b"values")
    with Disk(tmp_path, skipped).recording() as disk:
        storage.copy_object("a", "b")
    assert all(files.get("b") == b"values" for files in disk.afterwards()) == (skipped is None)
