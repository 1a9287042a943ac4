"""Why each kernel was placed and split as it was."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from runtime.access.boxes import Region
from runtime.access.grid import Chunk
from runtime.api.runtime import Runtime
from runtime.engine.history import ChunkRecord
from runtime.execute.launches import Launch, Shape
from runtime.execute.scouting import foreseen, why_apart
from runtime.job.model import Step
from runtime.jobrun.jobs import JobResult
from runtime.plan.layout import Binding, Layout
from runtime.plan.variants import obstacle
from runtime.report.runs import describe_placement
from runtime.tune.outcomes import describe
from runtime.tune.results import Candidate

_MOST_BOXES = 3


@dataclass(frozen=True)
class BufferExplanation:
    name: str
    rung: str
    region: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    task: int
    kernel: str
    partition: str
    split: str
    placement: str
    tuning: str
    rewriting: str
    sources: list[str]  # of the rewritten kernels that it has run as, or may
    buffers: list[BufferExplanation]


def describe_setting(step: Step, checked: Launch, device: str) -> str:
    tuning = checked.shape.tuning
    if tuning.settings[device].exact:
        return ", ".join([*(f"{name}={value}" for name, value in step.tuned), describe(tuning.outcomes[device])])
    return str(Candidate(tuning.settings[device].local, math.prod(tuning.settings[device].jam), step.tuned))


def explain(rt: Runtime, result: JobResult) -> list[Explanation]:
    explanations, records = [], result.by_kernel()
    seen = foreseen([checked for _, _, checked in result.launches])
    apart = [why_apart(*pair) for pair in pairwise(seen)]
    for (task, step, checked), why_not_fused in zip_longest(result.launches, apart):
        if not (chunks := records.pop((task, checked.shape.name), None)):
            continue
        layout, (partition, why) = checked.shape.layout, checked.form.effective_class
        refused = "".join(f"; not on {device}: {reason.splitlines()[0]}" for device, reason in checked.refused.items())
        chunk = _example(layout, chunks)
        split = f"whole, because {layout.whole_reason}"
        if not layout.whole_reason:
            start, stop = chunk[layout.dim]
            split = (
                f"can be cut along dimension {layout.dim} every {layout.granule[layout.dim]} work-items; "
                f"the regions are in bytes, for work-items {start} to {stop}"
            )
        placement = f"{rt.selector} gave {describe_placement((each.device, each.size) for each in chunks)}{refused}"
        settings = [f"{id} {describe_setting(step, checked, id)}" for id in sorted({each.device for each in chunks})]
        buffers = [_buffer(layout, chunk, binding) for binding in layout.bindings.values()]
        explanations.append(
            Explanation(
                task,
                layout.summary.name,
                f"{partition} ({why})" if why else f"not used by {rt.selector}",
                split,
                placement,
                "; ".join(settings) + (f" (its local size stays: {layout.tied})" if layout.tied else ""),
                *_rewriting(rt, checked.shape, sorted({each.device for each in chunks}), why_not_fused),
                buffers,
            )
        )
    return explanations


def _rewriting(rt: Runtime, shape: Shape, devices: list[str], why_not_fused: str | None) -> tuple[str, list[str]]:
    tuning, parts = shape.tuning, []
    why = obstacle(shape.layout) or ("it has a coarsening of its own" if tuning.is_asked else "")
    why = why or ("it has not run for long enough" if rt.session.library.online else "tuning is off")
    for id in devices:
        outcome = tuning.outcomes.get(id)
        parts.append(
            f"{id} {describe(outcome) if outcome and (outcome.tried or outcome.finished) else f'not tried: {why}'}"
        )
    fusions = [each for each in rt.rewrites if each.kernels[1:] and shape.name in each.kernels]
    parts += map(str, fusions)
    parts += [f"not fused with the next: {why_not_fused}"] if why_not_fused else []
    sources = [*(tuning.settings[id].text for id in devices), *(each.source for each in fusions)]
    return "; ".join(parts), list(dict.fromkeys(filter(None, sources)))


def describe_explanations(explanations: Iterable[Explanation], sources: bool = False) -> Iterator[str]:
    for each in explanations:
        yield f"{each.task} {each.kernel}\n  class: {each.partition}\n  placement: {each.placement}"
        yield f"  tuning: {each.tuning}\n  rewriting: {each.rewriting}\n  split: {each.split}"
        yield from (f"  {buffer.name}: {buffer.rung}: {buffer.region} ({buffer.reason})" for buffer in each.buffers)
        yield from (re.sub(r"\n\s*\n", "\n", text) for text in each.sources if sources)
        yield ""


def _example(layout: Layout, records: list[ChunkRecord]) -> Chunk:
    """The run's first chunk; or, if the kernel was not cut, the first half."""
    first = min(records, key=lambda record: (record.offset, record.start_s))
    if first.size == layout.grid.size or any(map(int.__gt__, first.size, layout.grid.size)):
        return layout.chunk(0, layout.groups // 2)
    return tuple((0, size) for size in first.size)


def _buffer(layout: Layout, chunk: Chunk, binding: Binding) -> BufferExplanation:
    params, use = layout.summary.params, layout.use(chunk)[binding.storage]
    parts = [f"{verb} {_text(region)}" for verb, region in (("reads", use.read), ("writes", use.written)) if region]
    rung, reason = _rung(layout, chunk, binding)
    for other in layout.bindings.values():
        if other.storage == binding.storage and other != binding:
            reason += f"; it shares memory with {params[other.param].name}"
    return BufferExplanation(params[binding.param].name, rung, "; ".join(parts) or "nothing", reason)


def _rung(layout: Layout, chunk: Chunk, binding: Binding) -> tuple[str, str]:
    use, loose = layout.use(chunk)[binding.storage], layout.footprint.unbounded(binding.param)
    if layout.whole_reason:
        return "whole", layout.whole_reason
    if use.atomic:
        return "combine", f"only atomic {use.atomic.kind} updates at {use.atomic.place}, with unused results"
    if layout.must_merge(chunk, binding.storage):
        writes = [each for each in layout.summary.accesses if each.param == binding.param and each.kind != "read"]
        if scattered := [access for access in writes if access in loose]:
            return "merge", f"the index of the write at {scattered[0].place} cannot be followed"
        places = dict.fromkeys(access.place for access in writes)
        return "merge", f"chunks' writes may interleave: {', '.join(places)}"
    if use.changed:
        reason = "chunks' writes are disjoint, but may skip elements, so the range is uploaded too"
    elif use.overwritten:
        reason = "read, and surely overwritten" if use.read else "surely overwritten, so not uploaded"
    else:
        reason = "only read" if use.read else "not used by this chunk"
    if loose:
        reason += f"; the index at {loose[0].place} cannot be followed, so its range is wide"
    return "proven ranges", reason


def _text(region: Region) -> str:
    more = f" and {len(region) - _MOST_BOXES} more" if len(region) > _MOST_BOXES else ""
    return ", ".join(map(str, region[:_MOST_BOXES])) + more
