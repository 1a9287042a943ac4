"""Runtimes whose launches wait until a test lets them go, and small kernels to give them."""

import contextlib
import threading

import numpy as np

from runtime import Runtime
from schedulers import whole
from tests.test_api import Gate
from tests.test_residence_property import N

KERNELS = """
#define I get_global_id(0)
__kernel void copy(__global const int *x, __global int *y) { y[I] = x[I]; }
__kernel void set(__global int *y, int value) { y[I] = value; }
__kernel void set2(__global int *y, int2 value) { y[I] = value.y; }
__kernel void inc(__global int *y) { y[I] += 1; }
__kernel void up(__global int *y) { y[get_global_size(0) + I] = y[I]; }
__kernel void move(__global int *x, __global int *y) { y[I] = x[I]; x[I] = -1; }"""


def ints(*shape, value=0):
    return np.full(shape or N, value, np.int32)


@contextlib.contextmanager
def gated(**options):
    """Nothing runs until `rt.gate` is opened, or the end; `rt.open_soon()` opens it for a call that must wait."""
    with Runtime(gate := Gate(), standin_gpu=True, **options) as rt:
        rt.gate, rt.open_soon = gate, lambda: threading.Timer(0.05, setattr, [gate, "open", True]).start()
        rt.run = lambda name, *args, **hints: rt.kernel(KERNELS, name)(N, None, *args, **hints)
        try:
            yield rt
        finally:
            gate.open = True


def mapped(path, mode="w+"):
    return np.memmap(path, np.int32, mode, shape=N)


def on_the_gpu(view):
    return whole(view.ready[0], view.devices[0])
