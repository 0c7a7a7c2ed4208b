"""Each built-in layer passes the conformance suite over local disk, memory and GCS."""

import uuid

import pytest

import ckptfs
from ckptfs_backends.layers import _versions
from ckptfs_conformance import ConformanceSuite


def layered(layers, url, folder):
    options = {
        "cache_dir": str(folder / "cache"),
        "encrypt_key": "5a" * 32,
        "throttle_bandwidth": "10GB",
        "throttle_requests": 100_000,
    }
    names = layers.split("+")
    own = {name: value for name, value in options.items() if name.partition("_")[0] in names}
    return ckptfs.locate(f"{layers}+{url}", **own)


@pytest.mark.long
class TestStack(ConformanceSuite):
    level = "checkpoint"
    listing_objects = 120

    @pytest.fixture
    def storage(self, tmp_path, monkeypatch):
        # Memory's times are exact, so there is no tick to wait out after each write.
        monkeypatch.setattr(_versions, "_FINE_TICK_SECONDS", 0)
        return layered("throttle+encrypt+cache", f"memory://{uuid.uuid4().hex}/a", tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("backend", ["local", "memory", "gcs"])
@pytest.mark.parametrize("layer", ["cache", "encrypt", "throttle"])
class TestEach(ConformanceSuite):
    listing_objects = 120

    @pytest.fixture
    def storage(self, layer, backend, tmp_path, request):
        if backend == "gcs":
            url = request.getfixturevalue("gcs_url")
        else:
            url = f"{tmp_path.as_uri()}/a" if backend == "local" else f"memory://{uuid.uuid4().hex}"
        location = layered(layer, url, tmp_path)
        yield location
        location.storage.close()
