"""Loading a safetensors file into JAX, and writing one, beside `safetensors.flax`.

    python -m benchmarks.safetensors_files

The model is float32 matrices of 16 MiB, each with a bias, and its file is in the page cache. The
two libraries take turns. A load ends when every array is ready on the default device. An export is
synced to the disk, which `safetensors.flax` leaves out, so the benchmark syncs its file for it.
"""

import argparse
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import safetensors.flax

import ckptfs
from benchmarks.measuring import MIB, back_free_memory, measure, summarize

WIDTH = 2048


def make_model(mib: int) -> dict[str, jax.Array]:
    matrix = np.random.default_rng(0).random((WIDTH, WIDTH), np.float32)
    layers = range(max(1, mib * MIB // matrix.nbytes))
    parts = {"weight": matrix, "bias": matrix[0]}
    return {f"h.{n}.{name}": jax.device_put(parts[name] + n) for n in layers for name in parts}


def compare(
    title: str, calls: dict[str, Callable[[], Any]], rounds: int, nbytes: int, kept_bytes: int
) -> None:
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            back_free_memory(2 * nbytes)
            samples[name].append(measure(call, kept_bytes)[1])
    medians = {name: summarize(each) for name, each in samples.items()}
    for name, median in medians.items():
        print(
            f"{title:7} {name:17} {median['seconds']:6.3f} s  {median['cpu_seconds']:6.3f} s of CPU"
            f"  {median['extra_mib']:6.0f} MiB extra"
        )
    ratio = medians["safetensors.flax"]["seconds"] / medians["ckptfs"]["seconds"]
    print(f"{title:7} ckptfs is {ratio:.1f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default, the temporary one")
    options = parser.parse_args()
    model = make_model(options.mib)
    nbytes = sum(array.nbytes for array in model.values())

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        file = pathlib.Path(folder, "model.safetensors")

        def save_theirs() -> None:
            safetensors.flax.save_file(dict(model), file)
            with file.open("rb") as written:
                os.fsync(written.fileno())

        def load_ours() -> Any:
            with ckptfs.open(file) as opened:
                shapes = {n: jax.ShapeDtypeStruct(a.shape, a.dtype) for n, a in opened.tree.items()}
            return jax.block_until_ready(ckptfs.load(file, shapes))

        exports = {
            "ckptfs": lambda: ckptfs.export(file, model, overwrite=True),
            "safetensors.flax": save_theirs,
        }
        loads = {
            "ckptfs": load_ours,
            "safetensors.flax": lambda: jax.block_until_ready(safetensors.flax.load_file(file)),
        }
        compare("export", exports, options.rounds, nbytes, 0)
        for load in loads.values():
            loaded = load()
            assert loaded.keys() == model.keys()
            assert all(
                isinstance(a, jax.Array) and (a == model[n]).all() for n, a in loaded.items()
            )
            del loaded
        compare("load", loads, options.rounds, nbytes, nbytes)


if __name__ == "__main__":
    main()
