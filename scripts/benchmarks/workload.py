"""A bundled job with its arrays, ready to be run by Tandem's API or by plain PyOpenCL."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime import Runtime
from runtime.api.verify import compare
from runtime.job import data, load_job
from runtime.job.model import BufferName, Job, Step

KERNELS = Path(__file__).parents[2] / "kernels"
MIB = 1 << 20

Run = Callable[[], object]


@dataclass
class Workload:
    job: Job
    arrays: dict[str, NDArray[Any]]

    @classmethod
    def load(cls, name: str, params: Mapping[str, int], allocate: Callable[..., NDArray[Any]] = np.empty) -> "Workload":
        job = load_job(KERNELS / f"{name}.json", {key: str(value) for key, value in params.items()})
        workload = cls(job, {buffer.name: allocate(buffer.shape, buffer.dtype) for buffer in job.buffers.values()})
        workload.reset()
        return workload

    def reset(self) -> None:
        for name, array in self.arrays.items():
            data.fill(array, self.job.buffers[name], seed=0)

    def arguments(self, step: Step, buffers: Mapping[str, object]) -> list[Any]:
        return [buffers[arg.name] if isinstance(arg, BufferName) else arg for arg in step.args]

    def tandem(self, rt: Runtime, **hints: Any) -> Run:
        calls = [
            (rt.kernel(step.source, step.name), step.size, step.local, self.arguments(step, self.arrays))
            for step in self.job.steps
        ]

        def run() -> None:
            for kernel, size, local, args in calls:
                kernel(size, local, *args, **hints)
            rt.wait()

        return run

    def check(self, runs: Mapping[str, Run]) -> None:
        """Every run must give the first one's result."""
        expected: dict[str, NDArray[Any]] = {}
        for label, run in runs.items():
            self.reset()
            run()
            for name in self.job.outputs or ():
                if name not in expected:
                    expected[name] = self.arrays[name].copy()
                elif not (found := compare(self.job.buffers[name], self.arrays[name], expected[name])).passed:
                    raise SystemExit(f"{label} is wrong on {self.job.path.stem}: {found}")


def median_seconds(runs: Mapping[str, Run], rounds: int = 3, each: int = 3) -> dict[str, float]:
    """The runs take turns, so that a slow spell of the machine falls on all of them."""
    times: dict[str, list[float]] = {label: [] for label in runs}
    for _ in range(rounds):
        for label, run in runs.items():
            for _ in range(each):
                start = time.perf_counter()
                run()
                times[label].append(time.perf_counter() - start)
    return {label: statistics.median(seconds) for label, seconds in times.items()}


def versus(seconds: Mapping[str, float]) -> str:
    """The times, and how many times faster Tandem is than the best of the others."""
    best = min(each for label, each in seconds.items() if label != "tandem")
    return (
        ", ".join(f"{label} {each * 1e3:.2f} ms" for label, each in seconds.items())
        + f": {best / seconds['tandem']:.2f}x"
    )
