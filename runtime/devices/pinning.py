"""Page-locked host memory, which the bus reaches directly: our own, and users' arrays that keep coming back."""

import os
import threading
import weakref
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from runtime.devices.memory import wrap_host_memory
from runtime.host import total_memory

LEAST_LOCKED_BYTES = 64 << 10
_SHARE_OF_MEMORY = 4
_LOCK_BYTES, _LEAST_GAIN_BYTES = 2 << 20, 256 << 10  # a lock's fixed cost and a use's least gain, as bytes copied


def locks_pages(handle: cl.Device) -> bool:
    """Whether a buffer over host memory makes all copies from that memory direct, for as long as it lives."""
    return "NVIDIA" in handle.platform.name


class Sightings:
    """Counts the uses of arrays. Its weak references also keep NumPy from resizing them in place."""

    def __init__(self) -> None:
        self._used_bytes: dict[int, int] = {}
        self._references: dict[int, weakref.ref[Any]] = {}

    def recurs(self, owner: NDArray[Any], nbytes: int) -> bool:
        """Note a use of that many of its bytes. Returns whether locking it would have paid by now."""
        if nbytes < LEAST_LOCKED_BYTES or 2 * nbytes < owner.nbytes or not owner.flags.owndata:
            return False
        if (key := id(owner)) not in self._references:
            self._references[key], self._used_bytes[key] = weakref.ref(owner, partial(self._forget, key)), 0
        self._used_bytes[key] += max(nbytes, _LEAST_GAIN_BYTES)
        return self._used_bytes[key] >= owner.nbytes + _LOCK_BYTES

    def _forget(self, key: int, _: object) -> None:
        self._references.pop(key, None)
        self._used_bytes.pop(key, None)

    def clear(self) -> None:
        self._references.clear()


_of_parent: list[object] = []  # what a forked child must never hand back to the driver


class PinnedMemory:
    def __init__(self, context: cl.Context, queue: cl.CommandQueue, locks: bool) -> None:
        self._context, self._queue, self._locks = context, queue, locks
        self._allocated: set[int] = set()  # the ids of the arrays that own the memory
        self._locked: dict[int, tuple[int, weakref.finalize[Any, Any]]] = {}
        self._locking = threading.Lock()
        self.sightings = Sightings()

    def allocate(self, nbytes: int) -> NDArray[np.uint8]:
        """It lives as long as any array that views it."""
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: NDArray[np.uint8] = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (nbytes,), np.dtype("u1"))[0]
        self._allocated.add(id(mapped))
        weakref.finalize(mapped, _forget, self._allocated, id(mapped), self._context)
        return mapped

    def lock_if_it_recurs(self, owner: NDArray[Any], nbytes: int) -> None:
        if self._locks and self.sightings.recurs(owner, nbytes):
            self.lock(owner)

    def holds(self, owner: NDArray[Any]) -> bool:
        return id(owner) in self._locked or id(owner) in self._allocated

    def lock(self, owner: NDArray[Any]) -> None:
        """Until just before NumPy frees it: the driver would go on using the old pages at that address."""
        with self._locking:
            if not (self._locks and owner.flags.owndata) or self.holds(owner):
                return
            locked_bytes = sum([nbytes for nbytes, _ in self._locked.copy().values()])
            if (locked_bytes + owner.nbytes) * _SHARE_OF_MEMORY > total_memory():
                return
            try:
                buffer = wrap_host_memory(self._context, owner.ctypes.data, owner.nbytes)
            except cl.Error:  # staging still works
                return
            unlock = weakref.finalize(owner, self._unlock, buffer, id(owner), os.getpid())
            unlock.atexit = False
            self._locked[id(owner)] = owner.nbytes, unlock

    def unlock_all(self) -> None:
        """For good."""
        self._locks = False
        self.sightings.clear()
        for _, unlock in self._locked.copy().values():
            unlock()

    def _unlock(self, buffer: cl.Buffer, key: int, process: int) -> None:
        del self._locked[key]
        if process == os.getpid():
            buffer.release()
        else:
            _of_parent.append((self, buffer))


def _forget(allocated: set[int], key: int, context: cl.Context) -> None:
    """Takes the context only to keep it alive until now, which Intel's driver does not do."""
    allocated.discard(key)
