"""Host memory by its address."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PAGE = 4096
_THREADS_BYTES = 8 << 20  # that one thread copies


class _Window:
    def __init__(self, address: int, nbytes: int, owners: object) -> None:
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False)}
        self._owners = owners


def window(address: int, nbytes: int, owners: object) -> NDArray[np.uint8]:
    """Bytes that the runtime can write, whatever becomes of the flags of the `owners` that they keep alive."""
    return np.asarray(_Window(address, nbytes, owners))


def owner_of(array: NDArray[Any]) -> NDArray[Any]:
    """All views of one piece of memory have the same."""
    return array.base if isinstance(array.base, np.ndarray) else array


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that a CPU device can use in place, whatever the kernel loads. Untouched pages cost nothing."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + _PAGE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _PAGE)


def copy_bytes(target: NDArray[np.uint8], source: NDArray[np.uint8]) -> None:
    if (parts := min(16, target.size // _THREADS_BYTES)) < 2:
        target[:] = source
        return
    with ThreadPoolExecutor(parts) as pool:
        list(pool.map(np.copyto, np.array_split(target, parts), np.array_split(source, parts)))
