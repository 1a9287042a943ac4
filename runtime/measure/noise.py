"""Whether two sets of timings differ by more than their noise."""

import math
import statistics
from collections.abc import Sequence

LEAST_SAMPLES = 4
_SURE = 2.3  # standard deviations: chance gets this far in one direction about once in a hundred


def is_faster(times: Sequence[float], others: Sequence[float], margin: float) -> bool:
    """By Mann and Whitney's rank test, even after `times` have been made longer by the share `margin`."""
    pairs = len(times) * len(others)
    wins = sum(time * (1 + margin) < other for time in times for other in others)
    return pairs > 0 and wins - pairs / 2 >= _SURE * math.sqrt(pairs * (len(times) + len(others) + 1) / 12)


def spread(times: Sequence[float]) -> float:
    """Half the distance between the quartiles."""
    low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else (0, 0, 0)
    return (high - low) / 2
