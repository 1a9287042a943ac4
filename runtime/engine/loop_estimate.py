"""What a launch's loop means for placing it."""

import math
from collections.abc import Mapping, Sequence

from runtime.engine.estimates import Link, Operand, Timing, Work, cost_of
from runtime.engine.loops import Family
from runtime.plan.validity import HOME

_LOYALTY = 0.9  # changing device costs more than a near tie could gain
_UNTIMED_REUSE, _COLD_LAUNCHES = 3, 2
_FEWEST_REUSED, _MOST_REUSED, _LONGEST_REUSE_S = 16, 1 << 16, 1.0
_CONTENDER, _GROWTH = 3, 32  # times the cost, within which a rival is looked at again: after so many times the launches


class LoopEstimate:
    """For one launch, at one moment."""

    def __init__(self, work: Work, family: Family, links: Mapping[str, Link]) -> None:
        self._work, self._timing, self._family, self._links = work, work.timing, family, links
        self._data, self._loop = [operand.data for operand in work.operands], family.loop
        self._totals_s: dict[str, float] = {}
        self._loop.review(links)

    @property
    def launches(self) -> float:
        return self._loop.weight + 1

    def total_s(self, device: str) -> float:
        """This launch, the loop's move, and as many launches again as are remembered."""
        if device not in self._totals_s:
            loop, links = self._loop, self._links
            own_s = cost_of(self._work, device, links).overlapped_s
            rest_s = loop.expected_s(device, links, self._timing.measured(device))
            if device == loop.device:
                rest_s *= _LOYALTY
            self._totals_s[device] = own_s + rest_s + loop.moving_s(device, links, self._data)
        return self._totals_s[device]

    def onward_s(self, device: str, devices: Sequence[str]) -> float:
        """What the launches that should follow on the same data lose by its being there. At most its moving away."""
        loop, links = self._loop, self._links
        rest_s = {
            id: max(0, loop.kernels_s(id, links) / max(1, loop.stays) - _kernel_s(self._timing, id, links))
            for id in devices
        }
        best = min(rest_s, key=rest_s.__getitem__)
        moving_s = sum([crossing_s(self._work.operands, links[id]) for id in (device, best)])
        return min(rest_s[device] - rest_s[best], moving_s)

    def steady_for(self, device: str, devices: Sequence[str]) -> int:
        """For how many like launches a choice of that device should hold."""
        loop, links, launches = self._loop, self._links, self._family.launches
        if not self._timing.measured(device):
            return _UNTIMED_REUSE
        if launches < _COLD_LAUNCHES:
            return 0
        count = min(max(_FEWEST_REUSED, _LONGEST_REUSE_S * self.launches / self.total_s(device)), _MOST_REUSED)
        for rival in (id for id in devices if id != device):
            if self.total_s(rival) < _CONTENDER * self.total_s(device):
                count = min(count, _GROWTH * launches)
            gain_s = (loop.kernels_s(device, links) - loop.kernels_s(rival, links)) / self.launches
            if gain_s > 0 and all(data.place for data in self._data):  # staying on adds up, until moving would pay
                count = min(count, max(_UNTIMED_REUSE, (self.total_s(rival) - self.total_s(device)) / gain_s))
        if loop.is_on_trial or loop.device not in ("", device):
            count = min(count, max(loop.trial_launches, loop.unpaced if loop.device == device else 0))
        return math.ceil(count)


def _kernel_s(timing: Timing, device: str, links: Mapping[str, Link]) -> float:
    return links[device].command_s + timing.seconds(device, 1, False)


def crossing_s(operands: Sequence[Operand], link: Link) -> float:
    """To copy what they read, or else write, between the host and a device."""
    if link.place == HOME:
        return 0.0
    parts = [(part, operand.data.pinned) for operand in operands if (part := operand.read or operand.written)]
    return sum([link.copy_s((part.stop - part.start) * part.density, pinned, False) for part, pinned in parts])
