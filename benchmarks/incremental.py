"""Saving 1 GiB of which a hundredth changes, or all. A jitted step donates and returns the rest."""

import itertools
import pathlib
import shutil
from typing import Any

import jax

import ckptfs
from benchmarks import steps, workloads
from benchmarks.measuring import GIB
from benchmarks.workloads import Tree
from ckptfs.testing import CountingStorage
from ckptfs_backends.local import LocalStorage


def incremental(folder: pathlib.Path, runs: int) -> dict[str, Any]:
    adapters = workloads.normal(8, (GIB // (100 * 8 * 4096 * 4), 4096))
    tree = workloads.large(GIB * 99 // 100) | {f"lora_{n}": a for n, a in adapters.items()}
    results = {}
    for case, changing in (("1% changing", "lora_"), ("all changing", "")):
        (folder / "runs").mkdir()
        results[case], tree = _compare(folder / "runs", tree, changing, runs)
        shutil.rmtree(folder / "runs")
    return results


def _compare(folder: pathlib.Path, tree: Tree, changing: str, runs: int) -> tuple[Any, Tree]:
    train = jax.jit(
        lambda state: {n: a * 1.001 if n.startswith(changing) else a for n, a in state.items()},
        donate_argnums=0,
    )
    counted, written = CountingStorage(LocalStorage(folder)), []
    starts = {
        "incremental": steps.ours(counted / "incremental", incremental=True),
        "plain": steps.ours(counted.inner / "plain"),
    }
    if changing:
        starts |= {
            "Orbax": steps.orbax(folder / "orbax"),
            "floor": steps.blocking(folder / "floor", "floor"),
        }

    def next_tree(step: int) -> Tree:
        nonlocal tree
        if step == len(written):
            written.append(counted.bytes_written)
            tree = train(tree)
        return tree

    results = steps.in_turns(starts, next_tree, range(runs + 2), unmeasured=2)
    workloads.check_same(ckptfs.load(folder / "incremental" / str(runs + 1)), tree)
    totals = [*written, counted.bytes_written]
    most = max(after - before for before, after in itertools.pairwise(totals[2:]))
    return results | {"share_written": most / workloads.nbytes(tree)}, tree
