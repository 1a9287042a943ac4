"""A job as a plain list of launches that can be run again and again on new inputs, whole or a stretch at a time."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from runtime.api.calls import Call
from runtime.api.runtime import Runtime
from runtime.errors import InputError, located
from runtime.job.model import BufferName, Job, Step
from runtime.jobrun.bound_job import Arrays, BoundJob, fill, launches

MOST_LAUNCHES = 2000


class _Use(NamedTuple):
    needed: set[str]  # the earlier contents matter
    written: set[str]
    images: set[str]
    read: set[str]


class Chain:
    def __init__(self, rt: Runtime, job: Job, seed: int) -> None:
        with located(job.path):
            if job.all_launches > MOST_LAUNCHES:
                raise InputError(f"it may make at most {MOST_LAUNCHES:,} launches")
            self.job, bound, names = job, BoundJob(rt, job), {name: name for name in job.buffers}
            self.steps = [renamed(step, names) for step in launches(job, names)]
            self.outputs = {name: names[name] for name in bound.outputs}  # and the buffer that each ends up in
            self._uses = [_use(bound, step) for step in self.steps]
            if not self.steps:
                raise InputError("it launches no kernels")
        self.initial, self.blank = bound.arrays, {name for name, buffer in bound.buffers.items() if buffer.blank}
        fill({name: self.initial[name] for name in self.initial.keys() - self.blank}, bound.buffers, seed)
        self.written = set().union(*(use.written for use in self._uses))
        self.read = set().union(*(use.read for use in self._uses))
        self.live = [set(self.outputs.values())]  # before each step, and after the last
        for use in reversed(self._uses):
            self.live.insert(0, self.live[0] - use.written | use.needed)

    def stretch(self, rt: Runtime, first: int, last: int, inputs: Collection[str], pinned: bool = True) -> "Stretch":
        """`inputs` are new each time; other buffers that no launch writes stay on the device. `pinned` obeys pins."""
        uses = self._uses[first : last + 1]
        needed, written, images, _ = (set().union(*each) for each in zip(*uses, strict=True))
        needs = (needed | written) & self.live[first] & {*inputs, *self.written}
        gives, named = written & self.live[last + 1], dict[str, Any]()
        for name in needed | written:
            initial = self.initial[name]
            if name in needs | gives | images:
                named[name] = rt.empty(initial.shape, initial.dtype)
                named[name][...] = initial
            else:
                named[name] = (
                    rt.zeros(initial.shape, initial.dtype) if name in {*written, *self.blank} else rt.array(initial)
                )
        bound = BoundJob(rt, self.job, copies=0)
        calls = [
            bound.kernel(step).bind(
                step.size,
                step.local,
                *bound.arguments(step, named),
                global_offset=step.offset,
                device=step.device[:3] if pinned and step.device else None,
            )
            for step in self.steps[first : last + 1]
        ]
        return Stretch(
            calls, {name: named[name] for name in needs}, {name: named[name] for name in gives}, self.initial
        )


class Stretch(NamedTuple):
    """Launches with arrays of their own."""

    calls: list[Call]
    needs: Arrays  # to be filled before each run
    gives: Arrays
    initial: Arrays

    def load(self, values: Mapping[str, Any], names: Collection[str] | None = None) -> None:
        """A buffer that is not among the values gets its first contents."""
        for name in self.needs if names is None else names:
            np.copyto(self.needs[name], values.get(name, self.initial[name]))


def renamed(step: Step, names: Mapping[str, str]) -> Step:
    def rename(arg: object) -> object:
        return BufferName(names[arg.name]) if isinstance(arg, BufferName) else arg

    args = step.args
    return replace(
        step, args=tuple(map(rename, args)) if isinstance(args, tuple) else {k: rename(v) for k, v in args.items()}
    )


def _use(bound: BoundJob, step: Step) -> _Use:
    with located(step.place):
        shape = bound.admitted(step, bound.arrays).shape
    names, written = bound.named(step), bound.written(step)
    replaced = {
        names[param] for storage, nbytes, param in shape.layout.storages if shape.claims[storage].replaces(nbytes)
    }
    summary = shape.layout.summary
    images = {names[param] for param in shape.layout.images}
    return _Use(
        set(names.values()) - replaced, written, images, {names[param] for param in names if summary.reads(param)}
    )
