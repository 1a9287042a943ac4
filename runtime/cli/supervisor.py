"""Runs a command in a child process, because nothing within a process can stop or outlive a kernel.

A crash does not end the child at once: Python's handler returns, so the thread only faults again and again
while the others can still say what was running. The parent hears of it, and ends the child whatever state it is in.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable

from runtime import breadcrumbs

INTERRUPTED = 130
_CRASHES = [each for each in signal.Signals if each.name in ("SIGSEGV", "SIGBUS", "SIGILL", "SIGTRAP")]
_SETTLING_S = 0.1  # for the kernels that ended just before a crash to be recorded
_ANSWER_S, _REPORT_S = 1, 30  # that the child gets to begin its last words, and to end them

witnesses: list[Callable[[], list[str]]] = []  # name kernels that may be running outside this process
last_words: list[Callable[[str], None]] = []  # are given the error, while the command may be anywhere


def supervise(command: Callable[[], int], timeout_s: float | None) -> int:
    (alarms, alarm), (orders, order), (answers, answer) = os.pipe(), os.pipe(), os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)  # gets the number of each signal, from both processes
    signal.signal(signal.SIGCHLD, _ignore)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _ignore)
    if child := os.fork():
        os._exit(_watch(child, alarms, order, answers, timeout_s))
    os.close(order)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in _CRASHES:
        signal.signal(number, _ignore)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    threading.Thread(target=_await_order, args=(orders, answer, timeout_s), daemon=True).start()
    if (status := command()) == INTERRUPTED:
        os._exit(status)
    return status


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, it lets the number reach the wake-up pipe."""


def _interrupt(*_: object) -> None:
    """Once, though a terminal tells both processes and the parent passes it on."""
    signal.signal(signal.SIGINT, _ignore)
    raise KeyboardInterrupt


def _cause(number: int, timeout_s: float | None) -> str:
    if number == signal.SIGALRM:
        return f"it did not end within --timeout {timeout_s:g} s"
    return (
        "it was killed, perhaps for lack of memory"
        if number == signal.SIGKILL
        else f"it crashed ({signal.strsignal(number)})"
    )


def _watch(child: int, alarms: int, order: int, answers: int, timeout_s: float | None) -> int:
    signal.signal(signal.SIGALRM, _ignore)
    signal.setitimer(signal.ITIMER_REAL, timeout_s or 0)
    number, status = 0, None
    while status is None and number not in (*_CRASHES, signal.SIGALRM, signal.SIGINT):
        number, status = os.read(alarms, 1)[0], _status(child, 0)
    if status is None:
        if number == signal.SIGINT:
            os.kill(child, number)
        else:
            os.write(order, bytes([number]))
        status = _status(child, _ANSWER_S)
    answered = bool(select.select([answers], [], [], 0)[0])
    if status is None and (status := _status(child, _REPORT_S * answered)) is None:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    elif status >= 0:
        return status
    elif number not in (signal.SIGALRM, signal.SIGINT):
        number = -status
    if number == signal.SIGINT:
        print("interrupted", file=sys.stderr, flush=True)
        return INTERRUPTED
    if not answered:
        _tell(_cause(number, timeout_s), [])
    return 1


def _status(child: int, within_s: float) -> int | None:
    """Negative for a signal."""
    until_s = time.monotonic() + within_s
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() >= until_s:
            return None
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(ended[1])


def _tell(cause: str, running: list[str]) -> str:
    latest = breadcrumbs.read()
    message = cause + (
        f" while running kernel {' and kernel '.join(running)}"
        if running
        else latest and f"; it had last been {latest}"
    )
    print(f"error: the run was stopped: {message}", file=sys.stderr, flush=True)
    return message


def _await_order(orders: int, answer: int, timeout_s: float | None) -> None:
    try:
        (number,) = os.read(orders, 1)  # there is none if the parent has been killed
        time.sleep(_SETTLING_S)
        running = [name for witness in witnesses for name in witness()]
        if lifetime := sys.modules.get("runtime.execute.lifetime"):
            with contextlib.suppress(Exception):
                running += [name for session in lifetime.sessions for name in lifetime.salvage(session)]
        message = _tell(_cause(number, timeout_s), running)
        os.write(answer, b".")
        for speak in last_words:
            speak(message)
    finally:
        os._exit(1)
