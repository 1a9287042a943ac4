"""Stretches of a chain, each on one device with a Runtime of its own, and the flow of frames through them."""

import queue
import threading
import time
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from runtime.api.bound_job import Arrays
from runtime.api.chain import Chain
from runtime.api.runtime import Runtime
from runtime.api.task import Task


class Station:
    def __init__(
        self, options: Mapping[str, Any], chain: Chain, first: int, last: int, inputs: Collection[str]
    ) -> None:
        """It does not look at the job's pins, which are the planner's business."""
        self.rt = Runtime(**options)
        self.rt.launcher.common.library.online = False  # a trial would stall every stage
        try:
            self._stretch = chain.stretch(self.rt, first, last, inputs, pinned=False)
        except BaseException:
            self.rt.close()
            raise
        self.tasks: list[Task] = []  # of the latest frame

    def __call__(self, values: Arrays) -> Arrays:
        """A frame's buffers, with those that this stretch has written."""
        self._stretch.load(values)
        self.tasks = [call() for call in self._stretch.calls]
        self.rt.wait()
        return values | {name: array.copy() for name, array in self._stretch.gives.items()}


def flow(stages: Sequence[Sequence[Station]], frames: Iterable[Arrays], window: int) -> Generator[tuple[Arrays, float]]:
    """Each frame's buffers and latency, in order. A stage's stations take turns as they become free.

    At most `window` frames are under way. They are fetched in a thread, so that a slow source holds up no result.
    """
    if window == 1:
        for values in frames:
            start_s = time.perf_counter()
            for (station,) in stages:
                values = station(values)
            yield values, time.perf_counter() - start_s
        return
    room, stopped = threading.Semaphore(window), threading.Event()
    coming: queue.SimpleQueue[tuple[Future[Arrays], float] | BaseException | None] = queue.SimpleQueue()
    with ExitStack() as stack:
        crews = [_Crew(stations, stack) for stations in stages]

        def feed() -> None:
            try:
                source = iter(frames)
                while room.acquire() and not stopped.is_set() and (values := next(source, None)) is not None:
                    start_s, future = time.perf_counter(), Future[Arrays]()
                    future.set_result({name: array.copy() for name, array in values.items()})
                    for crew in crews:
                        future = crew.take(future)
                    coming.put((future, start_s))
                coming.put(None)
            except BaseException as error:
                coming.put(error)

        threading.Thread(target=feed, name="tandem-frames", daemon=True).start()
        try:
            while item := coming.get():
                if isinstance(item, BaseException):
                    raise item
                values, latency_s = item[0].result(), time.perf_counter() - item[1]
                room.release()
                yield values, latency_s
        finally:
            stopped.set()
            room.release()


class _Crew:
    def __init__(self, stations: Sequence[Station], stack: ExitStack) -> None:
        self._threads = stack.enter_context(ThreadPoolExecutor(len(stations), "tandem-stage"))
        self._idle = list(reversed(stations))  # the first, which is the fastest, is taken first

    def take(self, before: Future[Arrays]) -> Future[Arrays]:
        return self._threads.submit(self._run, before)

    def _run(self, before: Future[Arrays]) -> Arrays:
        values, station = before.result(), self._idle.pop()
        try:
            return station(values)
        finally:
            self._idle.append(station)
