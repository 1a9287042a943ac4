"""Runs a whole Job on a Runtime: its phases, its result, starting over and verifying."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace

from runtime.api.runtime import Runtime
from runtime.api.task import Task
from runtime.engine.history import ChunkRecord
from runtime.errors import DataLost, InputError, RunError, located
from runtime.execute.launches import Launch
from runtime.job.loops import saved_buffers
from runtime.job.model import Job, Step
from runtime.jobrun.bound_job import Arrays, BoundJob, allocate, fill, launches
from runtime.jobrun.job_run import KEPT_LAUNCHES, JobRun, Saver
from runtime.jobrun.verify import Comparison, compare
from runtime.tune.defines import with_tuned_defines

Watcher = Callable[[Callable[[], float]], AbstractContextManager[None]]  # is given the share that is done


@dataclass
class JobResult:
    outputs: Arrays = field(default_factory=dict)
    history: list[ChunkRecord] = field(default_factory=list)  # times count from the run's start
    steps: list[Step] = field(default_factory=list)  # of each record
    recorded_s: float | None = None  # up to when the history is complete, if it is not
    launches: list[tuple[int, Step, Launch]] = field(default_factory=list)  # by entry; a loop's first and last
    follows: list[list[int]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    notes: list[str] = field(default_factory=list)
    comparisons: list[Comparison] | None = None  # if verified
    start_s: float = 0
    tasks: list[tuple[int, Step, Task]] = field(default_factory=list)  # so far, with their entries

    @contextmanager
    def timing(self, phase: str) -> Iterator[float]:
        start_s = time.perf_counter()
        yield start_s
        self.seconds[phase] = time.perf_counter() - start_s

    def gather_history(self) -> None:
        records = [
            (record.since(self.start_s, entry), step) for entry, step, task in self.tasks[:] for record in task.history
        ]
        records.sort(key=lambda pair: pair[0].start_s)
        self.history, self.steps = [record for record, _ in records], [step for _, step in records]

    def by_kernel(self) -> dict[tuple[int, str], list[ChunkRecord]]:
        records = defaultdict(list)
        for record in self.history:
            records[record.task, record.kernel].append(record)
        return records


def run_job(
    rt: Runtime,
    job: Job,
    seed: int = 0,
    verify: bool = False,
    watch: Watcher | None = None,
    save: Saver | None = None,
    timed: bool = False,
    result: JobResult | None = None,
) -> JobResult:
    """`save` takes the loops' snapshots. With `timed`, even the briefest launches have their phases recorded.

    A `result` that is given can be looked at meanwhile. A job's inputs can always be made again, so if a
    failed device has taken data with it, the job starts over on the others.
    """
    result, notes, start_s = result or JobResult(), [], time.perf_counter()
    while True:
        retired = len(rt.retired)
        try:
            bound = _attempt(rt, job, seed, verify, watch, save, timed, result)
            break
        except DataLost as error:
            if not retired < len(rt.retired) < len({device.hardware for device in rt.devices}):
                raise
            notes.append(f"the job was started again after {time.perf_counter() - start_s:.3g} s, as {error}")
        with suppress(RunError):
            rt.wait()
    result.notes += notes
    if not save and any(map(saved_buffers, job.steps)):
        result.notes.append("the loops saved nothing, because there is no --out")
    if verify:
        with result.timing("verify"), located(job.place):
            expected = _reference(rt, bound, job, seed)
            outputs = result.outputs.items()
            result.comparisons = [compare(bound.buffers[name], array, expected[name]) for name, array in outputs]
    return result


def _attempt(
    rt: Runtime,
    job: Job,
    seed: int,
    verify: bool,
    watch: Watcher | None,
    save: Saver | None,
    timed: bool,
    result: JobResult,
) -> BoundJob:
    with located(job.place):
        with result.timing("analysis"):
            bound = BoundJob(rt, with_tuned_defines(rt, job), copies=2 if verify else 1)
            run = JobRun(rt, bound, save)
            checked, result.notes, result.follows = run.check(), bound.notes, bound.follows
            result.launches = [(*sample, each) for sample, (_, each) in zip(bound.samples, checked, strict=True)]
        try:
            rt.session.executor.always_timed = timed
            with result.timing("build"):
                run.prepare(checked)
            with result.timing("data"):
                fill(bound.arrays, bound.buffers, seed)
                run.lock_pages(checked)
            with watch(run.progress) if watch else nullcontext(), result.timing("makespan") as result.start_s:
                result.tasks = run.tasks
                result.outputs = run.run(checked)
        finally:
            run.release()
    result.gather_history()
    if job.launches > KEPT_LAUNCHES:
        result.recorded_s = run.tasks[min(KEPT_LAUNCHES, len(run.tasks)) - 1][2].history[-1].end_s - result.start_s
        result.notes.append(f"the history has only the first {KEPT_LAUNCHES:,} launches of the loops")
    return bound


def _reference(rt: Runtime, bound: BoundJob, job: Job, seed: int) -> Arrays:
    """The job's result with every kernel whole, in the listed order, on the first GPU that can run it, if any."""
    arrays, devices = allocate(bound.buffers), sorted(rt.devices, key=lambda device: device.hardware in rt.retired)
    fill(arrays, bound.buffers, seed)
    for step in launches(job, arrays):
        for device in devices:
            try:
                with located(step.place):
                    launch = bound.admitted(replace(step, device=device.id), arrays, reference=True)
                    Task(rt.session, rt.session.start(launch)).result()
                break
            except (InputError, RunError) as error:  # unless data was lost, a whole launch that fails writes nothing
                if device is devices[-1] or isinstance(error, DataLost):
                    raise
    return arrays
