"""Takes back the claims of launches that failed. Nothing was copied for this: a claim leaves the host's bytes alone."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from runtime.devices.device import Resources
from runtime.devices.residence import Datum, Undo, loss
from runtime.errors import DataLost
from runtime.plan.validity import HOME, LOST, Ranges, merged, shared, without


def roll_back(resources: Resources, undos: Sequence[Undo], cause: BaseException) -> None:
    """`undos` are oldest first. Whatever is then valid nowhere is lost."""
    resources.quiesce()
    by_datum = defaultdict[Datum, list[Undo]](list)
    for undo in reversed(undos):
        by_datum[undo.datum].append(undo)
    for datum, own in by_datum.items():
        with datum.lock:
            places = datum.valid.places | {place: datum.valid.places.get(place, ()) for place in (resources.id, LOST)}
            for undo in own:
                _take_back(undo, resources.id, places)
            gone = without(datum.everything, merged(each for place in places.keys() - {LOST} for each in places[place]))
            if without(gone, datum.valid.places.get(LOST, ())):
                datum.loss = loss(resources.id, cause)
            datum.valid.places = places | {LOST: gone}
            if mirror := datum.mirrors.get(resources.id):
                mirror.writes, mirror.reads = {}, {}


def _take_back(undo: Undo, device: str, places: dict[str, Ranges]) -> None:
    """Meanwhile LOST stands for the host's bytes that have been written to no purpose."""
    came_home = shared(undo.written, places[HOME]) if undo.kept else ()
    spoiled = merged(places[LOST] + undo.torn + came_home)
    restored = without(merged(shared(undo.written, undo.home) + undo.landed), spoiled)
    intact = () if undo.launched else shared(undo.written, undo.there)
    places[HOME], places[LOST] = merged(without(places[HOME], undo.written) + restored), spoiled
    places[device] = without(merged(without(places[device], undo.written) + intact), undo.missing)


def evacuate(resources: Resources) -> None:
    """Bring home all that can still be read, and give the memory back."""
    for datum in resources.kept.copy():
        with contextlib.suppress(DataLost):
            datum.evict(resources.id)
    resources.buffers.clear()
