"""`verify`: reading everything, keeping nothing, and reporting all damage."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ckptfs._chunks.reader import (
    DEFAULT_MEMORY_BUDGET,
    ChunkReader,
    Job,
    check_budget,
    job_for,
)
from ckptfs._commit import names
from ckptfs._commit.record import Record, digest
from ckptfs._formats.detect import Contents, find_contents
from ckptfs._model import grid, tree
from ckptfs._model.tree import ArrayLeaf, StoredTree
from ckptfs._progress import Progress, check_progress, reporting
from ckptfs._storage.folder import Folder
from ckptfs._storage.keys import join
from ckptfs._storage.location import Where, located
from ckptfs.errors import CorruptCheckpointError, NotFoundError

_JOBS_AT_ONCE = 20_000
_MOST_PROBLEMS = 10_000


@dataclass(frozen=True)
class Problem:
    """One piece of damage. `file` is relative to the checkpoint; `leaf` is keys joined by `/`."""

    message: str
    file: str | None = None
    leaf: str | None = None

    def __str__(self) -> str:
        return self.message


@dataclass
class Report:
    """What `verify` found. `checked` and `unchecked` say in words how far that goes."""

    problems: list[Problem] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(
            [
                "ok" if self.ok else "damaged",
                *(f"problem: {problem}" for problem in self.problems),
                *(f"checked: {line}" for line in self.checked),
                *(f"not checked: {line}" for line in self.unchecked),
            ]
        )


def verify(
    where: Where,
    *,
    allow_unmarked: bool = False,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: Progress = None,
) -> Report:
    """Checks every checksum of a checkpoint, all its items included.

    Damage goes in the report. Anything else that would stop `load`, such as a missing or
    unfinished checkpoint, is raised.
    """
    check_budget(memory_budget)
    check_progress(progress)
    with located(where) as location:
        try:
            contents = find_contents(Folder(location), allow_unmarked=allow_unmarked)
        except CorruptCheckpointError as error:
            return Report([Problem(str(error))])
        return verify_contents(contents, memory_budget, progress)


def verify_contents(contents: Contents, memory_budget: int, progress: Progress) -> Report:
    verifier = _Verifier(contents)
    trees = verifier.read_trees()
    arrays = {item: tree.arrays(stored.root) for item, stored in trees.items()}
    every = [leaf.type.metadata for leaves in arrays.values() for leaf in leaves]
    with reporting(
        progress, sum(m.chunk_count * m.chunk_bytes for m in every), "Verifying"
    ) as advance:
        for item, stored in trees.items():
            verifier.check_chunks(item, stored, arrays[item], memory_budget, advance)

    report = verifier.report
    if contents.record:
        verifier.check_files(contents.record)
        report.checked.append(
            f"the checksums of the record, of all files and of {len(every)} arrays"
        )
    else:
        report.checked.append(
            "that the metadata parses, the checksums of any index, and that the chunks of "
            f"{len(every)} arrays decode to the right size"
        )
        if bare := sum(not metadata.checksummed for metadata in every):
            report.unchecked.append(
                f"the values of {bare} arrays: Orbax stores no checksums of data"
            )
        report.unchecked.append("strings, scalars and JSON files, which have no checksums")
        if any(metadata.fill is not None for metadata in every):
            report.unchecked.append("missing chunks: this writer left out those that were all zero")
    if report.problems:
        with contextlib.suppress(CorruptCheckpointError), contents.unchanged():
            raise CorruptCheckpointError(report.problems[0].message)
    return report


class _Verifier:
    def __init__(self, contents: Contents) -> None:
        self.report = Report()
        self._contents = contents
        self._problems: dict[object, Problem] = {}

    def read_trees(self) -> dict[str, StoredTree]:
        trees = {}
        for item, kind in self._contents.kinds.items():
            if self._contents.named_item not in (None, item):
                continue
            if kind == "other":
                self.report.unchecked.append(f"the item {item!r}, which needs its own handler")
                continue
            with self._noting():
                stored = self._contents.read(item)
                if kind == "tree":
                    trees[item] = stored
        return trees

    def check_chunks(
        self,
        item: str,
        stored: StoredTree,
        arrays: list[ArrayLeaf],
        memory_budget: int,
        advance: Callable[[int], None],
    ) -> None:
        def note(job: Job, error: CorruptCheckpointError) -> None:
            self._add(Problem(str(error), join(item, job.file) or None, _leaf_name(item, job.leaf)))

        reader = ChunkReader(stored.folder, memory_budget, advance, note)
        jobs: list[Job] = []
        for leaf in arrays:
            metadata = leaf.type.metadata
            try:
                for position in grid.chunks_touching(metadata.region, metadata.chunks):
                    if len(self._problems) >= _MOST_PROBLEMS:
                        return
                    jobs.append(job_for(stored, leaf, position, ()))
                    if len(jobs) == _JOBS_AT_ONCE:
                        reader.run(jobs)
                        jobs = []
            except CorruptCheckpointError as error:
                self._add(Problem(str(error), None, _leaf_name(item, leaf)))
        reader.run(jobs)

    def check_files(self, top: Record) -> None:
        """Checks what loading does not read: sizes, the index, and the files for Orbax."""
        if self._contents.status.marker != top.pointer.encode():
            message = f"{top.folder / names.MARKER} was edited, though it still says the same"
            self._add(Problem(message, names.MARKER))
        self._check_record("", top)
        for item, pointer in top.items.items():
            if self._contents.named_item in (None, item):
                with self._noting(file=join(item, pointer.record_name)):
                    self._check_record(item, Record(top.folder / item, pointer))

    def _check_record(self, item: str, record: Record) -> None:
        with self._noting(file=join(item, record.pointer.record_name)):
            record.check_views()
        sizes, hashed = record.sizes, {**record.blobs, **record.views}

        def check(name: str) -> None:
            try:
                size = record.folder.size(name)
                if size != sizes[name]:
                    fault = f"has {size} bytes instead of {sizes[name]}"
                elif name in hashed and digest(record.folder.read(name)) != hashed[name][1]:
                    fault = "is damaged: its checksum is wrong"
                else:
                    return
            except NotFoundError:
                fault = "is missing"
            advice = ". Only Orbax needs it, and ckptfs.cleanup restores it" * (
                name in record.views
            )
            self._add(Problem(f"{record.folder / name} {fault}{advice}", join(item, name)))

        record.folder.map(check, sizes)

    @contextlib.contextmanager
    def _noting(self, file: str | None = None) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            self._add(Problem(str(error), file))

    def _add(self, problem: Problem) -> None:
        if self._problems.setdefault(problem.message, problem) is problem:
            self.report.problems.append(problem)


def _leaf_name(item: str, leaf: ArrayLeaf) -> str:
    return join(item, "/".join(map(str, leaf.path)))
