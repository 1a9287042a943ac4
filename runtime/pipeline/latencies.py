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
_FIRST_POOLS = ("gpu", "b", "s")


class Latencies(NamedTuple):
    resources: list[Resource]
    cores: dict[str, int]  # by pool, in the order of `--ordered`
    ignored: list[str]  # columns


def _group(column: str) -> tuple[int, str]:
    """`2b` is two cores of the pool b. Any other name is a pool of its own."""
    match = re.fullmatch(r"([1-9]\d{0,3}) ?([a-z]+)", column)
    return (int(match[1]), match[2]) if match else (1, column)


def read_latencies(path: Path, pools: Sequence[str], cores: Mapping[str, int], transfer: float) -> Latencies:
    """With no `pools`, the GPUs and all groups of cores count. `transfer` is added at every cut."""

    def counts(column: str) -> bool:
        pool = _group(column)[1]
        return pool in pools if pools else pool != column or pool in cores or bool(re.fullmatch(r"[cg]pu\d*", column))

    wanted = f"any of {', '.join(pools)}" if pools else "resources such as gpu, 2b or 4s; name others with --resources"
    headers, rows = read_sheet(path, counts, wanted)
    groups = {column: _group(column) for column in headers if counts(column)}
    with located(path):
        found = list(dict.fromkeys(pool for _, pool in groups.values()))
        if missing := [pool for pool in (*pools, *cores) if pool not in found]:
            raise InputError(f"it has no column for {missing[0]}; its columns are {', '.join(headers)}")
        if not 0 < len(rows) <= MOST_LAYERS:
            raise InputError(f"it must have from 1 to {MOST_LAYERS:,} layers, not {len(rows):,}")
        for row in rows:
            if any(cell.lower() in ("total", "sum") for cell in row.cells.values()):
                raise InputError(f"row {row.line} looks like a total, not a layer; remove it")
        times = list(zip(*([row.number(column) for column in groups] for row in rows), strict=True))
        cuts = [transfer + (row.number(_TRANSFER) if _TRANSFER in headers else 0) for row in rows[:-1]]
    resources = [
        Resource(name, pool, n, own, [0, *cuts]) for (name, (n, pool)), own in zip(groups.items(), times, strict=True)
    ]
    order = dict.fromkeys(pools or [*(pool for pool in _FIRST_POOLS if pool in found), *found])
    most = {pool: cores.get(pool, max(each.cores for each in resources if each.pool == pool)) for pool in order}
    return Latencies(resources, most, [name for name in headers if name not in (*groups, _TRANSFER, *_LABELS)])
