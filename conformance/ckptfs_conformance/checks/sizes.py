"""Faults of some sizes only: a chunk's multiples, many parts, and races on large objects."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator

from ckptfs_conformance.boundaries import boundaries
from ckptfs_conformance.check import check
from ckptfs_conformance.payloads import KIB, MIB, MULTIPART, Pattern
from ckptfs_conformance.racing import interleave, points_of
from ckptfs_conformance.sandbox import Sandbox
from ckptfs_conformance.tracing import LIBRARY_LINE, Point
from ckptfs_conformance.verdicts import (
    Skip,
    circumstance,
    describe,
    refusable,
    require,
    require_bytes,
)
from ckptfs_conformance.watchdog import Task

# Between them, these are multiples of most chunk sizes that people and services choose.
_COMMON_MULTIPLES = (
    2 * 1996, 2 * 32_767, 2 * 65_535, 2 * 255 * KIB, 2000 * KIB, 6_000_000, 6_300_000, 6300 * KIB,
    15 * MIB,
)  # fmt: skip
_RARER_MULTIPLES = (
    11 * 13 * 10_000, 2 * (MIB - 1), 14 * MIB, 18 * MIB, 20_000_000, 24_000_000, 24 * MIB, 25 * MIB,
    30_000_000, 32_000_000, 50_000_000, 64 * MIB, 100_000_000, 100 * MIB, 128 * MIB,
)  # fmt: skip
_HEADER_BYTES = (1, 4, 8, 12, 16, 28, 32)
_MOST_BOUNDARIES = 40
_ALWAYS_STORED = 65 * MIB + 3
_SAMPLE_BYTES = 16


def _require_whole(box: Sandbox, name: str, pattern: Pattern) -> None:
    fault = pattern.difference(box.read_raw(name))
    require(not fault, f"read({name!r}) gave {fault}")
    size = box.size(name)
    require(size == pattern.size, f"size({name!r}) gave {size} instead of {pattern.size}")
    if box.capabilities.listable:
        listed = box.sizes(name.rpartition("/")[0])
        require(listed == {name: size}, f"the listing gave {listed} instead of {size} bytes")


def _require_ranges(box: Sandbox, name: str, pattern: Pattern, edge: int) -> None:
    """Ranges that start at, end at, and cross a multiple of `edge`."""
    spans = [(0, edge), (edge, edge), (edge - 1, 2), (edge, 0), (edge - 1, edge + 2), (1, edge - 1)]
    for offset, length in spans:
        if offset + length <= pattern.size:
            what = f"read({name!r}, {offset}, {length})"
            require_bytes(box.read(name, offset, length), pattern.piece(offset, length), what)
    for offset in edge, pattern.size:
        rest = pattern.piece(offset, pattern.size - offset)
        require_bytes(box.read(name, offset), rest, f"read({name!r}, {offset})")
    buffers = bytearray(edge), bytearray(min(edge, pattern.size - edge))
    box.read_into(name, [memoryview(buffer) for buffer in buffers])
    filled = b"".join(buffers)
    require_bytes(filled, pattern.piece(0, len(filled)), f"read_into({name!r})")


def _try_size(box: Sandbox, name: str, size: int, part: int, edge: int | None = None) -> None:
    """An object in one part has `nbytes`, and one in several has none."""
    pattern, sized = box.pattern(size, (size, part)), part >= size
    with circumstance(f"{pattern.size} bytes in parts of {min(part, pattern.size)}"):
        box.write(name, pattern.parts(part, sized=sized))
        _require_whole(box, name, pattern)
        if edge and edge <= pattern.size:
            _require_ranges(box, name, pattern, edge)


@check(
    "size.common_multiples",
    rule="Objects are stored whole at multiples of decimal and odd chunk sizes too.",
    harm="A data file whose size happens to fill its last chunk loses it, or cannot be saved.",
    fix="Count chunks by rounding up. A full last chunk is followed by no empty one, and still "
    "ends the upload.",
    quick=False,
)
def common_multiples(box: Sandbox) -> None:
    sizes = [*_COMMON_MULTIPLES, *(_RARER_MULTIPLES if box.effort.is_thorough else ())]
    for number, size in enumerate(sorted(sizes)):
        with refusable(size > _ALWAYS_STORED and not box.capabilities.streaming_writes):
            _try_size(box, "a/object", size, size if number % 2 else size // 3 + 1)
        box.delete("a/object")


def _cases(edge: int, thorough: bool) -> Iterator[tuple[int, int, int]]:
    """A rank, the size of an object, and the size of its parts. Low ranks are tried first."""
    yield 0, 2 * edge, edge // 2 + 1
    yield 0, edge, edge
    yield 1, edge + 1, edge
    yield 2, 3 * edge + 7, 4 * edge
    yield 2, 2 * edge, 2 * edge
    yield 2, edge, edge // 2 + 1
    if thorough:
        yield from ((3, count * edge, edge) for count in (3, 4, 5, 8, 10, 11, 16, 100))
        # The chunk may count a header, or base64.
        sizes = (*(edge - header for header in _HEADER_BYTES if header < edge), edge * 3 // 4)
        yield from ((3, size, size) for size in sizes)


@check(
    "size.own_boundaries",
    rule="Objects are stored whole, and read by range, at and around the backend's own chunk "
    "sizes and thresholds.",
    harm="A data file of an unlucky size loses its end, or an array loads from the wrong bytes.",
    fix="Use the same comparison with a threshold when writing and reading. The last chunk of a "
    "range is `(end - 1) // chunk`, and an overwrite drops the old chunks beyond the new end.",
    quick=False,
)
def own_boundaries(box: Sandbox) -> str:
    edges, thorough = boundaries(box), box.effort.is_thorough
    # Most small numbers are statuses and counts.
    edges = sorted(edges, key=lambda edge: edge < 1000)[: _MOST_BOUNDARIES * (4 if thorough else 1)]
    if not edges:
        raise Skip("the backend's code names no size")
    cases = [(*case, edge) for edge in edges for case in _cases(edge, thorough)]
    left, chosen = box.effort.boundary_bytes, []
    for rank, size, part, edge in sorted(cases):
        if size <= min(left, box.largest_object or size) and (thorough or rank < 2 or edge >= 1000):
            left -= size
            chosen.append((edge, size, part))

    def try_edge(edge: int) -> None:
        # From large to small on one key, so that each write has old chunks to drop.
        own = sorted((case for case in chosen if case[0] == edge), reverse=True)
        for number, (_, size, part) in enumerate(own):
            ranged = number == 0 or (size, part) == (2 * edge, 2 * edge)
            with refusable(size > _ALWAYS_STORED and not box.capabilities.streaming_writes):
                _try_size(box, f"{edge}/object", size, part, edge if ranged else None)
        box.delete(f"{edge}/object")

    tried = sorted({edge for edge, _, _ in chosen})
    box.each(try_edge, [edge for edge in tried if edge < 256 * KIB])
    for edge in tried:
        if edge >= 256 * KIB:  # One at a time, to spare memory.
            try_edge(edge)
    return f"{len(tried)} sizes, up to {max(tried, default=0):,}"


@check(
    "size.many_parts",
    rule="An object of more than ten upload parts or chunks is stored whole and in order, and "
    "takes no other object's place.",
    harm="Large data files come back shuffled or cut short.",
    fix="Order parts by number, not by name. Page through the list of parts, and compose in "
    "several steps where the service limits one. If there is a limit, set `max_object_bytes`.",
    quick=False,
)
def many_parts(box: Sandbox) -> str:
    usual = box.effort.largest_part
    part = max([usual, *(edge for edge in boundaries(box) if edge <= 2 * usual)])
    box.write("earlier/object", b"earlier")

    def store(size: int) -> str:
        pattern = box.pattern(size)
        with circumstance(f"an object of {pattern.size} bytes"):
            box.write("large/object", pattern.parts(3 * MIB + 1, sized=True))
            _require_whole(box, "large/object", pattern)
            offset = pattern.size * 7 // 8
            rest = pattern.piece(offset, pattern.size - offset - 1)
            require_bytes(box.read("large/object", offset, len(rest)), rest, "a range near its end")
            box.require_object("earlier/object", b"earlier")
        return f"{pattern.size:,} bytes"

    # Without streaming the core stays far below this, so the storage need not take it.
    with refusable(not box.capabilities.streaming_writes):
        return store(10 * part + 3)
    return store(_ALWAYS_STORED)


def _large_size(box: Sandbox) -> int:
    """Past the usual thresholds, and past the backend's own."""
    usual = _ALWAYS_STORED if box.effort.is_thorough else MULTIPART
    own = (edge + KIB for edge in boundaries(box) if edge + KIB <= _ALWAYS_STORED)
    if (size := box.pattern(max([usual, *own])).size) < KIB:
        raise Skip("max_object_bytes keeps objects small")
    return size


