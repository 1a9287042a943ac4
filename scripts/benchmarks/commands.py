"""Jobs through the command line, each run in a new process with warm caches."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.plain import Plain
from benchmarks.workload import KERNELS, median_seconds, seconds_of
from runtime import Runtime

_MINIMAL = """
import numpy as np, pyopencl as cl
device = next(p for p in cl.get_platforms() if p.version == {version!r}).get_devices()[0]
context = cl.Context([device])
queue = cl.CommandQueue(context)
program = cl.Program(context, open("kernels/saxpy.cl").read()).build()
x, y = np.random.default_rng(0).random((2, 1024), np.float32)
a, b = (cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=each) for each in (x, y))
program.saxpy(queue, (1024,), None, a, b, np.float32(2), np.int32(1024))
cl.enqueue_copy(queue, y, b)
"""
_COMMANDS = """
devices
schema
init kernels/matmul.cl -o first.json
run first.json --verify
run kernels.json
run example:options --set n=67000001
run example:options --set n=671000017
run example:options --set n=67000001 --out out --verify
run example:heat --set n=40 --set steps=100000
run 100-entries.json
run 10000-entries.json
run example:saxpy --sweep n=1000,30000,900000,27000000
profile example:atax
report
tune example:convolution --budget 5
pipeline run example:cnn --frames 2000
simulate
serve --simulate --requests 30
"""


def startup(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Whole processes. Python keeps its bytecode, as it does for an installed package."""
    commands = {
        f"minimal script, {kind}": ["-c", _MINIMAL.format(version=each.device.platform.version)]
        for kind, each in plain.items()
    }
    commands |= {
        "run": ["-m", "runtime.run", "example:saxpy", "--set", "n=1024"],
        "--help": ["-m", "runtime.run", "--help"],
    }
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        start = partial(subprocess.run, cwd=KERNELS.parent, env=environment, capture_output=True, check=True)
        runs = {label: partial(start, [sys.executable, *command]) for label, command in commands.items()}
        median_seconds(runs, rounds=2, each=1)
        seconds = median_seconds(runs, rounds=7, each=1)
    ratio = seconds["run"] / min(each for label, each in seconds.items() if label.startswith("minimal"))
    yield f"start-up: {'; '.join(f'{label} {each * 1e3:.0f} ms' for label, each in seconds.items())}: {ratio:.2f}x"


def commands(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """Every command as a whole process. The quick ones are timed the second time, with warm caches."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": name}
        environment["PYTHONPATH"] = os.pathsep.join([str(KERNELS.parent), *sys.path])
        start = partial(subprocess.run, cwd=folder, env=environment, capture_output=True, check=True)
        start([sys.executable, "-m", "runtime", "examples", "."])
        for count in (100, 10_000):
            buffers = {f"y{each}": {"dtype": "float", "shape": 1000, "init": 1} for each in range(count // 10)}
            step = {"name": "saxpy", "src": "kernels/saxpy.cl", "global": 1000}
            steps = [step | {"args": ["y0", f"y{1 + each % (len(buffers) - 1)}", 2, 1000]} for each in range(count)]
            (folder / f"{count}-entries.json").write_text(json.dumps({"buffers": buffers, "kernels": steps}))
        for line in _COMMANDS.strip().splitlines():
            run = partial(start, [sys.executable, "-m", "runtime", *line.split()])
            if (seconds := seconds_of(run)) < 3 and not line.startswith(("init", "tune")):
                seconds = seconds_of(run)
            yield f"tandem {line}: {seconds:.2f} s"


def selectors(job: Sequence[str]) -> Iterator[str]:
    for name in ("eft", "dynamic", "lookahead"):
        makespans, walls = [], []
        for _ in range(10 if name == "eft" else 4):  # it goes on trying other devices for some runs
            start = time.perf_counter()
            command = [sys.executable, "-m", "runtime.run", "--json", "--select", name, *job]
            output = subprocess.run(command, cwd=KERNELS.parent, stdout=subprocess.PIPE, check=True).stdout
            walls.append(time.perf_counter() - start)
            makespans.append(json.loads(output)["makespan_s"])
        makespan, wall = (statistics.median(times[1:4]) for times in (makespans, walls))
        later = f"; runs 8 to 10: {statistics.median(makespans[7:]) * 1e3:.0f} ms" if makespans[7:] else ""
        yield f"{Path(job[0]).name}, {name}: makespan {makespan * 1e3:.0f} ms, whole process {wall:.2f} s{later}"
