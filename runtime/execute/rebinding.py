"""Tells whether a bound plan can serve other arrays."""

from runtime.devices.pinning import Sightings
from runtime.execute.berths import Berth, Place
from runtime.execute.launches import Launch
from runtime.execute.tickets import BoundPlan
from runtime.memory.buffers import Buffers
from runtime.plan.commands import DOWNLOADS, UPLOADS


def berth_for(bound: BoundPlan, launch: Launch, buffers: Buffers, sightings: Sightings | None) -> Berth | None:
    """If the plan would be the same for any other NumPy arrays of their kinds. They must not be locked yet."""
    plan, shape, device = bound.plan, launch.shape, bound.line.device
    if plan.blocks or plan.overlaps or plan.passing_bytes or bound.undelivered or bound.flight.timed:
        return None
    if len(shape.arrays) != len(shape.slots) or plan.fetches or plan.batches[0].fills or launch.grid:
        return None
    places, residents, in_place = [], [], []
    pinned = None if device.in_place else device.resources.pinned
    for slot, (buffer, (param, _)) in enumerate(zip(bound.buffers, shape.slots, strict=True)):
        loan = next(iter(buffer.loans.values()), None)
        if not loan:
            if (
                buffer.place != device.id
                or buffer.settled is not buffer.residence
                or plan.accesses[slot] & (UPLOADS | DOWNLOADS)
            ):
                return None
            residents.append((param, buffer))
        elif (
            buffer.place
            or not (array := loan.array).flags.writeable
            or loan.principal is not array
            or buffer.overlaps
            or buffer.residence.lost
        ):
            return None
        else:
            kind, alignment = (array.dtype, array.shape, array.flags.num), 1 if pinned else shape.alignments[slot]
            locked = bool(pinned and pinned.holds(buffer.owner))
            places.append(
                Place(param, buffer, loan, kind, alignment, loan.written, locked, buffer.writer, buffer.residence)
            )
            in_place += [] if pinned else [(slot, param)]
    is_plain = all(arg is not None for arg in launch.args)
    return Berth(places, residents, in_place, buffers, pinned, sightings) if is_plain else None
