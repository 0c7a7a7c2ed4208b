"""The core's threads."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start_thread(run: Callable[[], object], *, daemon: bool = True) -> threading.Thread | None:
    """Starts a thread, or returns None where Python refuses to, as some versions do at exit."""
    context = contextvars.copy_context()  # Which says who listens for events.
    thread = threading.Thread(target=context.run, args=[run], name="ckptfs", daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def parallel_map(function: Callable[[T], R], items: Iterable[T], workers: int) -> list[R]:
    """Maps with up to `workers` threads, the caller's among them.

    After a failure no further item starts, and the first error is raised once all threads have
    stopped. Unlike an executor, this nests, survives fork and works during interpreter exit.
    """
    tasks = list(items)
    if workers <= 1 or len(tasks) <= 1:
        return [function(task) for task in tasks]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    indices = iter(range(len(tasks)))
    lock = threading.Lock()

    def work() -> None:
        try:
            while not errors:
                with lock:
                    index = next(indices, None)
                if index is None:
                    return
                results[index] = function(tasks[index])
        except BaseException as error:
            errors.append(error)

    threads = []
    try:
        for _ in range(min(workers, len(tasks)) - 1):
            if thread := start_thread(work):
                threads.append(thread)
        work()
        for thread in threads:
            thread.join()
    except BaseException as interrupt:
        errors.append(interrupt)
        for thread in threads:
            thread.join()
    if errors:
        raise next((e for e in errors if not isinstance(e, Exception)), errors[0])
    return [results[index] for index in range(len(tasks))]


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Runs `action` every `seconds` during the block, and never after it. Ignores its failures."""
    stop = threading.Event()

    def run() -> None:
        while not stop.wait(seconds):
            with contextlib.suppress(Exception):
                action()

    thread = start_thread(run)
    try:
        yield
    finally:
        stop.set()
        if thread:
            thread.join()
