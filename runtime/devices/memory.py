"""A device's reusable buffers, and page-locked host memory."""

import threading
import weakref
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from runtime.plan.memory import window
from runtime.plan.moves import allocation


def wrap_host_memory(context: cl.Context, address: int, nbytes: int) -> cl.Buffer:
    """For a device that works in place. The buffer is only an address, so it may outlive the array there."""
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    return cl.Buffer(context, flags, hostbuf=window(address, nbytes, None))


class BufferPool:
    """A buffer comes back only when no command uses it any more."""

    def __init__(self, context: cl.Context, capacity_bytes: int, largest_allocation: int) -> None:
        self._context, self._capacity, self._largest = context, capacity_bytes, largest_allocation
        self._lock = threading.Lock()
        self._idle: list[tuple[int, cl.Buffer]] = []  # oldest first
        self._held_bytes = 0
        self.peak_bytes = 0

    def take(self, nbytes: int) -> cl.Buffer:
        size = min(allocation(nbytes), self._largest)
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == size:
                    return self._idle.pop(index)[1]
            # Sizes that are no longer asked for must not crowd out other programs.
            while self._idle and (
                self._held_bytes + size > self._capacity
                or len(self._idle) > 64
                or sum(idle for idle, _ in self._idle) > self._capacity // 8
            ):
                self._held_bytes -= self._idle.pop(0)[0]
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            self._held_bytes += size
            self.peak_bytes = max(self.peak_bytes, self._held_bytes)
            return buffer

    def give(self, buffer: cl.Buffer) -> None:
        with self._lock:
            self._idle.append((buffer.size, buffer))


class PinnedMemory:
    """Host memory that the bus reaches directly. It lives as long as any array that views it."""

    def __init__(self, context: cl.Context, queue: cl.CommandQueue) -> None:
        self._context, self._queue = context, queue
        self._ranges: dict[int, int] = {}

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: NDArray[np.uint8] = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (nbytes,), np.dtype("u1"))[0]
        start = mapped.ctypes.data
        self._ranges[start] = start + nbytes
        weakref.finalize(mapped, _forget, self._ranges, start, self._context)
        return mapped

    def holds(self, array: NDArray[Any]) -> bool:
        address = array.ctypes.data
        return any(start <= address < stop for start, stop in self._ranges.copy().items())


def _forget(ranges: dict[int, int], start: int, context: cl.Context) -> None:
    """Takes the context only to keep it alive until now, which Intel's driver does not do."""
    del ranges[start]
