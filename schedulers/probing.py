"""Feels the way with small chunks while a long kernel has no timings on a device that might help."""

from schedulers.contract import Device, Placement, Task, View
from schedulers.placing import able

SHORT_S = 0.002  # a shorter kernel is simply tried whole
HOPE = 0.4  # of a guess that a short kernel may really take
HOPELESS = 8  # a device that looks this many times slower than the best is not tried
_PROBE, _FAVOURITE_PROBE = 64, 8  # parts of the kernel


def probe(task: Task, device: Device, start: int, stop: int, parts: int = _PROBE) -> list[Placement]:
    return [Placement(task, start, min(stop, start - -task.groups // parts), device)]


def trusted(view: View, task: Task) -> list[Device]:
    """The devices that may be given much of the task: all but those only guessed to be slow at it."""
    devices = able(view, task)
    if all(view.measured(task, device) for device in devices):
        return devices
    alone_s = _alone_s(view, task)
    return [d for d in devices if view.measured(task, d) or alone_s[d] <= max(SHORT_S, 1.01 * min(alone_s.values()))]


def _alone_s(view: View, task: Task) -> dict[Device, float]:
    estimates = {device: view.estimate(task, device, *view.unplaced(task)[0]) for device in able(view, task)}
    return {device: each.kernel_s + each.copies_s for device, each in estimates.items()}


def probes(view: View, task: Task) -> list[Placement] | None:
    """The next placement, if one is due. None if the estimates can be trusted."""
    devices = able(view, task)
    if task.groups < _FAVOURITE_PROBE or all(view.measured(task, device) for device in devices):
        return None
    start, stop = view.unplaced(task)[0]
    alone_s = _alone_s(view, task)
    best_s = min(alone_s.values())
    hopeful = sorted((device for device in devices if alone_s[device] < HOPELESS * best_s), key=alone_s.__getitem__)
    if best_s < SHORT_S or len(hopeful) == 1 or all(view.measured(task, device) for device in hopeful):
        return None
    for device in hopeful:
        if not view.queued(device) and not view.measured(task, device):
            return probe(task, device, start, stop, _FAVOURITE_PROBE if device == hopeful[0] else _PROBE)
    if view.measured(task, hopeful[0]) and view.queued(hopeful[0]) < 2:
        return [Placement(task, start, stop - (stop - start) // 2, hopeful[0])]
    return []
