"""Jobs through the command line, each run in a new process with warm caches."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from benchmarks.workload import KERNELS


def selectors(job: Sequence[str]) -> Iterator[str]:
    for name in ("eft", "dynamic", "lookahead"):
        makespans, walls = [], []
        for _ in range(4):
            start = time.perf_counter()
            command = [sys.executable, "-m", "runtime.run", "--json", "--select", name, *job]
            output = subprocess.run(command, cwd=KERNELS.parent, stdout=subprocess.PIPE, check=True).stdout
            walls.append(time.perf_counter() - start)
            makespans.append(json.loads(output)["makespan_s"])
        makespan, wall = (statistics.median(times[1:]) for times in (makespans, walls))
        yield f"{job[0].rpartition('/')[2]}, {name}: makespan {makespan * 1e3:.0f} ms, whole process {wall:.2f} s"
