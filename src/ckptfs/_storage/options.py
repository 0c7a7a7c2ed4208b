"""The declared options of a backend or a layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """A value of `url_options`: what an option means, and how to read it."""

    help: str
    type: Callable[[Any], Any] = str
    default: Any = None
    secret: bool = False
