"""A run with a mirror that is slow, away or damaged, and a fast tier that is lost."""

import shutil
import signal
import threading
import time

import numpy as np
import pytest

import ckptfs
from ckptfs import utils
from ckptfs._storage.retry import wait_until
from ckptfs.testing import CountingStorage, StorageWrapper
from tests.support.backends import FiveMethods, files
from tests.support.processes import run_python
from tests.support.trees import version, which_version


class Bucket(StorageWrapper):
    """It can be away, or hold back writes. It notes which threads call it."""

    def __init__(self, inner=None):
        super().__init__(inner or FiveMethods())
        self.is_away, self.threads = False, set()
        self.is_open, self.is_holding = threading.Event(), threading.Event()
        self.is_open.set()

    def intercept(self, call, proceed):
        self.threads.add(threading.current_thread())
        if self.is_away:
            raise ckptfs.TransientError("the bucket is away")
        if call.method == "write" and not self.is_open.is_set():
            self.is_holding.set()
            assert self.is_open.wait(120)
        return proceed()

    def run(self):
        return plain(self.inner / "run")

    def versions(self):
        return {step: which_version(self.run().load(step)) for step in self.run().steps()}


@pytest.fixture(autouse=True)
def _no_retries(monkeypatch):
    monkeypatch.setenv("CKPTFS_RETRY_SECONDS", "0")


@pytest.fixture
def bucket():
    return Bucket()


@pytest.fixture
def fast(tmp_path):
    return tmp_path / "fast"


@pytest.fixture
def manager(fast, bucket):
    def make(every=1, keep_there=None, **options):
        mirror = ckptfs.Mirror(bucket / "run", every, keep_there)
        return ckptfs.CheckpointManager(fast, mirror=mirror, **{"on_preemption": None, **options})

    return make


def plain(root, **options):
    return ckptfs.CheckpointManager(root, on_preemption=None, **options)


def train(run, steps, offset=0):
    """With a mirror that keeps up, or is given up."""
    for step in steps:
        run.save(step, version(step + offset))
        run.close()
    return run


def resumed(run, **options):
    start, state = run.resume(None, **options)
    return start, state and which_version(state)


def spoil(location):
    for name, data in files(location := ckptfs.locate(location)).items():
        if name.endswith("data"):
            (location / name).write_bytes(bytes(byte ^ 1 for byte in data))


@pytest.mark.parametrize(
    "root", ["local-marker", pytest.param("gcs", marks=pytest.mark.soak)], indirect=True
)
def test_due_steps_reach_the_mirror_with_all_their_items(fast, root):
    class Position(dict):
        get_state, set_state = dict.copy, dict.update

    events, mirror = [], ckptfs.Mirror(root, every=2, keep_last=2)
    options = {"mirror": mirror, "step_prefix": "step", "on_event": events.append}
    run = plain(fast, keep_last=1, compression="zstd", **options)
    run.set_metadata({"name": "a"})
    for step in range(6):
        items = {"data": Position(at=step), "own": ckptfs.PerProcess(np.full(2, step))}
        items |= {"config": {"lr": 1}, "more": version(9), "words": ckptfs.Files({"a/b": b"c"})}
        run.save(step, version(step), items=items, metrics={"loss": step}, metadata={"m": 1})
        run.close()
    assert plain(root, step_prefix="step").steps() == [2, 4] and run.steps() == [2, 4, 5]
    there = [e for e in events if e.location.parent == root and e.kind != "retried"]
    assert [(e.kind, e.step, e.blocked_seconds) for e in there] == [
        *(("saved", step, 0) for step in (0, 2, 4)),
        ("deleted", 0, 0),
    ]

    shutil.rmtree(fast)
    with plain(fast, **options) as run:
        assert run.latest_step() == 4 and run.metadata() == {"name": "a"}
        items = {"data": Position(), "own": ckptfs.PerProcess(None)}
        assert resumed(run, items=items) == (5, 4) and run.metadata() == {"name": "a"}
        assert items["data"] == {"at": 4} and items["own"].value.tolist() == [4, 4]
        assert run.load(item="words")["a/b"] == b"c" and run.load(2, item="config") == {"lr": 1}
        assert which_version(run.load(2, item="more")) == 9 and run.metrics(2) == {"loss": 2}
        with pytest.raises(ckptfs.NotFoundError, match="no item 'absent'"):
            run.load(2, item="absent")
        with pytest.raises(ckptfs.AlreadyExistsError, match="mirror"):
            run.save(4, version(4))
        with pytest.raises(ckptfs.InvalidArgumentError, match="already at step 4"):
            run.save(3, version(3))
    assert ckptfs.verify(root / "step_4").ok


