"""Choosing part of a tree by a name as `show` prints it, and cutting names off at a depth.

The levels of a name are its keys. In a flat dict, as safetensors gives, they are the parts between
its dots.
"""

from typing import NamedTuple

from ckptfs._model import tree
from ckptfs._model.tree import Path, PyTree
from ckptfs.cli.output import leaf_name
from ckptfs.errors import InvalidArgumentError

_MOST_NAMED = 20


class Found(NamedTuple):
    path: Path
    leaf: PyTree
    levels: Path
    skipped: int = 0
    """How many of the levels name the subtree."""

    @property
    def below(self) -> Path:
        return self.levels[self.skipped :]

    def ancestor(self, depth: int) -> Path:
        """Its path, up to `depth` levels below the subtree."""
        kept = self.levels[: self.skipped + depth]
        return kept if self.levels == self.path or not kept else (tree.dotted(kept),)


def leaves_below(root: PyTree, subtree: str | None, where: object) -> list[Found]:
    leaves = list(tree.leaves(root, empty=True))
    is_flat = all(len(path) == 1 and isinstance(path[0], str) for path, _ in leaves)
    found = [Found(p, leaf, (*leaf_name(p).split("."),) if is_flat else p) for p, leaf in leaves]
    if not subtree:
        return found
    for wanted in (subtree, subtree.strip("/.")):
        counts = ((each, _levels_named(each.levels, wanted)) for each in found)
        if chosen := [Found(*each[:3], count) for each, count in counts if count]:
            return chosen
    known = list(dict.fromkeys(leaf_name(each.ancestor(1)) for each in found))
    raise InvalidArgumentError(
        f"{where} has no subtree {subtree!r}. Its names begin with {known[:_MOST_NAMED]}"
    )


def _levels_named(levels: Path, name: str) -> int:
    """How many levels make up `name`, joined by slashes or dots; 0 if it is not their start."""
    for count, level in enumerate(map(str, levels), 1):
        if name == level:
            return count
        if not name.startswith((f"{level}/", f"{level}.")):
            break
        name = name[len(level) + 1 :]
    return 0
