"""Feels the way with small chunks while a long kernel has no timings on a device that might help."""

from schedulers.contract import Device, Placement, Task, View
from schedulers.placing import able

SHORT_S = 0.002  # a shorter kernel is simply tried whole
HOPE = 0.4  # of a guess that a short kernel may really take
_HOPELESS = 8  # a device that looks this many times slower than the best is not tried
_PROBE, _FAVOURITE_PROBE = 64, 8  # parts of the kernel
_WORTH_CUTTING_S = 0.05  # a shorter kernel would lose more by being cut up than the timings could save it
_DOUBT, _NEARLY = 4, 1.5  # how far off a kernel's guess may be; what a safer device may cost over the favourite


def probe(task: Task, device: Device, start: int, stop: int, parts: int = _PROBE) -> list[Placement]:
    return [Placement(task, start, min(stop, start - -task.groups // parts), device)]


def trusted(view: View, task: Task) -> list[Device]:
    """The devices that may be given much of the task: all but those only guessed to be slow at it."""
    devices = able(view, task)
    if all(view.measured(task, device) for device in devices):
        return devices
    alone_s = {device: view.alone_s(task, device) for device in devices}
    return [d for d in devices if view.measured(task, d) or alone_s[d] <= max(SHORT_S, 1.01 * min(alone_s.values()))]


def probes(view: View, task: Task) -> list[Placement] | None:
    """The next placement, if one is due. None if the estimates can be trusted."""
    devices = able(view, task)
    untimed = [device for device in devices if not view.measured(task, device)]
    if task.groups < _FAVOURITE_PROBE or not untimed:
        return None
    alone_s = {device: view.alone_s(task, device) for device in devices}
    best_s, (start, stop) = min(alone_s.values()), view.unplaced(task)[0]
    hopeful = sorted((device for device in devices if alone_s[device] < _HOPELESS * best_s), key=alone_s.__getitem__)
    if best_s < SHORT_S or len(hopeful) == 1 or set(hopeful).isdisjoint(untimed):
        return None
    copying = [device for device in hopeful if device in untimed and _is_mostly_copies(view, task, device)]
    if len(untimed) == len(devices):
        if copying and alone_s[copying[0]] < min(_NEARLY * best_s, _WORTH_CUTTING_S):
            return [Placement(task, start, stop, copying[0])]  # the others are tried next time
    elif set(hopeful).intersection(untimed) == set(copying):
        return None
    for device in hopeful:
        if device in untimed and not view.queued(device):
            return probe(task, device, start, stop, _FAVOURITE_PROBE if device == hopeful[0] else _PROBE)
    favourite = next((device for device in hopeful if device not in untimed), None)
    if favourite == hopeful[0] and best_s < _WORTH_CUTTING_S:
        return None
    if favourite and favourite == hopeful[0] and view.queued(favourite) < 2:
        return [Placement(task, start, stop - (stop - start) * 2 // 3, favourite)]
    return []


def _is_mostly_copies(view: View, task: Task, device: Device) -> bool:
    """Then its time is known well enough without a probe."""
    kernel_s, copies_s, _ = view.estimate(task, device)
    return _DOUBT * kernel_s < copies_s
