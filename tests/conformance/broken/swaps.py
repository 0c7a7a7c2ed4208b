"""Faults of `compare_and_swap` and `is_link`."""

import contextlib
import os
import threading
from pathlib import Path

from ckptfs import NotFoundError, UnsupportedError
from tests.conformance.bases import Files, FiveMethods, Swapping, SwappingFiles
from tests.conformance.broken import fails


@fails("swap.compares", "gave True")
class SwapsAlways(Swapping):
    def matches(self, stored, expected):
        return stored is not None


@fails("swap.compares", "gave True")
class ComparesLengths(Swapping):
    def matches(self, stored, expected):
        return stored is not None and len(stored) == len(expected)


@fails("swap.compares", "gave True")
class ComparesInATextCollation(Swapping):
    def matches(self, stored, expected):
        return stored is not None and stored.lower().rstrip() == expected.lower().rstrip()


@fails("swap.compares", "gave True")
class ComparesTheFirstBlock(Swapping):
    def matches(self, stored, expected):
        return stored is not None and stored[:4096] == expected[:4096]


@fails("swap.compares", "gave False")
class TakesEmptyForMissing(Swapping):
    def matches(self, stored, expected):
        return bool(stored) and stored == expected


@fails("swap.compares", "gave False")
class CountsChangedRows(Swapping):
    def compare_and_swap(self, key, expected, data):
        return super().compare_and_swap(key, expected, data) and data != expected


@fails("swap.compares", "not a bool")
class ForgetsToAnswer(Swapping):
    def compare_and_swap(self, key, expected, data):
        super().compare_and_swap(key, expected, data)


@fails("swap.compares", "instead of")
class ExchangesAndThenCompares(Swapping):
    def compare_and_swap(self, key, expected, data):
        with self.lock:
            stored, self.objects[key] = self.objects.get(key), data
        return stored == expected


@fails("swap.compares", "after compare_and_swap raised UnsupportedError")
class WritesAndThenDeclines(FiveMethods):
    def compare_and_swap(self, key, expected, data):
        self.put(key, data)
        raise UnsupportedError("the server ignored the condition")


@fails("swap.missing_key", "gave True")
class TakesMissingForEmpty(Swapping):
    def matches(self, stored, expected):
        return (stored or b"") == expected


@fails("swap.missing_key", "gave True")
class Upserts(Swapping):
    def matches(self, stored, expected):
        return stored in (None, expected)


@fails("swap.missing_key", "NotFoundError")
class RaisesForAMissingKey(Swapping):
    def matches(self, stored, expected):
        if stored is None:
            raise NotFoundError("no such row")
        return stored == expected


@fails("swap.one_winner", "racing swaps")
class ReadsAndThenWrites(FiveMethods):
    def compare_and_swap(self, key, expected, data):
        if self.objects.get(key) != expected:
            return False
        self.put(key, data)
        return True


@fails("swap.never_torn", "gave no object")
class DeletesAndThenInserts(FiveMethods):
    def compare_and_swap(self, key, expected, data):
        with self.lock:
            if self.objects.get(key) != expected:
                return False
            del self.objects[key]
            self.put(key, data)
            return True


@fails("swap.never_torn", "3000 bytes")
class UndoesALostSwap(FiveMethods):
    def compare_and_swap(self, key, expected, data):
        with self.lock:
            stored, self.objects[key] = self.objects[key], data
            if stored != expected:
                self.objects[key] = stored
            return stored == expected


@fails("swap.between_storages", "2 of 2 racing swaps")
class SwapsUnderAnInstanceLock(SwappingFiles):
    def locked(self):
        return vars(self).setdefault("lock", threading.Lock())


@fails("swap.between_storages", "took turns")
class ComparesWithWhatItStoredLast(SwappingFiles):
    def compare_and_swap(self, key, expected, data):
        stored = vars(self).setdefault("stored", {})
        if stored.get(key, expected) != expected:
            return False
        if swapped := super().compare_and_swap(key, expected, data):
            stored[key] = data
        return swapped


@fails("swap.between_processes", "2 of 2 racing swaps")
class SwapsUnderAProcessLock(SwappingFiles):
    lock = threading.Lock()

    def locked(self):
        return self.lock


@fails("swap.killed", "was killed at")
class SwapsUnderALockFile(Files):
    def compare_and_swap(self, key, expected, data):
        lock = Path(self.beside + "lock")
        with contextlib.suppress(FileExistsError), lock.open("x"):
            if swapped := self.fetch(key) == expected:
                self.store(key, data)
            lock.unlink()
            return swapped
        return False


@fails("optional.is_link", "FileNotFoundError")
class StatsAMissingLink(Files):
    def is_link(self, key):
        return os.lstat(self.local_path(key)).st_mode & 0o170000 == 0o120000


@fails("optional.is_link", "gave True")
class TakesFoldersForLinks(Files):
    def is_link(self, key):
        return not os.path.isfile(self.local_path(key))
