"""Arrays that stay on the devices between kernels."""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from runtime.errors import InputError
from runtime.memory.flags import is_writeable
from runtime.memory.locks import Use, write_locks
from runtime.memory.owners import as_principal
from runtime.plan.memory import aligned_zeros, as_bytes, owner_of

if TYPE_CHECKING:
    from runtime.api.launcher import Launcher


class Array:
    """Made by `Runtime.array` and `Runtime.zeros`."""

    def __init__(self, launcher: "Launcher", backing: NDArray[Any], blank: bool) -> None:
        """`backing` is its home, which nothing else may touch."""
        self.launcher, self.backing = launcher, backing
        self.shape, self.dtype, self.size, self.nbytes = backing.shape, backing.dtype, backing.size, backing.nbytes
        with launcher.common.lock:
            self.datum = datum = launcher.lasting_datum(backing)
            datum.lasting, datum.homeward, datum.blank, datum.pinned = True, False, blank, False
        launcher.common.conclude_due()
        self.discard = weakref.finalize(self, launcher.common.registry.dead.append, self.datum)
        self.discard.atexit = False

    def numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """A copy of the contents, once the tasks that write them, and those that use `out`, are done."""
        if out is None:
            out = as_principal(aligned_zeros(self.shape, self.dtype))
        elif not (isinstance(out, np.ndarray) and (out.shape, out.dtype) == (self.shape, self.dtype)):
            raise InputError(f"out must be a NumPy array of {self.dtype} and shape {self.shape}")
        elif not (out.flags.c_contiguous and is_writeable(out)):
            raise InputError("out must be C-contiguous and writeable")
        else:
            write_locks.wait_for_turn([Use(out, False, True)])
            write_locks.unlock_if_idle(out)
        with self.launcher.at_rest(self.datum):
            self.datum.copy_to(as_bytes(out), owner_of(out))
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("the contents of an rt.array can only be copied")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        raise TypeError("an rt.array cannot be copied or pickled; use its numpy()")

    def __repr__(self) -> str:
        return f"<rt.array of {self.dtype} and shape {self.shape}>"
