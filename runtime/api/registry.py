"""The host memory that tasks and lasting arrays hold. No device keeps a copy of anything else."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from runtime.api.request import Request
from runtime.devices.device import Device
from runtime.devices.pinning import Sightings
from runtime.devices.residence import Datum
from runtime.memory.locks import Borrower, write_locks
from runtime.plan.memory import address_of, owner_of
from runtime.plan.validity import HOME, LOST


class Registry:
    """Callers hold the runtime's lock."""

    borrower: Borrower

    def __init__(self, devices: Sequence[Device], learns: bool) -> None:
        self.dead: deque[Datum] = deque()  # of lasting arrays; the garbage collector may add to it at any time
        self._gpus = [device for device in devices if learns and not device.in_place]
        self._locks_pages = any(device.locks_pages for device in self._gpus)
        self.sightings = Sightings()
        self._data: dict[tuple[int, int], Datum] = {}  # by address and length
        self._order: list[tuple[int, int]] = []  # those that are not empty

    def hold(self, request: Request) -> None:
        launch = request.launch
        places = [(launch.addresses[s], nbytes, launch.args[param]) for s, nbytes, param in launch.layout.storages]
        places += [(address_of(image), image.nbytes, launch.args[param]) for param, image in launch.images.items()]
        request.data = [self.datum(*place) for place in places]
        if request.lent:
            request.borrowed = write_locks.borrow(self.borrower, request.lent)

    def release(self, request: Request) -> None:
        data, borrowed, request.data, request.borrowed = request.data, request.borrowed, [], []
        try:
            for datum in data:
                self.let_go(datum)
        finally:
            if borrowed:
                write_locks.give_back(borrowed)

    def datum(self, address: int, nbytes: int, array: Any) -> Datum:
        """Adds a holder."""
        if not (datum := self._data.get(key := (address, nbytes))):
            datum = self._data[key] = Datum(address, nbytes)
            if nbytes:
                self._find_overlaps(datum)
        if datum.owner is None:
            self.attach(datum, array)
        datum.holders += 1
        return datum

    def attach(self, datum: Datum, array: NDArray[Any]) -> None:
        datum.owner = owner = owner_of(array)
        datum.pinned = self._locks_pages and self.sightings.recurs(owner, datum.nbytes)
        for device in () if datum.pinned else self._gpus:
            datum.pinned |= device.is_open and device.resources.pinned.holds(owner)

    def bury(self) -> None:
        while self.dead:
            self.let_go(self.dead.popleft())

    def _find_overlaps(self, datum: Datum) -> None:
        order, key = self._order, (datum.address, datum.nbytes)
        index = later = bisect_left(order, key)
        near = []
        if index:  # whatever else begins earlier and reaches this far overlaps the nearest one
            near = [nearest := self._data[order[index - 1]], *nearest.overlaps]
        while later < len(order) and order[later][0] < datum.address + datum.nbytes:
            near.append(self._data[order[later]])
            later += 1
        order.insert(index, key)
        for other in near:
            overlap = other.address < datum.address + datum.nbytes and datum.address < other.address + other.nbytes
            if overlap and other not in datum.overlaps:
                datum.overlaps.append(other)
                other.overlaps.append(datum)

    def let_go(self, datum: Datum) -> None:
        datum.holders -= 1
        if datum.holders:
            return
        del self._data[key := (datum.address, datum.nbytes)]
        if datum.nbytes:
            del self._order[bisect_left(self._order, key)]
        try:
            if datum.mirrors:
                try:
                    # What a task left to a later one that did not write it after all.
                    if datum.homeward and datum.valid.missing(HOME, datum.everything):
                        datum.bring_home(datum.valid.missing(LOST, datum.everything))
                finally:
                    datum.forget()
        finally:
            for other in datum.overlaps:
                other.overlaps.remove(datum)
