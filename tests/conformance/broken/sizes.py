"""Faults that show only at some sizes. Each author has a chunk size of their own."""

import concurrent.futures
import math
import queue
import threading
import time
import types

from ckptfs import Capabilities, NotFoundError, OutOfRangeError, StorageError, TransientError
from tests.conformance.bases import Files, FiveMethods, gather
from tests.conformance.broken import fails
from tests.conformance.chunked import Chunked

MIB = 1 << 20
OWN, COMMON, MANY = "size.own_boundaries", "size.common_multiples", "size.many_parts"
TORN, GAP = "size.read_during_overwrite", "size.atomic_overwrite"


def _with_chunks(check, seen, *sizes):
    def register(cls):
        for size in sizes:
            fails(check, seen)(type(f"{cls.__name__}{size}", (cls,), {"chunk": size}))
        return cls

    return register


@_with_chunks(OWN, "bytes", 977, 12_345, 90_000, 999_983, 3 * MIB - 13, 7_000_001)
class TakesTheRemainderForTheLastChunk(Chunked):
    def split(self, data):
        pieces = super().split(data)
        return [*pieces[:-1], pieces[-1][: len(data) % self.chunk]] if pieces else []


@_with_chunks(OWN, "EntityTooSmall", 65_521, 4_500_000)
class SendsAnEmptyLastPart(Chunked):
    def split(self, data):
        if len(data) > self.chunk and not len(data) % self.chunk:
            raise StorageError("EntityTooSmall")
        return super().split(data)


@_with_chunks(OWN, "NotFoundError", 261_120, 777_777)
class ReadsOneChunkTooMany(Chunked):
    def indexes(self, head, offset, end):
        return range(offset // self.chunk, end // self.chunk + 1) if end > offset else []


@_with_chunks(OWN, "instead of", 350_000, 1_500_007)
class SkipsAChunkThatARangeStartsAt(Chunked):
    def indexes(self, head, offset, end):
        first = max(0, math.ceil(offset / self.chunk) - 1)
        return range(first, (end - 1) // self.chunk + 1) if end > offset else []


@_with_chunks(OWN, "instead of", 123_457)
class ReadsAtMostTwoChunksOfARange(Chunked):
    def indexes(self, head, offset, end):
        indexes = super().indexes(head, offset, end)
        return indexes[:2] if offset else indexes


@fails(OWN, "3999 bytes")
class DisagreesAboutItsInlineLimit(FiveMethods):
    def put(self, key, data, if_absent=False):
        inline, outside = len(data) < 3999, len(data) > 3999
        super().put(key, data if inline or outside else b"", if_absent)


_PACKET = 1_111_111


def _packets(data):
    return data if len(data) % _PACKET else data[:-_PACKET]


@fails(OWN, "2222222 bytes")
class HasItsSizeInAHelper(FiveMethods):
    def put(self, key, data, if_absent=False):
        super().put(key, _packets(data), if_absent)


@fails(OWN, "bytes")
class ComputesItsChunkSize(TakesTheRemainderForTheLastChunk):
    kilobytes = "333"
    chunk = property(lambda self: int(self.kilobytes) * 1001)


@fails(OWN, "bytes")
class TakesItsSizeFromItsClient(FiveMethods):
    def __init__(self):
        super().__init__()
        self.client = types.SimpleNamespace(block_size=543_210)

    def put(self, key, data, if_absent=False):
        super().put(key, data if len(data) % self.client.block_size else b"", if_absent)


@fails(OWN, "14000000 bytes")
class MultipliesItsMegabytes(FiveMethods):
    def put(self, key, data, if_absent=False):
        megabytes, kilo = 7, 1000
        part = megabytes * kilo * kilo
        super().put(key, data if len(data) % part else data[:-part], if_absent)


@_with_chunks(OWN, "instead of", 300_001)
class HasRoomForNineChunkNumbers(Chunked):
    def split(self, data):
        return super().split(data[:-1] if len(data) == 10 * self.chunk else data)


@_with_chunks(OWN, "50020 bytes", 50_021)
class CountsItsTerminator(Chunked):
    def split(self, data):
        return super().split(data if (len(data) + 1) % self.chunk else data[:-1])


def _on_a_server(size):
    """The size is text, so that nothing finds it in the backend."""

    def put(self, key, data, if_absent=False):
        FiveMethods.put(self, key, data if len(data) % int(size) else data[:-1], if_absent)

    fails(COMMON, "instead of")(type(f"ServerHasChunksOf{size}", (FiveMethods,), {"put": put}))


for _size in 8000, 65_535, 261_120, 350_000, 409_600, 900_000, 1_500_000, 3 * MIB:
    _on_a_server(str(_size))


@_with_chunks(MANY, "differ from byte", 5 * MIB, 8 * MIB, 10_000_000)
class OrdersChunksByName(Chunked):
    def indexes(self, head, offset, end):
        everything = sorted(super().indexes(head, 0, head.size), key=str)
        return [everything[index] for index in super().indexes(head, offset, end)]


@_with_chunks(MANY, "instead of", 64_000)
class ListsOnePageOfChunks(Chunked):
    def indexes(self, head, offset, end):
        return super().indexes(head, offset, end)[:1000]


@_with_chunks(MANY, "at most 32", 2_000_000)
class ComposesInOneStep(Chunked):
    capabilities = Capabilities(streaming_writes=True)

    def split(self, data):
        if len(pieces := super().split(data)) > 32:
            raise StorageError("compose takes at most 32 parts")
        return pieces


@fails(MANY, "though `max_object_bytes` allows it")
class HasAnUndeclaredLimit(FiveMethods):
    def put(self, key, data, if_absent=False):
        if len(data) > 70_000_000:
            raise StorageError("the request is too large")
        super().put(key, data, if_absent)


@fails(MANY, "read('earlier/object') gave no object")
class MakesRoomForALargeObject(FiveMethods):
    def put(self, key, data, if_absent=False):
        if len(data) > 50_000_000:
            self.objects.clear()
        super().put(key, data, if_absent)


@_with_chunks(TORN, "no write stored", 100_000, 5_000_000, 16 * MIB, 25_000_000)
class FetchesEachChunkOfTheLatestVersion(Chunked):
    def fetch(self, key, head, index):
        return super().fetch(key, self.get(key), index)


@_with_chunks(TORN, "NotFoundError", 6 * MIB)
class CallsAReplacedChunkMissing(Chunked):
    def fetch(self, key, head, index):
        try:
            return super().fetch(key, head, index)
        except TransientError:
            raise NotFoundError(key) from None


class _Ranged(FiveMethods):
    """Large downloads are several range requests, with no `If-Match`."""

    def requests(self, key, ranges):
        return [self.get(key)[start:end] for start, end in ranges]

    def read(self, key, offset=0, length=None):
        data = super().read(key, offset, length)
        if len(data) <= 12_000_000:
            return data
        end = offset + len(data)
        ranges = [(start, min(end, start + 4_000_000)) for start in range(offset, end, 4_000_000)]
        return b"".join(self.requests(key, ranges))


@fails(TORN, "no write stored")
class DownloadsInRanges(_Ranged):
    pass


@fails(TORN, "no write stored")
class DownloadsOnAPool(_Ranged):
    def requests(self, key, ranges):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda span: self.get(key)[slice(*span)], ranges))


