"""Textbook HEFT (Topcuoglu, Hariri and Wu, 2002), to compare with. It needs the whole graph beforehand."""

from bisect import insort
from collections import deque
from statistics import fmean

from runtime.engine.estimates import Part
from runtime.simulate.model import Graph, Machine, kernel_seconds
from schedulers import Placement, View, whole


def _nbytes(part: Part | None) -> float:
    return (part.stop - part.start) * part.density if part else 0


class Heft:
    """Plans by upward rank and earliest finish, with insertion. As a selector, it follows that plan."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._graph, self._links = graph, machine.links
        self._kernels = [kernel_seconds(step, machine) for step in graph.steps]
        self._edges: list[dict[int, float]] = []  # for each step: the bytes from each leader
        self._from_home: list[float] = []
        writers: dict[int, int] = {}
        for index, (step, leaders) in enumerate(zip(graph.steps, graph.leaders(), strict=True)):
            self._edges.append(edges := dict.fromkeys(leaders, 0.0))
            for usage in step.usages:
                if usage.array in writers:
                    edges[writers[usage.array]] = edges.get(writers[usage.array], 0) + _nbytes(usage.read)
            self._from_home.append(sum(_nbytes(usage.read) for usage in step.usages if usage.array not in writers))
            writers |= {usage.array: index for usage in step.usages if usage.written}
        slots = self._plan()
        self._queues = {device: deque(index for _, _, index in slots[device.id]) for device in machine.devices}

    def __call__(self, view: View) -> list[Placement]:
        waiting = {task.id: task for task in view.urgent}
        for device, queue in self._queues.items():
            if queue and (task := waiting.get(queue[0])) and view.behind(task) in (None, device):
                queue.popleft()
                return whole(task, device)
        return []

    def _copy_s(self, nbytes: float, *devices: str) -> float:
        return sum(self._links[device].copy_s(nbytes) for device in devices) if nbytes else 0

    def _homeward_s(self, index: int, device: str) -> float:
        return self._copy_s(sum(_nbytes(u.written) for u in self._graph.steps[index].usages if u.homeward), device)

    def _ranks(self) -> list[float]:
        ranks = [fmean(self._homeward_s(index, id) for id in self._links) for index in range(len(self._kernels))]
        for index in reversed(range(len(ranks))):
            ranks[index] += fmean(self._kernels[index].values())
            for leader, nbytes in self._edges[index].items():
                mean_copy_s = 2 * fmean(self._copy_s(nbytes, id) for id in self._links)
                ranks[leader] = max(ranks[leader], mean_copy_s + ranks[index])
        return ranks

    def _plan(self) -> dict[str, list[tuple[float, float, int]]]:
        slots: dict[str, list[tuple[float, float, int]]] = {id: [] for id in self._links}
        planned: dict[int, tuple[str, float]] = {}
        ranks = self._ranks()
        self.planned_s = 0.0  # in its own model, where copies never wait for each other
        for index in sorted(range(len(ranks)), key=lambda index: -ranks[index]):
            options = []
            for id, seconds in self._kernels[index].items():
                start_s = self._copy_s(self._from_home[index], id)
                for leader, nbytes in self._edges[index].items():
                    source, end_s = planned[leader]
                    start_s = max(start_s, end_s + (source != id) * self._copy_s(nbytes, source, id))
                seconds += self._links[id].command_s
                for busy_s, free_s, _ in slots[id]:
                    if start_s + seconds <= busy_s:
                        break
                    start_s = max(start_s, free_s)
                options.append((start_s + seconds + self._homeward_s(index, id), start_s, start_s + seconds, id))
            done_s, start_s, end_s, id = min(options)
            insort(slots[id], (start_s, end_s, index))
            planned[index], self.planned_s = (id, end_s), max(self.planned_s, done_s)
        return slots
