"""Drives the engine, and so the selector: gives it launches and ends, and gives the executor what it places.

All of it runs in the session's thread, where no interrupt strikes, and with the lock.
"""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import schedulers
from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.estimates import Operand, Work
from runtime.engine.loops import Decision
from runtime.engine.messages import Cancelled, ChunkDone, Event, Finished, Submission, Submitted, Woken
from runtime.errors import Dropped
from runtime.execute.admission import STATE_TIES, Assessor, Build
from runtime.execute.executor import Executor, Placing
from runtime.execute.launches import Launch
from runtime.execute.learning import Learner, Lesson
from runtime.execute.ordering import has_unfinished_leader
from runtime.execute.tickets import Period, Placed, Ticket
from runtime.memory.buffers import Buffer
from runtime.memory.failures import Failures
from runtime.plan.validity import Validity

_OWN_MEMORY = 1 << 40  # below minus this, made-up memory orders the tasks of a request


@dataclass(slots=True, eq=False)
class _Pending:
    """A launch that has groups yet to be placed."""

    placed: Placed
    launch: Launch
    buffers: Sequence[Buffer]
    groups: int
    together: bool


@dataclass(slots=True)
class _Running:
    placement: schedulers.Placement
    ticket: Ticket
    lesson: Lesson | None


def work_of(launch: Launch, buffers: Sequence[Buffer]) -> Work:
    operands = []
    for buffer, (read, written) in zip(buffers, launch.shape.parts, strict=True):
        residence = buffer.residence
        if not buffer.pending:
            buffer.expected = Validity(dict(residence.valid.places))
        owed = bool(buffer.pending_writers or not residence.at_home)
        read = None if residence.blank and not buffer.pending else read
        operands.append(Operand(buffer, read, written, buffer.homeward, owed))
    tied = launch.shape.layout.summary.keeps_state or any(not span.written for span in launch.ties)
    return Work(operands, launch.shape.timing, tied)


def _as_one(submissions: Sequence[Submission], pending: Sequence[_Pending]) -> list[Submission]:
    """They run in order, and the first waits for all that any must. So no other's drop can cut them short."""
    own = Span(-_OWN_MEMORY - submissions[0].task.id - 1, -_OWN_MEMORY - submissions[0].task.id, True)
    every = [span for each in submissions for span in each.spans]
    return [
        each._replace(
            spans=[*(each.spans if index else every), own],
            kind=((shape := its.launch.shape).costs.key, shape.timing.size, index, *[b.lasting for b in its.buffers]),
        )
        for index, (each, its) in enumerate(zip(submissions, pending, strict=True))
    ]


