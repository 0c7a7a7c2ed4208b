"""Opening one of Flax's files. Its arrays stay where they are until they are read."""

from ckptfs._chunks.stored import StoredTree
from ckptfs._formats import base
from ckptfs._formats.flax.scan import begins_as_flax, scan_file
from ckptfs._formats.plain_files import PlainSource, Stamp, beginning, blaming
from ckptfs._storage.folder import Folder

_SNIFFED_BYTES = 8


class FlaxFormat(base.Format):
    def open(self, place: base.Place) -> base.Selection | None:
        return base.Selection(_Source(place.folder)) if _is_flax(place) else None

    def summarize(self, place: base.Place) -> base.Summary | None:
        file = place.folder
        summary = base.Summary(None, None, lambda: file.parent.size(file.name))
        return summary if _is_flax(place) else None


def _is_flax(place: base.Place) -> bool:
    if (first := beginning(place, _SNIFFED_BYTES)) is None:
        return False
    # With these names it is a damaged checkpoint rather than none, and a run can get past it.
    name = place.folder.name
    is_blank = name.startswith("checkpoint_") and not any(first)
    return is_blank or name.endswith(".msgpack") or begins_as_flax(first)


class _Source(PlainSource):
    format_name = "Flax's file"

    def __init__(self, file: Folder) -> None:
        super().__init__(file, stamp := Stamp(file.parent, [file.name]))
        self._size = stamp.sizes[file.name]

    def read(self, item: base.Item) -> StoredTree:
        file = self.folder
        with self.unchanged(), blaming(file.parent, file.name):
            return scan_file(file, self._size)
