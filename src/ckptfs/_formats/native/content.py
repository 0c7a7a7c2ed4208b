"""The two things that a save may hold, and how the drafts of their trees make one checkpoint."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass

from ckptfs._commit.record import Draft
from ckptfs._formats.base import METRICS_ITEM
from ckptfs._formats.native.views import checkpoint_views
from ckptfs._model.documents import JsonValue, to_json
from ckptfs._model.tree import PyTree


@dataclass(frozen=True)
class Content(abc.ABC):
    trees: Mapping[str, PyTree]
    """By their folder within the checkpoint, the empty name being the checkpoint's own."""
    metadata: JsonValue

    @abc.abstractmethod
    def draft(self, trees: Mapping[str, Draft]) -> Draft:
        """Completes the drafts of `trees` to that of a checkpoint."""


class SingleTree(Content):
    @classmethod
    def of(cls, tree: PyTree, metadata: JsonValue) -> "SingleTree":
        return cls({"": tree}, metadata)

    def draft(self, trees: Mapping[str, Draft]) -> Draft:
        (draft,) = trees.values()
        draft.info["metadata"] = self.metadata
        draft.views.update(checkpoint_views(draft, {}))
        return draft


@dataclass(frozen=True)
class Step(Content):
    json_items: Mapping[str, JsonValue]

    def draft(self, trees: Mapping[str, Draft]) -> Draft:
        values = self.json_items
        info = {"json_items": list(values), "metrics": values.get(METRICS_ITEM)}
        draft = Draft(info={**info, "metadata": self.metadata}, items=dict(trees))
        draft.body = to_json(values)
        draft.views.update(checkpoint_views(draft, values))
        return draft
