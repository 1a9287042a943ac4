"""Drives the engine with real devices: one thread for each to start its placements, and one timer."""

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import schedulers
from runtime import breadcrumbs
from runtime.api import redo
from runtime.api.common import Common
from runtime.api.request import Request
from runtime.api.task import Task
from runtime.devices.crew import Crew
from runtime.devices.device import Device
from runtime.devices.execute import Attempt, Order, execute, recover
from runtime.devices.health import Refused
from runtime.devices.residence import Datum
from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.estimates import Work
from runtime.engine.history import ChunkRecord, kernel_time_s
from runtime.engine.messages import Cancelled, ChunkDone, Event, Finished, Submission, Submitted, Woken
from runtime.errors import RunError
from runtime.measure.costs import KernelCosts
from runtime.memory.locks import write_locks
from runtime.plan.validity import Validity, without

if TYPE_CHECKING:
    from runtime.tune.online import OnlineTuner

_SAVE_EVERY_S = 10
_MOST_SUPERSEDED = 256  # tasks in a row, so that waiting for one ends even if more keep coming
_OWN_MEMORY = 1 << 40  # below minus this, made-up memory orders the tasks of a request


@dataclass(slots=True, eq=False)
class _Pending:
    task: Task
    request: Request
    work: Work
    error: BaseException | None = None
    superseded: set[Datum] = field(default_factory=set)  # where a later task is to bring its results home


@dataclass(slots=True)
class _Trip:
    """A placement that has been started."""

    placement: schedulers.Placement
    request: Request
    company: tuple[bool, bool] = (False, False)
    trying: "OnlineTuner | None" = None
    order: Order | None = None
    usual: bool = True  # it went as placed, so its times can be learned from
    landed: bool = False


def _supersede(pending: _Pending, storage: int, later: Request, later_storage: int) -> bool:
    """A result need not go to the host if a later task writes the same elements again. Its task then ends with that."""
    layout, theirs, operand = pending.request.launch.layout, later.launch.layout, pending.work.operands[storage]
    overwritten = theirs.use(theirs.grid.whole)[later_storage].gapless
    written = layout.claims(layout.grid.whole)[storage].written
    covered = (layout, storage) == (theirs, later_storage) or not without(written, overwritten)
    if not (covered and operand.homeward and pending.request.data and pending.request.target in (None, later.target)):
        return False
    operand.homeward = False
    pending.superseded.add(pending.request.data[storage])
    return True


def _as_one(submissions: Sequence[Submission], requests: Sequence[Request]) -> list[Submission]:
    """They run in order, and the first waits for all that any must. So no other's drop can cut them short."""
    own = Span(-_OWN_MEMORY - submissions[0].task.id - 1, -_OWN_MEMORY - submissions[0].task.id, True)
    every = [span for each in submissions for span in each.spans]
    return [
        each._replace(
            spans=[*(each.spans if index else every), own],
            kind=(
                request.shape.costs.key,
                request.shape.timing.size,
                index,
                *[datum.lasting for datum in request.data],
            ),
        )
        for index, (each, request) in enumerate(zip(submissions, requests, strict=True))
    ]


