"""A device that fails in mid-run."""

import contextlib
import gc
import logging
import sys
import threading
import time
import weakref
from functools import partial
from signal import SIGINT, raise_signal
from unittest.mock import Mock, patch

import numpy as np
import pytest

from runtime import DataLost, InputError, LocalMemory, RunError, Runtime
from runtime.devices import flight
from runtime.devices.device import Resources
from runtime.execute import log, upkeep
from schedulers import able, whole
from tests.checking import as_if_large
from tests.faults import Fault, error

N = 1 << 14
SOURCE = """
__kernel void add(__global int *x, int by) { x[get_global_id(0)] += by; }
__kernel void twice(__global const int *x, __global int *y) { y[get_global_id(0)] = 2 * x[get_global_id(0)]; }"""


def by_class(reuse):
    def select(view):
        for task in view.urgent:
            device = next(each for each in able(view, task) if (each.kind == "gpu") == bool(task.partition))
            if view.behind(task) in (None, device):
                return whole(task, device, reuse)
        return []

    return select


@pytest.fixture(params=[by_class(10**6), by_class(0)], ids=["reused", "decided"])
def machine(request, rt, monkeypatch, invariants):
    """Class 10 goes to the GPU for as long as that works."""
    with Runtime(request.param, standin_gpu=rt.devices[0].standin) as fresh:
        fresh.add, fresh.twice = (fresh.kernel(SOURCE, name) for name in ("add", "twice"))
        for _ in range(2):
            fresh.add(N, None, ints(), 1, partition=10).result()
            fresh.twice(N, None, ints(), ints(), partition=10).result()
        fresh.fail = lambda *how, **more: Fault(monkeypatch, fresh.hardware[0], *how, **more)
        yield fresh


def ints():
    return np.zeros(N, np.int32)


def devices(task):
    return {record.device for record in task.history}


@pytest.mark.parametrize("kind", ["hiccup", "full", "dead", "skips a kernel", "dies in a kernel"])
def test_a_kernel_in_place_is_applied_once_and_the_device_is_retired(machine, kind, caplog):
    fault, x = machine.fail(kind), ints()
    first = machine.add(N, None, x, 1, partition=10)
    first.result()
    later = machine.add(N, None, x, 2, partition=10)
    later.result()
    assert fault.struck and set(x) == {3} and devices(first) == devices(later) == {"cpu0"}
    assert list(machine.retired) == ["gpu0"] and "gpu0 failed and is retired" in caplog.text


def test_a_launch_is_not_made_again_on_an_input_that_a_later_one_has_begun_to_overwrite(machine, monkeypatch):
    as_if_large(monkeypatch, True)
    monkeypatch.setattr(upkeep, "_TICK_S", 10)  # so that the first launch stays uncommitted
    hidden, ended = threading.Event(), flight.wait_for
    monkeypatch.setattr(flight, "wait_for", lambda events: (hidden.wait(5), ended(events)))
    issued, faults = machine.session.log.work["gpu0"].issuer.drain, []
    for failing in (False, True):
        hidden.clear()
        x, y = ints() + 1, machine.zeros(N, np.int32)
        machine.twice(N, None, x, y, partition=10)
        for kernel, args, after in ((machine.twice, (ints() + 5, x), 3), (machine.add, (y, 1), 0)):
            issued()
            faults += [machine.fail("skips a kernel", after=after)] if failing else []
            kernel(N, None, *args, partition=10)
        issued()
        hidden.set()  # the first failure comes to light only once the second has spoiled y
        with contextlib.suppress(DataLost):
            machine.wait()
            assert set(y.numpy()) == {3}
    assert all(fault.struck for fault in faults)


def test_a_failed_task_does_not_keep_its_callers_arrays_for_ever(rt, monkeypatch):
    def fail():
        with Runtime(standin_gpu=rt.devices[0].standin) as own, pytest.MonkeyPatch.context() as patch:
            add, x = own.kernel(SOURCE, "add"), ints()
            Fault(patch, own.hardware[0], "full")
            task = add(N, None, x, 1, device="gpu")
            with pytest.raises(RunError):
                task.result()
            return weakref.ref(x)

    monkeypatch.setattr(logging.getLogger("tandem"), "disabled", True)
    array = fail()
    for _ in range(100):  # its threads end in their own time
        gc.collect()
        if array() is None:
            return
        time.sleep(0.05)
    pytest.fail("the array is still alive")


@pytest.mark.parametrize("kind", ["full", "dies in a kernel"])
def test_a_chain_goes_on_elsewhere(machine, kind):
    x, y = ints(), ints()
    machine.fail(kind, after=0 if kind == "dies in a kernel" else 5)
    for by in range(10):
        machine.add(N, None, x, by, partition=10)
    machine.twice(N, None, x, y, partition=10)
    machine.wait()
    assert set(x) == {45} and set(y) == {90} and machine.retired


