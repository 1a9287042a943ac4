"""Copies between host arrays and a device's buffers.

A driver copies ordinary memory with one thread, far below the bus's speed. So large copies go in
blocks: each of several threads fills a pinned buffer while the bus drains the others'.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from runtime.access.boxes import Box, Region, total_bytes
from runtime.devices.discovery import usable_cores
from runtime.devices.memory import PinnedMemory

BLOCK_BYTES = 4 << 20  # smaller blocks spend their gain on handing the GIL around
MOST_THREADS = 12
DIRECT_BYTES = 2 << 20  # up to here the driver's own copy is as fast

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
        self._threads = max(2, min(MOST_THREADS, usable_cores()))
        self._pool = ThreadPoolExecutor(self._threads, "tandem-copy")
        self._staging: SimpleQueue[Bytes] = SimpleQueue()
        self._lock = threading.Lock()
        self.staging_bytes = 0

    def close(self) -> None:
        self._pool.shutdown()

    def warm(self) -> None:
        """Allocate the staging buffers, which takes tens of milliseconds, and start the threads."""
        with self._lock:
            if not self.staging_bytes:
                memory = self._pinned.allocate(self._threads * BLOCK_BYTES)
                slots = np.split(memory, self._threads)
                wait([self._pool.submit(slot.fill, 0) for slot in slots])
                for slot in slots:
                    self._staging.put(slot)
                self.staging_bytes = memory.nbytes

    def run(self, copies: Sequence[Copy], upload: bool) -> list[Interval]:
        """Returns when all the copies are done."""
        direct, staged = [], []
        for copy in copies:
            large = total_bytes(copy.region) > DIRECT_BYTES and not self._pinned.holds(copy.host)
            if large or copy.handle:
                staged += [(copy, block) for box in copy.region for block in box.blocks(BLOCK_BYTES)]
            else:
                direct += [(copy, box) for box in copy.region]
        if staged:
            self.warm()
        futures = [self._pool.submit(self._stage, copy, block, upload) for copy, block in staged]
        try:
            events = [self._enqueue(copy, box, copy.host, box, upload) for copy, box in direct]
            intervals = [finished(event) for event in reversed(events)]
            return intervals + [future.result() for future in reversed(futures)]
        finally:
            if futures:
                wait(futures)

    def _stage(self, copy: Copy, block: Box, upload: bool) -> Interval:
        slot = self._staging.get()
        try:
            packed, packed_box = slot[: block.nbytes], _packed(block)
            if not upload:
                interval = finished(self._enqueue(copy, block, packed, packed_box, upload))
            if copy.handle:
                copy.handle(block, packed)
            else:
                ends = (_view(packed, packed_box), _view(copy.host, block))
                np.copyto(*(ends if upload else ends[::-1]))
            return finished(self._enqueue(copy, block, packed, packed_box, upload)) if upload else interval
        finally:
            self._staging.put(slot)

    def _enqueue(self, copy: Copy, box: Box, host: Bytes, host_box: Box, upload: bool) -> cl.Event:
        ends: tuple[Any, Any] = (copy.buffer, host[host_box.start : host_box.stop])
        queue, (target, source) = (self._up, ends) if upload else (self._down, ends[::-1])
        start = box.start - copy.first_byte
        if not box.steps:
            where: dict[str, Any] = {"dst_offset" if upload else "src_offset": start}
        else:
            where = {
                "buffer_origin": (start, 0, 0),
                "host_origin": (0, 0, 0),
                "region": (box.width, *(count for _, count in box.steps)),
                "buffer_pitches": tuple(stride for stride, _ in box.steps),
                "host_pitches": tuple(stride for stride, _ in host_box.steps),
            }
        event: cl.Event = cl.enqueue_copy(queue, target, source, is_blocking=False, **where)
        return event


def stamp(event: Any, moment: cl.profiling_info) -> int:
    nanoseconds: int = event.get_profiling_info(moment)
    return nanoseconds


def finished(event: cl.Event) -> Interval:
    event.wait()
    return stamp(event, cl.profiling_info.START), stamp(event, cl.profiling_info.END)


def _packed(box: Box) -> Box:
    steps, stride = [], box.width
    for _, count in box.steps:
        steps.append((stride, count))
        stride *= count
    return Box(0, box.width, tuple(steps))


def _view(data: Bytes, box: Box) -> NDArray[Any]:
    unit = math.gcd(box.width, 8)  # NumPy copies narrow rows faster as words
    strides, counts = zip(*reversed(((unit, box.width // unit), *box.steps)), strict=True)
    return np.ndarray(counts, f"u{unit}", data, box.start, strides)
