"""What a task would cost on a device, given where its data is. Wrong estimates cost only time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from runtime.plan.stages import LEAST_PIECE_BYTES, MOST_PIECES
from runtime.plan.validity import HOME, LOST, Ranges, Validity, length
from schedulers import Device

_WORTH_SPLITTING_S = 0.002
_DUPLEX = 0.5  # of the shorter direction's time still adds to the longer's


class Link(Protocol):
    """How the host reaches a device."""

    @property
    def place(self) -> str:
        """The memory that it works in: HOME, or its own id."""

    @property
    def command_s(self) -> float:
        """The fixed cost of a launch."""

    def copy_s(self, nbytes: float, pinned: bool, crowded: bool) -> float: ...


class Timing(Protocol):
    """A launch's kernel time. A machine is `crowded` while other devices work too."""

    def seconds(self, device: str, share: float, crowded: bool) -> float: ...

    def measured(self, device: str) -> bool: ...

    def overrun(self) -> float:
        """What a split takes, over what its parts' estimates say. Devices also hold each other up in the host."""

    def observe_overrun(self, ratio: float) -> None: ...


class Whereabouts:
    """An array as it will be once the work placed so far is done."""

    pinned = False
    place = ""  # the device that last used it, if any has
    loop: Any = None  # of the launches that use it

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    @cached_property
    def expected(self) -> Validity:
        return Validity({HOME: ((0, self.nbytes),) if self.nbytes else ()})


class Part(NamedTuple):
    """The bytes of an array that a whole launch touches."""

    start: int
    stop: int
    density: float = 1.0
    sliced: bool = True  # a share of the groups touches that share of them

    def of(self, low: float, high: float) -> Ranges:
        if not self.sliced:
            return ((self.start, self.stop),)
        width = self.stop - self.start
        return ((self.start + int(low * width), self.start + int(high * width)),)


@dataclass(slots=True)
class Operand:
    data: Whereabouts
    read: Part | None
    written: Part | None
    homeward: bool = False  # what is written must reach host memory before the task is done
    owed: bool = False  # an earlier task's download is only put off until this one's, which so costs nothing more


class Work(NamedTuple):
    operands: Sequence[Operand]
    timing: Timing
    solitary: bool = False  # it may not share a queue with the tasks that it waits for, or that wait for it


class Cost(NamedTuple):
    fetches: list[tuple[str, float]]  # from other devices to the host, first
    up_s: float
    kernel_s: float
    down_s: float
    pieces: int  # in which those three overlap

    @property
    def moving_s(self) -> float:
        return sum([seconds for _, seconds in self.fetches]) + self.up_s + self.down_s

    @property
    def serial_s(self) -> float:
        return self.moving_s + self.kernel_s

    @property
    def overlapped_s(self) -> float:
        bus_s = max(self.up_s, self.down_s) + _DUPLEX * min(self.up_s, self.down_s)
        parts_s, longest_s = self.up_s + self.kernel_s + self.down_s, max(bus_s, self.kernel_s)
        return self.serial_s - (parts_s - longest_s) * (1 - 1 / self.pieces)


def cost_of(
    work: Work, device: str, links: Mapping[str, Link], low: float = 0, high: float = 1, crowded: bool = False
) -> Cost:
    """Of the groups from share `low` up to share `high`."""
    link, fetches, up_s, down_s, flowing = links[device], [], 0.0, 0.0, 0.0
    copies = link.place != HOME
    for operand in work.operands:
        data, read, written = operand.data, operand.read, operand.written
        if read and (missing := data.expected.missing(link.place, read.of(low, high))):
            for source, part in data.expected.away(missing):
                if source != LOST:
                    fetches.append((source, links[source].copy_s(length(part) * read.density, data.pinned, crowded)))
            if copies:
                up_s += link.copy_s(nbytes := length(missing) * read.density, data.pinned, crowded)
                flowing += nbytes * read.sliced
        if written and copies and operand.homeward and not operand.owed:
            down_s += link.copy_s(nbytes := length(written.of(low, high)) * written.density, data.pinned, crowded)
            flowing += nbytes * written.sliced
    kernel_s = link.command_s + work.timing.seconds(device, high - low, crowded)
    return Cost(fetches, up_s, kernel_s, down_s, max(1, min(MOST_PIECES, int(flowing // LEAST_PIECE_BYTES))))


def together_s(seconds: Iterable[float]) -> float:
    """What devices take together over work that takes each this long alone."""
    return 1 / sum([1 / each for each in seconds])


def effective_class(
    given: int | None, work: Work, groups: int, able: Sequence[Device], links: Mapping[str, Link]
) -> tuple[int, str]:
    """The partition class that selectors see, and why."""
    if len(kinds := {device.kind for device in able}) == 1:
        return (10, "only GPUs can run it") if "gpu" in kinds else (0, "only CPUs can run it")
    if given is not None and groups == 1 and 0 < given < 10:
        return 10 * (given >= 5), f"it must run whole, and class {given} leans that way"
    if given is not None:
        return int(given), "as given"
    cpu_s, gpu_s = (
        together_s([cost_of(work, device.id, links).overlapped_s for device in able if device.kind == kind])
        for kind in ("cpu", "gpu")
    )
    measured = all(work.timing.measured(device.id) for device in able)
    why = "from its timings" if measured else "from its source, and any timings so far"
    if groups == 1 or min(cpu_s, gpu_s) < _WORTH_SPLITTING_S:
        return 10 * (gpu_s < cpu_s), why
    tenths = round(10 * cpu_s / (cpu_s + gpu_s))
    probing = max(tenths, 9) if gpu_s < cpu_s else min(tenths, 1)  # a tenth is enough to learn from
    return tenths if measured else probing, why
