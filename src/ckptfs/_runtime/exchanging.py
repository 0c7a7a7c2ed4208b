"""Moving host arrays between the processes of a team, through JAX's collectives.

`_reading/sharing.py` calls this on the user's thread, on every process, in the same order. Arrays
travel as raw words in frames of a few fixed sizes, on one device of each process. So no dtype can
lose a bit, and what is compiled does not depend on the arrays. A frame has lanes, and the arrays in
one lane follow each other from frame to frame.

A process that waits in a collective hears nothing else. All that can fail therefore comes before an
exchange of the team's, and from there on each process sends every frame, whatever befalls it. If
one dies there, the others give up on the collective after a time.
"""

import collections
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ckptfs._chunks.memory import allocate
from ckptfs._model import dtypes, grid
from ckptfs._model.dtypes import Array, DType
from ckptfs._runtime.devices import moving_bits
from ckptfs._runtime.team import Team
from ckptfs.errors import ProcessError

_AXIS = "processes"
_WORD = np.dtype("uint32")
_ALIGNMENT = 16  # The widest element, so that none is cut in two by the end of a frame.
_LEAST_LANE_BYTES = 1 << 10
_LARGEST_FRAME_BYTES = 32 << 20
_LONGEST_FRAME_SECONDS = 55.0  # Below the 100 s after which JAX itself ends every process.
_LONGEST_TRIAL_SECONDS = 600.0  # The first collective also connects the processes.


class Parcel(NamedTuple):
    values: Array
    """What is sent, or where it lands. It has any strides, and is not empty."""
    dtype: DType
    """The dtype on the way, from which it is converted as it lands."""


_Lane: TypeAlias = collections.deque[tuple[int, Parcel]]
"""Parcels with their offsets, in order."""
_Send: TypeAlias = Callable[[Array, float], Array]
"""Sends a frame, and waits so many seconds for the one that comes back."""


class _Route(NamedTuple):
    """One compiled collective."""

    lanes: int
    lane_bytes: int
    shifts: tuple[int, ...] | None = None
    """How many processes further each lane goes. If None, lane i goes to process i; but a single
    lane is summed, and so reaches all."""


