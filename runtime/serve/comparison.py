"""Calibrates a machine, then plays the same arrivals under each policy."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from runtime.execute.selectors import POLICIES
from runtime.jobrun.setup import Setup
from runtime.serve import calibration
from runtime.serve.arrivals import Arrival, poisson
from runtime.serve.calibration import Switch
from runtime.serve.servers import Due, Server


class Sizing(NamedTuple):
    """How a bundled job is scaled to a machine."""

    param: str
    least: int
    step: int
    power: float  # of the param, that the work grows by
    solo_s: float

    def params(self, scale: float) -> dict[str, int]:
        return {self.param: self.step * round(self.least * scale ** (1 / self.power) / self.step)}


# Bound by computing, in a graph, too narrow for a large GPU, uneven, and bound by copies.
MIX = {
    "matmul": Sizing("n", 64, 16, 3, 0.024),
    "attention": Sizing("tokens", 16, 16, 2, 0.02),
    "nbody": Sizing("n", 256, 256, 2, 0.012),
    "mandelbrot": Sizing("n", 64, 16, 2, 0.008),
    "options": Sizing("n", 16384, 4096, 1, 0.008),
}


class Target(NamedTuple):
    amount: float
    relative: bool  # times the solo time; if not, seconds


class JobRow(Struct):
    name: str
    params: dict[str, int]
    solo_s: float
    target_s: float


class Score(Struct):
    """Of one policy at one load, over all seeds."""

    policy: str
    load: float | None  # None for a trace
    requests: int
    dropped: int  # or refused
    late: int
    miss_share: float
    goodput_per_s: float  # requests that kept their deadlines
    p50_s: float | None  # of those that ran to their end
    p99_s: float | None


class Report(Struct):
    devices: list[str]
    jobs: list[JobRow] = []
    capacity_per_s: float = 0
    corun_error: float | None = None
    scores: list[Score] = []
    fewer_misses: float | None = None  # see `_advantage`
    more_goodput: float | None = None


@dataclass
class Comparison:
    server: Server
    switch: Switch
    report: Report
    queue: int
    done: float = 0
    _played: dict[tuple[str, float | None], list[tuple[list[Due], list[float | None]]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def calibrate(self, jobs: Sequence[tuple[str, Setup, Sizing | None]], target: Target) -> None:
        server, switch, report = self.server, self.switch, self.report
        for number, (name, setup, sizing) in enumerate(jobs):
            params: dict[str, int] = {}
            if sizing:
                sized = partial(lambda setup, sizing, scale: setup.job(sizing.params(scale)), setup, sizing)
                params = sizing.params(calibration.add_sized(server, switch, number, sized, sizing.solo_s))
            else:
                server.add(setup.job())
                calibration.solo_times(server, switch, number)
            report.jobs.append(JobRow(name, params, 0, 0))
        if any(device.startswith("gpu") for device in report.devices):
            report.corun_error = calibration.learn_sharing(server, switch, len(jobs), self.queue)
        for number, row in enumerate(report.jobs):
            row.solo_s = statistics.median(calibration.solo_times(server, switch, number))
            row.target_s = target.amount * (row.solo_s if target.relative else 1)
        report.capacity_per_s = calibration.capacity(server, switch, len(jobs), self.queue)

    def random_arrivals(self, loads: Sequence[float], count: int, seeds: range) -> list[tuple[float, list[Arrival]]]:
        rate, jobs = self.report.capacity_per_s, len(self.report.jobs)
        return [(load, poisson(load * rate, count, jobs, seed)) for seed in seeds for load in loads]

    def play(self, cases: Sequence[tuple[float | None, Sequence[Arrival]]], policies: Sequence[str]) -> None:
        """The policies take turns, so that a slow spell of the machine falls on all."""
        for load, arrivals in cases:
            dues = [
                Due(time_s, job, self.report.jobs[job].target_s if own is None else own)
                for time_s, job, own in arrivals
            ]
            for policy in policies:
                self.switch.policy = POLICIES[policy](self.switch.slice_s, self.queue * len(self.report.jobs))
                self._played[policy, load].append((dues, self.server.play(dues)))
                self.done += 1 / len(cases) / len(policies)
        self.report.scores = [_score(*key, runs) for key, runs in self._played.items()]
        self.report.fewer_misses, self.report.more_goodput = _advantage(self.report.scores)


def _score(policy: str, load: float | None, runs: Sequence[tuple[list[Due], list[float | None]]]) -> Score:
    pairs = [pair for dues, latencies in runs for pair in zip(dues, latencies, strict=True)]
    ended = [latency for _, latency in pairs if latency is not None]
    kept = sum(latency is not None and latency <= due.target_s for due, latency in pairs)
    span_s = sum(max(due.time_s + (latency or 0) for due, latency in zip(*run, strict=True)) for run in runs)
    p50_s, p99_s = map(float, np.percentile(ended, (50, 99))) if ended else (None, None)
    counts = (len(pairs), len(pairs) - len(ended), len(ended) - kept)
    return Score(policy, load, *counts, 1 - kept / len(pairs), kept / span_s if span_s else 0, p50_s, p99_s)


def _advantage(scores: Sequence[Score]) -> tuple[float | None, float | None]:
    """The share of misses that `headroom` saves and the goodput that it adds, over all loads.

    At each load it is held against whichever other policy did best there.
    """
    sums = np.zeros((2, 2))
    for load in {score.load for score in scores}:
        own = [score for score in scores if score.load == load and score.policy == "headroom"]
        others = [score for score in scores if score.load == load and score.policy != "headroom"]
        for row, group in enumerate((own, others) if own and others else ()):
            sums[row] += min(each.miss_share for each in group), max(each.goodput_per_s for each in group)
    (misses, goodput), (their_misses, their_goodput) = sums.tolist()
    return 1 - misses / their_misses if their_misses else None, goodput / their_goodput - 1 if their_goodput else None
