"""A location's pathlib methods give pathlib's answers, on every kind of storage."""

import ntpath
import os
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest

import ckptfs
from ckptfs._storage import url
from ckptfs.testing import FaultyStorage
from tests.support.backends import FiveMethods

NAMES = ["a.txt", ".hidden", "b/a.txt", "b/c/[d].json", "bb/e.txt"]
PATTERNS = ["*", "*.txt", "b/*", "*/a.txt", "**/*.txt", "**", "b/**/*", "*/", "b?/[de].*", "no/*"]


def fill(top):
    for name in ("b/c", "bb", "empty"):
        (top / name).mkdir(parents=True)
    for name in NAMES:
        (top / name).write_text(name)
    return top


def outcome(call):
    try:
        return call()
    except OSError as error:
        kinds = FileNotFoundError, FileExistsError, NotADirectoryError
        return next(kind for kind in kinds if isinstance(error, kind))


def test_the_answers_are_pathlibs(root, tmp_path):
    ours, theirs = fill(root), fill(tmp_path / "reference")
    for pattern in PATTERNS:
        found = [match.key.removeprefix(root.key).strip("/") or "." for match in ours.glob(pattern)]
        expected = {str(match.relative_to(theirs)) for match in theirs.glob(pattern)}
        if pattern == "**":  # Python 3.13 adds the files.
            expected -= set(NAMES)
        assert found == sorted(expected), pattern
    questions = [
        lambda path: (path.exists(), path.is_file(), path.is_dir()),
        lambda path: sorted(child.name for child in path.iterdir()),
        lambda path: path.mkdir(),
        lambda path: path.mkdir(exist_ok=True),
        lambda path: path.exists(),
    ]
    for name in ("a.txt", "a", "b", "b/c", "empty", "no/such"):
        for ask in questions:
            assert outcome(lambda: ask(ours / name)) == outcome(lambda: ask(theirs / name)), name  # noqa: B023


def test_bytes_and_text(root):
    file = root / "new/file"
    with pytest.raises(FileNotFoundError):
        file.read_bytes()
    assert file.write_text("grüß\r\n") == 6 and file.read_bytes() == "grüß\r\n".encode()
    assert file.read_text() == "grüß\n"
    assert file.write_bytes(bytearray(b"\xe9")) == 1 and file.read_text("latin-1") == "é"
    for write, wrong in ((file.write_text, b""), (file.write_bytes, "")):
        with pytest.raises(TypeError):
            write(wrong)
    assert file.read_bytes() == b"\xe9"


def test_a_checkpoint_goes_into_a_made_directory(root):
    (root / "a").mkdir(parents=True)
    ckptfs.save(root / "a", 1)
    assert ckptfs.load(root / "a") == 1


def test_glob_does_not_circle_through_links(tmp_path):
    fill(tmp_path)
    (tmp_path / "b/up").symlink_to(tmp_path)
    assert len(list(ckptfs.locate(tmp_path).glob("**/*.txt"))) == 3


def test_calls_are_retried_and_a_denial_is_not_absence():
    flaky = FaultyStorage(FiveMethods(), lambda index, call: index % 2 == 0) / "a"
    assert flaky.write_bytes(b"1") and flaky.read_bytes() == b"1"
    denied = FaultyStorage(FiveMethods(), lambda *_: True, error=ckptfs.PermissionDeniedError)
    with pytest.raises(PermissionError):
        (denied / "a").exists()


def test_locations_sort_and_join_as_paths_do(root):
    paths = [PurePosixPath(name) for name in ("a.b", "b", "a/b", ".", "a")]
    assert sorted(root / path for path in paths) == [root / path for path in sorted(paths)]
    assert root / paths[2] == root / "a/b"
    with pytest.raises(ckptfs.InvalidKeyError):
        root / PurePosixPath("/a")


def test_a_file_url_with_a_windows_drive(monkeypatch):
    windows = SimpleNamespace(**{**vars(os), "path": ntpath})
    monkeypatch.setattr(url, "os", windows)
    for text, path in ("file:///C:/my%20runs/a", "C:\\my runs\\a"), ("file:///C:/", "C:\\"):
        parsed = url.parse_url(text)
        assert parsed.path == path and url.parse_url(str(parsed)) == parsed
