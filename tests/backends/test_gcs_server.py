"""The strict GCS server, judged by Google's own client."""

import io
import random
import subprocess
import sys

import pytest
import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

import ckptfs
from tests.support.gcs_server import ALIGNMENT

DATA = random.Random(0).randbytes(3 * ALIGNMENT + 17)


@pytest.fixture
def bucket(gcs_server):
    options = {"api_endpoint": gcs_server.endpoint}
    client = storage.Client("project", AnonymousCredentials(), client_options=options)
    yield client.bucket("bucket")
    client.close()


def open_session(server):
    url = f"{server.endpoint}/upload/storage/v1/b/bucket/o?uploadType=resumable&name=a"
    return requests.post(url).headers["Location"]


@pytest.mark.parametrize("chunk_size", [None, ALIGNMENT])
def test_round_trip(bucket, chunk_size):
    name = "a/ü %2F?#+"
    bucket.blob(name, chunk_size=chunk_size).upload_from_file(
        io.BytesIO(DATA), size=None if chunk_size else len(DATA), checksum="crc32c"
    )
    assert bucket.get_blob(name).size == len(DATA)
    assert bucket.blob(name).download_as_bytes(checksum="crc32c") == DATA
    assert bucket.blob(name).download_as_bytes(start=5, end=9) == DATA[5:10]
    with pytest.raises(exceptions.RequestRangeNotSatisfiable):
        bucket.blob(name).download_as_bytes(start=len(DATA))
    bucket.blob(name).delete()
    with pytest.raises(exceptions.NotFound):
        bucket.blob(name).delete()


def test_preconditions(bucket):
    first = bucket.blob("a")
    first.upload_from_string(b"1", if_generation_match=0)
    with pytest.raises(exceptions.PreconditionFailed):
        bucket.blob("a").upload_from_string(b"2", if_generation_match=0)
    bucket.blob("a").upload_from_string(b"3", if_generation_match=first.generation)
    assert bucket.blob("a").download_as_bytes() == b"3"


def test_pages_and_delimiter(bucket, gcs_server):
    gcs_server.page_size = 2
    names = ["p/a", "p/b/1", "p/b/2", "p/c", "p/d/1"]
    for name in [*names, "q"]:
        gcs_server.put(name, b"x")
    assert [len(list(page)) for page in bucket.list_blobs(prefix="p/").pages] == [2, 2, 1]
    listing = bucket.list_blobs(prefix="p/", delimiter="/")
    assert [blob.name for blob in listing] == ["p/a", "p/c"]
    assert listing.prefixes == {"p/b/", "p/d/"}


def test_wrong_checksum_stores_nothing(bucket):
    blob = bucket.blob("a")
    blob.crc32c = "AAAAAA=="
    with pytest.raises(exceptions.BadRequest, match="CRC32C"):
        blob.upload_from_string(DATA, checksum=None)
    assert not bucket.blob("a").exists()


@pytest.mark.parametrize("span", ["0-99/*", f"{ALIGNMENT}-{ALIGNMENT + 99}/{ALIGNMENT + 100}"])
def test_refuses_unaligned_chunks_and_gaps(gcs_server, span):
    headers = {"Content-Range": f"bytes {span}"}
    assert requests.put(open_session(gcs_server), bytes(100), headers=headers).status_code == 400


def test_both_clients_see_the_same_objects(bucket, gcs_url):
    ours = ckptfs.locate(gcs_url).storage
    ours.write("ours", ckptfs.Parts([DATA]))
    bucket.blob("theirs").upload_from_string(DATA)
    assert bucket.blob("ours").download_as_bytes(checksum="crc32c") == DATA
    assert ours.read("theirs") == DATA
    ours.close()


def test_runs_as_a_process(pytestconfig):
    command = [sys.executable, "-m", "tests.support.gcs_server"]
    options = {"cwd": pytestconfig.rootpath, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            listing = requests.get(f"{process.stdout.readline().strip()}/storage/v1/b/bucket/o")
        finally:
            process.kill()
    assert listing.json() == {"kind": "storage#objects"}


def test_rewrite(bucket, gcs_server):
    gcs_server.put("a/ü", b"12345")
    gcs_server.rewrite_bytes = 3
    token, *progress = bucket.blob("b/ü").rewrite(bucket.blob("a/ü"))
    assert progress == [3, 5] and not bucket.blob("b/ü").exists()
    assert bucket.blob("b/ü").rewrite(bucket.blob("a/ü"), token) == (None, 5, 5)
    assert bucket.blob("b/ü").download_as_bytes() == b"12345"