class Exchange:
    """Takes about three times `frame_bytes` of memory, which must be the same on all."""

    def __init__(self, team: Team, frame_bytes: int) -> None:
        self._team, self._frame_bytes = team, min(frame_bytes, _LARGEST_FRAME_BYTES)
        firsts = {device.process_index: device for device in reversed(jax.devices())}
        self._devices = tuple(firsts[process] for process in sorted(firsts))

    def obstacle(self) -> str | None:
        """Why the processes cannot exchange arrays, if they cannot. All get the same answer."""
        if len(self._devices) != self._team.size:
            return "not every process has a device"
        route = self._route(1, 1)
        # One that cannot even compile would leave the others waiting in the trial.
        for attempt in (
            self._sender,
            lambda route: self._sender(route)(_frame(route), _LONGEST_TRIAL_SECONDS),
        ):
            problem = None
            try:
                attempt(route)
            except Exception as error:  # Each backend refuses in its own way.
                problem = str(error)
            if problem := self._team.decide(lambda all_: next(filter(None, all_), None), problem):
                return str(problem)
        return None

    def gather(self, message: bytes) -> list[bytes]:
        """Gives every process the messages of all. None of them may be empty."""
        arrays = [np.empty(size, np.uint8) for size in self._team.decide(list, len(message))]
        arrays[self._team.index] = np.frombuffer(message, np.uint8)
        self.spread((p, Parcel(array, array.dtype)) for p, array in enumerate(arrays))
        return [array.tobytes() for array in arrays]

    def spread(self, parcels: Iterable[tuple[int, Parcel]]) -> None:
        """Sends each parcel from its process to all others. All list them in the same order."""
        sent, received, length = _Lane(), _Lane(), 0
        for sender, parcel in parcels:
            (sent if sender == self._team.index else received).append((length, parcel))
            length += _room_for(parcel)
        route = self._route(1, length)
        self._move(route, length, {0: sent}, {0: received})

    def swap(
        self, sent: Mapping[int, Sequence[Parcel]], received: Mapping[int, Sequence[Parcel]]
    ) -> None:
        """Both are by the other process, which lists the same parcels in the same order."""
        me, size = self._team.index, self._team.size
        longest = max((sum(map(_room_for, parcels)) for parcels in sent.values()), default=0)
        offer = longest, sorted((process - me) % size for process in sent)
        length, shifts = self._team.decide(_widest, offer)
        if 0 < len(shifts) <= size // 4:  # Most lanes between all and all would be empty.
            route = self._route(len(shifts), length)._replace(shifts=tuple(shifts))
            to = {(me + shift) % size: lane for lane, shift in enumerate(shifts)}
            of = {(me - shift) % size: lane for lane, shift in enumerate(shifts)}
        else:
            route = self._route(size, length)
            to = of = {process: process for process in range(size)}
        outgoing = {to[process]: _lane(parcels) for process, parcels in sent.items()}
        incoming = {of[process]: _lane(parcels) for process, parcels in received.items()}
        self._move(route, length, outgoing, incoming)

    def _move(
        self, route: _Route, length: int, outgoing: dict[int, _Lane], incoming: dict[int, _Lane]
    ) -> None:
        send, frame = self._sender(route), _frame(route)
        self._team.confirm()
        try:
            sums = _run(send, frame, length, outgoing, incoming)
        except ProcessError:
            self._team.disband()
            raise
        if not self._team.decide(functools.partial(_has_all_arrived, route), sums):
            raise ProcessError(
                "the processes received other bytes than were sent. While they read together, no "
                "other thread may run collectives; together=False reads without any"
            )

    def _route(self, lanes: int, length: int) -> _Route:
        """There are two widths: a narrow one keeps a few bytes from costing a whole frame."""
        widest = max(self._frame_bytes // lanes, _LEAST_LANE_BYTES)
        wide = 1 << (widest.bit_length() - 1)
        narrow = max(wide // 32, _LEAST_LANE_BYTES)
        return _Route(lanes, narrow if length <= 8 * narrow else wide)

    def _sender(self, route: _Route) -> _Send:
        with moving_bits():
            return _compile(self._devices, self._team.index, route)


def _widest(offers: list[tuple[int, list[int]]]) -> tuple[int, list[int]]:
    shifts = {shift for _, own in offers for shift in own}
    return max(map(operator.itemgetter(0), offers)), sorted(shifts)


def _room_for(parcel: Parcel) -> int:
    return -(-parcel.values.size * parcel.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _lane(parcels: Iterable[Parcel]) -> _Lane:
    lane, offset = _Lane(), 0
    for parcel in parcels:
        lane.append((offset, parcel))
        offset += _room_for(parcel)
    return lane


def _frame(route: _Route) -> Array:
    shape = route.lanes, route.lane_bytes // _WORD.itemsize
    (frame,) = allocate([(shape, _WORD)], "reading together")
    frame.fill(0)
    return frame


def _run(
    send: _Send,
    frame: Array,
    length: int,
    outgoing: Mapping[int, _Lane],
    incoming: Mapping[int, _Lane],
) -> tuple[int, int]:
    """Sends the frames that lanes of `length` bytes take. Sums the words that went and came."""
    went = came = 0
    failure: BaseException | None = None
    for start in range(0, length, frame[0].nbytes):
        try:
            if start and len(frame) == 1:
                frame.fill(0)  # A sum leaves each word as it is if the others add zeros.
            for number, lane in outgoing.items():
                for values, room in _places(lane, frame[number], start):
                    dtypes.assign(room, values)
        except BaseException as error:
            failure, outgoing, incoming = error, {}, {}
        try:
            arrived = send(frame, _LONGEST_FRAME_SECONDS)
            went, came = went + int(frame.sum(dtype=_WORD)), came + int(arrived.sum(dtype=_WORD))
            for number, lane in incoming.items():
                for values, room in _places(lane, arrived[number], start):
                    dtypes.assign(values, room)
            del arrived
        except ProcessError:
            raise
        except BaseException as error:
            failure, outgoing, incoming = error, {}, {}
    if failure:
        raise failure
    return went, came


def _has_all_arrived(route: _Route, sums: list[tuple[int, int]]) -> bool:
    """A collective that was paired with someone else's may deliver anything, and raise nothing."""
    went, came = zip(*sums, strict=True)
    totals = came if route.lanes == 1 and not route.shifts else [sum(came)]
    return all((total - sum(went)) % 2**32 == 0 for total in totals)


def _places(lane: _Lane, words: Array, start: int) -> Iterator[tuple[Array, Array]]:
    """Pairs the parts of parcels with their room in the stretch of a lane that one frame holds."""
    stop = start + words.nbytes
    while lane and lane[0][0] < stop:
        offset, (values, dtype) = lane[0]
        first = max(0, (start - offset) // dtype.itemsize)
        last = min(values.size, (stop - offset) // dtype.itemsize)
        at = max(0, offset - start)
        parts: Iterable[Array] = [values]
        if last - first < values.size:
            parts = (values[grid.index_of(b)] for b in grid.boxes_of_run(values.shape, first, last))
        for part in parts:
            yield part, np.ndarray(part.shape, dtype, words, at)
            at += part.size * dtype.itemsize
        if last < values.size:
            return
        lane.popleft()


@functools.lru_cache(maxsize=64)
def _compile(devices: tuple[Any, ...], me: int, route: _Route) -> _Send:
    size, spec = len(devices), PartitionSpec(_AXIS)

    def collective(frame: jax.Array) -> Any:
        if route.shifts:
            rings = ([(p, (p + shift) % size) for p in range(size)] for shift in route.shifts)
            moved = [jax.lax.ppermute(frame[n], _AXIS, ring) for n, ring in enumerate(rings)]
            return jax.numpy.stack(moved)
        if route.lanes == 1:
            return jax.lax.psum(frame, _AXIS)
        return jax.lax.all_to_all(frame, _AXIS, 0, 0, tiled=True)

    mesh = Mesh(np.array(devices), (_AXIS,))
    sharding = NamedSharding(mesh, spec)
    shape = size * route.lanes, route.lane_bytes // _WORD.itemsize
    mapped = jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    program = jax.jit(mapped).lower(jax.ShapeDtypeStruct(shape, _WORD, sharding=sharding)).compile()

    def send(frame: Array, seconds: float) -> Array:
        try:
            with moving_bits():
                own = [jax.device_put(frame, devices[me])]
                arrived = program(jax.make_array_from_single_device_arrays(shape, sharding, own))
                return np.asarray(_when_ready(arrived.addressable_data(0), seconds))
        except (RuntimeError, ValueError, TimeoutError) as error:
            raise ProcessError(f"a collective failed, so a process may be dead: {error}") from error

    return send


def _when_ready(array: Any, seconds: float) -> Any:
    """JAX's own wait has no limit."""
    start = time.monotonic()
    while not array.is_ready():
        if (waited := time.monotonic() - start) > seconds:
            raise TimeoutError(f"it did not end within {seconds:g} s")
        time.sleep(min(max(waited / 16, 1e-4), 0.05))
    return array
