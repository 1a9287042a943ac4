"""Loads the drivers, which can take longer than all else in a short run, while Python goes on importing."""

import ctypes
import threading
from functools import cache

import pyopencl as cl

_loading: list[threading.Thread] = []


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
    for thread in _loading:
        thread.join()
    try:
        return list(cl.get_platforms())
    except cl.Error:  # the loader's way of saying that there are none
        return []
