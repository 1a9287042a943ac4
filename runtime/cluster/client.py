"""The Cluster that users hold. Dask carries the work, places it, and has a lost worker's done again."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from runtime.api.runtime import Runtime
from runtime.errors import InputError, RunError
from runtime.execute import selectors
from runtime.job.model import Fill, Job
from runtime.jobrun.bound_job import Arrays
from runtime.jobrun.setup import Setup, sweep_points
from runtime.memory.inputs import wait_to_read
from runtime.report.dumps import Run
from runtime.tune import results

try:
    import cloudpickle
    import distributed
except ImportError:
    raise InputError('a cluster needs Dask: pip install "tandem-cl[cluster]"') from None

from runtime.cluster.spreading import WAIT_S, Spread
from runtime.cluster.worker import Wishes


class Result(NamedTuple):
    outputs: Arrays
    summary: Run


class Sweep(NamedTuple):
    points: list[dict[str, object]]
    outputs: list[Arrays]  # for each point
    summary: Run


class Cluster:
    """Spreads jobs' independent parts over Dask's workers. See docs/clusters.md."""

    def __init__(self, client: "distributed.Client | str", **options: Any) -> None:
        self._options = cloudpickle.dumps(_portable(options))
        self._owns_client = isinstance(client, str)
        try:
            self.client: Any = (
                distributed.Client(client, timeout=WAIT_S, set_as_default=False) if self._owns_client else client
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
        wait_to_read(dict(inputs or {}))
        points, arrays = sweep_points(values.items()), {name: np.asarray(each) for name, each in (inputs or {}).items()}
        jobs, outputs = [_with_inputs(setup.at(point), arrays) for point in points], [Arrays() for _ in points]
        summary = self.spread(jobs, points, Wishes(seed, verify)).run(lambda number, own: outputs[number].update(own))
        return Sweep(points, outputs, summary)

    def spread(self, jobs: Sequence[Job], points: Sequence[dict[str, object]], wishes: Wishes) -> Spread:
        return Spread(self.client, self._options, jobs, points, wishes)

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
