"""Walks a job's loops."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from runtime.errors import InputError
from runtime.job.model import Indices, Job, Loop, Step

DEEPEST = 16
MOST_LAUNCHES = 10**7
_MOST_COUNTED = 10**5  # iterations of loops that hold a loop whose length varies


class Swap(NamedTuple):
    names: tuple[str, ...]


class Snapshot(NamedTuple):
    buffer: str
    name: str  # for the copy


def _times(loop: Loop, indices: Indices) -> int:
    return loop.repeat if isinstance(loop.repeat, int) else loop.repeat(indices)


def _inside(loop: Loop, indices: Indices, iteration: int) -> Indices:
    return {**indices, loop.index: iteration} if loop.index else indices


def _loops(entries: Iterable[object]) -> Iterator[Loop]:
    for entry in entries:
        if isinstance(entry, Loop):
            yield entry
            yield from _loops(entry.body)


def _varies(loop: Loop) -> bool:
    return any(not isinstance(inner.repeat, int) for inner in _loops(loop.body))


def saved_buffers(entry: Step | Loop) -> set[str]:
    return {name for loop in _loops([entry]) for name in loop.saved}


def idle_steps(entries: Iterable[Step | Loop]) -> list[Step]:
    """Those that have no work-items, whatever the indices. Each stands in a loop of no turns."""
    return [step for loop in _loops(entries) for step in loop.body if isinstance(step, Step) and not all(step.size)]


def swaps(entry: Step | Loop) -> list[tuple[str, ...]]:
    return [names for loop in _loops([entry]) for names in loop.swaps]


def with_steps(job: Job, change: Callable[[Step], Step]) -> Job:
    def changed(entry: Any) -> Any:
        if isinstance(entry, Loop):
            return replace(entry, body=tuple(map(changed, entry.body)))
        return change(entry) if isinstance(entry, Step) else lambda indices: change(entry(indices))

    return replace(job, steps=tuple(map(changed, job.steps)))


def count_launches(entries: Iterable[Step | Loop]) -> int:
    """Of the loops among the entries. Refuses too many without walking them all."""
    counted = 0

    def count(loop: Loop, indices: Indices) -> int:
        nonlocal counted
        times = _times(loop, indices)
        varies = _varies(loop)
        if (counted := counted + times * varies) > _MOST_COUNTED:
            raise InputError(f"{loop.place}: loops around one whose length varies may run {_MOST_COUNTED:,} times")
        total = 0
        for iteration in range(times if varies else min(1, times)):
            inside = _inside(loop, indices, iteration)
            total += max(1, sum(count(entry, inside) if isinstance(entry, Loop) else 1 for entry in loop.body))
        if (total := total * (1 if varies else times)) > MOST_LAUNCHES:
            raise InputError(f"{loop.place}: a loop may make at most {MOST_LAUNCHES:,} launches")
        return total

    return sum(count(entry, {}) for entry in entries if isinstance(entry, Loop))


def unroll(loop: Loop, saves: Counter[str], indices: Indices) -> Iterator[Step | Swap | Snapshot]:
    """`saves` counts the iterations so far of the loops that save each buffer."""
    swapping = [Swap(names) for names in loop.swaps]
    for iteration in range(_times(loop, indices)):
        inside = _inside(loop, indices, iteration)
        for entry in loop.body:
            if isinstance(entry, Loop):
                yield from unroll(entry, saves, inside)
            elif all((step := entry if isinstance(entry, Step) else entry(inside)).size):
                yield step
        yield from swapping
        for buffer in loop.saved:
            saves[buffer] += 1
            if saves[buffer] % loop.save_every == 0:
                yield Snapshot(buffer, f"{buffer}@{saves[buffer]:06}")


def job_samples(entries: Iterable[Step | Loop]) -> list[tuple[int, Step]]:
    """By entry of the job: itself, or a loop's first and last launches."""
    return [
        (task, step)
        for task, entry in enumerate(entries)
        for step in (_samples(entry, {}, {}) if isinstance(entry, Loop) else [entry])
    ]


def _samples(loop: Loop, indices: Indices, seen: dict[int, bool], ends: bool = True) -> Iterator[Step]:
    """Each step as first launched, and as in the first and last iterations.

    `seen` collects their ids, with False for one that has had no work-items so far.
    """
    times, iteration, varies = _times(loop, indices), 0, _varies(loop)
    last = times - 1 if loop.index else 0
    while iteration < times:
        inside, at_end = _inside(loop, indices, iteration), ends and iteration in (0, last)
        for entry in loop.body:
            if isinstance(entry, Loop):
                yield from _samples(entry, inside, seen, at_end)
            elif not seen.get(id(entry)) or (at_end and not isinstance(entry, Step)):
                step = entry if isinstance(entry, Step) else entry(inside)
                seen[id(entry)] = seen.get(id(entry)) or all(step.size)
                if all(step.size):
                    yield step
        if varies or (iteration < last and not all(seen.values())):
            iteration += 1
        else:
            iteration = last if iteration < last else times
