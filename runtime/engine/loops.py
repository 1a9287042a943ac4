"""Launches that pass data to each other, and what they have cost. Their past stands for what will follow."""

import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from runtime.engine.estimates import Link, Timing, Whereabouts
from runtime.plan.validity import HOME
from schedulers import Device

TRIAL_SHARE = 0.03  # of a loop's time so far, that trying other devices may cost
SPLIT = "split"  # the place of data that a split has used
_MOST_FAMILIES, _MOST_DECISIONS, _SAMPLED_DATA = 32, 64, 32
_REMEMBERED_STAYS, _REMEMBERED_LAUNCHES = 32, 20_000
_PACE_SAMPLES, _FEWEST_PACE_SAMPLES = 15, 3
_TRIAL_WINDOWS, _FEWEST_TRIAL_LAUNCHES = 4, 8
_DECIDING_S, _FIRST_USE_S = 0.001, 0.2  # of a trial: to decide on it, and to build for a device
_STALE = 8  # times the time so far, after which a device's pace is measured again

Cuts = Sequence[tuple[int, int, Device]]


class Decision:
    """A selector's placements of one launch, which also stand for the next few like it."""

    __slots__ = ("counted", "cuts", "floor", "left", "seconds", "sure")

    def __init__(self, cuts: Cuts, reuse: int, seconds: float, sure: bool) -> None:
        self.cuts, self.left, self.counted = cuts, reuse, reuse + 1
        self.floor = 0  # once only so many are left, the next launch must pass through the engine
        self.seconds, self.sure = seconds, sure  # that a launch should take, and whether that rests on timings


class Family:
    """Like launches: one kernel, with the same sizes and hints."""

    def __init__(self, timing: Timing) -> None:
        self.timing, self.loop = timing, Loop()
        self.loop.families[self] = None
        self.decisions: dict[Hashable, Decision] = {}  # by `situation`
        self.devices: frozenset[str] = frozenset()  # that may run it
        self.launches = 0
        self.weight = 0.0  # the launches that are still remembered

    def decide(self, situation: Hashable, decision: Decision) -> None:
        self.count()
        if len(self.decisions) > _MOST_DECISIONS:
            self.revoke()
        if earlier := self.decisions.get(situation):
            earlier.left = 0
        self.decisions[situation] = decision

    def revoke(self) -> None:
        self.count()
        while self.decisions:
            self.decisions.popitem()[1].left = 0

    def count(self) -> None:
        for decision in self.decisions.values():
            new, decision.counted = decision.counted - decision.left, decision.left
            self.launches, self.weight = self.launches + new, self.weight + new
            self.loop.unpaced += new
            self.loop.spent_s += new * decision.seconds

    def use(self, data: Iterable[Whereabouts]) -> None:
        """Its loop and those of the data become one."""
        for each in data:
            if each.loop is None:
                each.loop = self.loop
                self.loop.data[each] = None
            elif each.loop is not self.loop:
                small, large = sorted((self.loop, each.loop), key=Loop.size)
                large.absorb(small)
                self.loop = each.loop = large
        self.loop.families[self] = None


def situation(era: int, crowded: bool, data: Iterable[Whereabouts]) -> Hashable:
    """A decision stands only for launches that find their data, and the machine, as it did."""
    return era, crowded, *[each.place for each in data]


class _Pace(NamedTuple):
    ratio: float  # of the time on the clock to the estimate
    spent_s: float  # when it was measured


