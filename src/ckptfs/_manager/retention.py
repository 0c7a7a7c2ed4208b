"""Which steps to keep: pure functions of step numbers and metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptfs._model.arguments import check_positive
from ckptfs.errors import InvalidArgumentError


@dataclass(frozen=True)
class Best:
    """Keep the `n` steps with the lowest (`mode="min"`) or highest (`"max"`) value of a metric."""

    metric: str
    n: int = 1
    mode: str = "min"

    def __post_init__(self) -> None:
        check_positive("n", self.n or 0)
        if self.mode not in ("min", "max"):
            raise InvalidArgumentError(f"mode must be 'min' or 'max', not {self.mode!r}")


def ranked(best: Best, metrics: Mapping[int, Any]) -> list[int]:
    """The steps that have the metric, best first. NaN is never ranked; ties go to the newer."""
    values = {step: of.get(best.metric) for step, of in metrics.items() if isinstance(of, dict)}
    sign = 1 if best.mode == "min" else -1
    scored = [
        (sign * value, -step)
        for step, value in values.items()
        if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))
    ]
    return [-negated for _, negated in sorted(scored)]


@dataclass(frozen=True)
class Retention:
    last: int | None = None
    every: int | None = None
    best: Best | None = None

    def __post_init__(self) -> None:
        check_positive("keep_last", self.last)
        check_positive("keep_every", self.every)
        if not isinstance(self.best, Best | None):
            raise InvalidArgumentError("keep_best must be a ckptfs.Best, such as Best('loss')")

    @property
    def keeps_all(self) -> bool:
        return self == Retention()

    def expired(self, metrics: Mapping[int, Any]) -> list[int]:
        """The steps that no rule keeps, oldest first. The latest is always kept."""
        steps = sorted(metrics)
        kept = set(steps if self.keeps_all else steps[-(self.last or 1) :])
        if self.every:
            kept.update(step for step in steps if step % self.every == 0)
        if self.best:
            kept.update(ranked(self.best, metrics)[: self.best.n])
        return [step for step in steps if step not in kept]
