"""Locations on the remote backends after pickle and fork, and the memory that transfers take."""

import pickle
import subprocess
import sys
import tracemalloc

import pytest

import ckptfs
from ckptfs import Parts
from tests.support.gcs_server import GcsServer

# In a process of its own, since forking one that has loaded JAX is not safe.
FORKING = """
import os, signal, sys, ckptfs

place = ckptfs.locate(sys.argv[1])
inherited = place.storage

def use(generations):
    assert place.storage.read(place.key + "/a") == b"x"
    if generations and (child := os.fork()) == 0:
        signal.alarm(60)
        if not place.storage.capabilities.read_only:
            place.storage.write(f"{place.key}/{generations}", ckptfs.Parts([bytes(9 << 20)]))
        if sys.argv[1].startswith(("gs:", "s3:")):
            assert inherited.read(place.key + "/a") == b"x"
        use(generations - 1)
        place.storage.close()
        sys.exit()
    elif generations:
        assert os.waitpid(child, 0)[1] == 0
        assert place.storage.read(place.key + "/a") == b"x"

use(2)
"""


@pytest.fixture(params=["gcs_url", "s3_url", "fsspec", "http"])
def url(request, tmp_path):
    """A place that holds the object "a"."""
    if request.param.endswith("_url"):
        url = request.getfixturevalue(request.param)
    else:
        url = f"fsspec+file://{tmp_path}/place"
    place = ckptfs.locate(url)
    place.storage.write(f"{place.key}/a", Parts([b"x"]))
    place.storage.close()
    if request.param == "http":
        return f"{request.getfixturevalue('file_server').endpoint}/place"
    return url


def test_pickle(url):
    place = ckptfs.locate(url) / "a"
    copy = pickle.loads(pickle.dumps(place))
    assert copy == place
    assert copy.storage.read(copy.key) == b"x"
    copy.storage.close()


@pytest.mark.parametrize("url", ["gcs_url", "s3_url"], indirect=True)
def test_a_storage_itself_can_be_pickled(url):
    place = ckptfs.locate(url) / "a"
    assert place.storage.read(place.key) == b"x"
    for storage in (pickle.loads(pickle.dumps(place.storage)), place.storage):
        assert storage.read(place.key) == b"x"
        storage.close()


def test_fork(url):
    result = subprocess.run([sys.executable, "-c", FORKING, url], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    place = ckptfs.locate(url)
    assert place.storage.capabilities.read_only or place.storage.size(f"{place.key}/1") == 9 << 20
    place.storage.close()


@pytest.fixture
def gcs_process_url(pytestconfig):
    """The server's own buffers must not count."""
    command = [sys.executable, "-m", GcsServer.__module__]
    options = {"cwd": pytestconfig.rootpath, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        yield f"gs://bucket/a?endpoint={process.stdout.readline().strip()}"
        process.kill()


@pytest.mark.parametrize("server", ["gcs_process_url", "s3_url"])
def test_a_transfer_holds_little_more_than_a_chunk(request, server):
    place = ckptfs.locate(request.getfixturevalue(server))
    storage, part, target = place.storage, bytes(4 << 20), memoryview(bytearray(32 << 20))
    storage.write(place.key, Parts([b"connected"]))
    tracemalloc.start()
    try:
        storage.write(place.key, Parts(part for _ in range(8)))
        writing = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        storage.read_into(place.key, [target])
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        storage.close()
    assert writing < 11 << 20
    assert reading < 3 << 20
