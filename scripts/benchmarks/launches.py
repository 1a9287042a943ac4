"""What a launch costs, in long chains of kernels that do almost nothing."""

import gc
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.plain import Plain, cl
from benchmarks.workload import MIB, Run, median_seconds, seconds_of
from runtime import Runtime

_SOURCE = """
__kernel void count(__global int *x, int by) { x[get_global_id(0)] += by; }
__kernel void sweep(__global int *x, int row) { x[row * 64 + get_global_id(0)] += 1; }
__kernel void next(__global const int *x, __global int *y) { y[get_global_id(0)] = x[get_global_id(0)] + 1; }"""
_SIZE, _CHAIN, _STEPS = (64,), 5000, 50


def chain(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    baseline = next(iter(plain.values()))
    bare = cl.Kernel(cl.Program(baseline.context, _SOURCE).build(), "count")
    buffer = cl.Buffer(baseline.context, cl.mem_flags.READ_WRITE, 256)
    bare.set_args(buffer, np.int32(1))
    count, sweep = rt.kernel(_SOURCE, "count"), rt.kernel(_SOURCE, "sweep")
    resident, ordinary, rows = rt.zeros(64, np.int32), np.zeros(64, np.int32), rt.zeros((_CHAIN, 64), np.int32)

    def enqueue() -> None:
        queue, launch = baseline.queue, cl.enqueue_nd_range_kernel
        for _ in range(_CHAIN):
            launch(queue, bare, _SIZE, None)
        queue.finish()

    def one_by_one(array: object) -> None:
        for _ in range(_CHAIN):
            count(_SIZE, None, array, 1)
        rt.wait()

    def sweeping() -> None:
        for row in range(_CHAIN):
            sweep(_SIZE, None, rows, row)
        rt.wait()

    def replay() -> None:
        recording.replay()
        rt.wait()

    with rt.record() as recording:
        one_by_one(resident)
    runs: dict[str, Run] = {
        "bare enqueue": enqueue,
        "rt.array": partial(one_by_one, resident),
        "NumPy array": partial(one_by_one, ordinary),
        "replayed": replay,
    }
    seconds = median_seconds(runs, rounds=7, each=1) | median_seconds({"a new row each time": sweeping}, 3, 1)
    if set(resident.numpy()) != {15 * _CHAIN} or set(ordinary) != {7 * _CHAIN} or set(rows.numpy().flat) != {3}:
        raise SystemExit("a chain is wrong")
    yield f"chain of {_CHAIN}, us a launch: " + ", ".join(f"{k} {s / _CHAIN * 1e6:.1f}" for k, s in seconds.items())


def views(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """What it costs to be given a row of a larger array, which cannot be locked, in place of an array of its own."""
    kernel = rt.kernel(_SOURCE, "next")

    def waited(x: NDArray[Any], y: NDArray[Any]) -> None:
        for _ in range(_STEPS):
            kernel(x.shape, None, x, y).result()

    def repeated(x: NDArray[Any], y: NDArray[Any]) -> None:
        for _ in range(_STEPS):
            kernel(x.shape, None, x, y)
        rt.wait()

    def in_turn(x: NDArray[Any], y: NDArray[Any]) -> None:
        for _ in range(_STEPS // 2):
            kernel(x.shape, None, x, y), kernel(x.shape, None, y, x)
        rt.wait()

    for size in (1 << 10, 1 << 18, 1 << 22):
        own, two, three = [np.ones(size, np.int32) for _ in range(2)], *(np.ones((n, size), np.int32) for n in (2, 3))
        for label, loop, cases in (
            ("waited for", waited, {"a row": (three[0], own[1])}),
            ("the same input again", repeated, {"a row": (three[0], own[1])}),
            ("each reads the last one's result", in_turn, {"2 rows of 2": two, "2 rows of 3": three[:2]}),
        ):
            runs = {name: partial(loop, *arrays) for name, arrays in ({"arrays": own} | cases).items()}
            seconds = median_seconds(runs, rounds=3, each=4)
            figures = ", ".join(f"{name} {each / _STEPS * 1e6:.0f}" for name, each in seconds.items())
            yield f"{4 * size // 1024} KiB, {label}, us a launch: {figures}"


def calls(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """The API's other calls, beside NumPy's copy of as many bytes."""
    seconds = median_seconds({"Runtime()": lambda: Runtime().close(), "kernel": lambda: rt.kernel(_SOURCE, "count")})
    yield "ms: " + ", ".join(f"{label} {each * 1e3:.3f}" for label, each in seconds.items())
    for size in (1000, 60_000_011, 600_000_011):
        yield f"{4 * size:,} bytes, ms: " + ", ".join(f"{k} {s * 1e3:.3f}" for k, s in _array_calls(rt, size).items())


def _array_calls(rt: Runtime, size: int) -> dict[str, float]:
    count, kept = rt.kernel(_SOURCE, "count"), rt.array(ordinary := np.ones(size, np.int32))
    count(size, None, kept, 1, device=rt.devices[0].id).result()
    runs: dict[str, Run] = {
        "NumPy's copy": ordinary.copy,
        "array": partial(rt.array, ordinary),
        "zeros": partial(rt.zeros, size),
        "empty": partial(rt.empty, size),
        "numpy()": kept.numpy,
        "numpy(out)": partial(kept.numpy, ordinary),
        "a launch with a deadline": lambda: count(size, None, kept, 1, deadline=60).result(),
    }
    return median_seconds(runs, rounds=1, each=3 if size > 10**6 else 30)


def scaling(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    """`dynamic` lets no placement stand, so it sees every launch."""
    for label, select in (("reused", "eft"), ("each decided", "dynamic")):
        with Runtime(select) as fresh:
            arrays = [fresh.zeros(64, np.int32) for _ in range(8)]
            count, figures = fresh.kernel(_SOURCE, "count"), []

            def run(tasks: int, count=count, arrays=arrays, fresh=fresh) -> None:  # type: ignore[no-untyped-def]
                for index in range(tasks):
                    count(_SIZE, None, arrays[index % 8], 1)
                fresh.wait()

            for tasks in (12_000, 12_000, 100_000, 12_000) if select == "eft" else (12_000, 100_000):
                seconds = seconds_of(partial(run, tasks))
                gc.collect()
                memory = psutil.Process().memory_info().rss / MIB
                figures.append(f"{tasks:,} at {seconds / tasks * 1e6:.0f} us, then {memory:.0f} MiB")
        yield f"tasks, {label}: {'; '.join(figures)}"
