"""What is stored outlasts kills, full disks and other processes; and a cache that is of no use costs only time."""

import contextlib
import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys

import numpy as np
import pytest

from runtime import InputError, Runtime, host
from runtime.tune import results
from tests.conftest import ROOT

JOB = ("example:saxpy", "--set", "n=4096", "--devices", "cpu")


def python(*argv, env=None, wait=True, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, *map(str, argv)], env=environment | (env or {}), **pipes, **options)
    return (process.communicate(timeout=100)[1], process.returncode) if wait else process


def test_a_full_disk_leaves_every_earlier_output(tandem, write, tmp_path):
    write("k.cl", "__kernel void k(__global int *small, __global int *large, int v) { small[0] = large[0] = v; }")
    buffers = {"small": {"dtype": "int", "shape": 1}, "large": {"dtype": "int", "shape": 1 << 24}}
    step = {"name": "k", "src": "k.cl", "global": 1, "args": ["small", "large", "v"]}
    command = (
        "run",
        write("job.json", {"params": {"v": 1}, "buffers": buffers, "kernels": [step]}),
        "--out",
        tmp_path / "o",
    )
    assert tandem(*command).status == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 25, limits[1]))
    try:
        result = tandem(*command, "--set", "v=2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 1 and f"cannot write {tmp_path / 'o/large.npy'}" in result.err
    assert {path.name: np.load(path)[0] for path in (tmp_path / "o").iterdir()} == {"small.npy": 1, "large.npy": 1}


WRITER = """
import sys, pathlib, numpy as np
from runtime.cli.run import _save
from runtime.measure import store
from runtime.measure.curve import Curve, Prior, Sample
from runtime.measure.guess import Size
from runtime.tune import results
folder, name, turns = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
for turn in range(turns):
    _save(folder, {"y": np.full(1 << 16, turn)})
    results.add(folder / "tuned.json", [results.Result("k", "s", "d", "v", f"{name} {turn}", (1,), 1)])
    (curve := Curve(Prior(lambda _: 1))).observe(Sample(Size(1), False, 1), Size(1))
    store.save(folder / "costs.sqlite", {f"{name} {turn}": curve})
    print(f"{name} {turn}", flush=True)
"""


def stored(folder):
    assert len(set(np.load(folder / "y.npy"))) == 1
    with contextlib.closing(sqlite3.connect(folder / "costs.sqlite")) as database:
        timed = {curve for (curve,) in database.execute("SELECT curve FROM samples")}
    return timed & {result.launch for result in results.read(folder / "tuned.json")}


def test_a_kill_at_any_moment_loses_nothing_stored_before(tmp_path):
    for round in range(6):
        writer = python("-c", WRITER, tmp_path, round, 10**6, wait=False)
        done = {writer.stdout.readline().strip() for _ in range(3)}
        with contextlib.suppress(subprocess.TimeoutExpired):
            writer.wait(0.0013 * round)
        writer.send_signal(signal.SIGKILL)
        assert done | set(writer.communicate()[0].splitlines()) <= stored(tmp_path)


def test_eight_writers_at_once(tmp_path):
    writers = [python("-c", WRITER, tmp_path, name, 10, wait=False) for name in range(8)]
    done = {line for writer in writers for line in writer.communicate()[0].splitlines()}
    assert len(done) == 80 and done == stored(tmp_path)


def test_eight_runs_at_once_from_an_empty_cache(tandem, tmp_path):
    command, cache = ("-m", "runtime.run", *JOB, "--out", "o", "--profile"), {"TANDEM_CACHE_DIR": str(tmp_path / "c")}
    runs = [python(*command, env=cache, cwd=tmp_path, wait=False) for _ in range(8)]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [("", 0)] * 8
    dumps = [json.loads(path.read_text()) for path in tmp_path.glob("profiling/dumps/*.json")]
    assert tandem("run", *JOB, "--out", tmp_path / "alone").status == 0 and len(dumps) == 8
    assert np.array_equal(np.load(tmp_path / "o/y.npy"), np.load(tmp_path / "alone/y.npy"))


def test_caches_that_cannot_be_written(write):
    """A file where a folder should be stops even root."""
    blocked = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TANDEM_CACHE_DIR"), str(write("file", "") / "cache"))
    assert python("-m", "runtime.run", *JOB, "--verify", env=blocked) == ("", 0)


def test_a_damaged_cache(tandem, tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    assert tandem("run", *JOB).status == 0
    for damage in (lambda data: data[: len(data) // 2], lambda data: data[:40] + bytes(reversed(data[40:]))):
        for path in (files := [path for path in tmp_path.rglob("*") if path.is_file()]):
            path.write_bytes(damage(path.read_bytes()))
        assert len(files) > 2 and tandem("run", *JOB, "--verify", "--json").json["verified"]


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/pod/box", "pod", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/unseen", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_job_past_the_containers_memory_is_refused(tandem, write, tmp_path, monkeypatch, line, folder, files):
    write("pod/box/memory.max", "max\n"), write(f"{folder}/memory.stat", f"anon 5\n{files[2]} 100000000\n")
    write(f"{folder}/{files[0]}", "500000000\n"), write(f"{folder}/{files[1]}", "300000000\n")
    host.total_memory()
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", write("membership", f"1:cpu:/\n{line}\n"))
    result = tandem("run", "example:saxpy", "--set", "n=50000000")
    assert result.status == 2 and "need 400,000,000 bytes" in result.err
    assert "300,000,000 are free within the container's limit of 500,000,000" in result.err
    with Runtime() as rt, pytest.raises(InputError, match="container's limit"):
        rt.zeros(10**8)