def test_pieces_that_have_landed_are_not_done_again(rt, monkeypatch):
    as_if_large(monkeypatch, True)
    with Runtime("baseline", standin_gpu=rt.devices[0].standin) as fresh:
        add, x = fresh.kernel(SOURCE, "add"), ints()
        Fault(monkeypatch, fresh.hardware[0], "full", after=4)
        (task := add(N, None, x, 1, partition=10)).result()
    assert set(x) == {1} and devices(task) == {"gpu0", "cpu0"} and sum(each.size[0] for each in task.history) == N


def test_a_full_device_gives_its_arrays_back(machine):
    machine.add(N, None, kept := machine.array(ints()), 1, partition=10).result()
    machine.fail("full")
    machine.add(N, None, kept, 2, partition=10)
    assert set(kept.numpy()) == {3} and not machine.hardware[0].resources.buffers.used_bytes


def test_an_only_copy_that_is_gone_is_invalid_until_it_is_overwritten(machine):
    machine.add(N, None, kept := machine.array(ints()), 1, partition=10).result()
    machine.fail("dead")
    with pytest.raises(DataLost, match=r"\(add\) needs x, whose data was lost when gpu0 failed"):
        machine.add(N, None, kept, 2, partition=10).result()
    for look in (kept.numpy, lambda: machine.twice(N, None, kept, ints()).result()):
        with pytest.raises(DataLost):
            look()
    machine.twice(N, None, ints() + 4, kept)
    assert set(kept.numpy()) == {8}


def test_a_download_that_breaks_off_loses_only_an_input_that_it_wrote_straight_into(machine):
    y, locked = ints(), machine.empty(N, np.int32)
    fault = machine.fail("dies in a download")
    locked[:] = 0
    for launch, expected in (
        (partial(machine.twice, N, None, ints() + 1, y), 2),
        (partial(machine.add, N, None, y, 1), 3),
    ):
        launch(partition=10).result()
        assert fault.dead and set(y) == {expected}
        fault.dead, fault.left, machine.hardware[0].health.retired = False, 0, ""
    with pytest.raises(DataLost, match="needs x"):
        machine.add(N, None, locked, 1, partition=10).result()
    assert locked.flags.writeable


def test_a_failure_after_the_results_are_home_repeats_nothing(machine, monkeypatch):
    machine.session.executor.always_timed, x = True, machine.empty(N, np.int32)
    x[:] = 0
    machine.session.tidy_up()
    monkeypatch.setattr("runtime.devices.flight.queued_ns", Mock(side_effect=error("INVALID_EVENT")))
    machine.add(N, None, x, 1, partition=10).result()
    assert set(x) == {1}


def test_a_sweep_is_made_again_with_each_launchs_own_local_size(machine):
    source = "__kernel void k(__global int *x, int row) { x[row * 64 + get_global_id(0)] += get_local_size(0); }"
    kernel, x, widths = machine.kernel(source, "k"), ints(), [8] * 40 + [16] * 40
    kernel(64, 8, ints(), 0, partition=10).result()
    machine.fail("full", after=70)
    for row, width in enumerate(widths):
        kernel(64, width, x, row, partition=10)
    machine.wait()
    assert machine.retired and np.array_equal(x[: 64 * 80], np.repeat(widths, 64))


@pytest.mark.parametrize("fails", [False, True])
def test_ctrl_c_at_any_call_of_a_wait_spoils_nothing(machine, fails):
    """It strikes at one function's start after another, also while launches are being made again."""
    x, fault = ints(), machine.fail("dies in a kernel", after=10**6)
    for calls in range(0, 400 if fails else 80, 13 if fails else 1):
        x[:], fault.dead, fault.left, machine.hardware[0].health.retired = calls, False, 0 if fails else 10**6, ""
        left = iter(range(calls, -1, -1))
        for _ in range(2):
            machine.add(N, None, x, 1, partition=10)
        try:
            sys.setprofile(lambda _, event, __: event == "call" and next(left, 1) == 0 and raise_signal(SIGINT))  # noqa: B023
            machine.wait()
        except KeyboardInterrupt:
            machine.wait()
        finally:
            sys.setprofile(None)
        assert set(x) == {calls + 2} and x.flags.writeable


def test_a_failed_task_fails_its_dependants_alone(machine):
    x, y, other = ints(), ints(), ints()
    fault = machine.fail("full")
    failed = machine.add(N, None, x, 1, device="gpu")
    dependant, unrelated = machine.twice(N, None, x, y), machine.add(N, None, other, 5)
    for task in (dependant, failed):
        with pytest.raises(RunError, match=r"\(add\) failed on gpu0: .*OUT_OF_RESOURCES"):
            task.result()
    assert unrelated.result() is None and set(other) == {5}
    fault.kind, x[:] = "hiccup", 1  # a pin still gets the retired device
    machine.add(N, None, x, 1, device="gpu").result()
    assert set(x) == {2}


