"""Runs a device's share of a launch: upload, kernel and download, piece by piece."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyopencl as cl

from runtime.access.boxes import total_bytes
from runtime.access.grid import Chunk
from runtime.access.transform import launch_argument
from runtime.devices import images, merging
from runtime.devices.device import Device
from runtime.devices.programs import BuildError
from runtime.devices.threads import share
from runtime.devices.transfers import Copy, Interval, finished, stamp
from runtime.engine.history import ChunkRecord, Phase
from runtime.errors import RunError
from runtime.plan.launch import Launch, LocalMemory, Sampler
from runtime.plan.moves import Mode, Move
from runtime.plan.stages import Piece, Stage, TooLarge, plan_stages


def execute(device: Device, launch: Launch, chunk: Chunk, task: int, report: Callable[[ChunkRecord], None]) -> None:
    """Returns once the results are in host memory. Times are those of `time.perf_counter`."""
    try:
        for stage in plan_stages(launch.layout, chunk, device.limits(launch)):
            _StageRun(device, launch, stage, task, report).run()
    except (cl.Error, BuildError, TooLarge, MemoryError) as error:
        raise RunError(f"task {task} ({launch.layout.summary.name}) failed on {device.id}: {error}") from error


class _Loaded:
    """Storages on the device. Leaving `cleanup` returns their buffers."""

    def __init__(self, device: Device, launch: Launch, moves: Sequence[Move], chunk: Chunk, cleanup: ExitStack) -> None:
        self.start_s = time.perf_counter()
        self.buffers: dict[int, cl.Buffer] = {}
        self.downloads: list[Copy] = []
        resources, uploads = device.resources, []
        for move in moves:
            host, held = launch.storages[move.storage], move.held
            if move.mode is Mode.IN_PLACE:
                flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
                self.buffers[move.storage] = cl.Buffer(resources.context, flags, hostbuf=host[held.start : held.stop])
                continue
            self.buffers[move.storage] = buffer = resources.buffers.take(held.width)
            cleanup.callback(resources.buffers.give, buffer)
            send = receive = None
            if move.mode is not Mode.COPY:
                use = launch.layout.use(chunk)[move.storage]
                combining = use.atomic if move.mode is Mode.COMBINE else None
                send, receive = (
                    merging.combine(host, combining) if combining else merging.merge(host, move.upload[0], use.unit)
                )
            uploads.append(Copy(buffer, held.start, host, move.upload, send))
            self.downloads.append(Copy(buffer, held.start, host, move.download, receive))
        self.bytes_in = sum(total_bytes(copy.region) for copy in uploads)
        self.writes = resources.transfers.run(uploads, upload=True) if self.bytes_in else []


class _StageRun:
    def __init__(
        self, device: Device, launch: Launch, stage: Stage, task: int, report: Callable[[ChunkRecord], None]
    ) -> None:
        self._device, self._launch, self._stage, self._task, self._report = device, launch, stage, task, report
        self._resources = device.resources

    def run(self) -> None:
        stage = self._stage
        with ExitStack() as cleanup:
            shared = _Loaded(self._device, self._launch, stage.shared, stage.pieces[0].chunk, cleanup)
            share(self._resources.lanes, lambda piece: self._run_piece(piece, shared), stage.pieces, stage.lanes)

    def _run_piece(self, piece: Piece, shared: _Loaded) -> None:
        launch, resources = self._launch, self._resources
        summary, grid = launch.layout.summary, launch.layout.grid
        offset = tuple(first + start for first, (start, _) in zip(grid.offset, piece.chunk, strict=True))
        size = tuple(stop - start for start, stop in piece.chunk)
        bases = launch.bases(self._stage, piece)
        built = resources.programs.kernel(launch.text(bases), launch.source.options, summary.name)
        with ExitStack() as cleanup:
            own = _Loaded(self._device, launch, piece.moves, piece.chunk, cleanup)
            args = self._arguments(shared.buffers | own.buffers)
            hidden = (
                []
                if bases is None
                else [launch_argument(grid, piece.chunk), *(b.to_bytes(8, "little", signed=True) for b in bases)]
            )
            queue = resources.queues.get()
            cleanup.callback(resources.queues.put, queue)
            with built.lock:
                for index, arg in enumerate(hidden + args):
                    built.kernel.set_arg(index, arg)
                queued_s = time.perf_counter()
                event = cl.enqueue_nd_range_kernel(
                    queue, built.kernel, size, grid.local, offset if any(offset) else None
                )
            running = finished([event])
            bytes_in, bytes_out = own.bytes_in, sum(total_bytes(copy.region) for copy in own.downloads)
            reads = resources.transfers.run(own.downloads, upload=False) if bytes_out else []
            for index, array in launch.images.items():
                bytes_in += array.nbytes
                if summary.writes(index):
                    reads += finished([images.read_image(resources.context, queue, args[index], array)])
                    bytes_out += array.nbytes

        start_s, end_s, writes = own.start_s, time.perf_counter(), own.writes
        if piece is self._stage.pieces[0] and self._stage.shared:
            start_s, bytes_in, writes = shared.start_s, bytes_in + shared.bytes_in, writes + shared.writes
        # Device clocks differ from the host's, but both saw the kernel being queued.
        queued_ns = stamp(event, cl.profiling_info.QUEUED)

        def phase(intervals: list[Interval]) -> Phase:
            ends = (min(start for start, _ in intervals), max(end for _, end in intervals))
            first_s, last_s = (min(max(queued_s + (ns - queued_ns) / 1e9, start_s), end_s) for ns in ends)
            return Phase(first_s, last_s, sum(end - start for start, end in intervals) / 1e9)

        phases = {name: phase(each) for name, each in (("write", writes), ("kernel", running), ("read", reads)) if each}
        self._report(
            ChunkRecord(
                self._task, summary.name, self._device.id, offset, size, start_s, end_s, bytes_in, bytes_out, phases
            )
        )

    def _arguments(self, buffers: dict[int, cl.Buffer]) -> list[Any]:
        layout, context = self._launch.layout, self._resources.context
        args: list[Any] = list(self._launch.args)
        for index, arg in enumerate(args):
            if index in layout.bindings:
                args[index] = buffers[layout.bindings[index].storage]
            elif isinstance(arg, LocalMemory):
                args[index] = cl.LocalMemory(arg.size)
            elif isinstance(arg, Sampler):
                args[index] = images.make_sampler(context, arg)
            elif isinstance(arg, np.ndarray):
                args[index] = images.make_image(context, layout.summary.params[index], self._launch.images[index])
        return args
