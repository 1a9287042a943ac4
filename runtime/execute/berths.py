"""Lets a bound plan serve other NumPy arrays of the same kind, one call after another.

Between calls its buffers stand for no array and nothing else knows of them, but they keep their memory on the device.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from runtime.devices.pinning import LEAST_LOCKED_BYTES, PinnedMemory, Sightings
from runtime.memory.buffers import Buffer, Buffers
from runtime.memory.locks import Loan, write_locks
from runtime.memory.owners import principal_of
from runtime.plan.memory import address_of, owner_of
from runtime.plan.residence import Residence, on_the_host


class Place(Struct):
    """For one array."""

    param: int
    buffer: Buffer
    loan: Loan
    kind: tuple[Any, ...]  # the array's dtype, shape and flags
    alignment: int
    written: bool
    locked: bool  # the plan counts on the bus reaching its pages
    writer: Any  # these two are the buffer's, after the plan
    after: Residence


class Berth:
    """Callers hold the lock."""

    def __init__(
        self,
        places: Sequence[Place],
        residents: Sequence[tuple[int, Buffer]],
        in_place: Sequence[tuple[int, int]],
        buffers: Buffers,
        pinned: PinnedMemory | None,
        sightings: Sightings | None,
    ) -> None:
        """`residents` are its lasting buffers by parameter. `in_place` has the slots and parameters of the others."""
        self.places, self._residents, self.in_place = places, residents, in_place
        self._buffers, self._pinned, self._sightings = buffers, pinned, sightings
        self._loans, self.is_vacant = [place.loan for place in places], False
        self._copies = sum([place.buffer.copies for place in places])
        self._copied_bytes = sum([place.buffer.copied_bytes for place in places])

    def occupy(self, args: Sequence[Any], launch: int) -> bool:
        """False, with nothing changed, unless the arrays are of the same kinds, and nothing else uses them."""
        for param, buffer in self._residents:
            if getattr(args[param], "buffer", None) is not buffer:
                return False
        for place in self.places:
            array, buffer, loan = args[place.param], place.buffer, place.loan
            if type(array) is not np.ndarray or (array.dtype, array.shape, array.flags.num) != place.kind:
                return False
            if not (owner := array).flags.owndata:
                if principal_of(array) is not array:
                    return False
                owner = owner_of(array)
            buffer.address, loan.key = address_of(array), id(owner)
            if buffer.address % place.alignment or (self._pinned and self._is_locked(owner, buffer) != place.locked):
                return False
        if not write_locks.are_free(self._loans):
            return False
        self.is_vacant, held = False, self._buffers
        for place in self.places:
            array, buffer, loan = args[place.param], place.buffer, place.loan
            loan.array = loan.principal = array
            buffer.owner, buffer.loans = array if loan.key == id(array) else owner_of(array), {id(array): loan}
            buffer.residence, buffer.first_launch = place.after, launch
            held.borrowed[buffer.address, buffer.nbytes] = buffer
            held.borrowed_bytes += buffer.nbytes
        return write_locks.lend_if_free(self._loans) or not self.vacate()

    def _is_locked(self, owner: Any, buffer: Buffer) -> bool | None:
        """None if it is not, but should be."""
        assert self._pinned
        if self._pinned.holds(owner):
            return True
        return None if self._sightings and self._sightings.recurs(owner, buffer.nbytes) else False

    def vacate(self) -> bool:
        """Give the arrays back, if nothing else has come to use them."""
        for place in self.places:
            buffer = place.buffer
            if len(buffer.users) + len(buffer.loans) != 2 or buffer.pending or buffer.overlaps:
                return False
            if buffer.residence is not place.after:
                return False
        write_locks.give_back(self._loans)
        held = self._buffers
        for place in self.places:
            buffer, loan = place.buffer, place.loan
            del held.borrowed[buffer.address, buffer.nbytes]
            held.borrowed_bytes -= buffer.nbytes
            if self._sightings and buffer.nbytes >= LEAST_LOCKED_BYTES:
                self._sightings.note(buffer.owner, buffer.nbytes)
            buffer.owner = buffer.window = loan.array = loan.principal = loan.sample = None  # type: ignore[assignment]
            buffer.settled, buffer.writer, buffer.fetched = on_the_host(buffer.nbytes), place.writer, -1
            loan.written = place.written
        if loop := buffer.loop:
            loop.crossed(self._copies, self._copied_bytes, buffer.pinned)
            loop.stays += 1
        self.is_vacant = True
        return True
