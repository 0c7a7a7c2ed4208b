"""One walk over a user's pytree, which parts what stays from step to step from what changes.

It runs on the caller's thread for every save, so it does little for each leaf. Every leaf is
checked, and no value is read. Two trees with equal outlines are stored in the same way.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from ckptfs._model import dtypes, limits
from ckptfs._model.tree import Node, Path, PyTree, Value, describe
from ckptfs._reading.ref import ArrayRef, Lazy, ref_of
from ckptfs._runtime.pytrees import (
    ARRAY_TYPES,
    VALUE_TYPES,
    is_jax_ref,
    member_value,
    stored_key,
    take_apart,
)
from ckptfs.errors import UnsupportedLeafError

Traits: TypeAlias = tuple[Any, ...] | ArrayRef | None
"""An array's shape and dtype, and for JAX's what `devices.with_traits` adds. None for a value."""


class Fork(NamedTuple):
    """A container. None in its place stands for a leaf."""

    kind: Callable[[Any], Node]
    keys: list[Any]
    spelling: str
    """Tells apart keys that are equal, such as 1 and True."""
    children: list["Fork | None"]


class Outline(NamedTuple):
    root: Fork | None
    traits: list[Traits]
    """Of each leaf, in order."""


class Flattened(NamedTuple):
    outline: Outline
    arrays: list[PyTree]
    """Each a numpy array, a `jax.Array` or an `ArrayRef`."""
    values: list[Value]


def flatten(tree: PyTree, where: object) -> Flattened:
    leaves: list[PyTree] = []
    root = _walk(tree, (), leaves, where)
    flat = Flattened(Outline(root, []), [], [])
    try:
        _sort_leaves(leaves, flat)
    except TypeError as error:
        path = next(itertools.islice(_paths(root, ()), len(flat.outline.traits), None))
        raise unsupported(where, path, error) from None
    return flat


def unsupported(where: object, path: Path, error: TypeError) -> UnsupportedLeafError:
    return UnsupportedLeafError(f"cannot save to {where}: leaf {describe(path)} is or has {error}")


def _walk(node: PyTree, path: Path, leaves: list[PyTree], where: object) -> Fork | None:
    try:
        parts = None if isinstance(node, Lazy) else take_apart(node)
        if parts is None:
            leaves.append(node)
            return None
        if len(path) >= limits.MAX_DEPTH:
            raise TypeError(f"nested more than {limits.MAX_DEPTH} deep, or contains itself")
        keys, children, spelling = parts.keys, parts.children, ""
        if parts.kind not in (list, tuple):
            if set(map(type, keys)) != {str}:
                keys = list(map(stored_key, keys))
                spelling = repr([(key, str(key)) for key in keys])
            if len(set(keys)) != len(keys):
                raise TypeError("a node whose children share a key")
    except TypeError as error:
        raise unsupported(where, path, error) from None
    if parts.kind is dict:
        order = _sorted_positions(keys)  # As JAX does, so that all processes agree.
        keys, children = [keys[i] for i in order], [children[i] for i in order]
    forks: list[Fork | None] = []
    for key, child in zip(keys, children, strict=True):
        if type(child) in ARRAY_TYPES:
            leaves.append(child)
            forks.append(None)
        else:
            forks.append(_walk(child, (*path, key), leaves, where))
    return Fork(parts.kind, keys, spelling, forks)


def _sorted_positions(keys: list[Any]) -> list[int]:
    try:
        return sorted(range(len(keys)), key=keys.__getitem__)
    except TypeError:
        return sorted(range(len(keys)), key=lambda position: repr(keys[position]))


def _paths(node: Fork | None, path: tuple[Hashable, ...]) -> Iterator[Path]:
    if node is None:
        yield path
    else:
        for key, child in zip(node.keys, node.children, strict=True):
            yield from _paths(child, (*path, key))


def _sort_leaves(leaves: list[PyTree], flat: Flattened) -> None:
    readers: dict[type, Callable[[PyTree], tuple[PyTree, Traits]]] = {}
    traits, arrays, values = flat.outline.traits, flat.arrays, flat.values
    last: tuple[Any, ...] = ()
    for leaf in leaves:
        read = readers.get(type(leaf)) or readers.setdefault(type(leaf), _reader_for(leaf))
        held, found = read(leaf)
        (values if found is None else arrays).append(held)
        if type(found) is tuple:
            found = last = last if found == last else _interned(found)
        traits.append(found)


@functools.lru_cache(maxsize=1024)
def _interned(traits: tuple[Any, ...]) -> tuple[Any, ...]:
    """Equal traits become one object, so that outlines compare without calling into JAX."""
    return traits


def _reader_for(leaf: PyTree) -> Callable[[PyTree], tuple[PyTree, Traits]]:
    if isinstance(leaf, np.ndarray) and not hasattr(leaf, "mask"):
        return lambda array: (np.asarray(array), (array.shape, array.dtype))
    if isinstance(leaf, Lazy):
        return lambda stored: (ref := ref_of(stored), ref)
    if isinstance(leaf, enum.Enum):
        return lambda member: (_plain_value(member_value(member)), None)
    if leaf is None or isinstance(leaf, (*VALUE_TYPES, np.generic)):
        return lambda value: (_plain_value(value), None)
    from ckptfs._runtime import devices

    if is_jax_ref(leaf):
        return lambda ref: devices.with_traits(ref[...])
    if not devices.is_jax_array(leaf):
        raise TypeError(
            f"a value of type {type(leaf).__name__}. Leaves may be arrays, PRNG keys, "
            "numbers, enums, str, bytes or None"
        )
    return devices.with_traits


def _plain_value(value: PyTree) -> Value:
    if value is None or (
        isinstance(value, np.generic) and dtypes.storable(value.dtype) is not None
    ):
        return value
    for kind in VALUE_TYPES:
        if isinstance(value, kind):
            return cast(Value, value if type(value) is kind else kind(value))
    raise TypeError(f"a value of type {type(value).__name__}")
