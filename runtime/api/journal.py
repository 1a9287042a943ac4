"""The direct launches since the device last finished, so that they can be made again if it fails."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from runtime.api.admission import note_unfit
from runtime.api.blocks import Row
from runtime.api.common import Common
from runtime.api.redo import Outcome, redo
from runtime.api.request import Request
from runtime.devices.device import Device
from runtime.devices.execute import Order
from runtime.devices.stream import Tokens
from runtime.plan.calls import DEFAULT

if TYPE_CHECKING:
    from runtime.api.direct import Known

Entry: TypeAlias = "tuple[Known, Tokens, Row]"
Remake: TypeAlias = Callable[[Row, Tokens, Sequence[Any]], Request]

MOST_ENTRIES = 10_000  # making one again takes a millisecond


def remade(entry: Entry, args: Sequence[Any], common: Common) -> Request:
    """With its arrays held."""
    known, tokens, row = entry
    common.registry.hold(request := known.remake(row, tokens, args))
    return request


def make_again(
    request: Request, task: int, common: Common, devices: Sequence[Device], failed: Device, error: Exception
) -> Outcome:
    """With the lock, while nothing else runs."""
    claims = [(request.data[index], claim) for index, claim in request.claims.items()]
    outcome: Outcome = [], next((datum.error for datum, claim in claims if datum.error and claim.needed), None)
    if not outcome[1]:
        homeward = frozenset([index for index, datum in enumerate(request.data) if datum.homeward])
        order = Order(task, request.launch, request.launch.layout.grid.whole, request.data, homeward, False, DEFAULT)
        note_unfit(request, devices)
        outcome = redo(request, order, devices, failed, error)
    common.note_outcome(request, problem := outcome[1])
    for datum, claim in claims:
        if problem and claim.written:  # a launch that has passed its checks already may be about to read it
            datum.lose(datum.everything, problem)
    common.history.add(len(outcome[0]), outcome[0].copy)
    return outcome
