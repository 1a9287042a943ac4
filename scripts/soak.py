"""One Runtime under every kind of work, with a device failing now and then. Its memory must stay level."""

import argparse
import contextlib
import ctypes
import gc
import itertools
import logging
import statistics
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from runtime import Dropped, Runtime
from runtime.job import load_job
from runtime.jobrun.jobs import run_job

_KERNELS = Path(__file__).parents[1] / "kernels"
_THIRD = 10  # samples; the bounded pools and caches fill during the first
_MOST_GROWTH = 0.03  # from the second's median to the last's


def one_round(rt: Runtime, turn: int) -> None:
    saxpy, n = rt.kernel(_KERNELS / "saxpy.cl", "saxpy"), 256 * (1 + turn % 40) ** 2
    x, y, kept = np.ones(n, np.float32), np.zeros(n, np.float32), rt.zeros(n)
    with rt.record() as steps:
        saxpy(n, None, x, kept, 1, n)
    steps.replay(49)
    saxpy(n, None, kept, y, 1, n, partition=turn % 11).result()
    saxpy(n, None, x, y[: n // 2], 0, n // 2, device="gpu").result()
    with contextlib.suppress(Dropped):
        saxpy(n, None, x, y, 0, n, deadline=1e-9 if turn % 2 else 10).result()
    full = mock.patch.object(rt.hardware[0].resources.buffers, "take", side_effect=MemoryError("injected"))
    with full if turn % 5 == 0 else contextlib.nullcontext():
        saxpy(n, None, x, y, 1, n, partition=10).result()
    rt.hardware[0].health.retired = ""
    if not (y == 51).all():
        raise SystemExit(f"round {turn} is wrong")
    run_job(rt, load_job(_KERNELS / ("atax.json", "heat.json")[turn % 2], {"n": str(16 + 8 * (turn % 3))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds, process, turns, sizes = parser.parse_args().seconds, psutil.Process(), itertools.count(), []
    logging.getLogger("tandem").disabled = True
    with Runtime("eft", standin_gpu=True) as eft, Runtime("lookahead", standin_gpu=True) as lookahead:
        for _ in range(3 * _THIRD):
            until_s = time.perf_counter() + seconds / (3 * _THIRD)
            while time.perf_counter() < until_s:
                one_round(eft, turn := next(turns))
                one_round(lookahead, turn)
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # what glibc keeps of freed memory swings by tens of MiB
            sizes.append(process.memory_info().rss)
            counts = f"{len(gc.get_objects()):,} objects, {threading.active_count()} threads, {process.num_fds()} files"
            print(f"{turn:,} rounds: {sizes[-1] >> 20} MiB, {counts}", flush=True)
    growth = statistics.median(sizes[-_THIRD:]) / statistics.median(sizes[_THIRD:-_THIRD]) - 1
    print(f"growth: {growth:+.1%}")
    raise SystemExit(growth > _MOST_GROWTH)


if __name__ == "__main__":
    main()
