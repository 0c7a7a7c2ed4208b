"""The declared options of a backend or a layer: their types, their defaults and their secrecy."""

import os
import pathlib
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ckptfs.errors import InvalidUrlError

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_HARMLESS_NAMES = frozenset({
    "anon", "anonymous", "commit", "concurrency", "endpoint", "endpoint_url", "host", "port",
    "project", "region", "requester_pays", "shared", "timeout", "zone",
})  # fmt: skip
_SECRET_NAME = re.compile(
    r"token|secret|pass|pwd|key|cred|sig|auth|sas|connection|jwt|dsn|bearer|cookie", re.IGNORECASE
)


@dataclass(frozen=True)
class Option:
    """A value of `url_options`: what an option means, and how to read it.

        url_options = {"db": Option("the database", int, 0), "jwt": Option("a token", secret=True)}

    `type` converts text, and raises `ValueError` for text that it cannot take; `bool` takes true
    or false. A keyword that is not text arrives as it is. An option that is not given has its
    `default`. A `secret` shows in no message, and any other option may. A `pathlib.Path` arrives
    absolute, and stays the same file when the location opens again in another working directory.
    """

    help: str
    type: Callable[[Any], Any] = str
    default: Any = None
    secret: bool = False


Declared: TypeAlias = Mapping[str, str | Option]


class _Values(dict[str, Any]):
    """Leaves out an option with no value, so that `**` and `get` keep their own defaults."""

    unset: frozenset[str] = frozenset()

    def __missing__(self, name: str) -> None:
        if name not in self.unset:
            raise KeyError(name)


def values(
    given: Mapping[str, Any], declared: Declared, shown: Container[str]
) -> Mapping[str, Any]:
    """The options as their backend or layer gets them: converted, and with defaults."""
    found = _Values(given)
    for name, option in declared.items():
        if not isinstance(option, Option):
            continue
        value = given.get(name)
        value = option.default if value is None else value
        if isinstance(value, str):
            found[name] = _convert(name, value, option, name in shown)
        elif value is not None:
            found[name] = value
        else:
            found.unset |= {name}
    return found


def absolute_paths(given: Mapping[str, Any], declared: Declared) -> dict[str, pathlib.Path]:
    """Where the options that are declared as paths lead from the working directory."""
    paths = {}
    for name, option in declared.items():
        value = given.get(name)
        is_path = isinstance(option, Option) and option.type is pathlib.Path
        if is_path and isinstance(value, str | os.PathLike):
            if not value or "\0" in str(value):
                raise InvalidUrlError(f"option {name!r} must be a path, not empty or with a NUL")
            paths[name] = pathlib.Path(os.path.expanduser(value)).absolute()
    return paths


def parse_bool(text: str) -> bool:
    try:
        return _BOOLEANS[text.lower()]
    except KeyError:
        raise ValueError("it must be true or false") from None


def is_secret(name: str, declaration: str | Option | None) -> bool:
    if isinstance(declaration, Option):
        return declaration.secret
    return bool(_SECRET_NAME.search(name))


def may_show(name: str, value: object, declaration: str | Option | None, *, typed: bool) -> bool:
    """Tells whether an option may appear in messages. A `typed` one was part of the URL's text."""
    if not _is_printable(value) or is_secret(name, declaration):
        return False
    if isinstance(declaration, Option):
        return True
    is_flag = isinstance(value, bool) or value in ("true", "false")
    return is_flag or name in _HARMLESS_NAMES or (typed and declaration is not None)


def _is_printable(value: object) -> bool:
    """An object may hold anything, and a URL with '@' or '?' may hold a password or a signature."""
    return isinstance(value, str | int | float) and not re.search("[@?]", str(value))


def _convert(name: str, text: str, option: Option, is_shown: bool) -> Any:
    try:
        return parse_bool(text) if option.type is bool else option.type(text)
    except Exception as error:
        # A converter's message tends to repeat its input.
        cause = f": {error}" if is_shown else ""
    raise InvalidUrlError(f"option {name!r} ({option.help}) is not valid{cause}")
