"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
import datetime
import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptfs._api.verify import verify
from ckptfs._chunks.reader import DEFAULT_MEMORY_BUDGET
from ckptfs._commit.delete import check_deletable, delete
from ckptfs._commit.steps import StandardNameFormat, newest_first
from ckptfs._formats.base import Kind
from ckptfs._formats.detect import find
from ckptfs._formats.native.content import Step
from ckptfs._manager.items import check_item_name, sort_items
from ckptfs._manager.preemption import PreemptionWatch
from ckptfs._manager.retention import Best, Retention, ranked
from ckptfs._manager.run import Run
from ckptfs._manager.schedule import Schedule
from ckptfs._reading.load import LoadOptions, load_selection
from ckptfs._runtime.group import (
    DEFAULT_TIMEOUT,
    Group,
    is_distributed,
    join_group,
)
from ckptfs._storage.folder import Folder
from ckptfs._storage.location import Location, Where, locate, release
from ckptfs._writing.background import PendingSave, wait_for_saves
from ckptfs._writing.job import SaveJob
from ckptfs._writing.plan import check_options, own_metadata, plan_save
from ckptfs.errors import (
    AlreadyExistsError,
    CheckpointError,
    CorruptCheckpointError,
    InvalidArgumentError,
    NotFoundError,
)


