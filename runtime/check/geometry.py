"""Checks a launch's sizes, and chooses a local size where the result could depend on it."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from runtime.access.grid import Grid
from runtime.access.summary import Summary
from runtime.errors import InputError

Sizes = int | Sequence[int]

_USUAL_GROUP = 256
_MOST_ITEMS = 1 << 62


def make_grid(
    summary: Summary, size: Sizes, local: Sizes | None, offset: Sizes | None, largest_group: int, uneven: bool
) -> Grid:
    """`largest_group` is the largest work-group that every device of the run takes.

    With `uneven`, the last work-groups may be smaller than the others.
    """
    sizes = _dimensions("global size", size, 0)
    offsets = (0,) * len(sizes) if offset is None else _dimensions("offset", offset, 0, len(sizes))
    group = None if local is None else _dimensions("local size", local, 1, len(sizes))
    if math.prod(sizes) + max(offsets) > _MOST_ITEMS:
        raise InputError(f"global size {list(sizes)} is more than 2**62 work-items")
    if required := summary.required_local:
        group = group or required[: len(sizes)]
        if group + (1,) * (3 - len(group)) != required:
            raise InputError(f"the kernel requires local size {list(required)}, not {list(group)}")
    if group is None and summary.sees_groups:
        group = _chosen(sizes, min(_USUAL_GROUP, largest_group))
    grid = Grid(sizes, group, offsets)
    if grid.uneven and not uneven:
        raise InputError(
            f"local size {list(group or ())} does not divide global size {list(sizes)}; round that up, or let the "
            "last work-groups be smaller with the build option -cl-std=CL3.0"
        )
    return grid._replace(local=None) if grid.uneven and not (summary.sees_groups or required) else grid


def _dimensions(what: str, given: Any, least: int, count: int | None = None) -> tuple[int, ...]:
    if type(given) is not tuple and getattr(given, "size", 0) > 3:
        raise InputError(
            f"the {what} is an array; a call takes the global size, the local size or None, then arguments"
        )
    try:
        values = tuple(map(operator.index, given if type(given) is tuple or isinstance(given, Iterable) else (given,)))
    except TypeError:
        raise InputError(f"{what} {given!r} must be integers") from None
    if count is not None and len(values) != count:
        raise InputError(f"{what} {list(values)} must have {count} dimension(s), like the global size")
    if not 1 <= len(values) <= 3 or min(values) < least:
        raise InputError(f"{what} {list(values)} must be one to three integers of at least {least}")
    return values


def _chosen(sizes: tuple[int, ...], budget: int) -> tuple[int, ...]:
    """Powers of two wherever the sizes are even, because most reductions assume them."""
    group = [1] * len(sizes)
    for _ in range(budget.bit_length()):
        for dim, total in enumerate(sizes):
            if total % (2 * group[dim]) == 0 and 2 * math.prod(group) <= budget and (dim < 2 or group[dim] < 64):
                group[dim] *= 2
    return tuple(group)
