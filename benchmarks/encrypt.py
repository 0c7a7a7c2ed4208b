"""`python -m benchmarks.encrypt`: the `encrypt` layer's GB/s on one core, beside bare AES-GCM."""

import argparse
import os
import statistics
import time

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ckptfs import Parts
from ckptfs_backends.layers.encrypt import EncryptLayer
from ckptfs_backends.memory import MemoryStorage

MIB = 1 << 20
PART_BYTES, REQUEST_BYTES = 4 * MIB, 32 * MIB


class Discarding(MemoryStorage):
    def write(self, key, parts, *, if_absent=False):
        for _ in parts:
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the object's size")
    parser.add_argument("--runs", type=int, default=5, help="the runs behind each median")
    options = parser.parse_args()
    key, nbytes = os.urandom(32), options.mib * MIB
    plain = memoryview(os.urandom(MIB) * options.mib)
    loaded = memoryview(bytearray(nbytes))

    def cut(view, size):
        return [view[start : start + size] for start in range(0, nbytes, size)]

    stored = EncryptLayer(MemoryStorage(), key=key)
    stored.write("a", Parts(cut(plain, PART_BYTES)))

    def bare():
        cipher = AESGCM(key)
        for segment in cut(plain, MIB):
            cipher.encrypt(os.urandom(12), segment, None)

    def write():
        EncryptLayer(Discarding(), key=key).write("a", Parts(cut(plain, PART_BYTES)))

    def read():
        for number, buffer in enumerate(cut(loaded, REQUEST_BYTES)):
            stored.read_into("a", [buffer], number * REQUEST_BYTES)

    for name, call in {"bare AES-256-GCM": bare, "write": write, "read": read}.items():
        seconds = []
        for _ in range(options.runs):
            start = time.process_time()
            call()
            seconds.append(time.process_time() - start)
        print(f"{name:18} {nbytes / statistics.median(seconds) / 1e9:5.2f} GB/s of CPU time")
    assert loaded == plain


if __name__ == "__main__":
    main()
