"""The arrays that unfinished tasks use, in all of the process's runtimes.

They are locked against the user's writes, and whatever else reads or writes their memory waits for its turn here.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from runtime.errors import RunError
from runtime.memory import flags
from runtime.memory.owners import Array, extent_of, overlap, principal_of
from runtime.plan.memory import owner_of

_SAMPLED_BYTES, _SAMPLES = 16 << 10, 256  # a larger input is compared at only so many elements
_RECHECK_S = 0.005


class Borrower(Protocol):
    """A runtime."""

    def settle(self) -> None:
        """Give back the arrays of launches that end only once someone waits for them."""


class Use(NamedTuple):
    array: Array
    read: bool
    written: bool
    name: str = ""  # for messages


@dataclass(slots=True, eq=False)
class Loan:
    """All of one runtime's uses of one array."""

    array: Array
    borrower: Borrower
    memory: "_Memory"
    users: int = 0
    writers: int = 0
    sample: bytes | None = None  # of its contents, for as long as no task may change them
    _extent: tuple[int, int] | None = None

    @property
    def extent(self) -> tuple[int, int]:
        self._extent = self._extent or extent_of(self.array)
        return self._extent


@dataclass(slots=True, eq=False)
class _Memory:
    """The loans of all views of one owner."""

    key: int
    foreign: bool
    loans: dict[tuple[int, Borrower], Loan] = field(default_factory=dict)
    written: dict[Loan, None] = field(default_factory=dict)
    sampled: list[Loan] = field(default_factory=list)
    principal: Array | None = None  # if that is locked too, for as long as there are any


Receipt = tuple[Loan, Use]


