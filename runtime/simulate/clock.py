"""Runs a graph through the engine, ending each chunk when the described machine would."""

import heapq
import itertools
import random

from runtime.engine.engine import Engine
from runtime.engine.estimates import Operand, Whereabouts, Work, effective_class
from runtime.engine.forecast import Forecast
from runtime.engine.messages import ChunkDone, Event, Finished, Submission, Submitted, Woken
from runtime.simulate.model import DescribedTiming, Graph, Machine, kernel_seconds, spans
from schedulers import Placement, Selector, Task, WakeAt


def _works(graph: Graph, machine: Machine, noise: float) -> list[Work]:
    arrays, rng = [Whereabouts(nbytes) for nbytes in graph.array_bytes], random.Random(0)
    return [
        Work(
            [Operand(arrays[array], *rest) for array, *rest in step.usages],  # type: ignore[arg-type]
            DescribedTiming({id: s * rng.lognormvariate(0, noise) for id, s in kernel_seconds(step, machine).items()}),
        )
        for step in graph.steps
    ]


def _submissions(graph: Graph, machine: Machine) -> list[Submission]:
    submissions = []
    for index, (step, work) in enumerate(zip(graph.steps, _works(graph, machine, 0), strict=True)):
        able = [device for device in machine.devices if device.kind in step.seconds]
        partition, _ = effective_class(step.partition, work, step.groups, able, machine.links)
        task = Task(index, step.name, partition, step.items, step.groups, frozenset(device.id for device in able))
        submissions.append(Submission(task, spans(step), work))
    return submissions


def makespan_s(graph: Graph, machine: Machine, selector: Selector, name: str, noise: float = 0) -> float:
    """`noise` is the spread of the true kernel times around the selector's estimates, as a share."""
    engine = Engine(machine.devices, machine.links, selector, name)
    truth, works = Forecast(machine.links), _works(graph, machine, noise)
    order, end_s = itertools.count(), 0.0
    events: list[tuple[float, int, Event]] = [(0.0, next(order), Submitted(_submissions(graph, machine)))]
    while events:
        now_s, _, event = heapq.heappop(events)
        if isinstance(event, ChunkDone):
            truth.ended(event.placement.device.id, end_s := now_s)
        for instruction in engine.handle(event, now_s):
            match instruction:
                case Placement(task, start, stop, device):
                    due_s = truth.book(works[task.id], device.id, start / task.groups, stop / task.groups, now_s)
                    heapq.heappush(events, (due_s, next(order), ChunkDone(instruction)))
                case WakeAt(time_s):
                    heapq.heappush(events, (time_s, next(order), Woken()))
                case Finished(_, error) if error:
                    raise error
    return end_s
