"""Cuts ranges of groups to suit the devices."""

from collections.abc import Sequence
from itertools import accumulate

from schedulers.contract import Device, Placement, Task, View

_STEPS = 32  # for each device. Few distinct cuts let the runtime reuse its plans.
_SHORTEST_S = 0.001
_FILLED = 8  # a chunk is not grown past this part of the kernel, or this many groups
_SMALLEST = 64  # parts of a device's fair share


def next_chunk(view: View, task: Task, devices: Sequence[Device], share: float) -> list[Placement]:
    """For a device about to run dry: `share` of what its speed entitles it to of the groups that are left."""
    start, stop = view.unplaced(task)[0]
    if not (hungry := sorted((device for device in devices if view.queued(device) < 2), key=view.queued)):
        return []
    # From whole launches, because a chunk's time also depends on where in the launch it lay.
    speeds = {device: 1 / view.alone_s(task, device) for device in devices}
    finishes_s = {d: view.free_s(d) + (stop - start) / task.groups / speed for d, speed in speeds.items()}
    soonest = min(devices, key=finishes_s.__getitem__)
    for device in hungry:
        groups = max(share * (stop - start), task.groups / _SMALLEST) * speeds[device] / sum(speeds.values())
        count = _filling(view, task, device, start, stop, max(1, round(groups)))
        # A slow device leaves a chunk that it would end after another could end them all.
        if device == soonest or view.free_s(device) + count / task.groups / speeds[device] <= finishes_s[soonest]:
            return [Placement(task, start, start + count, device)]
    return []


def _filling(view: View, task: Task, device: Device, start: int, stop: int, count: int) -> int:
    """That many groups, or more if so few would leave part of the device idle, or be too brief."""

    def kernel_s(count: int) -> float:
        return view.estimate(task, device, start, start + count).kernel_s

    while 2 * count <= min(stop - start, max(_FILLED, task.groups // _FILLED)) and kernel_s(2 * count) < max(
        _SHORTEST_S, 1.2 * kernel_s(count)
    ):
        count *= 2
    return min(count, stop - start)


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
