"""Cuts a chain into the stages whose slowest is fastest, and of those the most even. Exact, by dynamic programming.

A state is the cores used so far; a pass finds each state's best way to every cut, one stage at a time.

The variance does not add up over stages. But it is the least mean square distance of the stage times from any
centre, and for a given centre that does add up. So the second search is over centres, by branch and bound.
"""

import heapq
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError

MOST_LAYERS = 2000
_MOST_MOVES, _MOST_WORK = 200_000, 2e9  # between states; and those times the pairs of cuts
_BLOCK = 1 << 17  # numbers at a time, which stay in the cache
_TIE = 1e-12

Floats = NDArray[np.float64]


class NoPlan(InputError):
    """The resources cannot take the layers."""


class Resource(NamedTuple):
    """So many cores of one pool. Times may be infinite, for a layer that it cannot run."""

    name: str
    pool: str
    cores: int
    times: Sequence[float]  # of each layer
    before: Sequence[float] | float = 0  # what a stage pays for beginning with each layer
    after: Sequence[float] | float = 0  # and for ending with it


class Stage(NamedTuple):
    resource: str
    first: int
    last: int
    time: float


class Plan(NamedTuple):
    bottleneck: float
    variance: float
    stages: list[Stage]


class _Level(NamedTuple):
    """The moves that add one more stage, sorted by the state that they lead to."""

    sources: NDArray[np.intp]
    resources: NDArray[np.intp]
    targets: NDArray[np.intp]
    final: NDArray[np.bool_]  # by target: whether a plan may end there


def plan(resources: Sequence[Resource], cores: Mapping[str, int], ordered: bool = False) -> Plan:
    """With `ordered`, every core of every pool is used, in the order of `cores`."""
    layers = len(resources[0].times)
    levels, times = _levels(resources, cores, ordered, layers), np.stack(list(map(_stage_times, resources)))
    reach = _sweep(levels, times, np.maximum)
    if (bottleneck := _ends(levels, reach).min(initial=np.inf)) == np.inf:
        needs = "each core a stage of at least one layer" if ordered else "every layer a resource"
        raise NoPlan(f"no plan gives {needs}, with {layers} layer(s) on {', '.join(r.name for r in resources)}")
    times[times > bottleneck * (1 + _TIE)] = np.inf
    levels = _pruned(levels, times, [each <= bottleneck * (1 + _TIE) for each in reach])
    moves = _evenest(levels, times / (bottleneck or 1))
    stages = [Stage(resources[r].name, start, stop - 1, float(times[r, start, stop])) for r, start, stop in moves]
    return Plan(max(stage.time for stage in stages), statistics.pvariance([stage.time for stage in stages]), stages)


def _stage_times(resource: Resource) -> Floats:
    """From each cut to each later one."""
    layers = len(resource.times)
    forward = np.triu(np.ones((layers, layers), bool))
    sums = np.where(forward, np.asarray(resource.times, float), 0).cumsum(axis=1)
    times = np.full((layers + 1, layers + 1), np.inf)
    times[:-1, 1:] = np.where(forward, sums + np.reshape(resource.before, (-1, 1)) + resource.after, np.inf)
    return times


def _levels(resources: Sequence[Resource], cores: Mapping[str, int], ordered: bool, layers: int) -> list[_Level]:
    pools, levels, total = list(cores), list[_Level](), 0
    takes = [(index, pools.index(each.pool), each.cores) for index, each in enumerate(resources)]
    states = [tuple(cores.values())]  # the cores left
    while len(levels) < layers:
        moves = sorted(
            ((*left[:pool], left[pool] - count, *left[pool + 1 :]), source, index)
            for source, left in enumerate(states)
            for index, pool, count in takes
            if count <= left[pool] and not (ordered and any(left[:pool]))
        )
        if not moves:
            break
        if (total := total + len(moves)) > _MOST_MOVES or total * layers**2 > _MOST_WORK:
            raise InputError(f"{layers} layers on that many cores and groups are too many to plan exactly")
        numbers = {left: number for number, left in enumerate(dict.fromkeys(move[0] for move in moves))}
        states, columns = list(numbers), np.array([(source, index, numbers[left]) for left, source, index in moves]).T
        levels.append(_Level(*columns, np.array([not (ordered and any(left)) for left in states])))  # type: ignore[call-arg]
    return levels


