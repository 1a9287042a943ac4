"""The Cluster that users hold. Dask carries the work, places it, and has a lost worker's done again."""

import inspect
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.api import selectors
from runtime.api.bound_job import Arrays
from runtime.api.runtime import Runtime
from runtime.api.setup import Setup, sweep_points
from runtime.errors import InputError, RunError
from runtime.job.data import open_npy
from runtime.job.loops import job_samples
from runtime.job.model import Fill, Job
from runtime.report.dumps import PartRow, Run
from runtime.report.merging import merge
from runtime.tune import results

try:
    import cloudpickle
    import distributed
except ImportError:
    raise InputError('a cluster needs Dask: pip install "tandem-cl[cluster]"') from None

from runtime.cluster import worker
from runtime.cluster.parts import Part, cut, with_sources
from runtime.cluster.worker import Done, Wishes

_WAIT_S = 20  # for the scheduler, and for its first worker
_SURVEYED = 16  # jobs in one task, at least
_SHARED_BYTES = 1 << 20  # a larger input is sent once for all the parts that use it

Receiver = Callable[[int, Arrays], None]  # is given a job's number, and some of its results


class Result(NamedTuple):
    outputs: Arrays
    summary: Run


class Sweep(NamedTuple):
    points: list[dict[str, str]]
    outputs: list[Arrays]  # for each point
    summary: Run


