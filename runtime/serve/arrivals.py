"""When requests arrive, and for which job: from a trace file, or at random."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runtime.errors import InputError, located
from runtime.sheets import read_sheet

MOST_REQUESTS = 1_000_000
_UNITS = {"s": 1.0, "ms": 1e-3}
_COLUMNS = ("job", *(f"{name}_{unit}" for name in ("time", "target") for unit in _UNITS))


class Arrival(NamedTuple):
    time_s: float  # from the start
    job: int
    target_s: float | None = None  # None: the job's usual one


def poisson(rate: float, count: int, jobs: int, seed: int) -> list[Arrival]:
    """One seed gives the same jobs in the same rhythm at every rate."""
    rng = random.Random(seed)
    times = itertools.accumulate([rng.expovariate(1) / rate for _ in range(count)])
    return [Arrival(time_s, rng.randrange(jobs)) for time_s in times]


def read_trace(path: Path, names: Sequence[str]) -> list[Arrival]:
    """Times count from the earliest."""
    headers, rows = read_sheet(path, _COLUMNS.__contains__, "the columns time_s (or time_ms) and job")
    times, targets = (
        [f"{name}_{unit}" for unit in _UNITS if f"{name}_{unit}" in headers] for name in ("time", "target")
    )
    numbers, arrivals = {name.lower(): number for number, name in enumerate(names)}, []
    with located(path):
        if len(times) != 1 or len(targets) > 1 or ("job" not in headers and len(names) > 1):
            raise InputError(
                "it needs a column job, one of time_s and time_ms, and at most one of target_s and target_ms"
            )
        if unknown := [name for name in headers if name.startswith(("target", "deadline")) and name not in targets]:
            raise InputError(f"call the column {unknown[0]} target_s or target_ms: the time allowed from the arrival")
        if not 0 < len(rows) <= MOST_REQUESTS:
            raise InputError(f"it must have from 1 to {MOST_REQUESTS:,} requests, not {len(rows):,}")
        for row in rows:
            if (name := row.cells.get("job", names[0]).lower()) not in numbers:
                raise InputError(f"row {row.line}, column job: {name[:80]!r} is not one of {', '.join(names)}")
            time_s, *target = (
                row.number(each) * _UNITS[each.rpartition("_")[2]] for each in (*times, *filter(row.cells.get, targets))
            )
            arrivals.append(Arrival(time_s, numbers[name], *target))
    first_s = min(arrival.time_s for arrival in arrivals)
    return sorted((each._replace(time_s=each.time_s - first_s) for each in arrivals), key=lambda each: each.time_s)
