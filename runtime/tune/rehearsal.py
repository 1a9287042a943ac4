"""Runs a job again and again, until no rewritten kernel is left to try. It lives in a process of its own."""

import time

from runtime.execute.rewriter import Rewrite
from runtime.jobrun.jobs import run_job
from runtime.jobrun.setup import Setup

_FEWEST_RUNS, _LEAST_S = 6, 0.3


class Rehearsal:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def run(self, seconds: float) -> list[Rewrite]:
        job, start_s, runs, run_s = self._setup.job(), time.perf_counter(), 0, 0.0
        with self._setup.runtime() as rt:
            (rewriter := rt.session.rewriter).hurry()
            while (spent_s := time.perf_counter() - start_s) + run_s < seconds:
                if runs >= _FEWEST_RUNS and spent_s > _LEAST_S and rewriter.is_settled:
                    break
                run_job(rt, job, self._setup.seed)
                runs, run_s = runs + 1, time.perf_counter() - start_s - spent_s
        return [each._replace(source="") for each in rt.rewrites]
