"""Stretches of a chain, each on one device with a Runtime of its own, and the flow of frames through them."""

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from runtime.api.runtime import Runtime
from runtime.api.task import Task
from runtime.jobrun.bound_job import Arrays
from runtime.jobrun.chain import Chain

Done = tuple[Arrays, float]  # a frame's buffers, and when it left a stage


class Station:
    def __init__(
        self, options: Mapping[str, Any], chain: Chain, first: int, last: int, inputs: Collection[str]
    ) -> None:
        """It does not look at the job's pins, which are the planner's business."""
        self.rt = Runtime(**options)
        self.rt.session.library.online = False  # a trial would stall every stage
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


class Source:
    """Frames that were read ahead but never answered come first in the next stream from the same iterator."""

    def __init__(self, frames: Iterable[Any], check: Callable[[int, Any], Arrays]) -> None:
        self.given, self._check, self._count = iter(frames), check, itertools.count()
        self.can_be_read_again = self.given is not frames
        self.unanswered: deque[Arrays] = deque()
        self._reading = threading.Lock()

    def fetch(self) -> Arrays | None:
        return next((self._check(next(self._count), frame) for frame in self.given), None)

    def take_unanswered(self) -> list[Arrays]:
        with self._reading:
            frames, self.unanswered = list(self.unanswered), deque()
        return frames

    def read_ahead(self, room: threading.Semaphore, stopped: threading.Event) -> Generator[Arrays]:
        """Copies. It waits for an earlier stream's thread, which may be in the middle of a fetch."""
        with self._reading:
            earlier = list(self.unanswered)
            while room.acquire() and not stopped.is_set() and (values := earlier.pop(0) if earlier else self._copy()):
                yield values

    def _copy(self) -> Arrays | None:
        if values := self.fetch():
            self.unanswered.append(values := {name: array.copy() for name, array in values.items()})
        return values


def flow(stages: Sequence[Sequence[Station]], source: Source, window: int) -> Generator[tuple[Arrays, float]]:
    """Each frame's buffers and latency, in order. A stage's stations take turns as they become free.

    At most `window` frames are under way. They are fetched in a thread, so that a slow source holds up no result.
    """
    if window == 1:
        while values := source.fetch():
            start_s = time.perf_counter()
            for (station,) in stages:
                values = station(values)
            yield values, time.perf_counter() - start_s
        return
    room, stopped = threading.Semaphore(window), threading.Event()
    coming: queue.SimpleQueue[tuple[Future[Done], float] | BaseException | None] = queue.SimpleQueue()
    with ExitStack() as stack:
        crews = [_Crew(stations, stack) for stations in stages]

        def feed() -> None:
            try:
                with closing(source.read_ahead(room, stopped)) as frames:
                    for values in frames:
                        (future := Future[Done]()).set_result((values, start_s := time.perf_counter()))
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
                source.unanswered.popleft()
                values, end_s = item[0].result()
                room.release()
                yield values, end_s - item[1]
        finally:
            stopped.set()
            room.release()


class _Crew:
    def __init__(self, stations: Sequence[Station], stack: ExitStack) -> None:
        self._threads = stack.enter_context(ThreadPoolExecutor(len(stations), "tandem-stage"))
        self._idle = list(reversed(stations))  # the first, which is the fastest, is taken first

    def take(self, before: Future[Done]) -> Future[Done]:
        return self._threads.submit(self._run, before)

    def _run(self, before: Future[Done]) -> Done:
        (values, _), station = before.result(), self._idle.pop()
        try:
            return station(values), time.perf_counter()
        finally:
            self._idle.append(station)
