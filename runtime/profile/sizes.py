"""The sizes at which a job is profiled."""

import math
from collections.abc import Mapping, Sequence

from runtime.errors import InputError
from runtime.job.loops import job_samples
from runtime.job.model import Job
from runtime.jobrun.setup import Setup

Params = Mapping[str, object]  # that differ from the job's own
_SHRUNK = (4, 2)


def smaller_sizes(setup: Setup, job: Job) -> list[Params]:
    """With all params that shrink a launch divided by four, and by two. Files' contents may not fit other sizes."""
    if len(job.files) > 1:
        return []
    names = [name for name, value in job.params.items() if _shrinks(setup, job, {name: value // 2})]
    return [{name: max(1, job.params[name] // by) for name in names} for by in _SHRUNK if names]


def listed_sizes(lists: Sequence[tuple[str, str]]) -> list[Params]:
    """From `n=1,2,3`. Several lists go side by side."""
    columns = {name: [value.strip() for value in values.split(",")] for name, values in lists}
    if len(columns) < len(lists):
        raise InputError("--sizes: give each param once, with its values as in n=16,32")
    if len({len(values) for values in columns.values()}) > 1:
        raise InputError("--sizes: each param needs the same number of values")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _shrinks(setup: Setup, job: Job, params: Params) -> bool:
    try:
        before, after = (
            {step.entry: math.prod(step.size) for _, step in job_samples(each.steps)}
            for each in (job, setup.job(params))
        )
    except InputError:
        return False
    return any(after.get(entry, items) < items for entry, items in before.items())
