"""What the core does around each call to a backend, and the public wrappers."""

import random
import threading
import types

import numpy as np
import pytest

import ckptfs
from ckptfs import Parts, testing
from ckptfs._storage import retry
from ckptfs._storage.threads import parallel_map
from tests.support.backends import FiveMethods, put
from tests.support.trees import assert_same


@pytest.fixture
def naps(monkeypatch):
    """Time that passes only by sleeping."""
    taken = []
    clock = types.SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(testing, "time", clock)
    return taken


def unavailable():
    raise ckptfs.TransientError("unavailable")


def test_retries_back_off_with_jitter_and_end(naps, monkeypatch):
    monkeypatch.setenv("CKPTFS_RETRY_SECONDS", "100")
    state = random.getstate()
    with pytest.raises(ckptfs.TransientError, match=r"unavailable \(gave up after"):
        ckptfs.retry(unavailable)
    assert sum(naps) == pytest.approx(100) and naps[:9] == sorted(naps[:9]) and max(naps) <= 8
    assert len(set(naps)) == len(naps) < 40 and random.getstate() == state


def test_a_write_that_fails_midway_gets_fresh_parts(naps):
    class Flaky(FiveMethods):
        failed = set()  # noqa: RUF012

        def write(self, key, parts, **options):
            if key not in self.failed:
                self.failed.add(key)
                next(iter(parts))
                unavailable()
            super().write(key, parts, **options)

    where, tree = Flaky() / "a", [np.arange(1 << 20), np.ones(3)]
    ckptfs.save(where, tree)
    assert_same(ckptfs.load(where), tree)


@pytest.mark.parametrize("error", [KeyError, FileNotFoundError, TimeoutError])
def test_a_backends_own_exception_is_typed_but_never_absence(error):
    storage = testing.FaultyStorage(FiveMethods(), lambda *_: True, error=error)
    with pytest.raises(ckptfs.StorageError, match=error.__name__) as raised:
        ckptfs.load(storage / "a")
    assert type(raised.value) is ckptfs.StorageError and storage.faults == 1


def test_errors_match_the_built_in_ones():
    assert issubclass(ckptfs.NotFoundError, FileNotFoundError)
    assert issubclass(ckptfs.PermissionDeniedError, PermissionError)
    for name in ckptfs.__all__:
        if name.endswith("Error"):
            error = getattr(ckptfs, name)("just a message")
            assert isinstance(error, ckptfs.CkptfsError) and str(error) == "just a message"


def test_parts_are_single_use():
    parts = Parts([b"ab", b"", memoryview(b"c")])
    assert (parts.nbytes, b"".join(parts), Parts(iter([])).nbytes) == (3, b"abc", None)
    with pytest.raises(ckptfs.InvalidArgumentError):
        iter(parts)


def test_parallel_map_keeps_order_and_stops_at_a_failure():
    meeting = threading.Barrier(4)
    assert parallel_map(lambda n: (meeting.wait(60), n)[1], range(8), 4) == list(range(8))
    started = []

    def fail(number):
        started.append(number)
        raise ValueError(number)

    with pytest.raises(ValueError):
        parallel_map(fail, range(100), 4)
    assert len(started) <= 4


@pytest.mark.parametrize("after", [False, True])
def test_a_fault_comes_before_or_after_the_effect(after):
    inner = FiveMethods()
    storage = testing.FaultyStorage(inner, lambda index, call: index == 1, after=after)
    put(storage / "a", b"")
    with pytest.raises(ckptfs.TransientError):
        put(storage / "b", b"")
    assert ("b" in inner.objects, storage.faults) == (after, 1)


def test_latency_bandwidth_and_counts(naps):
    storage = testing.CountingStorage(testing.SlowStorage(FiveMethods(), 0.5, bandwidth=2))
    put(storage / "a/b", b"1234")
    storage.read_into("a/b", [memoryview(bytearray(2))], 1)
    storage.delete_tree("a")
    assert storage.calls == {"write": 1, "read": 1, "list_objects": 1, "delete": 1}
    assert (storage.bytes_written, storage.bytes_read, sum(naps)) == (4, 2, 4 * 0.5 + 6 / 2)
    assert (storage.in_sequence, storage.peak_in_flight) == (4, 1)
