"""Threads that copy host memory."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue


class Job:
    __slots__ = ("_done", "_error", "_work", "end_s")

    def __init__(self, work: Callable[[], object]) -> None:
        self._work, self._done = work, threading.Lock()
        self._error: Exception | None = None
        self.end_s = 0.0
        self._done.acquire()

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self._error = error
        del self._work  # an idle thread must keep no user's array alive
        self.end_s = time.perf_counter()
        self._done.release()

    def wait(self) -> None:
        with self._done:
            if self._error:
                raise self._error


class Crew:
    """Not a ThreadPoolExecutor, whose bookkeeping would run in the copying threads.

    A thread that has just copied megabytes has nothing of the interpreter left in its caches, so
    each line of Python that it runs is slow, and it holds the GIL meanwhile.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        for _ in range(size):
            threading.Thread(target=_serve, args=[self._jobs], name="tandem-copy", daemon=True).start()

    def start(self, work: Callable[[], object]) -> Job:
        self._jobs.put(job := Job(work))
        return job

    def __del__(self) -> None:
        for _ in range(self._size):
            self._jobs.put(None)


def _serve(jobs: "SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        job.run()
