"""Orders tasks by the memory that they share."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

_START, _STOP = attrgetter("start"), attrgetter("stop")


class Span(NamedTuple):
    """Addresses that a task uses."""

    start: int
    stop: int
    written: bool


@dataclass(slots=True)
class _Segment:
    start: int
    stop: int
    writer: int | None
    readers: set[int]  # since that write


class Dependencies:
    """The unfinished users of each stretch of memory."""

    def __init__(self) -> None:
        self._segments: list[_Segment] = []  # disjoint and in order

    def add(self, task: int, spans: Sequence[Span]) -> set[int]:
        """The unfinished tasks that this one must follow."""
        earlier: set[int | None] = set()
        for span in spans:
            for segment in self._exactly(span):
                earlier.add(segment.writer)
                if span.written:
                    earlier |= segment.readers
                    segment.writer, segment.readers = task, set()
                else:
                    segment.readers.add(task)
        return {other for other in earlier if other is not None and other != task}

    def remove(self, task: int, spans: Sequence[Span]) -> None:
        for span in spans:
            where = self._overlapping(span)
            for segment in self._segments[where]:
                segment.readers.discard(task)
                if segment.writer == task:
                    segment.writer = None
            self._segments[where] = [s for s in self._segments[where] if s.readers or s.writer is not None]

    def _overlapping(self, span: Span) -> slice:
        return slice(
            bisect_right(self._segments, span.start, key=_STOP),
            bisect_left(self._segments, span.stop, key=_START),
        )

    def _exactly(self, span: Span) -> list[_Segment]:
        """Segments that together are the span, cutting and adding some as needed."""
        where = self._overlapping(span)
        old = self._segments[where]
        if not old:
            self._segments[where] = old = [_Segment(span.start, span.stop, None, set())]
        if len(old) == 1 and (old[0].start, old[0].stop) == (span.start, span.stop):
            return old
        cuts = sorted({span.start, span.stop, *(s.start for s in old), *(s.stop for s in old)})
        new = []
        for start, stop in pairwise(cuts):
            while old and old[0].stop <= start:
                del old[0]
            inside = old and old[0].start <= start
            new.append(
                _Segment(start, stop, old[0].writer, set(old[0].readers))
                if inside
                else _Segment(start, stop, None, set())
            )
        self._segments[where] = new
        return [segment for segment in new if span.start <= segment.start < span.stop]
