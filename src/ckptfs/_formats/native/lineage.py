"""Which checkpoints may share cloned files, and so their damage."""

from typing import NamedTuple, Self

from ckptfs._commit.record import Record
from ckptfs._model.documents import expect, expect_count, parsing

FIELD = "lineage"

_suspects: set[str] = set()


class Lineage(NamedTuple):
    origin: str
    """The attempt of the last save that was written in full."""
    saves: int
    """How many have followed that one."""

    @classmethod
    def of(cls, record: Record) -> Self:
        with parsing(record.path):
            origin, saves = record.info.get(FIELD, (record.pointer.attempt, 0))
            return cls(expect(origin, str), expect_count(saves))

    def next(self) -> Self:
        return type(self)(self.origin, self.saves + 1)


def suspect(lineage: Lineage) -> None:
    """Notes that this process has met damage in one of them."""
    _suspects.add(lineage.origin)


def is_suspect(lineage: Lineage) -> bool:
    return lineage.origin in _suspects
