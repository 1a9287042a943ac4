"""Runs a whole Job on a Runtime."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
from numpy.typing import NDArray

from runtime.api import admission
from runtime.api.kernel import Kernel, Request
from runtime.api.runtime import Runtime, aligned_empty
from runtime.api.task import Task
from runtime.api.verify import Comparison, compare
from runtime.engine.history import ChunkRecord
from runtime.errors import InputError, located
from runtime.job import data
from runtime.job.model import Buffer, BufferName, Job, Step

Arrays = dict[str, NDArray[Any]]
Watcher = Callable[[Sequence[Request], Sequence[Task]], None]


@dataclass
class JobResult:
    outputs: Arrays = field(default_factory=dict)
    history: list[ChunkRecord] = field(default_factory=list)  # times count from the run's start
    requests: list[Request] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    notes: list[str] = field(default_factory=list)
    comparisons: list[Comparison] | None = None  # if verified

    @contextmanager
    def timing(self, phase: str) -> Iterator[float]:
        start_s = time.perf_counter()
        yield start_s
        self.seconds[phase] = time.perf_counter() - start_s


def run_job(rt: Runtime, job: Job, seed: int = 0, verify: bool = False, watch: Watcher | None = None) -> JobResult:
    """`watch` is called once the tasks are under way, and may wait for them."""
    result, buffers = JobResult(), dict(job.buffers)
    with located(job.path):
        with result.timing("analysis"):
            arrays = _allocate(buffers, copies=2 if verify else 1)
            kernels = []
            for step in job.steps:
                with located(step.place):
                    kernels.append(rt.kernel(step.source, step.name, defines=step.defines, options=step.options))
                    result.notes += _grow(kernels[-1], step, buffers, arrays)
            for kernel, step in zip(kernels, job.steps, strict=True):
                with located(step.place):
                    result.requests.append(_request(kernel, step, arrays))
                    rt.check(result.requests[-1])
        with result.timing("build"):
            _prepare(rt, job, result.requests)
    with result.timing("data"):
        _fill(arrays, buffers, seed)
    with result.timing("makespan") as start_s:
        tasks = rt.submit(result.requests)
        if watch:
            watch(result.requests, tasks)
        rt.wait()
    records = (record.since(start_s, tasks[0].id) for task in tasks for record in task.history)
    result.history = sorted(records, key=lambda record: record.start_s)
    written = _written(job, kernels)
    outputs = [name for name in buffers if name in written] if job.outputs is None else job.outputs
    result.outputs = {name: arrays[name] for name in outputs}
    if verify:
        with result.timing("verify"):
            expected = _reference(rt, job, kernels, buffers, seed)
            result.comparisons = [compare(buffers[name], arrays[name], expected[name]) for name in outputs]
    return result


def _allocate(buffers: Mapping[str, Buffer], copies: int = 1) -> Arrays:
    needed, available = copies * sum(buffer.nbytes for buffer in buffers.values()), psutil.virtual_memory().available
    if needed > available:
        largest = max(buffers.values(), key=lambda buffer: buffer.nbytes)
        raise InputError(
            f"its buffers need {needed:,} bytes ({largest.name} has {largest.nbytes:,}), but {available:,} are free"
        )
    return {name: aligned_empty(buffer.shape, buffer.dtype) for name, buffer in buffers.items()}


def _fill(arrays: Arrays, buffers: Mapping[str, Buffer], seed: int) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: data.fill(arrays[name], buffers[name], seed), arrays))


def _named(kernel: Kernel, step: Step) -> dict[int, str]:
    """The step's buffers, by parameter."""
    args = step.args
    listed = [args.get(param.name) for param in kernel.summary.params] if isinstance(args, Mapping) else args
    return {index: arg.name for index, arg in enumerate(listed) if isinstance(arg, BufferName)}


def _written(job: Job, kernels: Sequence[Kernel]) -> set[str]:
    return {
        name
        for kernel, step in zip(kernels, job.steps, strict=True)
        for index, name in _named(kernel, step).items()
        if kernel.summary.writes(index)
    }


def _request(kernel: Kernel, step: Step, arrays: Arrays, reference: bool = False) -> Request:
    def bound(arg: object) -> object:
        return arrays[arg.name] if isinstance(arg, BufferName) else arg

    given = step.args
    args = {key: bound(arg) for key, arg in given.items()} if isinstance(given, Mapping) else list(map(bound, given))
    return kernel.request(step.size, step.local, args, step.offset, step.partition, step.device, reference)


def _grow(kernel: Kernel, step: Step, buffers: dict[str, Buffer], arrays: Arrays) -> Iterator[str]:
    """Enlarge the buffers whose size is a guess that the kernel exceeds, and say so."""
    growable = {index: buffers[name] for index, name in _named(kernel, step).items() if buffers[name].growable}
    footprint = _request(kernel, step, arrays).launch.layout.footprint if growable else None
    for index, buffer in growable.items():
        if footprint and (needed := footprint.reach(index)) > buffer.nbytes:
            buffers[buffer.name] = grown = replace(buffer, shape=(-(-needed // buffer.dtype.itemsize),))
            arrays.update(_allocate({buffer.name: grown}))
            param = kernel.summary.params[index].name
            yield f"{step.place}: {param} was grown from {buffer.shape[0]} to {grown.shape[0]} elements to fit"


def _prepare(rt: Runtime, job: Job, requests: Sequence[Request]) -> None:
    rt.prepare(requests)
    for step, request in zip(job.steps, requests, strict=True):
        with located(step.place):
            admission.require_device(request, rt.hardware)


def _reference(rt: Runtime, job: Job, kernels: Sequence[Kernel], buffers: Mapping[str, Buffer], seed: int) -> Arrays:
    """The job's result with every kernel whole, in the listed order, on a GPU if one can run it."""
    arrays = _allocate(buffers)
    _fill(arrays, buffers, seed)
    for kernel, step in zip(kernels, job.steps, strict=True):
        with located(f"{job.path}: {step.place}"):
            request = _request(kernel, replace(step, partition=10, device=None), arrays, reference=True)
            rt.start(request).result()
    return arrays
