"""Arrays that stay on the devices between kernels."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from runtime.errors import InputError
from runtime.execute.session import Session
from runtime.memory.buffers import Resident
from runtime.memory.flags import is_writeable
from runtime.memory.locks import Use, write_locks
from runtime.memory.owners import as_principal
from runtime.plan.memory import aligned_zeros

_WORTH_ALIGNING = 1 << 14  # bytes


class Array(Resident):
    """Made by `Runtime.array` and `Runtime.zeros`."""

    def __init__(self, session: Session, backing: NDArray[Any], blank: bool) -> None:
        super().__init__(backing, blank, session.buffers)
        self._session = session
        self.shape, self.dtype, self.size, self.nbytes = backing.shape, backing.dtype, backing.size, backing.nbytes

    def numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """A copy of the contents, once the tasks that write them, and those that use `out`, are done."""
        if out is None:
            small = self.nbytes < _WORTH_ALIGNING
            new = np.empty(self.shape, self.dtype) if small else as_principal(aligned_zeros(self.shape, self.dtype))
            self._session.read(self.buffer, new, is_users=False)
            return new
        if not (isinstance(out, np.ndarray) and (out.shape, out.dtype) == (self.shape, self.dtype)):
            raise InputError(f"out must be a NumPy array of {self.dtype} and shape {self.shape}")
        if not (out.flags.c_contiguous and is_writeable(out)):
            raise InputError("out must be C-contiguous and writeable")
        write_locks.wait_for_turn([Use(out, False, True)])
        self._session.read(self.buffer, out, is_users=True)
        return out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("the contents of an rt.array can only be copied")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        raise TypeError("an rt.array cannot be copied or pickled; use its numpy()")

    def __repr__(self) -> str:
        return f"<rt.array of {self.dtype} and shape {self.shape}>"
