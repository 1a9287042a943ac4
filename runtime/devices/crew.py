"""Threads that copy host memory, start launches or wait for them."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue


class Job:
    __slots__ = ("_done", "_error", "_work", "end_s")

    def __init__(self, work: Callable[[], object]) -> None:
        self._work, self._done = work, threading.Lock()
        self._error: Exception | None = None
        self.end_s = 0.0  # until it has ended
        self._done.acquire()

    def run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self._error = error
        del self._work  # an idle thread must keep no user's array alive
        self.end_s = time.perf_counter()
        self._done.release()

    def join(self) -> None:
        """Whatever becomes of it."""
        with self._done:
            pass

    def wait(self) -> None:
        self.join()
        if self._error:
            raise self._error


class Crew:
    """Not a ThreadPoolExecutor, which Python waits for at exit, even behind a kernel that never ends.

    Its bookkeeping would also run in the copying threads. One that has just copied megabytes has nothing
    of the interpreter left in its caches, so each line of Python that it runs is slow, and holds the GIL.
    """

    def __init__(self, size: int, name: str) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=_serve, args=[self._jobs], name=f"tandem-{name}", daemon=True) for _ in range(size)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, work: Callable[[], object]) -> Job:
        self._jobs.put(job := Job(work))
        return job

    def __del__(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)


def _serve(jobs: "SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        job.run()
        del job
