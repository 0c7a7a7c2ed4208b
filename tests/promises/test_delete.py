"""Promise 5: `ckptfs.delete`, overwriting and locks touch only what they should."""

import pytest

import ckptfs
from ckptfs import utils
from ckptfs._commit import names
from ckptfs.testing import CountingStorage
from tests.promises.control import HOUR, later
from tests.promises.outcomes import crash, deleting, save, save_step, stored, writing
from tests.support.backends import Serial, files, put


def test_a_deletion_takes_the_checkpoint_and_not_its_neighbours(root):
    save(root / "10", 10)
    put(root / "1.txt", b"notes")
    before = files(root)
    save(root / "1", 1)
    for _ in range(2):
        ckptfs.delete(root / "1")
        assert files(root) == before


@pytest.mark.parametrize("name", ["run", "run/logs", "run/logs/a.txt", "run/1/default", "run/1/d"])
def test_anything_else_is_neither_deleted_nor_overwritten(storage, name):
    save_step(storage / "run", 1)
    put(storage / "run/logs/a.txt", b"notes")
    put(storage / "run/1/d/a.txt", b"notes")
    before = dict(storage.objects)
    refusals = ckptfs.NotACheckpointError, ckptfs.InvalidArgumentError, ckptfs.AlreadyExistsError
    with pytest.raises(refusals):
        ckptfs.delete(storage / name)
    with pytest.raises(refusals):
        save(storage / name, 2, overwrite=True)
    assert storage.objects == before


@pytest.mark.parametrize("writer", ["ckptfs", "orbax"])
def test_an_overwrite_keeps_other_files_and_nested_checkpoints(storage, writer, orbax_files):
    if writer == "orbax":
        storage.objects.update({f"a/{name}": data for name, data in orbax_files.items()})
    else:
        save(storage / "a", 1)
    save(storage / "a/ema", 2)
    put(storage / "a/logs/notes.txt", b"mine")
    save(storage / "a", 4, overwrite=True)
    assert (stored(storage / "a"), stored(storage / "a/ema")) == (4, 2)
    assert storage.objects["a/logs/notes.txt"] == b"mine"


def test_deleting_an_unfinished_save_keeps_strangers(controlled):
    storage = Serial("marker")
    crash(storage, lambda faulty: save(faulty / "a", 1), writing(names.MARKER))
    put(storage / "a/notes.txt", b"mine")
    ckptfs.delete(storage / "a")
    assert storage.objects == {"a/notes.txt": b"mine"}


def test_a_second_deletion_finishes_the_first(controlled):
    storage = Serial("marker")
    save_step(storage / "run", 1)
    crash(storage, lambda faulty: ckptfs.delete(faulty / "run/1"), deleting("data"))
    ckptfs.delete(storage / "run/1")
    assert storage.objects == {}


def test_a_deletion_gives_up_where_files_keep_appearing(controlled):
    class Refilling(Serial):
        def list_objects(self, prefix=""):
            self.objects[f"a/d/{names.attempt_file(names.new_attempt(), '0.0.data')}"] = b"x"
            return super().list_objects(prefix)

    with pytest.raises(ckptfs.IncompleteCheckpointError, match="keep appearing"):
        ckptfs.delete(Refilling("marker") / "a")


def test_a_reader_whose_checkpoint_goes_gets_a_typed_error(storage):
    save(storage / "a", 1)
    with ckptfs.open(storage / "a") as opened:
        ckptfs.delete(storage / "a")
        with pytest.raises(ckptfs.IncompleteCheckpointError, match="replaced or deleted"):
            opened.tree["w"][:]


def test_a_lock_holds_off_deletion_overwriting_and_retention(root):
    save_step(root, 1)
    utils.lock(root / "1")
    utils.lock(root / "1")
    with pytest.raises(ckptfs.LockedError):
        ckptfs.delete(root / "1")
    with pytest.raises(ckptfs.LockedError):
        save(root / "1", 2, overwrite=True)
    save_step(root, 2, keep_last=1)
    assert ckptfs.cleanup(root, older_than=0) == []
    assert stored(root / "1") == 1
    utils.unlock(root / "1")
    save_step(root, 3, keep_last=1)
    assert {name.partition("/")[0] for name in files(root)} == {"3"}


def test_a_lock_taken_during_an_overwrite_stops_it(storage):
    save(storage / "a", 1)
    before = set(storage.objects)
    with pytest.raises(ckptfs.LockedError):
        save(storage / "a", 2, overwrite=True, progress=lambda *_: utils.lock(storage / "a"))
    assert set(storage.objects) == before | {f"a/{names.LOCK}"}


def test_orbaxs_lock_is_an_empty_directory(tmp_path):
    save(tmp_path / "a", 1)
    (tmp_path / "a" / names.LOCK).mkdir()
    with pytest.raises(ckptfs.LockedError):
        ckptfs.delete(tmp_path / "a")
    utils.unlock(tmp_path / "a")
    ckptfs.delete(tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_a_deletion_that_was_cut_short_blocks_locking_until_a_cleanup(controlled):
    storage = Serial("marker")
    save(storage / "a", 1)
    crash(storage, lambda faulty: ckptfs.delete(faulty / "a"), deleting(names.MARKER))
    with pytest.raises(ckptfs.IncompleteCheckpointError, match="cleanup"):
        utils.lock(storage / "a")
    with later(2 * HOUR):
        ckptfs.cleanup(storage / "a")
    utils.lock(storage / "a")
    assert stored(storage / "a") == 1


def test_a_deletion_by_rename_writes_nothing_so_it_frees_a_full_disk():
    storage = CountingStorage(Serial("rename"))
    save(storage / "a", 1)
    storage.reset()
    ckptfs.delete(storage / "a")
    assert "write" not in storage.calls and storage.inner.objects == {}
