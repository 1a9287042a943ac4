"""The commands, their options and what they print."""

import json
import math
import os
import pty
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from runtime.job import load_job
from tests.conftest import ROOT

MAIN = ROOT / "kernels.json"
SMALL = [f"--set={setting}" for setting in ("n=20000", "side=96", "cube=20", "count=300", "points_n=2000")]


def python(*argv, **options):
    return subprocess.run([sys.executable, *map(str, argv)], cwd=ROOT, capture_output=True, text=True, **options)


def test_the_main_job_as_the_readme_runs_it():
    result = python("-m", "runtime.run", "--select", "lookahead", "kernels.json")
    assert (result.returncode, result.stderr) == (0, "")
    assert "mandelbrot" in result.stdout and "makespan" in result.stdout


@pytest.mark.parametrize("selector", ["baseline", "lookahead", "adbias"])
def test_the_main_job_verifies_and_its_history_is_complete(tandem, selector):
    result = tandem("run", MAIN, *SMALL, "--select", selector, "--standin-gpu", "--verify", "--json")
    summary = result.json
    assert result.status == 0 and summary["verified"] and summary["selector"] == selector
    assert any(device["standin"] and device["kind"] == "gpu" for device in summary["devices"])
    done = Counter()
    for row in summary["history"]:
        done[row["task"]] += math.prod(row["size"])
        times = [row["phases"]["kernel"][end] for end in ("start_s", "end_s")]
        assert 0 <= row["start_s"] <= times[0] <= times[1] <= row["end_s"] <= summary["makespan_s"]
    steps = load_job(MAIN, dict(setting[6:].split("=") for setting in SMALL)).steps
    assert done == {task: math.prod(step.size) for task, step in enumerate(steps)}
    assert {step.partition for step in steps} == set(range(11))


def test_with_no_gpu_the_summary_says_so(tandem):
    summary = tandem("run", MAIN, *SMALL, "--devices", "cpu", "--json").json
    assert {row["device"] for row in summary["history"]} == {"cpu0"}
    assert "no GPU" in summary["notes"][0]


def test_reproducible_runs_place_alike(tandem):
    runs = [tandem("run", MAIN, *SMALL, "--standin-gpu", "--reproducible", "--json").json for _ in range(2)]
    first, second = (sorted((r["task"], r["device"], r["offset"], r["size"]) for r in run["history"]) for run in runs)
    assert first == second


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_a_kernel_spreads_over_sub_devices(tandem):
    summary = tandem(
        "run", "example:histogram", "--devices", "cpu:2", "--select", "baseline", "--verify", "--json"
    ).json
    assert summary["verified"] and sorted(row["device"] for row in summary["history"]) == ["cpu0", "cpu1"]


