"""Requests: launches that should end by a deadline, and are dropped as a whole if they cannot."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

import schedulers
from runtime.api import admission
from runtime.api.launcher import Launcher
from runtime.api.request import Request
from runtime.api.task import Task
from runtime.errors import InputError, located
from runtime.memory.inputs import refuse_two_mappings

if TYPE_CHECKING:
    from runtime.api.kernel import Call

_FOREVER_S = 1e12


def within(seconds: float) -> schedulers.Request:
    if not (isinstance(seconds, Real) and seconds > 0):
        raise InputError(f"a deadline is a positive number of seconds from now, not {seconds!r}")
    return schedulers.Request(now_s := time.perf_counter(), now_s + float(min(seconds, _FOREVER_S)))


def submit_request(launcher: Launcher, calls: "Sequence[Call]", target: schedulers.Request) -> Task:
    """Returns the last launch's task, which ends after the others and fails if any does."""
    if not calls or not all(getattr(getattr(call, "kernel", None), "launcher", None) is launcher for call in calls):
        raise InputError("a request takes one or more results of `bind`, from kernels of the same Runtime")
    if launcher.recordings:
        raise InputError("a launch with a deadline cannot be recorded")
    idle = [call for call in calls if call.is_empty()]
    task = launcher.idle_task([use for call in idle for use in call.kernel.uses(call.args)]) if idle else None
    if task and not (calls := [call for call in calls if call not in idle]):
        return task
    uses = [use for call in calls for use in call.kernel.uses(call.args)]
    if len(calls) > 1:
        refuse_two_mappings(uses)

    def start(copies: Mapping[int, NDArray[Any]]) -> Task:
        return _submit(launcher, [call.request(copies) for call in calls], target)

    writes_resident = any(call.kernel.writes_resident(call.args) for call in calls)
    return launcher.inputs.in_turn(uses, partial(launcher.inputs.launch, uses, writes_resident, start))


def _submit(launcher: Launcher, requests: list[Request], target: schedulers.Request) -> Task:
    for request in requests:
        request.target = target
    with launcher.holding(requests):
        launcher.prepare(requests)
        for request in requests:
            with located(f"kernel {request.name}"):
                admission.require_device(request, launcher.devices)
    task = launcher.submit(requests)[-1]
    task.deadline_s = target.deadline_s
    return task
