"""The core keeps its calls within `Capabilities.concurrency`."""

import threading

import numpy as np
import pytest

import ckptfs
from ckptfs import Capabilities, Parts
from ckptfs._storage import gate
from ckptfs._storage.folder import Folder
from ckptfs._storage.threads import parallel_map
from ckptfs.testing import CountingStorage, SlowStorage
from ckptfs_backends.memory import MemoryStorage
from tests.support.trees import assert_same

LARGE = bytes(1 << 20)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A loaded machine must not pass for a stuck storage."""
    monkeypatch.setattr(gate, "_DEADLOCK_SECONDS", 600)
    monkeypatch.setattr(gate, "_UNLIKELY_DEADLOCK_SECONDS", 600)
    monkeypatch.setattr(gate, "_POLL_SECONDS", 0.01)


def limited(limit, streaming=True):
    storage = CountingStorage(SlowStorage(MemoryStorage(), 0.001))
    storage.capabilities = Capabilities(concurrency=limit, streaming_writes=streaming)
    return storage


def read_in_another_thread(folder, name):
    found = []
    thread = threading.Thread(target=lambda: found.append(folder.read(name)))
    thread.start()
    thread.join()
    return found[0]


@pytest.mark.parametrize("limit", [1, 3])
def test_nested_maps_share_the_limit(limit):
    folder = Folder(limited(limit) / "a")
    folder.map(lambda n: parallel_map(folder.exists, "abcd", 4), range(8))
    assert len(folder.location.storage.log) == 32
    assert folder.location.storage.peak_in_flight <= limit


def test_writes_of_small_objects_may_use_every_place():
    folder, meeting = Folder(limited(3, streaming=False) / "a"), threading.Barrier(3)

    def parts():
        yield LARGE
        meeting.wait(120)

    folder.map(lambda name: folder.write(name, lambda: Parts(parts())), "abc")
    assert folder.location.storage.peak_in_flight == 3


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("limit", [1, 2])
def test_a_copy_and_an_export_within_one_storage_keep_the_limit(limit, streaming):
    storage, tree = limited(limit, streaming), [np.arange(1 << 19) + n for n in range(4)]
    ckptfs.save(storage / "a", tree)
    ckptfs.copy(storage / "a", storage / "b")
    assert_same(ckptfs.load(storage / "b"), tree)
    ckptfs.export(storage / "model", ckptfs.open(storage / "a").tree)
    assert_same(list(ckptfs.load(storage / "model").values()), tree)
    assert storage.peak_in_flight <= limit


@pytest.mark.parametrize("limit", [1, 2])
def test_parts_read_by_other_threads_keep_the_limit(limit):
    folder = Folder(limited(limit) / "a")
    folder.write("source", b"ab")

    def parts():
        return Parts(read_in_another_thread(folder, "source") for _ in range(3))

    parallel_map(lambda name: folder.write(name, parts), "wxyz", 4)
    assert folder.read("z") == b"ababab" and folder.location.storage.peak_in_flight <= limit


def test_parts_that_begin_to_read_late_do_not_deadlock(monkeypatch):
    monkeypatch.setattr(gate, "_DEADLOCK_SECONDS", 0.02)
    folder = Folder(limited(1) / "a")
    folder.write("source", b"ab")

    def parts():
        yield LARGE
        yield from (read_in_another_thread(folder, "source") for _ in range(2))

    folder.write("copy", lambda: Parts(parts()))
    assert folder.read("copy") == LARGE + b"abab"


def test_endless_writes_leave_the_heartbeat_a_place():
    storage, has_beaten = limited(2), threading.Event()
    folder, door = Folder(storage / "a"), gate.gate_of(storage)

    def parts():
        yield LARGE
        assert has_beaten.wait(120)

    calls = [(name, lambda: Parts(parts())) for name in "xy"]
    threads = [threading.Thread(target=folder.write, args=call) for call in calls]
    for thread in threads:
        thread.start()
    while len(door._running) + len(door._waiting) < 2:
        threads[0].join(0.001)
    folder.write("beat", b"")
    assert folder.children() == {"beat"}
    has_beaten.set()
    for thread in threads:
        thread.join()
    assert folder.children() == {"x", "y", "beat"} and storage.peak_in_flight <= 2


def test_with_one_place_the_heartbeat_waits_for_no_large_file():
    storage = limited(1)
    ckptfs.save(storage / "a", np.zeros(40 << 20, np.uint8))
    assert max(entry.size for entry in storage.list_objects()) <= 32 << 20
    assert storage.peak_in_flight == 1


def test_parts_that_write_do_not_deadlock(monkeypatch):
    monkeypatch.setattr(gate, "_UNLIKELY_DEADLOCK_SECONDS", 0.02)
    folder = Folder(limited(1) / "a")

    def parts():
        yield LARGE
        folder.write("progress", b"")

    folder.write("data", lambda: Parts(parts()))
    assert folder.children() == {"data", "progress"}


def test_the_heartbeat_goes_ahead_of_waiting_writes():
    storage = limited(1)
    folder, door = Folder(storage / "a"), gate.gate_of(storage)
    calls = [("data", lambda: Parts([b""])), ("beat", b"")]
    threads = [threading.Thread(target=folder.write, args=call) for call in calls]
    with door.place(gate.Kind.STREAM):
        for count, thread in enumerate(threads, 1):
            thread.start()
            while len(door._waiting) < count:
                thread.join(0.001)
    for thread in threads:
        thread.join()
    assert [call.key for call in storage.log] == ["a/beat", "a/data"]


def test_a_failed_call_gives_its_place_back():
    folder = Folder(limited(1) / "a")
    with pytest.raises(ckptfs.NotFoundError) as kept_alive:
        folder.read("missing")
    folder.write("source", b"ab")
    assert read_in_another_thread(folder, "source") == b"ab" and "missing" in str(kept_alive.value)
