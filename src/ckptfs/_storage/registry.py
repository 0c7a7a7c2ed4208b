"""Which `Storage` class serves which URL scheme."""

import functools
import re
from dataclasses import dataclass
from importlib import metadata

from ckptfs._storage.base import Storage
from ckptfs.errors import BackendError, InvalidArgumentError

ENTRY_POINT_GROUP = "ckptfs.backends"

_registered: dict[str, type[Storage]] = {}


@dataclass(frozen=True)
class Provider:
    """An installed package's offer to serve a scheme."""

    package: str
    entry_point: metadata.EntryPoint


def register_backend(scheme: str, cls: type[Storage]) -> None:
    """Makes `cls.from_url` serve `scheme://` in this process, ahead of any installed package."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9+._-]*", scheme):
        raise InvalidArgumentError(f"{scheme!r} is not a URL scheme")
    if not (isinstance(cls, type) and issubclass(cls, Storage)):
        raise InvalidArgumentError(f"the backend for {scheme}:// must be a Storage subclass")
    _registered[scheme.lower()] = cls


def schemes() -> list[str]:
    return sorted({*_registered, *providers()})


@functools.cache
def providers() -> dict[str, list[Provider]]:
    found: dict[str, list[Provider]] = {}
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        package = entry_point.dist.name if entry_point.dist else "unknown"
        found.setdefault(entry_point.name.lower(), []).append(Provider(package, entry_point))
    return found


def find_backend(scheme: str) -> type[Storage] | None:
    """Imports only this scheme's class, so that a broken plug-in breaks no other."""
    if scheme in _registered:
        return _registered[scheme]
    offers = providers().get(scheme)
    if not offers:
        return None
    if len({offer.entry_point.value for offer in offers}) > 1:
        rivals = " and ".join(sorted(f"{o.package} ({o.entry_point.value})" for o in offers))
        raise BackendError(
            f"{scheme}:// is claimed by {rivals}. Uninstall one, or choose with "
            "ckptfs.register_backend"
        )
    described = f"the {scheme}:// backend of package {offers[0].package}"
    try:
        cls = offers[0].entry_point.load()
    except Exception as error:
        raise BackendError(f"{described} failed to import: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Storage)):
        raise BackendError(f"{described} is not a Storage subclass")
    return cls
