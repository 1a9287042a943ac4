"""Holds Ctrl-C back while the runtime's state is half changed."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in conversions that take longer than a launch
import threading
from types import FrameType
from typing import Any


class Uninterrupted:
    """A context for brief work. Python interrupts only the main thread."""

    _handler: Any = None
    _frame: FrameType | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread() and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._frame = frame

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._frame:
                self._handler(_signal.SIGINT, self._frame)
