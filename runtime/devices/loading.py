"""Loads the drivers, which can take longer than all else in a short run, while Python goes on importing."""

import ctypes
import os
import threading
from functools import cache

import pyopencl as cl

from runtime.devices.libraries import loaded_drivers, shares_drivers_with_parent
from runtime.devices.signals import keeping_handlers
from runtime.errors import RunError

FORKED = (
    "OpenCL does not survive a fork: start processes with multiprocessing's spawn method, each with its own Runtime"
)

_loading: list[threading.Thread] = []
_inherited = shares_drivers_with_parent()  # from a parent that had loaded them, with Tandem or without
_asked = False


def _in_child() -> None:
    global _inherited
    _inherited = _asked or bool(loaded_drivers())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)


@cache
def loader() -> ctypes.CDLL:
    """The OpenCL library that pyopencl uses. Calls through it release the GIL."""
    return ctypes.CDLL(cl._cl.__file__)


def begin_loading() -> None:
    if not _loading:
        count = ctypes.pointer(ctypes.c_uint())
        _loading.append(threading.Thread(target=keeping_handlers()(loader().clGetPlatformIDs), args=(0, None, count)))
        _loading[0].start()


def platforms() -> list[cl.Platform]:
    global _asked
    if _inherited:
        raise RunError(FORKED)
    _asked = True
    for thread in _loading:
        thread.join()
    try:
        return list(cl.get_platforms())
    except cl.Error:  # the loader's way of saying that there are none
        return []
