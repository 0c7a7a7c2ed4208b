import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import ckptfs
from ckptfs import Capabilities, StorageError
from ckptfs.testing import CountingStorage, FaultyStorage, SlowStorage
from tests.conformance.bases import FiveMethods, ReadOnly
from tests.conformance.legal import Unlistable

SMALL = "--volume", "4MB", "--time", "100s"


def serve(storage):
    opener = type("Opener", (FiveMethods,), {"from_url": lambda url: storage / url.path})
    ckptfs.register_backend("benched", opener)
    return "benched://host/place"


@pytest.mark.parametrize("form", ["{}", "cache+file://{}?cache_dir={}"])
def test_prints_every_table_and_leaves_a_folder_as_it_was(cli, form, tmp_path, tmp_path_factory):
    (tmp_path / "mine").write_text("mine")
    url = form.format(tmp_path / "new/folder", tmp_path_factory.mktemp("cache"))
    output = cli("bench", url, *SMALL)
    for title in "Latency", "by object size", "by concurrency", "A checkpoint of":
        assert title in output.out
    (code,) = (line for line in output.lines if line.startswith("capabilities = "))
    claimed = eval(code.partition("= ")[2])
    assert claimed.exclusive_create and claimed.concurrency in (1, 2, 4, 8, 16, 32, 64)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("volume", [1_000_000, 30_000_000])
def test_keeps_to_its_volume_and_its_prefix(cli, volume):
    counted = CountingStorage(FiveMethods())
    counted.inner.objects["place/mine"] = b"mine"
    report = cli("bench", serve(counted), "--volume", volume, "--time", "100s", "--json").json
    assert volume / 2 < report["used"]["bytes"] <= counted.bytes_read + counted.bytes_written
    assert counted.bytes_read + counted.bytes_written <= volume
    changes = [call.key for call in counted.log if call.method in ("write", "delete")]
    assert all(key.startswith("place/ckptfs-bench-") for key in changes)
    assert counted.inner.objects == {"place/mine": b"mine"}
    assert [row["concurrency"] for row in report["by_concurrency"]] == [1, 2, 4, 8, 16, 32, 64]
    assert report["checkpoint"]["save_seconds"] > 0


def test_leaves_out_what_does_not_fit_the_time(cli):
    slow = CountingStorage(SlowStorage(FiveMethods(), latency=0.05, bandwidth=100_000))
    report = cli("bench", serve(slow), "--time", "1s", "--json").json
    assert slow.bytes_written < 200_000 and report["checkpoint"] is None
    assert sum("did not fit" in note for note in report["notes"]) == 3


def test_suggests_as_much_concurrency_as_the_storage_has_lanes(cli):
    class FourLanes(FiveMethods):
        lanes = threading.Semaphore(4)

        def put(self, key, data, if_absent=False):
            with self.lanes:
                time.sleep(0.01)
            super().put(key, data, if_absent)

    report = cli("bench", serve(FourLanes()), *SMALL, "--json").json
    assert report["capabilities"]["concurrency"] >= 4


def test_suggests_a_size_limit_when_a_large_object_is_refused(cli):
    class SmallPackets(FiveMethods):
        def put(self, key, data, if_absent=False):
            if len(data) > 100_000:
                raise StorageError("packet too large")
            super().put(key, data, if_absent)

    report = cli("bench", serve(SmallPackets()), "--volume", "20MB", "--json").json
    assert report["capabilities"]["max_object_bytes"] == 64_000
    assert "packet too large" in report["notes"][0]


@pytest.mark.parametrize("claims", [Unlistable.capabilities, Capabilities(max_object_bytes=200)])
def test_measures_a_storage_that_cannot_hold_a_checkpoint(cli, claims):
    storage = FiveMethods() if claims.listable else Unlistable()
    storage.capabilities = claims
    report = cli("bench", serve(storage), "--volume", "1MB", "--json").json
    assert report["by_concurrency"] and report["checkpoint"] is None and not storage.objects


@pytest.mark.parametrize("write", [3, 150, 400])
def test_failure_leaves_nothing(cli, write):
    writes = iter(range(10_000))

    def when(index, call):
        return call.method == "write" and next(writes) == write

    faulty = FaultyStorage(FiveMethods(), when, error=RuntimeError, after=True)
    assert "injected" in cli("bench", serve(faulty), *SMALL, code=5).err
    assert not faulty.inner.objects


@pytest.mark.parametrize("key_part", ["small-", "-16/", "checkpoint"])
def test_repeated_ctrl_c_leaves_nothing(cli, key_part):
    class Interrupting(FiveMethods):
        def put(self, key, data, if_absent=False):
            if key_part in key:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.02)  # The write lands after the signal.
            super().put(key, data, if_absent)

    storage, before = Interrupting(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        cli("bench", serve(storage), *SMALL, code=130)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert not storage.objects


def test_terminated_process_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "ckptfs", "bench", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not os.listdir(tmp_path):
            time.sleep(0.001)
        process.terminate()
    assert (process.returncode, os.listdir(tmp_path)) == (130, [])


def test_refusals(cli, tmp_path):
    assert "read-only" in cli("bench", serve(ReadOnly()), code=5).err
    assert "--volume" in cli("bench", tmp_path, "--volume", "1kB", code=2).err
    assert "--time" in cli("bench", tmp_path, "--time", "0", code=2).err
