"""Keeps users from changing an array while a task still uses it."""

import threading
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from runtime.plan.memory import owner_of

Array = NDArray[Any]


class Loans:
    """Clears the `writeable` flag of arrays in use, and sets it again after their last task."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: dict[int, dict[int, int]] = {}  # tasks, by the ids of an owner and of an array
        self._overdue: dict[int, list[Array]] = {}  # views that wait for their owner's flag

    def writeable(self, array: Array) -> bool:
        """Whether the array is writeable but for a loan. A view taken of a lent array is born read-only."""
        if array.flags.writeable:
            return True
        with self._lock:
            return array.flags.writeable or id(owner_of(array)) in self._users

    def borrow(self, arrays: Iterable[tuple[Array, bool]]) -> list[Array]:
        """Takes each array with whether the task writes it. Returns those to give back."""
        taken = []
        with self._lock:
            for array, written in arrays:
                lent = self._users.get(owner := id(owner_of(array)), {})
                if id(array) in lent or (lent and (written or array.flags.writeable)) or _can_unlock(array):
                    self._users[owner] = lent
                    lent[id(array)] = lent.get(id(array), 0) + 1
                    array.setflags(write=False)
                    taken.append(array)
        return taken

    def give_back(self, arrays: Iterable[Array]) -> None:
        with self._lock:
            for array in arrays:
                lent = self._users[owner := id(owner_of(array))]
                lent[id(array)] -= 1
                if lent[id(array)]:
                    continue
                del lent[id(array)]
                if owner in lent:  # NumPy lets a view be writeable only if its owner is
                    self._overdue.setdefault(owner, []).append(array)
                    continue
                for each in (array, *self._overdue.pop(owner, ())):
                    try:  # noqa: SIM105 - `suppress` is slow
                        each.setflags(write=id(each) not in lent)
                    except ValueError:  # the user has made the owner read-only meanwhile
                        pass
                if not lent:
                    del self._users[owner]


def _can_unlock(array: Array) -> bool:
    """NumPy would never again set the flag of an array over some foreign memory, such as DLPack's."""
    if not array.flags.writeable:
        return False
    try:
        array.setflags(write=True)
    except ValueError:
        return False
    return True
