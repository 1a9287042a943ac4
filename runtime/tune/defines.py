"""Gives a job's entries their tuned defines. Those are not proven, only checked, so the launch must be the same."""

from dataclasses import replace
from typing import Any

from runtime.access.source import load_source
from runtime.api.runtime import Runtime
from runtime.api.subjects import launch_digest
from runtime.errors import located
from runtime.job.model import BufferName, Job, Loop, Step
from runtime.measure.costs import kernel_key


def with_tuned_defines(rt: Runtime, job: Job) -> Job:
    def tuned(entry: Any) -> Any:
        if isinstance(entry, Loop):
            return replace(entry, body=tuple(map(tuned, entry.body)))
        if not (isinstance(entry, Step) and entry.tunable):
            return entry
        with located(entry.place):
            return _tuned(rt, job, entry)

    return replace(job, steps=tuple(map(tuned, job.steps)))


def _tuned(rt: Runtime, job: Job, step: Step) -> Step:
    """The defines of the device that should end first. If they have not passed on another, the launch stays off it."""
    source, common = load_source(step.source, step.defines, step.options), rt.launcher.common
    key, digest = kernel_key(source.text, source.options, step.name), launch_digest(job, step)
    able = [device for device in rt.hardware if not step.device or device.matches(step.device.lower())]
    found = {
        device: result
        for device in able
        for result in reversed(common.library.results(key, device))
        if result.launch == digest and result.default_s
    }
    if not found or len(found) < len(able):
        return step
    args = step.args if isinstance(step.args, tuple) else step.args.values()
    nbytes = sum(job.buffers[arg.name].nbytes for arg in args if isinstance(arg, BufferName))
    first = min(
        able, key=lambda device: found[device].best_s + common.costs.links[device.id].copy_s(nbytes, True, False)
    )
    defines = found[first].best.defines
    if not defines or any(value not in step.tunable.get(name, ()) for name, value in defines):
        return step
    passed = [any(each.seconds and each.candidate.defines == defines for each in found[d].trials) for d in able]
    variant = step.with_defines(defines)
    for result in found.values():
        if result.best.defines == defines:
            common.library.add_variant(result, variant.size)
    return replace(variant, tuned=defines, device=step.device if all(passed) else first.id)
