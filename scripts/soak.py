"""One Runtime under every kind of work, with a device failing now and then. Its memory must stay level."""

import argparse
import contextlib
import ctypes
import gc
import itertools
import logging
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from runtime import Dropped, Runtime
from runtime.api.jobs import run_job
from runtime.job import load_job

_KERNELS = Path(__file__).parents[1] / "kernels"
_SAMPLES, _MOST_GROWTH = 10, 0.03  # the growth is over the second half, once the bounded caches have filled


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
        for _ in range(_SAMPLES):
            until_s = time.perf_counter() + seconds / _SAMPLES
            while time.perf_counter() < until_s:
                one_round(eft, turn := next(turns))
                one_round(lookahead, turn)
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # what glibc keeps of freed memory swings by tens of MiB
            sizes.append(process.memory_info().rss)
            counts = f"{len(gc.get_objects()):,} objects, {threading.active_count()} threads, {process.num_fds()} files"
            print(f"{turn:,} rounds: {sizes[-1] >> 20} MiB, {counts}", flush=True)
    if (growth := sizes[-1] / max(sizes[: _SAMPLES // 2]) - 1) > _MOST_GROWTH:
        raise SystemExit(f"memory grew by {growth:.0%}")


if __name__ == "__main__":
    main()
