"""Cuts ranges of groups to suit the devices."""

from collections.abc import Sequence
from itertools import accumulate

from schedulers.contract import Device, Placement, Task, View

_STEPS = 32  # for each device. Few distinct cuts let the runtime reuse its plans.
_SHORTEST_S = 0.001


def chunk(view: View, task: Task, device: Device, start: int, count: int) -> list[Placement]:
    """That many groups from `start`, or more if so few would leave part of the device idle, or be too brief."""
    stop, count = next(high for low, high in view.unplaced(task) if low <= start < high), max(1, count)

    def kernel_s(count: int) -> float:
        return view.estimate(task, device, start, start + count).kernel_s

    while start + 2 * count <= stop and kernel_s(2 * count) < max(_SHORTEST_S, 1.2 * kernel_s(count)):
        count *= 2
    return [Placement(task, start, min(stop, start + count), device)]


def balanced(view: View, task: Task, devices: Sequence[Device], start: int, stop: int) -> list[Placement]:
    """A device that could not end even one group in time gets none."""
    fixed_s = {device: view.estimate(task, device, start, start + 1).finish_s for device in devices}
    parts = [Placement(task, start, stop, device) for device in devices]
    for _ in range(2):  # the second round sees what the first one's parts would really have to copy
        speeds = {}  # in groups a second
        for part in parts:
            finish_s = view.estimate(task, part.device, part.start, part.stop).finish_s
            speeds[part.device] = (part.stop - part.start) / max(1e-9, finish_s - fixed_s[part.device])
        while True:
            end_s = (stop - start + sum(fixed_s[d] * speed for d, speed in speeds.items())) / sum(speeds.values())
            if len(in_time := {d: speed for d, speed in speeds.items() if fixed_s[d] <= end_s}) in (0, len(speeds)):
                break
            speeds = in_time
        step = max(1, (stop - start) // (_STEPS * len(speeds)))
        shares = accumulate((end_s - fixed_s[device]) * speed for device, speed in speeds.items())
        cuts = [min(stop, start + step * round(share / step)) for share in shares][:-1]
        parts = [
            Placement(task, a, b, d) for a, b, d in zip([start, *cuts], [*cuts, stop], speeds, strict=True) if a < b
        ]
    return parts
