"""Reporting bytes done, to a callback or as a bar on a terminal."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

from ckptfs.errors import InvalidArgumentError

Progress: TypeAlias = bool | Callable[[int, int], object] | None
"""True for a bar if standard error is a terminal, or a function of (bytes done, total)."""


def check_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidArgumentError("progress must be True, or a function of (done, total)")


@contextlib.contextmanager
def reporting(progress: Progress, total: int, label: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that any thread may call with the bytes it has just finished."""
    with _listener(progress, label) as listen:
        lock = threading.Lock()
        done = 0

        def advance(nbytes: int) -> None:
            nonlocal done
            if listen:
                with lock:
                    done = min(total, done + nbytes)
                    listen(done, total)

        advance(0)
        yield advance
        if done < total:
            advance(total)


@contextlib.contextmanager
def _listener(progress: Progress, label: str) -> Iterator[Callable[[int, int], object] | None]:
    if callable(progress):
        yield progress
    elif not (progress and sys.stderr and sys.stderr.isatty()):
        yield None
    else:
        import rich.progress as rich
        from rich.console import Console

        columns = rich.BarColumn(), rich.DownloadColumn(True), rich.TransferSpeedColumn()
        with rich.Progress(
            label, *columns, console=Console(stderr=True), redirect_stdout=False
        ) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
