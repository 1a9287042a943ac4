"""One run on a cluster: the survey of its jobs, their parts, and the results as they come."""

import logging
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import cloudpickle
import distributed
import numpy as np
from numpy.typing import NDArray

from runtime.cluster import worker
from runtime.cluster.parts import Part, Survey, cut, with_sources
from runtime.cluster.worker import Done, Wishes
from runtime.errors import RunError
from runtime.job.arrays import open_array
from runtime.job.loops import job_samples
from runtime.job.model import Fill, Job
from runtime.jobrun.bound_job import Arrays
from runtime.report.dumps import PartRow, Run
from runtime.report.merging import merge

WAIT_S = 20  # for the scheduler, and for its first worker
_SURVEYED = 16  # jobs in one task, at least
_SHARED_BYTES = 1 << 20  # a larger input is sent once for all the parts that use it
_NAMED = 5  # unfinished parts

Receiver = Callable[[int, Arrays], None]  # is given a job's number, and some of its results


class Spread:
    def __init__(
        self, client: Any, options: bytes, jobs: Sequence[Job], points: Sequence[dict[str, object]], wishes: Wishes
    ) -> None:
        self._client, self._options, self._jobs, self._points, self._wishes = client, options, jobs, points, wishes
        self._futures: list[Any] = []
        self._sent: dict[Hashable, object] = {}
        self._surveys: list[Survey] = []
        self._parts: list[tuple[int, Part]] = []  # each with its job's number
        self._ended: dict[int, Done] = {}
        self._began_s = self._start_s = time.perf_counter()

    def run(self, receive: Receiver) -> Run:
        try:
            self._cut()
            self._start_s = time.perf_counter()
            self._run(receive)
        except (TimeoutError, CancelledError, distributed.KilledWorker, ModuleNotFoundError) as error:
            raise RunError(f"the cluster could not do the work: {type(error).__name__}: {error}") from None
        finally:
            for future in self._futures:  # which cancels what has not ended
                future.release()
        return self.summary()

    def _cut(self) -> None:
        jobs = [with_sources(_without_inputs(job)) for job in self._jobs]
        if not (workers := len(self._client.nthreads())):
            logging.getLogger("tandem").warning("the cluster has no worker; waiting up to %s s for one", WAIT_S)
            self._client.wait_for_workers(workers := 1, WAIT_S)
        size = max(_SURVEYED, -(-len(jobs) // workers))
        batches = [cloudpickle.dumps(jobs[first : first + size]) for first in range(0, len(jobs), size)]
        surveyed = self._client.gather(self._map(worker.survey, batches, options=self._options))
        self._surveys = list(chain.from_iterable(surveyed))
        self._parts = [(n, part) for n, pair in enumerate(zip(jobs, self._surveys, strict=True)) for part in cut(*pair)]

    def _run(self, receive: Receiver) -> None:
        contents = [self._contents(self._jobs[number], part) for number, part in self._parts]
        pickled = [cloudpickle.dumps(part) for _, part in self._parts]
        futures = self._map(worker.run, pickled, contents, options=self._options, wishes=self._wishes)
        places = {future.key: index for index, future in enumerate(futures)}
        for batch in distributed.as_completed(futures, loop=self._client.loop).batches():
            try:
                results = self._client.gather(batch)
            except distributed.KilledWorker as error:
                job = self._parts[places[error.task]][1].job
                raise RunError(f"{job.place}: every worker that took the part with kernel {_names(job)} died") from None
            for future, done in zip(batch, results, strict=True):
                receive(self._parts[places[future.key]][0], done.arrays)
                self._ended[places[future.key]] = done._replace(arrays={})
                future.release()

    def _map(self, function: Callable[..., Any], *columns: list[Any], **common: object) -> list[Any]:
        with warnings.catch_warnings():
            # The scheduler keeps what comes with a task, so it outlasts any worker. Scattered data would not.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures: list[Any] = self._client.map(function, *columns, pure=False, **common)
        self._futures += futures
        return futures

    def _contents(self, job: Job, part: Part) -> dict[str, object]:
        contents = {}
        for name in part.job.buffers:
            if (given := _given(job.buffers[name].contents)) is not None:
                layout = job.buffers[name].dtype, job.buffers[name].shape  # raw bytes may be read in several
                if (key := (given, layout) if isinstance(given, Path) else id(given)) not in self._sent:
                    array = np.array(open_array(given, *layout)) if isinstance(given, Path) else given
                    self._sent[key] = self._map(np.asarray, [array])[0] if array.nbytes > _SHARED_BYTES else array
                contents[name] = self._sent[key]
        return contents

    def unfinished(self) -> list[str]:
        jobs = [part.job for index, (_, part) in enumerate(self._parts) if index not in self._ended]
        return [f"{_names(job)}{job.point and ' with '}{job.point} on the cluster" for job in jobs[:_NAMED]]

    def summary(self) -> Run:
        """Of the parts that have ended."""
        ended, makespan_s = sorted(self._ended.items()), time.perf_counter() - self._start_s
        origin_s, pieces = min(done.began_s for _, done in ended), []
        for index, done in ended:
            number, part = self._parts[index]
            pieces.append(
                (PartRow(self._points[number], part.entries, done.worker, done.start_s - origin_s), done.summary)
            )
        summary = merge(pieces, makespan_s)
        summary.follows, summary.analysis_s = self._surveys[0].follows, self._start_s - self._began_s
        summary.notes += dict.fromkeys(note for survey in self._surveys for note in survey.notes)
        if len(self._parts) == 1:
            summary.notes.append("the job has no independent parts, so one worker ran it all")
        return summary


def _names(job: Job) -> str:
    return " or ".join(dict.fromkeys(step.name for _, step in job_samples(job.steps)))


def _given(contents: Fill | Path) -> Path | NDArray[Any] | None:
    if isinstance(contents, Path):
        return contents
    return contents.first if contents.kind == "value" and np.ndim(contents.first) else None


def _without_inputs(job: Job) -> Job:
    emptied = {n: replace(b, contents=Fill("value")) for n, b in job.buffers.items() if _given(b.contents) is not None}
    return replace(job, buffers={**job.buffers, **emptied})
