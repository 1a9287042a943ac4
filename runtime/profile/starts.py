"""What comes before the steady state, in two new processes: one with empty caches, one with what that left."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from runtime import cache
from runtime.errors import located
from runtime.job.loops import job_samples
from runtime.jobrun.setup import Setup
from runtime.jobrun.subjects import visit
from runtime.measure.remote import Lost, Remote
from runtime.profile.timing import Stopwatch, bind
from runtime.tune.defines import with_tuned_defines

Case = tuple[str, str]  # an entry of the job, and a device
_CACHES = ("TANDEM_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME", "NEO_CACHE_DIR")


class Start(NamedTuple):
    startup_s: float  # Python, the imports, the drivers and the devices' contexts
    first: dict[Case, tuple[float, float]]  # init, and warm-up


def starts(setup: Setup, cases: Collection[Case]) -> tuple[Start, Start]:
    """Cold, and cached."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(OSError):
            shutil.copytree(cache.folder() / "tuning", Path(folder, "tuning"))
        return _start(setup, cases, folder), _start(setup, cases, folder)


def _start(setup: Setup, cases: Collection[Case], folder: str) -> Start:
    with Remote(partial(_Starter, setup), dict.fromkeys(_CACHES, folder)) as remote:
        start_s = time.perf_counter()
        try:
            remote.call("open")
            return Start(time.perf_counter() - start_s, remote.call("first_launches", cases))
        except Lost as error:
            raise Lost(f"the process that times start-up failed: {error}") from None


class _Starter:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._rt = setup, setup.runtime()

    def open(self) -> list[str]:
        return [device.resources.id for device in self._rt.hardware]

    def first_launches(self, cases: Collection[Case]) -> dict[Case, tuple[float, float]]:
        rt, job, found = self._rt, self._setup.job(), {}
        rt.session.executor.always_timed, rt.session.library.online = True, False
        reading_s: dict[str, float] = {}
        for _, step in job_samples(with_tuned_defines(rt, job).steps):
            start_s = time.perf_counter()
            rt.kernel(step.source, step.name, defines=step.defines, options=step.options, coarsen=step.coarsen)
            reading_s.setdefault(step.entry, time.perf_counter() - start_s)
        with located(job.path):
            for (_, step), named in visit(rt, bound := bind(rt, job), self._setup.seed):
                watch = Stopwatch(bound, step, named)
                for device in (device.id for device in rt.devices if (step.entry, device.id) in cases):
                    pinned, start_s = replace(step, device=device), time.perf_counter()
                    rt.session.submit([bound.admitted(pinned, named)], starts=False)
                    init_s = reading_s[step.entry] + time.perf_counter() - start_s
                    found[step.entry, device] = init_s, watch.lap(pinned).run_s
        return found
