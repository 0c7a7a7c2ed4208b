"""OCDBT's building blocks: the envelope, columns of varints, and file tables."""

import struct
from collections.abc import Sequence

import numpy as np
import zstandard
from fastcrc.crc32 import iscsi as crc32c

from ckptfs._model import limits
from ckptfs._model.dtypes import Array

MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
NODE_MAGIC = bytes.fromhex("0cdb20de")

_LONGEST_VARINT = 10


def varints(*columns: Sequence[int] | Array) -> bytes:
    values = np.concatenate([np.asarray(column, np.uint64) for column in columns])
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    shifted = values[:, None] >> (np.arange(width, dtype=np.uint64) * np.uint64(7))
    encoded = (shifted & np.uint64(0x7F)).astype(np.uint8)
    encoded[shifted > 0x7F] |= 0x80
    used = shifted > 0
    used[:, 0] = True
    return bytes(encoded[used].data)


def file_table(paths: Sequence[str]) -> bytes:
    """A table that shares no prefixes and has no base paths."""
    encoded = [path.encode() for path in paths]
    zeros = [0] * len(paths)
    return varints([len(paths)], zeros[1:], list(map(len, encoded)), zeros) + b"".join(encoded)


def wrap(magic: bytes, body: bytes) -> bytes:
    compressed = zstandard.compress(body, 1)
    framed = magic + struct.pack("<QBB", len(compressed) + 18, 0, 1) + compressed
    return framed + struct.pack("<I", crc32c(framed))


class Cursor:
    """Reads the body of a manifest or a node. Anything wrong is a `ValueError`."""

    def __init__(self, stored: bytes, magic: bytes, allowance: limits.Allowance) -> None:
        if len(stored) < 18 or stored[:4] != magic:
            raise ValueError("it does not start as an OCDBT file does")
        length, version, compression = struct.unpack_from("<QBB", stored, 4)
        if length != len(stored):
            raise ValueError(f"it has {len(stored)} bytes instead of {length}")
        if struct.pack("<I", crc32c(stored[:-4])) != stored[-4:]:
            raise ValueError("its checksum is wrong")
        if version != 0 or compression > 1:
            raise ValueError(f"OCDBT version {version}, compression {compression}, is unknown")
        allowance.earn(length)
        self._allowance = allowance
        self._body = self._decompress(stored[14:-4]) if compression else stored[14:-4]
        self._position = 0

    def _decompress(self, compressed: bytes) -> bytes:
        pieces = []
        try:
            with zstandard.ZstdDecompressor().stream_reader(compressed) as reader:
                while piece := reader.read(1 << 20):
                    self._allowance.spend(len(piece))
                    pieces.append(piece)
            return b"".join(pieces)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from error
        finally:
            pieces.clear()  # Or an error's traceback would keep a bomb's worth of memory.

    def take(self, length: int) -> bytes:
        start, self._position = self._position, self._position + length
        if self._position > len(self._body):
            raise ValueError("it ends too early")
        return self._body[start : self._position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 7 * _LONGEST_VARINT, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    def count(self) -> int:
        """Reads a number of entries, each of which will cost memory."""
        count = self.varint()
        self._allowance.spend(count * limits.BYTES_PER_INDEX_ENTRY)
        return count

    def column(self, count: int) -> list[int]:
        window = self._body[self._position : self._position + count]
        if len(window) == count and window.isascii():  # One byte each, as most columns have.
            return list(self.take(count))
        return [self.varint() for _ in range(count)]

    def prefixed(self, shared: list[int], suffix_lengths: list[int]) -> list[bytes]:
        """Reads strings that each share a prefix with the one before."""
        self._allowance.spend(sum(shared))
        strings, previous = [], b""
        for keep, length in zip([0, *shared], suffix_lengths, strict=False):
            if keep > len(previous):
                raise ValueError("a prefix is longer than the name it is shared with")
            previous = previous[:keep] + self.take(length)
            strings.append(previous)
        return strings

    def file_table(self, inherited: str) -> list[tuple[str, str]]:
        """Reads each file's path, and the base that a node in it passes on."""
        count = self.count()
        shared, lengths = self.column(max(0, count - 1)), self.column(count)
        bases = self.column(count)
        self._allowance.spend(2 * count * len(inherited))
        paths = self.prefixed(shared, lengths)
        if len(inherited) + max(map(len, paths), default=0) > limits.MAX_NAME_LENGTH:
            raise ValueError("a file's path is too long")
        return [
            (inherited + path.decode(), inherited + path[:base].decode())
            for path, base in zip(paths, bases, strict=True)
        ]
