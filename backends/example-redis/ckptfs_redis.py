"""`redis://:password@host:6379/runs/a?db=0`. Give it a database of its own, with no eviction."""

import re

import redis

import ckptfs
from ckptfs import Capabilities, Entry, Location, Parts, Storage, TransientError, Url, kit

_errors = kit.ErrorMap({
    redis.AuthenticationError: ckptfs.PermissionDeniedError,
    redis.exceptions.NoPermissionError: ckptfs.PermissionDeniedError,
    redis.ConnectionError: TransientError, redis.TimeoutError: TransientError,
    redis.RedisError: ckptfs.StorageError,
})  # fmt: skip


class RedisStorage(Storage):
    capabilities = Capabilities(exclusive_create=True, shared=True, max_object_bytes=32 << 20)
    url_options = {"db": kit.Option("the database's number", int, 0)}  # noqa: RUF012

    def __init__(self, url: Url) -> None:
        login = url.host or "localhost", url.port or 6379, url.options.get("db", 0), url.password
        # ckptfs retries, and knows that the first try may have landed. The client does not.
        self._client = redis.Redis(*login, username=url.user, socket_timeout=30, retry=None)

    @classmethod
    def from_url(cls, url: Url) -> Location:
        return cls(url) / url.path

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        size, data = self._get(key, offset, -1 if length is None else offset + length)
        return data[: kit.check_range(key, size, offset, length)]

    @_errors
    def write(self, key: str, parts: Parts, *, if_absent: bool = False) -> None:
        if not self._client.set(key, parts.join(), nx=if_absent):
            raise ckptfs.AlreadyExistsError(f"{key!r} exists")

    def size(self, key: str) -> int:
        return self._get(key, 0, 0)[0]

    @_errors
    def list_objects(self, prefix: str = "") -> list[Entry]:
        literal = re.sub(r"[][*?\\]", r"\\\g<0>", f"{prefix}/" if prefix else "")
        keys, calls = set(self._client.scan_iter(f"{literal}*", 1000)), self._client.pipeline()
        for key in keys:
            calls.exists(key).strlen(key)  # STRLEN gives 0 for a key that has gone since.
        found = zip(keys, replies := iter(calls.execute()), replies, strict=True)
        return [Entry(key.decode(), size) for key, exists, size in found if exists]

    @_errors
    def delete(self, key: str) -> None:
        self._client.delete(key)

    @_errors
    def _get(self, key: str, first: int, last: int) -> tuple[int, bytes]:
        calls = self._client.pipeline().exists(key).strlen(key).getrange(key, first, last)
        exists, size, data = calls.execute()  # One transaction, so all are of one version.
        if not exists:
            raise ckptfs.NotFoundError(f"{key!r} does not exist")
        return size, data
