"""OpenCL's profiling events on the host's clock."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyopencl as cl

from runtime.engine.history import Phase

_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END


def queued_after_s(first: Any, second: Any) -> float:
    return float(second.get_profiling_info(_QUEUED) - first.get_profiling_info(_QUEUED)) / 1e9


def busy_s(events: Sequence[Any]) -> float:
    return float(sum([event.get_profiling_info(_END) - event.get_profiling_info(_START) for event in events])) / 1e9


def phases(
    events: Mapping[str, Sequence[Any]], queued_s: float, earliest_s: float, latest_s: float
) -> dict[str, Phase]:
    """A device's clock differs from the host's, but both saw the kernel being queued, at `queued_s`."""
    queued_ns = events["kernel"][0].get_profiling_info(_QUEUED)
    timed = {}
    for name, group in events.items():
        if group:
            starts = [event.get_profiling_info(_START) for event in group]
            ends = [event.get_profiling_info(_END) for event in group]
            first_s = min(max(queued_s + (min(starts) - queued_ns) / 1e9, earliest_s), latest_s)
            last_s = min(max(queued_s + (max(ends) - queued_ns) / 1e9, earliest_s), latest_s)
            timed[name] = Phase(first_s, last_s, (sum(ends) - sum(starts)) / 1e9)
    return timed