class Dispatcher:
    def __init__(self, devices: Sequence[Device], engine: Engine, common: Common) -> None:
        self._devices, self._engine, self._common = {device.id: device for device in devices}, engine, common
        self._workers: dict[str, Crew] = {}
        self._setbacks = {device.id: deque[tuple[_Trip, Attempt]]() for device in devices}
        self._pending: dict[int, _Pending] = {}
        self._futures: dict[int, Task] = {}  # which are concluded a little after the engine has finished them
        self._put_off = defaultdict[Datum, list[_Pending]](list)  # ended, but with results there that are not home
        self.repeats: Counter[KernelCosts] = Counter()  # the pending launches of each kernel
        self.changed = threading.Condition(common.lock)
        self.placed = defaultdict[str, list[schedulers.Placement]](list)  # by device, those that have not ended
        self._cancelled: RunError | None = None
        self._timers: list[threading.Timer] = []
        self._saved_s = time.perf_counter()

    @property
    def idle(self) -> bool:
        return not self._pending

    @property
    def backlog(self) -> int:
        return len(self._pending)

    def submit(self, requests: Sequence[Request]) -> list[Task]:
        """With the lock. Takes over the holds on their arrays. The selector sees the requests together."""
        first, self._common.next_id = self._common.next_id, self._common.next_id + len(requests)
        tasks = [Task(first + index, self._common.failures) for index in range(len(requests))]
        submissions = [self._enter(*pair) for pair in zip(tasks, requests, strict=True)]
        if requests and requests[0].target:
            submissions = _as_one(submissions, requests)
        self._handle(Submitted(submissions))
        return tasks

    def _enter(self, task: Task, request: Request) -> Submission:
        work, spans, request.started = request.work(), list(request.ties), True
        self._pending[task.id], self._futures[task.id] = _Pending(task, request, work), task
        self.repeats[request.shape.costs] += 1
        for index, claim in request.claims.items():
            datum = request.data[index]
            if not datum.tasks:
                datum.expected = Validity(dict(datum.valid.places))
            datum.tasks += 1
            datum.writers += bool(claim.written)
            if claim.written and index < len(work.operands):
                again = datum.last_writer and datum.superseded < _MOST_SUPERSEDED and datum.last_writer(request, index)
                datum.superseded = datum.superseded + 1 if again else 0
                datum.last_writer = partial(_supersede, self._pending[task.id], index)
            if datum.nbytes:
                spans.append(Span(datum.address, datum.address + datum.nbytes, bool(claim.written)))
        shape, able = request.shape, frozenset(request.able)
        groups = 1 if request.sliced and not shape.sliceable else shape.layout.groups
        seen = schedulers.Task(
            task.id, request.name, request.effective_class[0], shape.items, groups, able, request.target
        )
        return Submission(seen, spans, work)

    def drain(self) -> None:
        while self.join():
            pass

    def join(self) -> bool:
        """Wait for the tasks so far. Returns whether there were any."""
        tasks = self._futures and [task for task in self._futures.copy().values() if not task.done()]
        for task in reversed(tasks or []):
            task.join()
        return bool(tasks)

    def cancel(self) -> None:
        """The chunks that have started still end. No other will."""
        self._cancelled = RunError("the run was cancelled")
        self._notify(Cancelled(self._cancelled))
        for timer in self._timers:
            timer.cancel()

    def disown(self, error: RunError) -> None:
        for task in self._futures.values():
            task._condition = threading.Condition()
            if not task.done():
                task._done_callbacks.clear()  # type: ignore[attr-defined]
                task.conclude(error)

    def _notify(self, event: Event) -> None:
        with self._common.lock:
            self._handle(event)
        self._common.conclude_due()

    def _handle(self, event: Event) -> None:
        now_s = time.perf_counter()
        instructions = self._engine.handle(event, now_s)
        for instruction in instructions:
            if isinstance(instruction, Finished):
                self._finish(instruction)
            elif isinstance(instruction, schedulers.Placement):
                self.placed[id := instruction.device.id].append(instruction)
                worker = self._workers.get(id) or self._workers.setdefault(id, Crew(1, id))
                worker.start(partial(self._run, instruction, self._engine.waits(instruction.task.id)))
            else:
                timer = threading.Timer(instruction.time_s - now_s, self._notify, [Woken()])
                timer.daemon = True
                self._timers = [each for each in self._timers if each.is_alive()] + [timer]
                timer.start()
        if not self._pending and now_s > self._saved_s + _SAVE_EVERY_S:
            self._saved_s = now_s
            self._common.costs.save()

    def _run(self, placement: schedulers.Placement, ahead: bool) -> None:
        trip = _Trip(placement, self._pending[placement.task.id].request, self._company(placement))
        self._or_fail(trip, partial(self._set_off, trip, ahead))

    def _or_fail(self, trip: _Trip, step: Callable[[], None]) -> None:
        """Nobody waits for a device's thread, so what it raises would leave the task pending for ever."""
        try:
            step()
        except Exception as error:
            if not trip.landed:
                self._landed(trip, [], error)

    def _set_off(self, trip: _Trip, ahead: bool) -> None:
        placement, request = trip.placement, trip.request
        device, devices = self._devices[placement.device.id], list(self._devices.values())
        while True:
            self._make_up(device)
            with device.starting:
                avoided = device.health.retired and redo.stand_ins(request, devices, ())
                if avoided:
                    recover(device)
                if self._setbacks[device.id]:  # it may depend on one of them
                    continue
                if error := self._cancelled or self._engine.failure(placement.task.id):
                    break
                trip.order = self._order(trip, ahead)
                if not avoided:
                    breadcrumbs.leave("running", request.name, device.id)
                    execute(device, trip.order, partial(self._attempted, trip))
                    return
            trip.usual = False
            self._landed(trip, *redo.redo(request, trip.order, devices, device, Refused(device.health.retired)))
            return
        self._landed(trip, [], error)

    def _order(self, trip: _Trip, ahead: bool) -> Order:
        placement, request = trip.placement, trip.request
        layout, device, task = request.launch.layout, placement.device.id, placement.task
        chunk = layout.chunk(int(placement.start), int(placement.stop)) if task.groups > 1 else layout.grid.whole
        trial = None
        if chunk == layout.grid.whole and not (layout.tied or request.target):
            with self._common.lock:
                kernel_s = request.shape.timing.seconds(device, 1, False)
                if tuner := request.shape.tuning.tuner(device, kernel_s):
                    tuner.earn(kernel_s)
                    trip.trying = tuner if (trial := tuner.propose()) else None
        operands = self._pending[task.id].work.operands
        homeward = frozenset([index for index, operand in enumerate(operands) if operand.homeward])
        setting, is_slice = (
            trial or request.shape.tuning.settings[device],
            request.sliced and chunk != layout.grid.whole,
        )
        return Order(task.id, request.launch, chunk, request.data, homeward, ahead, setting, is_slice)

    def _company(self, placement: schedulers.Placement) -> tuple[bool, bool]:
        """Whether other devices have work, and whether this one has more."""
        own = len(self.placed[placement.device.id])
        return sum(map(len, self.placed.copy().values())) > own, own > 1

    def _attempted(self, trip: _Trip, attempt: Attempt) -> None:
        if not attempt.error:
            self._landed(trip, attempt.records, None)
            return
        trip.usual = False
        self._setbacks[attempt.device.id].append((trip, attempt))
        self._workers[attempt.device.id].start(partial(self._make_up, attempt.device))

    def _make_up(self, device: Device) -> None:
        """In the device's own thread, so that its later placements wait for this."""
        while setbacks := self._setbacks[device.id]:
            trip, attempt = setbacks.popleft()
            self._or_fail(trip, partial(self._resume, trip, attempt))

    def _resume(self, trip: _Trip, attempt: Attempt) -> None:
        assert trip.order
        with attempt.device.starting:
            recover(attempt.device)
        if error := self._cancelled or self._engine.failure(trip.placement.task.id):
            self._landed(trip, [], error)
        else:
            self._landed(trip, *redo.finish(trip.request, trip.order, list(self._devices.values()), attempt))

    def _landed(self, trip: _Trip, records: list[ChunkRecord], error: BaseException | None) -> None:
        common, placement, request = self._common, trip.placement, trip.request
        with common.lock:
            if trip.trying:
                timed = records if trip.usual else []
                trip.trying.report(kernel_time_s(timed), timed[-1].end_s - timed[0].start_s if timed else math.inf)
            if records:
                self._pending[placement.task.id].task.records += records
                common.history.add(len(records), records.copy)
                company = (trip.company[0] or self._company(placement)[0], trip.company[1])
                # Requests have many slices alike, and slow each other down in ways that the engine learns itself.
                telling = not request.target or (
                    not company[0] and request.shape.timing.stands_for(placement.device.id)
                )
                if telling and trip.usual and not (request.launch.reference or trip.trying):
                    common.learn(request.shape.timing, records, request.pinned, *company)
            trip.landed = True
            self.placed[placement.device.id].remove(placement)
            self._handle(ChunkDone(placement, error))
        common.conclude_due()

    def _finish(self, finished: Finished) -> None:
        pending = self._pending.pop(finished.task.id)
        request, pending.task.ended_s = pending.request, time.perf_counter()
        error = finished.error or next(iter(write_locks.tampering(request.borrowed).values()), None)
        ended: list[_Pending] = []
        self.repeats[request.shape.costs] -= 1
        for index, claim in request.claims.items():
            datum = request.data[index]
            datum.tasks -= 1
            datum.writers -= bool(claim.written)
            if datum in pending.superseded:
                self._put_off[datum].append(pending)
            if claim.written and not (datum.writers and (error or datum in pending.superseded)):
                ended += self._came_home(datum, fetch=bool(error))
            if not datum.tasks:
                datum.expected, datum.last_writer, datum.landing = datum.valid, None, None
        self._common.note_outcome(request, error)
        try:
            self._common.registry.release(request)
        except Exception as problem:  # while fetching results
            self._common.failures.add(error := error or problem)
        pending.error = pending.error or error
        if not pending.superseded and pending not in ended:
            ended.append(pending)
        for each in ended:
            Future.add_done_callback(each.task, lambda _, id=each.task.id: self._futures.pop(id))  # type: ignore[misc]
            self._common.due.append((each.task, each.error))
        self.changed.notify_all()

    def _came_home(self, datum: Datum, fetch: bool) -> list[_Pending]:
        """The tasks that can end now. With `fetch`, the one that should have brought their results has failed."""
        waiting = self._put_off.pop(datum, [])
        try:
            if waiting and fetch:
                datum.bring_home(datum.everything)
        except Exception as problem:
            self._common.failures.add(problem)
            for each in waiting:
                each.error = each.error or problem
        for each in waiting:
            each.superseded.remove(datum)
        return [each for each in waiting if not each.superseded]
