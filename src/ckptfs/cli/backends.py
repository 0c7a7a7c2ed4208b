"""`ckptfs backends`: the URL schemes, with their packages, options and capabilities."""

import argparse
import dataclasses
from typing import Any

from ckptfs._storage import registry
from ckptfs.cli.output import Exit, say, say_json
from ckptfs.errors import BackendError


def run(options: argparse.Namespace) -> Exit:
    backends = list(map(_describe, registry.schemes()))
    if options.json:
        say_json(backends)
        return Exit.OK
    for backend in backends:
        _say_backend(backend)
        say()
    say("Every URL also takes commit=rename|marker. Capabilities may vary with the URL.")
    return Exit.OK


def _describe(scheme: str) -> dict[str, Any]:
    packages = sorted({offer.package for offer in registry.providers().get(scheme, [])})
    described: dict[str, Any] = {"scheme": scheme, "packages": packages}
    described |= dict.fromkeys(("class", "options", "capabilities", "error"))
    try:
        cls = registry.find_backend(scheme)
    except BackendError as error:
        return described | {"error": str(error)}
    assert cls is not None
    described["class"] = f"{cls.__module__}.{cls.__qualname__}"
    if cls.url_options is not None:
        described["options"] = {n: getattr(o, "help", o) for n, o in cls.url_options.items()}
    if dataclasses.is_dataclass(cls.capabilities):  # A backend may make it a property.
        described["capabilities"] = dataclasses.asdict(cls.capabilities)
    return described


def _say_backend(backend: dict[str, Any]) -> None:
    scheme = "fsspec+PROTOCOL" if backend["scheme"] == "fsspec" else backend["scheme"]
    say(f"{scheme}://  from {', '.join(backend['packages']) or 'this process'}")
    if backend["error"]:
        return say(f"  unusable: {backend['error']}")
    capabilities = [
        name if value is True else f"{name}={value}"
        for name, value in (backend["capabilities"] or {"depend on the URL": True}).items()
        if value
    ]
    say(f"  class: {backend['class']}")
    say(f"  capabilities: {', '.join(capabilities) or 'none'}")
    options = backend["options"]
    say("  options:" + (" not declared" if options is None else "" if options else " none"))
    for name, meaning in (options or {}).items():
        say(f"    {name}: {meaning}")
