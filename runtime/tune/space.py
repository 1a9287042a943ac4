"""The candidates for one launch on one device, and what can be said of each before it has run."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from runtime.access.grid import Grid
from runtime.job.model import Defines
from runtime.plan.calls import Traits
from runtime.plan.variants import coarsened_dimension
from runtime.tune.results import Candidate, Result

FACTORS = (1, 2, 4, 8)
_USUAL_GROUP = 256
_LARGEST_GROUP = 4096
_VECTOR = 16
_DEEPEST = 8  # the third dimension of a group


class Point(NamedTuple):
    candidate: Candidate
    position: tuple[float, ...]  # candidates about 1 apart have little to do with each other
    handicap: float  # the logarithm of how much slower it is expected to be than a good one


class Target(NamedTuple):
    """One of a job's launches on one device."""

    subject: int
    task: int
    device: str
    result: Result  # with no trials yet
    space: list[Point]
    fixed: str  # why its local size must stay, if so
    estimate_s: float


def points(
    grid: Grid | None,
    traits: Traits,
    units: int,
    factors: Sequence[int],
    defines: Defines = (),
    place: Sequence[float] = (),
) -> list[Point]:
    """There is no `grid` if the launch is tied to it. `place` is the position of the `defines` among the others."""
    if not grid:
        return [Point(Candidate(defines=defines), tuple(place), 0)]
    along, found = coarsened_dimension(grid.size), []
    for factor in [each for each in factors if each <= grid.size[along]] or factors:
        sizes = [-(-size // factor) if dim == along else size for dim, size in enumerate(grid.size)]
        for local in (None, *_local_sizes(sizes, along if factor > 1 else None, traits)):
            if local and local == grid.local:
                continue
            group = local or grid.local or (min(sizes[0], _USUAL_GROUP),)
            width, depth, items = math.log2(group[0]), math.log2((*group, 1, 1)[2]), math.log2(math.prod(group))
            # A CPU's compiler treats groups narrower than its vectors quite differently, for better or worse.
            narrow = not traits.is_gpu and group[0] < _VECTOR
            kinds = ((factor > 1) / 2, (not local) / 2, float(narrow))
            position = (width / 3, depth / 3, items / 3, math.log2(factor) / 3, *kinds, *place)
            found.append(
                Point(Candidate(local, factor, defines), position, _handicap(sizes, group, factor, traits, units))
            )
    return found


def _handicap(sizes: Sequence[int], group: Sequence[int], factor: int, traits: Traits, units: int) -> float:
    def short(have: float, wanted: float) -> float:
        return max(0, math.log2(wanted / have))

    items, groups = math.prod(sizes), math.prod(sizes) / math.prod(group)
    if not traits.is_gpu:
        return 0.1 * short(groups, 4 * units) + 0.1 * short(group[0], min(8, sizes[0])) + 0.03 * (factor > 1)
    # Too few groups leave compute units idle, small ones cost scheduling, and narrow ones waste cache lines.
    shape = short(groups, units) + short(math.prod(group), 128) + short(group[0], min(32, sizes[0]))
    return 0.1 * shape + 0.3 * min(math.log2(factor), short(items, 1024 * units))


def _local_sizes(sizes: Sequence[int], padded: int | None, traits: Traits) -> Iterator[tuple[int, ...]]:
    """In each dimension, the largest divisor between each two powers of two."""
    largest = min(traits.largest_group, _LARGEST_GROUP)
    least = min(32 if traits.is_gpu else 8, math.prod(sizes))
    widths = []
    for dim, size in enumerate(sizes):
        most = min(size, _DEEPEST if dim == 2 else largest)
        fitting = [w for w in range(1, most + 1) if (w & w - 1 == 0 if dim == padded else size % w == 0)]
        widths.append({(width - 1).bit_length(): width for width in fitting}.values())
    for local in product(*widths):
        if least <= math.prod(local) <= largest and local[0] >= min(4, sizes[0]) and traits.takes(local):
            yield local
