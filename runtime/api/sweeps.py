"""Loops in which a launch's sizes or an index change every time, as in elimination or a wavefront.

Analysing each launch would take a hundred times as long as making it. So such launches claim their
whole arrays, and their bounds are checked for a range of values at a time.
"""

from collections.abc import Mapping
from typing import NamedTuple

from runtime.access.footprint import Footprint
from runtime.access.grid import Grid
from runtime.access.linear import Bounds
from runtime.access.summary import Summary
from runtime.devices.stream import Tokens

_FIRST_REACH, _GROWTH = 64, 8  # launches that a check looks ahead
_MOST_RANGES = 32


class _Cleared(NamedTuple):
    grid: Grid  # and any smaller one
    values: list[tuple[int, int, int]]  # a parameter, and its least and greatest


class Sweep:
    def __init__(self, summary: Summary, indices: Mapping[int, bool], sizes: Mapping[int, int]) -> None:
        """`indices` are the integer parameters that shape a launch, and whether each is signed."""
        self._summary, self._indices, self.sizes = summary, indices, sizes
        self._cleared: list[_Cleared] = []
        self._reach, self._rest = _FIRST_REACH, 0
        self._last: tuple[Grid, Tokens] | None = None
        self.analysed = 0  # launches, in this era
        self.era: object = None

    def is_clear(self, grid: Grid, tokens: Tokens) -> bool:
        """Whether no access is certain to be out of bounds. False means only that this could not be shown."""
        last, self._last = self._last, (grid, tokens)
        for most, values in self._cleared:
            if most is grid or (
                most[1:] == grid[1:] and len(most.size) == len(grid.size) and all(map(int.__ge__, most.size, grid.size))
            ):
                for index, low, high in values:
                    if not low <= int.from_bytes(tokens[index], "little", signed=self._indices[index]) <= high:
                        break
                else:
                    return True
        self._rest -= 1
        while last and self._rest < 0 and last[0][1:] == grid[1:] and len(last[0].size) == len(grid.size):
            if self._clears(grid, tokens, *last):
                self._reach *= _GROWTH
                return True
            self._reach //= _GROWTH
            if self._reach < 2:
                self._reach, self._rest = _GROWTH, _GROWTH
        return False

    def _clears(self, grid: Grid, tokens: Tokens, last_grid: Grid, last_tokens: Tokens) -> bool:
        """Check the launches that would come next if the loop went on as it just has."""
        spreads: dict[int, Bounds] = {}
        for index, signed in self._indices.items():
            now, before = (int.from_bytes(each[index], "little", signed=signed) for each in (tokens, last_tokens))
            least = -(1 << 8 * len(tokens[index]) - 1) * signed
            far = min(max(now + (now - before) * self._reach, least), least + (1 << 8 * len(tokens[index])) - 1)
            spreads[index] = min(now, far), max(now, far)
        pairs = zip(grid.size, last_grid.size, strict=True)
        most = grid._replace(size=tuple(now + max(0, now - before) * self._reach for now, before in pairs))
        scalars = {index: token for index, token in enumerate(tokens) if isinstance(token, bytes)}
        if Footprint(self._summary, most, scalars | spreads, self.sizes).overrun():
            return False
        cleared = _Cleared(grid if most == grid else most, [(index, *ends) for index, ends in spreads.items()])
        self._cleared = [cleared, *self._cleared[: _MOST_RANGES - 1]]
        return True
