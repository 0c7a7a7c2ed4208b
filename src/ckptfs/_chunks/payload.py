"""The stored bytes of a chunk that is too large for one request, as a stream."""

from typing import Any

from fastcrc.crc32 import iscsi as crc32c

from ckptfs._chunks import decoding
from ckptfs._chunks.stored import Extent
from ckptfs._model.zarr_metadata import ArrayMetadata
from ckptfs._storage.folder import Folder


class Payload:
    """An extent up to its trailer, with a running checksum."""

    def __init__(self, folder: Folder, extent: Extent, metadata: ArrayMetadata) -> None:
        self._folder, self._extent, self._metadata = folder, extent, metadata
        self._length = (extent.length or 0) - decoding.trailer_bytes(metadata)
        self._offset, self._end = extent.offset, extent.offset + self._length
        self._crc = 0 if metadata.checksummed else None

    def read(self, size: int) -> bytes:
        size = min(size, self._end - self._offset)
        data = self._folder.read(self._extent.file, self._offset, size) if size else b""
        self._consume(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer)[: self._end - self._offset]
        if view:
            self._folder.read_into(self._extent.file, [view], self._offset)
            self._consume(view)
        return len(view)

    def check(self) -> None:
        """Once all has been read, compares it with the trailer."""
        if size := decoding.trailer_bytes(self._metadata):
            stored = self._folder.read(self._extent.file, self._end, size)
            decoding.check_trailer(
                self._metadata, stored, self._length, self._crc, self._extent.crc
            )

    def _consume(self, data: bytes | memoryview) -> None:
        self._offset += len(data)
        if self._crc is not None:
            self._crc = crc32c(data, self._crc)
