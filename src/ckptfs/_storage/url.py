"""Turning what users type into a `Url`, and back into text without secrets."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

from ckptfs._storage.options import may_show, parse_bool
from ckptfs.errors import InvalidUrlError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://([^/?]*)([^?]*)(?:\?(.*))?", re.DOTALL)
# pathlib collapses "//". One letter before the colon is a Windows drive.
_MANGLED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+):/")
_CHAIN = re.compile(
    r"[a-z][^?]*::[a-z][\w+.-]*:/"
    r"|([\w.-]+\+)*((simple|file|block)cache|cached|dir|libarchive|reference|tar|zip)(://[^?]*)?::",
    re.IGNORECASE,
)
_CUT_PASSWORD = re.compile(r"[^:]*://(?:[^/?]*@)?[^/?@:\[]*:(?![0-9]*[/?])[^/?@]*[/?][^@]*@")
# In Azure's `container@account`, what looks like a user says where the data is.
_CONTAINER_AS_USER = frozenset({"abfs", "abfss", "az", "wasb", "wasbs"})
_HOST_AND_PORT = re.compile(r"(?:\[(.*)\]|([^:]*))(?::(.*))?", re.DOTALL)


@dataclass(frozen=True, repr=False)
class Url:
    """`scheme://authority/path?options`, as `Storage.from_url` gets it.

    `path` has no leading or trailing slash, so it serves as a key. It is percent-decoded only for
    `file://`. An option declared as an `Option` has its type and default. Of the others, those
    from the query are strings, and those given as keywords may be anything.
    """

    scheme: str
    authority: str = ""
    path: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    # The options that `str` may show. None until the backend's declarations are known.
    shown: frozenset[str] | None = field(default=None, compare=False, kw_only=True)

    @property
    def host(self) -> str:
        """The authority without user, password and port, and without an IPv6 address's brackets."""
        return unquote(self._host_and_port()[0])

    @property
    def port(self) -> int | None:
        if not (text := self._host_and_port()[1]):
            return None
        if not re.fullmatch("[0-9]{1,5}", text) or int(text) > 65535:
            # It may be a password that lacks its "@host", so the URL is left out.
            raise InvalidUrlError(f"the port in a {self.scheme}:// URL must be from 0 to 65535")
        return int(text)

    @property
    def user(self) -> str | None:
        """Percent-decoded, as `password` is."""
        return unquote(self.authority.rpartition("@")[0].partition(":")[0]) or None

    @property
    def password(self) -> str | None:
        _, colon, password = self.authority.rpartition("@")[0].partition(":")
        return unquote(password) if colon else None

    def flag(self, name: str, default: bool = False) -> bool:
        """Reads a true-or-false option."""
        try:
            return parse_bool(str(self.options.get(name, default)))
        except ValueError:
            raise InvalidUrlError(f"{self}: option {name!r} must be true or false") from None

    def _host_and_port(self) -> tuple[str, str | None]:
        match = _HOST_AND_PORT.fullmatch(self.authority.rpartition("@")[2])
        assert match is not None
        return match[1] or match[2] or "", match[3]

    def _shows(self, name: str, value: object) -> bool:
        if self.shown is None:
            return may_show(name, value, None, typed=False)
        return name in self.shown and isinstance(value, str | int | float)

    def __str__(self) -> str:
        """The URL without its user and password, and with only the options known to be harmless."""
        host = self.authority.rpartition("@")[2]
        if self.user and self.scheme.rpartition("+")[2] in _CONTAINER_AS_USER:
            host = f"{_encode(self.user)}@{host}"
        path = quote(self.path, errors="surrogateescape") if self.scheme == "file" else self.path
        query = "&".join(
            f"{_encode(name)}={_encode(value)}"
            for name, value in self.options.items()
            if self._shows(name, value)
        )
        slash = "/" if path or not host else ""
        return f"{self.scheme}://{host}{slash}{path}{'?' if query else ''}{query}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"


def parse_url(where: str | os.PathLike[str]) -> Url:
    """Reads a URL or a local path. Only text that starts with `scheme://` is a URL."""
    text = _as_text(where)
    if _CHAIN.match(text):
        raise InvalidUrlError(
            "a chain of fsspec URLs, joined by '::', cannot be opened. For a cache, put 'cache+' "
            "before the scheme. Otherwise make the filesystem with fsspec, and pass it to "
            "ckptfs_backends.fsspec.FsspecStorage. Start a local path with './'"
        )
    if match := _URL.fullmatch(text):
        scheme, authority, path, query = match.groups()
        if _CUT_PASSWORD.match(text):
            # Its pieces would pass for a host and a path, and show in every message.
            raise InvalidUrlError("write '/' and '?' in a URL's password as %2F and %3F")
        url = Url(scheme.lower(), authority, path[1:].rstrip("/"), _parse_query(query or ""))
        return as_file_url(url) if url.scheme == "file" else url
    if re.match("[^/]*://", text):
        raise InvalidUrlError(
            "what stands before '://' is not a scheme; is there a space or a quote in it? "
            "Start a local path with './'"
        )
    if match := _MANGLED_URL.match(text):
        raise InvalidUrlError(
            f"'{match[0]}...' looks like a URL that lost a slash, as happens in pathlib.Path. "
            f"Pass '{match[1]}://...' as a string, or start a local path with './'"
        )
    if not text:
        raise InvalidUrlError("the location is empty; use '.' for the current directory")
    return Url("file", "", _absolute(text).strip("/"))


def is_url(where: str | os.PathLike[str]) -> bool:
    return bool(_URL.fullmatch(_as_text(where)))


def as_file_url(url: Url) -> Url:
    """Decodes and normalises the path of a `file://` URL as it was typed."""
    if url.authority not in ("", "localhost"):
        raise InvalidUrlError("a file URL needs three slashes, as in file:///data/run")
    path = unquote(url.path, errors="surrogateescape")
    # On Windows, the slash before the drive in file:///C:/data is no part of the path.
    path = _absolute(f"{path}/" if os.path.splitdrive(path)[0] else f"/{path}")
    return replace(url, path=path.strip("/"))


def _as_text(where: object) -> str:
    if not isinstance(where, str | bytes | os.PathLike):
        raise InvalidUrlError(f"expected a URL, a path or a Location, not {type(where).__name__}")
    # Some cloud path classes download the object when asked for their os.fspath.
    return str(where) if _URL.fullmatch(str(where)) else os.fsdecode(where)


def _absolute(path: str) -> str:
    if "\0" in path:
        raise InvalidUrlError("a path cannot contain NUL")
    try:
        os.fsencode(path)
    except UnicodeError as error:
        raise InvalidUrlError(f"a path has no form as a file name: {error}") from None
    path = os.path.expanduser(path)
    # After a symlink, ".." cannot be resolved by text alone.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def _parse_query(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, equals, value = map(_decode, pair.partition("="))
        if not equals:
            raise InvalidUrlError("each option after '?' must be written as name=value")
        if name in options:
            raise InvalidUrlError(f"option {name!r} is given twice")
        options[name] = value
    return options


def _decode(text: str) -> str:
    try:
        return unquote(text.encode(), errors="strict")
    except UnicodeError:
        raise InvalidUrlError("the options after '?' are not UTF-8") from None


def _encode(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return quote(text, safe=":/", errors="replace")
