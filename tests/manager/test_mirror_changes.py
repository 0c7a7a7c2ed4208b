"""What a mirror makes of deletions, rewinds, overwrites and later metrics."""

import contextlib
import shutil
import threading
import time

import pytest

import ckptfs
from ckptfs import utils
from tests.manager.mirrors import plain, resumed, spoil, train
from tests.promises.control import frozen_at
from tests.support.trees import version, which_version

pytestmark = pytest.mark.usefixtures("no_clocks")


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


def elsewhere_after(bucket, tmp_path, steps, rewind=None):
    """The run goes on through other fast storage."""
    run = plain(tmp_path / "elsewhere", mirror=ckptfs.Mirror(bucket / "run"))
    run.resume(None)
    if rewind is not None:
        run.rewind(rewind)
    train(run, steps, offset=10)
    return bucket.versions()


@pytest.mark.parametrize("name", ["rewind", "delete"])
@pytest.mark.parametrize("rewind", [None, 1])
def test_a_replaced_job_leaves_no_note_for_a_later_one(manager, bucket, tmp_path, name, rewind):
    old = train(manager(), [1, 2, 3])
    expected = elsewhere_after(bucket, tmp_path, [2, 3] if rewind else [4], rewind)
    CHANGES[name][0](old)
    old.close()
    with pytest.raises(ckptfs.SupersededError):
        old.rewind(0)
    with contextlib.suppress(ckptfs.SupersededError), manager() as run:
        run.resume(None)
    assert bucket.versions() == expected


@pytest.mark.parametrize("step", [1, 2])
def test_a_rewind_takes_no_step_that_its_job_never_saw(manager, bucket, tmp_path, caplog, step):
    train(manager(), [1, 2])
    expected = elsewhere_after(bucket, tmp_path, [3, 4])
    bucket.is_away = True
    with manager() as run:
        with pytest.warns(UserWarning, match="cannot reach"):
            assert resumed(run) == (3, 2)
        run.rewind(step)
        bucket.is_away = False
    assert bucket.versions() == expected and f"rewind({step}) is not carried out" in caplog.text
    run.rewind(step)
    run.close()
    assert bucket.run().steps() == [1, 2][:step]


def test_a_rewind_in_an_outage_covers_the_steps_given_up_before(manager, bucket, fast):
    train(manager(), [1, 2, 3, 4])
    for change in (lambda run: run.delete(4), lambda run: run.rewind(2), lambda run: run.rewind(1)):
        with plain(fast) as run:
            change(run)
    with manager() as run:
        assert resumed(run) == (2, 1)
    assert bucket.versions() == {1: 1}


def test_a_step_resumed_in_an_outage_is_checked_against_rewinds_later(manager, bucket, tmp_path):
    train(manager(), [1, 2, 3])
    expected = elsewhere_after(bucket, tmp_path, [2], rewind=1)
    bucket.is_away, run = True, manager()
    with pytest.warns(UserWarning, match="cannot reach"):
        assert resumed(run) == (4, 3)
    run.save(4, version(4))
    bucket.is_away = False
    run.close()
    with pytest.raises(ckptfs.SupersededError, match=r"rewind\(1\)"):
        run.save(5, version(5))
    assert bucket.versions() == expected


@pytest.mark.parametrize("name", CHANGES)
def test_another_close_catches_up(manager, bucket, caplog, name):
    change, expected = CHANGES[name]
    run, bucket.is_away = train(manager(), [1, 2, 3]), True
    change(run)
    for tries in (1, 2):
        run.close()
        assert caplog.text.count("NOT UP TO DATE") == tries
    bucket.is_away = False
    run.close()
    assert bucket.versions() == expected


def test_a_step_that_only_the_mirror_has_can_be_overwritten(manager, bucket):
    with train(manager(keep_last=1), [1, 2, 3]) as run:
        with pytest.raises(ckptfs.InvalidArgumentError, match="already at step 3"):
            run.save(0, version(7), overwrite=True)
        run.save(1, version(7), overwrite=True)
    assert bucket.versions() == {1: 7, 2: 2, 3: 3}


