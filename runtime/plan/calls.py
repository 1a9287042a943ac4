"""What a driver is given for one chunk: a source, leading arguments and NDRanges, under a tuned setting or none."""

import math
from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from runtime.access.grid import Chunk, Grid
from runtime.access.transform import coarsened, launch_arguments
from runtime.errors import InputError
from runtime.plan.layout import Layout

MOST_COARSENING = 64
_LEAST_GROUP = 32

NdRange: TypeAlias = tuple[tuple[int, ...], tuple[int, ...] | None, tuple[int, ...] | None]  # size, local, offset


class Setting(NamedTuple):
    """How one device runs a kernel. Only one whose layout is not `tied` may have any but the default."""

    local: tuple[int, ...] | None = None  # None: as the launch says
    coarsen: int = 1  # work-items that one of the device's stands for


DEFAULT = Setting()


class Traits(NamedTuple):
    """What a call must know of a device."""

    largest_group: int
    largest_local: tuple[int, ...]
    is_gpu: bool  # a stand-in is not
    lock_step: bool  # neighbouring work-items share instructions, so they should touch neighbouring memory

    def takes(self, local: tuple[int, ...]) -> bool:
        return math.prod(local) <= self.largest_group and all(map(int.__le__, local, self.largest_local))


class KernelCall(NamedTuple):
    text: str
    leading: list[bytes]  # arguments before the kernel's own
    ranges: list[NdRange]
    regrouped: bool  # its local size is a tuned one, which it can do without


def coarsening(given: object) -> dict[str, int]:
    """A user's factors, by kind of device."""
    factors: Mapping[Any, Any] = (
        given if isinstance(given, Mapping) else {} if given is None else {"cpu": given, "gpu": given}
    )
    for kind, factor in factors.items():
        if kind not in ("cpu", "gpu"):
            raise InputError(f"coarsen has a factor for cpu and one for gpu, not for {kind!r}")
        if not (isinstance(factor, Integral) and 1 <= int(factor) <= MOST_COARSENING):
            raise InputError(f"coarsen must be a whole number from 1 to {MOST_COARSENING}, not {factor!r}")
    return {kind: int(factor) for kind, factor in factors.items()}


def coarsened_dimension(grid: Grid) -> int:
    """The last, which keeps rows together and lets the compiler reuse what neighbouring rows both load."""
    return max([dim for dim, size in enumerate(grid.size) if size > 1], default=0)


def _source_text(layout: Layout, bases: list[int] | None, setting: Setting, traits: Traits) -> str:
    if setting.coarsen == 1:
        return layout.source.text if bases is None and not _needs_restoring(layout) else layout.edits.chunk_source
    along = coarsened_dimension(layout.grid)
    return coarsened(layout.edits.coarse_source, setting.coarsen, along, traits.lock_step and not along)


def _needs_restoring(layout: Layout) -> bool:
    """Even when it runs whole."""
    return layout.summary.sees_launch and layout.grid.uneven and not layout.driver_evens


def plan_call(layout: Layout, chunk: Chunk, bases: list[int] | None, setting: Setting, traits: Traits) -> KernelCall:
    """`bases` are the layout's, for this chunk."""
    coarse = setting.coarsen > 1
    if bases is None and (coarse or _needs_restoring(layout)):
        bases = [0 for param in layout.summary.params if param.kind == "global"]
    leading = [] if bases is None else launch_arguments(layout.grid, chunk, bases, coarse)
    ranges = nd_ranges(layout, chunk, setting, traits)
    return KernelCall(_source_text(layout, bases, setting, traits), leading, ranges, bool(setting.local))


def nd_range(grid: Grid) -> NdRange:
    return grid.size, grid.local, grid.offset if any(grid.offset) else None


@lru_cache(maxsize=1024)
def nd_ranges(layout: Layout, chunk: Chunk, setting: Setting, traits: Traits) -> list[NdRange]:
    """The last is the largest."""
    grid, usual = layout.grid, layout.ranges(chunk, traits.largest_group, not traits.is_gpu)
    along = coarsened_dimension(grid) if setting.coarsen > 1 else None
    if local := setting.local and _fitted(layout, chunk, setting.local, along, not traits.is_gpu):
        usual = [(chunk, local)]
    if along is None:
        extents = [(grid.extent(part), local) for part, local in reversed(usual)]
        return [nd_range(Grid(size, local, offset)) for (offset, size), local in extents]
    local, sizes = usual[0][1] if len(usual) == 1 else None, list(grid.extent(chunk)[1])
    step = local[along] if local else 1 if along else _LEAST_GROUP * 2  # the coarse kernel skips what is too many
    sizes[along] = -(-sizes[along] // (setting.coarsen * step)) * step
    return [(tuple(sizes), local, None)]


def _fitted(
    layout: Layout, chunk: Chunk, local: tuple[int, ...], padded: int | None, steady: bool
) -> tuple[int, ...] | None:
    """As much of the local size as divides the chunk, unless that is too little. For `steady`, see `Layout.ranges`."""
    extents, granule = [stop - start for start, stop in chunk], layout.granule[layout.dim]
    if steady and chunk != layout.grid.whole and extents[layout.dim] % granule == 0:
        extents[layout.dim] = granule
    fitted = tuple([width if dim == padded else math.gcd(width, extents[dim]) for dim, width in enumerate(local)])
    return fitted if math.prod(fitted) >= min(_LEAST_GROUP, math.prod(local)) else None
