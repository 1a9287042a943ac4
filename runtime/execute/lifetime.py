"""What becomes of open runtimes when the interpreter exits, and in a forked child."""

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from itertools import takewhile

from runtime.devices.launching import has_ended
from runtime.execute.log import note_times
from runtime.execute.rewriter import rewriters
from runtime.execute.session import Session
from runtime.execute.tickets import Period

GRACE_S = 0.4  # for the kernels that are running, which nothing can stop

sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
waiting_callbacks: set[object] = set()  # that have been added to tasks and have not ended


def _abandon(session: Session) -> None:
    """A driver that is still at work, or whose threads a fork has left behind, must never be shut down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # and so its arrays and OpenCL objects
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Python still ends as usual, with its status; the drivers' destructors are skipped
        libc.on_exit(libc._exit, None)


def _to_finish() -> list[Session]:
    """None if the script has ended by an exception."""
    trace = getattr(sys, "last_traceback", None)  # consoles and debuggers set it too, from further in
    failed = trace and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return [each for each in sessions if not (failed or each.closed)]


def _after_the_script() -> None:
    """While threads can still be started, which callbacks may need. Ctrl-C ends the waiting."""
    try:
        while open_ones := _to_finish():
            again = bool(waiting_callbacks)
            for session in open_ones:
                session.drain()
            if not again:
                return
            time.sleep(0.001)
    except KeyboardInterrupt:
        for session in sessions:
            session.closed = True
        raise


@atexit.register
def _at_exit() -> None:
    """Other threads, and functions that were registered later, may have launched more."""
    finishing = _to_finish()
    try:
        for session in finishing:
            session.closed = True
            session.drain()
    finally:
        until_s = time.perf_counter() + GRACE_S
        for session in [each for each in sessions if not each.forked]:
            if session.cancel(until_s):
                session.tidy_up()
            else:
                _abandon(session)
        for rewriter in [each for each in rewriters if not each.closed]:
            rewriter.close()
    for session in finishing:
        session.failures.raise_first()


def _in_child() -> None:
    rewriters.clear()
    for session in sessions:
        _abandon(session)
        session.closed = session.forked = True
        session.log.guard.reset_after_fork()  # the child has none of the threads that may have held it
        session.log.trouble, session.log.poke = True, bool
        for device in session.devices:
            if device.is_open:
                device.resources.pinned.keep_for_parent()


def salvage(session: Session) -> list[str]:
    """For a process that is about to end, so without the lock. Names what is running, and dates what has ended."""
    running = []
    for line in session.log.work.values():
        tickets = [each for each in line.open.copy() if each not in line.held]
        ended = list(takewhile(lambda each: not each.queued and all(map(has_ended, each.events)), tickets))
        for ticket in ended:
            note_times(ticket)
            ticket.period = Period(line.since_s, time.perf_counter(), ended[0].id, ended[-1].id)
        forms = [ticket.bound.form for ticket in tickets[len(ended) :]]
        running += [f"{form.shape.name} on {line.device.id}" for form in forms if form][:1]
    session.costs.save()
    return running


threading._register_atexit(_after_the_script)  # type: ignore[attr-defined]  # as concurrent.futures does
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
