import asyncio
import io
import os
import subprocess
import sys

import pytest

import ckptfs
from ckptfs import Parts, kit

DATA = bytes(range(200))


def reusing(pieces):
    buffer = bytearray()
    for piece in pieces:
        buffer[:] = piece
        yield buffer


def test_parts_join_buffers_that_are_reused():
    assert Parts(reusing([b"ab", b"", b"cde", b"f"])).join() == b"abcdef"
    assert Parts([]).join() == b""


@pytest.mark.parametrize("size", [1, 2, 3, 6, 7])
def test_parts_are_cut_into_chunks_that_may_be_kept(size):
    chunks = list(Parts(reusing([b"ab", b"", b"cde", b"f"])).chunks(size))
    assert chunks == [b"abcdef"[start : start + size] for start in range(0, 6, size)]


def test_chunks_of_nothing_and_of_no_size():
    assert list(Parts([b""]).chunks(4)) == []
    with pytest.raises(ckptfs.InvalidArgumentError):
        Parts([b"a"]).chunks(0)


class Served(kit.DownloadingStorage):
    """Answers as an HTTP server does, with or without support for ranges."""

    write = list_objects = delete = None

    def __init__(self, ranges, pulls, shift=0, cut=None):
        self.ranges, self.pulls, self.shift, self.cut = ranges, pulls, shift, cut

    def size(self, key):
        return len(DATA)

    def download(self, key, download):
        body, headers = DATA, {}
        if self.ranges and download.headers:
            first, last = download.headers["Range"].removeprefix("bytes=").split("-")
            first = int(first) + self.shift
            if first >= len(DATA):
                raise kit.error_for_status(416)
            body = DATA[first : int(last or len(DATA)) + 1]
            headers = {"content-range": f"bytes {first}-{first + len(body) - 1}/{len(DATA)}"}
        download.begin(headers)
        stream = io.BytesIO(body[: self.cut])
        if self.pulls:
            download.pull(lambda buffer: stream.readinto(buffer[:7]))
        else:
            while (piece := stream.read(7)) and download.feed(piece):
                pass


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("pulls", [True, False])
def test_a_download_gives_exactly_the_range(ranges, pulls):
    storage = Served(ranges, pulls)
    for offset in (0, 1, 7, 150, 200):
        assert storage.read("k", offset) == DATA[offset:]
        for length in {0, min(14, 200 - offset), 200 - offset}:
            assert storage.read("k", offset, length) == DATA[offset : offset + length]
            target = memoryview(bytearray(length))
            storage.read_into("k", [target[:3], target[3:3], target[3:]], offset)
            assert target == DATA[offset : offset + length]
    for offset, length in [(201, None), (201, 0), (190, 11), (200, 1), (-1, 1), (0, 2**63)]:
        with pytest.raises(ckptfs.OutOfRangeError):
            storage.read("k", offset, length)


@pytest.mark.parametrize("pulls", [True, False])
def test_a_wrong_or_short_reply_is_never_data(pulls):
    with pytest.raises(ckptfs.StorageError, match="from 11, not 10"):
        Served(True, pulls, shift=1).read_into("k", [memoryview(bytearray(5))], 10)
    with pytest.raises(ckptfs.TransientError):
        Served(True, pulls, cut=4).read("k", 10, 5)


def test_statuses():
    expected = {
        ckptfs.PermissionDeniedError: [401, 403],
        ckptfs.NotFoundError: [404, 410],
        ckptfs.TransientError: [408, 429, 500, 503, 504],
        ckptfs.AlreadyExistsError: [412],
        ckptfs.StorageError: [301, 400, 409, 501],
    }
    for cls, statuses in expected.items():
        assert {type(kit.error_for_status(status)) for status in statuses} == {cls}


ERRORS = kit.ErrorMap(
    {
        OSError: ckptfs.StorageError,
        ConnectionError: ckptfs.TransientError,
        KeyError: lambda error: kit.error_for_status(403, f"refused {error}"),
    },
    secrets=["hunter", "hunter2", None],
)


@pytest.mark.parametrize(
    ("raised", "cls", "text"),
    [
        (BrokenPipeError("hunter2"), ckptfs.TransientError, "BrokenPipeError: [redacted]"),
        (OSError(), ckptfs.StorageError, "OSError"),
        (KeyError("hunter2"), ckptfs.PermissionDeniedError, "refused '[redacted]'"),
        (ckptfs.NotFoundError("ours"), ckptfs.NotFoundError, "ours"),
        (ValueError("a bug"), ValueError, "a bug"),
    ],
)
def test_a_clients_errors_are_translated_by_their_nearest_class(raised, cls, text):
    @ERRORS
    def call():
        raise raised

    @ERRORS
    def listing():
        yield 1
        raise raised

    for attempt in (call, lambda: list(listing())):
        with pytest.raises(cls) as caught:
            attempt()
        assert (caught.type, str(caught.value), caught.value.__context__) == (cls, text, None)


@pytest.mark.parametrize("value", ["", "soon", 0, -1, "nan", "inf", None])
def test_seconds(value):
    assert kit.seconds("1.5") == 1.5
    with pytest.raises(ckptfs.InvalidUrlError):
        kit.seconds(value)


@pytest.mark.parametrize("value", ["", "many", 0, "-1", 2.5, True, None])
def test_count(value):
    assert kit.count("12") == kit.count(12) == 12
    with pytest.raises(ckptfs.InvalidUrlError):
        kit.count(value)


def test_coroutines_run_inside_another_loop_but_not_inside_their_own():
    async def nested():
        return kit.run_async(asyncio.sleep(0, "done"))

    assert asyncio.run(nested()) == "done"
    with pytest.raises(ckptfs.InvalidArgumentError, match="await"):
        kit.run_async(nested())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_kit_is_light_and_works_after_a_fork():
    program = """
import asyncio, os, sys
from ckptfs import kit
assert not {"numpy", "jax", "aiohttp", "fsspec"} & set(sys.modules)
kit.run_async(asyncio.sleep(0))
if not os.fork():
    os._exit(kit.run_async(asyncio.sleep(0, 7)))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
