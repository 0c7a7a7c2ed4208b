"""Reading the sizes and rates that layers take as options."""

import math
import re

from ckptfs import InvalidArgumentError

# "Mb" is left out, since it may mean bits.
_BYTES = re.compile(r"(?!.*[KMGT]i?b)([0-9.]+(?:e[0-9]+)?) *(?i:(?:([kmgt])(i?))?b?)")


def byte_count(value: str | float) -> int:
    """Reads a number of bytes, such as 1000, "100MB" or "2GiB"."""
    if not (match := _BYTES.fullmatch(value.strip()) if isinstance(value, str) else None):
        return math.ceil(_positive(value, "a number of bytes, such as 1000, 100MB or 2GiB"))
    power = " kmgt".index((match[2] or " ").lower())
    unit: int = (1024 if match[3] else 1000) ** power
    return max(1, round(_positive(match[1], "a positive number of bytes") * unit))


def byte_rate(value: str | float) -> int:
    return byte_count(value.removesuffix("/s") if isinstance(value, str) else value)


def rate(value: str | float) -> float:
    return _positive(value, "a positive number")


def _positive(value: str | float, expected: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 < number < math.inf:
        raise InvalidArgumentError(f"expected {expected}, not {value!r}")
    return number
