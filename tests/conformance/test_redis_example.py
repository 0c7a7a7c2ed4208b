"""backends/example-redis against a real redis-server."""

import contextlib
import pkgutil
import shutil
import socket
import subprocess
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
import redis

import ckptfs
from ckptfs_conformance import ConformanceSuite
from ckptfs_conformance.cli import main
from tests.support.ports import free_port

pytestmark = pytest.mark.servers

PACKAGE = Path(__file__).parents[2] / "backends" / "example-redis"
PASSWORD = "open-sesame"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    program = shutil.which("redis-server") or pytest.skip("redis-server is not on the PATH")
    port = free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    command += ["--requirepass", PASSWORD, "--dir", tmp_path_factory.mktemp("redis")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while not _listens(port):
                assert server.poll() is None, "redis-server did not start"
                time.sleep(0.02)
            yield port
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def url(port, monkeypatch):
    """Registers what the package's entry point names, without installing it."""
    monkeypatch.syspath_prepend(PACKAGE)
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    ((scheme, backend),) = project["entry-points"]["ckptfs.backends"].items()
    ckptfs.register_backend(scheme, pkgutil.resolve_name(backend))
    return f"{scheme}://:{PASSWORD}@127.0.0.1:{port}"


class TestRedis(ConformanceSuite):
    listing_objects = 1100

    @pytest.fixture
    def storage(self, url):
        return f"{url}?db=1"

    @pytest.fixture
    def denied_url(self, url):
        return url.replace(PASSWORD, "wrong")

    @pytest.fixture
    def missing_url(self, url):
        return f"{url}?db=99"


def test_saves_a_tree_larger_than_an_object(url):
    tree = {"w": np.arange(10 << 20, dtype=np.float32), "step": 7}
    ckptfs.save(f"{url}/runs/a?db=2", tree)
    np.testing.assert_array_equal(ckptfs.load(f"{url}/runs/a?db=2")["w"], tree["w"])
    with pytest.raises(ckptfs.NotFoundError) as caught:
        ckptfs.load(f"{url}/runs/a?db=3")
    assert PASSWORD not in str(caught.value)


def test_suite_catches_a_server_that_evicts(url, port, capsys):
    arguments = [f"{url}?db=4", "--thorough", "--volume", "0.05", "-k", "many_bytes"]
    with contextlib.closing(redis.Redis("127.0.0.1", port, password=PASSWORD)) as client:
        client.flushall()
        client.config_set("maxmemory", "40mb")
        try:
            assert main(arguments) == 0
            client.config_set("maxmemory-policy", "allkeys-lru")
            assert main(arguments) == 1
        finally:
            client.config_set("maxmemory", 0)
    output = capsys.readouterr().out
    assert "gave no object" in output and PASSWORD not in output
