"""A job's distinct launches, each with the contents that it really meets, for profiling and tuning."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from runtime import cache
from runtime.api.bound_job import Arrays, BoundJob, fill, walk
from runtime.api.runtime import Runtime
from runtime.errors import located
from runtime.job.model import BufferName, Job, Step


class Subject(NamedTuple):
    task: int
    step: Step


def launch_digest(job: Job, step: Step) -> str:
    """Of all but its source and its buffers' names and contents."""

    def described(arg: object) -> object:
        return (job.buffers[arg.name].dtype.str, job.buffers[arg.name].shape) if isinstance(arg, BufferName) else arg

    pairs = enumerate(step.args) if isinstance(step.args, tuple) else step.args.items()
    args = [(key, described(arg)) for key, arg in pairs]
    return cache.digest(repr((step.size, step.local, step.offset, args, step.coarsen, step.tunable)).encode()).hex()[
        :32
    ]


def subjects(bound: BoundJob) -> list[Subject]:
    """An entry of a loop counts as its first launch. One that is just like an earlier entry does not count."""
    entries: dict[str, Subject] = {}
    for task, step in bound.samples:
        entries.setdefault(step.entry, Subject(task, step))
    distinct: dict[object, Subject] = {}
    for subject in entries.values():
        step = subject.step
        distinct.setdefault((bound.kernel(step), launch_digest(bound.job, step), step.device), subject)
    return list(distinct.values())


def visit(rt: Runtime, bound: BoundJob, seed: int) -> Iterator[tuple[Subject, Arrays]]:
    """Runs the job, and stops before each of its subjects. The arrays must be as they were when it goes on."""
    waiting, named = {subject.step.place: subject for subject in subjects(bound)}, dict(bound.arrays)
    fill(named, bound.buffers, seed)
    for entry in bound.job.steps:
        for step in walk(entry, named, Counter()):
            if not isinstance(step, Step):
                continue
            if subject := waiting.pop(step.place, None):
                rt.wait()
                yield subject, named
            if not waiting:
                return
            with located(step.place):
                bound.launch(step, named)
            rt.launcher.keep_pace()
