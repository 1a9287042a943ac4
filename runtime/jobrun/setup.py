"""A job and the options of its Runtime, in a form that another process can be given."""

import itertools
import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.errors import InputError, located
from runtime.job import load_job
from runtime.job.model import Job, describe_params

if TYPE_CHECKING:
    from runtime.api.runtime import Runtime

MOST_POINTS = 10_000


def sweep_points(values: Iterable[tuple[str, Iterable[object]]]) -> list[dict[str, object]]:
    """Every combination of the params' values."""
    lists: dict[str, list[object]] = {}
    for name, given in values:
        if name in lists or isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"a sweep takes one list of values for {name}")
        lists[name] = [
            each.item() if isinstance(each, np.generic) else each for each in itertools.islice(given, MOST_POINTS + 1)
        ]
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

    def at(self, point: Mapping[str, object]) -> Job:
        """For a sweep, whose messages must say which point they are about."""
        label = describe_params(point)
        with located(f"with {label}") if label else nullcontext():
            return replace(self.job(point), point=label)

    def runtime(self, **options: Any) -> "Runtime":
        from runtime.api.runtime import Runtime

        return Runtime(**{**self.options, **options})
