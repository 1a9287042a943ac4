"""On a real LocalCluster of two processes, bound to loopback."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, wait

from runtime import Cluster, InputError, RunError
from tests.conftest import ROOT

SOURCE = """
#include "step size.h"
__kernel void scale(__global const int *x, __global int *y, int by) { y[get_global_id(0)] = x[get_global_id(0)] * by; }
__kernel void add(__global int *y) { y[get_global_id(0)] += STEP; }
__kernel void slow(__global uint *y, int rounds) { for (int i = 0; i < rounds; i++) y[0] = y[0] * y[0] + 3; y[1]++; }
__kernel void endless(volatile __global int *y) { while (!y[0]) {} }
__kernel void wild(__global int *y) { y[(long)(y[0] + 1) << 44] = 1; }"""
X = np.arange(300_000, dtype=np.int32)  # large enough to be sent once for all parts


@pytest.fixture(scope="module")
def client(private_cache):
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


def step(name, *args, size=X.size):
    return {"name": name, "src": "k.cl", "global": size, "args": list(args)}


@pytest.fixture
def job(write, tmp_path):
    """Two chains that share only an input."""
    write("job/k.cl", SOURCE), write("job/step size.h", "#define STEP 5")
    np.save(tmp_path / "job/x.npy", X)
    loop = {"repeat": 3, "index": "i", "kernels": [step("add", "b", size="300000 + 0 * i")], "save": {"buffers": ["b"]}}
    buffers = {"x": {"file": "x.npy"}} | {name: {"dtype": "int", "shape": X.size} for name in "ab"}
    steps = [step("scale", "x", "a", "by"), step("scale", "x", "b", 3), step("add", "a"), loop]
    return write("job/job.json", {"params": {"by": 2}, "buffers": buffers, "kernels": steps})


def test_parts_run_on_the_workers_and_their_histories_merge(tandem, client, job, tmp_path):
    out, options = tmp_path / "out", ["--verify", "--explain", "--json", "--report", tmp_path / "page.html"]
    summary = tandem("run", job, "--cluster", client.scheduler.address, "--out", out, *options).json
    assert np.array_equal(np.load(out / "a.npy"), 2 * X + 5) and np.array_equal(np.load(out / "b.npy"), 3 * X + 15)
    assert np.array_equal(np.load(out / "b@000002.npy"), 3 * X + 10)
    assert [part["tasks"] for part in summary["parts"]] == [[0, 2], [1, 3]] and summary["verified"]
    assert {(row["task"], row["kernel"]) for row in summary["history"]} == set(enumerate(["scale"] * 2 + ["add"] * 2))
    assert {row["device"] for row in summary["history"]} <= {device["id"] for device in summary["devices"]}
    assert {each["task"] for each in summary["explain"]} == {0, 1, 2, 3} and "@w0" in (
        tmp_path / "page.html"
    ).read_text()


def test_raw_bytes_and_archives_travel(tandem, client, job, write, tmp_path):
    X.tofile(tmp_path / "job/x.bin"), np.savez(tmp_path / "job/x.npz", X)
    raw = {"file": "x.bin", "dtype": "int"}
    buffers = {"a": raw | {"shape": X.size}, "b": raw | {"shape": [2, X.size // 2]}, "c": {"file": "x.npz"}}
    path = write("job/raw.json", {"buffers": buffers, "kernels": [step("add", name) for name in buffers]})
    assert tandem("run", path, "--cluster", client.scheduler.address, "--out", tmp_path / "out").status == 0
    assert all(np.array_equal(np.load(tmp_path / f"out/{name}.npy").ravel(), X + 5) for name in buffers)


def test_sources_and_data_travel(client, job, monkeypatch):
    """The files are gone before any worker could look for them."""
    start, moved = client.map, job.parent.with_name("elsewhere")

    def hiding(*args, **options):
        shutil.move(job.parent, moved)
        try:
            wait(futures := start(*args, **options))
        finally:
            shutil.move(moved, job.parent)
        return futures

    monkeypatch.setattr(client, "map", hiding)
    assert np.array_equal(Cluster(client).run(job, {"by": 7}).outputs["a"], 7 * X + 5)


def runtimes():
    from runtime.cluster import worker

    return [id(each) for each in worker._kept.values()]


def test_a_sweep_uses_both_workers_and_each_keeps_its_runtime(client, job):
    cluster = Cluster(client)
    points, outputs, summary = cluster.sweep(job, {"by": range(8)}, inputs={"x": X[::-1]})
    assert points == [{"by": by} for by in range(8)] and len({part.worker for part in summary.parts}) == 2
    assert all(np.array_equal(each["a"], by * X[::-1] + 5) for by, each in enumerate(outputs))
    before = client.run(runtimes)
    cluster.sweep(job, {"by": range(4)})
    assert client.run(runtimes) == before and all(len(own) == 1 for own in before.values())


@pytest.mark.parametrize("spread", [False, True])
def test_a_sweep_from_the_command_line(tandem, client, job, tmp_path, spread, write):
    selector = write("mine.py", "from schedulers.baseline import baseline\ndef mine(view): return baseline(view)")
    options = ["--cluster", client.scheduler.address] * spread + ["--select", f"{selector}:mine", "--verify"]
    result = tandem("run", job, "--sweep", "by=1,max(2, 4)", "--out", tmp_path, *options)
    assert result.status == 0 and "by=max(2, 4)" in result.out
    for by, folder in ((1, "by=1"), (4, "by=max_2__4_")):
        assert np.array_equal(np.load(tmp_path / folder / "a.npy"), by * X + 5)


def test_bad_input_is_refused_as_on_one_machine(client, job, write):
    cluster = Cluster(client)
    with pytest.raises(InputError, match=r"job.json: kernels\[0\] \(scale\): argument 2 \(by\)"):
        cluster.run(job, {"by": 0.5})
    with pytest.raises(InputError, match="input x is float64"):
        cluster.run(job, inputs={"x": X / 2})
    with pytest.raises(InputError, match="no option device"):
        Cluster(client, device="cpu")


@pytest.mark.parametrize("spread", [False, True])
def test_a_bad_point_is_named_before_any_runs(tandem, client, job, tmp_path, spread):
    options = ["--cluster", client.scheduler.address] * spread
    result = tandem("run", job, "--sweep", "by=1,2.5", "--out", tmp_path / "out", *options)
    assert result.status == 2 and "job.json with by=2.5: " in result.err and not list((tmp_path / "out").iterdir())


def test_a_loop_may_have_no_iterations(client):
    _, outputs, _ = Cluster(client).sweep(ROOT / "kernels/heat.json", {"steps": np.arange(2)}, {"n": 8})
    assert outputs[0]["u"].any() and not np.array_equal(outputs[0]["u"], outputs[1]["u"])


def test_a_timeout_names_the_part_and_frees_its_worker(client, job, write):
    buffers = {name: {"dtype": "int", "shape": 1} for name in "xy"}
    kernels = [step("add", "x", size=1), step("endless", "y", size=1) | {"device": "cpu"}]
    path, before = write("job/spin.json", {"buffers": buffers, "kernels": kernels}), client.run(os.getpid)
    command = [sys.executable, "-m", "runtime.run", path, "--cluster", client.scheduler.address, "--timeout", "8"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "endless on the cluster" in result.stderr
    for _ in range(600):
        if not all(map(psutil.pid_exists, before.values())):
            break
        time.sleep(0.1)
    assert not all(map(psutil.pid_exists, before.values()))
    assert np.array_equal(Cluster(client).run(job).outputs["a"], 2 * X + 5)
    client.wait_for_workers(2)


def is_busy():
    from runtime.cluster import worker
    from runtime.execute import lifetime

    return os.getpid() * any(lifetime.salvage(rt.session) for rt in worker._kept.values())


def test_a_killed_workers_part_is_done_again(client, job, write):
    kernels = [step("slow", "y", "rounds", size=1) | {"device": "cpu"}, step("scale", "x", "a", 1)]
    buffers = {"y": {"dtype": "uint", "shape": 2}, "x": {"file": "x.npy"}, "a": {"dtype": "int", "shape": X.size}}
    slow = write("job/slow.json", {"params": {"rounds": 1}, "buffers": buffers, "kernels": kernels})
    with ThreadPoolExecutor() as pool:
        sweep = pool.submit(Cluster(client).sweep, slow, {"rounds": [10**9, 10**9 + 1]})
        while not (busy := max(client.run(is_busy).values())):
            assert not sweep.done()
            time.sleep(0.01)
        os.kill(busy, signal.SIGKILL)
        assert all(each["y"][1] == 1 and np.array_equal(each["a"], X) for each in sweep.result().outputs)
    client.wait_for_workers(2)


def test_a_kernel_that_crashes_its_workers_is_named(client, job, write):
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0))
    kernels = [step("wild", "y", size=1) | {"device": "cpu"}]
    with pytest.raises(RunError, match="kernel wild died"):
        Cluster(client).run(
            write("job/wild.json", {"buffers": {"y": {"dtype": "int", "shape": 1}}, "kernels": kernels})
        )
