"""Laying a target over a stored tree: what to load, as what, and how to put the result together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckptfs._api.stored_array import StoredArray
from ckptfs._model import dtypes, tree
from ckptfs._model.dtypes import Array, DType
from ckptfs._model.limits import MAX_DEPTH
from ckptfs._model.tree import ArrayLeaf, ArrayType, Path, describe
from ckptfs._model.zarr_metadata import ArrayMetadata
from ckptfs._runtime.pytrees import VALUE_TYPES, take_apart
from ckptfs.errors import TreeMismatchError

_MOST_LISTED = 50
_ABSENT = object()


@dataclass(slots=True, eq=False)
class Slot:
    """One array to produce."""

    path: Path
    type: ArrayType
    source: ArrayLeaf | Array
    dtype: DType
    is_jax: bool
    key_impl: str | None = None
    like: Any = None
    """The target leaf, whose sharding to take. None means the saved one."""
    convert: Callable[[Any], Any] | None = None
    """Makes a scalar of the loaded array."""
    value: Any = None


class _Branch(NamedTuple):
    rebuild: Callable[[list[Any]], Any]
    children: list[Any]


def build(outline: Any) -> Any:
    """Puts the result together, once every slot has its value."""
    if type(outline) is Slot:
        return outline.convert(outline.value) if outline.convert else outline.value
    if type(outline) is _Branch:
        return outline.rebuild(list(map(build, outline.children)))
    return outline


def find_child(node: Any, key: Any) -> Any:
    """The stored key that `key` stands for. Orbax stores every key as a string."""
    if isinstance(node, dict):
        if key in node:
            return key
        if str(key) in node:
            return str(key)
    number = (
        int(key)
        if isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 19
        else key
    )
    if isinstance(node, dict):
        return number if number in node else _ABSENT
    is_index = (
        isinstance(node, list | tuple) and isinstance(number, int) and 0 <= number < len(node)
    )
    return number if is_index else _ABSENT


def select(root: Any, subtree: Any, where: object) -> tuple[Any, Path]:
    node, path = root, tuple[Any, ...]()
    for key in subtree if isinstance(subtree, tuple | list) else [subtree]:
        if (found := find_child(node, key)) is _ABSENT:
            known = [key for key, _ in tree.children(node) or ()][:_MOST_LISTED]
            raise TreeMismatchError(
                f"{where} has no subtree {describe((*path, key))}; the keys there are {known}. "
                "For a deeper part, pass a tuple of keys"
            )
        node, path = node[found], (*path, found)
    return node, path


@dataclass
class Matcher:
    partial: bool = False
    keep_missing: bool = False
    cast: bool = False
    as_numpy: bool = False

    def __post_init__(self) -> None:
        self.slots: list[Slot] = []
        self._problems: list[str] = []

    def as_saved(self, node: Any) -> Any:
        if type(node) is ArrayLeaf:
            kind = node.type
            is_jax = kind.is_jax or kind.key_impl is not None
            return self._add(
                Slot(node.path, kind, node, kind.metadata.dtype, is_jax, kind.key_impl)
            )
        if (parts := take_apart(node)) is None:
            return node
        return _Branch(parts.rebuild, list(map(self.as_saved, parts.children)))

    def as_target(self, target: Any, node: Any, path: Path, where: object) -> Any:
        outline = self._match(target, node, path)
        if problems := self._problems:
            rest = len(problems) - _MOST_LISTED
            listed = problems[:_MOST_LISTED] + [f"and {rest} more"] * (rest > 0)
            raise TreeMismatchError("\n  ".join([f"{where} does not match the target:", *listed]))
        return outline

    def _add(self, slot: Slot) -> Slot:
        slot.is_jax &= not self.as_numpy
        self.slots.append(slot)
        return slot

    def _match(self, target: Any, node: Any, path: Path) -> Any:
        if len(path) > MAX_DEPTH:
            return self._differs(path[:3], "the target is nested too deep, or contains itself")
        parts = None if isinstance(target, StoredArray) else take_apart(target)
        is_container = tree.children(node) is not None
        if parts is None and target is not None:
            if node is _ABSENT or node is None or (is_container and not node):
                if not self.keep_missing:
                    self._differs(path, "only in the target (keep_missing=True keeps its value)")
                return target
            if is_container:
                return self._differs(path, "a leaf in the target, but a subtree in the checkpoint")
            return self._leaf(target, node, path)
        if parts is None or not is_container:
            if parts and parts.keys and node is not _ABSENT and node is not None:
                return self._differs(path, "a subtree in the target, but a leaf in the checkpoint")
            self._unwanted(node, path)
            if parts is None:
                return None
        found = [find_child(node, key) for key in parts.keys]
        if isinstance(node, dict):
            # A key that matches exactly is not also there for its look-alike.
            exact = {key for key in parts.keys if key in node}
            found = [
                _ABSENT if f in exact and f != k else f
                for k, f in zip(parts.keys, found, strict=True)
            ]
        used = set(found)
        for key, child in tree.children(node) or ():
            if key not in used:
                self._unwanted(child, (*path, key))
        outlines = [
            self._match(child, _ABSENT if stored is _ABSENT else node[stored], (*path, key))
            for key, child, stored in zip(parts.keys, parts.children, found, strict=True)
        ]
        return _Branch(parts.rebuild, outlines)

    def _unwanted(self, node: Any, path: Path) -> None:
        if not self.partial and node is not _ABSENT:
            for leaf_path, leaf in tree.leaves(node, path):
                if leaf is not None:
                    self._differs(leaf_path, "only in the checkpoint (partial=True skips it)")

    def _differs(self, path: Path, how: str) -> None:
        self._problems.append(f"leaf {describe(path)}: {how}")

    def _leaf(self, target: Any, stored: Any, path: Path) -> Any:
        if type(stored) is ArrayLeaf:
            if isinstance(target, str | bytes):
                return self._differs(path, f"stored as an array, wanted as {type(target).__name__}")
            return self._array(target, stored.type, stored, path)
        if type(stored) is type(target):
            return stored
        values = None if isinstance(stored, str | bytes) else np.asarray(stored)
        if (
            values is None
            or isinstance(target, str | bytes)
            or dtypes.storable(values.dtype) is None
        ):
            return self._differs(
                path, f"stored as {type(stored).__name__}, wanted as {type(target).__name__}"
            )
        if type(stored) is int and isinstance(dtype := getattr(target, "dtype", None), np.dtype):
            # A Python int has no width of its own, so any integer type that holds it will do.
            fitted = values.astype(dtype) if dtypes.is_integer(dtype) else values
            values = fitted if fitted.item() == stored else values
        kind = ArrayType(ArrayMetadata((), values.dtype.name, ()))
        return self._array(target, kind, values, path)

    def _array(self, target: Any, kind: ArrayType, source: ArrayLeaf | Array, path: Path) -> Any:
        stored = kind.metadata
        slot = Slot(path, kind, source, stored.dtype, is_jax=False)
        may_cast, shape = self.cast, stored.shape
        wanted_shape: tuple[int, ...]
        if type(target) in VALUE_TYPES:
            wanted_shape, slot.convert = (), lambda values: type(target)(values.item())
            may_cast |= _family(np.asarray(type(target)()).dtype) == _family(stored.dtype)
            if not may_cast:
                return self._differs(path, _needs_cast(stored.dtype, type(target).__name__))
        elif not (hasattr(target, "shape") and hasattr(target, "dtype")):
            return self._differs(path, f"the target has a {type(target).__name__}, not an array")
        else:
            wanted_shape = shape if target.shape is None else tuple(target.shape)
            if problem := self._follow(slot, target):
                return self._differs(path, problem)
            if slot.key_impl and not isinstance(target, StoredArray):
                shape = shape[:-1]
        if shape != wanted_shape:
            return self._differs(path, f"stored with shape {shape}, wanted with {wanted_shape}")
        return self._add(slot)

    def _follow(self, slot: Slot, target: Any) -> str | None:
        """Gives a slot the target's kind and dtype, or says what stands in the way."""
        stored, dtype, may_cast = slot.dtype, target.dtype, self.cast
        slot.like, slot.is_jax = target, hasattr(target, "sharding")
        if isinstance(target, StoredArray):
            kind = target._leaf.type
            slot.is_jax, slot.key_impl = kind.is_jax or bool(kind.key_impl), kind.key_impl
            may_cast |= dtype != kind.metadata.dtype  # The user asked for it, with astype.
        elif isinstance(target, np.generic):
            slot.convert = lambda values: values[()]
        elif dtype is None:
            dtype = stored
        elif not isinstance(dtype, np.dtype | type | str):
            from ckptfs._runtime.placing import key_impl_of

            slot.key_impl, slot.is_jax, dtype = key_impl_of(dtype), True, np.uint32
        if slot.key_impl != slot.type.key_impl and not (
            may_cast and None in (slot.key_impl, slot.type.key_impl)
        ):
            return _needs_cast(slot.type.key_impl or stored, slot.key_impl or dtype)
        if dtype != stored:
            if (wanted := dtypes.storable(np.dtype(dtype))) is None:
                return f"cannot be loaded as {dtype}"
            if not (may_cast or wanted == stored or _family(wanted) == _family(stored) == "float"):
                return _needs_cast(stored, wanted)
            slot.dtype = wanted
        return None


def _family(dtype: DType) -> str:
    return "float" if dtypes.is_float(dtype) else "int" if dtypes.is_integer(dtype) else dtype.kind


def _needs_cast(stored: object, wanted: object) -> str:
    return f"stored as {stored}, wanted as {wanted} (cast=True allows converting)"
