"""Runs and checks candidates. It lives in a process of its own, because a candidate may crash or never end."""

import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import product

from runtime.access.directives import code_only, directives
from runtime.access.grid import Grid
from runtime.check.forms import admit
from runtime.devices.device import Device
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.kernel_timer import KernelTimer
from runtime.errors import InputError, TandemError, located
from runtime.execute.launches import Launch
from runtime.job.model import Defines, Loop, Step
from runtime.jobrun.bound_job import BoundJob
from runtime.jobrun.jobs import JobResult, run_job
from runtime.jobrun.setup import Setup
from runtime.jobrun.subjects import job_digest, subjects, tuning_digest, visit
from runtime.jobrun.verify import compare
from runtime.plan.calls import DEFAULT
from runtime.plan.variants import coarsened
from runtime.tune.defines import Choice, redefined
from runtime.tune.results import Candidate, Result, Trial
from runtime.tune.space import FACTORS, Point, Target, points

_HOPELESS = 2  # times slower than the best so far, and not worth more runs
_FEWEST_RUNS, _MOST_RUNS, _RUNS_S = 3, 15, 0.05


class Bench:
    """Calls must come in the order of the targets' subjects."""

    def __init__(self, setup: Setup) -> None:
        job, self._rt = setup.job(), setup.runtime(tuning=False)
        self._devices = {device.id: device for device in self._rt.hardware}
        with located(job.path):
            self._bound = BoundJob(self._rt, job, copies=4)
            self._subjects = subjects(self._bound, tuning=True)
        self._visits, self._at = visit(self._rt, self._bound, setup.seed, tuning=True), -1
        self._seed, self._of_job = setup.seed, job_digest(job)
        self._named = self._bound.arrays
        self._timers: dict[str, KernelTimer] = {}
        # By device: the job's result, if the launch has defines and is in a loop.
        self._wholes: dict[str, JobResult] = {}
        self._confirmed: set[tuple[str, Defines]] = set()

    def targets(self) -> list[Target]:
        """Like devices are tuned once."""
        found = []
        for index, (task, step) in enumerate(self._subjects):
            with located(self._bound.job.path), located(step.place):
                checked = admit(self._checked(step, ()), self._rt.session)
            able = [device for device in self._rt.hardware if device.id not in checked.refused]
            for device in {device.model: device for device in reversed(able)}.values():
                result, estimate_s = (
                    self._result(step, checked, device),
                    checked.shape.timing.seconds(device.id, 1, False),
                )
                space, why = self._space(step, checked, device)
                found.append(Target(index, task, device.id, result, space, why, estimate_s))
        return sorted(found, key=lambda target: (target.subject, target.estimate_s))

    def _result(self, step: Step, checked: Launch, device: Device) -> Result:
        layout, digest = checked.shape.layout, tuning_digest(self._bound.job, step, self._of_job)
        size = (layout.grid.size, layout.footprint.operations)
        return Result(step.name, checked.shape.costs.key, device.model, device.driver, digest, *size)

    def _space(self, step: Step, checked: Launch, device: Device) -> tuple[list[Point], str]:
        """Also says why the local size stays, if it does."""
        layout, space = checked.shape.layout, list[Point]()
        if any(layout.summary.writes(index) for index in layout.images):
            return [], "it writes an image"
        with located(self._bound.job.path), located(step.place):
            _check_tunable(step, layout.source.text)
        factors = [step.coarsen[device.info.kind]] if device.info.kind in step.coarsen else FACTORS
        for values in product(*step.tunable.values()):
            chosen = dict(zip(step.tunable, values, strict=True))
            defines = tuple(chosen.items()) if space else ()
            place = [sorted(step.tunable[name], key=_order).index(value) / 2 for name, value in chosen.items()]
            try:
                variant = step.with_defines(defines)
            except InputError:  # these values give no valid sizes
                continue
            grid = None if layout.tied else Grid(variant.size, variant.local, layout.grid.offset)
            usable = factors if coarsened(layout, device.id, device.traits, None, 2).setting else [1]
            space += points(grid, device.traits, device.units, usable, defines, place)
        return space, layout.tied

    def _checked(self, step: Step, defines: Defines) -> Launch:
        return self._bound.checked(step.with_defines(defines), self._named)

    def prepare(self, subject: int, device: str) -> float:
        """Run the job up to the launch, and the launch as it stands, for the result that candidates must give.

        Returns what a trial may spend on running the whole job.
        """
        while self._at < subject:
            self._timers, self._wholes, self._confirmed = {}, {}, set()
            with located(self._bound.job.path):
                (_, self._named), self._at = next(self._visits), self._at + 1
        if device not in self._timers:
            step, timer = self._subjects[subject].step, KernelTimer(self._devices[device])
            try:
                checked = self._checked(step, ())
                timer.load(checked.shape.layout, checked.args, DEFAULT)()
                timer.expect()
            except DEVICE_ERRORS as error:
                raise InputError(_brief(error)) from None
            self._timers[device] = timer
            if step.tunable and isinstance(self._bound.job.steps[self._subjects[subject].task], Loop):
                self._wholes[device] = self._whole_job(device, ())
        return sum(self._wholes[device].seconds.values()) if device in self._wholes else 0

    def _whole_job(self, device: str, defines: Defines) -> JobResult:
        job = redefined(self._bound.job, {self._subjects[self._at].step.entry: Choice(defines, device)})
        return run_job(self._rt, job, self._seed)

    def _load(self, device: str, candidate: Candidate) -> Callable[[], float]:
        checked = self._checked(self._subjects[self._at].step, candidate.defines)
        admit(checked, self._rt.session)
        layout = checked.shape.layout
        if device in checked.refused:
            raise InputError(checked.refused[device])
        if candidate.local and layout.tied:
            raise InputError(layout.tied)
        setting, obstacle = coarsened(layout, device, self._devices[device].traits, candidate.local, candidate.coarsen)
        if not setting:
            raise InputError(f"it cannot be coarsened: {obstacle}")
        return self._timers[device].load(layout, checked.args, setting)

    def trial(self, device: str, candidate: Candidate, default: Trial | None, best_s: float) -> tuple[Trial, bool]:
        """Also returns whether the device or the process may have been spoiled."""
        try:
            run = self._load(device, candidate)
        except (InputError, *DEVICE_ERRORS) as error:
            return Trial(candidate, problem=_brief(error)), False
        try:
            self._timers[device].reset()
            first_s = run()
            if problem := self._mismatch(device, candidate.defines):
                return Trial(candidate, problem=f"its output is wrong: {problem}"), True
            if not (default and default.seconds):
                return Trial(candidate, statistics.median(run() for _ in range(_FEWEST_RUNS))), False
            ratio = _ratio(run, first_s, self._load(device, default.candidate), _HOPELESS * best_s / default.seconds)
            return Trial(candidate, default.seconds * ratio), False
        except (TandemError, *DEVICE_ERRORS) as error:
            return Trial(candidate, problem=_brief(error)), "NDRangeKernel" not in str(error)

    def _mismatch(self, device: str, defines: Defines) -> str:
        """A loop's first launch may meet only zeros, so there the job's outputs must match too."""
        for name, array in self._named.items():
            pair = self._timers[device].difference(array)
            if pair and not (found := compare(self._bound.buffers[name], *pair)).passed:
                return found.example
        if defines and device in self._wholes and (device, defines) not in self._confirmed:
            for name, array in self._whole_job(device, defines).outputs.items():
                if not (found := compare(self._bound.buffers[name], array, self._wholes[device].outputs[name])).passed:
                    return f"after the loop, {found.example}"
            self._confirmed.add((device, defines))
        return ""

    def race(self, device: str, candidates: Sequence[Candidate], rounds: range, seconds: float) -> list[list[float]]:
        """They take turns, so that a slow spell falls on all. Stops early, within `rounds`, after `seconds`."""
        runs, times = [self._load(device, each) for each in candidates], [list[float]() for _ in candidates]
        turns, end_s = list(zip(runs, times, strict=True)), time.perf_counter() + seconds
        while len(times[0]) < rounds.start or (len(times[0]) < rounds.stop and time.perf_counter() < end_s):
            for run, own in random.Random(len(times[0])).sample(turns, len(turns)):
                own.append(run())
        return times

    def adopt(self, device: str, result: Result) -> tuple[str, tuple[int, ...], int]:
        """Teach the cost model. Returns the result's `variant`."""
        step = self._subjects[self._at].step
        checked, costs = self._checked(step, result.best.defines), self._rt.session.costs
        for _ in range(_FEWEST_RUNS):
            checked.shape.timing.observe(device, checked.shape.items, False, result.best_s, 0)
        costs.save()
        return checked.shape.costs.key, checked.shape.layout.grid.size, checked.shape.layout.footprint.operations


def _ratio(run: Callable[[], float], first_s: float, rival: Callable[[], float], hopeless: float) -> float:
    """A machine's speed drifts, so a candidate is timed in turns with the default."""
    laps = [(run(), rival())]
    if (least := min(first_s, laps[0][0]) / laps[0][1]) > hopeless:
        return least
    while len(laps) < _FEWEST_RUNS or (len(laps) < _MOST_RUNS and sum(map(sum, laps)) < _RUNS_S):
        laps.append((run(), rival()))
    return statistics.median(own_s / rival_s for own_s, rival_s in laps)


def _check_tunable(step: Step, text: str) -> None:
    """The first to define each name is the job."""
    found = directives(code_only(text))
    for name in step.tunable:
        about = [
            each for each in found if name in re.findall(r"\w+", each.rest)[: 1 if each.name == "define" else None]
        ]
        if [each.name for each in about[:2]] == ["define", "define"]:
            raise InputError(f"the source defines {name} too; put that under #ifndef {name}")


def _order(value: object) -> tuple[bool, object]:
    return isinstance(value, str), value


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split("\n")[:2])[:300]
