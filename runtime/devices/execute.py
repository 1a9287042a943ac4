"""Starts a device's share of a launch: upload, kernel and download, piece by piece.

The calling thread uploads and launches, and returns without waiting. The device's lander waits and downloads.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pyopencl as cl

from runtime.access.boxes import total_bytes
from runtime.access.grid import Chunk, items
from runtime.devices import merging
from runtime.devices.arguments import kernel_arguments, read_image
from runtime.devices.crew import Job
from runtime.devices.device import Device
from runtime.devices.flights import Flight, take_stock
from runtime.devices.holdings import Holdings, limits_for
from runtime.devices.launching import enqueue_kernel, set_arguments
from runtime.devices.residence import Datum, Undo, upload
from runtime.devices.rollback import evacuate, roll_back
from runtime.devices.timing import phases, queued_ns, stamps
from runtime.devices.transfers import Handler
from runtime.engine.history import ChunkRecord
from runtime.plan.calls import Setting, plan_call
from runtime.plan.launch import Launch
from runtime.plan.moves import Mode, Move
from runtime.plan.stages import DIRECT_BYTES, Piece, Stage, plan_stages


class Order(NamedTuple):
    task: int
    launch: Launch
    chunk: Chunk
    data: Sequence[Datum]  # the storages, then the images
    homeward: frozenset[int]  # the storages whose results must reach host memory
    ahead: bool  # it is queued behind a task that it depends on
    setting: Setting
    is_slice: bool = False  # the next one is queued behind it, so its copies overlap without cutting it further


def execute(device: Device, order: Order, done: "Callable[[Attempt], None]") -> None:
    """With the device's `starting` lock. `done` is called once, in any thread; at once if it cannot start."""
    attempt = Attempt(device, order)
    try:
        attempt.start(done)
    except Exception as error:  # it must reach the user, whatever it is, or they would wait for ever
        attempt.give_up(error, done)


def recover(device: Device) -> None:
    """With its `starting` lock. Waits for its attempts, and takes back the claims of those that have failed."""
    if device.is_open:
        (resources := device.resources).drain()
        if (failed := resources.failed) and (cause := failed[0].error):
            roll_back(resources, [undo for each in failed for undo in each.take_stock()], cause)
            for attempt in failed:
                attempt.release()
            resources.failed = []
        if device.health.retired:
            evacuate(resources)


