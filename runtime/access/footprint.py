"""What the work-items of any chunk of one launch read and write."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runtime.access.boxes import Box
from runtime.access.evaluate import Evaluator, Scalars
from runtime.access.grid import Chunk, Grid
from runtime.access.linear import Bounds, Domain, Empty, Form
from runtime.access.sites import extreme_offset, touched
from runtime.access.summary import Access, Summary

_UNBOUNDED_BYTES = 1 << 31  # a bound this high is more likely the range of an int than a real size
_UNBOUNDED_TRIPS = (1 << 31) - 1
_GUESSED_TRIPS = 16
_GUESSED_OPERATIONS = 200

Reach = Callable[[tuple[int, ...]], Evaluator | None]  # the work-items that get along a path, if any do


class Touch(NamedTuple):
    """Bytes of a parameter's buffer that an access may reach."""

    access: Access
    box: Box
    sure: bool  # every one of them is reached
    unit: int  # the access covers whole, aligned units of this many bytes


class Overrun(NamedTuple):
    access: Access
    offset: int


class Strided(NamedTuple):
    """An access whose offset is a sum of multiples of the work-item's ids, of other things, and a constant."""

    strides: tuple[int, ...]  # by dimension, as are the bounds of the `ids` that make it
    ids: tuple[Bounds, ...]
    others: tuple[tuple[int, Bounds], ...]
    const: int
    width: int


@dataclass
class Site:
    """Accesses under the same conditions whose offsets differ only by constants."""

    domain: Domain
    offset: Form  # without its constant
    members: list[tuple[Access, int]]  # each with its constant
    rough: bool


