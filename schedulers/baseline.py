"""Split a mixed kernel if both kinds are free; otherwise feed each kind its own kernels."""

from schedulers.contract import Placement, View
from schedulers.placing import by_classes, dispatch, top


@by_classes
def baseline(view: View) -> list[Placement]:
    for task in top(view, view.mixed, 1, "cpu", "gpu"):
        return dispatch(view, task)
    for task in top(view, view.cpu_only, 1, "cpu"):
        return dispatch(view, task, "cpu")
    for task in top(view, view.gpu_only, 1, "gpu"):
        return dispatch(view, task, "gpu")
    return []
