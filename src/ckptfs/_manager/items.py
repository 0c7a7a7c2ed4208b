"""Sorting what a step holds into pytrees and JSON values."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptfs._commit import names
from ckptfs._formats.base import METRICS_ITEM
from ckptfs._formats.native.tree_json import is_unicode
from ckptfs._model import dtypes
from ckptfs._model.limits import MAX_DEPTH
from ckptfs.errors import InvalidArgumentError

_RESERVED = {
    name.lower() for name in (*names.ORBAX_FILES, names.MARKER, names.LOCK, METRICS_ITEM, "d")
}


def check_item_name(name: object) -> None:
    if (
        not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,99}", name))
        or name.lower() in _RESERVED
    ):
        raise InvalidArgumentError(
            f"{name!r} cannot name an item: use letters, digits, '_' and '-', and none of "
            f"{sorted(_RESERVED)}"
        )


def sort_items(
    state_name: str, state: Any, items: Mapping[str, Any] | None, metrics: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the pytrees and the JSON values. An item is JSON if JSON keeps it exactly."""
    trees, values = {state_name: state}, {}
    for label, given in (("items", items), ("metrics", metrics)):
        if not isinstance(given, Mapping | None):
            raise InvalidArgumentError(f"{label} must be a dict, not {type(given).__name__}")
    for name in items or ():
        check_item_name(name)
    if len({name.lower() for name in (state_name, *(items or ()))}) <= len(items or ()):
        raise InvalidArgumentError(
            f"items need names of their own, and {state_name!r} is the state's"
        )
    for name, value in sorted((items or {}).items()):
        if _is_json(value, 0):
            values[name] = copy.deepcopy(value)
        else:
            trees[name] = value
    if metrics is not None:
        values[METRICS_ITEM] = _plain_metric("", metrics)
    return trees, values


def _is_json(value: Any, depth: int) -> bool:
    if type(value) is dict and all(type(key) is str and is_unicode(key) for key in value):
        value = list(value.values())
    if type(value) is list:
        return depth < MAX_DEPTH and all(_is_json(child, depth + 1) for child in value)
    if type(value) is int:
        return value.bit_length() < 4096
    return (
        value is None or type(value) in (bool, float) or (type(value) is str and is_unicode(value))
    )


def _plain_metric(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain_metric(str(key), child) for key, child in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    dtype = getattr(value, "dtype", None)
    is_real = (
        isinstance(dtype, np.dtype) and dtype.kind != "c" and dtypes.storable(dtype) is not None
    )
    if is_real and value.size == 1:
        return np.asarray(value).item()
    raise InvalidArgumentError(f"metric {name!r} must be a single number or a string")
