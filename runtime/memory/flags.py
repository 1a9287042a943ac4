"""Makes an array read-only in a way that can be told from a user's doing so.

A view starts with its parent's flags. So one that is taken of a locked array is read-only too, and stays so, since
nothing leads from an array to its views. To let a kernel write it all the same, a lock also sets a bit that NumPy
does not use, and that views inherit and copies do not. Python cannot set it, so this writes the field itself, whose
place is fixed by NumPy's binary interface.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WRITEABLE, _LOCKED = 0x400, 1 << 20
# After the object's header come its data, dimension count, shape, strides, base and dtype.
_OFFSET = object.__basicsize__ + 6 * ctypes.sizeof(ctypes.c_void_p)
_field = ctypes.c_int.from_address

_sample = np.empty((2, 2), order="F")
if _field(id(_sample) + _OFFSET).value != _sample.flags.num:
    raise ImportError(f"Tandem does not know where NumPy {np.__version__} keeps an array's flags")


def is_writeable(array: NDArray[Any]) -> bool:
    """But for locks."""
    return bool(array.flags.num & (_WRITEABLE | _LOCKED))


def lock(array: NDArray[Any]) -> None:
    if (flags := array.flags.num) & _WRITEABLE:
        _field(id(array) + _OFFSET).value = flags & ~_WRITEABLE | _LOCKED


def unlock(array: NDArray[Any]) -> None:
    if (flags := array.flags.num) & _LOCKED:
        _field(id(array) + _OFFSET).value = flags & ~_LOCKED | _WRITEABLE
