"""What becomes of open runtimes when the interpreter exits, and in a forked child."""

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING

from runtime.api.task import callbacks_remain

if TYPE_CHECKING:
    from runtime.api.launcher import Launcher

GRACE_S = 0.4  # for the kernels that are running, which nothing can stop

launchers: "weakref.WeakSet[Launcher]" = weakref.WeakSet()


def _abandon(launcher: "Launcher") -> None:
    """A driver that is still at work, or whose threads a fork has left behind, must never be shut down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(launcher))  # and so its arrays and OpenCL objects
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Python still ends as usual, with its status; the drivers' destructors are skipped
        libc.on_exit(libc._exit, None)


def _to_finish() -> "list[Launcher]":
    """None if the script has ended by an exception."""
    trace = getattr(sys, "last_traceback", None)  # consoles and debuggers set it too, from further in
    failed = trace and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return [each for each in launchers if not (failed or each.closed)]


def _after_the_script() -> None:
    """While threads can still be started, which callbacks may need. Ctrl-C ends the waiting."""
    try:
        while open_ones := _to_finish():
            again = callbacks_remain()
            for launcher in open_ones:
                launcher.finish_submitted()
            if not again:
                return
            time.sleep(0.001)
    except KeyboardInterrupt:
        for launcher in launchers:
            launcher.closed = True
        raise


@atexit.register
def _at_exit() -> None:
    """Other threads, and functions that were registered later, may have launched more."""
    finishing = _to_finish()
    try:
        for launcher in finishing:
            launcher.closed = True
            launcher.finish_submitted()
    finally:
        until_s = time.perf_counter() + GRACE_S
        for launcher in [each for each in launchers if not each.forked]:
            if launcher.cancel(until_s):
                launcher.leave()
            else:
                _abandon(launcher)
    for launcher in finishing:
        launcher.common.failures.raise_first()


def _in_child() -> None:
    for launcher in launchers:
        _abandon(launcher)
        launcher.disown()


threading._register_atexit(_after_the_script)  # type: ignore[attr-defined]  # as concurrent.futures does
os.register_at_fork(after_in_child=_in_child)