class Attempt:
    """An order on one device. If it has an `error`, the rest is known only once the device has been recovered."""

    def __init__(self, device: Device, order: Order) -> None:
        self.device, self._order, self._launch = device, order, order.launch
        self.records: list[ChunkRecord] = []
        self.error: Exception | None = None
        self.left = [order.chunk]  # to be done again
        self.torn = False  # it has half written what that would need
        self._stages: Sequence[Stage] = ()
        self._start_s = time.perf_counter()
        self._flights: list[Flight] = []
        self._jobs: list[Job] = []
        self._holdings: Holdings | None = None

    def start(self, done: "Callable[[Attempt], None]") -> None:
        order = self._order
        self._resources = resources = self.device.resources
        self._queued = bool(resources.landed and not resources.landed.end_s)
        limits = limits_for(self.device, self._launch, order.chunk, order.data, order.homeward)
        stages = plan_stages(self._launch.layout, order.chunk, limits._replace(lanes=1) if order.is_slice else limits)
        self._holdings = holdings = Holdings(resources, order.task, self._launch.layout, order.chunk, order.data)
        self._stages = stages
        for index, param in enumerate(self._launch.images, len(self._launch.addresses)):
            written = self._launch.layout.summary.writes(param)
            holdings.undos[index] = order.data[index].claim_at_home(order.data[index].whole_claim(written))
        holdings.claim(stages, order.homeward)
        # Kernels that fill the device take turns, which keeps their timings true. Smaller ones overlap.
        self._lane = resources.next_lane() if items(order.chunk) < self.device.filling_items else 0
        for index, stage in enumerate(stages):
            if index:
                self._jobs[-1].wait()
            self._start_stage(stage, holdings)
        holdings.used_until(resources.land(self._finish, done))

    def give_up(self, error: Exception, done: "Callable[[Attempt], None]") -> None:
        """The pieces that are under way may still land."""
        if self._holdings:
            self._resources.land(self._finish, done, error).join()
        else:
            self._fail(error)
            done(self)

    def _fail(self, error: Exception) -> None:
        self.error = error
        self.device.health.note(error)

    def _start_stage(self, stage: Stage, holdings: Holdings) -> None:
        resources = self._resources
        common = self._flight(Piece(self._order.chunk, stage.shared), 1, holdings)
        flights = [self._flight(piece, len(stage.pieces), holdings) for piece in stage.pieces]
        flights[-1].uploads += holdings.remaining_uploads()
        self._flights += [common, *flights]
        resources.sender.announce(block for each in (common, *flights) for block in each.uploads)
        self._upload(common, holdings)
        waits = holdings.earlier_commands() + common.events["write"][-1:]
        if self._order.ahead and not self.device.in_place:
            # Its results must not reach the host while an earlier task's upload has yet to read what they replace.
            waits.append(cl.enqueue_marker(resources.up))
            resources.up.flush()
        flights[0].events["write"], flights[0].bytes_in = common.events["write"], common.bytes_in
        flights[-1].downloads += common.downloads
        for index, flight in enumerate(flights):
            if stage.passing_bytes and index >= stage.lanes:
                self._jobs[-stage.lanes].wait()
            self._upload(flight, holdings)
            flight.buffers |= common.buffers
            if flight is flights[-1]:
                flight.pooled, common.pooled = flight.pooled + common.pooled, []
            self._launch_kernel(stage, flight, waits + flight.events["write"][-1:])
            holdings.note_commands(self._lane, flight.events["kernel"][-1], flight.events["write"][-1:])
            self._start_downloads(flight)
            self._jobs.append(resources.land(self._land, flight))
            waits = []  # the queue is in order

    def _flight(self, piece: Piece, pieces: int, holdings: Holdings) -> Flight:
        flight, resources = Flight(piece), self._resources
        for move in piece.moves:
            if move.mode is Mode.IN_PLACE:
                continue
            datum, (send, receive) = self._order.data[move.storage], self._handlers(move, piece.chunk)
            place = (move.storage, move.held.start, datum.host)
            if move.mode is Mode.KEEP:
                flight.uploads += holdings.uploads(move.storage, piece.chunk)
            elif move.upload:
                staged = datum.is_staged(resources, total_bytes(move.upload) * pieces)
                flight.uploads += resources.staging.blocks(*place, move.upload, staged, send)
            if move.download:
                staged = datum.is_staged(resources, total_bytes(move.download) * pieces)
                flight.downloads += resources.staging.blocks(*place, move.download, staged, receive)
        return flight

    def _handlers(self, move: Move, chunk: Chunk) -> tuple[Handler | None, Handler | None]:
        if move.mode in (Mode.COPY, Mode.KEEP):
            return None, None
        use, host = self._launch.layout.use(chunk)[move.storage], self._order.data[move.storage].host
        return merging.combine(host, use.atomic) if use.atomic else merging.merge(host, move.upload[0], use.unit)

    def _upload(self, flight: Flight, holdings: Holdings) -> None:
        resources = self._resources
        flight.start_s = time.perf_counter()
        for storage, mode, held, _, _ in flight.piece.moves:
            if mode is Mode.IN_PLACE:
                flight.buffers[storage] = resources.wrap(self._launch.addresses[storage] + held.start, held.width)
            elif mode is Mode.KEEP:
                flight.buffers[storage] = holdings.mirrors[storage].buffer
            else:
                flight.pooled.append(resources.buffers.take(held.width))
                flight.buffers[storage] = flight.pooled[-1]
        if flight.uploads:
            flight.events["write"] += upload(resources, resources.up, holdings.buffers | flight.buffers, flight.uploads)
            resources.up.flush()
            flight.bytes_in += sum([block.box.nbytes for block in flight.uploads])
            flight.uploads = []

    def _launch_kernel(self, stage: Stage, flight: Flight, waits: list[cl.Event]) -> None:
        launch, setting, events = self._launch, self._order.setting, flight.events["kernel"]
        call = plan_call(launch, flight.piece.chunk, launch.bases(stage, flight.piece), setting, self.device.traits)
        kernel = self._resources.programs.kernel(call.text, launch.source.options, launch.layout.summary.name)
        flight.args = kernel_arguments(self._resources.context, launch, flight.buffers)
        set_arguments(kernel, call.leading + flight.args)
        queue, flight.queued_s = self._resources.queues[self._lane], time.perf_counter()
        for each in call.ranges:
            events.append(enqueue_kernel(queue, kernel, each, setting, waits))
            flight.reached_host.update([move.storage for move in flight.piece.moves if move.mode is Mode.IN_PLACE])
        queue.flush()

    def _start_downloads(self, flight: Flight) -> None:
        """Those into page-locked memory, which need no help from the host. Any other would block."""
        resources, data = self._resources, self._order.data
        flight.bytes_out = sum([block.box.nbytes for block in flight.downloads])
        if flight.downloads and all(
            not b.staged and resources.pinned.holds(data[b.storage].owner) for b in flight.downloads
        ):
            cl.enqueue_barrier(resources.back, flight.events["kernel"][-1:])
            flight.reached_host.update([block.storage for block in flight.downloads])
            flight.events["read"], _ = resources.receiver.receive(resources.back, flight.buffers, flight.downloads)
            flight.downloads = []
            resources.back.flush()

    def _land(self, flight: Flight) -> None:
        resources, reads = self._resources, flight.events["read"]
        try:
            if error := self.error or (resources.failed and resources.failed[0].error):
                raise error  # its kernel may have read what the failed one should have made
            flight.events["kernel"][-1].wait()
            self._download(flight)
            for index, array in self._launch.images.items():
                if self._launch.layout.summary.writes(index):
                    flight.reached_host.add(len(self._order.data))
                    reads.append(read_image(resources.context, flight.args[index], array))
            for event in reads:
                event.wait()
        except Exception as error:
            self._fail(error)
            raise
        flight.end_s, flight.downloads = time.perf_counter(), []  # with any snapshots that they hold
        self._release(flight)
        if not flight.emptying:
            flight.record = self._record(flight)

    def _download(self, flight: Flight) -> None:
        resources, blocks, claims = self._resources, flight.downloads, self._launch.layout.claims(flight.piece.chunk)
        small = not any(each.staged for each in blocks) and flight.bytes_out <= DIRECT_BYTES
        if small and any(claims[each.storage].needed for each in blocks):
            reads = [(resources.down, flight.buffers[each.storage], each) for each in blocks]
            events, complete = resources.receiver.set_aside(reads)
            for event in events:
                event.wait()
            flight.reached_host.update([each.storage for each in blocks])
            complete()
        else:
            flight.reached_host.update([each.storage for each in blocks])
            events, flight.emptying = resources.receiver.receive(resources.down, flight.buffers, blocks)
        flight.events["read"] += events

    def _release(self, flight: Flight) -> None:
        while flight.pooled:
            self._resources.buffers.give(flight.pooled.pop())

    def _finish(self, done: "Callable[[Attempt], None]", error: Exception | None = None) -> None:
        """`error` kept it from starting all its pieces."""
        resources = self._resources
        try:
            for flight in self._flights:
                if flight.end_s:
                    flight.record = flight.record or self._record(flight)
            if problem := self.error or error:
                raise problem
            assert self._holdings
            self._holdings.landed()
            self.records = [flight.record for flight in self._flights if flight.record]
            resources.landed_s = max(resources.landed_s, *[record.end_s for record in self.records])
        except Exception as problem:
            self._fail(problem)
            resources.failed.append(self)
        done(self)

    def _record(self, flight: Flight) -> ChunkRecord:
        launch, summary = self._launch, self._launch.layout.summary
        for job in flight.emptying:
            job.wait()
            flight.end_s = max(flight.end_s, job.end_s)
        for index, array in launch.images.items():
            flight.bytes_in += array.nbytes
            flight.bytes_out += array.nbytes * summary.writes(index)
        start_s = self._start_s if flight is self._flights[1] else flight.start_s
        timed = phases(
            stamps(flight.events), queued_ns(flight.events["kernel"][0]), flight.queued_s, start_s, flight.end_s
        )
        if self._queued:  # the wait for the device is not part of it
            start_s = min([phase.start_s for phase in timed.values()])
        if not flight.bytes_out:
            flight.end_s = timed["kernel"].end_s
        if self._order.ahead:
            start_s = min(max(start_s, self._resources.landed_s), flight.end_s)
        offset, size = launch.layout.grid.extent(flight.piece.chunk)
        moved = (flight.bytes_in, flight.bytes_out)
        return ChunkRecord(
            self._order.task, summary.name, self.device.id, offset, size, start_s, flight.end_s, *moved, timed
        )

    def take_stock(self) -> Iterable[Undo]:
        undos = self._holdings.undos if self._holdings else {}
        stock = take_stock(self._launch.layout, self._order.chunk, self._stages, self._flights, undos)
        self.records, self.left, self.torn = stock
        return undos.values()

    def release(self) -> None:
        for flight in self._flights:
            self._release(flight)
        self._flights = []
