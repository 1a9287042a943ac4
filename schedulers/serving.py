"""What all the deadline policies share: each request's device, the dropping, and the slicing."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from schedulers.contract import Device, Drop, Placement, Request, Task, View, WakeAt
from schedulers.placing import able

_SURE = 0.95  # a request is dropped once even this share of its time would be too long
_SLICING_COST = 0.25  # of a task's time, that slices too small to fill the device may add
_COUNTS = sorted(each << power for each in (1, 3) for power in range(20))
_NOTICE_S = 0.002  # that it takes to wake up and have the next chunk ready in time
_STANDING = 6  # slices
_DEEPEST = 4  # placements in a queue
_ORDINARY = Request(math.inf, math.inf)

Answer = Placement | Drop | WakeAt


@dataclass(slots=True, eq=False)
class Claim:
    """A request that is under way or waiting. Its tasks run one after another."""

    request: Request
    tasks: list[tuple[Task, float]]  # those that are left, each with what it should still take alone
    left_s: float
    device: Device
    begun: bool
    next: Task | None  # that can be placed now
    after: Device | None = None  # another lane, whose queue it should follow

    @property
    def slack_s(self) -> float:
        """From the clock's start."""
        return self.request.deadline_s - self.left_s


def _can_go_on(view: View, claim: Claim) -> bool:
    """Moves it on to its next task, if need be."""
    if not (claim.next and view.unplaced(claim.next)):
        claim.next = next((task for task, _ in claim.tasks if view.unplaced(task)), None)
    task = claim.next
    return bool(task and claim.device.id in task.devices and view.behind(task) in (None, claim.device))


