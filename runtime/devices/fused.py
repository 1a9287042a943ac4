"""One kernel that stands for several launches."""

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise, repeat, starmap

import pyopencl as cl

from runtime.devices.flight import Flight, Ticketed
from runtime.devices.launching import LoadedKernel
from runtime.plan.calls import NdRange


class FusedKernel:
    def __init__(self, kernel: LoadedKernel, nd_range: NdRange, seconds: Sequence[float]) -> None:
        """Its time is shared out among the launches by the `seconds` that each would take alone."""
        self._kernel, self._range = kernel, nd_range
        self._shares = list(pairwise([each / sum(seconds) for each in accumulate(seconds, initial=0)]))

    def launch(self, flights: Sequence[Flight], tickets: Sequence[Ticketed], now_s: float) -> None:
        """The flights have been issued but for their kernels, in one lane."""
        values, timed = [], flights[0]
        for flight, ticket in zip(flights, tickets, strict=True):
            values += flight.own_arguments(ticket, now_s)
            timed = flight if flight.timed else timed
        self._kernel.set_arguments(values)
        queue = timed.take_queue()
        events = cycle(zip(starmap(cl.enqueue_nd_range_kernel, [(queue, self._kernel.handle, *self._range)])))
        # Python looks for no signals within this, so either all get the event or there is none.
        any(map(setattr, tickets, repeat("events"), events))
        any(map(setattr, tickets, repeat("share"), self._shares))
        queue.flush()
