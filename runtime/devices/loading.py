"""Loads the drivers, which can take longer than all else in a short run, while Python goes on importing."""

import ctypes
import os
import threading
from functools import cache

import pyopencl as cl

from runtime.errors import RunError

FORKED = (
    "OpenCL does not survive a fork: start processes with multiprocessing's spawn method, each with its own Runtime"
)

_loading: list[threading.Thread] = []
_process = cache(os.getpid)  # that has loaded them


@cache
def loader() -> ctypes.CDLL:
    """The OpenCL library that pyopencl uses. Calls through it release the GIL."""
    return ctypes.CDLL(cl._cl.__file__)


def begin_loading() -> None:
    if not _loading:
        count = ctypes.pointer(ctypes.c_uint())
        _loading.append(threading.Thread(target=loader().clGetPlatformIDs, args=(0, None, count)))
        _loading[0].start()


def platforms() -> list[cl.Platform]:
    if _process() != os.getpid():
        raise RunError(FORKED)
    for thread in _loading:
        thread.join()
    try:
        return list(cl.get_platforms())
    except cl.Error:  # the loader's way of saying that there are none
        return []