@pytest.mark.parametrize("change", [lambda run: run.rewind(1), lambda run: run.delete(2)])
def test_a_copy_of_a_step_that_was_given_up_pushes_no_other_out(manager, bucket, fast, change):
    def hold_the_marker(call, proceed):
        if call.method == "write" and call.key == "run/2/commit_success.txt":
            is_held.set()
            assert may_go_on.wait(120)
        return proceed()

    is_held, may_go_on = threading.Event(), threading.Event()
    with train(manager(keep_there=1, keep_last=1), [1]) as run:
        bucket.intercept = hold_the_marker
        run.save(2, version(2))
        assert is_held.wait(120)
        run.wait()
        change(run)
        may_go_on.set()
    assert bucket.versions() == {1: 1} and plain(fast).steps() == []


def test_a_step_is_not_listed_while_the_mirror_lets_it_expire(manager, bucket):
    def look(call, proceed):
        if call.method == "delete" and call.key.startswith("run/1/"):
            run.wait()
            listed.update(run.steps())
            has_looked.set()
        return proceed()

    listed, has_looked = set(), threading.Event()
    with train(manager(keep_there=1, keep_last=1), [1]) as run:
        bucket.intercept = look
        run.save(2, version(2))
        assert has_looked.wait(120)
    assert listed == {2}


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


@pytest.mark.parametrize(("saved", "only", "expected"), [([1, 2, 3], 2, 3), ([2, 4, 5], 4, 2)])
def test_another_step_is_mirrored_before_the_only_one_goes(manager, bucket, saved, only, expected):
    train(manager(2, 1), saved)
    counts = []
    with manager(2, 1, on_event=lambda _: counts.append(len(bucket.run().steps()))) as run:
        run.delete(only)
    assert bucket.versions() == {expected: expected} and min(counts) == 1


def test_a_deletion_makes_no_step_due_while_the_mirror_has_another(manager, bucket):
    with train(manager(every=2), [2, 4, 5]) as run:
        run.delete(4)
    assert bucket.versions() == {2: 2}


@pytest.mark.parametrize("remedy", ["steps", "note"])
@pytest.mark.parametrize("later", [[], [2, 3]])
def test_stale_fast_storage_does_not_undo_a_rewind(manager, bucket, fast, tmp_path, later, remedy):
    train(manager(), [1, 2, 3])
    with plain(tmp_path / "elsewhere", mirror=ckptfs.Mirror(bucket / "run")) as elsewhere:
        elsewhere.rewind(1)
        elsewhere.resume(None)
        train(elsewhere, later, offset=10)
    expected = {1: 1} | {step: step + 10 for step in later}
    with pytest.raises(ckptfs.SupersededError, match=r"rewind\(1\)") as refusal, manager() as run:
        run.resume(None)
    assert bucket.versions() == expected and plain(fast).steps() == [1, 2, 3]
    if remedy == "steps":
        assert f"the steps after 1 from {fast}" in str(refusal.value)
        shutil.rmtree(fast / "2"), shutil.rmtree(fast / "3")
    else:
        bucket.delete(str(refusal.value).rpartition("remove Bucket:")[2])
    with manager() as run:
        newest = (max(expected) + 1, expected[max(expected)])
        assert resumed(run) == (newest if remedy == "steps" else (4, 3))


def test_a_rewind_outlasts_the_fast_storage_once_the_mirror_has_heard(manager, bucket, fast):
    train(manager(), [1, 2])
    utils.lock(bucket / "run/2")  # Which leaves the mirror as a kill before the deletion would.
    with manager() as run:
        run.rewind(1)
    utils.unlock(bucket / "run/2")
    shutil.rmtree(fast)
    with manager() as run:
        with pytest.raises(ckptfs.SupersededError, match=r"call rewind\(1\) again"):
            run.resume(None)
        run.rewind(1)
        assert resumed(run) == (2, 1)


@pytest.mark.parametrize("ahead", ["trainer", "rewinder"])
def test_steps_saved_after_a_rewind_stand_whatever_the_clocks_say(manager, ahead):
    def clock(job):
        return frozen_at(time.time() + 3600) if job == ahead else contextlib.nullcontext()

    with clock("trainer"), manager() as run:
        run.resume(None)
        train(run, [1, 2])
    with clock("rewinder"), manager() as run:
        run.rewind(1)
    for step in (2, 3):
        with manager() as run:
            assert resumed(run) == (step, 1 if step == 2 else 12)
            train(run, [step], offset=10)
