"""All that the command prints goes through here, so that stored text stays text."""

import enum
import json
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ckptfs._inspect.text import printable
from ckptfs.cli.fitting import GAP, fit_columns, shortened, terminal_width, width_of

_LONGEST_VALUE = 60
_WIDEST_COLUMN = 80
_LONGEST_DECIMAL_BITS = 2000  # Python may refuse to print longer integers in decimal.


class Exit(enum.IntEnum):
    OK = 0
    FOUND_PROBLEMS = 1
    USAGE = 2
    NOT_FOUND = 3
    UNREADABLE = 4
    FAILED = 5
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def say(line: str = "") -> None:
    print(printable(line))


def complain(kind: str, message: object) -> None:
    print(f"ckptfs: {kind}: {printable(str(message))}", file=sys.stderr)


def say_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    right: Collection[str] = (),
    spare: Sequence[str] | None = None,
) -> None:
    """Aligns columns, those named in `right` to the right, and drops the empty ones.

    With `spare`, the columns that matter least in that order, the table fits the terminal.
    """
    cells = [dict(zip(header, map(printable, row), strict=True)) for row in rows]
    lines = [{c: c for c in header}, *cells] if cells else []
    width = None if spare is None else terminal_width()
    widest = math.inf if width else _WIDEST_COLUMN
    widths = {
        column: max(n for n in (width_of(line[column]) for line in lines) if n <= widest)
        for column in header
        if any(row[column] for row in cells)
    }
    if width and widths:
        widths = fit_columns(widths, width, spare or ())
    for line in lines:
        padded = []
        for column, room in widths.items():
            text = shortened(line[column], width and room)
            padding = " " * (room - width_of(text))
            padded.append(padding + text if column in right else text + padding)
        print(shortened((" " * GAP).join(padded).rstrip(), width))


def say_json(report: object) -> None:
    print(json.dumps(_strict_json(report), indent=2))


def _strict_json(value: object) -> object:
    """Turns what JSON lacks, NaN included, into strings."""
    if isinstance(value, dict):
        return {str(key): _strict_json(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict_json, value))
    value = python_value(value)
    if isinstance(value, int):
        return value if value.bit_length() <= _LONGEST_DECIMAL_BITS else hex(value)
    if value is None or isinstance(value, str):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else repr(value)


def python_value(value: Any) -> Any:
    """A numpy scalar as Python's own."""
    return value.item() if hasattr(value, "dtype") else value


def brief(value: object) -> str:
    value = python_value(value)
    is_huge = isinstance(value, int) and value.bit_length() > _LONGEST_DECIMAL_BITS
    spelled = f"{value:#x}" if is_huge else repr(value)
    return spelled if len(spelled) <= _LONGEST_VALUE else spelled[: _LONGEST_VALUE - 3] + "..."


def leaf_name(path: Sequence[object]) -> str:
    return "/".join(map(str, path)) if path else "(root)"
