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


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A loaded machine must not pass for a stuck storage."""
    monkeypatch.setattr(gate, "_DEADLOCK_SECONDS", 600)
    monkeypatch.setattr(gate, "_STARVATION_SECONDS", 600)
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


def test_writes_may_use_every_place():
    folder, meeting = Folder(limited(3) / "a"), threading.Barrier(3)

    def parts():
        yield b"first"
        meeting.wait(120)

    folder.map(lambda name: folder.write(name, lambda: Parts(parts())), "abc")
    assert folder.location.storage.peak_in_flight == 3


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("limit", [1, 2])
def test_a_copy_within_one_storage_keeps_the_limit(limit, streaming):
    storage, tree = limited(limit, streaming), [np.arange(1 << 19) + n for n in range(4)]
    ckptfs.save(storage / "a", tree)
    ckptfs.copy(storage / "a", storage / "b")
    assert_same(ckptfs.load(storage / "b"), tree)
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
        yield b"header"
        yield from (read_in_another_thread(folder, "source") for _ in range(2))

    folder.write("copy", lambda: Parts(parts()))
    assert folder.read("copy") == b"headerabab"


def test_an_endless_write_does_not_starve_the_heartbeat(monkeypatch):
    monkeypatch.setattr(gate, "_STARVATION_SECONDS", 0.05)
    folder = Folder(limited(1) / "a")
    heart = threading.Thread(target=folder.write, args=("beat", b""))

    def parts():
        yield b""
        heart.start()
        heart.join(120)
        assert not heart.is_alive()

    folder.write("data", lambda: Parts(parts()))
    assert folder.children() == {"data", "beat"}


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
