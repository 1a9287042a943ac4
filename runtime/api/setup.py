"""A job and the options of its Runtime, in a form that another process can be given."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.job import load_job
from runtime.job.model import Job

if TYPE_CHECKING:
    from runtime.api.runtime import Runtime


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
