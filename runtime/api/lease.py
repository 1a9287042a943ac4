"""The arrays of a stream of direct launches.

Between episodes a NumPy array is the user's again, and may change or die. Only its buffer on the
device is kept, with nothing in it trusted, in case the same launch comes again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.api.registry import Registry
from runtime.api.request import Request
from runtime.devices.residence import Datum
from runtime.errors import RunError
from runtime.memory.flags import is_writeable
from runtime.memory.locks import Receipt, Use, write_locks
from runtime.plan.memory import address_of


class Lent(NamedTuple):
    """A NumPy argument as it was when it was checked."""

    param: int
    datum: Datum
    written: bool
    name: str
    description: tuple[object, ...]


def _describe(array: NDArray[Any]) -> tuple[object, ...]:
    return address_of(array), array.shape, array.dtype, array.flags.c_contiguous


def lent_by(request: Request) -> list[Lent]:
    launch, summary = request.launch, request.launch.layout.summary
    return [
        Lent(param, datum, summary.writes(param), summary.label(param), _describe(array))
        for param, binding in launch.layout.bindings.items()
        if not (datum := request.data[binding.storage]).lasting and isinstance(array := launch.args[param], np.ndarray)
    ]


class Lease:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.data: dict[Datum, None] = {}
        self.nbytes = 0
        self.sends_home = False  # even the results in some lasting arrays
        self._awake: list[Datum] = []  # of this episode's NumPy arrays
        self._lasting_data: list[Datum] = []
        self._lasting: list[object] = []  # alive, so that their ids stand for no others
        self._episode: list[object] = []  # likewise
        self._borrowed: list[Receipt] = []

    def adopt(self, request: Request) -> None:
        """Take over its hold."""
        request.started = True
        for datum in request.data:
            if datum in self.data:
                datum.holders -= 1
            else:
                self.data[datum] = None
                self.nbytes += datum.nbytes
                if datum.lasting:
                    self._lasting_data.append(datum)
            if not datum.lasting:
                self._awake.append(datum)
        self._lasting += request.kept_alive
        self._episode.append(request.lent)
        self._borrowed += request.borrowed

    def renew(self, lent: Sequence[Lent], args: Sequence[Any]) -> bool:
        """Borrow the arrays again, if they are as they were."""
        arrays = []
        for param, datum, written, name, description in lent:
            array = args[param]
            if not isinstance(array, np.ndarray) or _describe(array) != description or datum.overlaps or datum.lasting:
                return False
            if written and not is_writeable(array):
                return False
            arrays.append(Use(array, True, written, name))
        for param, datum, _, _, _ in lent:
            self._awake.append(datum)
            if datum.owner is None:
                self._registry.attach(datum, args[param])
        self._episode.append(arrays)
        self._borrowed += write_locks.borrow(self._registry.borrower, arrays)
        return True

    def tampering(self) -> dict[int, RunError]:
        return write_locks.tampering(self._borrowed)

    def suspend(self) -> bool:
        """Once the results are home. Returns whether launches must claim their arrays anew."""
        self.sends_home = any([datum.homeward for datum in self._lasting_data])  # noqa: C419 - it is quicker
        homeward = bool(self._awake) or self.sends_home
        while self._awake:
            self._awake.pop().detach()
        self._give_back()
        return homeward

    def release(self) -> None:
        try:
            for datum in self.data:
                self._registry.let_go(datum)
        finally:
            self._give_back()

    def _give_back(self) -> None:
        borrowed, self._borrowed = self._borrowed, []
        write_locks.give_back(borrowed)
        self._episode = []
