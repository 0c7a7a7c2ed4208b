"""The remote backends pass the whole conformance suite."""

import contextlib
import uuid

import pytest

from ckptfs_conformance import ConformanceSuite


@pytest.mark.long
class TestGcs(ConformanceSuite):
    listing_objects = 120

    @pytest.fixture
    def storage(self, gcs_server, gcs_url):
        gcs_server.page_size = 50
        return gcs_url

    @pytest.fixture
    def fault_hook(self, gcs_server):
        @contextlib.contextmanager
        def failing(storage, kind):
            with pytest.MonkeyPatch.context() as patch:
                if kind == "missing_bucket":
                    patch.setattr(gcs_server, "buckets", {})
                else:
                    status = {"denied": "403", "timeout": "408"}[kind]
                    patch.setattr(gcs_server, "fault_for", lambda request: status)
                yield

        return failing


@pytest.mark.soak  # moto takes minutes. CI has the quick run on three real servers.
class TestS3(ConformanceSuite):
    listing_objects = 1010  # Just past one page.

    @pytest.fixture
    def storage(self, s3_url):
        return s3_url


@pytest.mark.long
class TestFsspecLocal(ConformanceSuite):
    listing_objects = 120

    @pytest.fixture
    def storage(self, tmp_path):
        return f"fsspec+file://{tmp_path}"


@pytest.mark.long
class TestFsspecMemory(ConformanceSuite):
    listing_objects = 120

    @pytest.fixture
    def storage(self):
        return f"fsspec+memory://{uuid.uuid4().hex}"
