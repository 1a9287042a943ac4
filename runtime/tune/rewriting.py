"""The search for a faster kernel for some launches. A variant must give their bits, and be clearly faster."""

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from runtime.devices.arguments import kernel_arguments
from runtime.devices.device import Device
from runtime.devices.dry_runs import DryRuns, Loaded, Work, Zeros
from runtime.devices.flight import Flight, Program, Tokens
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.launching import Event
from runtime.errors import InputError
from runtime.host import require_memory
from runtime.measure.noise import is_faster
from runtime.plan.calls import Setting, is_grouped, plan_call
from runtime.plan.layout import Layout
from runtime.plan.variants import Launches, Pattern, coarsened_dimension, obstacle, variant
from runtime.rewrite.recipe import MEMORY, UNJAMMED, Triple, steering
from runtime.tune.library import Tuning
from runtime.tune.outcomes import Outcomes, Wish, describe, digest

MEMORY_SHARE = 16  # trials may take one such part of the device's memory
MARGIN = 0.08
_MOST_TRIALS, _MOST_ROUNDS, _MOST_LANES = 8, 6, 64
_CLEARLY, _HOPELESS = 1.3, 1.5
_HEAVY = 200  # operations of a work-item
_LANES_TO_FILL = 16  # neighbouring work-items that share a CPU's vectors
_GPU_GROUPS: dict[int, list[tuple[int, ...]]] = {1: [(256,)], 2: [(32, 8), (64, 2)], 3: [(32, 4, 2)]}
_MOVES: list[tuple[int, float]] = [(1, 2), (0, 2), (1, 0.5), (0, 0.5)]  # a dimension, and a change to its factor
_FLOATS = {"f4": struct.Struct("<f"), "f8": struct.Struct("<d")}


class Member(NamedTuple):
    """One of the launches."""

    program: Program
    tuning: Tuning
    tokens: Tokens


def is_heavy(layout: Layout) -> bool:
    """Its loops may gain much from being jammed."""
    return layout.footprint.operations > _HEAVY


