"""What both zarr stores share: zarr's asynchronous face over blocking calls."""

import abc
import asyncio
from collections.abc import AsyncIterator, Iterable

from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype

from ckptfs._inspect.zarr_dtypes import register_extended_dtypes

register_extended_dtypes()


class BlockingStore(Store):
    """Runs each call in a thread, so that zarr's event loop keeps many in flight."""

    @abc.abstractmethod
    def _read(self, key: str, wanted: slice) -> bytes | memoryview | None:
        """That slice of a value, or None if there is no such key."""

    @abc.abstractmethod
    def _has(self, key: str) -> bool: ...

    @abc.abstractmethod
    def _keys(self, folder: str) -> Iterable[str]:
        """The full keys at any depth below a folder."""

    @abc.abstractmethod
    def _names(self, folder: str) -> Iterable[str]:
        """The names one level below a folder."""

    def get_sync(
        self,
        key: str,
        *,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        data = self._read(key, _as_slice(byte_range))
        buffer = (prototype or default_buffer_prototype()).buffer
        return None if data is None else buffer.from_bytes(data)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        return await asyncio.to_thread(
            self.get_sync, key, prototype=prototype, byte_range=byte_range
        )

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._has, key)

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await asyncio.to_thread(self._keys, prefix.rpartition("/")[0]):
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self._names, prefix.rstrip("/")):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _as_slice(byte_range: ByteRequest | None) -> slice:
    match byte_range:
        case None:
            return slice(None)
        case RangeByteRequest():
            return slice(byte_range.start, byte_range.end)
        case OffsetByteRequest():
            return slice(byte_range.offset, None)
        case SuffixByteRequest():
            return slice(-byte_range.suffix, None) if byte_range.suffix else slice(0, 0)
    raise TypeError(f"Unexpected byte_range, got {byte_range!r}")
