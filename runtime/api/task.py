"""What a call of a kernel returns."""

from collections.abc import Callable
from concurrent.futures import Future

from runtime.engine.history import ChunkRecord


class Task(Future[None]):
    """One launch. `result()` returns when its arrays hold the result, and raises if it failed."""

    def __init__(self, id: int, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # it cannot be cancelled
        self.id, self._on_wait = id, on_wait
        self.history: list[ChunkRecord] = []
        self.error_seen = False

    def result(self, timeout: float | None = None) -> None:
        self._on_wait()
        self.error_seen = self.exception(timeout) is not None
        super().result()
