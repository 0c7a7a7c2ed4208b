"""Time, CPU time and peak memory of one call. Memory and cache control need Linux."""

import concurrent.futures
import ctypes
import gc
import multiprocessing
import os
import pathlib
import re
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

MIB, GIB = 1 << 20, 1 << 30


def measure(call: Callable[[], Any], kept_bytes: int = 0) -> tuple[Any, dict[str, float]]:
    """`kept_bytes` is the size of the result, which does not count as extra memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    resident, cpu, start = _memory("VmRSS"), time.process_time(), time.perf_counter()
    result = call()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    extra = max(0, _memory("VmHWM") - resident - kept_bytes)
    return result, {"seconds": seconds, "cpu_seconds": cpu, "extra_mib": extra / MIB}


def back_free_memory(nbytes: int) -> None:
    """Touches memory and frees it again.

    A virtual machine may hand idle pages back to its host. Whoever uses them next then pays
    several times the usual page fault, and who that is would depend on the order of the runs.
    """
    np.ones(nbytes, np.uint8)


def summarize(samples: Iterable[dict[str, float]]) -> dict[str, Any]:
    samples = list(samples)
    medians = {name: statistics.median(s[name] for s in samples) for name in samples[0]}
    return {**medians, "each_seconds": [round(sample["seconds"], 4) for sample in samples]}


def evict(folder: pathlib.Path) -> None:
    """Drops a folder's files from the page cache."""
    os.sync()
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_up(folder: pathlib.Path) -> None:
    """Brings a folder's files into the page cache."""
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(MIB):
                pass


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps what one benchmark leaves in the allocator away from the next."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _memory(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) << 10
