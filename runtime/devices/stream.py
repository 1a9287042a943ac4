"""Whole launches that the calling thread puts straight into one device's queues, with nothing else running."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import pyopencl as cl

from runtime.access.grid import Grid
from runtime.devices.arguments import kernel_arguments
from runtime.devices.device import Device
from runtime.devices.residence import Datum, boxes, fill_with_zeros, make_room, upload
from runtime.plan.launch import Launch
from runtime.plan.layout import Claim
from runtime.plan.moves import allocation
from runtime.plan.validity import HOME, Ranges, length

Event: TypeAlias = cl.Event
Tokens: TypeAlias = tuple[Any, ...]  # a call's arguments: the bytes of each value, and what identifies the others
NdRange: TypeAlias = tuple[tuple[int, ...], tuple[int, ...] | None, tuple[int, ...] | None]  # size, local, offset

_enqueue = cl.enqueue_nd_range_kernel


class _Slot:
    """A kernel object, and the arguments that are set on it."""

    __slots__ = ("kernel", "step", "values")

    def __init__(self, kernel: cl.Kernel, count: int) -> None:
        self.kernel, self.values = kernel, [self] * count
        self.step: Step | None = None


class Step:
    """A launch whose data is in place, so that repeating it takes only the enqueue."""

    __slots__ = ("lane", "ranges", "scalars", "slot", "tokens", "values")

    def __init__(self, slot: _Slot, values: list[Any], ranges: list[NdRange], lane: int) -> None:
        self.slot, self.values, self.ranges, self.lane = slot, values, ranges, lane
        self.scalars = [index for index, value in enumerate(values) if type(value) is bytes]
        self.tokens: Tokens = ()


def nd_range(grid: Grid) -> NdRange:
    return grid.size, grid.local, grid.offset if any(grid.offset) else None


class Stream:
    def __init__(self, device: Device, timed: bool) -> None:
        self.device, self._resources, self.timed = device, device.resources, timed
        self._queues = self._resources.queues if timed else self._resources.untimed
        self._slots: dict[cl.Kernel, _Slot] = {}
        self._steps: list[Step] = []
        self._lanes: dict[Datum, set[int]] = {}  # that have used each array
        self._written: set[Datum] = set()
        self._uploads: dict[Datum, list[Event]] = {}
        self._used = {0}
        self._spread = True
        self._copies: list[Event] = []  # kept until they are done
        self.held_bytes = 0

    def shares(self, data: Sequence[Datum]) -> bool:
        """Whether a launch with these arrays would use results from this stream."""
        return not self._written.isdisjoint(data)

    def has_room(self, data: Sequence[Datum]) -> bool:
        return self._resources.buffers.has_room(self._new_bytes(data))

    def make_room(self, data: Sequence[Datum]) -> None:
        """Only before the first launch, because it may evict any other array."""
        make_room(self._resources, self._new_bytes(data), data)

    def _new_bytes(self, data: Sequence[Datum]) -> int:
        id = self.device.id
        return 0 if self.device.in_place else sum([allocation(each.nbytes) for each in data if id not in each.mirrors])

    def bind(
        self, launch: Launch, data: Sequence[Datum], claims: dict[int, Claim], overlap: bool
    ) -> tuple[Step, list[Event], int]:
        """Also returns the uploads that this began, and their bytes. With `overlap` it may run beside others."""
        resources, layout = self._resources, launch.layout
        lane = self._lane_for(data, claims, overlap)
        buffers, events, nbytes = {}, [], 0
        for storage, claim in claims.items():
            datum = data[storage]
            if self.device.in_place:
                datum.claim_at_home(claim)
                buffers[storage] = resources.wrap(datum.address, max(1, datum.nbytes))
                continue
            mirror, missing, blank, _ = datum.claim_on(resources, claim)
            buffers[storage] = mirror.buffer
            if missing:
                try:
                    events += self._send(lane, datum, mirror.buffer, missing, blank)
                except BaseException:
                    resources.quiesce()
                    datum.distrust(resources.id, missing, claim.written)
                    raise
                nbytes += 0 if blank else length(missing)
        kernel = resources.programs.kernel(launch.source.text, launch.source.options, layout.summary.name)
        if kernel not in self._slots:
            self._slots[kernel] = _Slot(kernel, len(launch.args))
        ranges = []
        for part, local in layout.ranges(layout.grid.whole, self.device.largest_group, False):
            offset, size = layout.grid.extent(part)
            ranges.append(nd_range(Grid(size, local, offset)))
        self._steps.append(
            Step(self._slots[kernel], kernel_arguments(resources.context, launch, buffers), ranges, lane)
        )
        return self._steps[-1], events, nbytes

    def _send(self, lane: int, datum: Datum, buffer: cl.Buffer, ranges: Ranges, blank: bool) -> list[Event]:
        resources, queue = self._resources, self._queues[lane]
        if blank:
            sent = fill_with_zeros(queue, buffer, ranges)
        else:
            staged = datum.is_staged(resources, length(ranges))
            blocks = resources.staging.blocks(0, 0, datum.host, boxes(ranges), staged)
            resources.sender.announce(blocks)
            sent = upload(resources, queue, {0: buffer}, blocks)
        self._copies += sent
        self._uploads.setdefault(datum, []).append(sent[-1])
        return sent

    def _lane_for(self, data: Sequence[Datum], claims: dict[int, Claim], overlap: bool) -> int:
        """Launches that conflict share a queue. Once one conflicts with two queues, all do."""
        conflicts: set[int] = set()
        for storage, claim in claims.items():
            if (datum := data[storage]) not in self._lanes:
                self._lanes[datum] = set()
                self.held_bytes += datum.nbytes
            if claim.written or datum in self._written:
                self._written.add(datum)
                conflicts |= self._lanes[datum]
        if len(conflicts) > 1:
            self._join()
        lane = 0
        if self._spread and (conflicts or (overlap and self._steps)):
            lane = conflicts.pop() if conflicts else self._resources.next_lane()
            self._used.add(lane)
        if len(self._used) > 1 and (uploads := [event for datum in data for event in self._uploads.get(datum, ())]):
            self.flush()
            cl.enqueue_barrier(self._queues[lane], uploads)
        for datum in data:
            self._lanes[datum].add(lane)
        return lane

    def _join(self) -> None:
        cl.enqueue_barrier(self._queues[0], self.mark())
        self._spread, self._used = False, {0}
        for step in self._steps:
            step.lane = 0
        for lanes in self._lanes.values():
            lanes.intersection_update((0,))

    def launch(self, step: Step, tokens: Tokens) -> Event:
        slot = step.slot
        if step.tokens is not tokens and step.tokens != tokens:
            for index in step.scalars:
                step.values[index] = tokens[index]
            step.tokens, slot.step = tokens, None
        if slot.step is not step:
            slot.step, current = None, slot.values
            for index, value in enumerate(step.values):
                if value is not current[index]:
                    slot.kernel.set_arg(index, value)
                    current[index] = value
            slot.step = step
        for size, local, offset in step.ranges:
            event = _enqueue(self._queues[step.lane], slot.kernel, size, local, offset)
        return event

    def flush(self) -> None:
        for lane in self._used:
            self._queues[lane].flush()

    def mark(self) -> list[Event]:
        """Events that are done when all commands so far are."""
        markers = [cl.enqueue_marker(self._queues[lane]) for lane in self._used]
        self.flush()
        return markers

    def stop_timing(self) -> None:
        self.finish()
        self.timed, self._queues = False, self._resources.untimed

    def finish(self) -> None:
        if len(self._used) > 1:
            self.flush()
        for lane in self._used:
            self._queues[lane].finish()
        self._copies, self._uploads = [], {}

    def finish_at_home(self) -> tuple[list[Event], int]:
        """Finish, with the results that are due in host memory. Returns the downloads, and their bytes."""
        resources, events, jobs, arriving = self._resources, [], [], []
        for datum, lanes in () if self.device.in_place else self._lanes.items():
            if datum.homeward and (away := datum.valid.missing(HOME, datum.valid.places.get(resources.id, ()))):
                staged = datum.is_staged(resources, length(away))
                blocks = resources.staging.blocks(0, 0, datum.host, boxes(away), staged)
                queue = self._queues[min(lanes, default=0)]
                reads, emptying = resources.receiver.receive(queue, {0: datum.mirrors[resources.id].buffer}, blocks)
                self._copies += reads
                events += reads
                jobs += emptying
                arriving.append((datum, away))
        self.finish()
        for job in jobs:
            job.wait()
        for datum, away in arriving:
            datum.arrived_home(away)
        return events, sum([length(away) for _, away in arriving])

    def abandon(self) -> None:
        """After an error. What the stream wrote is undefined, and no copy that it made is trusted."""
        self._resources.quiesce()
        for datum in self._lanes:
            everything = ((0, datum.nbytes),)
            datum.distrust(self.device.id, datum.valid.places[HOME], everything if datum in self._written else ())
