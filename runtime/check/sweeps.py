"""Loops in which a launch's sizes or an index change every time, as in elimination or a wavefront.

Analysing each launch would take a hundred times as long as making it. So such launches claim their
whole arrays, and their bounds are proven for a range of values at a time.
"""

from collections.abc import Mapping
from typing import NamedTuple

from runtime.access.footprint import Footprint
from runtime.access.grid import Grid
from runtime.access.linear import Bounds
from runtime.access.summary import Summary
from runtime.devices.flight import Tokens
from runtime.execute.launches import Form

_FIRST_REACH, _GROWTH = 64, 8  # launches that a check looks ahead
_MOST_RANGES = 32


class _Cleared(NamedTuple):
    least: Grid
    most: Grid
    values: list[tuple[int, int, int]]  # a parameter, and its least and greatest

    def spans(self, grid: Grid) -> bool:
        if grid[1:] != self.most[1:] or len(grid.size) != len(self.most.size):
            return False
        return all(a <= b <= c for a, b, c in zip(self.least.size, grid.size, self.most.size, strict=True))


class Sweep:
    def __init__(self, summary: Summary, indices: Mapping[int, bool], sizes: Mapping[int, int]) -> None:
        """`indices` are the integer parameters that shape a launch, and whether each is signed."""
        self._summary, self._indices, self.sizes = summary, indices, sizes
        self._cleared: list[_Cleared] = []
        self._provable = {access for access in summary.accesses if not summary.follows_data(access)}
        self._reach, self._rest = _FIRST_REACH, 0
        self._last: tuple[Grid, Tokens] | None = None
        self.analysed = 0  # launches
        self.form: Form | None = None  # the wide one

    def is_clear(self, grid: Grid, tokens: Tokens) -> bool:
        """Whether all accesses that follow no data are within bounds. False means only that this was not shown."""
        if grid.uneven or 0 in grid.size:
            return False
        last, self._last = self._last, (grid, tokens)
        for cleared in self._cleared:
            if cleared.least == cleared.most == grid or cleared.spans(grid):
                for index, low, high in cleared.values:
                    if not low <= int.from_bytes(tokens[index], "little", signed=self._indices[index]) <= high:
                        break
                else:
                    return True
        self._rest -= 1
        while (
            last
            and self._rest < 0
            and not last[0].uneven
            and last[0][1:] == grid[1:]
            and len(last[0].size) == len(grid.size)
        ):
            if self._clears(grid, tokens, *last):
                self._reach *= _GROWTH
                return True
            self._reach //= _GROWTH
            if self._reach < 2:
                self._reach, self._rest = _GROWTH, _GROWTH
        return False

    def _clears(self, grid: Grid, tokens: Tokens, last_grid: Grid, last_tokens: Tokens) -> bool:
        """Check, all together, the launches that would come next if the loop went on as it just has."""
        near = {index: token for index, token in enumerate(tokens) if isinstance(token, bytes)}
        spreads = dict[int, Bounds]()
        for index, signed in self._indices.items():
            now, before = (int.from_bytes(each[index], "little", signed=signed) for each in (tokens, last_tokens))
            least = -(1 << 8 * len(near[index]) - 1) * signed
            then = min(max(now + (now - before) * self._reach, least), least + (1 << 8 * len(near[index])) - 1)
            spreads[index] = min(now, then), max(now, then)
        steps = zip(grid.size, last_grid.size, grid.local or (1,) * len(grid.size), strict=True)
        ends = [sorted((now, max(width, now + (now - before) * self._reach))) for now, before, width in steps]
        smallest, largest = (grid._replace(size=size) for size in zip(*ends, strict=True))
        footprint = Footprint(self._summary, largest, near | spreads, self.sizes, smallest)
        if not footprint.stays_inside(self._provable) or footprint.overrun():
            return False
        cleared = _Cleared(smallest, largest, [(index, *bounds) for index, bounds in spreads.items()])
        self._cleared = [cleared, *self._cleared[: _MOST_RANGES - 1]]
        return True
