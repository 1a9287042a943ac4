"""Starts a device's share of a launch: upload, kernel and download, piece by piece.

The calling thread uploads and launches, and returns without waiting. The device's lander waits and downloads.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyopencl as cl

from runtime.access.boxes import total_bytes
from runtime.access.grid import Chunk, items
from runtime.devices import merging
from runtime.devices.arguments import kernel_arguments, read_image
from runtime.devices.crew import Job
from runtime.devices.device import Device
from runtime.devices.holdings import Holdings, limits_for
from runtime.devices.programs import BuildError
from runtime.devices.residence import Datum, upload
from runtime.devices.timing import phases, queued_ns, stamps
from runtime.devices.transfers import Block, Handler
from runtime.engine.history import ChunkRecord
from runtime.errors import RunError
from runtime.plan.calls import Setting, plan_call, without_local
from runtime.plan.launch import Launch
from runtime.plan.moves import Mode, Move
from runtime.plan.stages import Piece, Stage, TooLarge, plan_stages

DEVICE_ERRORS = (cl.Error, BuildError, TooLarge, MemoryError)


class Order(NamedTuple):
    task: int
    launch: Launch
    chunk: Chunk
    data: Sequence[Datum]  # the storages, then the images
    homeward: frozenset[int]  # the storages whose results must reach host memory
    ahead: bool  # it is queued behind a task that it depends on
    setting: Setting
    is_slice: bool  # the next one is queued behind it, so its copies overlap without cutting it further


Done = Callable[[list[ChunkRecord], BaseException | None], None]


def failure(task: int, name: str, device: str, error: BaseException) -> BaseException:
    if not isinstance(error, DEVICE_ERRORS):
        return error
    explained = RunError(f"task {task} ({name}) failed on {device}: {error}")
    explained.__cause__ = error
    return explained


def execute(device: Device, order: Order, done: Done) -> None:
    """`done` is called once, in any thread; before this returns if the launch could not be made."""
    run = _Run(device, order)
    try:
        run.start(done)
    except Exception as error:  # it must reach the user, whatever it is, or they would wait for ever
        run.abandon()
        done([], failure(order.task, order.launch.layout.summary.name, device.id, error))


@dataclass(slots=True)
class _Flight:
    """A piece on its way through the device."""

    piece: Piece
    uploads: list[Block] = field(default_factory=list)
    downloads: list[Block] = field(default_factory=list)
    buffers: dict[int, cl.Buffer] = field(default_factory=dict)
    pooled: list[cl.Buffer] = field(default_factory=list)
    args: list[Any] = field(default_factory=list)
    events: dict[str, list[cl.Event]] = field(default_factory=lambda: {"write": [], "kernel": [], "read": []})
    emptying: list[Job] = field(default_factory=list)
    bytes_in: int = 0
    bytes_out: int = 0
    start_s: float = 0
    queued_s: float = 0
    end_s: float = 0
    record: ChunkRecord | None = None


class _Run:
    def __init__(self, device: Device, order: Order) -> None:
        self._device, self._order, self._launch = device, order, order.launch
        self._start_s = time.perf_counter()
        self._flights: list[_Flight] = []
        self._jobs: list[Future[None]] = []
        self._holdings: Holdings | None = None

    def start(self, done: Done) -> None:
        order = self._order
        self._resources = resources = self._device.resources
        for datum, param in zip(order.data[len(self._launch.addresses) :], self._launch.images, strict=True):
            datum.claim_at_home(datum.whole_claim(self._launch.layout.summary.writes(param)))
        self._queued = bool(resources.landed and not resources.landed.done())
        limits = limits_for(self._device, self._launch, order.chunk, order.data, order.homeward)
        stages = plan_stages(self._launch.layout, order.chunk, limits._replace(lanes=1) if order.is_slice else limits)
        self._holdings = holdings = Holdings(resources, order.task, self._launch.layout, order.chunk, order.data)
        holdings.claim(stages, order.homeward)
        # Kernels that fill the device take turns, which keeps their timings true. Smaller ones overlap.
        self._lane = resources.next_lane() if items(order.chunk) < self._device.filling_items else 0
        for index, stage in enumerate(stages):
            if index:
                self._jobs[-1].result()
            self._start_stage(stage, holdings)
        holdings.used_until(resources.land(self._finish, holdings, done))

    def _start_stage(self, stage: Stage, holdings: Holdings) -> None:
        resources = self._resources
        shared = self._flight(Piece(self._order.chunk, stage.shared), 1, holdings)
        flights = [self._flight(piece, len(stage.pieces), holdings) for piece in stage.pieces]
        flights[-1].uploads += holdings.remaining_uploads()
        self._flights += [shared, *flights]
        resources.sender.announce(block for each in (shared, *flights) for block in each.uploads)
        self._upload(shared, holdings)
        waits = holdings.earlier_commands() + shared.events["write"][-1:]
        if self._order.ahead and not self._device.in_place:
            # Its results must not reach the host while an earlier task's upload has yet to read what they replace.
            waits.append(cl.enqueue_marker(resources.up))
            resources.up.flush()
        flights[0].events["write"], flights[0].bytes_in = shared.events["write"], shared.bytes_in
        flights[-1].downloads += shared.downloads
        for index, flight in enumerate(flights):
            if stage.passing_bytes and index >= stage.lanes:
                self._jobs[-stage.lanes].result()
            self._upload(flight, holdings)
            flight.buffers |= shared.buffers
            if flight is flights[-1]:
                flight.pooled, shared.pooled = flight.pooled + shared.pooled, []
            self._launch_kernel(stage, flight, waits + flight.events["write"][-1:])
            holdings.note_commands(self._lane, flight.events["kernel"][-1], flight.events["write"][-1:])
            self._start_downloads(flight)
            self._jobs.append(resources.land(self._land, flight))
            waits = []  # the queue is in order

    def _flight(self, piece: Piece, pieces: int, holdings: Holdings) -> _Flight:
        flight, resources = _Flight(piece), self._resources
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

    def _upload(self, flight: _Flight, holdings: Holdings) -> None:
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

    def _launch_kernel(self, stage: Stage, flight: _Flight, waits: list[cl.Event]) -> None:
        launch, setting, events = self._launch, self._order.setting, flight.events["kernel"]
        call = plan_call(launch, flight.piece.chunk, launch.bases(stage, flight.piece), setting, self._device.traits)
        kernel = self._resources.programs.kernel(call.text, launch.source.options, launch.layout.summary.name)
        flight.args = kernel_arguments(self._resources.context, launch, flight.buffers)
        for index, arg in enumerate(call.leading + flight.args):
            kernel.set_arg(index, arg)
        queue, flight.queued_s = self._resources.queues[self._lane], time.perf_counter()
        try:
            events += [cl.enqueue_nd_range_kernel(queue, kernel, *each, waits) for each in call.ranges]
        except cl.Error:
            if not setting.local or len(call.ranges) > 1:
                raise
            events.append(cl.enqueue_nd_range_kernel(queue, kernel, *without_local(call.ranges)[0], waits))
        queue.flush()

    def _start_downloads(self, flight: _Flight) -> None:
        """Those into page-locked memory, which need no help from the host. Any other would block."""
        resources, data = self._resources, self._order.data
        flight.bytes_out = sum([block.box.nbytes for block in flight.downloads])
        if flight.downloads and all(
            not b.staged and resources.pinned.holds(data[b.storage].owner) for b in flight.downloads
        ):
            cl.enqueue_barrier(resources.back, flight.events["kernel"][-1:])
            flight.events["read"], _ = resources.receiver.receive(resources.back, flight.buffers, flight.downloads)
            flight.downloads = []
            resources.back.flush()

    def _land(self, flight: _Flight) -> None:
        resources, reads = self._resources, flight.events["read"]
        try:
            flight.events["kernel"][-1].wait()
            events, flight.emptying = resources.receiver.receive(resources.down, flight.buffers, flight.downloads)
            reads += events
            for index, array in self._launch.images.items():
                if self._launch.layout.summary.writes(index):
                    reads.append(read_image(resources.context, flight.args[index], array))
            for event in reads:
                event.wait()
        finally:
            flight.end_s, flight.downloads = time.perf_counter(), []  # with any snapshots that they hold
            self._release(flight)
        if not flight.emptying:
            flight.record = self._record(flight)

    def _release(self, flight: _Flight) -> None:
        while flight.pooled:
            self._resources.buffers.give(flight.pooled.pop())

    def _finish(self, holdings: Holdings, done: Done) -> None:
        try:
            for job in self._jobs:
                job.result()
            records = [flight.record or self._record(flight) for flight in self._flights if flight.events["kernel"]]
            holdings.landed()
        except Exception as error:
            self._resources.receiver.reset()
            holdings.distrust()
            done([], failure(self._order.task, self._launch.layout.summary.name, self._device.id, error))
        else:
            self._resources.landed_s = max(self._resources.landed_s, *[record.end_s for record in records])
            done(records, None)

    def _record(self, flight: _Flight) -> ChunkRecord:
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
            self._order.task, summary.name, self._device.id, offset, size, start_s, flight.end_s, *moved, timed
        )

    def abandon(self) -> None:
        if not self._holdings:
            return
        resources = self._resources
        wait([resources.landed] if resources.landed else [])
        resources.quiesce()
        self._holdings.distrust()
        for flight in self._flights:
            self._release(flight)
