"""Errors that the user has yet to see, and the host memory that they have left undefined."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from runtime.engine.history import KEPT_RECORDS
from runtime.memory.locks import Use
from runtime.memory.owners import extent_of, overlap


class Spoiled(NamedTuple):
    """The memory of a NumPy array that a failed task has left undefined."""

    start: int
    stop: int
    owner: object  # kept alive, so that no other array gets the address


class Failures:
    """One runtime's errors that no `result()` has raised yet."""

    def __init__(self) -> None:
        self._unseen: dict[BaseException, None] = {}
        self.spoiled: dict[BaseException, list[Spoiled]] = {}  # until the user knows, and so may have refilled them

    def spoil(self, error: BaseException, memory: Spoiled) -> None:
        own = self.spoiled.setdefault(error, [])
        if not any(each[:2] == memory[:2] for each in own):
            own.append(memory)
        spoiling[self] = None

    def spoiler(self, start: int, stop: int) -> BaseException | None:
        pairs = self.spoiled.copy().items()
        return next((error for error, own in pairs for each in own if overlap(each[:2], (start, stop))), None)

    def add(self, error: BaseException) -> None:
        if len(self._unseen) < KEPT_RECORDS:
            self._unseen[error] = None

    def shown(self, error: BaseException) -> None:
        self.spoiled.pop(error, None)
        if not self.spoiled:
            spoiling.pop(self, None)

    def forget(self, error: BaseException) -> None:
        self._unseen.pop(error, None)
        self.shown(error)

    def raise_seen(self, error: BaseException) -> None:
        self.forget(error)
        raise error

    def raise_first(self) -> None:
        if self._unseen:
            raise next(iter(self.clear()))

    def clear(self) -> Iterable[BaseException]:
        unseen, self._unseen, self.spoiled = self._unseen, {}, {}
        spoiling.pop(self, None)
        return unseen


spoiling: dict[Failures, None] = {}  # those that have any spoiled memory


def refuse_spoiled(uses: Sequence[Use], but: Failures | None = None) -> None:
    """Raise the error that has left something undefined that they read."""
    for failures in spoiling.copy():
        for use in uses if failures is not but else ():
            if use.read and (error := failures.spoiler(*extent_of(use.array))):
                failures.raise_seen(error)
