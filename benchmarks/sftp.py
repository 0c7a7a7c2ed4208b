"""A save and a load over SFTP, beside paramiko's own upload and download of as many bytes.

    python -m benchmarks.sftp [--mib 128] [--rounds 3]

Needs OpenSSH's `sshd` on the PATH. Both sides log in once, before the clock starts; the last line
is a save by URL, which logs in each time.
"""

import argparse
import pathlib
import statistics
import tempfile
import time

import fsspec
import numpy as np

import ckptfs
from tests.support import file_services

_ARRAYS = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    content = np.random.default_rng(0).bytes(arguments.mib << 20)
    tree = dict(enumerate(np.split(np.frombuffer(content, np.uint8), _ARRAYS)))
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "source").write_bytes(content)
        with file_services.openssh(folder) as service:
            seconds = _measure(service, tree, arguments.rounds)
    peers = {"save": "paramiko put", "load": "paramiko get", "save by URL": "paramiko put"}
    for name, taken in seconds.items():
        ratio = f"  {taken / seconds[peers[name]]:.2f} times {peers[name]}" if name in peers else ""
        print(f"{name:13}{taken:7.2f} s {arguments.mib / taken:6.0f} MiB/s{ratio}")


def _measure(service, tree, rounds):
    place, root = ckptfs.locate(service.url()), service.root
    key = service.query.partition("&")[0].partition("=")[2]
    login = {"key_filename": key, "allow_agent": False, "look_for_keys": False}
    client = fsspec.filesystem("sftp", host="127.0.0.1", port=service.port, **login).ftp
    calls = {
        "paramiko put": lambda: client.put(f"{root}/source", f"{root}/sent"),
        "save": lambda: ckptfs.save(place / "a", tree),
        "paramiko get": lambda: client.get(f"{root}/sent", f"{root}/received"),
        "load": lambda: ckptfs.load(place / "a"),
        "save by URL": lambda: ckptfs.save(service.url("b"), tree),
    }
    samples = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
        for name in "ab":
            ckptfs.delete(root / name)
    # The first round pays for imports.
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


if __name__ == "__main__":
    main()
