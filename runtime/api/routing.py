"""Decides which launches skip the engine: those that its bookkeeping would cost more than it could gain."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.api.admission import Policy, is_built
from runtime.api.request import Request, Shape
from runtime.devices.device import Device
from runtime.devices.holdings import can_keep
from runtime.engine.estimates import Work, cost_of, regret_s, together_s
from runtime.measure.costs import CostModel
from runtime.plan.calls import source_text
from schedulers.eft import SPLIT_SHARE
from schedulers.probing import HOPE, SHORT_S

TINY_S = 0.001
_LONGEST_S = 0.03
_ENGINE_S = 0.0012  # from a call to its kernel, and from there back to a caller who waits
_MOST_USES = 64
_DOUBT = 4
_LOYALTY = 0.9  # changing device costs more than a near tie could gain


@dataclass(slots=True)
class Route:
    shape: Shape
    device: Device
    kernel_s: float
    total_s: float  # with its copies
    rival_s: float  # on the next best device
    regret_s: float  # what its kernel alone would gain on another
    lasts: int  # launches until it is decided again
    uses: int = 0

    @property
    def fresh(self) -> bool:
        return self.uses == 1

    def held_up_s(self, seconds: float) -> None:
        if seconds > TINY_S and self.total_s > TINY_S:
            self.shape.holds_up = True
            self.shape.routes.clear()


class Router:
    def __init__(self, devices: Sequence[Device], costs: CostModel, policy: Policy) -> None:
        self._devices, self._links, self.policy = {device.id: device for device in devices}, costs.links, policy

    def known_route(self, request: Request) -> Route | None:
        route = request.shape.routes.get(_circumstances(request))
        if not route or route.uses >= route.lasts or route.device.id in request.refused or route.device.health.retired:
            return None
        route.uses += 1
        return route

    def new_route(self, request: Request) -> Route | None:
        """For a request that has been assessed."""
        work, routes, circumstances = request.work(), request.shape.routes, _circumstances(request)
        before = routes.pop(circumstances, None)
        if not (able := self._candidates(request, work)) or not any(map(work.timing.measured, able)):
            return None
        costs = {id: cost_of(work, id, self._links) for id in able}
        net_s = {id: cost.serial_s - min(regret_s(work), cost.moving_s) for id, cost in costs.items()}
        for id in able:
            if net_s[id] < SHORT_S and not work.timing.measured(id):
                net_s[id] -= costs[id].kernel_s * (1 - HOPE)
        if before and before.device.id in net_s:
            net_s[before.device.id] *= _LOYALTY
        best, *others = sorted(able, key=net_s.__getitem__)
        cost, device = costs[best], self._devices[best]
        eager = self.policy == "earliest" and work.timing.measured(best) and not request.shape.holds_up
        if net_s[best] > (_LONGEST_S if eager else TINY_S) or not _fits(request, device):
            return None
        ideal_s = min([each.overlapped_s for each in costs.values()])
        if others and request.launch.layout.groups > 1 and net_s[best] > _ENGINE_S:
            halves = [cost_of(work, id, self._links, 0, 0.5, crowded=True) for id in able]
            ideal_s = min(ideal_s, together_s([2 * half.overlapped_s for half in halves]) * work.timing.overrun())
        if net_s[best] > ideal_s * (1 + SPLIT_SHARE) + _ENGINE_S:
            return None
        regret = cost.kernel_s - min([each.kernel_s for each in costs.values()])
        lasts = min(_MOST_USES, 2 * before.lasts) if before and before.device is device else 1
        rival_s = costs[others[0]].overlapped_s if others else float("inf")
        routes[circumstances] = Route(request.shape, device, cost.kernel_s, cost.serial_s, rival_s, regret, lasts, 1)
        return routes[circumstances]

    def is_brief(self, request: Request) -> bool:
        """Whether the launch, or a loop of its like, would probably go directly if the engine were idle."""
        work = request.work()
        costs = [cost_of(work, id, self._links) for id in self._candidates(request, work)]
        looping = all(datum.tasks for datum in request.data)
        return any((cost.kernel_s if looping else cost.serial_s) < TINY_S for cost in costs)

    def total_s(self, requests: Sequence[Request]) -> float:
        """Of the requests one after another, each on its best device. A guess counts several times over."""
        each_s: dict[object, float] = {}
        total_s = 0.0
        for request in requests:
            if (key := (request.shape, request.able, bool(request.ties), _circumstances(request))) not in each_s:
                work = request.work()
                costs = [
                    cost_of(work, id, self._links).serial_s * (1 if work.timing.measured(id) else _DOUBT)
                    for id in self._candidates(request, work)
                ]
                each_s[key] = min(costs, default=float("inf"))
            total_s += each_s[key]
        return total_s

    def _candidates(self, request: Request, work: Work) -> list[str]:
        launch = request.launch
        unusual = work.solitary or launch.reference or any(b.offset for b in launch.layout.bindings.values())
        if unusual or self.policy in ("unknown", "by deadline"):
            return []
        if self.policy == "earliest":
            return list(request.able)
        kind = {0: "cpu", 10: "gpu"}.get(request.effective_class[0])
        able = [id for id in request.able if self._devices[id].info.kind == kind]
        return able if len(able) == 1 else []


def _circumstances(request: Request) -> tuple[object, ...]:
    places = [(datum.last_place, datum.pinned, datum.homeward, not datum.overlaps) for datum in request.data]
    aligned = [
        address % alignment
        for address, alignment in zip(request.launch.addresses, request.launch.alignments, strict=True)
    ]
    return request.partition, request.pin, any(aligned), *places


def _fits(request: Request, device: Device) -> bool:
    launch = request.launch
    if not is_built(launch, device, source_text(launch, None, request.shape.tuning.settings[device.id], device.traits)):
        return False
    if not device.in_place:
        return can_keep(device, launch)
    whole = max(launch.layout.storage_bytes.values(), default=0) <= device.largest_allocation
    return whole and len(device.limits(launch).in_place) == len(request.data)
