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
from runtime.api.jobs import run_job
from runtime.devices.discovery import usable_cores
from runtime.job.model import Job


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
    """Speed together, over the sum of the speeds alone."""
    cores = usable_cores()
    parts = f"cpu:{cores - max(1, cores // 4)}+{max(1, cores // 4)}"
    scale = (cores / 16) ** 0.5
    cases = {
        "nbody": {"n": int(49152 * scale)},
        "matmul": {"n": 1024, "m": 256 * cores},
        "mandelbrot": {"n": int(6144 * scale)},
    }
    with Runtime("eft", devices=parts) as eft, Runtime("dynamic", devices=parts) as dynamic:
        for name, given in cases.items():
            workload = Workload.load(name, given)
            runs = {device.id: workload.tandem(eft, device=device.id) for device in eft.devices}
            runs |= {"eft": workload.tandem(eft), "dynamic": workload.tandem(dynamic)}
            workload.check(runs, {})
            seconds = median_seconds(runs, rounds=3, each=1)
            ideal_s = 1 / (1 / seconds["cpu0"] + 1 / seconds["cpu1"])
            alone = f"alone {seconds['cpu0'] * 1e3:.0f} and {seconds['cpu1'] * 1e3:.0f} ms"
            yield f"{name}, {parts}: {alone}; " + ", ".join(
                f"{s} {ideal_s / seconds[s]:.3f}" for s in ("eft", "dynamic")
            )
