"""A table of each layer's latency on each resource."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from runtime.errors import InputError, located
from runtime.pipeline.planner import MOST_LAYERS, Resource
from runtime.sheets import read_sheet

_TRANSFER = "transfer"
_LABELS = ("layer", "name", "kernel", "index", "id", "#")
_UNIT = re.compile(r"_([mnuµμ]?s)$")
_FIRST_POOLS = ("gpu", "b", "s")


class Latencies(NamedTuple):
    resources: list[Resource]
    cores: dict[str, int]  # by pool, in the order of `--ordered`
    ignored: list[str]  # columns


def _without_unit(column: str) -> str:
    return _UNIT.sub("", column)


def _group(column: str) -> tuple[int, str]:
    """`2b` is two cores of the pool b, and `2 cores` of the pool core. Any other name is a pool of its own."""
    match = re.fullmatch(r"([1-9]\d{0,3}) ?([a-z]{3,}(?=s$)|[a-z]+$)s?", name := _without_unit(column))
    return (int(match[1]), match[2]) if match else (1, name)


def read_latencies(path: Path, pools: Sequence[str], cores: Mapping[str, int], transfer: float) -> Latencies:
    """With no `pools`, the GPUs and all groups of cores count. `transfer` is added at every cut."""

    def counts(column: str) -> bool:
        pool = _group(column)[1]
        usual = pool != _without_unit(column) or pool in cores or bool(re.fullmatch(r"[cg]pu\d*", pool))
        return pool in pools if pools else usual

    wanted = "resources such as gpu, 2b or 4s; name others with --resources"
    headers, rows = read_sheet(path, counts, f"a pool among {', '.join(pools)} (that of 2b is b)" if pools else wanted)
    groups = {column: _group(column) for column in headers if counts(column)}
    transfers = [column for column in headers if _without_unit(column) == _TRANSFER]
    with located(path):
        found = list(dict.fromkeys(pool for _, pool in groups.values()))
        if missing := [pool for pool in (*pools, *cores) if pool not in found]:
            raise InputError(f"it has no column for {missing[0]} among those in use: {', '.join(groups)}")
        if len(units := {unit[1] for column in (*groups, *transfers) if (unit := _UNIT.search(column))}) > 1:
            raise InputError(f"its columns are in different units: {', '.join(sorted(units))}")
        if not 0 < len(rows) <= MOST_LAYERS:
            raise InputError(f"it must have from 1 to {MOST_LAYERS:,} layers, not {len(rows):,}")
        if any(re.match(r"(grand )?(total|sum)\b", cell.lower()) for cell in rows[-1].cells.values()):
            raise InputError(f"row {rows[-1].line} looks like a total; remove it, or rename the layer")
        times = list(zip(*([row.number(column) for column in groups] for row in rows), strict=True))
        cuts = [transfer + sum(map(row.number, transfers)) for row in rows[:-1]]
    resources = [
        Resource(_without_unit(name), pool, count, own, [0, *cuts])
        for (name, (count, pool)), own in zip(groups.items(), times, strict=True)
    ]
    order = dict.fromkeys(pools or [*(pool for pool in _FIRST_POOLS if pool in found), *found])
    most = {pool: cores.get(pool, max(each.cores for each in resources if each.pool == pool)) for pool in order}
    return Latencies(resources, most, [name for name in headers if name not in (*groups, *transfers, *_LABELS)])
