"""A sequence of launches, recorded once and replayed at little more than the driver's own cost."""

import threading
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import TYPE_CHECKING, Self

from runtime.devices.stream import Tokens
from runtime.errors import InputError

if TYPE_CHECKING:
    from runtime.api.launcher import Launcher


class Recording:
    """Made by `Runtime.record`. It keeps its launches' arrays alive."""

    def __init__(self, launcher: "Launcher") -> None:
        self._launcher = launcher
        self._keys: dict[Hashable, int] = {}
        self._tokens: dict[Tokens, Tokens] = {}  # equal ones become the same object, which is quicker to compare
        self._tape: list[tuple[int, Tokens]] = []
        self._calls: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        if self._launcher.recordings.setdefault(threading.get_ident(), self) is not self:
            raise InputError("this thread is recording already")
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        del self._launcher.recordings[threading.get_ident()]

    def __len__(self) -> int:
        return len(self._tape)

    def add(self, key: Hashable, tokens: Tokens, call: Callable[[], object]) -> None:
        self._tape.append((self._keys.setdefault(key, len(self._keys)), self._tokens.setdefault(tokens, tokens)))
        self._calls.append(call)

    def replay(self, times: int = 1) -> None:
        """Start the launches again, on the same arrays with whatever they hold now. Does not wait."""
        launcher, keys = self._launcher, list(self._keys)
        recording = launcher.recordings.get(threading.get_ident())
        if recording is self:
            raise InputError("a recording cannot be replayed inside its own `with`")
        if not isinstance(times, int) or times < 0:
            raise InputError(f"times must be a whole number of at least 0, not {times!r}")
        for _ in range(times):
            position = 0
            while position < len(self._tape):
                with launcher.common.lock:
                    reached = position if recording else launcher.direct.replay(self._tape, keys, position)
                if reached == position:
                    self._calls[position]()
                position = max(reached, position + 1)
        launcher.common.conclude_due()