class Serving:
    lanes = 1  # that it wants on each GPU
    slices_all = True  # even launches with no deadline

    def __init__(self, slice_s: float = 0.001, queue: int = 64) -> None:
        """`queue` bounds the requests that have not ended."""
        if not (isinstance(slice_s, int | float) and slice_s > 0 and isinstance(queue, int) and queue > 0):
            raise ValueError(f"slice_s and queue must be positive numbers, not {slice_s!r} and {queue!r}")
        self._slice_s, self._queue = slice_s, queue
        self._devices: dict[Request | Task, Device] = {}  # by each claim's key
        self._slices: dict[int, int] = {}  # by task
        self._refusals: Counter[str] = Counter()
        self._spared: set[Request] = set()
        self._chosen: list[Claim] = []
        self._stands: tuple[object, float] = None, 0  # the work that they were chosen among, and until when

    def choose(self, view: View, claims: Sequence[Claim]) -> Sequence[Claim]:
        """Of the claims on one piece of hardware, those that go on now. It may move one that has not begun."""
        raise NotImplementedError

    def __call__(self, view: View) -> list[Answer]:
        """Choosing takes about as long as a slice, so a choice stands for a few while the work stays the same."""
        work, (chosen_among, until_s) = (*view.requests, len(view.urgent)), self._stands
        if work != chosen_among or view.now_s > until_s or not all(_can_go_on(view, each) for each in self._chosen):
            claims = self.claims(view)
            if drops := list[Answer](self._drops(view, claims)):
                return drops
            claims += [self._claim(view, _ORDINARY, [task]) for task in islice(view.ready, 16) if not task.request]
            self._chosen = [
                chosen
                for hardware in dict.fromkeys(claim.device.hardware for claim in claims if claim.next)
                for chosen in self.choose(view, [claim for claim in claims if claim.device.hardware == hardware])
            ]
            # One that is held up for now may be free at any moment.
            settled = self._chosen and sum(bool(claim.next) for claim in claims) == len(view.urgent)
            self._stands = work, view.now_s + _STANDING * self._slice_s if settled else -math.inf
        return [answer for claim in self._chosen for answer in self._go_on(view, claim)]

    def claims(self, view: View) -> list[Claim]:
        if len(self._devices) > 2 * len(view.requests) + 32:
            known = self._devices.items()
            self._devices = {
                k: d for k, d in known if (view.unplaced(k) if isinstance(k, Task) else k in view.requests)
            }
            self._spared &= view.requests.keys()
        return [self._claim(view, request, tasks) for request, tasks in view.requests.items()]

    def _claim(self, view: View, request: Request, tasks: Sequence[Task]) -> Claim:
        task = next((each for each in tasks if view.unplaced(each)), None)
        first, key = task or tasks[0], tasks[0].request or tasks[0]
        if not ((device := self._devices.get(key)) and device.id in first.devices):
            device = self._devices[key] = self._home(view, request, tasks, first)
        left = [(each, view.left_s(each, self._device_for(view, each, device))) for each in tasks]
        begun = view.begun(request) if first.request else view.unplaced(first)[0][0] > 0
        placeable = task and view.behind(task) in (None, device)
        return Claim(request, left, sum([seconds for _, seconds in left]), device, begun, task if placeable else None)

    def _device_for(self, view: View, task: Task, device: Device) -> Device:
        return device if device.id in task.devices else able(view, task)[0]

    def _home(self, view: View, request: Request, tasks: Sequence[Task], first: Task) -> Device:
        """The fastest device; or if that is busy, one that would end sooner and still in time."""

        def alone_s(own: Iterable[Task], device: Device) -> float:
            return sum([view.left_s(task, self._device_for(view, task, device)) for task in own])

        def end_s(device: Device) -> float:
            bound = [
                each for each in view.requests if (its := self._devices.get(each)) and its.hardware == device.hardware
            ]
            return alone_s([*tasks, *(task for each in bound for task in view.requests[each])], device)

        devices = list({each.hardware: each for each in reversed(able(view, first))}.values())
        fastest = min(devices, key=lambda each: alone_s(tasks, each))
        if len(view.requests) < 2:
            return fastest
        timely = [each for each in devices if each != fastest and view.now_s + end_s(each) < request.deadline_s]
        return min([fastest, *timely], key=end_s) if timely else fastest

    def _drops(self, view: View, claims: Sequence[Claim]) -> Iterator[Drop]:
        for index, claim in enumerate(claims):
            request, task, spare_s = claim.request, claim.next, claim.request.deadline_s - view.now_s
            if index >= self._queue and not claim.begun:
                yield Drop(request, f"{self._queue} requests were open already")
            elif not task or (claim.begun and not request.disposable):
                continue
            elif spare_s < 0:
                yield Drop(request, "its deadline had passed")
            elif _SURE * claim.left_s > spare_s and self._is_sure(view, claim, task, len(claims)):
                yield Drop(request, f"it needed {claim.left_s * 1e3:.3g} ms more, and had {spare_s * 1e3:.3g}")

    def _is_sure(self, view: View, claim: Claim, task: Task, claims: int) -> bool:
        """Not on a guess. And now and then an idle machine tries anyway, in case the timings were spikes."""
        if claim.request in self._spared or not view.measured(task, claim.device):
            return False
        if claims == 1 and not claim.begun:
            count = self._refusals[task.name] = self._refusals[task.name] + 1
            if count > 1 and count & count - 1 == 0:
                self._spared.add(claim.request)
                return False
        return True

    def _go_on(self, view: View, claim: Claim) -> list[Answer]:
        """The queue holds just enough to keep the device busy, so that the next decision comes soon."""
        task, device = claim.next, claim.device
        if not task:
            return []
        if claim.after not in (None, device) and (ahead_s := view.queued_s(claim.after or device)) > _NOTICE_S:
            return [WakeAt(view.now_s + ahead_s - _NOTICE_S / 2)]
        if queued := view.queued(device):
            ahead_s = view.queued_s(device)
            if queued >= _DEEPEST or (queued > 1 and ahead_s > self._slice_s / 2):
                return []
            if ahead_s > _NOTICE_S + self._slice_s:
                return [WakeAt(view.now_s + ahead_s - _NOTICE_S)]
        self._devices[task.request or task] = device
        (start, stop), count = view.unplaced(task)[0], self._slice_count(view, task, device)
        index = ((start + 1) * count - 1) // task.groups
        return [Placement(task, start, min(stop, task.groups * (index + 1) // count), device)]

    def _slice_count(self, view: View, task: Task, device: Device) -> int:
        """It is one of a few round numbers, because the plans for a slice are kept."""
        if task.groups == 1 or task.id in self._slices or not (task.request or self.slices_all):
            return self._slices.get(task.id, 1)
        whole_s = min(view.alone_s(task, device), view.left_s(task, device))
        kernel_s = view.estimate(task, device, 0, None, False).kernel_s
        index = bisect_right(_COUNTS, min(task.groups, max(1, 1.2 * whole_s / self._slice_s))) - 1
        while index:
            slice_s = view.estimate(task, device, 0, task.groups // _COUNTS[index], False).kernel_s
            if _COUNTS[index] * slice_s - kernel_s < _SLICING_COST * whole_s:
                break
            index -= 1
        if len(self._slices) > 4 * self._queue:
            del self._slices[next(iter(self._slices))]
        return self._slices.setdefault(task.id, _COUNTS[index])
