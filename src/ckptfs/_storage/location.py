"""A place in a storage, and opening one from a URL."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from ckptfs._storage import keys, registry
from ckptfs._storage.base import Storage
from ckptfs._storage.options import may_show, values
from ckptfs._storage.url import Url, parse_url
from ckptfs.errors import BackendError, InvalidUrlError, UnsupportedError

# The backend registered under this scheme also serves `fsspec+x://` and schemes nobody claims.
_FALLBACK_SCHEME = "fsspec"


class _Connection:
    """The storage behind a URL, opened again after a pickle, a fork or a close."""

    def __init__(self, url: Url) -> None:
        self.url = url
        opened = _open(url)
        self.key = opened.key
        self._storages = {os.getpid(): opened.storage}

    @property
    def storage(self) -> Storage:
        pid = os.getpid()
        if (storage := self._storages.get(pid)) is None:
            storage = self._storages.setdefault(pid, _open(self.url).storage)
        return storage

    def close(self) -> None:
        if (storage := self._storages.pop(os.getpid(), None)) is not None:
            storage.close()

    def url_of(self, key: str) -> Url | None:
        """The URL of another key, if the backend took its key from the end of the URL's path."""
        if key == self.key:
            return self.url
        if self.key and not f"/{self.url.path}".endswith(f"/{self.key}"):
            return None
        base = self.url.path.removesuffix(self.key).rstrip("/")
        return replace(self.url, path=keys.join(base, key))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_storages": {}}


class Location:
    """A storage and a key. The empty key is the storage's root.

        run = ckptfs.locate("gs://bucket/runs/a")    # or: storage / "runs/a"
        ckptfs.save(run / "100", tree)

    It is an `os.PathLike` exactly when the storage has a `local_path`.
    """

    _source: Storage | _Connection

    def __init__(self, storage: Storage, key: str = "") -> None:
        self._source = storage
        self._key = key if key == "" else keys.check_key(key)
        if storage.local_path(key) is not None:
            self.__class__ = _LocalLocation

    @property
    def storage(self) -> Storage:
        return self._source.storage if isinstance(self._source, _Connection) else self._source

    @property
    def key(self) -> str:
        return self._key

    @property
    def name(self) -> str:
        return keys.basename(self._key)

    @property
    def parent(self) -> Location:
        """One level up; the root is its own parent."""
        return self._at(keys.dirname(self._key))

    @property
    def url(self) -> str | None:
        """The URL without secrets, or None for a location not made from one."""
        url = self._source.url_of(self._key) if isinstance(self._source, _Connection) else None
        return None if url is None else str(url)

    def __truediv__(self, key: str) -> Location:
        return self._at(keys.join(self._key, keys.check_key(key))) if key != "" else self

    def _at(self, key: str) -> Location:
        moved = copy.copy(self)
        moved._key = key
        return moved

    def _identity(self) -> object:
        if isinstance(self, _LocalLocation):
            return os.fspath(self)
        url = self._source.url_of(self._key) if isinstance(self._source, _Connection) else None
        return url or (id(self._source), self._key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Location):
            return NotImplemented
        same_storage = self._key == other._key and self.storage is other.storage
        return same_storage or self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.url or f"{type(self.storage).__name__}:{self._key}"

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"


class _LocalLocation(Location):
    def __fspath__(self) -> str:
        path = self.storage.local_path(self._key)
        if path is None:
            raise UnsupportedError(f"{self._key!r} has no local path")
        return path

    def __str__(self) -> str:
        return self.storage.local_path(self._key) or super().__str__()


Where: TypeAlias = str | os.PathLike[str] | Location | Storage


def locate(where: Where, **options: Any) -> Location:
    """Opens a URL or a path.

        ckptfs.locate("gs://bucket/runs/a?project=p", token=credentials)

    Keywords add to the URL's options and are the place for secrets. The caller owns the storage,
    and may `close()` it when done.
    """
    if isinstance(where, Location | Storage):
        if options:
            raise InvalidUrlError("options go with a URL, not with a storage that is already open")
        return where if isinstance(where, Location) else Location(where)
    url = parse_url(where)
    backend = registry.find_backend(url.scheme)
    declared = (backend.url_options if backend else None) or {}
    given = {**url.options, **options}
    shown = (n for n in given if may_show(n, given[n], declared.get(n), typed=n not in options))
    url = replace(url, options=given, shown=frozenset(shown))
    if url.options.get("commit", "marker") not in ("rename", "marker"):
        raise InvalidUrlError(f"{url}: option 'commit' must be 'rename' or 'marker'")
    connection = _Connection(url)
    location = Location(connection.storage, connection.key)
    location._source = connection
    if url.options.get("commit") == "rename" and not location.storage.capabilities.atomic_rename:
        connection.close()
        raise UnsupportedError(f"{url}: commit=rename needs a storage with atomic_rename")
    return location


@contextlib.contextmanager
def located(where: Where) -> Iterator[Location]:
    """Locates `where` for the length of a block."""
    location = locate(where)
    try:
        yield location
    finally:
        release(location, where)


def release(location: Location, where: Where) -> None:
    """Closes the storage that `locate(where)` opened, if it opened one. Later use reopens it."""
    if location is not where and isinstance(location._source, _Connection):
        location._source.close()


def commits_by_rename(location: Location) -> bool:
    source = location._source
    forced_marker = isinstance(source, _Connection) and source.url.options.get("commit") == "marker"
    return location.storage.capabilities.atomic_rename and not forced_marker


def _open(url: Url) -> Location:
    cls = registry.find_backend(url.scheme)
    is_fallback = cls is None
    if cls is None and (cls := registry.find_backend(_FALLBACK_SCHEME)) is None:
        raise _unknown_scheme(url)
    options = {name: value for name, value in url.options.items() if name != "commit"}
    if cls.url_options is not None and (unknown := sorted(options.keys() - cls.url_options.keys())):
        raise InvalidUrlError(
            f"{replace(url, options={})}: unknown option {', '.join(map(repr, unknown))}. "
            f"Known options: {', '.join(sorted([*cls.url_options, 'commit']))}"
        )
    try:
        converted = values(options, cls.url_options or {})
    except InvalidUrlError as error:
        raise InvalidUrlError(f"{replace(url, options={})}: {error}") from None
    try:
        location = cls.from_url(replace(url, options=converted))
    except UnsupportedError as error:
        if is_fallback:
            raise _unknown_scheme(url) from error
        raise
    if not isinstance(location, Location):
        raise BackendError(f"{cls.__name__}.from_url must return a Location: `storage / key`")
    return location


def _unknown_scheme(url: Url) -> InvalidUrlError:
    return InvalidUrlError(
        f"{url}: unknown scheme {url.scheme!r}. Known schemes: "
        f"{', '.join(s for s in registry.schemes() if s != _FALLBACK_SCHEME)}, "
        "and fsspec+PROTOCOL for any protocol that fsspec knows"
    )
