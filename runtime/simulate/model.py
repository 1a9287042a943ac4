"""A described machine, and a graph of kernels with described costs."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from runtime.engine.dependencies import Dependencies, Span
from runtime.engine.estimates import Part
from runtime.errors import InputError
from runtime.plan.validity import HOME
from schedulers import Device
from schedulers.contract import Kind

BUS_BYTES_PER_S = 25e9
COMMAND_S = 20e-6
MOST_DEVICES = 1024


class DescribedLink(NamedTuple):
    place: str
    bytes_per_s: float
    command_s: float = COMMAND_S

    def copy_s(self, nbytes: float, pinned: bool = False, crowded: bool = False) -> float:
        return 0.0 if self.place == HOME else self.command_s + nbytes / self.bytes_per_s


class DescribedTiming(NamedTuple):
    whole_s: Mapping[str, float]

    def seconds(self, device: str, share: float, crowded: bool) -> float:
        return self.whole_s[device] * share

    def measured(self, device: str) -> bool:
        return True

    def overrun(self) -> float:
        return 1

    def observe_overrun(self, ratio: float) -> None:
        """Described costs stay as they are."""


@dataclass(frozen=True)
class Machine:
    """The CPUs work in host memory. Each GPU has a bus of its own to it."""

    devices: tuple[Device, ...]
    links: Mapping[str, DescribedLink]

    @classmethod
    def parse(cls, text: str, bytes_per_s: float = BUS_BYTES_PER_S) -> "Machine":
        """From a list such as `gpu:4,cpu:2`."""
        counts: dict[Kind, int] = {"gpu": 0, "cpu": 0}
        for entry in text.lower().split(","):
            if not (match := re.fullmatch(r"\s*(cpu|gpu)(?::(\d{1,9}))?\s*", entry)):
                raise InputError(f"machine {text!r}: {entry!r} is not cpu, gpu, cpu:N or gpu:N")
            counts["cpu" if match[1] == "cpu" else "gpu"] += int(match[2] or 1)
        if not 0 < sum(counts.values()) <= MOST_DEVICES:
            raise InputError(f"machine {text!r}: it must have from 1 to {MOST_DEVICES} devices")
        devices = tuple(
            Device(f"{kind}{n}", kind, f"simulated {kind.upper()}") for kind in counts for n in range(counts[kind])
        )
        places = {device.id: device.id if device.kind == "gpu" else HOME for device in devices}
        return cls(devices, {id: DescribedLink(place, bytes_per_s) for id, place in places.items()})

    def with_lanes(self, count: int) -> "Machine":
        later = [
            replace(each, id=f"{each.id}.{n}") for each in self.devices if each.kind == "gpu" for n in range(1, count)
        ]
        links = {lane.id: self.links[lane.hardware]._replace(place=lane.id) for lane in later}
        return Machine((*self.devices, *later), {**self.links, **links})


class Usage(NamedTuple):
    array: int
    read: Part | None
    written: Part | None
    homeward: bool = False


class Step(NamedTuple):
    name: str
    seconds: Mapping[str, float]  # whole, on each kind of device that may run it
    usages: Sequence[Usage]
    groups: int
    items: int
    partition: int | None = None
    fill: float = 1  # the share of a GPU that it keeps busy
    likeness: Hashable = None  # the same for like launches


class Graph(NamedTuple):
    array_bytes: Sequence[int]  # all start in host memory
    steps: Sequence[Step]

    def leaders(self) -> list[set[int]]:
        """For each step, those that it must follow."""
        dependencies = Dependencies()
        return [dependencies.add(index, spans(step)) for index, step in enumerate(self.steps)]


def spans(step: Step, first: int = 0) -> list[Span]:
    """`first` numbers the graph's first array."""
    return [Span(first + usage.array, first + usage.array + 1, usage.written is not None) for usage in step.usages]


def kernel_seconds(step: Step, machine: Machine) -> dict[str, float]:
    """By the id of each device that may run the step."""
    return {device.id: step.seconds[device.kind] for device in machine.devices if device.kind in step.seconds}
