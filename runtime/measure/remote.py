"""An object in a process of its own, which starts from nothing and may crash or hang without harm."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

from runtime.errors import RunError, TandemError

_LONGEST_S = 1e6  # that the system can be asked to wait


class Lost(RunError):
    """The process crashed or took too long. The next call starts another."""


class Remote:
    def __init__(self, make: Callable[[], object], environment: Mapping[str, str] | None = None) -> None:
        self._make, self._environment = make, dict(environment or {})
        self._running: tuple[Any, Connection] | None = None

    def call(self, method: str, *args: object, timeout_s: float | None = None) -> Any:
        if not self._running:
            context = multiprocessing.get_context("spawn")  # OpenCL does not survive a fork
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._make, self._environment, theirs), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
        process, pipe = self._running
        try:
            pipe.send((method, args))
            if not pipe.poll(timeout_s and min(timeout_s, _LONGEST_S)):
                self.stop()
                raise Lost(f"it did not end within {timeout_s:.3g} s")
            answer = pipe.recv()
        except (EOFError, OSError):
            process.join(1)
            self.stop()
            status = process.exitcode or 0
            raise Lost(f"it crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})") from None
        if isinstance(answer, TandemError | OSError | MemoryError):
            raise answer
        return answer

    def stop(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _serve(make: Callable[[], object], environment: Mapping[str, str], pipe: Connection) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what kernels print, once for each of many runs
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()
    served = None
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            served = served or make()
            pipe.send(getattr(served, method)(*args))
        except (TandemError, OSError, MemoryError) as error:
            pipe.send(error)


def _follow_parent() -> None:
    """A kernel that never ends must not outlive a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
