"""Chooses the next candidate from the trials so far: Bayesian optimisation of the logarithm of the time."""

import math
from collections.abc import Sequence

import numpy as np

from runtime.tune.results import Candidate, Trial
from runtime.tune.space import Point

_VARIATION, _NOISE = 0.15, 0.03  # of the logarithm: between unlike candidates, and between timings of one
_HOPELESS = 0.5  # how much worse than this a candidate is says nothing about the good ones
_DARING = 1.5  # standard deviations


def usual_trials(candidates: int) -> int:
    """A fifth; but a space too small to learn from is tried nearly whole."""
    return max(candidates // 5, min(candidates, 6))


def next_candidate(space: Sequence[Point], trials: Sequence[Trial]) -> Candidate | None:
    """The first of the space is the default, which goes first. None once all have been tried."""
    index = {point.candidate: number for number, point in enumerate(space)}
    tried = {index[trial.candidate]: trial.seconds for trial in trials if trial.candidate in index}
    if len(tried) == len(space):
        return None
    if not (least_s := min(filter(None, tried.values()), default=0)):
        return next(point.candidate for number, point in enumerate(space) if number not in tried)
    known = list(tried)
    positions = np.array([point.position for point in space])
    handicaps = np.minimum([point.handicap for point in space], _HOPELESS)
    seen = np.array([min(math.log(each / least_s), _HOPELESS) if each else _HOPELESS for each in tried.values()])
    distances = math.sqrt(3) * np.linalg.norm(positions[:, None] - positions[known], axis=2)
    # Matérn's covariance, and a constant for the unknown level of them all.
    covariance = _VARIATION**2 * (1 + distances) * np.exp(-distances) + 1
    weights = np.linalg.solve(covariance[known] + _NOISE**2 * np.eye(len(known)), covariance.T).T
    expected = handicaps + weights @ (seen - handicaps[known])
    doubt = np.sqrt(np.maximum(0, _VARIATION**2 + 1 - (weights * covariance).sum(axis=1)))
    hope = expected - _DARING * doubt
    hope[known] = math.inf
    return space[int(hope.argmin())].candidate
