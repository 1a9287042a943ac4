"""A job and the options of its Runtime, in a form that another process can be given."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.errors import InputError
from runtime.job import load_job
from runtime.job.model import Job

if TYPE_CHECKING:
    from runtime.api.runtime import Runtime

MOST_POINTS = 10_000


def sweep_points(values: Iterable[tuple[str, Iterable[object]]]) -> list[dict[str, str]]:
    """Every combination of the params' values."""
    lists: dict[str, list[str]] = {}
    for name, given in values:
        if name in lists or isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"a sweep takes one list of values for {name}")
        lists[name] = list(map(str, itertools.islice(given, MOST_POINTS + 1)))
    if not 0 < (count := math.prod(map(len, lists.values()))) <= MOST_POINTS:
        raise InputError(f"a sweep has from 1 to {MOST_POINTS:,} points, not {count:,}")
    return [dict(zip(lists, each, strict=True)) for each in itertools.product(*lists.values())]


@dataclass(frozen=True)
class Setup:
    path: Path
    settings: Mapping[str, str] = field(default_factory=dict)
    search: tuple[Path, ...] = ()
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    def job(self, params: Mapping[str, object] | None = None) -> Job:
        more = {name: str(value) for name, value in (params or {}).items()}
        settings = {**self.settings, **more}
        return replace(load_job(self.path, settings, self.search), settings=settings)

    def runtime(self, **options: Any) -> "Runtime":
        from runtime.api.runtime import Runtime

        return Runtime(**{**self.options, **options})