class Footprint:
    def __init__(
        self, summary: Summary, grid: Grid, scalars: Scalars, sizes: Mapping[int, int], smallest: Grid | None = None
    ) -> None:
        """`scalars` and `sizes` give the arguments' values and their lengths in bytes, by parameter.

        With `smallest`, it is of all the launches with sizes from that one's up to `grid`'s.
        """
        self._summary, self._scalars, self._sizes = summary, scalars, sizes
        # A kernel that cannot tell its work-groups apart is simpler to see as single work-items.
        self._grid = grid if summary.sees_groups else grid._replace(local=None)
        self._smallest = smallest
        self._groups = self._start(grid.whole).group_variables
        reach = self._paths(grid.whole)
        self._sites = self._locate(list(summary.accesses), grid.whole, reach)
        # Of one work-item, roughly. The flops are None if a loop's length cannot be known.
        self.operations, self.flops = self._operations(reach)

    def touches(self, chunk: Chunk) -> Iterator[Touch]:
        """Each box lies within its buffer."""
        for site in self._sites_of(chunk):
            for touch in _touches(site):
                for box in touch.box.clipped(0, self._sizes[touch.access.param]):
                    yield Touch(touch.access, box, touch.sure, touch.unit)

    def overrun(self) -> Overrun | None:
        """An access that certainly happens and is out of bounds."""
        for site in self._sites:
            least, most = site.domain.box(site.offset)
            for access, const in site.members:
                slack = 0 if access.full else access.width - 1  # the bytes that it may leave alone
                first, last = -slack, self._sizes[access.param] - access.width + slack
                for highest, suspect in ((True, most + const > last), (False, least + const < first)):
                    found = extreme_offset(site.domain, site.offset, highest) if suspect else None
                    if found and (found[0] + const > last or found[1] + const < first):
                        return Overrun(access, min(found[0] + const, found[1] + const, key=abs))
        return None

    def stays_inside(self, accesses: Collection[Access]) -> bool:
        """Whether it is proven that none of these leaves its buffer."""
        for site in self._sites:
            least, most = site.domain.range(site.offset)
            for access, const in site.members:
                if (
                    access in accesses
                    and not 0 <= least + const <= most + const <= self._sizes[access.param] - access.width
                ):
                    return False
        return True

    def strided(self, param: int) -> Iterator[Strided]:
        """The accesses of a kernel that cannot tell its work-groups apart."""
        for site in self._sites:
            steps, bounds = dict(site.offset.terms), site.domain.bounds
            strides = tuple([0 if each is None else steps.pop(each, 0) for each in self._groups])
            ids = tuple([(0, 0) if each is None else bounds[each] for each in self._groups])
            others = tuple([(step, bounds[variable]) for variable, step in steps.items()])
            yield from (Strided(strides, ids, others, const, a.width) for a, const in site.members if a.param == param)

    def reach(self, param: int) -> int:
        """The bytes that a buffer needs for its accesses, as far as those can be bounded."""
        sites = (site for site in self._sites if not site.domain.is_opaque(site.offset))
        stops = (touch.box.stop for site in sites for touch in _touches(site) if touch.access.param == param)
        return max((stop for stop in stops if stop < _UNBOUNDED_BYTES), default=0)

    def is_rough(self, param: int) -> bool:
        """Whether `reach` leaves some of its accesses out."""
        sites = (site for site in self._sites if site.domain.is_opaque(site.offset))
        return any(access.param == param for site in sites for access, _ in site.members)

    def unbounded(self, param: int) -> list[Access]:
        """The accesses that only the buffer's size bounds, usually because their index is data."""
        touches = (t for site in self._sites if site.domain.is_opaque(site.offset) for t in _touches(site))
        return [t.access for t in touches if t.access.param == param and t.box.nbytes > 2 * self._sizes[param]]

    def _start(self, chunk: Chunk) -> Evaluator:
        return Evaluator(self._summary.terms, self._scalars, self._grid, chunk, self._smallest)

    def _sites_of(self, chunk: Chunk) -> Iterator[Site]:
        if chunk == self._grid.whole:
            yield from self._sites
            return
        widths = self._grid.local or (1,) * len(chunk)
        for site in self._sites:
            if not site.rough:
                with contextlib.suppress(Empty):
                    domain = site.domain.copy()
                    for variable, (start, stop), width in zip(self._groups, chunk, widths, strict=True):
                        if variable is not None:
                            domain.narrow(variable, start // width, (stop - 1) // width)
                    domain.propagate()
                    yield Site(domain, site.offset, site.members, False)
        if again := [access for site in self._sites if site.rough for access, _ in site.members]:
            yield from self._locate(again, chunk, self._paths(chunk))

    def _paths(self, chunk: Chunk) -> Reach:
        reached: dict[tuple[int, ...], Evaluator | None] = {(): self._start(chunk)}

        def reach(path: tuple[int, ...]) -> Evaluator | None:
            if path not in reached:
                before = reach(path[:-1])
                reached[path] = before and before.assuming(path[-1], afresh=True)
            return reached[path]

        return reach

    def _operations(self, reach: Reach) -> tuple[int, int | None]:
        terms, total = self._summary.terms, 1 if self._summary.understood else _GUESSED_OPERATIONS
        flops, known = 0, self._summary.understood
        for path, count, on_floats in self._summary.operations:
            with contextlib.suppress(Empty, RecursionError):
                if evaluator := reach(path):
                    counters = [terms[step].args[0] for step in path if terms[step].op == "loop"]
                    spans = [evaluator.domain.box(evaluator.value(counter)) for counter in counters]
                    trips = [high - low + 1 for low, high in spans]
                    total += count * math.prod(each if each < _UNBOUNDED_TRIPS else _GUESSED_TRIPS for each in trips)
                    flops += on_floats * math.prod(trips)
                    known &= not on_floats or max(trips, default=0) < _UNBOUNDED_TRIPS
        return total, flops if known else None

    def _locate(self, accesses: list[Access], chunk: Chunk, reach: Reach) -> list[Site]:
        sites: dict[object, Site] = {}
        for access in accesses:
            try:
                if not (evaluator := reach(access.path)):
                    continue
                evaluator = evaluator.fork(afresh=True)
                const, terms = evaluator.value(access.offset)
                domain, rough = evaluator.domain, evaluator.rough
            except Empty:
                continue
            except RecursionError:  # an index built by hundreds of statements may point anywhere
                domain, rough = self._start(chunk).domain, False
                const, terms = domain.variable(-1, self._sizes[access.param], opaque=True)
            key = (terms, access.width, rough, domain.exact, domain.opaque, *domain.bounds, *domain.constraints.items())
            sites.setdefault(key, Site(domain, Form(0, terms), [], rough)).members.append((access, const))
        return list(sites.values())


def _touches(site: Site) -> Iterator[Touch]:
    with contextlib.suppress(Empty):
        boxes, exact = touched(site.domain, site.offset, site.members[0][0].width)
        for access, const in site.members:
            unit = math.gcd(access.width, const, *(c for _, c in site.offset.terms)) if access.full else 1
            yield from (Touch(access, box.shifted(const), exact and access.full, unit) for box in boxes)
