"""What runs in a worker's process, on the one Runtime that it keeps."""

import os
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from distributed import get_worker

from runtime.api.runtime import Runtime
from runtime.cluster.parts import Part, Survey
from runtime.errors import RunError, TandemError, located
from runtime.job.loops import saved_buffers, swaps
from runtime.job.model import Fill, Job
from runtime.jobrun.bound_job import Arrays, BoundJob
from runtime.jobrun.jobs import run_job
from runtime.report.dumps import Run
from runtime.report.summary import summarise

_lock = threading.Lock()  # one job keeps all the worker's devices busy
_kept: dict[bytes, Runtime] = {}  # by its options


class Wishes(NamedTuple):
    seed: int = 0
    verify: bool = False
    measured: bool = False
    explained: bool = False
    saves: bool = True
    timeout_s: float | None = None


class Done(NamedTuple):
    arrays: Arrays  # the outputs, and what its loops have saved
    summary: Run
    worker: str
    began_s: float  # these two on the scheduler's clock
    start_s: float  # of its makespan


@contextmanager
def _runtime(options: bytes) -> Iterator[Runtime]:
    with _lock:
        try:
            if options not in _kept:
                while _kept:
                    _kept.popitem()[1].session.close()
                given = pickle.loads(options)
                _kept[options] = Runtime(
                    **given | {"devices": given.get("devices") or os.environ.get("TANDEM_DEVICES")}
                )
            yield _kept[options]
        except TandemError as error:
            for rt in _kept.values():  # the rest of a failed part must not fail the next
                rt.session.drain()
                rt.session.failures.clear()
            raise type(error)(str(error)) from None  # a driver's error, as its cause, would not survive the journey


@contextmanager
def _ending_within(seconds: float | None) -> Iterator[None]:
    """Only the end of the process stops a kernel, and until then no other part could run. A nanny starts another."""
    timer = threading.Timer(seconds or 0, os._exit, [1])
    if seconds:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def survey(pickled: bytes, options: bytes) -> list[Survey]:
    """Of some jobs. It also refuses bad input, before any part has run."""
    with _runtime(options) as rt:
        return [_survey(rt, job) for job in pickle.loads(pickled)]


def _survey(rt: Runtime, job: Job) -> Survey:
    with located(job.place):
        (bound := BoundJob(rt, job, copies=0)).check()
        written = [set[str]().union(*swaps(entry)) for entry in job.steps]
        used = [names | saved_buffers(entry) for names, entry in zip(written, job.steps, strict=True)]
        for entry, step in bound.samples:
            used[entry].update(bound.named(step).values())
            written[entry] |= bound.written(step) | saved_buffers(job.steps[entry])
        return Survey(bound.buffers, used, written, bound.follows, bound.outputs, bound.notes)


def run(pickled: bytes, contents: Arrays, options: bytes, wishes: Wishes) -> Done:
    """`contents` are those of the buffers that do not make their own."""
    part: Part = pickle.loads(pickled)
    filled = {name: replace(part.job.buffers[name], contents=Fill("value", array)) for name, array in contents.items()}
    job, saved = replace(part.job, buffers={**part.job.buffers, **filled}), Arrays()
    worker = get_worker()
    with _runtime(options) as rt, _ending_within(wishes.timeout_s):
        clock_s = (began_s := time.time() + worker.scheduler_delay) - time.perf_counter()
        if part.shared:
            bound = BoundJob(rt, job, copies=0)
            if names := part.shared.intersection(name for _, step in bound.samples for name in bound.written(step)):
                raise RunError(f"{job.path}: the workers' compilers differ on whether {min(names)} is written")
        save = (lambda name, array: saved.update({name: array.copy()})) if wishes.saves else None
        result = run_job(rt, job, wishes.seed, wishes.verify, None, save, wishes.measured)
        summary = summarise(rt, job, result, wishes.measured, wishes.explained)
    return Done(result.outputs | saved, summary, worker.address, began_s, clock_s + result.start_s)