class Search:
    def __init__(self, device: Device, members: Sequence[Member], pattern: Pattern, outcomes: Outcomes) -> None:
        self.device, self.members, self._outcomes = device, members, outcomes
        self.launches = Launches(tuple([member.program.layout for member in members]), pattern)
        self._kernels = [member.tuning.source for member in members]
        self.outcome, self.best = outcomes.find(device, self._kernels, self.launches)
        self.heavy = any(map(is_heavy, self.launches.layouts))
        self._expected: tuple[bytes, float] | None = None  # the plain kernels' digest; the seconds of what is in use
        if why := next(filter(None, map(obstacle, self.launches.layouts)), ""):
            self.give_up(why)

    @cached_property
    def _memories(self) -> tuple[list[tuple[int, str]], set[int]]:
        """Each one's bytes and dtype, and those that are written."""
        found, written = dict[int, tuple[int, str]](), set()
        for layout, numbers in zip(self.launches.layouts, self.launches.memories, strict=True):
            for storage, nbytes, param in layout.storages:
                found.setdefault(numbers[storage], (nbytes, layout.summary.params[param].type.dtype))
            written |= {numbers[each.storage] for each in layout.bindings.values() if layout.summary.writes(each.param)}
        return [found[number] for number in sorted(found)], written

    @property
    def nbytes(self) -> int:
        return sum(nbytes for nbytes, _ in self._memories[0])

    @cached_property
    def _steering(self) -> list[list[int]]:
        return [steering(each.edits.readings[self.device.id], each.summary.name) for each in self.launches.layouts]

    def open(self, in_turn: Callable[[Work], list[Event]]) -> DryRuns | None:
        """Unless there is no memory for that, which ends the search."""
        nbytes, why = self.nbytes * (1 + self.needs_real_data), "there is no memory to try it in"
        if nbytes * MEMORY_SHARE > self.device.memory_bytes:
            why = f"trying it would take over 1/{MEMORY_SHARE} of the device's memory"
        else:
            with contextlib.suppress(InputError, *DEVICE_ERRORS):
                require_memory(0 if self.device.traits.is_gpu else 4 * nbytes, "")
                return DryRuns(self.device, *self._memories, in_turn)
        self.give_up(why)
        return None

    def give_up(self, why: str) -> None:
        """For this process."""
        self.outcome.obstacle, self.outcome.finished = why, True

    @cached_property
    def needs_real_data(self) -> bool:
        """Its indices or loops follow its data."""
        for layout, inputs in zip(self.launches.layouts, self._steering, strict=True):
            led = {access for access in layout.summary.accesses if layout.summary.follows_data(access)}
            if MEMORY in inputs or not layout.footprint.stays_inside(led):
                return True
        return False

    def take_data(self, runs: DryRuns, flights: Sequence[Flight], tokens: Sequence[Tokens]) -> None:
        """Of such launches, which are being held."""
        runs.copy_from(flights, self.launches.memories)
        self.members = [member._replace(tokens=own) for member, own in zip(self.members, tokens, strict=True)]
        self._expected = None

    def describe(self) -> tuple[str, str]:
        """And the source of the best."""
        return describe(self.outcome, len(self.members) > 1), self.best.text if self.best else ""

    def step(self, runs: DryRuns) -> bool:
        """Try one variant. Returns whether it is the best now."""
        outcome, won = self.outcome, False
        if wish := self._next():
            outcome.tried.append(wish)
            setting, outcome.obstacle = variant(self.launches, self.device.id, self.device.traits, wish.setting)
            try:
                if setting and (gain := self._gain(runs, setting)):
                    outcome.best, outcome.digest, outcome.gain = wish, digest(setting), outcome.gain * gain
                    self.best, won = setting, True
            except DEVICE_ERRORS as error:
                outcome.obstacle = f"the driver does not take it: {str(error).strip().splitlines()[0]}"
        outcome.finished = not self._next()
        self._outcomes.keep(self.device, self._kernels, self.launches, outcome)
        return won

    def _gain(self, runs: DryRuns, setting: Setting) -> float | None:
        """Over what is in use."""
        calls, usual = self._rewritten(runs, setting), [each.tuning.settings[self.device.id] for each in self.members]
        rival = self._rewritten(runs, self.best) if self.best else self._apart(runs, usual)
        if not self._expected:
            plain = self._apart(runs, [Setting(None if each.text else each.local) for each in usual])
            bits, seconds = runs.result(plain)
            self._expected = bits, runs.seconds(rival) if self.best or any(each.text for each in usual) else seconds
        runs.warm(calls)
        bits, seconds = runs.result(calls)
        if bits != self._expected[0]:
            self.outcome.obstacle = "it gives other bits, as when the driver contracts other multiply-adds"
            return None
        own, others = [seconds], [self._expected[1]]
        while len(own) < _MOST_ROUNDS and min(own) * (1 + MARGIN) < min(others) * (1 if own[1:] else _HOPELESS):
            own.append(runs.seconds(calls))
            others.append(runs.seconds(rival))
            if max(own[1:]) * _CLEARLY < min(others) or is_faster(own, others, MARGIN):
                if (
                    gain := min([min(others) / min(own), *self._gains_at_extremes(runs, calls, rival)])
                ) < 1 + MARGIN / 2:
                    break
                self._expected = bits, min(own)
                return gain
        self.outcome.obstacle = "it is not clearly faster"
        return None

    def _gains_at_extremes(self, runs: DryRuns, calls: list[Loaded], rival: list[Loaded]) -> Iterator[float]:
        """If it branches on integers, which in a real mask may be nearly all 0, or nearly none."""
        summaries = [layout.summary for layout in self.launches.layouts]
        has_integers = any(dtype[:1] in ("i", "u") for _, dtype in self._memories[0])
        if (
            has_integers
            and not self.needs_real_data
            and any(summary.follows_data(access) for summary in summaries for access in summary.accesses)
        ):
            for zeros in (Zeros.ALL, Zeros.NONE):
                runs.refill(zeros)
                yield min(runs.seconds(rival), runs.seconds(rival)) / min(runs.seconds(calls), runs.seconds(calls))

    def _arguments(self, runs: DryRuns, index: int) -> list[object]:
        """A float that steers nothing is made up too: a user's 0 or 0.5 would hide a change in rounding."""
        (layout, constants), _, tokens = self.members[index]
        memory = {storage: runs.memory[number] for storage, number in enumerate(self.launches.memories[index])}
        values = kernel_arguments(runs.context, layout, constants, memory)
        for param in layout.values:
            if self.needs_real_data:
                values[param] = tokens[param]
                continue
            kind = layout.summary.params[param].type
            packer = _FLOATS.get(kind.dtype) if kind.kind == "number" and param not in self._steering[index] else None
            values[param] = (
                packer.pack(1 / (1.1 + 0.01 * (index + 7 * param)))
                if packer
                else layout.scalars.get(param, tokens[param])
            )
        return values

    def _apart(self, runs: DryRuns, settings: Sequence[Setting]) -> list[Loaded]:
        calls = []
        for index, (layout, setting) in enumerate(zip(self.launches.layouts, settings, strict=True)):
            bases = layout.bases(layout.grid.whole, dict.fromkeys(layout.storage_bytes, 0))
            call = plan_call(layout, layout.grid.whole, bases, setting, self.device.traits)
            kernel = runs.kernel(call.text, layout.source.options, layout.summary.name)
            calls.append(Loaded(kernel, [*call.leading, *self._arguments(runs, index)], call.ranges))
        return calls

    def _rewritten(self, runs: DryRuns, setting: Setting) -> list[Loaded]:
        if len(self.members) == 1:
            return self._apart(runs, [setting])
        first = self.launches.layouts[0]
        kernel = runs.kernel(setting.text, first.source.options, first.summary.name)
        values = [value for index in range(len(self.members)) for value in self._arguments(runs, index)]
        return [Loaded(kernel, values, [self.launches.range(setting, self.device.traits)])]

    def _next(self) -> Wish | None:
        untried = (wish for wish in self._wishes() if wish not in self.outcome.tried and self._suits(wish.jam))
        return next(untried, None) if len(self.outcome.tried) < _MOST_TRIALS else None

    def _wishes(self) -> Iterator[Wish]:
        """A good guess, and then whatever is next to the best."""
        traits, size, grouped = self.device.traits, self.launches.size, is_grouped(self.launches.layouts[0])
        settings = [member.tuning.settings[self.device.id] for member in self.members]
        usual = max(settings, key=lambda each: math.prod(each.jam))
        along, on_intel = coarsened_dimension(size), traits.lock_step and not traits.is_gpu
        first = Wish(UNJAMMED, None if grouped else usual.local, on_intel and not self.heavy)
        if self.heavy and self.members[1:] and usual.exact:
            yield Wish(usual.jam, first.local, usual.bounded)
        elif self.heavy:
            rows = (4 if traits.is_gpu else 1, 4 if grouped else 8) if traits.lock_step else (8, 4)
            yield first._replace(jam=self._fitted((*rows, 1) if along else (1 if on_intel else 8, 1, 1)))
        best = self.outcome.best if self.best else first
        yield best
        yield best._replace(bounded=on_intel and not best.bounded)
        if best.jam == UNJAMMED:
            yield from [best._replace(jam=self._fitted((4, 1, 1)))] if not on_intel else []
            yield from [best._replace(jam=self._fitted((1, 4, 1)))] if along else []
        if self.best and traits.is_gpu and not grouped:
            yield from (best._replace(local=each) for each in filter(traits.takes, _GPU_GROUPS[len(size)]))
        for dim, scale in _MOVES if self.best and self.heavy else ():
            x, y, z = (max(1, int(factor * scale)) if at == dim else factor for at, factor in enumerate(best.jam))
            yield best._replace(jam=(x, y, z))

    def _fitted(self, jam: Triple) -> Triple:
        """Halved until it suits the launches."""
        x, y, z = jam
        while not self._suits((1, y, z)):
            y //= 2
        while not self._suits((x, y, z)):
            x //= 2
        return x, y, z

    def _suits(self, jam: Triple) -> bool:
        first, traits, size = self.launches.layouts[0], self.device.traits, (*self.launches.size, 1, 1)
        group = (*(first.grid.local or ()), 1, 1, 1) if is_grouped(first) else jam
        narrow = traits.lock_step and jam[0] > 1 and size[0] < jam[0] * _LANES_TO_FILL
        few = math.prod(size) < math.prod(jam) * (
            self.device.filling_items // 8 if traits.is_gpu else self.device.units
        )
        fits = all(each <= most and not width % each for each, most, width in zip(jam, size, group, strict=False))
        return jam == UNJAMMED or (fits and math.prod(jam) <= _MOST_LANES and not (narrow or few))
