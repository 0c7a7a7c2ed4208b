"""The two things that a save may hold, and how the drafts of their trees make one checkpoint."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ckptfs._commit.record import Draft
from ckptfs._formats.base import METRICS_ITEM
from ckptfs._formats.native.views import checkpoint_views
from ckptfs._model.documents import JsonValue, to_json
from ckptfs._model.items import process_file
from ckptfs._model.tree import PyTree


@dataclass(frozen=True)
class Content(abc.ABC):
    """All but `metadata` is by its folder, the empty name being the checkpoint's own."""

    trees: Mapping[str, PyTree]
    metadata: JsonValue
    json_items: Mapping[str, JsonValue] = field(default_factory=dict)
    files: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)
    own_states: Mapping[str, bytes] = field(default_factory=dict)
    """This process's file of each item that has one for every process."""
    own_trees: Mapping[str, PyTree] = field(default_factory=dict)

    @abc.abstractmethod
    def draft(self, trees: Mapping[str, Draft], states: Sequence[Mapping[str, bytes]]) -> Draft:
        """Completes the drafts of its trees to a checkpoint's, with each process's `own_states`."""


class SingleTree(Content):
    @classmethod
    def of(cls, tree: PyTree, metadata: JsonValue) -> "SingleTree":
        return cls({"": tree}, metadata)

    def draft(self, trees: Mapping[str, Draft], states: Sequence[Mapping[str, bytes]]) -> Draft:
        (draft,) = trees.values()
        draft.info["metadata"] = self.metadata
        draft.views.update(checkpoint_views(draft, {}, {}, {}))
        return draft


@dataclass(frozen=True)
class Step(Content):
    copied_states: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)
    """The files of all processes, for a copy."""
    writer: JsonValue = None
    """By which one manager knows another's steps."""

    def draft(self, trees: Mapping[str, Draft], states: Sequence[Mapping[str, bytes]]) -> Draft:
        values, by_process = self.json_items, dict(self.copied_states)
        for name in self.own_states:
            by_process[name] = {process_file(i, len(states)): s[name] for i, s in enumerate(states)}
        info: dict[str, object] = {
            "json_items": list(values),
            "metrics": values.get(METRICS_ITEM),
            "metadata": self.metadata,
        }
        extras = {
            "file_items": [*self.files],
            "process_items": [*by_process],
            "writer": self.writer,
        }
        info.update((name, extra) for name, extra in extras.items() if extra)
        draft = Draft(info=info, body=to_json(values), items=dict(trees))
        draft.views.update(checkpoint_views(draft, values, self.files, by_process))
        return draft
