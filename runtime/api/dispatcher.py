"""Drives the engine with real devices: one worker thread a device, one timer."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import schedulers
from runtime.access.grid import Chunk, items
from runtime.api.admission import effective_class
from runtime.api.kernel import Request
from runtime.api.loans import Loans
from runtime.api.repeats import Repeats
from runtime.api.task import Task
from runtime.devices.device import Device
from runtime.devices.execute import execute
from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.history import ChunkRecord
from runtime.engine.messages import Cancelled, ChunkDone, Event, Finished, Submitted, Woken
from runtime.errors import RunError

KEPT_RECORDS = 10_000


class _Pending(NamedTuple):
    task: Task
    request: Request
    borrowed: list[NDArray[Any]]


class Dispatcher:
    def __init__(self, devices: Sequence[Device], engine: Engine) -> None:
        self.loans, self.repeats = Loans(), Repeats()
        self.history: deque[ChunkRecord] = deque(maxlen=KEPT_RECORDS)
        self._devices, self._engine = {device.id: device for device in devices}, engine
        self._workers = {device.id: ThreadPoolExecutor(1, f"tandem-{device.id}") for device in devices}
        self._pending: dict[int, _Pending] = {}
        self._failed: deque[Task] = deque(maxlen=KEPT_RECORDS)
        self._submitting = threading.RLock()  # tasks reach the engine in the order of their ids
        self._ids = itertools.count()
        self._timers: list[threading.Timer] = []

    def submit(self, requests: Sequence[Request]) -> list[Task]:
        """The selector sees the requests together."""
        with self._submitting:
            tasks = [Task(next(self._ids), self.repeats.caller_waits) for _ in requests]
            self._handle(Submitted([self._enter(*pair) for pair in zip(tasks, requests, strict=True)]))
            return tasks

    def _enter(self, task: Task, request: Request) -> tuple[schedulers.Task, list[Span]]:
        launch, layout = request.launch, request.launch.layout
        writes = layout.summary.writes
        borrowed = self.loans.borrow(
            (arg, writes(i)) for i, arg in enumerate(launch.args) if isinstance(arg, np.ndarray)
        )
        self._pending[task.id] = _Pending(task, request, borrowed)
        spans = [Span(address, address + nbytes, writes(param)) for param, address, nbytes in launch.extents if nbytes]
        partition, _ = effective_class(request, list(self._devices.values()))
        able = frozenset(self._devices.keys() - request.refused.keys())
        return schedulers.Task(
            task.id, layout.summary.name, partition, items(layout.grid.whole), layout.groups, able
        ), spans

    def run_here(self, request: Request) -> Task | None:
        """Run the launch in the calling thread, where it last ran, if that is quicker than queueing it."""
        if not (device := self.repeats.device_for(request)):
            return None
        with self._submitting:
            if self._pending:
                return None
            task = Task(next(self._ids), self.repeats.caller_waits)
            self._conclude(task, self._execute(task, request, device, request.launch.layout.grid.whole))
            return task

    def drain(self) -> None:
        self.repeats.caller_waits()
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
        for worker in self._workers.values():
            worker.shutdown()

    def _handle(self, event: Event) -> None:
        instructions = self._engine.handle(event, time.perf_counter())
        # Devices first: finishing a task wakes the user's thread, which then competes for the GIL.
        for instruction in instructions:
            if isinstance(instruction, schedulers.Placement):
                self._workers[instruction.device.id].submit(self._run, instruction)
            elif isinstance(instruction, schedulers.WakeAt):
                timer = threading.Timer(instruction.time_s - time.perf_counter(), self._handle, [Woken()])
                timer.daemon = True
                self._timers = [each for each in self._timers if each.is_alive()] + [timer]
                timer.start()
        for instruction in instructions:
            if isinstance(instruction, Finished):
                self._finish(instruction)

    def _run(self, placement: schedulers.Placement) -> None:
        task, request, _ = self._pending[placement.task.id]
        chunk = request.launch.layout.chunk(int(placement.start), int(placement.stop))
        self._handle(ChunkDone(placement, self._execute(task, request, placement.device.id, chunk)))

    def _execute(self, task: Task, request: Request, device: str, chunk: Chunk) -> Exception | None:
        def report(record: ChunkRecord) -> None:
            task.history.append(record)
            self.history.append(record)

        start_s = time.perf_counter()
        try:
            execute(self._devices[device], request.launch, chunk, task.id, report)
        except Exception as error:  # it must reach the user, whatever it is, or they would wait for ever
            return error
        if chunk == request.launch.layout.grid.whole:
            self.repeats.ran_whole(request, device, time.perf_counter() - start_s)
        return None

    def _finish(self, finished: Finished) -> None:
        task, _, borrowed = self._pending[finished.task.id]
        self.loans.give_back(borrowed)
        self._conclude(task, finished.error)
        del self._pending[task.id]

    def _conclude(self, task: Task, error: BaseException | None) -> None:
        if error:
            self._failed.append(task)
            task.set_exception(error)
        else:
            task.set_result(None)
