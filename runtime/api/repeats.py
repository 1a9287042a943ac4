"""Spots the launches that are better run by the caller than queued.

Queueing costs some tenths of a millisecond, and gains nothing if the machine is idle and the launch
is tiny, or short and about to be waited for.
"""

import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from runtime.api.kernel import Request
from runtime.plan.layout import Layout

TINY_S = 0.001
SHORT_S = 0.02  # also bounds how long Ctrl-C waits for the driver
AT_ONCE_S = 0.0005  # from a call's return to the wait


class _Run(NamedTuple):
    device: str
    seconds: float
    conditions: tuple[object, ...]


def _conditions(request: Request) -> tuple[object, ...]:
    """What else than its layout decides where a launch goes and how long it takes."""
    launch = request.launch
    scalars = [arg for arg in launch.args if isinstance(arg, bytes)] if launch.layout.summary.heavy else []
    return request.partition, request.pin, *scalars


class Repeats:
    def __init__(self) -> None:
        self._runs: WeakKeyDictionary[Layout, _Run] = WeakKeyDictionary()
        self._latest: Layout | None = None
        self._returned_s = 0.0
        self._awaited: Layout | None = None

    def ran_whole(self, request: Request, device: str, seconds: float) -> None:
        self._runs[request.launch.layout] = _Run(device, seconds, _conditions(request))

    def call_returns(self, request: Request) -> None:
        self._latest, self._returned_s, self._awaited = request.launch.layout, time.perf_counter(), None

    def caller_waits(self) -> None:
        if time.perf_counter() - self._returned_s < AT_ONCE_S:
            self._awaited = self._latest

    def device_for(self, request: Request) -> str | None:
        """Where the caller should run this launch, if the machine is idle."""
        layout = request.launch.layout
        run = self._runs.get(layout)
        if run and run.seconds < (SHORT_S if layout is self._awaited else TINY_S):
            return run.device if run.conditions == _conditions(request) and run.device not in request.refused else None
        return None