def _sweep(levels: Sequence[_Level], costs: Floats, join: np.ufunc) -> list[Floats]:
    """For each number of stages from 0, the least cost of reaching each state at each cut."""
    cuts = costs.shape[1]
    best = [np.where(np.arange(cuts) == 0, 0, np.inf)[None]]
    step = max(1, _BLOCK // cuts**2)
    for sources, resources, targets, final in levels:
        reached, before = np.full((len(final), cuts), np.inf), best[-1]
        for start in range(0, len(sources), step):
            part = slice(start, start + step)
            live = np.flatnonzero(before[sources[part]].min(axis=0) < np.inf)
            if len(live):
                rows = slice(live[0], live[-1] + 1)
                joined = join(before[sources[part], rows, None], costs[resources[part], rows])
                np.minimum.at(reached, targets[part], joined.min(axis=1))
        best.append(reached)
    return best


def _ends(levels: Sequence[_Level], best: Sequence[Floats]) -> Floats:
    """The least cost of a whole plan with one stage, two, and so on."""
    return np.array([each[level.final, -1].min(initial=np.inf) for level, each in zip(levels, best[1:], strict=True)])


def _pruned(levels: Sequence[_Level], times: Floats, reached: Sequence[NDArray[np.bool_]]) -> list[_Level]:
    """Only the moves that some plan with finite times makes."""
    possible, kept = (times < np.inf).astype(np.float32), []
    onward = np.zeros_like(reached[-1])  # the states and cuts from which a plan can be finished
    for level, before in zip(reversed(levels), reversed(reached[:-1]), strict=True):
        onward[level.final, -1] = True
        starts = np.einsum("rij,sj->rsi", possible, onward.astype(np.float32), optimize=len(before[0]) > 64) > 0
        useful = starts[level.resources, level.targets] & before[level.sources]
        onward = np.zeros_like(before)
        np.logical_or.at(onward, level.sources, useful)
        moves = useful.any(axis=1)
        kept.append(_Level(level.sources[moves], level.resources[moves], level.targets[moves], level.final))
    return kept[::-1]


def _path(levels: Sequence[_Level], costs: Floats, best: Sequence[Floats], count: int) -> list[tuple[int, int, int]]:
    """The resource, start and stop of each stage of the cheapest plan with `count` of them."""
    state, cut = int(np.where(levels[count - 1].final, best[count][:, -1], np.inf).argmin()), costs.shape[1] - 1
    path = []
    for level, before in zip(reversed(levels[:count]), reversed(best[:count]), strict=True):
        sources, resources = level.sources[level.targets == state], level.resources[level.targets == state]
        move, start = divmod(int((before[sources] + costs[resources, :, cut]).argmin()), costs.shape[1])
        path.append((int(resources[move]), start, cut))
        state, cut = int(sources[move]), start
    return path[::-1]


def _evenest(levels: Sequence[_Level], times: Floats) -> list[tuple[int, int, int]]:
    """The times are at most 1, and so is the best centre."""
    counts = np.arange(1, len(levels) + 1)
    found: list[tuple[float, int, Any]] = []
    lines: dict[float, Floats] = {}  # by count: the least mean square distance from a centre, less the centre's square

    def visit(centre: float) -> None:
        best = _sweep(levels, costs := (times - centre) ** 2, np.add)
        means = _ends(levels, best) / counts
        path = _path(levels, costs, best, int(means.argmin()) + 1)
        found.append((float(np.var([times[move] for move in path])), len(path), path))
        lines[centre] = means[means < np.inf] - centre**2

    def bound(low: float, high: float) -> tuple[float, float, float, float]:
        """Each of the lines is concave in the centre, so it lies above its chord."""
        slopes = (lines[high] - lines[low]) / (high - low)
        centres = np.clip(-slopes / 2, low, high)
        least = lines[low] + slopes * (centres - low) + centres**2
        return float(least.min()), float(centres[least.argmin()]), low, high

    visit(0)
    visit(1)
    open_ranges = [bound(0, 1)]
    while open_ranges[0][0] < min(found)[0] - _TIE:
        _, centre, low, high = heapq.heappop(open_ranges)
        visit(centre := centre if low < centre < high else (low + high) / 2)
        heapq.heappush(open_ranges, bound(low, centre))
        heapq.heappush(open_ranges, bound(centre, high))
    return list(min(found)[2])
