"""Adaptive bias: kernels that lean strongly, or lean and are small, run whole on their kind."""

from schedulers.baseline import baseline
from schedulers.contract import Placement, View
from schedulers.placing import by_classes, dispatch, top


@by_classes
def adbias(view: View, threshold: float = 0.4) -> list[Placement]:
    """A kernel is small if it has fewer work-items than `threshold` of the largest one's."""
    pair = top(view, view.cpu_leaning, 1, "cpu", "gpu") + top(view, view.gpu_leaning, 1, "cpu", "gpu")
    if len(pair) < 2:
        return baseline(view)
    low, high = pair
    if low.partition <= 2 and high.partition >= 8:
        return dispatch(view, low, "cpu") + dispatch(view, high, "gpu")
    placements = []
    if high.partition >= 6:
        small = threshold * view.largest_items
        placements += dispatch(view, low, "cpu") if low.items < small else []
        placements += dispatch(view, high, "gpu") if high.items < small else []
    return placements or dispatch(view, min(pair, key=lambda task: task.items))
