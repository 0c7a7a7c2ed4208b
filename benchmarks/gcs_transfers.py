"""The processor time that moving bytes to and from GCS takes, and how it spreads over threads.

    python -m benchmarks.gcs_transfers

The server is on loopback, speaks TLS and keeps nothing, so what is measured is the client. Sixteen
threads each upload parts of 4 MiB, as a save does, and then download into buffers of their own.
obstore does the same work in the same run, through its S3 store with unsigned payloads: that is
its usual HTTP path, with no checksum, and it takes dummy keys. ckptfs also sums what it uploads.
"""

import argparse
import os
import pathlib
import ssl
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import obstore
import psutil

from benchmarks.discarding_server import serving, write_certificate
from ckptfs import Parts
from ckptfs_backends.gcs import GcsStorage

THREADS = 16
PART = 4 << 20
REQUEST = 16 << 20

Transfer = Callable[[memoryview], object]


class Figures(NamedTuple):
    cpu_seconds_per_gib: float
    busiest_share: float
    gb_per_second: float


def ours(endpoint: str, nbytes: int) -> dict[str, Transfer]:
    storage = GcsStorage("bucket", endpoint=endpoint, anonymous=True)

    def download(buffer: memoryview) -> None:
        for offset in range(0, nbytes, REQUEST):
            storage.read_into("a", [buffer], offset)

    return {
        "up": lambda buffer: storage.write("a", Parts(_parts(buffer, nbytes))),
        "down": download,
    }


def theirs(endpoint: str, nbytes: int) -> dict[str, Transfer]:
    keys = {"access_key_id": "none", "secret_access_key": "none", "metadata_endpoint": endpoint}
    store = obstore.store.S3Store(
        "bucket", aws_endpoint_url_s3=endpoint, region="none", unsigned_payload=True, **keys
    )

    def upload(buffer: memoryview) -> None:
        # obstore keeps the buffers that it gets, and a part is valid only until the next.
        copies = map(bytes, _parts(buffer, nbytes))
        obstore.put(store, "a", copies, chunk_size=8 << 20, max_concurrency=1)

    def download(buffer: memoryview) -> None:
        for offset in range(0, nbytes, REQUEST):
            reply = obstore.get(store, "a", options={"range": (offset, offset + REQUEST)})
            rest = buffer
            for piece in reply.stream(256 << 10):
                rest[: len(piece)] = memoryview(piece)
                rest = rest[len(piece) :]

    return {"up": upload, "down": download}


def _parts(buffer: memoryview, nbytes: int) -> list[memoryview]:
    return [buffer[start % REQUEST :][:PART] for start in range(0, nbytes, PART)]


def measure(
    pool: ThreadPoolExecutor, transfer: Transfer, buffers: list[memoryview], nbytes: int
) -> Figures:
    def by_thread() -> dict[int, float]:
        return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}

    before, cpu, wall = by_thread(), time.process_time(), time.perf_counter()
    list(pool.map(transfer, buffers))
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    busiest = max(seconds - before.get(thread, 0) for thread, seconds in by_thread().items())
    total = nbytes * len(buffers)
    return Figures(cpu / (total / 2**30), busiest / cpu, total / 1e9 / wall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=int, default=64, help="for each thread; a multiple of 16")
    parser.add_argument("--runs", type=int, default=3, help="the runs behind each median")
    arguments = parser.parse_args()
    nbytes = arguments.mib << 20
    buffers = [memoryview(bytearray(os.urandom(REQUEST))) for _ in range(THREADS)]
    with tempfile.TemporaryDirectory() as folder:
        certificate = pathlib.Path(folder, "loopback.pem")
        write_certificate(certificate)
        os.environ.update(SSL_CERT_FILE=str(certificate), no_proxy="127.0.0.1")
        with serving(certificate) as endpoint, ThreadPoolExecutor(THREADS) as pool:
            clients = {"ckptfs": ours(endpoint, nbytes), "obstore": theirs(endpoint, nbytes)}
            print(ssl.OPENSSL_VERSION)
            print(f"{'':14}{'CPU s/GiB':>10}{'busiest thread':>16}{'GB/s':>8}")
            for direction in ("up", "down"):
                runs: dict[str, list[Figures]] = {name: [] for name in clients}
                for _ in range(arguments.runs + 1):
                    for name, client in clients.items():
                        runs[name].append(measure(pool, client[direction], buffers, nbytes))
                for name, (_warm_up, *figures) in runs.items():
                    cpu, share, speed = map(statistics.median, zip(*figures, strict=True))
                    print(f"{direction:5}{name:9}{cpu:10.2f}{share:16.0%}{speed:8.2f}", flush=True)


if __name__ == "__main__":
    main()
