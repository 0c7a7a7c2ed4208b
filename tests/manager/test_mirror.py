"""Copying a run's due steps to a mirror that may be slow or away."""

import shutil
import threading

import numpy as np
import pytest

import ckptfs
from ckptfs._storage.retry import wait_until
from ckptfs.testing import CountingStorage
from tests.manager.mirrors import plain, resumed, spoil, train
from tests.support.trees import version, which_version

pytestmark = pytest.mark.usefixtures("no_clocks")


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


def test_a_damaged_step_is_not_mirrored(manager, bucket, fast, caplog):
    train(plain(fast), [2, 4, 5])
    spoil(fast / "4")
    with manager(every=2) as run:
        run.resume(None)
    assert bucket.versions() == {2: 2} and "damaged, and was not mirrored" in caplog.text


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


def test_saves_that_are_never_due_are_pointed_out(manager, caplog):
    train(manager(every=10), [1, 2, 3, 4, 10, 11, 25])
    assert not caplog.text
    train(manager(every=10), [31, 43, 57, 69])
    assert caplog.text.count("none is a multiple of every=10") == 1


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
