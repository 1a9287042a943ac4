"""The request with the least slack leads. Others run beside it while the group should still keep its deadlines.

After Abacus (Cui et al., SC'21).
"""

from collections.abc import Sequence
from itertools import accumulate

from schedulers.contract import Device, Request, Task, View
from schedulers.serving import Claim, Serving

_CAUTION = 1.03  # of a predicted time alone
_DOUBT = 0.2  # of the time that running side by side adds
_CLEARLY = 0.9  # of the summed times by turns, below which running side by side is worth it

Remaining = Sequence[tuple[Task, float]]


class Headroom(Serving):
    lanes = 4

    def __init__(self, slice_s: float = 0.001, queue: int = 64) -> None:
        super().__init__(slice_s, queue)
        self._leads: dict[str, Request] = {}  # by hardware

    def choose(self, view: View, claims: Sequence[Claim]) -> Sequence[Claim]:
        lanes = [device for device in view.devices if device.hardware == claims[0].device.hardware]
        running = [each for each in claims if each.begun and view.queued(each.device)]
        group: list[Claim] = []
        for claim in self._in_order(view, claims, len(lanes)):
            lane = _lane(view, claim, claims, [each for each in lanes if all(each != other.device for other in group)])
            beside = [*group, *(each for each in running if each.device != lane and each not in group)]
            if not lane or (group and not self.fits(view, beside, claim, sum([each.left_s for each in group]))):
                continue
            if beside and not group:  # what has been placed runs on, so the lead either joins it or follows it
                last = max((each.device for each in beside), key=view.queued_s)
                if not self.fits(view, beside, claim, view.queued_s(last)):
                    claim.after = last
                    lane = last if _lane(view, claim, claims, [last]) else lane
            claim.device = lane
            group.append(claim)
        return group

    def _in_order(self, view: View, claims: Sequence[Claim], lanes: int) -> list[Claim]:
        """Least slack first. But if not all can be saved, the longest go last, so as not to take others with them."""
        hardware, saved, lost = claims[0].device.hardware, [each for each in claims if not each.next], list[Claim]()
        for claim in sorted((each for each in claims if each.next), key=lambda each: each.left_s):
            (saved if len(claims) == 1 or _can_save(view, [*saved, claim], lanes) else lost).append(claim)
        order = sorted((each for each in saved if each.next), key=lambda each: each.slack_s)
        # Two with like slack would take turns, and both end at the last moment. So a lead stays while others can wait.
        lead = next((each for each in order if each.request is self._leads.get(hardware)), None)
        if lead and _in_time(view, [lead, *(each for each in order if each is not lead)]):
            order.sort(key=lambda each: each is not lead)
        self._leads[hardware] = (order or lost)[0].request
        return order + lost

    def fits(self, view: View, group: Sequence[Claim], claim: Claim, wait_s: float) -> bool:
        """Whether it would keep its deadline, cost no other request its own, and do clearly better than by waiting."""
        before = [each.tasks for each in group]
        without, together = ends_s(view, claim.device, before), ends_s(view, claim.device, [*before, claim.tasks])
        spare = [each.request.deadline_s - view.now_s for each in (*group, claim)]
        for old_s, new_s, spare_s in zip((*without, claim.left_s), together, spare, strict=True):
            if new_s + _DOUBT * (new_s - old_s) > spare_s and new_s > old_s * _CAUTION:
                return False
        # Mere taking turns would use up the slack that later arrivals need.
        later_s = wait_s + claim.left_s
        return later_s * _CAUTION > spare[-1] or sum(together) < _CLEARLY * (sum(without) + later_s)


def _in_time(view: View, claims: Sequence[Claim]) -> bool:
    """If they ran one after another."""
    ends = zip(accumulate([claim.left_s for claim in claims]), claims, strict=True)
    return all(view.now_s + _CAUTION * end_s <= claim.request.deadline_s for end_s, claim in ends)


def _can_save(view: View, claims: Sequence[Claim], lanes: int) -> bool:
    if _in_time(view, sorted(claims, key=lambda claim: (bool(claim.next), claim.request.deadline_s))):
        return True
    ends = zip(ends_s(view, claims[0].device, [claim.tasks for claim in claims]), claims, strict=True)
    return len(claims) <= lanes and all(
        view.now_s + end_s + _DOUBT * (end_s - claim.left_s) <= claim.request.deadline_s for end_s, claim in ends
    )


def ends_s(view: View, device: Device, requests: Sequence[Remaining]) -> list[float]:
    """How long each would take if all ran side by side from now on."""
    ends, now_s = [0.0] * len(requests), 0.0
    running = {index: list(reversed(tasks)) for index, tasks in enumerate(requests) if tasks}
    while running:
        heads = [tasks.pop() for tasks in running.values()]
        slowdowns = _slowdowns(view, device, [task for task, _ in heads])
        step_s = min([left_s * slowdown for (_, left_s), slowdown in zip(heads, slowdowns, strict=True)])
        now_s += step_s
        for index, (task, left_s), slowdown in zip(running, heads, slowdowns, strict=True):
            ends[index] = now_s
            if (left_s := left_s - step_s / slowdown) > 1e-9:
                running[index].append((task, left_s))
        running = {index: tasks for index, tasks in running.items() if tasks}
    return ends


def _slowdowns(view: View, device: Device, tasks: Sequence[Task]) -> list[float]:
    return [view.slowdown(task, [other for other in tasks if other is not task], device) for task in tasks]


def _lane(view: View, claim: Claim, claims: Sequence[Claim], free: Sequence[Device]) -> Device | None:
    """A request stays where its data is. A new one takes the lane that is least in demand."""
    assert claim.next
    if claim.begun or view.behind(claim.next):
        return claim.device if claim.device in free else None
    begun = [each.device for each in claims if each.begun]
    usable = [lane for lane in free if lane.id in claim.next.devices]
    return min(usable, key=lambda lane: (view.queued(lane), begun.count(lane)), default=None)
