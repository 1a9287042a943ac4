"""Kernel calls that stand for several launches: one fused kernel, or their own kernels band by band."""

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise, repeat, starmap

import pyopencl as cl

from runtime.devices.flight import Flight, Ticketed
from runtime.devices.launching import LoadedKernel
from runtime.devices.programs import Programs
from runtime.plan.variants import Launches, Part


class Substitute:
    def __init__(self, programs: Programs, launches: Launches, parts: Sequence[Part], seconds: Sequence[float]) -> None:
        """It builds them. A fused kernel's time is shared out by the `seconds` that each launch would take alone."""
        self._kernels: dict[tuple[tuple[int, ...], str], LoadedKernel] = {}
        for members, call in parts:
            if (members, call.text) not in self._kernels:
                first = launches.layouts[members[0]]
                built = programs.kernel(call.text, first.source.options, first.summary.name)
                self._kernels[members, call.text] = built.twin()
        calls = [(members, self._kernels[members, call.text], each) for members, call in parts for each in call.ranges]
        self._calls = [(kernel.handle, *nd_range) for _, kernel, nd_range in calls]
        self._own = [[at for at, each in enumerate(calls) if number in each[0]] for number in range(len(seconds))]
        ends = [each / sum(seconds) for each in accumulate(seconds, initial=0)]
        self.is_one = len(calls) == 1
        self._shares = list(pairwise(ends)) if self.is_one else [(0, 1)] * len(seconds)

    def launch(self, flights: Sequence[Flight], tickets: Sequence[Ticketed], now_s: float) -> None:
        """The flights have been issued but for their kernels, in one lane."""
        arguments = [flight.own_arguments(ticket, now_s) for flight, ticket in zip(flights, tickets, strict=True)]
        for (members, _), kernel in self._kernels.items():
            kernel.set_arguments([value for number in members for value in arguments[number]])
        queue = next((flight for flight in flights if flight.timed), flights[0]).take_queue()
        events = cycle(map(tuple, [starmap(cl.enqueue_nd_range_kernel, [(queue, *each) for each in self._calls])]))
        # Python looks for no signals within this, so either all get the events or none is launched.
        any(map(setattr, tickets, repeat("events"), events))
        any(map(setattr, tickets, repeat("share"), self._shares))
        for ticket, own in () if self.is_one else zip(tickets, self._own, strict=True):
            ticket.events = tuple([ticket.events[at] for at in own])
        queue.flush()
