"""OpenCL's profiling events on the host's clock."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyopencl as cl

from runtime.engine.history import Phase

_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END


Stamps = list[tuple[int, int]]  # when commands began and ended, in nanoseconds of the device's clock


def queued_ns(event: Any) -> int:
    return int(event.get_profiling_info(_QUEUED))


def busy_s(events: Sequence[Any]) -> float:
    return float(sum([event.get_profiling_info(_END) - event.get_profiling_info(_START) for event in events])) / 1e9


def span_s(events: Sequence[Any]) -> float:
    """From the start of the first to the end of the last."""
    return max(float(events[-1].get_profiling_info(_END) - events[0].get_profiling_info(_START)), 1) / 1e9


def part(stamped: Stamps, share: tuple[float, float]) -> Stamps:
    """From one fraction of each command's time to another."""
    return [(start + int((end - start) * share[0]), start + int((end - start) * share[1])) for start, end in stamped]


def stamps(events: Mapping[str, Sequence[Any]]) -> dict[str, Stamps]:
    return {
        name: [(event.get_profiling_info(_START), event.get_profiling_info(_END)) for event in group]
        for name, group in events.items()
        if group
    }


def phases(stamped: Mapping[str, Stamps], clock_s: float, earliest_s: float, latest_s: float) -> dict[str, Phase]:
    """`clock_s` is the host's time when the device's clock was at 0: both saw a kernel being queued."""
    timed = {}
    for name, pairs in stamped.items():
        starts, ends = zip(*pairs, strict=True)
        first_s = min(max(clock_s + min(starts) / 1e9, earliest_s), latest_s)
        last_s = min(max(clock_s + max(ends) / 1e9, earliest_s), latest_s)
        timed[name] = Phase(first_s, last_s, (sum(ends) - sum(starts)) / 1e9)
    return timed
