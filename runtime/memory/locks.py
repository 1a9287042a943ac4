"""The arrays that unfinished tasks use, in all of the process's runtimes.

They are locked against the user's writes, and whatever else reads or writes their memory waits for its turn here.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from runtime.errors import RunError
from runtime.memory import flags
from runtime.memory.owners import Array, overlap, place_of, principal_of
from runtime.plan.memory import owner_of

# An input of up to so many bytes is compared in full. Of a larger one, a word from each page, up to a limit.
_COMPARED_BYTES, _PAGE_BYTES, _MOST_SAMPLES = 16 << 10, 4096, 2048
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
    updates: bool = False  # it reads only elements that it may write


class Loan:
    """All of one runtime's uses of one array."""

    __slots__ = ("array", "borrower", "memory", "sample", "users", "watched", "writers")

    def __init__(self, array: Array, borrower: Borrower, memory: "_Memory") -> None:
        self.array, self.borrower, self.memory = array, borrower, memory
        self.users = self.writers = 0
        self.watched = False  # it is an input that nothing but the lock protects
        self.sample: bytes | None = None  # of its contents, for as long as no task may change them


class _Memory:
    """The loans of all views of one owner."""

    __slots__ = ("key", "loans", "principal", "watched", "written")

    def __init__(self, key: int) -> None:
        self.key = key
        self.loans: dict[tuple[int, Borrower], Loan] = {}
        self.written: dict[Loan, None] = {}
        self.watched: list[Loan] = []
        self.principal: Array | None = None  # if that is locked too, for as long as there are any


class _Call(NamedTuple):
    """That has had its turn, and whose launches have no loans yet."""

    borrower: Borrower
    used: set[int]  # the ids of the owners; 0 stands for foreign memory, which may be any
    written: set[int]

    def clashes(self, other: "_Call") -> bool:
        pairs = ((self.written, other.used), (other.written, self.used))
        meet = any(a and b and (0 in a or 0 in b or not a.isdisjoint(b)) for a, b in pairs)
        return meet and self.borrower is not other.borrower


Receipt: TypeAlias = tuple[Loan, Use]


