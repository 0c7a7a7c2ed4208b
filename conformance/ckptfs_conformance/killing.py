"""Killing a second process at a chosen line of the backend's code."""

import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

from ckptfs import Location
from ckptfs_conformance.child import Job, die
from ckptfs_conformance.peer import Peer
from ckptfs_conformance.sandbox import Sandbox
from ckptfs_conformance.tracing import OWN_LINE, Point, traced

_FEWEST_KILLS = 6
_KILLING_SECONDS = 2.0


def die_at(stop: Point | None, job: Job, location: Location) -> list[Point]:
    points: list[Point] = []

    def at_point(point: Point) -> None:
        points.append(point)
        if point == stop:
            die()

    traced(location.storage, lambda: job(location), at_point)
    return points


def doomed(box: Sandbox, peer: Peer, job: Callable[..., Any], *arguments: Any) -> Any:
    bound = functools.partial(job, *arguments)
    return box.call("a second process", lambda: peer.run_doomed(bound))


def kill_points(box: Sandbox, points: list[Point]) -> Iterator[tuple[int, Point]]:
    """The backend's own lines, in random order, for as long as time allows."""
    lines = [point for point in points if point.kind == OWN_LINE] or points
    random.Random(box.target.seed).shuffle(lines)
    start = time.monotonic()
    for number, point in enumerate(lines):
        if number >= _FEWEST_KILLS and time.monotonic() - start > _KILLING_SECONDS:
            return
        yield number, point
