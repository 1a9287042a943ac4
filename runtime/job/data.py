"""A buffer's first contents."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from operator import setitem
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.job.arrays import open_array
from runtime.job.model import Buffer, Fill

_STRETCH = 1 << 21  # elements for one thread, from a random stream of their own
_BLOCK = 1 << 17  # made at a time, so that the temporaries stay in a cache


def fillers(array: NDArray[Any], buffer: Buffer, seed: int) -> Iterator[Callable[[], object]]:
    """Together they fill it, in any order and from any threads."""
    contents = buffer.contents
    if isinstance(contents, Path) or contents.kind == "value":
        given = open_array(contents, buffer.dtype, buffer.shape) if isinstance(contents, Path) else contents.first
        source = np.broadcast_to(given, array.shape)
        if source.flags.c_contiguous or not any(source.strides):
            array, source = array.reshape(-1), source.reshape(-1)
        rows = max(1, _STRETCH * len(array) // max(1, array.size))
        for start in range(0, len(array), rows):
            yield partial(setitem, array, slice(start, start + rows), source[start : start + rows])
        return
    flat = array.reshape(-1)
    if contents.kind == "random" and flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    # Seeded by name, so that adding a buffer to a job leaves the others as they were.
    name = zlib.crc32(buffer.name.encode())
    for start in range(0, flat.size, _STRETCH):
        key = [seed, name, start] if start else [seed, name]
        random = np.random.default_rng(key) if contents.kind == "random" else None
        yield partial(_make, flat[start : start + _STRETCH], contents, start, random)


def _make(stretch: NDArray[Any], contents: Fill, first: int, random: "np.random.Generator | None") -> None:
    for start in range(0, stretch.size, _BLOCK):
        block = stretch[start : start + _BLOCK]
        if not random:
            block[:] = _sequence(contents, first + start, block)
        elif block.dtype.kind in "iu":
            block[:] = random.integers(contents.first, contents.second, block.size, block.dtype)
        else:
            low, high = contents.first, contents.second
            unit = random.random(block.size, np.float64 if block.itemsize == 8 else np.float32)
            below_high = np.nextafter(*np.array([high, low], block.dtype))  # rounding must not reach it
            block[:] = np.minimum(low * (1 - unit) + high * unit, below_high)


def _sequence(contents: Fill, start: int, block: NDArray[Any]) -> Any:
    if block.dtype.kind not in "iu":
        return contents.first + contents.second * np.arange(start, start + block.size, dtype=float)
    # Integers wrap around in 64 bits, and so come out right wherever the result fits.
    first, step = (np.uint64(int(number) % 2**64) for number in (contents.first, contents.second))
    return first + step * np.arange(start, start + block.size, dtype=np.uint64)
