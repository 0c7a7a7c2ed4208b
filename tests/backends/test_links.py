"""A link is removed as a link, on every backend that can show one."""

import os

import pytest

import ckptfs

LINKS = {"folder": "outside", "file": "outside/file", "dangling": "none", "loop": "run/loop"}


@pytest.fixture(params=["file", "fsspec+file"])
def place(request, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_bytes(b"precious")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/plain").write_bytes(b"x")
    for name, target in LINKS.items():
        (tmp_path / "run" / name).symlink_to(tmp_path / target)
    place = ckptfs.locate(f"{request.param}://{tmp_path}/run")
    yield place
    place.storage.close()
    assert os.listdir(tmp_path / "outside") == ["file"]
    assert (tmp_path / "outside/file").read_bytes() == b"precious"


def test_only_the_last_segment_counts(place):
    names = [*LINKS, "plain", "plain/below", "missing", "missing/below", "folder/file"]
    assert [name for name in names if place.storage.is_link((place / name).key)] == list(LINKS)
    assert not place.storage.is_link(place.key)


def test_a_linked_folder_shows_and_is_read_but_no_listing_enters_it(place):
    def listed(where):
        entries = where.storage.list_objects(where.key)
        return {entry.key.removeprefix(f"{place.key}/"): entry.size for entry in entries}

    assert sorted(place.storage.children(place.key)) == ["file", "folder/", "plain"]
    assert listed(place) == {"file": 8, "plain": 1}
    assert listed(place / "folder") == {"folder/file": 8}
    assert place.storage.read((place / "folder/file").key) == b"precious"


@pytest.mark.parametrize("call", ["delete", "delete_tree"])
def test_deleting_a_link_removes_the_link(place, tmp_path, call):
    for name in LINKS:
        getattr(place.storage, call)((place / name).key)
    assert os.listdir(tmp_path / "run") == ["plain"]


def test_deleting_a_folder_removes_its_links(place, tmp_path):
    (tmp_path / "run/deep").mkdir()
    (tmp_path / "run/deep/link").symlink_to(tmp_path / "outside")
    place.storage.delete_tree(place.key)
    assert not os.path.lexists(tmp_path / "run")
