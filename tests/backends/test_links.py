"""A link is removed as a link, on every backend that can show one."""

import contextlib
import os

import pytest

import ckptfs
from tests.support import file_services

LINKS = {"folder": "outside", "file": "outside/file", "dangling": "none", "loop": "run/loop"}
SERVERS = [pytest.param(name, marks=pytest.mark.servers) for name in ("openssh", "rclone_sftp")]


@pytest.fixture(params=["file", "fsspec+file", "pyftpdlib", *SERVERS])
def place(request, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_bytes(b"precious")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/plain").write_bytes(b"x")
    for name, target in LINKS.items():
        (tmp_path / "run" / name).symlink_to(f"../{target}")
    (tmp_path / "run/deep").mkdir()
    (tmp_path / "run/deep/link").symlink_to("../../outside")
    with contextlib.ExitStack() as stack:
        url = f"{request.param}://{tmp_path}/run"
        if not request.param.endswith("file"):
            url = stack.enter_context(getattr(file_services, request.param)(tmp_path)).url("run")
        place = ckptfs.locate(url)
        stack.callback(place.storage.close)
        yield place
    assert os.listdir(tmp_path / "outside") == ["file"]
    assert (tmp_path / "outside/file").read_bytes() == b"precious"


def test_only_the_last_segment_counts(place):
    names = [*LINKS, "plain", "plain/below", "missing", "missing/below", "folder/file"]
    assert [name for name in names if place.storage.is_link((place / name).key)] == list(LINKS)
    assert not place.storage.is_link(place.key)


def test_a_linked_folder_shows_and_is_read_but_no_listing_enters_it(place, request):
    if "rclone" in request.node.name:
        pytest.skip("rclone's server shows links but follows none")

    def listed(where):
        entries = where.storage.list_objects(where.key)
        return {entry.key.removeprefix(f"{place.key}/"): entry.size for entry in entries}

    assert set(place.storage.children(place.key)) - {"deep/"} == {"file", "folder/", "plain"}
    assert listed(place) == {"file": 8, "plain": 1}
    assert listed(place / "folder") == {"folder/file": 8}
    assert place.storage.read((place / "folder/file").key) == b"precious"


@pytest.mark.parametrize("call", ["delete", "delete_tree"])
def test_deleting_a_link_removes_the_link(place, tmp_path, call):
    for name in LINKS:
        getattr(place.storage, call)((place / name).key)
    assert sorted(os.listdir(tmp_path / "run")) == ["deep", "plain"]


def test_deleting_a_folder_removes_its_links(place, tmp_path):
    place.storage.delete_tree(place.key)
    assert not os.path.lexists(tmp_path / "run")
