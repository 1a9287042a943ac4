"""Earliest finish time: critical path first, each kernel whole or split, wherever it ends soonest."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

from schedulers.balance import balanced, next_chunk
from schedulers.contract import Device, Placement, Task, View
from schedulers.headroom import Headroom
from schedulers.placing import able, whole
from schedulers.probing import HOPE, SHORT_S, probes, trusted
from schedulers.serving import Answer

SPLIT_S, SPLIT_SHARE = 0.001, 0.04  # what a split must gain, for its bookkeeping and its risk
_LONG_S = 0.02  # a longer split is handed out in chunks, so that the later ones correct the estimates
_SHARE = 0.5  # of its part of what is left, that a device takes at a time
_COPY_WEIGHT = 0.6  # of a copy's time that other kernels lose; chosen in the simulator
_DEEPEST, _DEEPEST_UNMEASURED = 64, 8  # placements in a queue
_REMEMBERED = 64
_NO_HELP = 4  # times the cost, at which another device is not worth a brief launch
_STEADY_SPLITS = 4  # in a row, before the cuts are looked at again

Plan = list[Placement]


class Eft:
    goes_by = "cost"

    def __init__(self) -> None:
        self._cuts: dict[tuple[str, int], list[tuple[int, int, Device]]] = {}  # of each kernel's latest split
        self._waiting: set[int] = set()  # tasks that are better not queued ahead
        self._headroom = Headroom()
        self._headroom.slices_all = False

    def __call__(self, view: View) -> Sequence[Answer]:
        if view.requests:
            return self._headroom(view)
        for task in chain(islice(view.urgent, 16), islice(view.ready, 4)):
            if (behind := view.behind(task)) and task.id in self._waiting:
                continue
            if (plan := _with_its_loop(view, task) or probes(view, task)) is None:
                sharers = _sharers(view, task)
                plan = next_chunk(view, task, sharers, _SHARE) if sharers else _standing(view, self._best(view, task))
            if any(_is_full(view, task, part.device) for part in plan):
                break
            if behind and (not plan or any(part.device != behind for part in plan)):
                self._waiting = {task.id, *(self._waiting if len(self._waiting) < _REMEMBERED else ())}
            elif plan:
                return plan
        return []

    def _best(self, view: View, task: Task) -> Plan:
        start, stop = view.unplaced(task)[0]
        plans = [[Placement(task, start, stop, device)] for device in trusted(view, task)]
        ranked = sorted(((_cost_s(view, plan), plan) for plan in plans), key=lambda pair: pair[0])
        best_s, best = ranked[0]
        if stop - start == 1 or len(plans) == 1 or best_s < 2 * SPLIT_S:
            return best
        for count in sorted({min(len(plans), count) for count in (2, 3, 4, 6, 12, 24, len(plans))}):
            devices = sorted((plan[0].device for _, plan in ranked[:count]), key=view.devices.index)
            plan = balanced(view, task, devices, start, stop)
            cost_s = _cost_s(view, plan) * max(1 + SPLIT_SHARE, view.overrun(task)) + SPLIT_S
            if len(plan) > 1 and cost_s < best_s:
                best_s, best = cost_s, plan
            elif count > 2 * len(best) + 1:
                break
        return self._steadied(view, task, best, best_s) if len(best) > 1 and not start else best

    def _steadied(self, view: View, task: Task, plan: Plan, plan_s: float) -> Plan:
        """Cutting a repeated kernel as before leaves its data where it is."""
        before = [Placement(task, *cut) for cut in self._cuts.pop((task.name, task.groups), ())]
        if before and all(part.device.id in task.devices for part in before) and _cost_s(view, before) <= plan_s:
            plan = before
        self._cuts = dict(list(self._cuts.items())[-_REMEMBERED:])
        self._cuts[task.name, task.groups] = [(part.start, part.stop, part.device) for part in plan]
        return plan


def _with_its_loop(view: View, task: Task) -> Plan:
    """A brief launch goes where its whole loop is cheapest, unless it could as well run beside other work."""
    if view.unplaced(task) != [(0, task.groups)]:
        return []
    loop_s = {device: view.loop_s(task, device) for device in able(view, task)}
    home, *rivals = sorted(loop_s, key=loop_s.__getitem__)
    if rivals and max(loop_s[home], view.estimate(task, home).kernel_s) > SHORT_S:
        return []
    if rivals and loop_s[rivals[0]] < _NO_HELP * loop_s[home] and view.crowded(task):
        return []
    return whole(task, home, view.steady_for(task, home))


def _standing(view: View, plan: Plan) -> Plan:
    """Like launches may follow it until a device that it leaves idle would have ended one."""
    task = plan[0].task
    reuse = min([view.steady_for(task, part.device) for part in plan])
    if reuse and view.crowded(task):
        ends_s = {device: view.estimate(task, device).finish_s for device in able(view, task)}
        own_s = max([ends_s.pop(part.device, 0) for part in plan])
        spare_s = max(min(ends_s.values(), default=own_s) - own_s, SHORT_S)
        reuse = min(reuse, int(spare_s / view.alone_s(task, plan[0].device)))
    return [replace(part, reuse=reuse if len(plan) == 1 else min(reuse, _STEADY_SPLITS)) for part in plan]


def _is_full(view: View, task: Task, device: Device) -> bool:
    return view.queued(device) >= (_DEEPEST if view.measured(task, device) else _DEEPEST_UNMEASURED)


def _cost_s(view: View, plan: Plan) -> float:
    """The time until the plan ends, plus what it costs its consumers, or the work that waits beside it."""
    task = plan[0].task
    pressure = view.beside_s(task) / (view.beside_s(task) + view.path_s(task))
    end_s = extra_s = 0.0
    for part in plan:
        kernel_s, copies_s, finish_s = view.estimate(task, part.device, part.start, part.stop)
        if finish_s < view.now_s + SHORT_S and not view.measured(task, part.device):
            finish_s -= kernel_s * (1 - HOPE)
        end_s = max(end_s, finish_s)
        occupied_s = kernel_s + finish_s - view.free_s(part.device)
        extra_s += pressure * (occupied_s * view.price(part.device) * len(view.devices) + _COPY_WEIGHT * copies_s)
        extra_s += (1 - pressure) * view.onward_s(task, part.device) * (part.stop - part.start) / task.groups
    return end_s - view.now_s + extra_s


def _sharers(view: View, task: Task) -> list[Device]:
    """The devices that should take the task in chunks, if it is long, bound by computing, and alone."""
    if task.groups == 1 or len(devices := trusted(view, task)) == 1:
        return []
    speeds = {device: 1 / view.alone_s(task, device) for device in devices}
    together_s = 1 / sum(speeds.values())
    if together_s < max(_LONG_S, 8 * view.beside_s(task)) or together_s * max(speeds.values()) > 1 - 2 * SPLIT_SHARE:
        return []
    estimates = [view.estimate(task, device) for device in devices]
    return devices if all(each.kernel_s > 4 * each.copies_s for each in estimates) else []
