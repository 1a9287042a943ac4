"""Page-locked host memory, which the bus reaches directly: our own, and users' arrays that keep coming back."""

import os
import threading
import weakref
from typing import Any

import numpy as np
import psutil
import pyopencl as cl
from numpy.typing import NDArray

from runtime.devices.memory import wrap_host_memory

LEAST_LOCKED_BYTES = 64 << 10
_SHARE_OF_MEMORY = 4
_REMEMBERED = 4096
_REPAID = 4  # sightings by which a lock has paid for itself
_DISTRUST = 16  # sightings to wait, at an address where one did not


def locks_pages(handle: cl.Device) -> bool:
    """Whether a buffer over host memory makes all copies from that memory direct, for as long as it lives."""
    return "NVIDIA" in handle.platform.name


class Sightings:
    """Counts the uses of arrays without touching them. A new array may pass for a dead one, which costs only time."""

    def __init__(self) -> None:
        self._counts: dict[tuple[int, int], int] = {}

    def recurs(self, owner: NDArray[Any], nbytes: int) -> bool:
        """Note a use of that many of its bytes. Returns whether locking it should repay."""
        if nbytes < LEAST_LOCKED_BYTES or 2 * nbytes < owner.nbytes or not owner.flags.owndata:
            return False
        if len(self._counts) > _REMEMBERED:
            self._counts.clear()
        key = (id(owner), owner.nbytes)
        count = self._counts[key] = self._counts.get(key, 0) + 1
        return count > 1

    def died(self, key: tuple[int, int]) -> None:
        self._counts[key] = 0 if self._counts.get(key, 0) > _REPAID else -_DISTRUST


sightings = Sightings()
_of_parent: list[object] = []  # what a forked child must never hand back to the driver


class PinnedMemory:
    def __init__(self, context: cl.Context, queue: cl.CommandQueue, locks: bool) -> None:
        self._context, self._queue, self._locks = context, queue, locks
        self._allocated: set[int] = set()  # the ids of the arrays that own the memory
        self._locked: dict[int, tuple[int, weakref.finalize[Any, Any]]] = {}
        self._locking = threading.Lock()

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        """It lives as long as any array that views it."""
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: NDArray[np.uint8] = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (nbytes,), np.dtype("u1"))[0]
        self._allocated.add(id(mapped))
        weakref.finalize(mapped, _forget, self._allocated, id(mapped), self._context)
        return mapped

    def holds(self, owner: NDArray[Any]) -> bool:
        return id(owner) in self._locked or id(owner) in self._allocated

    def lock(self, owner: NDArray[Any]) -> None:
        """Until just before NumPy frees it: the driver would go on using the old pages at that address.

        The weak reference that sees to this also keeps NumPy from resizing the array in place.
        """
        with self._locking:
            if not (self._locks and owner.flags.owndata) or self.holds(owner):
                return
            locked_bytes = sum([nbytes for nbytes, _ in self._locked.copy().values()])
            if (locked_bytes + owner.nbytes) * _SHARE_OF_MEMORY > psutil.virtual_memory().total:
                return
            try:
                buffer = wrap_host_memory(self._context, owner.ctypes.data, owner.nbytes)
            except cl.Error:  # staging still works
                return
            unlock = weakref.finalize(owner, self._unlock, buffer, (id(owner), owner.nbytes), os.getpid())
            unlock.atexit = False
            self._locked[id(owner)] = owner.nbytes, unlock

    def unlock_all(self) -> None:
        """For good."""
        self._locks = False
        for _, unlock in self._locked.copy().values():
            unlock()

    def _unlock(self, buffer: cl.Buffer, key: tuple[int, int], process: int) -> None:
        del self._locked[key[0]]
        sightings.died(key)
        if process == os.getpid():
            buffer.release()
        else:
            _of_parent.append((self, buffer))


def _forget(allocated: set[int], key: int, context: cl.Context) -> None:
    """Takes the context only to keep it alive until now, which Intel's driver does not do."""
    allocated.discard(key)
