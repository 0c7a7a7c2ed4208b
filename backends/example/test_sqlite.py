import pytest

from ckptfs_conformance import ConformanceSuite


class TestSqlite(ConformanceSuite):
    listing_objects = 1100  # SQLite has no pages to get wrong, and syncs each write.

    @pytest.fixture
    def storage(self, tmp_path):
        return f"sqlite://{tmp_path}/checkpoints.db"

    @pytest.fixture
    def missing_url(self, tmp_path):
        return f"sqlite://{tmp_path}/no/such/folder/checkpoints.db"
