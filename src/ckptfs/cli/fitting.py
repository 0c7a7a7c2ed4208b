"""Making lines and tables fit the terminal. Output to a pipe or a file is never cut."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence

GAP = 2
_NARROWEST = 16
_COMFORTABLE = 40


def terminal_width() -> int | None:
    is_bounded = sys.stdout.isatty() or "COLUMNS" in os.environ
    return shutil.get_terminal_size().columns if is_bounded else None


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def shortened(text: str, width: int | None) -> str:
    """Leaves out the middle, since names differ most at their ends."""
    if width is None or width_of(text) <= width:
        return text
    for kept in range(min(len(text), width - 3), 0, -1):
        short = f"{text[: kept // 3]}...{text[kept // 3 - kept :]}"
        if width_of(short) <= width:
            return short
    return "." * width


def fit_columns(widths: Mapping[str, int], width: int, spare: Sequence[str]) -> dict[str, int]:
    """Narrows the first column and the `spare` ones, and then drops those, in their order."""
    first, fitted = next(iter(widths)), dict(widths)

    def narrow(column: str, least: int) -> None:
        excess = sum(fitted.values()) + GAP * (len(fitted) - 1) - width
        if excess > 0 and fitted.get(column, 0) > least:
            fitted[column] = max(least, fitted[column] - excess)

    for column in spare:
        narrow(column, _NARROWEST)
    narrow(first, min(_COMFORTABLE, width // 2))
    if sum(fitted.values()) + GAP * (len(fitted) - 1) <= width:
        return fitted
    if dropped := next((column for column in spare if column in widths), None):
        return fit_columns({c: w for c, w in widths.items() if c != dropped}, width, spare)
    narrow(first, len(first))
    return fitted
