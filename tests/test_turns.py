"""All that reads or writes a host array takes its turn with the tasks that use it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import Dropped, InputError, Runtime, SelectorError
from schedulers import Drop, WakeAt
from tests.gating import KERNELS, gated, ints, mapped, on_the_gpu
from tests.test_residence_property import N

READERS = {
    "rt.array": lambda rt, y: rt.array(y).numpy(),
    "rt.array of part": lambda rt, y: rt.array(y[::-2], np.float32).numpy(),
    "rt.array of a list": lambda rt, y: rt.array([y, y]).numpy(),
    "rt.array of a buffer": lambda rt, y: rt.array(memoryview(y)).numpy(),
    "a launch": lambda rt, y: launched(rt, "copy", y, None),
    "a launch on foreign memory": lambda rt, y: launched(rt, "copy", np.frombuffer(memoryview(y), "i4"), None),
    "a number": lambda rt, y: launched(rt, "set", None, y[:1].reshape(())),
    "a vector of a subclass": lambda rt, y: launched(rt, "set2", None, y[:2].view(np.recarray)),
    "a vector": lambda rt, y: launched(rt, "set2", None, y[:2]),
}


def launched(rt, name, *args):
    rt.kernel(KERNELS, name)(N, None, *[(out := ints()) if arg is None else arg for arg in args]).result()
    return out


@pytest.mark.parametrize("same_runtime", [True, False])
@pytest.mark.parametrize("reader", READERS)
def test_whatever_reads_an_array_waits_for_its_writer(rt, reader, same_runtime):
    with gated() as first:
        reading, y = first if same_runtime else rt, ints()
        first.gate.open = True
        READERS[reader](reading, y)  # it builds, which would give the writer time
        first.gate.open = False
        first.run("set", y, 7)
        first.open_soon()
        assert set(READERS[reader](reading, y).flat) == {7}


@pytest.mark.parametrize(
    "writer", [lambda rt, x: rt.zeros(N, "i4").numpy(x), lambda rt, x: launched(rt, "move", x, None)]
)
def test_whatever_writes_an_array_waits_for_its_readers(rt, writer):
    x, y = ints(value=3), ints()
    writer(rt, ints())
    with gated() as first:
        first.run("copy", x, y)
        first.open_soon()
        writer(rt, x)
    assert set(y) == {3} and x.max() <= 0 and x.flags.writeable


def test_two_runtimes_read_one_array_at_once():
    x, outs = ints(value=3), ints(2, N)
    with gated() as first:
        with gated() as second:
            first.run("copy", x, outs[0])
            second.run("copy", x, outs[1])
        assert not x.flags.writeable
    assert set(outs.flat) == {3} and x.flags.writeable


def test_two_mappings_of_one_file_take_turns(tmp_path):
    first, second, out = mapped(tmp_path / "f"), mapped(tmp_path / "f", "r+"), ints()
    with gated() as rt:
        rt.run("set", first, 4, device="gpu0")
        rt.open_soon()
        rt.run("inc", second, device="cpu0")
        rt.run("copy", first, out, device="gpu0")
    assert set(out) == {5}


def test_unrelated_foreign_memory_does_not_wait(tmp_path):
    first, second = mapped(tmp_path / "first"), mapped(tmp_path / "second")
    with gated() as rt:
        rt.run("set", first, 4)
        rt.run("inc", second)
        rt.run("copy", np.frombuffer(bytearray(4 * N), np.int32), ints())
    assert (first[0], second[0]) == (4, 1)


def test_one_request_takes_only_one_mapping_of_a_file(rt, tmp_path):
    write = rt.kernel(KERNELS, "set").bind(N, None, mapped(tmp_path / "f"), 4)
    read = rt.kernel(KERNELS, "copy").bind(N, None, mapped(tmp_path / "f", "r"), ints())
    with pytest.raises(InputError, match="two mappings of one file"):
        rt.submit(write, read, deadline=60)


@pytest.mark.parametrize("device", ["cpu0", "gpu0"])
def test_threads_with_a_runtime_each_lose_no_update(device):
    def work():
        with Runtime(standin_gpu=True) as rt:
            inc = rt.kernel(KERNELS, "inc")
            for _ in range(300):
                inc(N, None, y, device=device).result()

    y = ints()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: work(), range(2)))
    assert set(y) == {600} and y.flags.writeable


def test_what_a_failure_has_left_undefined_is_not_read(rt):
    y = ints(2, N)
    with Runtime(lambda view: 1 / 0) as broken:
        for read in (rt.array, lambda y: launched(rt, "copy", y[0], None)):
            broken.kernel(KERNELS, "inc")(N, None, y).join()
            with pytest.raises(SelectorError):
                read(y)


@pytest.mark.parametrize("later", [1, 600])
def test_a_result_is_in_its_array_though_later_tasks_write_it_again(later):
    y, seen, opened = ints(), [], threading.Event()
    with Runtime(lambda v: on_the_gpu(v) if opened.is_set() else [WakeAt(v.now_s + 0.005)], standin_gpu=True) as rt:
        tasks = [rt.kernel(KERNELS, "set")(N, None, y, value) for value in range(1, later + 2)]
        opened.set()
        for task in tasks:
            task.result()
            seen.append(y.min())
    assert all(least > index for index, least in enumerate(seen))


def test_a_result_is_in_its_array_though_the_next_writer_is_dropped():
    def selector(view):
        if not submitted.is_set():
            return [WakeAt(view.now_s + 0.005)]
        return [Drop(request, "no")] if (request := view.ready[0].request) else on_the_gpu(view)

    y, submitted = ints(), threading.Event()
    with Runtime(selector, standin_gpu=True) as rt:
        first, second = (
            rt.kernel(KERNELS, "set")(N, None, y, value, deadline=due) for value, due in ((1, None), (2, 60))
        )
        submitted.set()
        first.result()
        assert set(y) == {1}
        with pytest.raises(Dropped):
            second.result()
