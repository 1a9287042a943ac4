"""A job's distinct launches, each with the contents that it really meets, for profiling and tuning."""

from collections.abc import Iterator
from typing import NamedTuple

from runtime.api.runtime import Runtime
from runtime.cache import fingerprint
from runtime.errors import located
from runtime.job.loops import job_samples
from runtime.job.model import BufferName, Job, Step
from runtime.jobrun.bound_job import Arrays, BoundJob, fill, launches


class Subject(NamedTuple):
    task: int
    step: Step


def launch_digest(job: Job, step: Step) -> str:
    """Of all but its source and its buffers' names and contents."""

    def described(arg: object) -> object:
        return (job.buffers[arg.name].dtype.str, job.buffers[arg.name].shape) if isinstance(arg, BufferName) else arg

    pairs = enumerate(step.args) if isinstance(step.args, tuple) else step.args.items()
    return fingerprint(step.size, step.local, step.offset, [(key, described(arg)) for key, arg in pairs], step.coarsen)


def job_digest(job: Job) -> str:
    """Of all that the job file says about what its launches meet, wherever the file is."""
    buffers = [
        (each.name, each.dtype.str, each.shape, each.tolerance, getattr(each.contents, "name", each.contents))
        for each in job.buffers.values()
    ]
    steps = [(s.place, s.size, s.local, s.offset, s.args, s.defines, s.tunable) for _, s in job_samples(job.steps)]
    return fingerprint(buffers, steps, job.launches)


def tuning_digest(job: Job, step: Step, of_job: str) -> str:
    """Defines are only checked, not proven, so what is found for them holds for one entry of one job."""
    return fingerprint(launch_digest(job, step), step.entry, of_job) if step.tunable else launch_digest(job, step)


def subjects(bound: BoundJob, tuning: bool = False) -> list[Subject]:
    """An entry of a loop counts as its first launch. One that is just like an earlier entry does not count,
    unless it is for `tuning` and has tunable defines.
    """
    entries: dict[str, Subject] = {}
    for task, step in bound.samples:
        entries.setdefault(step.entry, Subject(task, step))
    distinct: dict[object, Subject] = {}
    for subject in entries.values():
        step = subject.step
        distinct.setdefault(
            (
                bound.kernel(step),
                launch_digest(bound.job, step),
                step.device,
                step.entry if tuning and step.tunable else "",
            ),
            subject,
        )
    return list(distinct.values())


def visit(rt: Runtime, bound: BoundJob, seed: int, tuning: bool = False) -> Iterator[tuple[Subject, Arrays]]:
    """Runs the job, and stops before each of its subjects. The arrays must be as they were when it goes on."""
    waiting, named = {subject.step.place: subject for subject in subjects(bound, tuning)}, dict(bound.arrays)
    fill(named, bound.buffers, seed)
    for step in launches(bound.job, named):
        if subject := waiting.pop(step.place, None):
            rt.wait()
            yield subject, named
        if not waiting:
            return
        with located(step.place):
            bound.launch(step, named)
        rt.session.failures.raise_first()