class _Versions:
    """The values that one key has had, and overwriting it with the next."""

    def __init__(self, box: Sandbox, name: str, sizes: list[int]) -> None:
        self._box, self._name, self._sizes = box, name, itertools.cycle(sizes)
        self.patterns: list[Pattern] = []
        self.seconds = 0.0
        """How long the first write took."""
        self.overwrite()

    def overwrite(self) -> None:
        pattern, start = Pattern(next(self._sizes), len(self.patterns)), time.monotonic()
        self.patterns.append(pattern)
        self._box.write(self._name, pattern.parts(4 * MIB, sized=True))
        self.seconds = self.seconds or time.monotonic() - start

    def require_read(self, into: int = 0) -> None:
        """Reads the whole object, with `read_into` if `into` gives its size."""
        if into:
            self._box.read_into(self._name, [data := memoryview(bytearray(into))])
        else:
            data = memoryview(self._box.read_raw(self._name))
        require(
            any(not version.difference(data) for version in self.patterns),
            f"{'read_into' if into else 'read'} gave {data.nbytes} bytes that no write stored",
        )


def _telling_points(small: list[Point], large: list[Point], most: int) -> list[Point]:
    """Of the points that only a large call passes: a loop's second turn, and others all over."""
    new = sorted(set(large) - set(small), key=large.index)
    new = [point for point in new if point.kind != LIBRARY_LINE] or new
    second_turn = [point for point in new if point.visit == 2][:1]
    spread = [new[len(new) * n // most] for n in range(1, most) if new]
    return list(dict.fromkeys(second_turn + spread))


@check(
    "size.read_during_overwrite",
    rule="A large read that overlaps an overwrite gives one version, whole.",
    harm="A reader gets the start of one file and the end of another, or takes it for missing.",
    fix="Tie every request of one read to the version that the first saw: a snapshot, a "
    "generation or `If-Match`. Raise TransientError if that version goes away.",
    quick=False,
)
def read_during_overwrite(box: Sandbox) -> None:
    size = _large_size(box)
    box.write("small", small := box.noise(10))
    # Equal sizes get past a test of the length, and unequal ones show a length that is stale.
    for name, sizes, into in ("equal", [size], size), ("unequal", [size - 99, size - 9, size], 0):
        versions = _Versions(box, name, sizes)
        for length in dict.fromkeys([0, into]):
            read = functools.partial(versions.require_read, length)
            read_small: Callable[[], object] = (
                functools.partial(box.read_into, "small", [memoryview(bytearray(small))])
                if length
                else functools.partial(box.read, "small")
            )
            passed = points_of(box, read_small), points_of(box, read)
            # One overwrite a read, since a second may cause a retry that hides the first.
            for stop in _telling_points(*passed, box.effort.overwrites):
                with circumstance(f"a read of {size} bytes was held at {stop} for an overwrite"):
                    interleave(box, read, versions.overwrite, stop.__eq__, versions.seconds)
        with circumstance(f"{size} bytes were read while they were overwritten"):
            _repeat_during(versions.overwrite, versions.require_read)
        box.delete(name)


def _repeat_during(change: Callable[[], None], look: Callable[[], None]) -> None:
    """Unforced, for what happens on a server or on the backend's own threads."""
    done = threading.Event()

    def keep_looking() -> None:
        look()
        while not done.wait(0.002):
            look()

    looking = Task(keep_looking)
    try:
        change()
    finally:
        done.set()
        looking.wait()
    looking.result()


@check(
    "size.atomic_overwrite",
    rule="A large object, too, changes from its old value to its new one in a single step.",
    harm="A crash or a reader in the gap finds no file, or half of each.",
    fix="Do not delete or patch the old object to make room. Store the new chunks under new "
    "names, switch to them in one step, and only then drop the old ones.",
    quick=False,
)
def atomic_overwrite(box: Sandbox) -> None:
    size = _large_size(box)
    old = Pattern(100, "first")
    box.write("object", old.parts(MIB, sized=True))
    # Small to large, large to large twice, and large to small: each may take its own path.
    for number, (new_size, held) in enumerate(
        [(size, True), (size - 9, True), (size, False), (99, True)]
    ):
        new, start = Pattern(new_size, number), time.monotonic()
        write = functools.partial(box.write, "object", new.parts(4 * MIB, sized=number != 1))
        look = _looker(box, "object", old, new)
        with circumstance(f"while {old.size} bytes were overwritten with {new.size}"):
            look()
            if held:
                interleave(box, write, look, _own_lines(box), time.monotonic() - start)
            else:
                _repeat_during(write, look)
            look()
        old = new


def _own_lines(box: Sandbox) -> Callable[[Point], bool]:
    """Each line on its first two visits, and once time runs short, on its first."""
    start = time.monotonic()

    def is_stop(point: Point) -> bool:
        spent = (time.monotonic() - start) / box.effort.race_seconds
        return point.is_own_line and point.visit <= (2 if spent < 0.1 else 1) and spent < 1

    return is_stop


def _looker(box: Sandbox, name: str, old: Pattern, new: Pattern) -> Callable[[], None]:
    """Cheap looks at both ends of an object. Once one has seen `new`, all later ones must."""
    allowed = [old, new]

    def saw(value: object, of: Callable[[Pattern], object], what: str) -> None:
        fitting = [pattern for pattern in allowed if of(pattern) == value]
        shown = describe(value) if value is None or isinstance(value, bytes) else value
        due = "the old or the new object" if old in allowed else "the new object, seen before"
        require(fitting, f"{what} gave {shown}, which does not fit {due}")
        if old not in fitting:
            allowed[:] = [new]

    def look() -> None:
        for offset in 0, min(old.size, new.size) - _SAMPLE_BYTES, 0:
            piece = functools.partial(Pattern.piece, offset=offset, length=_SAMPLE_BYTES)
            saw(box.find(name, offset, _SAMPLE_BYTES), piece, f"read({name!r}, {offset}, ...)")
        saw(box.find_size(name), lambda pattern: pattern.size, f"size({name!r})")

    return look
