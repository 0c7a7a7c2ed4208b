"""`ckptfs show`: a checkpoint's tree, one leaf a line."""

import argparse
import dataclasses
from typing import Any

from ckptfs._inspect.saved_sharding import saved_sharding
from ckptfs._inspect.statistics import Statistics
from ckptfs._inspect.text import byte_size, number, totals
from ckptfs._model import tree
from ckptfs._model.tree import Path
from ckptfs._reading.ref import Lazy, ref_of
from ckptfs.cli.output import Exit, brief, leaf_name, say, say_json, say_table
from ckptfs.cli.reading import opened, scan

_FIGURES = ("min", "max", "mean", "nan", "inf")
_HEADER = ("LEAF", "TYPE", "SHAPE", "SIZE", "SHARDING", *map(str.upper, _FIGURES), "VALUE")


def run(options: argparse.Namespace) -> Exit:
    with opened(options.checkpoint, options) as checkpoint:
        leaves = dict(tree.leaves(checkpoint.everything(), empty=True))
        arrays = {path: ref_of(leaf) for path, leaf in leaves.items() if isinstance(leaf, Lazy)}
        described = {path: _describe(path, leaf) for path, leaf in leaves.items()}
        if options.stats:
            seen = [Statistics() for _ in arrays]
            groups = [[array] for array in arrays.values()]
            scan(groups, lambda i, block: seen[i].add(*block), options.memory_budget, "Reading")
            for path, statistics in zip(arrays, seen, strict=True):
                described[path]["stats"] = dataclasses.asdict(statistics)
        report = {
            "location": str(checkpoint.location),
            "items": checkpoint.items,
            "metadata": checkpoint.source.metadata,
            "metrics": checkpoint.source.metrics,
            "arrays": len(arrays),
            "parameters": sum(array.size for array in arrays.values()),
            "bytes": sum(array.nbytes for array in arrays.values()),
            "leaves": list(described.values()),
        }
    (say_json if options.json else _say_report)(report)
    return Exit.OK


def _describe(path: Path, leaf: object) -> dict[str, Any]:
    if not isinstance(leaf, Lazy):
        return {"path": path, "type": type(leaf).__name__, "value": leaf}
    array = ref_of(leaf)
    sharding = saved_sharding(array)
    return {
        "path": path,
        "type": "array",
        "dtype": array.metadata.dtype_name,  # Making the dtype may take a slow import.
        "shape": array.shape,
        "chunks": array.metadata.chunks,
        "bytes": array.nbytes,
        "sharding": sharding and str(sharding),
        "key_impl": array.leaf.type.key_impl,
    }


def _say_report(report: dict[str, Any]) -> None:
    say_table(_HEADER, map(_cells, report["leaves"]), {"SIZE", *map(str.upper, _FIGURES)})
    say()
    if report["items"]:
        say(f"items: {', '.join(report['items'])}")
    for name in ("metadata", "metrics"):
        if report[name] is not None:
            say(f"{name}: {report[name]!r}")
    say(totals(report["arrays"], report["parameters"], report["bytes"]))


def _cells(leaf: dict[str, Any]) -> list[str]:
    figures = [leaf.get("stats", {}).get(name) for name in _FIGURES]
    stats = ["" if figure is None else number(figure) for figure in figures]
    if "value" in leaf:
        return [leaf_name(leaf["path"]), leaf["type"], "", "", "", *stats, brief(leaf["value"])]
    kind = leaf["dtype"] + (f" key<{leaf['key_impl']}>" if leaf["key_impl"] else "")
    layout = [str(list(leaf["shape"])), byte_size(leaf["bytes"]), leaf["sharding"] or ""]
    return [leaf_name(leaf["path"]), kind, *layout, *stats, ""]
