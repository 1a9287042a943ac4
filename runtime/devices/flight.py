"""Issues a plan's commands to a device. One short function for each command; it decides nothing."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, Protocol

import pyopencl as cl

from runtime.access.boxes import Box
from runtime.access.grid import Grid
from runtime.devices import merging
from runtime.devices.arguments import kernel_arguments, make_image, read_image
from runtime.devices.copies import Bytes, enqueue, packed, view
from runtime.devices.crew import Job
from runtime.devices.device import Device
from runtime.devices.launching import Enqueue, Event, LoadedKernel, follow, wait_for
from runtime.devices.timing import Stamps, queued_ns, stamps
from runtime.devices.transfers import Block, Handler
from runtime.plan.arguments import ImageFormat
from runtime.plan.calls import nd_range
from runtime.plan.commands import Allocate, Batch, Copy, Fill, Merge, Plan, Route, Run
from runtime.plan.layout import Layout
from runtime.plan.memory import copy_bytes
from runtime.plan.moves import Mode, allocation

_WIDEST_FILL = 16
_ANNOUNCED = 16  # batches whose staged uploads are prepared ahead

Tokens = tuple[Any, ...]  # a call's arguments: the bytes of each value, and what identifies the others
Land = Callable[[Callable[[], None]], Job]  # runs work in the thread that waits for the device


class Slot(Protocol):
    address: int
    nbytes: int
    memory: dict[str, Any]  # its lasting copies, by device

    @property
    def host(self) -> Bytes: ...


class Program(NamedTuple):
    layout: Layout
    constants: tuple[Any, ...]  # its local memory, samplers and images' formats, by parameter; otherwise None


class Progress:
    """Of one batch."""

    __slots__ = ("emptying", "end_s", "events", "landed", "queued_s", "reached_host", "start_s")

    def __init__(self) -> None:
        self.events: dict[str, list[Event]] = {"write": [], "kernel": [], "read": []}
        self.start_s = self.queued_s = time.perf_counter()
        self.end_s = 0.0  # if the host had a part in its end
        self.reached_host = False  # its downloads may have begun to write there
        self.landed: Job | None = None
        self.emptying: Sequence[Job] = ()

    def wait(self) -> None:
        """For the host's part. Raises if that has failed."""
        if self.landed:
            self.landed.wait()
            for job in self.emptying:
                job.wait()
                self.end_s = max(self.end_s, job.end_s)


def _handlers(copy: Copy, host: Bytes) -> tuple[Handler | None, Handler | None]:
    """For an upload, and for the download that goes with it."""
    if isinstance(copy.fold, Merge):
        return merging.merge(host, *copy.fold)
    return merging.combine(host, copy.fold.atomic) if copy.fold else (None, None)


