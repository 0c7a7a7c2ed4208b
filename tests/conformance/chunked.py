"""A correct backend in the manner of key-value stores: a head for each object, and its chunks."""

import collections
import uuid

from ckptfs import NotFoundError, OutOfRangeError, TransientError
from tests.conformance.bases import FiveMethods, gather


class Head(collections.namedtuple("Head", "version size")):
    __slots__ = ()

    def __len__(self):
        return self.size


class Chunked(FiveMethods):
    """Each step that an author can get wrong is a method of its own."""

    chunk = 1 << 20

    def __init__(self):
        super().__init__()
        self.chunks = {}

    def new_version(self, key):
        return uuid.uuid4().hex

    def split(self, data):
        return [data[start : start + self.chunk] for start in range(0, len(data), self.chunk)]

    def write(self, key, parts, *, if_absent=False):
        data, version = gather(parts), self.new_version(key)
        for index, piece in enumerate(self.split(data)):
            self.chunks.setdefault(version, {})[index] = piece
        self.publish(key, Head(version, len(data)), if_absent)

    def publish(self, key, head, if_absent):
        with self.lock:
            old = self.objects.get(key)
            self.put(key, head, if_absent)
        if old is not None and old.version != head.version:
            self.chunks.pop(old.version, None)

    def indexes(self, head, offset, end):
        return range(offset // self.chunk, (end - 1) // self.chunk + 1) if end > offset else []

    def fetch(self, key, head, index):
        try:
            return self.chunks[head.version][index]
        except KeyError:
            if self.objects.get(key) is head:
                raise NotFoundError(f"chunk {index} of {key}") from None
            raise TransientError(f"{key} changed") from None

    def read(self, key, offset=0, length=None):
        head = self.get(key)
        end = head.size if length is None else offset + length
        if not offset <= end <= head.size:
            raise OutOfRangeError(key)
        pieces = [self.fetch(key, head, index) for index in self.indexes(head, offset, end)]
        return b"".join(pieces)[offset % self.chunk :][: end - offset]

    def delete(self, key):
        with self.lock:
            if (head := self.objects.pop(key, None)) is not None:
                self.chunks.pop(head.version, None)