def test_the_loop_never_waits_and_the_mirror_skips_to_the_newest(manager, bucket, fast, caplog):
    bucket.is_open.clear()
    with manager(every=2, keep_last=1) as run:
        run.save(0, version(0))
        assert bucket.is_holding.wait(60)
        for step in range(1, 8):
            run.save(step, version(step))
        run.set_metrics(7, {"loss": 1})
        run.set_metadata({"name": "a"})
        assert run.steps() == [0, 6, 7] and run.latest_step() == which_version(run.load()) == 7
        bucket.is_open.set()
    assert threading.current_thread() not in bucket.threads
    assert bucket.versions() == {0: 0, 6: 6} and plain(fast).steps() == [7]
    assert "skips 2 due steps from 2 to 4, and goes on with step 6" in caplog.text


def test_an_outage_is_reported_and_caught_up_with(manager, bucket, fast, caplog):
    bucket.is_away = True
    with manager(every=4, keep_last=1) as run:
        for step in range(10):
            run.save(step, version(step))
        run.wait()
        assert plain(fast).steps() == [8, 9]
        assert wait_until(lambda: "the bucket is away" in caplog.text, 60)
        bucket.is_away = False
        assert wait_until(lambda: "has caught up" in caplog.text, 60)
        assert bucket.versions() == {8: 8}


@pytest.mark.parametrize("trouble", ["away", "stalled"])
def test_close_gives_up_and_the_next_job_catches_up(manager, bucket, caplog, trouble):
    bucket.is_away = trouble == "away"
    bucket.is_open.clear()
    with manager(every=2, keep_last=1, timeout=0.3) as run:
        run.save(2, version(2))
        run.save(3, version(3))
    assert "NOT UP TO DATE" in caplog.text
    bucket.is_away = False
    bucket.is_open.set()
    with manager(every=2) as run:
        assert resumed(run) == (4, 3)
    assert bucket.versions() == {2: 2}


def test_resume_in_an_outage_never_goes_back_in_silence(manager, bucket, fast):
    train(manager(), [1, 2])
    bucket.is_away = True
    with pytest.warns(UserWarning, match="cannot reach the mirror"), manager() as run:
        assert resumed(run) == (3, 2)
    spoil(fast / "2")
    with pytest.warns(UserWarning), manager() as run:
        with pytest.raises(ckptfs.TransientError):
            run.resume(None)
        assert resumed(run, fallback=True) == (2, 1)
    shutil.rmtree(fast)
    for call in (lambda run: run.resume(None, fallback=True), ckptfs.CheckpointManager.steps):
        with pytest.raises(ckptfs.TransientError):
            call(manager())


def test_damage_in_either_tier_is_passed_over(manager, bucket, fast):
    train(manager(every=2, keep_last=2), range(6))
    spoil(fast / "4")
    with pytest.warns(UserWarning, match="from the mirror"):
        assert which_version(manager().load(4)) == 4
    spoil(fast / "5")
    with pytest.raises(ckptfs.CorruptCheckpointError, match="newest good step is 4"):
        manager().load()
    with pytest.warns(UserWarning, match="passing over"), manager(every=2) as run:
        assert resumed(run) == (5, 4)
    spoil(bucket / "run/4")
    with pytest.warns(UserWarning, match="passing over"), manager() as run:
        assert resumed(run) == (3, 2)
        train(run, [3, 4, 5], offset=10)
    assert bucket.versions() == {0: 0, 2: 2, 3: 13, 4: 14, 5: 15}


