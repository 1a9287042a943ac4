"""Frames through real devices."""

import contextlib
import itertools
import threading

import numpy as np
import pytest

from runtime import InputError, Pipeline, RunError
from runtime.job import load_job
from runtime.jobrun.bound_job import fill
from tests import references
from tests.conftest import ROOT
from tests.gating import gated

SOURCE = """
__kernel void add(__global const int *x, __global int *sum) { sum[get_global_id(0)] += x[get_global_id(0)]; }
__kernel void shift(__global const int *x, __global int *y) { int i = get_global_id(0); if (i) y[i] = x[i - 1]; }
"""


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("runtime.pipeline.survey._TIMING_S", 0)
    monkeypatch.setattr("runtime.pipeline.running._TRIAL_S", 0)


def job(write, pins=(None, None, None)):
    """With a sum that must start afresh, a partly written buffer, swaps, and an input that skips a stage."""
    write("k.cl", SOURCE)
    starts = {"x": 0, "sum": 5, "moved": 7}

    def entry(name, args, device):
        return {"name": name, "src": "k.cl", "global": 64, "args": args, "device": device}

    loop = {"repeat": 1, "swap": [["sum", "moved"]], "kernels": [entry("shift", ["sum", "moved"], pins[1])]}
    kernels = [entry("add", ["x", "sum"], pins[0]), loop, entry("add", ["x", "sum"], pins[2])]
    buffers = {name: {"dtype": "int", "shape": 64, "init": value} for name, value in starts.items()}
    return write("job.json", {"buffers": buffers, "kernels": kernels, "outputs": ["sum", "x"]})


def check(pipeline, count=30):
    def frames():
        frame = np.empty(64, np.int32)  # refilled, as a camera's buffer is
        for number in range(count):
            frame[:] = np.arange(64) * number
            yield frame

    results = list(pipeline.map(frames()))
    for number, outputs in enumerate(results):
        x = np.arange(64) * number
        assert (outputs["x"] == x).all() and (outputs["sum"] == np.append(7, x[:-1] + 5) + x).all()
    assert len(results) == count == pipeline.measured.frames and pipeline.measured.fps > 0


@pytest.mark.parametrize("mode", ["auto", "single", "replicated"])
def test_each_frame_gets_the_jobs_result_in_order(write, mode):
    with Pipeline(job(write), mode=mode, standin_gpu=True) as pipeline:
        check(pipeline)
        assert mode in ("auto", pipeline.arrangement.mode)


@pytest.fixture
def staged(write):
    with Pipeline(job(write, ("gpu", "cpu", "cpu")), "x", standin_gpu=True) as pipeline:
        yield pipeline


def test_pins_make_stages_whose_queues_are_bounded(staged):
    first, *others = staged.arrangement.stages
    assert (first.resource[:3], first.last, others[0].resource[:3]) == ("gpu", 0, "cpu")
    check(staged)
    taken = itertools.count()
    results = staged.map(frames := (np.full(64, number, np.int32) for number in taken))
    assert next(results)["x"][0] == 0
    with pytest.raises(RunError, match="in use"):
        next(staged.map([]))
    results.close()
    assert [outputs["x"][0] for outputs in itertools.islice(staged.map(frames), 9)] == list(range(1, 10))
    assert next(taken) <= 10 + staged.arrangement.window + 1
    check(staged, 3)


def test_frames_that_were_read_ahead_are_not_lost_in_silence(staged, caplog):
    def leave_early():
        read = threading.Event()
        frames = (np.full(64, number, np.int32) for number in range(9) if number < 2 or not read.set())
        with contextlib.closing(staged.map(frames)) as results:
            assert next(results)["x"][0] == 0 and read.wait(30)
        return frames

    frames = leave_early()
    assert [frame[0] for frame in (*staged.take_unanswered(), *frames)] == list(range(1, 9))
    leave_early()
    assert not caplog.text
    staged.close()
    assert "frames were read ahead and never answered" in caplog.text


def test_a_frame_that_a_task_is_to_write_is_waited_for(staged):
    with gated() as rt:
        rt.kernel(SOURCE, "add")(64, None, np.full(64, 3, np.int32), frame := np.zeros(64, np.int32))
        rt.open_soon()
        assert [set(outputs["x"]) for outputs in staged.map([frame])] == [{3}]


def test_a_slow_source_holds_up_no_result_and_its_errors_come_in_order(staged):
    seen = threading.Event()

    def frames():
        yield np.ones(64, np.int32)
        assert seen.wait(30)
        yield np.ones(63, np.int32)

    results = staged.map(frames())
    assert next(results)["sum"][1] == 7
    seen.set()
    with pytest.raises(InputError, match=r"frame 1 is int32 of shape \[63\]"):
        next(results)


def test_what_cannot_be_arranged_says_why(write):
    with pytest.raises(InputError, match="only one stage"):
        Pipeline(job(write, ("gpu", "cpu", "gpu")), devices="cpu", standin_gpu=True)
    with pytest.raises(InputError, match="reads no buffer"):
        Pipeline(ROOT / "kernels/mandelbrot.json")


def test_the_network_from_the_command_line(tandem, tmp_path):
    buffers = load_job(ROOT / "kernels/cnn.json", {"quarter": "3", "c": "2"}).buffers
    arrays = {name: np.empty(buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
    fill(arrays, buffers, 0)
    np.save(path := tmp_path / "frames.npy", frames := np.random.default_rng(0).random((9, 3, 12, 12)))
    command = ["pipeline", "run", "example:cnn", "--set", "quarter=3", "--set", "c=2", "--frames", path]
    summary = tandem(*command, "--out", tmp_path, "--json").json
    assert summary["frames"] == 9 and summary["predicted_fps"] > 0 < summary["measured_latency_s"]
    expected = [references.cnn(**arrays | {"image": frame})["scores"] for frame in frames]
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), expected, rtol=1e-3, atol=1e-5)
    assert "not one of the buffers that it reads" in tandem(*command, "--input", "scores").err
