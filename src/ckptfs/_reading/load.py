"""Loading one item: read its structure, match it with the target, fill the arrays."""

from collections.abc import Hashable
from dataclasses import dataclass

from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET, check_budget
from ckptfs._formats.base import Selection
from ckptfs._model.tree import PyTree
from ckptfs._progress import Progress, check_progress
from ckptfs._reading.fill import fill
from ckptfs._reading.match import Leniency, match, select


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Leniency):
    """The keywords of `ckptfs.load` that apply once the checkpoint is found."""

    subtree: Hashable | list[Hashable] = None
    item: str | None = None
    memory_budget: int = DEFAULT_MEMORY_BUDGET
    progress: Progress = None

    def __post_init__(self) -> None:
        check_budget(self.memory_budget)
        check_progress(self.progress)


def load_selection(found: Selection, target: PyTree, options: LoadOptions) -> PyTree:
    source = found.source
    where, stored = source.folder / (found.named or ""), source.read(found.choose(options.item))
    part = (
        (stored.root, ())
        if options.subtree is None
        else select(stored.root, options.subtree, where)
    )
    matched = match(source, stored, *part, target, options, where)
    return matched.build(fill(matched.wanted, options.memory_budget, options.progress))