def _sample(array: Array) -> bytes:
    if (nbytes := array.nbytes) <= _COMPARED_BYTES:
        return np.ndarray.tobytes(array)
    count = min(nbytes // _PAGE_BYTES, _MOST_SAMPLES)
    stride = (nbytes // (8 * count) - 1 | 1) * 8  # an odd count of words, so that they fall in no one column
    return np.ndarray(((nbytes - 8) // stride + 1,), np.uint64, array, 0, (stride,)).tobytes()


class WriteLocks:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._mutex = threading.Lock()
        self._changed = threading.Condition(self._mutex)
        self._waiters = 0
        self._memories: dict[int, _Memory] = {}  # by the owner's id
        self._foreign: dict[_Memory, None] = {}
        self._locks: dict[int, int] = {}  # on each array, by its id
        self._calls: dict[int, _Call] = {}
        self.borrowers: set[int] = set()  # the ids of those that are open

    def borrow(self, borrower: Borrower, uses: Iterable[Use]) -> list[Receipt]:
        receipts = []
        with self._mutex:
            for use in uses:
                array, read, written, _, _ = use
                principal = principal_of(array)
                if not (memory := self._memories.get(key := id(owner_of(array)))):
                    memory = self._memories[key] = _Memory(key)
                    if principal is None:
                        self._foreign[memory] = None
                if not (loan := memory.loans.get((id(array), borrower))):
                    loan = memory.loans[id(array), borrower] = Loan(array, borrower, memory)
                    self._lock(array)
                    loan.watched = principal is array and read
                    if loan.watched:
                        memory.watched.append(loan)
                loan.users += 1
                if written:
                    loan.writers, memory.written[loan] = loan.writers + 1, None
                    for each in self._memories.values() if principal is None else [memory]:
                        for other in each.watched:
                            if each is memory or overlap(place_of(array), place_of(other.array)):
                                other.sample = None
                receipts.append((loan, use))
            for loan, use in receipts:
                if not use.written:
                    self._watch(loan)
        return receipts

    def _watch(self, loan: Loan) -> None:
        due = loan.watched and loan.sample is None and not loan.memory.written
        if due and not (self._foreign and any(self._clashes(Use(loan.array, True, False), None))):
            loan.sample = _sample(loan.array)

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
            at_rest = []
            for loan, use in receipts:
                memory = loan.memory
                loan.users -= 1
                if use.written:
                    loan.writers -= 1
                    if not loan.writers:
                        del memory.written[loan]
                        at_rest.append(memory)
                if not loan.users and self._memories.get(memory.key) is memory:  # unless it is from before a fork
                    self._end(loan)
            for memory in at_rest:
                for loan in memory.watched:
                    self._watch(loan)
            if self._waiters:
                self._changed.notify_all()

    def _end(self, loan: Loan) -> None:
        memory = loan.memory
        del memory.loans[id(loan.array), loan.borrower]
        self._unlock(loan.array)
        if loan.watched:
            memory.watched.remove(loan)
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

    def tampering(self, receipts: Iterable[Receipt]) -> dict[int, RunError]:
        """NumPy cannot lock a view that is older than the lock. This notices a refill through one, by owner's id."""
        found, seen = {}, set()
        for loan, use in receipts:
            if (sample := loan.sample) is not None and loan not in seen:
                seen.add(loan)
                if sample != _sample(loan.array) and loan.sample is sample:
                    found[loan.memory.key] = RunError(
                        f"the array for {use.name} was changed while a launch was still to read it, through a view "
                        "that was taken before the call; wait for the task first, or pass that view instead"
                    )
        return found

    @property
    def may_clash(self) -> bool:
        """Whether a runtime's own order of tasks may not be enough."""
        return len(self.borrowers) > 1 or bool(self._foreign)

    def is_to_be_written(self, array: Array) -> bool:
        with self._mutex:
            return any(self._clashes(Use(array, True, False), None))

    def wait_for_turn(self, uses: Sequence[Use], borrower: Borrower | None = None) -> None:
        """Until no task writes what they use, or uses what they write.

        A `borrower` orders its own tasks. The turn is then this thread's, until it calls `end_turn`.
        """
        call = None
        if borrower:
            owners = [(0 if principal_of(each.array) is None else id(owner_of(each.array)), each) for each in uses]
            call = _Call(borrower, {key for key, _ in owners}, {key for key, each in owners if each.written})
        while True:
            with self._mutex:
                loan = next((each for use in uses for each in self._clashes(use, borrower)), None)
                if not (loan or (call and any(map(call.clashes, self._calls.values())))):
                    self._calls |= {threading.get_ident(): call} if call else {}
                    return
                before = loan and (loan.users, loan.writers)
            if loan:
                loan.borrower.settle()
            with self._mutex:
                if not loan or before == (loan.users, loan.writers):
                    self._waiters += 1
                    try:
                        self._changed.wait(_RECHECK_S)
                    finally:
                        self._waiters -= 1

    def end_turn(self) -> None:
        with self._mutex:
            if self._calls.pop(threading.get_ident(), None) and self._waiters:
                self._changed.notify_all()

    def _clashes(self, use: Use, borrower: Borrower | None) -> Iterator[Loan]:
        foreign, own = principal_of(use.array) is None, self._memories.get(id(owner_of(use.array)))
        place = None
        for memory in self._memories.values() if foreign else [*([own] if own else ()), *self._foreign]:
            for loan in memory.loans.values() if use.written else memory.written:
                # A runtime goes by addresses, and so cannot tell that two mappings are of one file.
                if loan.borrower is not borrower or (foreign and memory in self._foreign and memory is not own):
                    place = place or place_of(use.array)
                    if overlap(place_of(loan.array), place):
                        yield loan


write_locks = WriteLocks()
os.register_at_fork(after_in_child=write_locks.reset)
