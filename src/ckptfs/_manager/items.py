"""Sorting what a step holds into its kinds of item, and setting iterators from a step again."""

import copy
import functools
import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckptfs._commit import names
from ckptfs._formats.base import METRICS_ITEM, Kind, Selection
from ckptfs._formats.native.content import Step
from ckptfs._formats.native.tree_json import is_unicode
from ckptfs._model import dtypes
from ckptfs._model.documents import JsonValue, to_json
from ckptfs._model.items import Files, PerProcess, count_processes, process_file
from ckptfs._model.limits import MAX_DEPTH
from ckptfs._model.tree import PyTree
from ckptfs._reading.load import LoadOptions, choose_processes, load_selection
from ckptfs._storage.events import Tally
from ckptfs._storage.keys import ancestors, is_key
from ckptfs.errors import InvalidArgumentError

_RESERVED_FILES = {name.lower() for name in (*names.ORBAX_FILES, names.MARKER, names.LOCK)}
_RESERVED_ITEMS = _RESERVED_FILES | {METRICS_ITEM, "d"}


def check_item_name(name: object) -> None:
    if (
        not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,99}", name))
        or name.lower() in _RESERVED_ITEMS
    ):
        raise InvalidArgumentError(
            f"{name!r} cannot name an item: use letters, digits, '_' and '-', and none of "
            f"{sorted(_RESERVED_ITEMS)}"
        )


def sort_items(
    state_name: str, state: PyTree, items: object, metrics: object, metadata: JsonValue
) -> Step:
    """An item is JSON if JSON keeps it exactly. An iterator's state is taken here and now."""
    given = _as_dict("items", items)
    for name in given:
        check_item_name(name)
    if len({name.lower() for name in (state_name, *given)}) <= len(given):
        raise InvalidArgumentError(
            f"items need names of their own, and {state_name!r} is the state's"
        )
    trees, values, files, states, own_trees = {state_name: state}, {}, {}, {}, {}
    for name, item in sorted(given.items()):
        if isinstance(item, Files):
            files[name] = _checked_files(name, item)
        elif isinstance(item, PerProcess) or _has_state(item):
            value = item.value if isinstance(item, PerProcess) else item.get_state()
            if (stored := _as_file(item, value)) is None:
                own_trees[name] = value
            else:
                states[name] = stored
        elif _is_json(item, 0):
            values[name] = copy.deepcopy(item)
        else:
            trees[name] = item
    if metrics is not None:
        values[METRICS_ITEM] = plain_metrics(metrics)
    return Step(trees, metadata, values, files, states, own_trees)


def check_resumable(items: object) -> dict[str, Any]:
    given = _as_dict("items", items)
    for name, item in given.items():
        if not (isinstance(item, PerProcess) or _has_state(item)):
            raise InvalidArgumentError(
                f"resume sets objects that have get_state and set_state, and the item {name!r} is "
                f"a {type(item).__name__}. Read it with load(step, item={name!r})"
            )
    return given


def read_state(
    found: Selection, name: str, item: Any, tally: Tally, alone: bool
) -> Callable[[], object]:
    """Reads an item's state, and returns the call that sets it."""
    source = found.source
    if isinstance(item, PerProcess):
        target = None if _is_json(item.value, 0) else item.value
        value = load_selection(found, target, LoadOptions(item=name), tally, alone)
        return functools.partial(setattr, item, "value", value)
    if source.kinds.get(name) is Kind.PER_PROCESS and isinstance(item.get_state(), bytes):
        count = count_processes(source.file_names(name)) or 0
        (index,) = choose_processes(source, name, count, None, alone)
        value = source.read_file(name, process_file(index, count))
    else:
        value = load_selection(found, None, LoadOptions(item=name), tally, alone)
    return functools.partial(item.set_state, value)


def plain_metrics(metrics: object) -> dict[str, JsonValue]:
    return {str(key): _plain_metric(str(key), v) for key, v in _as_dict("metrics", metrics).items()}


def _as_dict(label: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InvalidArgumentError(f"{label} must be a dict, not {type(given).__name__}")
    return dict(given or {})


def _has_state(item: object) -> bool:
    return all(callable(getattr(type(item), name, None)) for name in ("get_state", "set_state"))


def _as_file(item: object, state: object) -> bytes | None:
    """A process's state as Grain would store it, or None if it needs to be a pytree."""
    if isinstance(state, bytes) and not isinstance(item, PerProcess):
        return state
    # Grain's iterators expect what JSON makes of their state, with lists for tuples.
    if any(cls.__module__.partition(".")[0] == "grain" for cls in type(item).__mro__):
        return json.dumps(state, default=lambda value: value.tolist()).encode()
    return to_json(state) if _is_json(state, 0) else None


def _checked_files(item: str, files: Files) -> dict[str, bytes]:
    folders = {folder for name in files for folder in ancestors(name)}
    for name in files:
        parts = name.lower().split("/")
        if not (is_key(name) and is_unicode(name)) or name in folders:
            problem = "is not a relative path that a file can have"
        elif _RESERVED_FILES.intersection(parts) - {names.AGGREGATE} or "ckptfs-" in name:
            problem = "has a name that ckptfs or Orbax uses itself"
        else:
            continue
        raise InvalidArgumentError(f"the file {name!r} of the item {item!r} {problem}")
    return dict(files)


def _is_json(value: object, depth: int) -> bool:
    if type(value) is dict and all(type(key) is str and is_unicode(key) for key in value):
        value = list(value.values())
    if type(value) is list:
        return depth < MAX_DEPTH and all(_is_json(child, depth + 1) for child in value)
    if type(value) is int:
        return value.bit_length() < 4096
    return (
        value is None or type(value) in (bool, float) or (type(value) is str and is_unicode(value))
    )


def _plain_metric(name: str, value: Any) -> JsonValue:
    if isinstance(value, Mapping):
        return plain_metrics(value)
    dtype = getattr(value, "dtype", None)
    is_real = (
        isinstance(dtype, np.dtype) and dtype.kind != "c" and dtypes.storable(dtype) is not None
    )
    if is_real and value.size == 1:
        # JAX's transfer guard lets only an explicit transfer through.
        is_jax = hasattr(value, "addressable_shards")
        value = np.asarray(sys.modules["jax"].device_get(value) if is_jax else value).item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InvalidArgumentError(f"metric {name!r} must be a single number or a string")
