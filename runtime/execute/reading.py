"""Copies a lasting buffer into a NumPy array, straight from where each part is."""

import ctypes
from typing import Any

from numpy.typing import NDArray

from runtime.execute.executor import Executor
from runtime.execute.log import Pause
from runtime.execute.tickets import Ticket
from runtime.execute.waiting import Waits
from runtime.memory.buffers import Buffer
from runtime.memory.locks import Borrower, write_locks
from runtime.plan.lower import lower_read
from runtime.plan.memory import address_of
from runtime.plan.stages import DIRECT_BYTES
from runtime.plan.validity import HOME, length

_KEPT_BYTES = 64 << 10  # a plan that is kept also keeps the array that it has filled last


def submit_read(executor: Executor, buffer: Buffer, target: Buffer) -> list[Ticket]:
    """With the lock."""
    residence, tickets = buffer.residence, []
    id = max([each.last.id for each in buffer.writers], default=-1)
    at_home = residence.at(HOME)
    for place, part in residence.away(residence.everything) or [(HOME, ())]:
        line = executor.line_for(place, id)
        locked = executor.locked(target, line.device, length(part)) if part else 0
        plan, at_home = lower_read(((residence, 0), (target.residence, locked)), part, at_home), ()
        ticket = Ticket(id, executor.bind(plan, line, [buffer, target], id), (), None, ())
        ticket.bound.borrows = bool(target.loans)
        executor.log.reading.append(ticket)
        tickets.append(executor.enter(ticket))
    return tickets


class Reading:
    """One read, as a question for `Session.wait`. If it has a `borrower`, the array is the user's, and is locked."""

    _has_waited = False
    error: BaseException | None = None

    def __init__(
        self, executor: Executor, waits: Waits, buffer: Buffer, out: NDArray[Any], borrower: Borrower | None
    ) -> None:
        self._executor, self._waits, self._buffer, self._out, self._borrower = executor, waits, buffer, out, borrower
        self.tickets: list[Ticket] = []

    def __call__(self) -> Pause | None:
        buffer, log = self._buffer, self._executor.log
        if self.tickets:
            return self._waits.for_tickets([each for ticket in self.tickets for each in ticket.tree()])
        unfinished = [each for each in buffer.writers if not each.last.period]
        behind = (
            unfinished and not unfinished[0].line.device.in_place and unfinished[0].line.open[-1].bound in unfinished
        )
        if buffer.pending_writers or (unfinished and not (behind or self._has_waited)):
            self._has_waited = not buffer.pending_writers
            if pause := self._waits.for_buffer(buffer, writers_only=True):
                return pause
        if buffer.residence.lost or not buffer.nbytes:
            self.error = buffer.error if buffer.nbytes else None
            return None
        if buffer.loop:
            buffer.loop.crossed(1, buffer.nbytes, False)
        if buffer.residence.at_home and buffer.nbytes <= DIRECT_BYTES and not unfinished:  # no device has a part in it
            ctypes.memmove(address_of(self._out), buffer.address, buffer.nbytes)
            if self._borrower:
                write_locks.unlock_if_idle(self._out)
            return log.commit()  # type: ignore[func-returns-value]
        self.tickets = self._again(bool(behind)) or self._first()
        return self._waits.for_tickets(self.tickets, is_all=True)

    def _again(self, behind: bool) -> list[Ticket]:
        """With the plan of the last read, which stands for as long as no new plan has written the buffer."""
        log, out = self._executor.log, self._out
        bound = None if self._borrower else log.repeats.get(self._buffer)
        if not bound or bound.committed != bound.last.id or bound.line.waiting or (bound.line.open and not behind):
            return []
        target = bound.buffers[1]
        target.address, target.owner, target.window = address_of(out), out, None
        log.reading.append(ticket := Ticket(log.next_id - 1, bound, (), None, ()))
        return [self._executor.issuer.issue_again(ticket)]

    def _first(self) -> list[Ticket]:
        executor, buffer, out, held = self._executor, self._buffer, self._out, self._executor.log.buffers
        if self._borrower:
            (target := held.borrow(out, out.nbytes, -1)).place = HOME
            write_locks.lend([held.loan(target, out, self._borrower, "out", written=True)])
        else:
            (target := Buffer(address_of(out), out.nbytes, out)).lasting = True
        tickets = submit_read(executor, buffer, target)
        bound = tickets[0].bound
        in_order = all((each.line, each.flight.lane) == (bound.line, bound.flight.lane) for each in buffer.writers)
        brief = bound.plan.bounce_bytes and not bound.plan.blocks and out.nbytes <= _KEPT_BYTES
        if len(tickets) == 1 and in_order and brief and not self._borrower:
            executor.allow_repeats(bound, buffer)
        return tickets
