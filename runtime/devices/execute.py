"""Runs a device's share of a launch: upload, kernel and download, piece by piece."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import pyopencl as cl

from runtime.access.grid import Chunk
from runtime.access.transform import launch_arguments
from runtime.devices import images, merging
from runtime.devices.copies import Bytes
from runtime.devices.crew import Job
from runtime.devices.device import Device
from runtime.devices.programs import BuildError
from runtime.devices.timing import phases
from runtime.devices.transfers import Block, Handler, Receiver, Sender
from runtime.engine.history import ChunkRecord
from runtime.errors import RunError
from runtime.plan.launch import Launch, LocalMemory, Sampler
from runtime.plan.moves import Mode, Move
from runtime.plan.stages import Piece, Stage, TooLarge, plan_stages

Report = Callable[[ChunkRecord], None]


def execute(device: Device, launch: Launch, chunk: Chunk, task: int, report: Report) -> None:
    """Returns once the results are in host memory. Times are those of `time.perf_counter`."""
    try:
        for stage in plan_stages(launch.layout, chunk, device.limits(launch)):
            _StageRun(device, launch, stage, task, report).run()
    except (cl.Error, BuildError, TooLarge, MemoryError) as error:
        raise RunError(f"task {task} ({launch.layout.summary.name}) failed on {device.id}: {error}") from error


@dataclass(slots=True)
class _Flight:
    """A piece on its way through the device."""

    piece: Piece
    uploads: list[Block] = field(default_factory=list)
    downloads: list[Block] = field(default_factory=list)
    buffers: dict[int, cl.Buffer] = field(default_factory=dict)
    pooled: list[cl.Buffer] = field(default_factory=list)
    args: list[Any] = field(default_factory=list)
    events: dict[str, list[cl.Event]] = field(default_factory=dict)
    emptying: list[Job] = field(default_factory=list)
    start_s: float = 0
    queued_s: float = 0
    end_s: float = 0


class _StageRun:
    """The calling thread uploads and launches; another downloads the earlier pieces meanwhile."""

    def __init__(self, device: Device, launch: Launch, stage: Stage, task: int, report: Report) -> None:
        self._device, self._launch, self._stage, self._task, self._report = device, launch, stage, task, report
        self._resources = device.resources
        self._start_s = time.perf_counter()
        self._shared = self._flight(Piece(stage.pieces[0].chunk, stage.shared), 1)
        self._flights = [self._flight(piece, len(stage.pieces)) for piece in stage.pieces]
        staging = self._resources.staging
        self._sender = Sender(staging, [block for each in (self._shared, *self._flights) for block in each.uploads])
        self._receiver = Receiver(staging, self._resources.down)

    def run(self) -> None:
        resources, flights = self._resources, self._flights
        landing: deque[tuple[_Flight, Future[None]]] = deque()
        try:
            if self._stage.shared:
                self._upload(self._shared, resources.queues[0])
                resources.queues[0].finish()
            for index, flight in enumerate(flights):
                landed = None
                if len(landing) == self._stage.lanes:
                    landing[0][1].result()
                    landed, _ = landing.popleft()
                queue = resources.queues[index % len(resources.queues)]
                self._upload(flight, queue)
                self._start(flight, queue)
                if len(flights) == 1:
                    self._download(flight)
                    landed = flight
                else:
                    queue.flush()
                    landing.append((flight, resources.downloader.submit(self._download, flight)))
                if landed:
                    self._record(landed)
            for flight, future in landing:
                future.result()
                self._record(flight)
        except BaseException:
            self._abandon([future for _, future in landing])
            raise
        finally:
            for flight in (self._shared, *flights):
                self._release(flight)

    def _flight(self, piece: Piece, pieces: int) -> _Flight:
        flight, staging = _Flight(piece), self._resources.staging
        for move in piece.moves:
            if move.mode is not Mode.IN_PLACE:
                host = self._launch.host(move.storage)
                send, receive = self._handlers(host, move, piece.chunk)
                flight.uploads += staging.blocks(move.storage, move.held.start, host, move.upload, send, pieces)
                flight.downloads += staging.blocks(move.storage, move.held.start, host, move.download, receive, pieces)
        return flight

    def _handlers(self, host: Bytes, move: Move, chunk: Chunk) -> tuple[Handler | None, Handler | None]:
        if move.mode is Mode.COPY:
            return None, None
        use = self._launch.layout.use(chunk)[move.storage]
        return merging.combine(host, use.atomic) if use.atomic else merging.merge(host, move.upload[0], use.unit)

    def _upload(self, flight: _Flight, queue: cl.CommandQueue) -> None:
        resources = self._resources
        flight.start_s = time.perf_counter()
        for storage, mode, held, _, _ in flight.piece.moves:
            if mode is Mode.IN_PLACE:
                flight.buffers[storage] = resources.wrap(self._launch.addresses[storage] + held.start, held.width)
            else:
                flight.pooled.append(resources.buffers.take(held.width))
                flight.buffers[storage] = flight.pooled[-1]
        flight.events["write"] = writes = []
        for block in flight.uploads:
            writes += self._sender.send(queue, flight.buffers[block.storage], block)

    def _start(self, flight: _Flight, queue: cl.CommandQueue) -> None:
        launch, chunk = self._launch, flight.piece.chunk
        grid, bases = launch.layout.grid, launch.bases(self._stage, flight.piece)
        kernel = self._resources.programs.kernel(launch.text(bases), launch.source.options, launch.layout.summary.name)
        flight.args = self._arguments(self._shared.buffers | flight.buffers)
        for index, arg in enumerate(
            flight.args if bases is None else launch_arguments(grid, chunk, bases) + flight.args
        ):
            kernel.set_arg(index, arg)
        flight.events["kernel"] = events = []
        flight.queued_s = time.perf_counter()
        for part, local in launch.layout.ranges(chunk, self._device.largest_group):
            offset, size = grid.extent(part)
            events.append(cl.enqueue_nd_range_kernel(queue, kernel, size, local, offset if any(offset) else None))

    def _arguments(self, buffers: dict[int, cl.Buffer]) -> list[Any]:
        launch, context = self._launch, self._resources.context
        args: list[Any] = list(launch.args)
        for binding in launch.layout.bindings.values():
            args[binding.param] = buffers[binding.storage]
        for index, array in launch.images.items():
            args[index] = images.make_image(context, launch.layout.summary.params[index], array)
        for index, arg in enumerate(args):
            if type(arg) is LocalMemory:
                args[index] = cl.LocalMemory(arg.size)
            elif type(arg) is Sampler:
                args[index] = images.make_sampler(context, arg)
        return args

    def _download(self, flight: _Flight) -> None:
        resources = self._resources
        flight.events["kernel"][-1].wait()
        flight.events["read"], flight.emptying = self._receiver.receive(flight.buffers, flight.downloads)
        for index, array in self._launch.images.items():
            if self._launch.layout.summary.writes(index):
                flight.events["read"].append(images.read_image(resources.context, flight.args[index], array))
        flight.end_s = time.perf_counter()
        self._release(flight)

    def _release(self, flight: _Flight) -> None:
        while flight.pooled:
            self._resources.buffers.give(flight.pooled.pop())

    def _record(self, flight: _Flight) -> None:
        launch, summary = self._launch, self._launch.layout.summary
        for job in flight.emptying:
            job.wait()
            flight.end_s = max(flight.end_s, job.end_s)
        if flight is self._flights[0]:
            flight.start_s = self._start_s
            flight.uploads += self._shared.uploads
            flight.events["write"] += self._shared.events.get("write", ())
        bytes_in, bytes_out = (sum([block.box.nbytes for block in each]) for each in (flight.uploads, flight.downloads))
        for index, array in launch.images.items():
            bytes_in, bytes_out = bytes_in + array.nbytes, bytes_out + array.nbytes * summary.writes(index)
        offset, size = launch.layout.grid.extent(flight.piece.chunk)
        times = (flight.start_s, flight.end_s)
        timed = phases(flight.events, flight.queued_s, *times)
        self._report(
            ChunkRecord(self._task, summary.name, self._device.id, offset, size, *times, bytes_in, bytes_out, timed)
        )
        flight.events, flight.uploads, flight.downloads = {}, [], []  # with any snapshots that they hold

    def _abandon(self, downloads: list[Future[None]]) -> None:
        """After an error, wait until nothing touches the user's arrays or the buffers any more."""
        wait(downloads)
        self._sender.close()
        self._receiver.close()
        for queue in (*self._resources.queues, self._resources.down):
            with contextlib.suppress(cl.Error):
                queue.finish()
