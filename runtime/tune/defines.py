"""Gives a job's entries their tuned defines."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from runtime.access.source import load_source
from runtime.api.runtime import Runtime
from runtime.errors import located
from runtime.job.loops import job_samples, with_steps
from runtime.job.model import BufferName, Defines, Job, Step
from runtime.jobrun.subjects import job_digest, tuning_digest
from runtime.measure.costs import kernel_key


class Choice(NamedTuple):
    defines: Defines
    device: str | None


def redefined(job: Job, choices: Mapping[str, Choice]) -> Job:
    """`choices` are by entry."""

    def changed(step: Step) -> Step:
        if not (choice := choices.get(step.entry)):
            return step
        return replace(step.with_defines(choice.defines), tuned=choice.defines, device=choice.device)

    return with_steps(job, changed) if choices else job


def with_tuned_defines(rt: Runtime, job: Job) -> Job:
    firsts = {step.entry: step for _, step in reversed(job_samples(job.steps)) if step.tunable}
    of_job, choices = job_digest(job) if firsts else "", {}
    for entry, step in firsts.items():
        with located(step.place):
            if choice := _choice(rt, job, step, tuning_digest(job, step, of_job)):
                choices[entry] = choice
    return redefined(job, choices)


def _choice(rt: Runtime, job: Job, step: Step, digest: str) -> Choice | None:
    """The defines of the device that should end first, which gets the launch if they have not passed on all."""
    source, session = load_source(step.source, step.defines, step.options), rt.session
    key = kernel_key(source.text, source.options, step.name)
    able = [device for device in rt.hardware if not step.device or device.matches(step.device.lower())]
    found = {
        device: result
        for device in able
        for result in reversed(session.library.results(key, device))
        if result.launch == digest and result.default_s
    }
    if not found or len(found) < len(able):
        return None
    args = step.args if isinstance(step.args, tuple) else step.args.values()
    nbytes = sum(job.buffers[arg.name].nbytes for arg in args if isinstance(arg, BufferName))
    first = min(able, key=lambda each: found[each].best_s + session.costs.links[each.id].copy_s(nbytes, True, False))
    defines = found[first].best.defines
    if not defines or any(value not in step.tunable.get(name, ()) for name, value in defines):
        return None
    passed = [any(each.seconds and each.candidate.defines == defines for each in found[d].trials) for d in able]
    for result in found.values():
        if result.best.defines == defines:
            session.library.add_variant(result)
    return Choice(defines, step.device if all(passed) else first.id)
