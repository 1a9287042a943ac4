"""A sweep on Dask workers of one core each, on this machine."""

import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from benchmarks.plain import Plain
from benchmarks.workload import KERNELS, seconds_of
from runtime import Cluster, Runtime

_JOB, _PART_S, _PARTS = KERNELS / "nbody.json", 0.1, 16  # the last for each two workers


def _confine(core: int) -> None:
    """Before the worker has loaded a driver."""
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})
    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = "1"


@contextmanager
def _workers(count: int) -> Iterator[Cluster]:
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=count, **options) as local, Client(local) as client:
        for address, core in zip(client.nthreads(), sorted(os.sched_getaffinity(0), reverse=True), strict=False):
            client.run(_confine, core, workers=[address])
        yield Cluster(client, devices="cpu", tuning=False)


def _sweep_s(cluster: Cluster, n: int, parts: int) -> float:
    """The whole call, from the job's file to every output in the client's memory."""
    times = [seconds_of(lambda: cluster.sweep(_JOB, {"n": [n] * parts})) for _ in range(4)]
    return statistics.median(times[1:])


def clusters(rt: Runtime, plain: dict[str, Plain]) -> Iterator[str]:
    with _workers(1) as cluster:
        n = 1024
        while (part_s := min(cluster.run(_JOB, {"n": n}).summary.parts[0].end_s for _ in range(3))) < _PART_S:
            n = 256 * -int(-n / 256 * min(2, (_PART_S / part_s) ** 0.5))
        each_s = _sweep_s(cluster, n, _PARTS) / _PARTS
    yield f"cluster, 1 worker: parts of {part_s * 1e3:.0f} ms take {each_s * 1e3:.0f} ms each"
    cores = len(os.sched_getaffinity(0))
    for count in (count for count in (2, 4, 12) if count <= cores):
        with _workers(count) as cluster:
            parts = _PARTS * count // 2
            speed, rate = parts * each_s / _sweep_s(cluster, n, parts), 200 / _sweep_s(cluster, 256, 200)
        yield f"cluster, {count} workers: {speed:.2f}x on {parts} parts; {rate:.0f} tiny parts a second"