class Dispatcher:
    def __init__(self, engine: Engine, executor: Executor, assessor: Assessor, learner: Learner, failures: Failures):
        self.engine, self._executor, self._log, self._assessor = engine, executor, executor.log, assessor
        self._learner, self._failures = learner, failures
        self.pending: dict[int, _Pending] = {}  # oldest first
        self.requests: dict[int, Placed] = {}  # the tasks with deadlines, which end when the engine says
        self._running = {id: deque[_Running]() for id in self._log.work}
        self.wake_s = math.inf

    def lacking(self, launches: Sequence[Launch], held: Sequence[Sequence[Buffer]]) -> list[tuple[Launch, Build]]:
        needs, planned = [], set()
        for launch, buffers in zip(launches, held, strict=True):
            launch.form.use(buffers)
            for build in self._assessor.lacking(launch, buffers, work_of(launch, buffers), len(launches) == 1):
                if (launch.form, build) not in planned:
                    planned.add((launch.form, build))
                    needs.append((launch, build))
        return needs

    def submit(self, launches: Sequence[Launch], held: Sequence[Sequence[Buffer]], together: bool) -> list[Placed]:
        """The selector sees them at once. With `together`, they are all that will write their buffers for now."""
        log, entered = self._log, [self._enter(*pair, together) for pair in zip(launches, held, strict=True)]
        submissions, pending = [each for each, _ in entered], [each for _, each in entered]
        if launches and launches[0].target:
            submissions = _as_one(submissions, pending)
            self.requests |= {each.placed.id: each.placed for each in pending}
        now_s = time.perf_counter()
        taken_s = {
            id: max(line.due_s, line.since_s + len(line.open) * line.each_s)
            for id, line in log.work.items()
            if len(line.open) > len(self._running[id])
        }
        self._handle(Submitted(submissions, taken_s), now_s)
        for each in pending:
            if each.placed.id in self.pending:
                self._bar_overtaking(each.buffers)
        return [each.placed for each in pending]

    def _bar_overtaking(self, buffers: Sequence[Buffer]) -> None:
        """A repeat does not look for launches that the selector holds back."""
        for buffer in buffers:
            for bound in [user for each in (buffer, *buffer.overlaps) for user in each.users]:
                self._log.retract(bound)

    def _enter(self, launch: Launch, buffers: Sequence[Buffer], together: bool) -> tuple[Submission, _Pending]:
        log, shape, form, work = self._log, launch.shape, launch.form, work_of(launch, buffers)
        log.next_id = (id := log.next_id) + 1
        spans = [*launch.ties, *(STATE_TIES if shape.layout.summary.keeps_state else ())]
        for buffer, claim in zip(buffers, shape.claims, strict=True):
            buffer.pending += 1
            buffer.pending_writers += bool(claim.written)
            if buffer.nbytes:
                spans.append(Span(buffer.address, buffer.address + buffer.nbytes, bool(claim.written)))
        groups = 1 if self._assessor.slices(launch) and not shape.sliceable else shape.layout.groups
        self.pending[id] = _Pending(Placed(id), launch, buffers, groups, together)
        able = frozenset(launch.able)
        task = schedulers.Task(id, shape.name, form.effective_class[0], shape.items, groups, able, launch.target)
        follows = has_unfinished_leader(buffers, shape.claims)
        return Submission(task, spans, work, None, form, follows), self.pending[id]

    def catch_up(self) -> None:
        """Tell the engine what has ended, and have the landers see to what it should hear of at once."""
        log, progress = self._log, True
        while progress and not log.trouble:
            progress = False
            for running in self._running.values():
                if running:
                    log.poll(running[0].ticket)
                if running and all(each.period for each in running[0].ticket.tree()) and not log.trouble:
                    self._ended(running.popleft())
                    progress = True
        if self.wake_s <= (now_s := time.perf_counter()) and not log.trouble:
            self.wake_s = math.inf
            self._handle(Woken(), now_s)
        for running in self._running.values() if not log.trouble else ():
            if running and (self.is_waiting or running[0].placement.task.groups > _groups(running[0].placement)):
                for ticket in running[0].ticket.tree():
                    log.watch(ticket)

    @property
    def is_waiting(self) -> bool:
        return bool(self.pending or self.requests)

    @property
    def is_running(self) -> bool:
        return any(self._running.values())

    def cancel(self, error: BaseException) -> None:
        """The chunks that have started still end. No other will."""
        self._handle(Cancelled(error), time.perf_counter())
        self.wake_s = math.inf

    def _ended(self, running: _Running) -> None:
        tickets = running.ticket.tree()
        if running.lesson:
            self._learner.learn(running.lesson, running.ticket, self._company(running.placement)[0])
        error = next((each.error for each in tickets if each.error), None)
        end_s = max([each.period.end_s for each in tickets if each.period])
        self._handle(ChunkDone(running.placement, error), time.perf_counter() if self.is_waiting else end_s)

    def _handle(self, event: Event, now_s: float) -> None:
        events = deque([event])
        while events:
            for instruction in self.engine.handle(events.popleft(), now_s):
                if isinstance(instruction, Finished):
                    self._finish(instruction)
                elif not isinstance(instruction, schedulers.Placement):
                    self.wake_s = min(self.wake_s, instruction.time_s)
                elif error := self._start(instruction):
                    events.append(ChunkDone(instruction, error))
        self._log.wake()

    def _start(self, placement: schedulers.Placement) -> BaseException | None:
        """Returns why it was not started."""
        id, executor = placement.task.id, self._executor
        if error := self.engine.failure(id):
            return error
        pending, decision = self.pending[id], self.engine.decision(id)
        launch, form = pending.launch, pending.launch.form
        try:
            placing = self._placing(placement, pending, decision)
            lesson = self._learner.prepare(launch, placing, decision, pending.buffers, *self._company(placement))
            ticket = executor.launch(id, form, pending.buffers, launch.tokens, launch.grid, placing)
        except Exception as problem:  # it must reach the user, whatever it is, or they would wait for ever
            self._log.report_trouble()
            latest = self._log.tickets[-1:]
            if not (latest and latest[0].id == id and latest[0].bound.form and latest[0] not in pending.placed.parts):
                return problem
            (ticket := latest[0]).fault, lesson = problem, None
        pending.placed.parts.append(ticket)
        self._running[placement.device.id].append(_Running(placement, ticket, lesson))
        pending.groups -= _groups(placement)
        if not pending.groups:
            self._close(pending)
        return None

    def _placing(self, placement: schedulers.Placement, pending: _Pending, decision: Decision | None) -> Placing:
        launch, task, device = pending.launch, placement.task, self._log.work[placement.device.id].device
        shape, share = launch.shape, _groups(placement) / task.groups
        if device.health.retired:
            device = next(iter(self._executor.stand_ins(launch.form, ())), device)
        chunk = shape.layout.chunk(int(placement.start), int(placement.stop)) if share < 1 else shape.whole
        seconds = decision.seconds if decision and share == 1 else shape.timing.seconds(device.id, share, False)
        placing = Placing(device, chunk, seconds, shape.timing.measured(device.id))
        placing.fresh, placing.timed, placing.together = True, True, pending.together
        placing.is_slice = share < 1 and self._assessor.slices(launch)
        return placing

    def _company(self, placement: schedulers.Placement) -> tuple[bool, bool]:
        """Whether other devices have work, and whether this one has."""
        lines, own = self._log.work, placement.device.id
        return any(line.open for id, line in lines.items() if id != own), bool(lines[own].open)

    def _close(self, pending: _Pending) -> None:
        del self.pending[pending.placed.id]
        for buffer, claim in zip(pending.buffers, pending.launch.shape.claims, strict=True):
            buffer.pending -= 1
            buffer.pending_writers -= bool(claim.written)
        if pending.placed.id not in self.requests:
            pending.placed.period = Period(0, time.perf_counter())

    def _finish(self, finished: Finished) -> None:
        id, error, request = finished.task.id, finished.error, finished.task.request
        if pending := self.pending.get(id):
            assert error
            self._close(pending)
            pending.placed.error = error
            if not isinstance(error, Dropped):
                pending.placed.parts.append(self._executor.fail(id, pending.launch.shape, pending.buffers, error))
            for buffer in pending.buffers:
                self._log.tidy(buffer)
        if placed := self.requests.pop(id, None):
            placed.error, placed.period = error, Period(0, time.perf_counter())
        if isinstance(error, Dropped) and (pending or placed) and not (request and request.disposable):
            self._failures.add(error)


def _groups(placement: schedulers.Placement) -> int:
    return int(placement.stop - placement.start)
