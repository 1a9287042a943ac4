"""Whole launches that the calling thread puts straight into one device's queues, with nothing else running."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, TypeAlias

import pyopencl as cl

from runtime.access.grid import Grid
from runtime.devices.arguments import kernel_arguments
from runtime.devices.copies import enqueue_ranges
from runtime.devices.device import Device
from runtime.devices.launching import enqueue_kernel, set_arguments
from runtime.devices.residence import Datum, Undo, boxes, fill_with_zeros, make_room, upload
from runtime.devices.rollback import evacuate, roll_back
from runtime.devices.timing import busy_s
from runtime.devices.transfers import Read
from runtime.plan.calls import NdRange, Setting, nd_range, nd_ranges, plan_call
from runtime.plan.launch import Launch
from runtime.plan.layout import Claim
from runtime.plan.moves import allocation
from runtime.plan.stages import DIRECT_BYTES
from runtime.plan.validity import HOME, Ranges, length

Event: TypeAlias = cl.Event
Tokens: TypeAlias = tuple[Any, ...]  # a call's arguments: the bytes of each value, and what identifies the others


class _Slot:
    """A kernel object, and the arguments that are set on it."""

    __slots__ = ("kernel", "step", "values")

    def __init__(self, kernel: cl.Kernel) -> None:
        self.kernel, self.values = kernel, list[Any]()
        self.step: Step | None = None


class Step:
    """A launch. Once it has claimed its arrays, repeating it takes only the enqueue."""

    __slots__ = (
        "claims",
        "lane",
        "launch",
        "layout",
        "overlap",
        "ranges",
        "scalars",
        "setting",
        "slot",
        "tokens",
        "values",
    )
    slot: _Slot
    ranges: list[NdRange]
    scalars: list[tuple[int, int]]  # their places among the values, and among the tokens
    values: list[Any]
    lane: int

    def __init__(self, launch: Launch, claims: list[tuple[Datum, Claim]], setting: Setting, overlap: bool) -> None:
        self.launch: Launch | None = launch  # only until its first claim, because it holds the user's arrays
        self.claims, self.layout, self.setting, self.overlap = claims, launch.layout, setting, overlap
        self.tokens: Tokens = ()

    def reshape(self, grid: Grid) -> None:
        self.ranges = [nd_range(grid)]


def wait_for(events: Sequence[Event]) -> None:
    """Whatever becomes of them."""
    with contextlib.suppress(cl.Error):
        for event in events:
            event.wait()


def has_ended(event: Event) -> bool:
    return bool(event.command_execution_status == cl.command_execution_status.COMPLETE)


class Stream:
    def __init__(self, device: Device, timed: bool) -> None:
        self.device, self._resources, self.timed = device, device.resources, timed
        self.steps: list[Step] = []
        self._queues = self._resources.queues if timed else self._resources.untimed
        self._slots: dict[cl.Kernel, _Slot] = {}
        self._lanes: dict[Datum, set[int]] = {}  # that have used each array
        self._written: dict[Datum, None] = {}
        self._used: set[int] = set()  # the lanes
        self._claimed: dict[Datum, None] = {}  # the written arrays of the steps that have claimed
        self._spread = len(self._queues) > 1
        self._copies: list[tuple[Datum, list[Event]]] = []  # kept until they are done
        self.undos: list[Undo] = []  # of the claims since it last finished at home
        self._torn: dict[Datum, Ranges] = {}

    def shares(self, data: Sequence[Datum]) -> bool:
        """Whether a launch with these arrays would use results from this stream."""
        return any(datum in self._written for datum in data)

    def has_room(self, data: Sequence[Datum]) -> bool:
        return self._resources.buffers.has_room(self._new_bytes(data))

    def _new_bytes(self, data: Sequence[Datum]) -> int:
        id = self.device.id
        return 0 if self.device.in_place else sum([allocation(each.nbytes) for each in data if id not in each.mirrors])

    def step(
        self, launch: Launch, data: Sequence[Datum], claims: dict[int, Claim], setting: Setting, overlap: bool
    ) -> Step:
        """With `overlap` it may run beside others. There must be room for it, unless it is the first."""
        self.steps.append(Step(launch, [(datum, claims[index]) for index, datum in enumerate(data)], setting, overlap))
        return self.steps[-1]

    def claim(self, step: Step) -> tuple[list[Event], int]:
        """Make the step's arrays valid on the device. Returns the uploads that this began, and their bytes."""
        resources, launch = self._resources, step.launch
        if launch:
            if not self._lanes:
                make_room(resources, self._new_bytes(data := [datum for datum, _ in step.claims]), data, busy=False)
            step.lane = self._lane_for(step)
        events: list[Event] = []
        nbytes = 0
        self._used.add(step.lane)
        if self.device.in_place:
            for datum, claim in step.claims:
                self.undos.append(datum.claim_at_home(claim))
        else:
            if len(self._used) > 1:
                self._follow_uploads(step)
            for datum, claim in step.claims:
                mirror, undo, blank = datum.claim_on(resources, claim)
                self.undos.append(undo)
                if claim.written:
                    self._claimed[datum] = None
                if missing := undo.missing:
                    events += self._send(step.lane, datum, mirror.buffer, missing, blank)
                    nbytes += 0 if blank else length(missing)
        if launch:
            self._bind(step, launch)
        return events, nbytes

    def _bind(self, step: Step, launch: Launch) -> None:
        resources, buffers = self._resources, {}
        for storage, (datum, claim) in enumerate(step.claims):
            in_place = self.device.in_place
            buffers[storage] = (
                resources.wrap(datum.address, datum.nbytes or 1) if in_place else datum.mirrors[resources.id].buffer
            )
            if claim.replaces(datum.nbytes):
                datum.error = None
        text, leading, step.ranges = plan_call(launch, launch.layout.grid.whole, None, step.setting, self.device.traits)
        kernel = resources.programs.kernel(text, launch.source.options, launch.layout.summary.name)
        step.values = leading + kernel_arguments(resources.context, launch, buffers)
        if kernel not in self._slots:
            self._slots[kernel] = _Slot(kernel)
        step.scalars = [(len(leading) + index, index) for index, arg in enumerate(launch.args) if type(arg) is bytes]
        step.slot, step.launch = self._slots[kernel], None

    def _send(self, lane: int, datum: Datum, buffer: cl.Buffer, ranges: Ranges, blank: bool) -> list[Event]:
        resources, queue = self._resources, self._queues[lane]
        if blank:
            sent = fill_with_zeros(queue, buffer, ranges)
        elif datum.is_staged(resources, length(ranges)):
            blocks = resources.staging.blocks(0, 0, datum.host, boxes(ranges), staged=True)
            resources.sender.announce(blocks)
            sent = upload(resources, queue, {0: buffer}, blocks)
        else:
            sent = enqueue_ranges(queue, buffer, datum.host, ranges, upload=True)
        self._copies.append((datum, sent))
        return sent

    def _follow_uploads(self, step: Step) -> None:
        """Those of its arrays that a launch in another queue has begun."""
        data = {datum for datum, _ in step.claims if len(self._lanes[datum]) > 1}
        if data and (uploads := [events[-1] for datum, events in self._copies if datum in data]):
            self.flush()
            cl.enqueue_barrier(self._queues[step.lane], uploads)

    def _lane_for(self, step: Step) -> int:
        """Launches that conflict share a queue. Once one conflicts with two queues, all do."""
        conflicts: set[int] = set()
        for datum, claim in step.claims:
            lanes = self._lanes.setdefault(datum, set())
            if claim.written or datum in self._written:
                self._written[datum] = None
                conflicts |= lanes
        if len(conflicts) > 1:
            self._join()
        lane = 0
        if self._spread and (conflicts or (step.overlap and self._used)):
            lane = conflicts.pop() if conflicts else self._resources.next_lane()
        for datum, _ in step.claims:
            self._lanes[datum].add(lane)
        return lane

    def _join(self) -> None:
        cl.enqueue_barrier(self._queues[0], self.mark())
        self._spread, self._used = False, {0}
        for step in self.steps:
            step.lane = 0
        for datum in self._lanes:
            self._lanes[datum] = {0}

    def launch(self, step: Step, tokens: Tokens) -> Event:
        slot = step.slot
        if step.tokens is not tokens and step.tokens != tokens:
            for place, index in step.scalars:
                step.values[place] = tokens[index]
            step.tokens, slot.step = tokens, None
        if slot.step is not step:
            before, slot.step, slot.values = slot.values, None, []
            set_arguments(slot.kernel, step.values, before)
            slot.step, slot.values = step, step.values.copy()
        for each in step.ranges:
            event = enqueue_kernel(self._queues[step.lane], slot.kernel, each, step.setting)
        return event

    def forget_arguments(self, kernel: cl.Kernel) -> None:
        """Someone else is about to set them."""
        if slot := self._slots.get(kernel):
            slot.step, slot.values = None, []

    def regroup(self, step: Step, setting: Setting) -> None:
        """Give a step that has claimed its arrays another local size."""
        if setting != step.setting:
            layout, step.setting = step.layout, setting
            step.ranges = nd_ranges(layout, layout.grid.whole, setting, self.device.traits)

    def launch_alone(self, step: Step, tokens: Tokens) -> tuple[Event, float, float]:
        """Launch in a finished stream, and wait. Also returns the kernel's time, and the caller's."""
        queues, self._queues, start_s = self._queues, self._resources.queues, time.perf_counter()
        try:
            event = self.launch(step, tokens)
        finally:
            self._queues = queues
        event.wait()
        return event, busy_s([event]), time.perf_counter() - start_s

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
        self._copies = []

    def finish_at_home(self) -> tuple[list[Event], int]:
        """Finish, with the results that are due in host memory. Returns the downloads, and their bytes."""
        resources, events, jobs, arriving, nbytes = self._resources, list[Event](), [], [], 0
        inputs, aside, finished = {undo.datum for undo in self.undos if undo.missing}, list[Read](), False
        for datum in self._claimed:
            if datum.homeward and (away := datum.valid.missing(HOME, datum.valid.places.get(resources.id, ()))):
                queue, buffer = self._queues[min(self._lanes[datum])], datum.mirrors[resources.id].buffer
                nbytes += (size := length(away))
                arriving.append((datum, away))
                staged = datum.is_staged(resources, size)
                if datum in inputs:  # which would be needed again if the device failed
                    if nbytes <= DIRECT_BYTES and not (staged or resources.pinned.holds(datum.owner)):
                        aside += [
                            (queue, buffer, b) for b in resources.staging.blocks(0, 0, datum.host, boxes(away), False)
                        ]
                        continue
                    if not finished:
                        self.finish()
                        finished = True
                self._torn[datum] = away
                if staged:
                    blocks = resources.staging.blocks(0, 0, datum.host, boxes(away), staged=True)
                    reads, emptying = resources.receiver.receive(queue, {0: buffer}, blocks)
                    jobs += emptying
                else:
                    reads = enqueue_ranges(queue, buffer, datum.host, away, upload=False)
                self._copies.append((datum, reads))
                events += reads
        reads, complete = resources.receiver.set_aside(aside) if aside else ([], None)
        self.finish()
        for job in jobs:
            job.wait()
        if complete:
            complete()
        for datum, away in arriving:
            datum.valid.copied(HOME, away)
        self.undos, self._torn = [], {}
        return events + reads, nbytes

    def forget_claims(self) -> None:
        """Once it is finished. Each step whose results go home must claim again before it is launched."""
        self._claimed = {}

    @property
    def can_start_over(self) -> bool:
        """Whether host memory still has all that it has written as it was before these launches."""
        firsts = {undo.datum: undo.home for undo in reversed(self.undos)}
        return not self.device.in_place and all(firsts.get(datum) == datum.everything for datum in self._written)

    def take_back(self, claims: int, cause: BaseException) -> None:
        """All but that many claims, whose launch was not made."""
        undos, self.undos = self.undos[claims:], self.undos[:claims]
        roll_back(self._resources, undos, cause)

    @property
    def written(self) -> list[Datum]:
        return list(self._written)

    def abandon(self, written: Sequence[Datum], cause: BaseException) -> None:
        """There is no telling which of the launches that write these arrays have run."""
        for undo in self.undos:
            undo.launched = True
        for datum in written:
            # A launch may have written it under an earlier claim, which cannot be taken back.
            self.undos.insert(0, Undo(datum, (), (), missing=datum.everything))
            torn = datum.everything if self.device.in_place else self._torn.get(datum, ())
            self.undos.append(Undo(datum, torn, (), launched=True, torn=torn))
        self.take_back(0, cause)

    def leave(self) -> None:
        if self.device.health.retired:
            evacuate(self._resources)