class Loop:
    def __init__(self) -> None:
        self.families: dict[Family, None] = {}
        self.data: dict[Whereabouts, None] = {}  # that is in use
        self.device = ""  # of its latest whole placement
        self.spent_s = self._tried_s = 0.0
        # Data that has come from the host and gone back there, and so will again.
        self.stays = self._copies = self._copied_bytes = 0.0
        self._pinned, self._moment = False, -1
        self.samples = defaultdict[str, deque[tuple[float, int]]](partial(deque, maxlen=_PACE_SAMPLES))
        self._paces: dict[str, _Pace] = {}
        self._window = 1  # launches between two waits
        self.unpaced = 0  # launches since it last moved
        self._kernels_s: dict[str, float] = {}
        self.weight = 0.0

    def size(self) -> int:
        return len(self.families) + len(self.data)

    def absorb(self, other: "Loop") -> None:
        for family in other.families:
            family.loop = self
        for data in other.data:
            data.loop = self
        self.families |= other.families
        self.data |= other.data
        for stale in list(self.families)[:-_MOST_FAMILIES]:
            del self.families[stale]
        self.spent_s, self.stays = self.spent_s + other.spent_s, max(self.stays, other.stays)
        self._copies, self._copied_bytes = self._copies + other._copies, self._copied_bytes + other._copied_bytes
        self.device = self.device or other.device

    def crossed(self, copies: int, nbytes: int, pinned: bool) -> None:
        """Copies that a device with memory of its own has made, or would have."""
        self._copies, self._copied_bytes, self._pinned = self._copies + copies, self._copied_bytes + nbytes, pinned

    def note_stay(self, moment: int) -> None:
        """Data that leaves at one `moment` has stayed together."""
        if moment != self._moment:
            self.stays, self._moment = self.stays + 1, moment

    def review(self, links: Mapping[str, Link]) -> None:
        """Bring it up to date, before any of the questions below."""
        for family in self.families:
            family.count()
        self.weight = sum([family.weight for family in self.families])
        if (kept := min(_REMEMBERED_STAYS / max(1, self.stays), _REMEMBERED_LAUNCHES / max(1, self.weight))) < 1:
            for family in self.families:
                family.weight *= kept
            self.weight, self.stays = self.weight * kept, self.stays * kept
            self._copies, self._copied_bytes = self._copies * kept, self._copied_bytes * kept
        self._kernels_s = {}
        samples = self.samples.get(self.device, ())
        if len(samples) >= _FEWEST_PACE_SAMPLES and self.weight:
            each_s = statistics.median_low([seconds / launches for seconds, launches in samples])
            ratio = each_s * self.weight / self._past_s(self.device, links)
            self._paces[self.device] = _Pace(ratio, self.spent_s)
            self._window = statistics.median_low([launches for _, launches in samples])

    def kernels_s(self, device: str, links: Mapping[str, Link]) -> float:
        """What the remembered launches' kernels would have taken there."""
        if device not in self._kernels_s:
            each = [family.weight * family.timing.seconds(device, 1, False) for family in self.families]
            self._kernels_s[device] = sum(each) + self.weight * links[device].command_s
        return self._kernels_s[device]

    def _past_s(self, device: str, links: Mapping[str, Link]) -> float:
        each_s = self._copies and links[device].copy_s(self._copied_bytes / self._copies, self._pinned, False)
        return self.kernels_s(device, links) + self._copies * each_s

    def moving_s(self, device: str, links: Mapping[str, Link], but: Sequence[Whereabouts] = ()) -> float:
        """To bring its data there."""
        total_s, target = 0.0, links[device]
        for data in islice(self.data, _SAMPLED_DATA):
            source = links.get(data.place)
            if data.place and data not in but and (source.place if source else HOME) != target.place:
                total_s += sum([link.copy_s(data.nbytes, data.pinned, False) for link in (source, target) if link])
        return total_s

    def expected_s(self, device: str, links: Mapping[str, Link], timed: bool) -> float:
        """What as many launches again would take there, going by the clock where it has been read.

        A device that has not been tried is taken to keep pace with the estimates once the loop can afford to find out.
        """
        past_s, own, current = self._past_s(device, links), self._paces.get(device), self._paces.get(self.device)
        if own and (device == self.device or self.spent_s < _STALE * own.spent_s):
            return past_s * own.ratio
        if not current:
            return past_s * (own.ratio if own else 1)
        affordable = self._tried_s + self._trial_s(device, links, timed) <= TRIAL_SHARE * self.spent_s
        return past_s * (min(1, current.ratio) if affordable else (own or current).ratio)

    def _trial_s(self, device: str, links: Mapping[str, Link], timed: bool) -> float:
        launches_s = self.trial_launches * self._past_s(device, links) / max(1, self.weight)
        return launches_s + 2 * self.moving_s(device, links) + (_DECIDING_S if timed else _FIRST_USE_S)

    @property
    def trial_launches(self) -> int:
        return max(_FEWEST_TRIAL_LAUNCHES, _TRIAL_WINDOWS * self._window)

    @property
    def is_on_trial(self) -> bool:
        """It has moved, and cannot tell yet whether that was good."""
        return bool(self._paces) and self.device not in self._paces

    def settle_on(self, device: str, links: Mapping[str, Link], timed: bool) -> None:
        if device != self.device:
            if self._paces and device not in self._paces:
                self._tried_s += self._trial_s(device, links, timed)
            elif (own := self._paces.get(device)) and self.spent_s >= _STALE * own.spent_s:
                self._tried_s += self._trial_s(device, links, timed)
                del self._paces[device]
            self.device, self.unpaced = device, 0
            self.samples[device].clear()
