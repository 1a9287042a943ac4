"""Tries other local sizes on a repeated launch as it runs, within a share of the time that it has taken."""

import math
import time
from collections.abc import Callable, Generator, Sequence

from runtime.measure.noise import is_faster
from runtime.tune.results import Candidate, Result, Trial
from runtime.tune.search import next_candidate
from runtime.tune.space import Point

SHARE = 0.03
_MOST_TRIALS = 10
_MARGIN, _ROUNDS = 0.03, 5
_WAIT_S = 50e-6  # that a timed launch loses by being waited for
_FIRST_S = 0.002  # to set up the search
_COMPILING_S = 0.15  # PoCL compiles for each new local size


class OnlineTuner:
    """Callers hold the runtime's lock. Each launch that `propose` gives a candidate for must be reported."""

    def __init__(
        self, result: Result, space: Callable[[], Sequence[Point]], is_gpu: bool, changed: Callable[[Result], None]
    ) -> None:
        self.result, self._changed = result, changed
        self.credit_s = 0.0
        self._plan = self._search(space)
        self._next: Candidate | None = next(self._plan)
        self._new_s = _FIRST_S if is_gpu else _COMPILING_S  # what the first launch of a candidate may cost
        self._usual_s = math.inf
        self._launched = {result.best}
        self._waiting = False

    def earn(self, kernel_s: float) -> None:
        self.credit_s += SHARE * kernel_s

    @property
    def is_waiting(self) -> bool:
        """For the report of a trial."""
        return self._waiting

    def lacking_s(self) -> float:
        """What kernels must still run to pay for the next trial."""
        if self._next is None:
            return math.inf
        wary = self._next not in self._launched or self._usual_s == math.inf
        return max(0.0, self._new_s * wary - self.credit_s) / SHARE

    def propose(self) -> Candidate | None:
        if self._next is None or self._waiting or self.lacking_s():
            return None
        self._waiting = True
        return self._next

    def report(self, kernel_s: float, wall_s: float) -> None:
        """Both are infinite if the launch failed, which ends the tuning."""
        start_s, candidate, self._waiting = time.perf_counter(), self._next, False
        if candidate is None or wall_s == math.inf:
            self._next = None
            return
        if candidate == self.result.best:
            self._usual_s = min(self._usual_s, wall_s)
        lost_s = max(0, wall_s - self._usual_s)
        if candidate not in self._launched:
            self._launched.add(candidate)
            self._new_s = max(lost_s, self._new_s / 2)
        try:
            self._next = self._plan.send(max(kernel_s, 1e-9))
        except StopIteration:
            self._next = None
        self.credit_s -= lost_s + _WAIT_S + time.perf_counter() - start_s

    def _search(self, space: Callable[[], Sequence[Point]]) -> Generator[Candidate, float, None]:
        """A launch's time may drift with its data, so each candidate is held against the best, timed next to it."""
        result = self.result
        first_s = yield result.best
        points = space()
        if not result.trials:
            result.best_s = result.default_s = first_s
            result.trials = [Trial(result.best, first_s)]
        while len(result.trials) < _MOST_TRIALS and (candidate := next_candidate(points, result.trials)):
            own, best = [min((yield candidate), (yield candidate))], [(yield result.best)]
            while len(own) < _ROUNDS and min(own) * (1 + _MARGIN) < min(best):
                own.append((yield candidate))
                best.append((yield result.best))
            result.trials.append(Trial(candidate, seconds := result.best_s * min(own) / min(best)))
            if is_faster(own, best, _MARGIN):
                result.best, result.best_s, self._usual_s = candidate, seconds, math.inf
            self._changed(result)
        result.finished = True
        self._changed(result)
