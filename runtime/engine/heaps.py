"""The ready tasks, ordered for selectors."""

import heapq
from collections.abc import Callable, Iterator
from itertools import islice

from schedulers import Task


class TaskHeap:
    """A heap that can be read in order, and that any task can leave."""

    def __init__(self, key: Callable[[Task], tuple[float, ...]]) -> None:
        self._key = key
        self._entries: list[tuple[tuple[float, ...], int]] = []  # may still hold tasks that left
        self._tasks: dict[int, Task] = {}

    def add(self, task: Task) -> None:
        self._tasks[task.id] = task
        heapq.heappush(self._entries, (self._key(task), task.id))

    def discard(self, task: Task) -> None:
        self._tasks.pop(task.id, None)
        if len(self._entries) > 2 * len(self._tasks):
            self._entries = sorted(entry for entry in self._entries if entry[1] in self._tasks)
        while self._entries and self._entries[0][1] not in self._tasks:
            heapq.heappop(self._entries)

    def reorder(self) -> None:
        """After the keys have changed."""
        self._entries = sorted((self._key(task), task.id) for task in self._tasks.values())

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, rank: int) -> Task:
        return list(islice(self, rank + 1) if rank >= 0 else self)[rank]

    def __iter__(self) -> Iterator[Task]:
        frontier = [(entry, 0) for entry in self._entries[:1]]
        while frontier:
            (_, task_id), index = heapq.heappop(frontier)
            if task_id in self._tasks:
                yield self._tasks[task_id]
            for child in range(2 * index + 1, min(2 * index + 3, len(self._entries))):
                heapq.heappush(frontier, (self._entries[child], child))


def _by_class(task: Task) -> tuple[int, ...]:
    return abs(task.partition - 5), -task.items


class ReadyTasks:
    def __init__(self) -> None:
        self.ready = TaskHeap(lambda _: ())
        self.cpu_only, self.gpu_only = TaskHeap(_by_class), TaskHeap(_by_class)
        self.mixed, self.cpu_leaning, self.gpu_leaning = TaskHeap(_by_class), TaskHeap(_by_class), TaskHeap(_by_class)

    def heaps_of(self, task: Task) -> tuple[TaskHeap, ...]:
        if task.partition in (0, 10):
            return self.ready, self.gpu_only if task.partition else self.cpu_only
        return self.ready, self.mixed, self.cpu_leaning if task.partition < 5 else self.gpu_leaning