class Flight:
    """A plan on a device, with its memory."""

    issued = False
    alone = False  # nothing was queued before it
    clock_s: float | None = None  # the host's time when the device's clock was at 0
    _bounce: Bytes | None = None
    _tokens: Tokens = ()

    def __init__(
        self, device: Device, plan: Plan, program: Program | None, slots: Sequence[Slot], lane: int | None, timed: bool
    ) -> None:
        """With no `lane` it uses the queue for fetches."""
        self.device, self.plan, self.lane, self.timed = device, plan, lane, timed
        self._program, self._slots = program, slots
        self.progress: list[Progress] = []
        self._memory: dict[int, Any] = {}  # by slot
        self._passing: dict[int, list[cl.Buffer]] = {}  # by the last batch that uses them

    def has_room(self) -> bool:
        """Whether the memory that it needs is free, or must come from earlier flights."""
        plan, device = self.plan, self.device
        if plan.bounce_bytes and not (bounces := device.resources.bounces).has(plan.bounce_bytes):
            if not bounces.may_grow(plan.bounce_bytes):
                return False
        new = [allocation(each.nbytes) for slot in plan.kept if device.id not in (each := self._slots[slot]).memory]
        return not (new or plan.passing_bytes) or device.resources.buffers.has_room(sum(new) + plan.passing_bytes)

    def is_quick(self) -> bool:
        """Whether issuing it waits for nothing."""
        plan = self.plan
        if plan.blocks or not plan.batches:
            return not plan.blocks
        if not self.device.is_open or (self._program and not self._kernel(plan.batches[0].run, build=False)):
            return False
        if plan.bounce_bytes and not self.device.resources.bounces.has(plan.bounce_bytes):
            return False
        return not (plan.kept or plan.passing_bytes) or self.has_room()

    def issue(self, tokens: Tokens, grid: Grid | None, events: list[Event], after: list[Event], land: Land) -> None:
        """Once the events in other queues that it comes `after` are done. Its kernels go into `events` first."""
        plan = self.plan
        if plan.batches:
            self._resources = resources = self.device.resources
            self._lane = resources.fetching if self.lane is None else resources.queues[self.lane]
            self._queue = self._lane.pair[self.timed]
            self._lane.switch_to(self._queue)
            if after:
                follow(self._queue, after)
            if plan.bounce_bytes:
                self._bounce = resources.bounces.take(plan.bounce_bytes)
            self._staged: dict[tuple[int, int], list[Block]] = {}  # by the ids of a batch and a copy
            self._receivers: dict[int, Handler | None] = {}
            for number, batch in enumerate(plan.batches):
                self._issue_batch(number, batch, tokens, grid, events, land)
        if plan.blocks and plan.copies_out:
            self.progress.append(progress := Progress())
            progress.landed = land(self._copy_out)
        self.conclude_issuing(events)

    def _issue_batch(
        self, number: int, batch: Batch, tokens: Tokens, grid: Grid | None, events: list[Event], land: Land
    ) -> None:
        plan, queue = self.plan, self._queue
        if batch.after >= 0:
            self.progress[batch.after].wait()
        if plan.blocks and number % _ANNOUNCED == 0:
            self._announce(plan.batches[number : number + _ANNOUNCED])
        self.progress.append(progress := Progress())
        for allocate in batch.allocations:
            self._allocate(allocate)
        writes, up = progress.events["write"], self._resources.up if plan.overlaps else queue
        for fill in batch.fills:
            writes += self._fill(fill)
        for copy in batch.uploads:
            writes += self._upload(up, batch, copy)
        if batch.run:
            if plan.overlaps and batch.uploads:
                follow(queue, writes[-1:])
            self._load(batch.run)
            progress.queued_s, earlier = time.perf_counter(), len(events)
            try:
                self.run(tokens, grid, events)
            finally:
                progress.events["kernel"] = events[earlier:]
        if batch.downloads:
            self._download(batch, progress)
        queue.flush()
        if plan.blocks:
            progress.landed = land(partial(self._land, number, dict(self._memory)))

    def resume(self, events: list[Event]) -> None:
        """Finish issuing one batch, which was interrupted after its kernel had been launched."""
        (batch,), (progress,) = self.plan.batches, self.progress
        progress.events["kernel"] = progress.events["kernel"] or events.copy()
        self._download(batch, progress)
        self.conclude_issuing(events)

    def conclude_issuing(self, events: list[Event]) -> None:
        if not self.plan.only_runs:
            events[:0] = [event for each in self.progress for event in each.events["write"]]
            events += [event for each in self.progress if not each.landed for event in each.events["read"]]
        self.issued = True

    def _allocate(self, command: Allocate) -> None:
        slot, resources = self._slots[command.slot], self._resources
        memory: Any
        if command.mode is Mode.IN_PLACE:
            memory = resources.wrap(slot.address + command.held.start, command.held.width)
        elif command.mode is not Mode.KEEP:
            self._passing.setdefault(command.last_batch, []).append(
                memory := resources.buffers.take(command.held.width)
            )
        elif (memory := slot.memory.get(resources.id)) is None:
            memory = slot.memory[resources.id] = resources.buffers.take(slot.nbytes)
        self._memory[command.slot] = memory

    def _fill(self, command: Fill) -> list[Event]:
        width = next(w for w in (_WIDEST_FILL, 4, 1) if not any(end % w for each in command.ranges for end in each))
        zeros: Any = bytes(width)
        memory = self._memory[command.slot]
        return [cl.enqueue_fill_buffer(self._queue, memory, zeros, a, b - a) for a, b in command.ranges]

    def _announce(self, batches: Sequence[Batch]) -> None:
        """Staged uploads are prepared ahead."""
        for batch in batches:
            for copy in (each for each in batch.uploads if each.route is Route.STAGED):
                send, self._receivers[copy.slot] = _handlers(copy, self._slots[copy.host_slot].host)
                self._resources.sender.announce(self._stage(batch, copy, send))
            for copy in (each for each in batch.downloads if each.route is Route.STAGED):
                self._stage(batch, copy, self._receivers.pop(copy.slot) if copy.fold else None)

    def _stage(self, batch: Batch, copy: Copy, handler: Handler | None) -> list[Block]:
        host, staging = self._slots[copy.host_slot].host, self._resources.staging
        self._staged[id(batch), id(copy)] = staging.blocks(copy.slot, copy.first_byte, host, copy.region, handler)
        return self._staged[id(batch), id(copy)]

    def _ends(self, copy: Copy) -> list[tuple[Box, Bytes, Box]]:
        """Each box in the device's memory, with the locked bytes and the box in them that it is copied to or from."""
        if copy.route is Route.DIRECT:
            return [(box.shifted(-copy.first_byte), self._slots[copy.host_slot].host, box) for box in copy.region]
        assert self._bounce is not None
        ends, offset = [], copy.bounce_offset
        for box in copy.region:
            ends.append(
                (box.shifted(-copy.first_byte), self._bounce[offset : (offset := offset + box.nbytes)], packed(box))
            )
        return ends

    def _upload(self, queue: cl.CommandQueue, batch: Batch, copy: Copy) -> list[Event]:
        memory, events = self._memory[copy.slot], list[Event]()
        if copy.route is Route.STAGED:
            for block in self._staged.pop((id(batch), id(copy))):
                events += self._resources.sender.send(queue, memory, block)
            return events
        for source, (box, locked, place) in zip(copy.region, self._ends(copy), strict=True):
            if copy.route is Route.BOUNCED:
                view(locked, place)[...] = view(self._slots[copy.host_slot].host, source)
            events += enqueue(queue, memory, box, locked, place, upload=True)
        return events

    def _download(self, batch: Batch, progress: Progress) -> None:
        """Those that need no help from the host."""
        queue, copies = self._queue, [copy for copy in batch.downloads if copy.route is not Route.STAGED]
        if copies and self.plan.overlaps:
            follow(queue := self._resources.back, progress.events["kernel"][-1:])
        for copy in copies:
            progress.reached_host |= copy.route is Route.DIRECT
            for box, locked, place in self._ends(copy):
                progress.events["read"] += enqueue(queue, self._memory[copy.slot], box, locked, place, upload=False)
        if queue is not self._queue:
            queue.flush()
        if not batch.run and len(copies) < len(batch.downloads):
            progress.events["write"].append(cl.enqueue_marker(queue))  # the staged ones follow it

    def _images(self) -> list[tuple[int, int, Any]]:
        """Each one's slot, parameter and array."""
        assert self._program
        layout, found = self._program.layout, []
        for slot, param in enumerate(layout.images, len(layout.storages)):
            dtype, shape = form = self._program.constants[param]
            assert isinstance(form, ImageFormat)
            found.append((slot, param, self._slots[slot].host.view(dtype).reshape(shape)))
        return found

    def _kernel(self, run: Run | None, build: bool) -> LoadedKernel | None:
        assert run and self._program
        layout, programs = self._program.layout, self.device.resources.programs
        return (programs.kernel if build else programs.built)(run.call.text, layout.source.options, layout.summary.name)

    def _load(self, run: Run) -> None:
        assert self._program
        (layout, constants), context, kernel = self._program, self._resources.context, self._kernel(run, build=True)
        assert kernel
        for slot, param, array in self._images() if layout.images else ():
            self._memory[slot] = make_image(context, layout.summary.params[param], array)
        self._loaded, self._tokens, self._run = kernel, (), run
        self._values = run.call.leading + kernel_arguments(context, layout, constants, self._memory)
        self._scalars, self._leading = layout.values, len(run.call.leading)
        self._calls: list[Enqueue] = [(self._queue, kernel.handle, *each) for each in run.call.ranges]

    def run(self, tokens: Tokens, grid: Grid | None, events: list[Event]) -> None:
        """Launch the kernel that was loaded last. A plan that only runs is repeated by this alone."""
        kernel, calls = self._loaded, self._calls
        if tokens != self._tokens:
            values, leading = self._values.copy(), self._leading
            for index in self._scalars:
                values[leading + index] = tokens[index]
            self._values, self._tokens = values, tokens
        if kernel.values is not self._values:
            kernel.set_arguments(self._values)
        if self._lane.current is not self._queue:
            self._lane.switch_to(self._queue)
        if grid:
            calls = [(self._queue, kernel.handle, *nd_range(grid))]
        made = len(events)
        try:
            # No Python runs between the calls, or before their events are kept, so no interrupt can strike there.
            events += starmap(cl.enqueue_nd_range_kernel, calls)
        except cl.Error as error:
            self._run_ungrouped(calls[len(events) - made :], events, error)

    def _run_ungrouped(self, calls: list[Enqueue], events: list[Event], error: cl.Error) -> None:
        """A driver may refuse a tuned local size, as it does if the kernel needs too many registers."""
        if not self._run.call.regrouped:
            raise self._loaded.explain(error, calls[0][2:]) from error
        events += starmap(cl.enqueue_nd_range_kernel, [(*each[:3], None, each[4]) for each in calls])

    def flush(self) -> None:
        self._queue.flush()

    def _land(self, number: int, memory: dict[int, Any]) -> None:
        """The host's part of a batch, once its kernel is done."""
        batch, progress, resources = self.plan.batches[number], self.progress[number], self._resources
        reads = progress.events["read"]
        wait_for(progress.events["write"] + progress.events["kernel"])
        if staged := [copy for copy in batch.downloads if copy.route is Route.STAGED]:
            progress.reached_host = True
            blocks = [block for copy in staged for block in self._staged.pop((id(batch), id(copy)))]
            events, progress.emptying = resources.receiver.receive(resources.down, memory, blocks)
            reads += events
        for slot, param, array in self._images() if self._program else ():
            if self._program and self._program.layout.summary.writes(param):
                progress.reached_host = True
                reads.append(read_image(resources.context, memory[slot], array))
        wait_for(reads)
        progress.end_s = time.perf_counter() if batch.bytes_out else 0
        for buffer in self._passing.pop(number, ()):
            resources.buffers.give(buffer)

    def _copy_out(self) -> None:
        source, target = self._slots[0].host, self._slots[1].host
        for start, stop in self.plan.copies_out:
            copy_bytes(target[start:stop], source[start:stop])

    def complete(self) -> None:
        """The last of the host's part, once all its events are done. It may be done twice."""
        if self._bounce is not None:
            for copy in self.plan.batches[0].downloads:
                if copy.route is Route.BOUNCED:
                    host = self._slots[copy.host_slot].host
                    for target, (_, locked, place) in zip(copy.region, self._ends(copy), strict=True):
                        view(host, target)[...] = view(locked, place)
        elif self.plan.copies_out and not self.plan.blocks:
            self._copy_out()

    def stamps(self, events: list[Event]) -> list[dict[str, Stamps]]:
        """By batch. Of a repeat, whose kernel has these `events`, there is only that."""
        if self.clock_s is not None:
            return [stamps({"kernel": events})]
        first = next((each for each in self.progress if each.events["kernel"]), self.progress[0])
        self.clock_s = first.queued_s - queued_ns((first.events["kernel"] or first.events["read"])[0]) / 1e9
        return [stamps(each.events) for each in self.progress]

    def release(self) -> None:
        """It has ended. What a repeat needs stays."""
        for each in self.progress:
            each.events = {}
        while self._passing:
            for buffer in self._passing.popitem()[1]:
                self._resources.buffers.give(buffer)
        if (bounce := self._bounce) is not None:
            self._bounce = None
            self._resources.bounces.give(bounce)
        if self.plan.evicts and (memory := self._slots[0].memory.pop(self.device.id, None)):
            self.device.resources.buffers.give(memory)
        if not self.plan.only_runs:
            self.abandon()

    def abandon(self) -> None:
        """Let go of the driver's objects, and hand none back."""
        self._memory, self._passing, self._bounce, self._values, self._calls = {}, {}, None, [], []
