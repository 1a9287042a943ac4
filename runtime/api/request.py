"""A call on its way through the runtime."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import schedulers
from runtime.access.boxes import Region, total_bytes
from runtime.access.grid import items
from runtime.devices.residence import Datum
from runtime.engine.dependencies import Span
from runtime.engine.estimates import Operand, Part, Work
from runtime.measure.costs import KernelCosts, LaunchTiming
from runtime.measure.guess import Size
from runtime.memory.locks import Receipt, Use
from runtime.plan.launch import Launch
from runtime.plan.layout import Claim, Layout
from runtime.plan.validity import HOME, Ranges
from runtime.tune.library import Tuning

if TYPE_CHECKING:
    from runtime.api.journal import Remake
    from runtime.api.routing import Route


class Shape:
    """What is known of all launches with one layout."""

    def __init__(self, layout: Layout, costs: KernelCosts, tuning: Tuning) -> None:
        self.layout, self.costs, self.tuning, self.items = layout, costs, tuning, items(layout.grid.whole)
        self.claims = layout.claims(layout.grid.whole)
        group = math.prod(layout.grid.local or (min(layout.granule[0], layout.steady_width),))
        # In operations, a byte from memory costs a CPU less where it can stream than inside a loop.
        byte = 2 if len(layout.summary.operations) > 1 else 0.6
        self.touched_bytes = sum(total_bytes(use.read + use.written) for use in layout.use(layout.grid.whole).values())
        operations = max(layout.footprint.operations, int(byte * self.touched_bytes / self.items))
        self.timing = LaunchTiming(costs, Size(self.items, operations, group))
        self.routes: dict[Hashable, Route] = {}
        self.built: set[Hashable] = set()  # the cases that need no more builds
        self.prompt_waits = 0  # for a launch that ran alone; negative after one that was not waited for
        self.holds_up = False  # running it directly has kept other launches waiting

    @cached_property
    def sliceable(self) -> bool:
        """Whether parts of it can run in turn on one device without sending their results through the host."""
        layout = self.layout
        part = layout.chunk(start := layout.groups // 2, start + max(1, layout.groups // 8))
        return not any(use.atomic or not layout.owns(part, storage) for storage, use in layout.use(part).items())

    @cached_property
    def parts(self) -> list[tuple[Part | None, Part | None]]:
        """What is read and written of each storage."""
        layout = self.layout
        whole, half = layout.use(layout.grid.whole), layout.use(layout.chunk(0, max(1, layout.groups // 2)))

        def part(ranges: Ranges, of_whole: Region, of_half: Region) -> Part | None:
            if not (ranges and of_whole):
                return None
            start, stop, nbytes = ranges[0][0], ranges[-1][1], total_bytes(of_whole)
            return Part(start, stop, min(1, nbytes / (stop - start)), 4 * total_bytes(of_half) < 3 * nbytes)

        return [
            (
                part(claim.needed, whole[each].read + whole[each].changed, half[each].read + half[each].changed),
                part(claim.written, whole[each].written, half[each].written),
            )
            for each, claim in sorted(self.claims.items())
        ]


@dataclass(slots=True, eq=False)
class Request:
    launch: Launch
    shape: Shape
    partition: int | None
    pin: str | None
    refused: dict[str, str]  # by device id, the reason
    lent: list[Use]  # the user's NumPy arrays
    kept_alive: list[object]  # the other arrays, whose ids must not come to stand for new ones
    remake: "Remake"
    able: tuple[str, ...] = ()  # the devices that it is built for
    effective_class: tuple[int, str] = (0, "")  # and why, if the selector may look at it
    repeatable: bool = True  # the same call again may skip the checks
    ties: tuple[Span, ...] = ()  # made-up memory that orders it with tasks that it shares nothing with
    target: schedulers.Request | None = None  # if it has a deadline
    sliced: bool = False  # any cuts will be slices, which run in turn on one device
    failed: bool = False  # a device has, while building it
    started: bool = False  # the engine or a stream has taken over the hold on its arrays
    # While its arrays are held:
    data: list[Datum] = field(default_factory=list)  # the storages, then the images
    borrowed: list[Receipt] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.launch.layout.summary.name

    @property
    def claims(self) -> dict[int, Claim]:
        """By index in `data`."""
        claims, summary = self.shape.claims, self.launch.layout.summary
        for index, param in enumerate(self.launch.images, len(claims)):
            claims = claims | {index: self.data[index].whole_claim(summary.writes(param))}
        return claims

    @property
    def whole_claims(self) -> dict[int, Claim]:
        """Enough for any sizes and scalars."""
        layout = self.launch.layout
        written = {binding.storage for binding in layout.bindings.values() if layout.summary.writes(binding.param)}
        return {storage: datum.whole_claim(storage in written) for storage, datum in enumerate(self.data)}

    @property
    def pinned(self) -> bool:
        """Whether most of its bytes are."""
        return sum([datum.nbytes if datum.pinned else -datum.nbytes for datum in self.data]) > 0

    def work(self) -> Work:
        operands = [
            Operand(
                datum,
                None if datum.blank and not datum.tasks else read,
                written,
                datum.homeward,
                owed=bool(datum.writers or datum.valid.missing(HOME, datum.everything)),
            )
            for datum, (read, written) in zip(self.data, self.shape.parts, strict=False)
        ]
        tied = any(not span.written for span in self.ties)
        return Work(operands, self.shape.timing, tied or bool(self.launch.images) or any(d.overlaps for d in self.data))
