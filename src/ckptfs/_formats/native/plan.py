"""A tree made ready for writing: every leaf named, every chunk given its row."""

from dataclasses import dataclass

from ckptfs._formats.native import naming
from ckptfs._model.tree import ArrayLeaf, Layout, Node, Path, describe, leaves
from ckptfs._model.zarr_metadata import checked
from ckptfs.errors import UnsupportedLeafError


@dataclass(frozen=True)
class TreePlan:
    root: Node
    layout: Layout
    entries: list[tuple[Path, Node, str]]
    """The path, value and name of each leaf and each empty container."""
    arrays: list[ArrayLeaf]
    chunk_count: int

    @property
    def fixed_names(self) -> list[str]:
        """The subfolders that hold chunks under names not unique to one attempt."""
        return [leaf.name or "c" for leaf in self.arrays] if self.layout is Layout.ZARR else []


def plan_tree(root: Node, layout: Layout) -> TreePlan:
    found = list(leaves(root, empty=True))
    names = naming.assign_names([path for path, _ in found], layout)
    entries = [(path, value, name) for (path, value), name in zip(found, names, strict=True)]
    arrays, chunk_count = [], 0
    for _, leaf, name in entries:
        if type(leaf) is ArrayLeaf:
            leaf.name, leaf.first_chunk = name, chunk_count
            chunk_count += leaf.type.metadata.chunk_count
            arrays.append(leaf)
    for kind, leaf in {leaf.type: leaf for leaf in arrays}.items():
        try:
            checked(kind.metadata)
        except ValueError as error:  # No reader would accept it.
            raise UnsupportedLeafError(f"cannot save leaf {describe(leaf.path)}: {error}") from None
    return TreePlan(root, layout, entries, arrays, chunk_count)