def test_profile_dumps_each_chunks_phases(tandem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert tandem("run", "example:saxpy", "--devices", "gpu", "--standin-gpu", "--profile").status == 0
    dumps = [json.loads(path.read_text()) for path in tmp_path.glob("profiling/dumps/*.json")]
    assert len(dumps) == 2 and dumps[0]["version"] == 1
    assert all(row[f"{phase}_s"] > 0 for row in dumps[0]["history"] for phase in ("write", "kernel", "read"))


def test_explain_gives_each_buffers_rung_region_and_reason(tandem, write):
    text = tandem("run", "example:covariance", "--set", "n=64", "--explain").out
    assert "means: proven ranges: writes [0, 128) (surely overwritten" in text
    assert "matrix: proven ranges: writes [0, 8192), [0, 128) x 64 every 256" in text
    scatter = one_kernel(write, "o[o[get_global_id(0)]] = 0;", size=2)
    assert (
        "o: merge: reads [0, 8); writes [0, 16) (the index of the write at k.cl:1"
        in tandem("run", scatter, "--explain").out
    )
    (explained,) = tandem("run", "example:histogram", "--explain", "--json").json["explain"]
    assert [buffer["rung"] for buffer in explained["buffers"]] == ["proven ranges", "combine"]


def one_kernel(write, body, buffer=(), size=1):
    write("k.cl", f"__kernel void k(__global long *o) {{ {body} }}")
    kernel = {"name": "k", "src": "k.cl", "global": [size], "args": ["o"], "partition": 10}
    return write("job.json", {"buffers": {"o": {"dtype": "int64", "shape": [2], **dict(buffer)}}, "kernels": [kernel]})


def test_verify_fails_on_a_difference_unless_the_buffer_allows_it(tandem, write):
    body = "o[1] = (long)o;"  # in place, an address differs from run to run
    options = ["--verify", "--devices", "cpu"]
    result = tandem("run", one_kernel(write, body), *options)
    assert result.status == 1 and "1 of 2 differ; o[1] is" in result.err
    assert tandem("run", one_kernel(write, body, {"tolerance": {"mismatches": 0.5}}), *options).status == 0


def test_json_is_all_that_goes_to_standard_output(write):
    result = python("-m", "runtime", "run", one_kernel(write, 'printf("hello\\n");'), "--json")
    assert json.loads(result.stdout)["history"] and "hello" in result.stderr


def test_a_long_run_shows_progress_at_a_terminal(write):
    slow = write("slow.py", "from schedulers import WakeAt\nfrom schedulers.baseline import baseline\nstart = []\n"
                 "def select(view):\n    start.append(view.now_s + 1)\n"
                 "    return baseline(view) if view.now_s >= start[0] else [WakeAt(start[0])]")  # fmt: skip
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "runtime.run", "example:saxpy", "--select", f"{slow}:select"]
    subprocess.run(
        command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True
    )
    assert b"running" in os.read(ours, 1 << 16)


SELECTOR = """
from schedulers import whole
def last(view, index=-1):
    return [p for task in view.ready for p in whole(task, view.devices[index])]
def broken(view):
    raise KeyError("oops")
"""


def test_selectors_load_from_a_file_a_module_and_an_entry_point(tandem, write, tmp_path, monkeypatch):
    path = write("my_selectors.py", SELECTOR)
    write("mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    write("mine-1.dist-info/entry_points.txt", "[tandem.selectors]\nplugged = my_selectors:last\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name, options, device in [
        (f"{path}:last", [], "cpu0"),
        ("my_selectors:last", [], "cpu0"),
        ("plugged", ["--select-option", "index=0"], "gpu0"),
    ]:
        summary = tandem("run", "example:saxpy", "--standin-gpu", "--json", "--select", name, *options).json
        assert {row["device"] for row in summary["history"]} == {device}
    result = tandem("run", "example:saxpy", "--select", f"{path}:broken")
    assert result.status == 1 and "broken raised KeyError('oops')" in result.err and "my_selectors.py:6" in result.err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--select", "best"], "baseline, lookahead, adbias"),
        (["--select", "nowhere:f"], "nowhere"),
        (["--select", "schedulers:nothing"], "has no nothing"),
        (["--select-option", "speed=1"], "speed"),
        (["--select", "adbias", "--select-option", "threshold=low"], "takes a number"),
        (["--devices", "tpu"], "this machine has"),
        (["--devices", "cpu:999"], "cores"),
        (["--set", "m=1"], "no such param"),
        (["--set", "n"], "NAME=VALUE"),
        (["--memory-cap", "lots"], "not a size"),
    ],
)
def test_bad_options(tandem, options, words):
    result = tandem("run", "example:saxpy", *options)
    assert result.status == 2 and words in result.err


def test_examples_are_listed_and_copied_without_overwriting(tandem, tmp_path):
    assert "example:nbody" in tandem("examples").out
    assert [tandem("examples", tmp_path).status for _ in range(2)] == [0, 2]
    assert tandem("run", tmp_path / "kernels/transpose.json", "--out", tmp_path / "out").status == 0
    assert np.load(tmp_path / "out/flipped.npy").shape == (1024, 1024)


def test_help_loads_nothing_heavy():
    result = python("-X", "importtime", "-m", "runtime.run", "--help")
    assert "--select" in result.stdout and "numpy" not in result.stderr
