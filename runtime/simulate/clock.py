"""Runs graphs through the engine, ending each chunk when the described machine would."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from runtime.engine.dependencies import Span
from runtime.engine.engine import Engine
from runtime.engine.estimates import Operand, Whereabouts, Work, effective_class
from runtime.engine.forecast import Forecast
from runtime.engine.loops import Family
from runtime.engine.messages import ChunkDone, Event, Finished, Submission, Submitted, Woken
from runtime.errors import Dropped
from runtime.simulate.model import DescribedTiming, Graph, Machine, kernel_seconds, spans
from schedulers import Placement, Request, Selector, Task, WakeAt


@dataclass
class _Lane:
    """Its own clock runs slow while it shares its hardware with other lanes."""

    now_s: float = 0
    rate: float = 1
    # When each ends, and the shares that it needs of the compute units and of the bus in each direction.
    queue: deque[tuple[float, Placement, list[float]]] = field(default_factory=deque)


class Clock:
    def __init__(self, machine: Machine, selector: Selector, name: str, noise: float = 0) -> None:
        """`noise` is the spread of the true kernel times around the selector's estimates, as a share."""
        self._machine, self._noise, self._random = machine, noise, random.Random(0)
        self._engine, self._truth = Engine(machine.devices, machine.links, selector, name), Forecast(machine.links)
        self._events: list[tuple[float, int, Event]] = []
        self._order, self._tasks, self._arrays = itertools.count(), 0, 0
        self._works: dict[int, tuple[Work, float]] = {}  # as they really are, each with its fill
        shared = {device.hardware for device in machine.devices if device.hardware != device.id}
        self._lanes = {device.id: _Lane() for device in machine.devices if device.hardware in shared}
        self._siblings = [[self._lanes[d.id] for d in machine.devices if d.hardware == each] for each in shared]
        self._families: dict[Hashable, Family] = {}
        self.now_s = 0.0
        self.ended_s: dict[int, float | None] = {}  # by task; None if it was dropped

    def submit(self, graph: Graph, time_s: float, request: Request | None = None) -> int:
        """With arrays of its own. Returns its last task's id."""
        machine, submissions, first = self._machine, list[Submission](), self._arrays + 1
        in_order = [Span(first - 1, first, True)] if request else []
        for step, work, truth in zip(graph.steps, self._work(graph, 0), self._work(graph, self._noise), strict=True):
            able = [device for device in machine.devices if device.kind in step.seconds]
            partition, _ = effective_class(step.partition, work, step.groups, able, machine.links)
            ids = frozenset(device.id for device in able)
            task = Task(self._tasks, step.name, partition, step.items, step.groups, ids, request)
            kind = (step.name, step.items, len(submissions), *step.seconds.values())
            family = self._families.setdefault(step.likeness, Family(work.timing)) if step.likeness else None
            submissions.append(Submission(task, spans(step, first) + in_order, work, kind, family))
            self._works[task.id], self._tasks = (truth, step.fill), self._tasks + 1
        self._arrays = first + len(graph.array_bytes)
        self._push(time_s, Submitted(submissions))
        return self._tasks - 1

    def _work(self, graph: Graph, noise: float) -> list[Work]:
        arrays, works = [Whereabouts(nbytes) for nbytes in graph.array_bytes], []
        for step in graph.steps:
            seconds = kernel_seconds(step, self._machine)
            seconds = (
                {id: each * self._random.lognormvariate(0, noise) for id, each in seconds.items()} if noise else seconds
            )
            operands = [Operand(arrays[array], *rest) for array, *rest in step.usages]  # type: ignore[arg-type]
            works.append(Work(operands, DescribedTiming(seconds)))
        return works

    def run(self, until_s: float = float("inf")) -> None:
        while (event := self._next(until_s)) is not None:
            if isinstance(event, ChunkDone):
                self._truth.ended(id := event.placement.device.id, self._own_s(id))
            for instruction in self._engine.handle(event, self.now_s):
                match instruction:
                    case Placement():
                        self._start(instruction)
                    case WakeAt(time_s):
                        self._push(time_s, Woken())
                    case Finished(task, error):
                        if error and not isinstance(error, Dropped):
                            raise error
                        self.ended_s[task.id] = None if error else self.now_s
                        del self._works[task.id]

    def _push(self, time_s: float, event: Event) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), event))

    def _own_s(self, device: str) -> float:
        return self._lanes[device].now_s if device in self._lanes else self.now_s

    def _start(self, placement: Placement) -> None:
        task, device, (work, fill) = placement.task, placement.device.id, self._works[placement.task.id]
        shares = (placement.start / task.groups, placement.stop / task.groups)
        cost = self._truth.cost(work, device, *shares) if device in self._lanes else None
        due_s = self._truth.book(work, device, *shares, self._own_s(device))
        if cost:
            longest_s = max(cost.kernel_s, cost.up_s, cost.down_s)
            needs = [each / longest_s for each in (fill * cost.kernel_s, cost.up_s, cost.down_s)]
            self._lanes[device].queue.append((due_s, placement, needs))
        else:
            self._push(due_s, ChunkDone(placement))

    def _next(self, until_s: float) -> Event | None:
        """Chunks on one GPU slow each other down evenly, once together they need more of anything than it has."""
        for siblings in self._siblings:
            rate = 1 / max([1, *map(sum, zip(*(lane.queue[0][2] for lane in siblings if lane.queue), strict=True))])
            for lane in siblings:
                lane.rate = rate
        ends = [
            (max(0, lane.queue[0][0] - lane.now_s) / lane.rate, id) for id, lane in self._lanes.items() if lane.queue
        ]
        step_s, ending = min(ends, default=(float("inf"), ""))
        time_s = self.now_s + step_s
        if self._events and self._events[0][0] < time_s:
            time_s, ending = self._events[0][0], ""
        if time_s >= until_s:
            return None
        for lane in self._lanes.values():
            lane.now_s += (time_s - self.now_s) * lane.rate
        self.now_s = time_s
        return ChunkDone(self._lanes[ending].queue.popleft()[1]) if ending else heapq.heappop(self._events)[2]


def makespan_s(graph: Graph, machine: Machine, selector: Selector, name: str, noise: float = 0) -> float:
    clock = Clock(machine, selector, name, noise)
    clock.submit(graph, 0)
    clock.run()
    return max(filter(None, clock.ended_s.values()), default=0)