@pytest.mark.parametrize("broken", ["flight.Flight._load", "flight.Flight._upload"])
def test_an_error_in_the_runtime_itself_fails_the_task(rt, broken):
    with Runtime("baseline", standin_gpu=rt.devices[0].standin) as fresh:
        add, x = fresh.kernel(SOURCE, "add"), ints()
        with patch(f"runtime.devices.{broken}", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
            add(N, None, ints(), 1, partition=10).result(60)
        add(N, None, x, 1, partition=0).result()
    assert set(x) == {1}


def test_a_launch_that_a_device_refuses_retires_nothing(machine):
    machine.fail("hiccup", after=1, code="INVALID_WORK_GROUP_SIZE")
    tasks = [machine.add(N, None, x := ints(), 1, partition=10)]
    machine.wait()
    tasks.append(machine.add(N, None, x, 1, partition=10))
    machine.wait()
    assert set(x) == {2} and not machine.retired and list(map(devices, tasks)) == [{"cpu0"}, {"gpu0"}]


@pytest.mark.parametrize("remembered", [10_000, 5])
def test_a_dead_devices_launches_are_made_again_unless_there_are_too_many(rt, monkeypatch, remembered):
    monkeypatch.setattr(log, "MOST_UNCOMMITTED", remembered)
    monkeypatch.setattr(upkeep, "_TICK_S", 60)  # a pause would count as a wait
    with Runtime(by_class(10**6), standin_gpu=rt.devices[0].standin) as fresh:
        add, x = fresh.kernel(SOURCE, "add"), fresh.array(ints())
        add(N, None, fresh.array(ints()), 1, partition=10).result()
        Fault(monkeypatch, fresh.hardware[0], "dies in a kernel", after=2500)
        for _ in range(2600):
            add(N, None, x, 1, partition=10)
        if remembered > 2600:
            assert set(x.numpy()) == {2600}
            return
        with pytest.raises(DataLost, match="gpu0 failed"):
            x.numpy()
        with contextlib.suppress(DataLost):
            fresh.wait()


def test_a_device_that_cannot_be_opened_is_passed_over(tandem, rt, monkeypatch):
    real = Resources.__init__

    def opening(self, device, *args):
        if device.id == "gpu0":
            raise error("DEVICE_NOT_AVAILABLE")
        real(self, device, *args)

    monkeypatch.setattr(Resources, "__init__", opening)
    options = ["--standin-gpu"] * rt.devices[0].standin
    summary = tandem("run", "example:saxpy", *options, "--select", "baseline", "--verify", "--json").json
    assert summary["verified"] and {row["device"] for row in summary["history"]} == {"cpu0"}
    assert "DEVICE_NOT_AVAILABLE" in summary["devices"][0]["retired"]


def test_a_job_whose_data_is_lost_starts_over(tandem, write, rt, monkeypatch, tmp_path):
    real = Runtime.__init__

    def opening(self, **options):
        real(self, **options)
        Fault(monkeypatch, self.hardware[0], "dead", after=30)

    write("k.cl", SOURCE)
    step = {"name": "add", "src": "k.cl", "global": N, "args": ["x", 1], "partition": 10}
    loop = {"repeat": 50, "kernels": [step], "save": {"buffers": ["x"], "every": 10}}
    job = write("job.json", {"buffers": {"x": {"dtype": "int", "shape": N}}, "kernels": [loop]})
    monkeypatch.setattr(Runtime, "__init__", opening)
    options = ["--standin-gpu"] * rt.devices[0].standin
    notes = tandem("run", job, *options, "--select", "baseline", "--out", tmp_path / "o", "--json").json["notes"]
    assert [set(np.load(tmp_path / f"o/{name}.npy")) for name in ("x", "x@000030")] == [{50}, {30}]
    assert any("started again" in note for note in notes) and any("gpu0 failed and was retired" in n for n in notes)


@pytest.mark.parametrize("declared", ["__local float t[1 << 20];", "__local float t[LIMIT / 8];"])
def test_too_much_local_memory_is_refused_and_retires_nothing(rt, declared):
    source = f"""__kernel void k(__global float *y, __local float *more) {{ {declared} int l = get_local_id(0);
        t[l] = more[l] = 1; barrier(CLK_LOCAL_MEM_FENCE); y[l] = t[(int)y[l]] + more[(int)y[l]]; }}"""
    for device in rt.hardware:
        with pytest.raises(InputError, match=r"local memory are over the limit|does not build"):
            kernel = rt.kernel(source, "k", defines={"LIMIT": device.local_bytes})
            kernel(64, 64, np.zeros(64, "f4"), LocalMemory(device.local_bytes * 3 // 4), device=device.id)
    assert not rt.retired
