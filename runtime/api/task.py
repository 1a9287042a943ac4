"""What a call of a kernel returns."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from runtime.engine.history import ChunkRecord
from runtime.errors import Dropped
from runtime.memory.failures import Failures

if TYPE_CHECKING:
    from runtime.api.blocks import Block

_callbacks = ThreadPoolExecutor(1, "tandem-callbacks")
_waiting_callbacks: set[object] = set()  # that have been added and have not ended


def callbacks_remain() -> bool:
    return bool(_waiting_callbacks)


class _Condition(threading.Condition):
    """Its `with` runs no Python, where Ctrl-C could strike and leave the lock held for good."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class Task(Future[None]):
    """One launch. `result()` returns when its arrays hold the result, and raises if it failed."""

    deadline_s = math.inf  # these two on the clock of `time.perf_counter`
    ended_s = -math.inf

    def __init__(self, id: int, failures: Failures) -> None:
        super().__init__()
        self._condition = _Condition()
        self.set_running_or_notify_cancel()  # it cannot be cancelled
        self.id, self._failures = id, failures
        self.records: list[ChunkRecord] = []

    @property
    def history(self) -> Sequence[ChunkRecord]:
        return self.records

    @property
    def missed(self) -> bool:
        """Waits for it. Whether it was dropped, or had a deadline and failed or ended late."""
        if isinstance(error := self.exception(), Dropped):
            self._failures.forget(error)
            return True
        return self.deadline_s < math.inf and (bool(error) or self.ended_s > self.deadline_s)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if error := super().exception(timeout):
            self._failures.shown(error)
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            self._failures.raise_seen(error)

    def wait(self) -> None:
        self.result()

    def join(self) -> None:
        """Whatever becomes of it."""
        super().exception()

    def add_done_callback(self, fn: Callable[[Future[None]], object]) -> None:
        """It runs in a thread that no task depends on, so it may launch and wait."""
        caller = threading.get_ident()

        def run(task: Future[None]) -> None:
            try:
                fn(task)
            finally:
                _waiting_callbacks.discard(token)

        def call(task: Future[None]) -> None:
            if adding and threading.get_ident() == caller:
                run(task)
            else:
                _callbacks.submit(Future.add_done_callback, task, run)

        adding = True
        _waiting_callbacks.add(token := object())
        super().add_done_callback(call)
        adding = False

    def conclude(self, error: BaseException | None) -> None:
        if error:
            self.set_exception(error)
        else:
            self.set_result(None)


_waking = threading.RLock()


class DirectTask(Task):
    """Making a Future costs nearly as much as a launch. So this becomes one only once it is used as one."""

    _awake = False

    def __init__(self, id: int, block: "Block") -> None:
        self.id, self._block = id, block

    @property
    def history(self) -> Sequence[ChunkRecord]:
        block, index = self._block, self.id - self._block.first_id
        if self.id in block.episode.redone:
            return block.episode.redone[self.id][0]
        return [block.record(index)] if block.end_s and index < len(block.rows) else []

    def done(self) -> bool:
        return self._block.episode.poll()

    def join(self) -> None:
        self._block.episode.finish()

    def result(self, timeout: float | None = None) -> None:
        episode = self._block.episode
        if timeout is None:
            episode.finish()
        elif not episode.done:
            self.exception(timeout)
        if (episode.error or episode.redone) and (error := episode.error_of(self.id)):
            episode.failures.raise_seen(error)

    def __getattr__(self, name: str) -> Any:
        with _waking:
            if not self._awake:
                self._awake = True
                Task.__init__(self, self.id, self._block.episode.failures)
                self._block.episode.notify(self)
        return object.__getattribute__(self, name)
