"""One kernel's, or one kind of copy's, time on one device, by size."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from runtime.measure.guess import Size

KEPT = 5  # samples of each size
_CROWDING = 3  # as far from a sample taken under other conditions as from one of 2.8 times the size
_TELLING_S, _TELLING_SHARE = 0.0002, 1 / 128  # a shorter and smaller sample says little about a launch
_STARVED_S, _STARVED_LAUNCHES = 1.0, 50
_SUSPECT = 1.25  # a time this much over the guess may have been a spike
_BRIEF_S, _CHEAP_TO_TRY_S, _HOPE = 0.001, 0.05, 0.4
_MOST_ANSWERS = 256

Bin = tuple[int, int, bool]  # half-octaves of the items and of the operations, and whether it was crowded


class Sample(NamedTuple):
    size: Size
    crowded: bool
    seconds: float

    @property
    def bin(self) -> Bin:
        return _bin(self.size, self.crowded)


def _bin(size: Size, crowded: bool) -> Bin:
    return round(2 * math.log2(max(1, size.items))), round(2 * math.log2(size.operations)), crowded


def _work(size: Size) -> float:
    return math.log2(max(1, size.items)) + math.log2(size.operations)


class Prior(NamedTuple):
    guess: Callable[[Size], float]
    crowding: float = 1  # how much slower it is taken to be while other devices work, until that has been timed
    wary: bool = False  # a size must be slow three times before it is taken to be slower than the guess


class Curve:
    """Scales a guess by how far off it was at the nearest size that has been timed, and the nearest on the other side.

    That is the lower median of the latest few timings, so neither a cold start nor a spike lasts.
    """

    def __init__(self, prior: Prior, samples: Iterable[Sample] = (), starved_s: float = 0) -> None:
        self._guess, self._crowding, self._wary = prior
        self._ratios: dict[Bin, list[float]] = {}
        self._works: dict[Bin, float] = {}  # of the latest sample
        self._nearest: dict[Bin, Bin] = {}
        self._answers: dict[tuple[Size, bool], tuple[float, float, float]] = {}
        self._largest_guess_s = self._longest_s = 0.0
        self._patience = 1  # grows with each second chance
        self.starved_s = starved_s  # what the kernel has run elsewhere since it last ran here
        self.unsaved: dict[Bin, list[Sample]] = {}
        self.forgotten = False  # the stored samples are to be dropped
        for sample in samples:
            self._add(sample)

    def seconds(self, size: Size, crowded: bool) -> float:
        guess_s, learned_s, starved_s = self._look_up(size, crowded)
        return min(guess_s, learned_s) if self.starved_s > starved_s else learned_s

    def measured(self, size: Size) -> bool:
        guess_s, _, starved_s = self._look_up(size, False)
        telling = self._longest_s >= _TELLING_S or self._largest_guess_s >= guess_s * _TELLING_SHARE
        return bool(self._ratios) and telling and self.starved_s <= starved_s

    def _look_up(self, size: Size, crowded: bool) -> tuple[float, float, float]:
        """The guess, the learned time, and how long the device may be passed over before it is tried again.

        That is once trying would cost little, and sooner if it has been timed only once.
        """
        if (found := self._answers.get((size, crowded))) is None:
            guess_s, near = self._guess(size), self._near(size, crowded)
            ratios, was_crowded = self._ratios.get(near, [1.0]), near[2] and near in self._ratios
            ratio, beyond = statistics.median_low(ratios), self._beyond(size, near)
            if not near[2] and len(in_company := self._ratios.get((*near[:2], True), ())) == KEPT:
                ratio = min(ratio, statistics.median_low(in_company))  # only a job's cold first launch runs alone
            if beyond:
                share = (_work(size) - self._works[near]) / (self._works[beyond] - self._works[near])
                ratio *= (statistics.median_low(self._ratios[beyond]) / ratio) ** share
            if self._wary and len(ratios) < 3:
                ratio = min(ratio, self._crowding**was_crowded)
            learned_s = guess_s * ratio * self._crowding ** (crowded - was_crowded)
            # A brief probe is mostly fixed costs. Hoping for better gets a close contender tried whole, once.
            scale = 2 ** ((_bin(size, crowded)[0] - near[0]) / 2)
            if (
                self._ratios
                and not (self._wary or beyond)
                and scale >= 8
                and learned_s < min(_BRIEF_S * scale, _CHEAP_TO_TRY_S)
            ):
                learned_s *= _HOPE
            guess_s *= self._crowding**crowded
            starved_s = self._patience * max(_STARVED_S, _STARVED_LAUNCHES * learned_s) / (5 if len(ratios) == 1 else 1)
            if learned_s < _SUSPECT * guess_s and len(ratios) > 1:
                starved_s = math.inf
            if len(self._answers) > _MOST_ANSWERS:
                self._answers = {}
            found = self._answers[size, crowded] = guess_s, learned_s, starved_s
        return found

    def observe(self, sample: Sample, whole: Size) -> None:
        """`whole` is the launch that the sample is a part of."""
        if self.starved_s and not self.measured(whole):  # this is a second chance, after what may have been spikes
            self._ratios, self._nearest, self.unsaved, self.forgotten = {}, {}, {}, True
            self._patience *= 4
        self.starved_s = 0
        self._add(sample)
        self.unsaved[sample.bin] = [*self.unsaved.get(sample.bin, ()), sample][-KEPT:]

    def _add(self, sample: Sample) -> None:
        guess_s, key = self._guess(sample.size), sample.bin
        self._answers, self._works[key] = {}, _work(sample.size)
        if key not in self._ratios:
            self._nearest = {}
        self._ratios[key] = [*self._ratios.get(key, ()), max(1e-7, sample.seconds) / guess_s][-KEPT:]
        self._largest_guess_s, self._longest_s = (
            max(self._largest_guess_s, guess_s),
            max(self._longest_s, sample.seconds),
        )

    def _beyond(self, size: Size, near: Bin) -> Bin | None:
        """The nearest bin on the other side of a size that has none of its own. One timing may be a spike."""
        if near not in self._ratios or _bin(size, near[2]) == near:
            return None
        work, side = _work(size), _work(size) - self._works[near]
        sure = [key for key, ratios in self._ratios.items() if key[2] == near[2] and len(ratios) > 1 + self._wary]
        others = [key for key in sure if (self._works[key] - work) * side > 0]
        return min(others, key=lambda key: abs(self._works[key] - work), default=None)

    def _near(self, size: Size, crowded: bool) -> Bin:
        ratios, key = self._ratios, _bin(size, crowded)
        if key not in ratios and ratios:
            if key not in self._nearest:
                self._nearest[key] = min(
                    ratios, key=lambda b: abs(b[0] - key[0]) + abs(b[1] - key[1]) + _CROWDING * (b[2] != crowded)
                )
            key = self._nearest[key]
        return key
