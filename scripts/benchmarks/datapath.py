"""One kernel on one device: what the data path gains, and what it costs in memory and bytes."""

import math
import threading
from collections.abc import Iterator

import psutil

from benchmarks.plain import Plain
from benchmarks.workload import MIB, Run, Workload, median_seconds, versus
from runtime import Runtime

_FLOATS = 64 * MIB  # 256 MiB


def streaming(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    for name in ("saxpy", "options"):
        workload = Workload.load(name, {"n": _FLOATS})
        for kind, baseline in plain.items():
            if (name, kind) == ("options", "cpu"):
                continue
            own = workload.copies()
            runs = {"plain": baseline.prepare(workload, own, rt).run, "tandem": workload.tandem(rt, device=kind)}
            workload.check(runs, {"plain": own})
            yield f"{name}, 256 MiB, {kind}: {versus(median_seconds(runs, rounds=10))}"
    if "gpu" in plain:
        workload = Workload.load("options", {"n": _FLOATS}, rt.empty)
        run = workload.tandem(rt, device="gpu")
        workload.check({"plain": plain["gpu"].prepare(workload, workload.arrays, rt).run, "tandem": run}, {})
        seconds = median_seconds({"bus": plain["gpu"].bus(512 * MIB, 256 * MIB), "tandem": run}, rounds=5)
        yield f"options, 256 MiB, gpu, rt.empty: {versus(seconds)}"


def staging(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """A new Runtime, whose context is opened by a tiny run first so that the driver's own memory is left out."""
    if "gpu" in plain:
        with Runtime() as fresh:
            Workload.load("saxpy", {"n": 1024}).tandem(fresh, device="gpu")()
            run = Workload.load("saxpy", {"n": 4 * _FLOATS}).tandem(fresh, device="gpu")
            yield f"saxpy, 1 GiB, gpu: {_peak_growth(run) / MIB:.0f} MiB of host memory beyond the arrays"


def _peak_growth(run: Run) -> int:
    process = psutil.Process()
    before = peak = process.memory_info().rss
    thread = threading.Thread(target=run)
    thread.start()
    while thread.is_alive():
        thread.join(0.001)
        peak = max(peak, process.memory_info().rss)
    return peak - before


def traffic(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """What a GPU must move: its share of the output, and of the inputs with one halo."""
    cases = (("saxpy", _FLOATS, 2, 0), ("convolution", 8192, 1, 2 * 8192), ("stencil", 400, 1, 400 * 400))
    with Runtime("baseline", standin_gpu="gpu" not in plain) as splitting:
        for name, n, inputs, halo in cases:
            seen = len(splitting.history)
            Workload.load(name, {"n": n}).tandem(splitting, partition=7)()
            records = [record for record in splitting.history[seen:] if record.device.startswith("gpu")]
            must = 4 * ((inputs + 1) * sum(math.prod(record.size) for record in records) + halo)
            moved = sum(record.bytes_in + record.bytes_out for record in records)
            yield f"{name}, class 7: moved {moved / must:.3f}x the bytes it must, in {len(records)} chunks"
