"""All that happens between a call and the engine: the last checks, the class, and the builds."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from runtime import breadcrumbs
from runtime.access.boxes import total_bytes
from runtime.access.source import Source
from runtime.api.common import Common
from runtime.api.request import Request
from runtime.api.signature import build_failure, refusal
from runtime.devices.device import Device
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.holdings import limits_for
from runtime.devices.programs import BuildError
from runtime.devices.transfers import staging_pays
from runtime.engine.dependencies import Span
from runtime.engine.estimates import cost_of, effective_class
from runtime.errors import InputError, RunError
from runtime.host import usable_cores
from runtime.memory.flags import is_writeable
from runtime.plan.calls import source_text
from runtime.plan.launch import Launch, LocalMemory
from runtime.plan.moves import Mode, Move
from runtime.plan.stages import TooLarge, plan_stages
from runtime.threads import in_threads
from schedulers.eft import SPLIT_S
from schedulers.probing import SHORT_S

_STATE = -(1 << 39)  # made-up memory that stands for all program-scope variables
_USELESS = 16  # times slower than the best device, and not worth a build

# What the selector is known to do with a launch on an idle machine.
Policy: TypeAlias = Literal["earliest", "by class", "by deadline", "unknown"]
Build = tuple[Device, str, bool]  # a program's text, and whether it will need staging buffers


def check(request: Request, devices: Sequence[Device]) -> None:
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
    check_writeable(request)
    if request.pin is not None and not any(device.matches(request.pin) for device in devices):
        raise InputError(f"it is pinned to {request.pin!r}, but the devices are {', '.join(d.id for d in devices)}")
    note_unfit(request, devices)
    require_device(request, devices)


def keep_with_state(request: Request, devices: Sequence[Device], homes: dict[Source, str]) -> None:
    """Each device has its own program-scope variables. So their kernels take turns on the first to get one of them."""
    source = request.launch.source
    for device in devices:
        if source not in homes and device.id not in request.refused:
            _build(request, (device, source.text, False))
            if device.id not in request.refused:
                homes.setdefault(source, device.id)
    for device in devices:
        if device.id != homes.get(source):
            request.refused.setdefault(device.id, f"its program-scope variables are on {homes.get(source)}")
    request.ties += (Span(_STATE, _STATE + 1, True), Span(_STATE, _STATE + 1, False))  # and no queue runs ahead
    require_device(request, devices)


def note_unfit(request: Request, devices: Sequence[Device]) -> None:
    for device in devices:
        if device.id not in request.refused and (reason := _unfit(request, device)):
            request.refused[device.id] = reason


def check_writeable(request: Request) -> None:
    summary = request.launch.layout.summary
    for index in summary.written:
        if isinstance(arg := request.launch.args[index], np.ndarray) and not is_writeable(arg):
            raise InputError(f"it may write to {summary.params[index].name}, but that array is read-only")


def require_device(request: Request, devices: Sequence[Device]) -> None:
    if len(request.refused) == len(devices):
        asked = [device for device in devices if request.pin is None or device.matches(request.pin)]
        error = build_failure(request.launch.source, {device.id: request.refused[device.id] for device in asked})
        raise RunError(f"kernel {request.name}: {error}") if request.failed else error


def _unfit(request: Request, device: Device) -> str:
    launch, local = request.launch, request.launch.layout.grid.local
    if request.pin is not None and not device.matches(request.pin):
        return f"it is pinned to {request.pin}"
    if local and not device.traits.takes(local):
        limit = f"{device.traits.largest_group} work-items, {list(device.traits.largest_local)} by dimension"
        return f"local size {list(local)} is over the limit of {limit}"
    if (needed := sum(arg.size for arg in launch.args if isinstance(arg, LocalMemory))) > device.local_bytes:
        return f"{needed:,} bytes of local memory are over the limit of {device.local_bytes:,}"
    if launch.layout.driver_evens and not device.takes_uneven_groups:
        return f"it cannot run this kernel with a local size, {list(local or ())}, that does not divide the global size"
    if launch.images and not device.has_images:
        return "it has no images"
    if 2 * sum(launch.layout.storage_bytes.values()) + (1 << 16) > min(device.memory_bytes, device.largest_allocation):
        try:
            plan_stages(launch.layout, launch.layout.grid.whole, device.limits(launch))
        except TooLarge as error:
            return str(error)
    return ""


def prepare(requests: Sequence[Request], devices: Sequence[Device], common: Common, policy: Policy) -> None:
    """Settle each held request's class and devices, and build for those side by side. One that cannot is refused."""
    while True:
        with common.lock:
            splits = [_assess(request, devices, common, policy) for request in requests]
        needs, planned = [], dict[Hashable, set[Build]]()
        for request, may_split in zip(requests, splits, strict=True):
            case = (request.able, request.effective_class[0], may_split, request.pinned)
            if case not in request.shape.built and (request.shape, case) not in planned:
                builds = planned[request.shape, case] = _builds(request, devices, policy, may_split)
                needs += (lacking := [(request, build) for build in builds if not _ready(request.launch, build)])
                request.shape.built.update(() if lacking else [case])
        if not needs:
            return
        in_threads([partial(_build, *need) for need in needs], usable_cores() + 1, "build")