class CheckpointManager:
    """The checkpoints of one training run.

        with ckptfs.CheckpointManager("gs://bucket/run", save_every=100, keep_last=3) as run:
            start, state = run.resume(state)
            for step in range(start, 10_000):
                state, loss = train(state)
                run.save(step, state, metrics={"loss": loss})

    Args:
      save_every: Save steps that are multiples of this; None for no such schedule.
      keep_last, keep_every, keep_best: A step stays if any rule keeps it. With none, all stay.
      step_prefix, step_digits: Name folders as `<prefix>_<step>`, padded with zeros.
      save_interval: Also save once this many seconds have passed since the last save.
      on_preemption: After SIGTERM, the next `save` saves and waits. Then "exit" raises
        `SystemExit`, and "continue" only sets `preempted`. None leaves the signal alone.
      state_name: The item that holds the tree.
      allow_unmarked: Count Orbax's steps without a marker. Retention never deletes those.
      compression, layout, memory_budget, alone, timeout: As for `ckptfs.save`.
    """

    def __init__(
        self,
        root: Where,
        save_every: int | None = 1,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        step_prefix: str | None = None,
        step_digits: int | None = None,
        *,
        save_interval: float | datetime.timedelta | None = None,
        on_preemption: str | None = "exit",
        state_name: str = "default",
        allow_unmarked: bool = False,
        compression: str | None = None,
        layout: str = "ocdbt",
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        alone: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._schedule = Schedule(save_every, save_interval)
        self._retention = Retention(keep_last, keep_every, keep_best)
        check_item_name(state_name)
        if on_preemption not in ("exit", "continue", None):
            raise InvalidArgumentError("on_preemption must be 'exit', 'continue' or None")
        self.root: Location = locate(root)
        self.preempted = False
        """Whether a save was made because the job is being stopped."""
        self._where, self._state_name, self._allow_unmarked = root, state_name, allow_unmarked
        self._run = Run(
            Folder(self.root), StandardNameFormat(step_prefix, step_digits), allow_unmarked
        )
        self._options = check_options(
            self.root, False, compression, layout, memory_budget, None, timeout
        )
        self._alone, self._timeout = alone, timeout
        self._on_preemption, self._watch = on_preemption, PreemptionWatch()
        self._pending: PendingSave | None = None
        self._damaged: set[int] = set()
        """Steps that a fallback passed over. They block no save, and are replaced when reached."""

    def save(
        self,
        step: int,
        tree: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        items: Mapping[str, Any] | None = None,
        force: bool = False,
        overwrite: bool = False,
        metadata: Any = None,
    ) -> bool:
        """Starts a background save if one is due, and tells whether it did. Call it every step.

        `force` ignores the schedule, and `overwrite` replaces the step if it exists. `items` are
        further named values: JSON, or any pytree. Raises the failure of the previous save.
        """
        step = _step_number(step)
        is_joint = self._is_joint()
        # Processes must all raise on the same call, so together they wait for one that saves.
        if self._pending and self._pending.done() and not is_joint:
            self.wait()
        may_poll = self._on_preemption and (is_joint or not is_distributed())
        is_preempted = bool(may_poll and self._watch.poll() and not self.preempted)
        if not (self._schedule.is_due(step, self._group) or force or is_preempted):
            return False
        self.wait()
        folder, is_replacement = self._destination(step, overwrite)
        group, options = self._group(), replace(self._options, overwrite=is_replacement)
        with group.preparing():
            trees, values = sort_items(self._state_name, tree, items, metrics)
            content = Step(trees, own_metadata(metadata, folder), values)
            saving = SaveJob(plan_save(folder, content, options, group).snapshot(), group)
        job = _StepJob(saving, step, self._run, self._retention, self._damaged)
        self._pending = PendingSave(folder.location, job, contextlib.ExitStack())
        self._schedule.restart()
        if is_preempted:
            self.wait()
            self.preempted = True
            (self._watch.pass_on if self._on_preemption == "exit" else self._watch.dismiss)()
        return True

    def wait(self) -> None:
        """Waits for the save under way, and raises its failure, once."""
        if pending := self._pending:
            try:
                pending.result()
            finally:
                self._pending = None if pending.done() else pending

    def load(
        self,
        step: int | None = None,
        target: Any = None,
        *,
        fallback: bool = False,
        **load_options: Any,
    ) -> Any:
        """Loads a step, by default the latest, with the options of `ckptfs.load`.

        If the latest is damaged, the error names the newest good one; `fallback` loads that.
        """
        if self._pending:
            wait_for_saves(self._pending.location)
        if step is not None:
            return self._load(self._run.folder_of(_step_number(step)), target, load_options)
        if loaded := self._load_latest(target, fallback, load_options):
            return loaded[1]
        raise NotFoundError(f"{self.root} has no committed step")

    def resume(self, state: Any, *, fallback: bool = False, **load_options: Any) -> tuple[int, Any]:
        """Returns the step to run next and its state: `(0, state)` for a new run."""
        self.wait()
        loaded = self._load_latest(state, fallback, load_options)
        return (loaded[0] + 1, loaded[1]) if loaded else (0, state)

    def rewind(self, step: int) -> None:
        """Deletes every step after `step`, so that the run can go on from there."""
        step = _step_number(step, lowest=-1)
        self.wait()

        def delete_later(_: object) -> None:
            later = [found.folder for found in self._run.steps() if found.number > step]
            for folder in later:
                check_deletable(folder)
            for folder in reversed(later):
                delete(folder)

        self._group().by_leader(delete_later)

    def steps(self) -> list[int]:
        """The committed steps, oldest first. One still being saved is not among them."""
        return sorted({found.number for found in self._run.steps()})

    def latest_step(self) -> int | None:
        return next((found.number for found in self._run.newest_first()), None)

    def best_step(self) -> int | None:
        """The best committed step by the metric of `keep_best`, or None if no step has it."""
        if self._retention.best is None:
            raise InvalidArgumentError("best_step needs keep_best, which names the metric")
        metrics = {found.number: of for found, of in self._run.metrics(self._run.steps())}
        return next(iter(ranked(self._retention.best, metrics)), None)

    def metrics(self, step: int) -> Any:
        """The metrics saved with a step, or None."""
        folder = self._run.folder_of(_step_number(step))
        return find(folder, self._allow_unmarked).source.metrics

    def location(self, step: int) -> Location:
        """Where a step is, or would be, saved."""
        return self._run.folder_of(_step_number(step)).location

    def close(self) -> None:
        """Waits for the save under way, and raises its failure."""
        try:
            self.wait()
        finally:
            release(self.root, self._where)
            self._watch.close()

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_joint(self) -> bool:
        return not self._alone and is_distributed()

    def _group(self) -> Group:
        return join_group(alone=self._alone, timeout=self._timeout)

    def _destination(self, step: int, overwrite: bool) -> tuple[Folder, bool]:
        """Checks that a step may be saved, and says where, and whether that replaces one."""
        replaces = overwrite or step in self._damaged
        latest = None
        for found in self._run.newest_first():
            if found.number < step:
                break
            if found.number == step:
                if not replaces and latest is None:
                    raise AlreadyExistsError(f"{found.folder} exists; overwrite=True replaces it")
                if overwrite or latest is None:
                    return found.folder, True
            elif found.number not in self._damaged:
                latest = latest or found.number
        if latest is not None:
            raise InvalidArgumentError(
                f"cannot save step {step}: {self.root} is already at step {latest}. To go back, "
                f"first call rewind({step - 1}), which deletes the later steps"
            )
        return self._run.usual_folder(step), replaces

    def _load(self, folder: Folder, target: Any, options: dict[str, Any]) -> Any:
        options = {"memory_budget": self._options.memory_budget, **options}
        found = find(folder, options.pop("allow_unmarked", self._allow_unmarked))
        if options.get("item") is None:
            kinds, usual = found.source.kinds, (self._state_name, "state", "pytree")
            options["item"] = next((name for name in usual if kinds.get(name) is Kind.TREE), None)
        return load_selection(found, target, LoadOptions(**options))

    def _load_latest(
        self, target: Any, fallback: bool, options: dict[str, Any]
    ) -> tuple[int, Any] | None:
        steps = self._run.to_resume_from(options.get("allow_unmarked", self._allow_unmarked))
        first_error: CorruptCheckpointError | None = None
        for found in steps:
            tree, error = None, None
            try:
                tree = self._load(found.folder, target, options)
            except CorruptCheckpointError as damage:
                error = damage
            # Each process reads only its own shards, so only some may have met the damage.
            if not (self._group().by_leader(any, error is not None) if fallback else error):
                return found.number, tree
            if not fallback:
                good = next((s.number for s in steps if _is_good(s.folder)), None)
                advice = (
                    "No earlier step is intact"
                    if good is None
                    else (f"The newest good step is {good}; fallback=True loads it")
                )
                raise CorruptCheckpointError(
                    f"step {found.number} is damaged: {error}. {advice}"
                ) from error
            warnings.warn(
                f"passing over damaged step {found.number} of {self.root}: {error}", stacklevel=3
            )
            self._damaged.add(found.number)
            first_error = (
                first_error or error or CorruptCheckpointError(f"{found.folder} is damaged")
            )
        if first_error:
            raise CorruptCheckpointError(f"no step of {self.root} is intact: {first_error}")
        for other in newest_first(self._run.root):
            if other.is_committed:
                warnings.warn(
                    f"{other.folder} is ignored, since its name does not fit step_prefix",
                    stacklevel=3,
                )
                break
        return None


@dataclass(frozen=True)
class _StepJob:
    saving: SaveJob
    step: int
    stored: Run
    retention: Retention
    damaged: set[int]

    def run(self) -> None:
        self.saving.run()
        self.damaged.discard(self.step)
        if self.saving.group.index == 0:
            self.stored.tidy(self.retention, self.saving.plan.folder, self.damaged)


def _is_good(folder: Folder) -> bool:
    try:
        return verify(folder.location, allow_unmarked=True).ok
    except (CheckpointError, NotFoundError):
        return False


def _step_number(step: Any, lowest: int = 0) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = lowest - 1
    if number < lowest or isinstance(step, bool):
        raise InvalidArgumentError(f"a step must be an int of at least {lowest}, not {step!r}")
    return number
