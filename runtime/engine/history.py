"""What ran where, and when."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

KEPT_RECORDS = 10_000

Moment = Annotated[float, Meta(ge=-1e9, le=1e9)]


class Phase(Struct, frozen=True):
    """A chunk's writes, its kernel or its reads, from OpenCL's profiling events."""

    start_s: Moment
    end_s: Moment
    busy_s: float  # the commands' own time, without the gaps between them


class ChunkRecord(Struct, frozen=True):
    task: int
    kernel: str
    device: str
    offset: tuple[int, ...]  # in work-items
    size: tuple[int, ...]
    start_s: float  # these two enclose the phases and the host's own copying
    end_s: float
    bytes_in: int
    bytes_out: int
    phases: dict[str, Phase]  # "write", "kernel" and "read", where they took place

    def since(self, origin_s: float, task: int) -> "ChunkRecord":
        """With times counted from `origin_s`, and another number for its task."""
        phases = {name: Phase(p.start_s - origin_s, p.end_s - origin_s, p.busy_s) for name, p in self.phases.items()}
        return replace(
            self,
            task=task,
            start_s=self.start_s - origin_s,
            end_s=self.end_s - origin_s,
            phases=phases,
        )


def kernel_time_s(records: Iterable[ChunkRecord]) -> float:
    """They must have been timed."""
    return sum([record.phases["kernel"].busy_s for record in records])


class History:
    """The latest records. They come in batches, which need not work theirs out until they are read."""

    def __init__(self) -> None:
        self._batches: deque[tuple[int, Callable[[], list[ChunkRecord]]]] = deque()
        self._count = 0

    def add(self, count: int, records: Callable[[], list[ChunkRecord]]) -> None:
        self._batches.append((count, records))
        self._count += count
        while self._count - self._batches[0][0] >= KEPT_RECORDS:
            self._count -= self._batches.popleft()[0]

    def copy(self) -> "History":
        (other := History())._batches = self._batches.copy()
        return other

    def latest(self) -> list[ChunkRecord]:
        return [record for _, records in self._batches for record in records()][-KEPT_RECORDS:]
