"""A run's summary, from its result."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from runtime.api.runtime import Runtime
from runtime.devices.device import Device
from runtime.devices.peaks import peaks
from runtime.engine.history import ChunkRecord
from runtime.execute.launches import Launch
from runtime.job.model import Job, Step
from runtime.jobrun.jobs import JobResult
from runtime.measure.utilization import Effort, Peaks
from runtime.report.dumps import VERSION, DeviceRow, HistoryRow, KernelRow, Run
from runtime.report.explain import describe_setting, explain
from runtime.report.timeline import PHASES, note_busy_shares


def summarise(rt: Runtime, job: Job, result: JobResult, measured: bool = False, explained: bool = False) -> Run:
    """With `measured`, it has the kernels' rates too, for which the devices' peaks may have to be measured first."""
    notes, history, seconds = list(result.notes), list(map(_row, result.history)), result.seconds
    if not any(device.kind == "gpu" for device in rt.devices):
        notes.append("no GPU is in use: every kernel ran on the CPU")
    elif rt.selector in ("eft", "dynamic") and any(step.partition is not None for _, step, _ in result.launches):
        notes.append(
            f"{rt.selector} places by timings; --select baseline, lookahead or adbias follows the job's classes"
        )
    for _, step, checked in result.launches:
        if why := checked.shape.tuning.uncoarsened:
            notes.append(f"{step.entry} was not coarsened: {why}")
    notes += [f"{id} failed and was retired: {error}" for id, error in rt.retired.items()]
    used = {row.device for row in history if measured} - {each.id for each in rt.hardware if each.health.retired}
    devices = [describe_device(device, peaks(device) if device.id in used else None) for device in rt.hardware]
    run = Run(
        version=VERSION, job=job.name, params=dict(job.settings), recorded_s=result.recorded_s,
        selector=rt.selector, devices=devices, history=history,
        follows=result.follows, notes=list(dict.fromkeys(notes)), makespan_s=seconds["makespan"],
        analysis_s=seconds["analysis"], build_s=seconds["build"],
        data_s=seconds["data"], verify_s=seconds.get("verify"),
    )  # fmt: skip
    note_busy_shares(run)
    run.explain = explain(rt, result) if explained else None
    run.kernels = list(_kernels(result, {device.id: device.peaks for device in devices if device.peaks}))
    if result.comparisons is not None:
        run.verified = all(comparison.passed for comparison in result.comparisons)
        run.verification = [asdict(comparison) for comparison in result.comparisons]
    return run


def describe_device(device: Device, peaks: Peaks | None = None) -> DeviceRow:
    info, threads = device.info, 0 if device.traits.is_gpu else device.units
    sizes = (device.units, threads, device.memory_bytes)
    row = DeviceRow(info.id, info.kind, info.name, info.standin, device.driver, *sizes, device.in_place, peaks=peaks)
    row.retired = device.health.retired
    return row


def effort(step: Step, checked: Launch) -> Effort:
    layout, items = checked.shape.layout, checked.shape.items
    flops = layout.footprint.flops if step.flops is None else step.flops / math.prod(step.size)
    doubles = any(param.type.dtype == "f8" for param in layout.summary.params if param.kind == "global")
    nbytes = checked.shape.touched_bytes + sum(layout.sizes[param] for param in layout.images)
    return Effort(flops, step.flops is None, doubles, nbytes / items)


def _kernels(result: JobResult, peaks: dict[str, Peaks]) -> Iterator[KernelRow]:
    """In a loop, the source's figures are those of the first launch or the last, whichever is nearer in size."""
    samples: dict[str, list[tuple[Step, Launch]]] = defaultdict(list)
    for _, step, checked in result.launches if peaks else ():
        samples[step.entry].append((step, checked))
    totals: dict[tuple[int, str, str], list[tuple[Effort, float, float]]] = defaultdict(list)
    efforts, settings = dict[int, Effort](), dict[tuple[int, str, str], str]()
    for record, step in zip(result.history, result.steps, strict=True) if peaks else ():
        if "kernel" not in record.phases or record.device not in peaks:
            continue
        items, key = math.prod(step.size), (record.task, record.kernel, record.device)
        if key not in settings or id(step) not in efforts:
            _, checked = min(samples[step.entry], key=lambda sample: abs(sample[1].shape.items - items))
            efforts[id(step)] = effort(step, checked)
            settings[key] = settings.get(key) or describe_setting(step, checked, record.device)
        totals[key].append((efforts[id(step)], math.prod(record.size), record.phases["kernel"].busy_s))
    for key, chunks in sorted(totals.items()):
        known = all(each.flops is not None for each, _, _ in chunks)
        flops = sum((each.flops or 0) * items for each, items, _ in chunks) if known else None
        nbytes, kernel_s = (
            sum(each.nbytes * items for each, items, _ in chunks),
            max(1e-9, sum(chunk[2] for chunk in chunks)),
        )
        total = Effort(flops, any(each.estimated for each, _, _ in chunks), chunks[0][0].doubles, nbytes)
        yield KernelRow(*key, kernel_s, settings[key], total.rates(1, kernel_s, peaks[key[2]]))


def _row(record: ChunkRecord) -> HistoryRow:
    phases = record.phases
    write_s, kernel_s, read_s = [phases[name].busy_s if name in phases else 0.0 for name in PHASES]
    return HistoryRow(
        record.task, record.kernel, record.device, record.offset, record.size, record.start_s, record.end_s,
        record.bytes_in, record.bytes_out, phases, write_s, kernel_s, read_s,
    )  # fmt: skip
