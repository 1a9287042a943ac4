"""The record of direct launches, which is kept cheaply and turned into history rows only on demand."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from runtime.access.grid import Grid
from runtime.api.task import Task
from runtime.devices.stream import Event
from runtime.devices.timing import Stamps, phases, queued_ns, stamps
from runtime.engine.history import ChunkRecord
from runtime.measure.costs import LaunchTiming
from runtime.memory.failures import Failures


class Episode:
    """Direct launches that become done together."""

    def __init__(self, settle: Callable[["Episode"], None], hurry: Callable[[], None], failures: Failures) -> None:
        self._settle, self._hurry, self.failures = settle, hurry, failures
        self.done = self.wanted = False
        self.error: BaseException | None = None
        self.redone: dict[int, tuple[list[ChunkRecord], BaseException | None]] = {}  # by task, if its device failed
        self._futures: list[Task] = []
        self._lock = threading.Lock()

    def finish(self) -> None:
        if not self.done:
            self._settle(self)

    def poll(self) -> bool:
        if not (self.done or self.wanted):
            self.wanted = True
            self._hurry()
        return self.done

    def notify(self, task: Task) -> None:
        with self._lock:
            if not self.poll():
                self._futures.append(task)
                return
        task.conclude(self.error_of(task.id))

    def error_of(self, task: int) -> BaseException | None:
        return self.redone[task][1] if task in self.redone else self.error

    def end(self, error: BaseException | None) -> list[Task]:
        """Returns the futures that are yet to be told."""
        with self._lock:
            self.error, self.done = error, True
            futures, self._futures = self._futures, []
        return futures


class Row(NamedTuple):
    """What all launches of a step have in common. It keeps no array alive."""

    kernel: str
    grid: Grid
    timing: LaunchTiming | None  # None if the launches differ in size
    pinned: bool


class Block:
    """Consecutive launches of an episode. The last one's row stands for the episode's downloads too."""

    def __init__(self, episode: Episode, device: str, first_id: int, start_s: float) -> None:
        self.episode, self.device, self.first_id, self.start_s = episode, device, first_id, start_s
        self.rows: list[Row] = []
        self.bytes_in: dict[int, int] = {}
        self.bytes_out = 0
        self.end_s = 0.0
        self.events: list[dict[str, list[Event]]] = []  # if it is timed
        self.trials: set[int] = set()  # rows whose time says nothing about the others
        self.queued_s = 0.0  # of the first kernel
        self._queued_ns = 0
        self._stamps: list[dict[str, Stamps]] = []

    def close(self, end_s: float) -> None:
        """All its commands are done."""
        if self.events:
            self._queued_ns, self._stamps = queued_ns(self.events[0]["kernel"][0]), list(map(stamps, self.events))
        self.end_s, self.events = end_s, []

    @property
    def timed(self) -> bool:
        return bool(self._stamps)

    def records(self) -> list[ChunkRecord]:
        return [self.record(index) for index in range(len(self.rows))]

    def record(self, index: int) -> ChunkRecord:
        row, last = self.rows[index], index == len(self.rows) - 1
        if self._stamps:
            timed = phases(self._stamps[index], self._queued_ns, self.queued_s, self.start_s, self.end_s)
            start_s, end_s = timed["kernel"].start_s if index else self.start_s, timed["kernel"].end_s
        else:
            each_s = (self.end_s - self.start_s) / len(self.rows)
            timed, start_s, end_s = {}, self.start_s + index * each_s, self.start_s + (index + 1) * each_s
        times = (start_s, self.end_s if last else end_s)
        moved = (self.bytes_in.get(index, 0), self.bytes_out * last)
        return ChunkRecord(
            self.first_id + index, row.kernel, self.device, row.grid.offset, row.grid.size, *times, *moved, timed
        )
