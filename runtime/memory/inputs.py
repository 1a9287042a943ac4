"""Sees to it that a launch reads its inputs as they were at the call.

Locking does that for an array that stands for all of its memory. The user can also change a view through what it is
a view of, and foreign memory through whatever owns it. So those are copied before the call returns; and where a copy
will not do, the call waits for the launch.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from runtime.interrupts import Uninterrupted
from runtime.memory.failures import Failures, refuse_spoiled, spoiling
from runtime.memory.locks import Borrower, Loan, Receipt, Use, arrays_in, write_locks
from runtime.memory.owners import Array, as_principal, extent_of, overlap, principal_of
from runtime.plan.memory import address_of, aligned_zeros, as_bytes, copy_bytes, same_bytes
from runtime.plan.validity import merged

LARGEST_COPY_BYTES, ALL_COPIES_BYTES = 64 << 20, 256 << 20
_LEAST_BYTES, _MOST_SOURCES = 16 << 10, 4096  # that a copy counts as; whose latest copies are remembered


def wait_to_read(value: Any) -> None:
    """Before the host reads the arrays in a value."""
    uses = [Use(array, True, False) for array in arrays_in(value)]
    write_locks.wait_for_turn(uses)
    refuse_spoiled(uses)


class _Task(Protocol):
    def join(self) -> None: ...


T = TypeVar("T", bound=_Task)


class Inputs:
    """Of one runtime."""

    def __init__(self, borrower: Borrower, failures: Failures) -> None:
        self._borrower, self._failures = borrower, failures
        self._copying = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._copies = defaultdict[object, deque[Array]](deque)  # by shape and dtype, longest unused first
        self._latest: dict[object, Array] = {}  # by source
        self._nbytes = 0

    def may_be_busy(self) -> bool:
        return bool(spoiling) or write_locks.may_clash(self._borrower)

    def wait_for_others(self, uses: Sequence[Use]) -> None:
        """For the tasks that this runtime's own order does not cover."""
        write_locks.wait_for_turn(uses, self._borrower)
        refuse_spoiled(uses, but=self._failures)

    def launch(self, uses: Sequence[Use], writes_resident: bool, start: Callable[[dict[int, Array]], T]) -> T:
        """For launches that start together, with all their NumPy arguments. They may also write an `rt.array`.

        `start` is given the copies, by the id of the array that each stands in for.
        """
        copied, whole, must_end = _sort_out(uses, writes_resident)
        copies, receipts = {}, list[Receipt]()  # held until the launches have loans of their own
        try:
            for array in whole:
                write_locks.lock_whole(self._hold(array, receipts))
            for array in copied:
                # A launch that reads what a failure has left undefined must be seen to, so that it fails too.
                spoiled = self._failures.spoiled and self._failures.spoiler(*extent_of(array))
                if not spoiled and (copy := self._copy(array, receipts)) is not None:
                    copies[id(array)] = copy
            task = start(copies)
        finally:
            with Uninterrupted():
                write_locks.give_back(receipts)
        if must_end or len(copies) < len(copied):
            task.join()
        return task

    def _hold(self, array: Array, receipts: list[Receipt]) -> Loan:
        with Uninterrupted():
            receipts += write_locks.borrow(self._borrower, [Use(array, False, False)])
        return receipts[-1][0]

    def _copy(self, array: Array, receipts: list[Receipt]) -> Array | None:
        """The one that a device may still have, if nothing has changed. None if there is no room."""
        source = (address_of(array), form := (array.shape, array.dtype))
        with self._copying:
            copy = self._latest.get(source)
            if copy is not None and write_locks.is_lent(copy):
                if same_bytes(copy, array):
                    self._hold(copy, receipts)
                    return copy
                copy = None
            if copy is None and (copy := self._spare(form, array.nbytes)) is None:
                return None
            copy_bytes(as_bytes(copy), as_bytes(array))
            self._hold(copy, receipts)
            if len(self._latest) > _MOST_SOURCES:
                self._latest.clear()
            self._latest[source] = copy
            return copy

    def _spare(self, form: tuple[tuple[int, ...], np.dtype[Any]], nbytes: int) -> Array | None:
        if (alike := self._copies.get(form)) and not write_locks.is_lent(alike[0]):
            alike.rotate(-1)
            return alike[-1]
        if nbytes > LARGEST_COPY_BYTES:
            return None
        if self._nbytes + nbytes > ALL_COPIES_BYTES:
            lent = [each for alike in self._copies.values() for each in alike if write_locks.is_lent(each)]
            self.clear()
            for each in lent:
                self._keep(each)
        return self._keep(as_principal(aligned_zeros(*form))) if self._nbytes + nbytes <= ALL_COPIES_BYTES else None

    def _keep(self, copy: Array) -> Array:
        self._copies[copy.shape, copy.dtype].append(copy)
        self._nbytes += max(copy.nbytes, _LEAST_BYTES)
        return copy


def _sort_out(uses: Sequence[Use], writes_resident: bool) -> tuple[list[Array], list[Array], bool]:
    """The inputs to copy, which are then ready; the views to lock the whole of; and whether the call must wait."""
    written = {extent_of(use.array) for use in uses if use.written}
    inputs, whole, results, changed = {}, {}, [], set()
    for use in uses:
        if (array := use.array).size and principal_of(array) is not array:
            if use.written and _making_up_all(array, [use]):
                whole[id(array)] = array
            if use.read:
                inputs[id(array)], extent = array, extent_of(array)
                if any(overlap(extent, each) for each in written):
                    changed.add(id(array))
                if id(array) in changed or write_locks.is_to_be_written(array):
                    results.append(array)
    # A loop over parts of one array would wait at every step. If they make up all of it, a lock forbids no more.
    whole |= {id(use.array): use.array for each in results for use in _making_up_all(each, uses)}
    must_end = False
    for array in results:
        if id(array) in changed and id(array) not in whole:
            # If it is all that they write, whoever wants the result must wait before refilling it.
            must_end |= writes_resident or written != {extent_of(array)}
        elif id(array) not in whole:
            write_locks.wait_for_turn([Use(array, True, False)])
    copied = [array for key, array in inputs.items() if key not in changed and key not in whole]
    return copied, list(whole.values()), must_end


def _making_up_all(array: Array, uses: Sequence[Use]) -> list[Use]:
    """The views of the same array as this one, if together they are all of it, or it is locked for that reason."""
    if (principal := principal_of(array)) is None:
        return []
    parts = [use for use in uses if principal_of(use.array) is principal]
    if principal.base is None and principal.ndim == 1 and not any(use.array is principal for use in parts):
        return []  # the user may well know it only through a reshaped view, which a lock would not reach
    covered = merged(extent_of(use.array) for use in parts) == (extent_of(principal),)
    return parts if covered or write_locks.is_locked_whole(array) else []
