"""The direct launches since the device last finished, so that they can be made again if it fails."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from runtime.api.admission import note_unfit
from runtime.api.blocks import Episode, Row
from runtime.api.common import Common
from runtime.api.redo import Outcome, redo
from runtime.api.request import Request
from runtime.devices.device import Device
from runtime.devices.execute import Order
from runtime.devices.residence import Datum
from runtime.devices.stream import Step, Stream, Tokens
from runtime.errors import DataLost
from runtime.plan.calls import DEFAULT

if TYPE_CHECKING:
    from runtime.api.direct import Known

Entry: TypeAlias = "tuple[Known, Tokens, Row]"
Remake: TypeAlias = Callable[[Row, Tokens, Sequence[Any]], Request]

MOST_ENTRIES = 10_000  # making one again takes a millisecond


class Journal:
    """Callers hold the runtime's lock, and nothing else is running."""

    def __init__(self, devices: Sequence[Device], common: Common) -> None:
        self._devices, self._common = devices, common
        self.flat: list[Any] = []  # the entries, one after another: a tuple for each would wake the garbage collector
        self.first_id = 0
        self.args: dict[Step, Sequence[Any]] = {}  # that each has claimed

    def begin(self) -> None:
        self.flat, self.first_id = [], self._common.next_id

    def trim(self) -> None:
        if len(self.flat) > 3 * MOST_ENTRIES:
            self.flat = []

    @property
    def entries(self) -> list[Entry]:
        return list(zip(self.flat[::3], self.flat[1::3], self.flat[2::3], strict=True))

    @property
    def is_complete(self) -> bool:
        return len(self.flat) == 3 * (self._common.next_id - self.first_id)

    @property
    def written(self) -> list[Datum]:
        steps = dict.fromkeys(known.step for known, _, _ in self.entries)
        return list(dict.fromkeys(datum for step in steps for datum, claim in step.claims if claim.written))

    def start_over(self, stream: Stream, episode: Episode, cause: Exception) -> BaseException | None:
        """There is no telling which launches have run. Returns the error of those that are not made again."""
        common, device = self._common, stream.device
        stream.abandon(written := self.written if self.is_complete else stream.written, cause)
        stream.leave()
        try:
            if not self.is_complete:
                names = " and ".join(sorted({step.layout.summary.name for step in self.args}))
                raise DataLost(f"{device.id} failed amid too many launches of {names} to make again: {cause}")
            for id, entry in enumerate(self.entries, self.first_id):
                episode.redone[id] = self.make_again(request := self.remade(entry), id, device, cause)
                common.registry.release(request)
        except Exception as error:  # it must reach the user, whatever it is, or they would wait for ever
            common.failures.add(error)
            self._spoil(written, error)
            return error
        return None

    def fail_readers(
        self, stream: Stream, episode: Episode, errors: Mapping[int, BaseException]
    ) -> BaseException | None:
        """Of arrays, by their owners' ids, and of what was made from those.

        If there are too many launches to tell which those are, returns the error with which all of them fail.
        """
        common, wrong = self._common, dict[Datum, BaseException]()
        for each in errors.values():
            common.failures.add(each)
        if not self.is_complete:
            *_, last = errors.values()
            for datum in stream.written:
                common.spoil(datum, last)
            return last
        for task, (known, _, _) in enumerate(self.entries, self.first_id):
            read = [datum for datum, claim in known.step.claims if claim.needed]
            if error := next(filter(None, (wrong.get(datum) or errors.get(id(datum.owner)) for datum in read)), None):
                episode.redone[task] = [], error
                wrong |= {datum: error for datum, claim in known.step.claims if claim.written}
        for datum, error in wrong.items():
            common.spoil(datum, error)
        return None

    def remade(self, entry: Entry) -> Request:
        """With its arrays held."""
        known, tokens, row = entry
        self._common.registry.hold(request := known.remake(row, tokens, self.args[known.step]))
        return request

    def make_again(self, request: Request, task: int, failed: Device, cause: Exception) -> Outcome:
        claims = [(request.data[index], claim) for index, claim in request.claims.items()]
        outcome: Outcome = [], next((datum.error for datum, claim in claims if datum.error and claim.needed), None)
        if not outcome[1]:
            homeward = frozenset([index for index, datum in enumerate(request.data) if datum.homeward])
            order = Order(
                task, request.launch, request.launch.layout.grid.whole, request.data, homeward, False, DEFAULT
            )
            note_unfit(request, self._devices)
            outcome = redo(request, order, self._devices, failed, cause)
        self._common.note_outcome(request, error := outcome[1])
        if error:
            self._spoil([datum for datum, claim in claims if claim.written], error)
        self._common.history.add(len(outcome[0]), outcome[0].copy)
        return outcome

    def _spoil(self, data: Sequence[Datum], error: BaseException) -> None:
        for datum in data:
            self._common.spoil(datum, error)
            datum.lose(datum.everything, error)  # a launch that has passed its checks may be about to read it