def test_a_damaged_step_is_not_mirrored(manager, bucket, fast, caplog):
    train(plain(fast), [2, 4, 5])
    spoil(fast / "4")
    with manager(every=2) as run:
        run.resume(None)
    assert bucket.versions() == {2: 2} and "damaged, and was not mirrored" in caplog.text


CHANGES = {
    "rewind": (lambda run: run.rewind(1), {1: 1}),
    "delete": (lambda run: run.delete(3), {1: 1, 2: 2}),
    "overwrite": (lambda run: run.save(3, version(7), overwrite=True), {1: 1, 2: 2, 3: 7}),
    "overwrite old": (lambda run: run.save(2, version(7), overwrite=True), {1: 1, 2: 7, 3: 3}),
    "rewind and save": (lambda run: [run.rewind(1), run.save(2, version(7))], {1: 1, 2: 7}),
}


@pytest.mark.parametrize(
    "setting",
    [pytest.param("usual", marks=pytest.mark.soak), "outage", "no mirror", "fast tier lost"],
)
@pytest.mark.parametrize("name", CHANGES)
def test_what_was_given_up_does_not_come_back(manager, bucket, fast, name, setting):
    change, expected = CHANGES[name]
    train(manager(), [1, 2, 3])
    if setting == "fast tier lost":
        shutil.rmtree(fast)
    bucket.is_away = setting == "outage"
    with plain(fast) if setting == "no mirror" else manager() as run:
        change(run)
    bucket.is_away = False
    with manager() as run:
        assert {step: which_version(run.load(step)) for step in run.steps()} == expected
        assert resumed(run) == (max(expected) + 1, expected[max(expected)])
    assert bucket.versions() == expected and not list(fast.glob(".*/*"))


@pytest.mark.parametrize("has_tried", [False, True])
def test_the_old_copy_outlasts_a_damaged_replacement(manager, bucket, fast, has_tried):
    run = train(manager(keep_there=1), [1, 2])
    bucket.is_away = True
    run.save(2, version(7), overwrite=True)
    run.close()
    spoil(fast / "2")
    bucket.is_away = False
    if has_tried:
        run.delete(0)
        run.close()
    for load in (lambda: manager().load(2), lambda: manager().load()):
        with pytest.raises(ckptfs.CorruptCheckpointError):
            load()
    with pytest.warns(UserWarning) as heard, manager() as run:
        assert resumed(run) == (3, 2)
    assert "the version before the overwrite" in str(heard[-1].message)
    assert bucket.versions() == {2: 2}
    run.save(2, version(8), overwrite=True)
    run.close()
    assert bucket.versions() == {2: 8} and not list(fast.glob(".*/*"))


def test_retention_spares_a_few_replacements_and_the_rest_keep_their_old_copy(
    manager, bucket, fast
):
    train(manager(every=2), [2, 4, 6, 8])
    bucket.is_away = True
    with manager(every=2) as run:
        for step in (2, 4, 6, 8):
            run.save(step, version(10 + step), overwrite=True)
    with manager(every=2, keep_last=1) as run:
        run.save(9, version(9))
        run.wait()
        assert plain(fast).steps() == [4, 6, 8, 9]
        bucket.is_away = False
    assert bucket.versions() == {2: 2, 4: 14, 6: 16, 8: 18} and plain(fast).steps() == [9]
    with manager(every=2) as run:
        run.resume(None)
        train(run, [10])
    with pytest.warns(UserWarning, match="before the overwrite"):
        assert which_version(manager().load(2)) == 2


@pytest.mark.parametrize("name", ["rewind", "delete", "overwrite"])
def test_a_locked_step_holds_up_no_other(manager, bucket, caplog, name):
    train(manager(), [1, 3])
    utils.lock(bucket / "run/3")
    with manager() as run:
        CHANGES[name][0](run)
        later = [4] if name == "overwrite" else [2, 3, 4]
        train(run, later, offset=10)
    expected = {1: 1, **{step: step + 10 for step in later}, 3: 3}
    assert bucket.versions() == expected
    assert caplog.text.count("is locked") == 1 and "fallen behind" not in caplog.text
    for step in (5, 6):
        with manager() as run:
            run.resume(None)
            train(run, [step])
        assert bucket.versions()[step] == step
        utils.unlock(bucket / "run/3")
    assert bucket.versions().get(3) == (7 if name == "overwrite" else None)


