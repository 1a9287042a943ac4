"""Host memory by its address."""

import numpy as np
from numpy.typing import NDArray


class _Window:
    def __init__(self, address: int, nbytes: int, owners: object) -> None:
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False)}
        self._owners = owners


def window(address: int, nbytes: int, owners: object) -> NDArray[np.uint8]:
    """Bytes that the runtime can write, whatever becomes of the flags of the `owners` that they keep alive."""
    return np.asarray(_Window(address, nbytes, owners))
