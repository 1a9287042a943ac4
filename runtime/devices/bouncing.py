"""Page-locked blocks for small copies. From ordinary memory a driver would copy more slowly, and block meanwhile."""

from collections import defaultdict
from functools import lru_cache

import numpy as np

from runtime.devices.copies import Bytes
from runtime.devices.pinning import PinnedMemory

_LEAST_BYTES, _SLAB_BYTES = 4096, 1 << 20
_ALLOWED_BYTES = 96 << 20


@lru_cache(maxsize=256)
def _size(nbytes: int) -> int:
    return max(_LEAST_BYTES, 1 << (nbytes - 1).bit_length())


class BouncePool:
    """One that is taken and never given back costs only its place in the allowance."""

    def __init__(self, pinned: PinnedMemory) -> None:
        self._pinned, self._idle, self._nbytes = pinned, defaultdict[int, list[Bytes]](list), 0

    def has(self, nbytes: int) -> bool:
        return bool(self._idle[_size(nbytes)])

    def has_room(self, nbytes: int) -> bool:
        return self.has(nbytes) or self._nbytes + _size(nbytes) <= _ALLOWED_BYTES

    def take(self, nbytes: int) -> Bytes:
        """Unless it `has` one, this takes milliseconds."""
        size = _size(nbytes)
        try:
            return self._idle[size].pop()
        except IndexError:
            if not self.has_room(nbytes):
                self.reset()
            slab = self._pinned.allocate(max(size, _SLAB_BYTES))
            first, *rest = np.split(slab, len(slab) // size)
            self._nbytes += len(slab)
            self._idle[size] += rest
            return first

    def give(self, block: Bytes) -> None:
        self._idle[len(block)].append(block)

    def reset(self) -> None:
        self._idle, self._nbytes = defaultdict(list), 0