class Cluster:
    """Spreads jobs' independent parts over Dask's workers. See docs/clusters.md."""

    def __init__(self, client: "distributed.Client | str", **options: Any) -> None:
        self._options = cloudpickle.dumps(_portable(options))
        self._owns_client = isinstance(client, str)
        try:
            self.client: Any = (
                distributed.Client(client, timeout=_WAIT_S, set_as_default=False) if self._owns_client else client
            )
        except (OSError, ValueError) as error:
            raise (InputError if isinstance(error, ValueError) else RunError)(
                f"cannot reach a Dask scheduler at {client}: {error}"
            ) from None

    def run(
        self,
        job: str | Path,
        params: Mapping[str, object] | None = None,
        *,
        inputs: Mapping[str, ArrayLike] | None = None,
        seed: int = 0,
        verify: bool = False,
    ) -> Result:
        _, (outputs,), summary = self.sweep(job, {}, params, inputs=inputs, seed=seed, verify=verify)
        return Result(outputs, summary)

    def sweep(
        self,
        job: str | Path,
        values: Mapping[str, Iterable[object]],
        params: Mapping[str, object] | None = None,
        *,
        inputs: Mapping[str, ArrayLike] | None = None,
        seed: int = 0,
        verify: bool = False,
    ) -> Sweep:
        """The job with every combination of the params' `values`."""
        setup = Setup(Path(job), {name: str(value) for name, value in (params or {}).items()})
        points, arrays = sweep_points(values.items()), {name: np.asarray(each) for name, each in (inputs or {}).items()}
        jobs, outputs = [_with_inputs(setup.job(point), arrays) for point in points], [Arrays() for _ in points]
        summary = self.spread(jobs, points, Wishes(seed, verify), lambda number, own: outputs[number].update(own))
        return Sweep(points, outputs, summary)

    def spread(self, jobs: Sequence[Job], points: Sequence[dict[str, str]], wishes: Wishes, receive: Receiver) -> Run:
        start_s, sources = time.perf_counter(), [with_sources(_without_inputs(job)) for job in jobs]
        with self._calls() as start:
            size = max(_SURVEYED, -(-len(jobs) // len(self.client.nthreads())))
            batches = [cloudpickle.dumps(sources[first : first + size]) for first in range(0, len(jobs), size)]
            surveyed = self.client.gather(start(worker.survey, batches, options=self._options))
            surveys = list(chain.from_iterable(surveyed))
            parts = [(n, part) for n, pair in enumerate(zip(sources, surveys, strict=True)) for part in cut(*pair)]
            analysis_s, sent = time.perf_counter() - start_s, dict[Hashable, object]()
            contents = [_contents(jobs[number], part, sent, start) for number, part in parts]
            pickled = [cloudpickle.dumps(part) for _, part in parts]
            futures = start(worker.run, pickled, contents, options=self._options, wishes=wishes)
            places, ended = {future: index for index, future in enumerate(futures)}, dict[int, Done]()
            for batch in distributed.as_completed(futures, loop=self.client.loop).batches():
                for future, done in zip(batch, self._gather(batch, [parts[places[f]][1] for f in batch]), strict=True):
                    receive(parts[places[future]][0], done.arrays)
                    ended[places[future]] = done._replace(arrays={})
                    future.release()
        makespan_s, origin_s = time.perf_counter() - start_s - analysis_s, min(each.began_s for each in ended.values())
        pieces = [
            (PartRow(points[number], part.entries, done.worker, done.start_s - origin_s), done.summary)
            for (number, part), (_, done) in zip(parts, sorted(ended.items()), strict=True)
        ]
        summary = merge(pieces, makespan_s)
        summary.follows, summary.analysis_s = surveys[0].follows, analysis_s
        summary.notes += dict.fromkeys(note for survey in surveys for note in survey.notes)
        if len(parts) == 1:
            summary.notes.append("the job has no independent parts, so one worker ran it all")
        return summary

    def _gather(self, futures: list[Any], parts: list[Part]) -> list[Done]:
        try:
            return list(self.client.gather(futures))
        except distributed.KilledWorker as error:
            job = next(part.job for future, part in zip(futures, parts, strict=True) if future.key == error.task)
            names = ", ".join(dict.fromkeys(step.name for _, step in job_samples(job.steps)))
            raise RunError(f"{job.path}: every worker that took the part with kernel {names} died") from None

    @contextmanager
    def _calls(self) -> Iterator[Callable[..., Any]]:
        """Gives a `map`. Whatever has not ended with the context is cancelled."""
        futures: list[Any] = []

        def start(function: Callable[..., Any], *columns: list[Any], **common: object) -> Any:
            with warnings.catch_warnings():
                # The scheduler keeps what comes with a task, so it outlasts any worker. Scattered data would not.
                warnings.filterwarnings("ignore", "Sending large graph")
                futures.extend(started := self.client.map(function, *columns, pure=False, **common))
            return started

        try:
            self.client.wait_for_workers(1, _WAIT_S)
            yield start
        except (TimeoutError, CancelledError, distributed.KilledWorker, ModuleNotFoundError) as error:
            raise RunError(f"the cluster could not do the work: {type(error).__name__}: {error}") from None
        finally:
            for future in futures:
                future.release()

    def close(self) -> None:
        if self._owns_client:
            self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _portable(options: dict[str, Any]) -> dict[str, Any]:
    """With nothing that names a file of this machine."""
    if unknown := options.keys() - inspect.signature(Runtime).parameters.keys():
        raise InputError(f"a Runtime has no option {min(unknown)}")
    select = options.get("select", selectors.DEFAULT)
    selectors.load_selector(select, options.get("select_options") or {})
    if isinstance(select, str) and ".py:" in select:
        options = options | {"select": selectors.find(select)}
    if isinstance(tuning := options.get("tuning"), str | Path):
        options = options | {"tuning": results.read(Path(tuning))}
    return options


def _with_inputs(job: Job, inputs: Arrays) -> Job:
    buffers = dict(job.buffers)
    for name, array in inputs.items():
        if not (buffer := buffers.get(name)):
            raise InputError(f"{job.path}: inputs: there is no buffer {name!r}")
        if (array.dtype.newbyteorder("="), array.shape) != (buffer.dtype, buffer.shape):
            raise InputError(
                f"{job.path}: input {name} is {array.dtype} of shape {list(array.shape)}, "
                f"but the buffer is {buffer.dtype} of shape {list(buffer.shape)}"
            )
        buffers[name] = replace(buffer, contents=Fill("value", array))
    return replace(job, buffers=buffers)


def _given(contents: Fill | Path) -> Path | NDArray[Any] | None:
    if isinstance(contents, Path):
        return contents
    return contents.first if contents.kind == "value" and np.ndim(contents.first) else None


def _without_inputs(job: Job) -> Job:
    emptied = {n: replace(b, contents=Fill("value")) for n, b in job.buffers.items() if _given(b.contents) is not None}
    return replace(job, buffers={**job.buffers, **emptied})


def _contents(job: Job, part: Part, sent: dict[Hashable, object], start: Callable[..., Any]) -> dict[str, object]:
    contents = {}
    for name in part.job.buffers:
        if (given := _given(job.buffers[name].contents)) is not None:
            if (key := given if isinstance(given, Path) else id(given)) not in sent:
                array = np.array(open_npy(given)) if isinstance(given, Path) else given
                sent[key] = start(np.asarray, [array])[0] if array.nbytes > _SHARED_BYTES else array
            contents[name] = sent[key]
    return contents
