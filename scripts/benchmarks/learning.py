"""How a first run compares with a trained one, and how well unequal devices share a kernel."""

import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.plain import Plain
from benchmarks.suite import GRAPHS, SIZES, params
from benchmarks.workload import Workload, bundled, median_seconds
from runtime import Runtime, cache
from runtime.host import usable_cores
from runtime.job.model import Job
from runtime.jobrun.jobs import run_job


def first_runs(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Makespans of jobs, each in a new Runtime. The drivers have compiled everything before."""
    ratios = []
    for name, given in ({name: params(name, sizes[-1]) for name, sizes in SIZES.items()} | GRAPHS).items():
        with tempfile.TemporaryDirectory() as folder:
            job = _from_files(name, given, Path(folder))
            _makespan_s(job, forget=True)
            first_s, trained_s = _makespan_s(job, forget=True, runs=3), _makespan_s(job, forget=False)
        ratios.append(first_s / trained_s)
        yield f"{name}: first run {first_s * 1e3:.1f} ms, trained {trained_s * 1e3:.1f} ms: {ratios[-1]:.2f}x"
    yield f"first against trained: geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {max(ratios):.2f}x"


def _from_files(name: str, given: dict[str, int], folder: Path) -> Job:
    """Reading is quicker than generating again."""
    job, buffers = bundled(name, given), {}
    for key, array in Workload.load(name, given).arrays.items():
        buffers[key] = job.buffers[key]
        if not buffers[key].blank:
            np.save(folder / f"{key}.npy", array)
            buffers[key] = replace(buffers[key], contents=folder / f"{key}.npy")
    return replace(job, buffers=buffers)


def _makespan_s(job: Job, forget: bool, runs: int = 1) -> float:
    """Of the first of the runs."""
    if forget:
        (cache.folder() / "costs.sqlite").unlink(missing_ok=True)
    with Runtime() as fresh:
        makespans = [run_job(fresh, job).seconds["makespan"] for _ in range(runs)]
    return makespans[0]


def coexecution(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Speed together, over the sum of the speeds alone. Whole launches and chunks have the same local size."""
    cores = max(2, usable_cores() // 2)  # the rest are left to Python, and in case cores are hyperthreads
    parts, side = f"cpu:{cores - max(1, cores // 4)}+{max(1, cores // 4)}", 256 * round(4 * cores**0.5)
    cases = {
        "nbody": ({"n": 8 * side}, (32,)),
        "matmul": ({"n": 1024, "m": 128 * cores}, (16, 16)),
        "mandelbrot": ({"n": side}, (256, 1)),
    }
    with Runtime("eft", devices=parts) as eft, Runtime("dynamic", devices=parts) as dynamic:
        for name, (given, local) in cases.items():
            workload = Workload.load(name, given)
            workload.steps = [replace(step, local=local) for step in workload.steps]
            runs = {device.id: workload.tandem(eft, device=device.id) for device in eft.devices}
            runs |= {"eft": workload.tandem(eft), "dynamic": workload.tandem(dynamic)}
            workload.check(runs, {})
            seconds = median_seconds(runs, rounds=5, each=1)
            speed = 1 / seconds["cpu0"] + 1 / seconds["cpu1"]
            shares = ", ".join(f"{select} {1 / seconds[select] / speed:.2f}" for select in ("eft", "dynamic"))
            alone = f"alone {seconds['cpu0'] * 1e3:.0f} and {seconds['cpu1'] * 1e3:.0f} ms"
            yield f"{name}, {parts}: {alone}; {shares}; side by side {_side_by_side(eft, workload) / speed:.2f}"


def _side_by_side(rt: Runtime, workload: Workload) -> float:
    """The sum of the speeds while both devices run whole launches of their own: what the hardware allows."""
    (step,), tasks = workload.steps, []
    kernel, arrays = rt.kernel(step.source, step.name), {device.id: workload.copies() for device in rt.devices}
    for device in ("cpu1", "cpu0", "cpu0", "cpu0"):
        tasks.append(kernel(step.size, step.local, *workload.arguments(step, arrays[device]), device=device))
    rt.wait()
    times = [task.history[0].phases["kernel"].busy_s for task in tasks]
    return 1 / times[0] + 1 / statistics.median(times[1:])
