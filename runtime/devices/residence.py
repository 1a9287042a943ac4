"""An array's copies on the devices, and keeping them coherent.

Chunks that run at the same time never disturb each other here: a chunk writes into a device's copy
only where no other chunk of its launch comes near, and tasks that conflict are ordered by the engine.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyopencl as cl
from numpy.typing import NDArray

from runtime.access.boxes import Region, span
from runtime.devices.copies import Bytes
from runtime.devices.crew import Job
from runtime.devices.device import Resources
from runtime.devices.pinning import LEAST_LOCKED_BYTES
from runtime.devices.transfers import Block, staging_pays
from runtime.engine.estimates import Whereabouts
from runtime.errors import DataLost
from runtime.plan.layout import Claim
from runtime.plan.memory import copy_bytes, window
from runtime.plan.moves import Mode
from runtime.plan.validity import HOME, LOST, Ranges, length

_WIDEST_FILL = 16
_BULK = 8  # a smaller part of an array is not worth locking all of it for


@dataclass(slots=True, eq=False)
class Mirror:
    """A device's buffer for a whole array, and the latest commands on it in each queue."""

    resources: Resources
    buffer: cl.Buffer
    writes: dict[int, cl.Event] = field(default_factory=dict)
    reads: dict[int, cl.Event] = field(default_factory=dict)
    used: Job | None = None  # until this is done


class Landing(NamedTuple):
    """The latest placement whose results go to host memory."""

    task: int
    mode: Mode
    done: Job


@dataclass(slots=True)
class Undo:
    """What a claim has changed, in case its launch fails."""

    datum: "Datum"
    written: Ranges
    home: Ranges  # valid there before it
    there: Ranges = ()  # valid on the device before it, or uploaded for it
    missing: Ranges = ()  # uploaded for it
    kept: bool = False  # it is written in the device's copy
    # Known once it has failed:
    launched: bool = False
    torn: Ranges = ()  # that it may have half written in host memory
    landed: Ranges = ()  # that it has overwritten there for good


def loss(device: str, cause: BaseException) -> DataLost:
    error = DataLost(f"data was lost when {device} failed: {cause}")
    error.__cause__ = cause
    return error


def boxes(ranges: Ranges) -> Region:
    return tuple([span(start, stop) for start, stop in ranges])


