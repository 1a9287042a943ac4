"""Devices take shrinking chunks as they finish, which evens out kernels whose work is uneven."""

from itertools import islice

from schedulers.contract import Placement, View
from schedulers.placing import able, whole
from schedulers.probing import probe

_SMALLEST = 256  # parts of the kernel


def dynamic(view: View, share: float = 0.4) -> list[Placement]:
    """A free device takes `share` of what its speed entitles it to of the groups that are left."""
    for task in islice(view.ready, 16):
        start, stop = view.unplaced(task)[0]
        devices = able(view, task)
        rest = {device: view.estimate(task, device, start, stop) for device in devices}
        speeds = {device: 1 / (each.kernel_s + each.copies_s) for device, each in rest.items()}
        soonest = min(devices, key=lambda device: rest[device].finish_s)
        for device in sorted(view.free(task=task), key=speeds.__getitem__, reverse=True):
            if len(devices) == 1:
                return whole(task, device)
            if task.groups > 1 and not view.measured(task, device):
                return probe(task, device, start, stop)
            count = int(share * (stop - start) * speeds[device] / sum(speeds.values()))
            end = min(stop, start + max(1, count, task.groups // _SMALLEST))
            # A slow device leaves a chunk that it would end after another could end them all.
            if device == soonest or view.estimate(task, device, start, end).finish_s <= rest[soonest].finish_s:
                return [Placement(task, start, end, device)]
    return []
