"""A device's reusable buffers."""

from collections.abc import Iterable

import pyopencl as cl

from runtime.interrupts import Guard
from runtime.plan.memory import window_at
from runtime.plan.moves import allocation

_STALE = 10_000  # buffers that have come back since one was last used


def wrap_host_memory(context: cl.Context, address: int, nbytes: int) -> cl.Buffer:
    """The buffer keeps no array alive. To a device that works in place it is only an address."""
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
    return cl.Buffer(context, flags, hostbuf=window_at(address, nbytes))


class BufferPool:
    """A buffer comes back only when no command uses it any more."""

    def __init__(self, context: cl.Context, capacity_bytes: int, largest_allocation: int) -> None:
        self._context, self._capacity, self._largest = context, capacity_bytes, largest_allocation
        self._guard = Guard()
        self._idle: list[tuple[int, cl.Buffer, int]] = []  # size, buffer and turn, oldest first
        self._held_bytes = self._turn = 0
        self.used_bytes = self.peak_bytes = 0

    def has_room(self, nbytes: int) -> bool:
        return self.used_bytes + nbytes <= self._capacity

    def take(self, nbytes: int) -> cl.Buffer:
        return self._guard.run(self._take, min(allocation(nbytes), self._largest))

    def _take(self, size: int) -> cl.Buffer:
        for index in reversed(range(len(self._idle))):
            if self._idle[index][0] == size:
                self.used_bytes += size
                return self._idle.pop(index)[1]
        # Sizes that are no longer asked for, and what rare peaks have left, must not crowd out other programs.
        while self._idle and (
            self._held_bytes + size > self._capacity
            or len(self._idle) > 256
            or self._turn - self._idle[0][2] > _STALE
            or self._held_bytes - self.used_bytes > self._capacity // 8
        ):
            self._held_bytes -= self._idle.pop(0)[0]
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        self.used_bytes += size
        self._held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._held_bytes)
        return buffer

    def give(self, buffer: cl.Buffer) -> None:
        self._guard.run(self._give, buffer)

    def _give(self, buffer: cl.Buffer) -> None:
        self._turn += 1
        self._idle.append((size := buffer.size, buffer, self._turn))
        self.used_bytes -= size

    def reset(self, used: Iterable[cl.Buffer]) -> None:
        """While nothing else runs. No other buffer that it has handed out may come back."""
        self._idle = []
        self._held_bytes = self.used_bytes = sum([buffer.size for buffer in used])
