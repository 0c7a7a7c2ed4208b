"""SIGTERM in real processes."""

import textwrap

import pytest

from ckptfs import CheckpointManager
from tests.support.processes import run_python

HEAD = """
import multiprocessing, os, signal, sys, threading, time, ckptfs
from ckptfs.testing import FaultyStorage
root = ckptfs.locate(sys.argv[1])
def manager(name, **options): return ckptfs.CheckpointManager(root / name, None, **options)
def terminate(): os.kill(os.getpid(), signal.SIGTERM)
"""


def job(script, root, code):
    return run_python(HEAD + textwrap.dedent(script), root, code=code)


def steps(root, *names):
    return [CheckpointManager(root / name).steps() for name in names]


@pytest.mark.parametrize(("when", "step"), [("before", 20), ("between", 21), ("after", 21)])
def test_every_manager_in_the_loop_saves_one_step_and_a_rare_one_delays_nobody(
    tmp_path, when, step
):
    script = f"""
        with manager("a") as a, manager("b") as b, manager("best") as best, manager("read"):
            for step in range(99):
                print(step)
                at = lambda moment: (step, moment) == (20, {when!r}) and terminate()
                at("before"); a.save(step, step); at("between")
                if b.should_save(step): b.save(step, step)
                if step in (3, 19): best.save(step, step, force=True)
                at("after")
    """
    result = job(script, tmp_path, 143)
    assert steps(tmp_path, "a", "b", "best") == [[step], [step], [3, 19]]
    assert result.stdout.split()[-1] == str(step) and "SIGTERM reached" in result.stderr


@pytest.mark.parametrize(("fails", "code", "saved"), [("0", 143, [6]), ("6", 1, [0])])
def test_a_failure_is_never_quiet_and_cancels_no_later_save(tmp_path, fails, code, saved):
    script = f"""
        go = threading.Event()
        def fails(_, call):
            return call.method == "rename_tree" and go.wait() and "/{fails}." in call.key
        broken = FaultyStorage(root.storage, fails, error=ckptfs.StorageError) / root.key
        with ckptfs.CheckpointManager(broken / "a", 1000) as a, manager("b") as b:
            for step in range(99):
                a.save(step, step), b.save(step, step)
                if step == 5: terminate(), go.set()
    """
    assert "injected" in job(script, tmp_path, code).stderr
    assert steps(tmp_path, "a", "b") == [saved, [6]]


def test_forked_workers_die_and_an_earlier_handler_is_told_last(tmp_path):
    script = """
        def rest(started): started.set(), time.sleep(200)
        with manager("a") as a:
            a.save(0, 0)
            context = multiprocessing.get_context("fork")
            worker = context.Process(target=rest, args=[started := context.Event()])
            worker.start(), started.wait(), worker.terminate(), worker.join(100)
            assert worker.exitcode == -signal.SIGTERM
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(40 + len(a.steps())))
        a.save(1, 1), terminate(), a.save(2, 2)
    """
    job(script, tmp_path, 41)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_manager_in_another_thread_saves_or_says_that_it_cannot(tmp_path, is_prepared):
    script = f"""
        a = manager("a")
        if {is_prepared}: a.should_save(0)
        def train():
            for step in range(99999):
                a.save(step, step), time.sleep(0.01)
                if step == 3: terminate()
        thread = threading.Thread(target=train)
        thread.start(), thread.join()
    """
    result = job(script, tmp_path, 143 if is_prepared else -15)
    assert len(steps(tmp_path, "a")[0]) == is_prepared
    assert ("without a save" in result.stderr) != is_prepared
