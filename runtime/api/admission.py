"""All that happens between a call and the engine: the last checks, the class, and the builds."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from runtime.access.grid import items
from runtime.api.kernel import Request
from runtime.api.loans import Loans
from runtime.api.signature import build_failure
from runtime.devices.device import Device
from runtime.devices.discovery import usable_cores
from runtime.devices.programs import BuildError
from runtime.errors import InputError
from runtime.plan.launch import Launch, LocalMemory
from runtime.plan.moves import Mode, Move
from runtime.plan.stages import TooLarge, plan_stages

_WORTH_A_GPU = 4096  # work-items

Build = tuple[Device, str, bool]  # a program's text, and whether it will need staging buffers


def check(request: Request, devices: Sequence[Device], loans: Loans) -> None:
    """Refuse what cannot run, and note the devices that cannot run it."""
    launch = request.launch
    summary = launch.layout.summary
    if overrun := launch.layout.overrun:
        param, arg = summary.params[overrun.access.param], launch.args[overrun.access.param]
        size = arg.nbytes if isinstance(arg, np.ndarray) else arg.size if isinstance(arg, LocalMemory) else 0
        last = overrun.offset + (overrun.access.width - 1 if overrun.offset >= 0 else 0)
        verb = "reads" if overrun.access.kind == "read" else "writes"
        raise InputError(
            f"{overrun.access.place} {verb} {param.name}[{last // param.type.size}], out of bounds: "
            f"{param.name} has {size // param.type.size} elements of {param.type.name}"
        )
    for index, arg in enumerate(launch.args):
        if isinstance(arg, np.ndarray) and not loans.writeable(arg) and summary.writes(index):
            raise InputError(f"it may write to {summary.params[index].name}, but that array is read-only")
    if request.pin is not None and not any(device.matches(request.pin) for device in devices):
        raise InputError(f"it is pinned to {request.pin!r}, but the devices are {', '.join(d.id for d in devices)}")
    for device in devices:
        if device.id not in request.refused and (reason := _unfit(request, device)):
            request.refused[device.id] = reason
    require_device(request, devices)


def require_device(request: Request, devices: Sequence[Device]) -> None:
    if len(request.refused) == len(devices):
        asked = [device for device in devices if request.pin is None or device.matches(request.pin)]
        raise build_failure(request.launch.source, {device.id: request.refused[device.id] for device in asked})


def _unfit(request: Request, device: Device) -> str:
    launch, local = request.launch, request.launch.layout.grid.local
    if request.pin is not None and not device.matches(request.pin):
        return f"it is pinned to {request.pin}"
    if local and (math.prod(local) > device.largest_group or any(map(int.__gt__, local, device.largest_local))):
        limit = f"{device.largest_group} work-items, {device.largest_local} by dimension"
        return f"local size {list(local)} is over the limit of {limit}"
    if (needed := sum(arg.size for arg in launch.args if isinstance(arg, LocalMemory))) > device.local_bytes:
        return f"{needed:,} bytes of local memory are over the limit of {device.local_bytes:,}"
    if launch.images and not device.has_images:
        return "it has no images"
    if 2 * sum(launch.layout.storage_bytes.values()) + (1 << 16) > min(device.memory_bytes, device.largest_allocation):
        try:
            plan_stages(launch.layout, launch.layout.grid.whole, device.limits(launch))
        except TooLarge as error:
            return str(error)
    return ""


def effective_class(request: Request, devices: Sequence[Device]) -> tuple[int, str]:
    """The partition class that selectors see, and why."""
    layout = request.launch.layout
    kinds = {device.info.kind for device in devices if device.id not in request.refused}
    if len(kinds) == 1:
        return (10, "only GPUs can run it") if "gpu" in kinds else (0, "only CPUs can run it")
    if request.partition is None:
        if layout.summary.heavy and items(layout.grid.whole) >= _WORTH_A_GPU:
            return 10, "no class was given, and it has many work-items with loops or costly functions"
        return 0, "no class was given, and it does too little to repay copying its data"
    if layout.groups == 1 and 0 < request.partition < 10:
        return 10 * (request.partition >= 5), f"it must run whole, and class {request.partition} leans that way"
    return int(request.partition), "as given"


def prepare(requests: Sequence[Request], devices: Sequence[Device], follows_class: bool) -> None:
    """Build, side by side, on the devices that will get work. A device that cannot is refused.

    With `follows_class` false, any device may get any part.
    """
    while True:
        needs = [
            (request, build)
            for request in requests
            for build in _builds(request, devices, follows_class)
            if not _ready(request.launch, build)
        ]
        if not needs:
            return
        with ThreadPoolExecutor(usable_cores() + 1, "tandem-build") as pool:
            for _ in pool.map(lambda need: _build(*need), needs):
                pass


def _builds(request: Request, devices: Sequence[Device], follows_class: bool) -> list[Build]:
    launch, layout = request.launch, request.launch.layout
    takers = [device for device in devices if device.id not in request.refused]
    if follows_class and takers and (partition := effective_class(request, devices)[0]) in (0, 10):
        takers = [device for device in takers if device.info.kind == ("gpu" if partition else "cpu")]
    # The last half stands for any part: it has an offset, and need not hold its buffers from the start.
    chunks = [layout.grid.whole]
    if layout.groups > 1 and (len(takers) > 1 or not follows_class):
        chunks.append(layout.chunk(layout.groups // 2, layout.groups))
    builds = set()
    for device in takers:
        for chunk in chunks:
            for stage in plan_stages(layout, chunk, device.limits(launch)):
                for piece in (stage.pieces[0], stage.pieces[-1]):
                    staged = any(
                        _is_staged(launch, move, device, len(stage.pieces)) for move in stage.shared + piece.moves
                    )
                    builds.add((device, launch.text(launch.bases(stage, piece)), staged))
    return list(builds)


def _is_staged(launch: Launch, move: Move, device: Device, pieces: int) -> bool:
    if move.mode is not Mode.COPY:
        return move.mode is not Mode.IN_PLACE
    host = launch.host(move.storage)
    return any(device.resources.staging.pays_for(host, region, pieces) for region in (move.upload, move.download))


def _ready(launch: Launch, build: Build) -> bool:
    device, text, staged = build
    return (
        device.is_open
        and device.resources.programs.has(text, launch.source.options, launch.layout.summary.name)
        and (not staged or device.resources.staging.nbytes > 0)
    )


def _build(request: Request, build: Build) -> None:
    (device, text, staged), launch = build, request.launch
    try:
        device.resources.programs.kernel(text, launch.source.options, launch.layout.summary.name)
    except BuildError as error:
        request.refused[device.id] = f"it does not build:\n{error}"
    if staged:
        device.resources.staging.warm()
