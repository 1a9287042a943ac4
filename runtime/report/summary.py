"""The JSON summary of a run, and the profile that `--profile` dumps."""

import time
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from runtime.api.jobs import JobResult
from runtime.api.runtime import Runtime
from runtime.devices.device import Device
from runtime.engine.history import ChunkRecord
from runtime.files import replacing
from runtime.job.model import Job

PROFILE_VERSION = 1
PROFILE_FOLDER = Path("profiling/dumps")


def summarise(rt: Runtime, job: Job, result: JobResult) -> dict[str, Any]:
    notes = list(result.notes)
    if not any(device.kind == "gpu" for device in rt.devices):
        notes.append("no GPU is in use: every class ran on the CPU")
    elif rt.selector in ("eft", "dynamic") and any(request.partition is not None for _, request in result.requests):
        notes.append(
            f"{rt.selector} places by timings; --select baseline, lookahead or adbias follows the job's classes"
        )
    summary = {
        "job": str(job.path),
        "selector": rt.selector,
        **{f"{phase}_s": seconds for phase, seconds in result.seconds.items()},
        "devices": [describe_device(device) for device in rt.hardware],
        "history": [_row(record) for record in result.history],
        "notes": notes,
    }
    if result.comparisons is not None:
        summary["verified"] = all(comparison.passed for comparison in result.comparisons)
        summary["verification"] = [asdict(comparison) for comparison in result.comparisons]
    return summary


def describe_device(device: Device) -> dict[str, Any]:
    described = asdict(device.info) | {"driver": device.driver, "compute_units": device.units}
    return described | {"memory_bytes": device.memory_bytes, "in_place": device.in_place}


def _row(record: ChunkRecord) -> dict[str, Any]:
    busy = {
        f"{name}_s": record.phases[name].busy_s if name in record.phases else 0.0
        for name in ("write", "kernel", "read")
    }
    return msgspec.structs.asdict(record) | busy


def to_json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=1)


def dump_profile(summary: dict[str, Any], job: Job) -> Path:
    path = PROFILE_FOLDER / f"{job.path.stem[:100]}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
    with replacing(path) as file:
        file.write(to_json({"version": PROFILE_VERSION, **summary}))
    return path
