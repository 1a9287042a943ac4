"""Split a mixed kernel if both kinds are free; otherwise feed each kind its own kernels."""

from schedulers.contract import Placement, View
from schedulers.placing import able, by_classes, dispatch, top, whole

_BRIEF_S = 0.001


@by_classes
def baseline(view: View) -> list[Placement]:
    for task in top(view, view.mixed, 1, "cpu", "gpu"):
        return dispatch(view, task)
    for task in top(view, view.cpu_only, 1, "cpu"):
        return _standing(view, dispatch(view, task, "cpu"))
    for task in top(view, view.gpu_only, 1, "gpu"):
        return _standing(view, dispatch(view, task, "gpu"))
    return []


def _standing(view: View, plan: list[Placement]) -> list[Placement]:
    """With one device of its kind, a brief kernel's like would go the same way."""
    task, device = plan[0].task, plan[0].device
    if sum(each.kind == device.kind for each in able(view, task)) > 1 or view.alone_s(task, device) > _BRIEF_S:
        return plan
    return whole(task, device, view.steady_for(task, device))
