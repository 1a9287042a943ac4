"""Runs a job again and again, until no rewritten kernel is left to try. It lives in a process of its own."""

import time

from runtime.execute.rewriter import LEAST_BUSY_S
from runtime.execute.subjects import Rewrite
from runtime.jobrun.jobs import run_job
from runtime.jobrun.setup import Setup

_FEWEST_RUNS = 5


class Rehearsal:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def run(self, seconds: float, fresh: bool) -> list[Rewrite]:
        job, end_s, runs, run_s = self._setup.job(), time.perf_counter() + seconds, 0, 0.0
        with self._setup.runtime() as rt:
            session = rt.session
            session.library.online = False  # a glance in the middle of a run would miss its start
            session.library.outcomes.afresh = fresh
            session.rewriter.hurry()
            while (start_s := time.perf_counter()) + run_s < end_s:
                if runs >= _FEWEST_RUNS and session.rewriter.is_settled:
                    break
                tickets = [each for _, _, task in run_job(rt, job, self._setup.seed).tasks for each in task.tickets]
                session.locked(session.rewriter.look, LEAST_BUSY_S, tickets)
                runs, run_s = runs + 1, time.perf_counter() - start_s
                while session.rewriter.is_working and time.perf_counter() < end_s:
                    time.sleep(0.01)
        return [each._replace(source="") for each in rt.rewrites]