def _assess(request: Request, devices: Sequence[Device], common: Common, policy: Policy) -> bool:
    """Returns whether the launch is likely to be cut."""
    fit = [device for device in devices if device.id not in request.refused]
    able = [device.info for device in [each for each in fit if not each.health.retired] or fit]
    able, links = [device for device in able if device.id not in common.spared] or able, common.costs.links
    request.able, groups = tuple([device.id for device in able]), request.launch.layout.groups
    if not able:
        return False
    if policy == "by deadline" or (request.target and policy == "earliest"):
        request.sliced = True
        return groups > 1 and request.shape.sliceable
    work = request.work()
    if policy != "earliest" or len(able) == 1:
        request.effective_class = effective_class(request.partition, work, groups, able, links)
        return groups > 1 and (len(able) > 1 or policy == "unknown")
    costs = {id: cost_of(work, id, links) for id in request.able}
    gpus_s = [costs[each.id].serial_s for each in fit if each.traits.is_gpu and each.id in costs]
    if common.one_off and min(gpus_s, default=SHORT_S) < SHORT_S:
        # One launch could not repay a compilation in the middle of the run.
        untried = [each.id for each in fit if each.compiles_late and request.shape.timing.is_untried(each.id)]
        costs = {id: cost for id, cost in costs.items() if id not in untried}
    best_s = min([cost.overlapped_s for cost in costs.values()])
    request.able = tuple([id for id, cost in costs.items() if cost.kernel_s < max(SHORT_S, _USELESS * best_s)])
    return groups > 1 and len(request.able) > 1 and best_s > SPLIT_S


def _builds(request: Request, devices: Sequence[Device], policy: Policy, may_split: bool) -> set[Build]:
    launch, layout = request.launch, request.launch.layout
    takers = [device for device in devices if device.id in request.able]
    if policy == "by class" and (partition := request.effective_class[0]) in (0, 10):
        takers = [device for device in takers if device.info.kind == ("gpu" if partition else "cpu")]
        may_split &= len(takers) > 1
    # The last half stands for any part: it has an offset, and need not hold its buffers from the start.
    chunks = [layout.grid.whole, *([layout.chunk(layout.groups // 2, layout.groups)] if may_split else [])]
    homeward = frozenset([storage for storage in layout.storage_bytes if request.data[storage].homeward])
    builds = set()
    for device in takers:
        setting = request.shape.tuning.settings[device.id]
        for chunk in chunks:
            for stage in plan_stages(layout, chunk, limits_for(device, launch, chunk, request.data, homeward)):
                for piece in (stage.pieces[0], stage.pieces[-1]):
                    moves = stage.shared + piece.moves
                    staged = any(_is_staged(request, move, len(stage.pieces)) for move in moves)
                    builds.add(
                        (device, source_text(launch, launch.bases(stage, piece), setting, device.traits), staged)
                    )
    return builds


def _is_staged(request: Request, move: Move, pieces: int) -> bool:
    if move.mode in (Mode.MERGE, Mode.COMBINE):
        return True
    nbytes = max(total_bytes(move.upload), total_bytes(move.download))
    return staging_pays(nbytes * pieces, request.data[move.storage].pinned)


def is_built(launch: Launch, device: Device, text: str) -> bool:
    return device.is_open and device.resources.programs.has(text, launch.source.options, launch.layout.summary.name)


def _ready(launch: Launch, build: Build) -> bool:
    device, text, staged = build
    return is_built(launch, device, text) and (not staged or device.resources.staging.nbytes > 0)


def _build(request: Request, build: Build) -> None:
    (device, text, staged), launch = build, request.launch
    breadcrumbs.leave("building", request.name, device.id)
    try:
        device.resources.programs.kernel(text, launch.source.options, launch.layout.summary.name)
        if staged:
            device.resources.staging.warm()
    except BuildError as error:
        if text in (launch.source.text, launch.layout.edits.chunk_source):
            request.refused[device.id] = refusal(error)
        else:
            request.shape.tuning.give_up(device.id)
    except DEVICE_ERRORS as error:
        device.health.note(error)
        request.refused[device.id], request.failed = refusal(error), True
