"""The state that selectors look at: free devices and ready tasks."""

from collections.abc import Sequence
from numbers import Integral

from runtime.engine.heaps import ReadyTasks
from schedulers.contract import Device, Kind, Placement, Task


class BadPlacement(Exception):
    """Says what a selector did, as the end of a sentence about it."""


class Board(ReadyTasks):
    """Implements schedulers.View."""

    def __init__(self, devices: Sequence[Device]) -> None:
        super().__init__()
        self.devices = tuple(devices)
        self.now_s = 0.0
        self.largest_items = 0
        self._free = {kind: [device for device in devices if device.kind == kind] for kind in ("cpu", "gpu")}
        self._queued: dict[str, int] = {device.id: 0 for device in devices}
        self._unplaced: dict[Task, list[tuple[int, int]]] = {}

    def free(self, kind: Kind | None = None, task: Task | None = None) -> list[Device]:
        devices = self._free[kind] if kind else self._free["gpu"] + self._free["cpu"]
        return [device for device in devices if task is None or device.id in task.devices]

    def unplaced(self, task: Task) -> list[tuple[int, int]]:
        return list(self._unplaced.get(task, ()))

    @property
    def idle(self) -> bool:
        return not any(self._queued.values())

    def offer(self, task: Task) -> None:
        self._unplaced[task] = [(0, task.groups)]
        for heap in self.heaps_of(task):
            heap.add(task)

    def withdraw(self, task: Task) -> None:
        if self._unplaced.pop(task, None) is not None:
            for heap in self.heaps_of(task):
                heap.discard(task)

    def place(self, placement: Placement) -> None:
        task, start, stop, device = placement.task, placement.start, placement.stop, placement.device
        if not isinstance(task, Task) or device not in self.devices:
            raise BadPlacement(f"returned {placement!r}, which does not hold one of the view's tasks and devices")
        what = f"placed groups {start} to {stop} of task {task.id} ({task.name})"
        if not (isinstance(start, Integral) and isinstance(stop, Integral) and 0 <= start < stop <= task.groups):
            raise BadPlacement(f"{what}, which is not a range within its {task.groups} group(s)")
        if device.id not in task.devices:
            raise BadPlacement(f"{what} on {device.id}, but it can run only on {', '.join(sorted(task.devices))}")
        ranges = self._unplaced.get(task, [])
        index = next((i for i, (low, high) in enumerate(ranges) if low <= start and stop <= high), None)
        if index is None:
            raise BadPlacement(f"{what} twice")
        low, high = ranges[index]
        ranges[index : index + 1] = [(a, b) for a, b in ((low, start), (stop, high)) if a < b]
        if not ranges:
            self.withdraw(task)
        if not self._queued[device.id]:
            self._free[device.kind].remove(device)
        self._queued[device.id] += 1

    def release(self, device: Device) -> None:
        self._queued[device.id] -= 1
        if not self._queued[device.id]:
            self._free[device.kind].append(device)

    def forget_order(self) -> None:
        """Make the free queues independent of which device finished first."""
        for queue in self._free.values():
            queue.sort(key=self.devices.index)
