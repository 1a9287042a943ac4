"""When the placed work is expected to end, and where that leaves the data."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from runtime.engine.estimates import Cost, Link, Work, cost_of
from runtime.plan.validity import HOME

BUSY_S = 0.001


@dataclass(slots=True)
class _Timeline:
    """When each of a device's three engines is next free. They work side by side."""

    up_s: float = 0
    run_s: float = 0
    down_s: float = 0
    ends_s: deque[float] = field(default_factory=deque)  # of the queued placements, less `late_s`
    late_s: float = 0  # how far all the times above have slipped


class Forecast:
    def __init__(self, links: Mapping[str, Link]) -> None:
        self.links = links
        self._timelines = {device: _Timeline() for device in links}
        self._busy = 0
        self.taken_s: Mapping[str, float] = {}  # until when devices are busy with launches that the engine has not seen

    def queued(self, device: str) -> int:
        return len(self._timelines[device].ends_s)

    @property
    def idle(self) -> bool:
        return not self._busy

    def free_s(self, device: str, now_s: float) -> float:
        line = self._timelines[device]
        own_s = line.ends_s[-1] + self._late_s(line, now_s) if line.ends_s else now_s
        return max(own_s, self.taken_s.get(device, 0))

    def is_busy(self, now_s: float) -> bool:
        """Whether some device has enough work queued that a launch might be better off on another."""
        return bool(self._busy or self.taken_s) and any(self.free_s(id, now_s) > now_s + BUSY_S for id in self.links)

    def cost(self, work: Work, device: str, low: float, high: float, shared: bool = True) -> Cost:
        crowded = shared and (high - low < 1 or self._busy > bool(self._timelines[device].ends_s))
        return cost_of(work, device, self.links, low, high, crowded)

    def times(self, cost: Cost, device: str, now_s: float) -> tuple[float, float, float]:
        """When the uploads, the kernel and the downloads would end."""
        line = self._timelines[device]
        late_s = self._late_s(line, now_s)
        start_s = max(now_s, line.up_s + late_s)
        for _, seconds in cost.fetches:
            start_s += seconds
        up_s = start_s + cost.up_s
        first_s = max(line.run_s + late_s, self.taken_s.get(device, 0), start_s + cost.up_s / cost.pieces)
        run_s = max(first_s + cost.kernel_s, up_s + cost.kernel_s / cost.pieces)
        alone_s = start_s + cost.overlapped_s - (cost.moving_s - cost.up_s - cost.down_s)
        return up_s, run_s, max(run_s + cost.down_s / cost.pieces, line.down_s + late_s + cost.down_s, alone_s)

    def book(self, work: Work, device: str, low: float, high: float, now_s: float) -> float:
        """Queue a placement. Returns when it should end."""
        line, place = self._timelines[device], self.links[device].place
        cost = self.cost(work, device, low, high)
        late_s = self._late_s(line, now_s)
        line.up_s, line.run_s, line.down_s = (each - late_s for each in self.times(cost, device, now_s))
        self._busy += not line.ends_s
        line.ends_s.append(line.down_s)
        for operand in work.operands:
            data = operand.data
            if operand.read and (missing := data.expected.missing(place, operand.read.of(low, high))):
                data.expected.copied(HOME, missing)
                data.expected.copied(place, missing)
            if operand.written:
                data.expected.written(place, written := operand.written.of(low, high))
                if operand.homeward or (high - low < 1 and not operand.written.sliced):
                    data.expected.copied(HOME, written)
        return line.down_s + late_s

    def ended(self, device: str, now_s: float) -> None:
        line = self._timelines[device]
        line.late_s = now_s - line.ends_s.popleft()
        if not line.ends_s:
            self._timelines[device] = _Timeline()
            self._busy -= 1

    def _late_s(self, line: _Timeline, now_s: float) -> float:
        """A placement that is overdue is expected to run as long over again."""
        return line.late_s + 2 * max(0, now_s - line.ends_s[0] - line.late_s) if line.ends_s else 0
