"""Devices take shrinking chunks as they finish, which evens out kernels whose work is uneven."""

from itertools import islice

from schedulers.balance import chunk
from schedulers.contract import Placement, View
from schedulers.placing import able, whole
from schedulers.probing import probe

_SMALLEST = 32  # parts of a device's fair share


def dynamic(view: View, share: float = 0.25) -> list[Placement]:
    """A device keeps one chunk in reserve. Each is `share` of what its speed entitles it to of the groups left."""
    hungry = sorted((device for device in view.devices if view.queued(device) < 2), key=view.queued)
    for task in islice(view.ready, 4 if hungry else 0):
        start, stop = view.unplaced(task)[0]
        devices = able(view, task)
        rest = {device: view.estimate(task, device, start, stop) for device in devices}
        speeds = {device: 1 / (each.kernel_s + each.copies_s) for device, each in rest.items()}
        soonest = min(devices, key=lambda device: rest[device].finish_s)
        for device in hungry:
            if device not in speeds or (view.queued(device) and not view.measured(task, device)):
                continue
            if len(devices) == 1:
                return whole(task, device)
            if task.groups > 1 and not view.measured(task, device):
                return probe(task, device, start, stop)
            groups = max(share * (stop - start), task.groups / _SMALLEST)
            if len(view.ready) > 1:  # the next kernel will even things out
                groups = task.groups * max(1, len(view.ready) / 4)
            (taken,) = chunk(view, task, device, start, round(groups * speeds[device] / sum(speeds.values())))
            # A slow device leaves a chunk that it would end after another could end them all.
            if device == soonest or view.estimate(task, device, start, taken.stop).finish_s <= rest[soonest].finish_s:
                return [taken]
    return []
