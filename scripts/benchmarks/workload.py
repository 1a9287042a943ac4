"""Bundled jobs with their arrays, ready to be run by Tandem's API or by plain PyOpenCL."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime import Runtime
from runtime.job import load_job
from runtime.job.model import Buffer, BufferName, Job, Step
from runtime.jobrun.bound_job import Arrays, fill, launches
from runtime.jobrun.chain import renamed
from runtime.jobrun.verify import compare

KERNELS = Path(__file__).parents[2] / "kernels"
MIB = 1 << 20

Run = Callable[[], object]


def bundled(name: str, params: Mapping[str, int]) -> Job:
    return load_job(KERNELS / f"{name}.json", {key: str(value) for key, value in params.items()})


@dataclass
class Workload:
    name: str
    buffers: dict[str, Buffer]
    steps: list[Step]  # with loops unrolled, and their swaps carried out on the names
    outputs: list[str]
    arrays: dict[str, NDArray[Any]]

    @classmethod
    def load(cls, name: str, params: Mapping[str, int], allocate: Callable[..., NDArray[Any]] = np.empty) -> "Workload":
        job = bundled(name, params)
        names = {each: each for each in job.buffers}
        steps = [renamed(step, names) for step in launches(job, names)]
        arrays = {buffer.name: allocate(buffer.shape, buffer.dtype) for buffer in job.buffers.values()}
        fill(arrays, job.buffers, seed=0)
        return cls(name, dict(job.buffers), steps, [names[each] for each in job.outputs or ()], arrays)

    @classmethod
    def together(cls, name: str, parts: Sequence["Workload"]) -> "Workload":
        batch = cls(name, {}, [], [], {})
        for index, part in enumerate(parts):
            names = {each: f"{index}.{each}" for each in part.buffers}
            batch.buffers |= {names[each]: buffer for each, buffer in part.buffers.items()}
            batch.arrays |= {names[each]: array for each, array in part.arrays.items()}
            batch.steps += [renamed(step, names) for step in part.steps]
            batch.outputs += [names[each] for each in part.outputs]
        return batch

    def arguments(self, step: Step, buffers: Mapping[str, object]) -> list[Any]:
        return [buffers[arg.name] if isinstance(arg, BufferName) else arg for arg in step.args]

    def intermediates(self, rt: Runtime) -> dict[str, object]:
        """What the baseline keeps on its device too."""
        scratch = {name: buffer for name, buffer in self.buffers.items() if buffer.blank and name not in self.outputs}
        return {name: rt.zeros(buffer.shape, buffer.dtype) for name, buffer in scratch.items()}

    def tandem(self, rt: Runtime, given: Mapping[str, object] | None = None, **hints: Any) -> Run:
        named = {**self.arrays, **(self.intermediates(rt) if given is None else given)}
        kernels = {key: rt.kernel(*key) for key in {(step.source, step.name) for step in self.steps}}
        calls = [(kernels[s.source, s.name], s.size, s.local, self.arguments(s, named)) for s in self.steps]

        def run() -> None:
            for kernel, size, local, args in calls:
                kernel(size, local, *args, **hints)
            rt.wait()

        return run

    def copies(self) -> Arrays:
        return {name: array.copy() for name, array in self.arrays.items()}

    def check(self, runs: Mapping[str, Run], own: Mapping[str, Arrays]) -> None:
        """Every run must give the first one's result, from the same inputs. Some work on arrays of their `own`."""
        before = {name: self.arrays[name].copy() for name in self.outputs}
        expected: Arrays = {}
        for label, run in runs.items():
            arrays = own.get(label, self.arrays)
            for name in self.outputs:
                arrays[name][...] = 0 if self.buffers[name].blank else before[name]
            run()
            for name in self.outputs:
                if name not in expected:
                    expected[name] = arrays[name].copy()
                if np.array_equal(arrays[name], expected[name]):
                    continue
                if not (found := compare(self.buffers[name], arrays[name], expected[name])).passed:
                    raise SystemExit(f"{label} is wrong on {self.name}: {found}")


def seconds_of(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(runs: Mapping[str, Run], rounds: int = 3, each: int = 3) -> dict[str, float]:
    """The runs take turns, so that a slow spell of the machine falls on all of them."""
    times: dict[str, list[float]] = {label: [] for label in runs}
    for _ in range(rounds):
        for label, run in runs.items():
            times[label] += [seconds_of(run) for _ in range(each)]
    return {label: statistics.median(seconds) for label, seconds in times.items()}


def versus(seconds: Mapping[str, float]) -> str:
    """The times, and how many times faster Tandem is than the best of the others."""
    best = min(each for label, each in seconds.items() if label != "tandem")
    return (
        ", ".join(f"{label} {each * 1e3:.3f} ms" for label, each in seconds.items())
        + f": {best / seconds['tandem']:.2f}x"
    )
