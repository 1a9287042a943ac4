"""What reading a kernel costs, once and at each launch."""

import statistics
import time
import timeit
from collections.abc import Iterator
from functools import partial

from benchmarks.plain import Plain
from benchmarks.workload import KERNELS, Workload
from runtime import Runtime
from runtime.access.source import load_source
from runtime.plan.stages import plan_stages


def analysis(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    start = time.perf_counter()
    from runtime.access.reader import read

    read(load_source(""), "", {})
    loading = time.perf_counter() - start
    cold, repeated, device = [], [], rt.hardware[0]
    for path in sorted(KERNELS.glob("*.json")):
        workload = Workload.load(path.stem, {})
        for step in workload.steps[:8]:
            args = workload.arguments(step, workload.arrays)
            bind = partial(rt.kernel(step.source, step.name).request, step.size, step.local, args, None, None, None)

            def plan(bind: partial = bind) -> None:  # type: ignore[type-arg]
                launch = bind().launch
                plan_stages(launch.layout, launch.layout.grid.whole, device.limits(launch))

            cold.append(
                timeit.timeit(partial(read, load_source(step.source), step.name, {}), number=1)
                + timeit.timeit(plan, number=1)
            )
            repeated.append(timeit.timeit(plan, number=200) / 200)
    yield f"analysis, loading the parser: {loading * 1e3:.0f} ms"
    yield f"analysis, cold: median {statistics.median(cold) * 1e3:.1f} ms, worst {max(cold) * 1e3:.1f} ms"
    yield f"analysis, repeated: median {statistics.median(repeated) * 1e6:.0f} us, worst {max(repeated) * 1e6:.0f} us"
