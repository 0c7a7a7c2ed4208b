"""Every level, through the pytest front, with each kind of value that its fixture may give."""

import uuid

import pytest

import ckptfs
from ckptfs_conformance import ConformanceSuite
from tests.conformance.bases import FiveMethods


class TestLocal(ConformanceSuite):
    listing_objects = 1100

    @pytest.fixture
    def storage(self, tmp_path):
        yield tmp_path
        assert not list(tmp_path.iterdir())


# Most checks repeat TestLocal's, and tests/promises covers this protocol on local disk.
@pytest.mark.soak
class TestLocalWithMarker(ConformanceSuite):
    listing_objects = 120

    @pytest.fixture
    def storage(self, tmp_path):
        return f"{tmp_path.as_uri()}?commit=marker"


# test_fronts.py runs the same checks on memory through the command.
@pytest.mark.soak
class TestMemory(ConformanceSuite):
    @pytest.fixture
    def storage(self):
        return ckptfs.locate(f"memory://{uuid.uuid4().hex}/some/prefix")


class TestFiveMethods(ConformanceSuite):
    listing_objects = 1100

    @pytest.fixture
    def storage(self):
        return FiveMethods()
