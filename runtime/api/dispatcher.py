"""Drives the engine with real devices: one worker thread a device, one timer."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

import schedulers
from runtime.access.grid import items
from runtime.api.admission import effective_class
from runtime.api.kernel import Request
from runtime.api.loans import Loans
from runtime.api.task import Task
from runtime.api.workers import Workers
from runtime.devices.device import Device
from runtime.devices.execute import execute
from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.history import ChunkRecord
from runtime.engine.messages import Cancelled, ChunkDone, Event, Finished, Submitted, Woken
from runtime.errors import RunError
from runtime.plan.launch import Launch
from runtime.plan.layout import Layout

KEPT_RECORDS = 10_000
_SHORT_S = 0.1


class _Pending(NamedTuple):
    task: Task
    launch: Launch
    borrowed: list[NDArray[Any]]


class Dispatcher:
    def __init__(self, devices: Sequence[Device], engine: Engine) -> None:
        self.loans = Loans()
        self.history: deque[ChunkRecord] = deque(maxlen=KEPT_RECORDS)
        self._devices, self._engine = {device.id: device for device in devices}, engine
        self._workers = Workers(self._devices, self._run)
        self._short: WeakSet[Layout] = WeakSet()  # launches whose last chunk was
        self._pending: dict[int, _Pending] = {}
        self._failed: deque[Task] = deque(maxlen=KEPT_RECORDS)
        self._submitting = threading.RLock()  # tasks reach the engine in the order of their ids
        self._next_id = 0
        self._timers: list[threading.Timer] = []

    def submit(self, requests: Sequence[Request]) -> list[Task]:
        """The selector sees the requests together."""
        with self._submitting:
            tasks, entries = [], []
            for request in requests:
                launch, layout = request.launch, request.launch.layout
                tasks.append(task := Task(self._next_id, self._workers.help_with))
                self._next_id += 1
                arrays = {index: arg for index, arg in enumerate(launch.args) if isinstance(arg, np.ndarray)}
                self._pending[task.id] = _Pending(task, launch, self.loans.borrow(arrays.values()))
                spans = [
                    Span(start := array.ctypes.data, start + array.nbytes, layout.summary.writes(index))
                    for index, array in arrays.items()
                    if array.nbytes
                ]
                partition, _ = effective_class(request, list(self._devices.values()))
                able = frozenset(self._devices.keys() - request.refused.keys())
                entries.append(
                    (
                        schedulers.Task(
                            task.id, layout.summary.name, partition, items(layout.grid.whole), layout.groups, able
                        ),
                        spans,
                    )
                )
            self._handle(Submitted(entries))
            return tasks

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
                self._workers.assign(instruction, self._pending[instruction.task.id].launch.layout in self._short)
            elif isinstance(instruction, schedulers.WakeAt):
                timer = threading.Timer(instruction.time_s - time.perf_counter(), self._handle, [Woken()])
                timer.daemon = True
                self._timers = [each for each in self._timers if each.is_alive()] + [timer]
                timer.start()
        for instruction in instructions:
            if isinstance(instruction, Finished):
                self._finish(instruction)

    def _run(self, placement: schedulers.Placement) -> None:
        task, launch, _ = self._pending[placement.task.id]

        def report(record: ChunkRecord) -> None:
            task.history.append(record)
            self.history.append(record)

        error, start_s = None, time.perf_counter()
        try:
            chunk = launch.layout.chunk(int(placement.start), int(placement.stop))
            execute(self._devices[placement.device.id], launch, chunk, task.id, report)
        except Exception as failure:  # it must reach the user, whatever it is, or they would wait for ever
            error = failure
        except BaseException:  # Ctrl-C, in a caller that was helping
            self._handle(ChunkDone(placement, RunError(f"task {task.id} ({placement.task.name}) was interrupted")))
            raise
        (self._short.add if time.perf_counter() - start_s < _SHORT_S else self._short.discard)(launch.layout)
        self._handle(ChunkDone(placement, error))

    def _finish(self, finished: Finished) -> None:
        task, _, borrowed = self._pending[finished.task.id]
        self.loans.give_back(borrowed)
        if finished.error:
            self._failed.append(task)
            task.set_exception(finished.error)
        else:
            task.set_result(None)
        del self._pending[task.id]
