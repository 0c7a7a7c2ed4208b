"""Which steps to keep: pure functions of step numbers and metrics."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptfs._manager.calls import check_count
from ckptfs._model.arguments import check_function, check_positive
from ckptfs.errors import InvalidArgumentError


@dataclass(frozen=True)
class Best:
    """Keep the `n` steps with the lowest (`mode="min"`) or highest (`"max"`) value of a metric."""

    metric: str
    n: int = 1
    mode: str = "min"

    def __post_init__(self) -> None:
        check_count("n", self.n)
        if self.mode not in ("min", "max"):
            raise InvalidArgumentError(f"mode must be 'min' or 'max', not {self.mode!r}")


@dataclass(frozen=True)
class StepInfo:
    """A committed step, as the function `keep` is given it."""

    step: int
    metrics: Any = None
    time: float | None = None
    """When it was saved, in seconds since 1970."""


def ranked(best: Best, infos: Iterable[StepInfo]) -> list[int]:
    """The steps that have the metric, best first. NaN is never ranked; ties go to the newer."""
    values = {i.step: i.metrics.get(best.metric) for i in infos if isinstance(i.metrics, dict)}
    sign = 1 if best.mode == "min" else -1
    scored = [
        (sign * value, -step)
        for step, value in values.items()
        if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))
    ]
    return [-negated for _, negated in sorted(scored)]


def explain_unranked(best: Best, infos: Iterable[StepInfo]) -> str:
    def names_in(metrics: object) -> Iterator[str]:
        for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
            if isinstance(value, Mapping):
                yield from (f"{inner} inside {name!r}" for inner in names_in(value))
            else:
                yield repr(name)

    known = sorted({name for info in infos for name in names_in(info.metrics)})
    return (
        f"keep_best ranks steps by {best.metric!r}, and no step has a number under that name at "
        f"the top of its metrics. They have {', '.join(known[:50]) or 'no metrics'}"
    )


@dataclass(frozen=True)
class Retention:
    last: int | None = None
    every: int | None = None
    best: Best | None = None
    keep: Callable[[list[StepInfo]], Iterable[int]] | None = None

    def __post_init__(self) -> None:
        check_positive("keep_last", self.last)
        check_positive("keep_every", self.every)
        check_function("keep", self.keep)
        if not isinstance(self.best, Best | None):
            raise InvalidArgumentError("keep_best must be a ckptfs.Best, such as Best('loss')")

    @property
    def keeps_all(self) -> bool:
        return self == Retention()

    @property
    def needs_metrics(self) -> bool:
        return self.best is not None or self.keep is not None

    def by_name(self, infos: Sequence[StepInfo]) -> set[int]:
        """The steps that are kept for what they are, whichever others there are."""
        kept = {info.step for info in infos if self.every and info.step % self.every == 0}
        if self.keep:
            kept.update(map(operator.index, self.keep(list(infos))))
        return kept

    def by_rank(self, infos: Sequence[StepInfo]) -> set[int]:
        """The steps that are kept for being the newest or the best. The latest is among them."""
        kept = set(sorted(info.step for info in infos)[-(self.last or 1) :])
        return kept.union(ranked(self.best, infos)[: self.best.n] if self.best else ())
