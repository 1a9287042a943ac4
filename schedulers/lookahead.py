"""Look at two mixed kernels: if they favour opposite kinds strongly, split neither."""

from schedulers.baseline import baseline
from schedulers.contract import Placement, View
from schedulers.placing import by_classes, dispatch, top


@by_classes
def lookahead(view: View) -> list[Placement]:
    pair = top(view, view.mixed, 2, "cpu", "gpu")
    if len(pair) < 2:
        return baseline(view)
    low, high = sorted(pair, key=lambda task: task.partition)
    if low.partition <= 2 and high.partition >= 8:
        return dispatch(view, low, "cpu") + dispatch(view, high, "gpu")
    return dispatch(view, min(pair, key=lambda task: task.items))