@pytest.mark.parametrize("setting", ["usual", "outage", "no mirror"])
def test_the_step_rewound_to_is_mirrored_before_the_later_ones_go(manager, bucket, fast, setting):
    train(manager(every=10, keep_there=1), [8, 9, 10])
    bucket.is_away, seen = setting == "outage", []
    options = {"every": 10, "on_event": lambda e: seen.append((e.kind, e.location))}
    with plain(fast) if setting == "no mirror" else manager(**options) as run:
        run.rewind(9)
        if setting == "outage":
            train(manager(every=10, keep_last=1), [11])
    bucket.is_away = False
    with manager(**options) as run:
        run.resume(None)
    assert bucket.versions() == {9: 9}
    assert seen.index(("saved", bucket / "run/9")) < seen.index(("deleted", bucket / "run/10"))


def test_a_step_rewound_to_that_cannot_be_mirrored_holds_up_no_other(manager, bucket):
    train(manager(every=10), [9, 10])
    (bucket / "run/9").write_bytes(b"mine")
    with manager(every=10) as run:
        run.rewind(9)
        run.save(20, version(20))
    assert bucket.versions() == {20: 20}


def test_the_preemption_save_overtakes_an_older_copy(manager, bucket):
    bucket.is_open.clear()
    with manager(every=100, on_preemption="continue") as run:
        run.save(100, version(1))
        assert bucket.is_holding.wait(60)
        signal.raise_signal(signal.SIGTERM)
        run.save(101, version(2))
        bucket.is_open.set()
    assert bucket.versions() == {101: 2} and not files(bucket / "run/100")


class SlowLink(StorageWrapper):
    """It takes 256 KiB after each pause."""

    def __init__(self, inner, pause):
        super().__init__(inner)
        self.pause = pause

    def write(self, key, parts, *, if_absent=False):
        def pieces():
            for piece in parts.chunks(1 << 18):
                time.sleep(self.pause * len(piece) / (1 << 18))
                yield piece

        self.inner.write(key, ckptfs.Parts(pieces(), parts.nbytes), if_absent=if_absent)


def test_close_waits_for_a_chunk_that_takes_longer_than_the_timeout(fast):
    link = SlowLink(FiveMethods(), 0.2)
    with plain(fast, mirror=ckptfs.Mirror(link / "run"), timeout=2) as run:
        run.save(1, {"w": np.ones(1 << 19)})
    assert plain(link.inner / "run").steps() == [1]


def test_the_mirror_stands_in_for_fast_storage_that_fails(bucket):
    disk, mirror = Bucket(), ckptfs.Mirror(bucket / "run", every=2)
    train(plain(disk / "run", mirror=mirror), [1, 2, 3])
    disk.is_away = True
    with pytest.warns(UserWarning, match="alone"), plain(disk / "run", mirror=mirror) as run:
        assert (run.steps(), run.latest_step(), run.metadata()) == ([2], 2, None)
        assert which_version(run.load()) == which_version(run.load(2)) == 2
        assert resumed(run) == (3, 2)
        for call in (lambda: run.load(3), lambda: run.save(4, version(4))):
            with pytest.raises(ckptfs.TransientError):
                call()
    with pytest.raises(ckptfs.TransientError):
        plain(disk / "run", mirror=ckptfs.Mirror(bucket / "empty")).resume(None)


def test_only_the_same_step_stands_in_for_one_whose_data_cannot_be_read(bucket):
    class BadSectors(StorageWrapper):
        def intercept(self, call, proceed):
            if call.method.startswith("read") and call.key.endswith("data"):
                raise ckptfs.StorageError("input/output error")
            return proceed()

    disk, mirror = FiveMethods(), ckptfs.Mirror(bucket / "run", every=2)
    run = train(plain(disk / "run", mirror=mirror), [2])
    reader = plain(BadSectors(disk) / "run", mirror=mirror)
    with pytest.warns(UserWarning, match="from the mirror"), reader:
        assert resumed(reader) == (3, 2)
    train(run, [3])
    with pytest.raises(ckptfs.StorageError, match="input/output"):
        reader.resume(None)