@fails(TORN, "read_into gave")
class FillsLargeBuffersInSteps(FiveMethods):
    def read_into(self, key, buffers, offset=0):
        if offset + sum(buffer.nbytes for buffer in buffers) > self.size(key):
            raise OutOfRangeError(key)
        for buffer in buffers:
            for start in range(0, buffer.nbytes, 8 * MIB):
                step = buffer.cast("B")[start : start + 8 * MIB]
                step[:] = self.read(key, offset + start, len(step))
            offset += buffer.nbytes


@_with_chunks(GAP, "gave no object", 4_000_000, 20e6)
class DeletesBeforeAMultipartUpload(FiveMethods):
    def write(self, key, parts, *, if_absent=False):
        data = gather(parts)
        if len(data) > self.chunk:
            self.delete(key)
        self.put(key, data, if_absent)


@fails(GAP, "gave no object")
class DeletesALargeObjectBeforeASmallOne(FiveMethods):
    def put(self, key, data, if_absent=False):
        if len(self.objects.get(key, b"")) > 3_000_000 > len(data):
            self.delete(key)
        super().put(key, data, if_absent)


@_with_chunks(GAP, "does not fit", 3_333_333)
class OverwritesChunksInPlace(Chunked):
    def new_version(self, key):
        return key


@fails(GAP, "gave no object")
class MovesLargeFilesAcrossDevices(Files):
    def write(self, key, parts, *, if_absent=False):
        data = gather(parts)
        if len(data) > 10_000_000:
            self.delete(key)
        self.store(key, data, if_absent)


@fails(GAP, "gave no object")
class HasAGapOnItsServer(FiveMethods):
    """No line of the calling thread lies in the gap, which lasts until somebody sees it."""

    def __init__(self):
        super().__init__()
        self.missed = queue.SimpleQueue()

    def get(self, key):
        if key not in self.objects:
            self.missed.put(key)
        return super().get(key)

    def serve(self, key, data):
        if len(data) > 5 * MIB and self.objects.pop(key, None):
            deadline = time.monotonic() + 10
            while self.missed.empty() and time.monotonic() < deadline:
                time.sleep(0.001)
        self.objects[key] = data

    def put(self, key, data, if_absent=False):
        (server := threading.Thread(target=self.serve, args=(key, data))).start()
        server.join()