class Datum(Whereabouts):
    """One stretch of host memory that tasks use."""

    def __init__(self, address: int, nbytes: int) -> None:
        super().__init__(nbytes)
        self.address, self.nbytes, self.everything = address, nbytes, self.expected.places[HOME]
        self.owner: Any = None  # the array that owns the memory
        self.valid = self.expected  # the truth; the engine plans on a copy while it has tasks that use this
        self.mirrors: dict[str, Mirror] = {}
        self.overlaps: list[Datum] = []  # if there are any, it is used in host memory only
        self.lasting = False  # it outlives its tasks, as an rt.array or a job's buffer does
        self.homeward = True  # tasks leave their results in host memory
        self.blank = False  # it is all zeros, which need no upload
        self.holders = self.tasks = self.writers = 0  # the last two in the engine
        self.last_writer: Callable[[Any, int], bool] | None = None  # tells it of a later one, and its storage
        self.superseded = 0  # writers in a row that have left their download to the next
        self.error: BaseException | None = None  # that has left its contents undefined
        self.loss: BaseException | None = None  # of the bytes that are LOST, if any
        self.last_place = HOME
        self.landing: Landing | None = None
        self.lock = threading.RLock()
        self._host: Bytes | None = None

    @property
    def host(self) -> Bytes:
        if self._host is None:
            self._host = window(self.address, self.nbytes, None)
        return self._host

    def whole_claim(self, written: bool) -> Claim:
        return Claim(self.everything, self.everything if written else ())

    def detach(self) -> None:
        """The user has the memory back, and may change or free it."""
        if self.holders == 1:
            self.owner = None
        self.valid.places, self.last_place, self.regret_s = {HOME: self.everything}, HOME, 0

    def is_staged(self, resources: Resources, nbytes: int) -> bool:
        """For a copy of that many bytes. Locks the array's pages if the time for that has come."""
        if resources.pinned.holds(self.owner):
            return False
        if nbytes * _BULK >= self.nbytes >= LEAST_LOCKED_BYTES:
            if self.pinned:
                resources.pinned.lock(self.owner)
            elif self.lasting:
                resources.pinned.lock_if_it_recurs(self.owner, self.nbytes)
                self.pinned = resources.pinned.holds(self.owner)
        return staging_pays(nbytes, resources.pinned.holds(self.owner))

    def claim_at_home(self, claim: Claim) -> Undo:
        for other in self.overlaps and self.overlaps.copy():
            other._claim_at_home(*other.whole_claim(bool(claim.written)))
        return Undo(self, claim.written, self._claim_at_home(*claim))

    def _claim_at_home(self, needed: Ranges, written: Ranges) -> Ranges:
        self.last_place, home = HOME, self.everything
        if written:
            self.blank = False
        if self.mirrors or self.loss:
            with self.lock:
                self.bring_home(needed)
                home = self.valid.places[HOME]
                self.valid.written(HOME, written)
        return home

    def claim_on(self, resources: Resources, claim: Claim) -> tuple[Mirror, Undo, bool]:
        """The caller must upload what the undo calls `missing` to the copy. Also returns whether zeros will do."""
        place = self.last_place = resources.id
        with self.lock:
            if not (mirror := self.mirrors.get(place)):
                mirror = self.mirrors[place] = Mirror(resources, resources.buffers.take(self.nbytes))
            resources.kept.pop(self, None)
            resources.kept[self] = None
            blank = self.blank
            if len(places := self.valid.places) == 1 and places[HOME] is self.everything:  # as for most NumPy arrays
                missing = places[place] = claim.needed
            elif missing := self.valid.missing(place, claim.needed):
                self.bring_home(missing)
                self.valid.copied(place, missing)
            if missing:
                self.regret_s = 0
            places = self.valid.places
            undo = Undo(self, claim.written, places[HOME], places.get(place, ()), missing, True)
            if claim.written:
                self.valid.written(place, claim.written)
                self.blank = False
        return mirror, undo, blank

    def arrived_home(self, ranges: Ranges) -> None:
        with self.lock:
            self.valid.copied(HOME, ranges)

    def bring_home(self, ranges: Ranges) -> None:
        with self.lock:
            for place, part in self.valid.away(ranges):
                mirror = self._source(place)
                self._fetch(mirror, self.host, part, self.is_staged(mirror.resources, length(part)))
                self.valid.copied(HOME, part)
                self.regret_s = 0

    def copy_to(self, target: Bytes, owner: NDArray[Any]) -> None:
        """Straight from where each part is."""
        with self.lock:
            for place, part in self.valid.away(self.everything):
                pinned = (mirror := self._source(place)).resources.pinned
                pinned.lock_if_it_recurs(owner, self.nbytes)
                self._fetch(mirror, target, part, staging_pays(length(part), pinned.holds(owner)))
            for start, stop in self.valid.places[HOME]:
                copy_bytes(target[start:stop], self.host[start:stop])

    def _source(self, place: str) -> Mirror:
        if place == LOST and self.loss:
            raise self.loss.with_traceback(None)
        return self.mirrors[place]

    def _fetch(self, mirror: Mirror, target: Bytes, ranges: Ranges, staged: bool) -> None:
        """It is the only copy, so it gets a second try, which needs no memory for staging."""
        resources = mirror.resources
        for through_slots in (staged, False):
            try:
                return _download(mirror, target, ranges, through_slots)
            except (cl.Error, MemoryError) as error:
                resources.health.note(cause := error)
                resources.finish_downloads()
        self.lose(self.valid.missing(HOME, self.valid.places[resources.id]), lost := loss(resources.id, cause))
        raise lost

    def lose(self, ranges: Ranges, error: BaseException) -> None:
        """Whoever needs them from now on gets the error."""
        with self.lock:
            self.loss = error
            self.valid.written(LOST, ranges)

    def evict(self, place: str) -> None:
        with self.lock:
            if place in self.mirrors:
                try:
                    self.bring_home(self.valid.places.get(place, ()))
                finally:
                    self._drop(place)

    def forget(self) -> None:
        """Nothing uses it any more."""
        with self.lock:
            for place in list(self.mirrors):
                self._drop(place)

    def _drop(self, place: str) -> None:
        mirror = self.mirrors.pop(place)
        self.valid.places.pop(place, None)
        mirror.resources.kept.pop(self, None)
        mirror.resources.buffers.give(mirror.buffer)


def upload(
    resources: Resources, queue: cl.CommandQueue, buffers: dict[int, cl.Buffer], blocks: list[Block]
) -> list[cl.Event]:
    """The blocks must have been announced."""
    return [event for block in blocks for event in resources.sender.send(queue, buffers[block.storage], block)]


def fill_with_zeros(queue: cl.CommandQueue, buffer: cl.Buffer, ranges: Ranges) -> list[cl.Event]:
    zeros: Any = bytes(math.gcd(_WIDEST_FILL, *(end for each in ranges for end in each)))
    return [cl.enqueue_fill_buffer(queue, buffer, zeros, start, stop - start) for start, stop in ranges]


def _download(mirror: Mirror, target: Bytes, ranges: Ranges, staged: bool) -> None:
    resources = mirror.resources
    for event in list(mirror.writes.values()):
        event.wait()
    blocks = resources.staging.blocks(0, 0, target, boxes(ranges), staged)
    events, jobs = resources.receiver.receive(resources.down, {0: mirror.buffer}, blocks)
    for event in events:
        event.wait()
    for job in jobs:
        job.wait()


def make_room(resources: Resources, nbytes: int, spared: Collection[Datum], busy: bool = True) -> None:
    """Evict the copies that have been unused longest; if the device is `busy`, once they are out of use."""
    for datum in () if resources.buffers.has_room(nbytes) else resources.kept.copy():
        if datum not in spared and (mirror := datum.mirrors.get(resources.id)):
            if busy and mirror.used:
                mirror.used.join()
            with contextlib.suppress(DataLost):  # which is for those to hear who need it
                datum.evict(resources.id)
            if resources.buffers.has_room(nbytes):
                return
    if busy and not resources.buffers.has_room(nbytes):
        resources.drain()  # for the buffers that chunks under way have borrowed
