"""What a selector sees and what it returns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

Kind: TypeAlias = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Device:
    id: str
    kind: Kind
    name: str = ""
    standin: bool = False


@dataclass(frozen=True, eq=False)
class Task:
    """One launch of a kernel."""

    id: int  # in order of submission
    name: str
    partition: int  # tenths for the GPU; 0 or 10 if it cannot be split or only one kind can run it
    items: int  # work-items
    groups: int  # it can be cut between any two of these; 1 if it must run whole
    devices: frozenset[str]  # the ids of those that may run it


@dataclass(frozen=True)
class Placement:
    """Run the task's groups from `start` up to `stop` on a device."""

    task: Task
    start: int
    stop: int
    device: Device


@dataclass(frozen=True)
class WakeAt:
    """Ask the selector again at this time on the view's clock, even if nothing else happens."""

    time_s: float


class Heap(Protocol):
    """Ready tasks, best first."""

    def __iter__(self) -> Iterator[Task]: ...

    def __getitem__(self, rank: int) -> Task: ...

    def __len__(self) -> int: ...


class View(Protocol):
    """The machine and the waiting work, read-only. Valid only during the selector's call."""

    @property
    def now_s(self) -> float: ...

    @property
    def devices(self) -> tuple[Device, ...]: ...

    @property
    def largest_items(self) -> int:
        """The work-items of the largest task submitted since the machine was last idle."""

    @property
    def ready(self) -> Heap:
        """Every task that has unplaced groups and waits for no other, oldest first."""

    @property
    def cpu_only(self) -> Heap:
        """Class 0, most work-items first."""

    @property
    def gpu_only(self) -> Heap:
        """Class 10, most work-items first."""

    @property
    def mixed(self) -> Heap:
        """Classes 1 to 9, nearest to 5 first, then most work-items."""

    @property
    def cpu_leaning(self) -> Heap:
        """Classes 1 to 4, in the order of `mixed`."""

    @property
    def gpu_leaning(self) -> Heap:
        """Classes 5 to 9, in the order of `mixed`."""

    def free(self, kind: Kind | None = None, task: Task | None = None) -> list[Device]:
        """Devices with an empty queue, longest idle first; of `kind` and able to run `task`, if given."""

    def unplaced(self, task: Task) -> list[tuple[int, int]]:
        """The ranges of a ready task's groups that are still to be placed."""


# Called whenever something has changed, and again until it places nothing.
Selector: TypeAlias = Callable[[View], Iterable[Placement | WakeAt] | None]