def test_resume_points_out_what_a_purge_left_in_the_way(manager, fast):
    train(manager(every=4), [4, 5])
    for marker in fast.rglob("commit_success.txt"):
        marker.unlink()
    with pytest.warns(UserWarning, match=r"steps \[5\] will fail.*remove"), manager() as run:
        assert resumed(run) == (5, 4)
    shutil.rmtree(fast / "5")
    assert train(run, [5]).steps() == [4, 5]


def test_a_step_that_the_mirror_found_damaged_expires(manager, bucket, fast, caplog):
    bucket.is_away = True
    run = train(manager(keep_last=1), [1])
    spoil(fast / "1")
    bucket.is_away = False
    run.delete(0)
    run.close()
    assert "damaged, and was not mirrored" in caplog.text
    train(run, [2])
    assert plain(fast).steps() == [2] and "fallen behind" not in caplog.text


def test_retries_name_the_mirror(manager, bucket, monkeypatch, caplog):
    def recover(event):
        if event.kind == "retried":
            places.add(event.location)
            bucket.is_away = False

    monkeypatch.setenv("CKPTFS_RETRY_SECONDS", "60")
    places, run = set(), manager(on_event=recover)
    for call in (run.steps, lambda: train(run, [1])):
        bucket.is_away = True
        call()
    assert places == {bucket / "run"} and f"call for {bucket / 'run'}" in caplog.text


def test_a_forgotten_note_does_not_undo_a_later_job(manager, bucket, tmp_path):
    run = train(manager(), [1, 2])
    bucket.is_away = True
    run.rewind(1)
    run.close()
    bucket.is_away = False
    elsewhere = plain(tmp_path / "elsewhere", mirror=ckptfs.Mirror(bucket / "run"))
    elsewhere.resume(None)
    train(elsewhere, [3])
    with manager() as run:
        assert resumed(run) == (4, 3)
    assert bucket.versions() == {1: 1, 2: 2, 3: 3}


def test_a_rewind_overtakes_a_copy(manager, bucket):
    with train(manager(), [1]) as run:
        bucket.is_open.clear()
        run.save(2, version(2))
        assert bucket.is_holding.wait(60)
        run.rewind(1)
        run.save(2, version(7))
        bucket.is_open.set()
    assert bucket.versions() == {1: 1, 2: 7}


def test_later_metrics_follow(manager, bucket, fast):
    run = train(manager(keep_last=1), [1, 2])
    with plain(fast) as evaluator:
        evaluator.set_metrics(2, {"a": 1})
    run.set_metrics(2, {"b": 2})
    run.set_metrics(1, {"c": 3})
    run.close()
    assert [bucket.run().metrics(step) for step in (1, 2)] == [{"c": 3}, {"a": 1, "b": 2}]


def test_a_job_that_was_replaced_elsewhere_leaves_the_mirror_alone(manager, bucket, tmp_path):
    old = train(manager(keep_there=1), [1])
    new = plain(tmp_path / "elsewhere", mirror=ckptfs.Mirror(bucket / "run"))
    new.resume(None)
    train(new, [2], offset=10)
    train(old, [3])
    with pytest.raises(ckptfs.SupersededError):
        old.save(4, version(4))
    assert bucket.versions() == {1: 1, 2: 12}


def test_a_job_that_did_not_resume_is_stopped(manager, bucket, fast):
    train(manager(), [5])
    shutil.rmtree(fast)
    with pytest.raises(ckptfs.InvalidArgumentError, match="already at step 5"):
        train(run := manager(keep_there=1), [5], offset=10)
    assert bucket.versions() == {5: 5}
    run.rewind(4)
    assert train(run, [6]) and bucket.versions() == {6: 6}


