"""Cuts a job into parts that share no written buffer, each of which can run on a machine without its files."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from runtime.access.source import Flattened, flattened
from runtime.errors import located
from runtime.job.loops import count_launches, idle_steps, job_samples, with_steps
from runtime.job.model import Buffer, Job, Step


class Survey(NamedTuple):
    """What only the kernels' sources can tell of a job."""

    buffers: Mapping[str, Buffer]  # some may have been grown
    used: list[set[str]]  # by entry
    written: list[set[str]]
    follows: list[list[int]]
    outputs: list[str]
    notes: list[str]


class Part(NamedTuple):
    job: Job
    entries: list[int]  # of the whole job
    shared: frozenset[str]  # the buffers that other parts have too, and so none may write


def with_sources(job: Job) -> Job:
    """Each step gets the text of its source, includes and all. Tunable defines keep their defaults."""
    sources, read = dict[str, Flattened](), dict[object, Flattened]()
    for step in (*(step for _, step in job_samples(job.steps)), *idle_steps(job.steps)):
        with located(job.place), located(step.place):
            if (key := (step.source, step.options, repr(step.defines))) not in read:
                read[key] = flattened(step.source, step.defines, step.options)
            sources.setdefault(step.entry, read[key])
    return with_steps(
        job, lambda step: replace(step, source=sources.get(step.entry, step.source), tunable={}, variant=None)
    )


def cut(job: Job, survey: Survey) -> list[Part]:
    groups = _connected(len(job.steps), _ties(job, survey))
    used = [set().union(*(survey.used[entry] for entry in group)) for group in groups]
    owners = {name: number for number, names in reversed(list(enumerate(used))) for name in names}
    shared = frozenset(name for number, names in enumerate(used) for name in names if owners[name] != number)
    outputs: list[list[str]] = [[] for _ in groups]
    for name in survey.outputs:
        outputs[owners.get(name, 0)].append(name)
    parts = []
    for group, names, own in zip(groups, used, outputs, strict=True):
        position = {entry: index for index, entry in enumerate(group)}
        steps = tuple(
            replace(step, after=tuple(position[each] for each in step.after)) if isinstance(step, Step) else step
            for step in map(job.steps.__getitem__, group)
        )
        buffers = {name: survey.buffers[name] for name in sorted(names.union(own))}
        piece = replace(job, buffers=buffers, steps=steps, outputs=tuple(own), launches=count_launches(steps))
        parts.append(Part(piece, group, shared & names))
    return parts


def _ties(job: Job, survey: Survey) -> Iterable[tuple[int, int]]:
    writers = {name: entry for entry, names in enumerate(survey.written) for name in names}
    for entry, (step, names) in enumerate(zip(job.steps, survey.used, strict=True)):
        yield from ((entry, writers[name]) for name in names if name in writers)
        yield from ((entry, leader) for leader in getattr(step, "after", ()))


def _connected(count: int, ties: Iterable[tuple[int, int]]) -> list[list[int]]:
    groups = [[entry] for entry in range(count)]
    for pair in ties:
        smaller, larger = sorted((groups[each] for each in pair), key=len)
        if smaller is not larger:
            larger += smaller
            for entry in smaller:
                groups[entry] = larger
    return sorted(map(sorted, {id(group): group for group in groups}.values()))
