"""Drives the engine with real devices: one worker thread a device, one timer."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

import schedulers
from runtime.access.grid import Chunk, items
from runtime.api.admission import effective_class
from runtime.api.kernel import Request
from runtime.api.loans import Loans
from runtime.api.task import Task
from runtime.api.workers import Workers
from runtime.devices.device import Device
from runtime.devices.execute import StageRun, execute, start_in_place
from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.history import ChunkRecord
from runtime.engine.messages import Cancelled, ChunkDone, Event, Finished, Submitted, Woken
from runtime.errors import RunError
from runtime.plan.layout import Layout

KEPT_RECORDS = 10_000
_SHORT_S = 0.1  # a waiting caller may run the chunk
_TINY_S = 0.001  # the call itself may


class _Pending(NamedTuple):
    task: Task
    request: Request
    borrowed: list[NDArray[Any]]
    started: StageRun | None


class _Last(NamedTuple):
    """The latest chunk of some launch of a given shape."""

    device: str
    whole: bool
    hints: tuple[int | None, str | None]
    seconds: float


class Dispatcher:
    def __init__(self, devices: Sequence[Device], engine: Engine) -> None:
        self.loans = Loans()
        self.history: deque[ChunkRecord] = deque(maxlen=KEPT_RECORDS)
        self._devices, self._engine = {device.id: device for device in devices}, engine
        self._workers = Workers(self._devices, self._run)
        self._last: WeakKeyDictionary[Layout, _Last] = WeakKeyDictionary()
        self._pending: dict[int, _Pending] = {}
        self._failed: deque[Task] = deque(maxlen=KEPT_RECORDS)
        self._submitting = threading.RLock()  # tasks reach the engine in the order of their ids
        self._ids = itertools.count()
        self._timers: list[threading.Timer] = []

    def submit(self, requests: Sequence[Request]) -> list[Task]:
        """The selector sees the requests together."""
        with self._submitting:
            tasks = [Task(next(self._ids), self._workers.help_with) for _ in requests]
            self._handle(Submitted([self._enter(*pair) for pair in zip(tasks, requests, strict=True)]))
            return tasks

    def _enter(
        self, task: Task, request: Request, started: StageRun | None = None
    ) -> tuple[schedulers.Task, list[Span]]:
        launch, layout = request.launch, request.launch.layout
        writes = layout.summary.writes
        borrowed = self.loans.borrow(
            (arg, writes(i)) for i, arg in enumerate(launch.args) if isinstance(arg, np.ndarray)
        )
        self._pending[task.id] = _Pending(task, request, borrowed, started)
        spans = [Span(address, address + nbytes, writes(param)) for param, address, nbytes in launch.extents if nbytes]
        partition, _ = effective_class(request, list(self._devices.values()))
        able = frozenset(self._devices.keys() - request.refused.keys())
        return schedulers.Task(
            task.id, layout.summary.name, partition, items(layout.grid.whole), layout.groups, able
        ), spans

    def repeat(self, request: Request) -> Task | None:
        """On an idle machine, send a launch where its like last ran whole, without asking the selector first.

        A tiny one runs in the calling thread, because queueing it would take longer. One that needs
        no copies starts first, and the books are done while it runs.
        """
        launch, last = request.launch, self._last.get(request.launch.layout)
        if not (last and last.whole and last.hints == (request.partition, request.pin)):
            return None
        with self._submitting:
            if self._pending or last.device in request.refused:
                return None
            task = Task(next(self._ids), self._workers.help_with)
            if last.seconds < _TINY_S:
                self._conclude(task, self._execute(task, request, last.device, launch.layout.grid.whole))
                return task
            started = start_in_place(self._devices[last.device], launch, task.id, partial(self._report, task))
            request.refused |= dict.fromkeys(self._devices.keys() - {last.device}, "it is repeated elsewhere")
            self._handle(Submitted([self._enter(task, request, started)]))
            return task

    def drain(self) -> None:
        self._workers.help_with(None)
        while tasks := [pending.task for pending in self._pending.copy().values() if not pending.task.done()]:
            wait(tasks)

    def raise_unseen_failure(self) -> None:
        failed = [self._failed.popleft() for _ in range(len(self._failed))]
        for task in failed:
            if not task.error_seen:
                task.result()

    def cancel(self) -> None:
        self._handle(Cancelled(RunError("the run was cancelled")))

    def close(self) -> None:
        """Returns once the placed chunks have ended."""
        for timer in self._timers:
            timer.cancel()
        self._workers.close()

    def _handle(self, event: Event) -> None:
        instructions = self._engine.handle(event, time.perf_counter())
        # Devices first: finishing a task wakes the user's thread, which then competes for the GIL.
        for instruction in instructions:
            if isinstance(instruction, schedulers.Placement):
                last = self._last.get(self._pending[instruction.task.id].request.launch.layout)
                self._workers.assign(instruction, short=last is not None and last.seconds < _SHORT_S)
            elif isinstance(instruction, schedulers.WakeAt):
                timer = threading.Timer(instruction.time_s - time.perf_counter(), self._handle, [Woken()])
                timer.daemon = True
                self._timers = [each for each in self._timers if each.is_alive()] + [timer]
                timer.start()
        for instruction in instructions:
            if isinstance(instruction, Finished):
                self._finish(instruction)

    def _run(self, placement: schedulers.Placement) -> None:
        task, request, _, started = self._pending[placement.task.id]
        chunk = request.launch.layout.chunk(int(placement.start), int(placement.stop))
        try:
            error = self._execute(task, request, placement.device.id, chunk, started)
        except BaseException:  # Ctrl-C, in a caller that was helping
            self._handle(ChunkDone(placement, RunError(f"task {task.id} ({placement.task.name}) was interrupted")))
            raise
        self._handle(ChunkDone(placement, error))

    def _execute(
        self, task: Task, request: Request, device: str, chunk: Chunk, started: StageRun | None = None
    ) -> Exception | None:
        layout, start_s = request.launch.layout, time.perf_counter()
        try:
            execute(self._devices[device], request.launch, chunk, task.id, partial(self._report, task), started)
        except Exception as error:  # it must reach the user, whatever it is, or they would wait for ever
            return error
        hints = (request.partition, request.pin)
        self._last[layout] = _Last(device, chunk == layout.grid.whole, hints, time.perf_counter() - start_s)
        return None

    def _report(self, task: Task, record: ChunkRecord) -> None:
        task.history.append(record)
        self.history.append(record)

    def _finish(self, finished: Finished) -> None:
        task, _, borrowed, _ = self._pending[finished.task.id]
        self.loans.give_back(borrowed)
        self._conclude(task, finished.error)
        del self._pending[task.id]

    def _conclude(self, task: Task, error: BaseException | None) -> None:
        if error:
            self._failed.append(task)
            task.set_exception(error)
        else:
            task.set_result(None)
