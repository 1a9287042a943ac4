"""Which bytes of a buffer are valid in which memory, as a value that never changes."""

from functools import lru_cache
from typing import Literal, NamedTuple

from runtime.plan.validity import HOME, LOST, Ranges, Validity, merged, without


class Effect(NamedTuple):
    """What a plan does to the residence of the buffer in one of its slots."""

    slot: int
    verb: Literal["copied", "written", "dropped"]
    place: str
    ranges: Ranges


class Residence:
    """Equal ones are nearly always the same object, so they are compared and hashed by identity."""

    __slots__ = ("at_home", "blank", "everything", "lost", "valid")

    def __init__(self, everything: Ranges, places: tuple[tuple[str, Ranges], ...], blank: bool) -> None:
        self.everything, self.valid = everything, Validity(dict(places))
        self.blank = blank  # it is all zeros, which need no upload
        self.lost = self.at(LOST)
        self.at_home = merged(self.at(HOME) + self.lost) == everything  # no device has the only copy of anything

    def at(self, place: str) -> Ranges:
        return self.valid.places.get(place, ())

    def away(self, ranges: Ranges) -> list[tuple[str, Ranges]]:
        """A device to fetch from, for each part that is neither at home nor lost."""
        return [(place, part) for place, part in self.valid.away(ranges) if place != LOST]


@lru_cache(maxsize=8192)
def after(residence: Residence, effect: Effect) -> Residence:
    """Bytes that a drop leaves valid nowhere are lost."""
    (_, verb, place, ranges), valid = effect, Validity(dict(residence.valid.places))
    if verb == "written":
        valid.written(place, ranges)
    elif verb == "copied":
        valid.copied(place, without(ranges, residence.lost))
    else:
        valid.places[place] = without(residence.at(place), ranges)
        valid.copied(LOST, without(residence.everything, merged(r for own in valid.places.values() for r in own)))
    places = tuple(sorted([pair for pair in valid.places.items() if pair[1]]))
    intact = verb == "copied" or not ranges or (verb == "dropped" and place != HOME)
    return _interned(residence.everything, places, residence.blank and intact)


_interned = lru_cache(maxsize=8192)(Residence)


@lru_cache(maxsize=1024)
def on_the_host(nbytes: int, blank: bool = False) -> Residence:
    everything = ((0, nbytes),) if nbytes else ()
    return _interned(everything, ((HOME, everything),) if nbytes else (), blank)
