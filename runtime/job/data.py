"""A buffer's first contents."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.job.model import Buffer, Fill

_BLOCK = 1 << 20  # elements made at a time, so that no temporary is as large as the buffer


def open_npy(path: Path) -> NDArray[Any]:
    """Mapped, not read, and never unpickled."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a complete .npy file of plain numbers: {error}") from None


def fill(array: NDArray[Any], buffer: Buffer, seed: int) -> None:
    contents = buffer.contents
    if isinstance(contents, Path) or contents.kind == "value":
        array[...] = open_npy(contents) if isinstance(contents, Path) else contents.first
        return
    # Seeded by name, so that adding a buffer to a job leaves the others as they were.
    random = np.random.default_rng([seed, zlib.crc32(buffer.name.encode())])
    flat = array.reshape(-1)
    if contents.kind == "random" and flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        if contents.kind == "arange":
            block[:] = _sequence(contents, start, block)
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
