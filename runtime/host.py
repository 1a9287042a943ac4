"""The cores and the memory that this process may use, within a container's limits."""

import contextlib
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from runtime.errors import InputError
from runtime.files import ignoring_io_errors

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of control groups: its limit, its use, and its part of that which can be dropped.
_LAYOUTS = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    return min([allowed, *_cpu_quotas()])


@cache
def _cpu_quotas() -> list[int]:
    """In cores, rounded up."""
    quotas = []
    for controller, files in _QUOTA_FILES.items():
        for folder in _groups(controller):
            with ignoring_io_errors(), contextlib.suppress(ValueError):  # it is not visible here, or its quota is "max"
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


@cache
def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _containers())])


def require_memory(nbytes: int, need: str) -> None:
    """`need` begins the refusal."""
    if nbytes > (free := psutil.virtual_memory().available):
        raise InputError(f"{need}, but {free:,} are free")
    for limit, free in _containers():
        if nbytes > free:
            raise InputError(f"{need}, but {max(0, free):,} are free within the container's limit of {limit:,}")


def _containers() -> Iterator[tuple[int, int]]:
    """The limit and the free bytes of each control group that holds this process."""
    for controller, (limit_file, use_file, droppable) in _LAYOUTS.items():
        for folder in _groups(controller):
            with ignoring_io_errors(), contextlib.suppress(ValueError):  # it is not visible here, or its limit is "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit, limit - used + sum(int(counts.get(name, 0)) for name in droppable)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the control groups that hold this process. Version 2 has one controller, with no name."""
    lines = []
    with ignoring_io_errors():
        lines = MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (CGROUPS / controller / each for each in (own, *own.parents))
