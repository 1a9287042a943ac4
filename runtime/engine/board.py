"""The state that selectors look at: devices, waiting tasks and estimates."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral

from runtime.engine.estimates import Link, cost_of, regret_s, together_s
from runtime.engine.forecast import Forecast
from runtime.engine.graph import Node
from runtime.engine.heaps import ReadyTasks, TaskHeap
from runtime.engine.outlook import Outlook
from runtime.engine.sharing import Sharing
from schedulers.contract import Device, Estimate, Kind, Placement, Request, Task


class BadPlacement(Exception):
    """Says what a selector did, as the end of a sentence about it."""


class Board(ReadyTasks):
    """Implements schedulers.View."""

    def __init__(self, devices: Sequence[Device], links: Mapping[str, Link]) -> None:
        super().__init__()
        self.devices = tuple(devices)
        self.now_s = 0.0
        self.largest_items = 0
        self.nodes: dict[int, Node] = {}
        self.looks_ahead = False  # the selector has asked for `urgent`
        self._free = {kind: [device for device in devices if device.kind == kind] for kind in ("cpu", "gpu")}
        self._forecast, self._outlook = Forecast(links), Outlook(devices, links)
        self._urgent = TaskHeap(lambda task: (-self.path_s(task),))
        self._estimates: dict[tuple[int, str, int, int, bool], Estimate] = {}  # until anything changes
        self.requests: dict[Request, list[Task]] = {}
        self._begun: set[Request] = set()
        self._sharing = Sharing(devices)

    def advance(self, now_s: float) -> None:
        self.now_s, self._estimates = max(now_s, self.now_s), {}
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
        after_s, work = self._outlook.prospects[task.id].after_s, self.nodes[task.id].work
        credit_s = regret_s(work) and min(regret_s(work), self.estimate(task, device).copies_s)
        return after_s[device.id] - min(after_s.values()) - credit_s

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

    def add(self, node: Node, kind: Hashable) -> None:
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

    def place(self, placement: Placement) -> None:
        task, start, stop, device = placement.task, placement.start, placement.stop, placement.device
        node = self._checked(placement)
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
        self._estimates = {}
        node.devices.add(device)
        if not self._forecast.queued(device.id):
            self._free[device.kind].remove(device)
        if stop - start == task.groups:
            kernel_s = self._outlook.prospects[task.id].kernel_s
            best_s = together_s(kernel_s.values()) if task.groups > 1 else min(kernel_s.values())
            for operand in node.work.operands:
                operand.data.regret_s += kernel_s[device.id] - best_s
        due_s = self._forecast.book(node.work, device.id, start / task.groups, stop / task.groups, self.now_s)
        node.due_s = max(node.due_s, due_s)
        if not ranges:
            self.withdraw(node)
            self._outlook.placed(node)
            for follower in node.followers:
                follower.leader_placed(node)
                self.offer(follower)

    def _checked(self, placement: Placement) -> Node:
        task, start, stop, device = placement.task, placement.start, placement.stop, placement.device
        if not isinstance(task, Task) or device not in self.devices:
            raise BadPlacement(
                f"returned {placement!r}, which must hold the view's own task and device objects, not ids"
            )
        what = f"placed groups {start} to {stop} of task {task.id} ({task.name})"
        if not (isinstance(start, Integral) and isinstance(stop, Integral) and 0 <= start < stop <= task.groups):
            raise BadPlacement(f"{what}, which is not a range within its {task.groups} group(s)")
        if device.id not in task.devices:
            raise BadPlacement(f"{what} on {device.id}, but it can run only on {', '.join(sorted(task.devices))}")
        if not any(low <= start and stop <= high for low, high in self.unplaced(task)):
            raise BadPlacement(f"{what} twice")
        node = self.nodes[task.id]
        if (behind := node.behind) and behind != device:
            raise BadPlacement(f"{what} on {device.id}, but it waits for work on {behind.id}")
        return node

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
