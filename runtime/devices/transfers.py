"""Copies between host arrays and a device's buffers.

A driver copies ordinary memory with one thread, far below the bus's speed. So large copies go
through pinned slabs: several threads fill one slab while the bus drains another. Slabs are large
and few threads call the driver, because its calls get slow when threads contend for it.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from queue import LifoQueue
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from runtime.access.boxes import Box, Region, total_bytes
from runtime.devices.discovery import usable_cores
from runtime.devices.memory import PinnedMemory
from runtime.devices.threads import share

SLAB_BYTES = 16 << 20
SLABS = 6
BLOCK_BYTES = 4 << 20  # what one thread copies at a time
MOST_THREADS = 12
DIRECT_BYTES = 4 << 20  # up to here the driver's own copy is as fast

Interval = tuple[int, int]  # of a command, in the device's nanoseconds
Bytes = NDArray[np.uint8]


class Copy(NamedTuple):
    buffer: cl.Buffer
    first_byte: int  # of the host array, that the buffer starts at
    host: Bytes
    region: Region
    # In place of the plain copy between a block of the host array and its packed bytes.
    handle: Callable[[Box, Bytes], None] | None = None


class Transfers:
    def __init__(self, up: cl.CommandQueue, down: cl.CommandQueue, pinned: PinnedMemory) -> None:
        self._up, self._down, self._pinned = up, down, pinned
        self._threads = min(MOST_THREADS, usable_cores())
        self._movers = ThreadPoolExecutor(SLABS, "tandem-move")
        self._copiers = ThreadPoolExecutor(self._threads, "tandem-copy")
        self._slabs: LifoQueue[Bytes] = LifoQueue()
        self._lock = threading.Lock()
        self.staging_bytes = 0

    def close(self) -> None:
        self._movers.shutdown()
        self._copiers.shutdown()

    def warm(self) -> None:
        """Allocate the slabs, which takes tens of milliseconds, and start the threads."""
        with self._lock:
            if not self.staging_bytes:
                count = min(SLABS, self._threads + 1)
                memory = self._pinned.allocate(count * SLAB_BYTES)
                share(self._copiers, lambda block: block.fill(0), np.split(memory, 64), self._threads)
                for slab in np.split(memory, count):
                    self._slabs.put(slab)
                self.staging_bytes = memory.nbytes

    def run(self, copies: Sequence[Copy], upload: bool) -> list[Interval]:
        """Returns when all the copies are done."""
        events, staged = [], []
        for copy in copies:
            if copy.handle or (total_bytes(copy.region) > DIRECT_BYTES and not self._pinned.holds(copy.host)):
                staged += [(copy, part) for box in copy.region for part in box.blocks(SLAB_BYTES)]
            else:
                events += [event for box in copy.region for event in self._enqueue(copy, box, copy.host, box, upload)]
        intervals = finished(events)
        if staged:
            self.warm()
            for more in share(self._movers, lambda job: self._stage(*job, upload), staged, SLABS):
                intervals += more
        return intervals

    def _stage(self, copy: Copy, box: Box, upload: bool) -> list[Interval]:
        slab = self._slabs.get()

        def copy_block(job: tuple[Box, int]) -> None:
            block, start = job
            packed = slab[start : start + block.nbytes]
            if copy.handle:
                copy.handle(block, packed)
            else:
                ends = (_view(packed, _packed(block)), _view(copy.host, block))
                np.copyto(*(ends if upload else ends[::-1]))

        try:
            blocks = list(box.blocks(BLOCK_BYTES))
            jobs = list(zip(blocks, accumulate((block.nbytes for block in blocks), initial=0), strict=False))
            if upload:
                share(self._copiers, copy_block, jobs, self._threads)
            intervals = finished(list(self._enqueue(copy, box, slab, _packed(box), upload)))
            if not upload:
                share(self._copiers, copy_block, jobs, self._threads)
            return intervals
        finally:
            self._slabs.put(slab)

    def _enqueue(self, copy: Copy, box: Box, host: Bytes, host_box: Box, upload: bool) -> Iterator[cl.Event]:
        for part, host_part in _rectangles(box.shifted(-copy.first_byte), host_box):
            ends: tuple[Any, Any] = (copy.buffer, host[host_part.start : host_part.stop])
            queue, (target, source) = (self._up, ends) if upload else (self._down, ends[::-1])
            if not part.steps:
                where: dict[str, Any] = {"dst_offset" if upload else "src_offset": part.start}
            else:
                where = {
                    "buffer_origin": _origin(part),
                    "host_origin": (0, 0, 0),
                    "region": (part.width, *(count for _, count in part.steps)),
                    "buffer_pitches": tuple(stride for stride, _ in part.steps),
                    "host_pitches": tuple(stride for stride, _ in host_part.steps),
                }
            yield cl.enqueue_copy(queue, target, source, is_blocking=False, **where)


def stamp(event: Any, moment: cl.profiling_info) -> int:
    nanoseconds: int = event.get_profiling_info(moment)
    return nanoseconds


def finished(events: list[cl.Event]) -> list[Interval]:
    if events:
        cl.wait_for_events(events)
    return [(stamp(event, cl.profiling_info.START), stamp(event, cl.profiling_info.END)) for event in events]


def _origin(box: Box) -> tuple[int, ...]:
    """The box's start as a byte in a row, a row in a plane, and a plane."""
    origin, rest = [], box.start
    for stride, _ in reversed(box.steps):
        index, rest = divmod(rest, stride)
        origin.append(index)
    return rest, *reversed(origin)


def _rectangles(box: Box, twin: Box) -> Iterator[tuple[Box, Box]]:
    """Two boxes of one shape, cut where the first runs over the end of a row or plane: NVIDIA refuses that."""
    pitches = [1, *(stride for stride, _ in box.steps)]
    extents = [box.width, *(count for _, count in box.steps)]
    for axis, start in enumerate(_origin(box)[:-1]):
        if (room := pitches[axis + 1] // pitches[axis] - start) < extents[axis]:
            for first, count in ((0, room), (room, extents[axis] - room)):
                yield from _rectangles(_along(box, axis, first, count), _along(twin, axis, first, count))
            return
    yield box, twin


def _along(box: Box, axis: int, first: int, count: int) -> Box:
    axes = [(1, box.width), *box.steps]
    axes[axis] = (axes[axis][0], count)
    return Box(box.start + first * axes[axis][0], axes[0][1], tuple(axes[1:]))


def _packed(box: Box) -> Box:
    steps, stride = [], box.width
    for _, count in box.steps:
        steps.append((stride, count))
        stride *= count
    return Box(0, box.width, tuple(steps))


def _view(data: Bytes, box: Box) -> NDArray[Any]:
    if not box.steps:
        return data[box.start : box.start + box.width]
    unit = math.gcd(box.width, 8)  # NumPy copies narrow rows faster as words
    strides, counts = zip(*reversed(((unit, box.width // unit), *box.steps)), strict=True)
    return np.ndarray(counts, f"u{unit}", data, box.start, strides)
