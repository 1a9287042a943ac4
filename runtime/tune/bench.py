"""Runs and checks candidates. It lives in a process of its own, because a candidate may crash or never end."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from runtime.access.grid import Grid
from runtime.api.bound_job import Arrays, BoundJob
from runtime.api.request import Request
from runtime.api.setup import Setup
from runtime.api.subjects import launch_digest, subjects, visit
from runtime.api.verify import compare
from runtime.devices.device import Device
from runtime.devices.execute import DEVICE_ERRORS
from runtime.devices.rig import Rig
from runtime.errors import InputError, located
from runtime.job.model import Defines, Step
from runtime.plan.calls import DEFAULT
from runtime.tune.results import Candidate, Result, Trial
from runtime.tune.space import FACTORS, Point, Target, points

_HOPELESS = 1.3  # times slower than the best so far, and not worth more runs
_FEWEST_RUNS, _MOST_RUNS, _RUNS_S = 3, 15, 0.03


@dataclass
class _Stand:
    rig: Rig
    expected: Arrays


class Bench:
    """Calls must come in the order of the targets' subjects."""

    def __init__(self, setup: Setup) -> None:
        job, self._rt = setup.job(), setup.runtime(tuning=False)
        self._devices = {device.id: device for device in self._rt.hardware}
        with located(job.path):
            self._bound = BoundJob(self._rt, job, copies=4)
            self._subjects = subjects(self._bound)
        self._visits, self._at = visit(self._rt, self._bound, setup.seed), -1
        self._named = self._bound.arrays
        self._stands: dict[str, _Stand] = {}

    def targets(self) -> list[Target]:
        """Like devices are tuned once."""
        found = []
        for index, (task, step) in enumerate(self._subjects):
            with located(self._bound.job.path), located(step.place):
                self._rt.launcher.check(request := self._request(step, ()))
            able = [device for device in self._rt.hardware if device.id not in request.refused]
            for device in {device.model: device for device in reversed(able)}.values():
                result, estimate_s = (
                    self._result(step, request, device),
                    request.shape.timing.seconds(device.id, 1, False),
                )
                space, why = self._space(step, request, device)
                found.append(Target(index, task, device.id, result, space, why, estimate_s))
        return sorted(found, key=lambda target: (target.subject, target.estimate_s))

    def _result(self, step: Step, request: Request, device: Device) -> Result:
        layout, digest = request.launch.layout, launch_digest(self._bound.job, step)
        size = (layout.grid.size, layout.footprint.operations)
        return Result(step.name, request.shape.costs.key, device.model, device.driver, digest, *size)

    def _space(self, step: Step, request: Request, device: Device) -> tuple[list[Point], str]:
        """Also says why the local size stays, if it does."""
        layout, space = request.launch.layout, list[Point]()
        if any(layout.summary.writes(index) for index in request.launch.images):
            return [], "it writes an image"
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
            usable = factors if layout.summary.coarse_source else [1]
            space += points(grid, device.traits, device.units, usable, defines, place)
        return space, layout.tied

    def _request(self, step: Step, defines: Defines) -> Request:
        return self._bound.request(step.with_defines(defines), self._named)

    def prepare(self, subject: int, device: str) -> None:
        """Run the job up to the launch, and the launch as it stands, for the result that candidates must give."""
        while self._at < subject:
            self._stands.clear()
            with located(self._bound.job.path):
                (_, self._named), self._at = next(self._visits), self._at + 1
        if device not in self._stands:
            step, rig = self._subjects[subject].step, Rig(self._devices[device])
            try:
                rig.load(self._request(step, ()).launch, DEFAULT)
                rig.run()
                expected = {name: rig.contents(self._named[name]) for name in self._bound.written(step)}
            except DEVICE_ERRORS as error:
                raise InputError(_brief(error)) from None
            self._stands[device] = _Stand(rig, expected)

    def _load(self, device: str, candidate: Candidate) -> Rig:
        request = self._request(self._subjects[self._at].step, candidate.defines)
        self._rt.launcher.check(request)
        layout, rig = request.launch.layout, self._stands[device].rig
        if device in request.refused:
            raise InputError(request.refused[device])
        if (candidate.setting != DEFAULT and layout.tied) or (
            candidate.coarsen > 1 and not layout.summary.coarse_source
        ):
            raise InputError(layout.tied or "its source cannot be coarsened")
        rig.load(request.launch, candidate.setting)
        return rig

    def trial(self, device: str, candidate: Candidate, best_s: float) -> tuple[Trial, bool]:
        """Also returns whether the device may have been spoiled."""
        step, rig = self._subjects[self._at].step.with_defines(candidate.defines), None
        try:
            rig = self._load(device, candidate)
            first_s, expected = rig.run(), self._stands[device].expected
            for name in {*expected, *self._bound.written(step)}:
                got, wanted = rig.contents(self._named[name]), expected.get(name, self._named[name])
                if not (
                    np.array_equal(got, wanted) or (found := compare(self._bound.buffers[name], got, wanted)).passed
                ):
                    return Trial(candidate, problem=f"its output is wrong: {found.example}"), True
            times = [rig.run()]
            if min(first_s, *times) > _HOPELESS * best_s:
                return Trial(candidate, min(first_s, *times)), False
            while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _RUNS_S):
                times.append(rig.run())
            return Trial(candidate, statistics.median(times)), False
        except (InputError, *DEVICE_ERRORS) as error:
            return Trial(candidate, problem=_brief(error)), rig is not None and "NDRangeKernel" not in str(error)

    def race(self, device: str, candidates: Sequence[Candidate], rounds: range, seconds: float) -> list[list[float]]:
        """They take turns, so that a slow spell falls on all. Stops early, within `rounds`, after `seconds`."""
        times, end_s = [list[float]() for _ in candidates], time.perf_counter() + seconds
        while len(times[0]) < rounds.start or (len(times[0]) < rounds.stop and time.perf_counter() < end_s):
            for candidate, own in zip(candidates, times, strict=True):
                rig = self._load(device, candidate)
                if not own or own[-1] < _RUNS_S:  # loading has emptied the caches
                    rig.run()
                own.append(rig.run())
        return times

    def adopt(self, device: str, result: Result) -> str:
        """Teach the cost model. Returns the digest of the source with the best defines."""
        step = self._subjects[self._at].step
        request, costs = self._request(step, result.best.defines), self._rt.launcher.common.costs
        for _ in range(_FEWEST_RUNS):
            request.shape.timing.observe(device, request.shape.items, False, result.best_s, 0)
        costs.save()
        return request.shape.costs.key


def _order(value: object) -> tuple[bool, object]:
    return isinstance(value, str), value


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split("\n")[:2])[:300]
