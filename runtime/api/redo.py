"""Does elsewhere what a device has failed to do. No selector is asked, and the caller waits."""

from collections.abc import Iterable, Sequence
from queue import SimpleQueue

from runtime.access.grid import Chunk
from runtime.api.request import Request
from runtime.devices.device import Device
from runtime.devices.execute import Attempt, Order, execute, recover
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.residence import loss
from runtime.engine.history import ChunkRecord
from runtime.errors import DataLost, RunError
from runtime.plan.validity import LOST, shared

Outcome = tuple[list[ChunkRecord], BaseException | None]


def stand_ins(request: Request, devices: Sequence[Device], tried: Iterable[Device]) -> list[Device]:
    """The fastest first."""
    left = [each for each in devices if not (each.health.retired or each.id in request.refused or each in tried)]
    return sorted(left, key=lambda each: request.shape.timing.seconds(each.id, 1, False))


def redo(request: Request, order: Order, devices: Sequence[Device], failed: Device, error: BaseException) -> Outcome:
    """All of the order. The device that has `failed` at it must have been recovered."""
    return _redo(request, order, [order.chunk], devices, [failed], error)


def finish(request: Request, order: Order, devices: Sequence[Device], attempt: Attempt) -> Outcome:
    """What is left of an attempt that has failed. Its device must have been recovered."""
    return _finish(request, order, devices, [attempt.device], attempt)


def _finish(
    request: Request, order: Order, devices: Sequence[Device], tried: list[Device], attempt: Attempt
) -> Outcome:
    if not (error := attempt.error):
        return attempt.records, None
    if attempt.torn and isinstance(error, DEVICE_ERRORS):
        error = loss(attempt.device.id, error)
    records, problem = _redo(request, order, attempt.left, devices, tried, error)
    return attempt.records + records, problem


def _redo(
    request: Request,
    order: Order,
    chunks: list[Chunk],
    devices: Sequence[Device],
    tried: list[Device],
    error: BaseException,
) -> Outcome:
    records: list[ChunkRecord] = []
    for chunk in chunks if isinstance(error, DEVICE_ERRORS) else ():
        if not (others := stand_ins(request, devices, tried)):
            break
        device, ended = others[0], SimpleQueue[Attempt]()
        again = order._replace(chunk=chunk, ahead=False, setting=request.shape.tuning.settings[device.id])
        with device.starting:
            execute(device, again, ended.put)
            attempt = ended.get()
            recover(device)
        more, problem = _finish(request, again, devices, [*tried, device], attempt)
        records += more
        if problem:
            return records, problem
    else:
        if isinstance(error, DEVICE_ERRORS):
            if not (lost := _lost_result(order)):
                return records, None
            error = lost
    return records, explained(request, order.task, tried[-1].id, error)


def _lost_result(order: Order) -> BaseException | None:
    """Of the pieces that did not need to be done again."""
    for storage, claim in order.launch.layout.claims(order.chunk).items():
        if shared(claim.written, order.data[storage].valid.places.get(LOST, ())):
            return order.data[storage].loss
    return None


def explained(request: Request, task: int, device: str, error: BaseException) -> BaseException:
    if isinstance(error, DataLost):
        layout = request.launch.layout
        names = [
            layout.summary.params[param].name
            for param, binding in layout.bindings.items()
            if request.data[binding.storage].valid.places.get(LOST)
        ]
        told: Exception = DataLost(
            f"task {task} ({request.name}) needs {' and '.join(names) or 'an array'}, whose {error}"
        )
    elif isinstance(error, DEVICE_ERRORS):
        told = RunError(f"task {task} ({request.name}) failed on {device}: {error}")
    else:
        return error
    told.__cause__ = error
    return told
