"""Tunes a job's launches on each device within a time budget, saving every trial so that it can be resumed."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from runtime.errors import InputError, TandemError
from runtime.jobrun.setup import Setup
from runtime.measure.noise import is_faster
from runtime.measure.remote import Lost, Remote
from runtime.tune import results
from runtime.tune.results import Candidate, Result, Trial
from runtime.tune.search import next_candidate, usual_trials
from runtime.tune.space import Target

if TYPE_CHECKING:
    from runtime.execute.subjects import Rewrite

_BUILD_S, _PATIENCE = 10, 50  # a trial is stopped after this long, and this many of the default's runs
_TRIAL_RUNS = 7  # of the default, that a trial takes
_GRACE_S = 2  # past the budget, for a last race
_OUT_OF_TIME = "out of time"
_FINALISTS, _ROUNDS, _RACE_S = 4, range(7, 31), 0.4
_CLOSE, _MARGIN = 1.15, 0.02  # of the best, to be a finalist; and what a winner must gain on the default


@dataclass
class Outcome:
    target: Target
    result: Result
    note: str = ""


def _bench(setup: Setup) -> object:
    from runtime.tune.bench import Bench

    return Bench(setup)


def _rehearsal(setup: Setup) -> object:
    from runtime.tune.rehearsal import Rehearsal

    return Rehearsal(setup)


class Session:
    def __init__(
        self, setup: Setup, budget_s: float, trials: Callable[[int], int] = usual_trials, fresh: bool = False
    ) -> None:
        """`trials` says how many to make among so many candidates. With `fresh`, earlier ones do not count."""
        self._remote, self._quota, self._fresh = Remote(partial(_bench, setup)), trials, fresh
        self._budget_s, self._end_s = budget_s, time.perf_counter() + budget_s
        self._left, self._targets, self._setup = 0, 1, setup

    def progress(self) -> float:
        return max(1 - self._left_s / self._budget_s, 1 - self._left / self._targets if self._left else 0)

    @property
    def _left_s(self) -> float:
        return self._end_s - time.perf_counter()

    def run(self) -> Iterator[Outcome]:
        with self._remote:
            outcomes = [Outcome(target, self._resumed(target)) for target in self._remote.call("targets")]
            self._left = self._targets = sum(map(self._is_open, outcomes))
            for _, group in groupby(outcomes, lambda outcome: outcome.target.subject):
                for outcome in (siblings := list(group)):
                    self._tune(outcome)
                self._cross_check(siblings)
                yield from siblings

    def rewrite(self) -> "list[Rewrite]":
        """In the time that `run` has left."""
        if self._left_s < _GRACE_S:
            return []
        with Remote(partial(_rehearsal, self._setup)) as remote, contextlib.suppress(Lost, TandemError):
            return list(remote.call("run", self._left_s, self._fresh, timeout_s=self._left_s + _BUILD_S))
        return []  # the job cannot run to its end, which the outcomes tell

    def _resumed(self, target: Target) -> Result:
        new = target.result
        earlier = [] if self._fresh else results.stored(new.source)
        return next((each for each in earlier if each.identity == new.identity), new)

    def _is_open(self, outcome: Outcome) -> bool:
        size, result = len(outcome.target.space), outcome.result
        return size > 1 and (not result.finished or len(result.trials) < min(size, self._quota(size)))

    def _call(self, outcome: Outcome, method: str, *args: object, runs: int = 1) -> Any:
        """Raises InputError if it cannot even get as far as the launch."""
        target, trials, spare_s = outcome.target, outcome.result.trials, max(0, self._left_s)
        try:
            job_s = self._remote.call("prepare", target.subject, target.device, timeout_s=spare_s + _BUILD_S)
        except Lost as error:
            raise InputError(str(error)) from None
        patience_s = _PATIENCE * (runs * _seconds(trials[0]) + job_s) if trials else spare_s
        return self._remote.call(method, target.device, *args, timeout_s=_BUILD_S + patience_s)

    def _tune(self, outcome: Outcome) -> None:
        target, result = outcome.target, outcome.result
        if not self._is_open(outcome):
            outcome.note = "" if len(target.space) > 1 else f"nothing to try: {target.fixed or 'it is too small'}"
            return
        end_s, self._left = time.perf_counter() + self._left_s / self._left, self._left - 1
        quota, before = self._quota(len(target.space)), len(result.trials)
        try:
            while len(result.trials) < quota and (candidate := next_candidate(target.space, result.trials)):
                # Its first trial may take more than its share, or resuming might never get anywhere.
                if not self._has_time(outcome, _TRIAL_RUNS, end_s if len(result.trials) > before else self._end_s):
                    break
                result.finished = False
                self._try(outcome, candidate)
                if not result.trials[0].seconds:
                    raise InputError(result.trials.pop().problem)
            if result.trials and not result.finished:
                self._decide(outcome)
        except (InputError, Lost) as error:
            outcome.note = f"it cannot be timed: {error}" if self._left_s > 0 else _OUT_OF_TIME

    def _has_time(self, outcome: Outcome, runs: int, end_s: float) -> bool:
        trials = outcome.result.trials
        needed_s = runs * (_seconds(trials[0]) if trials else outcome.target.estimate_s)
        if not (enough := time.perf_counter() + needed_s < end_s):
            outcome.note = _OUT_OF_TIME + (f"; the next step needs {needed_s:.0f} s" if needed_s > 1 else "")
        return enough

    def _try(self, outcome: Outcome, candidate: Candidate) -> None:
        result = outcome.result
        try:
            trial, spoiled = self._call(
                outcome, "trial", candidate, next(iter(result.trials), None), _least_s(result.trials)
            )
        except Lost as error:
            trial, spoiled = Trial(candidate, problem=str(error)), False
        if spoiled:
            self._remote.stop()
        result.trials.append(trial)
        if result.trials[0].seconds:
            results.store(result)

    def _decide(self, outcome: Outcome) -> None:
        """The best of many noisy timings is flattered. So the finalists are timed afresh, beside the default."""
        result, least_s = outcome.result, _least_s(outcome.result.trials)
        default, *others = result.trials
        close = sorted((each for each in others if _seconds(each) < _CLOSE * least_s), key=_seconds)
        runners = list(dict.fromkeys([default.candidate, *(each.candidate for each in close[:_FINALISTS])]))
        runners += [result.best] if result.default_s and result.best not in runners else []
        times, runs = [[_seconds(default)]], len(runners) * _ROUNDS.start
        if runners[1:]:
            if not self._has_time(outcome, runs, max(self._end_s, time.perf_counter() + _GRACE_S)):
                return
            times = self._call(outcome, "race", runners, _ROUNDS, _RACE_S, runs=runs)
        medians = list(map(statistics.median, times))
        winners = [index for index, each in enumerate(times) if is_faster(each, times[0], _MARGIN)]
        best = min(winners, key=medians.__getitem__, default=0)
        result.best, result.best_s, result.default_s = runners[best], medians[best], medians[0]
        result.finished = not outcome.note
        result.variant = self._call(outcome, "adopt", result)
        results.store(result)

    def _cross_check(self, siblings: Sequence[Outcome]) -> None:
        """One launch has one set of defines, on whichever devices it runs. So each must have passed on all."""
        for defines in {each.result.best.defines for each in siblings} - {()}:
            for outcome in siblings:
                trials = outcome.result.trials
                if trials and self._left_s > 0 and all(trial.candidate.defines != defines for trial in trials):
                    try:
                        self._try(outcome, Candidate(defines=defines))
                    except (InputError, Lost) as error:
                        outcome.note = f"it cannot be timed: {error}"


def _seconds(trial: Trial) -> float:
    return trial.seconds or math.inf


def _least_s(trials: Sequence[Trial]) -> float:
    return min(map(_seconds, trials), default=math.inf)
