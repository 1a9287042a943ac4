"""A launch reads its inputs as they were at the call."""

import contextlib
import random
import threading

import numpy as np
import pytest

from runtime import InputError, RunError, Runtime
from runtime.execute.log import Log
from runtime.memory import inputs
from schedulers import WakeAt, whole
from tests import generate
from tests.gating import KERNELS, gated, ints, mapped, on_the_gpu
from tests.test_residence_property import NAMES, SOURCE, Capricious, N, expect


def on_any(view):
    return whole(view.urgent[0], view.devices[0])


VIEWS = {  # each gives what the user refills, and what makes the argument of that
    "ravel": lambda _: (ints(32, 32), np.ravel),
    "a row": lambda _: (ints(3, N), lambda frame: frame[1]),
    "a view of a view": lambda _: (ints().reshape(32, 32), np.ravel),
    "a subclass": lambda _: (ints(), lambda frame: frame.view(np.recarray)),
    "DLPack": lambda _: (ints(), np.from_dlpack),
    "a buffer": lambda _: (ints(), lambda frame: np.frombuffer(memoryview(frame), np.int32)),
    "a second mapping": lambda path: (mapped(path), lambda _: mapped(path, "r")),
}


@pytest.mark.parametrize("deadline", [None, 60])
@pytest.mark.parametrize("kind", VIEWS)
def test_what_cannot_be_locked_is_taken_at_the_call(tmp_path, kind, deadline):
    (frame, viewed), outs = VIEWS[kind](tmp_path / "file"), [ints() for _ in range(4)]
    with gated() as rt:
        for number, out in enumerate(outs):
            frame[...] = 0
            frame.reshape(-1)[number // 2 :: N] = number // 2 + 1
            rt.run("copy", viewed(frame), out, deadline=deadline)
        frame[...] = 9
    assert [[*out.nonzero()[0], out.sum()] for out in outs] == [[0, 1], [0, 1], [1, 2], [1, 2]]


def test_one_row_can_be_filled_while_others_are_in_use():
    rows, outs = ints(3, N), ints(2, N)
    with gated() as rt:
        rows[0] = 5
        rt.run("inc", rows[0])
        rt.run("inc", rows[0])
        rows[1] = 1
        rt.run("copy", rows[1], outs[0])
        rows[2], outs[1] = 2, 3
    assert rows[:, 0].tolist() == [7, 1, 2] and outs[:, 0].tolist() == [1, 3]


@pytest.mark.parametrize("shape", [(N,), (32, 32), (2, N)])
@pytest.mark.parametrize("names", [["inc", "copy"], ["move"]])
def test_a_row_that_kernels_also_write_can_be_refilled(names, shape):
    rows, outs = ints(*shape).reshape(-1, N), [ints() for _ in range(3)]
    with gated() as rt:
        rt.open_soon()
        for number, out in enumerate(outs):
            rows[0] = 10 * number
            for name in names:
                rt.run(name, rows[0], *[out] * (name != "inc"))
    assert [set(out) for out in outs] == [{10 * number + ("inc" in names)} for number in range(3)]


def test_the_part_of_a_view_that_is_only_read_can_be_refilled():
    rows = ints(2, 2 * N, value=1)
    with gated() as rt:
        rt.open_soon()
        rt.run("up", rows[0])
        rows[0, :N] = 2
    assert set(rows[0, N:]) == {1}


def test_a_flattened_output_leaves_its_other_rows_free():
    rows = ints(2, N)
    with gated() as rt:
        rt.run("set", rows.ravel(), 1)
        rt.run("inc", rows[0])
        rows[1, 0], later = 7, rows[1]
    assert rows[:, 0].tolist() == [2, 7] and later.flags.writeable


def test_an_input_too_large_to_copy_is_read_within_the_call(monkeypatch):
    monkeypatch.setattr(inputs, "ALL_COPIES_BYTES", 2 * max(4 * N, inputs._LEAST_BYTES))
    rows, outs = ints(2, N), [ints() for _ in range(9)]
    with gated() as rt:
        rt.open_soon()
        for number, out in enumerate(outs):
            rows[0] = number
            rt.run("copy", rows[0], out)
    assert [set(out) for out in outs] == [{number} for number in range(9)]


def test_a_loop_over_the_parts_of_one_array_locks_it_and_never_waits():
    fields = ints(2, N, value=4)
    with gated() as rt:
        for step in range(6):
            rt.run("move", fields[step % 2], fields[1 - step % 2])
            rt.run("inc", fields[1 - step % 2])
        with pytest.raises(ValueError, match="read-only"):
            fields[0] = 0
    assert fields[:, 0].tolist() == [10, -1] and fields.flags.writeable


@pytest.mark.parametrize(
    "make", [lambda rt: ints().reshape(2, -1), lambda rt: rt.empty(N, "i4"), lambda rt: rt.zeros(N, "i4").numpy()]
)
def test_an_array_that_stands_for_all_of_its_memory_is_locked(make):
    with gated() as rt:
        x, y = make(rt), make(rt)
        rt.run("copy", x, y)
        assert not (x.flags.writeable or y.flags.writeable)
    assert x.flags.writeable and y.flags.writeable


@pytest.mark.parametrize(("size", "part"), [(N, slice(7, 8)), (1 << 20, slice(None))])
@pytest.mark.parametrize("select", ["eft", on_any])
def test_a_refill_through_an_older_view_fails_the_task(select, size, part, monkeypatch):
    with Runtime(select) as rt:
        copy, frame, out = rt.kernel(KERNELS, "copy"), ints(size), rt.zeros(N, np.int32)
        older, other = frame[:], rt.zeros(N, np.int32)
        copy(N, None, frame, out).result()
        with monkeypatch.context() as patch:  # nothing sees it end before the wait
            patch.setattr(Log, "poll", lambda *_: None)
            patch.setattr(Log, "watch", lambda *_, **__: None)
            unrelated = copy(N, None, ints(value=5), other)
            task = copy(N, None, frame, out)
            older[part] = 1
        for use in (task.result, out.numpy):
            with pytest.raises(RunError, match="x of kernel copy was changed"):
                use()
        assert unrelated.result() is None and set(other.numpy()) == {5}
        copy(N, None, frame, out).result()
        assert np.array_equal(out.numpy(), frame[:N])


def test_a_refill_is_noticed_after_a_writer_and_beside_a_mapped_file(tmp_path):
    def only_writers(view):
        due = [task for task in view.ready if task.name == "set" or opened.is_set()]
        return on_the_gpu(view) if due and submitted.is_set() else [WakeAt(view.now_s + 0.005)]

    frame, opened, submitted = ints(), threading.Event(), threading.Event()
    older = frame[:]
    with Runtime(only_writers, standin_gpu=True) as rt:
        first = rt.kernel(KERNELS, "set")(N, None, frame, 1)
        second = rt.kernel(KERNELS, "copy")(N, None, frame, mapped(tmp_path / "f"))
        submitted.set()
        first.result()
        older[0] = 2
        opened.set()
        with pytest.raises(RunError, match="was changed"):
            second.result()


def test_padding_is_not_taken_for_a_change(rt):
    source = """typedef struct { double mass; char tag; } Body;
    __kernel void k(__global const Body *p, __global int *y) { y[get_global_id(0)] = p[get_global_id(0)].tag; }"""
    bodies = np.ones(9 * N, np.dtype("f8,i1", align=True))
    for size in (N // 2, 9 * N) * 9:
        rt.kernel(source, "k")(N // 2, None, bodies[:size].copy(), y := ints(N // 2), partition=5).result()
        assert set(y) == {1}


@pytest.mark.parametrize("passed", [lambda x: x, lambda x: x[0], lambda x: x.ravel()])
@pytest.mark.parametrize("waits", [False, True])
def test_whether_a_view_may_be_written_does_not_depend_on_timing(passed, waits):
    x = ints(3, N)
    protected = x[2]
    protected.flags.writeable = False
    with gated() as rt:
        task = rt.run("inc", passed(x))
        row, copied = x[1], x.copy()
        copied.flags.writeable = False
        if waits:
            rt.gate.open = True
            task.result()
        rt.run("inc", row)
        for frozen in (protected, protected[:], copied):
            with pytest.raises(InputError, match="read-only"):
                rt.run("inc", frozen)
    assert x[:, 0].tolist() == [1, 1, 0] and row.flags.writeable and not protected.flags.writeable


@pytest.fixture(scope="module")
def runtimes():
    with Runtime(standin_gpu=True) as first, Runtime(Capricious(), standin_gpu=True) as second:
        yield first, second


@pytest.mark.parametrize("seed", range(8 * generate.ROUNDS))
def test_random_programs_that_refill_without_waiting(runtimes, seed, tmp_path, both_ways):
    """Whatever is copied out must be as if each call had ended before it returned."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    file = np.memmap(tmp_path / "f", np.uint32, "w+", shape=N)
    homes = [
        np.zeros(N, np.uint32),
        np.zeros((32, 32), np.uint32),
        *(np.zeros((n, N), np.uint32) for n in (2, 3)),
        file,
    ]
    model = [np.zeros(home.shape, np.uint32) for home in homes]
    places = [(0, ...), (1, ...), (2, 0), (2, 1), (3, 0), (3, 1), (4, ...)]
    unseen, checks = set(), []  # places whose latest result nothing has read

    def argument(place):
        home, part = place
        if home == 4 and rng.random() < 0.5:
            return np.memmap(tmp_path / "f", np.uint32, "r+", shape=N)
        return homes[home] if home == 0 or (home == 1 and rng.random() < 0.5) else homes[home][part].ravel()

    for _ in range(150):
        rt, (a, b), choice = runtimes[rng.random() < 0.2], rng.sample(places, 2), rng.random()
        ours, theirs = (model[home][part].ravel() for home, part in (a, b))
        if choice < 0.45:
            expect(name := rng.choice(NAMES), ours, theirs, np.uint32(2))
            rt.kernel(SOURCE, name)(N, None, argument(a), argument(b), 2)
            unseen.add(b)
        elif choice < 0.7:
            rt.kernel(SOURCE, "replace")(N, None, argument(a), out := np.zeros(N, np.uint32), 0)
            checks.append((out, ours * 3))
            unseen.discard(a)
        elif choice < 0.75:
            checks.append((rt.array(argument(a)), ours.copy()))
        elif a not in unseen:
            new = numbers.integers(0, 2**32, homes[a[0]][a[1]].shape, np.uint32)
            with contextlib.suppress(ValueError):  # it is locked
                homes[a[0]][a[1]] = new
                model[a[0]][a[1]] = new
    for rt in runtimes:
        rt.wait()
    for got, wanted in (*checks, *zip(homes, model, strict=True)):
        assert np.array_equal(np.ravel(got), wanted.ravel())
    assert all(home.flags.writeable for home in homes)
