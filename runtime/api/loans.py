"""Keeps users from changing an array while a task still uses it."""

import contextlib
import threading
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray


class Loans:
    """Clears the `writeable` flag of arrays in use, and sets it again after their last task."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: dict[int, int] = {}  # by the id of an array whose flag is to be set again
        self._overdue: dict[int, list[NDArray[Any]]] = {}  # views, by the id of the base that they wait for

    def writeable(self, array: NDArray[Any]) -> bool:
        """Whether the array is writeable but for a loan. A view taken of a lent array is born read-only."""
        with self._lock:
            return self._writeable(array)

    def _writeable(self, array: NDArray[Any]) -> bool:
        return array.flags.writeable or id(array) in self._users or id(array.base) in self._users

    def borrow(self, arrays: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns the arrays to give back."""
        with self._lock:
            taken = [array for array in arrays if self._writeable(array)]
            for array in taken:
                self._users[id(array)] = self._users.get(id(array), 0) + 1
                array.flags.writeable = False
            return taken

    def give_back(self, arrays: Iterable[NDArray[Any]]) -> None:
        with self._lock:
            for array in arrays:
                self._users[id(array)] -= 1
                if not self._users[id(array)]:
                    del self._users[id(array)]
                    self._unlock(array)

    def _unlock(self, array: NDArray[Any]) -> None:
        if id(array.base) in self._users:  # NumPy lets a view be writeable only if its base is
            self._overdue.setdefault(id(array.base), []).append(array)
        elif id(array) not in self._users:
            with contextlib.suppress(ValueError):  # the user has made its base read-only meanwhile
                array.flags.writeable = True
            for view in self._overdue.pop(id(array), ()):
                self._unlock(view)
