"""Which array stands for a piece of memory, so that locking it keeps the user from all of that memory."""

import mmap
import sys
import weakref
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from runtime.plan.memory import address_of, owner_of
from runtime.weak import while_alive

Array = NDArray[Any]

# By the id of an owner that the user has no name for: the view that they use in its place.
_principals: "dict[int, weakref.ref[Array]]" = {}
_file_shifts: dict[int, tuple[int, object]] = {}  # by the id of a mapping
_MAPS = Path("/proc/self/maps")


def as_principal(array: Array) -> Array:
    """For a new array over memory that nothing else refers to."""
    key = id(owner_of(array))
    _principals[key] = while_alive(array, _principals, key)
    return array


def principal_of(array: Array) -> Array | None:
    """The array that all other views of this memory come from. None if it is foreign, as a mapped file is."""
    if array.base is None and array.flags.owndata:
        return array
    alone = sys.getrefcount(array.base) == 2  # the array's reference and the argument
    if (known := _principals.get(id(owner := owner_of(array)))) and (principal := known()) is not None:
        return principal
    if not owner.flags.owndata:
        return array if isinstance(cast(object, owner.base), bytes) else None
    return as_principal(array) if alone and array.base is owner else owner


def extent_of(array: Array) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    if array.flags.c_contiguous:
        return (start := address_of(array)), start + array.nbytes
    return byte_bounds(np.asarray(array))


def place_of(array: Array) -> tuple[int, int]:
    """Like its extent, but the same for every mapping of one part of a file."""
    (start, stop), holder = extent_of(array), cast(object, owner_of(array).base)
    if not isinstance(mapping := holder.obj if isinstance(holder, memoryview) else holder, mmap.mmap):
        return start, stop
    if not _MAPS.exists():  # so it may be any part of any file
        return -2, -1
    if (key := id(mapping)) not in _file_shifts:
        _file_shifts[key] = _file_shift(start), while_alive(mapping, _file_shifts, key)
    return start + _file_shifts[key][0], stop + _file_shifts[key][0]


def _file_shift(address: int) -> int:
    """What takes the addresses of a mapping to numbers, beyond all addresses, that stand for its file's bytes."""
    for line in _MAPS.read_bytes().splitlines():
        addresses, _, offset, device, inode, *_ = line.split()
        start, stop = (int(each, 16) for each in addresses.split(b"-"))
        if start <= address < stop and int(inode):
            return (int(device.replace(b":", b""), 16) << 128 | int(inode) << 64) + int(offset, 16) - start
    return 0


def overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])
