"""Whole runs in plain PyOpenCL, to compare Tandem with."""

from functools import cache

import numpy as np
import pyopencl as cl

from runtime.devices.discovery import discover


@cache
def queue():
    handle = next(found.handle for found in discover() if found.kind == "cpu" and not found.left_out)
    context = cl.Context([handle])
    return context, cl.CommandQueue(context, handle)


@cache
def program(source, optimised=False):
    """Unoptimised, it is quicker, and some random kernels crash Intel's optimiser."""
    return cl.Program(queue()[0], source).build([] if optimised else ["-cl-opt-disable"], cache_dir=False)


@cache
def kernel(source, name, optimised=False):
    return cl.Kernel(program(source, optimised), name)


def run(source, name, size, local, args, offset=None, optimised=False):
    """The arguments after the run. Arrays are copied first; Python ints are passed as int."""
    context, commands = queue()
    results = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    given = [
        cl.Buffer(context, flags, hostbuf=arg)
        if isinstance(arg, np.ndarray)
        else np.int32(arg)
        if type(arg) is int
        else arg
        for arg in args
    ]
    kernel(source, name, optimised)(commands, size, local, *given, global_offset=offset)
    for result, buffer in zip(results, given, strict=True):
        if isinstance(result, np.ndarray):
            cl.enqueue_copy(commands, result, buffer)
    return results
