"""The state that selectors look at: devices, waiting tasks and estimates."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral

from runtime.engine.estimates import Link, cost_of
from runtime.engine.forecast import Forecast
from runtime.engine.graph import Node
from runtime.engine.heaps import ReadyTasks, TaskHeap
from runtime.engine.loop_estimate import LoopEstimate
from runtime.engine.loops import SPLIT, Decision, situation
from runtime.engine.outlook import Outlook
from runtime.engine.sharing import Sharing
from schedulers.contract import Device, Estimate, Kind, Placement, Request, Task


class BadPlacement(Exception):
    """Says what a selector did, as the end of a sentence about it."""


class Board(ReadyTasks):
    """Implements schedulers.View."""

    def __init__(self, devices: Sequence[Device], links: Mapping[str, Link], reuses: bool) -> None:
        super().__init__()
        self.devices, self.reuses = tuple(devices), reuses
        self.now_s = 0.0
        self.largest_items = 0
        self.nodes: dict[int, Node] = {}
        self.looks_ahead = False  # the selector has asked for `urgent`
        self._free = {kind: [device for device in devices if device.kind == kind] for kind in ("cpu", "gpu")}
        self._forecast, self._outlook = Forecast(links), Outlook(devices, links)
        self._urgent = TaskHeap(lambda task: (-self.path_s(task),))
        self._estimates: dict[tuple[int, str, int, int, bool], Estimate] = {}  # until anything changes
        self._loop_estimates: dict[int, LoopEstimate] = {}  # likewise
        self.era = 0  # no decision from an earlier one stands
        self.requests: dict[Request, list[Task]] = {}
        self._begun: set[Request] = set()
        self._sharing = Sharing(devices)

    def advance(self, now_s: float) -> None:
        self.now_s, self._estimates, self._loop_estimates = max(now_s, self.now_s), {}, {}
        self._sharing.advance(self.now_s)

    def free(self, kind: Kind | None = None, task: Task | None = None) -> list[Device]:
        devices = self._free[kind] if kind else self._free["gpu"] + self._free["cpu"]
        return [device for device in devices if task is None or device.id in task.devices]

    def unplaced(self, task: Task) -> list[tuple[int, int]]:
        node = self.nodes.get(task.id)
        return list(node.unplaced) if node and node.offered else []

    @property
    def urgent(self) -> TaskHeap:
        self.looks_ahead = True
        return self._urgent

    def behind(self, task: Task) -> Device | None:
        return self.nodes[task.id].behind

    def queued(self, device: Device) -> int:
        return self._forecast.queued(device.id)

    def free_s(self, device: Device) -> float:
        return self._forecast.free_s(device.id, self.now_s)

    def measured(self, task: Task, device: Device) -> bool:
        return self.nodes[task.id].work.timing.measured(device.id)

    def estimate(
        self, task: Task, device: Device, start: int = 0, stop: int | None = None, shared: bool = True
    ) -> Estimate:
        stop = task.groups if stop is None else stop
        if (key := (task.id, device.id, start, stop, shared)) not in self._estimates:
            cost = self._forecast.cost(
                self.nodes[task.id].work, device.id, start / task.groups, stop / task.groups, shared
            )
            finish_s = self._forecast.times(cost, device.id, self.now_s)[2]
            self._estimates[key] = Estimate(cost.kernel_s, cost.moving_s, finish_s)
        return self._estimates[key]

    def alone_s(self, task: Task, device: Device) -> float:
        node = self.nodes[task.id]
        if device.id not in node.alone_s or not node.devices:
            node.alone_s[device.id] = cost_of(node.work, device.id, self._forecast.links).overlapped_s
        return node.alone_s[device.id]

    def overrun(self, task: Task) -> float:
        return self.nodes[task.id].work.timing.overrun()

    def onward_s(self, task: Task, device: Device) -> float:
        loop = self._loop_estimate(task)
        return max(self._known_onward_s(task, device), loop.onward_s(device.id, list(task.devices)) if loop else 0)

    def _known_onward_s(self, task: Task, device: Device) -> float:
        after_s = self._outlook.prospects[task.id].after_s
        return after_s[device.id] - min(after_s.values())

    def loop_s(self, task: Task, device: Device) -> float:
        if not (loop := self._loop_estimate(task)):
            return self.alone_s(task, device) + self._known_onward_s(task, device)
        return (loop.total_s(device.id) + self._known_onward_s(task, device)) / loop.launches

    def steady_for(self, task: Task, device: Device) -> int:
        loop, family = self._loop_estimate(task), self.nodes[task.id].family
        return loop.steady_for(device.id, list(family.devices or task.devices)) if loop and family else 0

    def _loop_estimate(self, task: Task) -> LoopEstimate | None:
        if task.id not in self._loop_estimates and (family := (node := self.nodes[task.id]).family):
            self._loop_estimates[task.id] = LoopEstimate(node.work, family, self._forecast.links)
        return self._loop_estimates.get(task.id)

    def crowded(self, task: Task) -> bool:
        node = self.nodes[task.id]
        return not (node.waits_for or node.follows) and self._forecast.is_busy(self.now_s)

    def standing(self, node: Node) -> Decision | None:
        """The decision that stands for a task whose leaders have all been placed, if any does."""
        task, family = node.task, node.family
        if not family or not family.decisions or node.placements or node.error or node.patient or node.work.solitary:
            return None
        decision = family.decisions.get(self._situation(node))
        usable = decision and decision.left > 0 and all(device.id in task.devices for _, _, device in decision.cuts)
        return decision if usable and not task.request else None

    def _situation(self, node: Node) -> Hashable:
        return situation(self.era, self.crowded(node.task), [operand.data for operand in node.work.operands])

    def path_s(self, task: Task) -> float:
        return self._outlook.prospects[task.id].path_s

    def price(self, device: Device) -> float:
        return self._outlook.prices[device.id]

    def beside_s(self, task: Task) -> float:
        return max(0.0, self._outlook.backlog_s - self._outlook.prospects[task.id].path_worth_s)

    def begun(self, request: Request) -> bool:
        return request in self._begun

    def left_s(self, task: Task, device: Device, placements: Sequence[Placement] | None = None) -> float:
        whole_s = (
            self._sharing.alone_s(task, device.hardware)
            or self.nodes[task.id].alone_s.get(device.id)
            or self.alone_s(task, device)
        )
        return whole_s * self._sharing.share_left(task, whole_s, placements)

    def queued_s(self, device: Device) -> float:
        return sum([self.left_s(each.task, device, [each]) for each in self._sharing.queues[device.id]])

    def slowdown(self, task: Task, others: Iterable[Task], device: Device) -> float:
        return self._sharing.slowdown(task, others, device.hardware)

    @property
    def idle(self) -> bool:
        return self._forecast.idle

    @property
    def has_work(self) -> bool:
        return bool(len(self._urgent if self.looks_ahead else self.ready))

    def occupy(self, taken_s: Mapping[str, float]) -> None:
        self._forecast.taken_s = taken_s

    def add(self, node: Node, kind: Hashable) -> None:
        if node.family:
            node.family.use([operand.data for operand in node.work.operands])
        if request := node.task.request:
            self.requests.setdefault(request, []).append(node.task)
            self._sharing.watch(node.task, kind)
        self.largest_items = max(node.task.items, self.largest_items if self.nodes else 0)
        self.nodes[node.task.id] = node
        self._outlook.add(node)

    def survey(self) -> None:
        if self._outlook.survey(self.nodes):
            self._urgent.reorder()

    def remove(self, node: Node) -> None:
        if len(node.devices) > 1 and node.due_s < math.inf and not node.error:
            node.work.timing.observe_overrun((self.now_s - node.placed_s) / (node.due_s - node.placed_s))
        del self.nodes[node.task.id]
        if request := node.task.request:
            self._sharing.finished(node.task, bool(node.error))
            if tasks := self.requests.get(request):
                tasks.remove(node.task)
            if not tasks:
                self.requests.pop(request, None)
                self._begun.discard(request)
        self._outlook.remove(node)

    def offer(self, node: Node) -> None:
        """Show the task to the selector, if it can now be placed."""
        if node.unplaced and not node.error and (not node.waits_for or node.behind):
            if not node.offered:
                node.offered = True
                self._urgent.add(node.task)
            for heap in () if node.waits_for else self.heaps_of(node.task):
                heap.add(node.task)

    def withdraw(self, node: Node) -> None:
        if node.offered:
            node.offered = False
            for heap in (self._urgent, *self.heaps_of(node.task)):
                heap.discard(node.task)

    def place(self, placement: Placement) -> Node:
        task, start, stop, device = placement.task, placement.start, placement.stop, placement.device
        node = self.nodes[task.id]
        if node.family and not (node.placements or node.decision):
            node.situation = self._situation(node)
        node.placements.append(placement)
        ranges = node.unplaced
        index = next(i for i, (low, high) in enumerate(ranges) if low <= start and stop <= high)
        low, high = ranges[index]
        ranges[index : index + 1] = [(a, b) for a, b in ((low, start), (stop, high)) if a < b]
        if not node.devices:
            node.placed_s = self.now_s
        if self.now_s != node.placed_s or self._forecast.queued(device.id):
            node.due_s = math.inf
        node.running += 1
        self._sharing.placed(placement)
        self._begun.update([task.request] if task.request else ())
        self._estimates, self._loop_estimates = {}, {}
        node.devices.add(device)
        if not self._forecast.queued(device.id):
            self._free[device.kind].remove(device)
        if not ranges:
            self._note_decision(node)
        due_s = self._forecast.book(node.work, device.id, start / task.groups, stop / task.groups, self.now_s)
        node.due_s = max(node.due_s, due_s)
        if not ranges:
            self.withdraw(node)
            self._outlook.placed(node)
            for follower in node.followers:
                follower.leader_placed(node)
                self.offer(follower)
        return node

    def _note_decision(self, node: Node) -> None:
        """Of a task whose last group is about to be booked."""
        place, links = node.placements[0].device.id if len(node.devices) == 1 else SPLIT, self._forecast.links
        if (family := node.family) and not node.decision:
            cuts = [(each.start, each.stop, each.device) for each in node.placements]
            seconds = min([self.alone_s(node.task, device) for device in node.devices])
            reuse = 0 if node.task.request else min([each.reuse for each in node.placements])
            sure = all(node.work.timing.measured(device.id) for device in node.devices)
            node.decision = Decision(cuts, reuse * self.reuses, seconds, sure)
            family.decide(node.situation, node.decision)
            if place != SPLIT:
                family.loop.settle_on(place, links, sure)
        for operand in node.work.operands:
            operand.data.place = place

    def check(self, placement: Placement) -> None:
        task, start, stop, device = placement.task, placement.start, placement.stop, placement.device
        if not isinstance(task, Task) or device not in self.devices:
            raise BadPlacement(
                f"returned {placement!r}, which must hold the view's own task and device objects, not ids"
            )
        what = f"placed groups {start} to {stop} of task {task.id} ({task.name})"
        if not (isinstance(start, Integral) and isinstance(stop, Integral) and 0 <= start < stop <= task.groups):
            raise BadPlacement(f"{what}, which is not a range within its {task.groups} group(s)")
        if not (isinstance(placement.reuse, Integral) and placement.reuse >= 0):
            raise BadPlacement(f"{what} with reuse {placement.reuse!r}, which is not a count")
        if device.id not in task.devices:
            raise BadPlacement(f"{what} on {device.id}, but it can run only on {', '.join(sorted(task.devices))}")
        if not any(low <= start and stop <= high for low, high in self.unplaced(task)):
            raise BadPlacement(f"{what} twice")
        if (behind := self.nodes[task.id].behind) and behind != device:
            raise BadPlacement(f"{what} on {device.id}, but it waits for work on {behind.id}")

    def dropped(self, request: Request) -> list[Node]:
        """Its unfinished tasks. The selector sees no more of it."""
        if request not in self.requests or (request in self._begun and not request.disposable):
            raise BadPlacement("dropped a request that had begun or ended")
        return [self.nodes[task.id] for task in self.requests.pop(request)]

    def release(self, placement: Placement) -> None:
        device = placement.device
        self._sharing.ended(placement)
        self._forecast.ended(device.id, self.now_s)
        if not self._forecast.queued(device.id):
            self._free[device.kind].append(device)

    def forget_order(self) -> None:
        """Make the free queues independent of which device finished first."""
        for queue in self._free.values():
            queue.sort(key=self.devices.index)
