"""An exception from Ctrl-C or a signal's handler, raised at one line of the launch path after another."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

from runtime import RunError, Runtime
from schedulers import able, spread
from tests import generate
from tests.conftest import ROOT
from tests.rewriting import settle
from tests.test_faults import by_class

N = 2053  # a prime, which runs as a round part and a tail
SOURCE = """
#define I get_global_id(0)
__kernel void add(__global const int *x, __global int *y, int a, int b) { y[I] += x[I] * (a - b + 1); }
__kernel void add8(__global const int8 *x, __global int8 *y, int a, int b) { y[I] += x[I] * (a - b + 1); }
__kernel void rows(__global const int *x, __global int *y, int a, int b) { y[I] += x[I + a] * (a - b + 1); }"""
PRODUCT = str(ROOT / "runtime")


class Alarm(TimeoutError):
    """An OSError, as a time limit's usually is."""


@contextlib.contextmanager
def raising_at(line):
    """At that line of those which this thread runs in the product. Yields whether it has been reached."""
    counter, struck = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and next(counter) == line:
            struck.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise Alarm
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(PRODUCT) else None)
    try:
        yield struck
    finally:
        sys.settrace(None)


def interrupted(rt, program, y, made, step=1):
    """The program adds 1 to `y` with each launch that it has `made`. Yields where it has struck, line after line."""
    for line in itertools.count(0, step):
        before, made[:] = np.asarray(y)[0], []
        with raising_at(line) as struck, contextlib.suppress(Alarm):
            program()
            assert not struck, f"it was swallowed at {struck}"
        if not struck:
            break
        rt.wait()
        (total,) = set(np.asarray(y))
        assert total - before - len(made) in (0, 1) and not rt.retired, struck
        yield struck
    assert line > 100


def halves(view):
    for task in view.ready:
        return [replace(each, reuse=5) for each in spread(task, able(view, task))]
    return []


def misaligned(values):
    array = np.ndarray(values.shape, values.dtype, np.zeros(values.nbytes + 4, np.uint8), 4)
    array[...] = values
    return array


ARRAYS = {  # each makes an input of ones and an output of zeros
    "resident": lambda rt, n: (rt.array(np.ones(n + 99, np.int32)), rt.zeros(n, np.int32)),
    "NumPy": lambda rt, n: (np.ones(n + 99, np.int32), np.zeros(n, np.int32)),
    "views": lambda rt, n: (np.ones((2, n + 99), np.int32)[0], np.zeros((3, n), np.int32)[1]),
    "one in place": lambda rt, n: (rt.array(np.ones(n, np.int32)), misaligned(np.zeros(n, np.int32))),
}
CASES = [
    (select, partition, arrays, name)
    for select, partition in [("reused", 0), ("reused", 10), ("split", 5)]
    for arrays, name in [("resident", "add"), ("NumPy", "add"), ("views", "add"), ("NumPy", "rows")]
    if select == "reused" or (arrays, name) == ("NumPy", "add")
] + [("reused", 0, "one in place", "add8")]


@pytest.mark.parametrize(("select", "partition", "arrays", "name"), CASES)
def test_every_launch_is_made_whole_or_not_at_all(rt, select, partition, arrays, name):
    """Each adds 1 to every element, unless it has the scalars of two calls."""
    selector = by_class(10**6) if select == "reused" else halves
    with Runtime(selector, standin_gpu=rt.devices[0].standin, tuning=False) as fresh:
        kernel, size, scalars = fresh.kernel(SOURCE, name), N * (1 + 7 * (name == "add8")), itertools.cycle(range(90))
        x, y = ARRAYS[arrays](fresh, size)
        made, out = [], np.zeros(size, np.int32)

        def program():
            for _ in range(3):
                made.append(kernel((N,), None, x, y, scalar := next(scalars), scalar, partition=partition))
            y.numpy(out) if arrays == "resident" else made[-1].result()
            fresh.wait()

        for _ in range(40):
            program()
        for struck in interrupted(fresh, program, y, made, 1 if generate.ROUNDS > 1 or name == "add" else 3):
            assert all(getattr(each, "flags", out.flags).writeable for each in (x, y, out)), struck
            assert all(task.exception() is None for task in made), struck
        other = threading.Thread(target=program, daemon=True)  # no lock is still held
        other.start()
        other.join(60)
        assert not other.is_alive()


@pytest.mark.parametrize("arrays", ["resident", "NumPy"])
def test_a_launch_that_is_held_or_fused_is_made_whole_or_not_at_all(rt, eager, arrays):
    with Runtime(by_class(10**6), standin_gpu=rt.devices[0].standin) as fresh:
        kernel, (x, y), made = fresh.kernel(SOURCE, "add"), ARRAYS[arrays](fresh, N), []

        def launches(count):
            for scalar in range(count):
                made.append(kernel((N,), None, x, y, scalar, scalar, partition=0))

        settle(fresh, lambda: launches(2))
        assert any(each.kernels == ("add", "add") and each.source for each in fresh.rewrites)
        fresh.session.rewriter.close()
        for struck in interrupted(fresh, lambda: (launches(5), fresh.wait()), y, made):
            assert all(task.exception() is None for task in made), struck


def test_a_handler_cannot_use_the_runtime_in_the_middle_of_a_call(rt):
    y = rt.zeros(N, np.int32)
    with pytest.raises(RunError, match="handler that has interrupted"):
        rt.session.locked(y.numpy)
    assert not y.numpy().any()


SIGNALS = """
import random, signal, numpy as np, runtime
def expire(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, expire)
def launch(turn, y, made):  # in a `try` of its own frame, Python 3.14 lets a signal escape at a loop's end
    signal.setitimer(signal.ITIMER_REAL, random.Random(turn).uniform(0.0001, 0.002))
    for _ in range(10**6):
        made.append(inc((2053,), None, y, device=("cpu0", "gpu0")[turn % 2]))
        if turn % 5 < 2:
            made[-1].result()
    raise SystemExit("it was swallowed")
with runtime.Runtime(standin_gpu=True) as rt:
    inc = rt.kernel("__kernel void inc(__global int *y) { y[get_global_id(0)] += 1; }", "inc")
    for turn in range(600):
        y, made = np.zeros(2053, np.int32) if turn % 3 else rt.zeros(2053, np.int32), []
        try:
            launch(turn, y, made)
        except TimeoutError:
            rt.wait()
        assert set(np.asarray(y) - len(made)) in ({0}, {1}) and np.asarray(y).flags.writeable
"""


def test_real_signals_and_a_clean_exit():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run([sys.executable, "-c", SIGNALS], capture_output=True, text=True, env=environment, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
