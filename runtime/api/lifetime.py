"""What becomes of open runtimes when the interpreter exits, and in a forked child."""

import atexit
import ctypes
import os
import time
import weakref
from typing import TYPE_CHECKING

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


@atexit.register
def _at_exit() -> None:
    until_s, open_ones = time.perf_counter() + GRACE_S, [each for each in launchers if not each.forked]
    for launcher in open_ones:
        if launcher.cancel(until_s):
            launcher.leave()
        else:
            _abandon(launcher)


def _in_child() -> None:
    for launcher in launchers:
        _abandon(launcher)
        launcher.disown()


os.register_at_fork(after_in_child=_in_child)
