"""What one placement holds of its arrays, from before its first upload until it has landed."""

from collections.abc import Sequence

import pyopencl as cl

from runtime.access.grid import Chunk
from runtime.devices.crew import Job
from runtime.devices.device import Device, Resources
from runtime.devices.residence import Datum, Landing, Mirror, Undo, boxes, fill_with_zeros, make_room
from runtime.devices.transfers import Block
from runtime.plan.launch import Launch
from runtime.plan.layout import Layout
from runtime.plan.moves import Limits, Mode, allocation
from runtime.plan.stages import Stage
from runtime.plan.validity import HOME, Ranges, length, merged, shared, without

_UPLOADS = -1  # stands for the upload queue among the numbers of the others


def can_keep(device: Device, launch: Launch) -> bool:
    sizes = launch.layout.storage_bytes.values()
    fits = sum(map(allocation, sizes)) <= device.memory_bytes and max(sizes, default=0) <= device.largest_allocation
    return fits and not (device.in_place or launch.reference)


def limits_for(device: Device, launch: Launch, chunk: Chunk, data: Sequence[Datum], homeward: frozenset[int]) -> Limits:
    limits = device.limits(launch)
    if not can_keep(device, launch):
        return limits
    keepable, reused, present = [], [], []
    for storage, claim in launch.layout.claims(chunk).items():
        datum = data[storage]
        if not datum.overlaps:
            keepable.append(storage)
        if device.id in datum.mirrors or datum.tasks > 1 or (claim.written and storage not in homeward):
            reused.append(storage)
        if datum.blank or not datum.valid.missing(device.id, claim.needed):
            present.append(storage)
    return Limits(*limits[:4], frozenset(keepable), frozenset(reused), frozenset(present), homeward)


class Holdings:
    def __init__(self, resources: Resources, task: int, layout: Layout, chunk: Chunk, data: Sequence[Datum]) -> None:
        self._resources, self._task, self._layout, self._chunk, self._data = resources, task, layout, chunk, data
        self._claims = layout.claims(chunk)
        self.undos: dict[int, Undo] = {}
        self._modes: dict[int, Mode] = {}
        self.mirrors: dict[int, Mirror] = {}
        self.buffers: dict[int, cl.Buffer] = {}
        self._unsent: dict[int, Ranges] = {}
        self._staged: dict[int, bool] = {}
        self._arriving: dict[int, Ranges] = {}  # valid at home once the downloads are done
        self._at_home: list[int] = []

    def claim(self, stages: Sequence[Stage], homeward: frozenset[int]) -> None:
        resources, first = self._resources, stages[0]
        self._modes = {move.storage: move.mode for move in first.shared + first.pieces[0].moves}
        kept = [storage for storage, mode in self._modes.items() if mode is Mode.KEEP]
        spared = [self._data[storage] for storage in kept]
        new_bytes = sum([allocation(datum.nbytes) for datum in spared if resources.id not in datum.mirrors])
        make_room(resources, new_bytes + max([stage.passing_bytes for stage in stages]), spared)
        for storage, claim in self._claims.items():
            datum = self._data[storage]
            if (landing := datum.landing) and landing.task != self._task and not landing.done.end_s:
                # It is ahead in this device's queue, which orders kernels but not the host's side of copies.
                in_place = landing.mode is Mode.IN_PLACE and self._modes[storage] is Mode.IN_PLACE
                if not (in_place or (landing.mode is Mode.KEEP and not claim.written)):
                    landing.done.join()
            if storage not in kept:
                self.undos[storage] = datum.claim_at_home(claim)
                self._at_home.append(storage)
                continue
            was_home = shared(claim.written, datum.valid.places[HOME])
            mirror, undo, blank = datum.claim_on(resources, claim)
            self.mirrors[storage], self.buffers[storage], self.undos[storage] = mirror, mirror.buffer, undo
            if (missing := undo.missing) and blank:
                mirror.writes[_UPLOADS] = fill_with_zeros(resources.up, mirror.buffer, missing)[-1]
                resources.up.flush()
            elif missing:
                self._unsent[storage], self._staged[storage] = missing, datum.is_staged(resources, length(missing))
            if claim.written and storage in homeward:
                self._arriving[storage] = merged(was_home + self._layout.use(self._chunk)[storage].gapless)

    def uploads(self, storage: int, piece: Chunk) -> list[Block]:
        """Each missing byte goes up once, before the first piece that comes near it."""
        if not (unsent := self._unsent.get(storage)):
            return []
        needed, written = self._layout.claims(piece)[storage]
        self._unsent[storage] = without(unsent, due := shared(unsent, merged(needed + written)))
        return self._blocks(storage, due)

    def remaining_uploads(self) -> list[Block]:
        unsent, self._unsent = self._unsent, {}
        return [block for storage, ranges in unsent.items() for block in self._blocks(storage, ranges)]

    def _blocks(self, storage: int, ranges: Ranges) -> list[Block]:
        return self._resources.staging.blocks(
            storage, 0, self._data[storage].host, boxes(ranges), self._staged[storage]
        )

    def earlier_commands(self) -> list[cl.Event]:
        """Those that the first kernel must follow."""
        events: list[cl.Event] = []
        for storage, mirror in self.mirrors.items():
            events += mirror.writes.values()
            events += mirror.reads.values() if self._claims[storage].written else ()
        return events

    def note_commands(self, lane: int, kernel: cl.Event, uploaded: list[cl.Event]) -> None:
        for storage, mirror in self.mirrors.items():
            (mirror.writes if self._claims[storage].written else mirror.reads)[lane] = kernel
            if uploaded and self.undos[storage].missing:
                mirror.writes[_UPLOADS] = uploaded[0]

    def used_until(self, landed: Job) -> None:
        for mirror in self.mirrors.values():
            mirror.used = landed
        for storage in (*self._arriving, *self._at_home):
            if self._claims[storage].written:
                self._data[storage].landing = Landing(self._task, self._modes[storage], landed)

    def landed(self) -> None:
        for storage, ranges in self._arriving.items():
            self._data[storage].arrived_home(ranges)
            self._data[storage].bring_home(self._claims[storage].written)
        for storage in self._at_home:  # a device may have copied these bytes meanwhile, along with others
            self._data[storage].claim_at_home(self._claims[storage]._replace(needed=()))
