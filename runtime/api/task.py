"""What a call of a kernel returns."""

from collections.abc import Callable
from concurrent.futures import Future

from runtime.engine.history import ChunkRecord


class Task(Future[None]):
    """One launch. `result()` returns when its arrays hold the result, and raises if it failed."""

    def __init__(self, id: int, help_with: Callable[[int], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # it cannot be cancelled
        self.id, self._help_with = id, help_with
        self.history: list[ChunkRecord] = []
        self.error_seen = False

    def result(self, timeout: float | None = None) -> None:
        if timeout is None:
            self._help_with(self.id)
        self.error_seen = self.exception(timeout) is not None
        super().result()