def test_the_preemption_save_is_mirrored_also_after_a_restart(manager, bucket):
    for step in (3, 5):
        bucket.is_away = step == 5
        with pytest.raises(SystemExit), manager(every=100, on_preemption="exit") as run:
            run.save(step - 1, version(step - 1))
            signal.raise_signal(signal.SIGTERM)
            run.save(step, version(step))
        assert bucket.versions() == {3: 3}
    bucket.is_away = False
    with manager(every=100) as run:
        run.resume(None)
    assert bucket.versions() == {3: 3, 5: 5}


def test_a_handler_that_ends_the_process_at_once_comes_after_the_mirror(manager, bucket):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(bucket.run().steps()))
    try:
        with manager(every=100, save_every=None, on_preemption="exit") as run:
            run.save(1, version(1))
            signal.raise_signal(signal.SIGTERM)
            run.save(2, version(2))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [[2]]


def test_saves_that_are_never_due_are_pointed_out(manager, caplog):
    train(manager(every=10), [1, 2, 3, 4, 10, 11, 25])
    assert not caplog.text
    train(manager(every=10), [31, 43, 57, 69])
    assert caplog.text.count("none is a multiple of every=10") == 1


def test_a_program_that_never_closes_waits_at_its_exit(tmp_path):
    script = """
        import sys, ckptfs, ckptfs.testing as testing
        disk = ckptfs.locate(sys.argv[1])
        slow = testing.SlowStorage(disk.storage, 0.01) / disk.key / "slow"
        away = testing.FaultyStorage(disk.storage, lambda *_: True) / disk.key / "away"
        for name, where in {"a": slow, "b": away}.items():
            ckptfs.CheckpointManager(disk / name, mirror=ckptfs.Mirror(where)).save(1, {"w": 1})
    """
    assert "NOT UP TO DATE" in run_python(script, tmp_path).stderr
    assert ckptfs.load(tmp_path / "slow/1") == {"w": 1}


def test_mistakes(tmp_path, bucket):
    for options in ({"every": 0}, {"every": None}, {"keep_last": 0}, {"where": ""}):
        with pytest.raises(ckptfs.InvalidArgumentError):
            ckptfs.Mirror(**{"where": "a", **options})
    with pytest.raises(ckptfs.InvalidArgumentError, match="not None"):
        ckptfs.Mirror("a", every=None)
    for options in ({"mirror": "a"}, {"full_every": 0}, {"incremental": "no"}):
        with pytest.raises(ckptfs.InvalidArgumentError):
            plain(tmp_path, **options)
    for root, where in [
        (tmp_path, f"{tmp_path.as_uri()}?commit=marker"),
        (tmp_path, tmp_path / "inside"),
        (tmp_path / "inside", ckptfs.locate(tmp_path)),
        ("memory://mistakes/a", "cache+memory://mistakes/a/b"),
        (bucket.inner / "a", bucket / "a"),
    ]:
        with pytest.raises(ckptfs.InvalidArgumentError, match="one place"):
            plain(root, mirror=ckptfs.Mirror(where))
    (tmp_path / "link").symlink_to(tmp_path / "run")
    for where in (tmp_path / "link", "nosuchscheme://a"):
        with pytest.raises(ckptfs.InvalidArgumentError):
            plain(tmp_path / "run", mirror=ckptfs.Mirror(where)).resume(None)
    with pytest.raises(ckptfs.InvalidArgumentError, match="one place"):
        train(plain(tmp_path / "run", mirror=ckptfs.Mirror(tmp_path / "link")), [1])
    assert "hunter2" not in repr(ckptfs.Mirror("ftp://me:hunter2@127.0.0.1/a"))


def test_with_incremental_the_mirror_uploads_only_what_changed(fast, tmp_path):
    disk = ckptfs.locate(tmp_path / "mirror")
    counted, frozen = CountingStorage(disk.storage), np.arange(1 << 20)
    for step in range(4):
        counted.reset()
        with plain(fast, incremental=True, mirror=ckptfs.Mirror(counted / disk.key, 1, 1)) as run:
            run.resume(None)
            run.save(step, {"frozen": frozen, "w": np.full(9, step)})
    assert counted.bytes_written < frozen.nbytes / 50
    loaded = plain(disk).load(3)
    assert np.array_equal(loaded["frozen"], frozen) and loaded["w"].tolist() == [3] * 9
