"""Laying a target over a stored tree: what to load, as what, and how to put the result together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckptfs._chunks.stored import StoredTree
from ckptfs._formats.base import Source
from ckptfs._model import dtypes, tree
from ckptfs._model.dtypes import DType
from ckptfs._model.limits import MAX_DEPTH
from ckptfs._model.tree import ArrayLeaf, Node, Path, PyTree, describe
from ckptfs._reading.fill import AsJax, Wanted
from ckptfs._reading.ref import ArrayRef, Lazy, ref_of, scalar_ref
from ckptfs._runtime.pytrees import VALUE_TYPES, take_apart
from ckptfs.errors import TreeMismatchError

_MOST_LISTED = 50
_ABSENT: Any = object()


@dataclass(frozen=True, kw_only=True)
class Leniency:
    """How the result may differ from what is stored."""

    partial: bool = False
    keep_missing: bool = False
    cast: bool = False
    as_numpy: bool = False


class _Branch(NamedTuple):
    rebuild: Callable[[list[PyTree]], PyTree]
    children: list[object]


class _Loaded(NamedTuple):
    """Stands for the next loaded array, or for the scalar that `convert` makes of it."""

    convert: Callable[[PyTree], PyTree] | None = None


_AS_IT_IS = _Loaded()


class Match(NamedTuple):
    outline: object
    wanted: list[Wanted]

    def build(self, arrays: Sequence[PyTree]) -> PyTree:
        """Puts the result together from the `wanted` arrays."""
        return _build(self.outline, iter(arrays))


def _build(outline: object, arrays: Iterator[PyTree]) -> PyTree:
    if type(outline) is _Loaded:
        return outline.convert(next(arrays)) if outline.convert else next(arrays)
    if type(outline) is _Branch:
        return outline.rebuild([_build(child, arrays) for child in outline.children])
    return outline


def match(
    source: Source,
    stored: StoredTree,
    node: Node,
    path: Path,
    target: PyTree,
    leniency: Leniency,
    where: object,
) -> Match:
    """Lays a target, if there is one, over `node`, which is at `path` in `stored`."""
    matcher = _Matcher(source, stored, leniency)
    outline = matcher.as_saved(node) if target is None else matcher.as_target(target, node, path)
    if problems := matcher.problems:
        rest = len(problems) - _MOST_LISTED
        listed = problems[:_MOST_LISTED] + [f"and {rest} more"] * (rest > 0)
        raise TreeMismatchError("\n  ".join([f"{where} does not match the target:", *listed]))
    return Match(outline, matcher.wanted)


def find_child(node: Node, key: Hashable) -> Any:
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


def select(root: PyTree, subtree: object, where: object) -> tuple[Node, Path]:
    node, path = root, Path()
    for key in subtree if isinstance(subtree, tuple | list) else [subtree]:
        if (found := find_child(node, key)) is _ABSENT:
            known = [key for key, _ in tree.children(node) or ()][:_MOST_LISTED]
            raise TreeMismatchError(
                f"{where} has no subtree {describe((*path, key))}; the keys there are {known}. "
                "For a deeper part, pass a tuple of keys"
            )
        node, path = node[found], (*path, found)
    return node, path


class _Matcher:
    """Walks the trees once. Its methods return outlines, and note the arrays in the same order."""

    def __init__(self, source: Source, stored: StoredTree, leniency: Leniency) -> None:
        self._source, self._stored, self._allows = source, stored, leniency
        self.wanted: list[Wanted] = []
        self.problems: list[str] = []

    def as_saved(self, node: Node) -> object:
        if type(node) is ArrayLeaf:
            jax = AsJax(node.type, node.type.key_impl) if node.type.loads_as_jax else None
            return self._add(ArrayRef(self._source, self._stored, node), jax)
        if (parts := take_apart(node)) is None:
            return node
        return _Branch(parts.rebuild, list(map(self.as_saved, parts.children)))

    def _add(self, ref: ArrayRef, jax: AsJax | None, loaded: _Loaded = _AS_IT_IS) -> _Loaded:
        self.wanted.append(Wanted(ref, None if self._allows.as_numpy else jax))
        return loaded

    def as_target(self, target: PyTree, node: PyTree, path: Path) -> object:
        if len(path) > MAX_DEPTH:
            return self._differs(path[:3], "the target is nested too deep, or contains itself")
        parts = None if isinstance(target, Lazy) else take_apart(target)
        is_container = tree.children(node) is not None
        if parts is None and target is not None:
            if node is _ABSENT or node is None or (is_container and not node):
                if not self._allows.keep_missing:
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
            self.as_target(child, _ABSENT if stored is _ABSENT else node[stored], (*path, key))
            for key, child, stored in zip(parts.keys, parts.children, found, strict=True)
        ]
        return _Branch(parts.rebuild, outlines)

    def _unwanted(self, node: Node, path: Path) -> None:
        if not self._allows.partial and node is not _ABSENT:
            for leaf_path, leaf in tree.leaves(node, path):
                if leaf is not None:
                    self._differs(leaf_path, "only in the checkpoint (partial=True skips it)")

    def _differs(self, path: Path, how: str) -> object:
        self.problems.append(f"leaf {describe(path)}: {how}")
        return None

    def _leaf(self, target: PyTree, stored: Node, path: Path) -> object:
        if type(stored) is ArrayLeaf:
            if isinstance(target, str | bytes):
                return self._differs(path, f"stored as an array, wanted as {type(target).__name__}")
            return self._array(target, ArrayRef(self._source, self._stored, stored), path)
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
        return self._array(target, scalar_ref(self._source, path, values), path)

    def _array(self, target: PyTree, ref: ArrayRef, path: Path) -> object:
        shape, jax, loaded = ref.shape, None, _AS_IT_IS
        wanted_shape: tuple[int, ...] = ()
        if (kind := type(target)) in VALUE_TYPES:
            if not (self._allows.cast or _family(np.asarray(kind()).dtype) == _family(ref.dtype)):
                return self._differs(path, _needs_cast(ref.dtype, kind.__name__))
            loaded = _Loaded(lambda values: kind(values.item()))
        elif not (hasattr(target, "shape") and hasattr(target, "dtype")):
            return self._differs(path, f"the target has a {kind.__name__}, not an array")
        else:
            wanted_shape = shape if target.shape is None else tuple(target.shape)
            if isinstance(followed := self._follow(target, ref), str):
                return self._differs(path, followed)
            ref, jax = followed
            if isinstance(target, np.generic):
                loaded = _Loaded(lambda values: values[()])
            elif jax and jax.key_impl and not isinstance(target, Lazy):
                shape = shape[:-1]
        if shape != wanted_shape:
            return self._differs(path, f"stored with shape {shape}, wanted with {wanted_shape}")
        return self._add(ref, jax, loaded)

    def _follow(self, target: PyTree, ref: ArrayRef) -> tuple[ArrayRef, AsJax | None] | str:
        """The array with the target's dtype and kind, or what stands in the way."""
        kind, stored, dtype, may_cast = ref.leaf.type, ref.dtype, target.dtype, self._allows.cast
        if isinstance(target, Lazy):
            own = ref_of(target).leaf.type
            jax = AsJax(own, own.key_impl) if own.loads_as_jax else None
            may_cast |= dtype != own.metadata.dtype  # The user asked for it, with astype.
        elif dtype is None or isinstance(dtype, np.dtype | type | str):
            jax = AsJax(kind, None, target) if hasattr(target, "sharding") else None
            dtype = stored if dtype is None else dtype
        else:
            from ckptfs._runtime.placing import key_impl_of

            jax, dtype = AsJax(kind, key_impl_of(dtype), target), np.uint32
        key_impl = jax.key_impl if jax else None
        if key_impl != kind.key_impl and not (may_cast and None in (key_impl, kind.key_impl)):
            return _needs_cast(kind.key_impl or stored, key_impl or dtype)
        if dtype == stored:
            return ref, jax
        if (wanted := dtypes.storable(np.dtype(dtype))) is None:
            return f"cannot be loaded as {dtype}"
        if not (may_cast or wanted == stored or _family(wanted) == _family(stored) == "float"):
            return _needs_cast(stored, wanted)
        return ref.astype(wanted), jax


def _family(dtype: DType) -> str:
    return "float" if dtypes.is_float(dtype) else "int" if dtypes.is_integer(dtype) else dtype.kind


def _needs_cast(stored: object, wanted: object) -> str:
    return f"stored as {stored}, wanted as {wanted} (cast=True allows converting)"