def _sample(array: Array) -> bytes:
    plain = np.asarray(array)
    return (plain if plain.nbytes <= _SAMPLED_BYTES else plain.ravel()[:: plain.size // _SAMPLES | 1]).tobytes()


class WriteLocks:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._mutex = threading.Lock()
        self._returned = threading.Condition(self._mutex)
        self._waiters = 0
        self._memories: dict[int, _Memory] = {}  # by the owner's id
        self._foreign: dict[_Memory, None] = {}
        self._loans: dict[Borrower, int] = {}  # how many each has
        self._locks: dict[int, int] = {}  # on each array, by its id

    def borrow(self, borrower: Borrower, uses: Iterable[Use]) -> list[Receipt]:
        receipts = []
        with self._mutex:
            for use in uses:
                array = use.array
                principal = principal_of(array)
                if not (memory := self._memories.get(key := id(owner_of(array)))):
                    memory = self._memories[key] = _Memory(key, principal is None)
                    if memory.foreign:
                        self._foreign[memory] = None
                if not (loan := memory.loans.get((id(array), borrower))):
                    loan = memory.loans[id(array), borrower] = Loan(array, borrower, memory)
                    self._loans[borrower] = self._loans.get(borrower, 0) + 1
                    self._lock(array)
                    if principal is array and use.read and not (use.written or memory.written or self._foreign):
                        loan.sample = _sample(array)
                        memory.sampled.append(loan)
                loan.users += 1
                if use.written:
                    loan.writers, memory.written[loan] = loan.writers + 1, None
                    for each in self._memories.values() if memory.foreign else [memory]:
                        while each.sampled:
                            each.sampled.pop().sample = None
                receipts.append((loan, use))
        return receipts

    def lock_whole(self, loan: Loan) -> None:
        """Also lock the array that this one is a view of, until none of its views is in use."""
        with self._mutex:
            if loan.memory.principal is None and (principal := principal_of(loan.array)) is not None:
                loan.memory.principal = principal
                self._lock(principal)

    def is_locked_whole(self, array: Array) -> bool:
        memory = self._memories.get(id(owner_of(array)))
        return memory is not None and memory.principal is not None

    def is_lent(self, array: Array) -> bool:
        return id(array) in self._locks

    def unlock_if_idle(self, array: Array) -> None:
        """For a view that may have been taken of a locked array."""
        with self._mutex:
            if id(array) not in self._locks:
                flags.unlock(array)

    def give_back(self, receipts: Iterable[Receipt]) -> None:
        with self._mutex:
            for loan, use in receipts:
                memory = loan.memory
                loan.users, loan.writers = loan.users - 1, loan.writers - use.written
                if not loan.writers:
                    memory.written.pop(loan, None)
                if not loan.users and self._memories.get(memory.key) is memory:  # unless it is from before a fork
                    self._end(loan)
            if self._waiters:
                self._returned.notify_all()

    def _end(self, loan: Loan) -> None:
        memory, borrower = loan.memory, loan.borrower
        del memory.loans[id(loan.array), borrower]
        self._unlock(loan.array)
        if left := self._loans.pop(borrower) - 1:
            self._loans[borrower] = left
        if loan.sample is not None:
            memory.sampled.remove(loan)
        if not memory.loans:
            del self._memories[memory.key]
            self._foreign.pop(memory, None)
            if memory.principal is not None:
                self._unlock(memory.principal)

    def _lock(self, array: Array) -> None:
        self._locks[id(array)] = self._locks.get(id(array), 0) + 1
        flags.lock(array)

    def _unlock(self, array: Array) -> None:
        if left := self._locks.pop(id(array)) - 1:
            self._locks[id(array)] = left
        else:
            flags.unlock(array)

    def tampering(self, receipts: Iterable[Receipt]) -> RunError | None:
        """NumPy cannot lock a view that is older than the lock. This notices a refill through one."""
        for loan, use in receipts:
            if (sample := loan.sample) is not None and sample != _sample(loan.array) and loan.sample is not None:
                return RunError(
                    f"the array for {use.name} was changed while a launch was still to read it, through a view that "
                    "was taken before the call; wait for the task first, or pass that view instead"
                )
        return None

    def may_clash(self, borrower: Borrower) -> bool:
        """Whether any loan is one that the borrower's own order of tasks does not take care of."""
        return len(self._loans) > (borrower in self._loans) or bool(self._foreign)

    def is_to_be_written(self, array: Array) -> bool:
        with self._mutex:
            return any(self._clashes(Use(array, True, False), None))

    def wait_for_turn(self, uses: Sequence[Use], borrower: Borrower | None = None) -> None:
        """Until no task writes what they use, or uses what they write. A `borrower` orders its own tasks."""
        for use in uses if self._memories else ():
            while True:
                with self._mutex:
                    loan = next(self._clashes(use, borrower), None)
                if not loan:
                    break
                loan.borrower.settle()
                with self._mutex:
                    if loan.users if use.written else loan.writers:
                        self._waiters += 1
                        try:
                            self._returned.wait(_RECHECK_S)
                        finally:
                            self._waiters -= 1

    def _clashes(self, use: Use, borrower: Borrower | None) -> Iterator[Loan]:
        foreign, own = principal_of(use.array) is None, self._memories.get(id(owner_of(use.array)))
        extent = None
        for memory in self._memories.values() if foreign else [*([own] if own else ()), *self._foreign]:
            # A file can be mapped at two addresses, and nothing in the arrays says so.
            maybe_twice = foreign and memory.foreign and memory is not own
            for loan in memory.loans.values() if use.written else memory.written:
                if maybe_twice or (
                    loan.borrower is not borrower and overlap(loan.extent, extent := extent or extent_of(use.array))
                ):
                    yield loan


write_locks = WriteLocks()
os.register_at_fork(after_in_child=write_locks.reset)


def arrays_in(value: Any) -> Iterator[Array]:
    """The memory that making an array or a scalar of the value would read."""
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            if not isinstance(each, int | float):
                yield from arrays_in(each)
    elif isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, np.void) and isinstance(value.base, np.ndarray):
        yield value.base
